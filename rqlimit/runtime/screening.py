"""Claimed jobs that need a look before they run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from rqlimit.runtime import verdicts
from rqlimit.runtime.logs import log
from rqlimit.runtime.run import Run
from rqlimit.store.exchanges import Report, report
from rqlimit.store.text import quote

_MOST_WARNINGS = 1000
_unknown_tasks: set[str] = set()
"""Those that the log has been told of."""


def in_batches(runs: Iterable[Run]) -> list[Run]:
    """One run for each batch, with its `items`, and the other runs as they are."""
    batches: dict[str, list[Run]] = {}
    for run in runs:
        batches.setdefault(run.profile.header.rider or run.job_id, []).append(run)
    for items in batches.values():
        items.sort(key=lambda item: (bool(item.profile.header.rider), float(item.place)))
        items[0].items = items if items[0].profile.header.batch else ()
    return [items[0] for items in batches.values()]


def screen(run: Run) -> bool:
    """Whether the run may go ahead. If not, its jobs have their endings, and have spent no quota."""
    items = run.items or (run,)
    endings = [_objection(item) for item in items]
    if not any(endings):
        return True
    for item, ending in zip(items, endings, strict=True):
        item.ending = ending or report("release", item.job_id, unused=True)
    return False


def _objection(run: Run) -> Report | None:
    profile, header = run.profile, run.profile.header
    if header.expires_at and not header.ran and run.grant.now_ms > header.expires_at:
        return report("cancel", run.job_id, b"expired before it could start", unused=True)
    try:
        if profile.corruption:
            raise profile.corruption
        if not profile.definition:
            return _stray(run)
        if profile.lacks_limits or bool(header.batch) != bool(profile.definition.batch):
            return report("refile", run.job_id, unused=True, **_as_declared(run))
        if header.batch:  # So that one unreadable item does not fail its neighbours.
            profile.definition.signature.unpack_call(run.payload)
    except Exception as error:
        ending, delay = verdicts.failure(run, error)
        verdicts.log_failure(run, ending, delay)
        return ending
    return None


def _stray(run: Run) -> Report:
    if run.task_name not in _unknown_tasks and len(_unknown_tasks) < _MOST_WARNINGS:
        _unknown_tasks.add(run.task_name)
        log.warning("this worker does not know a task; its jobs wait for one that does", task=run.task_name)
    return report("stray", run.job_id, unused=True)


def _as_declared(run: Run) -> dict[str, Any]:
    """The job's gates by this worker's code. Those of other limits stay: a newer producer may have set them."""
    definition = run.definition
    gates, _ = definition.gates(*definition.signature.unpack_call(run.payload))
    declared = {quote(toll.limit.name) for toll in definition.tolls}
    others = {
        gate: cost
        for gate, cost in run.profile.header.gates.items()
        if gate.partition("=")[0] not in declared
    }
    return {"gates": {**others, **gates}, "batch": definition.batch or False}
