"""Serving the dashboard on a port of its own."""

from __future__ import annotations

import socket
import threading
from typing import Self

from starlette.types import ASGIApp

from rqlimit._errors import ConfigurationError
from rqlimit._extras import needs_extra
from rqlimit.dashboard.guard import is_loopback

with needs_extra("dashboard"):
    import uvicorn


class Server:
    """It listens from the start. It answers during `run()`, or from a thread during a `with` block."""

    def __init__(self, app: ASGIApp, host: str, port: int, *, has_token: bool = False) -> None:
        try:
            found = socket.getaddrinfo(host.strip(" []"), port, type=socket.SOCK_STREAM)
            family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
            if not (has_token or is_loopback(str(address[0]))):
                raise ConfigurationError(
                    f"Other machines can reach {host}, so the dashboard needs a token there. "
                    "Set RQLIMIT_DASHBOARD_TOKEN; `openssl rand -hex 16` makes one."
                )
            self._socket = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            raise ConfigurationError(
                f"The dashboard cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
            ) from None
        name, port = self._socket.getsockname()[:2]
        self.url = f"http://[{name}]:{port}/" if family == socket.AF_INET6 else f"http://{name}:{port}/"
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            loop="asyncio",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self.run, name="rqlimit-dashboard", daemon=True)

    def run(self) -> None:
        with self._socket:
            self._server.run([self._socket])

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._server.should_exit = True
        self._thread.join()
