"""`rqlimit limit`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from rqlimit.cli.common import json_option, print_json, say, with_app

if TYPE_CHECKING:
    from rqlimit._app import App

_key_option = click.option("--key", metavar="KEY", help="Only for this key.")


@click.group()
def limit() -> None:
    """List, resize and pause limits."""


@limit.command("list")
@click.argument("name", required=False)
@click.option("--keys", default=5, help="How many of each limit's most backed-up keys to show.")
@json_option
@with_app
def list_limits(app: App, name: str | None, keys: int, as_json: bool) -> None:
    """Show each limit's size, use and backlog."""
    from rqlimit._insight.status import read_limits
    from rqlimit.cli.views.parts import show
    from rqlimit.cli.views.status import limits_table

    limits = app.store.run(read_limits(app.store, name, keys))
    if name is not None and not limits:
        raise click.ClickException(f"There is no limit {name!r}.{_suggestion(app, name)}")
    return print_json(limits) if as_json else show([limits_table(limits) or "There are no limits."])


@limit.command("set")
@click.argument("name")
@click.argument("size", type=click.IntRange(0), metavar="VALUE")
@_key_option
@with_app
def set_size(app: App, name: str, size: int, key: str | None) -> None:
    """Override the size: slots, or a rate's amount in its own period."""
    _report(app, name, key, app.limit(name).set(size, key=key), f"is set to {size:,}")


@limit.command()
@click.argument("name")
@_key_option
@with_app
def reset(app: App, name: str, key: str | None) -> None:
    """Remove what `set` set."""
    _report(app, name, key, app.limit(name).reset(key=key), "has no override")


@limit.command()
@click.argument("name")
@_key_option
@click.option("--for", "duration", metavar="TIME", help="Resume by itself after so long.")
@with_app
def pause(app: App, name: str, key: str | None, duration: str | None) -> None:
    """Admit no more jobs. Running jobs go on."""
    change = f"is paused for {duration}" if duration else "is paused"
    _report(app, name, key, app.limit(name).pause(duration, key=key), change)


@limit.command()
@click.argument("name")
@_key_option
@with_app
def resume(app: App, name: str, key: str | None) -> None:
    """End a pause."""
    _report(app, name, key, app.limit(name).resume(key=key), "is resumed")


def _report(app: App, name: str, key: str | None, is_declared: bool, change: str) -> None:
    from rqlimit._insight.wording import limit_name

    say(f"{limit_name(name, key)} {change}.")
    if not is_declared:
        say(f"No worker has declared {name!r}; this applies once one does.{_suggestion(app, name)}", err=True)


def _suggestion(app: App, name: str) -> str:
    from difflib import get_close_matches

    from rqlimit.store import survey

    _, limits = app.store.run(survey.names(app.store))
    close = get_close_matches(name, limits - {name}, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
