"""One module for each queue, imported in that queue's environment by its worker and by `benchmarks.client`.

An adapter defines those of these tasks that its scenarios need. Each takes one integer, and its result
is stored:

    noop       notes the time and returns its argument
    nap        notes the time, sleeps for NAP_SECONDS, and notes it again; runs under a cluster-wide limit
    complete   calls the mock API for that many tokens, within as much of its quota as the queue can express

And these calls, plain or async as the queue's own client is:

    enqueue(task, value)
    enqueue_many(task, values)   if the queue has a bulk call
    round_trip(value)            enqueues `noop` and returns its result
    connect()                    if the queue needs it; always async
"""

from __future__ import annotations

import asyncio
import os

NAP_SECONDS = 0.010
POLL_SECONDS = 0.001
"""For every peer that polls."""
POOL_SIZE = 1000
"""redis-py's default of 100 connections is too few for 100 jobs at once."""

REQUESTS_PER_SECOND = 100
TOKENS_PER_SECOND = 30_000
QUOTA_WORKERS = 4


def redis_url() -> str:
    return os.environ["BENCH_REDIS_URL"]


async def call_api(tokens: int) -> str | None:
    """Call the mock API, and return its Retry-After header if it refuses.

    Bare HTTP/1.0, so that every queue makes the same call and no peer's environment needs a client library.
    """
    reader, writer = await asyncio.open_connection("127.0.0.1", int(os.environ["BENCH_API_PORT"]))
    writer.write(f"GET /call?tokens={tokens} HTTP/1.0\r\n\r\n".encode())
    reply = (await reader.read()).decode()
    writer.close()
    return reply.partition("Retry-After: ")[2].partition("\r\n")[0] or None
