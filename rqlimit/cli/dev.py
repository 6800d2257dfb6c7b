"""`rqlimit dev`."""

from __future__ import annotations

import click

from rqlimit.cli.common import connection_options
from rqlimit.cli.dashboard import DEFAULT_PORT
from rqlimit.cli.worker import work_options


@click.command()
@work_options(queues_help="Repeat it for several.  [default: default, and each that a task names]")
@click.option("--grace", default="2s", metavar="TIME", help="How long jobs may finish before a reload.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help=f"The dashboard's.  [default: {DEFAULT_PORT}, or any if that is taken]",
)
@connection_options
def dev(
    modules: tuple[str, ...],
    concurrency: int,
    queues: tuple[str, ...],
    grace: str,
    port: int | None,
    url: str | None,
    namespace: str | None,
) -> None:
    """Run a worker that reloads, the dashboard, and Redis if need be.

    It finds the task modules as `rqlimit worker` does.
    """
    import asyncio
    import dataclasses

    from rqlimit.cli.workbench import Workbench
    from rqlimit.runtime import logs
    from rqlimit.runtime.discovery import module_names
    from rqlimit.runtime.settings import WorkerSettings

    settings = WorkerSettings.of({"concurrency": concurrency, "queues": queues, "grace": grace})
    settings = dataclasses.replace(settings, modules=module_names(modules), log_level="info")
    logs.configure("info")
    asyncio.run(Workbench(settings, url, namespace, port, finds_queues=not queues).run())
