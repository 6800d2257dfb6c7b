"""`rqlimit worker`: keeps child processes running, and renews their leases. It runs no user code."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import signal
import time

from rqlimit._errors import ConfigurationError, RedisRefused, RedisUnavailable, RqlimitError
from rqlimit._leases import LeaseKeeper
from rqlimit.runtime.channel import Subprocess
from rqlimit.runtime.logs import log
from rqlimit.runtime.settings import WorkerSettings
from rqlimit.runtime.supervised import Child
from rqlimit.store import exchanges
from rqlimit.store.ids import random_text
from rqlimit.store.store import Store

_LONGEST_BACKOFF_SECONDS = 30
_PARTING_SECONDS = 5  # How long a stopping supervisor tries to hand jobs back. Their lease does it otherwise.


class Supervisor:
    def __init__(
        self,
        settings: WorkerSettings,
        processes: int = 1,
        url: str | None = None,
        namespace: str | None = None,
    ) -> None:
        if processes > settings.concurrency:
            raise ConfigurationError(
                f"--processes {processes} is more than --concurrency {settings.concurrency}, which they share."
            )
        self.settings = settings
        self.children: dict[str, Child] = {}
        self._shares = [(settings.concurrency + index) // processes for index in range(processes)]
        self._url, self._namespace = url, namespace
        self._store: Store | None = None
        self._keeper: LeaseKeeper | None = None
        self._has_started = False
        self._stopping = asyncio.Event()
        self._error: RqlimitError | None = None
        self._chores: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Until a signal, or the end of a burst. Raises if the first child cannot start."""
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
                loop.add_signal_handler(number, self.stop)
        self._chores.add(asyncio.create_task(self._check_children()))
        try:
            async with asyncio.TaskGroup() as tasks:
                for share in self._shares:
                    tasks.create_task(self._keep_filled(share, tasks))
        finally:
            for chore in self._chores:
                chore.cancel()
        if self._error:
            raise self._error
        log.info("worker stopped")

    def stop(self) -> None:
        """Drain. The second call hands back at once what is still running."""
        grace = 0 if self._stopping.is_set() else self.settings.grace
        if not self._error:
            log.info("worker is draining" if grace else "worker is stopping now", grace=grace)
        self._stopping.set()
        for child in self.children.values():
            child.drain(grace)

    async def _keep_filled(self, share: int, tasks: asyncio.TaskGroup) -> None:
        """Keep one child claiming for these slots. Children that are draining keep those that they still use."""
        family: list[Child] = []
        has_changed, backoff = asyncio.Event(), 0.0

        def rebalance() -> None:
            has_changed.set()
            if family:
                family[-1].process.send("slots", share - sum(child.busy or 0 for child in family[:-1]))

        async def attend(child: Child) -> None:
            await child.attend(self._on_joined, rebalance)
            family.remove(child)
            del self.children[child.worker]
            rebalance()
            await self._dismiss(child)

        while not self._stopping.is_set():
            child = await self._spawn(share, share - sum(child.busy or 0 for child in family))
            family.append(child)
            rebalance()
            tasks.create_task(attend(child))
            while child in family and not (
                child.is_ready and child.busy is not None and not self.settings.burst
            ):
                has_changed.clear()
                await has_changed.wait()
                self._has_started |= child.is_ready
            if child.is_out_of_work or self._stopping.is_set():
                return
            backoff = (
                0 if child.is_ready and not child.error else min(_LONGEST_BACKOFF_SECONDS, backoff * 2 or 0.5)
            )
            if backoff:
                await self._after_failed_start(child, backoff)

    async def _after_failed_start(self, child: Child, backoff: float) -> None:
        problem = child.error or f"The worker process died while starting ({child.process.cause_of_death})."
        if self._has_started:
            log.error("worker process could not start", error=problem, next_try_seconds=backoff)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), backoff)
        else:
            self._error = RqlimitError(problem)
            self.stop()

    async def _spawn(self, share: int, slots: int) -> Child:
        worker = random_text(14)
        # Only the first sets the semaphore, or each replacement would undo an operator's later change.
        semaphore = None if self._has_started else self.settings.cluster_concurrency
        settings = dataclasses.replace(self.settings, concurrency=share, cluster_concurrency=semaphore)
        briefing = {
            "worker": worker,
            "settings": dataclasses.asdict(settings),
            "slots": slots,
            "url": self._url,
            "namespace": self._namespace,
            "is_replacement": self._has_started,
        }
        process = await Subprocess.start("rqlimit.runtime.child", briefing, own_group=True)
        child = self.children[worker] = Child(worker, process, self.settings)
        if self._stopping.is_set():
            child.kill()
        return child

    def _on_joined(self, child: Child, url: str, namespace: str, semaphores: list[int | None]) -> None:
        if not self._keeper:  # Only now is it known where to: the task module may say.
            self._store = Store(url, namespace)
            self._keeper = LeaseKeeper(self._store, self.settings.lease, self._on_renewed)
            self._chores.add(asyncio.create_task(self._keeper.run()))
            self._announce(self._store, semaphores)
        self._keeper.workers.add(child.worker)

    def _announce(self, store: Store, semaphores: list[int | None]) -> None:
        settings = self.settings
        sizes = {queue: size or "unlimited" for queue, size in zip(settings.queues, semaphores, strict=True)}
        log.info(
            "worker started",
            concurrency=settings.concurrency,
            cluster_concurrency=sizes[settings.queues[0]] if len(set(semaphores)) == 1 else sizes,
            processes=len(self._shares),
            queues=",".join(settings.queues),
            redis=str(store.transport.address),
            namespace=store.namespace,
        )

    def _on_renewed(self, worker: str, sent_at: float | None) -> None:
        if child := self.children.get(worker):
            child.renewed(sent_at)

    async def _check_children(self) -> None:
        while True:
            await asyncio.sleep(min(0.25, self.settings.lease / 50))
            for child in self.children.values():
                child.check()

    async def _dismiss(self, child: Child) -> None:
        if not (child.has_joined and self._store and self._keeper):
            return
        if child.crash:
            log.error("worker process died", pid=child.process.pid, cause=child.crash)
        give_up_at = math.inf
        while time.monotonic() < give_up_at:
            try:
                dismissal = exchanges.dismiss(self._store, child.worker, child.last_words or (), child.crash)
                await self._store.arun(dismissal, patience=1)
                break
            except (RedisUnavailable, RedisRefused):
                await asyncio.sleep(0.1)
            if self._stopping.is_set():
                give_up_at = min(give_up_at, time.monotonic() + _PARTING_SECONDS)
        else:
            log.error("could not reach Redis to hand jobs back; they run again when their lease ends")
        self._keeper.workers.discard(child.worker)
