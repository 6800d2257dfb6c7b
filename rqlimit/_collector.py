"""What a group's driver does with outcomes: each goes to its hook once, and errors are gathered."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rqlimit._errors import ConfigurationError, GroupFailed, TaskFailed
from rqlimit._flow import Callback, Flow
from rqlimit._job import Job, error_of
from rqlimit.store.header import FAILED, SUCCEEDED
from rqlimit.store.results import START, ordinal

MOST_ERRORS = 100


class Collector:
    def __init__(
        self,
        on_resolved: Callable[[Job[Any]], object] | None,
        on_rejected: Callable[[TaskFailed], object] | None,
    ) -> None:
        for name, hook in (("on_resolved", on_resolved), ("on_rejected", on_rejected)):
            if hook is not None and not callable(hook):
                raise ConfigurationError(f"{name}={hook!r:.80} must be a function of one argument.")
        self.cursor = START
        """The last outcome that has been noted."""
        self._on_resolved = on_resolved
        self._on_rejected = on_rejected
        self._errors: list[Exception] = []
        self._total = 0

    def note(self, cursor: str, job: Job[Any], outcome: bytes) -> Flow[None]:
        """Outcomes must come in order. Those that come again are ignored."""
        if ordinal(cursor) <= ordinal(self.cursor):
            return
        self.cursor = cursor
        try:
            if outcome[0] == SUCCEEDED and self._on_resolved:
                yield Callback(self._on_resolved, job)
            elif outcome[0] == FAILED and self._on_rejected:
                yield Callback(self._on_rejected, error_of(job.id, outcome))
            elif outcome[0] == FAILED:
                self._collect(error_of(job.id, outcome))
        except Exception as error:
            self._collect(error)

    def raise_errors(self, group_id: str, body_error: Exception | None) -> None:
        errors, total = self._errors, self._total
        if body_error is not None and not self._has_collected(body_error):
            errors, total = [body_error, *errors], total + 1
        if errors:
            shown = f" (the first {len(errors)}; errors() gives every failure)" if total > len(errors) else ""
            failure = GroupFailed(f"{total} error{'s' * (total > 1)} in group {group_id}{shown}", errors)
            failure.total = total
            raise failure from None

    def _has_collected(self, error: Exception) -> bool:
        """A body that calls `result()` on a failed job raises what the group has too."""
        return isinstance(error, TaskFailed) and any(
            isinstance(each, TaskFailed) and each.job_id == error.job_id for each in self._errors
        )

    def _collect(self, error: Exception) -> None:
        self._total += 1
        if len(self._errors) < MOST_ERRORS:
            self._errors.append(error)
