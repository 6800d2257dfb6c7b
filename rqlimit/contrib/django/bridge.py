"""Each Django task as an rqlimit task, and what Django expects around each run."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, Unpack

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import close_old_connections, connections, reset_queries
from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus
from django.tasks.signals import task_finished, task_started
from django.utils import timezone

from rqlimit._app import App
from rqlimit._checks import refuse_unknown
from rqlimit._current import CurrentJob, current
from rqlimit._errors import ConfigurationError, qualified_name
from rqlimit._task import TaskOptions
from rqlimit.contrib.django import records
from rqlimit.runtime.failures import describe_error
from rqlimit.runtime.run import Run

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = (
    *("limits", "concurrency", "rate", "key", "fair_key", "retry", "timeout", "executor"),
    *("expires", "result_ttl", "failed_ttl"),
)
tasks: dict[str, Task] = {}
"""Django's tasks, by the names of their rqlimit tasks."""
_running: ContextVar[TaskResult | None] = ContextVar("rqlimit_django_result", default=None)


def options(**given: Unpack[TaskOptions]) -> Callable[[F], F]:
    """Give a Django task limits, retries or a timeout. It goes between Django's `@task` and the function."""
    refuse_unknown(given, _OPTIONS, "@options")

    def attach(function: F) -> F:
        if not inspect.isfunction(function):
            raise ConfigurationError("@options goes directly on the function, below Django's @task.")
        vars(function)["rqlimit_options"] = given
        return function

    return attach


def register(app: App, task: Task) -> None:
    name = task.module_path
    if name in tasks and tasks[name].func is task.func:
        return  # A copy, made by `using`.
    runner: Any = (_async_runner if inspect.iscoroutinefunction(task.func) else _runner)(task)
    runner.__module__, runner.__qualname__ = task.func.__module__, task.func.__qualname__
    runner.__signature__ = _signature(task)
    app.task(runner, name=name, **getattr(task.func, "rqlimit_options", {}))
    tasks[name] = task


@functools.cache
def install_hooks(app: App) -> None:
    """For all of the app's jobs, since a plain rqlimit task may use the ORM as well."""
    app.before_job(lambda job: _where_the_orm_may_run(_tidy))
    app.around_job(_tidy_afterwards)
    app.on_success(lambda job, value: _where_the_orm_may_run(_finish, value, None))
    app.on_failure(lambda job, error: _where_the_orm_may_run(_finish, None, error))
    app.on_retry(lambda job, error: _where_the_orm_may_run(_tidy))


def _signature(task: Task) -> inspect.Signature:
    """The function's own, so that limits can name its arguments; without the context, and with the order."""
    own = list(inspect.signature(task.func).parameters.values())[task.takes_context :]
    order = inspect.Parameter(records.ORDER, inspect.Parameter.KEYWORD_ONLY, default=None)
    untyped = [each.replace(annotation=inspect.Parameter.empty) for each in own]  # All values are JSON.
    return inspect.Signature(sorted([*untyped, order], key=lambda each: each.kind))


def _runner(task: Task) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        record, leading = _start(task, args, kwargs)
        return _wrap(record, task.func(*leading, *record.args, **record.kwargs))

    return run


def _async_runner(task: Task) -> Callable[..., Any]:
    async def run(*args: Any, **kwargs: Any) -> Any:
        # As for an ASGI request, the job's queries get a thread of their own, which ends with it.
        async with ThreadSensitiveContext():  # type: ignore[no-untyped-call, unused-ignore]
            try:
                record, leading = await sync_to_async(_start)(task, args, kwargs)
                return _wrap(record, await task.func(*leading, *record.args, **record.kwargs))
            finally:
                await sync_to_async(connections.close_all)()

    return run


def _start(task: Task, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[records.Record, list[Any]]:
    """Returns the run's record, and the arguments that go before the job's own."""
    job = current()
    assert isinstance(job, Run)
    starts, errors = records.history(job.app, job.job_id) if job.attempt > 1 else ([], [])
    start = [time.time(), job.owner.worker]
    job.progress({records.START: [job.attempt, *start]})
    order = kwargs.pop(records.ORDER, None)  # `rqlimit enqueue` gives none.
    record = records.Record(list(args), kwargs, order, [*starts[: job.attempt - 1], start], errors)
    result = record.result(task, job.job_id, TaskResultStatus.RUNNING)
    _running.set(result)
    task_started.send(type(result.task.get_backend()), task_result=result)
    return record, [TaskContext(task_result=result)] if task.takes_context else []


def _wrap(record: records.Record, value: Any) -> dict[str, Any]:
    result = _running.get()
    assert result
    # The result's copies of the arguments, since the function may have changed its own.
    return {**vars(record), "args": result.args, "kwargs": result.kwargs, "value": records.as_json(value)}


def _finish(wrapped: Any, error: BaseException | None) -> None:
    try:
        if result := _running.get():
            if error:
                path, text = qualified_name(type(error)), describe_error(error).traceback
                result.errors.append(records.StoredError(exception_class_path=path, traceback=text))
                records.amend(result, status=TaskResultStatus.FAILED)
            else:
                records.amend(result, status=TaskResultStatus.SUCCESSFUL, _return_value=wrapped["value"])
            records.amend(result, finished_at=timezone.now())
            task_finished.send(type(result.task.get_backend()), task_result=result)
    finally:
        _tidy()


def _tidy() -> None:
    """What Django does around each request."""
    reset_queries()
    close_old_connections()


@contextlib.contextmanager
def _tidy_afterwards(job: CurrentJob) -> Iterator[None]:
    """A run that is snoozed, deferred or cancelled reaches no other hook."""
    try:
        yield
    finally:
        if not asyncio._get_running_loop():
            _tidy()


def _where_the_orm_may_run(function: Callable[..., None], *arguments: Any) -> Awaitable[None] | None:
    if asyncio._get_running_loop():
        awaitable: Awaitable[None] = sync_to_async(function)(*arguments)
        return awaitable
    function(*arguments)
    return None
