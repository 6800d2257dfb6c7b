"""Waiting for results: one reader, through outages, forks and event loops."""

import asyncio
import concurrent.futures
import threading
import time

import pytest

import rqlimit
from rqlimit import JobCancelled, JobNotFound, ResultTimeout, TaskFailed, _reader
from tests.support.servers import wait_until

TASKS = """
@task(result_ttl=0)
async def fleeting(latch):
    await await_for(latch)
    return "seen"
"""


def echo_of(app):
    @app.task(name="echo")
    async def echo(value):
        return value

    return echo


def readers():
    return {thread for thread in threading.enumerate() if thread.name == _reader.THREAD_NAME}


async def test_thousands_of_waiters_share_one_reader(own_server):
    server, before = own_server(), set(threading.enumerate())
    app, client = rqlimit.App(server.url), server.client()
    echo = echo_of(app)
    jobs = await rqlimit.aenqueue_many(echo.prepare(number) for number in range(3000))
    results = asyncio.gather(*(job.aresult() for job in jobs))
    await asyncio.to_thread(wait_until, lambda: client.hlen(app.store.key("watchers")) == 3000)
    clients = client.info("clients")
    assert clients["blocked_clients"] <= 1
    assert clients["connected_clients"] <= 5
    assert len(readers() - before) == 1
    async with rqlimit.Worker(app, concurrency=100):
        assert await results == list(range(3000))
    assert not client.exists(app.store.key("watchers"))
    wait_until(lambda: client.xlen(app.store.key(f"replies:{app.reader.id}")) == 0, "a trim")


def test_futures_work_with_the_standard_library(t):
    futures = [t.invert.enqueue(number).future() for number in range(3)]
    assert not concurrent.futures.wait(futures, 30).not_done
    assert [future.result() for future in futures[1:]] == [1, 0.5]
    error = futures[0].exception()
    assert isinstance(error, TaskFailed)
    assert "return 1 / number" in error.traceback
    assert isinstance(t.app.job("none").future().exception(), JobNotFound)


def test_giving_up_leaves_the_job_alone(farm, t, name):
    job = t.hold.enqueue(name, "late")
    future = job.future()
    with pytest.raises(ResultTimeout):
        job.result(timeout=0.01)
    with pytest.raises(TimeoutError):
        future.result(0.01)
    assert future.cancel()
    assert concurrent.futures.wait([future], 5).done == {future}
    assert job.id not in t.app.reader._waiters
    farm.open(name)
    assert job.result() == t.app.job(job.id).result(timeout=0) == "late"


def test_an_outcome_that_is_not_kept_reaches_its_waiters(farm, t, name, monkeypatch):
    monkeypatch.setattr(_reader, "_WATCH_AGAIN_SECONDS", 0)
    app = rqlimit.App(t.app.url, namespace=t.app.namespace)
    jobs = rqlimit.enqueue_many(t.fleeting.prepare(name) for _ in range(300))
    futures = [app.job(job.id).future() for job in jobs]
    farm.open(name)
    assert {future.result(30) for future in futures} == {"seen"}


def test_an_idle_reader_ends_and_keeps_no_stale_news(t, name, monkeypatch, redis_client):
    monkeypatch.setattr(_reader, "_IDLE_SECONDS", 0)
    app, before = rqlimit.App(t.app.url, namespace=t.app.namespace), readers()
    first = t.echo.using(job_id=name, queue="unserved").enqueue("first")
    with pytest.raises(ResultTimeout):
        app.job(name).result(0)
    wait_until(lambda: not readers() - before, "the reader to end")
    first.cancel()
    redis_client.delete(app.store.key(f"outcome:{name}"))  # As when its result_ttl has passed.
    t.echo.using(job_id=name, delay=0.2).enqueue("second")
    assert app.job(name).result(30) == "second"


async def test_waits_of_every_kind_outlast_a_restart(own_server):
    server = own_server("--appendonly", "yes")
    app = rqlimit.App(server.url, timeout=1)
    echo, client = echo_of(app), server.client()

    async def in_a_group():
        async with app.group() as g:
            job = await g.aenqueue(echo, "group")
        return await job.aresult()

    job = await echo.aenqueue("job")
    future = asyncio.wrap_future(await job.afuture())
    waits = asyncio.gather(job.aresult(), future, in_a_group(), anext(echo.amap(["map"])))
    await asyncio.to_thread(wait_until, lambda: client.hlen(app.store.key("watchers")) == 3)
    server.stop()
    late = asyncio.ensure_future(asyncio.to_thread(app.job(job.id).result))
    await asyncio.sleep(1.2)  # Longer than the app's timeout.
    server.start()
    async with rqlimit.Worker(app):
        assert (await waits, await late) == (["job", "job", "group", "map"], "job")


def test_a_job_that_redis_has_lost_is_not_awaited_for_ever(own_server):
    server = own_server("--save", "")
    future = echo_of(rqlimit.App(server.url)).enqueue(1).future()
    wait_until(lambda: server.client().info("clients")["blocked_clients"])
    server.kill()
    server.start()
    assert isinstance(future.exception(30), JobNotFound)


def test_a_wait_outlasts_a_connection_that_goes_mute(farm, t, name, proxy):
    app = rqlimit.App(proxy.url, namespace=t.app.namespace, timeout=1)
    proxy.drop_replies(silently=True, matching=b"XREAD")
    future = app.job(t.hold.enqueue(name, "heard").id).future()
    farm.open(name)
    assert (future.result(30), proxy.dropped) == ("heard", 1)


async def test_a_timeout_holds_on_a_silent_network(t, proxy):
    app = rqlimit.App(proxy.url, namespace=t.app.namespace, timeout=40)
    job = app.job(t.echo.using(queue="unserved").enqueue(1).id)
    assert job.status() == "queued"
    proxy.partition()
    began = time.monotonic()
    errors = await asyncio.gather(
        job.aresult(0.1), asyncio.to_thread(job.result, 0.1), return_exceptions=True
    )
    assert [type(error) for error in errors] == [ResultTimeout] * 2
    assert time.monotonic() - began < 15  # One try takes 20 seconds to fail.
    proxy.heal()
    job.cancel()
    with pytest.raises(JobCancelled):
        job.result(30)


def test_a_refusal_reaches_the_waiters(own_server):
    server = own_server()
    app = rqlimit.App(server.add_user("reader", "secret", "~*", "+@all", "-xread"))
    with pytest.raises(rqlimit.RedisRefused):
        echo_of(app).enqueue(1).result(30)
    with pytest.raises(rqlimit.RedisRefused):
        next(app.tasks["echo"].map([1]))


def test_forks_and_successive_loops_get_their_results_and_exit_cleanly(program):
    process = program("""
        import warnings; warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        slow = echo.using(delay=0.05)

        async def main(value):
            async with app.group() as g:
                job = await g.aenqueue(slow, value)
                return await job.aresult()

        assert [asyncio.run(main(number)) for number in range(3)] == [0, 1, 2]
        inherited = slow.enqueue("both")
        future = inherited.future()
        child = os.fork()
        assert (inherited.result(30), slow.enqueue(child).result(30)) == ("both", child)
        assert asyncio.run(main(child)) == child
        if child:
            print(future.result(30), os.waitpid(child, 0)[1])
            echo.using(queue="unserved").enqueue(1).future()
    """)
    assert process.communicate(timeout=60) == ("both 0\n", "")
