"""`map` and `amap`: a group with a sliding window."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterable, Sequence, Sized
from concurrent.futures import Future
from typing import Any, Generic, TypedDict, TypeVar

from rqlimit._call import Call, Template, refuse_unknown, submit_all
from rqlimit._errors import (
    ConfigurationError,
    EnqueueUncertain,
    GroupClosed,
    JobCancelled,
    RedisUnavailable,
    TaskFailed,
)
from rqlimit._flow import Flow, adrive, drive, resolve, send
from rqlimit._group import GroupScope
from rqlimit._job import Job
from rqlimit._limits import whole_number
from rqlimit._progress import ProgressBar
from rqlimit.store.header import SUCCEEDED

R = TypeVar("R")
_PULL_SECONDS = 0.005  # Items from a slow source are enqueued as they come, not when a window of them has.


class MapOptions(TypedDict, total=False):
    concurrency: int | None
    ordered: bool
    return_exceptions: bool
    progress: bool
    window: int
    """How many items may be ahead of the caller: by default 256, or 4 times the concurrency if more."""


class _Source:
    """Rows of arguments, from plain iterables. An error ends it, and is raised after the earlier results."""

    def __init__(self, iterables: Sequence[Any]) -> None:
        self.has_ended = False
        self.error: Exception | None = None
        self.arrivals: list[Future[None]] = []
        """What to wait for, when more rows are on their way."""
        self._rows = self._zip(iterables)

    def _zip(self, iterables: Sequence[Any]) -> Any:
        return zip(*iterables, strict=False)

    def take(self, most: int) -> list[tuple[Any, ...]]:
        rows, until = [], time.monotonic() + _PULL_SECONDS
        try:
            for row in self._rows:
                rows.append(row)
                if len(rows) >= most or time.monotonic() > until:
                    return rows
        except Exception as error:
            self.error = error
        self.has_ended = True
        return rows

    async def aclose(self) -> None:
        pass


class _AsyncSource(_Source):
    """Read by a task of its own, so that results keep coming while the source has nothing to give."""

    def _zip(self, iterables: Sequence[Any]) -> Any:
        self._ready: list[tuple[Any, ...]] = []
        self._feeder: asyncio.Task[None] | None = None
        self._is_exhausted = False
        return [aiter(each) if isinstance(each, AsyncIterable) else _as_async(each) for each in iterables]

    def take(self, most: int) -> list[tuple[Any, ...]]:
        rows, self._ready = self._ready, []
        self.has_ended = self._is_exhausted
        self.arrivals = [] if self.has_ended or len(rows) >= most else [Future()]
        if self.arrivals and (not self._feeder or self._feeder.done()):
            self._feeder = asyncio.create_task(self._feed(most - len(rows)))
        return rows

    async def _feed(self, count: int) -> None:
        try:
            for _ in range(count):
                row = tuple([await anext(each) for each in self._rows])
                self._ready.append(row)
                self._announce()
        except Exception as error:
            self.error = None if isinstance(error, StopAsyncIteration) else error
            self._is_exhausted = True
            self._announce()

    def _announce(self) -> None:
        for arrival in self.arrivals:
            resolve(arrival, None)

    async def aclose(self) -> None:
        if self._feeder:
            self._feeder.cancel()
            await asyncio.wait([self._feeder])


async def _as_async(items: Iterable[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item


class Mapper(Generic[R]):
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
        self._scope = GroupScope(template.definition.app, {"concurrency": concurrency}, lean=True)
        self._window = whole_number(options.get("window", max(256, 4 * (concurrency or 0))), "window", 1)
        self._follower = self._scope._follower()
        self._awaited: deque[str] = deque()  # In an unordered map, only its length counts.
        self._finished: dict[str, bytes] = {}
        self._bar: ProgressBar | None = None
        self._done = self._failed = self._untrimmed = 0

    def results(self) -> Generator[R, None, None]:
        source = _Source(self._iterables)
        drive(self._open())
        try:
            while page := drive(self._next_page(source)):
                for job_id, data in page:
                    yield self._value(job_id, data)
        finally:
            drive(self._close())

    async def aresults(self) -> AsyncGenerator[R, None]:
        is_async = any(isinstance(each, AsyncIterable) for each in self._iterables)
        source = (_AsyncSource if is_async else _Source)(self._iterables)
        await adrive(self._open())
        try:
            while page := await adrive(self._next_page(source)):
                for job_id, data in page:
                    yield self._value(job_id, data)
        finally:
            await source.aclose()
            await adrive(self._close())

    def _open(self) -> Flow[None]:
        yield from self._scope._open()
        if self._options.get("progress"):
            self._bar = ProgressBar(self._template.definition.name)
            self._show_progress()

    def _close(self) -> Flow[None]:
        scope = self._scope
        scope._release()
        if self._bar:
            self._bar.close()
        try:
            if len(self._awaited) > len(self._finished):
                yield from send(scope.app.store, scope._change("stop", "its map was closed"))
            yield from send(scope.app.store, scope._change("discard"))
        except RedisUnavailable:
            pass  # The group expires by itself.

    def _next_page(self, source: _Source) -> Flow[list[tuple[str, bytes]]]:
        """The outcomes that are next for the caller. There are none once all have been given."""
        while True:
            room = self._window - len(self._awaited)
            has_more = False
            if room and not source.has_ended:
                rows = source.take(room)
                has_more = len(rows) < room and not source.has_ended and not source.arrivals
                yield from self._submit(rows, source)
            if source.has_ended and not self._awaited:
                if source.error:
                    raise source.error
                return []
            yield from self._collect(source, wait=not has_more)
            if page := self._deliverable():
                return page

    def _submit(self, rows: list[tuple[Any, ...]], source: _Source) -> Flow[None]:
        calls: Iterable[Call[Any]] = (Call(self._template, row, {}) for row in rows)
        try:
            jobs = yield from submit_all(calls, self._scope._template_for)
        except Exception as error:
            jobs, source.error, source.has_ended = getattr(error, "enqueued", []), error, True
            if isinstance(error, EnqueueUncertain):
                self._awaited.extend(error.job_ids)  # So that closing cancels them.
                raise
        self._awaited.extend([job.id for job in jobs])

    def _collect(self, source: _Source, *, wait: bool) -> Flow[None]:
        def has_ended(state: bytes) -> bool:
            if not state:
                raise GroupClosed(f"The group of this map, {self._scope.id}, is gone from Redis.")
            return not wait

        arrivals = source.arrivals if len(self._awaited) < self._window and not source.has_ended else ()
        for _, job_id, data in (yield from self._follower.page(has_ended, others=arrivals)):
            self._finished[job_id.decode()] = data
            self._done += 1
            self._failed += data[0] != SUCCEEDED
            self._untrimmed += len(data) + 100
        if self._untrimmed > 2**17:
            self._untrimmed = 0
            yield from self._follower.trim()
        self._show_progress()

    def _deliverable(self) -> list[tuple[str, bytes]]:
        awaited, finished, page = self._awaited, self._finished, []
        if self._options.get("ordered", True):
            while awaited and awaited[0] in finished:
                page.append((awaited[0], finished.pop(awaited.popleft())))
        else:
            page, self._finished = list(finished.items()), {}
            for _ in page:
                awaited.pop()
        return page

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
