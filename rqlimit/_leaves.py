"""The standard library's value types that msgpack lacks, each as one extension type.

The codes are a stored format: add new ones, and never reuse one. Codes below 16 belong to `_codec`.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from msgspec.msgpack import decode, encode


class Refusal(Exception):
    """Why a value cannot be stored. Each container on the way out adds itself and its step to `trail`."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.trail: list[tuple[object, str]] = []


class Leaf(NamedTuple):
    code: int
    write: Callable[[Any], bytes]
    read: Callable[[memoryview], Any]


def _write_text(value: object) -> bytes:
    return str(value).encode("utf-8", "surrogatepass")


def _as_text(code: int, cls: Callable[[str], Any]) -> Leaf:
    return Leaf(code, _write_text, lambda data: cls(str(data, "utf-8", "surrogatepass")))


def _as_integers(code: int, cls: Callable[..., Any], *names: str) -> Leaf:
    """In hexadecimal, because Python refuses long integers in decimal."""
    return Leaf(
        code,
        lambda value: b" ".join(b"%x" % getattr(value, name) for name in names),
        lambda data: cls(*(int(part, 16) for part in bytes(data).split())),
    )


def _write_span(span: timedelta) -> tuple[int, int, int]:
    return span.days, span.seconds, span.microseconds


def _write_zone(zone: tzinfo | None) -> object:
    if zone is None:
        return None
    if zone is UTC:
        return 0
    if type(zone) is ZoneInfo and zone.key:
        return zone.key
    # Pydantic gives the datetimes that it parses a fixed-offset class of its own.
    if type(zone) is timezone or type(zone).__module__.startswith("pydantic_core"):
        offset = zone.utcoffset(None) or timedelta()
        name = zone.tzname(None)
        named = type(zone) is timezone and name != timezone(offset).tzname(None)
        return (_write_span(offset), name) if named else (_write_span(offset),)
    raise Refusal(f"has the time zone {zone!r}. Use zoneinfo.ZoneInfo(name) or datetime.timezone.")


def _read_zone(zone: Any) -> tzinfo | None:
    if zone is None:
        return None
    if zone == 0:
        return UTC
    return ZoneInfo(zone) if isinstance(zone, str) else timezone(timedelta(*zone[0]), *zone[1:])


def _clock(value: datetime | time) -> tuple[object, ...]:
    return value.hour, value.minute, value.second, value.microsecond, _write_zone(value.tzinfo), value.fold


def _with_clock(cls: Callable[..., Any]) -> Callable[[memoryview], Any]:
    def read(data: memoryview) -> Any:
        *parts, zone, fold = decode(data)
        return cls(*parts, _read_zone(zone), fold=fold)

    return read


LEAVES: dict[type, Leaf] = {
    # An int gets here only beyond 64 bits, and a str only with a lone surrogate.
    int: Leaf(
        16,
        lambda value: value.to_bytes(value.bit_length() // 8 + 1, signed=True),
        lambda data: int.from_bytes(data, signed=True),
    ),
    str: _as_text(17, str),
    bytearray: Leaf(18, bytes, bytearray),
    date: _as_text(19, date.fromisoformat),
    time: Leaf(20, lambda value: encode(_clock(value)), _with_clock(time)),
    datetime: Leaf(
        21, lambda value: encode((value.year, value.month, value.day, *_clock(value))), _with_clock(datetime)
    ),
    timedelta: Leaf(22, lambda value: encode(_write_span(value)), lambda data: timedelta(*decode(data))),
    Decimal: _as_text(23, Decimal),
    UUID: Leaf(24, lambda value: value.bytes, lambda data: UUID(bytes=bytes(data))),
    type(Path()): _as_text(25, Path),
    PurePosixPath: _as_text(26, PurePosixPath),
    PureWindowsPath: _as_text(27, PureWindowsPath),
    complex: Leaf(28, lambda value: encode((value.real, value.imag)), lambda data: complex(*decode(data))),
    Fraction: _as_integers(29, Fraction, "numerator", "denominator"),
    IPv4Address: _as_text(30, IPv4Address),
    IPv6Address: _as_text(31, IPv6Address),
    IPv4Network: _as_text(32, IPv4Network),
    IPv6Network: _as_text(33, IPv6Network),
    range: _as_integers(34, range, "start", "stop", "step"),
}
