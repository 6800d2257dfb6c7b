"""`map` and `amap`."""

import asyncio
import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rqlimit import ConfigurationError, GroupClosed, InvalidArguments, TaskFailed, UnstorableValue
from tests.support.servers import wait_until
from tests.support.workers import peak

TASKS = """
@task
async def hold_from(latch, first, number):
    if number >= first:
        record(latch)
        await await_for(latch)
    return number

@task
async def hold_zero(latch, number):
    if not number:
        await await_for(latch)
    return number

@task
def add_child(latch, number):
    current().group.enqueue(note, latch, "child")
    wait_for(latch)
    return number
"""


@pytest.fixture
def leftovers(t, redis_client):
    """What jobs and groups have in Redis, apart from failed jobs and keys that expire within minutes."""

    def find():
        prefix = t.app.store.prefix
        failed = set(redis_client.zrange(prefix + "failed:default", 0, -1))
        found = [job for job in redis_client.hkeys(prefix + "jobs") if job not in failed]
        for key in redis_client.scan_iter(prefix + "*", count=1000):
            kind, _, rest = key[len(prefix) :].partition(b":")
            if b"~" in rest or (kind in lasting and rest not in failed):
                found.append(key)
        fields = [*redis_client.hkeys(prefix + "limits"), *redis_client.hkeys(prefix + "gates")]
        return found + [field for field in fields if field.startswith(b"~")]

    lasting = b"groups open-groups results members pending unique outcome watchers cursors".split()
    before = set(find())
    return lambda: [each for each in find() if each not in before]


async def counting(numbers):
    for number in numbers:
        await asyncio.sleep(0)
        yield number


def test_results_come_in_order_and_nothing_is_left(t, leftovers):
    assert list(t.add.map(range(1000), itertools.count(5))) == [2 * number + 5 for number in range(1000)]
    assert list(t.echo.map([])) == []
    assert leftovers() == []


async def test_amap_zips_plain_and_async_iterables(t, leftovers):
    sums = [total async for total in t.add.amap(counting(range(300)), range(999), window=7)]
    assert sums == list(range(0, 600, 2))
    assert [value async for value in t.echo.amap("abc")] == ["a", "b", "c"]
    assert [value async for value in t.echo.amap(counting([]))] == []
    assert leftovers() == []


def test_concurrency_is_held(farm, t, name):
    assert len(list(t.busy.map([name] * 12, concurrency=2))) == 12
    assert peak((each["began"], each["at"]) for each in farm.events(name)) <= 2


def test_an_unordered_map_passes_a_slow_job(farm, t, name):
    results = t.hold_zero.map(itertools.repeat(name), range(30), ordered=False, window=4)
    assert sorted(itertools.islice(results, 29)) == list(range(1, 30))
    farm.open(name)
    assert list(results) == [0]


@pytest.mark.parametrize("ordered", [True, False])
def test_a_map_gives_only_its_own_items_results(farm, t, name, ordered):
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(list, t.add_child.map([name] * 2, range(2), ordered=ordered))
        wait_until(lambda: len(farm.events(name)) == 2)
        farm.open(name)
        assert sorted(results.result(30), key=str) == [0, 1]


def test_an_endless_source_is_read_only_a_window_ahead(t, leftovers):
    pulled = []
    results = t.echo.map((pulled.append(number) or number for number in itertools.count()), window=10)
    assert pulled == []
    for number in itertools.islice(results, 100):
        assert len(pulled) <= number + 10
    results.close()
    wait_until(lambda: not leftovers())


async def test_an_endless_async_source_is_read_only_a_window_ahead(t, leftovers):
    pulled, before = [], asyncio.all_tasks()
    source = counting(pulled.append(number) or number for number in itertools.count())
    async with contextlib.aclosing(t.echo.amap(source, window=10)) as results:
        for number in range(100):
            assert await anext(results) == number
            await asyncio.sleep(0.001)
            assert len(pulled) <= number + 10
    assert asyncio.all_tasks() == before
    wait_until(lambda: not leftovers())


def test_results_are_freed_once_read(t, redis_client):
    longest = 0
    for _ in t.echo.map(itertools.repeat("x" * 10_000, 300), window=10):
        (stream,) = redis_client.keys(t.app.store.key("results:*"))
        longest = max(longest, redis_client.xlen(stream))
    assert longest < 50


