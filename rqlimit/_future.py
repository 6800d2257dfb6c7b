"""A job's result as a concurrent.futures.Future."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TypeVar

from rqlimit._current import wait_for_jobs
from rqlimit._flow import Flow, drive
from rqlimit._reader import News

R = TypeVar("R")


class JobFuture(Future[R]):
    """A job that blocks in `result` or `exception` gives up its slots, as it does in `Job.result`."""

    def __init__(
        self, news: News, decode: Callable[[bytes | int], R], refuse_deadlock: Callable[[], Flow[None]]
    ) -> None:
        super().__init__()
        self._decode = decode
        self._refuse_deadlock = refuse_deadlock
        self.add_done_callback(_announce_cancellation)
        news.add_done_callback(self._settle)

    def result(self, timeout: float | None = None) -> R:
        drive(self._wait(timeout))
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        drive(self._wait(timeout))
        return super().exception(0)

    def _wait(self, timeout: float | None) -> Flow[None]:
        if not self.done():
            yield from self._refuse_deadlock()
            yield from wait_for_jobs([self], timeout)

    def _settle(self, news: News) -> None:
        with suppress(InvalidStateError):  # It was cancelled.
            try:
                self.set_result(self._decode(news.result()))
            except Exception as error:
                self.set_exception(error)


def _announce_cancellation(future: Future[R]) -> None:
    # An executor would do this. Without it, concurrent.futures.wait never learns of a cancellation.
    if future.cancelled():
        future.set_running_or_notify_cancel()
