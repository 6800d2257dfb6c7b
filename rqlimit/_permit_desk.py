"""The thread that serves a process's calls of `acquire`.

A process that acquires is a small worker. It has a lease, so its slots come back if it dies, and a queue of
its own, in which each call waits as a job would. So the scheduler treats both alike, and no worker is needed.
"""

from __future__ import annotations

import asyncio
import atexit
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from rqlimit._errors import LeaseLost, RedisRefused, RedisUnavailable
from rqlimit._exchanger import Exchanger, background
from rqlimit._flow import resolve
from rqlimit._leases import LeaseKeeper
from rqlimit._ledger import lateness
from rqlimit.store import controls, exchanges
from rqlimit.store.controls import Declaration
from rqlimit.store.exchanges import Exchange, Reply, Report, report
from rqlimit.store.header import Header
from rqlimit.store.ids import new_id, random_text
from rqlimit.store.store import Store

LEASE_SECONDS = 30.0
_IDLE_SECONDS = 10


class Ticket:
    """One call's place in line."""

    def __init__(self, limit: str, declaration: Declaration, gate: str, cost: float) -> None:
        self.id = new_id()
        self.limit = limit
        self.declaration = declaration
        self.gate = gate
        self.cost = cost
        self.answered: Future[None] = Future()
        """Redis has seen it, whether or not there was room."""
        self.granted: Future[int] = Future()
        """Gives the fencing token."""
        self.safe_until: Callable[[], float] = lambda: 0
        """Gives the monotonic time until which the lease that it was granted under is sure to last."""


class _Note(NamedTuple):
    """A report that a ticket's holder has left for the clerk."""

    ticket_id: str
    report: Report
    ends_ticket: bool = False


