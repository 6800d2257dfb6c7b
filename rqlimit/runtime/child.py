"""The main module of a supervisor's child: a worker whose lease the supervisor renews."""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Any, NoReturn

from rqlimit._errors import RqlimitError
from rqlimit.runtime import logs
from rqlimit.runtime.channel import Parent
from rqlimit.runtime.discovery import load_app
from rqlimit.runtime.engine import Engine
from rqlimit.runtime.host import EXIT_AT, Host
from rqlimit.runtime.lifecycle import handling_stop_signals, run_on_fast_loop
from rqlimit.runtime.settings import WorkerSettings
from rqlimit.runtime.worker import Worker
from rqlimit.store.exchanges import Exchange


class SupervisedHost(Host):
    can_kill = True

    def __init__(self, parent: Parent, worker: Worker) -> None:
        super().__init__(worker.settings, parent.settings["worker"])
        self._parent = parent
        self._worker = worker
        self._has_ended = False

    def keep(self, engine: Engine, joined_at: float, semaphores: list[int | None]) -> None:
        self.engine = engine
        engine.slots = self._parent.settings["slots"]
        store = engine.app.store
        self.renewed(joined_at)
        self.note("joined", joined_at, store.transport.address.url, store.namespace, semaphores)
        threading.Thread(target=self._listen, args=(engine,), name="rqlimit-channel", daemon=True).start()

    def note(self, name: str, *values: object) -> None:
        self._parent.send(name, *values)

    async def take_over(self, last_words: list[Exchange]) -> None:
        assert self.engine and self._worker.shift
        self._has_ended = True
        self.note("ended", last_words, self._worker.shift.is_out_of_work)

    def _listen(self, engine: Engine) -> None:
        tick = min(0.1, self.settings.lease / 50)
        while True:
            # A job may take the interpreter lock between any two lines, while renewals pile up unread. So the
            # lease is judged only when there are none, and as of before the wait that showed it.
            now = time.monotonic()
            if message := self._parent.receive(tick):
                self._obey(engine, *message)
                continue
            engine.excuse_finished()
            self.check(now)
            if self._is_fenced and engine.may_hold_slots and self.settings.stops_on_disconnect:
                self._let_go(engine, now)

    def _obey(self, engine: Engine, name: str, *values: Any) -> None:
        if name == "renewed":
            self.renewed(values[0])
        elif name == "slots":
            engine.slots = values[0]
            engine.call_soon(engine.kick)
        elif name == "drain":
            self._worker.stop(values[0])
        elif name == "end":
            self._end_now(engine)

    def _let_go(self, engine: Engine, now: float) -> None:
        """With the lease in doubt, say that no job holds slots any more; or else end before the lease does."""
        if not engine.runs_with_slots():
            self.note("slots", False)  # First, so that it cannot overtake the engine's next True.
            engine.may_hold_slots = False
        elif now > self.renewed_at + EXIT_AT * self.settings.lease:
            self._end_now(engine)

    def _end_now(self, engine: Engine) -> NoReturn:
        # A supervisor that has gone silent may not be reading, and this must not wait for it.
        threading.Timer(self.settings.lease * 0.05, self._parent.die).start()
        if not self._has_ended:
            self.note("ended", engine.testament(), False)
        self._parent.die()


async def _serve(parent: Parent, worker: Worker) -> None:
    host = SupervisedHost(parent, worker)
    patient = parent.settings["is_replacement"]
    await worker.serve(lambda: host, lambda: host.note("ready"), patient=patient, owns_process=True)
    if host.engine and host.engine.runs:  # They will not stop, and neither would the loop.
        sys.stdout.flush()
        os._exit(0)


def main() -> None:
    parent = Parent()
    settings = WorkerSettings(**parent.settings["settings"])
    logs.configure(settings.log_level or "info")

    def on_signal() -> None:
        # Some service managers signal every process. If the supervisor is not stopping too, it replaces us.
        threading.Thread(target=parent.send, args=("signalled",)).start()

    try:
        with handling_stop_signals(on_signal):
            worker = Worker(load_app(settings.modules, parent.settings["url"], parent.settings["namespace"]))
            worker.settings = settings
            run_on_fast_loop(_serve(parent, worker))
    except Exception as error:
        if not isinstance(error, RqlimitError):
            logs.log.exception("worker process failed")
        parent.send("failed", str(error) if isinstance(error, RqlimitError) else repr(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
