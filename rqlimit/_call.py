"""A call that is ready to be enqueued, its options, and enqueueing many."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar, Unpack

from msgspec.structs import replace

from rqlimit._checks import checked_priority, refuse_unknown
from rqlimit._coalesce import Coalesce, Throttle
from rqlimit._definition import Definition
from rqlimit._delays import RandomDelay
from rqlimit._durations import Duration, milliseconds
from rqlimit._errors import ConfigurationError, InvalidArguments
from rqlimit._flow import Flow, adrive, drive, send
from rqlimit._job import Job
from rqlimit._keys import key_text
from rqlimit.store import submissions
from rqlimit.store.header import LARGEST_INLINE_PAYLOAD, Header
from rqlimit.store.ids import new_id
from rqlimit.store.submissions import MOST_WEIGHT, Merge, Placing, Submission, weight
from rqlimit.store.text import checked_name, group_gate, quote, quote_key

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
_NO_GATES: tuple[dict[str, float], list[str]] = ({}, [])
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST = datetime(2200, 1, 1, tzinfo=UTC)  # In microseconds, later times are no longer exact as scores.


class Options(TypedDict, total=False):
    """The options of `using`. None takes one away."""

    queue: str | None
    priority: int | None
    delay: Duration | RandomDelay | None
    at: datetime | None
    expires: Duration | datetime | None
    job_id: str | None
    unique: bool | str | None
    coalesce: Coalesce | None
    fair_key: object


class Membership(NamedTuple):
    """How a job enters a group."""

    group: str
    is_capped: bool = False
    is_final: bool = False
    driver: str | None = None
    parent: dict[str, str] | None = None


class Template:
    """A task with checked options, and the header that its jobs start from."""

    def __init__(
        self, definition: Definition, options: Options, membership: Membership | None = None
    ) -> None:
        self.definition = definition
        self.options = options
        self.group = membership.group if membership and not membership.is_final else ""
        queue, job_id = options.get("queue"), options.get("job_id")
        self.job_id = None if job_id is None else checked_name(job_id, "job_id")
        self.header = Header(
            quote(definition.name),
            "default" if queue is None else quote(checked_name(queue, "queue")),
            checked_priority(options.get("priority") or 0),
            batch=definition.batch,
            result_ttl=definition.result_ttl,
            failed_ttl=definition.failed_ttl,
        )
        self.placing = Placing(named=job_id is not None)
        self._read_times(options)
        self._read_keys(options)
        if membership:
            self._join(membership)
        self._header_text = self.header.encode()
        self._placing_text = self.placing.encode()

    def using(self, options: Options) -> Template:
        refuse_unknown(options, Options.__annotations__, "using()")
        merged = self.options.copy()
        if "at" in options or "delay" in options:  # Either replaces the other's default.
            merged.update({"at": None, "delay": None})
        merged.update(options)
        return Template(self.definition, merged)

    def submission(self, call: Call[Any]) -> Submission:
        header, placing = self.header, self.placing
        if call.gates:
            header = replace(header, gates={**call.gates, **header.gates} if self.group else call.gates)
        if len(call.payload) > LARGEST_INLINE_PAYLOAD:
            header = replace(header, big=len(call.payload).bit_length())
        if self._fair_key:
            header = replace(header, fair=_fair(self._fair_key(*call.arguments())))
        if trace := self.definition.app.hooks.trace:
            header = replace(header, trace=trace(self.definition, header))
        if call.oversize or self._varies:
            placing = self._placing_for(call)
        return (
            self.job_id or new_id(),
            self._header_text if header is self.header else header.encode(),
            self._placing_text if placing is self.placing else placing.encode(),
            call.payload,
        )

    def _read_times(self, options: Options) -> None:
        delay, at, expires = options.get("delay"), options.get("at"), options.get("expires")
        if at is not None and (delay is not None or options.get("coalesce")):
            raise ConfigurationError("at= cannot go with delay= or coalesce=. Give one of them.")
        self._random_delay = delay if isinstance(delay, RandomDelay) else None
        if delay is not None and not isinstance(delay, RandomDelay):
            self.placing.delay = milliseconds(delay, "delay") or None
        if at is not None:
            self.placing.at = _micros(at, "at")
        if isinstance(expires, datetime):
            self.placing.expires = {"at": _micros(expires, "expires")}
        elif expires is not None:
            self.placing.expires = {"after": milliseconds(expires, "expires", at_least=0.001)}

    def _read_keys(self, options: Options) -> None:
        getter = self.definition.signature.getter
        fair_key, unique, coalesce = options.get("fair_key"), options.get("unique"), options.get("coalesce")
        self._fair_key = getter(fair_key, "fair_key") if callable(fair_key) else None
        if isinstance(fair_key, ArgumentName):
            self._fair_key = getter(fair_key, "fair_key")
        elif fair_key is not None and not self._fair_key:
            self.header.fair = _fair(fair_key)
        if not isinstance(unique, bool | str | None):
            raise ConfigurationError(f"unique={unique!r} must be True, or text to use as the key.")
        if isinstance(unique, str):
            self.placing.unique = f"{self.header.task}={quote_key(unique)}"
        if not isinstance(coalesce, Coalesce | None):
            raise ConfigurationError(f"coalesce={coalesce!r} must be a Debounce, Throttle, Audit or Sample.")
        if isinstance(coalesce, Throttle) and self.header.result_ttl:
            self.header.result_ttl += coalesce.period_ms  # Callers are given this job for the whole period.
        self._is_digested = unique is True
        self._merge_key = getter(coalesce.key, "key") if coalesce and coalesce.key is not None else None
        self._varies = bool(self._is_digested or coalesce or self._random_delay)

    def _join(self, membership: Membership) -> None:
        self.placing.parent = membership.parent
        if membership.is_final:
            if self.placing.delay or self.placing.at or self._random_delay or self.options.get("coalesce"):
                raise ConfigurationError(
                    "A group's final job runs at its close: no delay=, at= or coalesce=."
                )
            self.header.after = quote(membership.group)
            return
        self.header.group, self.header.capped = quote(membership.group), membership.is_capped
        self.header.gates = {group_gate(membership.group): 1}
        if membership.driver and not (self.job_id or self.placing.unique or self._is_digested):
            self.placing.driver = membership.driver
            self._is_digested = self._varies = True

    def _placing_for(self, call: Call[Any]) -> Placing:
        placing = replace(self.placing, oversize=call.oversize or None)
        if self._random_delay:
            placing.delay = math.ceil(self._random_delay.sample() * 1000)
        if self._is_digested:
            placing.unique = f"{self.header.task}#{self.definition.signature.digest(*call.arguments())}"
        if mode := self.options.get("coalesce"):
            key = quote_key(key_text(self._merge_key(*call.arguments()))) if self._merge_key else ""
            scope = f"{self.header.group}|{self.header.task}|{mode.kind}|{key}"
            placing.merge = Merge(mode.kind, scope, mode.period_ms, mode.max_wait_ms)
        return placing


class ArgumentName(str):
    """A fair_key that names an argument, rather than being the key itself."""


class Call(Generic[R_co]):
    """A task with its arguments, checked and packed, as `prepare` gives it. Each enqueue makes a new job."""

    __slots__ = ("gates", "oversize", "payload", "template")

    def __init__(self, template: Template, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        definition = template.definition
        self.template = template
        self.payload = definition.signature.pack_call(args, kwargs, definition.app.max_bytes)
        self.gates, self.oversize = definition.gates(args, kwargs) if definition.tolls else _NO_GATES

    def using(self, **options: Unpack[Options]) -> Call[R_co]:
        call: Call[R_co] = Call.__new__(Call)
        for name in Call.__slots__:
            setattr(call, name, getattr(self, name))
        call.template = self.template.using(options)
        return call

    def arguments(self) -> tuple[Sequence[Any], dict[str, Any]]:
        """As they were when it was prepared. The caller may have changed its own objects since."""
        return self.template.definition.signature.unpack_call(self.payload)

    def enqueue(self) -> Job[R_co]:
        template = self.template
        definition = template.definition
        job_id = definition.app.producer.submit(template.submission(self))
        return Job(job_id, definition.app, definition, template.group)

    async def aenqueue(self) -> Job[R_co]:
        template = self.template
        definition = template.definition
        job_id = await definition.app.producer.asubmit(template.submission(self))
        return Job(job_id, definition.app, definition, template.group)

    def __repr__(self) -> str:
        return f"<Call of {self.template.definition.name}>"


def enqueue_many(calls: Iterable[Call[R]]) -> list[Job[R]]:
    """Enqueue calls in chunks, and return their jobs in order.

    If anything raises, the calls before it are enqueued, and the error has their jobs as `enqueued`.
    """
    return drive(submit_all(calls))


async def aenqueue_many(calls: Iterable[Call[R]]) -> list[Job[R]]:
    return await adrive(submit_all(calls))


def submit_all(
    calls: Iterable[Call[R]], adapt: Callable[[Call[Any]], Template] | None = None
) -> Flow[list[Job[R]]]:
    enqueued: list[Job[R]] = []
    jobs: list[Job[R]] = []
    chunk: list[Submission] = []
    total, header = 0, b""
    try:
        try:
            for call in calls:
                if type(call) is not Call:
                    raise InvalidArguments(
                        f"enqueue_many takes calls made by task.prepare(...), not {call!r:.80}."
                    )
                template = adapt(call) if adapt else call.template
                definition = template.definition
                if total >= MOST_WEIGHT or (jobs and definition.app is not jobs[0].app):
                    yield from _submit_chunk(chunk, jobs, enqueued)
                    total = 0
                submission = template.submission(call)
                chunk.append(submission)
                jobs.append(Job(submission[0], definition.app, definition, template.group))
                # Only Redis knows whether an operator has made room for it, and later calls must not pass it.
                total += MOST_WEIGHT if call.oversize else weight(submission, header)
                header = submission[1]
        except Exception:
            yield from _submit_chunk(chunk, jobs, enqueued)
            raise
        yield from _submit_chunk(chunk, jobs, enqueued)
    except Exception as error:
        with contextlib.suppress(AttributeError):
            error.enqueued = enqueued  # type: ignore[attr-defined]
        error.add_note(f"{len(enqueued)} jobs were enqueued before this error. They are in its `enqueued`.")
        raise
    return enqueued


def _submit_chunk(chunk: list[Submission], jobs: list[Job[R]], enqueued: list[Job[R]]) -> Flow[None]:
    """Moves `jobs` to `enqueued`, and empties both it and `chunk` whatever happens."""
    sent, handles = chunk[:], jobs[:]
    del chunk[:], jobs[:]
    if not sent:
        return
    store = handles[0].app.store
    verdicts = yield from send(store, submissions.enqueue(store, sent))
    if not verdicts:
        enqueued += handles
        return
    for job in handles:
        if isinstance(verdict := verdicts.get(job.id, job.id), str):
            job.id = verdict
            enqueued.append(job)
    for verdict in verdicts.values():
        if not isinstance(verdict, str):
            raise verdict


def _fair(key: object) -> str:
    return "=" + quote_key(key_text(key))


def _micros(moment: datetime, what: str) -> int:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise ConfigurationError(
            f"{what}={moment!r} must be a datetime with a time zone, such as datetime.now(UTC)."
        )
    if not _EPOCH <= moment < _LATEST:
        raise ConfigurationError(f"{what}={moment} must be between the years 1970 and {_LATEST.year}.")
    return (moment - _EPOCH) // timedelta(microseconds=1)
