"""What the page asks for: the read model as JSON, and an operator's changes."""

from __future__ import annotations

import dataclasses
import json
from typing import Any, Literal

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from rqlimit._app import App
from rqlimit._extras import MissingExtra
from rqlimit._insight.jobs import Filters, JobFilter, search
from rqlimit._insight.status import read_limits, read_status
from rqlimit._insight.wording import plain

_KEYS_OF_ONE_LIMIT = 50
_JOBS_ON_A_PAGE = 25
_REQUESTS_FOR_A_PAGE = 250  # An open page repeats its search for as long as it stays open.
_LONGEST_VALUE = 10_000
_LARGEST_BODY = 64 * 1024
_PATIENCE_SECONDS = 1  # The page asks again by itself, and should soon say that Redis is away.


class _Change(msgspec.Struct, tag_field="action", forbid_unknown_fields=True):
    """A request body. Unknown fields are refused, since a misspelt `key` would change the whole limit."""


class _Limit(_Change, tag="limit"):
    name: str
    verb: Literal["set", "reset", "pause", "resume"]
    key: str | None = None
    size: Any = None
    duration: str | None = None

    async def apply(self, app: App) -> Any:
        limit = app.limit(self.name)
        match self.verb:
            case "set":
                return await limit.aset(self.size, key=self.key)
            case "reset":
                return await limit.areset(key=self.key)
            case "pause":
                return await limit.apause(self.duration, key=self.key)
            case "resume":
                return await limit.aresume(key=self.key)


class _Queue(_Change, tag="queue"):
    name: str
    verb: Literal["set", "pause", "resume"]
    concurrency: int | None = None

    async def apply(self, app: App) -> Any:
        queue = app.queue(self.name)
        if self.verb == "set":
            return await queue.aset(concurrency=False if self.concurrency is None else self.concurrency)
        return await (queue.apause() if self.verb == "pause" else queue.aresume())


class _Job(_Change, tag="job"):
    id: str
    verb: Literal["retry", "cancel"]

    async def apply(self, app: App) -> Any:
        job = app.job(self.id)
        return await (job.aretry() if self.verb == "retry" else job.acancel("from the dashboard"))


class _Failures(_Change, tag="retry"):
    queue: str
    task: str
    error: str

    async def apply(self, app: App) -> Any:
        return await app.aretry_jobs(queue=self.queue, task=self.task, error=self.error)


_changes: msgspec.json.Decoder[_Limit | _Queue | _Job | _Failures] = msgspec.json.Decoder(
    _Limit | _Queue | _Job | _Failures
)


class Api:
    def __init__(self, app: App, read_only: bool) -> None:
        self._app = app
        self._read_only = read_only

    async def status(self, request: Request) -> Response:
        """With ?limit=NAME, that limit has more of its keys."""
        store = self._app.store
        status = await store.arun(read_status(store), patience=_PATIENCE_SECONDS)
        if name := request.query_params.get("limit"):
            limits = {each.name: each for each in status.limits}
            fuller = await store.arun(read_limits(store, name, _KEYS_OF_ONE_LIMIT))
            limits |= {each.name: each for each in fuller}
            status = dataclasses.replace(status, limits=list(limits.values()))
        return _json({**plain(status), "read_only": self._read_only})

    async def jobs(self, request: Request) -> Response:
        given: dict[str, Any] = dict(request.query_params)
        try:
            offset = int(given.get("offset", 0))
        except ValueError:
            raise HTTPException(400, "offset must be a whole number.") from None
        wanted = JobFilter(**{name: given[name] for name in Filters.__annotations__ if name in given})
        store = self._app.store
        searching = search(store, wanted, _JOBS_ON_A_PAGE, offset, most_requests=_REQUESTS_FOR_A_PAGE)
        page, is_partial = await store.arun(searching)
        return _json({**plain(page), "offset": offset, "count": _JOBS_ON_A_PAGE, "is_partial": is_partial})

    async def job(self, request: Request) -> Response:
        job = self._app.job(request.query_params.get("id", ""))
        info = plain(await job.ainfo())
        values = {name: _as_text(info[name]) for name in ("args", "kwargs", "result")}
        return _json({**info, **values, "why": plain(await job.awhy())})

    async def failures(self, _request: Request) -> Response:
        return _json(plain(await self._app.afailures()))

    async def change(self, request: Request) -> Response:
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > _LARGEST_BODY:
                raise HTTPException(413, f"The body is over {_LARGEST_BODY:,} bytes.")
        try:
            change = _changes.decode(body)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise HTTPException(400, f"That is not a change: {error}") from None
        return _json({"result": await change.apply(self._app)})

    async def metrics(self, _request: Request) -> Response:
        try:
            from rqlimit.metrics import exposition
        except MissingExtra as error:
            raise HTTPException(501, str(error)) from None
        text = await run_in_threadpool(exposition, self._app)
        return Response(text, media_type="text/plain; version=0.0.4")


def _json(value: object) -> Response:
    return Response(json.dumps(value), media_type="application/json")  # In ASCII, which has every surrogate.


def _as_text(value: object) -> str | None:
    """JavaScript would round a large integer, and a value can have megabytes."""
    if value is None or value == [] or value == {}:
        return None
    text = json.dumps(value, ensure_ascii=False, indent=2)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}… ({len(text):,} characters)"
