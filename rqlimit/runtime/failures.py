"""Describing an exception as bounded text, whatever it does when asked."""

from __future__ import annotations

import traceback

from rqlimit._errors import qualified_name
from rqlimit.store.header import ErrorReport

_LONGEST_MESSAGE = 4_000
_LONGEST_TRACEBACK = 16_000


def describe_error(error: BaseException) -> ErrorReport:
    kind = type(error)
    try:
        message = str(error)
    except BaseException:
        message = "<it could not be printed>"
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    try:
        lines = traceback.format_exception(kind, error, frames)
    except BaseException:
        lines = ["Traceback (most recent call last):\n", *traceback.format_tb(frames), kind.__name__]
    return ErrorReport(
        _bounded(kind.__name__, 200),
        _bounded(message, _LONGEST_MESSAGE),
        [_bounded(qualified_name(base), 400) for base in kind.__mro__[:-1]],
        _bounded("".join(_bounded(line, _LONGEST_MESSAGE) for line in lines), _LONGEST_TRACEBACK),
    )


def _bounded(text: str, longest: int) -> str:
    if len(text) > longest:
        half = longest // 2
        text = f"{text[:half]} ... ({len(text) - 2 * half:,} characters left out) ... {text[-half:]}"
    return text.encode(errors="backslashreplace").decode()