class PermitDesk:
    """Any thread may call it. Its own thread starts with the first ticket, and ends when long idle."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._waiting: dict[str, Ticket] = {}
        self._new: list[Ticket] = []
        self._notes: list[_Note] = []
        self._clerk: _Clerk | None = None
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()

    def ask(self, ticket: Ticket) -> None:
        with self._lock:
            self._waiting[ticket.id] = ticket
            self._new.append(ticket)
            self._call_clerk(_Clerk.kick)
            if not self._thread:
                self._thread = threading.Thread(target=self._serve, name="rqlimit-permits", daemon=True)
                self._thread.start()

    def settle(self, ticket: Ticket, change: float) -> None:
        with self._lock:
            self._notes.append(_Note(ticket.id, report("settle", ticket.id, gate=ticket.gate, change=change)))
            self._call_clerk(_Clerk.kick)

    def withdraw(self, ticket: Ticket, *, unused: bool) -> None:
        with self._lock:
            self._waiting.pop(ticket.id, None)
            self._notes.append(
                _Note(ticket.id, report("withdraw", ticket.id, unused=unused), ends_ticket=True)
            )
            self._call_clerk(_Clerk.kick)

    @property
    def has_news(self) -> bool:
        return bool(self._new or self._notes)

    @property
    def is_at_rest(self) -> bool:
        """Whether Redis has heard all that its callers have said."""
        clerk = self._clerk
        return not self._thread or (not self.has_news and clerk is not None and clerk.is_asleep)

    def prod(self) -> Callable[[], bool]:
        """Have its tickets looked at again. What this returns says whether that has begun."""
        has_begun = threading.Event()
        with self._lock:
            clerk = self._clerk
            self._call_clerk(_Clerk.kick)
            self._call_clerk(lambda _: has_begun.set())
        return lambda: has_begun.is_set() or not clerk or self._clerk is not clerk

    def take_news(self) -> tuple[list[Ticket], list[_Note]]:
        with self._lock:
            news = [ticket for ticket in self._new if ticket.id in self._waiting], self._notes
            self._new, self._notes = [], []
        return news

    def grant(self, ticket: Ticket, token: int) -> None:
        with self._lock:
            self._waiting.pop(ticket.id, None)
        resolve(ticket.granted, token)
        resolve(ticket.answered, None)

    def refuse(self, ticket: Ticket, error: Exception) -> None:
        with self._lock:
            self._waiting.pop(ticket.id, None)
        ticket.granted.set_exception(error)
        resolve(ticket.answered, None)

    def _call_clerk(self, method: Callable[[_Clerk], None]) -> None:
        if self._clerk:
            self._clerk.loop.call_soon_threadsafe(method, self._clerk)

    def _serve(self) -> None:
        atexit.register(self._close)
        while True:
            try:
                asyncio.run(self._hold_lease())
            except LeaseLost:
                pass  # Those who wait ask again, under a new lease.
            except Exception as error:
                for ticket in list(self._waiting.values()):
                    self.refuse(ticket, error)
            with self._lock:
                self._new, self._notes = list(self._waiting.values()), []
                if not self._waiting:
                    self._thread = None
                    atexit.unregister(self._close)
                    return

    async def _hold_lease(self) -> None:
        clerk, store = _Clerk(self, self._store), self._store
        description = {
            "role": "acquire",
            "lease": math.ceil(LEASE_SECONDS * 1000),
            "host": socket.gethostname(),
            "pid": os.getpid(),
        }
        clerk.renewed(clerk.worker, time.monotonic())
        await store.arun(exchanges.join(store, clerk.worker, description, ()))
        keeper = LeaseKeeper(store, LEASE_SECONDS, clerk.renewed)
        keeper.workers.add(clerk.worker)
        loops = clerk.exchange_forever(), clerk.poll_forever(), clerk.listen_for_notices(keeps_time=False)
        try:
            self._clerk = clerk
            async with background(keeper.run(), *loops) as until:
                await until(clerk.is_finished)
        finally:
            with self._lock:
                self._clerk = None
            clerk.renewed(clerk.worker, None)
        clerk.take_notes(self.take_news()[1])
        await store.arun(exchanges.dismiss(store, clerk.worker, clerk.last_words()))

    def _close(self) -> None:
        """At exit, give everything back now rather than a lease from now."""
        thread = self._thread
        if thread and self._pid == os.getpid():
            with self._lock:
                self._waiting.clear()
                self._call_clerk(_Clerk.finish)
            thread.join(2)


class _Clerk(Exchanger):
    """Serves the desk for the length of one lease."""

    def __init__(self, desk: PermitDesk, store: Store) -> None:
        super().__init__(store, random_text(14), LEASE_SECONDS)
        self.is_finished: asyncio.Future[None] = self.loop.create_future()
        self._desk = desk
        self._queue = exchanges.own_queue(self.worker)
        self._asked: dict[str, Ticket] = {}
        self._unanswered: list[Ticket] = []
        self._held: set[str] = set()
        self._declared: set[str] = set()
        self._busy_at = time.monotonic()
        self._safe_until = 0.0
        self._round_trip = math.inf

    def renewed(self, _worker: str, sent_at: float | None) -> None:
        self._safe_until = sent_at + LEASE_SECONDS if sent_at else 0

    def finish(self) -> None:
        if not self.is_finished.done():
            self.is_finished.set_result(None)

    def take_notes(self, notes: list[_Note]) -> None:
        for note in notes:
            if note.ticket_id in self._held or note.ticket_id in self._asked:
                self.reports.append(note.report)
            if note.ends_ticket:
                self._held.discard(note.ticket_id)
                self._asked.pop(note.ticket_id, None)

    async def prepare(self) -> tuple[int, bytes]:
        tickets, notes = self._desk.take_news()
        self.take_notes(notes)
        for ticket in tickets:
            try:
                if ticket.limit not in self._declared:
                    await self.store.arun(controls.declare(self.store, {ticket.limit: ticket.declaration}))
                    self._declared.add(ticket.limit)
            except (RedisUnavailable, RedisRefused) as error:
                self._desk.refuse(ticket, error)  # It alone: other tickets hold slots under this lease.
            else:
                self._ask(ticket)
        if self._asked or self._held or notes:
            self._busy_at = time.monotonic()
        elif time.monotonic() > self._busy_at + _IDLE_SECONDS:
            self.finish()
        return len(self._asked), f"{self._queue} {len(self._asked)}".encode()

    def accept(self, request: Exchange, reply: Reply, sent_at: float) -> None:
        late = time.monotonic() - sent_at
        self._round_trip = min(self._round_trip, late)
        for token, ticket_id in enumerate(reply.claims[::3], reply.first_token):
            if ticket := self._asked.pop(ticket_id.decode(), None):
                self._grant(ticket, token, late)
        if reply.state == b"gap":  # Redis has lost writes, and perhaps these with them.
            for ticket in list(self._asked.values()):
                self._ask_again(ticket)
        elif reply.state == b"ok" and reply.wait_ms != 0 and not self.reports:
            for ticket in self._unanswered:
                resolve(ticket.answered, None)
            self._unanswered.clear()

    def _ask(self, ticket: Ticket) -> None:
        header = Header("acquire", self._queue, gates={ticket.gate: ticket.cost}, permit=True, result_ttl=0)
        self._asked[ticket.id] = ticket
        self._unanswered.append(ticket)
        self.reports.append(report("ask", ticket.id, header.encode()))

    def _ask_again(self, ticket: Ticket) -> None:
        self.report(report("withdraw", ticket.id, unused=True))
        self._ask(ticket)

    def _grant(self, ticket: Ticket, token: int, late: float) -> None:
        redate_after, void_after = lateness(ticket.declaration)
        if ticket.declaration.period and late > void_after + self._round_trip:
            self._ask_again(ticket)
            return
        if ticket.declaration.period and late > redate_after:
            self.report(report("redate", ticket.id))
        self._held.add(ticket.id)
        ticket.safe_until = lambda: self._safe_until
        self._desk.grant(ticket, token)
