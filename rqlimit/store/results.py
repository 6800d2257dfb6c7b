"""Reading what becomes of jobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rqlimit.store.header import ErrorReport, Header, Outcome, read_error, read_header, read_outcome
from rqlimit.store.request import Operation, Request
from rqlimit.store.store import Store
from rqlimit.store.text import quote

PENDING, MISSING = 0, -1
STREAM_MARK = "\2"
START = "0-0"


def ordinal(cursor: str) -> int:
    """How many of a group's outcomes there are up to this cursor."""
    return int(cursor.partition("-")[2])


def watch(store: Store, reader: str, jobs: Sequence[tuple[str, str]]) -> Operation[list[bytes | int]]:
    """For each (id, group): its outcome, MISSING, or PENDING once the reader is subscribed to it."""
    replies: list[bytes | int] = []
    while page := jobs[len(replies) : len(replies) + 500]:
        parts = [part for job_id, group in page for part in (job_id, group and quote(group))]
        replies += yield store.script("watch", reader, *parts)
    return replies


def read_replies(
    store: Store, reader: str, cursor: str, block_seconds: float
) -> Operation[tuple[str, list[bytes]]]:
    """The new cursor, and topic, message, topic, message, ..."""
    stream = store.key(f"replies:{reader}")
    command = ("XREAD", "COUNT", 32, "BLOCK", int(block_seconds * 1000), "STREAMS", stream, cursor)
    reply = yield Request(command, blocks_seconds=block_seconds)
    if not reply:
        return cursor, []
    entries = reply[0][1]
    return entries[-1][0].decode(), [field for _, fields in entries for field in fields]


def trim_replies(store: Store, reader: str, cursor: str) -> Operation[None]:
    return _trim(store.key(f"replies:{reader}"), cursor)


def _trim(stream: str, cursor: str) -> Operation[None]:
    time, number = cursor.split("-")
    yield Request(("XTRIM", stream, "MINID", f"{time}-{int(number) + 1}"))


class Stream(NamedTuple):
    """A group's "results" or a job's "updates"."""

    kind: str
    owner: str
    """The quoted id of the group, or the id of the job."""

    @property
    def topic(self) -> str:
        return f"{STREAM_MARK}{self.kind}:{self.owner}"

    def read(self, store: Store, cursor: str, count: int) -> Operation[list[tuple[str, bytes, bytes]]]:
        """The entries after `cursor`, each as its own cursor, a name and a value."""
        entries = yield Request(("XRANGE", self._key(store), f"({cursor}", "+", "COUNT", count))
        return [(entry.decode(), name, value) for entry, (name, value) in entries]

    def follow(self, store: Store, reader: str, cursor: str) -> Operation[bytes | None]:
        """None if there is more to read. Otherwise subscribes, and gives the owner's state (see follow.lua)."""
        state: bytes = yield store.script("follow", reader, self.kind, self.owner, cursor)
        return None if state == b"more" else state

    def trim(self, store: Store, cursor: str) -> Operation[None]:
        return _trim(self._key(store), cursor)

    def _key(self, store: Store) -> str:
        return store.key(f"{self.kind}:{self.owner}")


class Attempt(NamedTuple):
    number: int
    ended_ms: int
    error: ErrorReport


class Standing(NamedTuple):
    """Where a job stands. `payload`, `worker`, `errors` and the outcome's body need a full inspection."""

    status: str
    """"scheduled", "queued" or "running"; empty once there is an outcome."""
    outcome: Outcome | None
    header: Header | None
    payload: bytes
    run_at_micros: int | None
    worker: str
    errors: list[Attempt]


def inspect(store: Store, job_id: str, group: str = "", *, full: bool = False) -> Operation[Standing | None]:
    reply = yield store.script("inspect", job_id, quote(group), "full" if full else "")
    if not reply:
        return None
    status, outcome, record, run_at, worker, errors = reply
    text, _, payload = record.partition(b"\n")
    header = read_header(text) if text else None
    if full and header and header.big:
        payload = (yield Request(("HGET", store.key("payloads"), job_id))) or b""
    attempts = [
        Attempt(int(number), int(ended), read_error(error))
        for number, ended, error in (entry.split(b" ", 2) for entry in errors)
    ]
    return Standing(
        status.decode(),
        read_outcome(outcome) if outcome else None,
        header,
        payload,
        int(run_at) if run_at else None,
        worker.decode(),
        attempts,
    )
