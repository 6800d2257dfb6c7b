"""A job's header and its outcome, as they are stored. All names in a header are quoted (see text.py)."""

from __future__ import annotations

from typing import Annotated, NamedTuple

import msgspec

from rqlimit._errors import CorruptJob
from rqlimit.store.text import unquote

DEFAULT_RESULT_TTL_MS = 3_600_000
LARGEST_INLINE_PAYLOAD = 2048
"""Larger arguments stay out of the claiming script, whose time would otherwise grow with them."""


class Batching(msgspec.Struct, omit_defaults=True):
    size: int
    wait: int
    summed: dict[str, bool] = {}
    """The limits at which items' costs add up."""


class Header(msgspec.Struct, omit_defaults=True):
    """Times are milliseconds. Defaults are left out, and lua/lib/headers.lua knows the same ones."""

    task: str
    queue: str = "default"
    priority: int = 0
    gates: dict[str, float] = {}
    """What the job costs at each of its gates."""
    fair: str = ""
    group: str = ""
    capped: bool = False
    """Its group has a concurrency."""
    after: str = ""
    """The group at whose close it is to be enqueued."""
    batch: Batching | None = None
    big: Annotated[int, msgspec.Meta(ge=0, le=29)] = 0
    """Unless this is 0, its arguments are stored apart, and take fewer than 2**big bytes."""
    permit: bool = False
    """It stands for a call of `acquire`."""
    result_ttl: int = DEFAULT_RESULT_TTL_MS
    failed_ttl: int | None = None
    trace: dict[str, str] = {}

    # The scripts add these. They also keep `ticket`, `unique`, `merge`, `merged_at`, `errors`, `updates`,
    # `lapses`, `crashes`, `losses` and `kept`, which only they read.
    attempt: int = 0
    """Attempts used up."""
    ran: bool = False
    suspect: bool = False
    """It may have killed its process, and so runs alone."""
    stray: bool = False
    """A worker did not know its task."""
    expires_at: int | None = None
    deferred_at: int | None = None
    """When it first raised RetryAfter in this attempt."""
    snoozed_at: int | None = None
    failed: int | None = None
    away: bool = False
    rider: str = ""
    """The first job of the batch that it runs in."""

    def encode(self) -> bytes:
        return _encode(self) + b"\n"


_encode = msgspec.json.Encoder().encode
_decode_header = msgspec.json.Decoder(Header, strict=False).decode


def read_header(text: bytes) -> Header:
    try:
        return _decode_header(text)
    except ValueError as error:
        raise CorruptJob(f"The job's record in Redis cannot be read: {error}") from None


class ErrorReport(msgspec.Struct):
    """An exception, described."""

    type_name: str
    message: str
    bases: list[str]
    traceback: str = ""

    def encode(self) -> bytes:
        return _encode(self)


def read_error(text: bytes) -> ErrorReport:
    return msgspec.json.decode(text, type=ErrorReport)


SUCCEEDED, FAILED, CANCELLED = b"sfc"


class Outcome(NamedTuple):
    code: int
    attempt: int
    finished_ms: int
    queue: str
    task: str
    body: bytes


def read_outcome(data: bytes) -> Outcome:
    label, _, body = data.partition(b"\n")
    try:
        attempt, finished, queue, task = label[1:].split(b" ", 3)
        return Outcome(label[0], int(attempt), int(finished), unquote(queue), unquote(task), body)
    except ValueError:
        raise CorruptJob("The job's outcome in Redis cannot be read.") from None
