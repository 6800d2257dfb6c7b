"""A private Redis, and the machines that use it, each through a proxy of its own."""

import contextlib
import os
import subprocess
import sys
import threading
import time

import redis

from tests.chaos import rules
from tests.chaos.builds import ROOT
from tests.chaos.journal import Journal
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer, wait_until
from tests.support.workers import WorkerProcess

_NARROW = ["--queue", "narrow", "--queue", "default"]
# A worker that serves a queue with a semaphore stops all of its jobs when it is cut off. The rest stop only some.
WORKERS = {
    "a": (_NARROW, {}),
    "b": (["--processes", 2, *_NARROW], {"CHAOS_HOOKS": "1"}),
    "c": ([], {}),
    "d": ([], {"CHAOS_HOOKS": "1"}),
}


class Machine:
    """Runs one `rqlimit worker`, and starts it again when it ends, as a service manager would."""

    def __init__(self, name, cluster):
        self.name = name
        self._cluster = cluster
        self._starts = 0
        self._lock = threading.RLock()
        self.worker = None
        self._arguments, self.environment = WORKERS[name]

    def keep_running(self):
        with self._lock:
            if self.worker and self.worker.process.poll() is not None:
                self._cluster.record("exit", worker=self._title, status=self.worker.process.returncode)
                self.worker = None
            if not self.worker:
                self._starts += 1
                common = ["--concurrency", 12, "--lease", f"{rules.LEASE}s", "--grace", "1s"]
                self.worker = WorkerProcess(
                    ["tests.chaos.workload", *common, *self._arguments],
                    self._cluster.folder,
                    self._cluster.environment(self.name, CHAOS_WORKER=self._title, **self.environment),
                )
            return self.worker

    def ready(self):
        wait_until(lambda: "worker started" in self.keep_running().output, f"worker {self.name} to start", 90)
        return self.worker

    @contextlib.contextmanager
    def ending(self):
        """The worker, for a block that ends it on purpose."""
        with self._lock:
            yield self.worker
            self.worker = None

    @property
    def _title(self):
        return f"{self.name}.{self._starts}"


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.journals, self.writes = folder / "journals", folder / "writes"
        self.machines = {name: Machine(name, self) for name in WORKERS}

    def start(self):
        self.journals.mkdir()
        self.writes.mkdir()
        self.record = self.enter_context(contextlib.closing(Journal(self.journals))).record
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--auto-aof-rewrite-min-size", "16mb"]
        self.server = self.enter_context(RedisServer(*durable))
        self.proxies = {name: self.enter_context(Proxy(self.server.url)) for name in [*WORKERS, "producer"]}
        self._logs = {}
        self.callback(self._save_writes)
        self.callback(self._kill_workers)
        self.repeat(self._watch_server(), 0.05)
        for machine in self.machines.values():
            machine.keep_running()
        for machine in self.machines.values():
            machine.ready()

    def environment(self, machine, **more):
        return {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(self.folder), str(ROOT)]),
            "RQLIMIT_URL": self.proxies[machine].url,
            "RQLIMIT_NAMESPACE": rules.NAMESPACE,
            "CHAOS_JOURNALS": str(self.journals),
            **more,
        }

    def start_producer(self, *arguments):
        with (self.folder / "producer.log").open("w") as log:
            producer = subprocess.Popen(
                [sys.executable, "-m", "tests.chaos.producer", *map(str, arguments)],
                cwd=self.folder,
                env=self.environment("producer", CHAOS_WORKER="producer"),
                stdout=log,
                stderr=log,
            )
        self.callback(producer.wait)
        self.callback(producer.kill)
        return producer

    def repeat(self, action, seconds):
        """Call it on a thread until the cluster closes, or the function that this returns is called."""
        is_over = threading.Event()

        def loop():
            while not is_over.wait(seconds):
                action()

        def stop():
            is_over.set()
            thread.join()

        thread = threading.Thread(target=loop)
        thread.start()
        self.callback(stop)
        return stop

    def _watch_server(self):
        """An overloaded machine is a fault too, so note each time that Redis was not heard from for long."""
        client, heard_at = self.server.client(), time.monotonic()

        def look():
            nonlocal heard_at
            self._keep_logs_open()
            with contextlib.suppress(redis.RedisError):
                client.ping()
                if time.monotonic() - heard_at > rules.LEASE / 4:
                    self.record("fault", kind="stall", began=heard_at, machine=None, children=None)
                heard_at = time.monotonic()

        return look

    def _keep_logs_open(self):
        """A rewrite deletes the append-only files before it. One that is open can still be read."""
        for path in self.server.directory.glob("appendonlydir/appendonly.aof.*.incr.aof"):
            if path.name not in self._logs:
                self._logs[path.name] = path.open("rb")

    def _save_writes(self):
        self._keep_logs_open()
        for name, log in self._logs.items():
            with log:
                (self.writes / name).write_bytes(log.read())

    def _kill_workers(self):
        for machine in self.machines.values():
            if machine.worker:
                machine.worker.kill()
