"""Ten minutes of mixed work on ever new keys, to see whether memory stays level."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from contextlib import suppress

import psutil

import rqlimit
from benchmarks.probe import tick
from benchmarks.report import Row
from benchmarks.run import Run
from benchmarks.scenarios.common import MEGABYTE, level_memory
from benchmarks.trial import Trial, alone
from rqlimit import Retry, TaskFailed, current, task

SAMPLES = 60
JOBS_PER_ROUND = 1000
ROUND_SECONDS = 0.25
"""Rounds are paced, or what Redis retains would rise and fall with the machine's speed."""


# Retention is short, so that it has passed many times over by the end.
@task(
    concurrency=2, rate="1000/s", key="key", retry=Retry(1, backoff=0.001), result_ttl="5s", failed_ttl="5s"
)
async def mixed(key: str, number: int) -> int:
    tick()
    if number % 500 == 0 or (number % 100 == 0 and current().attempt == 1):
        raise ValueError("fails on purpose")
    return number


@task(result_ttl="5s")
def plain(number: int) -> int:
    return number


def soak(run: Run) -> Iterator[Row]:
    seconds = run.seconds(600, at_least=5)
    for owner, samples in alone(_soak, seconds).items():
        yield level_memory(f"Soak of {seconds:.0f} s: {owner} memory", samples)


def _soak(trial: Trial, seconds: float) -> dict[str, list[float]]:
    trial.start_idle_workers(__name__, concurrency=100, count=2)
    trial.redis.config_set("slowlog-max-len", 0)  # A growing log would look like a leak.
    workers: list[float] = []
    redis: list[float] = []
    client: list[float] = []
    start, rounds = time.monotonic(), itertools.count(1)
    while len(workers) < SAMPLES:
        number = next(rounds)
        _round(number)
        time.sleep(max(start + number * ROUND_SECONDS - time.monotonic(), 0))
        while len(workers) < min(int(SAMPLES * (time.monotonic() - start) / seconds), SAMPLES):
            workers.append(sum(process.memory_info().rss for process in trial.worker_processes()) / MEGABYTE)
            redis.append(trial.redis_bytes() / MEGABYTE)
            client.append(psutil.Process().memory_info().rss / MEGABYTE)
    return {"workers'": workers, "Redis's": redis, "client's": client}


def _round(number: int) -> None:
    jobs = rqlimit.enqueue_many(mixed.prepare(f"key-{number}-{i % 100}", i) for i in range(JOBS_PER_ROUND))
    plain.using(delay="50ms").enqueue(number)
    plain.using(delay="1h").enqueue(number).cancel()
    list(plain.map(range(100), concurrency=10))
    for job in jobs[::10]:
        with suppress(TaskFailed):
            job.result(timeout=60)
