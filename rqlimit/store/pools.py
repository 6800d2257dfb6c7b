"""Idle links, and how one try is made on them: by blocking a thread, or on an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from rqlimit.store.link import Failure, Link, Rejection, Try
from rqlimit.store.policy import Answer
from rqlimit.store.route import Route

T = TypeVar("T")

_MAX_IDLE = 32
_LINKS_PER_LOOP = 4  # Redis runs one command at a time: a few in flight keep it busy, and more only queue.


class ThreadPool:
    """Links for blocking callers. It has no lock to inherit in a fork: a list's pop and append are atomic."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._idle: list[Link] = []

    def exchange(self, step: Try) -> Answer:
        link = self._take(step.silence_seconds)
        try:
            replies = link.exchange(step)
        except BaseException as error:
            link.close()
            if isinstance(error, Failure):
                self._route.abandon(link.node)
            raise
        if len(self._idle) < _MAX_IDLE:
            self._idle.append(link)
        else:
            link.close()
        return link.node, replies

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _take(self, timeout_seconds: float) -> Link:
        route = self._route
        if self._idle and time.monotonic() > route.confirm_at:
            route.confirm(timeout_seconds)
        while True:
            try:
                link = self._idle.pop()
            except IndexError:
                break
            if link.era == route.era and link.is_quiet():
                return link
            link.close()
        return route.connect(timeout_seconds)


class LoopPool:
    """Links for one event loop. It starts no task, so a loop may end at any time without telling it."""

    def __init__(self, route: Route, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.pid = os.getpid()
        self._route = route
        self._idle: list[_WatchedLink] = []
        self._free_turns = _LINKS_PER_LOOP
        self._queue: deque[asyncio.Future[Failure | None]] = deque()

    async def exchange(self, step: Try) -> Answer:
        if step.blocks_seconds:
            return await self._exchange(step)
        if self._free_turns:
            self._free_turns -= 1
        else:
            await self._wait_for_turn()
        try:
            return await self._exchange(step)
        except Failure as failure:
            # Were each caller in a long queue to find the outage for itself, the last would wait for hours.
            while self._wake(Failure(str(failure), absent=failure.absent)):
                pass
            raise
        finally:
            self._pass_turn()

    def close(self) -> None:
        """Drop the idle links. Any thread may call this."""
        if self.is_alive() and self.loop.is_running() and asyncio._get_running_loop() is not self.loop:
            with contextlib.suppress(RuntimeError):  # The loop was closed just now.
                self.loop.call_soon_threadsafe(self.close)
                return
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def is_alive(self) -> bool:
        # A forked child shares its parent's epoll instance, and must not unregister anything from it.
        return self.pid == os.getpid() and not self.loop.is_closed()

    async def _exchange(self, step: Try) -> Answer:
        route = self._route
        if self._idle and time.monotonic() > route.confirm_at:
            await self._in_thread(route.confirm, step.silence_seconds)
        while self._idle:
            watched = self._idle.pop()
            if watched.link.era == route.era and watched.link.is_quiet():
                break
            watched.close()
        else:
            watched = _WatchedLink(await self._in_thread(route.connect, step.silence_seconds), self)
        try:
            problem = await watched.begin(step)
            if problem:
                raise problem
        except BaseException as error:
            watched.close()
            if isinstance(error, Failure):
                route.abandon(watched.link.node)
            raise
        replies, watched.link.replies = watched.link.replies, []
        if len(self._idle) < _MAX_IDLE:
            self._idle.append(watched)
        else:
            watched.close()
        return watched.link.node, replies

    async def _wait_for_turn(self) -> None:
        turn = self.loop.create_future()
        self._queue.append(turn)
        try:
            failure = await turn
        except BaseException:
            if turn.done() and not turn.cancelled() and turn.result() is None:
                self._pass_turn()
            raise
        if failure:
            raise failure

    def _pass_turn(self) -> None:
        if not self._wake(None):
            self._free_turns += 1

    def _wake(self, failure: Failure | None) -> bool:
        while self._queue and self.is_alive():
            turn = self._queue.popleft()
            if not turn.done():
                turn.set_result(failure)
                return True
        return False

    async def _in_thread(self, function: Callable[[float], T], timeout_seconds: float) -> T:
        """Not on the loop's executor, which a program may have filled and which is awaited at exit.

        A link that nobody waits for any more closes when it is dropped.
        """
        done: asyncio.Future[Any] = self.loop.create_future()

        def finish(outcome: object) -> None:
            if not done.done():
                done.set_result(outcome)

        def work() -> None:
            try:
                outcome: object = function(timeout_seconds)
            except Exception as error:
                outcome = error
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self.loop.call_soon_threadsafe(finish, outcome)

        threading.Thread(target=work, name="rqlimit-connect", daemon=True).start()
        result: T = await done
        if isinstance(result, Exception):
            raise result
        return result


class _WatchedLink:
    """A link that stays registered with its loop, under one timer that is moved only when it fires."""

    def __init__(self, link: Link, pool: LoopPool) -> None:
        self.link = link
        self._pool = pool
        self._loop = pool.loop
        self._done: asyncio.Future[Failure | Rejection | None] | None = None
        self._silence_seconds = 0.0
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._closed = False
        self._loop.add_reader(link.fd, self._advance)

    def begin(self, step: Try) -> asyncio.Future[Failure | Rejection | None]:
        """Start a try. The future gives what went wrong, or None once the link has its replies."""
        self.link.begin(step)
        if self.link.unsent:
            self._loop.add_writer(self.link.fd, self._advance)
        self._silence_seconds = step.silence_seconds + step.blocks_seconds
        self._deadline = time.monotonic() + self._silence_seconds
        if self._deadline < self._timer_at:
            self._set_timer()
        self._done = self._loop.create_future()
        return self._done

    def close(self) -> None:
        if self._closed:
            return  # The descriptor's number may be another socket's by now.
        self._closed = True
        if self._pool.is_alive():
            self._loop.remove_reader(self.link.fd)
            self._loop.remove_writer(self.link.fd)
            if self._timer:
                self._timer.cancel()
        self._timer = None
        self.link.close()

    def _advance(self) -> None:
        done, link = self._done, self.link
        if done is None or done.cancelled():
            self.close()  # Closed by the server while idle, or a reply that nobody will read.
            return
        try:
            if link.unsent:
                link.write()
                if not link.unsent:
                    self._loop.remove_writer(link.fd)
            if link.read():
                self._done = None
                done.set_result(None)
            else:
                self._deadline = time.monotonic() + self._silence_seconds
        except (Failure, Rejection) as problem:
            self._fail(problem)

    def _fail(self, problem: Failure | Rejection) -> None:
        self.close()
        if self._done and not self._done.done():
            self._done.set_result(problem)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_at = self._deadline
        self._timer = self._loop.call_later(self._deadline - time.monotonic(), self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, math.inf
        if self._done is None:
            return
        if time.monotonic() < self._deadline:
            self._set_timer()
        elif self.link.is_ready():
            # It was the loop that stalled, not the server.
            self._deadline = time.monotonic() + self._silence_seconds
            self._set_timer()
        else:
            self._fail(self.link.silence(self._silence_seconds))
