"""What to report, given how a function ended."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from rqlimit._durations import describe
from rqlimit._errors import CorruptJob, JobTimeout, RqlimitError, UnstorableValue
from rqlimit._retry import RetryAfter, Snooze
from rqlimit.runtime.failures import describe_error
from rqlimit.runtime.logs import log
from rqlimit.store.exchanges import Report, report
from rqlimit.store.header import read_error
from rqlimit.store.text import quote

if TYPE_CHECKING:
    from rqlimit.runtime.run import Run

LONGEST_DEFERRAL_MS = 86_400_000


class Stop(Enum):
    CANCEL = auto()
    TIMEOUT = auto()
    RELEASE = auto()
    """The worker must let go of the job, which uses no attempt."""


async def conclude(run: Run, value: Any, error: BaseException | None) -> None:
    """Set the ending of a run, or of each job of its batch, and call the hooks for it. It raises nothing."""
    try:
        await _conclude(run, value, error)
    except BaseException as trouble:
        # An exception's own methods, a retry's test and the log can all raise, and the job must still end.
        for item in run.items or (run,):
            if item.ending is None:
                item.ending = report("fail", item.job_id, describe_error(trouble).encode())


async def _conclude(run: Run, value: Any, error: BaseException | None) -> None:
    items = run.items or (run,)
    # A function that has seen `cancelled` may have returned half of its work.
    if run.stop is Stop.CANCEL or (run.stop is Stop.RELEASE and run.was_told_to_stop):
        run.release()  # Redis knows of a cancellation, and ends the job.
        return
    if run.stop is Stop.TIMEOUT:
        cause, error = error, timeout_error(run)
        error.__cause__ = cause
    values = [value] * len(items)
    if run.items and error is None and value is not None:
        if isinstance(value, Sequence) and not isinstance(value, str | bytes) and len(value) == len(items):
            values = list(value)
        else:
            error = RqlimitError(
                f"{run.task_name} must return a list of {len(items)} results, one for each item."
            )
    for item, result in zip(items, values, strict=True):
        is_failed_item = run.items and isinstance(result, Exception)
        await _conclude_one(item, result, result if is_failed_item else error)


def timeout_error(run: Run) -> JobTimeout:
    return JobTimeout(f"It ran for longer than its timeout of {describe(run.definition.timeout or 0)}.")


def if_killed(run: Run, stop: Stop | None) -> list[Report]:
    """What to report should the run's process be killed. Other jobs are simply handed back."""
    if stop is not Stop.TIMEOUT:
        return []
    error = timeout_error(run)
    return [failure(item, error)[0] for item in run.items or (run,)]


def failure(run: Run, error: BaseException) -> tuple[Report, float | None]:
    """The report of a failed attempt, and the delay until the next one if there is to be one."""
    retry = run.profile.definition and run.profile.definition.retry
    is_hopeless = isinstance(error, CorruptJob | UnstorableValue | RetryAfter | Snooze)
    delay = retry.delay_after(run.attempt, error) if retry and not is_hopeless else None
    body = describe_error(error).encode()
    if delay is None:
        return report("fail", run.job_id, body), None
    return report("retry", run.job_id, body, delay=_ms(delay)), delay


async def _conclude_one(run: Run, value: Any, error: BaseException | None) -> None:
    if error is None:
        try:
            run.ending = run.definition.signature.pack_result(value, run.app.max_bytes)
        except Exception as unstorable:
            error = unstorable
        else:
            if run.owner.is_debugging:
                log.debug("job succeeded", job_id=run.job_id, task=run.task_name, attempt=run.attempt)
            return await run.call_hooks("success", value)
    if isinstance(error, RetryAfter | Snooze):
        run.ending = _deferral(run, error) if isinstance(error, RetryAfter) else _snooze(run, error)
        if run.ending:
            return None
    run.ending, delay = failure(run, error)
    log_failure(run, run.ending, delay)
    return await run.call_hooks("failure" if delay is None else "retry", error)


def log_failure(run: Run, ending: Report, delay: float | None) -> None:
    error = read_error(ending[1])
    facts = {"job_id": run.job_id, "task": run.task_name, "attempt": run.attempt, "error": error.type_name}
    if delay is None:
        log.error("job failed", **facts, message=error.message, exception=error.traceback)
    else:
        log.warning("job will be retried", **facts, message=error.message, delay=describe(delay))


def _deferral(run: Run, error: RetryAfter) -> Report | None:
    header, now = run.profile.header, run.grant.clock_ms()
    if now - (header.deferred_at or now) >= LONGEST_DEFERRAL_MS:
        error.add_note("The job has been told to retry later for a whole day, so it fails.")
        return None
    limits = error.limits or [toll.limit for toll in run.definition.tolls if toll.limit.declaration.period]
    # A limit that the task does not have is one that it draws on through `acquire`.
    gates = {gate for limit in limits for gate in run.gates_of(limit) or [quote(limit.name)]}
    delay = min(_ms(error.seconds((now - run.grant.offset_ms) / 1000)), LONGEST_DEFERRAL_MS)
    log.info(
        "job was told to retry later", job_id=run.job_id, task=run.task_name, delay=describe(delay / 1000)
    )
    return report("defer", run.job_id, pause=sorted(gates), delay=delay)


def _snooze(run: Run, error: Snooze) -> Report | None:
    now = run.grant.clock_ms()
    left = (run.profile.header.snoozed_at or now) + error.deadline_seconds * 1000 - now
    if left <= 0:
        error.add_note(f"The job was still snoozing at its deadline of {describe(error.deadline_seconds)}.")
        return None
    return report("snooze", run.job_id, delay=min(_ms(error.seconds), math.ceil(left)))


def _ms(seconds: float) -> int:
    return math.ceil(seconds * 1000)
