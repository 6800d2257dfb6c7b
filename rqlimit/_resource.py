"""Things that jobs share within a process, such as a connection pool or a model."""

from __future__ import annotations

import asyncio
import atexit
import inspect
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from contextvars import Context, ContextVar
from typing import Any, Generic, Protocol, TypeVar, overload

from rqlimit._durations import Duration, seconds
from rqlimit._errors import ConfigurationError

T = TypeVar("T")

# The lock guards `_live` and every count of users. It is never held while users' code runs.
_lock = threading.RLock()
_live: dict[tuple[object, object], _Instance] = {}  # By resource and loop, in the order they became ready.
_closing: set[_Instance] = set()
_inherited: list[object] = []
_setting_up: ContextVar[tuple[object, ...]] = ContextVar("rqlimit_resources_setting_up", default=())


class _Instance:
    """One life of a resource, from set-up to close."""

    def __init__(self, resource: _Resource, loop: asyncio.AbstractEventLoop | None) -> None:
        self.resource = resource
        self.loop = loop
        self.key = (resource, loop)
        self.users = 0
        # Its set-up waits for these, so that a large model is never in memory twice.
        self.earlier = [each.closed for each in _closing if each.key == self.key]
        self.ready: Future[Any] = Future()
        self.closed: Future[None] = Future()
        # A running future cannot be cancelled by one of those who wait for it.
        self.ready.set_running_or_notify_cancel()
        self.closed.set_running_or_notify_cancel()
        self.timer: threading.Timer | asyncio.TimerHandle | None = None
        self.manager: Any = None
        self.owner: asyncio.Task[None] | None = None
        self.stop = asyncio.Event()

    def cancel_timer(self) -> None:
        if self.timer:
            self.timer.cancel()
            self.timer = None

    def succeed(self, value: object) -> None:
        with _lock:
            # Moved to the end, so that it closes before the resources that its set-up used.
            if _live.get(self.key) is self:
                _live[self.key] = _live.pop(self.key)
        self.ready.set_result(value)

    def fail(self, error: BaseException) -> None:
        self.retire()
        self.finish()
        self.ready.set_exception(error)

    def retire(self, *, if_idle: bool = False) -> bool:
        """Stop handing it out. True for the one caller who must then close it."""
        with _lock:
            if _live.get(self.key) is not self or (if_idle and self.users):
                return False
            del _live[self.key]
            _closing.add(self)
            self.cancel_timer()
            return True

    def finish(self) -> None:
        with _lock:
            _closing.discard(self)
        self.closed.set_result(None)

    def report(self) -> None:
        import structlog  # Slow to import, and producers seldom need it.

        structlog.get_logger("rqlimit").exception("resource failed to close", resource=self.resource.name)

    def close_sync(self) -> None:
        try:
            self.manager.__exit__(None, None, None)
        except Exception:
            self.report()
        finally:
            self.finish()


class _Resource:
    def __init__(self, function: Callable[[], Any], retain: float | None) -> None:
        self.__doc__ = function.__doc__
        self.name = getattr(function, "__qualname__", repr(function))
        self._function = function
        self._retain = retain

    def _join(self, loop: asyncio.AbstractEventLoop | None) -> tuple[_Instance, bool]:
        """Count one more user. The flag tells the first that it must start the set-up."""
        with _lock:
            instance = _live.get((self, loop))
            if self in _setting_up.get() and not (instance and instance.ready.done()):
                raise ConfigurationError(f"The resource {self.name} uses itself in its own set-up.")
            first = instance is None
            if instance is None:
                instance = _live[self, loop] = _Instance(self, loop)
            instance.users += 1
            instance.cancel_timer()
            return instance, first

    def _leave(self, instance: _Instance) -> bool:
        """Count one user fewer. True if its idle time starts now."""
        with _lock:
            instance.users -= 1
            return not instance.users and self._retain is not None and _live.get(instance.key) is instance


class Resource(_Resource, Generic[T]):
    """A shared value, used as `with pool() as p:`."""

    @contextmanager
    def _use(self) -> Iterator[T]:
        instance, first = self._join(None)
        try:
            if first:
                self._set_up(instance)
            yield instance.ready.result()
        finally:
            with _lock:
                idle = self._leave(instance)
                if idle and self._retain:
                    delay = min(self._retain, threading.TIMEOUT_MAX)
                    timer = instance.timer = threading.Timer(delay, lambda: self._expire(instance, timer))
                    timer.daemon = True
                    timer.start()
            if idle and not self._retain:
                self._expire(instance, None)

    def __call__(self) -> AbstractContextManager[T]:
        return self._use()

    def _set_up(self, instance: _Instance) -> None:
        token = _setting_up.set((*_setting_up.get(), self))
        try:
            for closed in instance.earlier:
                closed.result()
            instance.manager = contextmanager(self._function)()
            instance.succeed(instance.manager.__enter__())
        except BaseException as error:
            instance.fail(error)
        finally:
            _setting_up.reset(token)

    def _expire(self, instance: _Instance, timer: threading.Timer | None) -> None:
        with _lock:
            # A timer may fire just as a newer one replaces it.
            mine = instance.timer is timer and instance.retire(if_idle=True)
        if mine:
            instance.close_sync()


