import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rqlimit
from rqlimit import AcquireTimeout, Concurrency, Rate, Worker
from rqlimit.store import controls
from tests.support.servers import script_calls
from tests.support.workers import busiest_window, peak


def test_threads_share_slots_with_no_worker_running(app):
    slots = Concurrency("slots", 3, app=app)

    def use(n):
        with slots.acquire(key=n % 2, cost=1 + n % 3):
            start = time.monotonic()
            time.sleep(0.01)
            return n % 2, (start, time.monotonic(), 1 + n % 3)

    with ThreadPoolExecutor(12) as pool:
        uses = list(pool.map(use, range(60)))
    assert [peak(span for key, span in uses if key == each) for each in (0, 1)] == [3, 3]


async def test_a_rate_keeps_its_own_time_with_no_worker_running(app):
    calls = Rate("calls", 10, per="300ms", margin="200ms", app=app)

    async def use():
        async with calls.acquire(timeout=60):
            return time.monotonic()

    assert busiest_window(await asyncio.gather(*(use() for _ in range(25))), 0.3) <= 10


async def test_giving_up_takes_nothing_and_leaves_the_line(app):
    slots = Concurrency("slots", 1, app=app)
    async with slots.acquire(timeout=0):
        with pytest.raises(AcquireTimeout):
            async with slots.acquire(timeout=0):
                pass
        waiter = asyncio.create_task(slots.acquire().__aenter__())
        await asyncio.sleep(0)
        waiter.cancel()
        await asyncio.wait([waiter])
    async with slots.acquire(timeout=0) as permit:
        assert not permit.lost
    assert permit.lost


def test_a_permit_can_be_settled_and_a_cost_can_be_too_high(app):
    tokens = Rate("tokens", 100, per="1h", burst=100, app=app)
    with tokens.acquire(cost=90) as permit:
        permit.settle(30)
    with tokens.acquire(cost=70, timeout=0), pytest.raises(AcquireTimeout), tokens.acquire(timeout=0):
        pass
    with pytest.raises(rqlimit.CostTooHigh), tokens.acquire(cost=101):
        pass


async def test_it_takes_turns_with_a_backlog_of_jobs(app):
    slots, done = Concurrency("slots", 1), []

    @app.task(limits=[slots])
    async def work():
        await asyncio.sleep(0.05)
        done.append(1)

    jobs = rqlimit.enqueue_many(work.prepare() for _ in range(1000))
    async with Worker(app, grace=0):
        await jobs[0].aresult(timeout=30)
        for _ in range(3):
            async with slots.acquire(timeout=30):
                before = len(done)
                await asyncio.sleep(0.1)
                assert len(done) == before
        await jobs[len(done)].aresult(timeout=30)
    assert len(done) < 500


async def test_a_task_draws_on_a_rate_midway_but_cannot_wait_for_its_own_slot(app):
    slots, calls = Concurrency("slots", 1), Rate("calls", 100)

    @app.task(limits=[slots])
    def work():
        for _ in range(3):
            with calls.acquire():
                pass
        with slots.acquire():
            pass

    async with Worker(app):
        with pytest.raises(rqlimit.TaskFailed, match="WouldDeadlock"):
            await (await work.aenqueue()).aresult(timeout=30)


@pytest.mark.real_redis
def test_a_holder_that_dies_frees_its_slot_and_one_that_exits_does_so_at_once(project):
    tasks = project.tasks("""
        slots = Concurrency("slots", 1, app=app)
        if __name__ == "__main__":
            import rqlimit._permit_desk
            rqlimit._permit_desk.LEASE_SECONDS = float(sys.argv[1])
            slots.acquire().__enter__()
            if sys.argv[2] == "die":
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    subprocess.run([sys.executable, "-X", "dev", "-W", "error", tasks.__file__, "600", "exit"], check=True)
    with tasks.slots.acquire(timeout=0):
        pass
    assert subprocess.run([sys.executable, tasks.__file__, "2", "die"]).returncode == -9
    with tasks.slots.acquire(timeout=60):
        pass


@pytest.mark.real_redis
def test_waiting_does_not_poll(own_server):
    server = own_server()
    slots = Concurrency("slots", 1, app=rqlimit.App(server.url))
    with slots.acquire(), server.client() as client:
        client.config_resetstat()
        began = time.monotonic()
        with pytest.raises(AcquireTimeout), slots.acquire(timeout=1):
            pass
        calls = script_calls(client)
    assert calls <= 5 + 2 * (time.monotonic() - began)  # Each second, a renewal and the slow poll.


@pytest.mark.real_redis
def test_one_call_that_redis_refuses_does_not_cost_another_its_slot(app, monkeypatch):
    def refuse(*_):
        raise rqlimit.RedisRefused("no")

    with Concurrency("slots", 1, app=app).acquire() as permit:
        monkeypatch.setattr(controls, "declare", refuse)
        with pytest.raises(rqlimit.RedisRefused), Rate("other", 1, app=app).acquire():
            pass
        assert not permit.lost
