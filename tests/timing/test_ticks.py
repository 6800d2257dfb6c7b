"""Schedules against Redis, a step at a time, on a clock that the test sets."""

import uuid
from datetime import UTC, datetime

import pytest

from rqlimit import App, Rate
from rqlimit._app import apps
from rqlimit.runtime.ticker import Ticker
from rqlimit.store import exchanges, results
from rqlimit.store.schedules import list_schedules
from rqlimit.store.store import Store

HOUR = 3600
DAY = 24 * HOUR


class World:
    """A namespace whose scripts read the time from a key. Its workers hold leases and tick, but run no jobs."""

    def __init__(self, url, namespace, client):
        self._client, self._clock = client, f"{namespace}:clock"
        clock = f'{{ redis.call("GET", "{self._clock}"), 0 }}'
        self.store = Store(url, namespace, patch=lambda source: source.replace('redis.call("TIME")', clock))
        self.workers = []
        self.midnight = (client.time()[0] // DAY + 1) * DAY
        self.set_clock(600)

    def set_clock(self, seconds):
        self.now = seconds
        self._client.set(self._clock, self.midnight + seconds)

    async def at(self, seconds):
        """Move the clock, and let every worker look."""
        self.set_clock(seconds)
        for _ in range(2):
            for worker in self.workers:
                await worker.look()

    async def start(self, module="shop", **tasks):
        app = App()
        apps.discard(app)
        app.attach(self.store)
        for name, options in tasks.items():
            function = lambda: None  # noqa: E731
            function.__module__ = module
            app.task(function, name=name, **options)
        self.set_clock(self.now + 1)
        self.workers.append(worker := SteppedWorker(self, app))
        await worker.look()
        await worker.look()
        return worker

    def queued(self, queue="default"):
        ids = [job_id.decode() for job_id in self._client.hkeys(self.store.key("jobs"))]
        return [
            each for each in ids if self.store.run(results.inspect(self.store, each)).header.queue == queue
        ]

    def listed(self):
        return {
            each.task: (each.description, each.next_run.timestamp() - self.midnight, each.is_served)
            for each in self.store.run(list_schedules(self.store))
        }

    def keys(self, pattern):
        return self._client.keys(self.store.key(pattern))


class SteppedWorker:
    def __init__(self, world, app):
        self.app, self.id, self._world = app, uuid.uuid4().hex, world
        world.store.run(exchanges.join(world.store, self.id, {"lease": 10**12}, app.definitions))
        self.ticker = Ticker(app, self.id)

    async def look(self):
        for entry in self.ticker._entries:
            entry.wake_at = 0
        await self.ticker.tick()
        await self.ticker.remove_dropped()

    def stop(self):
        self._world.workers.remove(self)
        self._world.store.run(exchanges.dismiss(self._world.store, self.id, []))


@pytest.fixture
def world(redis_url, namespace, redis_client):
    return World(redis_url, namespace, redis_client)


HOURLY = {"every": "1h", "overlap": True}


async def test_many_workers_make_one_job_for_each_tick_and_none_before_it(world):
    for _ in range(4):
        await world.start(report=HOURLY)
    for hour in (1, 2, 3):
        assert world.listed() == {"report": ("every 1h", hour * HOUR, True)}
        await world.at(hour * HOUR - 1)
        assert len(world.queued()) == hour - 1
        await world.at(hour * HOUR + hour - 1)  # ever later, and the next tick stays put
        assert len(world.queued()) == hour


async def test_a_worker_whose_clock_runs_ahead_cannot_tick_early(world):
    worker = await world.start(report=HOURLY)
    (entry,) = worker.ticker._entries
    entry._received_at -= 5 * HOUR
    assert entry.offer()[1]
    await worker.look()
    assert not world.queued()
    await world.at(HOUR)
    assert len(world.queued()) == 1


async def test_a_tick_whose_reply_is_lost_makes_one_job(proxy, namespace, redis_client):
    world = World(proxy.url, namespace, redis_client)
    worker = await world.start(report=HOURLY)
    world.set_clock(HOUR)
    worker.ticker._entries[0]._received_at -= HOUR  # so that its very next call offers the job
    proxy.drop_replies(matching=b"following")
    await world.at(HOUR)
    assert (proxy.dropped, len(world.queued())) == (1, 1)


async def test_downtime_is_made_up_for_by_one_run(world):
    (await world.start(report=HOURLY)).stop()
    await world.at(9 * HOUR + 100)
    assert world.listed() == {"report": ("every 1h", HOUR, False)}
    await world.start(report=HOURLY)
    await world.start(report=HOURLY)
    await world.at(9 * HOUR + 200)
    assert len(world.queued()) == 1
    assert world.listed() == {"report": ("every 1h", 10 * HOUR, True)}


async def test_ticks_are_skipped_until_the_previous_job_has_ended_and_are_not_owed(world):
    worker = await world.start(report={"every": "1h"})
    for hour in (1, 2, 3):
        await world.at(hour * HOUR)
    (first,) = world.queued()
    worker.app.job(first).cancel()
    await world.at(3 * HOUR + 60)
    assert not world.queued()
    await world.at(4 * HOUR)
    assert len(world.queued()) == 1


async def test_a_clock_that_steps_back_repeats_no_tick(world):
    await world.start(report=HOURLY)
    for moment in (HOUR, HOUR - 600, HOUR, HOUR + 1):
        await world.at(moment)
    assert len(world.queued()) == 1


async def test_a_clock_that_was_a_year_ahead_does_not_stop_the_schedule_for_a_year(world):
    await world.start(report=HOURLY)
    for moment in (365 * DAY, 700, HOUR):
        await world.at(moment)
    assert len(world.queued()) == 2


async def test_one_job_on_the_night_when_the_clocks_go_back(world):
    world.midnight = int(datetime(2036, 11, 2, 4, tzinfo=UTC).timestamp())
    world.set_clock(0)
    nightly = {"cron": "30 1 * * *", "timezone": "America/New_York", "overlap": True}
    worker = await world.start(report=nightly)
    for moment in range(900, 4 * HOUR, 900):
        await world.at(moment)
        assert len(world.queued()) == (moment >= 1.5 * HOUR)
        worker.stop()
        worker = await world.start(report=nightly)


async def test_a_changed_schedule_follows_a_rolling_deploy_and_its_rollback(world):
    await world.start(report=HOURLY)
    canary = await world.start(report={"cron": "30 * * * *", "overlap": True})
    await world.at(HOUR // 2)
    await world.at(HOUR)
    assert len(world.queued()) == 1
    assert world.listed() == {"report": ("cron 30 * * * * (UTC)", 1.5 * HOUR, True)}
    canary.stop()
    await world.at(HOUR + 10)
    await world.at(1.5 * HOUR)
    assert len(world.queued()) == 1
    await world.at(2 * HOUR)
    assert len(world.queued()) == 2


async def test_an_old_worker_does_not_take_over_while_any_new_one_lives(world):
    await world.start(report=HOURLY)
    await world.start(report={"every": "1d"})
    (await world.start(report={"every": "1d"})).stop()
    await world.at(HOUR)
    assert not world.queued()


async def test_a_canary_that_came_and_went_between_two_looks_costs_no_tick(world):
    await world.start(report=HOURLY)
    (await world.start(report={"every": "1d"})).stop()
    await world.at(HOUR + 1)
    assert len(world.queued()) == 1


async def test_other_options_follow_the_deploy_with_no_tick_lost_or_doubled(world):
    await world.start(report=HOURLY)
    await world.at(HOUR)
    await world.start(report={**HOURLY, "queue": "reports"})
    await world.at(2 * HOUR)
    assert (len(world.queued()), len(world.queued("reports"))) == (1, 1)


@pytest.mark.parametrize(("back_at", "runs"), [(3.5 * HOUR, 0), (5 * HOUR, 1)])
async def test_a_schedule_changed_in_downtime_catches_up_only_if_it_too_was_missed(world, back_at, runs):
    (await world.start(report={"cron": "0 3 * * *"})).stop()
    await world.at(back_at)
    await world.start(report={"cron": "0 4 * * *"})
    await world.at(back_at + 10)
    assert len(world.queued()) == runs


@pytest.mark.parametrize("new_code", [{"report": {}}, {"other": {}}], ids=["the schedule", "the task"])
async def test_a_removed_schedule_goes_with_the_last_old_worker_and_is_owed_nothing(world, new_code):
    old = await world.start(report=HOURLY, other={})
    await world.start(**new_code)
    assert list(world.listed()) == ["report"]
    old.stop()
    await world.at(5 * HOUR)
    assert not world.listed()
    assert not world.keys("schedules") + world.keys("holders:*")
    await world.start(report=HOURLY, other={})
    await world.at(5 * HOUR + 60)
    assert not world.queued()


async def test_another_app_leaves_a_schedule_alone_even_while_its_workers_are_down(world):
    (await world.start(report=HOURLY)).stop()
    await world.start(module="mail", digest={"every": "1d"})
    await world.start(module="search", index={})
    await world.at(2 * HOUR)
    assert world.listed() == {"report": ("every 1h", HOUR, False), "digest": ("every 1d", DAY, True)}
    await world.start(report=HOURLY)
    assert len(world.queued()) == 1


async def test_a_schedule_that_nobody_has_served_for_a_month_is_forgotten(world):
    world.midnight -= 32 * DAY
    world.set_clock(0)
    (await world.start(report=HOURLY)).stop()
    await world.start(module="search", index={})
    assert not world.keys("schedules") + world.keys("holders:*")


async def test_workers_that_have_gone_do_not_pile_up(world, redis_client):
    worker = await world.start(report=HOURLY)
    for _ in range(30):
        newer = await world.start(report=HOURLY)
        worker.stop()
        worker = newer
    assert redis_client.zcard(world.store.key("holders:report")) <= 3


async def test_a_job_that_cannot_be_made_holds_up_no_other_schedule(world):
    tokens = Rate("tokens", 10)
    await world.start(
        broken={**HOURLY, "limits": [tokens.costing(lambda: 1 / 0)]},
        huge={**HOURLY, "limits": [tokens.costing(lambda: 11)]},
        **{f"report {number} ü|%": HOURLY for number in range(60)},
    )
    await world.at(HOUR)
    assert len(world.queued()) == 60
    assert {next_run for _, next_run, _ in world.listed().values()} == {2 * HOUR}
    assert "report 7 ü|%" in world.listed()
