"""Timeouts and cancellation, for each way that a job can run."""

import pytest

from rqlimit import JobCancelled, JobTimeout
from tests.support.watching import HOLD_THE_GIL, failure, is_running


def test_a_job_keeps_its_slot_until_it_has_stopped(project):
    tasks = project.tasks("""
        options = dict(concurrency=1, key="name", retry=Retry(1, backoff=0))

        async def coroutine(name):
            record(name, step="start")
            try:
                await asyncio.Future()
            finally:
                await asyncio.sleep(0.2)
                record(name, step="end")

        def thread(name):
            record(name, step="start")
            while not current().cancelled:
                time.sleep(0.01)
            time.sleep(0.2)
            record(name, step="end")

        timed = [task(f, name=f"timed {f.__name__}", timeout="200ms", **options) for f in (coroutine, thread)]
        endless = [task(f, name=f.__name__, **options) for f in (coroutine, thread)]
    """)
    waiting = tasks.endless[0].enqueue("never")
    assert waiting.cancel("with no worker")
    timed = [each.enqueue(f"timed {index}") for index, each in enumerate(tasks.timed)]
    pairs = [[each.enqueue(f"endless {index}") for _ in range(2)] for index, each in enumerate(tasks.endless)]
    worker = project.worker()

    for turn in range(2):
        for index, pair in enumerate(pairs):
            project.wait_for(f"endless {index}", 2 * turn + 1)
            assert pair[turn].cancel("enough")
        for pair in pairs:
            with pytest.raises(JobCancelled, match="enough"):
                pair[turn].result(30)
    assert all(failure(job).matches(JobTimeout) for job in timed)
    for name in ("timed 0", "timed 1", "endless 0", "endless 1"):
        assert [event["step"] for event in project.events(name)] == ["start", "end"] * 2
    assert not project.events("never")
    assert not worker.logs("job has not stopped")


def test_a_thread_that_will_not_stop_costs_its_process_and_nothing_else(project):
    tasks = project.tasks("""
        slot = Concurrency("slot", 1)

        @task(timeout="100ms", limits=slot)
        def stubborn():
            record("stubborn")
            time.sleep(600)

        @task(limits=slot)
        def successor(pid):
            import psutil
            return psutil.pid_exists(pid)

        @task
        def neighbour(latch):
            record(latch)
            wait_for(latch)
            return current().attempt
    """)
    quick, slow = tasks.neighbour.enqueue("quick"), tasks.neighbour.enqueue("slow")
    stubborn = tasks.stubborn.enqueue()
    worker = project.worker("--grace", "2s")
    successor = tasks.successor.enqueue(project.wait_for("stubborn")[0]["pid"])
    worker.wait_for_log("worker process is to be replaced")
    project.open("quick")

    assert failure(stubborn).matches(JobTimeout)
    assert successor.result(30) is False
    project.open("slow")
    assert (quick.result(30), slow.result(30)) == (1, 1)
    assert [len(project.events(name)) for name in ("stubborn", "quick", "slow")] == [1, 1, 2]


def test_a_job_that_blocks_its_whole_process_is_killed_for_its_own_timeout_only(project):
    project.tasks(HOLD_THE_GIL)
    tasks = project.tasks(f"""
        from {project.modules[0]} import hold_the_gil

        @task(timeout="100ms", queue="loop")
        async def block_the_loop():
            time.sleep(600)

        @task(timeout="100ms", queue="gil")
        def block_the_interpreter():
            hold_the_gil(600)

        @task(timeout="100ms", queue="loop")
        async def return_late():
            time.sleep(0.2)

        @task(timeout="1s", queue="innocent")
        def punctual():
            wait_for("untimed")

        @task(queue="innocent")
        async def untimed_blocker():
            record("untimed")
            (HERE / "untimed.latch").touch()
            time.sleep(7)
    """)
    overdue = [
        each.enqueue() for each in (tasks.return_late, tasks.block_the_loop, tasks.block_the_interpreter)
    ]
    innocent = [tasks.punctual.enqueue(), tasks.untimed_blocker.enqueue()]
    for queue in ("innocent", "loop", "gil"):
        project.worker("--queue", queue)

    assert all(failure(job).matches(JobTimeout) for job in overdue)
    assert [job.result(30) for job in innocent] == [None, None]
    assert len(project.events("untimed")) == 1


def test_a_job_in_a_process_is_killed_alone_and_its_process_is_otherwise_reused(project):
    tasks = project.tasks("""
        import subprocess

        def work(name):
            record(name, helper=subprocess.Popen(["sleep", "600"]).pid)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)

        timed = task(work, name="timed", executor="process", timeout="1s")
        endless = task(work, name="endless", executor="process")

        @task(executor="process")
        def pid(padding):
            return os.getpid()

        @task
        async def neighbour():
            record("neighbour")
            await await_for("end")
            return os.getpid()
    """)
    neighbour = tasks.neighbour.enqueue()
    project.worker()
    reused = {tasks.pid.enqueue("x" * size).result(30) for size in (0, 1_000_000)}
    timed, endless = tasks.timed.enqueue("timed"), tasks.endless.enqueue("endless")
    project.wait_for("endless")
    endless.cancel()

    with pytest.raises(JobCancelled):
        endless.result(30)
    assert failure(timed).matches(JobTimeout)
    for event in project.events("timed") + project.events("endless"):
        assert not is_running(event["pid"])
        assert not is_running(event["helper"])
    project.open("end")
    assert len(reused) == 1
    assert neighbour.result(30) not in reused
    assert len(project.events("neighbour")) == 1
