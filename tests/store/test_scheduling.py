"""The scheduler's rules, one at a time, under a frozen clock."""

import itertools
import random

import pytest

from rqlimit.store import controls
from rqlimit.store.controls import Declaration
from rqlimit.store.exchanges import report
from rqlimit.store.submissions import Placing
from tests.support.rig import ERROR, Rig, rate

pytestmark = pytest.mark.real_redis


@pytest.fixture
def rig(redis_url):
    with Rig(redis_url) as rig:
        yield rig


def start_times(rig, count):
    """Milliseconds from now at which a worker that sleeps until each due time starts jobs."""
    began, times = rig.now, []
    while True:
        times += [(rig.now - began) / 1000] * len(rig.claim())
        if len(times) >= count:
            return times
        rig.advance((rig.due() - rig.now) / 1000)


def test_priority_comes_first_and_then_run_at(rig):
    [late] = rig.enqueue(placing=Placing(delay=20))
    [soon] = rig.enqueue(placing=Placing(delay=10))
    plain, low, high = rig.enqueue(2), rig.enqueue(priority=-100), rig.enqueue(priority=100)
    rig.advance(30)
    assert rig.claim() == [*high, *plain, soon, late, *low]


def test_ageing_lifts_old_work_above_new(rig):
    rig.run(controls.change_queue, "default", {"aging": 1000})
    old = rig.enqueue(priority=-2)
    rig.advance(3000)
    new, urgent = rig.enqueue(), rig.enqueue(priority=2)
    assert rig.claim() == [*urgent, *old, *new]


def test_keys_take_turns(rig):
    big, small = rig.enqueue(4, fair="big"), rig.enqueue(2, fair="small")
    assert rig.claim() == [big[0], small[0], big[1], small[1], *big[2:]]


def test_a_limit_of_unknown_size_blocks_until_it_is_declared(rig):
    jobs = rig.enqueue(3, gates={"slots": 1})
    assert rig.claim() == []
    rig.declare(slots=Declaration(2))
    assert rig.claim() == jobs[:2]


def test_a_wake_up_is_not_lost_on_a_cancelled_blocked_or_unserved_waiter(rig):
    rig.declare(slots=Declaration(1), other=Declaration(1))
    rig.enqueue(gates={"slots": 1})
    running = rig.claim()
    cancelled = rig.enqueue(gates={"slots": 1}, fair="a")
    rig.enqueue(gates={"slots": 1, "other": 1})
    last = rig.enqueue(gates={"slots": 1}, fair="b")
    rig.enqueue(gates={"slots": 1}, queue="unserved", priority=1)
    assert rig.claim(queues=["default", "unserved"]) == []
    rig.change_limit("other", paused={"by": "test"})
    rig.exchange(succeeded=running)
    rig.manage("cancel", "", *cancelled)
    assert rig.claim() == []
    rig.advance(250)  # The hold of the unserved queue lapses.
    assert rig.claim() == last


def test_two_blocked_queues_do_not_wake_each_other(rig):
    rig.declare(slots=Declaration(1))
    for queue, fair in itertools.product("ab", "xy"):
        rig.enqueue(2, queue=queue, fair=fair, gates={"slots": 1})
    assert len(rig.claim(queues="ab")) == 1
    assert rig.exchange(10, queues="ab").wait_ms == -1
    assert rig.redis.keys(rig.key("wake:*")) == []


def test_a_hold_lets_a_heavy_job_start(rig):
    rig.declare(slots=Declaration(3))
    rig.enqueue(20, gates={"slots": 1})
    running = rig.claim()
    heavy = rig.enqueue(gates={"slots": 3}, fair="heavy")
    for _ in range(4):  # The light lane has one turn before it.
        running += rig.claim(succeeded=[running.pop(0)])
    assert running == heavy


def test_a_hold_lets_a_job_with_two_busy_limits_start(rig):
    rig.declare(a=Declaration(1), b=Declaration(1))
    rig.enqueue(20, gates={"a": 1})
    rig.enqueue(20, gates={"b": 1})
    running = rig.claim()
    both = rig.enqueue(gates={"a": 1, "b": 1})
    for _ in range(6):
        if running != both:
            running += rig.claim(succeeded=[running.pop(0)])
    assert running == both


def test_a_hold_that_wastes_its_limit_lapses_after_twice_as_long_each_time(rig):
    rig.declare(slots=Declaration(1))
    rig.enqueue(10, gates={"slots": 1})
    running = rig.claim()
    rig.enqueue(gates={"slots": 1}, queue="slow", priority=1)
    for idle_ms in (250, 500, 1000):
        assert rig.claim(queues=["slow"]) == []
        assert rig.claim(succeeded=running) == []
        rig.advance(idle_ms - 1)
        assert rig.claim() == []
        rig.advance(1)
        running = rig.claim()
        assert len(running) == 1


