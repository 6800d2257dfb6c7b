"""Numbered calls, by which a script that is not idempotent knows a repeat."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rqlimit.store.ids import random_text
from rqlimit.store.store import Store

_RECEIPT_TIMEOUTS = 12  # A receipt outlives the client's retries, and packets that linger after them.
_senders: list[tuple[str, int]] = []  # Each has one call in flight, so one receipt covers all of its calls.


@contextmanager
def receipt(store: Store) -> Iterator[tuple[str, int, int]]:
    """For one call: its sender, its number, and the milliseconds for which Redis is to keep its receipt.

    After an error the call may still be on its way, so its sender is not used again.
    """
    try:
        sender, number = _senders.pop()
    except IndexError:
        sender, number = random_text(14), 1
    yield sender, number, int(store.transport.timeout_seconds * _RECEIPT_TIMEOUTS * 1000)
    _senders.append((sender, number + 1))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_senders.clear)
