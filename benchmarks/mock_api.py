"""An HTTP API that enforces its own quota: `python -m benchmarks.mock_api POLICY PORT`.

`GET /call?tokens=N` answers 200 or 429. `GET /log` lists each call as `[time, tokens, admitted]`.
"""

from __future__ import annotations

import asyncio
import random
import sys
import time
from collections import deque

from aiohttp import web

from benchmarks.adapters import REQUESTS_PER_SECOND, TOKENS_PER_SECOND

JITTER_SECONDS = 0.020


class SlidingWindow:
    """At most `size` in any one second."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.grants: deque[tuple[float, int]] = deque()

    def expiry(self, now: float) -> float:
        return now + 1

    def wait(self, now: float, cost: int) -> float:
        """Seconds until `cost` fits; 0 if it does now."""
        while self.grants and self.grants[0][0] <= now:
            self.grants.popleft()
        excess = sum(granted for _, granted in self.grants) + cost - self.size
        fits_at = now
        for expiry, granted in self.grants:
            if excess <= 0:
                break
            excess, fits_at = excess - granted, expiry
        return fits_at - now

    def take(self, now: float, cost: int) -> None:
        self.grants.append((self.expiry(now), cost))


class FixedWindow(SlidingWindow):
    """At most `size` in each second of the clock."""

    def expiry(self, now: float) -> float:
        return now // 1 + 1


class TokenBucket:
    """Holds `size`, and refills by as much each second."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.full_at = 0.0

    def wait(self, now: float, cost: int) -> float:
        return max(self.full_at + cost / self.size - 1 - now, 0)

    def take(self, now: float, cost: int) -> None:
        self.full_at = max(self.full_at, now) + cost / self.size


POLICIES: dict[str, type[SlidingWindow | TokenBucket]] = {
    "sliding window": SlidingWindow,
    "fixed window": FixedWindow,
    "token bucket": TokenBucket,
}


def application(policy: str) -> web.Application:
    requests, tokens = POLICIES[policy](REQUESTS_PER_SECOND), POLICIES[policy](TOKENS_PER_SECOND)
    calls: list[tuple[float, int, bool]] = []
    jitter = random.Random(0)

    async def call(request: web.Request) -> web.Response:
        cost = int(request.query["tokens"])
        await asyncio.sleep(jitter.uniform(0, JITTER_SECONDS))
        now = time.monotonic()
        wait = max(requests.wait(now, 1), tokens.wait(now, cost))
        calls.append((now, cost, not wait))
        if wait:
            return web.Response(status=429, headers={"Retry-After": f"{wait + 0.001:.3f}"})
        requests.take(now, 1)
        tokens.take(now, cost)
        return web.Response()

    async def log(_: web.Request) -> web.Response:
        return web.json_response(calls)

    app = web.Application()
    app.add_routes([web.get("/call", call), web.get("/log", log)])
    return app


if __name__ == "__main__":
    web.run_app(application(sys.argv[1]), host="127.0.0.1", port=int(sys.argv[2]), print=None)
