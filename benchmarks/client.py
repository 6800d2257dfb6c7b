"""The producer's side of a trial. It runs in the queue's environment: a request on stdin, a reply on stdout.

The adapter named on the command line supplies the calls; see `benchmarks.adapters`.
"""

from __future__ import annotations

import asyncio
import importlib
import inspect
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvloop

CALLERS = 100


class Client:
    def __init__(self, adapter: Any) -> None:
        self.adapter = adapter
        self.is_async = inspect.iscoroutinefunction(adapter.enqueue)

    async def fill(self, task: str, values: list[int]) -> None:
        """Enqueue by the quickest way that the queue has."""
        if hasattr(self.adapter, "enqueue_many"):
            await _settled(self.adapter.enqueue_many(task, values))
        else:
            await self._enqueue(task, values, CALLERS if self.is_async else 1)

    async def bulk_rates(self, jobs: int, laps: int) -> list[float]:
        return [await _rate(jobs, self.fill("noop", list(range(jobs)))) for _ in range(laps)]

    async def enqueue_rates(self, jobs: int, laps: int, callers: int) -> list[float]:
        return [await _rate(jobs, self._enqueue("noop", list(range(jobs)), callers)) for _ in range(laps)]

    async def round_trips_ms(self, jobs: int, laps: int) -> list[float]:
        """Each lap's median time from enqueue to result."""
        return [statistics.median([await self._round_trip_ms(i) for i in range(jobs)]) for _ in range(laps)]

    async def _round_trip_ms(self, value: int) -> float:
        await asyncio.sleep(0.002)  # Lets the worker go idle again.
        start = time.perf_counter()
        result = await _settled(self.adapter.round_trip(value))
        elapsed = time.perf_counter() - start
        if result != value:
            raise ValueError(f"sent {value}, but the result is {result!r}")
        return elapsed * 1000

    async def _enqueue(self, task: str, values: list[int], callers: int) -> None:
        """One call for each job, from that many coroutines, or threads if the queue's client blocks."""
        enqueue = self.adapter.enqueue
        shares = [values[i::callers] for i in range(callers)]

        async def coroutine(share: list[int]) -> None:
            for value in share:
                await enqueue(task, value)

        def thread(share: list[int]) -> None:
            for value in share:
                enqueue(task, value)

        if self.is_async:
            await asyncio.gather(*map(coroutine, shares))
        else:
            with ThreadPoolExecutor(callers) as pool:
                list(pool.map(thread, shares))


async def _settled(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def _rate(jobs: int, work: Any) -> float:
    start = time.perf_counter()
    await work
    return jobs / (time.perf_counter() - start)


async def main() -> None:
    request = json.load(sys.stdin)
    adapter = importlib.import_module(sys.argv[1])
    if hasattr(adapter, "connect"):
        await adapter.connect()
    reply = await getattr(Client(adapter), request["operation"])(**request["arguments"])
    print(json.dumps(reply))


if __name__ == "__main__":
    uvloop.run(main())
