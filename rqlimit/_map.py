"""`map` and `amap`: a group with a sliding window."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Sequence, Sized
from typing import Any, Generic, TypedDict, TypeVar

from rqlimit._call import Call, Template, submit_all
from rqlimit._checks import refuse_unknown, whole_number
from rqlimit._driver import Driver, kept, refuse_deadlock_with
from rqlimit._errors import ConfigurationError, EnqueueUncertain, GroupClosed, JobCancelled, TaskFailed
from rqlimit._flow import Flow, adrive, drive
from rqlimit._follower import Follower
from rqlimit._job import Job
from rqlimit._progress import ProgressBar
from rqlimit._sources import AsyncSource, PlainSource, Source
from rqlimit.store.controls import read_group
from rqlimit.store.header import SUCCEEDED

R = TypeVar("R")
_TRIM_BYTES = 2**17
_ENTRY_BYTES = 100  # About what Redis spends on a stream's entry, apart from its outcome.


class MapOptions(TypedDict, total=False):
    concurrency: int | None
    ordered: bool
    return_exceptions: bool
    progress: bool
    window: int
    """How many items may be ahead of the caller: by default 256, or 4 times the concurrency if more."""


class _Window:
    """The jobs that have been enqueued, and whose outcomes the caller has not had."""

    def __init__(self, size: int, *, ordered: bool) -> None:
        self.size = size
        self.pending: set[str] = set()
        self._order: deque[str] | None = deque() if ordered else None
        self._outcomes: dict[str, bytes] = {}

    @property
    def count(self) -> int:
        return len(self.pending) + len(self._outcomes)

    @property
    def room(self) -> int:
        return self.size - self.count

    def add(self, jobs: Sequence[Job[Any]]) -> None:
        ids = [job.id for job in jobs]
        self.pending.update(ids)
        if self._order is not None:
            self._order += ids

    def finish(self, job_id: str, outcome: bytes) -> bool:
        """Returns False for a job that is not an item, because one of the items added it to the group."""
        if job_id not in self.pending:
            return False
        self.pending.remove(job_id)
        self._outcomes[job_id] = outcome
        return True

    def take(self) -> list[tuple[str, bytes]]:
        """The outcomes whose turn has come."""
        order, outcomes, page = self._order, self._outcomes, []
        if order is None:
            page, self._outcomes = list(outcomes.items()), {}
        while order and order[0] in outcomes:
            job_id = order.popleft()
            page.append((job_id, outcomes.pop(job_id)))
        return page


class Mapper(Generic[R]):
    """One call of `map` or `amap`."""

    def __init__(self, template: Template, iterables: Sequence[Any], options: MapOptions) -> None:
        refuse_unknown(options, MapOptions.__annotations__, "map()")
        if not iterables:
            raise ConfigurationError("map() needs an iterable for each of the task's positional arguments.")
        if any(template.options.get(name) for name in ("job_id", "unique", "coalesce")):
            raise ConfigurationError(
                "map() makes one job for each item, so not with job_id, unique or coalesce."
            )
        concurrency = options.get("concurrency")
        self._template = template
        self._iterables = iterables
        self._options = options
        self._driver = Driver(template.definition.app, concurrency=concurrency, lean=True)
        size = whole_number(options.get("window", max(256, 4 * (concurrency or 0))), "window", 1)
        self._window = _Window(size, ordered=options.get("ordered", True))
        self._follower = Follower.of_group(template.definition.app, self._driver.id)
        self._bar: ProgressBar | None = None
        self._done = self._failed = self._untrimmed = 0
        self._is_complete = False

    def results(self) -> Generator[R, None, None]:
        return self._results(PlainSource(self._iterables))

    def aresults(self) -> AsyncGenerator[R, None]:
        is_async = any(isinstance(each, AsyncIterable) for each in self._iterables)
        return self._aresults((AsyncSource if is_async else PlainSource)(self._iterables))

    def _results(self, source: Source) -> Generator[R, None, None]:
        try:
            drive(self._open())
            while page := drive(self._next_page(source)):
                for job_id, data in page:
                    yield self._value(job_id, data)
        finally:
            drive(self._close())

    async def _aresults(self, source: Source) -> AsyncGenerator[R, None]:
        try:
            await adrive(self._open())
            while page := await adrive(self._next_page(source)):
                for job_id, data in page:
                    yield self._value(job_id, data)
        finally:
            try:
                await adrive(self._close())
            except (asyncio.CancelledError, GeneratorExit):
                # As asyncio.run ends, it cancels the task that closes a dropped generator. No await is safe then.
                drive(self._close())
                raise
            finally:
                await source.aclose()

    def _open(self) -> Flow[None]:
        template = self._template
        self._template = Template(template.definition, template.options, (yield from self._driver.open()))
        if self._options.get("progress"):
            self._bar = ProgressBar(template.definition.name)
            self._show_progress()

    def _close(self) -> Flow[None]:
        if not self._driver.has_opened:
            return
        self._driver.release()
        if self._bar:
            self._bar.close()
        # The window may be empty and the group not, if an enqueue was interrupted.
        if self._is_complete or (yield from self._driver.abandon("its map was closed")):
            yield from self._driver.discard()

    def _next_page(self, source: Source) -> Flow[list[tuple[str, bytes]]]:
        """The outcomes that are next for the caller. There are none once all have been given."""
        window = self._window
        while True:
            if window.room and not source.has_ended:
                yield from self._submit(source)
            if source.has_ended and not window.count:
                if source.error:
                    raise source.error
                self._is_complete = True
                return []
            yield from self._collect(source)
            if page := window.take():
                return page

    def _submit(self, source: Source) -> Flow[None]:
        calls = (self._call(row) for row in source.take(self._window.room))
        try:
            self._window.add((yield from submit_all(calls)))
        except EnqueueUncertain:
            raise
        except Exception as error:
            self._window.add(getattr(error, "enqueued", []))
            source.end(error)

    def _call(self, row: tuple[Any, ...]) -> Call[R]:
        call: Call[R] = Call(self._template, row, {})
        refuse_deadlock_with(call)
        return call

    def _collect(self, source: Source) -> Flow[None]:
        """Read outcomes. If there are none, wait for one, or for a row that there is room for."""
        window, group_id = self._window, self._driver.id
        arrivals = [source.arrival] if window.room and not source.has_ended else []

        def has_ended(text: bytes) -> bool:
            if kept(read_group(text), group_id).pending < len(window.pending):
                raise GroupClosed(f"Redis has lost some jobs of this map, whose group is {group_id}.")
            return False

        for _, job_id, data in (yield from self._follower.page(has_ended, others=arrivals)):
            if window.finish(job_id.decode(), data):
                self._done += 1
                self._failed += data[0] != SUCCEEDED
            self._untrimmed += len(data) + _ENTRY_BYTES
        if self._untrimmed > _TRIM_BYTES:
            self._untrimmed = 0
            yield from self._follower.trim()
        self._show_progress()

    def _value(self, job_id: str, data: bytes) -> Any:
        definition = self._template.definition
        try:
            return Job(job_id, definition.app, definition, "", data).result()
        except (TaskFailed, JobCancelled) as error:
            if self._options.get("return_exceptions"):
                return error
            raise

    def _show_progress(self) -> None:
        if self._bar:
            sizes = [len(each) for each in self._iterables if isinstance(each, Sized)]
            self._bar.show(self._done, min(sizes, default=None), self._failed)
