import asyncio
import time

import pytest

from rqlimit import (
    Concurrency,
    JobCancelled,
    Rate,
    Retry,
    Snooze,
    TaskFailed,
    aenqueue_many,
    current,
    enqueue_many,
)
from tests.support.workers import peak

LONG = 3600


async def outcomes(jobs):
    return await asyncio.gather(*(job.aresult(30) for job in jobs), return_exceptions=True)


def test_batches_keep_keys_apart_and_take_their_limit_once(project):
    tasks = project.tasks("""
        slots = Concurrency("slots", 1)

        @batch_task(size=10, wait="1h", limits=[slots.by(lambda item: item % 2)])
        def square(numbers: list[int]) -> list[int]:
            began = time.monotonic()
            time.sleep(0.02)
            record("batch", numbers=numbers, began=began)
            return [number**2 for number in numbers]
    """)
    project.worker().ready(), project.worker().ready()
    jobs = [tasks.square.enqueue(number) for number in range(40)]
    jobs += enqueue_many(tasks.square.prepare(number) for number in range(40, 100))
    assert [job.result(30) for job in jobs] == [number**2 for number in range(100)]
    for key in (0, 1):
        batches = [event for event in project.events() if event["numbers"][0] % 2 == key]
        assert [event["numbers"] for event in batches] == [
            list(range(first, first + 20, 2)) for first in range(key, 100, 20)
        ]
        assert peak((event["began"], event["at"]) for event in batches) == 1


def test_the_batch_of_a_killed_worker_runs_again_elsewhere(project):
    tasks = project.tasks("""
        @batch_task(size=5, wait="1h", concurrency=1)
        async def echo(items):
            record("batch")
            await await_for("go")
            return items
    """)
    jobs = enqueue_many(tasks.echo.prepare(number) for number in range(5))
    doomed = project.worker("--lease", "2s")
    project.wait_for("batch")
    project.worker("--lease", "2s")
    doomed.kill()
    project.open("go")
    assert [job.result(30) for job in jobs] == list(range(5))


def test_an_item_that_kills_its_process_fails_alone(project):
    tasks = project.tasks("""
        @batch_task(size=3, wait="1h")
        def echo(items):
            if "poison" in items:
                os._exit(1)
            return items
    """)
    first, poison, last = enqueue_many(tasks.echo.prepare(item) for item in ("a", "poison", "b"))
    project.worker()
    assert (first.result(60), last.result(60)) == ("a", "b")
    with pytest.raises(TaskFailed, match="WorkerLost"):
        poison.result(60)


def test_a_batch_runs_in_a_process_of_its_own(project):
    tasks = project.tasks("""
        @batch_task(size=3, wait="1h", executor="process")
        def shout(texts: list[str]) -> list[str]:
            return [text.upper() if text else ValueError("empty") for text in texts]
    """)
    first, empty, large = enqueue_many(tasks.shout.prepare(text) for text in ("a", "", "b" * 10**4))
    project.worker()
    assert (first.result(30), large.result(30)) == ("A", "B" * 10**4)
    with pytest.raises(TaskFailed, match="empty"):
        empty.result(30)


async def test_a_batch_that_is_not_full_leaves_after_its_wait(app, workers):
    @app.batch_task(size=100, wait=0.2)
    async def stamp(items):
        return [(time.time(), len(items))] * len(items)

    async with workers():
        began = time.time()
        results = await outcomes(await aenqueue_many(stamp.prepare(number) for number in range(3)))
    assert all(at >= began + 0.199 and size == 3 for at, size in results)


async def test_costs_are_summed_and_never_pass_the_limits_size(app, workers):
    tokens, requests, sizes = Rate("tokens", 100, per="1h", burst=100), Rate("requests", 2, "1h", burst=2), []

    @app.batch_task(size=10, wait=0, limits=[requests, tokens.costing(lambda item: item)])
    async def spend(costs):
        sizes.append(sum(costs))

    jobs = await aenqueue_many(spend.prepare(30) for _ in range(5))
    async with workers():
        await outcomes(jobs[:3])
        await asyncio.sleep(0.2)
        assert sizes == [90]
        await tokens.aset(10**9)
        await outcomes(jobs)
        assert sizes == [90, 60]
        held = await spend.aenqueue(1)
        await asyncio.sleep(0.2)
        assert await held.astatus() == "queued"


