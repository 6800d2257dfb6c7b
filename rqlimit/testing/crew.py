"""A sandbox's workers: the real ones, started on demand and watched until they have nothing left to do."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple
from unittest import mock

from rqlimit._app import App, apps
from rqlimit._current import CurrentJob
from rqlimit._exchanger import background
from rqlimit._resource import close_resources
from rqlimit.runtime.host import ThreadHost
from rqlimit.runtime.lifecycle import call_worker_hooks
from rqlimit.runtime.settings import WorkerSettings
from rqlimit.runtime.shift import Shift
from rqlimit.store.memory import MemoryStore
from rqlimit.store.text import unquote

POLL_SECONDS = 0.001


class Waiter(NamedTuple):
    """A wait in progress, inside a job or not."""

    job: CurrentJob | None
    futures: tuple[Future[object], ...]
    deadline: float
    """On the sandbox's clock, in microseconds."""
    timed_out: Future[None]

    def is_over(self) -> bool:
        return self.timed_out.done() or any(future.done() for future in self.futures)


class Crew(contextlib.AsyncExitStack):
    """One worker for each app and queue that has jobs. They stop at the end of the `async with` block."""

    def __init__(self, stores: Mapping[str, MemoryStore], waiters: set[Waiter], concurrency: int) -> None:
        super().__init__()
        self._stores, self._waiters, self._concurrency = stores, waiters, concurrency
        self._shifts: dict[tuple[App, str], Shift] = {}
        self._loops: list[Callable[[asyncio.Future[Any]], Awaitable[None]]] = []

    @property
    def jobs_started(self) -> int:
        return sum(shift.engine.jobs_started for shift in self._shifts.values())

    @property
    def unfinished(self) -> list[str]:
        """The ids of the jobs that are running. Once the crew has settled, all of them wait for something."""
        return [job_id for shift in self._shifts.values() for job_id in shift.engine.runs]

    async def settle(self, *, runs_jobs: bool = True) -> None:
        """Return when nothing more can happen until the clock moves."""
        while True:
            await self._until(self._is_at_rest)
            before = self._state()
            if runs_jobs:
                await self._hire()
            for shift in self._shifts.values():
                shift.engine.kick()
            for app in list(apps):
                await self._prod_permits(app)
            await self._until(self._is_at_rest)
            if self._state() == before:
                return

    def _state(self) -> object:
        return (
            self.jobs_started,
            self.unfinished,
            {each for each in self._waiters.copy() if not each.is_over()},
        )

    async def _hire(self) -> None:
        for namespace, store in list(self._stores.items()):
            wanted = {(header.task, header.queue) for header in store.headers().values() if not header.failed}
            for app in [app for app in apps if app.namespace == namespace]:
                queues = {unquote(queue) for task, queue in wanted if unquote(task) in app.definitions}
                for queue in sorted(queue for queue in queues if (app, queue) not in self._shifts):
                    await self._start(app, queue)

    async def _start(self, app: App, queue: str) -> None:
        is_first = all(served is not app for served, _ in self._shifts)
        if is_first:
            # Another process would have neither this Redis nor the test's mocks.
            for definition in app.definitions.values():
                self.enter_context(mock.patch.object(definition, "executor", "thread"))
            self.push_async_callback(close_resources)
            await call_worker_hooks(app, "start")
            self.push_async_callback(call_worker_hooks, app, "stop")
        # The lease outlasts a stop at a breakpoint.
        settings = WorkerSettings.of(
            {"concurrency": self._concurrency, "lease": "1d", "allow_eviction": True}
        )
        settings.queues = [queue]
        shift = self._shifts[app, queue] = Shift(app, ThreadHost(settings))
        await shift.join(patient=False)
        self.push_async_callback(_dismiss, shift)
        if is_first:
            await call_worker_hooks(app, "ready")
        # Without the ticker, which sleeps by the real clock.
        self._loops.append(await self.enter_async_context(background(*shift.engine.loops())))
        self.push_async_callback(shift.abandon)
        if is_first:
            self.push_async_callback(call_worker_hooks, app, "drain")

    async def _prod_permits(self, app: App) -> None:
        if desk := vars(app).get("permits"):
            await self._until(desk.prod())

    def _is_at_rest(self) -> bool:
        waiting = {each.job for each in self._waiters.copy() if not each.is_over()}
        for shift in self._shifts.values():
            if not (shift.engine.is_asleep and waiting.issuperset(shift.engine.runs.values())):
                return False
        for app in list(apps):
            reader, desk = vars(app).get("reader"), vars(app).get("permits")
            if reader and reader.is_running and not self._stores[app.namespace].has_delivered(reader.id):
                return False
            if desk and not desk.is_at_rest:
                return False
        return True

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            pause = asyncio.ensure_future(asyncio.sleep(POLL_SECONDS))
            for unless_a_loop_fails in self._loops:
                await unless_a_loop_fails(pause)
            await pause


async def _dismiss(shift: Shift) -> None:
    await shift.host.take_over(shift.engine.testament())
    await shift.engine.close()
