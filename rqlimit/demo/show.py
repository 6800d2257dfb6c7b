"""Runs the demo, and shows what the API saw."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from rqlimit import RqlimitError, enqueue_many
from rqlimit.demo import tasks
from rqlimit.demo.api import CALLS_PER_TENANT, REQUESTS_PER_SECOND, QuotaApi
from rqlimit.store.local_server import LocalServer

_WORKERS = 3
_SHARES = {"acme": 0.31, "globex": 0.27, "initech": 0.23, "umbrella": 0.19}


def run_demo(job_count: int) -> None:
    console = Console(highlight=False)
    totals = {tenant: round(job_count * share) for tenant, share in _SHARES.items()}
    with LocalServer() as server, QuotaApi() as api:
        console.print(f"Server:  {server.description}, at {server.url}", markup=False)
        console.print(
            f"API:     {REQUESTS_PER_SECOND} requests in any second, {CALLS_PER_TENANT} at once for each tenant"
        )
        console.print(f"Workers: {_WORKERS} processes with 10 slots each, for {sum(totals.values())} jobs\n")
        threading.Thread(target=api.serve_forever, daemon=True).start()
        tasks.app.configure(server.url, namespace="demo")
        with _workers(server.url) as workers:
            # One tenant after another. They will take turns all the same.
            enqueue_many(
                tasks.call_api.prepare(api.url, tenant) for tenant in totals for _ in range(totals[tenant])
            )
            seconds = _follow(console, api, totals, workers)
        api.shutdown()

    table = Table("", "Limit", "The API saw", box=None, pad_edge=False)
    table.add_row("Most requests in any second", str(REQUESTS_PER_SECOND), str(api.peak_rate))
    table.add_row("Most calls at once for a tenant", str(CALLS_PER_TENANT), str(api.peak_concurrency))
    table.add_row(
        "Requests a second, on average", str(REQUESTS_PER_SECOND), f"{api.served.total() / seconds:.1f}"
    )
    table.add_row("Calls refused with 429", "", str(api.rejected))
    console.print("", table)


def _follow(
    console: Console, api: QuotaApi, totals: dict[str, int], workers: list[subprocess.Popen[bytes]]
) -> float:
    """Show progress until all is served. Returns the seconds from the first answer to the last."""
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}"),
    )
    first_at = None
    with Progress(*columns, console=console) as progress:
        rows = {tenant: progress.add_task(tenant, total=total, note="") for tenant, total in totals.items()}
        while not progress.finished:
            if any(worker.poll() is not None for worker in workers):
                raise RqlimitError("A worker of the demo has stopped. Its own message is above.")
            time.sleep(0.02)
            first_at = first_at or (time.monotonic() if api.served.total() else None)
            for tenant, row in rows.items():
                progress.update(row, completed=api.served[tenant], note=f"{api.in_flight[tenant]} in flight")
    return max(0.02, time.monotonic() - (first_at or 0))


@contextlib.contextmanager
def _workers(url: str) -> Iterator[list[subprocess.Popen[bytes]]]:
    command = [sys.executable, "-m", "rqlimit", "worker", tasks.__name__, "--log-level", "warning"]
    environment = {**os.environ, "RQLIMIT_URL": url, "RQLIMIT_NAMESPACE": "demo"}
    workers = [subprocess.Popen(command, env=environment) for _ in range(_WORKERS)]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait()
