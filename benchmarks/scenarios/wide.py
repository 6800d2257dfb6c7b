"""Many kinds of work, each at one size and at ten times it: does the cost stay flat, and are scripts short?

The cases themselves are in `wide_cases`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.report import Row
from benchmarks.run import Run
from benchmarks.scenarios import wide_cases as cases
from benchmarks.scenarios.common import longest_script
from benchmarks.scenarios.wide_cases import Meter
from benchmarks.trial import Trial, alone

Case = Callable[[Trial, Meter, int], None]


def values(run: Run) -> Iterator[Row]:
    for name, length, jobs in (("100 B", 100, 10_000), ("10 kB", 10_000, 2_000), ("1 MB", 1_000_000, 50)):
        yield from _compare(
            run, f"jobs with an argument of {name}", partial(cases.blobs, length), run.size(jobs)
        )
    yield from _compare(run, "jobs with a dataclass", cases.dataclasses, run.size(5_000))
    yield from _compare(run, "jobs with a pydantic model", cases.models, run.size(5_000))


def backlog(run: Run) -> Iterator[Row]:
    for jobs in (10_000, 500_000):
        yield from _compare(run, "queued jobs", partial(cases.noops, 100), run.size(jobs))


def keys(run: Run) -> Iterator[Row]:
    for count in (10, 100_000):
        yield from _compare(run, "keys", partial(cases.keyed, run.size(20_000)), run.size(count))


def workers(run: Run) -> Iterator[Row]:
    for count in (1, run.size(5, at_least=2)):
        yield from _compare(run, "busy workers", partial(cases.busy_workers, run.size(50_000)), count)
        yield from _compare(
            run, "idle workers, woken by one job", partial(cases.wake_ups, run.size(300)), count
        )
    yield from _compare(run, "jobs at concurrency 1", partial(cases.noops, 1), run.size(2_000))
    yield from _compare(run, "jobs at concurrency 2,000", partial(cases.noops, 2_000), run.size(20_000))
    yield from _compare(run, "jobs with Redis 1 ms from the worker", cases.over_slow_link, run.size(10_000))


def failures(run: Run) -> Iterator[Row]:
    yield from _compare(run, "jobs that fail", cases.failing, run.size(2_000))
    yield from _compare(run, "jobs that succeed on a retry", cases.retrying, run.size(2_000))


def interfaces(run: Run) -> Iterator[Row]:
    yield from _compare(run, "jobs in a group", cases.grouped, run.size(10_000))
    yield from _compare(run, "items in a `map`", cases.mapped, run.size(10_000))
    yield from _compare(run, "items in batches", cases.batched, run.size(5_000))
    yield from _compare(run, "calls of `acquire`", cases.acquired, run.size(1_000))
    yield from _compare(run, "jobs cancelled", cases.cancelled, run.size(1_000))
    yield from _compare(run, "jobs purged", cases.purged, run.size(50_000))


def commands(run: Run) -> Iterator[Row]:
    size = run.size(20_000)
    small, large = (alone(_time_commands, jobs) for jobs in (size, 10 * size))
    for command, (cpu_ms, script_ms) in large.items():
        work = f"`{command}` with {10 * size:,} jobs"
        yield Row(f"{work}: Redis's CPU", "ms", cpu_ms, others={f"at {size:,}": small[command][0]})
        yield longest_script(work, script_ms)


def _compare(run: Run, what: str, case: Case, size: int) -> Iterator[Row]:
    work, baseline = f"{10 * size:,} {what}", f"at {size:,}"
    with run.attempt(work):
        small, large = (alone(_measure, case, n) for n in (size, 10 * size))
        for kind, before, after in zip(
            ("time", "Redis's CPU"), small.per_job(), large.per_job(), strict=True
        ):
            yield Row(f"{work}: {kind} per job", "µs", after, "<= 1.5x", {baseline: before})
        yield longest_script(work, max(small.longest_script_ms, large.longest_script_ms))


def _measure(trial: Trial, case: Case, size: int) -> Meter:
    meter = Meter()
    case(trial, meter, size)
    meter.longest_script_ms = trial.longest_script_ms()
    return meter


def _time_commands(trial: Trial, jobs: int) -> dict[str, tuple[float, float]]:
    """Redis's CPU and its longest script for each command, both in milliseconds."""
    figures = {}
    for command, execute in cases.commands(trial, jobs):
        trial.redis.slowlog_reset()
        before = trial.redis_cpu_seconds()
        execute()
        figures[command] = (1000 * (trial.redis_cpu_seconds() - before), trial.longest_script_ms())
    return figures
