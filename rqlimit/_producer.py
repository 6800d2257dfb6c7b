"""Sends submissions to Redis: one at a time, in chunks, or sharing round trips on an event loop."""

from __future__ import annotations

from collections.abc import Sequence

from rqlimit._coalescer import Coalescer
from rqlimit._errors import EnqueueUncertain, RedisUnavailable, RqlimitError
from rqlimit.store import submissions
from rqlimit.store.store import Store
from rqlimit.store.submissions import MOST_WEIGHT, Submission, weight


class Producer:
    """`submit` and `asubmit` give the id of the job that stands for the submission, which may be an earlier one."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.asubmit = Coalescer[Submission, str](self._send, _fits, _own_error).submit

    def submit(self, submission: Submission) -> str:
        verdicts = self._store.run(submissions.enqueue(self._store, (submission,)))
        verdict = verdicts.get(submission[0], submission[0])
        if isinstance(verdict, str):
            return verdict
        raise verdict

    async def _send(self, chunk: list[Submission]) -> Sequence[str | RqlimitError]:
        verdicts = await self._store.arun(submissions.enqueue(self._store, chunk))
        ids = [submission[0] for submission in chunk]
        return [verdicts.get(job_id, job_id) for job_id in ids] if verdicts else ids


def _own_error(submission: Submission, shared: Exception) -> Exception:
    """Only those who were sent may have been enqueued, and each is told of its own job alone."""
    if not isinstance(shared, EnqueueUncertain):
        return shared
    if submission[0] not in shared.job_ids:
        return RedisUnavailable(str(shared.__cause__))
    error = EnqueueUncertain([submission[0]], str(shared.__cause__))
    error.__cause__ = shared.__cause__
    return error


def _fits(chunk: Sequence[Submission]) -> int:
    total, header = 0, b""
    for count, submission in enumerate(chunk, 1):
        total += weight(submission, header)
        header = submission[1]
        if total >= MOST_WEIGHT:
            return count
    return len(chunk)
