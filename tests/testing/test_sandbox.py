import asyncio
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

import rqlimit
from rqlimit import App, Concurrency, Rate, Retry, current
from rqlimit.testing import Sandbox, as_job
from tests.support.workers import busiest_window


@dataclass
class Order:
    number: int


@pytest.fixture
def sandbox(rqlimit_sandbox):
    return rqlimit_sandbox


@pytest.fixture
def echo(app):
    return app.task(lambda value: value, name="echo")


def whose_process():
    return os.getpid()


def test_jobs_wait_until_drained_and_run_by_priority(sandbox, app):
    ran = []

    @app.task
    def ship(order: Order, *, fast=False):
        ran.append(order.number)

    ship.enqueue(Order(1))
    ship.using(priority=5).enqueue(Order(2), fast=True)
    assert [(job.args, job.kwargs) for job in sandbox.enqueued(ship)] == [
        ((Order(1),), {}),
        ((Order(2),), {"fast": True}),
    ]
    assert (ran, sandbox.enqueued("another")) == ([], [])
    assert sandbox.drain() == 2
    assert (ran, sandbox.enqueued()) == ([2, 1], [])


def test_drain_follows_jobs_into_other_queues_and_apps(sandbox, app, namespace):
    last = App(namespace=f"{namespace}-other").task(lambda: None, name="last")
    middle = app.task(lambda: last.enqueue().id, name="middle", queue="a:1")
    app.task(lambda: middle.enqueue().id, name="first").enqueue()
    assert sandbox.drain() == 3


def test_a_delay_ends_exactly(sandbox, echo):
    rqlimit.enqueue_many(echo.using(delay="1h").prepare(number) for number in range(3))
    assert sandbox.drain() == sandbox.advance(3599.99) == 0
    assert sandbox.advance("10ms") == 3


def test_advance_goes_through_retries(sandbox, app):
    began, times = sandbox.now, []

    @app.task(retry=Retry(2, backoff=600, factor=1, jitter=False))
    def flaky():
        times.append(round((sandbox.now - began).total_seconds()))
        raise ValueError(current().attempt)

    flaky.enqueue()
    assert sandbox.advance("20m") == 3
    assert times == [0, 600, 1200]
    assert [error.message for error in sandbox.failed(flaky)[0].errors] == ["1", "2", "3"]


def test_a_rate_holds_by_the_sandbox_clock_alone(sandbox, app):
    times = []
    note = app.task(lambda: times.append(sandbox.now.timestamp()), name="note", rate="2/100ms")
    rqlimit.enqueue_many(note.prepare() for _ in range(8))
    assert sandbox.drain() == 1
    time.sleep(0.3)
    assert sandbox.drain() == 0
    assert sandbox.advance("1s") == 7
    assert busiest_window(times, 0.1) == 2


def test_a_slow_machine_voids_no_grant(sandbox, app):
    @app.task(rate="2/10ms", key="tenant")
    async def stall(tenant):
        time.sleep(0.1)

    sandbox.concurrency = 2
    rqlimit.enqueue_many(stall.prepare(tenant) for tenant in "ab")
    assert sandbox.drain() == 2
    assert sandbox.enqueued() == []


def test_results_expire_by_the_sandbox_clock(sandbox, app, echo):
    job_id = echo.enqueue(1).id
    sandbox.advance("59m")
    assert app.job(job_id).result() == 1
    sandbox.advance("2m")
    with pytest.raises(rqlimit.JobNotFound):
        app.job(job_id).result()


def test_the_clock_can_start_anywhere(echo):
    start = datetime(2020, 1, 1, tzinfo=UTC)
    with Sandbox(now=start) as sandbox:
        echo.using(at=start + timedelta(days=1)).enqueue(1)
        assert (sandbox.advance("23h"), sandbox.advance("1h")) == (0, 1)


def test_schedules_tick_only_when_asked_to(app):
    hours = []
    app.task(lambda: hours.append(sandbox.now.hour), name="report", cron="0 */6 * * *", timezone="UTC")
    with Sandbox(now=datetime(2030, 1, 1, 1, tzinfo=UTC)) as sandbox:
        assert sandbox.advance("1d") == 0
        sandbox.advance("1d", schedules=True)
    assert hours == [6, 12, 18, 0]


def test_waiting_runs_the_jobs_and_moves_the_clock(sandbox, app, echo):
    began, job = sandbox.now, echo.using(delay="1h").enqueue("late")
    with pytest.raises(rqlimit.ResultTimeout):
        job.result(timeout="10m")
    assert abs(sandbox.now - began - timedelta(minutes=10)) < timedelta(seconds=30)
    assert job.result() == "late"
    assert list(echo.map(range(5))) == [0, 1, 2, 3, 4]
    with app.group() as group:
        member = group.enqueue(echo, 1)
    assert member.status() == "succeeded"


