import os
import signal
import socketserver
import subprocess
import sys
import threading

import httpx
import psutil
import pytest

from rqlimit import App
from rqlimit.store.local_server import free_port
from tests.support.servers import wait_until

TASKS = """\
from rqlimit import task

@task(queue="mail")
def answer():
    return {}
"""

# Every process of the test gets another default URL, or dies: none may reach a developer's own Redis.
OTHER_DEFAULT = """\
import os
try:
    import rqlimit._app
    rqlimit._app.DEFAULT_URL = {url!r}
    assert rqlimit._app.App().url == {url!r}
except BaseException:
    os._exit(70)
"""


@pytest.fixture
def tasks(tmp_path):
    path = tmp_path / "chores.py"
    path.write_text(TASKS.format(1))
    return path


@pytest.fixture
def unconfigured(tmp_path_factory, needs_server_binary):
    """The environment of a machine with no settings, whose default server is on this port."""

    def environment(port):
        folder = tmp_path_factory.mktemp("site")
        (folder / "sitecustomize.py").write_text(OTHER_DEFAULT.format(url=f"redis://localhost:{port}/0"))
        return {"RQLIMIT_URL": "", "PYTHONPATH": str(folder)}

    return environment


def produce(tasks, expression, **environment):
    program = [sys.executable, "-B", "-c", f"from chores import answer; print({expression})"]
    return subprocess.check_output(program, cwd=tasks.parent, env=os.environ | environment, text=True).strip()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_reloads_and_survives_a_syntax_error(start, tasks, namespace):
    def answer():
        return produce(tasks, "answer.enqueue().result(60)", RQLIMIT_NAMESPACE=namespace)

    dev = start("dev", "chores", "--namespace", namespace, PYTHONDONTWRITEBYTECODE="")
    assert answer() == "1"

    before = tasks.stat()
    tasks.write_text(TASKS.format(2))
    os.utime(tasks, ns=(before.st_atime_ns, before.st_mtime_ns))  # As an edit within the same second
    dev.wait_for("worker started", 2)
    assert answer() == "2"

    tasks.write_text(TASKS.format("("))
    dev.wait_for(r"SyntaxError.*chores\.py, line 5")
    assert httpx.get(f"{dev.url}api/status", trust_env=False).json()["namespace"] == namespace

    tasks.write_text(TASKS.format(3))
    assert answer() == "3"
    assert not (tasks.parent / ".rqlimit").exists()

    family = dev.process.children(recursive=True)
    dev.process.send_signal(signal.SIGINT)
    assert dev.process.wait(30) == 0
    assert family and all(map(has_ended, family))
    assert "Traceback" not in dev.output


def test_under_nohup_it_outlives_its_terminal(start, tasks, namespace):
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        dev = start("dev", "chores", "--namespace", namespace)
    finally:
        signal.signal(signal.SIGHUP, usual)
    dev.wait_for("worker started")
    dev.process.send_signal(signal.SIGHUP)
    assert produce(tasks, "answer.enqueue().result(30)", RQLIMIT_NAMESPACE=namespace) == "1"
    assert "draining" not in dev.output


def test_a_producer_finds_the_local_server_and_its_data_outlives_a_kill(start, tasks, unconfigured):
    port = free_port()
    environment = unconfigured(port)
    dev = start("dev", "chores", **environment)
    dev.wait_for("worker started")
    job_id = produce(tasks, "answer.using(delay='1h').enqueue().id", **environment)

    family = dev.process.children(recursive=True)
    dev.kill()
    wait_until(lambda: all(map(has_ended, family)), "its processes to end")

    start("dev", "chores", **environment).wait_for("local server started")
    assert App(f"redis://127.0.0.1:{port}").job(job_id).status() == "scheduled"
    assert (tasks.parent / ".rqlimit/.gitignore").read_text() == "*\n"


def test_a_running_server_is_used(start, tasks, unconfigured, own_server):
    port = own_server().port
    dev = start("dev", "chores", **unconfigured(port))
    assert f"localhost:{port}" in dev.wait_for(".*worker started.*")
    assert not (tasks.parent / ".rqlimit").exists()


def test_it_says_what_to_export_when_another_program_has_the_port(start, tasks, unconfigured):
    class Web(socketserver.BaseRequestHandler):
        def handle(self):
            while self.request.recv(65536):
                self.request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Web) as squatter:
        threading.Thread(target=squatter.handle_request, daemon=True).start()
        dev = start("dev", "chores", **unconfigured(squatter.server_address[1]))
        url = dev.wait_for(r"export RQLIMIT_URL=(redis://[\d.:/]+)")
        dev.wait_for("worker started")
        assert produce(tasks, "answer.enqueue().result(60)", RQLIMIT_URL=url) == "1"


def test_it_starts_on_broken_code_and_follows_the_app_that_the_code_makes(start, tasks, own_server):
    server = own_server()
    tasks.write_text("raise SystemExit('not yet')")
    dev = start("dev", "chores")
    dev.wait_for("not yet")

    tasks.write_text(
        f"import rqlimit; rqlimit.app.configure({server.url!r}, namespace='own')\n{TASKS.format(4)}"
    )
    assert produce(tasks, "answer.enqueue().result(60)") == "4"
    status = httpx.get(f"{dev.url}api/status", trust_env=False).json()
    assert (status["namespace"], len(status["workers"])) == ("own", 1)
