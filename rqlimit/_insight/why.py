"""Why a job is not running."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime

from rqlimit._errors import JobNotFound
from rqlimit._info import JobStatus, status_of
from rqlimit._insight.attention import UNDECLARED_REMEDY
from rqlimit._insight.jobs import summary
from rqlimit._insight.model import JobSummary, Reason, Why
from rqlimit._insight.status import live_workers, pause_of
from rqlimit._insight.wording import (
    amount,
    backing_off,
    command,
    counted,
    key_to_type,
    limit_name,
    paused_by,
    relative,
    set_to_zero,
    span,
    when,
    worker_command,
)
from rqlimit.store import listings, results, survey
from rqlimit.store.header import FAILED, SUCCEEDED, Header, Outcome, read_error
from rqlimit.store.listings import Row
from rqlimit.store.request import Operation
from rqlimit.store.store import Store
from rqlimit.store.survey import Clock, GateState, Position
from rqlimit.store.text import split_gate, unquote

_HOLDERS_SHOWN, _MOST_SEARCHED = 5, 20_000
_NEEDS_A_PERSON = ("no-worker", "unknown-task", "queue-paused", "no-size", "limit-paused", "too-costly")
_HAS_NO_KNOWN_END = (*_NEEDS_A_PERSON, "group-close", "limit-full", "queue-full")


def explain(store: Store, job_id: str, group: str = "") -> Operation[Why]:
    """Raises JobNotFound."""
    standing = yield from results.inspect(store, job_id, group)
    if standing and standing.outcome and standing.outcome.code != SUCCEEDED:
        standing = yield from results.inspect(store, job_id, group, full=True)
    if not standing:
        raise JobNotFound(job_id)
    status = status_of(standing.status, standing.outcome)
    clock = yield from survey.clock(store)
    if outcome := standing.outcome:
        reason = _ending(store, job_id, outcome, clock)
        return Why(job_id, status, outcome.task, outcome.queue, [reason], command=reason.command)

    header = standing.header or Header("unknown")
    inquiry = _Inquiry(store, job_id, header, (yield from survey.position(store, job_id)), clock)
    if status == JobStatus.RUNNING:
        yield from inquiry.of_run()
    else:
        due = None if standing.run_at_micros is None else standing.run_at_micros / 1000 + clock.offset
        yield from inquiry.of_wait(status, due)
    reasons = sorted(inquiry.reasons, key=_precedence)
    is_stuck = any(reason.kind in _HAS_NO_KNOWN_END and not reason.until for reason in reasons)
    start = None if is_stuck else max(filter(None, (reason.until for reason in reasons)), default=None)
    remedy = next(filter(None, (reason.command for reason in reasons)), None)
    return Why(job_id, status, inquiry.task, inquiry.queue, reasons, inquiry.position.ahead, start, remedy)


def _precedence(reason: Reason) -> tuple[bool, bool, float]:
    """What holds the job up longest comes first, since its command is the one to suggest."""
    ends = reason.until.timestamp() if reason.until else 0
    return reason.kind not in _NEEDS_A_PERSON, reason.kind not in _HAS_NO_KNOWN_END, -ends


def _ending(store: Store, job_id: str, outcome: Outcome, clock: Clock) -> Reason:
    ended = relative(clock.moment(outcome.finished_ms), clock.moment(clock.now))
    if outcome.code == SUCCEEDED:
        return Reason("succeeded", f"It succeeded {ended}.")
    if outcome.code != FAILED:
        cause = outcome.body.decode() or "no reason was given"
        return Reason("cancelled", f"It was cancelled {ended}: {cause}.")
    error = read_error(outcome.body)
    message = f"It failed {ended}, on attempt {outcome.attempt}: {error.type_name}: {error.message:.500}"
    return Reason("failed", message, command(store.namespace, "job retry", job_id))


def _is_group(gate: str) -> bool:
    return gate[0] == "~"


def _key_to_type(gate: str) -> str | None:
    return key_to_type(split_gate(gate)[1], is_shortened="#" in gate)


class _Inquiry:
    """Collects the reasons for one job that has not ended."""

    def __init__(self, store: Store, job_id: str, header: Header, position: Position, clock: Clock) -> None:
        self.store = store
        self.job_id = job_id
        self.header = header
        self.position = position
        self.clock = clock
        self.task, self.queue = unquote(header.task), unquote(header.queue)
        self.now = clock.moment(clock.now)
        self.command = functools.partial(command, store.namespace)
        self.start_a_worker = worker_command(store.namespace, self.queue)
        self.reasons: list[Reason] = []

    def of_run(self) -> Operation[None]:
        position = self.position
        worker = (yield from survey.workers(self.store, 0)).get(position.worker or "")
        if not worker:
            return self._add("running", "It was running a moment ago. Ask again.")
        ran = span((self.clock.now - position.since) / 1000)
        self._add("running", f"It has run for {ran}, in process {worker.pid} on {worker.host}.")
        if position.away:
            self._add("waiting-inside", "Its function is waiting for other jobs, or to get its slot back.")
        if position.stopping:
            self._add("stopping", "It was cancelled, and keeps its slots until its function stops.")
        if worker.ends <= self.clock.now:
            message = "That worker's lease has run out. The job runs again once another worker takes it back."
            self._add("lease-lost", message, self.start_a_worker)
        return None

    def of_wait(self, status: JobStatus, due: float | None) -> Operation[None]:
        header, position, is_due = self.header, self.position, status == JobStatus.QUEUED
        if header.after:
            self._add("group-close", f"It runs when every job of group {unquote(header.after)!r} has ended.")
        elif due and not is_due:
            until = self.clock.moment(due)
            what = f"Attempt {header.attempt + 1}" if header.attempt else "It"
            self._add("scheduled", f"{what} is scheduled for {when(until, self.now)}.", until=until)
        if header.batch and position.leaves_at and position.leaves_at > self.clock.now:
            message = f"Its batch has {position.length} of {header.batch.size} items, and waits for more."
            self._add("batch", message, until=self.clock.moment(position.leaves_at))

        states = yield from survey.gates(self.store, sorted(header.gates.keys() - position.kept.keys()))
        for gate, state in states.items():
            reasons = list(self._shut(gate, state))
            if is_due and state.size and not any(reason.kind == "too-costly" for reason in reasons):
                if state.interval:
                    reasons += self._paced(gate, state)
                else:
                    reasons += yield from self._full(gate, state)
            limit, key = (None, None) if _is_group(gate) else split_gate(gate)
            self.reasons += (replace(reason, limit=limit, key=key) for reason in reasons)
        yield from self._of_queue(is_due=is_due)
        if not self.reasons:
            self._add("turn", "Nothing blocks it. It starts when its turn comes.", self._promotion())

    def _of_queue(self, *, is_due: bool) -> Operation[None]:
        name = self.queue
        state = (yield from survey.queues(self.store, [name]))[name]
        workers = live_workers((yield from survey.workers(self.store, 0)), self.clock)
        workers = [worker for worker in workers if name in worker.queues]
        if pause := pause_of(state.paused, self.clock):
            message = paused_by(f"Queue {name!r}", pause, self.now)
            self._add("queue-paused", message, self.command("queue resume", name))
        # A missing worker goes first, since starting one may also give a limit its size.
        if not workers:
            message = f"No live worker serves queue {name!r}."
            self.reasons.insert(0, Reason("no-worker", message, self.start_a_worker))
        elif not (yield from survey.anyone_knows(self.store, [worker.id for worker in workers], self.task)):
            message = f"No live worker of queue {name!r} knows the task {self.task!r}."
            message += " Start one that imports it."
            self.reasons.insert(0, Reason("unknown-task", message, self.start_a_worker))
        elif is_due and state.size and state.slots >= state.size:
            message = f"Queue {name!r} is full: {state.slots:,} of {state.size:,} slots taken."
            holders = yield from self._holders(
                lambda header: header.queue == self.header.queue and not header.away
            )
            widen = self.command("queue set", name, concurrency=state.slots + self._ahead + 1)
            self.reasons.append(Reason("queue-full", message, widen, holders=holders))
        elif is_due and all(worker.running >= worker.concurrency for worker in workers):
            self._add("workers-busy", f"Every worker of queue {name!r} is busy.", self.start_a_worker)

    def _shut(self, gate: str, state: GateState) -> Iterator[Reason]:
        """What keeps a gate from admitting this job however long it waits, or until a set time."""
        limit, key = split_gate(gate)
        if _is_group(gate):
            if state.size == 0:
                yield Reason("group-cancelled", f"Its group {limit[1:]!r} is being cancelled.")
            return
        subject, typed = limit_name(limit, key), _key_to_type(gate)
        if state.size is None:
            message = f"Limit {limit!r} has no size yet. {UNDECLARED_REMEDY}"
            yield Reason("no-size", message, self.start_a_worker)
        for paused, part, option in ((state.limit_paused, None, None), (state.paused, key, typed)):
            if pause := pause_of(paused, self.clock):
                message = paused_by(limit_name(limit, part), pause, self.now)
                resume = self.command("limit resume", limit, key=option)
                yield Reason("limit-paused", message, resume, until=pause.until)
        if state.retry_at > self.clock.now:
            until = self.clock.moment(state.retry_at)
            yield Reason("backoff", backing_off(subject, until, self.now), until=until)
        own, first = self.header.gates[gate], self.position.head_costs.get(gate, 0)
        if state.size == 0:
            reset = self.command("limit reset", limit, key=None if state.override is None else typed)
            yield Reason("limit-paused", set_to_zero(subject), reset)
        elif state.size and max(own, first) > state.size:
            who = "this job" if own >= first else f"job {self.position.head}, which is ahead of it,"
            message = f"{subject} has a size of {state.size:,}, and {who} costs {amount(max(own, first))}."
            yield Reason("too-costly", message, self._resize(gate, max(own, first)))

    def _full(self, gate: str, state: GateState) -> Operation[list[Reason]]:
        limit, key = split_gate(gate)
        subject = f"Its group {limit[1:]!r}" if _is_group(gate) else limit_name(limit, key)
        cost, size = self.header.gates[gate], state.size or 0
        if state.used + cost <= size:
            is_reserved = state.held_for not in (None, self.position.head, self.job_id)
            message = f"{subject} is keeping room for job {state.held_for}, which came first."
            return [Reason("limit-reserved", message)] if is_reserved else []
        is_ordered = bool(state.declared and state.declared.ordered)
        holders = yield from self._holders(lambda header: gate in header.gates, between_runs=is_ordered)
        message = f"{subject} is full: {amount(state.used)} of {size:,} slots taken"
        message += f", {counted(state.queued, 'job')} waiting."
        if is_ordered:  # More room would break the order.
            remedy = self.command("why", holders[0].id) if holders else None
        else:
            remedy = None if _is_group(gate) else self._resize(gate, state.used + cost * (self._ahead + 1))
        return [Reason("limit-full", message, remedy, holders=holders)]

    def _paced(self, gate: str, state: GateState) -> list[Reason]:
        """The estimate takes other jobs to cost the same as this one, and the lanes to take turns."""
        assert state.declared and state.declared.period and state.size
        cost, now = self.header.gates[gate], self.clock.now
        others = min(state.queued - self.position.length, (state.lanes - 1) * (self._ahead + 1))
        ahead = self._ahead + max(0, others)
        pauses = [paused.ends or 0 for paused in (state.paused, state.limit_paused) if paused]
        opens = max(now, state.retry_at, state.first_at, *pauses)
        burst = max(0, min(state.declared.burst or 0, state.allowed) - cost)
        paced = max(opens, state.tat) + (ahead * cost - burst) * state.interval
        over_window = state.used + (ahead + 1) * cost - state.allowed
        start = max(paced, now + min(over_window, cost) * state.interval)
        if start <= now:
            return []
        period = span(state.declared.period / 1000)
        message = f"{limit_name(*split_gate(gate))} admits {state.size:,} per {period}"
        if state.allowed < state.size:
            message += f" (slowed to {state.allowed:,.0f} after refusals)"
        message += f": {amount(state.used)} used, {counted(state.queued, 'job')} waiting."
        return [Reason("rate", message, self._resize(gate, 2 * state.size), until=self.clock.moment(start))]

    def _holders(
        self, holds: Callable[[Header], bool], *, between_runs: bool = False
    ) -> Operation[list[JobSummary]]:
        found: list[Row] = []
        searched = 0

        def visit(rows: list[Row]) -> bool:
            nonlocal searched
            searched += len(rows)
            found.extend(row for row in rows if holds(row.header) and (row.worker or row.header.ran))
            return len(found) < _HOLDERS_SHOWN and searched < _MOST_SEARCHED

        yield from listings.running(self.store, visit)
        if between_runs and not found:
            yield from listings.scheduled(self.store, self.clock, visit)
        return [summary(row, self.clock) for row in found[:_HOLDERS_SHOWN]]

    @property
    def _ahead(self) -> int:
        return self.position.ahead or 0

    def _resize(self, gate: str, size: float) -> str:
        limit, _ = split_gate(gate)
        return self.command("limit set", limit, math.ceil(size), key=_key_to_type(gate))

    def _promotion(self) -> str | None:
        priority = self.header.priority
        return self.command("job priority", self.job_id, priority + 1) if priority < 100 else None

    def _add(self, kind: str, message: str, remedy: str | None = None, until: datetime | None = None) -> None:
        self.reasons.append(Reason(kind, message, remedy, until=until))
