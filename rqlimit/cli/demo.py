"""`rqlimit demo`."""

from __future__ import annotations

import click


@click.command()
@click.option("--jobs", default=400, type=click.IntRange(10, 100_000), help="About how many calls to make.")
def demo(jobs: int) -> None:
    """Watch three workers hold an API's quota, on a private server."""
    from rqlimit.demo.show import run_demo

    run_demo(jobs)
