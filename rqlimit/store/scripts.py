"""Builds each Lua script from its file and the library modules that it requires, in two forms.

Redis has no `require`, and EVAL keeps nothing between calls, so each call defines all of its modules again. For a
short call that is most of the cost. A Redis function defines them once for each namespace, and they may remember
what they have parsed. Both forms run the same text: see `space.on_begin` and `space.remember`.
"""

from __future__ import annotations

import functools
import hashlib
import re
from pathlib import Path

FUNCTIONS = ("enqueue", "exchange", "follow", "inspect", "manage", "watch")
"""Functions stay in Redis until someone deletes them, so only the scripts that may run for every job become one."""
_ONLY_LOOK = ("inspect",)  # Unless a function says so, Redis refuses it whenever it would refuse a write.

_FOLDER = Path(__file__).with_name("lua")
_REQUIRE = re.compile(r'^local (\w+) = require\("\1"\)\n', re.MULTILINE)

_MODULE = "local {name} = (function()\n{body}end)()\n"
_DEFINITION = """\
local function define(KEYS)
{modules}return function(ARGV)
space.begin()
{main}end, space
end
"""


class Script:
    """Lua source for EVAL, and the digest by which Redis knows it."""

    function: str | None = None
    """The name by which FCALL knows it, once `library` has been loaded."""
    library = ""

    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = _digest(source)


def build(name: str, definition: str) -> Script:
    script = Script(definition + "return define(KEYS)(ARGV)\n")
    if name in FUNCTIONS:
        body = definition + _read("lib/function")
        flags = '"no-writes"' if name in _ONLY_LOOK else ""
        function = script.function = f"rqlimit_{name}_{_digest(body + flags)[:16]}"
        script.library = (
            f"#!lua name={function}\n{body}"
            f'redis.register_function{{function_name="{function}", callback=call, flags={{{flags}}}}}\n'
        )
    return script


@functools.cache
def definition(name: str) -> str:
    """The Lua function `define`, which takes KEYS, and returns the script as a function of ARGV."""
    modules: dict[str, str] = {}

    def without_requires(text: str) -> str:
        for module in _REQUIRE.findall(text):
            if module not in modules:
                modules[module] = _MODULE.format(name=module, body=without_requires(_read(f"lib/{module}")))
        return _REQUIRE.sub("", text)

    main = without_requires(_read(name))
    return _DEFINITION.format(modules="".join(modules.values()), main=main)


def _digest(text: str) -> str:
    return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()


def _read(name: str) -> str:
    return (_FOLDER / f"{name}.lua").read_text(encoding="utf-8")
