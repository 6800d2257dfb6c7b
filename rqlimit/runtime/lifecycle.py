"""What every process that runs jobs does around them."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from rqlimit._app import App
from rqlimit._errors import ConfigurationError
from rqlimit.runtime.logs import log

T = TypeVar("T")

_replaced_handlers: dict[signal.Signals, Any] = {}


@contextlib.contextmanager
def handling_stop_signals(handler: Callable[[], object]) -> Iterator[None]:
    """Call `handler` on SIGINT and SIGTERM, but not in a fork: a job must be able to end what it starts."""
    for number in (signal.SIGINT, signal.SIGTERM):
        _replaced_handlers[number] = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        _restore_handlers()


def _restore_handlers() -> None:
    while _replaced_handlers:
        number, handler = _replaced_handlers.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_handlers)


async def call_worker_hooks(app: App, event: str) -> None:
    """An error at "start" or "ready" is raised. Later ones are logged, so that the shutdown goes on."""
    for hook in app.hooks.worker.get(event, ()):
        name = getattr(hook, "__qualname__", repr(hook))
        try:
            if inspect.isawaitable(result := hook()):
                await result
        except Exception as error:
            if event in ("start", "ready"):
                raise ConfigurationError(f"The on_{event} hook {name} failed: {error!r}") from error
            log.exception("worker hook failed", hook=name)


def run_on_fast_loop(main: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        factory = asyncio.SelectorEventLoop  # The default loop there cannot watch a socket.
    else:
        from uvloop import new_event_loop as factory
    with asyncio.Runner(loop_factory=factory) as runner:
        return run_to_the_end(runner.get_loop(), main)


def run_to_the_end(loop: asyncio.AbstractEventLoop, main: Coroutine[Any, Any, T]) -> T:
    """Like `run_until_complete`, which would stop if an asyncio task that a job has started calls sys.exit."""
    task = loop.create_task(main)
    while not task.done():
        with contextlib.suppress(SystemExit, KeyboardInterrupt):  # The job gets it, when it awaits that task.
            loop.run_until_complete(task)
    return task.result()
