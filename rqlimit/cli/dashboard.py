"""`rqlimit dashboard`."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import click

from rqlimit.cli.common import with_app

if TYPE_CHECKING:
    from rqlimit._app import App

DEFAULT_PORT = 8765


@click.command()
@click.option("--host", default="127.0.0.1", help="Any address but loopback needs a token.")
@click.option("--port", default=DEFAULT_PORT, type=click.IntRange(0, 65535), help="0 takes any free one.")
@click.option(
    "--token",
    envvar="RQLIMIT_DASHBOARD_TOKEN",
    help="What users must give to get in.  [default: $RQLIMIT_DASHBOARD_TOKEN]",
)
@click.option("--allow-host", multiple=True, metavar="NAME", help="A name that users reach it by.")
@click.option("--read-only", is_flag=True, help="Refuse every change.")
@with_app
def dashboard(
    app: App, host: str, port: int, token: str | None, allow_host: tuple[str, ...], read_only: bool
) -> None:
    """Serve the dashboard, and Prometheus metrics at /metrics."""
    from rqlimit.dashboard import create_app
    from rqlimit.dashboard.server import Server

    redis = app.store.transport.address
    web = create_app(app, token=token, allowed_hosts=allow_host, read_only=read_only)
    server = Server(web, host, port, has_token=token is not None)
    click.echo(f"The dashboard is at {server.url} for the namespace {app.namespace!r} on {redis}")
    with contextlib.suppress(KeyboardInterrupt):
        server.run()
