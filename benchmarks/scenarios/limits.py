"""What limits cost, how fully they are used, and whether blocked jobs get in the way."""

from __future__ import annotations

import functools
import random
import time
from collections.abc import Iterator
from statistics import median

import rqlimit
from benchmarks.probe import tick
from benchmarks.queues import PYTHON_PEERS
from benchmarks.report import Row
from benchmarks.run import Run
from benchmarks.scenarios.common import fill
from benchmarks.scenarios.throughput import backlog_for, drain_rate, median_lap_rate
from benchmarks.trial import Trial, TrialFailed, alone
from rqlimit import Concurrency, Rate, task

KEYS = 1000
PACE = 500
MODELS = 4
SHARED_RATE = 1000
MEAN_TOKENS = 100

slots = Concurrency("slots", 2).by("key")
# Too large to make a job wait, so that a drain under them shows only what it costs to keep them.
ample_requests = Rate("ample-requests", 10_000, per="1s").by("key")
ample_tokens = Rate("ample-tokens", 1_000_000, per="1s").by("key").costing(MEAN_TOKENS)

requests = Rate("requests", SHARED_RATE, per="1s")
tokens = Rate("tokens", SHARED_RATE * MEAN_TOKENS, per="1s").costing("cost")
model_requests = Rate("model-requests", SHARED_RATE // MODELS, per="1s").by("model")
model_tokens = Rate("model-tokens", SHARED_RATE * MEAN_TOKENS // MODELS, per="1s").by("model").costing("cost")


@task(limits=[slots])
async def one_limit(key: str) -> None:
    tick()


@task(limits=[slots, ample_requests, ample_tokens])
async def three_limits(key: str) -> None:
    tick()


@task(rate=f"{PACE}/s")
async def paced() -> None:
    tick()


@task(limits=[Rate("hourly", 1, per="1h").by("key")])
async def hourly(key: str) -> None:
    tick()


@task(limits=[slots, requests, tokens])
async def shared(key: str, model: str, cost: int) -> None:
    tick()


@task(limits=[slots, model_requests, model_tokens])
async def shared_by_model(key: str, model: str, cost: int) -> None:
    tick()


def keys(run: Run) -> Iterator[Row]:
    unlimited = run.measure_peers(PYTHON_PEERS, functools.partial(drain_rate, run, 100))
    for work, several, target in (("a limit", False, ">= 8x"), ("three limits", True, ">= 3x")):
        rate = alone(_keyed_drain_rate, run.size(15_000), several)
        yield Row(
            f"{KEYS:,} keys with {work} each, against peers with none", "jobs/s", rate, target, unlimited
        )


def _keyed_drain_rate(trial: Trial, lap: int, several: bool) -> float:
    limited = three_limits if several else one_limit
    fill(limited.prepare(f"key-{i % KEYS}") for i in range(backlog_for(lap)))
    trial.start_workers(__name__, concurrency=100)
    return median_lap_rate(trial, lap)


def saturated_rate(run: Run) -> Iterator[Row]:
    used = alone(_share_of_rate_used, run.seconds(4))
    yield Row(f"Use of a saturated rate of {PACE}/s, two workers", "%", 100 * used, ">= 95")


def _share_of_rate_used(trial: Trial, seconds: float) -> float:
    jobs = round(PACE * seconds)
    trial.start_idle_workers(__name__, concurrency=10, count=2)
    fill(paced.prepare() for _ in range(jobs + 1))
    starts = trial.notes(jobs + 1)
    used = jobs / (starts[-1] - starts[0]) / PACE
    if used > 1.05:
        raise TrialFailed(f"the rate did not hold: jobs started at {used:.0%} of it")
    return used


def blocked(run: Run) -> Iterator[Row]:
    jobs = run.size(1_000_000)
    unhindered, _, _ = alone(_behind_blocked_key, 0, idle_seconds=0.1)
    hindered, redis_cpu, worker_cpu = alone(_behind_blocked_key, jobs, idle_seconds=run.seconds(3))
    work = f"100 other keys behind {jobs:,} jobs on a blocked key"
    yield Row(work, "ms", 1000 * hindered, "<= 2x", {"behind none": 1000 * unhindered})
    yield Row(f"Redis's CPU with {jobs:,} jobs blocked", "% of a core", 100 * redis_cpu, "<= 2")
    yield Row(f"Two workers' CPU with {jobs:,} jobs blocked", "% of a core", 100 * worker_cpu, "<= 2")


def _behind_blocked_key(trial: Trial, jobs: int, idle_seconds: float) -> tuple[float, float, float]:
    """Seconds for 100 other keys to finish; then Redis's and the workers' share of a core at rest."""
    fill(hourly.prepare("blocked") for _ in range(jobs + 1))
    trial.start_idle_workers(__name__, concurrency=10, count=2)
    if len(trial.notes(1)) > 1:
        raise TrialFailed("the key is not blocked: more than one job took its only grant")

    laps = []
    for lap in range(9):  # They take milliseconds, so more of them are needed for a steady median.
        start, done = time.time(), trial.noted()
        rqlimit.enqueue_many(hourly.prepare(f"other-{lap}-{i}") for i in range(100))
        laps.append(trial.notes(done + 100)[-1] - start)

    def worker_cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in trial.worker_processes())

    redis_before, workers_before = trial.redis_cpu_seconds(), worker_cpu_seconds()
    time.sleep(idle_seconds)
    redis_cpu, worker_cpu = trial.redis_cpu_seconds() - redis_before, worker_cpu_seconds() - workers_before
    return median(laps), redis_cpu / idle_seconds, worker_cpu / idle_seconds


def tenants(run: Run) -> Iterator[Row]:
    many, seconds = run.size(10_000), run.seconds(2)
    for rates, by_model in (("two shared rates", False), ("two rates keyed by model", True)):
        few_cost, many_cost = (alone(_redis_microseconds_per_job, n, by_model, seconds) for n in (10, many))
        work = f"Redis's CPU per job, {many:,} tenants under {rates}"
        yield Row(work, "µs", many_cost, "<= 2x", {"10 tenants": few_cost})


def _redis_microseconds_per_job(trial: Trial, count: int, by_model: bool, seconds: float) -> float:
    limited, chance = shared_by_model if by_model else shared, random.Random(0)
    fill(
        limited.prepare(
            f"tenant-{i % count}", f"model-{chance.randrange(MODELS)}", MEAN_TOKENS + chance.randint(-50, 50)
        )
        for i in range(20_000)
    )
    trial.start_workers(__name__, concurrency=100)
    trial.notes(100)
    cpu, jobs = trial.redis_cpu_seconds(), trial.noted()
    time.sleep(seconds)
    return 1e6 * (trial.redis_cpu_seconds() - cpu) / (trial.noted() - jobs)
