"""Jobs that wait for jobs, where there is room for only one at a time."""

import pytest

from rqlimit import TaskFailed, WouldDeadlock
from tests.support.servers import wait_until
from tests.support.workers import peak

WORKERS = [("--concurrency", 1), ("--queue", "shared", "--cluster-concurrency", 1), ("--queue", "wide")]
TASKS = """
def by_result(calls):
    return [job.result() for job in enqueue_many(calls)]

def by_future(calls):
    return [future.result() for future in [call.enqueue().future() for call in calls]]

def by_group(calls):
    with app.group(concurrency=1) as g:
        jobs = g.enqueue_many(calls)
    return [job.result() for job in jobs]

def by_own_group(calls):
    return [job.result() for job in current().group.enqueue_many(calls)]

def by_updates(calls):
    jobs = enqueue_many(calls)
    return [list(job.updates()) or job.result() for job in jobs]

def count(me, event, way, queue, depth):
    span(event, 0.005)
    if not depth:
        return 1
    calls = [me.using(queue=queue).prepare(event, way, queue, depth - 1)] * 2
    total = 1 + sum(globals()[way](calls))
    span(event, 0.005)
    return total

@task
def threaded(event, way, queue, depth):
    return count(threaded, event, way, queue, depth)

@task(executor="process")
def isolated(event, way, queue, depth):
    return count(threaded, event, way, queue, depth)

@task
async def gathering(event, queue, depth):
    span(event, 0.005)
    jobs = [await gathering.using(queue=queue).aenqueue(event, queue, depth - 1) for _ in range(depth)]
    total = 1 + sum(await asyncio.gather(*(job.aresult() for job in jobs)))
    span(event, 0.005)
    return total

@task
def mapping(queue):
    return sum(echo.using(queue=queue).map(range(10), window=3))

@task
async def amapping(queue):
    async with app.group() as g:
        job = await g.aenqueue(mapping.using(queue=queue), queue)
    return await job.aresult() + sum([each async for each in echo.using(queue=queue).amap(range(10))])

@task
async def impatient(event, queue):
    never = await echo.using(queue="unserved").aenqueue(1)
    await aenqueue_many(busy.using(queue=queue).prepare(event) for _ in range(4))
    caught = []
    for wait in (lambda: never.aresult(0.02), lambda: asyncio.wait_for(never.aresult(), 0.02)):
        try:
            await wait()
        except TimeoutError as error:
            caught.append(type(error).__name__)
        await asyncio.to_thread(span, event, 0.03)
    return caught

@task
def stuck(event):
    with app.group() as g:
        record(event, child=g.enqueue(echo.using(queue="unserved"), 1).id)

@task(timeout=0.3)
def overdue():
    echo.using(queue="unserved").enqueue(1).result()

@task
async def blocking():
    echo.using(queue="unserved").enqueue(1).result()

tenant = Concurrency("tenant", 1).by("key")

@task(limits=[tenant])
def inner(key):
    return key

@task(limits=[tenant])
def outer(key, way, other):
    try:
        return list(inner.map([other])) if way == "map" else globals()[way]([inner.prepare(other)])
    except* WouldDeadlock as refusal:
        message = str(refusal.exceptions[0])
    return message

@task(limits=[tenant])
def keeper(key, latch):
    hold.enqueue(latch).result()
    record(key, value="keeper")
"""
QUEUES = pytest.mark.parametrize("queue", ["default", "shared"], ids=["one worker slot", "a semaphore of 1"])


def most_at_once(farm, event):
    return peak((each["began"], each["at"]) for each in farm.events(event))


@QUEUES
@pytest.mark.parametrize("way", ["by_result", "by_future", "by_group", "by_updates"])
def test_a_thread_gives_up_its_slot_and_takes_it_again(farm, t, name, queue, way):
    assert t.threaded.using(queue=queue).enqueue(name, way, queue, 2).result(30) == 7
    assert most_at_once(farm, name) == 1


@QUEUES
def test_a_process_gives_up_its_slot(farm, t, name, queue):
    assert t.isolated.using(queue=queue).enqueue(name, "by_group", queue, 2).result(60) == 7
    assert most_at_once(farm, name) == 1


@QUEUES
def test_gather_waits_for_many_at_once(t, name, queue):
    assert t.gathering.using(queue=queue).enqueue(name, queue, 3).result(30) == 16


@QUEUES
def test_maps_and_groups_nest(t, queue):
    assert t.amapping.using(queue=queue).enqueue(queue).result(30) == 90


@QUEUES
def test_a_wait_that_times_out_takes_its_slot_again(farm, t, name, queue):
    assert t.impatient.using(queue=queue).enqueue(name, queue).result(30) == ["ResultTimeout", "TimeoutError"]
    farm.wait_for(name, 6)
    assert most_at_once(farm, name) == 1


def test_a_job_waits_for_its_siblings_in_a_group_of_one(farm, t, name):
    with t.app.group(concurrency=1) as g:
        job = g.enqueue(t.threaded.using(queue="wide"), name, "by_own_group", "wide", 3)
    assert (job.result(), g.counts().running, most_at_once(farm, name)) == (15, 0, 1)


def test_cancelling_a_waiting_job_cancels_its_nested_group(farm, t, name):
    job = t.stuck.enqueue(name)
    child = t.app.job(farm.wait_for(name)[0]["child"])
    job.cancel()
    assert [type(each.future().exception(30)).__name__ for each in (job, child)] == ["JobCancelled"] * 2


def test_a_tasks_timeout_ends_its_wait(t):
    with pytest.raises(TaskFailed) as raised:
        t.overdue.enqueue().result(30)
    assert raised.value.matches(TimeoutError)
    assert t.echo.enqueue(1).result(30) == 1


def test_a_coroutine_may_not_block_its_worker(t):
    with pytest.raises(TaskFailed, match="async form"):
        t.blocking.enqueue().result(30)


@pytest.mark.parametrize("way", ["by_result", "by_future", "by_group", "by_updates", "map"])
def test_waiting_for_a_key_that_it_holds_is_refused(t, name, way):
    assert f"holds the limit 'tenant' for the key {name!r}" in t.outer.enqueue(name, way, name).result(30)
    assert t.outer.enqueue(name, way, "other").result(30) == ["other"]


def test_a_waiting_job_keeps_its_named_limits(farm, t, name):
    t.keeper.enqueue(name, f"{name}-latch")
    farm.wait_for(f"{name}-latch")
    rival = t.inner.using(queue="wide").enqueue(name)
    assert t.inner.using(queue="wide").enqueue("other").result(30) == "other"
    assert rival.status() == "queued"
    farm.open(f"{name}-latch")
    assert rival.result(30) == name
    assert farm.events(name)


def test_a_callback_cannot_block_the_reader(farm, t, name):
    never, errors = t.echo.using(queue="unserved").enqueue(1), []

    def callback(_):
        with pytest.raises(WouldDeadlock) as raised:
            never.result()
        errors.append(raised.value)

    t.hold.enqueue(name).future().add_done_callback(callback)
    later = t.echo.enqueue(1)
    farm.open(name)
    assert later.result(30) == 1
    wait_until(lambda: errors)
