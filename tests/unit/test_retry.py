import math
from datetime import UTC, datetime, timedelta

import pytest

from rqlimit._delays import Uniform
from rqlimit._durations import LONGEST_SECONDS
from rqlimit._errors import ConfigurationError
from rqlimit._limits import Rate
from rqlimit._retry import Retry, RetryAfter, Snooze

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def test_three_retries_back_off_to_the_cap():
    retry = Retry(3, cap="3s", jitter=False)
    assert [retry.delay_after(attempt, OSError()) for attempt in (1, 2, 3, 4)] == [1, 2, 3, None]


@pytest.mark.parametrize(
    ("settings", "delay"), [({}, 3600), ({"backoff": 0}, 0), ({"factor": 1}, 1), ({"backoff": "2h"}, 7200)]
)
def test_huge_attempts(settings, delay):
    assert Retry(10**500, jitter=False, **settings).delay_after(10**400, OSError()) == delay


@pytest.mark.parametrize(("jitter", "low", "high"), [(True, 6, 8), (1.0, 0, 8), (Uniform(1, 2), 9, 10)])
def test_jitter(jitter, low, high):
    delays = {Retry(1, backoff=8, jitter=jitter).delay_after(1, OSError()) for _ in range(100)}
    assert low <= min(delays) < max(delays) <= high


@pytest.mark.parametrize("on", [OSError, (KeyError, OSError), lambda error: error.errno is None])
def test_only_chosen_errors_are_retried(on):
    retry = Retry(1, jitter=False, on=on)
    assert retry.delay_after(1, TimeoutError()) == 1
    assert retry.delay_after(1, ValueError()) is None


@pytest.mark.parametrize(
    "settings",
    [
        *({"retries": bad} for bad in (-1, True, 1.5)),
        *({"factor": bad} for bad in (0.5, math.nan)),
        *({"jitter": bad} for bad in (2, "1s")),
        *({"on": bad} for bad in (int, OSError(), [OSError], lambda: True)),
        {"backoff": "soon"},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(ConfigurationError, match=f"^{next(iter(settings))}="):
        Retry(**{"retries": 1, **settings})


@pytest.mark.parametrize(
    ("when", "wait"),
    [
        *((when, 30) for when in (30, " 30\r\n", b"30", "30s", timedelta(seconds=30))),
        (NOW + timedelta(seconds=30), 30),
        ("Tue, 01 Jan 2030 00:00:30 GMT", 30),
        ("Tuesday, 01-Jan-30 00:00:30 GMT", 30),
        ("Tue Jan  1 00:00:30 2030", 30),
        ("2030-01-01T00:00:30Z", 30),
        *((when, 0) for when in (-5, timedelta(-1), "Mon, 01 Jan 2001 00:00:00 GMT")),
        *((when, 1) for when in (None, "", "soon", b"\xff", "nan", math.nan)),
        (math.inf, LONGEST_SECONDS),
    ],
)
def test_retry_after(when, wait):
    assert RetryAfter(when).seconds(NOW.timestamp()) == wait


@pytest.mark.parametrize("when", [datetime(2030, 1, 1), object()])
def test_retry_after_refuses_a_mistake_in_the_code(when):
    with pytest.raises(ConfigurationError):
        RetryAfter(when)


def test_snooze():
    assert (Snooze("5s").seconds, Snooze("5s").deadline_seconds) == (5, 86400)
    assert 1 <= Snooze(Uniform(1, 2), deadline="1h").seconds <= 2


@pytest.mark.parametrize("limit", ["requests", [Rate("requests", 1)], None])
def test_retry_after_refuses_what_is_not_a_limit(limit):
    with pytest.raises(ConfigurationError, match="the limits to pause"):
        RetryAfter(5, limit)
