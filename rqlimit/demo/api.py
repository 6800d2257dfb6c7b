"""A local API that enforces its own quota, and knows nothing of rqlimit."""

from __future__ import annotations

import random
import threading
import time
from collections import Counter, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REQUESTS_PER_SECOND = 40
CALLS_PER_TENANT = 3


class QuotaApi(ThreadingHTTPServer):
    """GET /TENANT. It answers 429 to any call that passes either limit, and notes the peaks that it was sent."""

    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.served: Counter[str] = Counter()
        self.in_flight: Counter[str] = Counter()
        self.rejected = self.peak_rate = self.peak_concurrency = 0
        self._last_second: deque[float] = deque()
        self._lock = threading.Lock()

    def serve(self, tenant: str) -> bool:
        with self._lock:
            now = time.monotonic()
            self._last_second.append(now)
            while self._last_second[0] <= now - 1:
                self._last_second.popleft()
            self.in_flight[tenant] += 1
            self.peak_rate = max(self.peak_rate, len(self._last_second))
            self.peak_concurrency = max(self.peak_concurrency, self.in_flight[tenant])
            is_allowed = (
                len(self._last_second) <= REQUESTS_PER_SECOND and self.in_flight[tenant] <= CALLS_PER_TENANT
            )
        if is_allowed:
            time.sleep(random.uniform(0.1, 0.25))
        with self._lock:
            self.in_flight[tenant] -= 1
            self.served[tenant] += is_allowed
            self.rejected += not is_allowed
        return is_allowed


class _Handler(BaseHTTPRequestHandler):
    server: QuotaApi

    def do_GET(self) -> None:
        self.send_response(204 if self.server.serve(self.path.lstrip("/")) else 429)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass
