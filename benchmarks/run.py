"""What the scenarios of one run share."""

from __future__ import annotations

import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from benchmarks.queues import Queue

T = TypeVar("T")

LAPS = 3
"""A speed is the median of this many laps."""


@dataclass(eq=False)
class Run:
    peer_names: set[str]
    scale: float
    notes: list[str] = field(default_factory=list)
    failed: bool = False
    _installed: set[str] = field(default_factory=set)

    def size(self, full: int, at_least: int = 10) -> int:
        return max(round(full * self.scale), min(full, at_least))

    def seconds(self, full: float, at_least: float = 1) -> float:
        return max(full * self.scale, at_least)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Report a failure and go on, so that one broken measurement does not cost the others."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            reason = str(error).partition("\n")[0]
            self.notes.append(f"{what} failed: {type(error).__name__}: {reason}")
            self.failed = True

    def measure(self, queue: Queue, figure: Callable[[Queue], T]) -> T | None:
        with self.attempt(queue.name):
            return figure(queue)
        return None

    def measure_peers(self, peers: Iterable[Queue], figure: Callable[[Queue], T]) -> dict[str, T]:
        """The figure of each of these peers that was chosen and could be installed."""
        figures = {peer.name: self.measure(peer, figure) for peer in peers if self._available(peer)}
        return {name: value for name, value in figures.items() if value is not None}

    def _available(self, peer: Queue) -> bool:
        if peer.name in self.peer_names - self._installed:
            try:
                peer.install()
                self._installed.add(peer.name)
            except (OSError, subprocess.CalledProcessError) as error:
                self.peer_names.remove(peer.name)
                self.notes.append(f"{peer.name} was skipped: {error}")
                print(self.notes[-1], file=sys.stderr)
        return peer.name in self._installed
