"""Django's TaskResult, built from what rqlimit keeps.

A job's arguments go when it succeeds, and no start times are kept, yet a TaskResult has both. So each job has one
more keyword argument, its order; each run announces itself in an update; and a result is wrapped with the rest.
"""

from __future__ import annotations

import dataclasses
import json
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils.json import normalize_json

from rqlimit import _codec
from rqlimit._app import App
from rqlimit._errors import JobCancelled, qualified_name
from rqlimit._info import JobInfo, JobStatus
from rqlimit.store import results

ORDER = "_django_order"
START = "_django_start"
_MOST_UPDATES = 2000
_STATUSES = {
    JobStatus.RUNNING: TaskResultStatus.RUNNING,
    JobStatus.SUCCEEDED: TaskResultStatus.SUCCESSFUL,
    JobStatus.FAILED: TaskResultStatus.FAILED,
    JobStatus.CANCELLED: TaskResultStatus.FAILED,
}


class StoredError(TaskError):  # type: ignore[misc, unused-ignore]
    @property
    def exception_class(self) -> type[BaseException]:
        """Looked up among the loaded modules. Django's own would import a name that came from Redis."""
        module, _, name = self.exception_class_path.rpartition(".")
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if not (isinstance(found, type) and issubclass(found, BaseException)):
            raise ValueError(
                f"{self.exception_class_path!r} is not an exception of a module that is imported."
            )
        return found


def as_json(value: Any) -> Any:
    """Django's own check lets subclasses through, such as a choice or a SafeString."""
    return json.loads(json.dumps(normalize_json(value)))


def order_of(task: Task) -> dict[str, Any]:
    return {
        "enqueued_at": time.time(),
        "backend": task.backend,
        "queue_name": task.queue_name,
        "priority": int(task.priority),
        "run_after": task.run_after and task.run_after.isoformat(),
    }


def moment(timestamp: float) -> datetime:
    """As `timezone.now()` would have given it."""
    return datetime.fromtimestamp(timestamp, UTC if settings.USE_TZ else None)


def new_result(task: Task, job_id: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TaskResult:
    times = dict.fromkeys(("enqueued_at", "started_at", "last_attempted_at", "finished_at"))
    return TaskResult(
        task=task,
        id=job_id,
        status=TaskResultStatus.READY,
        args=list(args),
        kwargs=dict(kwargs),
        backend=task.backend,
        errors=[],
        worker_ids=[],
        **times,
    )


def amend(result: TaskResult, **fields: Any) -> None:
    for name, value in fields.items():
        object.__setattr__(result, name, value)  # It is frozen, and Django's own backends do the same.


@dataclasses.dataclass
class Record:
    """All that a TaskResult says of a job, but for its status, in a form that can be stored."""

    args: list[Any]
    kwargs: dict[str, Any]
    order: dict[str, Any] | None
    starts: list[list[Any]]
    """The time and the worker of each attempt."""
    errors: list[list[str]]
    """The class and the traceback of each."""
    value: Any = None

    def result(self, task: Task, job_id: str, status: TaskResultStatus) -> TaskResult:
        order = dict(self.order or {})
        enqueued_at, run_after = order.pop("enqueued_at", None), order.pop("run_after", None)
        task = task.using(**order, run_after=run_after and datetime.fromisoformat(run_after))
        result = new_result(task, job_id, self.args, self.kwargs)
        amend(
            result, status=status, enqueued_at=enqueued_at and moment(enqueued_at), _return_value=self.value
        )
        if self.starts:
            amend(result, started_at=moment(self.starts[0][0]), last_attempted_at=moment(self.starts[-1][0]))
        result.worker_ids.extend(worker for _, worker in self.starts)
        result.errors.extend(
            StoredError(exception_class_path=path, traceback=text) for path, text in self.errors
        )
        return result


def history(app: App, job_id: str) -> tuple[list[list[Any]], list[list[str]]]:
    """The starts and the errors of a job that has not succeeded."""
    store = app.store
    standing = store.run(results.inspect(store, job_id, full=True))
    attempts = standing.errors if standing else []
    entries = store.run(results.Stream("updates", job_id).read(store, results.START, _MOST_UPDATES))
    updates = [_codec.unpack(value) for _, _, value in entries]
    # An update may have expired, or been pushed out by the task's own. The attempt's end then stands in.
    starts = {each.number: [each.ended_ms / 1000, "unknown"] for each in attempts}
    for number, *start in (each[START] for each in updates if isinstance(each, dict) and START in each):
        starts[number] = start
    errors = [[(each.error.bases or [each.error.type_name])[0], each.error.traceback] for each in attempts]
    return [starts[number] for number in sorted(starts)], errors


def read_result(task: Task, app: App, info: JobInfo) -> TaskResult:
    if info.status == JobStatus.SUCCEEDED:
        record = Record(**info.result)
    else:
        kwargs = dict(info.kwargs or {})
        record = Record(list(info.args or ()), kwargs, kwargs.pop(ORDER, None), *history(app, info.id))
    if info.status == JobStatus.CANCELLED:
        record.errors.append([qualified_name(JobCancelled), str(JobCancelled(info.id, info.reason or ""))])
    result = record.result(task, info.id, _STATUSES.get(info.status, TaskResultStatus.READY))
    amend(result, finished_at=info.finished_at and moment(info.finished_at.timestamp()))
    return result