async def test_a_batch_settles_its_summed_cost(app, workers):
    tokens = Rate("tokens", 100, per="1h", burst=100)

    @app.batch_task(size=4, wait=LONG, limits=[tokens.costing(20)])
    async def spend(items):
        current().settle(tokens, 4)

    async with workers():
        assert await outcomes(await aenqueue_many(spend.prepare(n) for n in range(20))) == [None] * 20


async def test_items_fail_retry_and_snooze_one_by_one(app, workers):
    seen = []

    @app.batch_task(size=4, wait=0.01, retry=Retry(1, backoff=0))
    def judge(items):
        first_time = {"flaky": OSError(), "pending": Snooze(0.01)}
        results = [ValueError("bad") if item == "bad" else item for item in items]
        results = [each if each in seen else first_time.get(each, each) for each in results]
        seen.extend(items)
        return results

    jobs = await aenqueue_many(judge.prepare(item) for item in ("good", "bad", "flaky", "pending"))
    async with workers():
        good, bad, flaky, pending = await outcomes(jobs)
    assert (good, flaky, pending) == ("good", "flaky", "pending")
    assert bad.matches(ValueError)
    assert sorted(seen) == ["bad", "bad", "flaky", "flaky", "good", "pending", "pending"]


@pytest.mark.parametrize("answer", [[1], "ab", {1: 1, 2: 2}, 7], ids=repr)
async def test_an_answer_that_is_not_one_result_for_each_item_fails_them_all(app, workers, answer):
    wrong = app.batch_task(name="wrong", size=2, wait=LONG)(lambda items: answer)
    async with workers(1):
        results = await outcomes(await aenqueue_many(wrong.prepare(n) for n in range(2)))
    assert ["list of 2 results" in str(result) for result in results] == [True, True]


async def test_a_timeout_fails_every_item_and_frees_the_limit(app, workers):
    @app.batch_task(size=2, wait=LONG, timeout=0.05, concurrency=1)
    async def hang(items):
        await asyncio.Future()

    async with workers():
        results = await outcomes(await aenqueue_many(hang.prepare(n) for n in range(4)))
    assert [result.type_name for result in results] == ["JobTimeout"] * 4


@pytest.mark.parametrize("victim", [0, 1], ids=["first", "later"])
async def test_cancelling_one_item_of_a_running_batch_spares_the_others(app, workers, victim):
    calls, has_started, may_end = [], asyncio.Event(), asyncio.Event()

    @app.batch_task(size=3, wait=0, concurrency=1)
    async def echo(items):
        calls.append(items)
        has_started.set()
        await may_end.wait()
        return items

    jobs = await aenqueue_many(echo.prepare(n) for n in range(3))
    async with workers():
        await has_started.wait()
        await jobs[victim].acancel()
        await asyncio.sleep(0.2)
        may_end.set()
        results = await outcomes(jobs)
    assert isinstance(results.pop(victim), JobCancelled)
    assert results == [number for number in range(3) if number != victim]
    assert calls == [[0, 1, 2]]


async def test_cancelled_and_delayed_items_count_only_while_they_wait(app, workers):
    echo = app.batch_task(name="echo", size=2, wait=LONG)(lambda items: [items] * len(items))
    async with workers():
        await (await echo.aenqueue("cancelled")).acancel()
        jobs = [await echo.using(delay=0.1).aenqueue("late"), await echo.aenqueue("now")]
        assert [sorted(items) for items in await outcomes(jobs)] == [["late", "now"]] * 2


async def test_a_batch_takes_one_slot_of_its_worker_and_of_its_group(app, workers):
    spans = []

    @app.batch_task(size=5, wait=0.02, limits=[Concurrency("wide", 10)])
    async def double(numbers):
        began = time.monotonic()
        await asyncio.sleep(0.02)
        spans.append((began, time.monotonic()))
        return [2 * number for number in numbers]

    async with workers(3, concurrency=1):
        async with app.group(concurrency=1) as group:
            jobs = await group.aenqueue_many(double.prepare(number) for number in range(20))
        assert (len(spans), peak(spans)) == (4, 1)
        assert await outcomes(jobs) == [n async for n in double.amap(range(20))] == list(range(0, 40, 2))


async def test_jobs_that_each_await_one_item_share_a_batch(app, workers):
    embed = app.batch_task(name="embed", size=6, wait=LONG)(lambda items: [len(items)] * len(items))

    @app.task
    async def caller(number):
        return await (await embed.aenqueue(number)).aresult()

    async with workers(2, concurrency=1):
        assert await outcomes(await aenqueue_many(caller.prepare(n) for n in range(6))) == [6] * 6
