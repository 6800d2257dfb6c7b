"""Changing limits, queues, groups and waiting jobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from rqlimit.store.request import Operation
from rqlimit.store.store import Store
from rqlimit.store.text import gate_id, quote


class Declaration(msgspec.Struct, omit_defaults=True, frozen=True):
    """A limit as code declares it. Durations are ms, and a limit with a period is a rate."""

    size: int
    ordered: bool = False
    period: int | None = None
    margin: int | None = None
    burst: int | None = None
    adaptive: bool = False
    first_delay: int | None = None


def declare(store: Store, limits: Mapping[str, Declaration]) -> Operation[None]:
    for name, declaration in limits.items():
        yield from change_limit(store, name, None, {"declared": declaration})


def change_limit(store: Store, name: str, key: str | None, changes: Mapping[str, Any]) -> Operation[bool]:
    """Apply limit.lua's changes, to the backlog too. Returns whether the limit is declared."""
    gate = "" if key is None else gate_id(name, key)
    is_declared = yield store.script("limit", quote(name), gate, msgspec.json.encode(changes))
    yield from _finish_sweeps(store, f"resize {quote(name)}", f"oversize {gate or quote(name)}")
    return bool(is_declared)


def size_of(store: Store, gate: str) -> Operation[int]:
    """The size that an operator has set for a gate, or 0."""
    return int((yield store.script("size", gate)))


def change_queue(store: Store, name: str, changes: Mapping[str, Any]) -> Operation[None]:
    yield store.script("queue", quote(name), msgspec.json.encode(changes))
    yield from _finish_sweeps(store, f"aging {quote(name)}")


def manage(store: Store, action: str, argument: str | int, job_ids: Sequence[str]) -> Operation[list[int]]:
    """Apply one of manage.lua's actions. For each job: 1 if it applied, 0 if not, -1 if there is no such job."""
    replies: list[int] = []
    while page := job_ids[len(replies) : len(replies) + 200]:
        replies += yield store.script("manage", action, argument, *page)
    return replies


@dataclass(frozen=True)
class GroupCounts:
    total: int
    pending: int
    """Jobs with no outcome yet, the running ones among them."""
    running: int
    succeeded: int
    failed: int
    cancelled: int


@dataclass(frozen=True, kw_only=True)
class GroupState(GroupCounts):
    """A group as lua/lib/groups.lua keeps it."""

    opened: int
    running: int = 0
    """It is not stored, so only the scripts that read the group's gate give it."""
    size: int | None = None
    closed: bool = False
    stopped: str | None = None


def read_group(text: bytes) -> GroupState | None:
    return msgspec.json.decode(text, type=GroupState, strict=False) if text else None


def change_group(
    store: Store, group_id: str, action: str, argument: str | Mapping[str, Any] = ""
) -> Operation[GroupState | None]:
    """Apply one of group.lua's actions. None if the group is gone."""
    text = argument if isinstance(argument, str) else msgspec.json.encode(argument)
    state = read_group((yield store.script("group", quote(group_id), action, text)))
    if action == "stop":
        yield from _finish_sweeps(store, f"stop {quote(group_id)}")
    return state


def _finish_sweeps(store: Store, *sweeps: str) -> Operation[None]:
    while (yield store.script("upkeep", *sweeps)):
        pass
