"""`rqlimit worker`: starting, choosing jobs, logging, and answering probes."""

import contextlib
import http.client
import os
import pty
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import rqlimit
from rqlimit.cli import main
from rqlimit.cli.worker import worker as worker_command
from rqlimit.runtime.discovery import module_names
from rqlimit.store.local_server import free_port
from tests.support.servers import wait_until
from tests.support.workers import peak

MANUAL = (Path(__file__).parents[2] / "docs/workers.md").read_text()
ONE_TASK = "from rqlimit import *\n@task\ndef job(): ...\n"
TWO_APPS = ONE_TASK + "other = App()\nother.task(job.__wrapped__, name='second')\n"


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("", ["absent"], "There is no module 'absent'"),
        ("\nimport absent", ["jobs.py"], "jobs.py:2: ModuleNotFoundError: No module named 'absent'"),
        ("import os; os._exit(3)", ["jobs"], "died while starting (exit status 3)"),
        ("", ["jobs"], "There is no task in jobs"),
        (TWO_APPS, ["jobs"], "Name the one to serve, as MODULE:NAME"),
        (ONE_TASK + "app.on_start(lambda: 1 / 0)", ["jobs", "--processes", 2], "ZeroDivisionError"),
        (ONE_TASK, ["jobs", "--url", "redis://:secret@127.0.0.1:{port}"], "is unavailable"),
    ],
    ids=["no module", "import fails", "import exits", "no task", "two apps", "hook fails", "no redis"],
)
def test_a_worker_that_cannot_start_says_why_in_one_line(project, source, arguments, message):
    (project.folder / "jobs.py").write_text(source)
    result = project.cli("worker", *(str(each).format(port=free_port()) for each in arguments))
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert message in line
    assert "secret" not in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "No task module is named"),
        (["../jobs.py"], "Run this from the project's folder"),
        (["jobs", "--concurrency", "0"], "concurrency"),
        (["jobs", "--processes", "11"], "more than --concurrency 10"),
        (["jobs", "--lease", "999ms"], "must be between 1s"),
        (["jobs", "-q", "a", "-q", "a:2"], "named twice"),
        (["jobs", "-q", "a:0"], "a's weight"),
        (["jobs", "--max-memory", "512"], "such as 512MB"),
    ],
)
def test_bad_options_are_refused(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rqlimit.runtime.logs.configure", lambda level: None)
    result = CliRunner().invoke(main, ["worker", *arguments])
    assert result.exit_code != 0
    assert message in result.stderr


def test_modules_come_from_arguments_then_the_environment_then_pyproject(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_bytes(b'\xef\xbb\xbf\r\n[tool.rqlimit]\r\ntasks = [" a.b ", "c"]\r\n')
    monkeypatch.setenv("RQLIMIT_TASKS", " , ")
    assert module_names([]) == ["a.b", "c"]
    monkeypatch.setenv("RQLIMIT_TASKS", "d, e f")
    assert module_names([]) == ["d", "e", "f"]
    paths = ["./a/b.py", "a/", "a/__init__.py", f"{Path.cwd()}/c.py:app"]
    assert module_names(paths) == ["a.b", "a", "a", "c:app"]

    monkeypatch.delenv("RQLIMIT_TASKS")
    for text, message in [
        ("tool = 5", "No task module"),
        ("tool.rqlimit.tasks = [1]", "a list"),
        ("[", "TOML"),
    ]:
        Path("pyproject.toml").write_text(text)
        with pytest.raises(rqlimit.ConfigurationError, match=message):
            module_names([])


@pytest.mark.parametrize(("lease", "is_loaded"), [("60s", False), ("5s", True)])
def test_the_driver_for_tls_is_loaded_ahead_only_to_spare_a_short_lease(project, lease, is_loaded):
    project.tasks("@task\ndef job(): ...")
    worker = project.worker("--burst", "--lease", lease, PYTHONPROFILEIMPORTTIME="1")
    assert worker.wait() == 0
    assert ("redis.connection" in worker.output) == is_loaded


def test_a_child_that_cannot_start_again_is_tried_ever_less_often(project):
    tasks = project.tasks("""
        if is_open("broken"):
            record("import")
            if is_open("failed once"):  # This time it gets as far as waiting for jobs.
                app.on_ready(lambda: asyncio.get_running_loop().call_soon(os._exit, 1))
            else:
                (HERE / "failed once.latch").touch()
                os._exit(1)

        @task
        def job(): ...
    """)
    worker = project.worker("--max-jobs", 1).ready()
    project.open("broken")
    tasks.job.enqueue().result(30)
    first, second = project.wait_for("import", 2)[:2]
    assert second["at"] - first["at"] >= 0.5
    assert worker.wait_for_log("worker process could not start", 2)["next_try_seconds"] == 1
    (project.folder / "broken.latch").unlink()
    assert tasks.job.enqueue().result(30) is None


def test_processes_share_the_slots_and_the_limits(project):
    tasks = project.tasks("""
        @task
        def occupy():
            record("occupy")
            wait_for("go")

        @task(concurrency=3, rate="100/s")
        async def limited():
            start = time.monotonic()
            await asyncio.sleep(0.05)
            record("limited", start=start)
    """)
    occupying = [tasks.occupy.enqueue() for _ in range(8)]
    rqlimit.enqueue_many(tasks.limited.prepare() for _ in range(30))
    later = tasks.occupy.using(delay="1h").enqueue()
    worker = project.worker("--processes", 3, "--concurrency", 7, "--cluster-concurrency", 9, "--burst")
    pids = [event["pid"] for event in project.wait_for("occupy", 7)]
    assert sorted(pids.count(pid) for pid in set(pids)) == [2, 2, 3]
    assert occupying[-1].status() == "queued"

    project.open("go")
    assert worker.wait() == 0
    spans = [(event["start"], event["at"]) for event in project.events("limited")]
    assert (len(spans), peak(spans)) == (30, 3)
    assert later.status() == "scheduled"
    assert worker.logs()[0].items() >= {"concurrency": 7, "cluster_concurrency": 9}.items()


@pytest.mark.parametrize(("queues", "fewest", "most"), [(("a", "b"), 400, 400), (("a:3", "b"), 250, 350)])
def test_queues_are_served_in_order_or_by_weight(project, queues, fewest, most):
    tasks = project.tasks("""
        @task
        async def note(queue):
            record(queue)
    """)
    rqlimit.enqueue_many(tasks.note.using(queue=name).prepare(name) for name in "cba" for _ in range(400))
    assert project.worker("--burst", *(f"--queue={queue}" for queue in queues)).wait() == 0
    order = [event["event"] for event in project.events()]
    assert fewest <= order[:400].count("a") <= most  # Weighted, 300 is expected, and 50 is six deviations.
    assert sorted(order) == ["a"] * 400 + ["b"] * 400


LOGGING_TASKS = """
    import contextvars, logging, structlog
    mark = contextvars.ContextVar("mark", default=None)

    def speak(text):
        structlog.get_logger().info("structured", text=text)
        logging.getLogger("library").warning("classic %s", text)
        seen = mark.get()
        mark.set(text)
        structlog.contextvars.bind_contextvars(leak=text)
        return seen

    threaded = task(speak, name="threaded")
    isolated = task(speak, name="isolated", executor="process")

    @task
    async def at_once(text):
        return speak(text)

    @task
    async def awaiting(text):
        await asyncio.sleep(0)
        return speak(text)

    @task
    def fail(text):
        raise ValueError(text)
"""


def test_logs_are_json_with_job_ids_and_no_context_leaks_between_jobs(project):
    tasks = project.tasks(LOGGING_TASKS)
    kinds = (tasks.threaded, tasks.isolated, tasks.at_once, tasks.awaiting)
    jobs = {text: kind.enqueue(text) for kind in kinds for text in (f"{kind}\n1", f"{kind}\n2", f"{kind}\n3")}
    failing = tasks.fail.enqueue("broken")
    worker = project.worker("--burst", "--concurrency", 2)
    assert worker.wait() == 0

    assert [job.result(30) for job in jobs.values()] == [None] * len(jobs)
    assert len(worker.logs()) == len(worker.output.splitlines()) == 2 * len(jobs) + 3
    assert {line["text"]: line["job_id"] for line in worker.logs("structured")} == {
        text: job.id for text, job in jobs.items()
    }
    assert all(worker.logs(f"classic {text}")[0]["job_id"] == job.id for text, job in jobs.items())
    assert not any("leak" in line for line in worker.logs())
    (line,) = worker.logs("job failed")
    assert (line["job_id"], line["level"]) == (failing.id, "error")
    assert "raise ValueError(text)" in line["exception"]


def test_logs_on_a_terminal_are_readable_and_cannot_be_forged(project):
    tasks = project.tasks(LOGGING_TASKS)
    job = tasks.threaded.enqueue("\x1b[2J\nforged")
    tasks.fail.enqueue("\x1b[2J\nforged")
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "rqlimit", "worker", tasks.__name__, "--burst", "--log-level", "DEBUG"]
    output = b""
    with subprocess.Popen(command, cwd=project.folder, stderr=terminal), open(screen, "rb", 0) as lines:
        os.close(terminal)
        with contextlib.suppress(OSError):  # How Linux says that the other side has closed.
            while data := lines.read(4096):
                output += data

    assert b"\x1b[2J" not in output
    text = re.sub(r"\x1b\[\d*m", "", output.decode())
    assert re.search(rf"^\d\d:\d\d:\d\d \[debug *\] job succeeded .*job_id={job.id}", text, re.MULTILINE)
    assert not re.search("^forged", text, re.MULTILINE)


def probe(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        try:
            connection.request("GET", path)
        except ConnectionRefusedError:
            return None
        return connection.getresponse().status


def test_health_checks_follow_start_up_an_outage_and_the_drain(project, proxy):
    tasks = project.tasks("""
        @app.on_start
        def on_start():
            wait_for("start")

        @task
        async def block():
            record("block")
            wait_for("end")
    """)
    port = free_port()
    worker = project.worker("--health-port", port, "--lease", "2s", "--url", proxy.url)

    def wait_for(live, ready):
        wait_until(lambda: (probe(port, "/live"), probe(port, "/ready?x")) == (live, ready), (live, ready))

    wait_for(200, 503)
    rival = project.worker("--health-port", port)
    assert rival.wait() == 1
    assert "Change --health-port" in rival.output
    project.open("start")
    wait_for(200, 200)
    assert probe(port, "/") == 404
    for rubbish in (b"", b"\xff\r\n\r\n", b"x" * 100_000):
        with socket.create_connection(("127.0.0.1", port)) as client, contextlib.suppress(OSError):
            client.sendall(rubbish)

    proxy.partition()
    wait_for(200, 503)
    proxy.heal()
    wait_for(200, 200)

    tasks.block.enqueue()
    project.wait_for("block")
    worker.signal()
    wait_for(200, 503)
    with socket.create_connection(("127.0.0.1", port)):  # A silent client must not hold up the exit.
        project.open("end")
        assert worker.wait() == 0
    assert "Traceback" not in worker.output


def test_the_manual_has_every_option_and_its_examples_run(project):
    assert [each.opts[0] for each in worker_command.params[1:] if f"`{each.opts[0]}" not in MANUAL] == []
    examples = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL))
    # The examples' own tasks need a worker, which finds each as it is defined.
    (project.folder / "examples.py").write_text(
        "import threading, rqlimit\nworker = rqlimit.Worker()\n"
        "thread = threading.Thread(target=worker.run, daemon=True)\nthread.start()\n"
        f"{examples}\nworker.stop()\nthread.join()\n"
    )
    result = subprocess.run(
        [sys.executable, "examples.py"], cwd=project.folder, capture_output=True, timeout=60
    )
    assert result.returncode == 0, result.stderr.decode()
