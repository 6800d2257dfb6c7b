"""SAQ. As a program, a worker: `CONCURRENCY`."""

import sys

import uvloop
from redis.asyncio import Redis
from saq import Worker
from saq.queue.redis import RedisQueue

from benchmarks.adapters import POLL_SECONDS, POOL_SIZE, redis_url
from benchmarks.probe import tick

queue = RedisQueue(Redis.from_url(redis_url(), max_connections=POOL_SIZE))


async def noop(_context: object, *, value: int) -> int:
    tick()
    return value


async def enqueue(task: str, value: int) -> None:
    await queue.enqueue(task, value=value)


async def round_trip(value: int) -> object:
    return await queue.apply("noop", poll_interval=POLL_SECONDS, value=value)


async def work(concurrency: int) -> None:
    await Worker(queue, [noop], concurrency=concurrency).start()


if __name__ == "__main__":
    uvloop.run(work(int(sys.argv[1])))
