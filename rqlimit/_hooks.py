"""The functions that users have an app call around its workers and jobs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rqlimit._current import CurrentJob

if TYPE_CHECKING:
    from rqlimit._definition import Definition
    from rqlimit.store.header import Header

Hook: TypeAlias = Callable[..., Any]
WorkerHook = TypeVar("WorkerHook", bound=Callable[[], Any])
BeforeHook = TypeVar("BeforeHook", bound=Callable[[CurrentJob], Any])
AfterHook = TypeVar("AfterHook", bound=Callable[[CurrentJob, Any], Any])
AroundHook = TypeVar("AroundHook", bound=Callable[[CurrentJob], AbstractContextManager[Any]])


@dataclass
class Hooks:
    worker: dict[str, list[Hook]] = field(default_factory=dict)
    job: dict[str, list[Hook]] = field(default_factory=dict)
    trace: Callable[[Definition, Header], dict[str, str]] | None = None
    """Gives the trace context to store with a job that is being enqueued."""


class HookDecorators:
    """Hooks may be `def` or `async def`, and run in the order of their registration.

    A job's hooks run where the job does: in its thread, its process and its context. An error in one is logged
    and stops nothing. An error in `on_start` or `on_ready` stops the worker.
    """

    hooks: Hooks

    def on_start(self, hook: WorkerHook) -> WorkerHook:
        """`hook()`, in each process that will run jobs, before it runs any."""
        return _add(self.hooks.worker, "start", hook)

    def on_ready(self, hook: WorkerHook) -> WorkerHook:
        """`hook()`, once the worker has its lease and is about to claim."""
        return _add(self.hooks.worker, "ready", hook)

    def on_drain(self, hook: WorkerHook) -> WorkerHook:
        """`hook()`, when the worker has stopped claiming. Jobs may still be running."""
        return _add(self.hooks.worker, "drain", hook)

    def on_stop(self, hook: WorkerHook) -> WorkerHook:
        """`hook()`, after the last job and before resources are closed."""
        return _add(self.hooks.worker, "stop", hook)

    def before_job(self, hook: BeforeHook) -> BeforeHook:
        """`hook(job)`, before each run."""
        return _add(self.hooks.job, "before", hook)

    def around_job(self, hook: AroundHook) -> AroundHook:
        """`with hook(job):` around each run's function. It sees any exception, but cannot swallow it."""
        return _add(self.hooks.job, "around", hook)

    def on_success(self, hook: AfterHook) -> AfterHook:
        """`hook(job, result)`."""
        return _add(self.hooks.job, "success", hook)

    def on_retry(self, hook: AfterHook) -> AfterHook:
        """`hook(job, error)`, after an attempt that another will follow."""
        return _add(self.hooks.job, "retry", hook)

    def on_failure(self, hook: AfterHook) -> AfterHook:
        """`hook(job, error)`, after the last attempt."""
        return _add(self.hooks.job, "failure", hook)


H = TypeVar("H", bound=Hook)


def _add(hooks: dict[str, list[Hook]], event: str, hook: H) -> H:
    hooks.setdefault(event, []).append(hook)
    return hook
