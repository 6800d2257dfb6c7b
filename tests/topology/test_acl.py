"""The ACL in docs/deployment.md is enough, and has nothing that the code does not use."""

import re
from pathlib import Path

import pytest

import rqlimit

ROOT = Path(__file__).parents[2]
STORE = ROOT / "rqlimit" / "store"
NOT_FOR_A_DEPLOYED_SERVER = {"local_server.py", "memory.py"}
ONLY_WITH_URL_OPTIONS = {"auth", "client", "role", "select", "sentinel", "wait", "waitaof"}

TASKS = """
pace = Rate("pace", 100)

@task(limits=[pace.costing(2)], concurrency=1, retry=Retry(1, backoff=0.01))
def measure(text):
    current().progress(attempt=current().attempt)
    current().settle(pace, 1)
    if current().attempt == 1:
        raise ValueError
    return len(text)

@task(every="1s")
def tick():
    record("tick")

@task
def fail():
    raise ValueError
"""


def documented_rules():
    page = (ROOT / "docs" / "deployment.md").read_text()
    return (
        re.findall(r"ACL SETUSER rqlimit on '>PASSWORD'(.*?)```", page, re.DOTALL)[0]
        .translate(str.maketrans("", "", "'\\"))
        .split()
    )


def test_the_acl_lists_exactly_the_commands_in_the_source(own_server):
    commands = {name.decode() for name in own_server().client().command_list()}
    sources = [path for path in STORE.rglob("*") if path.suffix in (".py", ".lua")]
    text = "".join(path.read_text() for path in sources if path.name not in NOT_FOR_A_DEPLOYED_SERVER)
    used = {word.lower() for word in re.findall(r'"([A-Z]+)"', text)} & commands
    granted = {rule[1:].partition("|")[0] for rule in documented_rules() if rule[0] == "+"}
    assert granted == used - ONLY_WITH_URL_OPTIONS
    assert not used & {"config", "keys", "script"}


def test_a_user_with_that_acl_can_do_everything_in_its_own_namespace(own_server, project, monkeypatch):
    server = own_server(password="root")
    url = server.add_user("rqlimit", "s3cret", *documented_rules())
    monkeypatch.setenv("RQLIMIT_URL", url)
    monkeypatch.setenv("RQLIMIT_NAMESPACE", "default")
    tasks = project.tasks(TASKS)
    worker = project.worker().ready()

    with tasks.app.group(concurrency=2) as group:
        large = group.enqueue(tasks.measure, "x" * 10_000)
    assert (large.result(), list(large.updates())) == (10_000, [{"attempt": 1}, {"attempt": 2}])
    assert list(tasks.measure.map(["a", "bc"])) == [1, 2]
    with tasks.pace.acquire(timeout=30):
        tasks.pace.set(50)
    later, failed = tasks.fail.using(delay="1h", unique=True).enqueue(), tasks.fail.enqueue()
    with pytest.raises(rqlimit.TaskFailed):
        failed.result(30)
    assert later.why() and later.reprioritize(1) and later.cancel() and failed.purge()
    for command in (["status"], ["limit", "list"], ["job", "list", "--status", "succeeded"]):
        assert (run := project.cli(*command)).returncode == 0, run.stderr
    project.wait_for("tick")
    assert worker.stop() == 0
    assert server.client().acl_log() == []

    with pytest.raises(rqlimit.RedisRefused, match="ACL SETUSER"):
        rqlimit.App(url, namespace="other").job("x").status()
