"""Jobs: a list, one in full, and why one waits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from rqlimit._info import JobInfo, JobStatus, LimitCost
from rqlimit._insight.model import FailureGroup, JobSummary, Why
from rqlimit._insight.wording import amount, counted, plain, relative, when
from rqlimit.cli.views.parts import command, table, text

_LONGEST_VALUE, _LONGEST_ERROR = 2000, 120


def jobs_table(jobs: Sequence[JobSummary]) -> Table | None:
    now = datetime.now(UTC)
    rows = ((j.id, j.status, j.task, j.queue, relative(j.at, now), _error(j) or _keys(j)) for j in jobs)
    return table("!JOB,!STATUS,TASK,QUEUE,>WHEN,KEYS OR ERROR", rows)


def failures_table(groups: Sequence[FailureGroup]) -> Table | None:
    rows = (
        (f"{g.count:,}{'+' * g.is_partial}", g.task, g.queue, g.latest.id, _error(g.latest)) for g in groups
    )
    return table(">JOBS,TASK,QUEUE,!LATEST,ERROR", rows)


def job_view(job: JobInfo) -> Iterator[RenderableType]:
    now = datetime.now(UTC)
    arguments = [
        *map(_repr, job.args or ()),
        *(f"{name}={_repr(value)}" for name, value in (job.kwargs or {}).items()),
    ]
    facts = {
        "job": job.id,
        "status": job.status,
        "task": job.task,
        "arguments": ", ".join(arguments) or None,
        "queue": job.queue,
        "priority": job.priority,
        "attempt": job.attempt,
        "limits": ", ".join(map(_cost, job.limits)) or None,
        "group": job.group,
        "due": job.run_at and when(job.run_at, now),
        "worker": job.worker,
        "ended": job.finished_at and when(job.finished_at, now),
        "result": _repr(job.result) if job.status == JobStatus.SUCCEEDED else None,
        "reason": job.reason or None,
    }
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in facts.items():
        if value is not None:
            grid.add_row(name, text(_cut(str(value), _LONGEST_VALUE)))
    yield grid
    for error in job.errors:
        yield Text()
        yield text(f"Attempt {error.attempt} failed at {when(error.at, now)}", "bold red")
        yield from map(text, (error.traceback or f"{error.type_name}: {error.message}").rstrip().split("\n"))


def why_view(why: Why) -> Iterator[RenderableType]:
    now = datetime.now(UTC)
    yield text(f"Job {why.job_id} of {why.task} is {why.status}.", "bold")
    for reason in why.reasons:
        yield text(reason.message)
        for job in reason.holders:
            doing = "started" if job.worker else "to be retried"
            yield text(f"  held by {job.id} of {job.task}, {doing} {relative(job.at, now)}")
    if why.ahead:
        yield text(f"It has {counted(why.ahead, 'job')} ahead of it in its line.")
    elif why.ahead == 0:
        yield text("It is first in its line.")
    if why.estimated_start:
        yield text(f"It should start at about {when(why.estimated_start, now)}.")
    if why.command:
        yield Text()
        yield command(why.command)


def _repr(value: object) -> str:
    try:
        return repr(value)
    except ValueError:  # It holds an integer with too many digits.
        return repr(plain(value))


def _error(job: JobSummary) -> str | None:
    return job.error_type and _cut(f"{job.error_type}: {job.error_message}", _LONGEST_ERROR)


def _keys(job: JobSummary) -> str:
    return " ".join(dict.fromkeys(cost.key for cost in job.limits if cost.key is not None))


def _cost(cost: LimitCost) -> str:
    key = "" if cost.key is None else f" for {cost.key!r}"
    return cost.limit + key + ("" if cost.cost == 1 else f" costing {amount(cost.cost)}")


def _cut(value: str, length: int) -> str:
    return value if len(value) <= length else f"{value[:length]}..."
