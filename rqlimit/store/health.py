"""What `doctor` and `status` ask of the server itself, and the audit of slots."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from rqlimit._errors import RedisRefused
from rqlimit.store.request import Operation, Request
from rqlimit.store.store import Store
from rqlimit.store.text import quote

_PARTS_OF_A_SLOT = 1e6  # A limit's total is kept in millionths, since a cost may be a fraction.


class _Claim(msgspec.Struct):
    queue: str = "default"
    gates: dict[str, float] = {}
    took: dict[str, float] | None = None
    rider: str = ""
    away: bool = False


def server_info(store: Store, *sections: str) -> Operation[dict[str, str]]:
    """What INFO says, which is nothing where it is forbidden."""
    info: dict[str, str] = {}
    for section in sections:
        try:
            lines = (yield Request(("INFO", section))).decode().splitlines()
        except RedisRefused:
            break
        info.update(line.split(":", 1) for line in lines if ":" in line)
    return info


def round_trip_seconds(store: Store) -> Operation[float]:
    """The median of a few."""
    times = []
    for _ in range(9):
        began = time.perf_counter()
        yield Request(("EXISTS", store.key("meta")))
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def stored_format(store: Store) -> Operation[int | None]:
    number = yield Request(("HGET", store.key("meta"), "format"))
    return int(number) if number else None


def audit(
    store: Store, queues: Iterable[str], limits: Iterable[str]
) -> Operation[dict[tuple[str, str], tuple[float, float]] | None]:
    """By ("queue" or "limit", name): the slots counted as taken, and those that jobs under a lease hold.

    None if too many jobs are running to see them all at one instant.
    """
    totals = {f"running {quote(name)}": ("queue", name) for name in queues}
    totals |= {f"used {quote(name)}": ("limit", name) for name in limits}
    reply = yield store.script("audit", *totals)
    if not reply:
        return None
    counts, claims_by_worker = reply
    held = _slots_held(text for claims in claims_by_worker for text in claims)
    slots = {}
    for (total, (kind, name)), count in zip(totals.items(), counts, strict=True):
        taken = int(count or 0) / (_PARTS_OF_A_SLOT if kind == "limit" else 1)
        slots[kind, name] = taken, round(held[total], 6)
    return slots


def _slots_held(claims: Iterable[bytes]) -> dict[str, float]:
    """By the names of the totals that should equal them."""
    held: dict[str, float] = defaultdict(float)
    for text in claims:
        header, is_claim, _ = text.partition(b"\n")  # A worker's claims also have a field of padding.
        if is_claim and not (claim := msgspec.json.decode(header, type=_Claim)).rider:
            held[f"running {claim.queue}"] += not claim.away
            for gate, cost in (claim.took or claim.gates).items():
                held[f"used {gate.partition('=')[0]}"] += cost
    return held
