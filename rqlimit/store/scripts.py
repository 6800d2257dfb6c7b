"""Builds each Lua script from its file and the library modules that it requires."""

from __future__ import annotations

import functools
import re
from pathlib import Path

_FOLDER = Path(__file__).with_name("lua")
_REQUIRE = re.compile(r'^local (\w+) = require\("\1"\)\n', re.MULTILINE)
_ON_DEMAND = re.compile(r"^(-- Loaded on demand.*)^return (\w+)\n", re.MULTILINE | re.DOTALL)
_REST = r"""return setmetatable(\2, { __index = function(_, field)
setmetatable(\2, nil)
\1return \2[field]
end })
"""


@functools.cache
def source(name: str) -> str:
    """Redis has no `require`, so every module goes in once, ahead of the first that needs it.

    Redis also keeps nothing between calls, so a module's definitions run again in each. To spare a call those
    that it does not use, each begins as a stand-in (see lua/lib/lazy.lua) that the module then replaces, and
    what follows a module's "Loaded on demand" line is defined when a field is first missed.
    """
    modules: dict[str, str] = {}

    def without_requires(path: Path) -> str:
        text = path.read_text(encoding="utf-8")
        for module in _REQUIRE.findall(text):
            if module not in modules:
                body = _ON_DEMAND.sub(_REST, without_requires(_FOLDER / "lib" / f"{module}.lua"))
                load = f"(function()\n{body}end)()"
                modules[module] = (
                    f"local {module}\n{module} = lazy(function() {module} = {load} return {module} end)\n"
                )
        return _REQUIRE.sub("", text)

    main = without_requires(_FOLDER / f"{name}.lua")
    lazy = f"local lazy = (function()\n{without_requires(_FOLDER / 'lib' / 'lazy.lua')}end)()\n"
    # `space` checks the format, which no script may put off.
    return "".join([lazy, *modules.values(), "local _ = space.now\n", main])
