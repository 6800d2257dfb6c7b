"""One thread for a process's periodic errands, such as keeping its open groups from expiring."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from rqlimit._errors import RqlimitError

Errand: TypeAlias = Callable[[], object]


@dataclass
class _Timing:
    period: float
    due_at: float


class Repeater:
    """Its thread starts with the first errand, and ends when there are none."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._has_news = threading.Event()
        self._errands: dict[Errand, _Timing] = {}
        self._is_running = False

    def add(self, errand: Errand, seconds: float) -> None:
        """Call it every so often. If it raises an RqlimitError, it is tried again at its next turn."""
        with self._lock:
            self._errands[errand] = _Timing(seconds, time.monotonic() + seconds)
            self._has_news.set()
            if not self._is_running:
                threading.Thread(target=self._serve, name="rqlimit-repeater", daemon=True).start()
                self._is_running = True

    def remove(self, errand: Errand) -> None:
        self._errands.pop(errand, None)  # With no lock, since the garbage collector may call this.

    def _serve(self) -> None:
        while True:
            with self._lock:
                self._has_news.clear()
                errands = self._errands.copy()
                self._is_running = bool(errands)
            if not errands:
                return
            for errand, timing in errands.items():
                if timing.due_at <= (now := time.monotonic()):
                    timing.due_at = now + timing.period
                    with contextlib.suppress(RqlimitError):
                        errand()
            next_at = min(timing.due_at for timing in errands.values())
            del errands, errand  # So that a finished group is not kept through the wait.
            self._has_news.wait(next_at - time.monotonic())


repeater = Repeater()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=repeater.reset)
