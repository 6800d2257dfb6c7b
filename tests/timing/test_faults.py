"""Schedules, coalescing, batches, Snooze and counters together, while replies are lost and a worker is killed."""

import time

from rqlimit import Counter, Throttle, enqueue_many
from tests.support.servers import wait_until


def test_each_thing_counts_once_through_lost_replies_and_a_killed_worker(project, proxy):
    tasks = project.tasks("""
        left = Counter("left")

        @batch_task(size=5, wait="10ms", concurrency=2)
        async def count(numbers):
            for number in numbers:
                await left.aadd(-1, once=number)
            return numbers

        @task
        async def poll(number):
            if not is_open("ready"):
                raise Snooze("100ms")
            return await (await count.aenqueue(number)).aresult()

        @task
        def digest():
            return current().job_id

        @task(every="100ms", overlap=True)
        def beat():
            merged = digest.using(coalesce=Throttle("1h")).enqueue()
            record("beat", job=current().job_id, merged=merged.id)
    """)
    left, began = Counter("left", tasks.app), time.monotonic()
    left.set(30)
    jobs = enqueue_many(tasks.poll.prepare(number) for number in range(30))
    workers = [project.worker("--lease", "3s", RQLIMIT_URL=proxy.url) for _ in range(3)]
    for worker in workers:
        worker.ready()
    for step, calls in enumerate([b"following", b"throttle", b"snooze", b"following"]):
        proxy.drop_replies(2, matching=calls)
        wait_until(lambda: proxy.dropped >= 2 * (step + 1), f"lost replies to {calls}")  # noqa: B023
    proxy.drop_replies(10, matching=b"left")
    project.open("ready")
    left.wait_for(lambda value: value < 30, timeout=30)
    workers[0].kill()

    assert [job.result(60) for job in jobs] == list(range(30))
    assert left.get() == 0
    beats = project.wait_for("beat", len(project.events("beat")) + 2)
    assert len({beat["job"] for beat in beats}) <= (time.monotonic() - began) / 0.1 + 1
    assert {beat["merged"] for beat in beats} == {tasks.digest.using(coalesce=Throttle("1h")).enqueue().id}