class AsyncResource(_Resource, Generic[T]):
    """A shared value, used as `async with pool() as p:`. Each event loop has its own."""

    @asynccontextmanager
    async def _use(self) -> AsyncIterator[T]:
        loop = asyncio.get_running_loop()
        instance, first = self._join(loop)
        try:
            if first:
                # A task of its own outlives a first user who is cancelled, and carries no job's context.
                context = Context()
                context.run(_setting_up.set, (*_setting_up.get(), self))
                instance.owner = loop.create_task(self._own(instance), name=self.name, context=context)
                instance.owner.add_done_callback(lambda _: self._abandon(instance))
            yield (
                instance.ready.result()
                if instance.ready.done()
                else await asyncio.wrap_future(instance.ready)
            )
        finally:
            if self._leave(instance):
                instance.timer = loop.call_later(self._retain or 0, self._expire, instance)

    def __call__(self) -> AbstractAsyncContextManager[T]:
        return self._use()

    async def _own(self, instance: _Instance) -> None:
        """Set up and close in one task, as task groups and cancel scopes in the generator require."""
        try:
            for closed in instance.earlier:
                await asyncio.wrap_future(closed)
            async with asynccontextmanager(self._function)() as value:
                _setting_up.set(())
                instance.succeed(value)
                # `asyncio.run` cancels this task as it ends, which closes the resource in the ordinary way.
                with suppress(asyncio.CancelledError):
                    await instance.stop.wait()
                instance.retire()
        except Exception as error:
            if instance.ready.done():
                instance.report()
            else:
                instance.fail(error)

    def _abandon(self, instance: _Instance) -> None:
        if not instance.ready.done():
            instance.fail(RuntimeError(f"The resource {self.name} was closed during its set-up."))
        elif not instance.closed.done():
            instance.retire()
            instance.finish()

    def _expire(self, instance: _Instance) -> None:
        if instance.retire(if_idle=True):
            _stop(instance)


def _stop(instance: _Instance) -> None:
    if instance.ready.done():
        instance.stop.set()
    elif instance.owner:
        instance.owner.cancel()


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[[], AsyncIterator[T]], /) -> AsyncResource[T]: ...
    @overload
    def __call__(self, function: Callable[[], Iterator[T]], /) -> Resource[T]: ...


@overload
def resource(
    function: Callable[[], AsyncIterator[T]], /, *, retain: Duration | None = None
) -> AsyncResource[T]: ...
@overload
def resource(function: Callable[[], Iterator[T]], /, *, retain: Duration | None = None) -> Resource[T]: ...
@overload
def resource(*, retain: Duration | None = None) -> _Decorator: ...
def resource(function: Any = None, /, *, retain: Duration | None = None) -> Any:
    """Make a generator's one yielded value on first use, and share it within the process.

    The rest of the generator runs once nobody has used the value for `retain`, or else at shutdown. An error
    in the set-up is raised to all who were waiting, and the next use tries again. An error in a user's block
    never reaches the generator.
    """
    idle = None if retain is None else seconds(retain, "retain")

    def decorate(function: Any) -> Any:
        is_async = inspect.isasyncgenfunction(function)
        if not is_async and not inspect.isgeneratorfunction(function):
            raise ConfigurationError(
                f"@resource needs a function that yields its value once, not {function!r}."
            )
        try:
            inspect.signature(function).bind()
        except TypeError:
            raise ConfigurationError(f"The resource {function!r} must not need arguments.") from None
        return (AsyncResource if is_async else Resource)(function, idle)

    return decorate if function is None else decorate(function)


def _retire_newest(*loops: asyncio.AbstractEventLoop, if_idle: bool = False) -> _Instance | None:
    """A sync resource that is still being set up is passed over: its thread cannot be interrupted."""
    with _lock:
        for instance in reversed(list(_live.values())):
            is_ours = instance.loop in loops or (instance.loop is None and instance.ready.done())
            if is_ours and instance.retire(if_idle=if_idle):
                return instance
    return None


async def close_resources(*, if_idle: bool = False) -> None:
    """Close the sync resources and the running loop's, newest first. Errors are logged.

    `if_idle` spares those in use, for a process that goes on: its own code or another worker may have them.
    """
    loop = asyncio.get_running_loop()
    while True:
        with _lock:
            under_way = [each.closed for each in _closing if each.loop in (None, loop)]
        for closed in under_way:
            await asyncio.wrap_future(closed)
        instance = _retire_newest(loop, if_idle=if_idle)
        if instance is None:
            return
        if instance.loop:
            _stop(instance)
        else:
            # Off the loop, which may have leases to tend, and in a daemon, which cannot hold up the exit.
            threading.Thread(target=instance.close_sync, name=instance.resource.name, daemon=True).start()


@atexit.register
def _close_at_exit() -> None:
    with _lock:
        under_way = [each.closed for each in _closing if each.loop is None]
    for closed in under_way:
        closed.result()
    while instance := _retire_newest():
        instance.close_sync()


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    # Kept for ever: collecting a generator would run its `finally` on the parent's connections.
    _inherited.extend([*_live.values(), *_closing])
    _live.clear()
    _closing.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
