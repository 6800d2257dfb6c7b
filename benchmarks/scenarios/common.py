"""What the scenarios that measure rqlimit alone have in common."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Any

import rqlimit
from benchmarks.report import Row

MEGABYTE = 1e6


def fill(calls: Iterable[Any]) -> None:
    """Enqueue without holding a handle for each of millions of jobs."""
    remaining = iter(calls)
    while chunk := list(islice(remaining, 50_000)):
        rqlimit.enqueue_many(chunk)


def level_memory(work: str, samples: list[float]) -> Row:
    """Compare the last quarter's peak with the second's. The first quarter is for warming up."""
    quarter = len(samples) // 4
    early, late = max(samples[quarter : 2 * quarter]), max(samples[-quarter:])
    return Row(f"{work}, last quarter", "MB", late, "<= 1.1x", {"second quarter": early}, series=samples)


def longest_script(work: str, milliseconds: float) -> Row:
    return Row(f"{work}: longest script", "ms", milliseconds, "<= 20")
