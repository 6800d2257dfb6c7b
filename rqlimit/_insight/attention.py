"""What in a snapshot needs someone to look at it."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime

from rqlimit._insight.model import Finding, KeyStatus, LimitStatus, Pause, QueueStatus, Severity, Status
from rqlimit._insight.wording import command, counted, relative, when

UNDECLARED_REMEDY = "Start a worker whose code declares it."
_NEARLY_FULL = 0.9


def findings(status: Status, stranded_jobs: int) -> list[Finding]:
    """Errors first. An error is something that keeps jobs from running, and that nobody asked for."""
    found = [finding for queue in status.queues for finding in _of_queue(queue, status)]
    found += (finding for limit in status.limits for finding in _of_limit(limit, status))
    for schedule in status.schedules:
        if not schedule.is_served:
            message = f"No live worker declares the schedule of {schedule.task!r}, so it does not run."
            found.append(Finding("warning", "schedules", message, "Start one that imports it."))
    if stranded_jobs:
        message = f"Workers whose leases have run out still hold {counted(stranded_jobs, 'job')}."
        remedy = "Any worker that has been up for a lease's length takes them back."
        found.append(Finding("warning", "leases", message, remedy))
    used, most = status.memory.used, status.memory.most
    if used and most and used > _NEARLY_FULL * most:
        message = f"Redis has used {used / most:.0%} of maxmemory. When it is full, it refuses new jobs."
        remedy = "Raise maxmemory, shorten result_ttl, or purge failed jobs."
        found.append(Finding("error" if used >= most else "warning", "memory", message, remedy))
    return sorted(found, key=lambda finding: finding.severity != "error")


def limit_name(limit: str, key: str | None) -> str:
    return f"Limit {limit!r}" if key is None else f"Key {key!r} of limit {limit!r}"


def paused_by(pause: Pause, now: datetime) -> str:
    until = when(pause.until, now) if pause.until else "it is resumed"
    return f"was paused by {pause.by} {relative(pause.since, now)}, until {until}"


def _of_queue(queue: QueueStatus, status: Status) -> Iterator[Finding]:
    name, space = queue.name, status.namespace
    if not queue.workers and (queue.queued or queue.scheduled):
        message = (
            f"Queue {name!r} has {counted(queue.queued + queue.scheduled, 'job')} waiting and no live worker."
        )
        severity: Severity = "error" if queue.queued else "warning"
        yield Finding(severity, "workers", message, "Start one.", command(space, "worker", queue=name))
    for task in queue.unknown_tasks if queue.workers else ():
        message = f"No live worker of queue {name!r} knows the task {task!r}."
        yield Finding(
            "error", "tasks", message, "Start one that imports it.", command(space, "worker", queue=name)
        )
    if queue.paused:
        message = f"Queue {name!r} {paused_by(queue.paused, status.at)}."
        yield Finding("warning", "paused", message, "Resume it.", command(space, "queue resume", name))
    if queue.failed:
        message = f"Queue {name!r} has {counted(queue.failed, 'failed job')}."
        listing = command(space, "job list", status="failed", queue=name)
        yield Finding("warning", "failures", message, "Retry or purge them.", listing)


def _of_limit(limit: LimitStatus, status: Status) -> Iterator[Finding]:
    if limit.kind == "undeclared":
        message = f"Limit {limit.name!r} has no size, and blocks {counted(limit.backlog, 'job')}."
        yield Finding("error" if limit.backlog else "warning", "limits", message, UNDECLARED_REMEDY)
    parts: list[LimitStatus | KeyStatus] = [limit, *limit.keys]
    for part in parts:
        key = part.key if isinstance(part, KeyStatus) else None
        subject, typed = limit_name(limit.name, key), "KEY" if getattr(part, "is_shortened", False) else key
        if part.paused:
            resume = command(status.namespace, "limit resume", limit.name, key=typed)
            yield Finding(
                "warning", "paused", f"{subject} {paused_by(part.paused, status.at)}.", "Resume it.", resume
            )
        if part.override == 0:
            reset = command(status.namespace, "limit reset", limit.name, key=typed)
            yield Finding(
                "warning", "paused", f"{subject} is set to 0, and admits nothing.", "Reset it.", reset
            )
        if part.retry_at:
            message = f"{subject} was told by its API to wait until {when(part.retry_at, status.at)}."
            yield Finding("warning", "backoff", message, "If this keeps happening, lower the limit.")
