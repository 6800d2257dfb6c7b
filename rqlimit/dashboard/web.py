"""The ASGI app: its routes, its guard, and how errors are answered."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rqlimit import _app
from rqlimit._errors import ConfigurationError, JobNotFound, RqlimitError
from rqlimit.dashboard.api import Api
from rqlimit.dashboard.guard import Authorize, Guard

Endpoint = Callable[[Request], Awaitable[Response]]

_STATIC = Path(__file__).with_name("static")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create_app(
    app: _app.App | None = None,
    *,
    token: str | None = None,
    authorize: Authorize | None = None,
    allowed_hosts: Iterable[str] = (),
    read_only: bool = False,
) -> Starlette:
    """The dashboard of an app, the default one unless given. It can be mounted under any path.

    It admits whoever has the `token`, and whomever `authorize(request)` is true of; with neither, only this
    machine. It answers to `localhost`, to addresses, and to the names in `allowed_hosts`.
    """
    guard = Guard(token, authorize, allowed_hosts, read_only)
    api = Api(app or _app.app, read_only)

    def private(path: str, endpoint: Endpoint, method: str = "GET") -> Route:
        async def guarded(request: Request) -> Response:
            await guard.check_caller(request)
            return await endpoint(request)

        return Route(path, guarded, methods=[method], name=f"rqlimit:{endpoint.__name__}")

    return Starlette(
        routes=[
            Route("/", _page),
            Mount("/static", StaticFiles(directory=_STATIC)),
            private("/metrics", api.metrics),
            private("/api/status", api.status),
            private("/api/jobs", api.jobs),
            private("/api/job", api.job),
            private("/api/failures", api.failures),
            private("/api/change", api.change, "POST"),
        ],
        middleware=[Middleware(_Perimeter, guard)],
        exception_handlers={HTTPException: _explain, RqlimitError: _explain},
    )


class _Perimeter:
    """What holds for every request and every answer."""

    def __init__(self, app: ASGIApp, guard: Guard) -> None:
        self._app = app
        self._guard = guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = self._app
        if scope["type"] == "http":
            request = Request(scope)
            try:
                self._guard.check_route(request)
            except HTTPException as refusal:
                answer = await _explain(request, refusal)
        await answer(scope, receive, send_with_headers)


async def _page(_request: Request) -> Response:
    return FileResponse(_STATIC / "index.html")


async def _explain(_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    status = 404 if isinstance(error, JobNotFound) else 400 if isinstance(error, ConfigurationError) else 503
    return JSONResponse({"error": str(error)}, status)
