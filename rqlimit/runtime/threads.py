"""Runs plain functions on threads.

Waking a thread costs more than a short job. So a batch wakes one thread, which wakes the next just before it
begins a job. That next one gets the interpreter only if the job blocks or runs long, which is when it is needed.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable

from rqlimit.runtime.logs import log
from rqlimit.runtime.run import Run
from rqlimit.store.exchanges import Report

_IDLE_SECONDS = 60


class ThreadExecutor:
    def __init__(self, on_finished: Callable[[Run], None], on_report: Callable[[Report], None]) -> None:
        self.backlog: deque[Run] = deque()
        self._on_finished = on_finished
        self._on_report = on_report
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._outbox: deque[Run | Report] = deque()
        self._lock = threading.Lock()
        self._idle: list[threading.Lock] = []
        self._is_waking = self._is_collecting = self._is_closed = False

    def start(self) -> None:
        """Have the backlog run. There are as many threads as it takes, since a job that waits keeps its own."""
        with self._lock:
            if self._is_waking:
                return
            self._is_waking = True
            if self._idle:
                self._idle.pop().release()
                return
        try:
            threading.Thread(target=self._serve, name="rqlimit-job", daemon=True).start()
        except RuntimeError:
            self._is_waking = False
            log.warning("no more threads can be started, so jobs wait for those that there are")

    def hand_over(self, news: Run | Report) -> None:
        """Pass a finished run or a report to the loop, in order, with one wake-up for many."""
        self._outbox.append(news)
        if not self._is_collecting:
            self._is_collecting = True
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._collect)

    def uncollected(self) -> list[Run]:
        return [news for news in self._outbox.copy() if isinstance(news, Run)]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().release()

    def _serve(self) -> None:
        backlog, bell = self.backlog, threading.Lock()
        bell.acquire()
        while True:
            self._is_waking = False
            while backlog:
                try:
                    run = backlog.popleft()
                except IndexError:
                    break
                if backlog and not self._is_waking:
                    self.start()
                try:
                    self._context.copy().run(run.execute().send, None)
                except StopIteration:
                    self.hand_over(run)
                del run  # An idle thread must not keep a job's arguments.
            if not self._sleep(bell):
                return

    def _sleep(self, bell: threading.Lock) -> bool:
        """Returns whether there is more to do."""
        with self._lock:
            if self._is_closed:
                return False
            self._idle.append(bell)
        if not bell.acquire(timeout=_IDLE_SECONDS):
            with self._lock:
                if bell in self._idle:
                    self._idle.remove(bell)
                    return False
            bell.acquire()
        return True

    def _collect(self) -> None:
        self._is_collecting = False
        while self._outbox:
            news = self._outbox.popleft()
            if isinstance(news, tuple):
                self._on_report(news)
            else:
                self._on_finished(news)
