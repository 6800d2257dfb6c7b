"""A group as one driver sees it, on two real workers."""

import asyncio
import itertools

import pytest

import rqlimit
from rqlimit import ConfigurationError, GroupClosed, GroupCounts, JobCancelled, TaskFailed
from tests.support.servers import wait_until
from tests.support.workers import peak

WORKERS = [("--concurrency", 6), ("--concurrency", 6)]
TASKS = """
@task
def tree(depth):
    for _ in range(2 if depth else 0):
        current().group.enqueue(atree, depth - 1)

@task
async def atree(depth):
    await current().group.aenqueue_many(tree.prepare(depth - 1) for _ in range(2 if depth else 0))

@task
def ring(event, at, size):
    record(event, value=at)
    for step in (1, 2, size - 1):
        current().group.enqueue(ring.using(unique=True), event, (at + step) % size, size)

@task(limits=[Concurrency("four", 4).costing(2)])
def heavy(event):
    span(event, 0.03)

@task(retry=Retry(1, backoff=0))
def flaky():
    assert current().attempt > 1

@task
def outside():
    current().group

@task
def watch_own_group():
    list(current().group.as_completed())

@task
def count(latch):
    yield "first"
    wait_for(latch)
    yield "second"
    return "end"

@task
async def acount(size):
    for number in range(size):
        yield number

@task(executor="process")
def steps():
    current().progress(done=1, of=2)
    current().progress("nearly")
    raise KeyError("no")
"""


def spans(farm, event):
    return [(each["began"], each["at"]) for each in farm.events(event)]


def values(farm, event):
    return [each["value"] for each in farm.events(event)]


def test_leaving_waits_for_children_and_closes(t):
    with t.app.group() as g:
        g.enqueue(t.tree, 5)
    assert g.counts() == GroupCounts(total=63, pending=0, running=0, succeeded=63, failed=0, cancelled=0)
    with pytest.raises(GroupClosed):
        g.enqueue(t.echo, 1)
    with pytest.raises(GroupClosed):
        g.enqueue_many([t.echo.prepare(1)])


async def test_async_leaving_waits_for_children_and_closes(t):
    async with t.app.group() as g:
        await asyncio.gather(*(g.aenqueue(t.atree, 3) for _ in range(4)))
    assert (await g.acounts()).succeeded == 60
    with pytest.raises(GroupClosed):
        await g.aenqueue(t.echo, 1)


def test_a_group_stays_open_while_its_body_runs(t):
    with t.app.group() as g:
        assert list(g.as_completed()) == []
        assert [g.enqueue(t.echo, number).result() for number in range(3)] == [0, 1, 2]


def test_an_empty_group_runs_its_final_job(t):
    with t.app.group() as g:
        final = g.then(t.echo.prepare("end"))
        assert final.status() == "scheduled"
    assert final.result() == "end"


