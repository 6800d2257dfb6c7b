"""Renewing leases, and knowing until when each is safe."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from rqlimit._errors import RedisRefused, RedisUnavailable
from rqlimit.store import exchanges
from rqlimit.store.store import Store

DEFAULT_LEASE_SECONDS = 60.0


class LeaseKeeper:
    """Renews any number of leases in one call, which also takes back the jobs of leases that have run out.

    After each renewal it calls `on_renewed(worker, sent_at)`, with the monotonic time at which the renewal
    was sent, or None if the lease is gone. Redis counts the lease from no earlier than that.
    """

    def __init__(
        self, store: Store, lease_seconds: float, on_renewed: Callable[[str, float | None], None]
    ) -> None:
        self.workers: set[str] = set()
        self._store = store.with_timeout(min(10, lease_seconds / 2))  # A try takes half of this.
        self._interval = min(1, lease_seconds / 6)
        self._longest_silence_ms = int(3 * self._interval * 1000)
        self._on_renewed = on_renewed

    async def run(self) -> None:
        while True:
            sent_at, workers = time.monotonic(), list(self.workers)
            try:
                renewal = exchanges.renew(self._store, workers, self._longest_silence_ms)
                has_more, lost = await self._store.arun(renewal, patience=0)
            except (RedisUnavailable, RedisRefused):
                await asyncio.sleep(min(0.1, self._interval / 2))
                continue
            for worker in self.workers.intersection(workers):
                self._on_renewed(worker, None if worker in lost else sent_at)
            await asyncio.sleep(0 if has_more else sent_at + self._interval - time.monotonic())
