"""`Sandbox`: every app on a Redis in memory, whose jobs run and whose time moves when the test says so."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import heapq
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from concurrent.futures import Future
from datetime import UTC, datetime
from typing import Any, Self, TypeVar
from unittest import mock

from rqlimit._app import App, apps
from rqlimit._checks import whole_number
from rqlimit._current import running
from rqlimit._durations import Duration, seconds
from rqlimit._errors import ConfigurationError, RqlimitError
from rqlimit._extras import needs_extra
from rqlimit._flow import Wait, resolve
from rqlimit._info import JobInfo, JobStatus, describe_job
from rqlimit._task import Task
from rqlimit.runtime.run import Run
from rqlimit.store import results
from rqlimit.store.memory import NOWHERE, Memory, MemoryStore
from rqlimit.store.text import quote
from rqlimit.testing.crew import POLL_SECONDS, Crew, Waiter

T = TypeVar("T")

_SLACK_MICROS = 1000  # Jobs that are delayed at one moment come due a microsecond apart.
_really_wait, _really_await = Wait.run, Wait.arun


class Sandbox:
    """Within `with Sandbox():`, no App can reach a real server, whenever it was made and whatever its URL.

    The clock starts at `now` and stands still. `concurrency` is how many jobs of a queue run at once.
    """

    def __init__(self, *, now: datetime | None = None, concurrency: int = 1) -> None:
        if now and now.utcoffset() is None:
            raise ConfigurationError(f"now={now!r} must have a time zone, such as datetime.now(UTC).")
        self.concurrency = whole_number(concurrency, "concurrency", 1, 100_000)
        with needs_extra("testing"):
            self._memory = Memory(round((now.timestamp() if now else time.time()) * 1000) * 1000)
        self._stores: dict[str, MemoryStore] = {}
        self._waiters: set[Waiter] = set()
        self._has_crew = threading.Lock()
        self._patches: contextlib.ExitStack | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as patches:
            patches.callback(_drop_what_apps_built_on_their_stores)
            # On the class, this also covers the apps that are made or configured later.
            patches.enter_context(mock.patch.object(App, "store", property(self._store_of, _keep_store)))
            patches.enter_context(mock.patch.object(Wait, "run", lambda wait: self._wait(wait)))
            patches.enter_context(mock.patch.object(Wait, "arun", lambda wait: self._await(wait)))
            # By a clock that stands still, no rate's grant is used late, however slow the machine.
            for module in ("rqlimit.runtime.profile", "rqlimit._permit_desk"):
                patches.enter_context(mock.patch(f"{module}.lateness", lambda _: (math.inf, math.inf)))
            patches.callback(_set_url, os.environ.get("RQLIMIT_URL"))
            _set_url(NOWHERE)  # For the processes that a test starts.
            _drop_what_apps_built_on_their_stores()
            self._patches = patches.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        patches, self._patches = self._patches, None
        if patches:
            patches.close()

    @property
    def now(self) -> datetime:
        """What the scheduler takes the time to be."""
        return datetime.fromtimestamp(self._memory.micros / 1e6, UTC)

    def drain(self) -> int:
        """Run every job that can start now, and those that they enqueue. Returns the number of runs."""
        return self.advance(0)

    async def adrain(self) -> int:
        """Like `drain`, with coroutine tasks on this event loop."""
        return await self.aadvance(0)

    def advance(self, duration: Duration, *, schedules: bool = False) -> int:
        """Move the clock, and run each job at the moment when it can start. Returns the number of runs.

        With `schedules`, tasks that have `every=` or `cron=` are enqueued at each of their ticks on the way.
        """
        return _on_another_loop(self.aadvance(duration, schedules=schedules))

    async def aadvance(self, duration: Duration, *, schedules: bool = False) -> int:
        micros = round(seconds(duration, "duration") * 1e6)
        if not self._patches or isinstance(running.get(), Run):
            raise RqlimitError("drain() and advance() work inside `with Sandbox():`, and outside any job.")
        async with self._crew() as crew:
            places = [store.last_place() for store in list(self._stores.values()) if micros]
            end = max([self._memory.micros, *places]) + micros
            for moment, task in _ticks(self._memory.micros, end) if schedules else ():
                await self._run_until(moment, crew)
                if not (task.app.definitions[task.name].must_not_overlap and self.enqueued(task)):
                    task.enqueue()
            await self._run_until(end, crew)
            return crew.jobs_started

    def enqueued(self, task: Task[..., Any] | str | None = None) -> list[JobInfo]:
        """The jobs that wait to run, of one task or of all, in the order of their enqueueing."""
        return self._jobs(task, JobStatus.SCHEDULED, JobStatus.QUEUED)

    def failed(self, task: Task[..., Any] | str | None = None) -> list[JobInfo]:
        """The jobs whose last attempt has failed."""
        return self._jobs(task, JobStatus.FAILED)

    def _store_of(self, app: App) -> MemoryStore:
        name = app.namespace
        return self._stores.get(name) or self._stores.setdefault(name, MemoryStore(self._memory, name))

    def _jobs(self, task: Task[..., Any] | str | None, *statuses: JobStatus) -> list[JobInfo]:
        if not isinstance(task, Task | str | None):
            raise ConfigurationError(f"{task!r} is not a task, or a task's name.")
        stores = [self._store_of(task.app)] if isinstance(task, Task) else list(self._stores.values())
        name = task.name if isinstance(task, Task) else task
        found = []
        for store in stores:
            for job_id, header in store.headers().items():
                if header.permit or (name and header.task != quote(name)):
                    continue
                standing = store.run(results.inspect(store, job_id, full=True))
                if standing and (info := describe_job(job_id, standing)).status in statuses:
                    if isinstance(task, Task):  # With its code at hand, a dataclass comes back as one.
                        signature = task.app.definitions[task.name].signature
                        args, info.kwargs = signature.unpack_call(standing.payload)
                        info.args = tuple(args)
                    found.append(info)
        return found

    @contextlib.asynccontextmanager
    async def _crew(self) -> AsyncIterator[Crew]:
        while not self._has_crew.acquire(blocking=False):
            await asyncio.sleep(POLL_SECONDS)
        try:
            async with Crew(self._stores, self._waiters, self.concurrency) as crew:
                yield crew
        finally:
            self._has_crew.release()

    async def _run_until(self, end: int, crew: Crew) -> None:
        await self._settle(crew)
        if end > self._memory.micros:
            while (moment := self._next_moment()) < end + _SLACK_MICROS:
                self._move_to(moment)
                await self._settle(crew)
            self._move_to(end)

    async def _settle(self, crew: Crew) -> None:
        """A job cannot be left half run, so the clock moves on for as long as one waits."""
        await crew.settle()
        while stuck := crew.unfinished:
            if (moment := self._next_moment()) == math.inf:
                raise RqlimitError(
                    f"Job {stuck[0]} waits for something that no job and no length of time can bring. "
                    "Look for a paused limit or queue, or a slot that the test holds."
                )
            self._move_to(moment)
            await crew.settle()

    def _next_moment(self) -> float:
        dues = [store.next_due() for store in list(self._stores.values())]
        deadlines = [waiter.deadline for waiter in self._waiters.copy() if not waiter.is_over()]
        # What is still due after settling has no worker to attend to it.
        return min([*(due for due in dues if due > self._memory.micros), *deadlines], default=math.inf)

    def _move_to(self, moment: float) -> None:
        self._memory.set_clock(max(self._memory.micros, math.ceil(moment)))
        for waiter in self._waiters.copy():
            if waiter.deadline <= self._memory.micros:
                resolve(waiter.timed_out, None)

    # All of rqlimit's waits come here. One inside a job is noted; any other does the work that it waits for.

    def _wait(self, wait: Wait) -> None:
        with self._waiting(wait) as waiter:
            if not waiter.job:
                _on_another_loop(self._serve(waiter))
            _really_wait(Wait([*waiter.futures, waiter.timed_out]))

    async def _await(self, wait: Wait) -> None:
        with self._waiting(wait) as waiter:
            if not waiter.job:
                await self._serve(waiter)
            await _really_await(Wait([*waiter.futures, waiter.timed_out]))

    @contextlib.contextmanager
    def _waiting(self, wait: Wait) -> Iterator[Waiter]:
        job = running.get()
        deadline = math.inf if wait.seconds is None else self._memory.micros + wait.seconds * 1e6
        is_in_job = isinstance(job, Run) and not job.has_returned
        waiter = Waiter(job if is_in_job else None, tuple(wait.futures), deadline, Future())
        self._waiters.add(waiter)
        try:
            yield waiter
        finally:
            self._waiters.remove(waiter)

    async def _serve(self, waiter: Waiter) -> None:
        while self._patches and not waiter.is_over():
            if not self._has_crew.locked():
                async with self._crew() as crew:
                    await crew.settle(runs_jobs=False)  # An acquire() with room should start no job.
                    if not waiter.is_over():
                        await self._settle(crew)
                    while not waiter.is_over() and (moment := self._next_moment()) < math.inf:
                        self._move_to(moment)
                        await self._settle(crew)
            if not waiter.is_over():  # Only another thread or coroutine can end this wait.
                await asyncio.sleep(10 * POLL_SECONDS)


def _ticks(start: int, end: int) -> Iterator[tuple[int, Task[..., Any]]]:
    def ticks_of(task: Task[..., Any]) -> Iterator[tuple[int, Task[..., Any]]]:
        schedule, moment = task.app.definitions[task.name].schedule, start
        while schedule and (moment := schedule.after(moment // 1000) * 1000) <= end:
            yield moment, task

    tasks = [task for app in list(apps) for task in app.tasks.values()]
    return heapq.merge(*map(ticks_of, tasks), key=lambda tick: tick[0])


def _keep_store(app: App, store: object) -> None:
    vars(app)["store"] = store  # For after the sandbox.


def _drop_what_apps_built_on_their_stores() -> None:
    for app in list(apps):
        app.attach(vars(app).get("store"))


def _set_url(url: str | None) -> None:
    if url is None:
        os.environ.pop("RQLIMIT_URL", None)
    else:
        os.environ["RQLIMIT_URL"] = url


def _on_another_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """This thread may have a loop of its own. A daemon cannot keep a test run that hangs from ending."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(asyncio.run(coroutine))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return outcome.result()
