"""A number that the whole cluster shares, and can wait for."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Callable
from typing import Literal

from rqlimit._app import App
from rqlimit._checks import whole_number
from rqlimit._current import current_app, wait_for_jobs
from rqlimit._durations import Duration, describe, seconds
from rqlimit._errors import ConfigurationError, RedisUnavailable, RqlimitError
from rqlimit._flow import Flow, Wait, adrive, drive, send
from rqlimit._keys import key_text
from rqlimit.store import counters
from rqlimit.store.counters import Log
from rqlimit.store.request import Operation
from rqlimit.store.store import Store
from rqlimit.store.text import checked_name

_LARGEST = 2**63 - 1
_RETRY_SECONDS = 0.1
_FAIR_CHANCE_SECONDS = 1


class CounterTimeout(RqlimitError, TimeoutError):
    """A counter did not reach what was waited for. `value` is the last one seen, if Redis answered at all."""

    def __init__(self, name: str, patience: float, value: int | None) -> None:
        seen = "Redis did not answer" if value is None else f"It was last seen at {value}"
        super().__init__(f"Waited {describe(patience)} for the counter {name!r}. {seen}.")
        self.name = name
        self.value = value


class Counter:
    """A named whole number, which starts at zero. It is in the app given, or the running job's, or the default.

    A change counts once, however often it has to be sent. Waits do not poll and outlast an outage of Redis, and
    a job that waits gives up its worker's slot meanwhile.
    """

    def __init__(self, name: str, app: App | None = None) -> None:
        self.name = checked_name(name, "A counter's name")
        self._app = app

    @property
    def app(self) -> App:
        return self._app or current_app()

    def __repr__(self) -> str:
        return f"Counter({self.name!r})"

    def get(self) -> int:
        return self.app.store.run(counters.get(self.app.store, self.name))

    async def aget(self) -> int:
        return await self.app.store.arun(counters.get(self.app.store, self.name))

    def add(self, amount: int = 1, *, once: object = None) -> int:
        """Add an amount, which may be negative, and return the new value.

        For a day, further calls with the same `once` add nothing and return what the first did. A job that may
        run again passes `once=current().job_id`.
        """
        return self.app.store.run(self._change("add", amount, once))

    async def aadd(self, amount: int = 1, *, once: object = None) -> int:
        return await self.app.store.arun(self._change("add", amount, once))

    def set(self, value: int) -> None:
        self.app.store.run(self._change("set", value))

    async def aset(self, value: int) -> None:
        await self.app.store.arun(self._change("set", value))

    def wait_zero(self, timeout: Duration | None = None) -> None:
        """Wait until the counter is at zero, however briefly. Raises CounterTimeout."""
        drive(self._wait("zeros", _is_zero, timeout))

    async def await_zero(self, timeout: Duration | None = None) -> None:
        await adrive(self._wait("zeros", _is_zero, timeout))

    def wait_for(self, predicate: Callable[[int], object], timeout: Duration | None = None) -> int:
        """Return the first value, from the present one on, that `predicate` accepts. Raises CounterTimeout.

        It sees every value, unless it falls more than 1,000 changes behind.
        """
        return drive(self._wait("values", predicate, timeout))

    async def await_for(self, predicate: Callable[[int], object], timeout: Duration | None = None) -> int:
        return await adrive(self._wait("values", predicate, timeout))

    def _change(self, action: Literal["add", "set"], amount: int, once: object = None) -> Operation[int]:
        amount = whole_number(amount, "amount" if action == "add" else "value", -_LARGEST, _LARGEST)
        token = None if once is None else key_text(once)
        value = yield from counters.change(self.app.store, self.name, action, amount, token)
        if value is None:
            raise ConfigurationError(f"Adding {amount} would take {self!r} past 64 bits, so it is unchanged.")
        return value

    def _wait(
        self, kind: Literal["values", "zeros"], predicate: Callable[[int], object], timeout: Duration | None
    ) -> Flow[int]:
        if not callable(predicate) or inspect.iscoroutinefunction(predicate):
            raise ConfigurationError(
                f"wait_for takes a plain function of the value, such as `lambda n: n >= 10`, not {predicate!r}."
            )
        patience = math.inf if timeout is None else seconds(timeout, "timeout")
        deadline = time.monotonic() + patience
        store, reader, log = self.app.store, self.app.reader, Log(self.name, kind)
        cursor, value = "", None
        while True:
            news = reader.expect(log.topic)
            try:
                left = deadline - time.monotonic()  # A wait that has run out still gets this last look.
                try:
                    follow = log.follow(store, reader.id, cursor)
                    cursor, is_subscribed, values = yield from send(store, follow, _patience(store, left))
                except RedisUnavailable as error:
                    if not reader.can_wait_out(error):
                        raise
                    is_subscribed, values = False, []
                    yield Wait((), _RETRY_SECONDS)
                for value in values:
                    if predicate(value):
                        return value
                if left <= 0:
                    raise CounterTimeout(self.name, patience, value)
                if is_subscribed:
                    reader.start()
                    pause = None if timeout is None else max(0, deadline - time.monotonic())
                    yield from wait_for_jobs([news], pause)
                    if news.done():
                        news.result()  # Raises what has stopped the reader.
            finally:
                reader.forget(log.topic, news)


def _patience(store: Store, left: float) -> float:
    """One try, as a rule. Near the end of a wait, a silent Redis must not stretch it by a whole timeout."""
    return max(left, _FAIR_CHANCE_SECONDS) if left < store.transport.timeout_seconds else 0


def _is_zero(value: int) -> bool:
    return value == 0
