"""Fixtures that run real workers: `project` for worker processes, and `app` for a worker inside the test."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import uuid

import psutil
import pytest

import rqlimit
from rqlimit._app import apps
from tests.support.servers import wait_until

PRELUDE = """\
import asyncio, json, os, signal, sys, time
from pathlib import Path
import rqlimit
from rqlimit import *

app = App()
task, batch_task = app.task, app.batch_task
HERE = Path(__file__).parent

def record(event, **facts):
    '''Note an event for the test, with its time and process.'''
    line = json.dumps({"event": event, "at": time.monotonic(), "pid": os.getpid(), **facts})
    with open(HERE / "events.jsonl", "a") as events:
        events.write(line + "\\n")

def is_open(latch):
    return (HERE / f"{latch}.latch").exists()

def wait_for(latch):
    while not is_open(latch):
        time.sleep(0.01)

async def await_for(latch):
    while not is_open(latch):
        await asyncio.sleep(0.01)

"""


class WorkerProcess:
    """One `rqlimit worker` command."""

    def __init__(self, arguments, folder, environment):
        self._log = folder / f"worker-{uuid.uuid4().hex[:6]}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "rqlimit", "worker", *map(str, arguments)],
                cwd=folder,
                env=environment,
                stdout=log,
                stderr=log,
            )
        self.pid = self.process.pid

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def logs(self, event=None):
        lines = [json.loads(line) for line in self.output.splitlines() if line[:1] + line[-1:] == "{}"]
        return [line for line in lines if event in (None, line["event"])]

    def wait_for_log(self, event, count=1):
        wait_until(lambda: len(self.logs(event)) >= count, f"the log line {event!r}")
        return self.logs(event)[count - 1]

    def ready(self):
        self.wait_for_log("worker started")
        return self

    def children(self, recursive=False):
        return psutil.Process(self.pid).children(recursive)

    def signal(self, number=signal.SIGTERM):
        self.process.send_signal(number)

    def wait(self, timeout=30):
        return self.process.wait(timeout)

    def stop(self):
        self.signal()
        return self.wait()

    def kill(self):
        """As if its machine had been lost."""
        family = []
        with contextlib.suppress(psutil.NoSuchProcess):
            family = self.children(recursive=True) if self.process.poll() is None else []
        self.process.kill()
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait()


class Project:
    """A folder with task modules. It uses the URL and namespace that are in the environment at each call."""

    def __init__(self, folder):
        self.folder = folder
        self.modules = []
        self.workers = []

    def tasks(self, source):
        """Write a module, after PRELUDE, and import it. Later workers serve it."""
        name = f"tasks_{uuid.uuid4().hex[:8]}"
        (self.folder / f"{name}.py").write_text(PRELUDE + textwrap.dedent(source))
        importlib.invalidate_caches()
        self.modules.append(name)
        return importlib.import_module(name)

    def worker(self, *arguments, module=None, **environment):
        name = module.__name__ if module else self.modules[-1]
        self.workers.append(WorkerProcess([name, *arguments], self.folder, {**os.environ, **environment}))
        return self.workers[-1]

    def cli(self, *arguments, input=None, **environment):
        return subprocess.run(
            [sys.executable, "-m", "rqlimit", *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, **environment},
            input=input,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def open(self, latch):
        (self.folder / f"{latch}.latch").touch()

    def events(self, event=None):
        path = self.folder / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if event in (None, entry["event"])]

    def wait_for(self, event, count=1):
        wait_until(lambda: len(self.events(event)) >= count, f"{count} of the event {event!r}")
        return self.events(event)


@pytest.fixture
def project(tmp_path, namespace, monkeypatch):
    monkeypatch.setenv("RQLIMIT_NAMESPACE", namespace)
    monkeypatch.syspath_prepend(tmp_path)
    project = Project(tmp_path)
    yield project
    for worker in project.workers:
        worker.kill()
        print(worker.output[-20_000:])
    for name in project.modules:
        apps.discard(sys.modules.pop(name).app)


@pytest.fixture
def app(redis_url, namespace):
    """For tasks defined inside a test, and `async with Worker(app)`."""
    app = rqlimit.App(redis_url, namespace=namespace)
    yield app
    apps.discard(app)


def peak(spans):
    """The most weight that (start, end) or (start, end, weight) spans have at once."""
    changes = sorted(
        change for start, end, *weight in spans for w in weight or [1] for change in ((start, w), (end, -w))
    )
    level = highest = 0
    for _, change in changes:
        level += change
        highest = max(highest, level)
    return highest


def busiest_window(times, length):
    """The most of these times that any window of this length holds."""
    return peak((time, time + length) for time in times)
