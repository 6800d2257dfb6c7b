"""Tasks: decorated functions that can be enqueued."""

from __future__ import annotations

import copy
import functools
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Sequence,
)
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from rqlimit._call import Call, Options, Template
from rqlimit._definition import Settings
from rqlimit._job import Job
from rqlimit._map import MapOptions, Mapper

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class TaskOptions(Settings, Options, total=False):
    """The options of `@task`."""


class Task(Generic[P, R]):
    """A function whose calls can be enqueued. Calling it directly just calls the function."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self.name = template.definition.name
        self.app = template.definition.app
        functools.update_wrapper(self, template.definition.function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._template.definition.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    def using(self, **options: Unpack[Options]) -> Self:
        """The same task, with other options for the jobs made through it."""
        task = copy.copy(self)
        task._template = self._template.using(options)
        return task

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Check and pack a call, for `enqueue_many` or a group's `then`."""
        return Call(self._template, args, kwargs)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Once this returns, Redis has the job. EnqueueUncertain means that it may; any other error, not."""
        call: Call[R] = Call(self._template, args, kwargs)
        return call.enqueue()

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Like `enqueue`. Concurrent calls share round trips. If cancelled, the job may still be enqueued."""
        call: Call[R] = Call(self._template, args, kwargs)
        return await call.aenqueue()

    def map(self, *iterables: Iterable[Any], **options: Unpack[MapOptions]) -> Generator[R, None, None]:
        """Like Executor.map, but lazy: it reads only a window ahead, and closing it cancels the rest."""
        return Mapper[R](self._template, iterables, options).results()

    def amap(
        self, *iterables: Iterable[Any] | AsyncIterable[Any], **options: Unpack[MapOptions]
    ) -> AsyncGenerator[R, None]:
        return Mapper[R](self._template, iterables, options).aresults()


class PlainTask(Task[P, R]):
    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...


class AsyncTask(Task[P, R]):
    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...


class TaskDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, AsyncIterator[Any]], /) -> Task[P, None]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> PlainTask[P, R]: ...


class BatchDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, Sequence[R | Exception]]], /
    ) -> Task[[T], R]: ...
    @overload
    def __call__(self, function: Callable[[list[T]], Sequence[R | Exception]], /) -> Task[[T], R]: ...
    @overload
    def __call__(self, function: Callable[[list[T]], Any], /) -> Task[[T], None]: ...
