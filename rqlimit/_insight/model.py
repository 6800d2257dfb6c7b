"""What operators are told, as plain data. `--json` prints these fields under these names.

Lengths of time are seconds, and moments are aware datetimes. Text may be users' own, and is not escaped.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, TypeAlias

from rqlimit._info import JobStatus, LimitCost

Severity: TypeAlias = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    check: str
    message: str
    remedy: str | None = None
    command: str | None = None
    """Ready for a shell."""


@dataclass(frozen=True)
class Pause:
    by: str
    since: datetime
    until: datetime | None


@dataclass(frozen=True)
class Activity:
    """Runs that ended in about the last minute. Counts are exact, and times are within 9% of a sample's."""

    succeeded: int
    failed: int
    retried: int
    deferred: int
    """By RetryAfter."""
    per_second: float
    """Of jobs that succeeded or failed."""
    wait_p50: float | None
    wait_p99: float | None
    run_p50: float | None
    run_p99: float | None
    totals: dict[str, int]
    """The four counts, since the namespace was last idle for an hour."""


@dataclass(frozen=True)
class QueueStatus:
    name: str
    scheduled: int
    queued: int
    running: int
    failed: int
    oldest_wait: float | None
    workers: int
    concurrency: int | None
    aging: float | None
    paused: Pause | None
    unknown_tasks: list[str]
    """Tasks whose jobs were handed back, and which none of its live workers knows."""
    activity: Activity


@dataclass(frozen=True)
class TaskStatus:
    name: str
    queue: str
    activity: Activity


@dataclass(frozen=True)
class KeyStatus:
    key: str
    size: int | None
    used: float
    backlog: int
    override: int | None
    paused: Pause | None
    retry_at: datetime | None
    """Until when an API has asked to be left alone."""
    is_shortened: bool
    """The key is long, and this is its start and a digest: good for finding jobs, but not for `set` or `pause`."""


@dataclass(frozen=True)
class LimitStatus:
    name: str
    kind: Literal["concurrency", "rate", "undeclared"]
    size: int | None
    """In force for each key that has no override of its own."""
    declared_size: int | None
    override: int | None
    period: float | None
    ordered: bool
    is_keyed: bool
    """It is being used by key."""
    used: float
    """Slots taken, over all keys. For a rate, what its window holds; by key, the most among `keys`."""
    backlog: int
    paused: Pause | None
    retry_at: datetime | None
    backed_up_keys: int
    overridden_keys: int
    keys: list[KeyStatus]
    """The most backed-up keys, then some with an override or a pause."""


@dataclass(frozen=True)
class JobSummary:
    id: str
    status: JobStatus
    task: str
    queue: str
    priority: int | None
    attempt: int
    at: datetime
    """When it is or was due, if it waits; when it started, if it runs; or else when it ended."""
    limits: list[LimitCost]
    group: str | None
    worker: str | None
    error_type: str | None
    error_message: str | None


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    host: str
    pid: int
    queues: list[str]
    concurrency: int
    running: int
    started_at: datetime
    lease_ends_at: datetime
    jobs: list[JobSummary]
    """Some of those that it runs."""


@dataclass(frozen=True)
class GroupStatus:
    id: str
    opened_at: datetime
    total: int
    pending: int
    running: int
    succeeded: int
    failed: int
    cancelled: int
    concurrency: int | None


@dataclass(frozen=True)
class ScheduleStatus:
    task: str
    description: str
    next_run_at: datetime
    is_served: bool
    """A live worker declares it."""
    last_job_id: str | None


@dataclass(frozen=True)
class Memory:
    """In bytes. Each is None where the server does not tell, or has no cap."""

    used: int | None
    most: int | None
    policy: str | None


@dataclass(frozen=True)
class Status:
    namespace: str
    at: datetime
    attention: list[Finding]
    queues: list[QueueStatus]
    tasks: list[TaskStatus]
    limits: list[LimitStatus]
    workers: list[WorkerStatus]
    open_groups: int
    groups: list[GroupStatus]
    """The oldest of the open groups."""
    schedules: list[ScheduleStatus]
    memory: Memory


@dataclass(frozen=True)
class JobPage:
    jobs: list[JobSummary]
    has_more: bool

    def __iter__(self) -> Iterator[JobSummary]:
        return iter(self.jobs)

    def __len__(self) -> int:
        return len(self.jobs)


@dataclass(frozen=True)
class FailureGroup:
    error_type: str
    task: str
    queue: str
    count: int
    is_partial: bool
    """Only its queue's latest failures were read, so there may be more."""
    latest: JobSummary


@dataclass(frozen=True)
class Reason:
    kind: str
    message: str
    command: str | None = None
    limit: str | None = None
    key: str | None = None
    holders: list[JobSummary] = field(default_factory=list)
    """Some of the jobs that have the slots."""
    until: datetime | None = None


@dataclass(frozen=True)
class Why:
    job_id: str
    status: JobStatus
    task: str
    queue: str
    reasons: list[Reason]
    """At least one. Those that need someone to step in come first."""
    ahead: int | None = None
    """Jobs before it that have the same queue, priority and limit keys."""
    estimated_start: datetime | None = None
    command: str | None = None
    """What would remove the first reason that a command can."""

    def __str__(self) -> str:
        lines = [f"Job {self.job_id} of {self.task} is {self.status}."]
        for reason in self.reasons:
            lines += [reason.message, *(f"  held by {job.id} of {job.task}" for job in reason.holders)]
        if self.ahead:
            lines.append(f"Jobs ahead of it in line: {self.ahead:,}.")
        if self.estimated_start:
            lines.append(f"It should start at about {self.estimated_start:%Y-%m-%d %H:%M:%S %Z}.")
        return "\n".join([*lines, *filter(None, [self.command])])
