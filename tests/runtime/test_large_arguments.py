"""Arguments that are stored apart from their jobs."""

import asyncio
import hashlib
import random

import pytest

import rqlimit
from rqlimit import App, JobCancelled, TaskFailed, Worker
from rqlimit._app import apps
from rqlimit.store import exchanges
from rqlimit.store.request import Request
from tests.support.servers import wait_until

SIZES = [10, 2040, 2050, 4095, 4096, 70_000, 1_500_000]


def digest(blob):
    return hashlib.sha256(blob).hexdigest()


def blobs(count):
    choose = random.Random(count)
    return [choose.randbytes(choose.choice(SIZES)) for _ in range(count)]


async def test_each_job_gets_its_own_whatever_their_sizes_and_ways_in(app, redis_client):
    @app.task
    async def on_the_loop(blob: bytes) -> str:
        return digest(blob)

    @app.task
    def on_a_thread(blob: bytes) -> str:
        return digest(blob)

    @app.batch_task(size=8, wait="10ms")
    def together(items: list[bytes]) -> list[str]:
        return list(map(digest, items))

    given = blobs(30)
    tasks = (on_the_loop, on_a_thread, on_a_thread.using(delay=0.01), together)
    jobs = rqlimit.enqueue_many(task.prepare(blob) for task in tasks for blob in given)
    async with Worker(app, concurrency=50):
        results = await asyncio.gather(*(job.aresult(timeout=60) for job in jobs))
    assert results == list(map(digest, given)) * len(tasks)
    assert not redis_client.exists(app.store.key("payloads"))


@pytest.mark.real_redis
async def test_one_exchanges_arguments_come_in_few_replies_of_a_bounded_size(app, monkeypatch):
    @app.task
    async def measure(blob: bytes) -> int:
        return len(blob)

    replies, fetch = [], exchanges.large_payloads

    def counting(store, jobs):
        payloads = yield from fetch(store, jobs)
        replies.append(sum(map(len, payloads)))
        return payloads

    monkeypatch.setattr(exchanges, "large_payloads", counting)
    jobs = rqlimit.enqueue_many(measure.prepare(bytes(60_000)) for _ in range(100))
    async with Worker(app, concurrency=100):
        assert await asyncio.gather(*(job.aresult(timeout=60) for job in jobs)) == [60_000] * 100
    assert len(replies) == 4
    assert max(replies) <= exchanges.MOST_BYTES


@pytest.mark.parametrize("size", ["-1", "99999999999"])
async def test_a_spoiled_size_fails_only_its_job(app, redis_client, size):
    @app.task(name="measure")
    async def measure(blob: bytes) -> int:
        return len(blob)

    bad, good = measure.enqueue(bytes(5000)), measure.enqueue(bytes(5000))
    redis_client.hset(app.store.key("jobs"), bad.id, f'{{"task":"measure","big":{size}}}\n')
    async with Worker(app):
        assert await good.aresult(timeout=30) == 5000
        with pytest.raises(TaskFailed, match="CorruptJob"):
            await bad.aresult(timeout=30)


@pytest.mark.real_redis
async def test_jobs_whose_arguments_are_refused_go_back_and_use_no_attempt(own_server):
    server = own_server()
    client, app = server.client(), App(server.url)
    apps.discard(app)

    @app.task
    async def measure(blob: bytes) -> tuple[int, int]:
        return len(blob), rqlimit.current().attempt

    jobs = rqlimit.enqueue_many(measure.prepare(bytes(5000)) for _ in range(3))
    payloads = app.store.key("payloads")
    client.rename(payloads, "aside")
    client.set(payloads, "not a hash")
    async with Worker(app):
        await asyncio.to_thread(wait_until, lambda: "errorstat_WRONGTYPE" in client.info("errorstats"))
        client.rename("aside", payloads)
        assert await asyncio.gather(*(job.aresult(timeout=30) for job in jobs)) == [(5000, 1)] * 3


@pytest.mark.real_redis
@pytest.mark.parametrize("count", [1, 3])
async def test_a_job_stops_without_waiting_for_its_arguments(app, redis_client, monkeypatch, count):
    """It would else pass for a function that refuses to stop, and cost its worker's process."""

    @app.task
    async def measure(blob: bytes) -> int:
        return len(blob)

    is_fetching, go_on, fetch = asyncio.Event(), app.store.key("go-on"), exchanges.large_payloads

    def stalling(store, jobs):
        is_fetching.set()
        yield Request(("BLPOP", go_on, 60), blocks_seconds=60)
        return (yield from fetch(store, jobs))

    monkeypatch.setattr(exchanges, "large_payloads", stalling)
    cancelled, *others = rqlimit.enqueue_many(measure.prepare(bytes(5000)) for _ in range(count))
    async with Worker(app):
        await is_fetching.wait()
        await cancelled.acancel()
        try:
            with pytest.raises(JobCancelled):
                await cancelled.aresult(timeout=10)
        finally:
            redis_client.rpush(go_on, "")
        assert [await job.aresult(timeout=30) for job in others] == [5000] * len(others)
