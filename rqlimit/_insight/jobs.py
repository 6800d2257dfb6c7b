"""Finding jobs, and acting on many."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypedDict

from rqlimit._errors import ConfigurationError
from rqlimit._info import JobStatus, limit_costs
from rqlimit._insight.model import FailureGroup, JobPage, JobSummary
from rqlimit._limits import key_text, whole_number
from rqlimit.store import controls, listings, survey
from rqlimit.store.listings import Row, Visit
from rqlimit.store.request import Operation
from rqlimit.store.store import Store
from rqlimit.store.survey import Clock
from rqlimit.store.text import gate_id, quote, unquote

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

    def matcher(self) -> Callable[[Row], bool]:
        queue, task, limit = (name and quote(name) for name in (self.queue, self.task, self.limit))
        key = None if self.key is None else key_text(self.key)
        gate = gate_id(self.limit or "", key)

        def has_gate(each: str) -> bool:
            name, _, shown = each.partition("=")
            return name == limit and (key is None or each == gate or ("#" in shown and unquote(shown) == key))

        def matches(row: Row) -> bool:
            header = row.header
            return (
                header.queue[0] != "~"
                and (queue is None or header.queue == queue)
                and (task is None or header.task == task)
                and (self.error is None or row.error_type == self.error)
                and (limit is None or any(map(has_gate, header.gates)))
            )

        return matches


class Selection:
    """The jobs that matched at one time, so that what is confirmed is what is done. An id takes 15 bytes."""

    def __init__(self, ids: Sequence[str] = ()) -> None:
        self._pages: list[str] = []
        self._count = 0
        self.add(ids)

    def add(self, ids: Sequence[str]) -> None:
        if ids:
            self._pages.append("\n".join(ids))
            self._count += len(ids)

    def pages(self) -> Iterator[list[str]]:
        return (page.split("\n") for page in self._pages)

    def __len__(self) -> int:
        return self._count


def list_jobs(store: Store, wanted: JobFilter, count: int | None = 50, offset: int = 0) -> Operation[JobPage]:
    """Running, queued, scheduled and then failed jobs, unless the filter names a status."""
    skip = whole_number(offset, "offset", 0)
    most = None if count is None else whole_number(count, "count", 1)
    clock = yield from survey.clock(store)
    found: list[Row] = []

    def visit(rows: list[Row]) -> bool:
        nonlocal skip
        found.extend(rows[skip:])
        skip = max(0, skip - len(rows))
        return most is None or len(found) <= most

    yield from walk(store, wanted, [wanted.status] if wanted.status else _LISTED, clock, visit)
    return JobPage([summary(row, clock) for row in found[:most]], most is not None and len(found) > most)


def failures(store: Store, queue: str | None = None, sample: int = 2000) -> Operation[list[FailureGroup]]:
    """Each queue's latest `sample` failures, by error and task, with the largest group first."""
    clock = yield from survey.clock(store)
    groups: list[FailureGroup] = []
    for name in sorted((yield from survey.names(store))[0]) if queue is None else [queue]:
        groups += yield from _failures_in(store, name, sample, clock)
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
    yield from walk(store, wanted, [wanted.status] if wanted.status else statuses, clock, visit)
    return selection


def apply(store: Store, action: Action, selection: Selection, reason: str = "") -> Operation[int]:
    """Returns how many of the jobs it applied to. The others have moved on since."""
    done = 0
    for page in selection.pages():
        done += (yield from controls.manage(store, action, reason, page)).count(1)
    return done


def act(store: Store, action: Action, wanted: JobFilter, reason: str = "") -> Operation[int]:
    return (yield from apply(store, action, (yield from select(store, action, wanted)), reason))


def walk(
    store: Store, wanted: JobFilter, statuses: Sequence[str], clock: Clock, visit: Visit
) -> Operation[None]:
    """Visit the matching jobs of each status in turn, until `visit` returns False."""
    matches = wanted.matcher()
    queues = sorted((yield from survey.names(store))[0]) if wanted.queue is None else [wanted.queue]
    gate = yield from _gate_in_lanes(store, wanted)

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
            walks += (listings.queued(store, queue, gate, clock, sift) for queue in queues)
            if JobStatus.SCHEDULED not in statuses:
                walks.append(listings.scheduled(store, clock, sift, only_due=True))
        elif status == JobStatus.SCHEDULED:
            walks.append(listings.scheduled(store, clock, sift))
        else:
            walks.append(listings.finished(store, sift))
    for each in walks:
        if not (yield from each):
            return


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


def _gate_in_lanes(store: Store, wanted: JobFilter) -> Operation[str]:
    """How a gate starts that every matching job's lane has, so that other lanes need not be read."""
    if wanted.limit is None:
        return ""
    state = (yield from survey.gates(store, [quote(wanted.limit)]))[quote(wanted.limit)]
    if state.declared and state.declared.ordered:
        return ""  # A job that has kept its key waits in a lane without it.
    key = None if wanted.key is None else key_text(wanted.key).partition("#")[0][:40]
    return quote(wanted.limit) + ("" if key is None else f"={quote(key)}")


def _failures_in(store: Store, queue: str, sample: int, clock: Clock) -> Operation[list[FailureGroup]]:
    counts: Counter[tuple[str, str]] = Counter()
    latest: dict[tuple[str, str], Row] = {}

    def visit(rows: list[Row]) -> bool:
        for row in rows:
            cause = (row.error_type or "", unquote(row.header.task))
            counts[cause] += 1
            latest.setdefault(cause, row)
        return counts.total() <= sample

    is_whole = yield from listings.failed(store, queue, visit)
    return [
        FailureGroup(*cause, queue, counts[cause], not is_whole, summary(row, clock))
        for cause, row in latest.items()
    ]
