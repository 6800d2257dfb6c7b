"""Schedules: taking their ticks, listing them, and removing them. lua/lib/schedules.lua has the rules."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from rqlimit.store.request import Argument, Operation, Request
from rqlimit.store.store import Store
from rqlimit.store.submissions import Submission
from rqlimit.store.text import quote, unquote

PAGE = 25
"""The most schedules in one call."""
NO_JOB: Submission = ("none", b"", b"", b"")
"""Takes a tick for which no job could be made."""
_ABANDONED_MS = 30 * 86_400_000


class Proposal(msgspec.Struct, omit_defaults=True):
    """A schedule as one worker has it. Times are milliseconds on Redis's wall clock."""

    task: str
    """Quoted."""
    version: str
    description: str
    kin: str
    """Some tasks of its module, quoted and joined by spaces. A worker that has one of them runs the same program."""
    overlap: bool
    looked: int | None = None
    """When this worker last asked."""
    through: int | None = None
    """What it saw then."""
    due: int | None = None
    """The first tick after `through`."""
    following: int | None = None
    """The first tick after the job that is offered."""


class Sighting(NamedTuple):
    event: str
    """See tick.lua."""
    through: int
    next: int


class ScheduleInfo(NamedTuple):
    task: str
    description: str
    """Such as "every 5m" or "cron 0 9 * * * (Europe/Berlin)"."""
    next_run: datetime
    """In the past if the schedule is owed a run, which the next worker to start makes."""
    is_served: bool
    """Whether a running worker declares it."""
    last_job_id: str | None


class _Record(msgspec.Struct):
    description: str
    kin: str
    through: int
    next: int | None = None
    job: str | None = None


def tick(
    store: Store, worker: str, offers: Sequence[tuple[Proposal, Submission | None]]
) -> Operation[tuple[int, list[Sighting]]]:
    """Returns Redis's wall clock, and where each schedule stands."""
    arguments: list[Argument] = []
    for proposal, submission in offers:
        arguments += (msgspec.json.encode(proposal), *(submission or [""] * 4))
    now, *replies = yield store.script("tick", worker, *arguments)
    return now, [Sighting(event.decode(), through, next_ms) for event, through, next_ms in replies]


def list_schedules(store: Store) -> Operation[list[ScheduleInfo]]:
    """The namespace's schedules, soonest first."""
    schedules = [
        ScheduleInfo(
            task,
            record.description,
            datetime.fromtimestamp(record.next / 1000, UTC),
            standing == b"served",
            record.job,
        )
        for task, record, standing in (yield from _read(store))
        if record.next and standing != b"dropped"
    ]
    return sorted(schedules, key=lambda schedule: (schedule.next_run, schedule.task))


def remove_dropped(store: Store, tasks: Collection[str], scheduled: Collection[str]) -> Operation[bool]:
    """Remove the schedules that this program once had, and any that nobody has served for a month.

    Returns whether some must wait, because other workers still declare them.
    """
    others = [(task, record) for task, record, _ in (yield from _read(store)) if task not in scheduled]
    if not others:
        return False
    seconds, _ = yield Request(("TIME",))
    dropped = [
        quote(task)
        for task, record in others
        if any(name in tasks for name in (task, *map(unquote, record.kin.split())))
        or (record.next or record.through) + _ABANDONED_MS < int(seconds) * 1000
    ]
    left = 0
    for first in range(0, len(dropped), PAGE):
        left += yield store.script("unschedule", *dropped[first : first + PAGE])
    return left > 0


def _read(store: Store) -> Operation[list[tuple[str, _Record, bytes]]]:
    tasks, rows = (yield Request(("HKEYS", store.key("schedules")))), []
    for first in range(0, len(tasks), PAGE):
        rows += yield store.script("schedules", *tasks[first : first + PAGE])
    return [
        (unquote(task), msgspec.json.decode(record, type=_Record, strict=False), standing)
        for task, record, standing in rows
    ]
