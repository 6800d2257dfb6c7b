"""`limit.acquire()`: drawing on a limit from code that is not a job."""

from __future__ import annotations

import time
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple, Self

from rqlimit._current import refuse_deadlock, running
from rqlimit._durations import Duration, describe, seconds
from rqlimit._errors import AcquireTimeout, CostTooHigh, RqlimitError
from rqlimit._flow import Flow, Wait, adrive, drive, send
from rqlimit._ledger import Ledger
from rqlimit._permit_desk import PermitDesk, Ticket
from rqlimit.store import controls

if TYPE_CHECKING:
    from rqlimit._limits import Limit


class _Held(NamedTuple):
    desk: PermitDesk
    ticket: Ticket
    ledger: Ledger


class Permit:
    """One call of `acquire`. Leaving its block gives a Concurrency's slots back; a Rate's cost stays spent."""

    def __init__(self, limit: Limit, gate: str, cost: float, timeout: Duration | None) -> None:
        self._limit = limit
        self._gate = gate
        self._cost = cost
        self._timeout = None if timeout is None else seconds(timeout, "timeout")
        self._held: _Held | None = None
        self.fencing_token = 0

    @property
    def lost(self) -> bool:
        """Whether the process has been cut off from Redis for so long that its slots may be another's."""
        return not self._held or time.monotonic() > self._held.ticket.safe_until()

    def settle(self, actual: float) -> None:
        """Inside the block, replace the estimated cost at a Rate with what the call really cost."""
        if not self._held:
            raise RqlimitError("settle() works only inside the `with` block of its acquire().")
        desk, ticket, ledger = self._held
        if change := ledger.settle(self._limit, self._gate, actual):
            desk.settle(ticket, change)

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
        if self._held:
            raise RqlimitError("This acquire() is already in use. Call acquire() once for each `with`.")
        limit, app = self._limit, self._limit.app
        app.declare(limit)
        refuse_deadlock([self._gate], "acquire()")
        if self._cost > limit.size:
            override = yield from send(app.store, controls.size_of(app.store, self._gate))
            if self._cost > override:
                raise CostTooHigh(
                    f"cost={self._cost} is more than the whole size of {limit!r}, so it never fits."
                )
        began = time.monotonic()
        ticket = Ticket(limit.name, limit.declaration, self._gate, self._cost)
        self._held = _Held(app.permits, ticket, Ledger({self._gate: self._cost}))
        try:
            app.permits.ask(ticket)
            # Even a timeout of 0 gets Redis's first answer.
            yield from _wait(ticket.answered, max(self._timeout or 0, app.store.transport.timeout_seconds))
            left = None if self._timeout is None else began + self._timeout - time.monotonic()
            yield from _wait(ticket.granted, left)
            if not ticket.granted.done():
                why = "had no room" if ticket.answered.done() else "got no answer from Redis"
                raise AcquireTimeout(f"{limit!r} {why} within {describe(self._timeout or 0)}.")
            self.fencing_token = ticket.granted.result()
        except BaseException:
            self._leave(unused=True)
            raise

    def _leave(self, *, unused: bool) -> None:
        held, self._held = self._held, None
        if held:
            held.desk.withdraw(held.ticket, unused=unused)


def _wait(future: Future[int] | Future[None], timeout: float | None) -> Flow[None]:
    if not future.done() and (timeout is None or timeout > 0):
        if job := running.get():
            yield from job.wait([future], timeout, away=False)
        else:
            yield Wait([future], timeout)
