"""Sends submissions to Redis: one at a time, in chunks, or sharing round trips on an event loop."""

from __future__ import annotations

from collections.abc import Sequence

from rqlimit._coalescer import Coalescer
from rqlimit._errors import EnqueueUncertain, RedisUnavailable, RqlimitError
from rqlimit.store import submissions
from rqlimit.store.store import Store
from rqlimit.store.submissions import MOST_WEIGHT, Submission, weight


class Producer:
    """`submit` returns the id of the job that stands for the submission, which may be an earlier one."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._coalescer = Coalescer(self._send, _fits)

    def submit(self, submission: Submission) -> str:
        verdicts = self._store.run(submissions.enqueue(self._store, (submission,)))
        return _accepted(verdicts.get(submission[0], submission[0]))

    async def asubmit(self, submission: Submission) -> str:
        try:
            return _accepted(await self._coalescer.submit(submission))
        except EnqueueUncertain as shared:
            # One request's error reaches all who were in line, sent or not. Each gets its own.
            cause = str(shared.__cause__)
            if submission[0] in shared.job_ids:
                raise EnqueueUncertain([submission[0]], cause) from shared.__cause__
            raise RedisUnavailable(cause) from None

    async def _send(self, chunk: list[Submission]) -> list[str | RqlimitError]:
        verdicts = await self._store.arun(submissions.enqueue(self._store, chunk))
        return [verdicts.get(submission[0], submission[0]) for submission in chunk]


def _accepted(verdict: str | RqlimitError) -> str:
    if isinstance(verdict, str):
        return verdict
    raise verdict


def _fits(chunk: Sequence[Submission]) -> int:
    total, header = 0, b""
    for count, submission in enumerate(chunk, 1):
        total += weight(submission, header)
        header = submission[1]
        if total >= MOST_WEIGHT:
            return count
    return len(chunk)
