"""Ways to merge calls that come close together into one job."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rqlimit._durations import Duration, milliseconds

if TYPE_CHECKING:
    from rqlimit._limits import FromArguments


class Coalesce:
    """Calls of one task merge when they have the same `key`; with no key, all do."""

    kind: str
    max_wait_ms: int | None = None

    def __init__(self, period: Duration, *, key: FromArguments | None = None) -> None:
        self.period_ms = milliseconds(period, "period", at_least=0.001)
        self.key = key


class Debounce(Coalesce):
    """Run a period after the last call, or `max_wait` after the first, with the last call's arguments."""

    kind = "debounce"

    def __init__(
        self, period: Duration, *, key: FromArguments | None = None, max_wait: Duration | None = None
    ) -> None:
        super().__init__(period, key=key)
        self.max_wait_ms = None if max_wait is None else milliseconds(max_wait, "max_wait")


class Throttle(Coalesce):
    """Run now. Calls within the period get that same job, and do not extend the period."""

    kind = "throttle"


class Audit(Coalesce):
    """Run a period after the first call, with the last call's arguments."""

    kind = "audit"


class Sample(Coalesce):
    """Run at the clock's next multiple of the period, with the last call's arguments."""

    kind = "sample"
