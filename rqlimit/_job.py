"""A handle on one job."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from rqlimit import _codec
from rqlimit._checks import checked_priority
from rqlimit._current import refuse_deadlock, running, wait_for_jobs
from rqlimit._durations import Duration, seconds
from rqlimit._errors import JobCancelled, JobNotFound, ResultTimeout, TaskFailed
from rqlimit._flow import Flow, Pages, adrive, drive, send
from rqlimit._follower import Follower
from rqlimit._future import JobFuture
from rqlimit._info import JobInfo, JobStatus, describe_job, status_of
from rqlimit._insight.model import Why
from rqlimit._insight.why import explain
from rqlimit._reader import News
from rqlimit.store import controls, results
from rqlimit.store.header import FAILED, SUCCEEDED, read_error, read_outcome
from rqlimit.store.request import Operation
from rqlimit.store.results import Standing, Stream

if TYPE_CHECKING:
    from rqlimit._app import App
    from rqlimit._definition import Definition

R_co = TypeVar("R_co", covariant=True)
_LONGEST_REASON = 1000


class Job(Generic[R_co]):
    """One call of a task. Methods raise JobNotFound if it never existed, or is no longer kept."""

    __slots__ = ("_definition", "_group", "_outcome", "app", "id")

    def __init__(
        self,
        job_id: str,
        app: App,
        definition: Definition | None = None,
        group: str = "",
        outcome: bytes | None = None,
    ) -> None:
        self.id = job_id
        self.app = app
        self._definition = definition
        self._group = group
        self._outcome = outcome

    def __repr__(self) -> str:
        return f"<Job {self.id}{f' of {self._definition.name}' if self._definition else ''}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id and other.app is self.app

    def __hash__(self) -> int:
        return hash(self.id)

    def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the job, and return its value. Raises TaskFailed, JobCancelled or ResultTimeout.

        It waits out an outage of Redis. Giving up on the wait leaves the job alone.
        """
        return self._value(self._outcome or drive(self._await_outcome(timeout)))

    async def aresult(self, timeout: Duration | None = None) -> R_co:
        return self._value(self._outcome or await adrive(self._await_outcome(timeout)))

    def future(self) -> Future[R_co]:
        """The result as a concurrent.futures.Future. Cancelling the future leaves the job alone."""
        return drive(self._future())

    async def afuture(self) -> Future[R_co]:
        return await adrive(self._future())

    def status(self) -> JobStatus:
        return self.app.store.run(self._status())

    async def astatus(self) -> JobStatus:
        return await self.app.store.arun(self._status())

    def info(self) -> JobInfo:
        """All that is kept about the job."""
        return describe_job(self.id, self.app.store.run(self._inspect(full=True)))

    async def ainfo(self) -> JobInfo:
        return describe_job(self.id, await self.app.store.arun(self._inspect(full=True)))

    def why(self) -> Why:
        """What the job is waiting for, and the command that would unblock it. Print it, or read its fields."""
        return self.app.store.run(explain(self.app.store, self.id, self._group))

    async def awhy(self) -> Why:
        return await self.app.store.arun(explain(self.app.store, self.id, self._group))

    def cancel(self, reason: str = "") -> bool:
        """Returns whether the job ends as cancelled; False if it had already succeeded or failed.

        A waiting job ends at once. A running one is told to stop, and ends when its function has.
        """
        return self.app.store.run(self._manage("cancel", reason_text(reason)))

    async def acancel(self, reason: str = "") -> bool:
        return await self.app.store.arun(self._manage("cancel", reason_text(reason)))

    def reprioritize(self, priority: int) -> bool:
        """Give a waiting job another priority. Returns False if it is no longer waiting."""
        return self.app.store.run(self._manage("priority", checked_priority(priority)))

    async def areprioritize(self, priority: int) -> bool:
        return await self.app.store.arun(self._manage("priority", checked_priority(priority)))

    def retry(self) -> bool:
        """Enqueue a failed job again, with all of its attempts. Returns False if it has not failed."""
        self._outcome = None
        return self.app.store.run(self._manage("retry"))

    async def aretry(self) -> bool:
        self._outcome = None
        return await self.app.store.arun(self._manage("retry"))

    def purge(self) -> bool:
        """Delete a failed job. Returns False if it has not failed."""
        return self.app.store.run(self._manage("purge"))

    async def apurge(self) -> bool:
        return await self.app.store.arun(self._manage("purge"))

    def updates(self) -> Pages[Any]:
        """For `for` or `async for`: what the job yields or sends with `progress`, until it ends.

        It starts from the oldest update that is kept. The latest 1,000 are.
        """
        follower = Follower(self.app, Stream("updates", self.id))

        def next_page() -> Flow[Sequence[Any]]:
            if follower.cursor == results.START:
                yield from self._refuse_deadlock()
            entries = yield from follower.page(lambda state: not state, job_id=self.id)
            if follower.cursor == results.START:
                yield from send(self.app.store, self._inspect())
            return [_codec.unpack(value) for _, _, value in entries]

        return Pages(next_page)

    aupdates = updates

    def _await_outcome(self, timeout: Duration | None) -> Flow[bytes | int]:
        patience = None if timeout is None else seconds(timeout, "timeout")
        began, reader = time.monotonic(), self.app.reader
        news = yield from reader.watch(self.id, self._group, patience)
        try:
            if not news.done():
                yield from self._refuse_deadlock()
                left = None if patience is None else max(0, began + patience - time.monotonic())
                yield from wait_for_jobs([news], left)
            if not news.done():
                raise ResultTimeout(self.id, patience or 0)
            return news.result()
        finally:
            if not news.done():
                reader.forget(self.id, news)

    def _refuse_deadlock(self) -> Flow[None]:
        if (job := running.get()) and job.held_gates():
            standing = yield from send(self.app.store, results.inspect(self.app.store, self.id))
            if standing and standing.header and standing.status in ("scheduled", "queued"):
                refuse_deadlock(standing.header.gates, f"job {self.id}")

    def _future(self) -> Flow[Future[R_co]]:
        reader = self.app.reader
        news: News = Future()
        if self._outcome:
            news.set_result(self._outcome)
        else:
            news = yield from reader.watch(self.id, self._group)
        future = JobFuture(news, self._value, self._refuse_deadlock)
        future.add_done_callback(lambda _: reader.forget(self.id, news))
        return future

    def _value(self, data: bytes | int) -> R_co:
        if isinstance(data, int):
            raise JobNotFound(self.id)
        if data[0] == SUCCEEDED:
            self._outcome = data
            definition = self._definition or self.app.definitions.get(read_outcome(data).task)
            unpack = definition.signature.unpack_result if definition else _codec.unpack
            value: R_co = unpack(data[data.index(b"\n") + 1 :])
            return value
        raise error_of(self.id, data)

    def _status(self) -> Operation[JobStatus]:
        if self._outcome and self._outcome[0] != FAILED and self._group:
            return status_of("", read_outcome(self._outcome))
        standing = yield from self._inspect()
        return status_of(standing.status, standing.outcome)

    def _inspect(self, *, full: bool = False) -> Operation[Standing]:
        standing = yield from results.inspect(self.app.store, self.id, self._group, full=full)
        if standing is None:
            raise JobNotFound(self.id)
        return standing

    def _manage(self, action: str, argument: str | int = "") -> Operation[bool]:
        (reply,) = yield from controls.manage(self.app.store, action, argument, [self.id])
        if reply < 0:
            raise JobNotFound(self.id)
        return bool(reply)


def error_of(job_id: str, data: bytes) -> TaskFailed | JobCancelled:
    """The error that stands for an outcome other than success."""
    outcome = read_outcome(data)
    if outcome.code != FAILED:
        return JobCancelled(job_id, outcome.body.decode())
    error = read_error(outcome.body)
    return TaskFailed(job_id, outcome.task, error.type_name, error.message, error.traceback, error.bases)


def reason_text(reason: object) -> str:
    return str(reason or "")[:_LONGEST_REASON].encode(errors="backslashreplace").decode()
