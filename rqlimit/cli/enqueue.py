"""`rqlimit enqueue`."""

from __future__ import annotations

from typing import Any, BinaryIO

import click

from rqlimit.cli.common import connection_options, json_option


@click.command()
@click.argument("name", metavar="TASK")
@click.argument("pairs", nargs=-1, metavar="[NAME=VALUE]...")
@click.option(
    "--from",
    "source",
    type=click.File("rb"),
    metavar="FILE",
    help="JSON Lines, or - for standard input: an object or an array of arguments for each job.",
)
@click.option("--module", "-m", "modules", multiple=True, help="Where the task is.  [default: as for worker]")
@click.option("--queue", "-q", metavar="NAME")
@click.option("--priority", type=int, help="From -100 to 100; higher runs first.")
@click.option("--delay", metavar="TIME", help="Start no sooner than this from now.")
@click.option("--job-id", metavar="ID", help="Makes no second job while one has this id.")
@click.option(
    "--unique", is_flag=True, default=None, help="Makes no second job while an equal one is unfinished."
)
@click.option("--wait", is_flag=True, help="Print results, and exit with 1 unless all succeed.")
@json_option
@connection_options
def enqueue(
    name: str,
    pairs: tuple[str, ...],
    source: BinaryIO | None,
    modules: tuple[str, ...],
    wait: bool,
    as_json: bool,
    url: str | None,
    namespace: str | None,
    **options: Any,
) -> None:
    """Enqueue one job, or one for each line of a file.

    Every line is checked first. If any is bad, nothing is enqueued.
    """
    from rqlimit.cli import calls, feeding

    if source and (pairs or options["job_id"]):
        raise click.UsageError("--from cannot go with NAME=VALUE or --job-id.")
    task = calls.find_task(name, modules, url, namespace)
    task = task.using(**{option: value for option, value in options.items() if value is not None})
    numbered: calls.NumberedCalls = (
        calls.from_lines(task, source) if source else {None: calls.from_pairs(task, pairs)}
    )
    feeding.feed(numbered, wait=wait, as_json=as_json)
