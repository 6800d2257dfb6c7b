"""Answers an orchestrator's HTTP probes."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from http import HTTPStatus
from typing import TypeAlias

from rqlimit._errors import ConfigurationError

Probe: TypeAlias = Callable[[], str | None]
"""Returns what is wrong, if anything."""

_REQUEST_SECONDS = 5


@contextlib.asynccontextmanager
async def serving_probes(host: str, port: int, probes: Mapping[str, Probe]) -> AsyncIterator[None]:
    """Serve each probe at its path, for the length of a block."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        unreadable = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)
        # Python 3.11 logs a traceback for a handler that ends as cancelled, as one does at shutdown.
        with contextlib.closing(writer), contextlib.suppress(*unreadable, asyncio.CancelledError):
            async with asyncio.timeout(_REQUEST_SECONDS):
                request = await reader.readuntil(b"\r\n\r\n")
            writer.write(_response(request.decode("latin-1"), probes))

    try:
        server = await asyncio.start_server(answer, host, port)
    except (OSError, UnicodeError) as error:
        raise ConfigurationError(
            f"Health checks cannot be served at {host}:{port}: {error}. Change --health-port or --health-host."
        ) from None
    with contextlib.closing(server):
        yield


def _response(request: str, probes: Mapping[str, Probe]) -> bytes:
    method, _, rest = request.partition(" ")
    probe = probes.get(rest.partition(" ")[0].partition("?")[0].rstrip("/"))
    if not probe or method not in ("GET", "HEAD"):
        status, text = HTTPStatus.NOT_FOUND, f"GET {' or '.join(probes)}"
    elif problem := probe():
        status, text = HTTPStatus.SERVICE_UNAVAILABLE, problem
    else:
        status, text = HTTPStatus.OK, "ok"
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\n"
        f"Content-Type: text/plain\r\nContent-Length: {len(text) + 1}\r\nConnection: close\r\n\r\n"
    )
    return (head if method == "HEAD" else f"{head}{text}\n").encode()
