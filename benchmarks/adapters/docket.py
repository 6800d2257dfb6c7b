"""Docket, whose rate limit counts requests but has no costs. As a program, a worker: `CONCURRENCY`."""

import sys
from datetime import timedelta

import uvloop
from docket import Docket, RateLimit, Worker

from benchmarks import probe  # noqa: F401  Importing it tells the trial that this worker has loaded.
from benchmarks.adapters import POLL_SECONDS, REQUESTS_PER_SECOND, call_api, redis_url

docket = Docket("bench", redis_url())
requests = RateLimit(REQUESTS_PER_SECOND, per=timedelta(seconds=1))


async def complete(cost: int, _limit: RateLimit = requests) -> int:
    await call_api(cost)
    return cost


async def connect() -> None:
    await docket.__aenter__()
    docket.register(complete)


async def enqueue(task: str, value: int) -> None:
    await docket.add(task)(value)


async def work(concurrency: int) -> None:
    await connect()
    async with Worker(
        docket,
        concurrency=concurrency,
        minimum_check_interval=timedelta(seconds=POLL_SECONDS),
        scheduling_resolution=timedelta(milliseconds=5),
    ) as worker:
        await worker.run_forever()


if __name__ == "__main__":
    uvloop.run(work(int(sys.argv[1])))
