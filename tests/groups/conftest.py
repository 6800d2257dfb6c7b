"""Most tests here share one set of tasks, and real workers that last for the module."""

import os
import subprocess
import sys
import textwrap
import uuid

import pytest

from rqlimit._app import apps
from tests.support.workers import Project

TASKS = """
def span(name, seconds):
    began = time.monotonic()
    time.sleep(seconds)
    record(name, began=began)

@task
def echo(value):
    return value

@task
def add(a, b):
    return a + b

@task
def note(event, value=None):
    record(event, value=value)
    return value

@task
def fail(message):
    raise KeyError(message)

@task
def invert(number):
    return 1 / number

@task
def busy(event, seconds=0.03):
    span(event, seconds)

@task
async def hold(latch, value=None):
    record(latch, value=value)
    await await_for(latch)
    return value
"""


@pytest.fixture(scope="module")
def farm(request, tmp_path_factory, redis_url):
    """A project with TASKS and the module's own, as `farm.t`, served by a worker for each of its WORKERS."""
    with pytest.MonkeyPatch.context() as patch:
        project = Project(tmp_path_factory.mktemp("farm"))
        patch.setenv("RQLIMIT_URL", redis_url)
        patch.setenv("RQLIMIT_NAMESPACE", f"test-{uuid.uuid4().hex[:12]}")
        patch.syspath_prepend(project.folder)
        project.t = project.tasks(TASKS + textwrap.dedent(getattr(request.module, "TASKS", "")))
        project.environment = dict(os.environ)
        project.t.app.configure(redis_url, namespace=os.environ["RQLIMIT_NAMESPACE"])
        try:
            for arguments in getattr(request.module, "WORKERS", [()]):
                project.worker(*arguments)
            for worker in project.workers:
                worker.ready()
            yield project
        finally:
            for worker in project.workers:
                worker.kill()
                print(worker.output[-5000:])
            apps.discard(sys.modules.pop(project.t.__name__).app)


@pytest.fixture
def t(farm):
    return farm.t


@pytest.fixture
def name():
    """For an event, a latch or a group that no other test has."""
    return f"n{uuid.uuid4().hex[:10]}"


@pytest.fixture
def program(farm):
    """Start a strict Python process that has the tasks, and runs some source."""
    started = []

    def start(source):
        source = f"from {farm.t.__name__} import *\n{textwrap.dedent(source)}"
        # A shell that runs the suite in the background leaves SIGINT ignored.
        source = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{source}"
        command = [sys.executable, "-X", "dev", "-W", "error", "-c", source]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=farm.folder, env=farm.environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def traces(t, redis_client):
    """The keys, fields and members in the namespace that mention some text."""

    def find(text):
        found = []
        for key in redis_client.scan_iter(t.app.store.prefix + "*", count=1000):
            read = {b"hash": redis_client.hkeys, b"set": redis_client.smembers}.get(redis_client.type(key))
            is_sorted = redis_client.type(key) == b"zset"
            names = read(key) if read else redis_client.zrange(key, 0, -1) if is_sorted else []
            found += [(key, each) for each in (key, *names) if text.encode() in each]
        return found

    return find
