"""What all commands share."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from rqlimit._errors import RqlimitError

if TYPE_CHECKING:
    from rqlimit._app import App

F = TypeVar("F", bound=Callable[..., Any])


class Commands(click.Group):
    """Turns each of our errors into one message and a non-zero exit."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RqlimitError as error:
            raise click.ClickException(printable(str(error))) from error


def connection_options(command: F) -> F:
    url = click.option(
        "--url", metavar="URL", help="[default: $RQLIMIT_URL, $REDIS_URL, redis://localhost:6379/0]"
    )
    namespace = click.option("--namespace", metavar="NAME", help="[default: $RQLIMIT_NAMESPACE, default]")
    return url(namespace(command))


def with_app(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the connection options, and passes their app as the first argument."""

    @connection_options
    @functools.wraps(command)
    def connected(url: str | None, namespace: str | None, **options: Any) -> None:
        from rqlimit._app import App

        command(App(url, namespace=namespace), **options)

    return connected


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


def print_json(value: object) -> None:
    """One line, in ASCII."""
    import json

    from rqlimit._insight.wording import plain

    click.echo(json.dumps(plain(value)))


def say(text: str, *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def confirm(app: App, action: str, *, yes: bool) -> None:
    if yes:
        return
    action = printable(f"{action} in namespace {app.namespace!r}")
    if not sys.stdin.isatty():
        raise click.ClickException(f"This would {action}. Nothing was done. Add --yes to go ahead.")
    click.confirm(f"This will {action}.\nGo ahead?", abort=True, err=True)


def printable(text: str) -> str:
    """Users' text, with nothing in it that a terminal would act on."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
