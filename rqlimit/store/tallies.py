"""What workers count about their runs: the last minute in slots of ten seconds, and running totals.

A field is "<queue> <task> <what>": an ending, or "wait" or "run" with the number of a histogram's bucket.
A slot also has "~", the time of its first report, and "~<worker>", the number of that worker's last.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from rqlimit.store.exchanges import Report
from rqlimit.store.request import Operation
from rqlimit.store.store import Store
from rqlimit.store.survey import Clock, scan
from rqlimit.store.text import unquote

FLUSH_SECONDS = 1
_SLOT_MS, _SLOTS = 10_000, 7
_BUCKETS_PER_DOUBLING = 4
_ENDINGS = {"fail": "failed", "retry": "retried", "defer": "deferred"}


@dataclass
class Figures:
    endings: Counter[str] = field(default_factory=Counter)
    totals: Counter[str] = field(default_factory=Counter)
    wait: Counter[int] = field(default_factory=Counter)
    run: Counter[int] = field(default_factory=Counter)

    def add(self, other: Figures) -> None:
        for name, counter in vars(self).items():
            counter.update(getattr(other, name))


def bucket(milliseconds: float) -> int:
    return round(math.log2(max(milliseconds, 0.1)) * _BUCKETS_PER_DOUBLING)


def percentile(histogram: Counter[int], share: float) -> float | None:
    """In seconds, to within 9%."""
    left = share * histogram.total()
    for number, count in sorted(histogram.items()):
        left -= count
        if left <= 0:
            return float(f"{2 ** (number / _BUCKETS_PER_DOUBLING) / 1000:.3g}")
    return None


def ending_of(ending: bytes | Report | None) -> str | None:
    """What a run counts as. None if it was cancelled, snoozed or handed back."""
    if isinstance(ending, bytes):
        return "succeeded"
    return _ENDINGS.get(msgspec.json.decode(ending[0])["kind"]) if ending else None


def add(
    store: Store, worker: str, number: int, figures: Mapping[tuple[str, str], Figures]
) -> Operation[None]:
    """`figures` are by quoted queue and task. `number` must grow with each call."""
    counts: list[str | int] = []
    timings: list[str | int] = []
    for (queue, task), each in figures.items():
        for ending, count in each.endings.items():
            counts += (f"{queue} {task} {ending}", count)
        for what, histogram in (("wait", each.wait), ("run", each.run)):
            for index, count in histogram.items():
                timings += (f"{queue} {task} {what} {index}", count)
    yield store.script("tally", worker, number, _SLOT_MS, _SLOTS, len(counts) // 2, *counts, *timings)


def read(store: Store, clock: Clock) -> Operation[tuple[float, dict[tuple[str, str], Figures]]]:
    """How many seconds the recent figures cover, and the figures by queue and task."""
    found: dict[tuple[bytes, bytes], Figures] = defaultdict(Figures)
    since, present = clock.now, clock.now // _SLOT_MS
    for slot in ("totals", *range(present - _SLOTS + 1, present + 1)):
        rows = yield from scan(store, "HSCAN", f"stats:{slot}")
        for name, amount in dict(zip(rows[::2], map(int, rows[1::2]), strict=True)).items():
            if name == b"~":
                since = min(since, amount)
            elif name[:1] != b"~":
                queue, task, what, *index = name.split()
                figures = found[queue, task]
                if index:
                    (figures.wait if what == b"wait" else figures.run)[int(index[0])] += amount
                else:
                    (figures.totals if slot == "totals" else figures.endings)[what.decode()] += amount
    seconds = (clock.now - since) / 1000 + FLUSH_SECONDS
    return seconds, {(unquote(queue), unquote(task)): each for (queue, task), each in found.items()}
