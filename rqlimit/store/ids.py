"""Random ids, short enough that Redis keeps each in 16 bytes."""

from __future__ import annotations

import os
import string

_ALPHABET = string.digits + string.ascii_letters
_ENDINGS = [first + second for first in _ALPHABET[:8] for second in _ALPHABET][::-1]
_unused: list[str] = []


def new_id() -> str:
    """12 random characters (71 bits), shared by a few hundred ids, and 2 that tell those apart."""
    while True:
        try:
            return _unused.pop()
        except IndexError:
            start = random_text(12)
            _unused.extend([start + ending for ending in _ENDINGS])


def random_text(length: int) -> str:
    number = int.from_bytes(os.urandom(length + 8))
    return "".join(_ALPHABET[number // len(_ALPHABET) ** place % len(_ALPHABET)] for place in range(length))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unused.clear)
