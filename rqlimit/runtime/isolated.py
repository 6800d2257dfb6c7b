"""The main module of a process that runs one job at a time for a worker. See processes.py."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import importlib
import itertools
import queue
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any

from rqlimit._app import App, apps
from rqlimit._errors import UnknownTask
from rqlimit._resource import close_resources
from rqlimit.runtime import logs
from rqlimit.runtime.channel import Parent
from rqlimit.runtime.failures import describe_error
from rqlimit.runtime.lifecycle import call_worker_hooks, handling_stop_signals, run_to_the_end
from rqlimit.runtime.profile import Profile
from rqlimit.runtime.run import Grant, Run
from rqlimit.store.exchanges import Report, report


class Isolated:
    """Owns each run, and passes what the run asks for on to the worker."""

    app: App
    round_trip = 0.0

    def __init__(self, parent: Parent, runner: asyncio.Runner) -> None:
        self.worker: str = parent.settings["worker"]
        self.is_debugging = logs.is_debugging()
        self._parent = parent
        self._runner = runner
        self._is_started = False
        self._orders: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._tickets = itertools.count()
        self._returning: dict[int, Future[None]] = {}

    def post(self, report: Report) -> None:
        self._parent.send("report", *report)

    def leave(self, run: Run) -> None:
        self._parent.send("leave")

    def come_back(self, run: Run) -> Future[None]:
        ticket = next(self._tickets)
        back = self._returning[ticket] = Future()
        self._parent.send("come back", ticket)
        return back

    def block_on(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return run_to_the_end(self._runner.get_loop(), coroutine)

    def serve(self) -> None:
        threading.Thread(target=self._listen, name="rqlimit-channel", daemon=True).start()
        while (order := self._orders.get())[0] == "run":
            self._parent.send("ended", self._run(*order[1:]))
        if self._is_started:
            self.block_on(call_worker_hooks(self.app, "stop"))
        self.block_on(close_resources())

    def _listen(self) -> None:
        while message := self._parent.receive(None):
            if message[0] == "go on":
                self._returning.pop(message[1]).set_result(None)
            else:
                self._orders.put(message)

    def _run(self, module: str, task: str, grant: list[Any], round_trip: float, jobs: list[Any]) -> list[Any]:
        try:
            self._load(module, task)
        except Exception as error:
            logs.log.exception("a job's own process could not start", task=task)
            return [report("fail", job[0], describe_error(error).encode()) for job in jobs]
        self.round_trip = round_trip
        items = [
            Run(self, job_id, Profile(self.app, header), payload, token, Grant(*grant), place)
            for job_id, header, payload, token, place in jobs
        ]
        run = items[0]
        run.items = items if run.profile.header.batch else ()
        self._parent.send("started")
        if run.definition.is_async:
            self.block_on(run.execute())
        else:
            with contextlib.suppress(StopIteration):
                contextvars.copy_context().run(run.execute().send, None)
        return [item.ending for item in items]

    def _load(self, module: str, task: str) -> None:
        """`module` is where the worker's own code defines the task. No name here was read from Redis."""
        settings = self._parent.settings
        for name in (*settings["modules"], module):
            importlib.import_module(name.partition(":")[0])
        if self._is_started:
            return
        owners = sorted(
            (app for app in apps if task in app.definitions),
            key=lambda app: app.namespace != settings["namespace"],
        )
        if not owners:
            raise UnknownTask(f"Importing {module} does not define {task}. Define it at the top level.")
        self.app = owners[0]
        self.app.configure(settings["url"], namespace=settings["namespace"])
        self.block_on(call_worker_hooks(self.app, "start"))
        self._is_started = True


def main() -> None:
    parent = Parent()
    if level := parent.settings["log_level"]:
        logs.configure(level)
    # The worker decides when a job stops.
    with handling_stop_signals(lambda: None), asyncio.Runner() as runner:
        Isolated(parent, runner).serve()


if __name__ == "__main__":
    main()
