"""`Worker` inside another program."""

import asyncio
import signal
import subprocess
import sys
import threading
import time

import pytest

from rqlimit import App, ConfigurationError, Worker, current
from rqlimit.store import exchanges
from tests.support.servers import wait_until


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def test_bad_options_are_refused():
    with pytest.raises((ConfigurationError, TypeError), match="concurrency"):
        Worker(concurency=2)
    with pytest.raises(ConfigurationError, match="on_disconnect"):
        Worker(on_disconnect="pray")


async def test_leaving_the_block_drains_and_the_worker_can_be_used_again(app):
    started = []

    @app.task
    async def work(seconds):
        started.append(seconds)
        await asyncio.sleep(seconds)

    worker = Worker(app, grace="1s")
    async with worker:
        quick, slow = await work.aenqueue(0.1), await work.aenqueue(600)
        await until(lambda: len(started) == 2)
    assert (quick.status(), slow.status(), slow.info().attempt) == ("succeeded", "queued", 1)

    for count in (3, 4):
        async with worker:
            await until(lambda count=count: len(started) == count)
            worker.stop(0)
            await until(lambda: worker.shift is None)


async def test_a_queue_selector_chooses_and_a_broken_one_is_passed_over(app):
    order, seen = [], []

    @app.task
    async def note(queue):
        order.append(queue)

    def deepest_first(queues):
        seen.append({queue.name: queue.depth for queue in queues})
        return sorted((queue for queue in queues if queue.name != "c"), key=lambda queue: -queue.depth)

    for queue in "abbbc":
        await note.using(queue=queue).aenqueue(queue)
    async with Worker(app, queues=["a", "b", "c"], concurrency=1, queue_selector=deepest_first):
        await until(lambda: len(order) == 4)
    assert order == list("bbab")
    assert seen[0] == {"a": 1, "b": 3, "c": 1}

    await Worker(app, queues=["c"], burst=True, queue_selector=lambda queues: ["other"]).arun()
    assert order == list("bbabc")


async def test_a_lost_lease_stops_every_job_and_the_worker_goes_on_under_a_new_one(app):
    steps, may_end = [], threading.Event()

    @app.task
    def work():
        steps.append("start")
        if len(steps) == 1:
            job = current()
            wait_until(lambda: job.cancelled)
            steps.append("told")
            may_end.wait(30)
            steps.append("end")
            return "stale"
        return "fresh"

    job = await work.aenqueue()
    async with Worker(app, cluster_concurrency=1):
        await until(lambda: steps)
        await app.queue().aset(concurrency=5)
        await app.store.arun(exchanges.dismiss(app.store, job.info().worker))
        await until(lambda: "told" in steps)
        may_end.set()
        assert await job.aresult(30) == "fresh"
    assert steps == ["start", "told", "end", "start"]
    assert await app.store.arun(exchanges.semaphores(app.store, ["default"])) == [5]


async def test_it_keeps_its_lease_while_the_loop_is_blocked_and_stops_without_redis(proxy, namespace):
    app, steps = App(proxy.url, namespace=namespace, timeout=1), []

    @app.task(concurrency=1)
    async def work():
        time.sleep(2.5)
        await asyncio.sleep(0.1)
        steps.append("unblocked")
        try:
            await asyncio.Future()
        finally:
            steps.append("stopped")

    await work.aenqueue()
    async with Worker(app, lease="2s"):
        await until(lambda: steps)
        assert steps == ["unblocked"]
        proxy.partition()
        await until(lambda: "stopped" in steps)


@pytest.mark.parametrize("ending", ["return", "sigterm"])
def test_a_program_that_ends_hands_its_jobs_back(project, ending):
    tasks = project.tasks("""
        async def wait():
            record("start")
            await asyncio.Future()

        on_the_loop = task(wait, name="on the loop")
        isolated = task(wait, name="isolated", executor="process")

        async def main():
            serving = asyncio.create_task(Worker(app).arun())
            await await_for("return")

        if __name__ == "__main__":
            asyncio.run(main()) if sys.argv[1] == "return" else Worker(app, grace=0).run()
    """)
    jobs = [tasks.on_the_loop.enqueue(), tasks.isolated.enqueue()]
    with subprocess.Popen([sys.executable, tasks.__file__, ending], stderr=subprocess.PIPE) as program:
        try:
            project.wait_for("start", 2)
            project.open(ending)
            if ending == "sigterm":
                program.send_signal(signal.SIGTERM)
            assert program.communicate(timeout=30)[1] == b""
        finally:
            program.kill()
    assert program.returncode == 0
    assert [(job.status(), job.info().attempt) for job in jobs] == [("queued", 1)] * 2
