"""Builds each Lua script from its file and the library modules that it requires.

Redis has no `require`, and keeps nothing between calls, so every call defines its functions again. For a short
call that is most of the cost. So a module begins as a stand-in, and is defined when one of its fields is first
used. What follows its "Loaded on demand" line, if it has one, is defined when a field is first missed.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path

_FOLDER = Path(__file__).with_name("lua")
_REQUIRE = re.compile(r'^local (\w+) = require\("\1"\)\n', re.MULTILINE)

_SCRIPT = """\
local {names}
local function define(name)
local module
{modules}return module
end
local STAND_IN = {{
  __index = function(stand_in, field) return define(stand_in[1])[field] end,
  __newindex = function(stand_in, field, value) define(stand_in[1])[field] = value end,
}}
{stand_ins}define("space") -- It checks the format, which no script may put off.
{main}"""
_STAND_IN = '{name} = setmetatable({{ "{name}" }}, STAND_IN)\n'
_MODULE = """\
if name == "{name}" then
do
{body}module = {name}
end
{name} = module
end
"""
_ON_DEMAND = """\
setmetatable({name}, {{ __index = function(_, field)
setmetatable({name}, nil)
--{rest}return {name}[field]
end }})
"""


@functools.cache
def source(name: str) -> str:
    modules: dict[str, str] = {}

    def without_requires(path: Path) -> str:
        text = path.read_text(encoding="utf-8")
        for module in _REQUIRE.findall(text):
            if module not in modules:
                modules[module] = _module(module, without_requires(_FOLDER / "lib" / f"{module}.lua"))
        return _REQUIRE.sub("", text)

    main = without_requires(_FOLDER / f"{name}.lua")
    return _SCRIPT.format(
        names=", ".join(modules),
        modules="".join(modules.values()),
        stand_ins="".join(_STAND_IN.format(name=module) for module in modules if module != "space"),
        main=main,
    )


def _module(name: str, text: str) -> str:
    body, _, rest = text.removesuffix(f"return {name}\n").partition("-- Loaded on demand")
    return _MODULE.format(name=name, body=body + (rest and _ON_DEMAND.format(name=name, rest=rest)))
