"""Which queues a worker claims from, and in what order."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeAlias

from rqlimit._errors import RedisRefused, RedisUnavailable
from rqlimit.runtime.logs import log
from rqlimit.runtime.settings import WorkerSettings
from rqlimit.store import exchanges
from rqlimit.store.exchanges import MOST_JOBS, QueueLoad
from rqlimit.store.store import Store

QueueSelector: TypeAlias = Callable[[list[QueueLoad]], Iterable[str | QueueLoad]]


class Planner:
    def __init__(self, store: Store, settings: WorkerSettings, selector: QueueSelector | None) -> None:
        self.queues = settings.queues
        """Those that the last plan would start jobs from."""
        self._store = store
        self._all = settings.queues
        self._weights = settings.weights if len(settings.queues) > 1 else []
        self._selector = selector
        self._random = random.Random()
        self.strict = exchanges.plan((queue, MOST_JOBS) for queue in self._all)
        self.resume_only = exchanges.plan((queue, None) for queue in self._all)
        self.is_strict = not (self._weights or selector)

    async def plan(self, want: int) -> bytes:
        return await self._selected(self._selector) if self._selector else self._weighted(want)

    def _weighted(self, want: int) -> bytes:
        """Each slot goes to a queue by lot. Slots that a queue cannot fill go to the others, by lot again."""
        shares = Counter(self._random.choices(self._all, self._weights, k=min(want, MOST_JOBS)))
        lots = {
            queue: self._random.expovariate(weight)
            for queue, weight in zip(self._all, self._weights, strict=True)
        }
        return exchanges.plan(
            [*shares.items(), *((queue, MOST_JOBS) for queue in sorted(lots, key=lots.__getitem__))]
        )

    async def _selected(self, selector: QueueSelector) -> bytes:
        try:
            loads = await self._store.arun(exchanges.loads(self._store, self._all), patience=0)
        except (RedisUnavailable, RedisRefused):
            return self.resume_only
        try:
            chosen = [each if isinstance(each, str) else each.name for each in selector(loads)]
            if unknown := set(chosen).difference(self._all):
                raise ValueError(f"It chose {sorted(unknown)}, but this worker's queues are {self._all}.")
        except Exception:
            log.exception("queue_selector failed, so the queues are taken in their own order")
            chosen = self._all
        self.queues = chosen
        left_out = [(queue, None) for queue in self._all if queue not in chosen]
        return exchanges.plan([*((queue, MOST_JOBS) for queue in chosen), *left_out])
