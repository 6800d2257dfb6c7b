"""Counts what a worker's jobs do, for `status`."""

from __future__ import annotations

from rqlimit.runtime.run import Run
from rqlimit.store.store import Store


class Tally:
    def __init__(self, store: Store, worker: str) -> None:
        self._store = store

    def note(self, run: Run) -> None:
        """Called on the loop for each finished run."""

    async def flush_forever(self) -> None:
        import asyncio

        await asyncio.Future()

    async def close(self) -> None:
        pass
