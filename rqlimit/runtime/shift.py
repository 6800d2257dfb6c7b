"""A worker's time under one lease: joining, serving, and draining."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import socket
import time

from rqlimit._app import App
from rqlimit._errors import ConfigurationError, RedisRefused, RedisUnavailable
from rqlimit._exchanger import background
from rqlimit.runtime.engine import OVERDUE_SECONDS, STOP_SECONDS, Engine
from rqlimit.runtime.host import Host
from rqlimit.runtime.lifecycle import call_worker_hooks
from rqlimit.runtime.logs import log
from rqlimit.runtime.planner import QueueSelector
from rqlimit.runtime.run import Run
from rqlimit.runtime.ticker import tick_forever, tick_once
from rqlimit.store import controls, exchanges
from rqlimit.store.request import Operation

_LAST_STOP_SECONDS = 0.5  # Once the grace is over, whoever sent the signal will not wait much longer.


class Shift:
    def __init__(self, app: App, host: Host, selector: QueueSelector | None = None) -> None:
        self.app = app
        self.host = host
        self.settings = host.settings
        self.engine = engine = Engine(app, host, selector)
        self.is_out_of_work = False
        """A burst has ended."""
        self._draining: asyncio.Future[None] = engine.loop.create_future()
        self._grace_ends = math.inf
        self._stuck: dict[Run, float] = {}
        engine.on_stuck = self._on_stuck
        engine.on_spent = lambda: self.retire("it has run its --max-jobs")

    async def join(self, *, patient: bool) -> bool:
        """Publish the limits and take out the lease. Returns False if it was drained first.

        A shift that follows another is `patient`: it waits out an outage, and keeps the semaphores' sizes.
        """
        while not self._draining.done():
            try:
                await self.app.store.arun(self._join(patient), patience=1 if patient else None)
                return True
            except RedisUnavailable:
                if not patient:
                    raise
                await asyncio.sleep(0.1)
        return False

    async def serve(self) -> None:
        """Run jobs until drained. Raises LeaseLost, with jobs still running."""
        loops = self.engine.loops()
        if self.settings.burst:
            loops.append(self._end_when_out_of_work())
        else:
            loops.append(tick_forever(self.app, self.host.worker))
        if self.settings.max_memory:
            loops.append(self._watch_memory(self.settings.max_memory))
        async with background(*loops) as until:
            await until(self._draining)
            draining = asyncio.create_task(self._drain())
            try:
                await until(draining)
            finally:
                draining.cancel()

    def drain(self, grace: float = math.inf) -> None:
        """Stop claiming. Jobs that are still running after `grace` seconds are stopped and handed back."""
        self.engine.is_claiming = False
        self._grace_ends = min(self._grace_ends, time.monotonic() + grace)
        self.engine.has_changed.set()
        if not self._draining.done():
            self._draining.set_result(None)

    def retire(self, reason: str) -> None:
        """Have this process replaced, once its jobs have ended."""
        if self.engine.is_claiming:
            log.info("worker process is to be replaced", reason=reason, pid=os.getpid())
            self.host.note("busy", len(self.engine.runs))
            self.drain()

    async def abandon(self) -> None:
        """Stop every job, and wait until they have stopped or their process may be killed."""
        self.drain(0)
        await self._wait_for_jobs(must_report=False)

    def _join(self, patient: bool) -> Operation[None]:
        app, store, settings = self.app, self.app.store, self.settings
        try:
            policy = not settings.allow_eviction and (yield from exchanges.eviction_risk(store))
        except RedisRefused:
            policy = None  # INFO may be forbidden. A wrong password is refused again below.
        if policy:
            raise ConfigurationError(
                f"Redis has a memory cap and maxmemory-policy {policy}, so it may delete jobs and limits. "
                "Set the policy to noeviction, or accept the risk with --allow-eviction."
            )
        yield from controls.declare(store, {name: limit.declaration for name, limit in app.limits.items()})
        semaphores = yield from exchanges.semaphores(store, settings.queues)
        for index, queue in enumerate(settings.queues):
            # An operator may have changed the size since the first shift, but Redis may also have lost it.
            if settings.cluster_concurrency and not (patient and semaphores[index] is not None):
                semaphores[index] = settings.cluster_concurrency
                yield from controls.change_queue(store, queue, {"size": settings.cluster_concurrency})
        description = {
            "role": "worker",
            "lease": math.ceil(settings.lease * 1000),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "queues": settings.queues,
            "concurrency": settings.concurrency,
        }
        joined_at = time.monotonic()
        yield from exchanges.join(store, self.host.worker, description, app.definitions)
        self.host.keep(self.engine, joined_at, semaphores)

    async def _drain(self) -> None:
        await asyncio.gather(call_worker_hooks(self.app, "drain"), self._wait_for_jobs(must_report=True))

    async def _wait_for_jobs(self, *, must_report: bool) -> None:
        """Return when no job is running, or none but those that only the end of this process will stop."""
        engine, busy, give_up_at = self.engine, -1, math.inf
        while True:
            now = time.monotonic()
            stuck = [since for run, since in self._stuck.items() if engine.runs.get(run.job_id) is run]
            # The neighbours of a job that will not stop get a grace period too.
            stop_at = min([self._grace_ends, *(since + self.settings.grace for since in stuck)])
            if now >= stop_at:
                engine.stop_all()
                give_up_at = min(give_up_at, now + _LAST_STOP_SECONDS)
            if busy != len(engine.runs):
                self.host.note("busy", busy := len(engine.runs))
            is_late = now >= give_up_at
            may_end = not busy or (self.host.can_kill and (busy == len(stuck) or is_late))
            # What is left unreported goes to the host, as last words.
            if may_end and (engine.has_reported_all or engine.is_failing or is_late or not must_report):
                return
            engine.has_changed.clear()
            next_step = min((at for at in (stop_at, give_up_at) if at > now), default=math.inf)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(1, next_step - now)):
                    await engine.has_changed.wait()

    def _on_stuck(self, run: Run) -> None:
        log.warning(
            "job has not stopped", job_id=run.job_id, task=run.task_name, asked_seconds_ago=STOP_SECONDS
        )
        if self.host.can_kill:
            self._stuck[run] = time.monotonic()
            self.engine.watch(run, self.settings.grace + OVERDUE_SECONDS, run.stop)
            self.retire("a job would not stop")
            self.engine.has_changed.set()

    async def _end_when_out_of_work(self) -> None:
        engine, store, worker = self.engine, self.app.store, self.host.worker
        await tick_once(self.app, worker)
        while True:
            await asyncio.sleep(0.05)
            if engine.is_claiming and not engine.runs and engine.has_reported_all:
                with contextlib.suppress(RedisUnavailable):
                    if not await store.arun(exchanges.has_work(store, worker, self.settings.queues)):
                        self.is_out_of_work = True
                        self.drain()

    async def _watch_memory(self, most_bytes: int) -> None:
        engine = self.engine
        while True:
            await asyncio.sleep(0.1)
            # A process that is too large before its first job would otherwise be replaced for ever.
            if engine.jobs_started and engine.largest_process_bytes() > most_bytes:
                self.retire("it has passed --max-memory")
