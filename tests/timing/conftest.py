import asyncio
import contextlib

import pytest

from rqlimit import Worker
from tests.support.servers import wait_until


@pytest.fixture
def workers(app):
    """`async with workers(3, concurrency=1):` runs that many workers of `app` on the test's loop."""

    @contextlib.asynccontextmanager
    async def running(count=2, **options):
        async with contextlib.AsyncExitStack() as stack:
            yield [
                await stack.enter_async_context(Worker(app, **{"grace": 1, **options})) for _ in range(count)
            ]

    return running


@pytest.fixture
def until():
    """`await until(condition)`, which leaves the loop free for the workers."""
    return lambda condition: asyncio.to_thread(wait_until, condition)
