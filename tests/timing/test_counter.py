import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rqlimit import (
    App,
    ConfigurationError,
    Counter,
    CounterTimeout,
    JobCancelled,
    RedisUnavailable,
    Retry,
    current,
)
from tests.support.servers import script_calls, wait_until


def is_awaited(client, app):
    return client.keys(app.store.key("counter-*-waiters:*"))


async def test_add_set_and_get_are_exact_to_64_bits(app):
    counter, other = Counter("a b|ü*", app), Counter("a b", app)
    assert counter.get() == 0
    assert [counter.add(), await counter.aadd(-3), counter.add(0)] == [1, -2, -2]
    await counter.aset(2**63 - 2)
    assert counter.add() == 2**63 - 1
    with pytest.raises(ConfigurationError, match="unchanged"):
        counter.add()
    assert (await counter.aget(), other.get()) == (2**63 - 1, 0)
    counter.set(5)
    assert counter.add() == 6


@pytest.mark.parametrize("amount", [1.5, "1", True, None, 2**63])
def test_an_amount_must_be_a_whole_number(app, amount):
    for change in (Counter("c", app).add, Counter("c", app).set):
        with pytest.raises(ConfigurationError, match="whole number"):
            change(amount)


def test_a_predicate_must_be_a_plain_function(app):
    async def never(value):
        return False

    for predicate in (5, never):
        with pytest.raises(ConfigurationError, match="plain function"):
            Counter("c", app).wait_for(predicate)


def test_an_add_whose_reply_is_lost_counts_once(proxy, namespace):
    counter = Counter("hits", App(proxy.url, namespace=namespace))
    proxy.drop_replies(2, matching=b"hits")
    assert (counter.add(5), counter.get(), proxy.dropped) == (5, 5, 2)


def test_a_set_that_is_sent_again_does_not_undo_a_later_add(app, proxy, namespace):
    direct, distant = Counter("hits", app), Counter("hits", App(proxy.url, namespace=namespace))
    proxy.drop_replies(silently=True, matching=b"hits")
    with ThreadPoolExecutor() as pool:
        setting = pool.submit(distant.set, 10)
        wait_until(lambda: proxy.dropped)
        direct.add()
        proxy.cut()
        setting.result()
    assert direct.get() == 11


async def test_once_makes_a_retried_jobs_add_count_once(app, workers):
    counter = Counter("done", app)

    @app.task(retry=Retry(2, backoff=0))
    def flaky():
        value = counter.add(once=current().job_id)
        assert current().attempt == 3
        return value

    async with workers(1):
        job = await flaky.aenqueue()
        assert await job.aresult(20) == 1
    assert counter.add(once="another") == 2
    assert Counter("other", app).add(7, once=job.id) == 7


async def test_brief_values_are_seen_even_by_a_waiter_that_was_cut_off(app, proxy, redis_client, until):
    direct = Counter("c", app)
    distant = Counter("c", App(proxy.url, namespace=app.namespace))
    direct.set(1)
    zero, three = map(asyncio.create_task, [distant.await_zero(30), distant.await_for(lambda n: n == 3, 30)])
    await until(lambda: len(is_awaited(redis_client, app)) == 2)
    proxy.partition()
    for value in (0, 3, *range(10, 700)):
        direct.set(value)
    proxy.cut()
    proxy.heal()
    assert await asyncio.gather(zero, three) == [None, 3]


def test_a_zero_from_before_the_wait_does_not_count(app):
    counter = Counter("c", app)
    counter.wait_zero(timeout=0)
    counter.set(1)
    with pytest.raises(CounterTimeout):
        counter.wait_zero(timeout=0.05)  # leaves a subscription behind
    counter.set(0)
    counter.set(2)
    with pytest.raises(CounterTimeout, match="last seen at 2") as raised:
        counter.wait_zero(timeout=0.2)
    assert isinstance(raised.value, TimeoutError)


def test_a_timeout_holds_while_the_counter_keeps_changing(app):
    counter = Counter("c", app)
    with pytest.raises(CounterTimeout):
        counter.wait_for(lambda _: counter.add() < 0, timeout=0.1)


def test_a_wait_times_out_while_redis_is_silent(proxy, namespace):
    counter = Counter("c", App(proxy.url, namespace=namespace))
    counter.set(1)
    proxy.partition()
    with pytest.raises(CounterTimeout, match="did not answer"):
        counter.wait_zero(timeout=0)


def test_a_wrong_url_is_reported_rather_than_waited_out(tmp_path):
    with pytest.raises(RedisUnavailable):
        Counter("c", App(f"unix://{tmp_path}/none")).wait_zero()


def test_waiting_does_not_poll_and_wait_zero_sleeps_through_other_changes(own_server):
    server = own_server()
    client, app = server.client(), App(server.url)
    counter = Counter("c", app)
    counter.set(100)
    waiter = threading.Thread(target=counter.wait_zero, args=(30,))
    waiter.start()
    wait_until(lambda: client.info("clients")["blocked_clients"] and is_awaited(client, app))
    client.config_resetstat()
    for _ in range(99):
        counter.add(-1)
    waiter.join(1)
    assert waiter.is_alive()
    assert script_calls(client) <= 99 + 2  # with the reader's first round
    counter.add(-1)
    waiter.join(20)
    assert not waiter.is_alive()


def test_all_that_is_kept_for_a_counter_at_zero_expires(app, redis_client):
    counter = Counter("c", app)
    counter.add(2, once="x")
    counter.add(-2)
    with pytest.raises(CounterTimeout):
        counter.wait_for(lambda n: n > 0, timeout=0.05)
    lasting = [key for key in redis_client.keys(app.store.key("*")) if redis_client.pttl(key) == -1]
    assert lasting == [app.store.key("meta").encode()]


def test_a_counter_can_count_down_while_redis_is_full(own_server):
    server = own_server()
    counter = Counter("c", App(server.url))
    counter.set(1)
    server.client().config_set("maxmemory", 1)
    assert counter.add(-1) == 0


def test_jobs_that_wait_give_their_slots_to_the_jobs_that_count(project):
    tasks = project.tasks("""
        left = Counter("left")

        @task
        def blocking():
            record("waiting")
            left.wait_zero()

        @task
        async def awaiting():
            record("waiting")
            return await left.await_for(lambda n: n <= 20)

        @task
        def step():
            return left.add(-1)
    """)
    Counter("left", tasks.app).set(40)
    waiters = [task.enqueue() for task in (tasks.blocking, tasks.awaiting) * 2]
    project.worker("--concurrency", 1), project.worker("--concurrency", 1)
    project.wait_for("waiting", 4)
    steps = [tasks.step.enqueue() for _ in range(40)]
    assert sorted(job.result(30) for job in steps) == list(range(40))
    blocking, awaiting = (job.result(30) for job in waiters[:2])
    assert blocking is None
    assert awaiting <= 20


async def test_a_waiting_job_can_be_cancelled(app, workers, redis_client, until):
    job = await app.task(lambda: Counter("c").wait_for(bool), name="waits").aenqueue()
    async with workers(1):
        await until(lambda: is_awaited(redis_client, app))
        await job.acancel()
        with pytest.raises(JobCancelled):
            await job.aresult(20)
