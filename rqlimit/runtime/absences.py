"""Jobs that wait for other jobs, and meanwhile give up their worker, queue and group slots."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from rqlimit._flow import resolve
from rqlimit.store.exchanges import Report, report


@dataclass
class _Absence:
    waits: int = 0
    has_asked_back: bool = False
    back: Future[None] | None = None


class Absences:
    """A job may be in several waits at once. It is away from the start of the first to the end of the last."""

    def __init__(self, send: Callable[[Report], None]) -> None:
        self.jobs: dict[str, _Absence] = {}
        self._send = send

    def leave(self, job_id: str) -> None:
        if job_id not in self.jobs:
            self.jobs[job_id] = _Absence()
            self._send(report("suspend", job_id))
        absence = self.jobs[job_id]
        absence.waits += 1
        if absence.back:
            resolve(absence.back, None)

    def come_back(self, job_id: str, back: Future[None]) -> None:
        absence = self.jobs.get(job_id)
        if absence:
            absence.waits -= 1
        if not absence or absence.waits:
            return resolve(back, None)  # Taking slots now could keep out the jobs that its other waits need.
        absence.back = back
        if not absence.has_asked_back:
            absence.has_asked_back = True
            self._send(report("resume", job_id))
        return None

    def arrive(self, job_id: str) -> None:
        """Redis has given the job its slots again."""
        absence = self.jobs.get(job_id)
        if not absence or not absence.has_asked_back:
            return
        absence.has_asked_back = False
        if absence.waits:
            self._send(report("suspend", job_id))
        else:
            self.forget(job_id)

    def forget(self, job_id: str) -> None:
        if (absence := self.jobs.pop(job_id, None)) and absence.back:
            resolve(absence.back, None)
