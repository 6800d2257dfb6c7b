"""A group's life in Redis, as the process that opened it runs it."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, Any

from rqlimit._call import Call, Membership
from rqlimit._checks import whole_number
from rqlimit._current import refuse_deadlock
from rqlimit._durations import Duration, milliseconds
from rqlimit._errors import GroupClosed, RedisUnavailable
from rqlimit._flow import Flow, send
from rqlimit._repeater import repeater
from rqlimit.store.controls import GroupState, change_group
from rqlimit.store.ids import new_id, random_text
from rqlimit.store.text import checked_name

if TYPE_CHECKING:
    from rqlimit._app import App

_LONGEST_TOUCH_SECONDS = 600


class Driver:
    """Opens a group, keeps it from expiring, and ends it. A `lean` group's outcomes go to its stream alone."""

    def __init__(
        self,
        app: App,
        *,
        name: str | None = None,
        concurrency: int | None = None,
        ttl: Duration | None = None,
        cancel_on_error: bool = False,
        lean: bool = False,
    ) -> None:
        self.is_named = name is not None
        self.id = new_id() if name is None else checked_name(name, "A group's id")
        self._app = app
        self._pid: int | None = None
        self._ttl_ms = milliseconds(("1d" if name else "1h") if ttl is None else ttl, "ttl", at_least=0.1)
        settings = {
            "size": concurrency is not None and whole_number(concurrency, "concurrency", 1),
            "ttl": self._ttl_ms,
            "cancel_on_error": cancel_on_error,
            "lean": lean,
        }
        self._settings = {setting: value for setting, value in settings.items() if value}

    @property
    def has_opened(self) -> bool:
        """Whether this process opened the group. A forked child inherits the object, but not the duty."""
        return self._pid == os.getpid()

    def open(self) -> Flow[Membership]:
        """Create the group or attach to it, and return how the driver's jobs join. Pair it with `release`."""
        state = yield from self._change("open", self._settings)
        self._pid = os.getpid()
        repeater.add(self._touch, min(self._ttl_ms / 4000, _LONGEST_TOUCH_SECONDS))
        run = random_text(8) if self.is_named else None
        return Membership(self.id, is_capped=kept(state, self.id).size is not None, driver=run)

    def release(self) -> None:
        """Let the group expire."""
        repeater.remove(self._touch)

    def was_stopped_by_failure(self) -> Flow[bool]:
        state = yield from self._change("look")
        return bool(state and state.stopped and state.failed)

    def seal(self) -> Flow[None]:
        """Let the group close once nothing is pending. It cannot otherwise, so this waits out an outage."""
        yield from self._change("seal", patience=math.inf)

    def abandon(self, reason: str) -> Flow[bool]:
        """Cancel the group and let it close. Returns whether Redis could be told."""
        return self._try(("stop", reason), ("seal", ""))

    def discard(self) -> Flow[bool]:
        """Free the group as soon as it has closed. Returns whether Redis could be told."""
        return self._try(("discard", ""))

    def _try(self, *changes: tuple[str, str]) -> Flow[bool]:
        try:
            for action, argument in changes:
                yield from self._change(action, argument)
        except RedisUnavailable:
            return False  # Whatever is on its way out matters more, and the group expires by itself.
        return True

    def _change(
        self, action: str, argument: str | dict[str, Any] = "", patience: float | None = None
    ) -> Flow[GroupState | None]:
        store = self._app.store
        return send(store, change_group(store, self.id, action, argument), patience)

    def _touch(self) -> None:
        store = self._app.store
        store.run(change_group(store, self.id, "touch"), patience=0)


def kept(state: GroupState | None, group_id: str) -> GroupState:
    if state is None:
        raise GroupClosed(
            f"Redis has no group {group_id}. It was never opened in this namespace, its ttl= has passed, "
            "or Redis has lost its data."
        )
    return state


def refuse_deadlock_with(call: Call[Any]) -> None:
    """A driver waits for each job that it adds."""
    if call.gates:
        refuse_deadlock(call.gates, f"its group's job of {call.template.definition.name}")
