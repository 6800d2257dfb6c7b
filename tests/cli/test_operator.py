"""The operator's commands, and the read model behind them."""

import dataclasses
import json
import re
import shlex
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

import rqlimit
from rqlimit._app import apps
from rqlimit._insight import model
from rqlimit.cli import main
from rqlimit.store import controls, tallies
from tests.support.servers import wait_until

DOCS = Path(__file__).parents[2] / "docs" / "operations.md"
TASKS = """
@task
async def add(a: int, b: int) -> int:
    return a + b

@task(retry=Retry(1, backoff=0.01))
async def fail(kind: str):
    raise {"value": ValueError, "key": KeyError}[kind]("[bold]no\\x1b[2J")

@task(limits=[Concurrency("slots", 1).by("key")])
async def hold(key: str):
    record("held")
    await await_for("go")

@task(limits=[Rate("calls", 1, per="1h")])
async def call():
    pass

@task(limits=[Rate("a-rate", 1, per="1h"), Concurrency("z-slots", 1)])
async def both():
    record("held")
    await await_for("go")
"""


@pytest.fixture
def tasks(project):
    return project.tasks(TASKS)


def cli(*arguments, code=0):
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


def report(*arguments):
    return json.loads(cli(*arguments, "--json"))


def kinds(job):
    return [reason.kind for reason in job.why().reasons]


def test_a_keyed_rate_shows_its_use_when_no_job_waits(project):
    tasks = project.tasks("""
        @task(limits=[Rate("calls", 10, per="1h", burst=10).by("key")])
        async def call(key: str):
            pass
    """)
    rqlimit.enqueue_many(map(tasks.call.prepare, "aaa"))
    assert project.worker("--burst").wait() == 0
    (limit,) = tasks.app.status().limits
    assert (limit.is_keyed, limit.used, limit.backlog) == (True, 3, 0)
    assert [(key.key, key.used) for key in limit.keys] == [("a", 3)]


def test_status_counts_a_queue_that_nobody_serves(tasks):
    tasks.add.enqueue(1, 2)
    tasks.add.using(delay="1h").enqueue(1, 2)
    late = tasks.add.using(delay=0.05).enqueue(1, 2)
    wait_until(lambda: late.status() == "queued")
    status = report("status")
    assert [(q["name"], q["scheduled"], q["queued"]) for q in status["queues"]] == [("default", 1, 2)]
    assert status["attention"][0]["check"] == "workers"
    assert late.id in {job.id for job in tasks.app.jobs(status="queued")}
    assert re.search(r"^default +1 +2 +0 +0 ", cli("status"), re.MULTILINE)


@pytest.mark.parametrize("key", ["a b'; echo $HOME", "--help", "[red]\x1b[2J\n"])
def test_why_names_the_holder_and_its_command_unblocks_the_job(project, tasks, key):
    first, second = tasks.hold.enqueue(key), tasks.hold.enqueue(key)
    project.worker()
    project.wait_for("held")
    (reason,) = second.why().reasons
    assert (reason.kind, reason.key, [job.id for job in reason.holders]) == ("limit-full", key, [first.id])
    assert kinds(first) == ["running"]
    assert "\x1b" not in cli("status") + cli("job", "list") + cli("job", "show", second.id)
    assert [each.severity for each in tasks.app.doctor() if each.check == "slots"] == ["ok"]
    suggested = cli("why", second.id).splitlines()[-1]
    subprocess.run(["bash", "-c", f"{shlex.quote(sys.executable)} -m {suggested}"], check=True)
    project.wait_for("held", 2)


@pytest.mark.parametrize("queue", ["mail", "tenant:7", "-a b"])
def test_the_suggested_worker_serves_the_jobs_queue(project, tasks, queue):
    job = tasks.add.using(queue=queue).enqueue(1, 2)
    suggested = job.why().command
    assert tasks.app.status().attention[0].command == suggested
    assert project.worker(*shlex.split(suggested)[2:], "--burst").wait() == 0
    assert job.status() == "succeeded"


def test_why_estimates_a_start_under_a_rate_and_tells_of_pauses(project, tasks):
    jobs = [tasks.call.enqueue() for _ in range(4)]
    assert kinds(jobs[3]) == ["no-worker", "no-size"]
    project.worker()
    jobs[0].result(30)
    why = jobs[3].why()
    assert why.ahead == 2
    assert abs(why.estimated_start - datetime.now(UTC) - timedelta(hours=3)) < timedelta(minutes=2)
    cli("limit", "pause", "calls")
    cli("queue", "pause", "default")
    assert (kinds(jobs[3]), jobs[3].why().estimated_start) == (["limit-paused", "queue-paused", "rate"], None)
    cli("limit", "resume", "calls")
    cli("queue", "resume", "default")
    assert kinds(jobs[3]) == ["rate"]
    stray = tasks.app.task(name="new")(lambda: None).enqueue()
    wait_until(lambda: "unknown-task" in kinds(stray), "the worker to hand the job back")
    cli("limit", "set", "calls", 10**9)
    jobs[3].result(30)
    cli("limit", "reset", "calls")
    assert report("limit", "list", "calls")[0]["size"] == 1
    assert "Did you mean 'calls'" in cli("limit", "pause", "cals")


