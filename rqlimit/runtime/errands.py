"""What the worker awaits on behalf of runs: arguments that are stored apart, and other processes."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from rqlimit.runtime.logs import log
from rqlimit.runtime.run import Run
from rqlimit.store import exchanges
from rqlimit.store.store import Store

_PAUSE_SECONDS = 0.5  # Jobs that are handed back may well come straight here again.


def stored_apart(run: Run) -> dict[Run, int]:
    """Those of the run's jobs whose arguments must be fetched, and the most bytes that each will take."""
    return {item: 1 << big for item in run.items or (run,) if (big := item.profile.header.big)}


class Errands:
    """Each run that is given to it comes back exactly once, through `on_fetched` or `on_finished`."""

    def __init__(
        self, store: Store, on_fetched: Callable[[list[Run]], None], on_finished: Callable[[Run], None]
    ) -> None:
        self._store = store
        self._on_fetched = on_fetched
        self._on_finished = on_finished
        self._runs: dict[asyncio.Task[None], list[Run]] = {}
        self._fetches: dict[Run, asyncio.Task[None]] = {}

    def fetch(self, runs: list[Run]) -> None:
        """Get their arguments, a page of runs at a time, so that the first need not wait for the last."""
        while runs:
            count = exchanges.how_many_fit(sum(stored_apart(run).values()) for run in runs)
            page, runs = runs[:count], runs[count:]
            self._fetches |= dict.fromkeys(page, self._start(self._fetch(page), page))

    def execute(self, run: Run, executor: Callable[[Run], Awaitable[None]]) -> None:
        self._start(self._execute(run, executor), [run])

    def withdraw(self, run: Run) -> bool:
        """If the run awaits its arguments, finish it now, however long Redis takes. Returns whether it did."""
        fetch = self._fetches.pop(run, None)
        if not fetch or fetch.done():
            return False
        page = self._runs[fetch]
        page.remove(run)
        if not page:
            fetch.cancel()
        run.release(unused=True)
        self._on_finished(run)
        return True

    async def _fetch(self, page: list[Run]) -> None:
        sizes = {item: size for run in page for item, size in stored_apart(run).items()}
        jobs = [(item.job_id, size) for item, size in sizes.items()]
        try:
            payloads = await self._store.arun(exchanges.large_payloads(self._store, jobs))
        except Exception as error:
            return await self._hand_back(page, error)
        for item, payload in zip(sizes, payloads, strict=True):
            item.payload = payload
        return self._on_fetched(page)

    async def _execute(self, run: Run, executor: Callable[[Run], Awaitable[None]]) -> None:
        try:
            await executor(run)
        except Exception as error:
            return await self._hand_back([run], error)
        return self._on_finished(run)

    async def _hand_back(self, runs: list[Run], error: Exception) -> None:
        for run in runs:
            log.warning("job could not be started, and is handed back", job_id=run.job_id, error=str(error))
        await asyncio.sleep(_PAUSE_SECONDS)
        for run in runs:
            run.release(unused=True)
            self._on_finished(run)

    def _start(self, work: Coroutine[Any, Any, None], runs: list[Run]) -> asyncio.Task[None]:
        """The work must not await anything once it has given these runs back."""
        errand = asyncio.create_task(work)
        self._runs[errand] = runs
        errand.add_done_callback(self._end)
        return errand

    def _end(self, errand: asyncio.Task[None]) -> None:
        for run in self._runs.pop(errand):
            self._fetches.pop(run, None)
            if errand.cancelled():  # Stopped while it waited for a process, or the program is ending.
                run.release()
                self._on_finished(run)
