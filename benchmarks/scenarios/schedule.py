"""Jobs with a start time: how late they start, and what happens when all come due together."""

from __future__ import annotations

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from statistics import quantiles

from benchmarks.probe import note
from benchmarks.report import Row
from benchmarks.run import Run
from benchmarks.scenarios.common import fill, longest_script
from benchmarks.trial import Trial, TrialFailed, alone
from rqlimit import task

SPACING_SECONDS = 0.0073
"""Not a round number, so that no timer can fall into step with the jobs."""


@task
async def due(at: float) -> None:
    note(time.time() - at)


def lateness(run: Run) -> Iterator[Row]:
    scheduled = run.size(1_000_000)
    p99 = alone(_lateness_p99, scheduled, run.size(400, at_least=100))
    yield Row(f"Lateness of a due job with {scheduled:,} scheduled, p99", "ms", 1000 * p99, "<= 10")


def _lateness_p99(trial: Trial, scheduled: int, samples: int) -> float:
    tomorrow = due.using(delay="1d")
    fill(tomorrow.prepare(0.0) for _ in range(scheduled))
    trial.start_idle_workers(__name__, concurrency=10)
    first = time.time() + 0.5
    times = (first + i * SPACING_SECONDS for i in range(samples))
    fill(due.using(at=datetime.fromtimestamp(at, UTC)).prepare(at) for at in times)
    late = trial.notes(samples)
    if late[0] < -0.001:  # Start times are kept in whole milliseconds.
        raise TrialFailed(f"a job started {-1000 * late[0]:.1f} ms early")
    return quantiles(late, n=100, method="inclusive")[98]


def due_at_once(run: Run) -> Iterator[Row]:
    jobs = run.size(1_000_000)
    yield longest_script(f"{jobs:,} jobs come due at once", alone(_longest_script_when_due, jobs))


def _longest_script_when_due(trial: Trial, jobs: int) -> float:
    # Workers move due jobs, and none runs until the last delay has passed: the first finds them all due.
    delayed = due.using(delay="1s")
    fill(delayed.prepare(0.0) for _ in range(jobs))
    time.sleep(1)
    trial.redis.slowlog_reset()
    trial.start_workers(__name__, concurrency=100)
    trial.notes(jobs)
    return trial.longest_script_ms()
