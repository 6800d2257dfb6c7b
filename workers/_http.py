"""The HTTP that the crawler and the catalogue share."""

import urllib.request
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlsplit

from rqlimit import Limit, RetryAfter

AGENT = "rqlimit-example"
MOST_BYTES = 2**21


class Reply(NamedTuple):
    status: int
    media_type: str
    location: str
    text: str


class _StayPut(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object) -> None:
        return None  # A redirect is another request, which must pass the limits too.


def host_of(url: str) -> str:
    """Empty unless it is a web address."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    return parts.netloc.lower() if parts.scheme in ("http", "https") else ""


def get(url: str, pace: Limit) -> Reply:
    """Pauses `pace` if the server asks for that. Raises OSError for what another try may cure."""
    request = urllib.request.Request(url, headers={"User-Agent": AGENT})
    try:
        response = urllib.request.build_opener(_StayPut).open(request, timeout=20)
    except HTTPError as error:
        response = error
    with response:
        headers = response.headers
        if response.status == 429:
            raise RetryAfter(headers["Retry-After"], pace)
        if response.status >= 500:
            raise OSError(f"{url} answered {response.status}")
        text = response.read(MOST_BYTES).decode(errors="replace")
        return Reply(response.status, headers.get_content_type(), headers.get("Location", ""), text)
