"""When schedules tick, and which declarations are refused."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from rqlimit import ConfigurationError
from rqlimit._schedule import Cron, Every


def ms(text):
    return round(datetime.fromisoformat(text).timestamp() * 1000)


def ticks(schedule, start, end):
    moment, found = ms(start), []
    while (moment := schedule.after(moment)) < ms(end):
        found.append(moment)
    return found


def test_every_keeps_to_its_grid_however_late_it_is_asked():
    schedule = Every("90s")
    assert {schedule.after(900_000 + late) for late in (0, 1, 89_999)} == {990_000}
    assert schedule.description == "every 90s"


@pytest.mark.parametrize("seconds", ["", "15 "])
@pytest.mark.parametrize("time_of_day", ["0 0", "30 0", "30 1", "0 2", "30 2", "0 3", "45 23"])
@pytest.mark.parametrize(
    "zone", ["America/New_York", "Europe/Berlin", "Australia/Lord_Howe", "America/Havana", "America/Santiago"]
)
def test_a_daily_time_ticks_once_on_each_day_of_the_year(zone, time_of_day, seconds):
    found = ticks(Cron(f"{seconds}{time_of_day} * * *", zone), "2025-12-25T00:00Z", "2027-01-05T00:00Z")
    days = Counter(datetime.fromtimestamp(tick / 1000, ZoneInfo(zone)).date() for tick in found)
    assert [count for day, count in days.items() if day.year == 2026] == [1] * 365


def test_a_time_that_the_clocks_skip_ticks_as_they_land():
    assert Cron("30 2 * * *", "America/New_York").after(ms("2026-03-08T00:00-05:00")) == ms(
        "2026-03-08T03:00-04:00"
    )


def test_a_repeated_time_is_not_offered_again_from_any_moment_of_the_second_pass():
    schedule, first = Cron("30 1 * * *", "America/New_York"), ms("2026-11-01T01:30-04:00")
    assert schedule.after(first - 1) == first
    later = {schedule.after(first + minutes * 60_000) for minutes in range(120)}
    assert later == {ms("2026-11-02T01:30-05:00")}


@pytest.mark.parametrize("day", ["2026-03-08", "2026-11-01"])
def test_a_wildcard_hour_keeps_its_pace_through_the_change(day):
    start = datetime.fromisoformat(day).replace(tzinfo=UTC)
    found = ticks(Cron("*/20 * * * *", "America/New_York"), str(start), str(start + timedelta(hours=12)))
    assert found == [ms(str(start)) + step * 1_200_000 for step in range(1, 36)]


@pytest.mark.parametrize(
    ("cron", "timezone", "expected"),
    [
        ("@daily", None, "2026-06-04T00:00Z"),
        (" @Hourly\r\n", "utc", "2026-06-03T11:00Z"),
        ("@weekly", None, "2026-06-07T00:00Z"),
        ("@monthly", None, "2026-07-01T00:00Z"),
        ("@yearly", ZoneInfo("Asia/Tokyo"), "2027-01-01T00:00+09:00"),
        ("0  9 * *\tMON-fri", " europe/berlin ", "2026-06-04T09:00+02:00"),
        ("*/20 * * * * *", None, "2026-06-03T10:15:40Z"),
        ("0 0 29 2 *", None, "2028-02-29T00:00Z"),
    ],
)
def test_cron_as_people_write_it(cron, timezone, expected):
    assert Cron(cron, timezone).after(ms("2026-06-03T10:15:20Z")) == ms(expected)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"every": 0}, "between 10ms"),
        ({"every": "often"}, "not a duration"),
        ({"every": 1, "cron": "@daily"}, "one of them"),
        ({"every": 1, "timezone": "UTC"}, "goes with cron"),
        ({"overlap": True}, "goes with every"),
        ({"every": 1, "overlap": "no"}, "True or False"),
        ({"cron": ""}, "number of fields"),
        ({"cron": 5}, "must be text"),
        ({"cron": "1," * 10**6}, "at most"),
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "@reboot"}, "@daily"),
        ({"cron": "0 0 31 2 *"}, "Bad day-of-month"),
        ({"cron": "0 0 */20 * 1#2"}, "No date matches"),
        ({"cron": "@daily", "timezone": "Europe/Berln"}, "Did you mean 'Europe/Berlin'"),
        ({"cron": "@daily", "timezone": "Europe"}, "not a time zone"),
        ({"cron": "@daily", "timezone": ""}, "not a time zone"),
        ({"every": 1, "job_id": "one"}, "job_id="),
        ({"every": 1, "at": datetime(2030, 1, 1, tzinfo=UTC)}, "at="),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_schedule_is_refused_at_decoration(app, options, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        app.task(lambda: None, **options)
    assert not app.tasks


def test_a_scheduled_task_must_need_no_arguments(app):
    app.task(lambda days=7: None, name="fine", every="1d")
    with pytest.raises(ConfigurationError, match=r"needy\(days\) with no arguments"):
        app.task(lambda days: None, name="needy", every="1d")
    with pytest.raises(ConfigurationError, match="no arguments"):
        app.batch_task(every="1d")(lambda items: None)
