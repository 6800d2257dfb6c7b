"""Signals, orphans, and replacing a process."""

import os
import signal
import subprocess
import sys

from tests.support.watching import HOLD_THE_GIL, is_running, on_linux, wait_until_gone
from tests.support.workers import peak

WAITERS = """
    @task
    async def coroutine(latch):
        record("start")
        await await_for(latch)

    @task
    def thread(latch):
        record("start")
        wait_for(latch)

    @task(executor="process")
    def process(latch):
        record("start")
        wait_for(latch)

    @app.on_drain
    def on_drain():
        record("draining")
"""


def assert_handed_back(jobs):
    for job in jobs:
        info = job.info()
        assert (info.status, info.attempt, info.errors) == ("queued", 1, [])


def test_sigterm_stops_claiming_lets_jobs_finish_and_hands_back_the_rest(project):
    tasks = project.tasks(WAITERS)
    kinds = (tasks.coroutine, tasks.thread, tasks.process)
    quick, slow = ([kind.enqueue(latch) for kind in kinds] for latch in ("quick", "slow"))
    worker = project.worker("--grace", "2s")
    project.wait_for("start", 6)
    family = worker.children(recursive=True)

    for process in (worker.process, *family):  # As systemd does it.
        process.send_signal(signal.SIGTERM)
    project.wait_for("draining")
    late = tasks.coroutine.enqueue("quick")
    project.open("quick")

    assert worker.wait() == 0
    assert [job.status() for job in quick] == ["succeeded"] * 3
    assert_handed_back([*slow, late])
    wait_until_gone(*(process.pid for process in family))


def test_ctrl_c_drains_and_a_second_one_hurries(project):
    tasks = project.tasks(WAITERS)
    quick = tasks.thread.enqueue("quick")
    slow = [tasks.thread.enqueue("slow"), tasks.coroutine.enqueue("slow")]
    command = [sys.executable, "-m", "rqlimit", "worker", tasks.__name__, "--grace", "1h"]
    with subprocess.Popen(command, cwd=project.folder, stderr=subprocess.PIPE, process_group=0) as worker:
        try:
            child = project.wait_for("start", 3)[0]["pid"]
            os.killpg(worker.pid, signal.SIGINT)
            project.wait_for("draining")
            project.open("quick")
            assert quick.result(30) is None
            assert [job.status() for job in slow] == ["running"] * 2
            os.killpg(worker.pid, signal.SIGINT)
            assert b"Traceback" not in worker.communicate(timeout=30)[1]
        finally:
            worker.kill()
    assert worker.returncode == 0
    assert not is_running(child)
    assert_handed_back(slow)


@on_linux
def test_nothing_outlives_a_killed_supervisor(project):
    tasks = project.tasks(
        HOLD_THE_GIL
        + """
import subprocess

def hog():
    helper = subprocess.Popen(["sleep", "600"])
    record("hog", helper=helper.pid)
    hold_the_gil(600)

threaded = task(hog, name="threaded")
isolated = task(hog, name="isolated", executor="process")
"""
    )
    worker = project.worker()
    for count, kind in enumerate((tasks.isolated, tasks.threaded), 1):
        kind.enqueue()
        events = project.wait_for("hog", count)
    worker.signal(signal.SIGKILL)
    wait_until_gone(*(event[name] for event in events for name in ("pid", "helper")))


def test_a_job_can_end_what_it_forks_and_a_killed_childs_jobs_come_back_at_once(project):
    tasks = project.tasks("""
        import multiprocessing, subprocess

        @task
        def fork():
            context = multiprocessing.get_context("fork")
            is_up = context.Event()
            process = context.Process(target=lambda: (is_up.set(), time.sleep(600)))
            process.start()
            is_up.wait()
            process.terminate()
            process.join(20)
            return process.exitcode

        @task
        def victim():
            if not is_open("killed"):
                record("victim", helper=subprocess.Popen(["sleep", "600"]).pid)
                time.sleep(600)
    """)
    project.worker("--lease", "1h")
    assert tasks.fork.enqueue().result(30) == -signal.SIGTERM

    job = tasks.victim.enqueue()
    (event,) = project.wait_for("victim")
    project.open("killed")
    os.kill(event["pid"], signal.SIGKILL)
    assert job.result(30) is None
    assert not is_running(event["helper"])


def test_max_jobs_and_max_memory_replace_a_process_without_loss_or_excess(project):
    tasks = project.tasks("""
        hoard = []

        @task
        def work(seconds, megabytes=0):
            start = time.monotonic()
            hoard.append(b"x" * (megabytes * 2**20))
            time.sleep(seconds)
            record("work", start=start)
            return os.getpid()
    """)
    jobs = [tasks.work.enqueue(seconds) for seconds in (2, 0, 0, 0.2, 0.2, 0.2, 0)]
    worker = project.worker("--concurrency", 2, "--max-jobs", 3, "--max-memory", "200 MB")
    pids = [job.result(60) for job in jobs]
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [3, 3, 1]
    assert peak((event["start"], event["at"]) for event in project.events("work")) == 2

    assert tasks.work.enqueue(0, 200).result(30) == pids[-1]
    assert "--max-memory" in worker.wait_for_log("worker process is to be replaced", 3)["reason"]
    assert tasks.work.enqueue(0).result(30) not in pids
    assert len(project.events("work")) == 9
