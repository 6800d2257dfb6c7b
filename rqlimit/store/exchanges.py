"""A worker's side of Redis: its lease, its exchanges, and its wake-ups."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec

from rqlimit._errors import LeaseLost
from rqlimit.store.request import Operation, Request
from rqlimit.store.store import Store
from rqlimit.store.text import quote

Report: TypeAlias = tuple[bytes, bytes]
MOST_JOBS = 256
"""How many jobs one exchange may report, and how many it may claim."""
MOST_BYTES = 2**21


def how_many_fit(sizes: Iterable[int]) -> int:
    """How many of these one request or reply takes: up to the first that passes MOST_BYTES."""
    count = total = 0
    for size in sizes:
        count, total = count + 1, total + size
        if total > MOST_BYTES:
            break
    return count


def report(kind: str, job_id: str, body: bytes = b"", **details: Any) -> Report:
    """One thing to say about a job. lua/lib/reports.lua has the kinds and their details."""
    return msgspec.json.encode({"kind": kind, "id": job_id, **details}), body


def jobs_changed_by(reports: Iterable[Report]) -> set[str]:
    """The jobs whose claims these reports will end, suspend or resume."""
    said = (msgspec.json.decode(text) for text, _ in reports)
    return {each["id"] for each in said if each["kind"] not in ("settle", "redate", "update")}


def plan(steps: Iterable[tuple[str, int | None]]) -> bytes:
    """Where to claim: each queue in turn, up to so many jobs. None only resumes the worker's own jobs."""
    return " ".join(f"{quote(queue)} {'-' if most is None else most}" for queue, most in steps).encode()


def own_queue(worker: str) -> str:
    """The (quoted) queue in which a process's calls of `acquire` wait."""
    return f"~{worker}"


class Exchange(NamedTuple):
    number: int
    want: int
    plan: bytes
    reports: Sequence[Report]
    successes: Sequence[str | bytes]
    """Id, result, id, result, ..."""
    lead_ms: int = 0
    """How long after the call its claims are expected to start. Rates count them from then."""


class Reply(NamedTuple):
    state: bytes
    """b"ok"; or, with all of the worker's claims in `claims`, b"repeat" or b"gap" (Redis has lost writes)."""
    now_ms: int
    offset_ms: int
    """How far the namespace's clock is ahead of Redis's wall clock."""
    wait_ms: int
    """When to exchange again at the latest, or -1."""
    first_token: int
    has_semaphore: int
    cancels: list[bytes]
    """Id, reason, ..."""
    claims: list[bytes]
    """Id, record, place, ..."""


def exchange(store: Store, worker: str, request: Exchange) -> Operation[Reply]:
    number, want, steps, reports, successes, lead_ms = request
    parts = [part for pair in reports for part in pair] if reports else ()
    reply = yield store.script(
        "exchange", worker, number, want, steps, lead_ms, len(reports), *parts, *successes
    )
    if reply[0] == b"lost":
        raise LeaseLost(f"The lease of worker {worker} has run out, and its jobs were taken back.")
    return Reply(*reply)


def join(store: Store, worker: str, description: Mapping[str, Any], tasks: Iterable[str]) -> Operation[None]:
    """Take out a lease. The description needs `lease`, in ms; the rest is for `status`."""
    yield store.script("join", worker, msgspec.json.encode(description), *map(quote, tasks))


def renew(store: Store, workers: Iterable[str], longest_silence_ms: int) -> Operation[tuple[bool, list[str]]]:
    """Returns whether expired leases remain to be taken back, and which of these leases are gone."""
    has_more, lost = yield store.script("renew", longest_silence_ms, *workers)
    return bool(has_more), [worker.decode() for worker in lost]


def dismiss(
    store: Store, worker: str, last_words: Sequence[Exchange] = (), crash: str | None = None
) -> Operation[None]:
    """End the lease of a worker that has stopped, after delivering what it had left to report."""
    try:
        for request in last_words:
            yield from exchange(store, worker, request._replace(want=0, plan=b""))
    except LeaseLost:
        pass
    while not (yield store.script("dismiss", worker, "crashed" if crash else "stopped", crash or "")):
        pass


def await_work(store: Store, queues: Iterable[str], seconds: int) -> Operation[bool]:
    """Block until one of the queues may have a job to start."""
    return _await_token([store.key(f"wake:{quote(queue)}") for queue in queues], seconds)


def await_notice(store: Store, worker: str, seconds: int, *, keeps_time: bool) -> Operation[bool]:
    """Block until there is news for this worker, or a due time that no worker knows of."""
    keys = [store.key(f"wake:~{worker}"), store.key("alarm")]
    return _await_token(keys if keeps_time else keys[:1], seconds)


def _await_token(keys: list[str], seconds: int) -> Operation[bool]:
    return bool((yield Request(("BZPOPMIN", *keys, seconds), blocks_seconds=seconds)))


def large_payloads(store: Store, jobs: Sequence[tuple[str, int]]) -> Operation[list[bytes]]:
    """The arguments of each (id, most bytes that they take), in replies of a bounded size."""
    payloads: list[bytes] = []
    while rest := jobs[len(payloads) :]:
        page = rest[: how_many_fit(size for _, size in rest)]
        reply = yield Request(("HMGET", store.key("payloads"), *[job_id for job_id, _ in page]))
        payloads += [payload or b"" for payload in reply]
    return payloads


def has_work(store: Store, worker: str, queues: Iterable[str]) -> Operation[bool]:
    """Whether a burst has anything left to wait for."""
    return bool((yield store.script("outlook", worker, *map(quote, queues))))


class QueueLoad(NamedTuple):
    name: str
    depth: int
    """Jobs that are due and have not started."""
    age: float
    """Seconds for which the oldest of them has waited."""
    unfinished: int
    """Jobs that are scheduled, queued or running."""


def loads(store: Store, queues: Sequence[str]) -> Operation[list[QueueLoad]]:
    reply = yield store.script("loads", *map(quote, queues))
    return [
        QueueLoad(name, depth, age_ms / 1000, unfinished)
        for name, (depth, age_ms, unfinished) in zip(queues, reply, strict=True)
    ]


def semaphores(store: Store, queues: Iterable[str]) -> Operation[list[int | None]]:
    settings = yield Request(("HMGET", store.key("queues"), *map(quote, queues)))
    return [msgspec.json.decode(text or b"{}").get("size") for text in settings]


def eviction_risk(store: Store) -> Operation[str | None]:
    """The eviction policy, if it could delete live jobs. Not every server tells."""
    lines = (yield Request(("INFO", "memory"))).decode().splitlines()
    info = dict(line.split(":", 1) for line in lines if ":" in line)
    policy: str = info.get("maxmemory_policy", "")
    return policy if policy.startswith("allkeys") and info.get("maxmemory", "0") != "0" else None
