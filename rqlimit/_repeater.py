"""One thread for a process's periodic errands, such as keeping its open groups from expiring."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable

from rqlimit._errors import RqlimitError


class Repeater:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._has_news = threading.Event()
        self._errands: dict[
            Callable[[], object], list[float]
        ] = {}  # Each with when it is due, and its period.
        self._is_running = False

    def add(self, errand: Callable[[], object], seconds: float) -> None:
        """Call it every so often. If it raises an RqlimitError, it is tried again at its next turn."""
        with self._lock:
            self._errands[errand] = [time.monotonic() + seconds, seconds]
            self._has_news.set()
            if not self._is_running:
                threading.Thread(target=self._serve, name="rqlimit-repeater", daemon=True).start()
                self._is_running = True

    def remove(self, errand: Callable[[], object]) -> None:
        self._errands.pop(errand, None)  # With no lock, since the garbage collector may call this.

    def _serve(self) -> None:
        while True:
            with self._lock:
                self._has_news.clear()
                errands = self._errands.copy()
                self._is_running = bool(errands)
            if not errands:
                return
            for errand, times in errands.items():
                if times[0] <= (now := time.monotonic()):
                    times[0] = now + times[1]
                    with contextlib.suppress(RqlimitError):
                        errand()
            next_at = min(at for at, _ in errands.values())
            del errands, errand  # So that a finished group is not kept through the wait.
            self._has_news.wait(next_at - time.monotonic())


repeater = Repeater()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=repeater.reset)
