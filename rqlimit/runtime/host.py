"""What a worker needs from around it: someone to renew its lease, and to take over when it ends."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import math
import threading
import time
from typing import TYPE_CHECKING

from rqlimit._errors import RedisRefused, RedisUnavailable
from rqlimit._leases import LeaseKeeper
from rqlimit.runtime.logs import log
from rqlimit.runtime.settings import WorkerSettings
from rqlimit.store import exchanges
from rqlimit.store.exchanges import Exchange
from rqlimit.store.ids import random_text

if TYPE_CHECKING:
    from rqlimit.runtime.engine import Engine

# Shares of a lease, counted from when its last good renewal was sent. Jobs that hold slots are told to stop
# at the first; their process ends itself at the second; and the supervisor kills it at the third.
STOP_AT, EXIT_AT, KILL_AT = 0.7, 0.85, 0.95
NOT_HANDED_BACK = "could not reach Redis to hand jobs back; they run again when their lease ends"


class Host(abc.ABC):
    """Its checks run on a thread of their own, so they go on while a job blocks the worker's loop."""

    can_kill = False
    """Whether a job that will not stop can be ended, with its whole process."""

    def __init__(self, settings: WorkerSettings, worker: str) -> None:
        self.settings = settings
        self.worker = worker
        self.engine: Engine | None = None
        self.renewed_at = self.safe_until = -math.inf
        """Jobs start only before `safe_until`, and those that hold slots are stopped after it."""
        self._is_fenced = False

    @abc.abstractmethod
    def keep(self, engine: Engine, joined_at: float, semaphores: list[int | None]) -> None:
        """Begin to renew the lease. `semaphores` are its queues', for the log."""

    @abc.abstractmethod
    async def take_over(self, last_words: list[Exchange]) -> None:
        """Deliver these, and end the lease once nothing runs under it."""

    def note(self, name: str, *values: object) -> None:  # noqa: B027
        """Tell a supervisor, if there is one. supervised.py lists what."""

    def renewed(self, sent_at: float | None) -> None:
        """Take note of a renewal that was sent at this time; or, with None, that the lease is gone."""
        assert self.engine
        had_lapsed = time.monotonic() > self.safe_until
        self.renewed_at = -math.inf if sent_at is None else sent_at
        self.safe_until = self.renewed_at + STOP_AT * self.settings.lease
        self._is_fenced = False
        if had_lapsed or sent_at is None:
            self.engine.call_soon(self.engine.kick)

    def check(self, now: float) -> None:
        """Stop the jobs that hold slots, if the lease was no longer safe at that time."""
        if self.engine and not self._is_fenced and now > self.safe_until:
            self._is_fenced = True
            if self.settings.stops_on_disconnect:
                self.engine.call_soon(self.engine.fence)


class ThreadHost(Host):
    """For a worker inside another program. A job that holds the interpreter lock for a lease loses it."""

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings, random_text(14))
        self._is_over = threading.Event()

    def keep(self, engine: Engine, joined_at: float, semaphores: list[int | None]) -> None:
        self.engine = engine
        self.renewed(joined_at)
        threading.Thread(
            target=lambda: asyncio.run(self._renew(engine)), name="rqlimit-lease", daemon=True
        ).start()

    async def take_over(self, last_words: list[Exchange]) -> None:
        assert self.engine
        store = self.engine.app.store
        try:
            await store.arun(exchanges.dismiss(store, self.worker, last_words))
        except (RedisUnavailable, RedisRefused):
            log.error(NOT_HANDED_BACK)
        finally:
            self._is_over.set()

    async def _renew(self, engine: Engine) -> None:
        keeper = LeaseKeeper(engine.app.store, self.settings.lease, lambda _, sent_at: self.renewed(sent_at))
        keeper.workers.add(self.worker)
        renewing = asyncio.create_task(keeper.run())
        while not self._is_over.is_set() and not engine.loop.is_closed():
            self.check(time.monotonic())
            await asyncio.sleep(min(0.1, self.settings.lease / 40))
        renewing.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await renewing
