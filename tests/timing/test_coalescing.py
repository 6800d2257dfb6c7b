import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rqlimit import Audit, Concurrency, Debounce, JobCancelled, Sample, Throttle, aenqueue_many

LONG = 3600
LAST_CALL_WINS = [Debounce, Audit, Sample]


@pytest.fixture
def echo(app):
    @app.task
    async def echo(value, key=None):
        return value

    return echo


def run_at(job):
    return job.info().run_at.timestamp()


def test_each_mode_merges_callers_of_many_threads_into_one_run(project):
    tasks = project.tasks("""
        @task
        def note(mode, value):
            record(mode)
            return value
    """)
    modes = {
        "debounce": Debounce(0.1),
        "audit": Audit(0.1),
        "sample": Sample(0.1),
        "throttle": Throttle(LONG),
    }
    jobs = {}
    with ThreadPoolExecutor(4) as pool:
        for name, mode in modes.items():
            note = tasks.note.using(coalesce=mode)
            jobs[name] = {note.enqueue(name, "first")}
            jobs[name].update(pool.map(note.enqueue, [name] * 20, range(20)))
            jobs[name].add(note.enqueue(name, "last"))
    project.worker(), project.worker()
    results = {name: [job.result(30) for job in merged] for name, merged in jobs.items()}
    assert results == {"debounce": ["last"], "audit": ["last"], "sample": ["last"], "throttle": ["first"]}
    assert sorted(event["event"] for event in project.events()) == sorted(modes)


def test_debounce_runs_a_period_after_the_last_call(echo):
    debounced = echo.using(coalesce=Debounce(LONG))
    job = debounced.enqueue(1)
    time.sleep(0.05)
    before = time.time()
    debounced.enqueue(2)
    assert before - 0.002 <= run_at(job) - LONG <= time.time() + 0.002


@pytest.mark.parametrize(
    "mode", [Debounce(2 * LONG, max_wait=LONG), Debounce(LONG, max_wait=LONG), Audit(LONG)]
)
def test_max_wait_and_audit_count_from_the_first_call(echo, mode):
    before = time.time()
    job = echo.using(coalesce=mode).enqueue(1)
    after = time.time()
    time.sleep(0.05)
    assert echo.using(coalesce=mode).enqueue(2) == job
    assert before - 0.002 <= run_at(job) - LONG <= after + 0.002


def test_sample_runs_at_the_next_fixed_tick(echo):
    before = time.time()
    moment = run_at(echo.using(coalesce=Sample(LONG)).enqueue(1))
    assert before < moment <= time.time() + LONG
    assert moment % LONG < 0.002


async def test_throttle_runs_now_and_calls_do_not_extend_its_period(echo, workers):
    throttled = echo.using(coalesce=Throttle(0.3))
    async with workers():
        began = time.monotonic()
        first = await throttled.aenqueue("first")
        async with asyncio.timeout(20):
            while (second := await throttled.aenqueue("later")) == first:
                await asyncio.sleep(0.01)
        assert time.monotonic() - began >= 0.298
        assert [await first.aresult(20), await second.aresult(20)] == ["first", "later"]


async def test_a_throttled_job_is_kept_for_all_who_may_be_given_it(app, workers):
    once = app.task(lambda: "done", name="once", coalesce=Throttle(LONG), result_ttl=0.05)
    async with workers(1):
        await (await once.aenqueue()).aresult(20)
        await asyncio.sleep(0.1)
        assert await (await once.aenqueue()).aresult(20) == "done"


@pytest.mark.parametrize("mode", [*LAST_CALL_WINS, Throttle])
async def test_a_call_after_the_claim_makes_a_new_job_except_for_throttle(app, workers, mode):
    has_started, may_end = asyncio.Event(), asyncio.Event()

    @app.task(coalesce=mode(LONG if mode is Throttle else 0.02), concurrency=1)
    async def save(value):
        has_started.set()
        await may_end.wait()
        return value

    async with workers():
        first = await save.aenqueue(1)
        await has_started.wait()
        second = await save.aenqueue(2)
        await asyncio.sleep(0.05)  # It is due by now, and waits for the limit.
        assert await save.aenqueue(3) == second
        may_end.set()
        assert [await first.aresult(20), await second.aresult(20)] == [1, 1 if mode is Throttle else 3]


@pytest.mark.parametrize("mode", [*LAST_CALL_WINS, Throttle])
async def test_the_key_is_the_task_unless_one_is_given(app, echo, mode):
    other = app.task(lambda value: value, name="other")
    keyed = echo.using(coalesce=mode(LONG, key="key"))
    jobs = await aenqueue_many(keyed.prepare(number, key=f"a|{number % 3}") for number in range(30))
    assert len(set(jobs)) == 3
    assert jobs == jobs[:3] * 10
    assert len({task.using(coalesce=mode(LONG)).enqueue(1) for task in (echo, other) * 2}) == 2


@pytest.mark.parametrize("mode", LAST_CALL_WINS)
async def test_a_merged_job_takes_the_last_calls_limits_and_large_arguments(app, workers, redis_client, mode):
    slots = Concurrency("slots", 1)

    @app.task(coalesce=mode(0.01), limits=[slots.by("key")])
    def measure(key, text):
        return key, len(text)

    slots.pause(key="blocked")
    for key, size in [("blocked", 10**5), ("blocked", 1), ("free", 10**4)]:
        job = measure.enqueue(key, "x" * size)
    async with workers():
        assert await job.aresult(20) == ("free", 10**4)
    assert not redis_client.exists(*map(app.store.key, ["merges", "payloads", "jobs"]))


async def test_a_cancelled_job_takes_no_more_calls(echo):
    debounced = echo.using(coalesce=Debounce(LONG))
    first = debounced.enqueue(1)
    first.cancel()
    assert debounced.enqueue(2) != first
    with pytest.raises(JobCancelled):
        first.result(0)


@pytest.mark.parametrize("mode", [*LAST_CALL_WINS, Throttle])
async def test_calls_merge_within_a_group_and_not_across_its_edge(app, echo, workers, mode):
    merging = echo.using(coalesce=mode(LONG if mode is Throttle else 0.01))
    outside = await merging.aenqueue("outside")
    app.queue().pause()
    async with workers():
        async with app.group() as group:
            inside = {await group.aenqueue(merging, "inside") for _ in range(5)}
            await app.queue().aresume()
        assert [await job.aresult(20) for job in (outside, *inside)] == ["outside", "inside"]
        assert (await group.acounts()).succeeded == 1
