"""Prometheus metrics, read from Redis at each scrape."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from rqlimit import _app
from rqlimit._checks import whole_number
from rqlimit._errors import RqlimitError
from rqlimit._extras import needs_extra
from rqlimit._insight.model import LimitStatus, QueueStatus, Status, TaskStatus
from rqlimit._insight.status import read_status

with needs_extra("metrics"):
    from prometheus_client import CollectorRegistry, Metric, generate_latest, registry

__all__ = ["Collector", "exposition"]

_Sample: TypeAlias = tuple[str, dict[str, str], float | None]

_PATIENCE_SECONDS = 1  # Well within a scrape's timeout, so that an outage arrives as rqlimit_up 0.
_HELP = {
    "up": "Whether Redis could be read.",
    "workers": "Live worker processes.",
    "open_groups": "Groups that have not ended.",
    "findings": "What rqlimit status says needs attention.",
    "omitted": "Queues, tasks and limits that have no series, because there are too many.",
    "jobs": "Jobs, by state.",
    "queue_oldest_wait_seconds": "How long the oldest queued job has waited.",
    "queue_workers": "Live worker processes that serve the queue.",
    "queue_concurrency": "The semaphore that the queue's workers share.",
    "queue_paused": "Whether the queue is paused.",
    "runs_total": "Runs that have ended, by outcome.",
    "task_wait_seconds": "From due to started, over about the last minute.",
    "task_run_seconds": "From started to ended, over about the last minute.",
    "limit_size": "The size in force, for each key that has none of its own.",
    "limit_used": "Slots taken over all keys; or what a rate's window holds, at its most backed-up keys if any.",
    "limit_backlog": "Queued jobs that need the limit.",
    "limit_backed_up_keys": "Keys that have queued jobs.",
    "limit_paused": "Whether the whole limit is paused.",
}


class Collector(registry.Collector):
    """For `REGISTRY.register(Collector(app))`. With no app, the default one.

    No label holds a key, a job or a worker, and only the first `most` queues, tasks and limits have series.
    """

    def __init__(self, app: _app.App | None = None, *, most: int = 500) -> None:
        self._app = app or _app.app
        self._most = whole_number(most, "most", 0)

    def describe(self) -> list[Metric]:
        """Without this, registering would connect to Redis."""
        return list(_families().values())

    def collect(self) -> list[Metric]:
        store, families = self._app.store, _families()
        try:
            samples = list(self._samples(store.run(read_status(store), patience=_PATIENCE_SECONDS)))
        except RqlimitError:  # The registry's other metrics must still be served.
            samples = [("up", {}, 0)]
        for name, labels, value in samples:
            if value is not None:
                families[name].add_sample(f"rqlimit_{name}", {"namespace": store.namespace, **labels}, value)
        return [family for family in families.values() if family.samples]

    def _samples(self, status: Status) -> Iterator[_Sample]:
        yield "up", {}, 1
        yield "workers", {}, len(status.workers)
        yield "open_groups", {}, status.open_groups
        for severity in ("warning", "error"):
            count = sum(each.severity == severity for each in status.attention)
            yield "findings", {"severity": severity}, count
        for kind in ("queues", "tasks", "limits"):
            yield "omitted", {"kind": kind}, max(0, len(getattr(status, kind)) - self._most)
        for queue in status.queues[: self._most]:
            yield from _of_queue(queue)
        for task in status.tasks[: self._most]:
            yield from _of_task(task)
        for limit in status.limits[: self._most]:
            yield from _of_limit(limit)


def exposition(app: _app.App | None = None) -> bytes:
    """The app's metrics alone, in Prometheus's text format."""
    own = CollectorRegistry()
    own.register(Collector(app))
    return generate_latest(own)


def _families() -> dict[str, Metric]:
    families = {}
    for name, help_text in _HELP.items():
        kind = "counter" if name.endswith("_total") else "gauge"
        families[name] = Metric(f"rqlimit_{name.removesuffix('_total')}", help_text, kind)
    return families


def _of_queue(queue: QueueStatus) -> Iterator[_Sample]:
    labels = {"queue": queue.name}
    for state in ("scheduled", "queued", "running", "failed"):
        yield "jobs", {**labels, "state": state}, getattr(queue, state)
    yield "queue_oldest_wait_seconds", labels, queue.oldest_wait or 0
    yield "queue_workers", labels, queue.workers
    yield "queue_concurrency", labels, queue.concurrency
    yield "queue_paused", labels, bool(queue.paused)


def _of_task(task: TaskStatus) -> Iterator[_Sample]:
    labels, activity = {"queue": task.queue, "task": task.name}, task.activity
    for outcome, count in activity.totals.items():
        yield "runs_total", {**labels, "outcome": outcome}, count
    for quantile, wait, run in (
        ("0.5", activity.wait_p50, activity.run_p50),
        ("0.99", activity.wait_p99, activity.run_p99),
    ):
        yield "task_wait_seconds", {**labels, "quantile": quantile}, wait
        yield "task_run_seconds", {**labels, "quantile": quantile}, run


def _of_limit(limit: LimitStatus) -> Iterator[_Sample]:
    labels = {"limit": limit.name, "kind": limit.kind}
    yield "limit_size", labels, limit.size
    yield "limit_used", labels, limit.used
    yield "limit_backlog", labels, limit.backlog
    yield "limit_backed_up_keys", labels, limit.backed_up_keys
    yield "limit_paused", labels, bool(limit.paused)
