"""Groups whose drivers and workers die, and groups that expire."""

import json
import signal

import pytest

from rqlimit import GroupClosed, GroupCounts
from tests.support.servers import wait_until

DRIVER = """
    seen = []
    with app.group(id={id!r}, concurrency=1, on_resolved=lambda job: seen.append(job.result())) as g:
        g.then(note.prepare("{name}-final"))
        for number in (1, 2, 2):
            g.enqueue(note, "{name}-work", number)
        g.enqueue(hold, "{name}", 3)
        g.enqueue(note, "{name}-work", 4)
        print(g.id, flush=True)
        {rest}
    print(seen)
"""


def start_driver(farm, program, name, *, named, rest=""):
    driver = program(DRIVER.format(id=name if named else None, name=name, rest=rest))
    group_id = driver.stdout.readline().strip()
    farm.wait_for(name)
    return driver, farm.t.app.group(id=group_id)


def is_sealed(t, redis_client, group_id):
    return json.loads(redis_client.hget(t.app.store.key("groups"), group_id)).get("sealed")


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGINT])
def test_a_rerun_replays_outcomes_and_repeats_no_work(farm, program, name, death):
    driver, look = start_driver(farm, program, name, named=True, rest="time.sleep(60)")
    driver.send_signal(death)
    driver.wait(30)
    assert look.counts() == GroupCounts(5, 2, 1, 3, 0, 0)
    farm.open(name)
    for _ in range(2):  # The second finds the group closed.
        again = program(DRIVER.format(id=name, name=name, rest=""))
        assert again.communicate(timeout=60) == (f"{name}\n[1, 2, 2, 3, 4]\n", "")
    assert [event["value"] for event in farm.events(f"{name}-work")] == [1, 2, 2, 4]
    assert len(farm.wait_for(f"{name}-final")) == 1


def test_then_runs_with_no_driver_alive(farm, t, program, name, redis_client):
    driver, look = start_driver(farm, program, name, named=True)
    wait_until(lambda: is_sealed(t, redis_client, name))
    driver.kill()
    driver.wait()
    assert farm.events(f"{name}-final") == []
    farm.open(name)
    assert [job.result() for job in look.as_completed()] == [1, 2, 2, 3, 4]
    assert len(farm.wait_for(f"{name}-final")) == 1


@pytest.mark.parametrize("rest", ["time.sleep(60)", ""], ids=["in the body", "while leaving"])
def test_ctrl_c_cancels_an_anonymous_group(farm, t, program, name, rest, redis_client):
    driver, look = start_driver(farm, program, name, named=False, rest=rest)
    wait_until(lambda: rest or is_sealed(t, redis_client, look.id))
    driver.send_signal(signal.SIGINT)
    assert driver.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")
    assert [job.status() for job in look.as_completed()].count("cancelled") == 2


def test_an_error_in_the_body_detaches_from_a_named_group(farm, t, name):
    with pytest.raises(ExceptionGroup) as raised, t.app.group(id=name) as g:
        job = g.enqueue(t.hold, name, "kept")
        raise OSError
    assert [type(error) for error in raised.value.exceptions] == [OSError]
    farm.open(name)
    assert job.result() == "kept"


async def test_looking_neither_creates_nor_closes_a_group(t, name, traces):
    look = t.app.group(id=name)
    for ask in (look.counts, lambda: list(look.errors()), lambda: list(look.as_completed())):
        with pytest.raises(GroupClosed, match="has no group"):
            ask()
    assert traces(name) == []
    async with t.app.group(id=name, on_rejected=id) as g:
        failed = await g.aenqueue(t.fail, 1)
        completed = look.as_completed()
        assert await anext(completed) == failed
        assert [error.job_id async for error in look.errors()] == [failed.id]
        assert (await look.acounts()).failed == 1
        later = await g.aenqueue(t.echo, 1)
    assert [job async for job in completed] == [later]


def test_status_shows_open_groups(farm, t, name):
    with t.app.group(id=name):
        assert name in farm.cli("status", "--json").stdout


def test_nothing_is_left_after_the_ttl(t, name, traces):
    with t.app.group(id=name, ttl=1, concurrency=2) as g:
        g.enqueue_many(t.echo.using(unique=number % 2 == 0).prepare(number) for number in range(10))
        assert traces(name)
    wait_until(lambda: not traces(name), "the group to go")


def test_a_group_is_kept_while_it_has_a_driver_or_pending_jobs(farm, t, name, traces):
    with pytest.raises(ExceptionGroup) as raised, t.app.group(id=name, ttl=1) as g:
        final = g.then(t.echo.prepare("end"))
        t.echo.using(delay=1.5).enqueue(1).result()
        g.enqueue(t.hold, name)
        raise OSError
    assert [type(error) for error in raised.value.exceptions] == [OSError]
    t.echo.using(delay=1.5).enqueue(1).result()
    assert g.counts().pending == 1
    farm.open(name)
    assert final.result() == "end"
    wait_until(lambda: not traces(name), "the group to go")


def test_a_group_that_redis_has_lost_is_not_taken_for_done(app, redis_client):
    with pytest.raises(GroupClosed, match="lost its data"), app.group():
        redis_client.delete(*redis_client.keys(app.store.prefix + "*"))


def test_a_forked_child_leaves_its_parents_group_and_map_alone(program, name):
    process = program("""
        import warnings; warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        results = echo.map(range(20), window=2)
        first = next(results)
        with app.group() as g:
            job = g.enqueue(echo.using(delay=0.2), "kept")
            if not (child := os.fork()):
                sys.exit()
            os.waitpid(child, 0)
            g.enqueue(echo, 1)
        print(job.result(), first + sum(results))
    """)
    assert process.communicate(timeout=60) == ("kept 190\n", "")


def test_a_job_that_has_lost_its_lease_cannot_add_children(project):
    t = project.tasks("""
        @task
        def child():
            record("child")

        @task
        def parent():
            record("began")
            wait_for(os.environ["LATCH"])
            try:
                current().group.enqueue(child)
            except LeaseLost:
                record("refused")
    """)
    options = ("--lease", "2s", "--on-disconnect", "continue")
    frozen = project.worker(*options, LATCH="frozen")
    with t.app.group() as g:
        g.enqueue(t.parent)
        project.wait_for("began")
        family = frozen.children(recursive=True)
        frozen.signal(signal.SIGSTOP)
        for process in family:
            process.suspend()
        project.worker(*options, LATCH="heir")
        project.wait_for("began", 2)
        project.open("frozen")
        for process in family:
            process.resume()
        project.wait_for("refused")
        project.open("heir")
    assert (g.counts().total, len(project.events("child"))) == (2, 1)
