"""`rqlimit worker`."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any, cast

import click

from rqlimit.cli.common import F, connection_options


def _bytes(_context: click.Context, _parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg])i?b?", text.strip().lower())
    if not match:
        raise click.BadParameter(f"{text!r} is not a size with a unit, such as 512MB or 2GB.")
    return int(float(match[1]) * 1024 ** ("kmg".index(match[2]) + 1))


def work_options(*, queues_help: str) -> Callable[[F], F]:
    """What to run, and how much of it at once. `rqlimit dev` takes these too."""
    modules = click.argument("modules", nargs=-1, metavar="[MODULE]...")
    concurrency = click.option(
        "--concurrency", "-c", default=10, help="How many jobs this command runs at once."
    )
    queues = click.option("--queue", "-q", "queues", multiple=True, metavar="NAME[:WEIGHT]", help=queues_help)
    return lambda command: modules(concurrency(queues(command)))


@click.command()
@work_options(
    queues_help="Repeat it for several: in strict order, or by weight if any has one.  [default: default]"
)
@click.option(
    "--processes", default=1, type=click.IntRange(1), help="How many processes share --concurrency."
)
@click.option(
    "--cluster-concurrency", type=int, help="Set the semaphore that all workers of these queues share."
)
@click.option("--lease", default="60s", metavar="TIME", help="How soon a lost worker's jobs run again.")
@click.option("--grace", default="25s", metavar="TIME", help="How long jobs may finish after SIGTERM.")
@click.option("--burst", is_flag=True, help="Exit when there is nothing left to run.")
@click.option("--max-jobs", type=click.IntRange(1), help="Replace a process after so many jobs.")
@click.option(
    "--max-memory", callback=_bytes, metavar="SIZE", help="Replace a process that passes this size."
)
@click.option(
    "--on-disconnect",
    default="stop",
    type=click.Choice(["stop", "continue"], case_sensitive=False),
    help="What jobs that hold slots do when the lease cannot be renewed.",
)
@click.option("--allow-eviction", is_flag=True, help="Run even if Redis may evict jobs.")
@click.option(
    "--health-port", type=click.IntRange(1, 65535), metavar="PORT", help="Serve /live and /ready over HTTP."
)
@click.option("--health-host", default="127.0.0.1", metavar="HOST", help="Where to serve them.")
@click.option(
    "--log-level",
    default="info",
    type=click.Choice(["debug", "info", "warning", "error", "critical"], case_sensitive=False),
)
@connection_options
def worker(
    modules: tuple[str, ...],
    processes: int,
    max_jobs: int | None,
    max_memory: int | None,
    health_port: int | None,
    health_host: str,
    log_level: str,
    url: str | None,
    namespace: str | None,
    **options: Any,
) -> None:
    """Run jobs.

    With no MODULE, it imports those in $RQLIMIT_TASKS, or in `tasks` under [tool.rqlimit] in pyproject.toml.
    """
    if sys.platform == "win32":
        raise click.ClickException("This needs Linux, macOS or WSL. On Windows, use rqlimit.Worker().run().")

    import asyncio
    import dataclasses

    from rqlimit.runtime import logs
    from rqlimit.runtime.discovery import module_names
    from rqlimit.runtime.settings import WorkerOptions, WorkerSettings
    from rqlimit.runtime.supervisor import Supervisor, take_stop_signals

    settings = dataclasses.replace(
        WorkerSettings.of(cast(WorkerOptions, options)),
        modules=module_names(modules),
        max_jobs=max_jobs,
        max_memory=max_memory,
        log_level=log_level,
    )
    health = (health_host.strip() or "127.0.0.1", health_port) if health_port else None
    logs.configure(log_level)

    async def supervise() -> None:
        supervisor = Supervisor(settings, processes, url, namespace)
        take_stop_signals(supervisor.stop)
        await supervisor.run(health)

    asyncio.run(supervise())
