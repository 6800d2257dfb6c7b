"""taskiq on its stream broker, the one that acknowledges jobs."""

from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from benchmarks.adapters import POLL_SECONDS, POOL_SIZE, redis_url
from benchmarks.probe import tick

broker = RedisStreamBroker(
    redis_url(), xread_count=1000, max_connection_pool_size=POOL_SIZE
).with_result_backend(RedisAsyncResultBackend(redis_url(), max_connection_pool_size=POOL_SIZE))


@broker.task(task_name="noop")
async def noop(value: int) -> int:
    tick()
    return value


TASKS = {"noop": noop}


async def connect() -> None:
    await broker.startup()


async def enqueue(task: str, value: int) -> None:
    await TASKS[task].kiq(value)


async def round_trip(value: int) -> object:
    job = await noop.kiq(value)
    return (await job.wait_result(check_interval=POLL_SECONDS)).return_value
