"""Numbered calls, by which a script that is not idempotent knows a repeat."""

from __future__ import annotations

import os

from rqlimit.store.ids import random_text
from rqlimit.store.store import Store

_RECEIPT_TIMEOUTS = 12  # A receipt outlives the client's retries, and packets that linger after them.
_senders: list[tuple[str, int]] = []  # Each has one call in flight, so one receipt covers all of its calls.


class Receipt:
    """For one call: its sender, its number, and the milliseconds for which Redis is to keep its receipt.

    After an error the call may still be on its way, so its sender is not used again.
    """

    __slots__ = ("_call",)

    def __init__(self, store: Store) -> None:
        try:
            sender, number = _senders.pop()
        except IndexError:
            sender, number = random_text(14), 1
        self._call = sender, number, int(store.transport.timeout_seconds * _RECEIPT_TIMEOUTS * 1000)

    def __enter__(self) -> tuple[str, int, int]:
        return self._call

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            _senders.append((self._call[0], self._call[1] + 1))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_senders.clear)
