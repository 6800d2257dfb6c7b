import math
from datetime import timedelta

import pytest

from rqlimit._durations import LONGEST_SECONDS, describe, milliseconds, seconds
from rqlimit._errors import ConfigurationError


@pytest.mark.parametrize(
    ("value", "length"),
    [(0, 0), (timedelta(hours=1), 3600), ("250ms", 0.25), (" 1H 30 Min\r\n", 5400), (".5d", 43200), ("2", 2)],
)
def test_durations_as_people_write_them(value, length):
    assert seconds(value, "delay") == length


@pytest.mark.parametrize(
    "value",
    [
        None,
        True,
        "",
        "s",
        "5 parsecs",
        "1h30",
        "-1s",
        -1,
        math.nan,
        math.inf,
        "1" * 9999,
        LONGEST_SECONDS + 1,
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_duration_names_its_setting(value):
    with pytest.raises(ConfigurationError, match=r"^delay="):
        seconds(value, "delay")


def test_lower_bound():
    assert seconds("1s", "lease", at_least=1) == 1
    with pytest.raises(ConfigurationError, match="between 1s and"):
        seconds("999ms", "lease", at_least=1)


def test_milliseconds_round_up_but_not_for_float_noise():
    assert [milliseconds(value, "delay") for value in (0, 0.0001, 0.1 + 0.2, "1.1s")] == [0, 1, 300, 1100]


@pytest.mark.parametrize(("length", "text"), [(0, "0s"), (0.25, "250ms"), (90, "1.5m"), (86400, "1d")])
def test_descriptions_read_back(length, text):
    assert describe(length) == text
    assert seconds(text, "delay") == length
