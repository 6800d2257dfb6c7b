"""One run of a job: calling its function, and deciding what to report."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import math
import time
from collections.abc import Awaitable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from rqlimit._app import App
from rqlimit._call import Membership
from rqlimit._current import CurrentJob, running
from rqlimit._definition import Definition
from rqlimit._errors import JobCancelled, RqlimitError
from rqlimit._flow import Flow, Wait, resolve
from rqlimit._group import Group
from rqlimit._ledger import Ledger
from rqlimit._limits import Limit, Rate
from rqlimit.runtime import verdicts
from rqlimit.runtime.logs import log, logged_job_id
from rqlimit.runtime.profile import Profile
from rqlimit.runtime.verdicts import Stop
from rqlimit.store.exchanges import Report, report
from rqlimit.store.text import quote, unquote


class Grant(NamedTuple):
    """When an exchange granted its claims."""

    now_ms: int
    offset_ms: int
    sent_at: float
    lead_ms: int = 0
    """How long after that its rates count it from."""

    def clock_ms(self) -> float:
        """The namespace's clock now. This machine's own may be wrong."""
        return self.now_ms + (time.monotonic() - self.sent_at) * 1000


class Owner(Protocol):
    """What runs a job. Any thread may call these."""

    app: App
    worker: str
    round_trip: float
    is_debugging: bool

    def post(self, report: Report) -> None: ...

    def leave(self, run: Run) -> None:
        """The run begins to wait for other jobs."""

    def come_back(self, run: Run) -> Future[None]:
        """That wait is over. The future is done when the run may go on."""

    def block_on(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Await something from the thread of a plain function."""


