"""The heart of a worker: claims become runs, and runs become reports."""

from __future__ import annotations

import asyncio
import contextlib
import math
import sys
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

import psutil

from rqlimit._app import App
from rqlimit._exchanger import LISTEN_SECONDS, Exchanger
from rqlimit.runtime import logs, screening, verdicts
from rqlimit.runtime.absences import Absences
from rqlimit.runtime.coroutines import CoroutineExecutor
from rqlimit.runtime.errands import Errands, stored_apart
from rqlimit.runtime.host import Host
from rqlimit.runtime.logs import log
from rqlimit.runtime.planner import Planner, QueueSelector
from rqlimit.runtime.processes import ProcessExecutor
from rqlimit.runtime.profile import Profile
from rqlimit.runtime.run import Grant, Run
from rqlimit.runtime.tally import Tally
from rqlimit.runtime.threads import ThreadExecutor
from rqlimit.runtime.verdicts import Stop
from rqlimit.store import exchanges
from rqlimit.store.exchanges import MOST_JOBS, Exchange, Reply, Report, report

STOP_SECONDS = 2.0
"""How long a function may take to stop, before its process is given up."""
OVERDUE_SECONDS = STOP_SECONDS + 3
_MOST_PROFILES = 20_000
_MOST_LEAD_MS = 100


