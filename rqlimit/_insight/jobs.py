"""Finding jobs, and acting on many."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypedDict

from rqlimit._checks import whole_number
from rqlimit._errors import ConfigurationError
from rqlimit._info import JobStatus, limit_costs
from rqlimit._insight.model import FailureGroup, JobPage, JobSummary
from rqlimit._keys import key_text
from rqlimit.store import controls, listings, survey
from rqlimit.store.listings import GateFilter, Row, Visit
from rqlimit.store.request import Operation
from rqlimit.store.store import Store
from rqlimit.store.survey import Clock
from rqlimit.store.text import quote, unquote

Action: TypeAlias = Literal["cancel", "drop", "retry", "purge"]
"""To drop is to cancel a job only if it has not started."""

_WAITING = (JobStatus.QUEUED, JobStatus.SCHEDULED)
_ACTS_ON: dict[Action, tuple[JobStatus, ...]] = {
    "cancel": (*_WAITING, JobStatus.RUNNING),
    "drop": _WAITING,
    "retry": (JobStatus.FAILED,),
    "purge": (JobStatus.FAILED,),
}
_LISTED = (JobStatus.RUNNING, *_WAITING, JobStatus.FAILED)
_FAILURES_GROUPED = 2000


class Filters(TypedDict, total=False):
    status: str | None
    queue: str | None
    task: str | None
    limit: str | None
    key: object
    error: str | None


@dataclass(frozen=True)
class JobFilter:
    """Jobs must match all that is given. Names match whole, since a filter may decide what is deleted."""

    status: str | None = None
    queue: str | None = None
    task: str | None = None
    limit: str | None = None
    key: object = None
    error: str | None = None

    def __post_init__(self) -> None:
        if self.status is not None and self.status not in tuple(JobStatus):
            raise ConfigurationError(f"status={self.status!r} must be one of {', '.join(JobStatus)}.")
        if self.limit is not None and not isinstance(self.limit, str):
            raise ConfigurationError(
                f"limit={self.limit!r} must be a limit's name. A page's length is count=."
            )
        if self.key is not None and self.limit is None:
            raise ConfigurationError("A key belongs to a limit. Name the limit too.")

    def gates(self) -> GateFilter | None:
        if self.limit is None:
            return None
        return GateFilter(self.limit, None if self.key is None else key_text(self.key))

    def matcher(self) -> Callable[[Row], bool]:
        queue, task = (name and quote(name) for name in (self.queue, self.task))
        gates = self.gates()

        def matches(row: Row) -> bool:
            header = row.header
            return (
                header.queue[0] != "~"  # Such a queue holds calls of `acquire`.
                and (queue is None or header.queue == queue)
                and (task is None or header.task == task)
                and (self.error is None or row.error_type == self.error)
                and (gates is None or gates.matches(header.gates))
            )

        return matches


class Selection:
    """The jobs that matched at one time, so that what is confirmed is what is done.

    A page of ids is one string, so that a million of them take 15 MB.
    """

    def __init__(self) -> None:
        self._pages: list[str] = []
        self._count = 0

    def add(self, ids: Sequence[str]) -> None:
        if ids:
            self._pages.append("\n".join(ids))
            self._count += len(ids)

    def pages(self) -> Iterator[list[str]]:
        return (page.split("\n") for page in self._pages)

    def __len__(self) -> int:
        return self._count


def list_jobs(store: Store, wanted: JobFilter, count: int | None, offset: int) -> Operation[JobPage]:
    """Running, queued, scheduled and then failed jobs, unless the filter names a status."""
    page, _ = yield from search(store, wanted, count, offset, most_requests=math.inf)
    return page


def search(
    store: Store, wanted: JobFilter, count: int | None, offset: int, *, most_requests: float
) -> Operation[tuple[JobPage, bool]]:
    """Like `list_jobs`, and whether it gave up after `most_requests`. A rare match may cost a read of every job."""
    skip = whole_number(offset, "offset", 0)
    most = None if count is None else whole_number(count, "count", 1)
    clock = yield from survey.clock(store)
    found: list[Row] = []

    def visit(rows: list[Row]) -> bool:
        nonlocal skip
        found.extend(rows[skip:])
        skip = max(0, skip - len(rows))
        return most is None or len(found) <= most

    has_ended = yield from _ends_within(most_requests, _walk(store, wanted, _LISTED, clock, visit))
    page = JobPage([summary(row, clock) for row in found[:most]], most is not None and len(found) > most)
    return page, not has_ended


def failures(store: Store, queue: str | None) -> Operation[list[FailureGroup]]:
    """Each queue's latest failures, by error and task, with the largest group first."""
    clock = yield from survey.clock(store)
    groups: list[FailureGroup] = []
    for name in (yield from _queues(store, queue)):
        groups += yield from _failures_in(store, name, clock)
    return sorted(groups, key=lambda group: -group.count)


