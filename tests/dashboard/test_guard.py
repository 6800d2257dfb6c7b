"""Requests here go straight into the app. The addresses are only labels, and no socket is opened."""

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from rqlimit import ConfigurationError
from rqlimit.dashboard import create_app

TOKEN = "0123456789abcdef"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
PAUSE = {"action": "queue", "verb": "pause", "name": "default"}
ELSEWHERE = "192.0.2.7"


def client(web, peer="127.0.0.1", base="http://localhost:8000", headers=None):
    transport = httpx.ASGITransport(web, client=(peer, 50000))
    return httpx.AsyncClient(transport=transport, base_url=base, headers=headers)


def is_paused(app):
    return any(queue.paused for queue in app.status().queues)


async def answers(web, **options):
    """The statuses that all of the routes with data give."""
    paths = [route.path for route in web.routes if route.path not in ("/", "/static", "/api/change")]
    http = client(web, **options)
    replies = [await http.get(path) for path in paths] + [await http.post("/api/change", json=PAUSE)]
    return {reply.status_code for reply in replies}


@pytest.mark.parametrize(
    "options",
    [
        {"peer": ELSEWHERE},
        {"peer": f"::ffff:{ELSEWHERE}"},
        {"headers": {"X-Forwarded-For": "127.0.0.1"}},
        {"headers": {"Forwarded": f"for={ELSEWHERE}"}},
        {"headers": {"Host": "other.example:8000"}},
        {"headers": {"Host": "localhost.other.example"}},
        {"headers": {"Host": "other.example@localhost"}},
        {"headers": {"Host": ""}},
        {"headers": {"Origin": "http://other.example"}},
        {"headers": {"Origin": "http://localhost:8001"}},
        {"headers": {"Origin": "null"}},
    ],
    ids=str,
)
async def test_by_default_it_refuses(app, options):
    assert await answers(create_app(app), **options) == {403}
    assert not is_paused(app)


async def test_a_proxy_that_adds_no_header_is_refused_too(app):
    web = create_app(app)

    async def through_old_proxy(scope, receive, send):
        await web({**scope, "http_version": "1.0"}, receive, send)

    assert (await client(through_old_proxy).get("/api/status")).status_code == 403


@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST:80", "localhost.:1", "127.0.0.1:8000", "[::1]:8000"]
)
@pytest.mark.parametrize("peer", ["::1", "::ffff:127.0.0.1"])
async def test_its_own_page_on_its_own_machine_is_admitted(app, host, peer):
    http = client(create_app(app), peer, headers={"Host": host, "Origin": f"http://{host}"})
    assert (await http.post("/api/change", json=PAUSE)).status_code == 200
    assert is_paused(app)


@pytest.mark.parametrize(
    "given", [b"", b"Bearer", b"Bearer 0123", b"Basic " + TOKEN.encode(), b"Bearer \xff"]
)
async def test_a_token_is_needed_even_on_loopback(app, given):
    assert await answers(create_app(app, token=TOKEN), headers={"Authorization": given}) == {401}
    assert not is_paused(app)


async def test_a_token_admits_other_machines_by_the_allowed_names(app):
    web = create_app(app, token=f" {TOKEN}\r\n", allowed_hosts=["Ops.Example:443"])
    assert (await client(web, ELSEWHERE, "https://ops.example").get("/")).status_code == 200
    assert (await client(web, ELSEWHERE, "https://ops.example", BEARER).get("/metrics")).status_code == 200
    refusal = await client(web, ELSEWHERE, "https://other.example", BEARER).get("/metrics")
    assert refusal.status_code == 403
    assert "--allow-host" in refusal.text


@pytest.mark.parametrize("token", ["", "short", "é" * 20, "two words that are long"])
def test_a_weak_token_is_refused(app, token):
    with pytest.raises(ConfigurationError, match="16 to 1,024"):
        create_app(app, token=token)


@pytest.mark.parametrize("is_async", [False, True])
async def test_the_application_can_decide(app, is_async):
    def is_staff(request):
        return request.cookies.get("role") == "staff"

    async def ask(request):
        return is_staff(request)

    web = create_app(app, authorize=ask if is_async else is_staff)
    assert await answers(web) == {403}
    staff = client(web, ELSEWHERE, headers={"Cookie": "role=staff"})
    assert (await staff.get("/api/status")).status_code == 200
    as_form = await staff.post("/api/change", json=PAUSE, headers={"Content-Type": "text/plain"})
    assert as_form.status_code == 415
    assert not is_paused(app)


async def test_read_only(app):
    http = client(create_app(app, read_only=True))
    assert (await http.get("/api/status")).json()["read_only"]
    assert (await http.post("/api/change", json=PAUSE)).status_code == 403
    assert not is_paused(app)


async def test_a_mounted_app_keeps_its_guard_and_headers(app):
    site = Starlette(routes=[Mount("/a/b", create_app(app))])
    assert (await client(site, ELSEWHERE).get("/a/b/api/status")).status_code == 403
    for path in ("/a/b", "/a/b/static/main.js", "/a/b/api/status"):
        reply = await client(site).get(path, follow_redirects=True)
        assert reply.status_code == 200
        assert reply.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
