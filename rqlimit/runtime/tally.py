"""Counts what a worker's jobs do, for `status`. Every run is counted, and a sample of them is timed."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict

from rqlimit._errors import RedisRefused, RedisUnavailable
from rqlimit.runtime.run import Run
from rqlimit.store import tallies
from rqlimit.store.store import Store

_TIMED_IN_FULL = 100  # of each task's runs between two flushes
_STRIDE = 61  # A prime, so that it does not keep landing on the same place in a batch of claims.
_TASKS_AT_ONCE = 20
_LAST_FLUSH_SECONDS = 0.25


class _Sheet:
    """One task in one queue, since the last flush."""

    __slots__ = ("figures", "next_timed", "runs", "timed")

    def __init__(self) -> None:
        self.figures = tallies.Figures()
        self.runs = self.timed = self.next_timed = 0


class Tally:
    """Statistics are lost rather than counted twice, or allowed to hold a worker up."""

    def __init__(self, store: Store, worker: str) -> None:
        self._store, self._worker = store, worker
        self._numbers = itertools.count(1)
        self._sheets: defaultdict[tuple[str, str], _Sheet] = defaultdict(_Sheet)

    def note(self, run: Run) -> None:
        """Called on the loop for each finished run. It is on the hot path."""
        sheet = self._sheets[run.profile.queue_and_task]
        if run.items or type(run.ending) is not bytes:
            self._note_in_full(sheet, run)
        else:
            sheet.runs += 1
            if sheet.runs >= sheet.next_timed:
                self._time(sheet, run)

    async def flush_forever(self) -> None:
        while True:
            await asyncio.sleep(tallies.FLUSH_SECONDS)
            await self._flush()

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_FLUSH_SECONDS):
                await self._flush()

    def _note_in_full(self, sheet: _Sheet, run: Run) -> None:
        for item in run.items or (run,):
            if ending := tallies.ending_of(item.ending):
                sheet.runs += 1
                if ending != "succeeded":
                    sheet.figures.endings[ending] += 1
                if sheet.runs >= sheet.next_timed:
                    self._time(sheet, item)

    def _time(self, sheet: _Sheet, run: Run) -> None:
        weight, sheet.timed = sheet.runs - sheet.timed, sheet.runs
        sheet.next_timed = sheet.runs + (1 if sheet.runs < _TIMED_IN_FULL else _STRIDE)
        sheet.figures.wait[tallies.bucket(run.grant.now_ms - float(run.place) / 1000)] += weight
        sheet.figures.run[tallies.bucket((time.monotonic() - run.grant.sent_at) * 1000)] += weight

    async def _flush(self) -> None:
        for start in range(0, len(names := list(self._sheets)), _TASKS_AT_ONCE):
            sheets = {name: self._sheets.pop(name) for name in names[start : start + _TASKS_AT_ONCE]}
            for sheet in sheets.values():
                sheet.figures.endings["succeeded"] = sheet.runs - sheet.figures.endings.total()
            if figures := {name: sheet.figures for name, sheet in sheets.items() if sheet.runs}:
                with contextlib.suppress(RedisUnavailable, RedisRefused):
                    await self._store.arun(
                        tallies.add(self._store, self._worker, next(self._numbers), figures)
                    )
