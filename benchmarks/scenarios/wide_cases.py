"""The work that `wide` measures. A case does it at the given size, and puts what counts on the meter."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import pydantic

import rqlimit
from benchmarks.adapters.rqlimit import noop
from benchmarks.probe import tick
from benchmarks.queues import ROOT
from benchmarks.scenarios.common import fill
from benchmarks.scenarios.groups import group_seconds
from benchmarks.trial import Trial, TrialFailed, redis_variables
from rqlimit import Concurrency, Retry, batch_task, current, task

COMMANDS = (
    "status",
    "doctor",
    "why {job}",
    "job show {job}",
    "job list",
    "job list --limit wide-slots --key key-7",
    "job failures",
    "job priority {job} 5",
    "job cancel {job}",
    "job retry {failed}",
    "limit list",
    "limit set wide-slots 20",
    "limit pause wide-slots",
    "limit resume wide-slots",
    "limit reset wide-slots",
    "queue set default --concurrency 50",
    "queue pause default",
    "queue resume default",
    "enqueue benchmarks.adapters.rqlimit.noop value=1",
    "queue purge default --yes",
)

slots = Concurrency("wide-slots", 10)


@dataclass
class Meter:
    jobs: int = 0
    seconds: float = 0
    redis_cpu_seconds: float = 0
    longest_script_ms: float = 0

    @contextmanager
    def running(self, trial: Trial, jobs: int) -> Iterator[None]:
        start, cpu = time.perf_counter(), trial.redis_cpu_seconds()
        yield
        self.jobs = jobs
        self.seconds = time.perf_counter() - start
        self.redis_cpu_seconds = trial.redis_cpu_seconds() - cpu

    def per_job(self) -> tuple[float, float]:
        """Microseconds of elapsed time and of Redis's CPU."""
        return 1e6 * self.seconds / self.jobs, 1e6 * self.redis_cpu_seconds / self.jobs


@dataclass
class Order:
    id: int
    placed: datetime
    lines: list[tuple[str, int]]


class OrderModel(pydantic.BaseModel):
    id: int
    placed: datetime
    lines: list[tuple[str, int]]


@task
async def take_blob(blob: bytes) -> int:
    tick()
    return len(blob)


@task
async def echo_order(order: Order) -> Order:
    tick()
    return order


@task
async def echo_model(order: OrderModel) -> OrderModel:
    tick()
    return order


@task(limits=[slots.by("key")])
async def with_key(key: str) -> None:
    tick()


@task
async def fail() -> None:
    tick()
    raise ValueError("fails on purpose")


@task(retry=Retry(1, backoff=0.001))
async def fail_once() -> None:
    tick()
    if current().attempt == 1:
        raise ValueError("fails on purpose")


@batch_task(size=100, wait="10ms")
async def in_batches(items: list[int]) -> list[int]:
    for _ in items:
        tick()
    return items


def _drain(
    trial: Trial, meter: Meter, jobs: int, calls: Iterable[Any], concurrency: int = 100, runs: int = 1
) -> None:
    """Queue all the calls, then run each so many times. The worker's start-up is left out of the time."""
    with meter.running(trial, jobs):
        start = time.perf_counter()
        fill(calls)
        filling = time.perf_counter() - start
        trial.start_workers(__name__, concurrency)
        starts = trial.notes(runs * jobs)
    meter.seconds = filling + starts[-1] - starts[0]


def _orders(kind: Callable[..., Any], count: int) -> Iterator[Any]:
    placed = datetime.now(UTC)
    return (kind(id=i, placed=placed, lines=[("bolt", 3), ("nut", i)]) for i in range(count))


def noops(concurrency: int, trial: Trial, meter: Meter, jobs: int) -> None:
    _drain(trial, meter, jobs, map(noop.prepare, range(jobs)), concurrency)


def blobs(length: int, trial: Trial, meter: Meter, jobs: int) -> None:
    blob = bytes(length)
    _drain(trial, meter, jobs, (take_blob.prepare(blob) for _ in range(jobs)))


def dataclasses(trial: Trial, meter: Meter, jobs: int) -> None:
    _drain(trial, meter, jobs, map(echo_order.prepare, _orders(Order, jobs)))


def models(trial: Trial, meter: Meter, jobs: int) -> None:
    _drain(trial, meter, jobs, map(echo_model.prepare, _orders(OrderModel, jobs)))


