"""What `current()` gives when a test calls a task directly."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from rqlimit import _codec
from rqlimit._app import App
from rqlimit._app import app as default_app
from rqlimit._current import CurrentJob, running
from rqlimit._errors import RqlimitError
from rqlimit._group import Group
from rqlimit._ledger import checked_cost
from rqlimit._limits import Rate
from rqlimit._task import Task


class StandIn(CurrentJob):
    """Records what a task tells `current()`, and refuses what a real job would."""

    def __init__(
        self, task: Task[..., Any] | None, job_id: str, attempt: int, token: int, group: Group | None
    ) -> None:
        self.job_id = job_id
        self.fencing_token = token
        self.updates: list[Any] = []
        """What `progress` has sent."""
        self.settled: dict[str, float] = {}
        """The last actual cost at each rate, by its name."""
        self._task, self._attempt, self._group = task, attempt, group
        self._is_cancelled = False

    def cancel(self) -> None:
        """Make `cancelled` true."""
        self._is_cancelled = True

    @property
    def app(self) -> App:
        return self._task.app if self._task else default_app

    @property
    def task_name(self) -> str:
        return self._task.name if self._task else "test"

    @property
    def attempt(self) -> int:
        return self._attempt

    @property
    def cancelled(self) -> bool:
        return self._is_cancelled

    @property
    def group(self) -> Group:
        if self._group is None:
            raise RqlimitError(f"Job {self.job_id} is not in a group. Give one, as in as_job(group=...).")
        return self._group

    def _send_update(self, packed: bytes) -> None:
        self.updates.append(_codec.unpack(packed))

    def settle(self, limit: Rate, actual: float) -> None:
        limit = getattr(limit, "limit", limit)  # Or it came with its `.by` or `.costing`.
        if limit.declaration.period is None:
            raise RqlimitError(f"Only a Rate can be settled, not {limit!r}.")
        tolls = self.app.definitions[self.task_name].tolls if self._task else None
        if tolls is not None and limit.name not in (toll.limit.name for toll in tolls):
            raise RqlimitError(f"settle() needs a limit that {self.task_name} has. {limit!r} is not one.")
        self.settled[limit.name] = checked_cost(actual, limit.name)


@contextlib.contextmanager
def as_job(
    task: Task[..., Any] | None = None,
    *,
    job_id: str = "test-job",
    attempt: int = 1,
    fencing_token: int = 1,
    group: Group | None = None,
) -> Iterator[StandIn]:
    """Within the block, `current()` gives a stand-in for a job of `task`. It needs no Sandbox."""
    job = StandIn(task, job_id, attempt, fencing_token, group)
    token = running.set(job)
    try:
        yield job
    finally:
        running.reset(token)
