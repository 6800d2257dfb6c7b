"""Counters. lua/lib/counters.lua describes what is stored."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple

from rqlimit.store.receipts import Receipt
from rqlimit.store.request import Operation, Request
from rqlimit.store.results import STREAM_MARK
from rqlimit.store.store import Store
from rqlimit.store.text import quote, quote_key

_ONCE_TTL_MS = 86_400_000


def get(store: Store, name: str) -> Operation[int]:
    return int((yield Request(("GET", store.key(f"counter-value:{quote(name)}")))) or 0)


def change(
    store: Store, name: str, action: Literal["add", "set"], amount: int, once: str | None = None
) -> Operation[int | None]:
    """Returns the new value, or None if it would not fit in 64 bits. Calls with the same `once` are one call."""
    with Receipt(store) if once is None else _receipt_once(name, once) as call:
        request = store.script("count", *call, quote(name), action, amount)
        request.durable = True
        reply = yield request
    return int(reply) if reply else None


def _receipt_once(name: str, once: str) -> AbstractContextManager[tuple[str, int, int]]:
    """Like `Receipt`, but every caller is the same sender making its first call, so Redis sees repeats."""
    return nullcontext((f"{quote(name)}={quote_key(once)}", 1, _ONCE_TTL_MS))


class Log(NamedTuple):
    """A counter's latest "values", or its "zeros"."""

    name: str
    kind: Literal["values", "zeros"]

    @property
    def topic(self) -> str:
        return f"{STREAM_MARK}counter-{self.kind}:{quote(self.name)}"

    def follow(self, store: Store, reader: str, cursor: str) -> Operation[tuple[str, bool, list[int]]]:
        """The new cursor, whether the reader is now subscribed, and values. An empty cursor means now."""
        request = store.script("follow_counter", reader, quote(self.name), self.kind, cursor)
        last, is_subscribed, values = yield request
        return last.decode(), bool(is_subscribed), [int(value) for value in values]