def keyed(least_jobs: int, trial: Trial, meter: Meter, keys: int) -> None:
    jobs = max(least_jobs, keys)
    _drain(trial, meter, jobs, (with_key.prepare(f"key-{i % keys}") for i in range(jobs)))


def failing(trial: Trial, meter: Meter, jobs: int) -> None:
    _drain(trial, meter, jobs, (fail.prepare() for _ in range(jobs)))


def retrying(trial: Trial, meter: Meter, jobs: int) -> None:
    _drain(trial, meter, jobs, (fail_once.prepare() for _ in range(jobs)), runs=2)


def batched(trial: Trial, meter: Meter, items: int) -> None:
    _drain(trial, meter, items, map(in_batches.prepare, range(items)))


def over_slow_link(trial: Trial, meter: Meter, jobs: int) -> None:
    trial.variables |= redis_variables(trial.serve_module("benchmarks.slow_link", str(trial.redis_port)))
    noops(100, trial, meter, jobs)


def _start_joined_workers(trial: Trial, count: int) -> None:
    """Many workers on few cores take seconds to start, which is not what is being measured."""
    trial.start_idle_workers(__name__, 10, count)
    while len(rqlimit.app.status().workers) < count:
        time.sleep(0.2)
    # SLOWLOG counts the time for which Redis waits for a core. In service it would have one to itself.
    for process in trial.worker_processes():
        for thread in process.threads():
            os.setpriority(os.PRIO_PROCESS, thread.id, 19)
    time.sleep(0.5)
    trial.redis.slowlog_reset()


def busy_workers(jobs: int, trial: Trial, meter: Meter, count: int) -> None:
    _start_joined_workers(trial, count)
    with meter.running(trial, jobs):
        fill(map(noop.prepare, range(jobs)))
        trial.notes(jobs)


def wake_ups(jobs: int, trial: Trial, meter: Meter, count: int) -> None:
    """If one job woke every worker, Redis's CPU per job would grow with their number."""
    _start_joined_workers(trial, count)
    with meter.running(trial, jobs):
        for value in range(jobs):
            noop.enqueue(value).result(timeout=30)


def grouped(trial: Trial, meter: Meter, jobs: int) -> None:
    trial.start_idle_workers(__name__, 100)
    with meter.running(trial, jobs):
        group_seconds(jobs)


def mapped(trial: Trial, meter: Meter, items: int) -> None:
    trial.start_idle_workers(__name__, 100)
    with meter.running(trial, items):
        list(noop.map(range(items), concurrency=100))


def acquired(trial: Trial, meter: Meter, calls: int) -> None:
    with meter.running(trial, calls):
        for i in range(calls):
            with slots.acquire(key=f"key-{i}", timeout=30):
                pass


def cancelled(trial: Trial, meter: Meter, count: int) -> None:
    jobs = rqlimit.enqueue_many(map(noop.prepare, range(count)))
    with meter.running(trial, count):
        for job in jobs:
            job.cancel()


def purged(trial: Trial, meter: Meter, jobs: int) -> None:
    fill(map(noop.prepare, range(jobs)))
    with meter.running(trial, jobs):
        _rqlimit("queue purge default --yes")


def commands(trial: Trial, jobs: int) -> Iterator[tuple[str, Callable[[], None]]]:
    """Queue the jobs, ten to a key, then yield each command with a function that runs it."""
    failed = fail.enqueue()
    _rqlimit(f"worker {__name__} --burst")
    fill(with_key.prepare(f"key-{i // 10}") for i in range(jobs - 1))
    last = with_key.enqueue("key-0")
    for command in COMMANDS:
        yield (
            command.format(job="JOB", failed="JOB"),
            partial(_rqlimit, command.format(job=last.id, failed=failed.id)),
        )


def _rqlimit(command: str) -> None:
    program = Path(sys.executable).with_name("rqlimit")
    done = subprocess.run(
        [program, *command.split()],
        cwd=ROOT,
        env=os.environ | {"RQLIMIT_TASKS": __name__},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode and not (command == "doctor" and done.stdout):  # It finds that there is no worker.
        raise TrialFailed(f"`rqlimit {command}` exited with {done.returncode}\n{done.stdout}{done.stderr}")
