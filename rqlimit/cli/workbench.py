"""What `rqlimit dev` runs: a worker that is replaced at each change, with a server and a dashboard that stay."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import importlib.util
import logging
from pathlib import Path
from typing import Any

from rqlimit._app import DEFAULT_URL, App
from rqlimit._errors import ConfigurationError, RedisRefused, RedisUnavailable, RqlimitError
from rqlimit._extras import needs_extra
from rqlimit.cli.dashboard import DEFAULT_PORT
from rqlimit.dashboard import create_app
from rqlimit.dashboard.server import Server
from rqlimit.runtime.logs import log
from rqlimit.runtime.settings import WorkerSettings
from rqlimit.runtime.supervisor import Supervisor, take_stop_signals
from rqlimit.runtime.survey import Survey, survey
from rqlimit.store import exchanges
from rqlimit.store.local_server import LocalServer
from rqlimit.store.store import Store

with needs_extra("dashboard"):
    import watchfiles

_DATA = Path(".rqlimit")


class Workbench:
    def __init__(
        self,
        settings: WorkerSettings,
        url: str | None,
        namespace: str | None,
        port: int | None,
        *,
        finds_queues: bool,
    ) -> None:
        self._settings = settings
        self._url, self._namespace = url, namespace
        self._port = port
        self._finds_queues = finds_queues
        self._app = App(url, namespace=namespace)
        self._local_url: str | None = None
        self._supervisor: Supervisor | None = None
        self._services = contextlib.ExitStack()
        self._is_watching, self._interrupted, self._stopping = (asyncio.Event() for _ in range(3))

    async def run(self) -> None:
        """Until a signal. Only what no edit can cure, such as a port that is taken, raises."""
        take_stop_signals(self._on_signal)
        with self._services:
            dashboard = self._services.enter_context(self._dashboard())
            log.info("dashboard started", url=dashboard.url)
            watcher = asyncio.create_task(self._watch())
            watcher.add_done_callback(lambda _: self._stop())
            try:
                # Code that is read before the watch begins could change unnoticed.
                await _until(asyncio.create_task(self._is_watching.wait()), self._stopping)
                while not self._stopping.is_set():
                    self._interrupted.clear()
                    try:
                        await self._work()
                    except RqlimitError as error:
                        log.error("waiting for a change", error=str(error))
                    await self._interrupted.wait()
            finally:
                self._stopping.set()
                await watcher

    async def _work(self) -> None:
        """Run the code as it is now, until it changes."""
        surveying = asyncio.create_task(survey(self._settings.modules))
        await _until(surveying, self._interrupted)
        if self._interrupted.is_set():
            surveying.cancel()
            await asyncio.gather(surveying, return_exceptions=True)
            return
        found = surveying.result()
        self._app.configure(await self._server_for(found), namespace=self._namespace or found.namespace)
        settings = self._settings
        if self._finds_queues:
            settings = dataclasses.replace(settings, queues=found.queues, weights=[1] * len(found.queues))
        self._supervisor = Supervisor(settings, 1, self._app.url, self._app.namespace)
        try:
            working = asyncio.create_task(self._supervisor.run())
            await _until(working, self._interrupted)
            if not working.done():
                self._supervisor.stop()
            await working
        finally:
            self._supervisor = None

    async def _server_for(self, found: Survey) -> str:
        url = self._url or found.url
        if self._url or url != DEFAULT_URL:
            return url
        store = Store(url, found.namespace, timeout_seconds=2)
        if not self._local_url and not await _answers(store):
            try:
                server = LocalServer(_DATA, store.transport.address.nodes[0].port)
            except ConfigurationError:
                server = LocalServer(_DATA)
                log.warning("Redis's usual port is taken", tell_producers=f"export RQLIMIT_URL={server.url}")
            _DATA.mkdir(exist_ok=True)
            (_DATA / ".gitignore").write_text("*\n")
            self._local_url = self._services.enter_context(server).url
            log.info("local server started", url=server.url, server=server.description)
        return self._local_url or url

    def _dashboard(self) -> Server:
        web = create_app(self._app)
        if self._port is None:
            with contextlib.suppress(ConfigurationError):
                return Server(web, "127.0.0.1", DEFAULT_PORT)
        return Server(web, "127.0.0.1", self._port or 0)

    async def _watch(self) -> None:
        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        async for changes in watchfiles.awatch(
            Path.cwd(),
            watch_filter=watchfiles.PythonFilter(),
            stop_event=self._stopping,
            rust_timeout=100,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            self._is_watching.set()
            paths = sorted({path for _, path in changes})
            for path in paths:
                # Bytecode is checked by size and whole seconds, so a quick edit could pass for none.
                with contextlib.suppress(OSError):
                    Path(importlib.util.cache_from_source(path)).unlink()
            if paths:
                log.info("reloading", changed=", ".join(Path(path).name for path in paths[:5]))
                self._interrupted.set()

    def _on_signal(self) -> None:
        if self._stopping.is_set() and self._supervisor:  # A second signal hurries the drain.
            self._supervisor.stop()
        self._stop()

    def _stop(self) -> None:
        self._stopping.set()
        self._interrupted.set()


async def _until(task: asyncio.Task[Any], event: asyncio.Event) -> None:
    """Wait for whichever comes first."""
    waiting = asyncio.create_task(event.wait())
    await asyncio.wait([task, waiting], return_when=asyncio.FIRST_COMPLETED)
    waiting.cancel()


async def _answers(store: Store) -> bool:
    try:
        await store.arun(exchanges.loads(store, ["default"]), patience=0)
    except RedisUnavailable:
        return False
    except RedisRefused as refusal:  # If it is Redis, the worker will say what it wants.
        return "another protocol" not in str(refusal)
    return True
