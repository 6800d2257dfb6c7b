"""The names that `import rqlimit` gives."""

from rqlimit._app import App, app
from rqlimit._call import Call, aenqueue_many, enqueue_many
from rqlimit._coalesce import Audit, Debounce, Sample, Throttle
from rqlimit._counter import Counter, CounterTimeout
from rqlimit._current import CurrentJob, current
from rqlimit._delays import Exponential, Normal, Pareto, RandomDelay, Uniform
from rqlimit._errors import (
    AcquireTimeout,
    ConfigurationError,
    CorruptJob,
    CostTooHigh,
    EnqueueUncertain,
    FormatTooNew,
    GroupClosed,
    GroupFailed,
    InvalidArguments,
    JobCancelled,
    JobNotFound,
    JobTimeout,
    LeaseLost,
    QueueBusy,
    RedisFull,
    RedisRefused,
    RedisUnavailable,
    ResultTimeout,
    RqlimitError,
    TaskFailed,
    UnknownTask,
    UnstorableValue,
    WorkerLost,
    WouldDeadlock,
)
from rqlimit._group import Group, GroupScope, group
from rqlimit._info import JobInfo, JobStatus
from rqlimit._insight.model import FailureGroup, Finding, JobPage, JobSummary, Status, Why
from rqlimit._job import Job
from rqlimit._limits import Concurrency, Limit, Rate
from rqlimit._permit import Permit
from rqlimit._queue import Queue
from rqlimit._resource import resource
from rqlimit._retry import Retry, RetryAfter, Snooze
from rqlimit._task import Task
from rqlimit.runtime.worker import Worker
from rqlimit.store.controls import GroupCounts
from rqlimit.store.exchanges import QueueLoad

task = app.task
batch_task = app.batch_task

__all__ = [
    "AcquireTimeout",
    "App",
    "Audit",
    "Call",
    "Concurrency",
    "ConfigurationError",
    "CorruptJob",
    "CostTooHigh",
    "Counter",
    "CounterTimeout",
    "CurrentJob",
    "Debounce",
    "EnqueueUncertain",
    "Exponential",
    "FailureGroup",
    "Finding",
    "FormatTooNew",
    "Group",
    "GroupClosed",
    "GroupCounts",
    "GroupFailed",
    "GroupScope",
    "InvalidArguments",
    "Job",
    "JobCancelled",
    "JobInfo",
    "JobNotFound",
    "JobPage",
    "JobStatus",
    "JobSummary",
    "JobTimeout",
    "LeaseLost",
    "Limit",
    "Normal",
    "Pareto",
    "Permit",
    "Queue",
    "QueueBusy",
    "QueueLoad",
    "RandomDelay",
    "Rate",
    "RedisFull",
    "RedisRefused",
    "RedisUnavailable",
    "ResultTimeout",
    "Retry",
    "RetryAfter",
    "RqlimitError",
    "Sample",
    "Snooze",
    "Status",
    "Task",
    "TaskFailed",
    "Throttle",
    "Uniform",
    "UnknownTask",
    "UnstorableValue",
    "Why",
    "Worker",
    "WorkerLost",
    "WouldDeadlock",
    "aenqueue_many",
    "app",
    "batch_task",
    "current",
    "enqueue_many",
    "group",
    "resource",
    "task",
]
