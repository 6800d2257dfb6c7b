"""Random delays, for `delay=`, `Snooze` and retry jitter."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from random import SystemRandom

from rqlimit._durations import LONGEST_SECONDS, Duration, describe, seconds
from rqlimit._errors import ConfigurationError

# It has no state, so neither a fork nor `random.seed()` can make two workers draw the same delays.
entropy = SystemRandom()


def finite(value: float, what: str) -> float:
    """Check that a setting is an ordinary number."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not -1e100 < value < 1e100:
        raise ConfigurationError(f"{what}={value!r} must be a finite number.")
    return float(value)


class RandomDelay(ABC):
    """A delay that is drawn afresh each time it is used. A draw above `cap` becomes `cap`."""

    _cap: float = LONGEST_SECONDS
    _settings = ""

    def __init__(self, *, cap: Duration | None = None) -> None:
        if cap is not None:
            self._cap = seconds(cap, "cap")

    def sample(self) -> float:
        """One delay in seconds, from zero to the cap."""
        return float(min(max(0.0, self._draw()), self._cap))

    @abstractmethod
    def _draw(self) -> float: ...

    def __repr__(self) -> str:
        cap = f", cap={describe(self._cap)}" if self._cap < LONGEST_SECONDS else ""
        return f"{type(self).__name__}({self._settings}{cap})"


class Uniform(RandomDelay):
    """Any delay from `low` to `high`, all equally likely."""

    def __init__(self, low: Duration, high: Duration, *, cap: Duration | None = None) -> None:
        super().__init__(cap=cap)
        self._low = seconds(low, "low")
        self._high = seconds(high, "high", at_least=self._low)
        self._settings = f"{describe(self._low)}, {describe(self._high)}"

    def _draw(self) -> float:
        return entropy.uniform(self._low, self._high)


class Normal(RandomDelay):
    """A bell curve. A positive `skew` lengthens its upper tail, with the same mean and deviation."""

    def __init__(
        self, mean: Duration, deviation: Duration, skew: float = 0, *, cap: Duration | None = None
    ) -> None:
        super().__init__(cap=cap)
        self._mean = seconds(mean, "mean")
        self._deviation = seconds(deviation, "deviation")
        self._lean = finite(skew, "skew") / math.hypot(1, skew)
        self._settings = f"{describe(self._mean)}, {describe(self._deviation)}, skew={skew:g}"

    def _draw(self) -> float:
        # A skew-normal variable mixes a folded normal with an ordinary one. It is then standardised.
        folded, ordinary = abs(entropy.normalvariate(0, 1)), entropy.normalvariate(0, 1)
        skewed = self._lean * folded + math.sqrt(1 - self._lean**2) * ordinary
        centre = self._lean * math.sqrt(2 / math.pi)
        return self._mean + self._deviation * (skewed - centre) / math.sqrt(1 - centre**2)


class Exponential(RandomDelay):
    """The gaps between independent arrivals, `mean` apart on average."""

    def __init__(self, mean: Duration, *, cap: Duration | None = None) -> None:
        super().__init__(cap=cap)
        self._mean = seconds(mean, "mean")
        self._settings = describe(self._mean)

    def _draw(self) -> float:
        return self._mean * entropy.expovariate(1)


class Pareto(RandomDelay):
    """Mostly near `minimum`, and now and then far longer. A smaller `shape` gives a heavier tail."""

    def __init__(self, minimum: Duration, shape: float, *, cap: Duration | None = None) -> None:
        super().__init__(cap=cap)
        self._minimum = seconds(minimum, "minimum", at_least=0.001)
        self._shape = finite(shape, "shape")
        if self._shape <= 0:
            raise ConfigurationError(f"shape={shape!r} must be above 0.")
        self._settings = f"{describe(self._minimum)}, {shape:g}"

    def _draw(self) -> float:
        try:
            return self._minimum * entropy.paretovariate(self._shape)
        except OverflowError:
            return math.inf
