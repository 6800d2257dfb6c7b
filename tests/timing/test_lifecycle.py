"""Snooze, random delays, resources, hooks, and a worker inside a program."""

import asyncio
import contextlib
import time
from collections import Counter

import pytest

from rqlimit import (
    ConfigurationError,
    Exponential,
    Normal,
    Pareto,
    Retry,
    Snooze,
    TaskFailed,
    Uniform,
    Worker,
    aenqueue_many,
    current,
    enqueue_many,
    resource,
)


def test_one_slot_polls_a_thousand_operations_with_no_attempt_used(project):
    tasks = project.tasks("""
        seen = set()

        @task(concurrency=1)
        async def poll(number):
            seen.add(number)
            if len(seen) < 1000:
                raise Snooze("200ms")
            return current().attempt
    """)
    jobs = enqueue_many(tasks.poll.prepare(number) for number in range(1000))
    project.worker("--concurrency", 1)
    assert {job.result(60) for job in jobs} == {1}


async def test_a_snooze_lasts_its_delay_and_its_group_waits_for_it(app, workers):
    times = []

    @app.task
    def poll():
        times.append(time.monotonic())
        if len(times) < 3:
            raise Snooze(0.1)

    async with workers(), app.group(concurrency=1) as group:
        await group.aenqueue(poll)
    assert [times[1] - times[0] >= 0.099, times[2] - times[1] >= 0.099] == [True, True]


async def test_a_snooze_ends_at_its_deadline_and_a_retry_by_hand_starts_it_afresh(app, workers):
    attempts = []

    @app.task(retry=3)
    async def poll():
        attempts.append(current().attempt)
        raise Snooze("1h", deadline=0.1)

    async with workers():
        job = await poll.aenqueue()
        with pytest.raises(TaskFailed, match="deadline of 100ms"):
            await job.aresult(20)
        assert attempts == [1, 1]
        await job.aretry()
        with pytest.raises(TaskFailed):
            await job.aresult(20)
    assert attempts == [1, 1, 1, 1]


@pytest.mark.parametrize(
    "delay", [Uniform(100, 200), Normal(150, 5, skew=2), Exponential(10**5), Pareto(100, 2)], ids=repr
)
def test_each_job_draws_its_own_delay(app, delay):
    task = app.task(lambda: None, name="later", delay=delay)
    times = sorted(job.info().run_at for job in enqueue_many([task.prepare()] * 30))
    assert (times[-1] - times[0]).total_seconds() > 2


async def test_random_delays_hold_back_a_job_a_retry_and_a_snooze(app, workers):
    pause, times = Uniform(0.1, 0.15), [time.monotonic()]

    @app.task(delay=pause, retry=Retry(1, backoff=0, jitter=pause))
    async def thrice():
        times.append(time.monotonic())
        if len(times) < 4:
            raise OSError if len(times) == 2 else Snooze(pause)

    async with workers():
        times[0] = time.monotonic()
        await (await thrice.aenqueue()).aresult(20)
    assert [times[step + 1] - times[step] >= 0.099 for step in range(3)] == [True] * 3


def test_each_process_makes_a_resource_once_and_closes_it_after_its_hooks(project):
    tasks = project.tasks("""
        @resource
        def model():
            record("load")
            yield "model"
            record("unload")

        @resource(retain="1h")
        async def pool():
            record("connect")
            yield "pool"
            record("disconnect")

        @task
        def blocking():
            with model():
                record("using")
                wait_for("go")

        @task
        async def awaiting():
            async with pool():
                record("using")
                await await_for("go")

        for moment in ("start", "ready", "drain", "stop"):
            getattr(app, f"on_{moment}")(lambda moment=moment: record(moment))
    """)
    workers = [project.worker("--concurrency", 4).ready() for _ in range(2)]
    jobs = [tasks.blocking.enqueue() for _ in range(8)]
    project.wait_for("using", 8)
    project.open("go")
    for job in jobs:
        job.result(30)
    (project.folder / "go.latch").unlink()
    jobs = [tasks.awaiting.enqueue() for _ in range(8)]
    project.wait_for("using", 16)
    for worker in workers:
        worker.signal()
    project.wait_for("drain", 2)
    assert not project.events("stop")
    project.open("go")
    assert [worker.wait() for worker in workers] == [0, 0]
    life = ["start", "ready", "load", *["using"] * 4, "connect", *["using"] * 4, "drain", "stop"]
    for pid in {event["pid"] for event in project.events()}:
        assert [e["event"] for e in project.events() if e["pid"] == pid] == [*life, "disconnect", "unload"]


