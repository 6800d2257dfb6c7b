"""What is kept about a job, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from rqlimit import _codec
from rqlimit._errors import CorruptJob
from rqlimit._signature import unpack_plain_call
from rqlimit.store.header import CANCELLED, FAILED, SUCCEEDED, Header, Outcome
from rqlimit.store.results import Standing
from rqlimit.store.text import split_gate, unquote


class JobStatus(StrEnum):
    SCHEDULED = "scheduled"
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


_ENDINGS = {SUCCEEDED: JobStatus.SUCCEEDED, FAILED: JobStatus.FAILED, CANCELLED: JobStatus.CANCELLED}


@dataclass(frozen=True)
class AttemptError:
    attempt: int
    at: datetime
    type_name: str
    message: str
    traceback: str


@dataclass(frozen=True)
class LimitCost:
    limit: str
    key: str | None
    cost: float


@dataclass
class JobInfo:
    """Arguments, limits and errors are kept until a job succeeds or is cancelled.

    Values are in their plain form, in which a dataclass is a dict, since the task's code may not be at hand.
    """

    id: str
    status: JobStatus
    task: str = "unknown"
    queue: str = "default"
    attempt: int = 1
    """The attempt that is running, comes next, or was the last."""
    priority: int | None = None
    group: str | None = None
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    limits: list[LimitCost] = field(default_factory=list)
    run_at: datetime | None = None
    worker: str | None = None
    errors: list[AttemptError] = field(default_factory=list)
    finished_at: datetime | None = None
    result: Any = None
    reason: str | None = None
    """Why it was cancelled."""


def status_of(waiting_status: str, outcome: Outcome | None) -> JobStatus:
    return _ENDINGS[outcome.code] if outcome else JobStatus(waiting_status)


def describe_job(job_id: str, standing: Standing) -> JobInfo:
    info = JobInfo(job_id, status_of(standing.status, standing.outcome), worker=standing.worker or None)
    info.run_at = None if standing.run_at_micros is None else moment(standing.run_at_micros / 1000)
    info.errors = [
        AttemptError(number, moment(ended), error.type_name, error.message, error.traceback)
        for number, ended, error in standing.errors
    ]
    if header := standing.header:
        info.task, info.queue, info.priority = unquote(header.task), unquote(header.queue), header.priority
        info.attempt, info.group = header.attempt + 1, unquote(header.group) or None
        info.limits = limit_costs(header)
        try:
            args, info.kwargs = unpack_plain_call(standing.payload)
            info.args = tuple(args)
        except CorruptJob:
            pass  # The job's own error says so.
    if outcome := standing.outcome:
        info.task, info.queue, info.attempt = outcome.task, outcome.queue, outcome.attempt
        info.finished_at = moment(outcome.finished_ms)
        info.result = _codec.unpack(outcome.body) if outcome.code == SUCCEEDED else None
        info.reason = outcome.body.decode() if outcome.code == CANCELLED else None
    return info


def limit_costs(header: Header) -> list[LimitCost]:
    return [LimitCost(*split_gate(gate), cost) for gate, cost in header.gates.items() if gate[0] != "~"]


def moment(milliseconds: float) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
