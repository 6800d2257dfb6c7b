"""`rqlimit status`, `rqlimit why` and `rqlimit doctor`."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from rqlimit._errors import RedisUnavailable
from rqlimit.cli.common import json_option, print_json, say, with_app

if TYPE_CHECKING:
    from rqlimit._app import App
    from rqlimit._insight.model import Status

_REFRESH_SECONDS = 1


@click.command()
@click.option("--watch", "-w", is_flag=True, help="Refresh every second, until Ctrl-C.")
@json_option
@with_app
def status(app: App, watch: bool, as_json: bool) -> None:
    """Show what needs attention, what waits, and what runs."""
    with contextlib.suppress(KeyboardInterrupt):
        if not watch:
            _print_status(app.status(), as_json=as_json)
        elif sys.stdout.isatty() and not as_json:
            _watch_in_place(app)
        else:
            _watch_in_sequence(app, as_json=as_json)


@click.command()
@click.argument("job_id", metavar="JOB")
@json_option
@with_app
def why(app: App, job_id: str, as_json: bool) -> None:
    """Say why a job is not running, and what would unblock it."""
    from rqlimit.cli.views.jobs import why_view
    from rqlimit.cli.views.parts import show

    answer = app.job(job_id).why()
    return print_json(answer) if as_json else show(why_view(answer))


@click.command()
@json_option
@with_app
def doctor(app: App, as_json: bool) -> None:
    """Check the server and the namespace. Exits with 1 on an error."""
    from rqlimit.cli.views.parts import findings, show

    found = app.doctor()
    if as_json:
        print_json(found)
    else:
        show(findings(found, with_checks=True))
    sys.exit(int(any(finding.severity == "error" for finding in found)))


def _print_status(snapshot: Status, *, as_json: bool) -> None:
    if as_json:
        print_json(snapshot)
    else:
        from rqlimit.cli.views.parts import show
        from rqlimit.cli.views.status import status_view

        show(status_view(snapshot))


def _snapshots(app: App) -> Iterator[Status | RedisUnavailable]:
    """Once Redis has answered, an outage is news rather than the end."""
    yield app.status()
    while True:
        time.sleep(_REFRESH_SECONDS)
        try:
            yield app.status()
        except RedisUnavailable as error:
            yield error


def _watch_in_sequence(app: App, *, as_json: bool) -> None:
    for snapshot in _snapshots(app):
        if isinstance(snapshot, RedisUnavailable):
            say(str(snapshot), err=True)
        else:
            _print_status(snapshot, as_json=as_json)
            if not as_json:
                click.echo()


def _watch_in_place(app: App) -> None:
    from rich.console import Group
    from rich.live import Live

    from rqlimit.cli.views.parts import console, text
    from rqlimit.cli.views.status import status_view

    with Live(console=console(), screen=True, auto_refresh=False) as live:
        for snapshot in _snapshots(app):
            if isinstance(snapshot, RedisUnavailable):
                live.update(text(snapshot, "red"), refresh=True)
            else:
                live.update(Group(*status_view(snapshot)), refresh=True)
