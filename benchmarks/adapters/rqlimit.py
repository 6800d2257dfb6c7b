"""rqlimit with default settings, through its async interface."""

import asyncio
from typing import Any

import rqlimit
from benchmarks.adapters import NAP_SECONDS, REQUESTS_PER_SECOND, TOKENS_PER_SECOND, call_api
from benchmarks.probe import tick
from rqlimit import Rate, RetryAfter, task

requests = Rate("api-requests", REQUESTS_PER_SECOND, per="1s")
tokens = Rate("api-tokens", TOKENS_PER_SECOND, per="1s")


@task
async def noop(value: int) -> int:
    tick()
    return value


@task
async def nap(value: int) -> int:
    tick()
    await asyncio.sleep(NAP_SECONDS)
    tick()
    return value


@task(limits=[requests, tokens.costing("cost")])
async def complete(cost: int) -> int:
    if wait := await call_api(cost):
        raise RetryAfter(wait)
    return cost


TASKS: dict[str, Any] = {"noop": noop, "nap": nap, "complete": complete}


async def enqueue(task: str, value: int) -> None:
    await TASKS[task].aenqueue(value)


def enqueue_many(task: str, values: list[int]) -> None:
    rqlimit.enqueue_many(map(TASKS[task].prepare, values))


async def round_trip(value: int) -> int:
    job = await noop.aenqueue(value)
    return await job.aresult()
