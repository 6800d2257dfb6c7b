"""A snapshot, and limits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text

from rqlimit._durations import describe
from rqlimit._insight.model import Activity, KeyStatus, LimitStatus, QueueStatus, Status, WorkerStatus
from rqlimit._insight.wording import amount, counted, relative
from rqlimit.cli.views.parts import findings, seconds, table, text

_FINDINGS_SHOWN = 10


def status_view(status: Status) -> Iterator[RenderableType]:
    memory = status.memory
    used = memory.used and f"Redis uses {decimal(memory.used)}" + (
        f" of {decimal(memory.most)}" if memory.most else ""
    )
    facts = [
        f"Namespace {status.namespace}",
        counted(len(status.workers), "worker"),
        used,
        f"{status.at:%H:%M:%S} UTC",
    ]
    yield text(", ".join(fact for fact in facts if fact), "bold")
    yield Text()
    yield from findings(status.attention[:_FINDINGS_SHOWN])
    if len(status.attention) > _FINDINGS_SHOWN:
        yield text(f"`rqlimit doctor` lists {len(status.attention) - _FINDINGS_SHOWN} more.")
    if not status.attention:
        yield text(
            "Nothing needs attention." if status.queues else "There are no jobs and no workers.", "green"
        )
    yield from table(
        "QUEUE,>SCHEDULED,>QUEUED,>RUNNING,>FAILED,>OLDEST,>WORKERS,NOTES",
        (
            (
                q.name,
                q.scheduled,
                q.queued,
                q.running,
                q.failed,
                seconds(q.oldest_wait),
                q.workers,
                _queue_notes(q),
            )
            for q in status.queues
        ),
    )
    yield from table(
        "LAST MINUTE,>JOBS/S,>FAILED,>RETRIED,>WAIT P50/P99,>RUN P50/P99", _activity_rows(status)
    )
    yield from limits_view(status.limits)
    yield from table(
        "WORKER,QUEUES,>BUSY,RUNNING",
        (
            (f"{w.host}:{w.pid}", " ".join(w.queues), f"{w.running}/{w.concurrency}", _work(w, status))
            for w in status.workers
        ),
    )
    yield from table(
        "GROUP,>PENDING,>RUNNING,>SUCCEEDED,>FAILED,>CANCELLED,>OPENED",
        (
            (g.id, g.pending, g.running, g.succeeded, g.failed, g.cancelled, relative(g.opened_at, status.at))
            for g in status.groups
        ),
    )
    if status.open_groups > len(status.groups):
        yield text(f"and {counted(status.open_groups - len(status.groups), 'newer group')}", "dim")
    yield from table(
        "SCHEDULE,WHEN,>NEXT",
        (
            (s.task, s.description, relative(s.next_run_at, status.at) if s.is_served else "no worker")
            for s in status.schedules
        ),
    )


def limits_view(limits: Sequence[LimitStatus]) -> Iterator[RenderableType]:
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


def _size(size: int | None, limit: LimitStatus) -> str:
    return "none" if size is None else f"{size:,}" + (f"/{describe(limit.period)}" if limit.period else "")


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


def _activity_rows(status: Status) -> Iterator[Sequence[object]]:
    for queue in status.queues:
        parts: list[tuple[str, Activity]] = [(queue.name, queue.activity)]
        parts += ((f"  {task.name}", task.activity) for task in status.tasks if task.queue == queue.name)
        for name, a in parts:
            if a.succeeded or a.failed or a.retried or a.deferred:
                rate = f"{a.per_second:,.{0 if a.per_second >= 100 else 2}f}"
                wait, run = (
                    f"{seconds(a.wait_p50)}/{seconds(a.wait_p99)}",
                    f"{seconds(a.run_p50)}/{seconds(a.run_p99)}",
                )
                yield name, rate, a.failed, a.retried + a.deferred, wait, run


def _work(worker: WorkerStatus, status: Status) -> str:
    """Each task, with how long its oldest job has run."""
    started = {job.task: job.at for job in reversed(worker.jobs)}
    return ", ".join(
        f"{task} ({seconds(max(0, (status.at - at).total_seconds()))})" for task, at in started.items()
    )
