"""Who may use the dashboard.

The token travels in a header and never in a cookie, so another site cannot borrow it. The checks of Host and
Origin are for a dashboard with no token, and for one behind an application's own cookie.
"""

from __future__ import annotations

import hmac
import inspect
import ipaddress
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeAlias

from starlette.exceptions import HTTPException
from starlette.requests import Request

from rqlimit._errors import ConfigurationError

Authorize: TypeAlias = Callable[[Request], bool | Awaitable[bool]]

_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d{1,5})?", re.ASCII)
_TOKEN = re.compile(r"[!-~]{16,1024}")
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


class Guard:
    def __init__(
        self, token: str | None, authorize: Authorize | None, allowed_hosts: Iterable[str], read_only: bool
    ) -> None:
        if token is not None and not _TOKEN.fullmatch(token := token.strip()):
            raise ConfigurationError(
                "The dashboard's token must be 16 to 1,024 ASCII characters, with no spaces. "
                "`openssl rand -hex 16` makes one."
            )
        self.read_only = read_only
        self._token = token
        self._authorize = authorize
        self._hosts = {"localhost"}
        for host in [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts:
            if not (name := _host_name(host)):
                raise ConfigurationError(f"{host!r} is not a host's name, such as ops.example.com.")
            self._hosts.add(name)

    def check_route(self, request: Request) -> None:
        """Refuse a request that came the wrong way, whoever sent it."""
        host = request.headers.get("host", "")
        name = _host_name(host)
        # Another site can point a name of its own at this server, but not an address.
        if name not in self._hosts and not _address(name):
            raise HTTPException(
                403, f"The host {host[:100]!r} is not allowed. Name it with --allow-host or allowed_hosts=."
            )
        origin = request.headers.get("origin")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise HTTPException(403, "The request came from another site's page.")
        if not (self._token or self._authorize or _is_local(request)):
            raise HTTPException(
                403, "With no token, the dashboard answers only its own machine, and not through a proxy."
            )

    async def check_caller(self, request: Request) -> None:
        """Refuse a request for data or for a change. Either the token or `authorize` is enough."""
        if not await self._knows(request):
            if self._token:
                raise HTTPException(401, "The token is missing or wrong.", {"WWW-Authenticate": "Bearer"})
            raise HTTPException(403, "You may not use this dashboard. Sign in to the application first.")
        if request.method not in ("GET", "HEAD"):
            if self.read_only:
                raise HTTPException(403, "This dashboard is read-only.")
            # No form can send this type, and no other site's script without asking first.
            media_type = request.headers.get("content-type", "").partition(";")[0]
            if media_type.strip().lower() != "application/json":
                raise HTTPException(415, "Send the body as application/json.")

    async def _knows(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if (
            self._token
            and scheme.lower() == "bearer"
            and hmac.compare_digest(given.strip().encode(), self._token.encode())
        ):
            return True
        if self._authorize:
            verdict = self._authorize(request)
            return bool(await verdict if inspect.isawaitable(verdict) else verdict)
        return not self._token


def is_loopback(host: str) -> bool:
    address = _address(host)
    return bool(address and (getattr(address, "ipv4_mapped", None) or address).is_loopback)


def _is_local(request: Request) -> bool:
    # A proxy on this machine makes everybody look local. One that adds no header, as nginx by default, still
    # gives itself away by speaking HTTP/1.0.
    is_proxied = request.scope.get("http_version") == "1.0" or any(
        header in request.headers for header in _PROXY_HEADERS
    )
    return bool(request.client and is_loopback(request.client.host)) and not is_proxied


def _host_name(host: str) -> str:
    match = _HOST.fullmatch(host.strip().lower())
    return match["ipv6"] or match["name"] if match else ""


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
