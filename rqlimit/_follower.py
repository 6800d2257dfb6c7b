"""Reads a group's results or a job's updates from the start, waiting through the process's reader."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeAlias

from rqlimit._current import wait_for_jobs
from rqlimit._errors import RedisUnavailable
from rqlimit._flow import Flow, Wait, send
from rqlimit.store.results import START, Stream
from rqlimit.store.text import quote

if TYPE_CHECKING:
    from rqlimit._app import App

Entry: TypeAlias = tuple[str, bytes, bytes]
"""Its cursor, its field (in a group's stream, a job's id) and its value."""

_PAGE_BYTES = 2**20


class Follower:
    def __init__(self, app: App, stream: Stream) -> None:
        self.cursor = START
        self._app = app
        self._stream = stream
        self._page_length = 16

    @classmethod
    def of_group(cls, app: App, group_id: str) -> Follower:
        return cls(app, Stream("results", quote(group_id)))

    def page(
        self,
        has_ended: Callable[[bytes], bool],
        *,
        job_id: str | None = None,
        others: Sequence[Future[Any]] = (),
    ) -> Flow[list[Entry]]:
        """The next entries. None come if `has_ended` says so of the owner's state, or one of `others` is done.

        With a `job_id`, that job's outcome is also a reason to look again.
        """
        reader = self._app.reader
        while True:
            try:
                if entries := (yield from self._read()):
                    return entries
                if _any_done(others) or (yield from self._wait(has_ended, job_id, others)):
                    return []
            except RedisUnavailable as error:
                if not reader.can_wait_out(error):
                    raise
                yield Wait((), 0.1)

    def trim(self) -> Flow[None]:
        """Free what has been read. If Redis is away, a later call does it."""
        store = self._app.store
        with contextlib.suppress(RedisUnavailable):
            yield from send(store, self._stream.trim(store, self.cursor), patience=0)

    def _read(self) -> Flow[list[Entry]]:
        store = self._app.store
        entries = yield from send(store, self._stream.read(store, self.cursor, self._page_length))
        if entries:
            self.cursor = entries[-1][0]
            # Pages start short and grow, since only reading shows how large the entries are.
            largest = max(len(value) for _, _, value in entries)
            self._page_length = max(1, min(1000, self._page_length * 4, _PAGE_BYTES // (largest + 1)))
        return entries

    def _wait(
        self, has_ended: Callable[[bytes], bool], job_id: str | None, others: Sequence[Future[Any]]
    ) -> Flow[bool]:
        """Returns whether to give up."""
        store, reader = self._app.store, self._app.reader
        awaited = {self._stream.topic: reader.expect(self._stream.topic)}
        try:
            state = yield from send(store, self._stream.follow(store, reader.id, self.cursor))
            if state is None:
                return False
            if has_ended(state):
                return True
            if job_id:
                awaited[job_id] = yield from reader.watch(job_id, "")
            reader.start()
            yield from wait_for_jobs([*awaited.values(), *others])
            for news in awaited.values():
                if news.done():
                    news.result()  # Raises what has stopped the reader.
            return _any_done(others)
        finally:
            for topic, news in awaited.items():
                reader.forget(topic, news)


def _any_done(futures: Sequence[Future[Any]]) -> bool:
    return any(future.done() for future in futures)
