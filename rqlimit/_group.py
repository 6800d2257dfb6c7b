"""Groups: a scope that waits for its jobs, and for the jobs that they add."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self, TypedDict, TypeVar, Unpack

from rqlimit._call import Call, Membership, Template, submit_all
from rqlimit._checks import refuse_unknown
from rqlimit._collector import Collector
from rqlimit._current import current_app
from rqlimit._driver import Driver, kept, refuse_deadlock_with
from rqlimit._durations import Duration
from rqlimit._errors import ConfigurationError, GroupClosed, TaskFailed, WouldDeadlock
from rqlimit._flow import Flow, Pages, adrive, drive, send
from rqlimit._follower import Entry, Follower
from rqlimit._job import Job, error_of, reason_text
from rqlimit._progress import ProgressBar
from rqlimit._repeater import repeater
from rqlimit.store.controls import GroupCounts, GroupState, change_group, read_group
from rqlimit.store.header import FAILED
from rqlimit.store.request import Operation

if TYPE_CHECKING:
    from rqlimit._app import App
    from rqlimit._task import Task

P = ParamSpec("P")
R = TypeVar("R")
_REDRAW_SECONDS = 0.2


class GroupOptions(TypedDict, total=False):
    id: str | None
    """Names the group, so that it outlives its driver and can be attached to again."""
    concurrency: int | None
    on_error: Literal["collect", "cancel"]
    on_resolved: Callable[[Job[Any]], object] | None
    on_rejected: Callable[[TaskFailed], object] | None
    progress: bool
    ttl: Duration | None
    """How long it is kept once nothing happens to it: an hour by default, and a day if it is named."""


class Group:
    """A handle on a group, as `current().group` gives it to the group's jobs."""

    def __init__(self, app: App, membership: Membership) -> None:
        self.app = app
        self.id = membership.group
        self._membership = membership
        self._templates: dict[Template, Template] = {}

    def __repr__(self) -> str:
        return f"<Group {self.id}>"

    def enqueue(self, task: Task[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Raises GroupClosed once the group has ended or was cancelled."""
        return self._member(task.prepare(*args, **kwargs)).enqueue()

    async def aenqueue(self, task: Task[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        return await self._member(task.prepare(*args, **kwargs)).aenqueue()

    def enqueue_many(self, calls: Iterable[Call[R]]) -> list[Job[R]]:
        return drive(submit_all(calls, self._template_for))

    async def aenqueue_many(self, calls: Iterable[Call[R]]) -> list[Job[R]]:
        return await adrive(submit_all(calls, self._template_for))

    def then(self, call: Call[R]) -> Job[R]:
        """Have a job enqueued exactly once, when the group closes, however its jobs ended.

        A group has one such job: a second call returns the first's.
        """
        return self._final(call).enqueue()

    async def athen(self, call: Call[R]) -> Job[R]:
        return await self._final(call).aenqueue()

    def counts(self) -> GroupCounts:
        return self.app.store.run(self._counts())

    async def acounts(self) -> GroupCounts:
        return await self.app.store.arun(self._counts())

    def cancel(self, reason: str = "its group was cancelled") -> None:
        """Cancel every job that has not ended, and take no more."""
        self.app.store.run(self._change("stop", reason_text(reason)))

    async def acancel(self, reason: str = "its group was cancelled") -> None:
        await self.app.store.arun(self._change("stop", reason_text(reason)))

    def as_completed(self) -> Pages[Job[Any]]:
        """For `for` or `async for`: each job as it ends, from the group's first.

        For the group's driver it ends when no job is pending, and for anyone else when the group closes.
        """
        if parent := self._membership.parent:
            raise WouldDeadlock(
                f"Job {parent['job']} is in group {self.id}, so it would wait for itself. "
                "Open a nested group for the jobs that it needs."
            )
        follower = Follower.of_group(self.app, self.id)
        return Pages(lambda: self._next_completed(follower))

    aas_completed = as_completed

    def errors(self) -> Pages[TaskFailed]:
        """For `for` or `async for`: every failure so far, however many."""
        follower = Follower.of_group(self.app, self.id)

        def next_page() -> Flow[Sequence[TaskFailed]]:
            while entries := (yield from self._next_outcomes(follower, lambda _: True)):
                errors = [error_of(job_id.decode(), data) for _, job_id, data in entries if data[0] == FAILED]
                if errors:
                    return [error for error in errors if isinstance(error, TaskFailed)]
            return []

        return Pages(next_page)

    aerrors = errors

    def _next_completed(self, follower: Follower) -> Flow[list[Job[Any]]]:
        entries = yield from self._next_outcomes(follower, lambda state: state.closed)
        return [self._ended_job(job_id, outcome) for _, job_id, outcome in entries]

    def _next_outcomes(
        self, follower: Follower, has_ended: Callable[[GroupState], bool]
    ) -> Flow[list[Entry]]:
        return follower.page(lambda text: has_ended(kept(read_group(text), self.id)))

    def _ended_job(self, job_id: bytes, outcome: bytes) -> Job[Any]:
        return Job(job_id.decode(), self.app, None, self.id, outcome)

    def _change(self, action: str, argument: str = "") -> Operation[GroupState | None]:
        return change_group(self.app.store, self.id, action, argument)

    def _counts(self) -> Operation[GroupCounts]:
        state = kept((yield from self._change("look")), self.id)
        return GroupCounts(
            state.total, state.pending, state.running, state.succeeded, state.failed, state.cancelled
        )

    def _template_for(self, call: Call[Any]) -> Template:
        template = self._templates.get(call.template)
        if template is None:
            if len(self._templates) > 100:  # Each `using` makes one.
                self._templates.clear()
            template = self._templates[call.template] = self._adopt(call.template, self._membership)
        return template

    def _adopt(self, template: Template, membership: Membership) -> Template:
        store, ours = template.definition.app.store, self.app.store
        if (store.transport.address.url, store.namespace) != (ours.transport.address.url, ours.namespace):
            raise ConfigurationError(
                f"{template.definition.name} belongs to another app than group {self.id}. Use app.group(...)."
            )
        return Template(template.definition, template.options, membership)

    def _member(self, call: Call[R]) -> Call[R]:
        call.template = self._template_for(call)
        return call

    def _final(self, call: Call[R]) -> Call[R]:
        final = call.using()
        final.template = self._adopt(call.template, self._membership._replace(is_final=True))
        return final


class GroupScope(Group):
    """Entering it, through `with` or `async with`, makes this process the group's driver.

    Until then it is only a handle, which can look at a named group without disturbing it.
    """

    def __init__(self, app: App, options: GroupOptions) -> None:
        refuse_unknown(options, GroupOptions.__annotations__, "group()")
        on_error = options.get("on_error", "collect")
        if on_error not in ("collect", "cancel"):
            raise ConfigurationError(f'on_error={on_error!r} must be "collect" or "cancel".')
        self._driver = Driver(
            app,
            name=options.get("id"),
            concurrency=options.get("concurrency"),
            ttl=options.get("ttl"),
            cancel_on_error=on_error == "cancel",
        )
        # Whether it has a cap is known only once it is opened. To assume so is safe.
        super().__init__(app, Membership(self._driver.id, is_capped=True))
        self._collector = Collector(options.get("on_resolved"), options.get("on_rejected"))
        self._was_entered = False
        self._wants_bar = bool(options.get("progress"))
        self._bar: ProgressBar | None = None

    def __enter__(self) -> Self:
        drive(self._enter())
        return self

    async def __aenter__(self) -> Self:
        await adrive(self._enter())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return drive(self._leave(error))

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        return await adrive(self._leave(error))

    def _template_for(self, call: Call[Any]) -> Template:
        if self._was_entered:
            refuse_deadlock_with(call)
        elif not self._driver.is_named:
            raise GroupClosed("This group is not open yet. Enter it first: `with rqlimit.group() as g:`.")
        return super()._template_for(call)

    def _next_completed(self, follower: Follower) -> Flow[list[Job[Any]]]:
        if self._was_entered:
            return self._collect(follower, lambda state: state.pending == 0)
        return super()._next_completed(follower)

    def _enter(self) -> Flow[None]:
        if self._was_entered:
            raise ConfigurationError(f"{self!r} has been entered before. Call group() again for each `with`.")
        self._membership = yield from self._driver.open()
        self._was_entered = True
        self._templates.clear()
        if self._wants_bar:
            self._bar = ProgressBar(self.id if self._driver.is_named else "jobs")
            repeater.add(self._redraw, _REDRAW_SECONDS)

    def _leave(self, error: BaseException | None) -> Flow[bool]:
        if not self._driver.has_opened:
            return False
        try:
            if isinstance(error, GroupClosed) and (yield from self._driver.was_stopped_by_failure()):
                error = None  # The failure that cut the body short is the error worth raising.
            is_ending = error is None or (yield from self._abandon())
            if not isinstance(error, Exception | None):
                return False  # Ctrl-C and cancellation do not wait.
            if is_ending:
                yield from self._await_close()
        finally:
            self._driver.release()
            repeater.remove(self._redraw)
            if self._bar:
                self._bar.close()
        self._collector.raise_errors(self.id, error)
        return True

    def _await_close(self) -> Flow[None]:
        follower = Follower.of_group(self.app, self.id)
        follower.cursor = self._collector.cursor
        try:
            yield from self._driver.seal()
            while (yield from self._collect(follower, lambda state: state.closed)):
                pass
        except GeneratorExit:
            raise
        except BaseException:
            yield from self._abandon()
            raise
        if self._bar:
            self._draw((yield from send(self.app.store, self._counts())))

    def _abandon(self) -> Flow[bool]:
        """Returns whether the group was cancelled. A named one is left for its next driver."""
        return not self._driver.is_named and (yield from self._driver.abandon("its group's driver stopped"))

    def _collect(self, follower: Follower, has_ended: Callable[[GroupState], bool]) -> Flow[list[Job[Any]]]:
        start, jobs = follower.cursor, []
        try:
            for cursor, job_id, outcome in (yield from self._next_outcomes(follower, has_ended)):
                jobs.append(self._ended_job(job_id, outcome))
                yield from self._collector.note(cursor, jobs[-1], outcome)
        except BaseException:
            follower.cursor = start  # A hook was interrupted, and the rest of its page must not be skipped.
            raise
        return jobs

    def _redraw(self) -> None:
        self._draw(self.app.store.run(self._counts(), patience=0))

    def _draw(self, counts: GroupCounts) -> None:
        if self._bar:
            self._bar.show(counts.total - counts.pending, counts.total, counts.failed)


def group(**options: Unpack[GroupOptions]) -> GroupScope:
    """A scope for `with` or `async with`. Leaving it waits for every job, and raises their errors together.

    An exception in the body cancels an anonymous group, and only detaches from a named one.
    """
    return GroupScope(current_app(), options)
