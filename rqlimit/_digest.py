"""A fingerprint that equal values share, in every process."""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from datetime import UTC, datetime
from decimal import Decimal
from hashlib import blake2b
from typing import Any

from rqlimit._codec import MAPPINGS, encode
from rqlimit._leaves import LEAVES, Refusal
from rqlimit._names import importable_module
from rqlimit._records import form_of

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def fingerprint(value: Any) -> bytes:
    """Sixteen bytes that ignore the order of dicts and sets. Raises `Refusal` for an unstorable type."""
    return blake2b(encode(_canonical(value)), digest_size=16).digest()


def _canonical(value: Any) -> Any:
    kind: type = type(value)
    if value is None or kind is bool or kind is bytes:
        return value
    if kind is int or kind is float or kind is Decimal:
        return _number(value)
    if kind is datetime and value.tzinfo is not None:
        return "instant", _canonical(value - _EPOCH)
    if leaf := LEAVES.get(kind):
        return leaf.code, leaf.write(value)
    if kind is list or kind is tuple or kind is deque:
        return kind.__name__, [_canonical(item) for item in value]
    if kind is set or kind is frozenset:
        return "set", sorted(map(fingerprint, value))
    if kind in MAPPINGS:
        pairs = [encode((_canonical(key), _canonical(item))) for key, item in value.items()]
        return "dict", pairs if kind is OrderedDict else sorted(pairs)
    if form := form_of(kind):
        # The fourth part says which of a model's fields were left to their defaults, which changes no value.
        state, *others = form.take(value)[:3]
        name = f"{importable_module(kind.__module__)}.{kind.__qualname__}"
        return "record", name, _canonical(state), [_canonical(part) for part in others if part]
    raise Refusal(f"is of type {kind.__qualname__}, which cannot be stored.")


def _number(value: Any) -> Any:
    """The same for 1, 1.0 and Decimal("1.00")."""
    if type(value) is Decimal:
        # An exponent of a billion is eleven characters of text, and gigabytes as an integer.
        if not value.is_finite() or abs(value.adjusted()) > 5000:
            return str(value)
    elif type(value) is float and not math.isfinite(value):
        return str(Decimal(value))
    return "{:x}/{:x}".format(*value.as_integer_ratio())
