"""Live control of a queue."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any, Literal

from rqlimit._checks import whole_number
from rqlimit._durations import Duration, describe, milliseconds, seconds
from rqlimit._errors import QueueBusy
from rqlimit._flow import Flow, Wait, adrive, drive, send
from rqlimit._insight.jobs import JobFilter, act
from rqlimit._limits import pause_record
from rqlimit.store import controls, exchanges
from rqlimit.store.request import Operation
from rqlimit.store.text import checked_name

if TYPE_CHECKING:
    from rqlimit._app import App

PURGED = "its queue was purged"


class Queue:
    """As `app.queue(name)` gives it. Changes apply to the backlog at once, and survive restarts."""

    def __init__(self, name: str, app: App) -> None:
        self.name = checked_name(name, "A queue's name")
        self.app = app

    def set(
        self,
        *,
        concurrency: int | Literal[False] | None = None,
        aging: Duration | Literal[False] | None = None,
    ) -> None:
        """None leaves a setting as it is, and False removes it.

        `concurrency` is the semaphore that all of the queue's workers share. With `aging`, waiting that long
        is worth one level of priority.
        """
        self.app.store.run(self._set(concurrency, aging))

    async def aset(
        self,
        *,
        concurrency: int | Literal[False] | None = None,
        aging: Duration | Literal[False] | None = None,
    ) -> None:
        await self.app.store.arun(self._set(concurrency, aging))

    def reset(self) -> None:
        """Remove the semaphore and ageing."""
        self.set(concurrency=False, aging=False)

    async def areset(self) -> None:
        await self.aset(concurrency=False, aging=False)

    def pause(self) -> None:
        """Start no more jobs until `resume`. Running jobs go on, and so does enqueueing."""
        self.app.store.run(self._change(paused=pause_record(None)))

    async def apause(self) -> None:
        await self.app.store.arun(self._change(paused=pause_record(None)))

    def resume(self) -> None:
        self.app.store.run(self._change(paused=False))

    async def aresume(self) -> None:
        await self.app.store.arun(self._change(paused=False))

    def purge(self) -> int:
        """Cancel the jobs that are scheduled or queued, and return how many. Running and failed jobs stay."""
        return self.app.store.run(act(self.app.store, "drop", JobFilter(queue=self.name), PURGED))

    async def apurge(self) -> int:
        return await self.app.store.arun(act(self.app.store, "drop", JobFilter(queue=self.name), PURGED))

    def wait_idle(self, timeout: Duration | None = None) -> None:
        """Wait until no job is scheduled, queued or running. Raises QueueBusy after `timeout`."""
        drive(self._wait_idle(timeout))

    async def await_idle(self, timeout: Duration | None = None) -> None:
        await adrive(self._wait_idle(timeout))

    def _set(self, concurrency: int | None, aging: Duration | None) -> Operation[None]:
        changes: dict[str, Any] = {}
        if concurrency is not None:
            changes["size"] = concurrency is not False and whole_number(concurrency, "concurrency", 1)
        if aging is not None:
            changes["aging"] = aging is not False and milliseconds(aging, "aging", at_least=0.01)
        return self._change(**changes)

    def _change(self, **changes: Any) -> Operation[None]:
        return controls.change_queue(self.app.store, self.name, changes)

    def _wait_idle(self, timeout: Duration | None) -> Flow[None]:
        patience = float("inf") if timeout is None else seconds(timeout, "timeout")
        deadline, pause, store = time.monotonic() + patience, 0.005, self.app.store
        while unfinished := (yield from send(store, exchanges.loads(store, [self.name])))[0].unfinished:
            left = deadline - time.monotonic()
            if left <= 0:
                raise QueueBusy(
                    f"Queue {self.name!r} still has {unfinished} jobs after {describe(patience)}."
                )
            yield Wait((), min(pause, left))
            pause = min(0.25, pause * 1.5)
