"""Schedules in running workers."""

import asyncio
import itertools
import time

import pytest

from rqlimit import App, Worker
from rqlimit.runtime.ticker import tick_forever
from rqlimit.store.schedules import list_schedules
from tests.support.servers import wait_until
from tests.support.workers import peak


def listed(app):
    return app.store.run(list_schedules(app.store))


def test_three_workers_make_one_job_a_tick_and_outlive_two_of_them(project):
    tasks = project.tasks("""
        @task(every="200ms", overlap=True)
        async def beat():
            record("beat", job=current().job_id, enqueued_micros=int(current().place))

        @task(cron="* * * * * *", timezone="Asia/Kathmandu", queue="other")
        def second():
            record("second")
    """)
    workers = [project.worker("--queue", "default", "--queue", "other", "--lease", "2s") for _ in range(3)]
    for worker in workers:
        worker.ready()
    project.wait_for("beat", len(project.events("beat")) + 10)
    workers[0].kill()
    workers[1].stop()
    project.wait_for("second", len(project.events("second")) + 1)
    beats = project.wait_for("beat", len(project.events("beat")) + 3)
    ticks = {beat["job"]: beat["enqueued_micros"] // 200_000 for beat in beats}
    assert len(set(ticks.values())) == len(ticks)
    assert {(each.description, each.is_served) for each in listed(tasks.app)} == {
        ("every 200ms", True),
        ("cron * * * * * * (Asia/Kathmandu)", True),
    }


def test_a_slow_run_skips_ticks_unless_it_may_overlap_and_a_failure_ends_it(project):
    project.tasks("""
        @task(every="50ms")
        def alone():
            record("alone")
            wait_for("go")
            raise ValueError

        @task(every="50ms", overlap=True, concurrency=4)
        async def together():
            record("together")
            await await_for("go")
    """)
    project.worker(), project.worker()
    project.wait_for("alone")
    project.wait_for("together", 4)
    time.sleep(0.3)
    assert (len(project.events("alone")), len(project.events("together"))) == (1, 4)
    project.open("go")
    project.wait_for("alone", 3)


def test_a_rolling_deploy_removes_a_schedule_and_a_rollback_restores_it(project):
    source = """
        @task(name="beat", every={})
        def beat():
            record("beat")
    """
    old_code, new_code = project.tasks(source.format(0.05)), project.tasks(source.format(None))
    old = project.worker(module=old_code)
    project.wait_for("beat")
    project.worker(module=new_code).ready()
    old.stop()
    assert not listed(new_code.app)
    new_code.app.queue().wait_idle(timeout=30)
    count = len(project.events("beat"))
    time.sleep(0.3)
    assert len(project.events("beat")) == count
    project.worker(module=old_code)
    project.wait_for("beat", count + 2)


def test_ticks_go_on_after_redis_has_restarted_without_its_data(project, own_server, monkeypatch):
    server = own_server()
    monkeypatch.setenv("RQLIMIT_URL", server.url)
    project.tasks("""
        @task(every="100ms")
        async def beat():
            record("beat")
    """)
    project.worker("--lease", "3s")
    project.wait_for("beat", 2)
    server.kill()
    time.sleep(0.3)
    count = len(project.events("beat"))
    server.start()
    project.wait_for("beat", count + 3)


async def test_the_ticker_outlasts_an_outage_longer_than_its_patience(proxy, namespace, until):
    app, beats = App(proxy.url, namespace=namespace, timeout=0.2), []
    app.task(lambda: beats.append(1), name="beat", every="50ms")
    async with Worker(app):
        await until(lambda: beats)
        proxy.partition()
        await asyncio.sleep(1)
        count = len(beats)
        proxy.heal()
        await until(lambda: len(beats) > count + 2)


async def test_no_job_starts_before_its_tick_and_no_tick_has_two(app, workers, until):
    starts, spans = [], []

    @app.task(every="100ms")
    async def beat():
        starts.append(began := time.time())
        await asyncio.sleep(0.01)
        spans.append((began, time.time()))

    began = time.time()
    async with workers(3):
        await until(lambda: len(starts) >= 8)
    first_tick = (began // 0.1 + 1) * 0.1
    assert all(start >= tick - 0.001 for start, tick in zip(starts, itertools.count(first_tick, 0.1)))
    assert peak(spans) == 1


async def test_a_burst_makes_the_run_that_is_owed_and_ends(app):
    runs = []

    @app.task(every="50ms", overlap=True)
    async def slow():
        runs.append(1)
        await asyncio.sleep(0.2)

    await Worker(app, burst=True).arun()  # From here on, ticks are missed.
    runs.clear()
    await asyncio.sleep(0.2)
    await asyncio.wait_for(Worker(app, burst=True).arun(), 20)
    assert len(runs) == 1


@pytest.mark.real_redis
async def test_without_schedules_the_ticker_asks_once_and_stores_nothing(own_server):
    server = own_server()
    client, app = server.client(), App(server.url)
    app.task(lambda: None, name="plain")
    ticking = asyncio.create_task(tick_forever(app, "worker"))
    await asyncio.to_thread(wait_until, lambda: "cmdstat_hkeys" in client.info("commandstats"))
    client.config_resetstat()
    await asyncio.sleep(1.2)
    assert not ticking.done()
    ticking.cancel()
    assert set(client.info("commandstats")) == {"cmdstat_config|resetstat"}
    assert not client.keys()
