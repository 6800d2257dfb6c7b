"""Where a map's rows of arguments come from."""

from __future__ import annotations

import abc
import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeAlias

from rqlimit._errors import InvalidArguments
from rqlimit._flow import resolve

Row: TypeAlias = tuple[Any, ...]
_PULL_SECONDS = 0.005  # Items from a slow source are enqueued as they come, not when a window of them has.


class Source(abc.ABC):
    """Zips some iterables. An error ends it, and is kept to be raised after the earlier results."""

    def __init__(self) -> None:
        self.has_ended = False
        self.error: BaseException | None = None
        self.arrival: Future[None] = Future()
        """Done when it is worth calling `take` again."""

    @abc.abstractmethod
    def take(self, most: int) -> list[Row]: ...

    def end(self, error: BaseException | None) -> None:
        self.has_ended, self.error = True, error

    async def aclose(self) -> None:
        self.has_ended = True


class PlainSource(Source):
    def __init__(self, iterables: Sequence[Any]) -> None:
        super().__init__()
        if any(isinstance(each, AsyncIterable) and not hasattr(each, "__iter__") for each in iterables):
            raise InvalidArguments("map() cannot read an async iterable. Use amap().")
        self._rows = zip(*iterables, strict=False)
        self.arrival.set_result(None)

    def take(self, most: int) -> list[Row]:
        rows, until = [], time.monotonic() + _PULL_SECONDS
        try:
            for row in self._rows:
                rows.append(row)
                if len(rows) >= most or time.monotonic() > until:
                    return rows
            self.end(None)
        except Exception as error:
            self.end(error)
        return rows


class AsyncSource(Source):
    """Read by a task of its own, so that results keep coming while the source has nothing to give."""

    def __init__(self, iterables: Sequence[Any]) -> None:
        super().__init__()
        self._columns = [
            aiter(each) if isinstance(each, AsyncIterable) else _as_async(iter(each)) for each in iterables
        ]
        self._ready: list[Row] = []
        self._feeder: asyncio.Task[BaseException | None] | None = None

    def take(self, most: int) -> list[Row]:
        rows, self._ready, self.arrival = self._ready, [], Future()
        feeder = self._feeder
        if feeder and not feeder.done():
            return rows
        if feeder and (error := feeder.result()):
            self.end(None if isinstance(error, StopAsyncIteration) else error)
        elif len(rows) < most:
            self._feeder = asyncio.create_task(self._feed(most - len(rows)))
        return rows

    async def aclose(self) -> None:
        if self._feeder:
            self._feeder.cancel()
            await asyncio.wait([self._feeder])

    async def _feed(self, count: int) -> BaseException | None:
        """Returns what ended the source, if anything did."""
        try:
            for _ in range(count):
                row = [await anext(column) for column in self._columns]
                self._ready.append(tuple(row))
                resolve(self.arrival, None)
        except Exception as error:
            return error
        finally:
            resolve(self.arrival, None)
        return None


async def _as_async(items: Iterator[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item
