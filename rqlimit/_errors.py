"""The errors that rqlimit's modules share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rqlimit._names import importable_module


class RqlimitError(Exception):
    """The base of every rqlimit error but GroupFailed, in which `except*` must look at each error."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take facts, not the message, so the default (call the class with args) cannot copy them.
        return _blank, (type(self),), {**self.__dict__, "args": self.args}


def _blank(cls: type[RqlimitError]) -> RqlimitError:
    return cls.__new__(cls)


class ConfigurationError(RqlimitError, ValueError):
    """A setting, URL or declaration that cannot work."""


class InvalidArguments(RqlimitError, TypeError, ValueError):
    """A call that does not fit its task's signature."""


class UnstorableValue(RqlimitError, TypeError, ValueError):
    """A value that is too large or too deep, or that would not come back the same."""


class CostTooHigh(RqlimitError, ValueError):
    """A cost above its limit's size, which could never start."""


class RedisUnavailable(RqlimitError, ConnectionError):
    """Redis did not answer in time. `sent` says whether the request may have reached it."""

    def __init__(self, message: str, *, sent: bool = False) -> None:
        super().__init__(message)
        self.sent = sent


class RedisRefused(RqlimitError):
    """Redis answered with an error that trying again will not cure, such as a wrong password."""


class RedisFull(RedisRefused):
    """Redis is at `maxmemory`, and nothing was written."""


class FormatTooNew(RedisRefused):
    """The namespace was written by a later release of rqlimit."""


class EnqueueUncertain(RqlimitError):
    """Redis stopped answering after jobs were sent: they may or may not be enqueued."""

    def __init__(self, job_ids: Sequence[str], cause: str) -> None:
        self.job_ids = list(job_ids)
        self.job_id = self.job_ids[0]
        others = f" and {len(job_ids) - 1} more" if len(job_ids) > 1 else ""
        super().__init__(
            f"Job {self.job_id}{others} may or may not be enqueued. {cause} "
            f"Enqueue again with using(job_id={self.job_id!r}), which makes no second job while one is kept."
        )


class JobNotFound(RqlimitError, LookupError):
    """No job has this id."""

    def __init__(self, job_id: str) -> None:
        super().__init__(
            f"There is no job {job_id!r}. Its result_ttl may have passed, or it is in another namespace."
        )
        self.job_id = job_id


class JobCancelled(RqlimitError):
    """The job was cancelled, or expired before it started."""

    def __init__(self, job_id: str, reason: str) -> None:
        super().__init__(f"Job {job_id} was cancelled" + (f": {reason}" if reason else "."))
        self.job_id = job_id
        self.reason = reason


class ResultTimeout(RqlimitError, TimeoutError):
    """The wait ended before the job did. The job itself goes on."""

    def __init__(self, job_id: str, seconds: float) -> None:
        super().__init__(f"Job {job_id} has no outcome after {seconds:g}s. `rqlimit why {job_id}` says why.")
        self.job_id = job_id


class TaskFailed(RqlimitError):
    """The job's last attempt raised. The exception is described, never rebuilt."""

    def __init__(
        self, job_id: str, task: str, type_name: str, message: str, traceback: str, bases: Sequence[str]
    ) -> None:
        super().__init__(f"Job {job_id} of {task} failed: {type_name}: {message}")
        self.job_id = job_id
        self.task = task
        self.type_name = type_name
        self.message = message
        self.traceback = traceback
        self._bases = frozenset(bases)
        if traceback:
            self.add_note(f"\nOn the worker:\n{traceback.rstrip()}")

    def matches(self, cls: type[BaseException] | tuple[type[BaseException], ...]) -> bool:
        """Whether `except cls` would have caught the exception on the worker."""
        classes = cls if isinstance(cls, tuple) else (cls,)
        return any(qualified_name(each) in self._bases for each in classes)


class JobTimeout(RqlimitError, TimeoutError):
    """An attempt ran past its task's `timeout=`."""


class WorkerLost(RqlimitError):
    """A job kept killing the process that ran it."""


class UnknownTask(RqlimitError, LookupError):
    """No task has this name."""


class CorruptJob(RqlimitError):
    """A job's record in Redis cannot be read."""


class LeaseLost(RqlimitError):
    """This run no longer owns its job, which may be running elsewhere."""


class AcquireTimeout(RqlimitError, TimeoutError):
    """A limit had no room within `timeout=`. Nothing was taken."""


class QueueBusy(RqlimitError, TimeoutError):
    """`wait_idle` gave up while the queue still had jobs."""


class GroupFailed(ExceptionGroup[Exception]):
    """A group's errors: the body's, and the first 100 of the rest. `total` counts them all."""

    total = 0

    def derive(self, errors: Sequence[Any]) -> Any:
        part = GroupFailed(self.message, errors)
        part.total = self.total
        return part


class GroupClosed(RqlimitError):
    """The group has ended or was cancelled, and takes no more jobs."""


class WouldDeadlock(RqlimitError):
    """A job is waiting for something that needs a slot which the job itself holds."""


def qualified_name(cls: type) -> str:
    return f"{importable_module(cls.__module__)}.{cls.__qualname__}"
