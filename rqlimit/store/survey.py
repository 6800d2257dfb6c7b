"""Reading the state of queues, limits, workers and groups, in steps that are each short."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from rqlimit.store.controls import Declaration, GroupState
from rqlimit.store.request import Operation, Request
from rqlimit.store.store import Store
from rqlimit.store.text import quote, unquote

T = TypeVar("T")
_MEMBERS_AT_ONCE = 200


class Clock(NamedTuple):
    now: int
    """Milliseconds on the namespace's clock, as all times here are."""
    offset: int

    def moment(self, milliseconds: float) -> datetime:
        return datetime.fromtimestamp((milliseconds - self.offset) / 1000, UTC)


class Paused(Struct):
    by: str
    at: int
    ends: int | None = None


class QueueState(Struct):
    scheduled: int
    queued: int
    running: int
    slots: int
    """How much of its semaphore is taken."""
    failed: int
    waited: float | None = None
    size: int | None = None
    aging: int | None = None
    paused: Paused | None = None
    trees: dict[str, int] = {}

    @property
    def stray_tasks(self) -> list[str]:
        """Tasks with jobs that some worker handed back because it did not know them."""
        return sorted(unquote(tree.partition("/")[2]) for tree in self.trees if "/~" not in tree)


class GateState(Struct):
    used: float
    """Slots taken, or what a rate has admitted in its present window."""
    queued: int
    lanes: int
    declared: Declaration | None = None
    size: int | None = None
    override: int | None = None
    paused: Paused | None = None
    limit_paused: Paused | None = None
    retry_at: float = 0
    first_at: float = 0
    held_for: str | None = None
    tat: float = 0
    interval: float = 0
    allowed: float = 0


class LimitState(Struct):
    running: float
    backlog: int
    backed_up: int
    overridden: int
    gates: dict[str, GateState]
    declared: Declaration | None = None
    override: int | None = None
    paused: Paused | None = None


class WorkerState(Struct):
    started: int
    running: int
    claims: dict[str, str]
    ends: int = 0
    role: str = "worker"
    host: str = ""
    pid: int = 0
    queues: list[str] | dict[str, Any] = []
    concurrency: int = 0


class Position(Struct):
    """Where a job is in its lane, or on its worker."""

    kept: dict[str, float] = {}
    ahead: int | None = None
    length: int = 1
    head: str | None = None
    head_costs: dict[str, float] = {}
    leaves_at: int | None = None
    worker: str | None = None
    since: int = 0
    away: bool = False
    stopping: bool = False


def clock(store: Store) -> Operation[Clock]:
    return Clock(*(yield store.script("survey", "", 0)))


def queues(store: Store, names: Iterable[str]) -> Operation[dict[str, QueueState]]:
    found = yield from _describe(store, "queue", QueueState, map(quote, names))
    return {unquote(name): state for name, state in found.items()}


def limits(store: Store, names: Iterable[str], keys: int) -> Operation[dict[str, LimitState]]:
    """Each with up to `keys` of its most backed-up keys, and as many that have an override."""
    found = yield from _describe(store, "limit", LimitState, map(quote, names), keys)
    return {unquote(name): state for name, state in found.items()}


def gates(store: Store, ids: Iterable[str]) -> Operation[dict[str, GateState]]:
    return _describe(store, "gate", GateState, ids)


def workers(store: Store, claims: int) -> Operation[dict[str, WorkerState]]:
    """All that have a lease, live or not, each with a few of its claims."""
    ids = yield from scan(store, "ZSCAN", "leases")
    return (yield from _describe(store, "worker", WorkerState, sorted(map(bytes.decode, ids[::2])), claims))


def open_groups(store: Store, most: int) -> Operation[tuple[int, dict[str, GroupState]]]:
    """How many there are, and the oldest."""
    count = yield Request(("ZCARD", store.key("open-groups")))
    ids = yield Request(("ZRANGE", store.key("open-groups"), 0, most - 1))
    found = yield from _describe(store, "group", GroupState, map(bytes.decode, ids))
    return count, {unquote(name): state for name, state in found.items()}


def position(store: Store, job_id: str) -> Operation[Position]:
    return (yield from _describe(store, "job", Position, [job_id])).get(job_id) or Position()


def anyone_knows(store: Store, worker_ids: Iterable[str], task: str) -> Operation[bool]:
    for worker in worker_ids:
        if (yield Request(("SISMEMBER", store.key(f"tasks:{worker}"), quote(task)))):
            return True
    return False


def names(store: Store) -> Operation[tuple[set[str], set[str]]]:
    """The queues and the limits that have jobs or settings, without those of `acquire` and of groups."""
    queue_names = (yield from scan(store, "HSCAN", "queues"))[::2]
    queue_names += yield from scan(store, "SSCAN", "failed-queues")
    limit_names = (yield from scan(store, "HSCAN", "limits", "[^~]*"))[::2]
    for total in (yield from scan(store, "HSCAN", "counts", "* [^~]*"))[::2]:
        what, _, name = total.partition(b" ")
        (limit_names if what in (b"used", b"backlog") else queue_names).append(name)
    return {unquote(name) for name in queue_names if name[:1] != b"~"}, set(map(unquote, limit_names))


def scan(store: Store, command: str, key: str, pattern: str = "*") -> Operation[list[bytes]]:
    found, cursor = [], b"0"
    while True:
        cursor, page = yield Request((command, store.key(key), cursor, "MATCH", pattern, "COUNT", 1000))
        found += page
        if not int(cursor):
            return found


def _describe(
    store: Store, kind: str, form: type[T], quoted: Iterable[str], members: int = 0
) -> Operation[dict[str, T]]:
    found, left, step = {}, list(quoted), max(1, _MEMBERS_AT_ONCE // (2 + 2 * members))
    for start in range(0, len(left), step):
        page = left[start : start + step]
        _, _, *texts = yield store.script("survey", kind, members, *page)
        for name, text in zip(page, texts, strict=True):
            if text:
                found[name] = msgspec.json.decode(text, type=form, strict=False)
    return found
