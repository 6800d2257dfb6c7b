"""Four workers against an API that enforces its own quota. Every figure comes from the API's log."""

from __future__ import annotations

import functools
import http.client
import json
import random
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from benchmarks.adapters import QUOTA_WORKERS, REQUESTS_PER_SECOND, TOKENS_PER_SECOND
from benchmarks.mock_api import POLICIES
from benchmarks.queues import QUOTA_PEERS, RQLIMIT, Queue
from benchmarks.report import Row
from benchmarks.run import Run
from benchmarks.trial import STALL_SECONDS, Trial, TrialFailed, fresh_trial

TOKENS_PER_CALL = {"requests": (50, 150), "tokens": (200, 800)}
"""The range of a call's size that makes each quota the binding one."""
LEAD_IN_SECONDS = 0.5
"""Left out of the share used, since a first burst could push it past the whole. Its 429s do count."""


@dataclass(frozen=True)
class Call:
    second: float
    """Counted from the first call."""
    tokens: int
    admitted: bool


class Api:
    """The mock API, started for one trial. Workers that start later find it."""

    def __init__(self, trial: Trial, policy: str) -> None:
        self._port = trial.serve_module("benchmarks.mock_api", policy)
        trial.variables["BENCH_API_PORT"] = str(self._port)

    def calls(self, seconds: float) -> list[Call]:
        """Wait until that long after the first call, and return the calls up to then."""
        deadline = time.monotonic() + STALL_SECONDS
        while not (log := self._log()):
            if time.monotonic() > deadline:
                raise TrialFailed("no call reached the API")
            time.sleep(0.1)
        first = log[0][0]
        time.sleep(max(first + seconds - time.monotonic(), 0))
        return [
            Call(at - first, tokens, admitted) for at, tokens, admitted in self._log() if at < first + seconds
        ]

    def _log(self) -> list[tuple[float, int, bool]]:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", "/log")
            return list(json.load(connection.getresponse()))


def percent_used(calls: list[Call], binding: str, start: float, end: float) -> float:
    admitted = [call.tokens for call in calls if call.admitted and start <= call.second < end]
    used = sum(admitted) / TOKENS_PER_SECOND if binding == "tokens" else len(admitted) / REQUESTS_PER_SECOND
    return 100 * used / (end - start)


def quota(run: Run) -> Iterator[Row]:
    for binding in TOKENS_PER_CALL:
        for policy in POLICIES:
            measure = functools.partial(_refused_and_used, policy, binding, round(run.seconds(3)))
            refused, used = run.measure(RQLIMIT, measure) or (None, None)
            # Neither peer can give a job a cost.
            peers = run.measure_peers(QUOTA_PEERS if binding == "requests" else [], measure)
            work = f"Quota of {binding}, {policy}"
            yield Row(f"{work}: 429s", "", refused, "<= 0", others={name: peers[name][0] for name in peers})
            yield Row(f"{work}: used", "%", used, ">= 95", others={name: peers[name][1] for name in peers})


def _refused_and_used(policy: str, binding: str, seconds: int, queue: Queue) -> tuple[float, float]:
    chance, end = random.Random(0), LEAD_IN_SECONDS + seconds
    costs = [chance.randint(*TOKENS_PER_CALL[binding]) for _ in range(REQUESTS_PER_SECOND * (seconds + 3))]
    with fresh_trial() as trial:
        api = Api(trial, policy)
        trial.start_idle_workers(queue, concurrency=10, count=QUOTA_WORKERS)
        trial.ask(queue, "fill", task="complete", values=costs)
        calls = api.calls(end)
    return sum(not call.admitted for call in calls), percent_used(calls, binding, LEAD_IN_SECONDS, end)
