"""Walking over jobs, a few hundred to a request. Each walk hands its rows to a function, which may stop it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from rqlimit._errors import CorruptJob
from rqlimit.store.header import FAILED, SUCCEEDED, Header, read_header, read_outcome
from rqlimit.store.request import Operation, Request
from rqlimit.store.store import Store
from rqlimit.store.survey import Clock, scan
from rqlimit.store.text import gate_id, quote, unquote

_LANES_AT_ONCE = 250


class Row(NamedTuple):
    id: str
    status: str
    header: Header
    at: float
    """When it is or was due, started, or ended; in ms on the namespace's clock."""
    worker: str | None = None
    error_type: str | None = None
    error_message: str | None = None


Visit: TypeAlias = Callable[[list[Row]], bool]
"""Returns whether to go on. So does each walk."""


class GateFilter:
    """All of a limit's gates, or that of one key. A long key may be given whole, or shortened as it is shown."""

    def __init__(self, limit: str, key: str | None) -> None:
        self.limit = quote(limit)
        self._key = key
        self._gate = gate_id(limit, key)
        self.prefix = self.limit if key is None else f"{self.limit}={quote(key.partition('#')[0][:40])}"
        """How each of these gates starts, whether or not its key is shortened."""

    def matches(self, gates: Iterable[str]) -> bool:
        return any(map(self._is_wanted, gates))

    def _is_wanted(self, gate: str) -> bool:
        limit, _, key = gate.partition("=")
        if limit != self.limit:
            return False
        return self._key is None or gate == self._gate or ("#" in key and unquote(key) == self._key)


def running(store: Store, visit: Visit) -> Operation[bool]:
    for worker in sorted(map(bytes.decode, (yield from scan(store, "ZSCAN", "leases"))[::2])):
        cursor = None
        while cursor is None or int(cursor):
            cursor, page = yield Request(("HSCAN", store.key(f"claims:{worker}"), cursor or 0, "COUNT", 500))
            pairs = zip(page[::2], page[1::2], strict=True)
            rows = [claim_row(worker, job_id.decode(), claim) for job_id, claim in pairs if job_id]
            if not visit(sorted(rows, key=lambda row: row.at)):
                return False
    return True


def claim_row(worker: str, job_id: str, claim: bytes) -> Row:
    text, _, grant = claim.partition(b"\n")
    return Row(job_id, "running", _header(text), int(grant.split()[-1]), worker)


def queued(store: Store, queue: str, gates: GateFilter | None, clock: Clock, visit: Visit) -> Operation[bool]:
    """Lane by lane, starting with those that have waited longest. Lanes that lack the `gates` are not read.

    Jobs that came after the walk began are left out, so that it ends however fast they come.
    """
    index = store.key(f"lanes:{quote(queue)}")
    pattern = f"*|{gates.prefix}*" if gates else "*"
    last_place = int((yield Request(("HGET", store.key("meta"), "place"))) or 0)
    highest = str(max(last_place, (clock.now + 1) * 1000))

    def row(job_id: str, score: float, text: bytes) -> Row:
        return Row(job_id, "queued", _header(text, quote(queue)), score / 1000)

    def read(lanes: Sequence[bytes]) -> Operation[bool]:
        wanted = [lane for lane in map(bytes.decode, lanes) if not gates or gates.matches(_gates_of(lane))]
        return _browse(store, "up", highest, [store.key(f"lane:{lane}") for lane in wanted], row, visit)

    oldest = yield Request(("ZRANGE", index, 0, _LANES_AT_ONCE - 1))
    if not (yield from read(oldest)):
        return False
    seen, cursor = set(oldest), None
    while len(oldest) == _LANES_AT_ONCE and (cursor is None or int(cursor)):
        cursor, page = yield Request(("ZSCAN", index, cursor or 0, "MATCH", pattern, "COUNT", 1000))
        if not (yield from read([lane for lane in page[::2] if lane not in seen])):
            return False
    return True


def scheduled(store: Store, clock: Clock, visit: Visit, *, only_due: bool = False) -> Operation[bool]:
    """Delayed jobs and then dated ones, soonest first. Those that are due are "queued"."""

    def row(offset: int, job_id: str, score: float, text: bytes) -> Row:
        due = score / 1000 + offset
        return Row(job_id, "scheduled" if due > clock.now else "queued", _header(text), due)

    for name, offset in (("scheduled", 0), ("dated", clock.offset)):
        highest = str((clock.now - offset) * 1000) if only_due else ""
        make = functools.partial(row, offset)
        if not (yield from _browse(store, "up", highest, [store.key(name)], make, visit)):
            return False
    return True


def failed(store: Store, queue: str, visit: Visit) -> Operation[bool]:
    """Latest first."""

    def row(job_id: str, score: float, text: bytes, type_name: bytes, message: bytes) -> Row:
        error = type_name.decode(), message.decode(errors="ignore")  # It may be cut inside a character.
        return Row(job_id, "failed", _header(text, quote(queue)), score, None, *error)

    return _browse(store, "down", "", [store.key(f"failed:{quote(queue)}")], row, visit)


def finished(store: Store, visit: Visit) -> Operation[bool]:
    """Jobs that succeeded or were cancelled, for as long as their outcomes are kept, in no order."""
    cursor = None
    while cursor is None or int(cursor):
        cursor, page = yield store.script("finished", cursor or 0)
        rows = []
        for job_id, outcome in zip(page[::2], map(read_outcome, page[1::2]), strict=True):
            if outcome.code != FAILED:
                header = Header(quote(outcome.task), quote(outcome.queue), attempt=outcome.attempt - 1)
                status = "succeeded" if outcome.code == SUCCEEDED else "cancelled"
                rows.append(Row(job_id.decode(), status, header, outcome.finished_ms))
        if not visit(rows):
            return False
    return True


def _browse(
    store: Store, direction: str, highest: str, keys: list[str], make: Callable[..., Row], visit: Visit
) -> Operation[bool]:
    after = (b"", b"")
    while keys:
        page = keys[:_LANES_AT_ONCE]
        done, rows = yield store.script("browse", direction, highest, *after, *page)
        after = (b"", b"") if done == len(page) else (rows[-1][2], rows[-1][0])
        keys = keys[done:]
        if not visit([make(job_id.decode(), float(score), *rest) for _, job_id, score, *rest in rows]):
            return False
    return True


def _gates_of(lane: str) -> list[str]:
    _tree, _priority, _strand, *gates = lane.split("|")
    return gates


@functools.lru_cache(256)
def _header(text: bytes, queue: str = "default") -> Header:
    try:
        return read_header(text)
    except CorruptJob:
        return Header("unknown", queue)
