"""Fan-out at size: `map`, groups, and many results awaited at once."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from statistics import median

import psutil

import rqlimit
from benchmarks.adapters.rqlimit import noop
from benchmarks.queues import RQLIMIT
from benchmarks.report import Row
from benchmarks.run import LAPS, Run
from benchmarks.scenarios.common import MEGABYTE, level_memory
from benchmarks.scenarios.throughput import drain_rate
from benchmarks.trial import Trial, TrialFailed, alone

CONCURRENCY = 100
SAMPLES = 40


def lazy_map(run: Run) -> Iterator[Row]:
    items = run.size(1_000_000, at_least=SAMPLES)
    rate, client, redis = alone(_map, items)
    work = f"`map` over {items:,} items"
    yield Row(work, "jobs/s", rate, ">= 0.5x", {"plain drain": drain_rate(run, CONCURRENCY, RQLIMIT)})
    yield level_memory(f"{work}: client's memory", client)
    yield level_memory(f"{work}: Redis's memory", redis)


def _map(trial: Trial, items: int) -> tuple[float, list[float], list[float]]:
    trial.start_idle_workers(RQLIMIT, CONCURRENCY)
    trial.redis.config_set("slowlog-max-len", 0)  # A growing log would look like a leak.
    client, redis, every = [], [], items // SAMPLES
    start = time.perf_counter()
    for value in noop.map(range(items), concurrency=CONCURRENCY):
        if value % every == 0:
            client.append(psutil.Process().memory_info().rss / MEGABYTE)
            redis.append(trial.redis_bytes() / MEGABYTE)
    return items / (time.perf_counter() - start), client, redis


def awaited(run: Run) -> Iterator[Row]:
    count = run.size(10_000)
    readers, connections, threads = alone(_await_all, count)
    work = f"{count:,} jobs awaited at once"
    yield Row(f"{work}: blocking readers", "", readers, "<= 1")
    yield Row(f"{work}: connections", "", connections, "<= 5")
    yield Row(f"{work}: threads in the process", "", threads, "<= 5")


def _await_all(trial: Trial, count: int) -> tuple[int, int, int]:
    async def wait_and_count() -> tuple[int, int, int]:
        jobs = rqlimit.enqueue_many(noop.prepare(i) for i in range(count))
        results = asyncio.gather(*(job.aresult(timeout=60) for job in jobs))
        # No worker runs yet, so every job is pending, and every connection but the trial's is the client's.
        await asyncio.sleep(1.5)
        clients, threads = trial.redis.info("clients"), psutil.Process().num_threads()
        trial.start_workers(RQLIMIT, CONCURRENCY)
        if await results != list(range(count)):
            raise TrialFailed("the results differ from the arguments")
        return clients["blocked_clients"], clients["connected_clients"] - 1, threads

    return asyncio.run(wait_and_count())


def group(run: Run) -> Iterator[Row]:
    small, large = run.size(1000), run.size(1_000_000)
    small_cost, large_cost = alone(_group_costs, small, large)
    yield Row(
        f"A group of {large:,}: time per job", "µs", large_cost, "<= 1.5x", {f"of {small:,}": small_cost}
    )


def group_seconds(jobs: int) -> float:
    start = time.perf_counter()
    with rqlimit.group() as batch:
        batch.enqueue_many(noop.prepare(i) for i in range(jobs))
    return time.perf_counter() - start


def _group_costs(trial: Trial, small: int, large: int) -> tuple[float, float]:
    trial.start_idle_workers(RQLIMIT, CONCURRENCY)
    small_seconds = median(group_seconds(small) for _ in range(LAPS))
    return 1e6 * small_seconds / small, 1e6 * group_seconds(large) / large
