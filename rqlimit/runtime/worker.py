"""`Worker`: running jobs from Python."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Self, Unpack

from rqlimit._app import App
from rqlimit._app import app as default_app
from rqlimit._checks import refuse_unknown
from rqlimit._durations import Duration, seconds
from rqlimit._errors import LeaseLost
from rqlimit._resource import close_resources
from rqlimit.runtime.host import Host, ThreadHost
from rqlimit.runtime.lifecycle import call_worker_hooks, handling_stop_signals, run_on_fast_loop
from rqlimit.runtime.logs import log
from rqlimit.runtime.planner import QueueSelector
from rqlimit.runtime.settings import WorkerOptions, WorkerSettings
from rqlimit.runtime.shift import Shift

_CLOSING_SECONDS = 10


class Worker:
    """A worker inside this process: `async with Worker(): ...` beside other code, or `Worker().run()`.

    It has no supervisor, so it cannot end a thread that will not stop, and waits for it. `queue_selector` gets
    each queue's QueueLoad before each claim, and returns the queues to claim from, in order.
    """

    def __init__(
        self,
        app: App | None = None,
        *,
        queue_selector: QueueSelector | None = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        refuse_unknown(options, WorkerOptions.__annotations__, "Worker()")
        self.app = app or default_app
        self.settings = WorkerSettings.of(options)
        self.shift: Shift | None = None
        self._selector = queue_selector
        self._grace: float | None = None
        self._serving: asyncio.Task[None] | None = None

    def stop(self, grace: Duration | None = None) -> None:
        """Stop claiming, and hand back the jobs still running after `grace`. Any thread may call this."""
        self._grace = self.settings.grace if grace is None else seconds(grace, "grace")
        if shift := self.shift:
            shift.engine.call_soon(shift.drain, self._grace)

    def run(self) -> None:
        """Serve until `stop`, SIGTERM or Ctrl-C, or the end of a burst. A second signal hurries it."""

        def on_signal() -> None:
            threading.Thread(target=self.stop, args=(None if self._grace is None else 0,)).start()

        is_main = threading.current_thread() is threading.main_thread()
        with handling_stop_signals(on_signal) if is_main else contextlib.nullcontext():
            run_on_fast_loop(self.arun())

    async def arun(self) -> None:
        """Serve until `stop`, or the end of a burst. Cancelling it hands the running jobs back."""
        await self.serve(lambda: ThreadHost(self.settings))

    async def __aenter__(self) -> Self:
        is_ready = asyncio.Event()
        self._serving = asyncio.create_task(self.serve(lambda: ThreadHost(self.settings), is_ready.set))
        self._serving.add_done_callback(lambda _: is_ready.set())
        try:
            await is_ready.wait()
        except BaseException:
            self._serving.cancel()
            raise
        if self._serving.done():
            self._serving.result()
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        assert self._serving
        if not self._serving.done() and (kind or not self.settings.burst):
            self.stop()
        await self._serving

    async def serve(
        self,
        new_host: Callable[[], Host],
        on_ready: Callable[[], None] = lambda: None,
        *,
        patient: bool = False,
        owns_process: bool = False,
    ) -> None:
        """Work shift after shift: a lost lease ends one, and the next has a new lease.

        `patient` is for the first shift, as in Shift.join. Unless it `owns_process`, other code may be using
        the resources, and only idle ones are closed.
        """
        async with contextlib.AsyncExitStack() as closing:
            closing.callback(self._reset)
            closing.push_async_callback(_close_resources, if_idle=not owns_process)
            await call_worker_hooks(self.app, "start")
            closing.push_async_callback(call_worker_hooks, self.app, "stop")
            is_first = True
            while True:
                shift = self.shift = Shift(self.app, new_host(), self._selector)
                if self._grace is not None and not is_first:
                    return
                if not await shift.join(patient=patient or not is_first):
                    return
                if not await self._work(shift, on_ready if is_first else None) or shift.host.can_kill:
                    return
                is_first = False

    async def _work(self, shift: Shift, on_ready: Callable[[], None] | None) -> bool:
        """Returns whether another shift should follow."""
        try:
            if on_ready:
                await call_worker_hooks(self.app, "ready")
                on_ready()
            if self._grace is not None:
                shift.drain(self._grace)
            await shift.serve()
        except LeaseLost as error:
            log.error("lease lost; stopping all jobs", error=str(error))
            return self._grace is None
        finally:
            if shift.engine.runs:
                await shift.abandon()
            await shift.host.take_over(shift.engine.testament())
            await shift.engine.close()
        return False

    def _reset(self) -> None:
        self._grace = self.shift = None


async def _close_resources(*, if_idle: bool) -> None:
    try:
        async with asyncio.timeout(_CLOSING_SECONDS):
            await close_resources(if_idle=if_idle)
    except TimeoutError:
        log.error("resources did not close in time", seconds=_CLOSING_SECONDS)
