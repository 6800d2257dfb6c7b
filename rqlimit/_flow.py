"""Logic that is written once and runs both blocking and on an event loop.

A flow is a generator that yields steps. Each step knows both ways to be carried out, and whatever it returns
or raises, a cancellation included, goes back into the flow.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import inspect
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

from rqlimit._errors import ConfigurationError
from rqlimit.store.request import Operation
from rqlimit.store.store import Store

T = TypeVar("T")


class Step(Protocol):
    def run(self) -> Any: ...

    async def arun(self) -> Any: ...


Flow: TypeAlias = Generator[Step, Any, T]


def drive(flow: Flow[T]) -> T:
    try:
        step = next(flow)
        while True:
            try:
                value = step.run()
            except BaseException as error:
                step = flow.throw(error)
            else:
                step = flow.send(value)
    except StopIteration as stop:
        result: T = stop.value
        return result


async def adrive(flow: Flow[T]) -> T:
    try:
        step = next(flow)
        while True:
            try:
                value = await step.arun()
            except GeneratorExit:
                raise  # The loop is gone, so no further step could be carried out.
            except BaseException as error:
                step = flow.throw(error)
            else:
                step = flow.send(value)
    except StopIteration as stop:
        result: T = stop.value
        return result


class _Send:
    def __init__(self, store: Store, operation: Operation[Any], patience: float | None) -> None:
        self._store, self._operation, self._patience = store, operation, patience

    def run(self) -> Any:
        return self._store.run(self._operation, patience=self._patience)

    async def arun(self) -> Any:
        return await self._store.arun(self._operation, patience=self._patience)


def send(store: Store, operation: Operation[T], patience: float | None = None) -> Flow[T]:
    result: T = yield _Send(store, operation, patience)
    return result


class Wait:
    """Wait until any of the futures is done, or for so many seconds."""

    def __init__(self, futures: Sequence[Future[Any]], seconds: float | None = None) -> None:
        self.futures, self.seconds = futures, seconds

    def run(self) -> None:
        concurrent.futures.wait(self.futures or [Future()], self.seconds, concurrent.futures.FIRST_COMPLETED)

    async def arun(self) -> None:
        loop = asyncio.get_running_loop()
        woken = loop.create_future()

        def wake() -> None:
            if not woken.done():
                woken.set_result(None)

        def wake_from_any_thread(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(wake)

        for future in self.futures:
            future.add_done_callback(wake_from_any_thread)
        timer = None if self.seconds is None else loop.call_later(self.seconds, wake)
        try:
            await woken
        finally:
            if timer:
                timer.cancel()


class Callback:
    """Call a user's function, which may be a coroutine function where the flow runs on a loop."""

    def __init__(self, function: Callable[[Any], object], argument: object) -> None:
        self._function, self._argument = function, argument

    def run(self) -> None:
        if inspect.iscoroutine(result := self._function(self._argument)):
            result.close()
            raise ConfigurationError(f"{self._function!r} is async, so it needs `async with`.")

    async def arun(self) -> None:
        if inspect.isawaitable(result := self._function(self._argument)):
            await result


def resolve(future: Future[T], value: T) -> None:
    """Set a result, unless the future has one or was cancelled."""
    with contextlib.suppress(concurrent.futures.InvalidStateError):
        future.set_result(value)


class Pages(Generic[T]):
    """An iterator, plain and async: the items of each page that a flow gives, until one is empty.

    After a `break`, or a timeout around `anext`, it goes on from the next item.
    """

    def __init__(self, next_page: Callable[[], Flow[Sequence[T]]]) -> None:
        self._next_page = next_page
        self._items: deque[T] = deque()
        self._has_ended = False

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if len(self._items) > 0 or drive(self._refill()):
            return self._items.popleft()
        raise StopIteration

    async def __anext__(self) -> T:
        if len(self._items) > 0 or await adrive(self._refill()):
            return self._items.popleft()
        raise StopAsyncIteration

    def _refill(self) -> Flow[bool]:
        if not self._has_ended:
            self._items += yield from self._next_page()
            self._has_ended = not self._items
        return not self._has_ended
