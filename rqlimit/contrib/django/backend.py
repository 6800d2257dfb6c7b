"""The methods that django.tasks calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.tasks import Task, TaskResult
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils.module_loading import autodiscover_modules

from rqlimit._app import app
from rqlimit._errors import ConfigurationError, JobNotFound
from rqlimit.contrib.django import bridge, records
from rqlimit.store.ids import new_id

_OPTIONS = ("URL", "NAMESPACE", "ENQUEUE_ON_COMMIT")


class Backend(BaseTaskBackend):  # type: ignore[misc, unused-ignore]
    """Runs Django's tasks as jobs of the default app, beside its plain rqlimit tasks."""

    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: Any) -> None:
        super().__init__(alias, params)
        if unknown := sorted(self.options.keys() - _OPTIONS):
            raise ImproperlyConfigured(
                f"TASKS[{alias!r}] has the unknown OPTIONS {unknown}. They are {', '.join(_OPTIONS)}."
            )
        _configure(self.options.get("URL"), self.options.get("NAMESPACE"))
        bridge.install_hooks(app)

    def validate_task(self, task: Task) -> None:
        """Django calls this as it makes each task, so a worker knows a task once its module is imported."""
        super().validate_task(task)
        bridge.register(app, task)

    def enqueue(self, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TaskResult:
        self.validate_task(task)
        result = records.new_result(task, new_id(), records.as_json(args), records.as_json(kwargs))
        # Prepared now, so that bad arguments raise inside the transaction, which can still be rolled back.
        call = app.tasks[task.module_path].prepare(
            *result.args, **result.kwargs, **{records.ORDER: records.order_of(task)}
        )
        call = call.using(
            job_id=result.id,
            queue=task.queue_name,
            priority=int(task.priority),
            at=task.run_after and task.run_after.astimezone(UTC),
        )

        def send() -> None:
            call.enqueue()
            records.amend(
                result, enqueued_at=records.moment(call.arguments()[1][records.ORDER]["enqueued_at"])
            )
            task_enqueued.send(type(self), task_result=result)

        if self.options.get("ENQUEUE_ON_COMMIT", True):
            _after_commit(send)
        else:
            send()
        return result

    def get_result(self, result_id: str) -> TaskResult:
        try:
            job = app.job(result_id)
            info = job.info()
        except (JobNotFound, ConfigurationError) as error:
            raise TaskResultDoesNotExist(result_id) from error
        if info.task not in bridge.tasks:
            autodiscover_modules("tasks")  # The name came from Redis, so it is looked up and never imported.
        if info.task not in bridge.tasks:
            raise TaskResultDoesNotExist(
                f"Job {result_id} is of {info.task!r}, which is no Django task here."
            )
        return records.read_result(bridge.tasks[info.task], app, info)


@functools.lru_cache(maxsize=1)
def _configure(url: str | None, namespace: str | None) -> None:
    """Django makes a backend for each thread and each async request, and they must share connections."""
    if url or namespace:
        app.configure(url, namespace=namespace)


def _after_commit(send: Callable[[], None]) -> None:
    """Once every transaction that is open in this thread has committed."""
    pending = {each for each in connections.all(initialized_only=True) if each.in_atomic_block}

    def on_commit(connection: Any) -> None:
        pending.remove(connection)
        if not pending:
            send()

    for connection in pending:
        connection.on_commit(functools.partial(on_commit, connection))
    if not pending:
        send()
