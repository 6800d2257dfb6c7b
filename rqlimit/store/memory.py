"""Stores that run the real scripts on fakeredis, inside this process, by a clock that moves only when told."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
from typing import Any, TypeVar

from rqlimit._errors import RedisRefused
from rqlimit.store.address import Address
from rqlimit.store.header import Header, read_header
from rqlimit.store.request import Operation, Request
from rqlimit.store.store import Store
from rqlimit.store.transport import Transport

T = TypeVar("T")

NOWHERE = "unix:///nonexistent/rqlimit-sandbox"
"""A URL at which nothing listens."""
_CLOCK = "sandbox-clock"
_POLL_SECONDS = 0.005


class Memory(Transport):
    """A server and the transport to it, in one. It opens no connection."""

    def __init__(self, micros: int) -> None:
        import fakeredis
        import lupa  # noqa: F401 - without it, fakeredis would only say that it does not know EVAL

        super().__init__(Address(NOWHERE))
        server = fakeredis.FakeServer()
        # fakeredis expires keys by its database's `time`, which it would set from the real clock.
        database = server.dbs[0]
        clock = property(lambda _: self.micros / 1e6, lambda *_: None)
        database.__class__ = type("Database", (type(database),), {"time": clock})
        self._client: Any = fakeredis.FakeRedis(server=server, protocol=2)
        self._client.response_callbacks.clear()
        self._changed = threading.Condition()
        self._version = 0
        self._blocked_readers: dict[object, int] = {}
        self.set_clock(micros)

    def set_clock(self, micros: int) -> None:
        with self._changed:
            self.micros = micros
            self.command("HSET", _CLOCK, "seconds", micros // 10**6, "micros", micros % 10**6)

    def command(self, *parts: Any) -> Any:
        import redis

        with self._changed:
            try:
                return self._client.execute_command(*parts)
            except redis.ResponseError as error:
                raise RedisRefused(f"The sandbox's server answered: {error}") from error

    def has_read_all(self, stream: str) -> bool:
        """Whether the stream's reader is blocked, and has nothing to wake up for."""
        return self._blocked_readers.get(stream) == self._version

    def run(self, operation: Operation[T], *, patience: float | None = None) -> T:
        reply = None
        with contextlib.closing(operation):
            try:
                while True:
                    request = operation.send(reply)
                    reply = self._block(request) if request.blocks_seconds else self._try(request)
            except StopIteration as stop:
                result: T = stop.value
                return result

    async def arun(self, operation: Operation[T], *, patience: float | None = None) -> T:
        reply = None
        with contextlib.closing(operation):
            try:
                while True:
                    request = operation.send(reply)
                    await asyncio.sleep(0)
                    version, reply = self._version, self._try(request)
                    deadline = time.monotonic() + request.blocks_seconds
                    while not reply and time.monotonic() < deadline:
                        await asyncio.sleep(_POLL_SECONDS)
                        if version != self._version:
                            version, reply = self._version, self._try(request)
            except StopIteration as stop:
                result: T = stop.value
                return result

    def _block(self, request: Request) -> Any:
        deadline, stream = time.monotonic() + request.blocks_seconds, request.command[-2]
        with self._changed:
            while not (reply := self._try(request)) and (left := deadline - time.monotonic()) > 0:
                self._blocked_readers[stream] = self._version
                self._changed.wait(left)
                del self._blocked_readers[stream]
        return reply

    def _try(self, request: Request) -> Any:
        """Run a request without blocking."""
        name, *arguments = request.command
        with self._changed:
            if request.script:
                self._version += 1
                self._changed.notify_all()
                return self.command("EVAL", request.script.source, *arguments[1:])
            if name == "BZPOPMIN":
                pops = ([key, *popped] for key in arguments[:-1] if (popped := self.command("ZPOPMIN", key)))
                return next(pops, None)
            if name == "XREAD":
                at = arguments.index("BLOCK")
                del arguments[at : at + 2]
            return self.command(name, *arguments)


class MemoryStore(Store):
    transport: Memory

    def __init__(self, memory: Memory, namespace: str) -> None:
        super().__init__(NOWHERE, namespace, patch=_by_the_sandbox_clock)
        self.transport, self.run, self.arun = memory, memory.run, memory.arun

    def with_timeout(self, timeout_seconds: float) -> Store:
        return self

    def headers(self) -> dict[str, Header]:
        """Those of the unfinished and the failed jobs, by id, in the order of their enqueueing."""
        rows = self.transport.command("HGETALL", self.key("jobs"))
        lines = [b"".join(record.partition(b"\n")[:2]) for record in rows[1::2]]
        return {
            job_id.decode(): read_header(
                line if line.startswith(b"{") else self.transport.command("HGET", self.key("headers"), line)
            )
            for job_id, line in zip(rows[::2], lines, strict=True)
        }

    def next_due(self) -> float:
        """The microsecond at which time next brings something."""
        due = self.transport.command("HGET", self.key("meta"), "due")
        return math.inf if due in (None, b"never") else int(due)

    def last_place(self) -> int:
        """Each job's place takes a microsecond, so places run ahead of a clock that stands still."""
        return int(self.transport.command("HGET", self.key("meta"), "place") or 0)

    def has_delivered(self, reader: str) -> bool:
        return self.transport.has_read_all(self.key(f"replies:{reader}"))


def _by_the_sandbox_clock(source: str) -> str:
    return source.replace('redis.call("TIME")', f'redis.call("HMGET", "{_CLOCK}", "seconds", "micros")')