def test_a_slow_sources_items_are_enqueued_as_they_come(farm, t, name):
    def source():
        for number in range(3):
            time.sleep(0.02)
            yield number
            farm.wait_for(name, number + 1)

    assert list(t.note.map(itertools.repeat(name), source())) == [0, 1, 2]


async def test_an_async_source_may_depend_on_the_results(t):
    inbox = asyncio.Queue()

    async def source():
        while (number := await inbox.get()) < 20:
            yield number

    inbox.put_nowait(0)
    async for number in t.add.amap(source(), itertools.repeat(1)):
        inbox.put_nowait(number)
    assert number == 20


@pytest.mark.parametrize("stop", ["close", "drop"])
def test_stopping_early_cancels_the_rest(farm, t, name, leftovers, stop):
    results = t.hold_from.map(itertools.repeat(name), itertools.repeat(1), range(100), concurrency=2)
    assert next(results) == 0
    farm.wait_for(name, 2)
    if stop == "close":
        results.close()
    del results
    wait_until(lambda: not leftovers())
    assert len(farm.events(name)) == 2


@pytest.mark.parametrize(
    "source",
    [
        "results = hold_from.map(*columns); next(results)",
        "async def main():\n    async for _ in hold_from.amap(*columns): break\nasyncio.run(main())",
    ],
    ids=["map", "amap"],
)
def test_a_map_that_is_open_at_exit_is_cancelled(program, name, leftovers, source):
    process = program(f"columns = [{name!r}] * 50, [1] * 50, range(50)\n{source}")
    assert process.communicate(timeout=60) == ("", "")
    wait_until(lambda: not leftovers())


async def test_cancelling_amap_at_any_point_cancels_its_jobs(t, name, leftovers):
    for turns in range(0, 40, 2):
        waiter = asyncio.ensure_future(anext(t.hold.amap([name] * 3)))
        for _ in range(turns):
            await asyncio.sleep(0.0002)
        waiter.cancel()
        await asyncio.wait([waiter])
    # A group whose opening was interrupted has no jobs, and is left to expire.
    wait_until(lambda: all(each.startswith(b"~") for each in leftovers() if b"groups" not in each))


def test_a_failure_is_raised_in_its_turn_or_returned(t, leftovers):
    results = t.invert.map([1, 2, 0, 4])
    assert [next(results), next(results)] == [1, 0.5]
    with pytest.raises(TaskFailed, match="ZeroDivisionError"):
        next(results)
    first, error, last = t.invert.map([1, 0, 4], return_exceptions=True)
    assert (first, error.matches(ZeroDivisionError), last) == (1, True, 0.25)
    wait_until(lambda: not leftovers())


@pytest.mark.parametrize("wrap", [iter, counting])
async def test_a_bad_item_or_source_is_raised_after_the_earlier_results(t, wrap):
    broken = (1 // number for number in (1, 1, 0, 1))
    for items, error in (([1, 1, object(), 1], UnstorableValue), (broken, ZeroDivisionError)):
        seen = []
        with pytest.raises(error):
            async for value in t.echo.amap(wrap(items)):
                seen.append(value)
        assert seen == [1, 1]


def test_bad_calls_are_refused_at_once(t):
    for call, error in [
        (lambda: t.echo.map(), ConfigurationError),
        (lambda: t.echo.map([1], concurrency=0), ValueError),
        (lambda: t.echo.map([1], window=0), ValueError),
        (lambda: t.echo.map([1], orderd=False), ConfigurationError),
        (lambda: t.echo.using(unique=True).map([1]), ConfigurationError),
        (lambda: t.echo.map(counting([1])), InvalidArguments),
        (lambda: t.echo.map(1), TypeError),
    ]:
        with pytest.raises(error):
            call()


def test_a_map_that_redis_has_lost_raises(app, redis_client):
    def source():
        redis_client.delete(*redis_client.keys(app.store.prefix + "*"))
        yield 1

    @app.task
    def unserved(number):
        pass

    with pytest.raises(GroupClosed):
        list(unserved.map(source()))


def test_the_bar_counts_items(t, capsys):
    assert sum(t.echo.map(range(12), progress=True)) == 66
    assert "12/12" in capsys.readouterr().err
