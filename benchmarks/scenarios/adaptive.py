"""An adaptive rate, declared at twice what the API really allows."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.adapters import QUOTA_WORKERS, REQUESTS_PER_SECOND, call_api
from benchmarks.probe import tick
from benchmarks.report import Row
from benchmarks.run import Run
from benchmarks.scenarios.common import fill
from benchmarks.scenarios.quota import Api, Call, percent_used
from benchmarks.trial import Trial, alone
from rqlimit import Rate, RetryAfter, task

DECLARED = 2 * REQUESTS_PER_SECOND


@task(limits=[Rate("overstated", DECLARED, per="1s", adaptive=True)])
async def complete() -> None:
    tick()
    if wait := await call_api(tokens=1):
        raise RetryAfter(wait)


def adaptive(run: Run) -> Iterator[Row]:
    end = run.seconds(20, at_least=4)
    start = end / 3  # The first third is for finding the true quota.
    settled = [call for call in alone(_calls, end) if call.second >= start]
    refused = sum(not call.admitted for call in settled) / max(len(settled), 1)
    work = "Adaptive rate, true quota half of the declared"
    yield Row(f"{work}: used", "%", percent_used(settled, "requests", start, end), ">= 80")
    yield Row(f"{work}: rejected", "%", 100 * refused, "< 2")


def _calls(trial: Trial, seconds: float) -> list[Call]:
    api = Api(trial, "sliding window")
    trial.start_idle_workers(__name__, concurrency=10, count=QUOTA_WORKERS)
    fill(complete.prepare() for _ in range(round(DECLARED * seconds)))
    return api.calls(seconds)
