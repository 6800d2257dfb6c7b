import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from structlog.testing import capture_logs

from rqlimit._errors import ConfigurationError
from rqlimit._resource import close_resources, resource


@pytest.fixture(autouse=True)
async def close_afterwards():
    yield
    await close_resources()


async def use(shared):
    async with shared() as value:
        return value


def test_racing_threads_share_one():
    start = threading.Barrier(8)

    @resource
    def pool():
        threading.Event().wait(0.02)
        yield object()

    def work(_):
        start.wait()
        with pool() as value:
            return value

    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(work, range(8)))) == 1


async def test_set_up_outlives_a_cancelled_first_user():
    started, proceed, made = asyncio.Event(), asyncio.Event(), []

    @resource
    async def pool():
        made.append(object())
        started.set()
        await proceed.wait()
        yield made[-1]

    first, *others = [asyncio.create_task(use(pool)) for _ in range(5)]
    await started.wait()
    first.cancel()
    await asyncio.wait([first])
    proceed.set()
    assert await asyncio.gather(*others) == made * 4


@pytest.mark.parametrize("retain", [0, "10ms"])
def test_closes_only_once_idle_and_is_made_again(retain):
    closed = threading.Event()

    @resource(retain=retain)
    def pool():
        yield object()
        closed.set()

    with pytest.raises(KeyError), pool() as first:
        with pool():
            pass
        assert not closed.wait(0.05)
        raise KeyError
    assert closed.wait(30)
    with pool() as second:
        assert second is not first


async def test_a_new_life_waits_for_the_old_to_close():
    closing, proceed, events = asyncio.Event(), asyncio.Event(), []

    @resource(retain="1ms")
    async def model():
        events.append("load")
        yield
        closing.set()
        await proceed.wait()
        events.append("unload")

    await use(model)
    await closing.wait()
    asyncio.get_running_loop().call_later(0.02, proceed.set)
    await use(model)
    assert events == ["load", "unload", "load"]


async def test_a_failed_set_up_is_raised_and_tried_again():
    attempts = iter([0, 1, 0, 1])

    @resource
    def plain():
        yield 1 / next(attempts)

    @resource
    async def coroutine():
        yield 1 / next(attempts)

    with pytest.raises(ZeroDivisionError), plain():
        pass
    with plain() as value:
        assert value == 1
    errors = await asyncio.gather(use(coroutine), use(coroutine), return_exceptions=True)
    assert [type(error) for error in errors] == [ZeroDivisionError] * 2
    assert await use(coroutine) == 1


async def test_shutdown_closes_newest_first_past_errors():
    closed = []

    @resource
    def inner():
        yield
        closed.append("inner")

    @resource
    async def outer():
        with inner():
            yield
        closed.append("outer")
        raise OSError

    await use(outer)
    with capture_logs() as logs:
        await close_resources()
    assert closed == ["outer", "inner"]
    assert [log["resource"] for log in logs] == [outer.name]


async def test_shutdown_interrupts_a_set_up():
    started = asyncio.Event()

    @resource
    async def stuck():
        started.set()
        yield await asyncio.Event().wait()

    user = asyncio.create_task(use(stuck))
    await started.wait()
    await close_resources()
    with pytest.raises(RuntimeError, match="closed during its set-up"):
        await user


def test_each_loop_has_its_own_and_closes_it():
    closed = []

    @resource
    async def pool():
        yield asyncio.get_running_loop()
        closed.append(asyncio.get_running_loop())

    with ThreadPoolExecutor(1) as thread:
        loops = list(thread.map(asyncio.run, [use(pool), use(pool)]))
    assert loops[0] is not loops[1]
    assert closed == loops


async def test_using_itself_is_an_error_not_a_hang():
    @resource
    async def selfish():
        yield await use(selfish)

    with pytest.raises(ConfigurationError, match="uses itself"):
        await use(selfish)


FORK = """
import gc, os, sys
from rqlimit._resource import resource

who = "parent"

@resource
def pool():
    maker = who
    try:
        yield maker
    finally:
        print(who, "closes", maker, flush=True)

with pool():
    pass
if os.fork():
    os.wait()
else:
    who = "child"
    gc.collect()
    with pool() as maker:
        print(who, "uses", maker, flush=True)
"""


def test_a_forked_child_makes_its_own_and_each_closes_at_exit():
    lines = subprocess.check_output([sys.executable, "-c", FORK], text=True).splitlines()
    assert lines == ["child uses child", "child closes child", "parent closes parent"]


@pytest.mark.parametrize("function", [lambda: 1, lambda size: (yield), "5m"])
def test_bad_declarations(function):
    with pytest.raises(ConfigurationError):
        resource(function)
