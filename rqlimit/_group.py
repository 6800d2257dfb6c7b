"""Groups: a scope that waits for its jobs, and for the jobs that they add."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self, TypedDict, TypeVar, Unpack

from rqlimit._call import Call, Membership, Template, refuse_unknown, submit_all
from rqlimit._current import refuse_deadlock, running
from rqlimit._durations import Duration, milliseconds
from rqlimit._errors import ConfigurationError, GroupClosed, GroupFailed, RedisUnavailable, TaskFailed
from rqlimit._flow import Callback, Flow, Pages, adrive, drive, send
from rqlimit._follower import Follower
from rqlimit._job import Job, error_of, reason_text
from rqlimit._limits import whole_number
from rqlimit._progress import ProgressBar
from rqlimit.store import controls
from rqlimit.store.controls import GroupState, read_group
from rqlimit.store.header import FAILED, SUCCEEDED
from rqlimit.store.ids import new_id, random_text
from rqlimit.store.request import Operation
from rqlimit.store.results import Stream
from rqlimit.store.text import checked_name, quote

if TYPE_CHECKING:
    from rqlimit._app import App
    from rqlimit._task import Task

P = ParamSpec("P")
R = TypeVar("R")
MOST_ERRORS = 100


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


@dataclass(frozen=True)
class GroupCounts:
    total: int
    pending: int
    """Jobs with no outcome yet, the running ones among them."""
    running: int
    succeeded: int
    failed: int
    cancelled: int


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

    def errors(self) -> Pages[TaskFailed]:
        """For `for` or `async for`: every failure so far, however many."""
        follower = self._follower()

        def next_page() -> Flow[Sequence[TaskFailed]]:
            while entries := (yield from follower.page(lambda _: True)):
                errors = [error_of(job_id.decode(), data) for _, job_id, data in entries if data[0] == FAILED]
                if errors:
                    return [error for error in errors if isinstance(error, TaskFailed)]
            return []

        return Pages(next_page)

    aerrors = errors

    def _follower(self) -> Follower:
        return Follower(self.app, Stream("results", quote(self.id)))

    def _change(self, action: str, argument: str | dict[str, Any] = "") -> Operation[GroupState | None]:
        return controls.change_group(self.app.store, self.id, action, argument)

    def _counts(self) -> Operation[GroupCounts]:
        state = yield from self._change("look")
        if state is None:
            raise GroupClosed(f"Group {self.id} is no longer kept. A longer ttl= keeps it.")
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
    """A group as its driver holds it, through `with` or `async with`."""

    def __init__(self, app: App, options: GroupOptions, *, lean: bool = False) -> None:
        refuse_unknown(options, GroupOptions.__annotations__, "group()")
        name, size, ttl = options.get("id"), options.get("concurrency"), options.get("ttl")
        on_error = options.get("on_error", "collect")
        if on_error not in ("collect", "cancel"):
            raise ConfigurationError(f'on_error={on_error!r} must be "collect" or "cancel".')
        self._is_named = name is not None
        group_id = new_id() if name is None else checked_name(name, "A group's id")
        super().__init__(app, Membership(group_id, driver=random_text(8) if self._is_named else None))
        self._options = options
        self._ttl_ms = milliseconds(("1d" if name else "1h") if ttl is None else ttl, "ttl", at_least=0.1)
        settings = {
            "size": size is not None and whole_number(size, "concurrency", 1),
            "ttl": self._ttl_ms,
            "cancel_on_error": on_error == "cancel",
            "lean": lean,
        }
        self._settings = {setting: value for setting, value in settings.items() if value}
        self._seen = self._follower()
        self._noted = 0  # How many outcomes the hooks have had.
        self._errors: list[Exception] = []
        self._error_count = 0
        self._bar: ProgressBar | None = None
        self._shown_at = 0.0

    def __enter__(self) -> Self:
        drive(self._open())
        return self

    async def __aenter__(self) -> Self:
        await adrive(self._open())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return drive(self._leave(error))

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        return await adrive(self._leave(error))

    def as_completed(self) -> Pages[Job[Any]]:
        """For `for` or `async for`: each job as it ends, from the group's first, until none is pending."""
        follower = self._follower()
        return Pages(lambda: self._next_jobs(follower, lambda state: state.pending == 0))

    aas_completed = as_completed

    def _template_for(self, call: Call[Any]) -> Template:
        if call.gates:
            refuse_deadlock(call.gates, f"its group's job of {call.template.definition.name}")
        return super()._template_for(call)

    def _open(self) -> Flow[None]:
        state = yield from send(self.app.store, self._change("open", self._settings))
        self._membership = self._membership._replace(is_capped=bool(state and state.size))
        self.app.reader.repeat(self, self._ttl_ms / 4000, lambda: self._change("touch"))
        if self._options.get("progress"):
            self._bar = ProgressBar(self.id if self._is_named else "jobs")
            yield from self._show_progress()

    def _leave(self, error: BaseException | None) -> Flow[bool]:
        try:
            if isinstance(error, GroupClosed):
                state = yield from send(self.app.store, self._change("look"))
                # Its own cancellation cut the body short. What caused that is the error worth raising.
                error = None if state and state.stopped else error
            if error:
                yield from self._abandon()
            if not isinstance(error, Exception | None):
                return False
            if not (error and self._is_named):
                yield from self._await_close()
        finally:
            self._release()
        self._raise_errors(error)
        return True

    def _await_close(self) -> Flow[None]:
        try:
            # A group that is never sealed never closes, so this waits out an outage.
            yield from send(self.app.store, self._change("seal"), float("inf"))
            while (yield from self._next_jobs(self._seen, lambda state: state.closed)):
                pass
            self._shown_at = 0
            yield from self._show_progress()
        except GeneratorExit:
            raise
        except BaseException:
            yield from self._abandon()
            raise

    def _abandon(self) -> Flow[None]:
        if not self._is_named:
            try:
                yield from send(self.app.store, self._change("stop", "its group's driver stopped"))
                yield from send(self.app.store, self._change("seal"))
            except RedisUnavailable:
                pass  # The error on its way out matters more, and the group expires by itself.

    def _release(self) -> None:
        self.app.reader.stop_repeating(self)
        if self._bar:
            self._bar.close()
            self._bar = None

    def _raise_errors(self, body_error: Exception | None) -> None:
        errors = [body_error, *self._errors] if body_error else self._errors
        if errors:
            total = self._error_count + bool(body_error)
            shown = f" (the first {len(errors)}; errors() gives every failure)" if total > len(errors) else ""
            failure = GroupFailed(f"{total} error{'s' * (total > 1)} in group {self.id}{shown}", errors)
            failure.total = total
            raise failure from None

    def _next_jobs(self, follower: Follower, has_ended: Callable[[GroupState], bool]) -> Flow[list[Job[Any]]]:
        entries = yield from follower.page(lambda text: not (state := read_group(text)) or has_ended(state))
        jobs: list[Job[Any]] = []
        for cursor, job_id, data in entries:
            job: Job[Any] = Job(job_id.decode(), self.app, None, self.id, data)
            jobs.append(job)
            if (number := int(cursor[2:])) > self._noted:
                self._noted = number
                if data[0] != SUCCEEDED or self._options.get("on_resolved"):
                    yield from self._note(job, data)
        if follower is not self._seen and entries and int(follower.cursor[2:]) == self._noted:
            self._seen.cursor = follower.cursor
        yield from self._show_progress()
        return jobs

    def _note(self, job: Job[Any], data: bytes) -> Flow[None]:
        """Give an outcome to its hook, and collect what is to be raised."""
        on_resolved, on_rejected = self._options.get("on_resolved"), self._options.get("on_rejected")
        try:
            if data[0] == SUCCEEDED and on_resolved:
                yield Callback(on_resolved, job)
            elif data[0] == FAILED and on_rejected:
                yield Callback(on_rejected, error_of(job.id, data))
            elif data[0] == FAILED:
                self._collect(error_of(job.id, data))
        except Exception as error:
            self._collect(error)

    def _collect(self, error: Exception) -> None:
        self._error_count += 1
        if len(self._errors) < MOST_ERRORS:
            self._errors.append(error)

    def _show_progress(self) -> Flow[None]:
        if self._bar and time.monotonic() > self._shown_at + 0.05:
            self._shown_at = time.monotonic()
            counts = yield from send(self.app.store, self._counts(), float("inf"))
            self._bar.show(counts.total - counts.pending, counts.total, counts.failed)


def group(**options: Unpack[GroupOptions]) -> GroupScope:
    """A scope for `with` or `async with`. Leaving it waits for every job, and raises their errors together.

    An exception in the body cancels an anonymous group, and only detaches from a named one.
    """
    from rqlimit._app import app

    job = running.get()
    return GroupScope(job.app if job else app, options)