def test_a_job_above_a_lowered_size_parks_only_its_lane(rig):
    rig.declare(slots=Declaration(5))
    heavy, light = rig.enqueue(gates={"slots": 3}, fair="heavy"), rig.enqueue(2, gates={"slots": 1})
    rig.change_limit("slots", size=2)
    assert rig.claim() == light
    assert "hold" not in rig.gate("slots")
    rig.change_limit("slots", size=False)
    assert rig.claim() == heavy


def test_a_rate_is_paced_and_fully_used(rig):
    rig.declare(calls=rate(10))
    rig.enqueue(31, gates={"calls": 1})
    times = start_times(rig, 31)
    assert all(100 <= later - earlier <= 104 for earlier, later in itertools.pairwise(times))
    assert all(later - earlier >= 1025 for earlier, later in zip(times, times[10:], strict=False))


def test_a_burst_starts_at_once_and_a_first_delay_waits_once(rig):
    rig.declare(calls=rate(10, burst=3, first_delay=500))
    rig.enqueue(4, gates={"calls": 1})
    assert start_times(rig, 4) == [500, 500, 500, 603]


def test_a_refund_wakes_a_waiter_and_a_debt_delays_the_next(rig):
    rig.declare(tokens=rate(100, burst=100))
    first, second, _ = rig.enqueue(3, gates={"tokens": 60})
    assert rig.claim() == [first]
    assert rig.claim(reports=[report("settle", first, gate="tokens", change=-40)]) == [second]
    rig.advance(900)
    rig.exchange(reports=[report("settle", second, gate="tokens", change=50)])
    assert start_times(rig, 1) == [1026]


def test_a_pause_never_shortens_and_work_restarts_paced_in_its_old_order(rig):
    rig.declare(calls=rate(10, burst=10))
    jobs = rig.enqueue(2, gates={"calls=a": 1})
    assert rig.claim() == jobs
    pauses = [report("defer", jobs[1], pause=["calls=a"], delay=5000)]
    rig.exchange(reports=[*pauses, report("defer", jobs[0], pause=["calls=a"], delay=10)])
    other = rig.enqueue(gates={"calls=b": 1})
    rig.advance(4999)
    assert rig.claim() == other
    rig.advance(2)
    assert rig.claim() == jobs[:1]


def test_looking_at_a_job_does_not_disturb_its_rate(rig):
    rig.declare(calls=rate(6, burst=6))
    for cost in (1, 2, 3):
        rig.enqueue(gates={"calls": cost})
        assert rig.claim()
        rig.advance(300)
    [waiting] = rig.enqueue(gates={"calls": 3})
    rig.advance(200)
    assert rig.fate(waiting) == "queued"
    assert start_times(rig, 1) == [226]


def test_lowering_a_rate_stretches_a_wait_to_a_window_at_most(rig):
    rig.declare(tokens=rate(90_000))
    rig.enqueue(gates={"tokens": 50_000})
    rig.enqueue(gates={"tokens": 1})
    assert len(rig.claim()) == 1
    rig.change_limit("tokens", size=10)
    assert start_times(rig, 1) == [1026]


def test_an_ordered_key_is_kept_through_a_retry(rig):
    rig.declare(order=Declaration(1, ordered=True))
    first, second = rig.enqueue(2, gates={"order=a": 1})
    assert rig.claim() == [first]
    assert rig.claim(reports=[report("retry", first, ERROR, delay=100)]) == []
    rig.advance(101)
    assert rig.claim() == [first]
    assert rig.claim(succeeded=[first]) == [second]


def test_one_call_parks_a_bounded_number_of_lanes_and_asks_for_another(rig):
    rig.submit([rig.submission(gates={f"undeclared={key}": 1}) for key in range(1000)])
    [free] = rig.enqueue()
    replies = [rig.exchange(10) for _ in range(7)]  # A lane and its gate are two of a call's 300 steps.
    assert [(reply.wait_ms, reply.claims[:1]) for reply in replies] == [
        *[(0, [])] * 6,
        (-1, [free.encode()]),
    ]


def commands_per_job(server, tenants, models):
    with Rig(server.url) as rig:
        rig.declare(tenant=Declaration(3), calls=rate(100), tokens=rate(1000))
        jobs = [
            rig.submission(
                gates={
                    f"tenant={n % tenants}": 1,
                    f"calls={n % models}": 1,
                    f"tokens={n % models}": 5 + n % 11,
                }
            )
            for n in range(2000)
        ]
        rig.submit(jobs)
        rig.redis.config_resetstat()
        started, running = 0, []
        while started < 300:
            running = rig.claim(10, succeeded=running)
            started += len(running)
            rig.advance(0 if running else max(0, rig.due() - rig.now) / 1000)
        return rig.redis.info("stats")["total_commands_processed"] / started


