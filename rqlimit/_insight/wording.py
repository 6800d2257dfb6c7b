"""The phrases and shell commands that reports share, and the model as JSON."""

from __future__ import annotations

import base64
import dataclasses
import math
import re
import shlex
from datetime import date, datetime, time, timedelta
from typing import Any

from rqlimit._durations import describe
from rqlimit._insight.model import Pause

_MOST_DECIMAL_BITS = 14_000  # Python neither writes nor reads an integer of over 4,300 decimal digits.


def command(namespace: str, verb: str, *arguments: object, **options: object) -> str:
    """An rqlimit command that a shell and click both read back as meant, whatever is in the names."""
    words, given = [], [str(argument) for argument in arguments]
    for name, value in {**options, "namespace": None if namespace == "default" else namespace}.items():
        if value is not None:
            words += [f"--{name}", str(value)]
    words = [*words, "--", *given] if any(word.startswith("-") for word in given) else [*given, *words]
    return " ".join(["rqlimit", verb, *map(_shell_word, words)])


def worker_command(namespace: str, queue: str) -> str:
    # In a name such as "tenant:7", the number would be read as a weight unless a real one follows.
    return command(namespace, "worker", queue=f"{queue}:1" if re.search(r":\s*\d+\s*$", queue) else queue)


def key_to_type(key: str | None, *, is_shortened: bool) -> str | None:
    """A shortened key would name another one, so a command has a placeholder for the whole."""
    return "KEY" if is_shortened else key


def _shell_word(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    data = word.encode(errors="surrogatepass")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in data) + "'"


def counted(count: float, noun: str) -> str:
    return f"{amount(count)} {noun}{'' if count == 1 else 's'}"


def amount(number: float) -> str:
    return f"{number:,.6f}".rstrip("0").rstrip(".")


def span(seconds: float) -> str:
    """A length of time, no more exactly than people care about."""
    if seconds < 1:
        return describe(max(0, seconds))
    return describe(round(seconds, 1 if seconds < 10 else 0))


def relative(moment: datetime, now: datetime) -> str:
    seconds = (moment - now).total_seconds()
    return f"in {span(seconds)}" if seconds > 0 else f"{span(-seconds)} ago"


def when(moment: datetime, now: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC ({relative(moment, now)})"


def limit_name(limit: str, key: str | None) -> str:
    return f"Limit {limit!r}" if key is None else f"Key {key!r} of limit {limit!r}"


def paused_by(subject: str, pause: Pause, now: datetime) -> str:
    until = when(pause.until, now) if pause.until else "it is resumed"
    return f"{subject} was paused by {pause.by} {relative(pause.since, now)}, until {until}."


def backing_off(subject: str, until: datetime, now: datetime) -> str:
    return f"{subject} was told by its API to wait until {when(until, now)}."


def set_to_zero(subject: str) -> str:
    return f"{subject} is set to 0, and admits nothing."


def plain(value: Any) -> Any:
    """Any of the model, or a job's arguments or result, in the types that JSON has."""
    match value:
        case float() if not math.isfinite(value):
            return str(value)
        case int() if value.bit_length() > _MOST_DECIMAL_BITS:
            return hex(value)
        case None | str() | int() | float():
            return value
        case dict():
            return {str(plain(key)): plain(item) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return [plain(item) for item in value]
        case bytes() | bytearray():
            return base64.b64encode(value).decode()
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
    if dataclasses.is_dataclass(value):
        return {each.name: plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    return str(value)
