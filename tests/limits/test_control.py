"""Declaring limits, settling costs, and changing things live."""

import asyncio
import time
from email.utils import formatdate

import pytest

import rqlimit
from rqlimit import Concurrency, ConfigurationError, Rate, RetryAfter, Worker, current
from rqlimit.runtime import verdicts


async def settled(app):
    """Run all that can run now, and no longer."""
    sentinel = app.task(name="sentinel", priority=-100)(lambda: None)
    for _ in range(2):
        await (await sentinel.aenqueue()).aresult(timeout=30)


def statuses(jobs):
    return "".join(job.status()[0] for job in jobs)


@pytest.mark.parametrize(
    ("text", "size", "period"),
    [
        ("10/s", 10, 1000),
        (" 500 per Minute ", 500, 60_000),
        ("3 / 10s", 3, 10_000),
        ("1_000/DAY", 1000, 86_400_000),
    ],
)
def test_rates_read_as_people_write_them(text, size, period):
    declared = Rate.parse("name", text).declaration
    assert (declared.size, declared.period) == (size, period)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": "0.5/s"}, "1/2s"),
        ({"rate": "10/fortnight"}, "not a duration"),
        ({"concurrency": 0}, "whole number"),
        ({"concurrency": 1, "key": "hots"}, 'Did you mean "host"'),
        ({"key": "host"}, "goes with"),
        ({"limits": [Rate("r", 1).costing(lambda pth: 1)]}, 'Did you mean "path"'),
        ({"limits": ["slots"]}, "Concurrency and Rate"),
        ({"limits": "slots"}, "not 'slots'"),
        ({"limits": 3}, "Concurrency and Rate"),
        ({"limits": [Rate("twice", 1), Rate("twice", 2)]}, "two ways"),
        ({"concurency": 1}, "Did you mean concurrency"),
    ],
)
def test_a_bad_declaration_fails_at_decoration(app, options, message):
    with pytest.raises(ConfigurationError, match=message):

        @app.task(**options)
        def fetch(host, path): ...


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per": "1m"},
        {"burst": 2},
        {"adaptive": True},
        {"first_delay": "2s"},
        {"margin": "1s"},
        {"margin": 0},
    ],
    ids=str,
)
def test_a_rate_prints_as_it_could_be_declared(options):
    rate = Rate("calls", 5, **options)
    assert eval(repr(rate)).declaration == rate.declaration


def test_a_cost_above_the_size_fails_at_enqueue_unless_an_operator_has_made_room(app):
    tokens = Rate("tokens", 100)
    spend = app.task(name="spend", limits=[tokens.by("user").costing("cost")])(lambda user, cost: None)
    tokens.set(200, key="big")
    with pytest.raises(rqlimit.CostTooHigh, match="'tokens' for the key 'small'"):
        spend.enqueue("small", 101)
    assert spend.enqueue("big", 101).status() == "queued"
    for cost in (-1, float("nan"), "7", None):
        with pytest.raises(rqlimit.InvalidArguments, match="cost"):
            spend.enqueue("big", cost)


async def test_a_refund_wakes_waiters_and_counts_once(app):
    tokens = Rate("tokens", 100, per="1h", burst=100)

    @app.task(limits=[tokens.costing(60)])
    async def call(actual):
        for _ in range(3):
            current().settle(tokens, actual)

    jobs = rqlimit.enqueue_many(call.prepare(actual) for actual in (10, 20, 11, 0))
    async with Worker(app):
        await jobs[2].aresult(timeout=30)
        await settled(app)
    assert statuses(jobs) == "sssq"  # 41 are spent, and 60 more do not fit.


async def test_debt_is_charged_and_a_failure_keeps_the_estimate(app):
    tokens = Rate("tokens", 100, per="1h", burst=100)

    @app.task(limits=[tokens.by("user").costing(40), Concurrency("one", 1).by("user")])
    def call(user):
        if user == "fails":
            raise ValueError
        current().settle(tokens, 70)

    jobs = rqlimit.enqueue_many(call.prepare(user) for user in ("owes", "fails") for _ in range(3))
    async with Worker(app):
        with pytest.raises(rqlimit.TaskFailed):
            await jobs[4].aresult(timeout=30)
        await jobs[0].aresult(timeout=30)
        await settled(app)
    assert statuses(jobs) == "sqqffq"


