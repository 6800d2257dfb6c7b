"""Small tasks to try things with. Run `rqlimit worker` in this checkout, then `python -m workers.examples`."""

import asyncio
import hashlib

import rqlimit
from rqlimit import task


@task
def add(a: int, b: int) -> int:
    return a + b


@task(concurrency=2, rate="10/s", key="tenant")
async def report(tenant: str, month: int) -> str:
    """For each tenant, across all workers: two at once, and ten a second."""
    await asyncio.sleep(0.1)
    return f"{tenant}: report for month {month}"


@task(executor="process", timeout="10s")
def stretch(text: str, rounds: int = 200_000) -> str:
    """CPU-bound, so it gets a process of its own."""
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"example", rounds).hex()


if __name__ == "__main__":
    print(add.enqueue(1, 2).result(timeout=10))
    print(stretch.enqueue("hello").result(timeout=30)[:16])
    calls = (report.prepare(tenant, month) for tenant in ("acme", "globex") for month in (1, 2, 3))
    for job in rqlimit.enqueue_many(calls):
        print(job.result(timeout=10))
