"""Lets concurrent coroutines share round trips."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_FEWEST_TO_SPLIT = 16
_MOST_AT_ONCE = 1000


class _Line(Generic[T, R]):
    """The items that wait on one loop, and the future of each."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self.futures: list[asyncio.Future[R]] = []

    def take(self, most: int, fits: Callable[[Sequence[T]], int]) -> tuple[list[T], list[asyncio.Future[R]]]:
        """The first that fit one request. An item whose caller has been cancelled is dropped."""
        items, futures = self.items[:most], self.futures[:most]
        if any(map(asyncio.Future.done, futures)):
            items = [item for item, future in zip(items, futures, strict=True) if not future.done()]
            futures = [future for future in futures if not future.done()]
        count = fits(items)
        self.items[:most], self.futures[:most] = items[count:], futures[count:]
        return items[:count], futures[:count]


class Coalescer(Generic[T, R]):
    """A lone caller sends at once. Those who come while it is in flight go together in the next request.

    `send` gives each item's result or error, and `fits` says how many of the first items one request can take.
    What `send` raises reaches all who are in line, as `own_error` words it for each.
    """

    def __init__(
        self,
        send: Callable[[list[T]], Awaitable[Sequence[R | Exception]]],
        fits: Callable[[Sequence[T]], int] = len,
        own_error: Callable[[T, Exception], Exception] = lambda item, error: error,
    ) -> None:
        self._send = send
        self._fits = fits
        self._own_error = own_error
        self._lines: dict[asyncio.AbstractEventLoop, _Line[T, R]] = {}
        self._senders: set[asyncio.Task[None]] = set()

    def submit(self, item: T) -> Awaitable[R]:
        """Await this at once. It is no coroutine itself, which spares each caller in line one."""
        loop = asyncio.get_running_loop()
        line = self._lines.get(loop)
        if line is None:
            return self._lead(loop, item)
        future: asyncio.Future[R] = loop.create_future()
        line.items.append(item)
        line.futures.append(future)
        return future

    async def _lead(self, loop: asyncio.AbstractEventLoop, item: T) -> R:
        line = self._lines[loop] = _Line()
        try:
            (result,) = await self._send([item])
        finally:
            if line.items and not loop.is_closed():
                sender = loop.create_task(self._serve(loop, line))
                self._senders.add(sender)
                sender.add_done_callback(lambda _: self._dissolve(sender, line))
            else:
                del self._lines[loop]
        if isinstance(result, Exception):
            raise result
        return result

    def _dissolve(self, sender: asyncio.Task[None], line: _Line[T, R]) -> None:
        """A sender that is cancelled before its first step never reaches its own `finally`."""
        self._senders.discard(sender)
        if self._lines.get(sender.get_loop()) is line:
            del self._lines[sender.get_loop()]
        for future in line.futures:
            future.cancel()

    async def _serve(self, loop: asyncio.AbstractEventLoop, line: _Line[T, R]) -> None:
        items: list[T] = []
        futures: list[asyncio.Future[R]] = []
        try:
            while line.items:
                # Those just served are likely to come again. In two even halves, Redis can serve one while the
                # other prepares its next call.
                half = (len(line.items) + len(items) + 1) // 2
                items, futures = line.take(min(max(half, _FEWEST_TO_SPLIT), _MOST_AT_ONCE), self._fits)
                results = await self._send(items) if items else ()
                loop.call_soon(_answer, futures, results)  # Once the next request is on its way.
                futures = []
        except Exception as error:
            # The rest of the line would only meet the same trouble, one long wait after another.
            for item, future in zip(items + line.items, futures + line.futures, strict=True):
                if not future.done():
                    future.set_exception(self._own_error(item, error))
        finally:
            del self._lines[loop]
            for future in futures:
                future.cancel()


def _answer(futures: list[asyncio.Future[R]], results: Sequence[R | Exception]) -> None:
    for future, result in zip(futures, results, strict=True):
        if future.done():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
