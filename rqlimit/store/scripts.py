"""Builds each Lua script from its file and the library modules that it requires."""

from __future__ import annotations

import functools
import re
from pathlib import Path

_FOLDER = Path(__file__).with_name("lua")
_REQUIRE = re.compile(r'^local (\w+) = require\("\1"\)\n', re.MULTILINE)


@functools.cache
def source(name: str) -> str:
    """Redis has no `require`, so every module goes in once, ahead of the first that needs it."""
    modules: dict[str, str] = {}

    def without_requires(path: Path) -> str:
        text = path.read_text(encoding="utf-8")
        for module in _REQUIRE.findall(text):
            if module not in modules:
                body = without_requires(_FOLDER / "lib" / f"{module}.lua")
                modules[module] = f"local {module} = (function()\n{body}end)()\n"
        return _REQUIRE.sub("", text)

    main = without_requires(_FOLDER / f"{name}.lua")
    return "".join([*modules.values(), main])
