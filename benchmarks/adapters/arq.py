"""arq. As a program, a worker: `CONCURRENCY`."""

import sys

import uvloop
from arq import ArqRedis, Worker

from benchmarks.adapters import POLL_SECONDS, POOL_SIZE, redis_url
from benchmarks.probe import tick

pool = ArqRedis.from_url(redis_url(), max_connections=POOL_SIZE)


async def noop(_context: object, value: int) -> int:
    tick()
    return value


async def enqueue(task: str, value: int) -> None:
    await pool.enqueue_job(task, value)


async def round_trip(value: int) -> object:
    job = await pool.enqueue_job("noop", value)
    return await job.result(poll_delay=POLL_SECONDS)


async def work(concurrency: int) -> None:
    await Worker([noop], redis_pool=pool, max_jobs=concurrency, poll_delay=POLL_SECONDS).async_run()


if __name__ == "__main__":
    uvloop.run(work(int(sys.argv[1])))
