"""Enqueues the jobs of schedules. Every worker offers a job at each tick, and Redis takes the first."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

from rqlimit._app import App
from rqlimit._errors import RedisRefused, RedisUnavailable
from rqlimit._schedule import Schedule
from rqlimit._task import Task
from rqlimit.runtime.logs import log
from rqlimit.store import schedules
from rqlimit.store.schedules import Proposal, Sighting
from rqlimit.store.submissions import Submission
from rqlimit.store.text import quote

_LONGEST_SLEEP_SECONDS = 15  # Redis's clock may be stepped, or its data lost, between two ticks.
_STANDBY_SECONDS = 1
_REMOVAL_SECONDS = 5
_RETRY_SECONDS = 0.5
_MOST_KIN = 8


async def tick_forever(app: App, worker: str) -> None:
    """With no schedules in the app, this asks Redis once whether it used to have any, and then rests."""
    ticker = Ticker(app, worker)
    async with asyncio.TaskGroup() as loops:
        loops.create_task(_repeat(ticker.tick))
        loops.create_task(_repeat(ticker.remove_dropped))
        await asyncio.Future()


async def tick_once(app: App, worker: str) -> None:
    """Enqueue the runs that are owed now. For a burst, which might never end if it went on ticking."""
    ticker = Ticker(app, worker)
    try:
        await ticker.remove_dropped()
        await ticker.tick()  # This learns what is owed,
        await ticker.tick()  # and this offers it.
    except (RedisUnavailable, RedisRefused) as error:
        log.warning("schedules were not checked", error=str(error))


async def _repeat(step: Callable[[], Awaitable[float | None]]) -> None:
    """Take a step after each pause that it asks for, through any outage, until it asks for none."""
    has_complained = False
    while True:
        try:
            pause, has_complained = await step(), False
        except RedisUnavailable:
            pause = _RETRY_SECONDS  # The worker's other loops report an outage.
        except RedisRefused as error:
            if not has_complained:
                log.warning("schedules are held up", error=str(error))
            pause, has_complained = _RETRY_SECONDS, True
        if pause is None:
            return
        await asyncio.sleep(pause)


class Ticker:
    def __init__(self, app: App, worker: str) -> None:
        self._app = app
        self._worker = worker
        self._entries = [
            _Entry(app.tasks[name], definition.schedule)
            for name, definition in app.definitions.items()
            if definition.schedule
        ]

    async def tick(self) -> float | None:
        """Look at the schedules that need it. Returns the seconds until the next one does."""
        store = self._app.store
        waking = [entry for entry in self._entries if entry.wake_at <= time.monotonic()]
        for first in range(0, len(waking), schedules.PAGE):
            page = waking[first : first + schedules.PAGE]
            offers = [entry.offer() for entry in page]
            now_ms, sightings = await store.arun(schedules.tick(store, self._worker, offers))
            received_at = time.monotonic()
            for entry, sighting in zip(page, sightings, strict=True):
                entry.learn(sighting, now_ms, received_at)
        # A loop's timers may round down, so the shortest pause is one that they can tell from none.
        return min((max(0.001, entry.wake_at - time.monotonic()) for entry in self._entries), default=None)

    async def remove_dropped(self) -> float | None:
        """Returns the seconds after which to try again, while older workers keep a dropped schedule going."""
        store, scheduled = self._app.store, {entry.task.name for entry in self._entries}
        must_wait = await store.arun(schedules.remove_dropped(store, self._app.definitions, scheduled))
        return _REMOVAL_SECONDS if must_wait else None


class _Entry:
    """What this worker knows of one schedule. Its own clock only says when to ask Redis."""

    def __init__(self, task: Task[..., Any], schedule: Schedule) -> None:
        self.task = task
        self.wake_at = self._received_at = 0.0
        self._schedule = schedule
        self._is_skipping = False
        template = task._template
        definition = template.definition
        overlap = not definition.must_not_overlap
        facts = f"{schedule.description} {overlap} ".encode() + template.header.encode()
        kin = [name for name, other in task.app.definitions.items() if other.module == definition.module]
        self._proposal = Proposal(
            quote(task.name),
            hashlib.blake2b(facts, digest_size=8).hexdigest(),
            schedule.description,
            " ".join(map(quote, kin[:_MOST_KIN])),
            overlap,
        )

    def offer(self) -> tuple[Proposal, Submission | None]:
        proposal = self._proposal
        if proposal.due is None or proposal.looked is None:
            return proposal, None
        now_ms = proposal.looked + round((time.monotonic() - self._received_at) * 1000)
        if now_ms < proposal.due:
            return proposal, None
        proposal.following = self._schedule.after(now_ms)
        try:
            call = self.task.prepare()
            return proposal, call.template.submission(call)
        except Exception:  # From the user's functions for keys and costs.
            log.exception("scheduled job could not be prepared", task=self.task.name)
            return proposal, schedules.NO_JOB

    def learn(self, sighting: Sighting, now_ms: int, received_at: float) -> None:
        proposal = self._proposal
        proposal.looked, self._received_at = now_ms, received_at
        if sighting.event == "standby":
            proposal.through = proposal.due = None
            self.wake_at = received_at + _STANDBY_SECONDS
            return
        proposal.through, proposal.due = sighting.through, self._schedule.after(sighting.through)
        pause = min((proposal.due - now_ms) / 1000, _LONGEST_SLEEP_SECONDS)
        # Redis shows the next run as a worker tells it, so tell it at once.
        self.wake_at = received_at + (pause if sighting.next == proposal.due else 0)
        self._log(sighting.event)

    def _log(self, event: str) -> None:
        if event == "refused":
            log.error("scheduled job was not enqueued; check its limits' keys and costs", task=self.task.name)
        elif event == "skipped" and not self._is_skipping:
            log.info("ticks are skipped until the previous run has ended", task=self.task.name)
        if event:
            self._is_skipping = event == "skipped"
