"""What every process that runs jobs does around them."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

from rqlimit._app import App
from rqlimit._errors import ConfigurationError
from rqlimit.runtime.logs import log

T = TypeVar("T")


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
        return runner.run(main)
