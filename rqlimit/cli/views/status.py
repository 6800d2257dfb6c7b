"""A snapshot, and limits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from rqlimit._durations import describe
from rqlimit._insight.model import Activity, KeyStatus, LimitStatus, QueueStatus, Status, WorkerStatus
from rqlimit._insight.wording import amount, counted, relative
from rqlimit.cli.views.parts import findings, seconds, table, text

_FINDINGS_SHOWN = 10


def status_view(status: Status) -> Iterator[RenderableType]:
    yield _headline(status)
    yield Text()
    yield from _attention(status)
    for section in (
        _queues_table(status),
        _activity_table(status),
        limits_table(status.limits),
        _workers_table(status),
        _groups_table(status),
        _schedules_table(status),
    ):
        if section:
            yield Text()
            yield section


def limits_table(limits: Sequence[LimitStatus]) -> Table | None:
    rows: list[Sequence[object]] = []
    for limit in limits:
        size = _size(limit.size, limit) + (" a key" if limit.is_keyed else "")
        rows.append((limit.name, size, amount(limit.used), limit.backlog, _limit_notes(limit, limit)))
        rows += (
            (f"  {key.key}", _size(key.size, limit), amount(key.used), key.backlog, _limit_notes(key, limit))
            for key in limit.keys
        )
        if (others := limit.backed_up_keys - sum(key.backlog > 0 for key in limit.keys)) > 0:
            rows.append((text(f"  and {counted(others, 'more key')}", "dim"), None, None, None, None))
    return table("LIMIT,>SIZE,>USED,>BACKLOG,NOTES", rows)


def _headline(status: Status) -> Text:
    facts = [f"Namespace {status.namespace}", counted(len(status.workers), "worker")]
    if used := status.memory.used:
        of_most = f" of {decimal(status.memory.most)}" if status.memory.most else ""
        facts.append(f"Redis uses {decimal(used)}{of_most}")
    return text(", ".join([*facts, f"{status.at:%H:%M:%S} UTC"]), "bold")


def _attention(status: Status) -> Iterator[RenderableType]:
    yield from findings(status.attention[:_FINDINGS_SHOWN])
    if len(status.attention) > _FINDINGS_SHOWN:
        yield text(f"`rqlimit doctor` lists {len(status.attention) - _FINDINGS_SHOWN} more.")
    if not status.attention:
        all_well = "Nothing needs attention." if status.queues else "There are no jobs and no workers."
        yield text(all_well, "green")


def _queues_table(status: Status) -> Table | None:
    rows = []
    for q in status.queues:
        counts = q.scheduled, q.queued, q.running, q.failed
        rows.append((q.name, *counts, seconds(q.oldest_wait), q.workers, _queue_notes(q)))
    return table("QUEUE,>SCHEDULED,>QUEUED,>RUNNING,>FAILED,>OLDEST,>WORKERS,NOTES", rows)


def _activity_table(status: Status) -> Table | None:
    parts: list[tuple[str, Activity]] = []
    for queue in status.queues:
        parts.append((queue.name, queue.activity))
        parts += ((f"  {task.name}", task.activity) for task in status.tasks if task.queue == queue.name)
    rows = []
    for name, a in parts:
        if a.succeeded or a.failed or a.retried or a.deferred:
            rate = f"{a.per_second:,.{0 if a.per_second >= 100 else 2}f}"
            wait = f"{seconds(a.wait_p50)}/{seconds(a.wait_p99)}"
            run = f"{seconds(a.run_p50)}/{seconds(a.run_p99)}"
            rows.append((name, rate, a.failed, a.retried + a.deferred, wait, run))
    return table("LAST MINUTE,>JOBS/S,>FAILED,>RETRIED,>WAIT P50/P99,>RUN P50/P99", rows)


def _workers_table(status: Status) -> Table | None:
    rows = (
        (f"{w.host}:{w.pid}", " ".join(w.queues), f"{w.running}/{w.concurrency}", _work(w, status))
        for w in status.workers
    )
    return table("WORKER,QUEUES,>BUSY,RUNNING", rows)


def _groups_table(status: Status) -> RenderableType | None:
    rows = (
        (g.id, g.pending, g.running, g.succeeded, g.failed, g.cancelled, relative(g.opened_at, status.at))
        for g in status.groups
    )
    oldest = table("GROUP,>PENDING,>RUNNING,>SUCCEEDED,>FAILED,>CANCELLED,>OPENED", rows)
    if oldest and (others := status.open_groups - len(status.groups)) > 0:
        return Group(oldest, text(f"and {counted(others, 'newer group')}", "dim"))
    return oldest


def _schedules_table(status: Status) -> Table | None:
    rows = (
        (s.task, s.description, relative(s.next_run_at, status.at) if s.is_served else "no worker")
        for s in status.schedules
    )
    return table("SCHEDULE,WHEN,>NEXT", rows)


def _size(size: int | None, limit: LimitStatus) -> str:
    if size is None:
        return "none"
    return f"{size:,}/{describe(limit.period)}" if limit.period else f"{size:,}"


def _limit_notes(part: LimitStatus | KeyStatus, limit: LimitStatus) -> Text:
    notes = [
        part.paused and "paused",
        part.retry_at and "backing off",
        part.override is not None and f"set; code says {limit.declared_size or 'nothing'}",
    ]
    return text(", ".join(note for note in notes if note), "yellow")


def _queue_notes(queue: QueueStatus) -> Text:
    notes = [
        queue.paused and "paused",
        queue.concurrency and counted(queue.concurrency, "slot"),
        queue.aging and f"aging {describe(queue.aging)}",
    ]
    return text(", ".join(note for note in notes if note), "yellow" if queue.paused else "")


def _work(worker: WorkerStatus, status: Status) -> str:
    """Each task, with how long its oldest job has run."""
    started = {job.task: job.at for job in reversed(worker.jobs)}
    return ", ".join(
        f"{task} ({seconds(max(0, (status.at - at).total_seconds()))})" for task, at in started.items()
    )
