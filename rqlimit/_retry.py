"""When a job runs again: the retry policy, and the exceptions by which a task asks for a later run."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, TypeAlias

from rqlimit._delays import RandomDelay, entropy, finite
from rqlimit._durations import LONGEST_SECONDS, Duration, describe, seconds
from rqlimit._errors import ConfigurationError, RqlimitError
from rqlimit._limits import Limit, LimitControl, LimitUse

RetryOn: TypeAlias = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Any], object]

_DEFAULT_CAP_SECONDS = 3_600
_DEFAULT_JITTER = 0.25
_DEFAULT_PAUSE_SECONDS = 1.0


class Retry:
    """Up to `retries` more attempts, after `backoff`, then `factor` times longer each time, up to `cap`.

    `cap` is an hour, or `backoff` if that is longer. `jitter` is the largest share taken off each delay at
    random (True is a quarter), or a `RandomDelay` to add to it. `on` says which errors are worth another
    attempt: a class, a tuple of classes, or a function of the error.
    """

    def __init__(
        self,
        retries: int,
        backoff: Duration = 1,
        factor: float = 2,
        cap: Duration | None = None,
        jitter: bool | float | RandomDelay = True,
        on: RetryOn = Exception,
    ) -> None:
        if isinstance(retries, bool) or not isinstance(retries, int) or retries < 0:
            raise ConfigurationError(f"retries={retries!r} must be a whole number, 0 or more.")
        self.retries = retries
        self.backoff = seconds(backoff, "backoff")
        self.factor = finite(factor, "factor")
        if self.factor < 1:
            raise ConfigurationError(f"factor={factor!r} must be at least 1, which keeps the delay constant.")
        self.cap = max(_DEFAULT_CAP_SECONDS, self.backoff) if cap is None else seconds(cap, "cap")
        if isinstance(jitter, bool):
            jitter = _DEFAULT_JITTER if jitter else 0.0
        if not isinstance(jitter, RandomDelay) and not (isinstance(jitter, int | float) and 0 <= jitter <= 1):
            raise ConfigurationError(
                f"jitter={jitter!r} must be True, False, a share from 0 to 1, "
                'or a random delay such as Uniform(0, "5s").'
            )
        self.jitter = jitter
        self._wanted = _predicate(on)

    def delay_after(self, attempt: int, error: BaseException) -> float | None:
        """Seconds to wait after attempt number `attempt` (from 1) raised `error`, or None for no retry."""
        try:
            if attempt > self.retries or not self._wanted(error):
                return None
        except Exception:  # A broken `on` must not hide the job's own error.
            return None
        try:
            grows = self.backoff > 0 and self.factor > 1
            delay = min(self.backoff * self.factor ** (attempt - 1) if grows else self.backoff, self.cap)
        except OverflowError:
            delay = self.cap
        if isinstance(self.jitter, RandomDelay):
            return min(delay + self.jitter.sample(), LONGEST_SECONDS)
        return delay * (1 - self.jitter * entropy.random())

    def __repr__(self) -> str:
        return (
            f"Retry({self.retries}, backoff={describe(self.backoff)!r}, factor={self.factor:g}, "
            f"cap={describe(self.cap)!r}, jitter={self.jitter!r})"
        )


def _predicate(on: Any) -> Callable[[BaseException], object]:
    classes = on if isinstance(on, tuple) else (on,)
    if all(isinstance(each, type) and issubclass(each, BaseException) for each in classes):
        return lambda error: isinstance(error, classes)
    if callable(on) and not isinstance(on, type) and not inspect.iscoroutinefunction(on):
        # A function that cannot take the error would raise, which would turn every retry off unnoticed.
        with suppress(TypeError):
            with suppress(ValueError):
                inspect.signature(on).bind(None)
            return on  # type: ignore[no-any-return]
    raise ConfigurationError(
        f"on={on!r} must be an exception class, a tuple of them, or a plain function of the error."
    )


class RetryAfter(RqlimitError):
    """Raise it in a task to run the job again at `when`, with no attempt used, and pause `limits` until then.

    `when` is a duration, an aware datetime, or a Retry-After header. A header that is missing (None) or
    unreadable means one second: it comes from another party, and is no reason to fail the job.
    """

    def __init__(self, when: Duration | bytes | datetime | None = None, *limits: Limit) -> None:
        self._when = _read_when(when)
        for limit in limits:
            if not isinstance(limit, LimitControl | LimitUse):
                raise ConfigurationError(
                    f"After the time, RetryAfter takes the limits to pause, not {limit!r:.80}. "
                    "Pass each Rate or Concurrency itself."
                )
        self.limits = limits
        shown = self._when.isoformat() if isinstance(self._when, datetime) else describe(self._when)
        super().__init__(f"Retry after {shown}")

    def seconds(self, now_epoch: float) -> float:
        """How long to wait, where the time now is `now_epoch`. Never negative."""
        if isinstance(self._when, datetime):
            return _clamp(self._when.timestamp() - now_epoch)
        return self._when


def _clamp(length: float) -> float:
    return float(min(max(length, 0), LONGEST_SECONDS))


def _read_when(when: object) -> float | datetime:
    if isinstance(when, datetime):
        if when.utcoffset() is None:
            raise ConfigurationError(f"RetryAfter({when!r}) has no time zone. Give an aware datetime.")
        return when
    if isinstance(when, bytes):
        when = when.decode("latin-1")
    if isinstance(when, str):
        return _read_header(when.strip())
    if isinstance(when, timedelta):
        return _clamp(when.total_seconds())
    if when is None or when != when:
        return _DEFAULT_PAUSE_SECONDS
    if isinstance(when, int | float) and not isinstance(when, bool):
        return _clamp(when)
    raise ConfigurationError(
        f"RetryAfter takes a duration, an aware datetime or a Retry-After header first, not {when!r}."
    )


def _read_header(text: str) -> float | datetime:
    from email.utils import parsedate_to_datetime  # Slow to import, and seldom needed.

    with suppress(ConfigurationError):
        return float(seconds(text, "when"))
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        with suppress(ValueError, OverflowError):
            moment = parse(text)
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)  # HTTP dates are always GMT.
    return _DEFAULT_PAUSE_SECONDS


class Snooze(RqlimitError):
    """Raise it in a task to run the job again after `delay`, with no attempt used and no slot held meanwhile.

    `deadline`, counted from the job's first snooze, bounds how long it can go on doing so.
    """

    def __init__(self, delay: Duration | RandomDelay, deadline: Duration = "1d") -> None:
        self.seconds = delay.sample() if isinstance(delay, RandomDelay) else seconds(delay, "delay")
        self.deadline_seconds = seconds(deadline, "deadline")
        super().__init__(f"Snooze for {describe(self.seconds)}")
