"""The one thread that serves all of a process's waiters, from one reply stream."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeAlias

from rqlimit._coalescer import Coalescer
from rqlimit._errors import RedisRefused, RedisUnavailable
from rqlimit._flow import Flow, resolve
from rqlimit.store import results
from rqlimit.store.ids import random_text
from rqlimit.store.request import Operation
from rqlimit.store.store import Store

News: TypeAlias = Future[bytes | int]
"""Gets a job's outcome or results.MISSING. For a stream it only means: look again."""

_WATCH_AGAIN_SECONDS = 30  # Well within the reply stream's time to live.
_IDLE_SECONDS = 30
_TRIM_BYTES = 2**16


class Reader:
    def __init__(self, store: Store) -> None:
        self.id = random_text(14)
        self._store = store
        self._lock = threading.Lock()
        self._waiters: dict[str, list[News]] = {}
        self._groups: dict[str, str] = {}
        self._errands: dict[object, tuple[float, float, Callable[[], Operation[object]]]] = {}
        self._is_running = False
        self._watch_again_at = 0.0
        self._coalescer = Coalescer(self._awatch, len)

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

    def watch(self, job_id: str, group: str) -> Flow[News]:
        """News of a job's outcome, which is done at once if there is one. Pair it with `forget`."""
        news = self.expect(job_id, group)
        try:
            reply = yield _Watch(self, (job_id, group))
        except BaseException as error:
            if not self.can_wait_out(error):
                self.forget(job_id, news)
                raise
            reply = results.PENDING
        if reply == results.PENDING:
            self.start()
        else:
            self._deliver(job_id, reply)
        return news

    def can_wait_out(self, error: BaseException) -> bool:
        """Whether this is an outage. If so, all waiters are served when it ends."""
        is_outage = isinstance(error, RedisUnavailable) and self._store.transport.has_connected
        if is_outage:
            self._watch_again_at = 0
        return is_outage

    def repeat(self, owner: object, seconds: float, operation: Callable[[], Operation[object]]) -> None:
        """Run an operation every so often, until `stop_repeating`."""
        with self._lock:
            self._errands[owner] = (time.monotonic() + seconds, seconds, operation)
        self.start()

    def stop_repeating(self, owner: object) -> None:
        with self._lock:
            self._errands.pop(owner, None)

    def start(self) -> None:
        with self._lock:
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._serve, name="rqlimit-reader", daemon=True).start()

    def _deliver(self, topic: str, message: bytes | int) -> None:
        with self._lock:
            waiters = self._waiters.pop(topic, ())
            self._groups.pop(topic, None)
        for news in waiters:
            resolve(news, message)

    async def _awatch(self, jobs: list[tuple[str, str]]) -> list[bytes | int]:
        return await self._store.arun(results.watch(self._store, self.id, jobs), patience=0)

    def _serve(self) -> None:
        cursor, untrimmed, needed_at = results.START, 0, time.monotonic()
        while self._is_needed(needed_at):
            needed_at = time.monotonic() if self._waiters or self._errands else needed_at
            try:
                block_seconds = self._run_errands()
                if time.monotonic() >= self._watch_again_at:
                    self._watch_again()
                read = results.read_replies(self._store, self.id, cursor, block_seconds)
                cursor, fields = self._store.run(read, patience=0)
                for index in range(0, len(fields), 2):
                    self._deliver(fields[index].decode(), fields[index + 1])
                    untrimmed += len(fields[index + 1]) + 100
                if untrimmed > (_TRIM_BYTES if fields else 0):
                    self._store.run(results.trim_replies(self._store, self.id, cursor), patience=0)
                    untrimmed = 0
            except RedisRefused as error:
                self._fail_all(error)
                time.sleep(1)
            except RedisUnavailable:
                # The server may come back with less than it had, so neither cursor nor subscriptions hold.
                self.id, cursor, self._watch_again_at = random_text(14), results.START, 0
                time.sleep(0.1)

    def _is_needed(self, needed_at: float) -> bool:
        with self._lock:
            is_idle = not (self._waiters or self._errands) and time.monotonic() > needed_at + _IDLE_SECONDS
            self._is_running = not is_idle
            return self._is_running

    def _run_errands(self) -> float:
        """Returns how long the reader may then block."""
        now = time.monotonic()
        with self._lock:
            due = {owner: errand for owner, errand in self._errands.items() if errand[0] <= now}
            self._errands.update({owner: (now + every, every, run) for owner, (_, every, run) in due.items()})
            next_at = min((at for at, _, _ in self._errands.values()), default=now + 1)
        for _, _, operation in due.values():
            self._store.run(operation(), patience=0)
        return min(1, max(0.01, next_at - now))

    def _watch_again(self) -> None:
        self._watch_again_at = time.monotonic() + _WATCH_AGAIN_SECONDS
        with self._lock:
            topics = [(topic, self._groups.get(topic, "")) for topic in self._waiters]
        # A stream's topic is no job, so its waiters hear MISSING, and look again.
        replies = self._store.run(results.watch(self._store, self.id, topics), patience=0)
        for (topic, _), reply in zip(topics, replies, strict=True):
            if reply != results.PENDING:
                self._deliver(topic, reply)

    def _fail_all(self, error: Exception) -> None:
        with self._lock:
            waiters, self._waiters, self._groups = self._waiters, {}, {}
        for news in (news for each in waiters.values() for news in each if not news.done()):
            news.set_exception(error)


class _Watch:
    def __init__(self, reader: Reader, job: tuple[str, str]) -> None:
        self._reader, self._job = reader, job

    def run(self) -> bytes | int:
        store = self._reader._store
        return store.run(results.watch(store, self._reader.id, [self._job]), patience=0)[0]

    async def arun(self) -> bytes | int:
        return await self._reader._coalescer.submit(self._job)
