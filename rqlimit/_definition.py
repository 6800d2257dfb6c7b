"""What `@task` declares: everything about a task that does not vary between its jobs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from rqlimit._checks import whole_number
from rqlimit._durations import Duration, milliseconds, seconds
from rqlimit._errors import ConfigurationError, InvalidArguments
from rqlimit._keys import key_text
from rqlimit._ledger import checked_cost
from rqlimit._limits import Concurrency, FromArguments, Limit, LimitUse, Rate
from rqlimit._names import importable_module
from rqlimit._retry import Retry
from rqlimit._schedule import schedule_of
from rqlimit._signature import Getter, Signature
from rqlimit.store.header import DEFAULT_RESULT_TTL_MS, Batching
from rqlimit.store.text import checked_name, quote, quote_key

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

    from rqlimit._app import App

MOST_LIMITS = 16
LARGEST_BATCH = 1000


class Settings(TypedDict, total=False):
    name: str
    limits: Iterable[Limit | LimitUse] | Limit | LimitUse
    concurrency: int
    rate: str
    key: FromArguments
    retry: int | Retry
    timeout: Duration
    executor: Literal["thread", "process"]
    result_ttl: Duration
    failed_ttl: Duration
    every: Duration | None
    cron: str | None
    timezone: str | ZoneInfo | None
    overlap: bool


@dataclass(frozen=True, slots=True)
class Toll:
    """How a call's arguments give its gate and cost at one limit."""

    limit: Limit
    gate: str
    """The whole gate, or its start if there is a key."""
    key: Getter | None
    cost: float | Getter


class Definition:
    """A task's function and settings, checked. With `batch`, a size and a wait, it is a batch task."""

    def __init__(
        self,
        app: App,
        function: Callable[..., Any],
        settings: Settings,
        batch: tuple[int, Duration] | None = None,
    ) -> None:
        if not callable(function) or not (settings.get("name") or hasattr(function, "__qualname__")):
            raise ConfigurationError(f"@task goes on a function, not {function!r}. Give options by keyword.")
        self.app = app
        self.function = function
        self.module = importable_module(function.__module__)
        default_name = f"{self.module}.{getattr(function, '__qualname__', '')}"
        self.is_importable = self.module != "__main__" and "<locals>" not in default_name
        self.name = checked_name(settings.get("name") or default_name, "A task's name")
        self.signature = (Signature.of_items if batch else Signature)(function, self.name)
        # A decorator's wrapper may be a plain function that returns the generator of the one it wraps.
        layers = (function, inspect.unwrap(function))
        self.yields = any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in layers)
        self.is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)

        retry = settings.get("retry")
        self.retry = retry if isinstance(retry, Retry | None) else Retry(retry)
        timeout = settings.get("timeout")
        self.timeout = None if timeout is None else seconds(timeout, "timeout", at_least=0.001)
        self.executor = settings.get("executor", "thread")
        if self.executor not in ("thread", "process"):
            raise ConfigurationError(f'executor={self.executor!r} must be "thread" or "process".')
        if self.executor == "process" and not self.is_importable:
            raise ConfigurationError(
                f'executor="process" needs to import {self.name}. Define it at the top level of a file.'
            )
        result_ttl, failed_ttl = settings.get("result_ttl"), settings.get("failed_ttl")
        self.result_ttl = (
            DEFAULT_RESULT_TTL_MS if result_ttl is None else milliseconds(result_ttl, "result_ttl")
        )
        self.failed_ttl = None if failed_ttl is None else milliseconds(failed_ttl, "failed_ttl")
        self.settings = settings

        uses = self._uses(settings)
        self.tolls = [self._toll(use) for use in uses]
        self.batch = self._batching(*batch, uses) if batch else None
        self.schedule = schedule_of(settings)
        self.must_not_overlap = bool(self.schedule) and not settings.get("overlap")
        if self.schedule:
            self._refuse_arguments()

    def gates(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, float], list[str]]:
        """A call's cost at each of its gates, and the gates where that is above the declared size."""
        gates: dict[str, float] = {}
        oversize = []
        for toll in self.tolls:
            gate, cost = toll.gate, toll.cost
            if toll.key:
                gate += quote_key(key_text(toll.key(args, kwargs)))
            if callable(cost):
                cost = checked_cost(cost(args, kwargs), toll.limit.name)
            # Two uses of one limit can meet at one key, as in a transfer from an account to itself.
            if gate not in gates or cost > gates[gate]:
                gates[gate] = cost
            if cost > toll.limit.declaration.size:
                oversize.append(gate)
        return gates, oversize

    def _refuse_arguments(self) -> None:
        try:
            self.signature.pack_call((), {})
        except InvalidArguments:
            raise ConfigurationError(
                f"A schedule calls {self.signature} with no arguments. Give its parameters defaults, "
                "or schedule another task that enqueues this one."
            ) from None

    def _uses(self, settings: Settings) -> list[LimitUse]:
        limits = settings.get("limits") or ()
        given = list(limits) if isinstance(limits, Iterable) and not isinstance(limits, str) else [limits]
        for each in given:
            if not isinstance(each, Limit | LimitUse):
                raise ConfigurationError(f"limits= takes Concurrency and Rate objects, not {each!r}.")
        own: list[Limit] = []
        if (concurrency := settings.get("concurrency")) is not None:
            own.append(Concurrency(f"{self.name}:concurrency", whole_number(concurrency, "concurrency", 1)))
        if (rate := settings.get("rate")) is not None:
            own.append(Rate.parse(f"{self.name}:rate", rate))
        key = settings.get("key")
        if key is not None:
            self.signature.getter(key, "key")
            if not own:
                raise ConfigurationError("key= goes with concurrency= or rate=. On limits=, use .by(...).")
        if len(given) + len(own) > MOST_LIMITS:
            raise ConfigurationError(f"{self.name} has more than {MOST_LIMITS} limits.")
        uses = [each if isinstance(each, LimitUse) else LimitUse(each) for each in given]
        return uses + [LimitUse(limit, key) for limit in own]

    def _toll(self, use: LimitUse) -> Toll:
        cost = 1 if use.cost is None else use.cost
        return Toll(
            use.limit,
            quote(use.limit.name) + ("" if use.key is None else "="),
            None if use.key is None else self.signature.getter(use.key, "by"),
            cost if isinstance(cost, int | float) else self.signature.getter(cost, "costing"),
        )

    def _batching(self, size: int, wait: Duration, uses: list[LimitUse]) -> Batching:
        if self.yields or any(use.limit.declaration.ordered for use in uses):
            raise ConfigurationError(
                f"The batch task {self.name} cannot be a generator or have ordered limits."
            )
        summed = {quote(use.limit.name): True for use in uses if use.cost is not None}
        return Batching(whole_number(size, "size", 1, LARGEST_BATCH), milliseconds(wait, "wait"), summed)
