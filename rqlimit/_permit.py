"""`limit.acquire()`: drawing on a limit from code that is not a job.

A process that acquires is a small worker. It has a lease, so its slots come back if it dies, and a queue of
its own, in which each call waits as a job would. So the scheduler treats both alike, and no worker is needed.
"""

from __future__ import annotations

import asyncio
import atexit
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Self

from rqlimit._current import refuse_deadlock, running
from rqlimit._durations import Duration, describe, seconds
from rqlimit._errors import AcquireTimeout, CostTooHigh, LeaseLost, RedisUnavailable, RqlimitError
from rqlimit._exchanger import Exchanger, background
from rqlimit._flow import Flow, Wait, adrive, drive, resolve, send
from rqlimit._leases import LeaseKeeper
from rqlimit.store import controls, exchanges
from rqlimit.store.controls import Declaration
from rqlimit.store.exchanges import Exchange, Reply, report
from rqlimit.store.header import Header
from rqlimit.store.ids import new_id, random_text
from rqlimit.store.store import Store

if TYPE_CHECKING:
    from rqlimit._limits import Limit

LEASE_SECONDS = 10.0
_IDLE_SECONDS = 10


class Permit:
    """One call of `acquire`. Leaving its block gives a Concurrency's slots back; a Rate's cost stays spent."""

    def __init__(self, limit: Limit, gate: str, cost: float, timeout: Duration | None) -> None:
        self.limit = limit
        self.gate = gate
        self.cost = cost
        self.fencing_token = 0
        self._timeout = None if timeout is None else seconds(timeout, "timeout")
        self._desk: Permits | None = None

    @property
    def lost(self) -> bool:
        """Whether the process has been cut off from Redis for so long that its slots may be another's."""
        return not self._desk or self.id not in self._desk.held or time.monotonic() > self._desk.safe_until

    def settle(self, actual: float) -> None:
        """Inside the block, replace the estimated cost at a Rate with what the call really cost."""
        if not self._desk:
            raise RqlimitError("settle() works only inside the `with` block of its acquire().")
        if change := self._ledger.settle(self.limit, self.gate, actual):
            self._desk.post(
                lambda clerk: clerk.report(report("settle", self.id, gate=self.gate, change=change))
            )

    def __enter__(self) -> Self:
        drive(self._enter())
        return self

    async def __aenter__(self) -> Self:
        await adrive(self._enter())
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._leave(unused=False)

    async def __aexit__(self, *exc_info: object) -> None:
        self._leave(unused=False)

    def _enter(self) -> Flow[None]:
        if self._desk:
            raise RqlimitError("This acquire() is already in use. Call acquire() once for each `with`.")
        app, limit = self.limit.app, self.limit
        app.declare(limit)
        refuse_deadlock([self.gate], "acquire()")
        if self.cost > limit.size and self.cost > (
            yield from send(app.store, controls.size_of(app.store, self.gate))
        ):
            raise CostTooHigh(
                f"cost={self.cost} is more than the whole size of {limit!r}, so it could never fit."
            )
        self.id, self._ledger = new_id(), Ledger({self.gate: self.cost})
        self.asked: Future[None] = Future()
        self.granted: Future[None] = Future()
        deadline = None if self._timeout is None else time.monotonic() + self._timeout
        desk = self._desk = app.permits
        desk.ask(self)
        try:
            # Even a timeout of 0 gets Redis's first answer.
            yield from self._wait([self.asked, self.granted], app.store.transport.timeout_seconds)
            if not (self.asked.done() or self.granted.done()):
                raise RedisUnavailable(f"Redis at {app.store.transport.address} did not answer acquire().")
            yield from self._wait([self.granted], None if deadline is None else deadline - time.monotonic())
            if not self.granted.done():
                raise AcquireTimeout(f"{limit!r} had no room within {describe(self._timeout or 0)}.")
            self.granted.result()
        except BaseException:
            self._leave(unused=True)
            raise

    def _wait(self, futures: list[Future[None]], timeout: float | None) -> Flow[None]:
        if not any(future.done() for future in futures) and (timeout is None or timeout > 0):
            if job := running.get():
                yield from job.wait(futures, timeout, away=False)
            else:
                yield Wait(futures, timeout)

    def _leave(self, *, unused: bool) -> None:
        desk, self._desk, permit_id = self._desk, None, self.id
        if desk:
            desk.post(lambda clerk: clerk.withdraw(permit_id, unused))


class Ledger:
    """What one run has been charged at its rates, so that settling twice counts once."""

    def __init__(self, estimates: dict[str, float]) -> None:
        self._charged = dict(estimates)
        self._refundable = dict(estimates)

    def settle(self, limit: Limit, gate: str, actual: float) -> float:
        """The change to report: a debt, or below zero a refund."""
        from rqlimit._limits import checked_cost

        if limit.declaration.period is None:
            raise RqlimitError(f"Only a Rate can be settled, not {limit!r}.")
        # A refund comes out of the grant's own bucket, which never held more than the estimate.
        change = max(
            round(checked_cost(actual, limit.name) - self._charged[gate], 6), -self._refundable[gate]
        )
        self._charged[gate] += change
        self._refundable[gate] += min(0, change)
        return change


def lateness(declaration: Declaration) -> tuple[float, float]:
    """After how many seconds a rate's grant counts as used late, and after how many it must be taken again.

    The margin is there for the call's way to its API, so little of it may go before the call begins. A late
    start is reported, and counts from then. That report must reach Redis well within the window.
    """
    margin = (declaration.margin or 0) / 1000
    return margin / 8, ((declaration.period or 0) / 1000 + margin) / 2


