"""Enqueueing calls, saying exactly which were, and waiting for them."""

from __future__ import annotations

import json
import sys
from concurrent.futures import as_completed
from typing import Any

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from rqlimit._call import enqueue_many
from rqlimit._errors import EnqueueUncertain, RqlimitError
from rqlimit._insight.wording import counted
from rqlimit._job import Job
from rqlimit.cli.calls import NumberedCalls
from rqlimit.cli.common import print_json, printable, say

_CHUNK = 1000


def feed(calls: NumberedCalls, *, wait: bool, as_json: bool) -> None:
    lines, prepared = list(calls), list(calls.values())
    jobs: list[Job[Any]] = []
    try:
        with _progress() as progress:
            bar = progress.add_task("Enqueueing", total=len(prepared))
            for start in range(0, len(prepared), _CHUNK):
                jobs += enqueue_many(prepared[start : start + _CHUNK])
                progress.update(bar, completed=len(jobs))
    except (RqlimitError, KeyboardInterrupt) as error:
        jobs += getattr(error, "enqueued", ())
        _print_ids(lines, jobs, as_json=as_json)
        raise click.ClickException(printable(_stopped(error, lines, len(jobs)))) from None
    if None not in calls:
        say(f"Enqueued {counted(len(jobs), 'job')}.", err=True)
    if wait:
        _wait(lines, jobs, as_json=as_json)
    else:
        _print_ids(lines, jobs, as_json=as_json)


def _stopped(error: BaseException, lines: list[int | None], done: int) -> str:
    """What went wrong, and which lines are, may be and are not enqueued."""
    cause = str(error) or "Interrupted."
    if done == len(lines) or lines[done] is None:
        return cause
    doubtful = _CHUNK if isinstance(error, KeyboardInterrupt) else 0
    if isinstance(error, EnqueueUncertain):
        cause, doubtful = str(error.__cause__), len(error.job_ids)
    report = f"{cause} Enqueued {counted(done, 'job')}, from the lines before line {lines[done]}."
    if doubtful:
        report += f" Lines {lines[done]} to {lines[: done + doubtful][-1]} may or may not be enqueued."
    return f"{report} The rest are not."


def _print_ids(lines: list[int | None], jobs: list[Job[Any]], *, as_json: bool) -> None:
    for line, job in zip(lines, jobs, strict=False):
        click.echo(json.dumps({"line": line, "id": job.id}) if as_json else job.id)


def _wait(lines: list[int | None], jobs: list[Job[Any]], *, as_json: bool) -> None:
    """Results are printed in the order of the input, once all are in."""
    try:
        with _progress() as progress:
            bar = progress.add_task("Running", total=len(jobs))
            futures = [job.future() for job in jobs]
            for _ in as_completed(futures):
                progress.advance(bar)
    except KeyboardInterrupt:
        _print_ids(lines, jobs, as_json=as_json)
        raise click.ClickException("Stopped waiting. The jobs stay enqueued.") from None
    for line, job, future in zip(lines, jobs, futures, strict=True):
        error = future.exception()
        result = None if error else future.result()
        if as_json:
            print_json({"line": line, "id": job.id, "result": result, "error": error and str(error)})
        elif error:
            say(f"Line {line}: {error}" if line else str(error), err=True)
        else:
            print_json(result)
    sys.exit(int(any(future.exception() for future in futures)))


def _progress() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