class Run(CurrentJob):
    # Most runs never change these, and making a run is on the hot path.
    ending: bytes | Report | None = None
    """The packed result, or what else to report."""
    stop: Stop | None = None
    task: asyncio.Task[Any] | None = None
    """What to cancel to stop it, while it awaits."""
    items: Sequence[Run] = ()
    """In a batch, all of its jobs. This is the first, and stands for them."""
    deadline: float | None = None
    has_returned = False
    was_told_to_stop = False
    _sleepers: frozenset[Future[None]] = frozenset()
    _ledger: Ledger | None = None
    _group: Group | None = None

    def __init__(
        self,
        owner: Owner,
        job_id: str,
        profile: Profile,
        payload: bytes,
        token: int,
        grant: Grant,
        place: bytes,
    ) -> None:
        self.owner = owner
        self.job_id = job_id
        self.profile = profile
        self.payload = payload
        self.fencing_token = token
        self.grant = grant
        self.place = place

    def __repr__(self) -> str:
        return f"<Run of job {self.job_id}, attempt {self.attempt}>"

    @property
    def app(self) -> App:
        return self.owner.app

    @property
    def task_name(self) -> str:
        return self.profile.task_name

    @property
    def definition(self) -> Definition:
        assert self.profile.definition, "a job of an unknown task is handed back, not run"
        return self.profile.definition

    @property
    def attempt(self) -> int:
        return self.profile.header.attempt + 1

    @property
    def cancelled(self) -> bool:
        if self.stop:
            self.was_told_to_stop = True
        return self.stop is not None

    @property
    def group(self) -> Group:
        header = self.profile.header
        if not header.group:
            raise RqlimitError(f"Job {self.job_id} is not in a group. Enqueue it through rqlimit.group().")
        if not self._group:
            parent = {"worker": self.owner.worker, "job": self.job_id}
            self._group = Group(self.app, Membership(unquote(header.group), header.capped, parent=parent))
        return self._group

    def _send_update(self, packed: bytes) -> None:
        for item in self.items or (self,):
            self.owner.post(report("update", item.job_id, packed))

    def settle(self, limit: Rate, actual: float) -> None:
        gates = self.gates_of(limit)
        if len(gates) != 1:
            raise RqlimitError(
                f"settle() needs a limit that {self.task_name} has once. {limit!r} is not one."
            )
        if not self._ledger:
            self._ledger = Ledger(self._costs())
        if change := self._ledger.settle(limit, gates[0], actual):
            self.owner.post(report("settle", self.job_id, gate=gates[0], change=change))

    def gates_of(self, limit: Limit) -> list[str]:
        name = quote(getattr(limit, "limit", limit).name)  # Or it came with its `.by` or `.costing`.
        return [gate for gate in self.profile.header.gates if gate.partition("=")[0] == name]

    def held_gates(self) -> frozenset[str]:
        return frozenset() if self.has_returned else self.profile.held_gates

    def wait(self, futures: Sequence[Future[Any]], seconds: float | None, *, away: bool) -> Flow[None]:
        if self.has_returned:  # A task that the job left behind, or one of its hooks.
            yield Wait(futures, seconds)
            return
        stopped: Future[None] = Future()
        self._sleepers |= {stopped}
        try:
            if not self.stop:
                yield _NotOnTheLoop(self)
                yield from self._wait(futures, stopped, seconds, away=away and not self.items)
        finally:
            self._sleepers -= {stopped}
        if self.cancelled:
            raise JobCancelled(self.job_id, "it was told to stop while it waited")

    def interrupt(self, stop: Stop) -> None:
        """Ask the function to stop. Call this on the worker's loop."""
        self.stop = stop
        if self.task and not self.has_returned:
            self.was_told_to_stop = True
            self.task.cancel()
        for sleeper in self._sleepers:
            resolve(sleeper, None)

    def release(self, *, unused: bool = False) -> None:
        """End by handing the jobs back, which uses no attempt. If `unused`, their rates are refunded."""
        for item in self.items or (self,):
            item.ending = report("release", item.job_id, unused=unused)

    async def execute(self) -> None:
        """Call the function and set `ending`. For a plain function this never suspends. It raises nothing."""
        profile = self.profile
        definition = profile.definition
        assert definition
        if (self.stop or profile.lateness) and not self._may_start():
            return
        running.set(self)
        logged_job_id.set(self.job_id)
        hooks = definition.app.hooks.job
        try:
            if hooks or definition.yields or self.items:
                value = await self._call_in_full()
            else:
                args, kwargs = definition.signature.unpack_call(self.payload)
                value = definition.function(*args, **kwargs)
                if definition.is_async:
                    value = await value
                elif value is not None and inspect.isawaitable(value):
                    value = await self._awaited(value)
            self.has_returned = True
            if self.deadline and not self.stop and time.monotonic() > self.deadline:
                self.stop = Stop.TIMEOUT  # It kept the loop from telling it so.
            if not (hooks or self.stop or self.items or self.owner.is_debugging):
                self.ending = definition.signature.pack_result(value, definition.app.max_bytes)
                return
        except BaseException as error:
            self.has_returned = True
            await verdicts.conclude(self, None, error)
        else:
            await verdicts.conclude(self, value, None)

    async def call_hooks(self, event: str, *arguments: Any) -> None:
        for hook in self.app.hooks.job.get(event, ()):
            with _logging_errors(hook):
                if inspect.isawaitable(result := hook(self, *arguments)):
                    await self._awaited(result)

    def _may_start(self) -> bool:
        if not self.stop:
            redate_after, void_after = self.profile.lateness
            late = time.monotonic() - self.grant.sent_at
            if late <= void_after + self.owner.round_trip:
                if late > redate_after + self.grant.lead_ms / 1000:
                    self.owner.post(report("redate", self.job_id))
                return True
        self.has_returned = True
        self.release(unused=True)
        return False

    async def _call_in_full(self) -> Any:
        await self.call_hooks("before")
        entered, error = [], None
        for hook in self.app.hooks.job.get("around", ()):
            with _logging_errors(hook):
                manager = hook(self)
                manager.__enter__()
                entered.append(manager)
        try:
            return await self._call()
        except BaseException as raised:
            error = raised
            raise
        finally:
            for manager in reversed(entered):
                with _logging_errors(manager):
                    manager.__exit__(error and type(error), error, error and error.__traceback__)

    async def _call(self) -> Any:
        definition = self.definition
        unpack = definition.signature.unpack_call
        if self.items:
            calls = [unpack(item.payload) for item in self.items]
            value = definition.function([args[0] if args else kwargs["item"] for args, kwargs in calls])
        else:
            args, kwargs = unpack(self.payload)
            value = definition.function(*args, **kwargs)
        if inspect.isasyncgen(value):
            value = self._stream(value)
        elif definition.yields and inspect.isgenerator(value):
            with contextlib.closing(value) as generator:
                try:
                    while not self.cancelled:
                        self.progress(next(generator))
                except StopIteration as end:
                    return end.value
        return await self._awaited(value) if inspect.isawaitable(value) else value

    async def _stream(self, values: Any) -> None:
        async with contextlib.aclosing(values):
            async for value in values:
                self.progress(value)

    async def _awaited(self, awaitable: Awaitable[Any]) -> Any:
        if asyncio._get_running_loop():
            return await awaitable

        outcome: Future[Any] = Future()

        async def on_the_loop() -> None:
            self.task = asyncio.current_task()
            if self.stop:  # It came when there was no task to cancel.
                self.interrupt(self.stop)
            try:
                outcome.set_result(await awaitable)
            except BaseException as error:  # Out of a Task, SystemExit would stop the loop.
                outcome.set_exception(error)
            finally:
                self.task = None

        self.owner.block_on(on_the_loop())
        return outcome.result()

    def _wait(
        self, futures: Sequence[Future[Any]], stopped: Future[None], seconds: float | None, *, away: bool
    ) -> Flow[None]:
        if away:
            self.owner.leave(self)
        try:
            yield Wait([*futures, stopped], seconds)
        finally:
            back = away and self.owner.come_back(self)
            if back and not self.stop:
                yield Wait([back, stopped])

    def _costs(self) -> dict[str, float]:
        costs, batch = self.profile.header.gates, self.profile.header.batch
        summed = [gate for gate in costs if batch and gate.partition("=")[0] in batch.summed]
        totals = {gate: math.fsum(item.profile.header.gates[gate] for item in self.items) for gate in summed}
        return {**costs, **totals}


class _NotOnTheLoop:
    """A step that refuses a blocking wait in a coroutine task, whose loop is needed to end that wait."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def run(self) -> None:
        if self._run.definition.is_async and asyncio._get_running_loop():
            raise RqlimitError(
                f"{self._run.task_name} is a coroutine, and a blocking wait would stop its whole worker. "
                "Use the async form: aresult(), `async with`, `async for`."
            )

    async def arun(self) -> None:
        pass


@contextlib.contextmanager
def _logging_errors(hook: object) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit, KeyboardInterrupt):
        log.exception("job hook failed", hook=getattr(hook, "__qualname__", repr(hook)))
