"""`rqlimit job`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

from rqlimit.cli.common import F, confirm, json_option, print_json, say, with_app, yes_option

if TYPE_CHECKING:
    from rqlimit._app import App
    from rqlimit._insight.jobs import Action

# Not from JobStatus, whose module would slow `--help` down.
_STATUSES = ("scheduled", "queued", "running", "succeeded", "failed", "cancelled")
_DONE = {"cancel": "Cancelled", "retry": "Retried", "purge": "Purged"}


def _filter_options(command: F) -> F:
    for option in (
        click.option("--error", metavar="TYPE", help="Failed with this type of error."),
        click.option("--key", metavar="KEY", help="With this key of --limit."),
        click.option("--limit", metavar="NAME", help="Under this limit."),
        click.option("--task", metavar="NAME", help="Of this task, named with its module."),
        click.option("--queue", "-q", metavar="NAME", help="In this queue."),
        click.option("--status", type=click.Choice(_STATUSES, case_sensitive=False)),
    ):
        command = option(command)
    return command


def _selection_options(command: F) -> F:
    ids = click.argument("ids", nargs=-1, metavar="[JOB]...")
    everything = click.option("--all", "everything", is_flag=True, help="Every job that this can apply to.")
    return ids(_filter_options(everything(yes_option(command))))


@click.group()
def job() -> None:
    """Find, inspect, cancel and retry jobs."""


@job.command("list")
@_filter_options
@click.option("--count", "-n", default=50, type=click.IntRange(1), help="Jobs on a page.")
@click.option("--page", default=1, type=click.IntRange(1))
@json_option
@with_app
def list_jobs(app: App, count: int, page: int, as_json: bool, **filters: Any) -> None:
    """List running, queued, scheduled and failed jobs."""
    from rqlimit.cli.views.jobs import jobs_table
    from rqlimit.cli.views.parts import show

    found = app.jobs(count=count, offset=(page - 1) * count, **filters)
    if as_json:
        print_json(found)
    elif table := jobs_table(found.jobs):
        show([table])
        if found.has_more:
            say(f"There are more: add --page {page + 1}.", err=True)
    elif (filters["limit"] or "").isdigit():
        say("No jobs match. --limit takes a limit's name; a page's length is --count.", err=True)
    else:
        say("No jobs match.", err=True)


@job.command()
@click.option("--queue", "-q", metavar="NAME", help="In this queue.")
@json_option
@with_app
def failures(app: App, queue: str | None, as_json: bool) -> None:
    """Group failed jobs by error and task."""
    from rqlimit.cli.views.jobs import failures_table
    from rqlimit.cli.views.parts import show

    groups = app.failures(queue)
    return print_json(groups) if as_json else show([failures_table(groups) or "No job has failed."])


@job.command("show")
@click.argument("job_id", metavar="JOB")
@json_option
@with_app
def show_job(app: App, job_id: str, as_json: bool) -> None:
    """Show a job, with each attempt's traceback."""
    from rqlimit.cli.views.jobs import job_view
    from rqlimit.cli.views.parts import show

    info = app.job(job_id).info()
    return print_json(info) if as_json else show(job_view(info))


@job.command()
@_selection_options
@click.option("--reason", default="", help="What whoever waits for a job is told.")
@with_app
def cancel(app: App, **options: Any) -> None:
    """Cancel waiting or running jobs, by id or by filter."""
    _act(app, "cancel", **options)


@job.command()
@_selection_options
@with_app
def retry(app: App, **options: Any) -> None:
    """Enqueue failed jobs again, by id or by filter."""
    _act(app, "retry", **options)


@job.command()
@_selection_options
@with_app
def purge(app: App, **options: Any) -> None:
    """Delete failed jobs, by id or by filter."""
    _act(app, "purge", **options)


@job.command(context_settings={"ignore_unknown_options": True})  # A priority may start with "-".
@click.argument("job_id", metavar="JOB")
@click.argument("number", metavar="PRIORITY", type=int)
@with_app
def priority(app: App, job_id: str, number: int) -> None:
    """Give a waiting job a priority from -100 to 100."""
    if not app.job(job_id).reprioritize(number):
        raise click.ClickException(f"Job {job_id} is no longer waiting, so its priority is unchanged.")
    say(f"Job {job_id} has priority {number}.")


def _act(
    app: App,
    action: Action,
    ids: tuple[str, ...],
    everything: bool,
    yes: bool,
    reason: str = "",
    **filters: Any,
) -> None:
    from rqlimit._job import reason_text

    if bool(ids) == (everything or any(value is not None for value in filters.values())):
        raise click.UsageError("Choose the jobs in one way: by their ids, or with filters or --all.")
    if ids:
        _act_on_ids(app, action, ids, reason_text(reason), yes=yes)
    else:
        _act_on_matches(app, action, filters, reason_text(reason), yes=yes)


def _act_on_matches(app: App, action: Action, filters: dict[str, Any], reason: str, *, yes: bool) -> None:
    from rqlimit._insight.jobs import JobFilter, apply, select
    from rqlimit._insight.wording import counted

    store = app.store
    selection = store.run(select(store, action, JobFilter(**filters)))
    if selection and action != "retry":
        confirm(app, f"{action} {counted(len(selection), 'job')}", yes=yes)
    done = store.run(apply(store, action, selection, reason))
    say(f"{_DONE[action]} {counted(done, 'job')}.")


def _act_on_ids(app: App, action: Action, ids: tuple[str, ...], reason: str, *, yes: bool) -> None:
    """Exits with 1 unless it applied to all of them."""
    from rqlimit._insight.wording import counted
    from rqlimit.store import controls

    checked = [app.job(each).id for each in dict.fromkeys(ids)]
    if action == "purge":
        confirm(app, f"purge {counted(len(checked), 'job')}", yes=yes)
    replies = app.store.run(controls.manage(app.store, action, reason, checked))
    done = replies.count(1)
    say(f"{_DONE[action]} {counted(done, 'job')}.")
    refusal = "has already ended" if action == "cancel" else "has not failed"
    for job_id, reply in zip(checked, replies, strict=True):
        if reply != 1:
            say(f"There is no job {job_id!r}." if reply < 0 else f"Job {job_id} {refusal}.", err=True)
    sys.exit(int(done < len(checked)))
