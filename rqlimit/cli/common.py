"""What all commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from rqlimit._errors import RqlimitError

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


def printable(text: str) -> str:
    """Users' text, with nothing in it that a terminal would act on."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