class Engine(Exchanger):
    def __init__(self, app: App, host: Host, selector: QueueSelector | None) -> None:
        settings = self.settings = host.settings
        super().__init__(app.store, host.worker, settings.lease)
        self.app = app
        self.host = host
        self.slots = settings.concurrency
        self.runs: dict[str, Run] = {}
        self.round_trip = math.inf
        self._last_round_trip = 0.0
        self.is_debugging = logs.is_debugging()
        self.jobs_started = 0
        self._most_jobs = settings.max_jobs or sys.maxsize
        self.is_claiming = True
        self.is_failing = self.has_semaphore = False
        self.is_hungry = asyncio.Event()
        """It has free slots that Redis could not fill."""
        self.has_changed = asyncio.Event()
        """Set on all that the end of a shutdown may depend on."""
        self.on_stuck: Callable[[Run], None] = lambda run: None
        self.on_spent: Callable[[], None] = lambda: None

        self._planner = Planner(self.store, settings, selector)
        self._profiles: dict[bytes, Profile] = {}
        self._timers: dict[Run, asyncio.TimerHandle] = {}
        self._errands = Errands(self.store, self._launch_fetched, self._finish)
        self._tally = Tally(self.store, host.worker)
        self._absences = Absences(self.report)
        self._coroutines = CoroutineExecutor(self._finish)
        self._threads = ThreadExecutor(self._finish, self.report)
        briefing = {
            "url": app.store.transport.address.url,
            "namespace": app.store.namespace,
            "worker": host.worker,
            "modules": settings.modules,
            "log_level": settings.log_level,
        }
        self._processes = ProcessExecutor(briefing, self._start_clock)

    def loops(self) -> list[Coroutine[Any, Any, None]]:
        notices = self.listen_for_notices(keeps_time=True)
        listeners = [notices, self._listen_for_work()]
        return [self.exchange_forever(), self.poll_forever(), *listeners, self._tally.flush_forever()]

    async def close(self) -> None:
        self._threads.close()
        await self._tally.close()
        await self._processes.close()

    def largest_process_bytes(self) -> int:
        return max([psutil.Process().memory_info().rss, *self._processes.sizes()])

    # What runs ask for, from any thread.

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        if asyncio._get_running_loop() is self.loop:
            function(*arguments)
        else:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(function, *arguments)

    def post(self, report: Report) -> None:
        if asyncio._get_running_loop() is self.loop:
            self.report(report)
        else:
            # In line with the thread's finished jobs, so that its job's ending cannot overtake it.
            self._threads.hand_over(report)

    def leave(self, run: Run) -> None:
        def if_still_here() -> None:
            if self.runs.get(run.job_id) is run:
                self._absences.leave(run.job_id)

        self.call_soon(if_still_here)

    def come_back(self, run: Run) -> Future[None]:
        back: Future[None] = Future()
        self.call_soon(self._absences.come_back, run.job_id, back)
        return back

    def block_on(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    # The exchange.

    async def prepare(self) -> tuple[int, bytes]:
        planner = self._planner
        free = max(0, self.slots - len(self.runs) + len(self._absences.jobs))
        if time.monotonic() > self.host.safe_until:
            return 0, planner.resume_only
        if not self.is_claiming:
            return free, planner.resume_only
        want = min(free, self._most_jobs - self.jobs_started)
        return want, planner.strict if planner.is_strict or not want else await planner.plan(want)

    def accept(self, request: Exchange, reply: Reply, sent_at: float) -> None:
        self._note_round_trip(time.monotonic() - sent_at)
        self.has_semaphore = bool(reply.has_semaphore)
        if self.has_semaphore and not self.may_hold_slots and self.runs:  # It was set while they ran.
            self._note_slots()
        claims = reply.claims if reply.state == b"ok" else self._reconcile(reply)
        before = len(self.runs)
        if claims:
            grant = Grant(reply.now_ms, reply.offset_ms, sent_at, request.lead_ms)
            self._start(claims, reply.first_token, grant)
        for job_id in reply.cancels[::2]:
            if (run := self.runs.get(job_id.decode())) and len(run.items) < 2:
                self.stop(run, Stop.CANCEL)
        if len(self.runs) - before < request.want:
            self.is_hungry.set()
        if not self.is_claiming:
            self.has_changed.set()

    def _note_round_trip(self, seconds: float) -> None:
        """While replies are slow, have rates count jobs from when they will start. A late start costs a report."""
        self.lead_ms = min(int(min(seconds, self._last_round_trip) * 1250), _MOST_LEAD_MS)
        self._last_round_trip = seconds
        self.round_trip = min(self.round_trip, seconds)

    def note_trouble(self, error: Exception | None) -> None:
        self.is_failing = error is not None
        self.host.note("failing", self.is_failing)
        self.has_changed.set()
        if error:
            log.warning("Redis is not answering; trying again", error=str(error))
        else:
            log.info("Redis is back")

    async def _listen_for_work(self) -> None:
        while True:
            await self.is_hungry.wait()
            self.is_hungry.clear()
            if self.is_claiming and self._planner.queues:
                work = exchanges.await_work(self.store, self._planner.queues, LISTEN_SECONDS)
                if await self.listen(work):
                    self.is_hungry.clear()  # The exchange that follows says whether it still is.

    def _reconcile(self, reply: Reply) -> list[bytes]:
        """Of all the claims that Redis has for this worker, those to act on."""
        claims = [reply.claims[index : index + 3] for index in range(0, len(reply.claims), 3)]
        unreported = {*self.successes[::2], *exchanges.jobs_changed_by(self.reports)}
        unreported.update(item.job_id for run in self.runs.values() for item in run.items)
        news = [claim for claim in claims if claim[0].decode() not in unreported]
        if reply.state == b"repeat":
            return [part for claim in news if not self._profile(claim[1]).header.away for part in claim]
        log.warning("Redis has lost recent writes; some jobs may run again")
        held = {claim[0].decode() for claim in claims}
        for run in list(self.runs.values()):
            if run.job_id not in held or run.job_id in self._absences.jobs:
                self.stop(run, Stop.RELEASE)
        for job_id in {claim[0].decode() for claim in news}.difference(self.runs):
            self.report(report("release", job_id))
        return []

    # Starting.

    def _profile(self, record: bytes) -> Profile:
        text = record[: record.index(b"\n")]
        if text not in self._profiles:
            if len(self._profiles) >= _MOST_PROFILES:
                self._profiles.clear()
            self._profiles[text] = Profile(self.app, text, knows_modules=bool(self.settings.modules))
        return self._profiles[text]

    def _start(self, claims: list[bytes], token: int, grant: Grant) -> None:
        runs, profiles, unusual = self.runs, self._profiles, []
        coroutines = self._coroutines.backlog
        threads: list[Run] = []  # Kept back, since a thread would start them at once.
        holds_slots, before = self.has_semaphore, len(runs)
        if not before:
            self.most_jobs = MOST_JOBS
        if not self.jobs_started:
            self.host.note("working")
        for index in range(0, len(claims), 3):
            job_id = claims[index].decode()
            if job_id in runs:
                self._absences.arrive(job_id)
                continue
            text, _, payload = claims[index + 1].partition(b"\n")
            profile = profiles.get(text) or self._profile(claims[index + 1])
            run = Run(self, job_id, profile, payload, token + index // 3, grant, claims[index + 2])
            holds_slots = holds_slots or profile.holds_slots
            if profile.most_at_once < self.most_jobs:
                self.most_jobs = profile.most_at_once
            if profile.is_ordinary:
                runs[job_id] = run
                (coroutines if profile.is_async else threads).append(run)
            else:
                unusual.append(run)
        if holds_slots and not self.may_hold_slots:
            self._note_slots()
        if unusual:
            self._start_unusual(unusual)
        if time.monotonic() > self.host.safe_until:  # The reply came too late to trust.
            for run in list(runs.values())[before:]:
                self.stop(run, Stop.RELEASE)
        self._threads.backlog += threads
        self._wake_executors()
        self.jobs_started += len(runs) - before
        if self.jobs_started >= self._most_jobs:
            self.on_spent()

    def _note_slots(self) -> None:
        self.may_hold_slots = True
        self.host.note("slots", True)

    def _wake_executors(self) -> None:
        if self._coroutines.backlog:
            self._coroutines.start()
        if self._threads.backlog:
            self._threads.start()

    def _start_unusual(self, runs: list[Run]) -> None:
        lacking = []
        for run in screening.in_batches(runs):
            self.runs[run.job_id] = run
            if stored_apart(run):
                lacking.append(run)
            else:
                self._launch(run)
        self._errands.fetch(lacking)

    def _launch_fetched(self, runs: list[Run]) -> None:
        for run in runs:
            self._launch(run)
        self._wake_executors()

    def _launch(self, run: Run) -> None:
        if not screening.screen(run):
            self._finish(run)
        elif run.profile.is_isolated:
            self._errands.execute(run, self._processes.execute)
        else:
            self._start_clock(run)
            (self._coroutines if run.profile.is_async else self._threads).backlog.append(run)

    def _start_clock(self, run: Run) -> None:
        if (timeout := run.definition.timeout) and not run.stop:
            run.deadline = time.monotonic() + timeout
            self._timers[run] = self.loop.call_later(timeout, self.stop, run, Stop.TIMEOUT)
            if self.host.can_kill and not run.profile.is_isolated:
                self.watch(run, timeout + OVERDUE_SECONDS, Stop.TIMEOUT)

    def watch(self, run: Run, seconds: float, stop: Stop | None) -> None:
        """Have this process killed if the run is still here after so long."""
        self.host.note("deadline", run.job_id, time.monotonic() + seconds, verdicts.if_killed(run, stop))

    def excuse_finished(self) -> None:
        """Withdraw the deadlines of threads that have finished while the loop is blocked. Any thread may call this."""
        for run in self._threads.uncollected():
            if run in self._timers:
                self.host.note("done", run.job_id)

    # Stopping.

    def stop(self, run: Run, stop: Stop) -> None:
        if run.stop:
            return
        run.interrupt(stop)
        if self._errands.withdraw(run):
            return
        self._processes.kill(run)
        if timer := self._timers.get(run):
            timer.cancel()
        self._timers[run] = self.loop.call_later(STOP_SECONDS, self.on_stuck, run)

    def stop_all(self) -> None:
        for run in list(self.runs.values()):
            self.stop(run, Stop.RELEASE)
        self._wake_executors()  # Their asyncio tasks may have been cancelled before they began.

    def runs_with_slots(self) -> list[Run]:
        runs = list(self.runs.values())
        return [
            run for run in runs if (self.has_semaphore or run.profile.holds_slots) and not run.has_returned
        ]

    def fence(self) -> None:
        """The lease may run out, and others may then be given these jobs' slots."""
        if runs := self.runs_with_slots():
            log.warning("the lease could not be renewed; stopping the jobs that hold slots", jobs=len(runs))
        for run in runs:
            self.stop(run, Stop.RELEASE)

    def _finish(self, run: Run) -> None:
        del self.runs[run.job_id]
        if self._absences.jobs:
            self._absences.forget(run.job_id)
        if self._timers and (timer := self._timers.pop(run, None)):
            timer.cancel()
            self.host.note("done", run.job_id)
        self._queue_endings(run)
        self._tally.note(run)
        self.kick()
        if not self.is_claiming:
            self.has_changed.set()

    def _queue_endings(self, run: Run) -> None:
        for item in run.items or (run,):
            ending = item.ending
            if type(ending) is bytes:
                self.successes += (item.job_id, ending)
                self.success_bytes += len(ending)
            elif isinstance(ending, tuple):
                self.reports.append(ending)

    def testament(self) -> list[Exchange]:
        """All there is to report if this process ends now. The thread that is about to end it may call this."""
        for run in list(self.runs.values()):
            is_overdue = not run.stop and time.monotonic() > (run.deadline or math.inf)
            if run.ending is not None:
                self._queue_endings(run)
            else:
                self.reports += verdicts.if_killed(run, Stop.TIMEOUT if is_overdue else run.stop)
        return self.last_words()