async def test_retry_after_takes_an_http_date_and_works_without_a_rate(app):
    times = []

    @app.task
    async def call():
        times.append(time.time())
        if len(times) == 1:
            raise RetryAfter(formatdate(int(times[0]) + 2, usegmt=True))
        return current().attempt

    async with Worker(app):
        assert await (await call.aenqueue()).aresult(timeout=30) == 1
    assert times[1] >= int(times[0]) + 2 - 0.5  # Less the way from Redis, whose clock it is measured on.


async def test_a_job_that_is_put_off_for_a_day_fails(app, monkeypatch):
    assert verdicts.LONGEST_DEFERRAL_MS == 24 * 3600 * 1000
    monkeypatch.setattr(verdicts, "LONGEST_DEFERRAL_MS", 200)

    @app.task(rate="100/s", retry=5)
    async def call():
        raise RetryAfter(0.05)

    async with Worker(app):
        with pytest.raises(rqlimit.TaskFailed, match="RetryAfter"):
            await (await call.aenqueue()).aresult(timeout=30)


async def test_resizing_pausing_and_resetting_apply_to_the_backlog(app):
    calls = Rate("calls", 1, per="1h")
    call = app.task(name="call", limits=[calls.by("user")])(lambda user: None)
    calls.pause()
    jobs = rqlimit.enqueue_many(call.prepare(user) for user in "aabbcc")
    async with Worker(app):
        await settled(app)
        assert statuses(jobs) == "qqqqqq"
        await calls.apause(key="c")
        await calls.aresume()
        await settled(app)
        assert statuses(jobs) == "sqsqqq"
        await calls.aset(1_000_000, key="a")
        await jobs[1].aresult(timeout=30)
        await calls.aset(1, key="b")
        await calls.aset(1_000_000)
        await calls.aresume(key="c")
        await jobs[5].aresult(timeout=30)
        assert statuses(jobs) == "sssqss"
        await calls.areset(key="b")
        await app.queue().await_idle(timeout=30)


async def test_a_paused_queue_waits_and_is_not_idle(app):
    job = app.task(name="call", queue="mail")(lambda: None).enqueue()
    app.queue("mail").pause()
    async with Worker(app, queues=["mail", "default"]):
        await settled(app)
        with pytest.raises(rqlimit.QueueBusy):
            await app.queue("mail").await_idle(timeout=0)
        await app.queue("mail").aresume()
        await job.aresult(timeout=30)


async def test_first_delay_makes_a_new_key_wait_once(app):
    @app.task(limits=[Rate("calls", 1000, per="1h", burst=10, first_delay="1s")])
    async def call():
        return time.monotonic()

    async with Worker(app):
        began = time.monotonic()
        assert await (await call.aenqueue()).aresult(timeout=30) >= began + 0.99
        job = await call.aenqueue()
        await settled(app)
        assert job.status() == "succeeded"


@pytest.fixture
def order(app):
    order = []

    @app.task(name="note", fair_key="tenant")
    async def note(tenant, label=""):
        order.append(tenant + label)

    return order


async def test_fair_keys_take_turns_with_no_limit(app, order):
    note = app.tasks["note"]
    rqlimit.enqueue_many(note.prepare(tenant) for tenant in "aaaabb")
    note.using(fair_key="a").enqueue("c")
    await Worker(app, concurrency=1, burst=True).arun()
    assert "".join(order) == "ababaac"


async def test_reprioritize_promotes_and_demotes_a_waiting_job(app, order):
    jobs = rqlimit.enqueue_many(app.tasks["note"].prepare("", label) for label in "abc")
    assert jobs[2].reprioritize(5)
    assert jobs[0].reprioritize(-5)
    await Worker(app, concurrency=1, burst=True).arun()
    assert order == ["c", "b", "a"]
    assert not jobs[0].reprioritize(1)


async def test_aging_lets_old_work_rise_past_other_lanes(app, order):
    note = app.tasks["note"]
    note.using(priority=-3).enqueue("old")
    await asyncio.sleep(0.1)
    note.using(priority=100).enqueue("urgent")
    note.enqueue("new")
    app.queue().set(aging="20ms")
    await Worker(app, concurrency=1, burst=True).arun()
    assert order.index("old") < order.index("new")
    assert order.index("urgent") < order.index("new")


async def test_jobs_that_end_together_under_a_widened_ordered_limit_all_get_outcomes(app):
    slots = Concurrency("hooks", 1, ordered=True)

    @app.task(limits=[slots])
    async def deliver(number):
        return number

    slots.set(3)
    jobs = rqlimit.enqueue_many(map(deliver.prepare, range(7)))
    async with Worker(app):
        assert [await job.aresult(timeout=30) for job in jobs] == list(range(7))