async def test_a_resource_closes_once_idle_and_never_under_a_job(app, workers, until):
    log = []

    @resource(retain=0.05)
    async def pool():
        log.append("open")
        yield
        log.append("close")

    @app.task
    async def use(seconds):
        async with pool():
            await asyncio.sleep(seconds)
            log.append("used")

    async with workers(1):
        await aenqueue_many([use.prepare(0), use.prepare(0.3)])
        await until(lambda: "close" in log)
        await (await use.aenqueue(0)).aresult(20)
    assert log == ["open", "used", "used", "close", "open", "used", "close"]


async def test_a_worker_that_stops_leaves_a_resource_to_those_who_still_use_it(app):
    log = []

    @resource
    async def pool():
        yield
        log.append("close")

    async with pool():
        async with Worker(app):
            pass
        log.append("still in use")
    async with Worker(app):
        pass
    assert log == ["still in use", "close"]


@pytest.mark.parametrize("is_async", [False, True])
async def test_job_hooks_see_each_attempt_and_their_errors_stop_nothing(app, workers, is_async):
    log = []

    async def broken(*_):
        raise RuntimeError("a bug in a hook")

    for register in (app.before_job, app.on_success, app.on_retry, app.on_failure):
        register(broken)
        register(lambda job, *what, name=register.__name__: log.append((job.job_id, name, *map(repr, what))))
    app.around_job(lambda job: 1 / 0)
    app.around_job(lambda job: contextlib.suppress(Exception))

    def work(good_attempt):
        if current().attempt != good_attempt:
            raise OSError(current().attempt)
        return "done"

    async def awork(good_attempt):
        return work(good_attempt)

    task = app.task(awork if is_async else work, retry=Retry(1, backoff=0))
    async with workers():
        recovers, fails = await aenqueue_many([task.prepare(2), task.prepare(0)])
        assert await recovers.aresult(20) == "done"
        with pytest.raises(TaskFailed, match="OSError"):
            await fails.aresult(20)
    start = [("before_job",), ("on_retry", "OSError(1)"), ("before_job",)]
    assert [entry[1:] for entry in log if entry[0] == recovers.id] == [*start, ("on_success", "'done'")]
    assert [entry[1:] for entry in log if entry[0] == fails.id] == [*start, ("on_failure", "OSError(2)")]


async def test_a_batch_calls_the_hooks_for_an_ending_once_for_each_item(app, workers):
    counts = Counter()
    app.before_job(lambda job: counts.update(["before"]))
    app.on_success(lambda job, result: counts.update([job.job_id]))
    echo = app.batch_task(name="echo", size=3, wait="1h")(lambda items: items)
    jobs = await aenqueue_many(echo.prepare(number) for number in range(3))
    async with workers(1, burst=True):
        pass
    assert counts == Counter(["before", *(job.id for job in jobs)])


@pytest.mark.parametrize("moment", ["start", "ready"])
def test_an_error_at_start_up_stops_the_worker_clearly(project, moment):
    tasks = project.tasks(f"""
        @app.on_{moment}
        async def connect():
            raise OSError("no database")

        @task
        def work(): ...
    """)
    job, worker = tasks.work.enqueue(), project.worker()
    assert worker.wait() != 0
    assert f"on_{moment} hook connect failed" in worker.output
    assert "no database" in worker.output
    assert job.status() == "queued"


async def test_an_error_at_start_up_is_raised_by_async_with(app, redis_client):
    app.on_ready(lambda: 1 / 0)
    with pytest.raises(ConfigurationError, match="on_ready") as raised:
        async with Worker(app):
            pytest.fail("The block ran.")
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert not redis_client.exists(app.store.key("leases"))


async def test_errors_in_the_last_hooks_do_not_stop_the_shutdown(app):
    log = []
    for register in (app.on_drain, app.on_stop):
        register(lambda: 1 / 0)
        register(lambda name=register.__name__: log.append(name))
    async with Worker(app):
        pass
    assert log == ["on_drain", "on_stop"]


async def test_an_embedded_worker_shares_the_loop_finishes_its_jobs_and_leaves_no_task(app):
    has_started, before = asyncio.Event(), asyncio.all_tasks()

    @app.task
    async def work():
        has_started.set()
        await asyncio.sleep(0.1)
        return id(asyncio.get_running_loop())

    app.task(lambda: None, name="hourly", every="1h")
    worker = Worker(app)
    for _ in range(2):
        has_started.clear()
        async with worker:
            job = await work.aenqueue()
            await has_started.wait()
        assert job.result(0) == id(asyncio.get_running_loop())
    assert asyncio.all_tasks() <= before


async def test_an_error_in_the_block_hands_back_the_jobs_that_outlast_the_grace(app):
    has_started = asyncio.Event()

    @app.task
    async def hang():
        has_started.set()
        await asyncio.Future()

    job = await hang.aenqueue()
    with pytest.raises(KeyError):
        async with Worker(app, grace=0.05):
            await has_started.wait()
            raise KeyError
    assert job.status() == "queued"