def test_why_gives_no_estimate_while_a_slot_is_taken(project, tasks):
    _, second = tasks.both.enqueue(), tasks.both.enqueue()
    project.worker()
    project.wait_for("held")
    assert (kinds(second), second.why().estimated_start) == (["limit-full", "rate"], None)
    assert second.why().command.startswith("rqlimit limit set z-slots 2")


def test_failures_are_counted_grouped_shown_retried_and_purged(project, tasks):
    failed = [tasks.fail.enqueue(kind) for kind in ["value"] * 3 + ["key"]]
    rqlimit.enqueue_many(tasks.add.prepare(i, i) for i in range(500))
    assert project.worker("--burst").wait() == 0
    wait_until(lambda: tasks.app.status().queues[0].activity.totals["failed"] == 4)
    activity = tasks.app.status().queues[0].activity
    assert activity.totals == {"succeeded": 500, "failed": 4, "retried": 4, "deferred": 0}
    assert 0 < activity.run_p50 <= activity.run_p99
    assert [(g["error_type"], g["count"]) for g in report("job", "failures")] == [
        ("ValueError", 3),
        ("KeyError", 1),
    ]
    assert len(tasks.app.jobs(status="succeeded", count=None)) == 500
    shown = cli("job", "show", failed[0].id)
    assert shown.count("ValueError: [bold]no\\x1b[2J") == 2
    assert cli("job", "retry", "--error", "KeyError") == "Retried 1 job.\n"
    assert "would purge 3 jobs" in cli("job", "purge", "--all", code=1)
    assert "has not failed" in cli("job", "purge", failed[3].id, "--yes", code=1)
    assert cli("job", "purge", "--all", "--yes") == "Purged 3 jobs.\n"
    assert [job.id for job in tasks.app.jobs()] == [failed[3].id]


async def test_listing_gives_each_job_once_across_lanes_and_ties(tasks):
    app, later = tasks.app, datetime.now(UTC) + timedelta(days=1)
    calls = [tasks.hold.prepare(f"k{i % 300}") for i in range(600)]
    calls += [tasks.add.using(at=later).prepare(i, i) for i in range(600)]
    ids = [job.id for job in await rqlimit.aenqueue_many(calls)]
    listed = [job.id for job in await app.ajobs(count=None)]
    assert sorted(listed) == sorted(ids)
    page = await app.ajobs(count=10, offset=895)
    assert ([job.id for job in page], page.has_more) == (ids[895:905], True)
    assert [job.id for job in await app.ajobs(limit="slots", key="k29")] == [ids[29], ids[329]]
    assert await app.acancel_jobs(limit="slots", key="k29") == 2
    assert await app.queue("default").apurge() == 1198
    assert not await app.ajobs()


async def test_the_bulk_commands_and_the_doctor_work_from_python(project):
    tasks = project.tasks("""
        @task
        def fail(number):
            raise (KeyError if number else ValueError)()
    """)
    app = tasks.app
    first, *_ = [tasks.fail.enqueue(number) for number in range(3)]
    assert project.worker("--burst").wait() == 0
    assert app.retry_jobs(error="ValueError") == 1
    assert app.cancel_jobs(reason="enough", status="queued") == 1
    assert first.status() == "cancelled"
    awaited, blocking = await app.adoctor(), app.doctor()
    assert [each.check for each in awaited] == [each.check for each in blocking]
    assert {each.check for each in awaited if each not in blocking} <= {"latency"}  # It is measured anew.
    assert (app.purge_jobs(error="ValueError"), await app.apurge_jobs(error="KeyError")) == (0, 2)
    assert not app.jobs()


@pytest.mark.parametrize("key", ["", "a#b", "*[", "x" * 300, "é" * 300, "a#" + "b" * 300], ids=range(6))
def test_a_key_finds_its_own_jobs_whole_or_as_it_is_shown(tasks, key):
    job, _ = tasks.hold.enqueue(key), tasks.hold.enqueue(f"{key}!")
    for given in (key, job.info().limits[0].key):
        assert [each.id for each in tasks.app.jobs(limit="slots", key=given)] == [job.id]


