"""Turning what was typed, or a file of JSON Lines, into calls of a task."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, BinaryIO, TypeAlias

import click

from rqlimit._call import Call
from rqlimit._errors import ConfigurationError, InvalidArguments, RqlimitError, UnknownTask
from rqlimit._task import Task
from rqlimit.cli.common import say
from rqlimit.runtime.discovery import load_app, module_names

NumberedCalls: TypeAlias = dict[int | None, Call[Any]]
"""By line, or under None for the command line's own."""
_MOST_PROBLEMS = 20


def find_task(name: str, modules: Sequence[str], url: str | None, namespace: str | None) -> Task[..., Any]:
    """By its full name, or its end if only one task has that. A full name may say which module to import."""
    own_module = name.rpartition(".")[0]
    try:
        names = module_names(modules)
    except ConfigurationError:
        if not own_module:
            raise
        names = [own_module]
    tasks = load_app(names, url, namespace).tasks
    matches = [name] if name in tasks else [each for each in tasks if each.endswith(f".{name}")]
    if len(matches) == 1:
        return tasks[matches[0]]
    close = matches or get_close_matches(name, tasks, n=3, cutoff=0.3)
    hint = f"Did you mean {' or '.join(close)}?" if close else "Name its module with --module."
    raise UnknownTask(f"{name!r} does not name one task in {', '.join(names)}. {hint}")


def from_pairs(task: Task[..., Any], pairs: Sequence[str]) -> Call[Any]:
    values: dict[str, str] = {}
    for pair in pairs:
        name, has_value, value = pair.partition("=")
        if not has_value or name in values:
            raise InvalidArguments(f"{pair!r} must be NAME=VALUE, with each name given once.")
        values[name] = value
    return task.prepare(**task.app.definitions[task.name].signature.from_text(values))


def from_lines(task: Task[..., Any], source: BinaryIO) -> NumberedCalls:
    calls: NumberedCalls = {}
    problems = 0
    try:
        for number, line in enumerate(io.TextIOWrapper(source, encoding="utf-8-sig"), 1):
            try:
                if line.strip():
                    calls[number] = _from_line(task, line)
            except (RqlimitError, ValueError, RecursionError) as error:
                problems += 1
                say(f"Line {number}: {error}", err=True)
                if problems == _MOST_PROBLEMS:
                    break
    except UnicodeDecodeError:
        raise click.ClickException(
            "The input is not UTF-8. Nothing was enqueued. Save it as UTF-8."
        ) from None
    if problems:
        raise click.ClickException("Nothing was enqueued. Correct those lines, and run this again.")
    return calls


def _from_line(task: Task[..., Any], line: str) -> Call[Any]:
    try:
        value = json.loads(line.strip())
    except json.JSONDecodeError as error:
        raise InvalidArguments(f"It is not one JSON value ({error.msg}, at column {error.colno}).") from None
    if not isinstance(value, dict | list):
        raise InvalidArguments('It must be an object or an array of arguments, such as {"a": 1} or [1].')
    given = ((), value) if isinstance(value, dict) else (value, {})
    args, kwargs = task.app.definitions[task.name].signature.from_json(*given)
    return task.prepare(*args, **kwargs)
