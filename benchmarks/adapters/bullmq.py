"""BullMQ for Python. As a program, a worker: `CONCURRENCY`."""

import asyncio
import functools
import sys

import uvloop
from bullmq import Job, Queue, QueueEvents, Worker

from benchmarks.adapters import POOL_SIZE, redis_url
from benchmarks.probe import tick

CHUNK = 1000

options = {"connection": f"{redis_url()}?max_connections={POOL_SIZE}"}
queue = Queue("bench", options)


async def process(job: Job, _token: str) -> object:
    tick()
    return job.data["value"]


async def enqueue(task: str, value: int) -> None:
    await queue.add(task, {"value": value})


async def enqueue_many(task: str, values: list[int]) -> None:
    for start in range(0, len(values), CHUNK):
        await queue.addBulk([{"name": task, "data": {"value": v}} for v in values[start : start + CHUNK]])


@functools.cache
def results() -> asyncio.Queue[object]:
    arrived: asyncio.Queue[object] = asyncio.Queue()
    events = QueueEvents("bench", options | {"lastEventId": "0"})
    events.on("completed", lambda event, _id: arrived.put_nowait(event["returnvalue"]))
    return arrived


async def round_trip(value: int) -> object:
    await enqueue("noop", value)
    return await results().get()


async def work(concurrency: int) -> None:
    await Worker("bench", process, options | {"concurrency": concurrency, "autorun": False}).run()


if __name__ == "__main__":
    uvloop.run(work(int(sys.argv[1])))
