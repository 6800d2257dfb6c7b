"""huey on threads, with acknowledgements, and told of results instead of polling for them."""

from huey import RedisHuey
from redis import ConnectionPool

from benchmarks.adapters import POOL_SIZE, redis_url
from benchmarks.probe import tick

pool = ConnectionPool.from_url(redis_url(), max_connections=POOL_SIZE)
huey = RedisHuey("bench", connection_pool=pool, acks=True, notify_result=True)


@huey.task()
def noop(value: int) -> int:
    tick()
    return value


TASKS = {"noop": noop}


def enqueue(task: str, value: int) -> None:
    TASKS[task](value)


def round_trip(value: int) -> object:
    return noop(value).get(blocking=True)
