"""Pieces that every view uses. All text passes through `text`, so none of it is read as markup or escapes."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence

import click
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from rqlimit._durations import describe
from rqlimit._insight.model import Finding
from rqlimit.cli.common import printable
from rqlimit.store.address import Address

_COLORS = {"ok": "green", "warning": "yellow", "error": "bold red"}
_PIPE_WIDTH = 10_000


def console() -> Console:
    """In a pipe nothing is wrapped or cut, so that a row is a line."""
    return Console(highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)


def show(parts: Iterable[RenderableType]) -> None:
    screen = console()
    for part in parts:
        # A command is left for the terminal to wrap, so that it can be copied whole.
        screen.print(part, soft_wrap=isinstance(part, Text) and part.no_wrap is True)


def text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def command(line: str, indent: int = 0) -> Text:
    """A suggested command, for the same server as this one."""
    if url := click.get_current_context().params.get("url"):
        line = f"RQLIMIT_URL={shlex.quote(str(Address(url)))} {line}"
    return Text(" " * indent + printable(line), "cyan", no_wrap=True)


def table(headings: str, rows: Iterable[Sequence[object]]) -> Table | None:
    """None if there are no rows. Empty columns are left out.

    Headings are separated by commas. ">" before one aligns its column right, and "!" keeps it from wrapping.
    """
    cells = [[_cell(value) for value in row] for row in rows]
    if not cells:
        return None
    grid = Table(box=None, pad_edge=False, collapse_padding=True, padding=(0, 2, 0, 0), header_style="bold")
    shown = [index for index, column in enumerate(zip(*cells, strict=True)) if any(column)]
    for heading in (headings.split(",")[index] for index in shown):
        grid.add_column(
            heading.lstrip(">!"),
            justify="right" if heading[0] == ">" else "left",
            no_wrap=heading[0] in ">!",
            overflow="fold",
        )
    for row in cells:
        grid.add_row(*(row[index] for index in shown))
    return grid


def findings(found: Iterable[Finding], *, with_checks: bool = False) -> Iterator[RenderableType]:
    for finding in found:
        row = Table.grid(padding=(0, 1))
        row.add_column(width=7)
        row.add_column(overflow="fold")
        words = [f"{finding.check}:" if with_checks else None, finding.message, finding.remedy]
        row.add_row(text(finding.severity, _COLORS[finding.severity]), text(" ".join(filter(None, words))))
        yield row
        if finding.command:
            yield command(finding.command, indent=8)


def seconds(length: float | None) -> str:
    if length is None:
        return "-"
    return describe(float(f"{length:.2g}") if length < 60 else length)


def _cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    if isinstance(value, int):
        return text(f"{value:,}")
    return text("" if value is None else value)
