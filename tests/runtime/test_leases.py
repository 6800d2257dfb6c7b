"""Keeping a lease, and losing one."""

import os
import sys

import psutil
import pytest

from tests.support.servers import wait_until
from tests.support.watching import HOLD_THE_GIL, frozen, is_running, wait_until_gone

LEASE = ("--lease", "2s")
HOLDERS = """
    def hold(name):
        record(name, token=current().fencing_token)
        wait_for(f"end {os.getpid()}")  # It never looks at `cancelled`.
        return [os.getpid(), current().attempt]

    stubborn = task(hold, name="stubborn", concurrency=1, timeout="1h")
    unlimited = task(hold, name="unlimited")

    @task(concurrency=1)
    async def polite():
        record("polite", step="start")
        try:
            await await_for(f"end {os.getpid()}")
        finally:
            record("polite", step="end")
        return current().attempt
"""


def test_blocking_the_loop_or_the_interpreter_for_three_leases_keeps_the_lease(project):
    tasks = project.tasks(
        HOLD_THE_GIL
        + """
@task(concurrency=1, queue="loop")
async def block_the_loop():
    record("loop")
    time.sleep(6)
    await asyncio.sleep(0.3)

@task(concurrency=1, queue="gil")
def block_the_interpreter():
    record("gil")
    hold_the_gil(6)
    time.sleep(0.3)
    return current().cancelled

@task(queue="gil")
def delayed():
    record("delayed")
"""
    )
    workers = [project.worker("--queue", queue, *LEASE) for queue in ("loop", "gil")]
    jobs = [tasks.block_the_loop.enqueue(), tasks.block_the_interpreter.enqueue()]
    jobs.append(tasks.delayed.using(delay=20).enqueue())  # Ten leases.

    assert [job.result(40) for job in jobs] == [None, False, None]
    assert sorted(event["event"] for event in project.events()) == ["delayed", "gil", "loop"]
    assert [line["event"] for worker in workers for line in worker.logs()] == ["worker started"] * 2


def test_a_supervisor_that_loads_slowly_does_not_spend_its_first_lease_on_that(project):
    (project.folder / "sitecustomize.py").write_text(
        "import sys, time\n"
        "sys.addaudithook(lambda event, values: event == 'import' and values[0] == 'redis.client' and time.sleep(1.5))"
    )
    tasks = project.tasks("""
        @task(concurrency=1)
        async def work():
            record("start")
            await asyncio.sleep(1.6)
    """)
    job = tasks.work.enqueue()
    project.worker(*LEASE, PYTHONPATH=os.pathsep.join([str(project.folder), *sys.path]))
    job.result(30)
    assert len(project.events("start")) == 1


def test_a_lost_machines_jobs_run_again_whatever_their_timeout(project):
    tasks = project.tasks(HOLDERS)
    job, lost = tasks.stubborn.enqueue("held"), project.worker(*LEASE)
    project.wait_for("held")
    project.worker(*LEASE).ready()
    lost.kill()

    first, second = project.wait_for("held", 2)
    project.open(f"end {second['pid']}")
    assert job.result(30) == [second["pid"], 1]
    assert second["token"] > first["token"]


@pytest.mark.parametrize("fault", ["partition", "frozen supervisor"])
def test_jobs_that_hold_slots_stop_before_another_worker_gets_them(project, proxy, fault):
    tasks = project.tasks(HOLDERS)
    stubborn, polite = tasks.stubborn.enqueue("held"), tasks.polite.enqueue()
    worker = project.worker(*LEASE, "--url", proxy.url)
    child = project.wait_for("held")[0]["pid"]
    project.wait_for("polite")
    rescuer = project.worker(*LEASE).ready()

    with frozen(worker.process) if fault == "frozen supervisor" else frozen():
        if fault == "partition":
            proxy.partition()
        second = project.wait_for("held", 2)[1]
        assert not is_running(child)
        assert [event["step"] for event in project.wait_for("polite", 3)] == ["start", "end", "start"]
    proxy.heal()

    project.open(f"end {second['pid']}")
    assert (stubborn.result(30), polite.result(30)) == ([second["pid"], 1], 1)
    assert rescuer.stop() == 0
    tasks.unlimited.enqueue("recovered")
    assert project.wait_for("recovered")[0]["pid"] in [each.pid for each in worker.children()]


@pytest.mark.parametrize("fault", ["partition", "frozen supervisor"])
def test_a_scheduled_job_stops_before_it_runs_again_elsewhere(project, proxy, fault):
    project.tasks("""
        @task(every="100ms")
        async def sweep():
            record("sweep", step="start")
            try:
                await await_for("end")
            finally:
                record("sweep", step="end")
    """)
    worker = project.worker(*LEASE, "--url", proxy.url)
    project.wait_for("sweep")
    project.worker(*LEASE).ready()

    with frozen(worker.process) if fault == "frozen supervisor" else frozen():
        if fault == "partition":
            proxy.partition()
        steps = [event["step"] for event in project.wait_for("sweep", 2)]
    proxy.heal()
    project.open("end")
    assert steps[:2] == ["start", "end"]


def test_on_disconnect_continue_runs_on_and_its_late_result_changes_nothing(project, proxy):
    tasks = project.tasks(HOLDERS)
    job = tasks.stubborn.enqueue("held")
    project.worker(*LEASE, "--on-disconnect", "continue", "--url", proxy.url)
    project.wait_for("held")
    project.worker(*LEASE).ready()
    proxy.partition()

    first, second = project.wait_for("held", 2)
    assert is_running(first["pid"])
    project.open(f"end {first['pid']}")
    proxy.heal()
    wait_until_gone(first["pid"])
    assert job.status() == "running"
    project.open(f"end {second['pid']}")
    assert job.result(30) == [second["pid"], 1]


def test_a_child_that_wakes_without_its_lease_ends_its_jobs_by_itself(project):
    tasks = project.tasks(HOLDERS)
    tasks.stubborn.enqueue("held")
    worker = project.worker(*LEASE)
    child = psutil.Process(project.wait_for("held")[0]["pid"])
    project.worker(*LEASE).ready()

    with frozen(worker.process):
        with frozen(child):
            project.wait_for("held", 2)
        # A job that is merely asked to stop gets two seconds, and then this line.
        wait_until(lambda: not is_running(child.pid), "the child to end itself")
    assert not worker.logs("job has not stopped")