def test_destroying_needs_a_choice_and_consent(tasks):
    kept, job = tasks.add.using(queue="other").enqueue(1, 2), tasks.add.enqueue(1, 2)
    cli("job", "cancel", code=2)
    cli("job", "priority", job.id, -5)
    cli("queue", "set", "default", "--concurrency", 3, "--aging", "1m")
    cli("queue", "set", "default", "--aging", "OFF")
    queue = tasks.app.status().queues[0]
    assert (queue.concurrency, queue.aging, job.info().priority) == (3, None, -5)
    assert "1 waiting job" in cli("queue", "purge", "default", code=1)
    assert job.status() == "queued"
    assert "A queue's name" in cli("queue", "purge", "", "--yes", code=1)
    cli("queue", "purge", "default", "--yes")
    assert (job.status(), kept.status()) == ("cancelled", "queued")


def test_status_shows_the_oldest_groups_and_counts_the_rest(tasks, monkeypatch):
    monkeypatch.setattr("rqlimit._insight.status._GROUPS_SHOWN", 1)
    with tasks.app.group(id="older"), tasks.app.group(id="recent"):
        assert re.search(r"\n\nGROUP .*\nolder .*\nand 1 newer group\n$", cli("status"))


@pytest.mark.parametrize(
    ("value", "in_json"),
    [(2**20_000, "0x1" + "0" * 5000), (timedelta(minutes=1), 60), (b"\xff", "/w=="), (float("inf"), "inf")],
    ids=["huge", "timedelta", "bytes", "infinite"],
)
def test_a_job_is_shown_whatever_its_values(app, value, in_json):
    job = app.task(lambda items: None, name="keep").enqueue([value])
    assert "arguments" in cli("job", "show", job.id, "--namespace", app.namespace)
    assert report("job", "show", job.id, "--namespace", app.namespace)["args"] == [[in_json]]


def test_an_empty_list_says_so(tasks):
    assert cli("job", "list") == "No jobs match.\n"
    assert "--count" in cli("job", "list", "--limit", 10)
    assert cli("job", "failures") == "No job has failed.\n"
    assert cli("limit", "list") == "There are no limits.\n"


@pytest.mark.parametrize(("options", "mark"), [((), "Namespace "), (("--json",), '{"namespace"')])
def test_a_watch_in_a_pipe_repeats_until_interrupted(tasks, monkeypatch, options, mark):
    clock = mock.Mock(**{"sleep.side_effect": [None, KeyboardInterrupt]})
    monkeypatch.setattr("rqlimit.cli.reports.time", clock)
    assert cli("status", "--watch", *options).count(mark) == 2


def test_enqueue_takes_all_lines_or_none(project, tasks):
    def enqueue(lines, *options):
        return project.cli("enqueue", "add", "-m", tasks.__name__, "--from", "-", *options, input=lines)

    bad = enqueue('[1, 2]\n\n{"a": 1, "c": 2}\n{oops\n')
    assert (bad.returncode, re.findall(r"Line (\d)", bad.stderr)) == (1, ["3", "4"])
    assert not tasks.app.jobs()
    project.worker()
    good = enqueue('\ufeff[1, 2]\r\n\r\n {"a": 3, "b": 4}', "--wait")
    assert (good.returncode, good.stdout) == (0, "3\n7\n")
    failing = project.cli("enqueue", f"{tasks.__name__}.fail", "kind=key", "--wait", "--json")
    assert failing.returncode == 1
    assert "KeyError" in json.loads(failing.stdout)["error"]


def test_doctor_finds_eviction_and_a_leaked_slot(own_server):
    server = own_server("--maxmemory", "50mb", "--maxmemory-policy", "allkeys-lru")
    store = rqlimit.App(server.url).store
    store.run(controls.declare(store, {"slots": controls.Declaration(2)}))
    with server.client() as client:
        client.hset(store.key("counts"), "used slots", 1_000_000)
    found = json.loads(cli("doctor", "--json", "--url", server.url, code=1))
    assert {each["check"] for each in found if each["severity"] == "error"} == {"eviction", "slots"}


def test_statistics_sent_twice_count_once_and_expire(app, redis_client):
    figures = tallies.Figures()
    figures.endings["succeeded"] = 3
    for number in (1, 1, 2):
        app.store.run(tallies.add(app.store, "worker", number, {("q", "t"): figures}))
    assert app.status().tasks[0].activity.succeeded == 6
    assert min(map(redis_client.pttl, redis_client.keys(app.store.key("stats:*")))) > 0


def test_help_imports_nothing_heavy():
    code = "import sys, rqlimit.cli; print(*{'redis', 'rich', 'msgspec', 'asyncio'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_the_docs_example_runs_and_every_field_is_documented(project):
    text, scope = DOCS.read_text(), {"__name__": "example"}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], scope)
    apps.discard(scope["app"])
    classes = filter(dataclasses.is_dataclass, vars(model).values())
    fields = {
        field.name
        for each in classes
        if each.__module__ == model.__name__
        for field in dataclasses.fields(each)
    }
    assert {name for name in fields if f"`{name}`" not in text} == set()
