"""Workers through what can happen to Redis."""

import pytest

import rqlimit
from rqlimit import RedisFull
from tests.support.servers import forget_scripts, wait_until

TASKS = """
    @task(concurrency=3)
    async def work(number, latch=None):
        record("start", number=number)
        while latch and not is_open(latch):
            await asyncio.sleep(0.01)
        record("end", number=number)
        return number
"""


def numbers(project, event="start"):
    return sorted(each["number"] for each in project.events(event))


def test_a_restart_longer_than_the_lease_loses_no_result_and_repeats_no_job(project, own_server, monkeypatch):
    server = own_server("--appendonly", "yes", "--appendfsync", "always")
    monkeypatch.setenv("RQLIMIT_URL", server.url)
    tasks = project.tasks(
        TASKS
        + """
    @task
    def unlimited():
        record("start", number=3)
        wait_for("back")
    """
    )
    finishing, fenced = tasks.work.enqueue(1, "away"), tasks.work.enqueue(2, "back")
    unlimited = tasks.unlimited.enqueue()
    result = finishing.future()
    worker = project.worker("--lease", "2s")
    project.wait_for("start", 3)
    project.worker("--lease", "2s").ready()  # It would take the jobs, were it allowed to.

    server.kill()
    project.open("away")
    worker.wait_for_log("the lease could not be renewed; stopping the jobs that hold slots")
    server.start()
    assert result.result(30) == 1
    project.wait_for("start", 4)
    project.open("back")
    assert (fenced.result(30), unlimited.result(30), fenced.info().attempt) == (2, None, 1)
    assert numbers(project) == [1, 2, 2, 3]


def test_a_server_that_comes_back_empty_gets_its_limits_again(project, own_server, monkeypatch):
    server = own_server()
    monkeypatch.setenv("RQLIMIT_URL", server.url)
    tasks = project.tasks(TASKS)
    project.worker("--cluster-concurrency", 1)
    assert tasks.work.enqueue(0).result(30) == 0

    server.restart()
    jobs = [tasks.work.enqueue(number, "go") for number in (1, 2)]
    project.wait_for("start", 2)
    assert [job.status() for job in jobs] == ["running", "queued"]
    project.open("go")
    assert [job.result(30) for job in jobs] == [1, 2]


@pytest.mark.real_redis
def test_lost_replies_and_flushed_scripts_apply_nothing_twice(project, proxy, redis_client):
    tasks = project.tasks(TASKS)
    project.worker("--url", proxy.url, "--lease", "4s").ready()
    for round_ in range(6):
        forget_scripts(redis_client)
        proxy.drop_replies(1 if round_ == 0 else 4, silently=round_ == 0, matching=b"\r\ndefault 256\r\n")
        wanted = range(round_ * 20, round_ * 20 + 20)
        jobs = rqlimit.enqueue_many(tasks.work.prepare(number) for number in wanted)
        assert [job.result(30) for job in jobs] == list(wanted)
    assert proxy.dropped >= 6
    assert numbers(project) == list(range(120))


def test_a_worker_starts_and_drains_at_maxmemory_but_not_where_jobs_may_be_evicted(
    project, own_server, monkeypatch
):
    server = own_server()
    monkeypatch.setenv("RQLIMIT_URL", server.url)
    tasks, client = project.tasks(TASKS), server.client()
    client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    refused = project.worker()
    assert refused.wait() == 1
    assert "allkeys-lru" in refused.output
    assert "--allow-eviction" in refused.output
    assert project.worker("--allow-eviction", "--burst").wait() == 0

    jobs = [tasks.work.enqueue(number, "go") for number in range(10)]
    client.config_set("maxmemory-policy", "noeviction", "maxmemory", "1")
    with pytest.raises(RedisFull):
        tasks.work.enqueue(-1)
    project.worker("--lease", "2s", "--cluster-concurrency", 5)
    project.wait_for("start", 3)

    def lease_end():
        return client.zrange(tasks.app.store.key("leases"), 0, 0, withscores=True)[0][1]

    first_end = lease_end()
    wait_until(lambda: lease_end() > first_end, "a renewal")
    project.open("go")
    assert [job.result(30) for job in jobs] == numbers(project) == list(range(10))


def test_wrong_clocks_change_nothing(project):
    tasks = project.tasks("""
        real_time, skew = time.time, float(os.environ.get("SKEW", 0))
        if skew:
            time.time = lambda: real_time() + skew
            time.time_ns = lambda: int(time.time() * 1e9)

        @task(retry=Retry(1, backoff="200ms", jitter=False), timeout="1m", expires="1m", rate="100/s")
        def twice():
            record("run")
            assert current().attempt == 2

        @task(queue="producer")
        def produce():
            record("enqueued")
            return twice.using(delay="300ms").enqueue().id
    """)
    project.worker(SKEW="86400")
    project.worker("--queue", "producer", SKEW="-86400")

    assert tasks.app.job(tasks.produce.enqueue().result(30)).result(30) is None
    enqueued, first, second = (event["at"] for event in project.events())
    assert first - enqueued >= 0.3
    assert second - first >= 0.2
