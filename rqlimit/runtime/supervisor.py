"""`rqlimit worker`: keeps child processes running, and renews their leases. It runs no user code."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import signal
import time
from collections.abc import Callable

from rqlimit._errors import ConfigurationError, RedisRefused, RedisUnavailable, RqlimitError
from rqlimit._exchanger import background
from rqlimit._leases import LeaseKeeper
from rqlimit.runtime.channel import Subprocess
from rqlimit.runtime.health import serving_probes
from rqlimit.runtime.host import NOT_HANDED_BACK
from rqlimit.runtime.logs import log
from rqlimit.runtime.settings import WorkerSettings
from rqlimit.runtime.supervised import Child
from rqlimit.store import exchanges
from rqlimit.store.ids import random_text
from rqlimit.store.store import Store
from rqlimit.store.warmup import load_driver

_LONGEST_BACKOFF_SECONDS = 30
_PARTING_SECONDS = 5  # How long a stopping supervisor tries to hand jobs back. Their lease does it otherwise.
_AMPLE_LEASE_SECONDS = 30


def take_stop_signals(handler: Callable[[], None]) -> None:
    """Call `handler` on the running loop at SIGINT, SIGTERM and, except under nohup, SIGHUP."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, handler)


class Supervisor:
    def __init__(
        self, settings: WorkerSettings, processes: int, url: str | None, namespace: str | None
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
        self._has_keeper = asyncio.Event()

    async def run(self, health: tuple[str, int] | None = None) -> None:
        """Until `stop`, or the end of a burst. Raises if the first child cannot start.

        `health` is the host and port at which to answer probes.
        """
        probes = {"/live": self.why_not_live, "/ready": self.why_not_ready}
        async with (
            serving_probes(*health, probes) if health else contextlib.nullcontext(),
            background(self._check_children(), self._renew_leases()) as until,
        ):
            await until(asyncio.create_task(self._keep_all_filled()))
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

    def why_not_live(self) -> str | None:
        """Redis has no part in this, since restarting a worker would not bring it back."""
        return None if self.children else "no worker process is running"

    def why_not_ready(self) -> str | None:
        if self._stopping.is_set():
            return "the worker is draining"
        claiming = [child for child in self.children.values() if child.is_claiming]
        if not claiming:
            return "no worker process is taking jobs"
        return None if any(child.has_fresh_lease for child in claiming) else "the lease cannot be renewed"

    async def _keep_all_filled(self) -> None:
        # Only a child can tell whether the URL needs the driver, and by then its lease has begun to run.
        if self.settings.lease < _AMPLE_LEASE_SECONDS:
            await asyncio.to_thread(load_driver)
        async with asyncio.TaskGroup() as tasks:
            for share in self._shares:
                tasks.create_task(self._keep_filled(share, tasks))

    async def _keep_filled(self, share: int, tasks: asyncio.TaskGroup) -> None:
        """Keep one child claiming for these slots. Children that are draining keep those that they still use."""
        family: list[Child] = []
        has_changed, backoff = asyncio.Event(), 0.0

        def rebalance() -> None:
            has_changed.set()
            if family:
                family[-1].process.send("slots", share - sum(child.busy or 0 for child in family[:-1]))

        def is_retiring(child: Child) -> bool:
            # In a burst, only a child's last words tell whether it needs a successor.
            return child.is_ready and child.busy is not None and not self.settings.burst

        async def attend(child: Child) -> None:
            await child.attend(self._on_joined, rebalance)
            family.remove(child)
            del self.children[child.worker]
            rebalance()
            await self._dismiss(child)

        while not self._stopping.is_set():
            try:
                child = await self._spawn(share, share - sum(child.busy or 0 for child in family))
            except OSError as error:
                problem: str | None = f"A worker process cannot be started: {error}."
            else:
                family.append(child)
                rebalance()
                tasks.create_task(attend(child))
                while child in family and not is_retiring(child):
                    has_changed.clear()
                    await has_changed.wait()
                    self._has_started |= child.is_ready
                if child.is_out_of_work or self._stopping.is_set():
                    return
                problem = child.start_up_problem
            backoff = min(_LONGEST_BACKOFF_SECONDS, backoff * 2 or 0.5) if problem else 0
            if problem:
                await self._after_failed_start(problem, backoff)

    async def _after_failed_start(self, problem: str, backoff: float) -> None:
        if self._has_started:
            log.error("worker process could not start", error=problem, next_try_seconds=backoff)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), backoff)
        else:
            self._error = RqlimitError(problem)
            self.stop()

    async def _spawn(self, share: int, slots: int) -> Child:
        worker = random_text(14)
        settings = dataclasses.replace(self.settings, concurrency=share)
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
            self._has_keeper.set()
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
        for queue in settings.queues:
            if "," in queue:
                log.warning("this is one queue's name; to serve several, repeat --queue", queue=queue)

    async def _renew_leases(self) -> None:
        await self._has_keeper.wait()
        assert self._keeper
        await self._keeper.run()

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
            log.error(NOT_HANDED_BACK)
        self._keeper.workers.discard(child.worker)
