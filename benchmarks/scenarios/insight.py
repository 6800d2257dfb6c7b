"""How soon `status` and `why` answer over a large backlog, and how soon `--help` does."""

from __future__ import annotations

import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial

import rqlimit
from benchmarks.probe import tick
from benchmarks.report import Row
from benchmarks.run import Run
from benchmarks.scenarios.common import fill, longest_script
from benchmarks.trial import Trial, alone

slots = rqlimit.Concurrency("insight-slots", 2)
requests = rqlimit.Rate("insight-requests", 100)


@rqlimit.task(limits=[slots.by("key"), requests])
async def keyed(key: str) -> None:
    tick()


def insight(run: Run) -> Iterator[Row]:
    yield Row("`rqlimit --help`", "ms", _median_ms(partial(_rqlimit, "--help")), "<= 150")
    yield from alone(_measure, run.size(1_000_000))


def _measure(trial: Trial, jobs: int) -> list[Row]:
    fill(keyed.prepare(f"key-{number // 10}") for number in range(jobs - 1))
    last = keyed.enqueue("key-0")
    trial.start_workers(__name__, 10)
    trial.redis.slowlog_reset()
    backlog = f"with {jobs:,} jobs over {jobs // 10:,} keys"
    questions: dict[str, Callable[[], object]] = {
        "app.status()": rqlimit.app.status,
        "job.why()": last.why,
        "rqlimit status": partial(_rqlimit, "status"),
        "rqlimit why": partial(_rqlimit, "why", last.id),
    }
    rows = [Row(f"`{name}` {backlog}", "ms", _median_ms(ask), "<= 500") for name, ask in questions.items()]
    return [*rows, longest_script(f"`status` and `why` {backlog}", trial.longest_script_ms())]


def _median_ms(ask: Callable[[], object]) -> float:
    return 1000 * statistics.median(timeit.repeat(ask, number=1, repeat=5))


def _rqlimit(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "rqlimit", *arguments], check=True, capture_output=True)
