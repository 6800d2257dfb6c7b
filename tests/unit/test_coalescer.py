"""Callers who share a request each get their own answer."""

import asyncio

import pytest

from rqlimit._coalescer import Coalescer


class Server:
    """Doubles numbers. It refuses 13, and fails a whole request that has a negative one."""

    def __init__(self):
        self.requests = []

    async def send(self, items):
        self.requests.append(items)
        await asyncio.sleep(0)
        if min(items) < 0:
            raise OSError("down")
        return [ValueError(item) if item == 13 else 2 * item for item in items]


def start(coalescer, items):
    async def call(item):
        return await coalescer.submit(item)

    return [asyncio.create_task(call(item)) for item in items]


@pytest.mark.parametrize("first", [0, 13])
async def test_each_gets_its_own_result_or_error(first):
    server, items = Server(), list(range(first, 100))
    coalescer = Coalescer(server.send, lambda items: min(len(items), 30))
    answers = await asyncio.gather(*start(coalescer, items), return_exceptions=True)
    assert [type(each) if item == 13 else each for item, each in zip(items, answers, strict=True)] == [
        ValueError if item == 13 else 2 * item for item in items
    ]
    assert [item for request in server.requests for item in request] == items
    assert max(map(len, server.requests)) == 30


async def test_a_caller_who_is_cancelled_in_line_is_not_sent():
    server = Server()
    first, second, third = start(Coalescer(server.send), [1, 2, 3])
    await asyncio.sleep(0)
    second.cancel()
    assert (await first, await third) == (2, 6)
    assert server.requests == [[1], [3]]


async def test_a_failed_request_fails_the_line_but_not_those_already_served():
    coalescer = Coalescer(Server().send, lambda items: 1, lambda item, error: KeyError(item))
    answers = await asyncio.gather(*start(coalescer, [1, 2, -1, 4]), return_exceptions=True)
    assert list(map(repr, answers)) == ["2", "4", "KeyError(-1)", "KeyError(4)"]
    assert await coalescer.submit(5) == 10
