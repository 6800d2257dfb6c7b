"""A snapshot of a namespace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime

from rqlimit._checks import whole_number
from rqlimit._insight import attention
from rqlimit._insight.jobs import summary
from rqlimit._insight.model import (
    Activity,
    GroupStatus,
    KeyStatus,
    LimitStatus,
    Memory,
    Pause,
    QueueStatus,
    ScheduleStatus,
    Status,
    TaskStatus,
    WorkerStatus,
)
from rqlimit.store import health, listings, schedules, survey, tallies
from rqlimit.store.controls import GroupState
from rqlimit.store.request import Operation
from rqlimit.store.store import Store
from rqlimit.store.survey import Clock, GateState, LimitState, Paused, QueueState, WorkerState
from rqlimit.store.tallies import Figures, percentile
from rqlimit.store.text import split_gate

KEYS_SHOWN = 5
_MOST_KEYS = 200
_JOBS_SHOWN = 10
_GROUPS_SHOWN = 20


def read_status(store: Store, keys: int = KEYS_SHOWN) -> Operation[Status]:
    """Its cost grows with the queues, limits, tasks and workers, and not with jobs or keys."""
    clock = yield from survey.clock(store)
    leased = yield from survey.workers(store, _JOBS_SHOWN)
    workers = live_workers(leased, clock)
    seconds, figures = yield from tallies.read(store, clock)
    by_queue: dict[str, Figures] = defaultdict(Figures)
    for (queue, _), each in figures.items():
        by_queue[queue].add(each)

    queue_names, limit_names = yield from survey.names(store)
    queue_names.update(by_queue, *(worker.queues for worker in workers))
    queues = []
    for name, state in (yield from survey.queues(store, sorted(queue_names))).items():
        serving = [worker.id for worker in workers if name in worker.queues]
        activity = _activity(by_queue[name], seconds)
        queues.append((yield from _queue(store, name, state, serving, activity, clock)))

    open_groups, groups = yield from survey.open_groups(store, _GROUPS_SHOWN)
    info = yield from health.server_info(store, "memory")
    used, most = (int(info.get(name, 0)) or None for name in ("used_memory", "maxmemory"))
    status = Status(
        namespace=store.namespace,
        at=clock.moment(clock.now),
        attention=[],
        queues=queues,
        tasks=[
            TaskStatus(task, queue, _activity(each, seconds))
            for (queue, task), each in sorted(figures.items())
        ],
        limits=(yield from _limits(store, limit_names, keys, clock)),
        workers=workers,
        open_groups=open_groups,
        groups=[_group(name, progress, clock) for name, progress in groups.items()],
        schedules=(yield from _schedules(store)),
        memory=Memory(used, most, info.get("maxmemory_policy")),
    )
    stranded = sum(worker.running for worker in leased.values() if worker.ends <= clock.now)
    return replace(status, attention=attention.findings(status, stranded))


def read_limits(store: Store, name: str | None, keys: int) -> Operation[list[LimitStatus]]:
    """All limits, or the one with this name if it exists."""
    clock = yield from survey.clock(store)
    _, names = yield from survey.names(store)
    return (yield from _limits(store, names if name is None else names & {name}, keys, clock))


def live_workers(leased: dict[str, WorkerState], clock: Clock) -> list[WorkerStatus]:
    workers = [
        _worker(name, state, clock)
        for name, state in leased.items()
        if state.role == "worker" and state.ends > clock.now
    ]
    return sorted(workers, key=lambda worker: (worker.host, worker.pid))


def pause_of(paused: Paused | None, clock: Clock) -> Pause | None:
    """None once it has run out."""
    if not paused or (paused.ends and paused.ends <= clock.now):
        return None
    return Pause(paused.by, clock.moment(paused.at), clock.moment(paused.ends) if paused.ends else None)


def _worker(name: str, state: WorkerState, clock: Clock) -> WorkerStatus:
    rows = [listings.claim_row(name, job_id, claim.encode()) for job_id, claim in state.claims.items()]
    return WorkerStatus(
        id=name,
        host=state.host,
        pid=state.pid,
        queues=list(state.queues),
        concurrency=state.concurrency,
        running=state.running,
        started_at=clock.moment(state.started),
        lease_ends_at=clock.moment(state.ends),
        jobs=[summary(row, clock) for row in sorted(rows, key=lambda row: row.at)],
    )


def _group(name: str, progress: GroupState, clock: Clock) -> GroupStatus:
    return GroupStatus(
        id=name,
        opened_at=clock.moment(progress.opened),
        total=progress.total,
        pending=progress.pending,
        running=progress.running,
        succeeded=progress.succeeded,
        failed=progress.failed,
        cancelled=progress.cancelled,
        concurrency=progress.size,
    )


def _schedules(store: Store) -> Operation[list[ScheduleStatus]]:
    found = yield from schedules.list_schedules(store)
    return [ScheduleStatus(s.task, s.description, s.next_run, s.is_served, s.last_job_id) for s in found]


def _queue(
    store: Store, name: str, state: QueueState, serving: list[str], activity: Activity, clock: Clock
) -> Operation[QueueStatus]:
    unknown = []
    for task in state.stray_tasks:
        if not (yield from survey.anyone_knows(store, serving, task)):
            unknown.append(task)
    return QueueStatus(
        name=name,
        scheduled=state.scheduled,
        queued=state.queued,
        running=state.running,
        failed=state.failed,
        oldest_wait=None if state.waited is None else round(state.waited / 1000, 3),
        workers=len(serving),
        concurrency=state.size,
        aging=state.aging and state.aging / 1000,
        paused=pause_of(state.paused, clock),
        unknown_tasks=unknown,
        activity=activity,
    )


def _limits(store: Store, names: Iterable[str], keys: int, clock: Clock) -> Operation[list[LimitStatus]]:
    states = yield from survey.limits(store, sorted(names), whole_number(keys, "keys", 1, _MOST_KEYS))
    return [_limit(name, state, clock) for name, state in states.items()]


def _limit(name: str, state: LimitState, clock: Clock) -> LimitStatus:
    declared = state.declared
    period = declared.period / 1000 if declared and declared.period else None
    whole = next((gate for gate_id, gate in state.gates.items() if "=" not in gate_id), None)
    keys = [_key(gate_id, gate, clock) for gate_id, gate in state.gates.items() if "=" in gate_id]
    return LimitStatus(
        name=name,
        kind="rate" if period else "concurrency" if declared else "undeclared",
        size=None if not declared else declared.size if state.override is None else state.override,
        declared_size=declared.size if declared else None,
        override=state.override,
        period=period,
        ordered=bool(declared and declared.ordered),
        is_keyed=bool(keys) or (state.running > 0 and not whole),
        used=max((gate.used for gate in state.gates.values()), default=0) if period else state.running,
        backlog=state.backlog,
        paused=pause_of(state.paused, clock),
        retry_at=_retry_at(whole, clock) if whole else None,
        backed_up_keys=state.backed_up - bool(whole and whole.queued),
        overridden_keys=state.overridden,
        keys=sorted(keys, key=lambda key: (-key.backlog, key.key)),
    )


def _key(gate_id: str, gate: GateState, clock: Clock) -> KeyStatus:
    return KeyStatus(
        key=split_gate(gate_id)[1] or "",
        size=gate.size,
        used=gate.used,
        backlog=gate.queued,
        override=gate.override,
        paused=pause_of(gate.paused, clock),
        retry_at=_retry_at(gate, clock),
        is_shortened="#" in gate_id,
    )


def _retry_at(gate: GateState, clock: Clock) -> datetime | None:
    return clock.moment(gate.retry_at) if gate.retry_at > clock.now else None


def _activity(figures: Figures, seconds: float) -> Activity:
    recent = {name: figures.endings[name] for name in ("succeeded", "failed", "retried", "deferred")}
    return Activity(
        **recent,
        per_second=round((recent["succeeded"] + recent["failed"]) / seconds, 3),
        wait_p50=percentile(figures.wait, 0.5),
        wait_p99=percentile(figures.wait, 0.99),
        run_p50=percentile(figures.run, 0.5),
        run_p99=percentile(figures.run, 0.99),
        totals={name: figures.totals[name] for name in recent},
    )
