"""Jobs that raise, exit, crash, or cannot be read."""

import os
import signal
import time

import pytest

from rqlimit import CorruptJob, JobCancelled, WorkerLost
from tests.support.servers import wait_until
from tests.support.watching import failure, wait_until_gone


def test_retries_back_off_pass_their_limits_again_and_are_kept(project):
    tasks = project.tasks("""
        @task(retry=Retry(2, backoff="100ms", jitter=False, on=OSError))
        def flaky(error):
            record(error, attempt=current().attempt, token=current().fencing_token)
            if not is_open("mended"):
                raise {"os": OSError, "key": KeyError}[error](f"try {current().attempt}")
            return "fine"

        @task(retry=Retry(1, backoff=0), rate="1/h")
        async def rationed():
            record("rationed")
            raise OSError
    """)
    rationed = tasks.rationed.enqueue()
    retried, refused = tasks.flaky.enqueue("os"), tasks.flaky.enqueue("key")
    project.worker()

    assert failure(retried).message == "try 3"
    assert failure(refused).matches(LookupError)
    first, second, third = project.events("os")
    assert second["at"] - first["at"] >= 0.1
    assert third["at"] - second["at"] >= 0.2
    assert first["token"] < second["token"] < third["token"]
    assert len(project.events("key")) == 1
    assert [error.message for error in retried.info().errors] == ["try 1", "try 2", "try 3"]
    assert retried.info().args == ("os",)
    assert (rationed.status(), len(project.events("rationed"))) == ("queued", 1)

    project.open("mended")
    assert retried.retry()
    assert retried.result(30) == "fine"


def test_whatever_a_job_raises_fails_that_job_alone(project):
    tasks = project.tasks("""
        import functools

        class Unprintable(Exception):
            def __str__(self): raise SystemExit
            __repr__ = __str__

        class Treacherous(Exception):
            __class__ = property(lambda self: sys.exit())

        ERRORS = {
            "SystemExit": lambda: SystemExit(3),
            "KeyboardInterrupt": KeyboardInterrupt,
            "CancelledError": asyncio.CancelledError,
            "GeneratorExit": GeneratorExit,
            "Unprintable": Unprintable,
            "ValueError": lambda: ValueError("\\ud800" + "x" * 3_000_000),
            "ExceptionGroup": lambda: ExceptionGroup("many", [OSError()] * 1000),
        }

        def fail(name):
            raise ERRORS[name]()

        async def fail_later(name):
            await asyncio.sleep(0)
            fail(name)

        threaded = task(fail, name="threaded")
        isolated = task(fail, name="isolated", executor="process")
        awaiting = task(fail_later, name="awaiting")
        wrapped = task(functools.wraps(fail_later)(lambda name: fail_later(name)), name="wrapped")

        @task
        async def at_once(name):
            fail(name)

        @task
        async def exit_in_a_subtask():
            await asyncio.create_task(fail_later("SystemExit"))

        @task
        async def cancel_itself():
            asyncio.current_task().cancel()

        @task
        def treacherous():
            raise Treacherous

        @task
        def stop_iteration():
            next(iter(()))

        @task
        def unstorable():
            return object()

        @task
        async def neighbour():
            record("neighbour")
            await await_for("end")
            return os.getpid()
    """)
    neighbour = tasks.neighbour.enqueue()
    quitter = tasks.cancel_itself.enqueue()
    kinds = [tasks.at_once, tasks.awaiting, tasks.threaded, tasks.wrapped, tasks.isolated]
    jobs = [(name, kind.enqueue(name)) for kind in kinds for name in tasks.ERRORS]
    jobs += [
        ("SystemExit", tasks.exit_in_a_subtask.enqueue()),
        ("SystemExit", tasks.treacherous.enqueue()),
        ("StopIteration", tasks.stop_iteration.enqueue()),
        ("UnstorableValue", tasks.unstorable.enqueue()),
    ]
    worker = project.worker("--concurrency", 3)

    errors = [failure(job) for _, job in jobs]
    assert [error.type_name for error in errors] == [name for name, _ in jobs]
    assert max(len(error.message) + len(error.traceback) for error in errors) < 25_000
    assert quitter.result(30) is None
    project.open("end")
    assert [neighbour.result(30)] == [event["pid"] for event in project.events("neighbour")]
    assert not worker.logs("worker process died")


