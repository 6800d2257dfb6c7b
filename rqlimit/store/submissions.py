"""Enqueueing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import msgspec

from rqlimit._errors import (
    CostTooHigh,
    EnqueueUncertain,
    GroupClosed,
    LeaseLost,
    RedisUnavailable,
    RqlimitError,
)
from rqlimit.store.receipts import Receipt
from rqlimit.store.request import Argument, Operation
from rqlimit.store.store import Store
from rqlimit.store.text import split_gate, unquote

Submission: TypeAlias = tuple[str, bytes, bytes, bytes]
"""A job's id, its header, its encoded Placing, and its arguments."""

MOST_WEIGHT = 600


class Merge(msgspec.Struct, omit_defaults=True):
    kind: str
    key: str
    period: int
    max_wait: int | None = None


class Placing(msgspec.Struct, omit_defaults=True):
    """What matters only while a job is taken in. Durations are ms; `at` is in wall-clock microseconds."""

    delay: int | None = None
    at: int | None = None
    expires: dict[str, int] | None = None
    """{"at": time} or {"after": duration}."""
    named: bool = False
    """The id is the user's, and may exist."""
    unique: str | None = None
    driver: str | None = None
    """The run of a named group's driver that makes this call."""
    merge: Merge | None = None
    oversize: list[str] | None = None
    """Gates whose cost is above the declared size. An operator may have raised it."""
    parent: dict[str, str] | None = None
    """The `worker` and `job` that add this job to their group, and must still hold their claim."""

    def encode(self) -> bytes:
        text = msgspec.json.encode(self)
        return b"" if text == b"{}" else text


def weight(submission: Submission, previous_header: bytes) -> int:
    """A job's share of one call, out of MOST_WEIGHT: its bytes, and whether it can be added in bulk."""
    _, header, placing, payload = submission
    is_in_bulk = not placing and header == previous_header
    header_weight = 1 if is_in_bulk else 2 + (len(header) >> 4)  # A header grows with its gates.
    return header_weight + (len(payload) >> 10)


def enqueue(store: Store, submissions: Sequence[Submission]) -> Operation[dict[str, str | RqlimitError]]:
    """Returns, for each job not enqueued under its own id, the id of the job that stands for it, or why not.

    Raises EnqueueUncertain if Redis stops answering after the jobs were sent.
    """
    arguments: list[Argument] = []
    last_header = last_placing = b""
    count_at = count = 0
    for job_id, header, placing, payload in submissions:
        if header != last_header or placing != last_placing:
            last_header, last_placing, count_at, count = header, placing, len(arguments) + 2, 0
            arguments += (header, placing, 0)
        arguments += (job_id, payload)
        arguments[count_at] = count = count + 1
    try:
        with Receipt(store) as call:
            request = store.script("enqueue", *call, *arguments)
            request.durable = True
            reply = yield request
    except RedisUnavailable as error:
        if error.sent:
            raise EnqueueUncertain([submission[0] for submission in submissions], str(error)) from error
        raise
    return {
        reply[index].decode(): _verdict(reply[index + 1], reply[index + 2].decode())
        for index in range(0, len(reply), 3)
    }


def _verdict(code: bytes, detail: str) -> str | RqlimitError:
    if code == b"same":
        return detail
    if code == b"closed":
        return GroupClosed(f"Group {unquote(detail)} has ended or was cancelled, and takes no more jobs.")
    if code == b"lost":
        return LeaseLost(f"This run of job {detail} has lost its lease, so it may not add jobs to its group.")
    limit, key = split_gate(detail)
    where = "" if key is None else f" for the key {key!r}"
    return CostTooHigh(
        f"The job costs more than the whole size of the limit {limit!r}{where}, so it could never start. "
        "Split the work, or raise the limit."
    )
