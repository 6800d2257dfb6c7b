"""rqlimit with default settings, through plain functions and its blocking interface."""

from typing import Any

import rqlimit
from benchmarks.probe import tick


@rqlimit.task
def noop(value: int) -> int:
    tick()
    return value


TASKS: dict[str, Any] = {"noop": noop}


def enqueue(task: str, value: int) -> None:
    TASKS[task].enqueue(value)


def enqueue_many(task: str, values: list[int]) -> None:
    rqlimit.enqueue_many(map(TASKS[task].prepare, values))


def round_trip(value: int) -> int:
    return noop.enqueue(value).result()
