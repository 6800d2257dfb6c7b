"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

import click

from rqlimit.cli import worker
from rqlimit.cli.common import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="rqlimit")
def main() -> None:
    """A work queue over Redis that holds every limit exactly."""


main.add_command(worker.worker)