class Permits:
    """The thread that serves a process's permits. It starts with the first, and ends when long idle."""

    def __init__(self, store: Store) -> None:
        self.held: dict[str, Permit] = {}
        self.safe_until = 0.0
        self._store = store
        self._waiting: dict[str, Permit] = {}
        self._lock = threading.Lock()
        self._inbox: list[Callable[[_Clerk], None]] = []
        self._clerk: _Clerk | None = None
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()

    def ask(self, permit: Permit) -> None:
        with self._lock:
            self._waiting[permit.id] = permit
            if not self._thread:
                self._thread = threading.Thread(target=self._serve, name="rqlimit-permits", daemon=True)
                self._thread.start()
        self.post(lambda clerk: clerk.kick())

    def post(self, errand: Callable[[_Clerk], None]) -> None:
        with self._lock:
            self._inbox.append(errand)
            if self._clerk:
                self._clerk.loop.call_soon_threadsafe(self._clerk.kick)

    def _serve(self) -> None:
        atexit.register(self._close)
        while True:
            try:
                asyncio.run(self._hold_lease())
            except LeaseLost:
                pass  # Those who wait ask again, under a new lease.
            except Exception as error:
                with self._lock:
                    failed, self._waiting = self._waiting, {}
                for permit in failed.values():
                    permit.granted.set_exception(error)
            with self._lock:
                self.held = {}
                if not self._waiting:
                    self._thread, self._inbox = None, []
                    atexit.unregister(self._close)
                    return

    async def _hold_lease(self) -> None:
        clerk = _Clerk(self, self._store, random_text(14))
        description = {"role": "acquire", "lease": int(LEASE_SECONDS * 1000), "host": socket.gethostname()}
        self.safe_until = time.monotonic() + LEASE_SECONDS
        await self._store.arun(
            exchanges.join(self._store, clerk.worker, {**description, "pid": os.getpid()}, ())
        )

        def on_renewed(_: str, sent_at: float | None) -> None:
            self.safe_until = sent_at + LEASE_SECONDS if sent_at else 0

        keeper = LeaseKeeper(self._store, LEASE_SECONDS, on_renewed)
        keeper.workers.add(clerk.worker)
        loops = clerk.exchange_forever(), clerk.poll_forever(), clerk.listen_for_notices(keeps_time=False)
        try:
            self._clerk = clerk
            async with background(keeper.run(), *loops) as until:
                await until(clerk.is_finished)
        finally:
            with self._lock:
                self._clerk = None
        await self._store.arun(exchanges.dismiss(self._store, clerk.worker, clerk.last_words()))

    def _close(self) -> None:
        """At exit, give everything back now rather than a lease from now."""
        thread = self._thread
        if thread and self._pid == os.getpid():
            self.post(lambda clerk: clerk.finish())
            thread.join(1)


class _Clerk(Exchanger):
    def __init__(self, desk: Permits, store: Store, worker: str) -> None:
        super().__init__(store, worker, LEASE_SECONDS)
        self.is_finished: asyncio.Future[None] = self.loop.create_future()
        self._desk = desk
        self._queue = exchanges.own_queue(worker)
        self._asked: dict[str, Permit] = {}
        self._declared: set[str] = set()
        self._busy_at = time.monotonic()
        self._round_trip = float("inf")

    def finish(self) -> None:
        self._desk._waiting.clear()
        if not self.is_finished.done():
            self.is_finished.set_result(None)

    def withdraw(self, permit_id: str, unused: bool) -> None:
        was_held = self._desk.held.pop(permit_id, None)
        self._desk._waiting.pop(permit_id, None)
        if self._asked.pop(permit_id, None) or was_held:
            self.report(report("withdraw", permit_id, unused=unused))

    async def prepare(self) -> tuple[int, bytes]:
        desk = self._desk
        with desk._lock:
            errands, desk._inbox = desk._inbox, []
        for errand in errands:
            errand(self)
        with desk._lock:
            new = [each for each in desk._waiting.values() if each.id not in self._asked]
        for permit in new:
            await self._ask(permit)
        if self._asked or desk.held:
            self._busy_at = time.monotonic()
        elif time.monotonic() > self._busy_at + _IDLE_SECONDS and not self.is_finished.done():
            self.is_finished.set_result(None)
        return len(self._asked), f"{self._queue} {len(self._asked)}".encode()

    async def _ask(self, permit: Permit) -> None:
        if permit.limit.name not in self._declared:
            await self.store.arun(controls.declare(self.store, {permit.limit.name: permit.limit.declaration}))
            self._declared.add(permit.limit.name)
        header = Header("acquire", self._queue, gates={permit.gate: permit.cost}, permit=True, result_ttl=0)
        self._asked[permit.id] = permit
        self.report(report("ask", permit.id, header.encode()))

    def accept(self, request: Exchange, reply: Reply, sent_at: float) -> None:
        late = time.monotonic() - sent_at
        self._round_trip = min(self._round_trip, late)
        for token, permit_id in enumerate(reply.claims[::3], reply.first_token):
            if permit := self._asked.pop(permit_id.decode(), None):
                self._grant(permit, token, late)
        if not self.reports and reply.state == b"ok":
            for permit in self._asked.values():
                if not permit.asked.done():
                    resolve(permit.asked, None)

    def _grant(self, permit: Permit, token: int, late: float) -> None:
        if permit.limit.declaration.period:
            redate_after, void_after = lateness(permit.limit.declaration)
            if late > void_after + self._round_trip:
                return self.report(report("withdraw", permit.id, unused=True))  # It is asked for again.
            if late > redate_after:
                self.report(report("redate", permit.id))
        with self._desk._lock:
            self._desk.held[permit.id] = self._desk._waiting.pop(permit.id, permit)
        permit.fencing_token = token
        resolve(permit.granted, None)
        return None
