"""What a job or a permit has been charged at its rates."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from rqlimit._errors import InvalidArguments, RqlimitError
from rqlimit.store.controls import Declaration

if TYPE_CHECKING:
    from rqlimit._limits import Limit

_LARGEST_COST = 10**14


class Ledger:
    """What one run has been charged at its rates, so that settling twice counts once."""

    def __init__(self, estimates: dict[str, float]) -> None:
        self._charged = dict(estimates)
        self._refundable = dict(estimates)

    def settle(self, limit: Limit, gate: str, actual: float) -> float:
        """The change to report: a debt, or below zero a refund."""
        if limit.declaration.period is None:
            raise RqlimitError(f"Only a Rate can be settled, not {limit!r}.")
        # A refund comes out of the grant's own bucket, which never held more than the estimate.
        change = max(
            round(checked_cost(actual, limit.name) - self._charged[gate], 6), -self._refundable[gate]
        )
        self._charged[gate] += change
        self._refundable[gate] += min(0, change)
        return change


def lateness(declaration: Declaration) -> tuple[float, float]:
    """After how many seconds a rate's grant counts as used late, and after how many it must be taken again.

    The margin is there for the call's way to its API, so little of it may go before the call begins. A late
    start is reported, and counts from then. That report must reach Redis well within the window.
    """
    margin = (declaration.margin or 0) / 1000
    return margin / 8, ((declaration.period or 0) / 1000 + margin) / 2


def checked_cost(cost: Any, limit: str) -> float:
    """Costs are kept to six decimals, rounded up."""
    if type(cost) is int and 0 <= cost <= _LARGEST_COST:
        return cost
    try:
        if not isinstance(cost, str | bytes) and 0 <= (number := float(cost)) <= _LARGEST_COST:
            return math.ceil(round(number * 1e6, 3)) / 1e6
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidArguments(f"A cost at the limit {limit!r} must be a number from 0 up, not {cost!r:.80}.")
