"""Runs jobs in processes of their own, which are reused, and can each be killed alone."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import psutil

from rqlimit.runtime import verdicts
from rqlimit.runtime.channel import Subprocess
from rqlimit.runtime.logs import log
from rqlimit.runtime.run import Run
from rqlimit.store.exchanges import report

_MOST_SUSPECTS = 16  # A crash makes suspects of all of a worker's jobs, which may be thousands.
_IDLE_SECONDS = 60
_EXIT_SECONDS = 5  # For its stop hooks and resources.
# In a group of its own, what a job has started is killed even after the job's process has crashed. Only Linux
# can kill that group when the worker dies; elsewhere it stays in the worker's, which the supervisor kills.
_HAS_OWN_GROUP = sys.platform == "linux"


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
        if _HAS_OWN_GROUP:
            self.subprocess.kill_group()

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

    async def dismiss(self) -> None:
        self.subprocess.send("exit")
        timer = asyncio.get_running_loop().call_later(_EXIT_SECONDS, self.kill)
        await self.wait()
        timer.cancel()
        self.kill()


class ProcessExecutor:
    """`on_started` is called when the function is about to be, so that a cold start does not count as its time."""

    def __init__(self, settings: Mapping[str, Any], on_started: Callable[[Run], None]) -> None:
        self._settings = dict(settings)
        self._on_started = on_started
        self._idle: dict[_Process, asyncio.TimerHandle] = {}
        self._leaving: set[asyncio.Task[None]] = set()
        self._busy: dict[Run, _Process] = {}
        self._suspects: set[Run] = set()
        self._waiting: dict[Run, asyncio.Task[Any] | None] = {}
        self._room_for_suspects = asyncio.Semaphore(_MOST_SUSPECTS)

    async def execute(self, run: Run) -> None:
        """Set the run's ending. It returns only once the function has stopped."""
        if run.definition.executor != "process":  # It is here only as a suspect in a crash.
            self._waiting[run] = asyncio.current_task()
            try:
                await self._room_for_suspects.acquire()
            finally:
                del self._waiting[run]
            self._suspects.add(run)
        try:
            await self._execute(run)
        finally:
            self._make_room(run)

    def kill(self, run: Run) -> None:
        if waiting := self._waiting.get(run):
            waiting.cancel()
        elif process := self._busy.get(run):
            run.was_told_to_stop = True
            process.kill()

    def sizes(self) -> list[int]:
        """Each process's resident memory, in bytes."""
        sizes = []
        for process in (*self._idle, *self._busy.values()):
            with contextlib.suppress(psutil.Error):
                sizes.append(process.handle.memory_info().rss)
        return sizes

    async def close(self) -> None:
        for process in list(self._idle):
            self._dismiss(process)
        await asyncio.gather(*self._leaving)

    def _keep(self, process: _Process) -> None:
        self._idle[process] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._dismiss, process)

    def _dismiss(self, process: _Process) -> None:
        self._idle.pop(process).cancel()
        leaving = asyncio.create_task(process.dismiss())
        self._leaving.add(leaving)
        leaving.add_done_callback(self._leaving.discard)

    async def _execute(self, run: Run) -> None:
        items = run.items or (run,)
        process = await self._take()
        if run.stop:
            self._keep(process)
            return run.release(unused=True)
        self._busy[run] = process
        jobs = [
            (item.job_id, item.profile.text, item.payload, item.fencing_token, item.place) for item in items
        ]
        process.subprocess.send(
            "run", run.definition.module, run.task_name, run.grant, run.owner.round_trip, jobs
        )
        try:
            endings = await self._attend(run, process)
        except BaseException:
            process.kill()
            raise
        finally:
            del self._busy[run]
        run.has_returned = True
        if endings and not run.stop:
            self._keep(process)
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
            process, timer = self._idle.popitem()
            timer.cancel()
            if process.is_alive():
                return process
            await process.wait()
        module = "rqlimit.runtime.isolated"
        return _Process(await Subprocess.start(module, self._settings, own_group=_HAS_OWN_GROUP))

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
