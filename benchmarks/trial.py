"""One measurement's surroundings: an empty private Redis, and the processes that use it."""

from __future__ import annotations

import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import psutil
import redis

from benchmarks.queues import ROOT, RQLIMIT, Queue

P = ParamSpec("P")
T = TypeVar("T")

STALL_SECONDS = 30
"""A trial fails when it sees no progress for this long."""
ALONE_SECONDS = 900
"""The most that a call of `alone` may take: the soak, with room to spare."""


class TrialFailed(Exception):
    """A process died or stalled, so there is no figure."""


class Trial:
    """Starts processes against one Redis, reads what their tasks note, and stops them on exit."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="rqlimit-bench-")))
        self._log = self._stack.enter_context((self._folder / "log").open("ab"))
        self._processes: list[subprocess.Popen[bytes]] = []
        self._workers: list[subprocess.Popen[bytes]] = []
        self.variables: dict[str, str] = {}

    def __enter__(self) -> Trial:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            # Told together, so that fifty workers take no longer to stop than one.
            for worker in self._workers:
                worker.terminate()

    def use_redis(self, port: int) -> None:
        self.redis_port = port
        self.redis: Any = self._stack.enter_context(redis.Redis.from_url(_url(port), socket_timeout=60))
        self.variables |= redis_variables(port)

    def start(self, command: list[str], variables: dict[str, str], grace_seconds: float = 0) -> None:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | self.variables | variables,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        self._processes.append(process)
        self._stack.callback(_stop, process, grace_seconds)

    def serve(self, *command: str) -> int:
        """Start a server that takes its port as the last argument, and return the port once it listens."""
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            port: int = placeholder.getsockname()[1]
        self.start([*command, str(port)], {})
        self._wait(lambda: _listens(port), 1, f"{command[0]} to listen")
        return port

    def serve_module(self, module: str, *arguments: str) -> int:
        return self.serve(sys.executable, "-m", module, *arguments)

    def start_workers(
        self, queue: Queue | str, concurrency: int, count: int = 1, cluster_limit: int | None = None
    ) -> None:
        """Start workers of a queue, or rqlimit's on the tasks of a module, and wait until they load."""
        if isinstance(queue, str):
            queue = replace(RQLIMIT, adapter=queue)
        variables = queue.environment() | {"BENCH_NOTES": str(self._folder)}
        for _ in range(count):
            self.start(queue.worker_command(concurrency, cluster_limit), variables, queue.grace_seconds)
            self._workers.append(self._processes[-1])
        self._wait(lambda: len(self._note_files()), len(self._workers), "workers to load")

    def start_idle_workers(
        self, queue: Queue | str, concurrency: int, count: int = 1, cluster_limit: int | None = None
    ) -> None:
        """Also leave the workers time to connect, so that start-up stays out of what follows."""
        self.start_workers(queue, concurrency, count, cluster_limit)
        time.sleep(0.5)

    def ask(self, queue: Queue, operation: str, **arguments: object) -> Any:
        """Run an operation of `benchmarks.client` in the queue's own environment."""
        done = subprocess.run(
            queue.client_command(),
            cwd=ROOT,
            env=os.environ | self.variables | queue.environment(),
            input=json.dumps({"operation": operation, "arguments": arguments}).encode(),
            stdout=subprocess.PIPE,
            stderr=self._log,
            timeout=2 * STALL_SECONDS,
        )
        if done.returncode:
            raise self._failure(f"the client failed at {operation}")
        return json.loads(done.stdout.splitlines()[-1])

    def noted(self) -> int:
        """How many numbers the tasks have noted so far."""
        return sum(file.stat().st_size // 8 for file in self._note_files())

    def notes(self, at_least: int = 0) -> list[float]:
        """Wait for that many notes, then return all of them, sorted."""
        self._wait(self.noted, at_least, "tasks to run")
        notes = array("d")
        for file in self._note_files():
            data = file.read_bytes()
            notes.frombytes(data[: len(data) // 8 * 8])
        return sorted(notes)

    def redis_bytes(self) -> int:
        return int(self.redis.info("memory")["used_memory"])

    def redis_cpu_seconds(self) -> float:
        cpu = self.redis.info("cpu")
        return float(cpu["used_cpu_user"] + cpu["used_cpu_sys"])

    def longest_script_ms(self) -> float:
        """The longest script since `SLOWLOG RESET`. The log starts at 1 ms, so this is never less."""
        entries, forms = self.redis.slowlog_get(-1), (b"EVAL", b"FCALL")
        scripts = (entry["duration"] for entry in entries if entry["command"].upper().startswith(forms))
        return float(max(scripts, default=1000) / 1000)

    def worker_processes(self) -> list[psutil.Process]:
        """Supervisors and their children."""
        parents = [psutil.Process(worker.pid) for worker in self._workers]
        return [process for parent in parents for process in (parent, *parent.children(recursive=True))]

    def _note_files(self) -> list[Path]:
        return list(self._folder.glob("*.notes"))

    def _wait(self, progress: Callable[[], int], goal: int, what: str) -> None:
        reached, since = 0, time.monotonic()
        while (now := progress()) < goal:
            if now > reached:
                reached, since = now, time.monotonic()
            if any(process.poll() is not None for process in self._processes):
                raise self._failure(f"a process ended while waiting for {what}")
            if time.monotonic() - since > STALL_SECONDS:
                raise self._failure(f"stalled at {now:,} of {goal:,} while waiting for {what}")
            time.sleep(0.025)

    def _failure(self, reason: str) -> TrialFailed:
        output = (self._folder / "log").read_text(errors="replace")
        return TrialFailed(f"{reason}\n{output[-3000:]}")


@contextmanager
def fresh_trial() -> Iterator[Trial]:
    """A trial on a new Redis server, so that no measurement inherits another's keys or heap."""
    with Trial() as trial:
        settings = {
            "bind": "127.0.0.1",
            "save": "",
            "loglevel": "warning",
            "slowlog-log-slower-than": "1000",
            "slowlog-max-len": "1000000",
        }
        options = [word for name, value in settings.items() for word in (f"--{name}", value)]
        trial.use_redis(trial.serve(redis_server(), *options, "--port"))
        yield trial


def alone(measure: Callable[Concatenate[Trial, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `measure` in a new process, whose default rqlimit app points at a fresh Redis."""
    spawn = multiprocessing.get_context("spawn")
    with fresh_trial() as server, ProcessPoolExecutor(1, spawn, _prepare, (server.redis_port,)) as pool:
        return pool.submit(_measure, server.redis_port, measure, args, kwargs).result()


def redis_server() -> str:
    if program := shutil.which("redis-server") or shutil.which("valkey-server"):
        return program
    raise SystemExit("The benchmark needs redis-server or valkey-server on PATH.")


def redis_variables(port: int) -> dict[str, str]:
    return {"BENCH_REDIS_URL": _url(port), "RQLIMIT_URL": _url(port), "RQLIMIT_NAMESPACE": "rqlimit"}


def _prepare(port: int) -> None:
    def give_up(*_: object) -> None:
        raise TrialFailed(f"no result after {ALONE_SECONDS} s")

    os.environ.update(redis_variables(port))
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(ALONE_SECONDS)


def _measure(port: int, measure: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    with Trial() as trial:
        trial.use_redis(port)
        return measure(trial, *args, **kwargs)


def _url(port: int) -> str:
    return f"redis://127.0.0.1:{port}/0"


def _listens(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def _stop(process: subprocess.Popen[bytes], grace_seconds: float) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(grace_seconds)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
