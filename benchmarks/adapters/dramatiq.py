"""dramatiq on threads, with its results middleware."""

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend
from redis import Redis

from benchmarks.adapters import POLL_SECONDS, POOL_SIZE, redis_url
from benchmarks.probe import tick


class EagerBroker(RedisBroker):
    """Polls an empty queue every millisecond. dramatiq's own setting would also spin each idle thread."""

    def consume(self, queue_name: str, prefetch: int = 1, timeout: int = 0) -> object:
        # The consumer sleeps for between half of this and all of it.
        return super().consume(queue_name, prefetch, timeout=round(2000 * POLL_SECONDS))


client = Redis.from_url(redis_url(), max_connections=POOL_SIZE)
broker = EagerBroker(client=client)
broker.add_middleware(Results(backend=RedisBackend(client=client)))
dramatiq.set_broker(broker)


@dramatiq.actor(store_results=True)
def noop(value: int) -> int:
    tick()
    return value


def enqueue(task: str, value: int) -> None:
    broker.get_actor(task).send(value)


def round_trip(value: int) -> object:
    return noop.send(value).get_result(block=True)