@pytest.mark.parametrize(
    "options",
    [
        {"concurrency": 0},
        {"concurrency": 1.5},
        {"on_error": "x"},
        {"id": " "},
        {"ttl": 0},
        {"on_resolved": 3},
    ],
)
def test_bad_options_are_refused_at_once(app, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        app.group(**options)


def test_misuse_is_explained(t, app):
    with pytest.raises(GroupClosed, match="not open yet"):
        t.app.group().enqueue(t.echo, 1)
    with app.group() as g, pytest.raises(ConfigurationError, match="another app"):
        g.enqueue(t.echo, 1)
    with pytest.raises(ConfigurationError, match="entered before"), g:
        pass
    with pytest.raises(TaskFailed, match="not in a group"):
        t.outside.enqueue().result()
    with pytest.raises(ExceptionGroup) as raised, t.app.group() as g:
        g.enqueue(t.watch_own_group)
    assert raised.value.exceptions[0].matches(rqlimit.WouldDeadlock)


def test_concurrency_is_reached_and_held_across_workers(farm, t, name):
    with t.app.group(concurrency=8) as g:
        g.enqueue_many(t.hold.prepare(name) for _ in range(12))
        assert len({each["pid"] for each in farm.wait_for(name, 8)}) == 2
        assert t.echo.enqueue(1).result() == 1  # There was a free slot, and the group's jobs were ahead.
        assert (g.counts().running, len(farm.events(name))) == (8, 8)
        farm.open(name)


def test_a_tasks_own_weights_apply_too(farm, t, name):
    with t.app.group(concurrency=3) as g:
        for _ in range(8):
            g.enqueue_many([t.heavy.prepare(f"{name}-heavy"), t.busy.prepare(name)])
    assert peak(spans(farm, f"{name}-heavy")) <= 2
    assert peak(spans(farm, f"{name}-heavy") + spans(farm, name)) <= 3


def test_jobs_start_in_submission_order_within_a_priority(farm, t, name):
    with t.app.group(concurrency=1) as g:
        g.enqueue(t.hold, f"{name}-first")
        farm.wait_for(f"{name}-first")
        for number in range(20):
            g.enqueue(t.note.using(priority=number % 2), name, number)
        farm.open(f"{name}-first")
    assert values(farm, name) == [*range(1, 20, 2), *range(0, 20, 2)]


def test_a_huge_group_does_not_starve_a_small_one(t, name):
    with t.app.group() as huge:
        huge.enqueue_many(t.busy.prepare(name, 0.1) for _ in range(3000))
        with t.app.group() as small:
            small.enqueue_many(t.echo.prepare(number) for number in range(10))
        assert huge.counts().pending > 1500
        huge.cancel()
    counts = huge.counts()
    assert (counts.pending, counts.succeeded + counts.cancelled) == (0, 3000)


def test_the_first_hundred_failures_are_raised_and_all_can_be_read(t):
    with pytest.raises(ExceptionGroup, match="130 errors") as raised, t.app.group() as g:
        g.enqueue_many(call for n in range(130) for call in (t.fail.prepare(n), t.echo.prepare(n)))
    assert (len(raised.value.exceptions), raised.value.total) == (100, 130)
    assert all(error.matches(LookupError) for error in raised.value.exceptions)
    assert sorted(int(error.message) for error in g.errors()) == list(range(130))


def test_an_error_in_the_body_cancels_and_is_among_the_errors(farm, t, name):
    with pytest.raises(ExceptionGroup) as raised, t.app.group(concurrency=1) as g:
        g.enqueue_many([t.fail.prepare(1), t.hold.prepare(name), t.hold.prepare(name)])
        farm.wait_for(name)
        raise OSError("body")
    assert [type(error) for error in raised.value.exceptions] == [OSError, TaskFailed]
    assert g.counts() == GroupCounts(3, 0, 0, 0, 1, 2)


def test_a_failure_that_the_body_raises_too_is_counted_once(t):
    with pytest.raises(ExceptionGroup) as raised, t.app.group() as g:
        g.enqueue(t.fail, 1).result()
    assert (len(raised.value.exceptions), raised.value.total) == (1, 1)


def test_on_error_cancel_stops_the_jobs_and_the_body(farm, t, name):
    with pytest.raises(ExceptionGroup) as raised, t.app.group(on_error="cancel", concurrency=2) as g:
        held = g.enqueue(t.hold, name)
        farm.wait_for(name)
        g.enqueue(t.fail, "first")
        for number in itertools.count():
            g.enqueue(t.note, f"{name}-late", number)
    assert [error.message for error in raised.value.exceptions] == ["'first'"]
    assert farm.events(f"{name}-late") == []
    with pytest.raises(JobCancelled, match="of its group failed"):
        held.result()


def test_a_body_that_a_cancel_cuts_short_is_not_taken_for_done(t):
    with pytest.raises(ExceptionGroup) as raised, t.app.group() as g:
        g.cancel()
        g.enqueue(t.echo, 1)
    assert [type(error) for error in raised.value.exceptions] == [GroupClosed]


async def test_cancelling_the_driver_cancels_an_anonymous_group(farm, t, name):
    g = t.app.group(concurrency=1)

    async def drive():
        async with g:
            await g.aenqueue_many(t.hold.prepare(name) for _ in range(3))

    driver = asyncio.create_task(drive())
    await asyncio.to_thread(farm.wait_for, name)
    driver.cancel()
    await asyncio.wait([driver])
    assert driver.cancelled()
    wait_until(lambda: g.counts().cancelled == 3)


def test_hooks_run_once_for_each_final_outcome(t):
    resolved, rejected = [], []
    with t.app.group(on_resolved=resolved.append, on_rejected=rejected.append) as g:
        jobs = g.enqueue_many([t.flaky.prepare(), *(t.echo.prepare(number) for number in range(40))])
        failed = g.enqueue(t.fail, 1)
        next(g.as_completed())
        assert len(list(g.as_completed())) == len(list(g.as_completed())) == 42
        jobs.append(g.enqueue(t.echo, "last"))
    assert sorted(job.id for job in resolved) == sorted(job.id for job in jobs)
    assert [error.job_id for error in rejected] == [failed.id]


async def test_what_hooks_raise_is_aggregated(t):
    async def on_resolved(job):
        raise OSError(await job.aresult())

    def on_rejected(error):
        raise error

    with pytest.raises(ExceptionGroup) as raised:
        async with t.app.group(on_resolved=on_resolved, on_rejected=on_rejected, concurrency=1) as g:
            await g.aenqueue_many([t.echo.prepare("a"), t.fail.prepare(1), t.echo.prepare("b")])
    assert [type(error) for error in raised.value.exceptions] == [OSError, TaskFailed, OSError]


async def test_an_interrupted_hook_loses_no_other_outcome(t):
    seen = []

    async def on_resolved(job):
        seen.append(job)
        if len(seen) == 1:
            patience.reschedule(0)
            await asyncio.Event().wait()

    async with t.app.group(on_resolved=on_resolved) as g:
        jobs = await g.aenqueue_many(t.echo.prepare(number) for number in range(5))
        await asyncio.gather(*(job.aresult() for job in jobs))
        completed = g.as_completed()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as patience:
                await anext(completed)
        assert {job async for job in completed} == set(jobs)
    assert (len(seen), set(seen)) == (5, set(jobs))


def test_as_completed_streams_and_goes_on_after_a_break(farm, t, name):
    with t.app.group() as g:
        slow = g.enqueue(t.hold, name)
        quick = g.enqueue_many(t.echo.prepare(number) for number in range(5))
        wait_until(lambda: g.counts().succeeded == 5)
        completed = g.as_completed()
        assert {*itertools.islice(completed, 2), *itertools.islice(completed, 3)} == set(quick)
        farm.open(name)
        assert list(completed) == [slow]


def test_the_bar_shows_counts_rate_and_eta(t, capsys):
    with t.app.group(progress=True, id="[/bold] x", on_rejected=id) as g:
        g.enqueue_many(t.invert.prepare(number) for number in range(9))
    shown = capsys.readouterr()
    assert shown.out == ""
    assert all(part in shown.err for part in ("[/bold] x", "9/9", "/s", "1 failed", "ETA")), shown.err


def test_a_unique_crawl_of_cyclic_links_ends(farm, t, name):
    with t.app.group() as g:
        first = g.enqueue(t.ring.using(unique=True), name, 0, 25)
        first.result()
        assert g.enqueue(t.ring.using(unique=True), name, at=0, size=25) == first
    assert sorted(values(farm, name)) == list(range(25))


def test_outside_a_group_uniqueness_ends_with_the_outcome(farm, t, name):
    hold = t.hold.using(unique=name)
    first = hold.enqueue(name, 1)
    assert hold.enqueue(name, 2) == first
    farm.open(name)
    assert first.result() == 1
    assert hold.enqueue(name, 3).result() == 3


def test_then_runs_once_after_failures(farm, t, name):
    with pytest.raises(ExceptionGroup), t.app.group(on_error="cancel") as g:
        final = g.then(t.note.prepare(name, 1))
        assert g.then(t.note.prepare(name, 2)) == final
        g.enqueue(t.fail, 1)
    assert final.result() == 1
    assert values(farm, name) == [1]


def test_a_generator_streams_to_any_handle_while_it_runs(farm, t, name):
    job = t.count.enqueue(name)
    updates = t.app.job(job.id).updates()
    assert next(updates) == "first"
    farm.open(name)
    assert (list(updates), job.result()) == (["second"], "end")


async def test_only_the_latest_updates_are_kept(t):
    job = await t.acount.aenqueue(1200)
    await job.aresult()
    assert [value async for value in job.updates()] == list(range(200, 1200))


def test_progress_comes_from_a_process_and_ends_with_a_failure(t):
    assert list(t.steps.enqueue().updates()) == [{"done": 1, "of": 2}, "nearly"]
    assert list(t.echo.enqueue(1).updates()) == []
    with pytest.raises(rqlimit.JobNotFound):
        list(t.app.job("none").updates())
