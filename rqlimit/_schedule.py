"""When a task's `every=` or `cron=` ticks. Times are whole milliseconds since 1970, and no clock is read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from datetime import UTC, datetime, timedelta, tzinfo
from difflib import get_close_matches
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from rqlimit._durations import Duration, milliseconds
from rqlimit._errors import ConfigurationError

if TYPE_CHECKING:
    from rqlimit._definition import Settings

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_UNITS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_LONGEST_CRON = 1000


class Schedule(ABC):
    description: str
    """Exact: two schedules with one description have the same ticks."""

    @abstractmethod
    def after(self, moment_ms: int) -> int:
        """The first tick that is later than this moment."""


class Every(Schedule):
    """The multiples of a period, so that every process finds the same ticks and none can drift."""

    def __init__(self, period: Duration) -> None:
        self._period_ms = milliseconds(period, "every", at_least=0.01)
        unit = next(unit for unit, length in _UNITS.items() if self._period_ms % length == 0)
        self.description = f"every {self._period_ms // _UNITS[unit]}{unit}"

    def after(self, moment_ms: int) -> int:
        return (moment_ms // self._period_ms + 1) * self._period_ms


class Cron(Schedule):
    def __init__(self, expression: str, timezone: str | ZoneInfo | None = None) -> None:
        self._zone = _zone(timezone)
        try:
            if not isinstance(expression, str) or len(expression) > _LONGEST_CRON:
                raise CronSimError(f"It must be text of at most {_LONGEST_CRON} characters")
            text = " ".join(expression.lower().split())
            full = _NICKNAMES.get(text, text)
            ticks = CronSim(full, datetime(2000, 1, 1))
            if not next(ticks, None):
                raise CronSimError("No date matches it")
        except CronSimError as error:
            raise ConfigurationError(
                f"cron={expression!r:.80} is not a schedule: {error}. Give minute, hour, day, month and weekday, "
                f'as in "30 9 * * mon-fri", or one of {", ".join(_NICKNAMES)}.'
            ) from None
        # cronsim allows for daylight saving only in five fields, so it gets those, and seconds are added here.
        self._minutes = " ".join(full.split()[-5:])
        self._seconds = sorted(ticks.seconds)
        self.description = f"cron {text} ({self._zone})"

    def after(self, moment_ms: int) -> int:
        start = datetime.fromtimestamp(moment_ms // 1000, UTC) - timedelta(minutes=1)
        ticks = (
            (int(minute.timestamp()) + second) * 1000
            for minute in CronSim(self._minutes, start.astimezone(self._zone))
            for second in self._seconds
        )
        # Timestamps are compared, not local times, which repeat when the clocks go back.
        return next(tick for tick in ticks if tick > moment_ms)


def schedule_of(settings: Settings) -> Schedule | None:
    every, cron, timezone = settings.get("every"), settings.get("cron"), settings.get("timezone")
    if every is not None and cron is not None:
        raise ConfigurationError("every= cannot go with cron=. Give one of them.")
    if not isinstance(overlap := settings.get("overlap"), bool | None):
        raise ConfigurationError(f"overlap={overlap!r} must be True or False.")
    if cron is not None:
        return Cron(cron, timezone)
    if timezone is not None:
        raise ConfigurationError('timezone= goes with cron=. For a local time of day, use cron="0 9 * * *".')
    if every is None and overlap:
        raise ConfigurationError("overlap= goes with every= or cron=.")
    return None if every is None else Every(every)


def _zone(name: str | ZoneInfo | None) -> tzinfo:
    if isinstance(name, ZoneInfo):
        return name
    text = "UTC" if name is None else str(name).strip()
    if text.upper() == "UTC":
        return UTC
    try:
        return ZoneInfo(text)
    except (KeyError, ValueError, OSError):
        zones = {zone.lower(): zone for zone in available_timezones()}
    if text.lower() in zones:
        return ZoneInfo(zones[text.lower()])
    close = get_close_matches(text.lower()[:80], zones, n=1)
    hint = f"Did you mean {zones[close[0]]!r}?" if close else 'Give a name such as "Europe/Berlin".'
    raise ConfigurationError(
        f"timezone={name!r:.80} is not a time zone. {hint if zones else 'Install the tzdata package.'}"
    )
