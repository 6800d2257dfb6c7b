"""The tasks. Each records its own runs, with the limits that it believes it is under, and returns its token."""

import asyncio
import contextlib
import os
import time
import uuid
from pathlib import Path

import rqlimit
from rqlimit import Concurrency, Rate, Retry, Snooze, current
from tests.chaos import rules
from tests.chaos.journal import Journal

BEAT_SECONDS = 0.05
HAS_HOOKS = "CHAOS_HOOKS" in os.environ  # Hooks take jobs off the fast path, so only some workers have them.

record = Journal(os.environ["CHAOS_JOURNALS"]).record
child_pid = int(os.environ.setdefault("CHAOS_CHILD", str(os.getpid())))  # A job's own process inherits it.
record("process", pid=os.getpid(), child=child_pid, worker=os.environ["CHAOS_WORKER"], hooks=HAS_HOOKS)

app = rqlimit.App(timeout=6)
tenant, memory, cores, pin, batches = (
    Concurrency(name, rules.SLOTS[name]) for name in ("tenant", "memory", "cores", "pin", "batches")
)
account = Concurrency("account", 1, ordered=True)
quota, shared = (
    Rate(name, size, per=rules.RATE_PERIOD, burst=size, margin="250ms") for name, size in rules.RATES.items()
)
retry = Retry(rules.RETRIES, backoff=0.05)
through_outages = Retry(20, backoff=0.1, factor=1)  # for tasks that talk to Redis themselves


class Planned(Exception):
    pass


class Stopped(Exception):
    pass


@contextlib.contextmanager
def run(*, jobs=None, failures=0, **facts):
    """Record a run, and give its token. It fails at its end in the job's first `failures` attempts."""
    job = current()
    token = job.fencing_token
    record("start", token=token, jobs=jobs or [job.job_id], task=job.task_name, attempt=job.attempt, **facts)
    try:
        yield token
        if job.attempt <= failures:
            raise Planned(token)
    except Snooze as snooze:
        record("end", token=token, how="snoozed", pause=snooze.seconds)
        raise
    except (Stopped, asyncio.CancelledError):
        record("end", token=token, how="stopped")
        raise
    except Exception as error:
        record("end", token=token, how="raised", error=type(error).__name__)
        raise
    record("end", token=token, how="returned")


def naps(seconds, until):
    """A killed run cannot record its end, so a long one keeps showing that it is alive."""
    until = max(until, time.monotonic() + seconds)
    while (left := until - time.monotonic()) > BEAT_SECONDS:
        yield BEAT_SECONDS
        record("beat")
    yield max(0, left)


async def awork(seconds=0.0, until=0.0):
    for nap in naps(seconds, until):
        await asyncio.sleep(nap)


def work(seconds=0.0, until=0.0, *, heeds=True):
    for nap in naps(seconds, until):
        if heeds and current().cancelled:
            raise Stopped
        time.sleep(nap)


@app.task(name="quick", retry=retry)
async def quick(failures=0):
    with run(failures=failures) as token:
        return token


@app.task(name="threaded", retry=retry)
def threaded(seconds, failures=0):
    with run(failures=failures) as token:
        work(seconds)
        return token


@app.task(name="isolated", executor="process", limits=[cores])
def isolated(seconds):
    with run(holds={"cores": 1}) as token:
        work(seconds)
        return token


@app.task(name="keyed", limits=[tenant.by("key"), memory.costing("weight")], retry=retry)
async def keyed(key, weight, failures=0):
    with run(holds={f"tenant/{key}": 1, "memory": weight}, failures=failures) as token:
        await awork(0.01)
        return token


@app.task(name="narrow", queue="narrow")
def narrow(seconds, until=0.0):
    with run(holds={"narrow": 1}) as token:
        work(seconds, until)
        return token


@app.task(name="rated", limits=[quota.by("key").costing("cost"), shared], retry=retry)
async def rated(key, cost, failures=0):
    with run(draws={f"quota/{key}": cost, "shared": 1}, failures=failures) as token:
        return token


@app.task(name="ordered", limits=[account.by("key")], retry=retry)
async def ordered(key, failures=0):
    with run(holds={f"account/{key}": 1}, failures=failures) as token:
        await awork(0.002)
        return token


# These three outlast a lease. They end at a set time, so a run and the one that replaces it would overlap.


@app.task(name="lingering")
async def lingering(until):
    with run() as token:
        await awork(until=until)
        return token


@app.task(name="pinned", limits=[pin.by("key")])
async def pinned(key, until):
    with run(holds={f"pin/{key}": 1}) as token:
        await awork(until=until)
        return token


@app.task(name="stubborn", limits=[pin.by("key")])
def stubborn(key, until):
    with run(holds={f"pin/{key}": 1}) as token:
        work(until=until, heeds=False)
        return token


@app.task(name="polling")
async def polling():
    mark = Path(os.environ["CHAOS_JOURNALS"], f"{current().job_id}.polled")
    with run() as token:
        if not mark.exists():
            mark.touch()
            raise Snooze(0.2)
        return token


@app.batch_task(name="batched", size=rules.BATCH_SIZE, wait="50ms", limits=[batches])
async def batched(job_ids: list[str]) -> list[int]:
    with run(jobs=job_ids, holds={"batches": 1}) as token:
        await awork(0.01)
        return [token] * len(job_ids)


@app.task(name="merged")
async def merged(key, version):
    with run(version=version) as token:
        return token


@rqlimit.resource(retain="200ms")
def connection():
    name = uuid.uuid4().hex
    record("resource", name=name, step="open")
    yield name
    record("resource", name=name, step="close")


@app.task(name="pooled")
def pooled():
    with run() as token, connection() as name:
        work(0.005)
        record("resource", name=name, step="use")
        return token


@app.task(name="waiting", retry=through_outages)
async def waiting():
    with run() as token:
        job = await quick.aenqueue()
        record("enqueued", job=job.id)
        record("seen", job=job.id, status="succeeded", token=await job.aresult())
        return token


@app.task(name="parent", retry=through_outages)
async def parent(name, children):
    group = current().group
    with run(group=group.id, holds={f"group/{group.id}": 1}) as token:
        calls = [child.using(unique=True).prepare(name, index) for index in range(children)]
        for job in await group.aenqueue_many(calls):
            record("enqueued", job=job.id)
        return token


@app.task(name="child")
def child(name, index):
    """The first of each parent's children fails."""
    group = current().group
    with run(group=group.id, holds={f"group/{group.id}": 1}, failures=index == 0) as token:
        work(0.005)
        return token


@app.task(name="finale")
async def finale(group):
    with run(after=group) as token:
        return token


@app.task(name="counted", retry=through_outages)
async def counted(counter):
    with run() as token:
        await rqlimit.Counter(counter).aadd(-1, once=current().job_id)
        return token


@app.task(name="tick", **({} if "CHAOS_NO_SCHEDULE" in os.environ else {"every": rules.TICK_SECONDS}))
async def tick():
    """Some runs last past the next tick, which must then be skipped."""
    with run(holds={"tick": 1}) as token:
        await awork(1.2 * rules.TICK_SECONDS if token % 4 == 0 else 0)
        return token


if HAS_HOOKS:
    app.before_job(lambda job: record("hook", name="before", token=job.fencing_token))
    app.on_success(lambda job, token: record("hook", name="returned", token=token))
    app.on_retry(lambda job, error: record("hook", name="raised", token=job.fencing_token))
    app.on_failure(lambda job, error: record("hook", name="raised", token=job.fencing_token))
