"""Numbers, times and shell commands in sentences, and the model as JSON."""

from __future__ import annotations

import base64
import dataclasses
import math
import shlex
from datetime import date, datetime, time
from typing import Any

from rqlimit._durations import describe


def command(namespace: str, verb: str, *arguments: object, **options: object) -> str:
    """An rqlimit command that a shell and click both read back as meant, whatever is in the names."""
    words, given = [], [str(argument) for argument in arguments]
    for name, value in {**options, "namespace": None if namespace == "default" else namespace}.items():
        if value is not None:
            words += [f"--{name}", str(value)]
    words = [*words, "--", *given] if any(word.startswith("-") for word in given) else [*given, *words]
    return " ".join(["rqlimit", verb, *map(_shell_word, words)])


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
    return describe(
        round(seconds) if seconds >= 10 else round(seconds, 1) if seconds >= 1 else max(0, seconds)
    )


def relative(moment: datetime, now: datetime) -> str:
    seconds = (moment - now).total_seconds()
    return f"in {span(seconds)}" if seconds > 0 else f"{span(-seconds)} ago"


def when(moment: datetime, now: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC ({relative(moment, now)})"


def plain(value: Any) -> Any:
    """Any of the model, or a job's arguments or result, in the types that JSON has."""
    match value:
        case float() if not math.isfinite(value):
            return str(value)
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
    if dataclasses.is_dataclass(value):
        return {each.name: plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    return str(value)
