import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.authentication import AuthCredentials

import rqlimit
from rqlimit.dashboard import create_app
from rqlimit.metrics import Collector, exposition
from tests.support.servers import wait_until

MANUAL = (Path(__file__).parents[2] / "docs/dashboard.md").read_text()
TOKEN = "0123456789abcdef"


def client(web, base="http://localhost"):
    return httpx.AsyncClient(transport=httpx.ASGITransport(web), base_url=base)


def samples(text):
    return [each for family in text_string_to_metric_families(text.decode()) for each in family.samples]


def value(app, name, **labels):
    found = [
        s.value for s in samples(exposition(app)) if s.name == name and labels.items() <= s.labels.items()
    ]
    return found[0] if found else None


@pytest.mark.parametrize(
    ("body", "status", "complaint"),
    [
        (b"", 400, "not a change"),
        (b"\xff", 400, "not a change"),
        (b'{"action": "flush"}', 400, "flush"),
        (b'{"action": "limit", "name": "a", "verb": "pause", "kye": "b"}', 400, "kye"),
        (b'{"action": "limit", "name": "a", "verb": "set", "size": -1}', 400, "whole number"),
        (b'{"action": "limit", "name": "a", "verb": "set"}', 400, "whole number"),
        (b'{"action": "limit", "name": "a", "verb": "pause", "duration": "soon"}', 400, "soon"),
        (b'{"action": "queue", "name": "a", "verb": "set", "concurrency": 0}', 400, "whole number"),
        (b'{"action": "queue", "name": "", "verb": "pause"}', 400, "name"),
        (b'{"action": "retry"}', 400, "queue"),
        pytest.param(b" " * 70_000, 413, "65,536", id="large"),
    ],
)
async def test_a_bad_change_is_explained_and_changes_nothing(app, body, status, complaint):
    headers = {"Content-Type": "application/json"}
    reply = await client(create_app(app)).post("/api/change", content=body, headers=headers)
    assert (reply.status_code, complaint in reply.json()["error"]) == (status, True), reply.text
    assert app.status().limits == app.status().queues == []


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("job?id=none", 404),
        ("job", 400),
        ("jobs?offset=x", 400),
        ("jobs?offset=-1", 400),
        ("jobs?status=lost", 400),
        ("jobs?key=a", 400),
    ],
)
async def test_a_bad_question_is_explained(app, path, status):
    reply = await client(create_app(app)).get(f"/api/{path}")
    assert (reply.status_code, list(reply.json())) == (status, ["error"])


async def test_jobs_come_in_pages_and_their_values_as_bounded_text(app):
    @app.task
    def keep(number, text): ...

    jobs = rqlimit.enqueue_many(keep.prepare(2**63 + 1, "x" * 20_000) for _ in range(30))
    http = client(create_app(app))
    pages = [(await http.get("/api/jobs", params={"offset": offset})).json() for offset in (0, 25)]
    assert [each["id"] for page in pages for each in page["jobs"]] == [job.id for job in jobs]
    assert [page["has_more"] for page in pages] == [True, False]
    shown = (await http.get("/api/job", params={"id": jobs[0].id})).json()
    assert str(2**63 + 1) in shown["args"]
    assert len(shown["args"]) < 11_000


def requests_sent(app, monkeypatch):
    """A list that gains each request of the app's async operations."""
    sent, arun = [], app.store.arun

    def noting(operation):
        reply = None
        try:
            while True:
                sent.append(operation.send(reply))
                reply = yield sent[-1]
        except StopIteration as stop:
            return stop.value

    monkeypatch.setattr(app.store, "arun", lambda operation, **options: arun(noting(operation), **options))
    return sent


@pytest.mark.parametrize(
    ("question", "found", "is_partial"),
    [
        ({"limit": "slots", "key": "k"}, 1, False),  # Every other key starts with it.
        ({"limit": "slot"}, 0, False),
        ({"task": "rare"}, 1, True),
        ({"offset": 5900}, 0, True),
    ],
)
async def test_a_page_of_jobs_takes_few_requests_however_many_wait(
    app, monkeypatch, question, found, is_partial
):
    @app.task(limits=[rqlimit.Concurrency("slots", 1).by("key")])
    def common(key): ...

    app.task(lambda: None, name="rare").enqueue()
    rqlimit.enqueue_many(common.prepare(key) for key in [*(f"k{i % 100}" for i in range(6000)), "k"])
    monkeypatch.setattr("rqlimit.dashboard.api._REQUESTS_FOR_A_PAGE", 15)
    sent = requests_sent(app, monkeypatch)
    page = (await client(create_app(app)).get("/api/jobs", params=question)).json()
    assert (len(page["jobs"]), page["is_partial"]) == (found, is_partial)
    assert 0 < len(sent) <= 16


