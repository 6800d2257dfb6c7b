"""The text of a key, for a limit, a turn, a counter or a merge."""

from __future__ import annotations

import dataclasses
from enum import Enum
from typing import Any

from rqlimit._errors import InvalidArguments


def key_text(key: object) -> str:
    """A key as text, the same in every process. So 7 and "7" are one key, as on the command line."""
    if type(key) is str:
        return key
    if type(key) is int:
        return str(key)
    if isinstance(key, Enum):
        return key_text(key.value)
    if isinstance(key, bytes):
        return key.decode(errors="backslashreplace")
    if isinstance(key, tuple | list):
        return repr(tuple(map(key_text, key)))
    kind: Any = type(key)
    has_no_text = kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__
    if has_no_text or isinstance(key, set | frozenset | dict):
        raise InvalidArguments(
            f"A {kind.__name__} cannot be a key, since its text differs between processes. "
            "Use text, a number, or a tuple of them."
        )
    for part in _shown_fields(key):
        key_text(part)
    return str(key)


def _shown_fields(key: Any) -> list[object]:
    """The values of which a dataclass or a pydantic model makes its text, unless its class writes its own."""
    kind = type(key)
    writer = next(base for base in kind.__mro__ if "__str__" in vars(base))
    if writer is object and dataclasses.is_dataclass(kind):
        return [getattr(key, field.name) for field in dataclasses.fields(kind) if field.repr]
    if writer.__module__ == "pydantic.main":
        return [value for _, value in key.__repr_args__()]
    return []
