"""`rqlimit job`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from rqlimit.cli.common import F, confirm, json_option, print_json, say, with_app, yes_option

if TYPE_CHECKING:
    from rqlimit._app import App
    from rqlimit._insight.jobs import Action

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
    from rqlimit.cli.views.jobs import list_view
    from rqlimit.cli.views.parts import show

    found = app.jobs(count=count, offset=(page - 1) * count, **filters)
    if as_json:
        return print_json(found)
    show(list(list_view(found.jobs))[1:])
    if found.has_more:
        say(f"There are more: add --page {page + 1}.", err=True)
    elif not found:
        hint = (
            " --limit takes a limit's name; a page's length is --count." * (filters["limit"] or "").isdigit()
        )
        say(f"No jobs match.{hint}", err=True)
    return None


@job.command()
@click.option("--queue", "-q", metavar="NAME", help="In this queue.")
@json_option
@with_app
def failures(app: App, queue: str | None, as_json: bool) -> None:
    """Group failed jobs by error and task."""
    from rqlimit.cli.views.jobs import failures_view
    from rqlimit.cli.views.parts import show

    groups = app.failures(queue)
    return print_json(groups) if as_json else show(list(failures_view(groups))[1:] or ["No job has failed."])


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
    from rqlimit._insight.jobs import JobFilter, apply, select
    from rqlimit._insight.wording import counted
    from rqlimit._job import reason_text
    from rqlimit.store import controls

    if bool(ids) == (everything or any(value is not None for value in filters.values())):
        raise click.UsageError("Choose the jobs in one way: by their ids, or with filters or --all.")
    store, reason = app.store, reason_text(reason)
    if not ids:
        selection = store.run(select(store, action, JobFilter(**filters)))
        if selection and action != "retry":
            confirm(app, f"{action} {counted(len(selection), 'job')}", yes=yes)
        say(f"{_DONE[action]} {counted(store.run(apply(store, action, selection, reason)), 'job')}.")
        return
    named = [app.job(each).id for each in dict.fromkeys(ids)]
    if action == "purge":
        confirm(app, f"purge {counted(len(named), 'job')}", yes=yes)
    replies = store.run(controls.manage(store, action, reason, named))
    say(f"{_DONE[action]} {counted(replies.count(1), 'job')}.")
    refusal = "has already ended" if action == "cancel" else "has not failed"
    for each, reply in zip(named, replies, strict=True):
        if reply != 1:
            say(f"There is no job {each!r}." if reply < 0 else f"Job {each} {refusal}.", err=True)
    raise SystemExit(int(replies.count(1) < len(named)))
