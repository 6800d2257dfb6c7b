"""What in a snapshot needs someone to look at it."""

from __future__ import annotations

from collections.abc import Iterator

from rqlimit._insight.model import Finding, KeyStatus, LimitStatus, QueueStatus, Status
from rqlimit._insight.wording import (
    backing_off,
    command,
    counted,
    key_to_type,
    limit_name,
    paused_by,
    set_to_zero,
    worker_command,
)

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


def _of_queue(queue: QueueStatus, status: Status) -> Iterator[Finding]:
    name, namespace = queue.name, status.namespace
    start_one = worker_command(namespace, name)
    if queue.workers:
        for task in queue.unknown_tasks:
            message = f"No live worker of queue {name!r} knows the task {task!r}."
            yield Finding("error", "tasks", message, "Start one that imports it.", start_one)
    elif waiting := queue.queued + queue.scheduled:
        message = f"Queue {name!r} has {counted(waiting, 'job')} waiting and no live worker."
        yield Finding("error" if queue.queued else "warning", "workers", message, "Start one.", start_one)
    if queue.paused:
        message = paused_by(f"Queue {name!r}", queue.paused, status.at)
        yield Finding("warning", "paused", message, "Resume it.", command(namespace, "queue resume", name))
    if queue.failed:
        message = f"Queue {name!r} has {counted(queue.failed, 'failed job')}."
        listing = command(namespace, "job list", status="failed", queue=name)
        yield Finding("warning", "failures", message, "Retry or purge them.", listing)


def _of_limit(limit: LimitStatus, status: Status) -> Iterator[Finding]:
    if limit.kind == "undeclared":
        message = f"Limit {limit.name!r} has no size, and blocks {counted(limit.backlog, 'job')}."
        yield Finding("error" if limit.backlog else "warning", "limits", message, UNDECLARED_REMEDY)
    parts: list[tuple[LimitStatus | KeyStatus, str | None, str | None]] = [(limit, None, None)]
    parts += ((each, each.key, key_to_type(each.key, is_shortened=each.is_shortened)) for each in limit.keys)
    for part, key, typed in parts:
        subject = limit_name(limit.name, key)
        if part.paused:
            resume = command(status.namespace, "limit resume", limit.name, key=typed)
            message = paused_by(subject, part.paused, status.at)
            yield Finding("warning", "paused", message, "Resume it.", resume)
        if part.override == 0:
            reset = command(status.namespace, "limit reset", limit.name, key=typed)
            yield Finding("warning", "paused", set_to_zero(subject), "Reset it.", reset)
        if part.retry_at:
            message = backing_off(subject, part.retry_at, status.at)
            yield Finding("warning", "backoff", message, "If this keeps happening, lower the limit.")
