"""Celery on threads. Its rate limit has no costs and is kept by each worker, so each gets an equal share."""

import uvloop
from celery import Celery

from benchmarks import probe  # noqa: F401  Importing it tells the trial that this worker has loaded.
from benchmarks.adapters import POLL_SECONDS, QUOTA_WORKERS, REQUESTS_PER_SECOND, call_api, redis_url

app = Celery("bench", broker=redis_url(), backend=redis_url())
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=64)
# Once a worker has prefetched the backlog, it starts one limited job each time a poll of Redis times out.
app.conf.broker_transport_options = {"polling_interval": POLL_SECONDS}


@app.task(name="complete", rate_limit=f"{REQUESTS_PER_SECOND / QUOTA_WORKERS}/s")
def complete(cost: int) -> int:
    uvloop.run(call_api(cost))
    return cost


def enqueue(task: str, value: int) -> None:
    app.tasks[task].delay(value)
