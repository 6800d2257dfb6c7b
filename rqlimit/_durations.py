"""Durations as people write them."""

from __future__ import annotations

import math
import re
from datetime import timedelta
from typing import TypeAlias

from rqlimit._errors import ConfigurationError

Duration: TypeAlias = float | timedelta | str

LONGEST_SECONDS = 100 * 365 * 86_400

_UNITS = {
    name: length
    for length, names in [
        (0.001, "ms msec millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3_600, "h hr hrs hour hours"),
        (86_400, "d day days"),
        (604_800, "w week weeks"),
    ]
    for name in names.split()
}
_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*")


def seconds(value: Duration, what: str, *, at_least: float = 0) -> float:
    """Read seconds, a timedelta, or text such as "250ms" or "1h 30m". `what` names the setting in errors."""
    if isinstance(value, timedelta):
        length = value.total_seconds()
    elif isinstance(value, str):
        length = _parse(value.strip().lower())
    else:
        length = value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan
    if length != length:
        raise ConfigurationError(
            f"{what}={value!r} is not a duration. "
            'Give seconds, a timedelta, or text such as "250ms", "30s", "5m", "1h" or "1d".'
        )
    if not at_least <= length <= LONGEST_SECONDS:
        raise ConfigurationError(f"{what}={value!r} must be between {describe(at_least)} and 100 years.")
    return length


def milliseconds(value: Duration, what: str, *, at_least: float = 0) -> int:
    """Like `seconds`, in whole milliseconds, rounded up."""
    return math.ceil(round(seconds(value, what, at_least=at_least) * 1000, 3))


def describe(length: float) -> str:
    """Seconds as short text, to three figures: "250ms", "1.5m"."""
    for unit in ("d", "h", "m", "s"):
        if length >= _UNITS[unit]:
            return f"{float(f'{length / _UNITS[unit]:.3g}'):g}{unit}"
    return f"{float(f'{length * 1000:.3g}'):g}ms" if length else "0s"


def _parse(text: str) -> float:
    if len(text) > 100:
        return math.nan
    if _PART.search(text) and not _PART.sub("", text):
        return sum(float(number) * _UNITS.get(unit, math.nan) for number, unit in _PART.findall(text))
    try:
        return float(text)
    except ValueError:
        return math.nan
