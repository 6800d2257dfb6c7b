"""The queues under test: what to install, and how to start a worker with fair settings."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import venv
from dataclasses import dataclass, field, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENTS = ROOT / ".venv-bench"


@dataclass(frozen=True)
class Queue:
    name: str
    adapter: str
    worker: str
    """A command of the queue's environment; `{adapter}` and `{concurrency}` are filled in."""
    packages: str = ""
    """Empty for rqlimit, which lives in the benchmark's own environment."""
    lap: int = 1_500
    """Jobs in one timed lap: enough to keep this queue busy for about half a second."""
    cluster_limit: str | None = None
    """What to add to `worker` for a cluster-wide limit of `{limit}`, if the queue has one."""
    variables: dict[str, str] = field(default_factory=dict, compare=False)
    grace_seconds: float = 0
    """How long a worker gets to stop after SIGTERM. Nothing is measured by then."""

    @property
    def home(self) -> Path:
        return ENVIRONMENTS / self.name if self.packages else Path(sys.prefix)

    @property
    def on_node(self) -> bool:
        return self.adapter.endswith(".cjs")

    def environment(self) -> dict[str, str]:
        return self.variables | {
            "PATH": f"{self.home / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "NODE_PATH": str(self.home / "node_modules"),
        }

    def client_command(self) -> list[str]:
        return ["node", self.adapter] if self.on_node else ["python", "-m", "benchmarks.client", self.adapter]

    def worker_command(self, concurrency: int, cluster_limit: int | None) -> list[str]:
        template = f"{self.worker} {self.cluster_limit}" if cluster_limit else self.worker
        return shlex.split(
            template.format(adapter=self.adapter, concurrency=concurrency, limit=cluster_limit)
        )

    def install(self) -> None:
        """Give the peer an environment of its own, since the peers pin different versions of redis-py."""
        if self.on_node and not (shutil.which("node") and shutil.which("npm")):
            raise FileNotFoundError("node and npm are not on PATH")
        stamp = self.home / "installed.txt"
        if stamp.exists() and stamp.read_text() == self.packages:
            return
        print(f"Installing {self.packages} in {self.home}", file=sys.stderr)
        if self.on_node:
            command = ["npm", "install", "--silent", "--no-package-lock", "--prefix", str(self.home)]
        else:
            venv.create(self.home, clear=True, symlinks=True, with_pip=True)
            pip = [str(self.home / "bin" / "pip"), "--disable-pip-version-check"]
            command = [*pip, "install", "--quiet", "hiredis", "uvloop"]
        subprocess.run([*command, *self.packages.split()], stdout=sys.stderr, check=True)
        stamp.write_text(self.packages)


RQLIMIT = Queue(
    "rqlimit",
    "benchmarks.adapters.rqlimit",
    "rqlimit worker {adapter} --concurrency {concurrency}",
    lap=25_000,
    cluster_limit="--cluster-concurrency {limit}",
    grace_seconds=10,
)
RQLIMIT_SYNC = replace(RQLIMIT, name="rqlimit-sync", adapter="benchmarks.adapters.rqlimit_sync")

_OWN_MAIN = "python -m {adapter} {concurrency}"

PYTHON_PEERS = (
    Queue(
        "taskiq",
        "benchmarks.adapters.taskiq",
        "taskiq worker {adapter}:broker --workers 1 --max-async-tasks {concurrency} --max-prefetch 100"
        " --log-level WARNING",
        "taskiq taskiq-redis",
        lap=2_000,
    ),
    Queue(
        "dramatiq",
        "benchmarks.adapters.dramatiq",
        "dramatiq {adapter} --processes 1 --threads {concurrency}",
        "dramatiq[redis]",
        # A worker timeout of 1 ms would also wake each idle thread that often, so the adapter sets the poll.
        variables={"dramatiq_queue_prefetch": "1000"},
    ),
    Queue(
        "huey",
        "benchmarks.adapters.huey",
        "huey_consumer {adapter}.huey --workers {concurrency} --delay 0.001 --max-delay 0.001 --quiet",
        "huey redis",
        lap=1_000,
    ),
    Queue("saq", "benchmarks.adapters.saq", _OWN_MAIN, "saq[redis] typing_extensions"),
    Queue("arq", "benchmarks.adapters.arq", _OWN_MAIN, "arq"),
    Queue("bullmq", "benchmarks.adapters.bullmq", _OWN_MAIN, "bullmq"),
)
BULLMQ_NODE = Queue(
    "bullmq-node",
    "benchmarks/adapters/bullmq_node.cjs",
    "node {adapter} {concurrency}",
    "bullmq ioredis",
    lap=10_000,
    cluster_limit="{limit}",
)
SPEED_PEERS = (*PYTHON_PEERS, BULLMQ_NODE)
QUOTA_PEERS = (
    Queue("docket", "benchmarks.adapters.docket", _OWN_MAIN, "pydocket"),
    Queue(
        "celery",
        "benchmarks.adapters.celery",
        "celery --app {adapter} worker --pool threads --concurrency {concurrency} --loglevel WARNING"
        " --without-mingle --without-gossip",
        "celery[redis]",
    ),
)
PEERS = {peer.name: peer for peer in (*SPEED_PEERS, *QUOTA_PEERS)}