def select(store: Store, action: Action, wanted: JobFilter) -> Operation[Selection]:
    """The matching jobs that the action could apply to."""
    statuses = _ACTS_ON[action]
    if wanted.status and wanted.status not in statuses:
        raise ConfigurationError(
            f"Only jobs that are {' or '.join(statuses)} can take that, not {wanted.status}."
        )
    selection = Selection()

    def visit(rows: list[Row]) -> bool:
        selection.add([row.id for row in rows])
        return True

    clock = yield from survey.clock(store)
    yield from _walk(store, wanted, statuses, clock, visit)
    return selection


def apply(store: Store, action: Action, selection: Selection, reason: str = "") -> Operation[int]:
    """Returns how many of the jobs it applied to. The others have moved on since."""
    done = 0
    for page in selection.pages():
        done += (yield from controls.manage(store, action, reason, page)).count(1)
    return done


def act(store: Store, action: Action, wanted: JobFilter, reason: str = "") -> Operation[int]:
    return (yield from apply(store, action, (yield from select(store, action, wanted)), reason))


def summary(row: Row, clock: Clock) -> JobSummary:
    header, status = row.header, JobStatus(row.status)
    return JobSummary(
        id=row.id,
        status=status,
        task=unquote(header.task),
        queue=unquote(header.queue),
        priority=header.priority if status in _LISTED else None,
        attempt=header.attempt + 1,
        at=clock.moment(row.at),
        limits=limit_costs(header),
        group=unquote(header.group) or None,
        worker=row.worker,
        error_type=row.error_type,
        error_message=row.error_message,
    )


def _walk(
    store: Store, wanted: JobFilter, statuses: Sequence[str], clock: Clock, visit: Visit
) -> Operation[None]:
    """Visit the matching jobs of the filter's status, or else of each of these, until `visit` returns False."""
    statuses = [wanted.status] if wanted.status else statuses
    matches = wanted.matcher()
    queues = yield from _queues(store, wanted.queue)
    gates = yield from _gates_in_lanes(store, wanted)

    def sift(rows: list[Row]) -> bool:
        return visit([row for row in rows if row.status in statuses and matches(row)])

    walks: list[Operation[bool]] = []
    for status in statuses:
        if status == JobStatus.FAILED:
            walks += (listings.failed(store, queue, sift) for queue in queues)
        elif wanted.error is not None:
            continue
        elif status == JobStatus.RUNNING:
            walks.append(listings.running(store, sift))
        elif status == JobStatus.QUEUED:
            walks += (listings.queued(store, queue, gates, clock, sift) for queue in queues)
            if JobStatus.SCHEDULED not in statuses:
                walks.append(listings.scheduled(store, clock, sift, only_due=True))
        elif status == JobStatus.SCHEDULED:
            walks.append(listings.scheduled(store, clock, sift))
        else:
            walks.append(listings.finished(store, sift))
    for each in walks:
        if not (yield from each):
            return


def _ends_within(most_requests: float, operation: Operation[None]) -> Operation[bool]:
    """Run an operation that only reads, and abandon it if it needs more requests."""
    reply, sent = None, 0
    while True:
        try:
            request = operation.send(reply)
        except StopIteration:
            return True
        if sent >= most_requests:
            return False
        reply = yield request
        sent += 1


def _queues(store: Store, only: str | None) -> Operation[list[str]]:
    if only is not None:
        return [only]
    queues, _ = yield from survey.names(store)
    return sorted(queues)


def _gates_in_lanes(store: Store, wanted: JobFilter) -> Operation[GateFilter | None]:
    """What the lane of every matching job has, so that other lanes need not be read."""
    gates = wanted.gates()
    if not gates:
        return None
    declared = (yield from survey.gates(store, [gates.limit]))[gates.limit].declared
    # A job that has kept its key of an ordered limit waits in a lane without it.
    return None if declared and declared.ordered else gates


def _failures_in(store: Store, queue: str, clock: Clock) -> Operation[list[FailureGroup]]:
    counts: Counter[tuple[str, str]] = Counter()
    latest: dict[tuple[str, str], Row] = {}

    def visit(rows: list[Row]) -> bool:
        for row in rows:
            cause = (row.error_type or "", unquote(row.header.task))
            counts[cause] += 1
            latest.setdefault(cause, row)
        return counts.total() <= _FAILURES_GROUPED

    is_whole = yield from listings.failed(store, queue, visit)
    return [
        FailureGroup(*cause, queue, counts[cause], not is_whole, summary(row, clock))
        for cause, row in latest.items()
    ]
