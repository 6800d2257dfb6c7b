"""An app: a set of tasks, and the namespace that their jobs go to."""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import cached_property
from typing import Any, ParamSpec, TypeVar, Unpack, cast, overload

from rqlimit._call import ArgumentName, Options, Template
from rqlimit._checks import refuse_unknown, whole_number
from rqlimit._codec import MAX_BYTES
from rqlimit._definition import Definition, Settings
from rqlimit._durations import Duration, seconds
from rqlimit._errors import ConfigurationError
from rqlimit._group import GroupOptions, GroupScope
from rqlimit._hooks import HookDecorators, Hooks
from rqlimit._insight.mixin import Insight
from rqlimit._job import Job
from rqlimit._limits import Limit, LimitControl
from rqlimit._names import importable_module
from rqlimit._permit_desk import PermitDesk
from rqlimit._producer import Producer
from rqlimit._queue import Queue
from rqlimit._reader import Reader
from rqlimit._task import AsyncTask, BatchDecorator, PlainTask, Task, TaskDecorator, TaskOptions
from rqlimit.store.address import Address
from rqlimit.store.store import Store
from rqlimit.store.text import checked_name

P = ParamSpec("P")
R = TypeVar("R")

DEFAULT_URL = "redis://localhost:6379/0"
apps: weakref.WeakSet[App] = weakref.WeakSet()


class App(HookDecorators, Insight):
    """It connects on first use, and is safe across threads, forks and event loops.

    The URL defaults to RQLIMIT_URL, then REDIS_URL, then a local server; the namespace to RQLIMIT_NAMESPACE,
    then "default". `timeout` is how long a call keeps trying through an outage. `max_bytes` bounds a call's
    packed arguments, and a result.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        timeout: Duration = 10,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self.definitions: dict[str, Definition] = {}
        self.tasks: dict[str, Task[..., Any]] = {}
        self.limits: dict[str, Limit] = {}
        self.hooks = Hooks()
        self._url = self._namespace = cast(str | None, None)
        self.configure(url, namespace=namespace, timeout=timeout, max_bytes=max_bytes)
        apps.add(self)

    def configure(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        timeout: Duration | None = None,
        max_bytes: int | None = None,
    ) -> None:
        """Change the settings that are given. Later calls use them."""
        if url is not None:
            self._url = Address(url).url
        if namespace is not None:
            self._namespace = checked_name(namespace, "A namespace")
        if timeout is not None:
            self._timeout_seconds = seconds(timeout, "timeout", at_least=0.01)
        if max_bytes is not None:
            self.max_bytes = whole_number(max_bytes, "max_bytes", 1, 500 * 2**20)
        self.attach(None)

    @property
    def url(self) -> str:
        return self._url or _variable("RQLIMIT_URL") or _variable("REDIS_URL") or DEFAULT_URL

    @property
    def namespace(self) -> str:
        return self._namespace or _variable("RQLIMIT_NAMESPACE") or "default"

    def attach(self, store: Store | None) -> None:
        """Use this store from now on; with None, make one from the settings when it is next needed."""
        for part in ("store", "producer", "reader", "permits"):
            vars(self).pop(part, None)
        if store:
            self.store = store

    @cached_property
    def store(self) -> Store:
        return Store(self.url, self.namespace, self._timeout_seconds)

    @cached_property
    def producer(self) -> Producer:
        return Producer(self.store)

    @cached_property
    def reader(self) -> Reader:
        # Threads that race here must get the same one.
        return cast(Reader, vars(self).setdefault("reader", Reader(self.store)))

    @cached_property
    def permits(self) -> PermitDesk:
        return cast(PermitDesk, vars(self).setdefault("permits", PermitDesk(self.store)))

    def __repr__(self) -> str:
        return f"<App {self.namespace!r} with {len(self.tasks)} tasks>"

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[TaskOptions]
    ) -> AsyncTask[P, R]: ...
    @overload
    def task(
        self, function: Callable[P, AsyncIterator[Any]], /, **options: Unpack[TaskOptions]
    ) -> Task[P, None]: ...
    @overload
    def task(self, function: Callable[P, R], /, **options: Unpack[TaskOptions]) -> PlainTask[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> TaskDecorator: ...
    def task(self, function: Any = None, /, **options: Any) -> Any:
        """Make a function a task, as `@task` or `@task(...)`."""
        if function is None:
            return lambda function: self._register(function, options)
        return self._register(function, options)

    def batch_task(
        self, *, size: int = 100, wait: Duration = "100ms", **options: Unpack[TaskOptions]
    ) -> BatchDecorator:
        """Make a task whose callers each enqueue one item, and whose function gets a list of them.

        A batch starts when it has `size` items, or its first has waited for `wait`. The function returns one
        result for each item, in order. An exception in that list fails its item alone.
        """
        return cast(BatchDecorator, lambda function: self._register(function, dict(options), (size, wait)))

    def job(self, job_id: str) -> Job[Any]:
        """A handle on a job that any process enqueued. Nothing is looked up until it is used."""
        return Job(checked_name(job_id, "A job's id"), self)

    def queue(self, name: str = "default") -> Queue:
        return Queue(name, self)

    def limit(self, name: str) -> LimitControl:
        return LimitControl(name, self)

    def group(self, **options: Unpack[GroupOptions]) -> GroupScope:
        """Like `rqlimit.group`, in this app."""
        return GroupScope(self, options)

    def declare(self, limit: Limit) -> None:
        known = self.limits.setdefault(limit.name, limit)
        if known.declaration != limit.declaration:
            raise ConfigurationError(
                f"The limit {limit.name!r} is declared in two ways: {known!r} and {limit!r}. "
                "Declare it once and import it, or give the two different names."
            )

    def _register(
        self, function: Any, given: dict[str, Any], batch: tuple[int, Duration] | None = None
    ) -> Task[..., Any]:
        refuse_unknown(given, TaskOptions.__annotations__, "@task")
        settings = {name: value for name, value in given.items() if name in Settings.__annotations__}
        options = {name: value for name, value in given.items() if name not in settings}
        definition = Definition(self, function, cast(Settings, settings), batch)
        if definition.schedule and (options.get("job_id") or options.get("at")):
            raise ConfigurationError(
                "job_id= and at= cannot go with a schedule, which makes a job at each tick."
            )
        fair_key = options.get("fair_key")
        if isinstance(fair_key, str) and fair_key in inspect.signature(function).parameters:
            options["fair_key"] = ArgumentName(fair_key)
        kind = Task if batch or definition.yields else AsyncTask if definition.is_async else PlainTask
        task: Task[..., Any] = kind(Template(definition, cast(Options, options)))

        earlier = self.definitions.get(definition.name)
        if earlier and _origin(earlier.function) != _origin(function):
            raise ConfigurationError(
                f"Two functions are both the task {definition.name!r}: {'.'.join(_origin(earlier.function))} "
                f"and {'.'.join(_origin(function))}. Give one of them another name=."
            )
        for shorthand in ("concurrency", "rate") if earlier else ():  # A reload may have changed them.
            self.limits.pop(f"{definition.name}:{shorthand}", None)
        for toll in definition.tolls:
            self.declare(toll.limit)
            toll.limit._tasks_app = self
        self.definitions[definition.name], self.tasks[definition.name] = definition, task
        return task


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _origin(function: Any) -> tuple[str, str]:
    return importable_module(function.__module__), getattr(function, "__qualname__", "")


def _after_fork() -> None:
    # The parent's reader and lease threads are not here, and its locks may be held.
    for each in apps:
        each.attach(vars(each).get("store"))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

app = App()
"""The default app, which `@task` registers with."""
