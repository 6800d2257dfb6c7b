"""One child process, as its supervisor sees it.

The child says:

    joined           it has a lease
    ready, working   it is about to claim; it is about to run its first job
    slots            whether it may be running jobs that hold any
    deadline, done   a job must not outlast a time; that job has ended
    failing          whether its exchanges are
    busy             how many jobs it still runs, once it is draining
    signalled        someone sent it SIGTERM or SIGINT
    ended            its last words
    failed           the error that it exits with

It is told "renewed", "slots" (how many it may fill), "drain" and "end".
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Callable
from typing import Any

from rqlimit.runtime.channel import Subprocess
from rqlimit.runtime.host import KILL_AT, STOP_AT
from rqlimit.runtime.logs import log
from rqlimit.runtime.settings import WorkerSettings
from rqlimit.store.exchanges import Exchange, Report

_LAST_WORDS_SECONDS = 0.5
_STOPPING_SECONDS = 1  # For its jobs to stop, once the grace period is over.
_EXIT_SECONDS = 15  # For its stop hooks and resources.
_SETTLING_SECONDS = 10  # A crash this soon, with no job begun, counts as a failure to start.
_NEVER_SENT = 2**40  # An exchange number above any of the child's own.


class Child:
    def __init__(self, worker: str, process: Subprocess, settings: WorkerSettings) -> None:
        self.worker = worker
        self.process = process
        self.is_ready = self.has_joined = self.is_out_of_work = False
        self.busy: int | None = None
        """How many jobs it still runs, once it claims no more."""
        self.error: str | None = None
        self.last_words: list[Exchange] | None = None
        self._settings = settings
        self._renewed_at = -math.inf
        self._steady_since = self._failing_since = self._grace_ends = self._kill_at = math.inf
        self._holds_slots = self._was_killed = False
        self._settles_at = math.inf
        self._deadlines: dict[str, tuple[float, list[Report]]] = {}

    @property
    def crash(self) -> str | None:
        """Once it has exited, the cause, if that was neither its own decision nor ours."""
        return None if self.last_words is not None or self._was_killed else self.process.cause_of_death

    @property
    def start_up_problem(self) -> str | None:
        """Once it has retired or exited, why another child is likely to fail too. A crash under a job is not that."""
        if self.error:
            return self.error
        is_early_crash = self.busy is None and self.crash and time.monotonic() < self._settles_at
        if is_early_crash or not self.is_ready:
            return f"The worker process died while starting ({self.process.cause_of_death})."
        return None

    @property
    def is_claiming(self) -> bool:
        """It has started, and has neither been told to stop nor chosen to."""
        return self.is_ready and self.busy is None and self._grace_ends == self._kill_at == math.inf

    @property
    def has_fresh_lease(self) -> bool:
        return time.monotonic() < self._renewed_at + STOP_AT * self._settings.lease

    async def attend(self, on_joined: Callable[..., None], on_change: Callable[[], None]) -> None:
        """Listen until the child has exited, and nothing is left of its process group."""
        async for name, *values in self.process.messages():
            if name == "joined":
                joined_at, *details = values
                self.has_joined = True
                on_joined(self, *details)
                self.renewed(joined_at)
            else:
                self._hear([name, *values])
            if name in ("busy", "ready", "ended"):
                on_change()
        if self.last_words is None and self._was_killed:
            now = time.monotonic()
            overdue = [report for at, reports in self._deadlines.values() if at <= now for report in reports]
            self.last_words = [Exchange(_NEVER_SENT, 0, b"", overdue, ())]
        for _ in range(20):  # Whatever its jobs started would go on using their slots.
            if not self.process.kill_group():
                break
            with contextlib.suppress(ChildProcessError):
                os.waitpid(-self.process.pid, os.WNOHANG)  # As a container's first process, we inherit them.
            await asyncio.sleep(0.01)

    def renewed(self, sent_at: float | None) -> None:
        self.process.send("renewed", sent_at)
        if sent_at is None:
            self._renewed_at = -math.inf
            self.end("its lease has run out")
            self.check()  # Others have its slots by now, so a child that holds any gets no time.
            return
        if not 0 <= sent_at - self._renewed_at < min(3, self._settings.lease / 2):
            self._steady_since = sent_at
        self._renewed_at = sent_at
        if sent_at - max(self._failing_since, self._steady_since) > self._settings.lease:
            self.end("it cannot reach Redis, though its supervisor can")

    def drain(self, grace: float) -> None:
        if not self.has_joined:
            self.kill()
        self.process.send("drain", grace)
        self._grace_ends = min(self._grace_ends, time.monotonic() + grace + _STOPPING_SECONDS)
        if not grace:
            self._kill_at = min(self._kill_at, time.monotonic() + 2 * _STOPPING_SECONDS)

    def check(self) -> None:
        """End or kill it if any of its deadlines has passed."""
        now = time.monotonic()
        is_guarded = self._holds_slots and self._settings.stops_on_disconnect
        if now > self._kill_at or (is_guarded and now > self._renewed_at + KILL_AT * self._settings.lease):
            self.kill()
        elif self.last_words is None:
            overdue = [job_id for job_id, (deadline, _) in self._deadlines.items() if now > deadline]
            if overdue or now > self._grace_ends:
                self.end(f"job {overdue[0]} is overdue" if overdue else "the grace period is over")

    def end(self, reason: str) -> None:
        """Ask for its last words, and kill it whether or not it can give them."""
        if self._kill_at > time.monotonic() + _LAST_WORDS_SECONDS:
            log.warning("ending a worker process", pid=self.process.pid, reason=reason)
            self._kill_at = time.monotonic() + _LAST_WORDS_SECONDS
            self.process.send("end")

    def kill(self) -> None:
        self._was_killed = True
        self.process.kill_group()

    def _hear(self, message: list[Any]) -> None:
        match message:
            case "deadline", job_id, deadline, reports:
                self._deadlines[job_id] = deadline, reports
            case "done", job_id:
                self._deadlines.pop(job_id, None)
            case "slots", holds_slots:
                self._holds_slots = holds_slots
            case "failing", is_failing:
                self._failing_since = time.monotonic() if is_failing else math.inf
            case "busy", count:
                self.busy = count
            case ("ready",):
                self.is_ready = True
                self._settles_at = time.monotonic() + _SETTLING_SECONDS
            case ("working",):
                self._settles_at = -math.inf
            case ("signalled",):
                self.drain(self._settings.grace)
            case "failed", message:
                self.error = message
            case "ended", words, is_out_of_work:
                self.last_words = [Exchange(*each) for each in words]
                self.is_out_of_work = is_out_of_work
                self._kill_at = min(self._kill_at, time.monotonic() + _EXIT_SECONDS)
