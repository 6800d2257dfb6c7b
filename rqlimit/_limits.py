"""Concurrency and Rate: declaring them, putting them on tasks, and changing them live."""

from __future__ import annotations

import getpass
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from rqlimit._checks import whole_number
from rqlimit._current import current_app
from rqlimit._durations import Duration, describe, milliseconds
from rqlimit._errors import ConfigurationError
from rqlimit._keys import key_text
from rqlimit._ledger import checked_cost
from rqlimit._permit import Permit
from rqlimit.store import controls
from rqlimit.store.controls import Declaration
from rqlimit.store.request import Operation
from rqlimit.store.text import checked_name, gate_id

if TYPE_CHECKING:
    from rqlimit._app import App

FromArguments: TypeAlias = str | Callable[..., Any]
"""An argument's name, or a function whose parameters name some of the task's arguments."""

_DEFAULT_MARGIN = "25ms"


class LimitControl:
    """Live control of a limit by its name, as `app.limit(name)` gives it.

    Each change is for one key or, with no `key`, for the limit as a whole. It reaches the backlog before the
    call returns, and survives restarts and deploys. Each returns whether any worker has declared the limit.
    """

    declaration: Declaration | None = None
    _tasks_app: App | None = None

    def __init__(self, name: str, app: App | None = None) -> None:
        self.name = checked_name(name, "A limit's name")
        self._app = app

    @property
    def app(self) -> App:
        """The app given, or else the running job's, or else that of the tasks that use this limit."""
        return self._app or current_app(self._tasks_app)

    def set(self, size: int, *, key: object = None) -> bool:
        """Override the size. A key's own size wins over the whole limit's, and 0 admits nothing."""
        return self.app.store.run(self._change(key, size=whole_number(size, "size", 0)))

    async def aset(self, size: int, *, key: object = None) -> bool:
        return await self.app.store.arun(self._change(key, size=whole_number(size, "size", 0)))

    def reset(self, *, key: object = None) -> bool:
        """Remove what `set` set."""
        return self.app.store.run(self._change(key, size=False))

    async def areset(self, *, key: object = None) -> bool:
        return await self.app.store.arun(self._change(key, size=False))

    def pause(self, duration: Duration | None = None, *, key: object = None) -> bool:
        """Admit nothing for a while, or until `resume`. Running jobs go on."""
        return self.app.store.run(self._change(key, paused=pause_record(duration)))

    async def apause(self, duration: Duration | None = None, *, key: object = None) -> bool:
        return await self.app.store.arun(self._change(key, paused=pause_record(duration)))

    def resume(self, *, key: object = None) -> bool:
        """End what `pause` began. A pause that an API asked for, through RetryAfter, runs its course."""
        return self.app.store.run(self._change(key, paused=False))

    async def aresume(self, *, key: object = None) -> bool:
        return await self.app.store.arun(self._change(key, paused=False))

    def _change(self, key: object, **changes: Any) -> Operation[bool]:
        if self.declaration:
            changes["fallback"] = self.declaration
        return controls.change_limit(
            self.app.store, self.name, None if key is None else key_text(key), changes
        )


class Limit(LimitControl):
    """A named limit, which tasks in any queue can share."""

    declaration: Declaration

    @property
    def size(self) -> int:
        """As declared here. An operator may have overridden it."""
        return self.declaration.size

    def by(self, key: FromArguments) -> LimitUse:
        """Apply the limit to each value of an argument separately."""
        return LimitUse(self).by(key)

    def costing(self, cost: float | FromArguments) -> LimitUse:
        """Count a job as this much, rather than as 1."""
        return LimitUse(self).costing(cost)

    def acquire(self, *, key: object = None, cost: float = 1, timeout: Duration | None = None) -> Permit:
        """Draw on the limit from any code, through `with` or `async with`.

        Entering waits its turn beside jobs, and raises AcquireTimeout after `timeout`.
        """
        gate = gate_id(self.name, None if key is None else key_text(key))
        return Permit(self, gate, checked_cost(cost, self.name), timeout)

    aacquire = acquire