@pytest.mark.parametrize("models", [1, 2])
def test_work_per_job_does_not_grow_with_tenants_under_shared_saturated_rates(own_server, models):
    server = own_server()
    assert commands_per_job(server, 2000, models) <= 2 * commands_per_job(server, 10, models)


def test_a_lead_makes_a_rate_count_a_job_from_when_it_will_start(rig):
    rig.declare(pace=rate(1))
    rig.enqueue(3, gates={"pace": 1})
    assert len(rig.claim(lead_ms=40)) == 1
    assert start_times(rig, 2) == [1026 + 40, 2 * 1026 + 40]


def grant_behind_a_small_one(rig):
    """A job of 900 tokens, granted before the date that a lead gave to an earlier bucket of one token."""
    rig.declare(tokens=rate(1000, burst=1000))
    rig.enqueue(gates={"tokens": 1})
    rig.claim(lead_ms=40)
    rig.advance(20)
    rig.enqueue(gates={"tokens": 900})
    return rig.claim(lead_ms=40)[0]


@pytest.mark.parametrize("kind", ["settle", "release"])
def test_a_grant_that_was_dated_ahead_is_refunded_in_full(rig, kind):
    job = grant_behind_a_small_one(rig)
    rig.exchange(reports=[report(kind, job, gate="tokens", change=-900, unused=True)])
    assert rig.gate("tokens")["total"] == 1
    rig.enqueue(gates={"tokens": 900})
    assert len(rig.claim()) == 1


def test_a_grant_that_was_dated_ahead_counts_once_when_it_is_redated(rig):
    job = grant_behind_a_small_one(rig)
    rig.advance(100)
    rig.exchange(reports=[report("redate", job)])
    assert rig.gate("tokens")["total"] == 901


@pytest.mark.parametrize("seed", range(3))
def test_a_rate_holds_with_mixed_leads_refunds_and_late_starts(rig, seed):
    choose, costs, starts, running = random.Random(seed), {}, {}, []
    rig.declare(tokens=rate(100, period=200, burst=100))
    for cost in choose.choices([1, 5, 40], k=400):
        costs[rig.enqueue(gates={"tokens": cost})[0]] = cost
    for _ in range(400):
        reports = []
        for job in choose.sample(running, len(running) // 2):
            running.remove(job)
            if choose.random() < 0.3 and starts[job] < rig.now:
                reports.append(report("redate", job))
                starts[job] = rig.now
            else:
                refund = costs[job] * choose.choice([0.5, 1])
                reports.append(report("settle", job, gate="tokens", change=-refund))
                costs[job] -= refund
        lead_ms = choose.choice([0, 20, 100])
        started = rig.claim(reports=reports, lead_ms=lead_ms)
        starts |= dict.fromkeys(started, rig.now + lead_ms * 1000)
        running += started
        in_window = sum(costs[job] for job, start in starts.items() if start > rig.now - 225_000)
        assert in_window <= rig.gate("tokens").get("total", 0)
        assert in_window <= 100 or not started
        rig.advance(choose.choice([1, 5, 30]))
    assert len(starts) > 100


def test_lanes_that_share_no_gate_hang_in_the_root(rig):
    rig.declare(a=Declaration(1), b=Declaration(1), c=Declaration(1))
    first, second = (rig.enqueue(2, gates={f"{limit}={key}": 1 for limit in "abc"}) for key in "xy")
    assert rig.redis.keys(rig.key("branch:*")) == [rig.key("branch:default")]
    assert rig.claim() == [first[0], second[0]]
    assert rig.claim(succeeded=second[:1]) == second[1:]
    assert rig.claim(succeeded=first[:1]) == first[1:]


def test_a_better_lane_keeps_the_lead_among_many_that_take_turns(rig):
    rig.declare(slots=Declaration(100))
    urgent = [rig.enqueue(3, gates={f"slots=u{key}": 1}, priority=1) for key in range(5)]
    others = [rig.enqueue(2, gates={f"slots={key}": 1}) for key in range(20)]
    in_turns = [job for lanes in (urgent, others) for turn in zip(*lanes, strict=True) for job in turn]
    assert rig.claim() == in_turns


def test_headers_past_the_numbered_ones_are_stored_in_full(rig):
    jobs = rig.submit([rig.submission(task=f"task{number}") for number in range(1010)])
    assert rig.redis.hlen(rig.key("headers")) == 2 * 1000
    claims = [part for _ in range(6) for part in rig.exchange(200).claims]
    assert claims[1::3] == [f'{{"task":"task{n}"}}\n{job}'.encode() for n, job in enumerate(jobs)]
