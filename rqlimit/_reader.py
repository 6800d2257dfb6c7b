"""The one thread that serves all of a process's waiters, from one reply stream."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from concurrent.futures import Future, InvalidStateError
from typing import TypeAlias

from rqlimit._coalescer import Coalescer
from rqlimit._errors import RedisUnavailable
from rqlimit._flow import Flow, resolve
from rqlimit.store import results
from rqlimit.store.ids import random_text
from rqlimit.store.store import Store

News: TypeAlias = Future[bytes | int]
"""Gets a job's outcome or results.MISSING. For a stream it only means: look again."""

THREAD_NAME = "rqlimit-reader"
_WATCH_AGAIN_SECONDS = 30  # Well within the reply stream's time to live.
_IDLE_SECONDS = 30
_FAIR_CHANCE_SECONDS = 1  # Even a wait with no time to spare lets Redis say that the outcome is there.
_TRIM_BYTES = 2**16


class Reader:
    """Its thread starts with the first waiter, and ends some time after the last."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._waiters: dict[str, list[News]] = {}
        self._groups: dict[str, str] = {}
        self.is_running = False
        self._coalescer = Coalescer[tuple[str, str], bytes | int](self._awatch_all)
        self._take_new_stream()

    def expect(self, topic: str, group: str = "") -> News:
        """Listen for a topic. Call this before subscribing in Redis, so that no news can slip between."""
        news: News = Future()
        with self._lock:
            self._waiters.setdefault(topic, []).append(news)
            if group:
                self._groups[topic] = group
        return news

    def forget(self, topic: str, news: News) -> None:
        with self._lock, contextlib.suppress(KeyError, ValueError):
            self._waiters[topic].remove(news)
            if not self._waiters[topic]:
                del self._waiters[topic]
                self._groups.pop(topic, None)

    def watch(self, job_id: str, group: str, seconds: float | None = None) -> Flow[News]:
        """News of a job's outcome, which is done at once if there is one. Pair it with `forget`.

        If Redis is away, or silent for about `seconds`, the reader subscribes when it can.
        """
        news = self.expect(job_id, group)
        try:
            reply = yield _Watch(self, (job_id, group), seconds)
        except BaseException as error:
            if not (isinstance(error, TimeoutError) or self.can_wait_out(error)):
                self.forget(job_id, news)
                raise
            reply, self._watch_again_at = results.PENDING, 0.0
        if reply == results.PENDING:
            self.start()
        else:
            self._answer(job_id, news, reply)
        return news

    def can_wait_out(self, error: BaseException) -> bool:
        """Whether an error is worth waiting out. Before Redis has ever answered, the URL is likely wrong."""
        return isinstance(error, RedisUnavailable) and self._store.transport.has_connected

    def start(self) -> None:
        with self._lock:
            if not self.is_running:
                threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True).start()
                self.is_running = True

    def _watch_all(self, jobs: list[tuple[str, str]], patience: float = 0) -> list[bytes | int]:
        return self._store.run(results.watch(self._store, self.id, jobs), patience=patience)

    async def _awatch_all(self, jobs: list[tuple[str, str]]) -> list[bytes | int]:
        return await self._store.arun(results.watch(self._store, self.id, jobs), patience=0)

    def _answer(self, topic: str, news: News, message: bytes | int) -> None:
        self.forget(topic, news)
        resolve(news, message)

    def _take_new_stream(self) -> None:
        self.id = random_text(14)
        self._cursor = results.START
        self._untrimmed = 0
        self._watch_again_at = time.monotonic() + _WATCH_AGAIN_SECONDS

    def _serve(self) -> None:
        needed_at = time.monotonic()
        while self._is_needed(needed_at):
            needed_at = time.monotonic() if self._waiters else needed_at
            try:
                if time.monotonic() >= self._watch_again_at:
                    self._watch_again()
                self._read(block_seconds=1)
            except RedisUnavailable:
                # The server may come back with less than it had, so neither cursor nor subscriptions hold.
                self._take_new_stream()
                self._watch_again_at = 0
                time.sleep(0.1)
            except Exception as error:
                self._fail_all(error)
                time.sleep(1)

    def _is_needed(self, needed_at: float) -> bool:
        with self._lock:
            if not self._waiters and time.monotonic() > needed_at + _IDLE_SECONDS:
                self.is_running = False
                # Waits that were given up are still subscribed. Their news would be stale after a retry.
                self._take_new_stream()
            return self.is_running

    def _read(self, block_seconds: float) -> bool:
        """Deliver the next replies, and return whether there were any."""
        store = self._store
        read = results.read_replies(store, self.id, self._cursor, block_seconds)
        self._cursor, fields = store.run(read, patience=0)
        for name, message in zip(fields[::2], fields[1::2], strict=True):
            topic = name.decode()
            with self._lock:
                waiters = self._waiters.pop(topic, ())
                self._groups.pop(topic, None)
            for news in waiters:
                resolve(news, message)
            self._untrimmed += len(message) + 100
        if self._untrimmed > (_TRIM_BYTES if fields else 0):
            store.run(results.trim_replies(store, self.id, self._cursor), patience=0)
            self._untrimmed = 0
        return bool(fields)

    def _watch_again(self) -> None:
        self._watch_again_at = time.monotonic() + _WATCH_AGAIN_SECONDS
        with self._lock:
            waiters = {topic: each.copy() for topic, each in self._waiters.items()}
            topics = [(topic, self._groups.get(topic, "")) for topic in waiters]
        # A stream's topic is no job, so its waiters hear MISSING, and look again.
        replies = self._watch_all(topics)
        while results.MISSING in replies and self._read(block_seconds=0.001):
            pass  # An outcome that is not kept may be among the unread replies.
        for (topic, each), reply in zip(waiters.items(), replies, strict=True):
            for news in each if reply != results.PENDING else ():
                self._answer(topic, news, reply)

    def _fail_all(self, error: Exception) -> None:
        with self._lock:
            waiters, self._waiters, self._groups = self._waiters, {}, {}
        for each in waiters.values():
            for news in each:
                with contextlib.suppress(InvalidStateError):
                    news.set_exception(error)


class _Watch:
    """The step that subscribes to one job. On a loop, concurrent ones share round trips."""

    def __init__(self, reader: Reader, job: tuple[str, str], seconds: float | None) -> None:
        self._reader, self._job = reader, job
        self._seconds = None if seconds is None else max(seconds, _FAIR_CHANCE_SECONDS)

    def run(self) -> bytes | int:
        patience = min(self._seconds or 0, self._reader._store.transport.timeout_seconds)
        return self._reader._watch_all([self._job], patience)[0]

    async def arun(self) -> bytes | int:
        async with asyncio.timeout(self._seconds):
            return await self._reader._coalescer.submit(self._job)