def test_a_job_may_wait_for_a_delayed_child(sandbox, app, echo):
    parent = app.task(lambda: echo.using(delay="1h").enqueue(7).result(), name="parent").enqueue()
    assert sandbox.drain() == 2
    assert parent.result() == 7


def test_updates_groups_within_jobs_and_debouncing(sandbox, app, echo):
    @app.task
    async def fan_out():
        async with rqlimit.group(concurrency=2) as group:
            for number in range(3):
                await group.aenqueue(echo, number)
                yield number

    assert list(fan_out.enqueue().updates()) == [0, 1, 2]
    for number in range(3):
        job = echo.using(coalesce=rqlimit.Debounce("1m")).enqueue(number)
        assert sandbox.advance("50s") == 0
    assert (sandbox.advance("10s"), job.result()) == (1, 2)


def test_a_wait_that_cannot_end_is_an_error(sandbox, app, echo):
    app.queue("shut").pause()
    app.task(lambda: echo.using(queue="shut").enqueue(7).result(), name="parent").enqueue()
    with pytest.raises(rqlimit.RqlimitError, match="no length of time"):
        sandbox.drain()


def test_acquire_moves_the_clock_only_when_it_must_wait(sandbox, app, echo):
    rate, began = Rate("hourly", 1, per="1h", app=app), sandbox.now
    job = echo.enqueue(1)
    with rate.acquire():
        assert (sandbox.now, job.status()) == (began, "queued")
    with rate.acquire():
        assert timedelta(hours=1) <= sandbox.now - began < timedelta(minutes=62)


async def test_coroutines_run_on_the_loop_of_the_test(app):
    both, loop = asyncio.Barrier(2), asyncio.get_running_loop()

    @app.task
    async def meet():
        await both.wait()
        return asyncio.get_running_loop() is loop

    with Sandbox(concurrency=2) as sandbox:
        jobs = [await meet.aenqueue() for _ in range(2)]
        assert await sandbox.adrain() == 2
        jobs += [await meet.aenqueue() for _ in range(2)]
        assert await asyncio.gather(*(job.aresult() for job in jobs)) == [True] * 4


def test_process_tasks_and_batches_run_here(sandbox, app):
    isolated = app.task(whose_process, executor="process")
    sizes = app.batch_task(size=10, wait="1m")(lambda items: [len(items)] * len(items))
    assert isolated.enqueue().result() == os.getpid()
    assert [job.result() for job in [sizes.enqueue(n) for n in range(3)]] == [3, 3, 3]
    assert app.definitions[isolated.name].executor == "process"


def test_no_app_reaches_a_real_server(proxy, namespace, monkeypatch):
    monkeypatch.setenv("RQLIMIT_URL", proxy.url)
    monkeypatch.setenv("REDIS_URL", proxy.url)
    earlier = App(namespace=namespace).task(lambda: 1, name="earlier")
    real_job = earlier.enqueue()
    proxy.cut()
    accepted = proxy.accepted
    with Sandbox() as sandbox:
        later = App(proxy.url, namespace=namespace).task(lambda: 2, name="later")
        assert [earlier.enqueue().result(), later.enqueue().result()] == [1, 2]
        earlier.app.configure(proxy.url)
        earlier.enqueue()
        assert len(sandbox.enqueued(earlier)) == 1
        program = "import rqlimit; rqlimit.app.job('x').status()"
        assert (
            b"rqlimit-sandbox" in subprocess.run([sys.executable, "-c", program], capture_output=True).stderr
        )
    assert proxy.accepted == accepted
    assert os.environ["RQLIMIT_URL"] == proxy.url
    assert real_job.status() == "queued"


def test_the_plugin_imports_nothing_at_start_up():
    program = "import sys, pytest; old = {*sys.modules}; "
    program += "import rqlimit._pytest_plugin; print(*sys.modules.keys() - old)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert set(loaded.split()) == {"rqlimit", "rqlimit._pytest_plugin"}


def test_the_stand_in_records_and_refuses(app):
    tokens = Rate("tokens", 100)

    @app.task(limits=[tokens.costing(10)])
    def work():
        current().progress(step=current().attempt)
        current().settle(tokens, 4)
        return current().cancelled

    with as_job(work, attempt=3) as job:
        assert work() is False
        job.cancel()
        assert work() is True
        for wrong in (Rate("other", 1), Concurrency("slots", 1)):
            with pytest.raises(rqlimit.RqlimitError):
                job.settle(wrong, 1)
        with pytest.raises(rqlimit.UnstorableValue):
            job.progress(object())
        with pytest.raises(rqlimit.UnstorableValue):
            job.progress(bytes(100_000))
    assert (job.updates, job.settled) == ([{"step": 3}] * 2, {"tokens": 4})
    with pytest.raises(rqlimit.RqlimitError):
        work()
