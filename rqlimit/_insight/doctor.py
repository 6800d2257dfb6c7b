"""Checks of a server and a namespace."""

from __future__ import annotations

from rqlimit._errors import FormatTooNew
from rqlimit._insight.model import Finding, Status
from rqlimit._insight.status import read_status
from rqlimit._insight.wording import amount, counted, span
from rqlimit.store import health
from rqlimit.store.request import Operation
from rqlimit.store.store import Store

_OLDEST_TESTED = 7
_SLOW_SECONDS = 0.005


def examine(store: Store) -> Operation[list[Finding]]:
    """At least one finding for each check, also where all is well."""
    latency = yield from health.round_trip_seconds(store)
    info = yield from health.server_info(store, "server", "memory", "persistence")
    found = [_version(info), _eviction(info), _persistence(info), _latency(latency)]
    number = yield from health.stored_format(store)
    try:
        status = yield from read_status(store)
    except FormatTooNew:
        message = f"The namespace has format {number}, which is from a later release."
        return [*found, Finding("error", "format", message, "Upgrade rqlimit.")]
    message = f"The namespace has format {number}." if number else "The namespace has not been used yet."
    found.append(Finding("ok", "format", message))
    for check, all_well in (
        ("workers", "No jobs wait in a queue that lacks a worker."),
        ("limits", "Every limit has a size."),
    ):
        problems = [each for each in status.attention if each.check == check]
        found += problems or [Finding("ok", check, all_well)]
    found += yield from _audit(store, status)
    return found + [each for each in status.attention if each not in found]


def _untold(check: str, advice: str) -> Finding:
    return Finding("warning", check, f"The server does not tell its {check} setting.", advice)


def _version(info: dict[str, str]) -> Finding:
    server = "Valkey" if "valkey_version" in info else "Redis"
    version = info.get(f"{server.lower()}_version")
    remedy = f"Use Redis {_OLDEST_TESTED} or later, or Valkey."
    if not version:
        return Finding("warning", "version", "The server does not tell its version.", remedy)
    if int(version.partition(".")[0]) < _OLDEST_TESTED:
        return Finding("error", "version", f"{server} {version} is older than rqlimit supports.", remedy)
    return Finding("ok", "version", f"{server} {version}.")


def _eviction(info: dict[str, str]) -> Finding:
    policy, remedy = info.get("maxmemory_policy"), "Set maxmemory-policy to noeviction."
    if not policy:
        return _untold("eviction", remedy)
    if policy == "noeviction" or info.get("maxmemory") == "0":
        return Finding("ok", "eviction", "Redis evicts nothing.")
    if policy.startswith("allkeys"):
        return Finding("error", "eviction", f"With {policy}, a full Redis deletes jobs and limits.", remedy)
    return Finding("warning", "eviction", f"With {policy}, a full Redis deletes results early.", remedy)


def _persistence(info: dict[str, str]) -> Finding:
    remedy = "Set appendonly to yes."
    if "aof_enabled" not in info:
        return _untold("persistence", remedy)
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        return Finding(
            "error", "persistence", "Redis's last write to disk failed.", "Check its log and its disk."
        )
    if info["aof_enabled"] == "1":
        return Finding("ok", "persistence", "The append-only file is on.")
    message = (
        "The append-only file is off, so a crash of Redis loses all since its last snapshot, if it has one."
    )
    return Finding("warning", "persistence", message, remedy)


def _latency(seconds: float) -> Finding:
    message = f"A round trip takes {span(seconds)}."
    if seconds < _SLOW_SECONDS:
        return Finding("ok", "latency", message)
    remedy = "Run workers nearer to Redis, or raise --concurrency, since a slot idles for a round trip between jobs."
    return Finding("warning", "latency", message, remedy)


def _audit(store: Store, status: Status) -> Operation[list[Finding]]:
    limits = {limit.name: limit for limit in status.limits if limit.kind == "concurrency"}
    slots = yield from health.audit(store, [queue.name for queue in status.queues], limits)
    if slots is None:
        message = "Too many jobs are running to audit their slots without holding Redis up."
        return [Finding("warning", "slots", message, "Run this again when fewer than 5,000 are.")]
    found = []
    for (kind, name), (taken, held) in slots.items():
        may_keep = kind == "limit" and limits[name].ordered  # Between its runs, a job has no lease.
        if taken < held or (taken > held and not may_keep):
            message = f"{kind.title()} {name!r} counts {counted(taken, 'slot')} as taken, "
            message += f"but jobs under a lease hold {amount(held)}."
            remedy = (
                "Keys were evicted or edited, or this is a bug to report. Change its size by the difference, "
                "and move to a new namespace when you can."
            )
            found.append(Finding("error", "slots", message, remedy))
    return found or [Finding("ok", "slots", "Every slot that is taken belongs to a job under a lease.")]
