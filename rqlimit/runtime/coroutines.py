"""Runs coroutine tasks on the worker's loop.

An asyncio.Task costs more than all else that a short job needs. So one Task runs job after job, each in a
context of its own, until one of them suspends. That job keeps the Task, and a new one takes the rest.
"""

from __future__ import annotations

import asyncio
import contextvars
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from rqlimit.runtime.run import Run
from rqlimit.runtime.verdicts import Stop


class CoroutineExecutor:
    def __init__(self, on_finished: Callable[[Run], None]) -> None:
        self.backlog: deque[Run] = deque()
        self._on_finished = on_finished
        self._context = contextvars.copy_context()
        self._tasks: set[asyncio.Task[None]] = set()
        self._worker_task = asyncio.current_task()

    def start(self, count: int = 1) -> None:
        """Have the backlog run."""
        for _ in range(count):
            task = asyncio.create_task(self._serve(is_spare=count > 1))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, *, is_spare: bool) -> None:
        backlog, task = self.backlog, asyncio.current_task()
        assert task
        while backlog:
            run = backlog.popleft()
            context, coroutine = self._context.copy(), run.execute()
            try:
                awaited = context.run(coroutine.send, None)
            except StopIteration:
                self._on_finished(run)
                if task.cancelling():  # The job cancelled its own Task, which must not hit the next job.
                    return self.start()
            else:
                # Jobs that suspend come together, so start a Task for each now, not one per turn of the loop.
                self.start(0 if is_spare else len(backlog))
                run.task = task
                await self._go_on(run, context, coroutine, awaited)
                return self._on_finished(run)
        return None

    @types.coroutine
    def _go_on(
        self, run: Run, context: contextvars.Context, coroutine: Coroutine[Any, Any, None], awaited: Any
    ) -> Generator[Any, Any, None]:
        try:
            while True:
                try:
                    sent = yield awaited
                except GeneratorExit:
                    raise  # The loop is gone.
                except BaseException as error:
                    if not run.stop and self._worker_task and self._worker_task.cancelling():
                        # A program that ends cancels all of its tasks at once, which is no fault of this job.
                        run.stop, run.was_told_to_stop = Stop.RELEASE, True
                    awaited = context.run(coroutine.throw, error)
                else:
                    awaited = context.run(coroutine.send, sent)
        except StopIteration:
            return
