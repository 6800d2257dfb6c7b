"""Runs operations against Redis, from threads and from event loops."""

from __future__ import annotations

import asyncio
import math
import time
import weakref
from typing import TypeVar

from rqlimit._errors import ConfigurationError
from rqlimit.store.address import Address
from rqlimit.store.link import Failure, Rejection, Try
from rqlimit.store.policy import Policy
from rqlimit.store.pools import LoopPool, ThreadPool
from rqlimit.store.request import Operation
from rqlimit.store.route import Route

T = TypeVar("T")


class Transport:
    """Safe across threads, forks and event loops. It connects on first use, and need not be closed."""

    def __init__(self, address: Address, timeout_seconds: float = 10) -> None:
        if not 0 < timeout_seconds < math.inf:
            raise ConfigurationError(f"The Redis timeout must be above 0 seconds, not {timeout_seconds!r}.")
        self.address = address
        self.timeout_seconds = timeout_seconds
        self._route = Route(address)
        self._policy = Policy(self._route, timeout_seconds)
        self._thread_pool = ThreadPool(self._route)
        # A loop keeps its pool alive through the links that it watches, and the pool goes when the loop does.
        self._loop_pools: weakref.WeakValueDictionary[int, LoopPool] = weakref.WeakValueDictionary()
        weakref.finalize(self, _close_pools, self._thread_pool, self._loop_pools).atexit = False

    @property
    def has_connected(self) -> bool:
        """Until it has, a failure is more likely a wrong URL than an outage."""
        return self._route.reached

    def run(self, operation: Operation[T], *, patience: float | None = None) -> T:
        """Send an operation's requests, and return its result.

        Each request is repeated through an outage for `patience` seconds: `timeout_seconds` by default,
        and 0 for one try. RedisUnavailable and RedisRefused are thrown into the operation, which may
        translate them. After an interrupt, the request in flight may still be applied.
        """
        steps = self._policy.drive(operation, patience)
        outcome: object = None
        try:
            while True:
                step = steps.send(outcome)
                if not isinstance(step, Try):
                    time.sleep(step)
                    continue
                try:
                    outcome = self._thread_pool.exchange(step)
                except (Failure, Rejection) as problem:
                    outcome = problem.with_traceback(None)
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            steps.close()

    async def arun(self, operation: Operation[T], *, patience: float | None = None) -> T:
        """Like `run`, on the running loop. If cancelled, the request in flight may still be applied."""
        pool = self._loop_pool()
        steps = self._policy.drive(operation, patience)
        outcome: object = None
        try:
            while True:
                step = steps.send(outcome)
                if not isinstance(step, Try):
                    await asyncio.sleep(step)
                    continue
                try:
                    outcome = await pool.exchange(step)
                except (Failure, Rejection) as problem:
                    outcome = problem.with_traceback(None)
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            steps.close()

    def close(self) -> None:
        """Drop the idle connections. The transport stays usable."""
        _close_pools(self._thread_pool, self._loop_pools)

    def _loop_pool(self) -> LoopPool:
        loop = asyncio.get_running_loop()
        pool = self._loop_pools.get(id(loop))
        if pool is None or not pool.is_alive():
            for reference in self._loop_pools.valuerefs():
                if (other := reference()) and not other.is_alive():
                    other.close()
            pool = self._loop_pools[id(loop)] = LoopPool(self._route, loop)
        return pool


def _close_pools(thread_pool: ThreadPool, loop_pools: weakref.WeakValueDictionary[int, LoopPool]) -> None:
    thread_pool.close()
    for reference in loop_pools.valuerefs():  # A copy, as other threads may be adding their loops.
        if pool := reference():
            pool.close()
