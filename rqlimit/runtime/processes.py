"""Runs jobs in processes of their own, which are reused, and can each be killed alone."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import psutil

from rqlimit.runtime import verdicts
from rqlimit.runtime.channel import Subprocess
from rqlimit.runtime.logs import log
from rqlimit.runtime.run import Run
from rqlimit.store.exchanges import report

_MOST_SUSPECTS = 16  # A crash makes suspects of all of a worker's jobs, which may be thousands.


class _Process:
    def __init__(self, subprocess: Subprocess) -> None:
        self.subprocess = subprocess
        self.messages: AsyncIterator[list[Any]] = subprocess.messages()
        self.handle = psutil.Process(subprocess.pid)

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            for process in [self.handle, *self.handle.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def go_on(self, ticket: int, _back: object) -> None:
        self.subprocess.send("go on", ticket)

    def is_alive(self) -> bool:
        try:
            return self.handle.is_running() and self.handle.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    async def wait(self) -> None:
        async for _ in self.messages:
            pass


class ProcessExecutor:
    """`on_started` is called when the function is about to be, so that a cold start does not count as its time."""

    def __init__(self, settings: Mapping[str, Any], on_started: Callable[[Run], None]) -> None:
        self._settings = dict(settings)
        self._on_started = on_started
        self._idle: list[_Process] = []
        self._busy: dict[Run, _Process] = {}
        self._suspects: set[Run] = set()
        self._room_for_suspects = asyncio.Semaphore(_MOST_SUSPECTS)

    async def execute(self, run: Run) -> None:
        """Set the run's ending. It returns only once the function has stopped."""
        if run.definition.executor != "process":
            await self._room_for_suspects.acquire()
            self._suspects.add(run)
        try:
            await self._execute(run)
        finally:
            self._make_room(run)

    def kill(self, run: Run) -> None:
        if process := self._busy.get(run):
            run.was_told_to_stop = True
            process.kill()

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        for process in idle:
            process.subprocess.send("exit")
            asyncio.get_running_loop().call_later(5, process.kill)
        await asyncio.gather(*(process.wait() for process in idle))

    async def _execute(self, run: Run) -> None:
        items = run.items or (run,)
        process = await self._take()
        if run.stop:
            self._idle.append(process)
            for item in items:
                item.ending = report("release", item.job_id, unused=True)
            return None
        self._busy[run] = process
        jobs = [
            (item.job_id, item.profile.text, item.payload, item.fencing_token, item.place) for item in items
        ]
        process.subprocess.send(
            "run", run.definition.module, run.task_name, run.grant, run.owner.round_trip, jobs
        )
        try:
            endings = await self._attend(run, process)
        finally:
            del self._busy[run]
        run.has_returned = True
        if endings and not run.stop:
            self._idle.append(process)
            for item, ending in zip(items, endings, strict=True):
                item.ending = ending if isinstance(ending, bytes) else tuple(ending)
            return None
        process.kill()
        await process.wait()
        if run.stop:
            run.was_told_to_stop = True
            return await verdicts.conclude(run, None, None)
        cause = process.subprocess.cause_of_death
        log.error("job killed its process", job_id=run.job_id, task=run.task_name, cause=cause)
        for item in items:
            item.ending = report("crash", item.job_id, cause.encode())
        return None

    def _make_room(self, run: Run) -> None:
        if run in self._suspects:
            self._suspects.remove(run)
            self._room_for_suspects.release()

    async def _take(self) -> _Process:
        while self._idle:
            if (process := self._idle.pop()).is_alive():
                return process
            await process.wait()
        return _Process(await Subprocess.start("rqlimit.runtime.isolated", self._settings, own_group=False))

    async def _attend(self, run: Run, process: _Process) -> list[Any] | None:
        """Act for the job until it gives its endings, or its process dies."""
        async for name, *values in process.messages:
            if name == "started":
                self._on_started(run)
            elif name == "report":
                run.owner.post(tuple(values))
            elif name == "leave":
                run.owner.leave(run)
                self._make_room(run)  # It may be waiting for another suspect.
            elif name == "come back":
                run.owner.come_back(run).add_done_callback(functools.partial(process.go_on, values[0]))
            else:
                return list(values[0])
        return None
