"""What a running job knows about itself."""

from __future__ import annotations

import abc
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from rqlimit import _codec
from rqlimit._errors import RqlimitError, WouldDeadlock
from rqlimit._flow import Flow, Wait
from rqlimit._reader import THREAD_NAME
from rqlimit.store.text import split_gate

if TYPE_CHECKING:
    from rqlimit._app import App
    from rqlimit._group import Group
    from rqlimit._limits import Rate

_LARGEST_UPDATE = 2**16


class CurrentJob(abc.ABC):
    """The job that is running here, as `current()` gives it."""

    job_id: str
    fencing_token: int
    """Higher for each later run of any job, so that a store can refuse the writes of a run that has been
    superseded."""

    @property
    @abc.abstractmethod
    def app(self) -> App: ...

    @property
    @abc.abstractmethod
    def task_name(self) -> str: ...

    @property
    @abc.abstractmethod
    def attempt(self) -> int:
        """From 1. Only a retry adds to it."""

    @property
    @abc.abstractmethod
    def cancelled(self) -> bool:
        """Whether the function should stop: it was cancelled, has timed out, or its worker must let go."""

    @property
    @abc.abstractmethod
    def group(self) -> Group:
        """The job's group, to add jobs to. Raises RqlimitError outside one."""

    def progress(self, value: Any = None, /, **fields: Any) -> None:
        """Send a value, or the fields as a dict, to `job.updates()`. It does not block."""
        if fields and value is not None:
            raise TypeError("progress() takes one value or some fields, not both.")
        self._send_update(_codec.pack(fields or value, f"An update of {self.task_name}", _LARGEST_UPDATE))

    @abc.abstractmethod
    def _send_update(self, packed: bytes) -> None: ...

    @abc.abstractmethod
    def settle(self, limit: Rate, actual: float) -> None:
        """Replace this run's estimated cost at a rate with what it really cost. It does not block."""

    def held_gates(self) -> frozenset[str]:
        """The gates of the named Concurrency limits that this job holds."""
        return frozenset()

    def wait(self, futures: Sequence[Future[Any]], seconds: float | None, *, away: bool) -> Flow[None]:
        """Wait for any of the futures; with `away`, without the job's worker, queue and group slots."""
        yield Wait(futures, seconds)


running: ContextVar[CurrentJob | None] = ContextVar("rqlimit_running", default=None)


def current() -> CurrentJob:
    """The job that is running here. Raises RqlimitError elsewhere."""
    job = running.get()
    if job is None:
        raise RqlimitError(
            "current() works only inside a running job. In a thread that the job started, carry it over with "
            "contextvars.copy_context(); in a test that calls the task directly, use rqlimit.testing."
        )
    return job


def current_app(outside: App | None = None) -> App:
    """The running job's app. Where no job runs it is `outside`, or else the default app."""
    from rqlimit._app import app  # It imports this module.

    job = running.get()
    return job.app if job else outside or app


def wait_for_jobs(futures: Sequence[Future[Any]], seconds: float | None = None) -> Flow[None]:
    """Wait for news of other jobs. A job that does so gives up its slots meanwhile, so that they can run."""
    if not any(future.done() for future in futures):
        if threading.current_thread().name == THREAD_NAME:
            raise WouldDeadlock(
                "A future's callback runs on the thread that delivers all results, so it cannot wait for one. "
                "Add another callback, or hand the work to a thread of your own."
            )
        job = running.get()
        if job is None:
            yield Wait(futures, seconds)
        else:
            yield from job.wait(futures, seconds, away=True)


def refuse_deadlock(needed: Iterable[str], what: str) -> None:
    """Raise WouldDeadlock if the running job holds one of the gates that `what` needs."""
    job = running.get()
    if job and (shared := job.held_gates().intersection(needed)):
        limit, key = split_gate(min(shared))
        where = "" if key is None else f" for the key {key!r}"
        raise WouldDeadlock(
            f"Job {job.job_id} holds the limit {limit!r}{where}, and would wait for {what}, which needs it too. "
            "Enqueue without waiting, or take the limit off one of the two."
        )