def test_a_job_that_kills_its_process_fails_alone_and_uses_no_attempt(project):
    tasks = project.tasks("""
        import ctypes, resource, subprocess
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

        def make():
            @task(retry=5, name="killer")
            def killer():
                wait_for("go")
                record("killer", attempt=current().attempt)
                ctypes.string_at(0)
            return killer

        killer = make()

        @task(executor="process")
        def isolated_killer():
            record("isolated", helper=subprocess.Popen(["sleep", "600"]).pid)
            os._exit(7)

        @task
        def healthy():
            record("healthy")
            wait_for("end")
            return current().attempt
    """)
    killer, neighbours = tasks.killer.enqueue(), [tasks.healthy.enqueue() for _ in range(2)]
    worker = project.worker()
    project.wait_for("healthy", 2)
    project.open("go")
    worker.wait_for_log("worker process died")
    isolated = tasks.isolated_killer.enqueue()

    assert failure(killer).matches(WorkerLost)
    assert "exit status 7" in failure(isolated).message
    assert [event["attempt"] for event in project.events("killer")] == [
        1
    ] * 4  # Once among others, then alone.
    assert len(project.events("isolated")) == 3
    wait_until_gone(*(event["helper"] for event in project.events("isolated")))
    project.open("end")
    assert [job.result(30) for job in neighbours] == [1, 1]
    assert len(project.events("healthy")) == 4
    assert len(worker.logs("worker process died")) == 1


def test_a_suspect_that_waits_for_a_process_can_be_cancelled(project):
    tasks = project.tasks("""
        from unittest import mock
        app.on_start(mock.patch("rqlimit.runtime.processes._MOST_SUSPECTS", 1).start)

        @task
        def suspect():
            record("start", job=current().job_id)
            time.sleep(600)
    """)
    jobs, worker = [tasks.suspect.enqueue() for _ in range(2)], project.worker()
    os.kill(project.wait_for("start", 2)[0]["pid"], signal.SIGKILL)
    running = project.wait_for("start", 3)[2]["job"]
    (waiting,) = [job for job in jobs if job.id != running]

    waiting.cancel()
    with pytest.raises(JobCancelled):
        waiting.result(30)
    assert not worker.logs("job has not stopped")


def test_corrupt_and_expired_jobs_end_without_running(project, redis_client):
    tasks = project.tasks("""
        @task(retry=3)
        def echo(value):
            record("ran", value=value)
    """)
    key = tasks.app.store.key("jobs")
    damages = [
        lambda header, payload: b"\xff\x00 rubbish",
        lambda header, payload: b"[1]\n" + payload,
        lambda header, payload: header + b"\n\xc1",
        lambda header, payload: header[:-1] + b',"trace":7}\n' + payload,
    ]
    corrupt = [tasks.echo.enqueue("corrupt") for _ in damages]
    for job, damage in zip(corrupt, damages, strict=True):
        redis_client.hset(key, job.id, damage(*redis_client.hget(key, job.id).split(b"\n", 1)))
    expired = tasks.echo.using(expires="1ms").enqueue("expired")
    tasks.echo.using(expires="1h").enqueue("in time")
    time.sleep(0.01)

    assert project.worker("--burst").wait() == 0
    assert all(failure(job).matches(CorruptJob) for job in corrupt)
    with pytest.raises(JobCancelled, match="expired"):
        expired.result(30)
    assert [event["value"] for event in project.events("ran")] == ["in time"]


def test_a_job_of_an_unknown_task_waits_for_a_newer_worker_and_spends_nothing(project):
    old = project.tasks("""
        @task(name="known", limits=Rate("quota", 1, per="1h", burst=1))
        def known(): ...

        @task(name="free")
        def free(): ...
    """)
    new = project.tasks("""
        @task(name="novel", limits=Rate("quota", 1, per="1h", burst=1))
        def novel():
            return current().attempt
    """)
    job = new.novel.enqueue()
    worker = project.worker(module=old)
    worker.wait_for_log("this worker does not know a task; its jobs wait for one that does")
    wait_until(lambda: job.status() == "queued")
    assert old.free.enqueue().result(30) is None

    project.worker(module=new)
    assert job.result(30) == 1
