"""The read model as methods of an app."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from rqlimit._insight.doctor import examine
from rqlimit._insight.jobs import Filters, JobFilter, act, failures, list_jobs
from rqlimit._insight.model import FailureGroup, Finding, JobPage, Status
from rqlimit._insight.status import KEYS_SHOWN, read_status
from rqlimit._job import reason_text
from rqlimit.store.store import Store


class Insight:
    """The filters are `status`, `queue`, `task`, `limit` with its `key`, and `error`. With none, all jobs match."""

    if TYPE_CHECKING:

        @property
        def store(self) -> Store: ...

    def status(self, *, keys: int = KEYS_SHOWN) -> Status:
        """A snapshot of the namespace, with up to `keys` of each limit's most backed-up keys."""
        return self.store.run(read_status(self.store, keys))

    async def astatus(self, *, keys: int = KEYS_SHOWN) -> Status:
        return await self.store.arun(read_status(self.store, keys))

    def doctor(self) -> list[Finding]:
        """Check the server and the namespace."""
        return self.store.run(examine(self.store))

    async def adoctor(self) -> list[Finding]:
        return await self.store.arun(examine(self.store))

    def jobs(self, *, count: int | None = 50, offset: int = 0, **filters: Unpack[Filters]) -> JobPage:
        """Running, queued, scheduled and then failed jobs, unless `status` names another kind."""
        return self.store.run(list_jobs(self.store, JobFilter(**filters), count, offset))

    async def ajobs(self, *, count: int | None = 50, offset: int = 0, **filters: Unpack[Filters]) -> JobPage:
        return await self.store.arun(list_jobs(self.store, JobFilter(**filters), count, offset))

    def failures(self, queue: str | None = None) -> list[FailureGroup]:
        """Each queue's latest 2,000 failed jobs or so, by error and task, with the largest group first."""
        return self.store.run(failures(self.store, queue))

    async def afailures(self, queue: str | None = None) -> list[FailureGroup]:
        return await self.store.arun(failures(self.store, queue))

    def cancel_jobs(self, *, reason: str = "", **filters: Unpack[Filters]) -> int:
        """Cancel the matching jobs, waiting or running. Returns how many."""
        return self.store.run(act(self.store, "cancel", JobFilter(**filters), reason_text(reason)))

    async def acancel_jobs(self, *, reason: str = "", **filters: Unpack[Filters]) -> int:
        return await self.store.arun(act(self.store, "cancel", JobFilter(**filters), reason_text(reason)))

    def retry_jobs(self, **filters: Unpack[Filters]) -> int:
        """Enqueue the matching failed jobs again. Returns how many."""
        return self.store.run(act(self.store, "retry", JobFilter(**filters)))

    async def aretry_jobs(self, **filters: Unpack[Filters]) -> int:
        return await self.store.arun(act(self.store, "retry", JobFilter(**filters)))

    def purge_jobs(self, **filters: Unpack[Filters]) -> int:
        """Delete the matching failed jobs. Returns how many."""
        return self.store.run(act(self.store, "purge", JobFilter(**filters)))

    async def apurge_jobs(self, **filters: Unpack[Filters]) -> int:
        return await self.store.arun(act(self.store, "purge", JobFilter(**filters)))
