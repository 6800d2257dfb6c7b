"""Checks on options, each of which raises an error that names the option and the remedy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from rqlimit._errors import ConfigurationError

LARGEST_SIZE = 10**11


def whole_number(value: int, what: str, least: int, most: int = LARGEST_SIZE) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ConfigurationError(f"{what}={value!r} must be a whole number from {least:,} to {most:,}.")
    return int(value)


def checked_priority(priority: int) -> int:
    return whole_number(priority, "priority", -100, 100)


def refuse_unknown(
    given: Mapping[str, object], known: Sequence[str] | Mapping[str, object], where: str
) -> None:
    for name in given.keys() - known:
        close = get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]}=?" if close else f"It takes {', '.join(known)}."
        raise ConfigurationError(f"{name}= is not an option of {where}. {hint}")
