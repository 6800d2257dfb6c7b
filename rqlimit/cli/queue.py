"""`rqlimit queue`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from rqlimit.cli.common import confirm, say, with_app, yes_option

if TYPE_CHECKING:
    from rqlimit._app import App

_OFF = ("off", "none")


@click.group()
def queue() -> None:
    """Configure, pause and purge queues."""


@queue.command("set")
@click.argument("name")
@click.option("--concurrency", metavar="N|off", help="The semaphore that all of its workers share.")
@click.option("--aging", metavar="TIME|off", help="How long a wait is worth one level of priority.")
@with_app
def configure(app: App, name: str, concurrency: str | None, aging: str | None) -> None:
    """Change a queue's settings."""
    given = {"concurrency": concurrency, "aging": aging}
    settings = {setting: value.strip().lower() for setting, value in given.items() if value is not None}
    if not settings:
        raise click.UsageError("Give --concurrency, --aging, or both.")
    changes: dict[str, Any] = {}
    for setting, value in settings.items():
        if value in _OFF:
            changes[setting] = False
        else:
            changes[setting] = click.INT(value) if setting == "concurrency" else value
    app.queue(name).set(**changes)
    say(f"Queue {name!r} has {' and '.join(f'{setting} {value}' for setting, value in settings.items())}.")


@queue.command()
@click.argument("name")
@with_app
def pause(app: App, name: str) -> None:
    """Start no more jobs. Running jobs go on, and so does enqueueing."""
    app.queue(name).pause()
    say(f"Queue {name!r} is paused.")


@queue.command()
@click.argument("name")
@with_app
def resume(app: App, name: str) -> None:
    """End a pause."""
    app.queue(name).resume()
    say(f"Queue {name!r} is resumed.")


@queue.command()
@click.argument("name")
@yes_option
@with_app
def purge(app: App, name: str, yes: bool) -> None:
    """Cancel every job that is scheduled or queued."""
    from rqlimit._insight.jobs import JobFilter, apply, select
    from rqlimit._insight.wording import counted
    from rqlimit._queue import PURGED

    store = app.store
    selection = store.run(select(store, "drop", JobFilter(queue=app.queue(name).name)))
    if selection:
        confirm(app, f"cancel {counted(len(selection), 'waiting job')} of queue {name!r}", yes=yes)
    done = store.run(apply(store, "drop", selection, PURGED))
    say(f"Purged {counted(done, 'job')} from queue {name!r}.")