class Concurrency(Limit):
    """At most `size` jobs run at once, across all workers.

    With `ordered=True` and a size of 1, a job keeps its key through retries and crashes until its outcome.
    """

    def __init__(self, name: str, size: int, *, ordered: bool = False, app: App | None = None) -> None:
        super().__init__(name, app)
        self.declaration = Declaration(whole_number(size, "size", 1), ordered=bool(ordered))
        if ordered and size != 1:
            raise ConfigurationError(f"{self!r} cannot keep an order among {size} jobs at once. Use size 1.")

    def __repr__(self) -> str:
        return f"Concurrency({self.name!r}, {self.size}{', ordered=True' * self.declaration.ordered})"


class Rate(Limit):
    """At most `size` is admitted in any window of length `per`, evenly paced.

    `burst` lets that much start at once. `adaptive` slows a key on RetryAfter, and creeps back up.
    `first_delay` makes a key with no history wait once. `margin` lengthens the window, since a call reaches
    its API some time after its job starts.
    """

    def __init__(
        self,
        name: str,
        size: int,
        per: Duration = "1s",
        *,
        burst: int | None = None,
        adaptive: bool = False,
        first_delay: Duration | None = None,
        margin: Duration = _DEFAULT_MARGIN,
        app: App | None = None,
    ) -> None:
        super().__init__(name, app)
        self.declaration = Declaration(
            whole_number(size, "size", 1),
            period=milliseconds(per, "per", at_least=0.001),
            margin=milliseconds(margin, "margin"),
            burst=None if burst is None else whole_number(burst, "burst", 1),
            adaptive=bool(adaptive),
            first_delay=None if first_delay is None else milliseconds(first_delay, "first_delay"),
        )
        if burst and burst > size:
            raise ConfigurationError(f"burst={burst} is more than {self!r} admits in a whole period.")

    @classmethod
    def parse(cls, name: str, text: str) -> Rate:
        """From text such as "10/s", "500 per minute" or "3/10s"."""
        match = re.fullmatch(r"(\d[\d_]{0,20})\s*(?:/|per\b)\s*(\S.*)", str(text).strip().lower())
        if not match:
            raise ConfigurationError(
                f'rate={text!r} is not a whole number per period, such as "10/s", "500/m" or "1/2s".'
            )
        size, period = match.groups()
        return cls(name, int(size.replace("_", "")), f"1{period}" if period[0].isalpha() else period)

    def __repr__(self) -> str:
        declared = self.declaration
        options = {
            "per": _duration_text(declared.period),
            "burst": declared.burst,
            "adaptive": declared.adaptive,
            "first_delay": _duration_text(declared.first_delay),
        }
        if (margin := _duration_text(declared.margin)) != _DEFAULT_MARGIN:
            options["margin"] = margin
        shown = ", ".join(f"{name}={value!r}" for name, value in options.items() if value)
        return f"Rate({self.name!r}, {self.size}, {shown})"


def _duration_text(length_ms: int | None) -> str | None:
    return None if length_ms is None else describe(length_ms / 1000)


@dataclass(frozen=True)
class LimitUse:
    """A limit, with how a task's arguments give its key and its cost."""

    limit: Limit
    key: FromArguments | None = None
    cost: float | FromArguments | None = None

    def by(self, key: FromArguments) -> LimitUse:
        return replace(self, key=key)

    def costing(self, cost: float | FromArguments) -> LimitUse:
        is_fixed = not (isinstance(cost, str) or callable(cost))
        return replace(self, cost=checked_cost(cost, self.limit.name) if is_fixed else cost)


def pause_record(duration: Duration | None) -> dict[str, Any]:
    """Who pauses, for `rqlimit why` to tell, and for how long."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        user = "someone"
    record: dict[str, Any] = {"by": f"{user}@{socket.gethostname()}"}
    return record if duration is None else {**record, "length": milliseconds(duration, "duration")}
