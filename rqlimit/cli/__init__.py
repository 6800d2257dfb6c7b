"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

import click

from rqlimit.cli import dashboard, demo, dev, enqueue, job, limit, queue, reports, worker
from rqlimit.cli.common import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="rqlimit")
def main() -> None:
    """A work queue over Redis that holds every limit exactly."""


for command in (
    worker.worker,
    reports.status,
    reports.why,
    reports.doctor,
    limit.limit,
    queue.queue,
    job.job,
    enqueue.enqueue,
    dashboard.dashboard,
    dev.dev,
    demo.demo,
):
    main.add_command(command)
