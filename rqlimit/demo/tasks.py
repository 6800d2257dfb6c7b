"""The demo's one task."""

from __future__ import annotations

import asyncio
from urllib.parse import urlsplit

from rqlimit import App, Concurrency, Rate, RetryAfter
from rqlimit.demo.api import CALLS_PER_TENANT, REQUESTS_PER_SECOND

app = App()
requests = Rate("api-requests", REQUESTS_PER_SECOND, per="1s")
slots = Concurrency("tenant-slots", CALLS_PER_TENANT)


@app.task(limits=[requests, slots.by("tenant")])
async def call_api(url: str, tenant: str) -> None:
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(f"GET /{tenant} HTTP/1.0\r\n\r\n".encode())
    status_line = await reader.readline()
    writer.close()
    if b" 429 " in status_line:
        raise RetryAfter("1s", requests)