async def test_a_retry_takes_one_group_and_not_its_namesakes(app):
    def fail():
        raise ValueError

    short, long = (app.task(fail, name=name).enqueue() for name in ("send", "mail.send"))
    async with rqlimit.Worker(app):
        await app.queue().await_idle(30)
    change = {"action": "retry", "queue": "default", "task": "send", "error": "ValueError"}
    assert (await client(create_app(app)).post("/api/change", json=change)).json() == {"result": 1}
    assert (short.status(), long.status()) == ("queued", "failed")


async def test_an_outage_is_reported_without_the_password(own_server):
    server = own_server(password="hunter2hunter2")
    http = client(create_app(rqlimit.App(server.url)))
    server.stop()
    reply = await http.get("/api/status")
    assert reply.status_code == 503
    assert str(server.port) in reply.text and "hunter2" not in reply.text
    assert [(s.name, s.value) for s in samples((await http.get("/metrics")).content)] == [("rqlimit_up", 0)]


def test_metrics_are_as_documented_and_do_not_grow_with_keys(project, shop):
    app = shop.app
    app.queue().set(concurrency=2)
    shop.break_.enqueue("no")
    rqlimit.enqueue_many(shop.serve.prepare(tenant) for tenant in "aabb")
    project.worker()
    wait_until(lambda: value(app, "rqlimit_runs_total", task="shop.break", outcome="failed") == 1)
    wait_until(lambda: value(app, "rqlimit_limit_used", limit="slots", kind="concurrency") == 2)
    before = samples(exposition(app))

    rqlimit.enqueue_many(shop.serve.prepare(tenant) for tenant in range(1000))
    assert value(app, "rqlimit_jobs", queue="default", state="queued") == 1002
    assert value(app, "rqlimit_limit_backed_up_keys") == 1002
    assert value(app, "rqlimit_limit_size") == 1
    assert [each[:2] for each in samples(exposition(app))] == [each[:2] for each in before]

    rows = re.findall(r"^\| `(rqlimit_\w+)` \|([^|]*)\|", MANUAL, re.MULTILINE)
    documented = {name: {"namespace", *re.findall(r"\w+", labels)} for name, labels in rows}
    assert {each.name: set(each.labels) for each in before} == documented


def test_labels_stay_text_and_their_number_is_capped(app):
    names = ['a"} 1 \\ é', "b", "c"]
    for name in names:
        app.queue(name).pause()
    registry = CollectorRegistry()
    registry.register(Collector(app, most=2))
    found = samples(generate_latest(registry))
    assert [each.labels["queue"] for each in found if each.name == "rqlimit_queue_paused"] == names[:2]
    assert registry.get_sample_value("rqlimit_omitted", {"namespace": app.namespace, "kind": "queues"}) == 1
    with pytest.raises(rqlimit.ConfigurationError, match="most"):
        Collector(app, most=-1)


async def test_the_manuals_examples(app, monkeypatch):
    monkeypatch.setattr(rqlimit, "app", app)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        exec(example, names)
    assert names["registry"].get_sample_value("rqlimit_up", {"namespace": app.namespace}) == 1
    for role, status in (("staff", 200), ("guest", 403)):

        async def signed_in(scope, receive, send, role=role):
            await names["site"]({**scope, "auth": AuthCredentials([role])}, receive, send)

        assert (
            await client(signed_in, "https://shop.example").get("/admin/jobs/api/status")
        ).status_code == status


def test_the_command_serves_until_interrupted(start, namespace):
    command = start("dashboard", "--namespace", namespace, RQLIMIT_DASHBOARD_TOKEN=TOKEN)
    with httpx.Client(base_url=command.url, trust_env=False, timeout=30) as http:
        assert http.get("metrics").status_code == 401
        assert namespace in http.get("metrics", headers={"Authorization": f"Bearer {TOKEN}"}).text
    command.process.send_signal(signal.SIGINT)
    assert command.process.wait(30) == 0
    assert TOKEN not in command.output and "Traceback" not in command.output


def test_the_command_refuses_a_public_address_with_no_token_and_a_taken_port(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:  # So that neither can listen, whatever goes wrong.
        for host, remedy in (("0.0.0.0", "RQLIMIT_DASHBOARD_TOKEN"), ("127.0.0.1", "--port")):
            result = project.cli("dashboard", "--host", host, "--port", taken.getsockname()[1])
            assert (result.returncode, remedy in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize(
    ("library", "program", "extra"),
    [
        ("starlette", "main(['dashboard', '--port', '0'])", "dashboard"),
        ("watchfiles", "main(['dev', '--port', '0'])", "dashboard"),
        ("prometheus_client", "import rqlimit.metrics", "metrics"),
    ],
)
def test_a_missing_extra_names_its_install_command(library, program, extra, tmp_path):
    source = f"import sys; sys.modules[{library!r}] = None; from rqlimit.cli import main; {program}"
    result = subprocess.run([sys.executable, "-c", source], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert f'pip install ".[{extra}]"' in result.stderr
