"""The exchange loop, which workers and `acquire` share."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from rqlimit._errors import FormatTooNew, RedisRefused, RedisUnavailable
from rqlimit.store import exchanges
from rqlimit.store.exchanges import MOST_BYTES, MOST_JOBS, Exchange, Reply, Report, how_many_fit
from rqlimit.store.request import Operation
from rqlimit.store.store import Store

POLL_SECONDS = 1.0  # Wake-ups are hints. This is what stands behind a lost one.
LISTEN_SECONDS = 5
_REST_SECONDS = 0.002


class Exchanger(abc.ABC):
    """Keeps one numbered exchange in flight, and repeats it until it is answered. Use it on one loop only.

    Batches form by themselves: whatever is reported while one exchange is in flight goes in the next.
    """

    def __init__(self, store: Store, worker: str, lease_seconds: float) -> None:
        self.store = store.with_timeout(min(10, lease_seconds))
        self.worker = worker
        self.loop = asyncio.get_running_loop()
        self.reports: list[Report] = []
        self.successes: list[Any] = []
        self.success_bytes = 0
        self.in_flight: Exchange | None = None
        self.most_jobs = MOST_JOBS
        """How many one exchange may report, and claim. It is fewer for jobs that cost Redis more."""
        self.lead_ms = 0
        self.may_hold_slots = False
        """Its jobs may hold slots that others in the cluster wait for."""
        self._number = 0
        self._is_due = True
        self._sleeper: asyncio.Future[None] | None = None
        self._alarm: asyncio.TimerHandle | None = None

    @abc.abstractmethod
    async def prepare(self) -> tuple[int, bytes]:
        """How many jobs the next exchange may claim, and its plan."""

    @abc.abstractmethod
    def accept(self, request: Exchange, reply: Reply, sent_at: float) -> None:
        """Act on a reply. `sent_at` is the monotonic time of the request's first try."""

    def note_trouble(self, error: Exception | None) -> None:  # noqa: B027
        """Called when an exchange first fails, and with None when it then succeeds."""

    def kick(self) -> None:
        """Exchange as soon as possible."""
        self._is_due = True
        if sleeper := self._sleeper:
            self._sleeper = None
            if not sleeper.done():
                sleeper.set_result(None)

    def report(self, report: Report) -> None:
        self.reports.append(report)
        self.kick()

    @property
    def has_reported_all(self) -> bool:
        return not (self.reports or self.successes or self.in_flight)

    @property
    def is_asleep(self) -> bool:
        """Whether it has nothing to say, and no reason to ask."""
        return self._sleeper is not None and self.has_reported_all

    async def exchange_forever(self) -> None:
        """Raises LeaseLost or FormatTooNew."""
        while True:
            most = self.most_jobs
            if not self._is_due:
                self._sleeper, slept_at = self.loop.create_future(), time.monotonic()
                await self._sleeper
                if self.may_hold_slots and self.successes and time.monotonic() > slept_at + _REST_SECONDS:
                    # Jobs that started together end together, and each slot then idles while all are handled.
                    # Sending one ahead breaks up such a convoy.
                    most = 1
            self._is_due = False
            want, plan = await self.prepare()
            request = self.in_flight = self._take(most, min(want, most), plan)
            self._is_due = self._is_due or bool(self.reports or self.successes)
            sent_at = time.monotonic()
            try:
                reply = await self.store.arun(
                    exchanges.exchange(self.store, self.worker, request), patience=0
                )
            except (RedisUnavailable, RedisRefused) as error:
                reply = await self._repeat(request, error)
            self.in_flight = None
            if reply.wait_ms == 0 or (want > request.want and reply.claims):
                self._is_due = True
            elif reply.wait_ms > 0:
                if self._alarm:
                    self._alarm.cancel()
                self._alarm = self.loop.call_later(reply.wait_ms / 1000, self.kick)
            self.accept(request, reply, sent_at)

    async def poll_forever(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self.kick()

    async def listen(self, wake_up: Operation[bool]) -> bool:
        """Block on one wake-up, and exchange if it comes."""
        try:
            is_woken = await self.store.arun(wake_up, patience=0)
        except (RedisUnavailable, RedisRefused):
            await asyncio.sleep(0.1)
            is_woken = True  # The token may have been lost with the reply.
        if is_woken:
            self.kick()
        return is_woken

    async def listen_for_notices(self, *, keeps_time: bool) -> None:
        while True:
            await self.listen(
                exchanges.await_notice(self.store, self.worker, LISTEN_SECONDS, keeps_time=keeps_time)
            )

    def last_words(self) -> list[Exchange]:
        """All that may not have reached Redis, for another to deliver once this has stopped."""
        words = [self.in_flight] if self.in_flight else []
        while self.reports or self.successes:
            words.append(self._take(self.most_jobs, 0, b""))
        return words

    def _take(self, most: int, want: int, plan: bytes) -> Exchange:
        self._number += 1
        reports, successes = self.reports, self.successes
        if not reports and len(successes) <= 2 * most and self.success_bytes <= MOST_BYTES:
            self.successes, self.success_bytes = [], 0
            return Exchange(self._number, want, plan, (), successes, self.lead_ms)
        # A job's interim reports must not be overtaken by its success, so reports go first.
        reported = how_many_fit(len(body) for _, body in reports[:most])
        room = most - reported if reported == len(reports) else 0
        succeeded = 2 * how_many_fit(map(len, successes[1 : 2 * room : 2]))
        self.reports, self.successes = reports[reported:], successes[succeeded:]
        self.success_bytes -= sum(map(len, successes[1:succeeded:2]))
        return Exchange(self._number, want, plan, reports[:reported], successes[:succeeded], self.lead_ms)

    async def _repeat(self, request: Exchange, error: Exception) -> Reply:
        self.note_trouble(error)
        pause = 0.005
        while not isinstance(error, FormatTooNew):
            await asyncio.sleep(pause := min(0.2, pause * 2))
            try:
                reply = await self.store.arun(
                    exchanges.exchange(self.store, self.worker, request), patience=0
                )
            except (RedisUnavailable, RedisRefused) as again:
                error = again
            else:
                self.note_trouble(None)
                return reply
        raise error


@contextlib.asynccontextmanager
async def background(
    *loops: Coroutine[Any, Any, None],
) -> AsyncIterator[Callable[[asyncio.Future[Any]], Coroutine[Any, Any, None]]]:
    """Run loops for the length of a block. It gives `until(future)`, which raises if one of them fails first."""
    tasks = [asyncio.create_task(each) for each in loops]

    async def until(future: asyncio.Future[Any]) -> None:
        done, _ = await asyncio.wait([future, *tasks], return_when=asyncio.FIRST_COMPLETED)
        for finished in done:
            finished.result()

    try:
        yield until
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
