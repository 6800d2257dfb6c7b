"""How fast workers empty a queue, timed inside the tasks so that start-up is left out."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from statistics import median

from benchmarks.adapters import NAP_SECONDS
from benchmarks.queues import BULLMQ_NODE, PYTHON_PEERS, RQLIMIT, RQLIMIT_SYNC, SPEED_PEERS, Queue
from benchmarks.report import Row
from benchmarks.run import LAPS, Run
from benchmarks.trial import Trial, fresh_trial

CLUSTER_LIMIT = 10


def backlog_for(lap: int) -> int:
    """Jobs for all laps, and one more to start the clock."""
    return LAPS * lap + 1


def median_lap_rate(trial: Trial, lap: int) -> float:
    """Jobs a second in the median of consecutive laps through one backlog."""
    starts = trial.notes(backlog_for(lap))
    return median(lap / (starts[(i + 1) * lap] - starts[i * lap]) for i in range(LAPS))


@functools.cache  # Several scenarios compare with the same drain.
def drain_rate(run: Run, concurrency: int, queue: Queue) -> float:
    lap = run.size(queue.lap)
    with fresh_trial() as trial:
        trial.ask(queue, "fill", task="noop", values=list(range(backlog_for(lap))))
        trial.start_workers(queue, concurrency)
        return median_lap_rate(trial, lap)


def drain(run: Run) -> Iterator[Row]:
    for concurrency, python_target, node_target in ((10, ">= 7x", ">= 1.5x"), (100, ">= 15x", ">= 3x")):
        rate = functools.partial(drain_rate, run, concurrency)
        ours = run.measure(RQLIMIT, rate)
        python, node = run.measure_peers(PYTHON_PEERS, rate), run.measure_peers([BULLMQ_NODE], rate)
        work = f"No-op drain, concurrency {concurrency}"
        yield Row(work, "jobs/s", ours, python_target, python, others=node)
        yield Row(f"{work}, against Node", "jobs/s", ours, node_target, node)


def plain_functions(run: Run) -> Iterator[Row]:
    for concurrency in (10, 100):
        plain, coroutines = (drain_rate(run, concurrency, queue) for queue in (RQLIMIT_SYNC, RQLIMIT))
        work = f"No-op drain of `def` tasks, concurrency {concurrency}"
        yield Row(work, "jobs/s", plain, ">= 0.75x", {"`async def`": coroutines})


def cluster_limit(run: Run) -> Iterator[Row]:
    jobs = run.size(1000, at_least=50)

    def seconds(queue: Queue) -> float:
        laps = []
        with fresh_trial() as trial:
            trial.start_idle_workers(queue, CLUSTER_LIMIT, count=2, cluster_limit=CLUSTER_LIMIT)
            for lap in range(1, LAPS + 1):
                trial.ask(queue, "fill", task="nap", values=list(range(jobs)))
                starts_and_ends = trial.notes(2 * jobs * lap)[-2 * jobs :]
                laps.append(starts_and_ends[-1] - starts_and_ends[0])
        return median(laps)

    yield Row(
        f"{jobs:,} jobs of 10 ms, two workers, cluster limit {CLUSTER_LIMIT}",
        "s",
        run.measure(RQLIMIT, seconds),
        "<= 1.1x",
        {"ideal": jobs * NAP_SECONDS / CLUSTER_LIMIT},
        others=run.measure_peers((peer for peer in SPEED_PEERS if peer.cluster_limit), seconds),
    )
