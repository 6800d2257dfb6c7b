"""Lets concurrent coroutines share round trips."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_FEWEST_TO_SPLIT = 16
_MOST_AT_ONCE = 1000


class Coalescer(Generic[T, R]):
    """A lone caller sends at once. Those who come while it is in flight go together in the next request.

    `send` gives one result for each item, and `fits` says how many of the first items one request can take.
    """

    def __init__(
        self, send: Callable[[list[T]], Awaitable[Sequence[R]]], fits: Callable[[Sequence[T]], int]
    ) -> None:
        self._send = send
        self._fits = fits
        self._lines: dict[asyncio.AbstractEventLoop, deque[tuple[T, asyncio.Future[R]]]] = {}
        self._senders: set[asyncio.Task[None]] = set()

    async def submit(self, item: T) -> R:
        loop = asyncio.get_running_loop()
        line = self._lines.get(loop)
        if line is not None:
            future: asyncio.Future[R] = loop.create_future()
            line.append((item, future))
            return await future
        line = self._lines[loop] = deque()
        try:
            return (await self._send([item]))[0]
        finally:
            if line and not loop.is_closed():
                sender = loop.create_task(self._serve(loop, line))
                self._senders.add(sender)
                sender.add_done_callback(lambda _: self._dissolve(sender, line))
            else:
                del self._lines[loop]

    def _dissolve(self, sender: asyncio.Task[None], line: deque[tuple[T, asyncio.Future[R]]]) -> None:
        """A sender that is cancelled before its first step never reaches its own `finally`."""
        self._senders.discard(sender)
        if self._lines.get(sender.get_loop()) is line:
            del self._lines[sender.get_loop()]
        for _, future in line:
            future.cancel()

    async def _serve(self, loop: asyncio.AbstractEventLoop, line: deque[tuple[T, asyncio.Future[R]]]) -> None:
        taken: list[tuple[T, asyncio.Future[R]]] = []
        try:
            while line:
                # Those just served are likely to come again. In two even halves, Redis can serve one while the
                # other prepares its next call.
                most = min(len(line), max((len(line) + len(taken) + 1) // 2, _FEWEST_TO_SPLIT), _MOST_AT_ONCE)
                # An item whose caller has been cancelled is not sent.
                taken = [entry for _ in range(most) if not (entry := line.popleft())[1].done()]
                count = self._fits([item for item, _ in taken])
                line.extendleft(reversed(taken[count:]))
                del taken[count:]
                results = await self._send([item for item, _ in taken]) if taken else ()
                for (_, future), result in zip(taken, results, strict=True):
                    if not future.done():
                        future.set_result(result)
        except Exception as error:
            # The rest of the line would only meet the same trouble, one long wait after another.
            for _, future in (*taken, *line):
                if not future.done():
                    future.set_exception(error)
        finally:
            del self._lines[loop]
            for _, future in taken:
                future.cancel()
