"""Limits as the tasks themselves experience them, in real worker processes."""

import rqlimit
from tests.support.workers import busiest_window, peak


def spans(events, **facts):
    return [
        (event["start"], event["at"], event["weight"])
        for event in events
        if all(event[name] == value for name, value in facts.items())
    ]


def test_three_workers_hold_every_kind_of_limit_at_once(project):
    tasks = project.tasks("""
        slots, gpus = Concurrency("slots", 2), Concurrency("gpus", 5)
        # On a loaded machine, a process may be kept waiting between its start and its first line.
        calls = Rate("calls", 40, per="500ms", burst=10, margin="250ms")

        @task(limits=[slots.by("key"), gpus.costing("weight"), calls])
        async def coroutine(key, weight):
            start = time.monotonic()
            await asyncio.sleep(0.02)
            record("ran", start=start, key=key, weight=weight, queue="a")

        @task(queue="b", limits=[calls, slots.by(lambda key: key)])
        def plain(key, weight):
            start = time.monotonic()
            time.sleep(0.05)
            record("ran", start=start, key=key, weight=weight, queue="b")
    """)
    tasks.app.queue("b").set(concurrency=3)
    for worker in [project.worker("-q", "a:1", "-q", "b:1", "-c", 4) for _ in range(3)]:
        worker.ready()
    keys = ["", "{x}:y|z=~/*", "nul\0", "\ud800", "long" * 10_000, "long" * 10_000 + "er"]
    calls = [tasks.coroutine.using(queue="a").prepare(keys[n % 6], 1 + n % 4) for n in range(90)]
    calls += [tasks.plain.prepare(keys[n // 15], 1) for n in range(90)]
    for job in rqlimit.enqueue_many(calls):
        job.result(timeout=90)

    events = project.events("ran")
    assert len(events) == 180
    assert len({event["pid"] for event in events}) == 3
    assert max(peak(span[:2] for span in spans(events, key=key)) for key in keys) == 2
    assert peak(spans(events, queue="a")) == 5
    assert peak(spans(events, queue="b")) == 3
    assert busiest_window([event["start"] for event in events], 0.5) <= 40


def test_cluster_concurrency_is_shared_and_fully_used(project):
    tasks = project.tasks("""
        @task
        async def hold():
            record("start")
            await await_for("go")
    """)
    for worker in [project.worker("-c", 2, "--cluster-concurrency", 5) for _ in range(3)]:
        assert worker.ready().logs()[0]["cluster_concurrency"] == 5
    jobs = rqlimit.enqueue_many(tasks.hold.prepare() for _ in range(8))
    project.wait_for("start", 5)
    assert [job.status() for job in jobs] == ["running"] * 5 + ["queued"] * 3
    project.open("go")
    for job in jobs:
        job.result(timeout=30)


def test_a_limit_added_in_a_deploy_governs_the_backlog(project):
    source = """
        @task(name="work", {})
        async def work(tenant):
            start = time.monotonic()
            await asyncio.sleep(0.02)
            record("ran", start=start, weight=1, tenant=tenant)
    """
    old = project.tasks(source.format(""))
    jobs = rqlimit.enqueue_many(old.work.prepare(n % 2) for n in range(30))
    project.tasks(source.format("concurrency=1, key='tenant'"))
    assert project.worker("--burst").wait(60) == 0
    assert {job.status() for job in jobs} == {"succeeded"}
    events = project.events("ran")
    assert [peak(spans(events, tenant=tenant)) for tenant in (0, 1)] == [1, 1]
    assert len(events) == 30


def test_an_override_survives_a_restart_and_a_deploy(project):
    source = """
        slots = Concurrency("slots", {})

        @task(name="work", limits=[slots])
        async def work():
            start = time.monotonic()
            await asyncio.sleep(0.05)
            record("ran", start=start, weight=1)
    """
    project.tasks(source.format(5)).slots.set(2)
    new = project.tasks(source.format(8))
    rqlimit.enqueue_many(new.work.prepare() for _ in range(10))
    assert project.worker("--burst").wait(60) == 0
    assert peak(spans(project.events("ran"))) == 2


def test_an_ordered_key_is_kept_through_retries_and_crashes(project):
    tasks = project.tasks("""
        @task(limits=[Concurrency("hooks", 1, ordered=True).by("url")], retry=Retry(2, backoff="100ms"))
        def deliver(url, number):
            if number == 1 and current().attempt == 1:
                raise OSError
            if (url, number) == ("a", 3) and not is_open("crashed"):
                (HERE / "crashed.latch").touch()
                os._exit(1)
            record("delivered", url=url, number=number)
    """)
    jobs = rqlimit.enqueue_many(tasks.deliver.prepare(url, number) for number in range(6) for url in "ab")
    project.worker(), project.worker()
    for job in jobs:
        job.result(timeout=60)
    for url in "ab":
        numbers = [event["number"] for event in project.events() if event["url"] == url]
        assert numbers == sorted(numbers)
        assert set(numbers) == set(range(6))


def test_retry_after_pauses_one_key_on_every_worker_and_keeps_the_jobs_place(project):
    tasks = project.tasks("""
        @task(rate="1000/s", concurrency=1, key="host")
        async def fetch(host, number):
            record("call", host=host, number=number, attempt=current().attempt)
            if host == "busy" and not is_open("refused"):
                (HERE / "refused.latch").touch()
                raise RetryAfter(" 2 ")
    """)
    project.worker().ready(), project.worker().ready()
    jobs = rqlimit.enqueue_many(
        tasks.fetch.prepare(host, number) for host in ("busy", "free") for number in range(3)
    )
    for job in jobs:
        job.result(timeout=60)
    busy = [event for event in project.events() if event["host"] == "busy"]
    assert [(event["number"], event["attempt"]) for event in busy] == [(0, 1), (0, 1), (1, 1), (2, 1)]
    assert busy[1]["at"] - busy[0]["at"] >= 2
    assert all(event["at"] < busy[1]["at"] for event in project.events() if event["host"] == "free")
