"""The program that enqueues the workload and awaits its results: `producer SEED JOBS SECONDS`."""

import asyncio
import collections
import contextlib
import itertools
import random
import sys
import time

import rqlimit
from rqlimit import EnqueueUncertain, JobCancelled, JobNotFound, RedisUnavailable, TaskFailed
from tests.chaos import rules
from tests.chaos import workload as tasks
from tests.chaos.workload import app, record

MODES = [rqlimit.Debounce, rqlimit.Throttle, rqlimit.Audit, rqlimit.Sample]
PARENTS, CHILDREN = 5, 4


async def patiently(action, *arguments):
    """Make a call again, for as long as Redis is out of reach."""
    while True:
        with contextlib.suppress(RedisUnavailable, EnqueueUncertain):
            return await action(*arguments)
        await asyncio.sleep(0.1)


class Producer:
    """Jobs come in bursts, so that each limit is pressed against. All choices are drawn before any await."""

    def __init__(self, seed, scope):
        self.random = random.Random(seed)
        self.spawn = scope.create_task
        self.numbers = itertools.count()
        self.turns = collections.defaultdict(asyncio.Lock)
        self.groups = []

    async def produce(self, jobs, seconds):
        bursts = {
            self.quick: 12,
            self.threaded: 6,
            self.isolated: 2,
            self.keyed: 6,
            self.narrow: 3,
            self.rated: 2,
            self.ordered: 5,
            self.delayed: 2,
            self.cancelled: 2,
            self.polling: 1,
            self.batched: 2,
            self.merged: 2,
            self.pooled: 1,
            self.waiting: 1,
            self.group: 2,
            self.countdown: 1,
            self.additions: 2,
        }
        deck = [burst for burst, copies in bursts.items() for _ in range(copies)]
        hand, began, sent, rounds = list(bursts), time.monotonic(), 0, 0
        while sent < jobs:
            due = seconds * sent / jobs
            await asyncio.sleep(began + due - time.monotonic())
            if due >= rounds * rules.LEASE / 2:
                sent += self.long(rounds)
                rounds += 1
            hand = hand or self.random.sample(deck, len(deck))
            sent += hand.pop()()

    # Each of these starts a burst, and returns the least number of jobs that it makes.

    def quick(self):
        task = tasks.quick.using(priority=self.random.choice([0, 0, 0, 5]))
        return self.send([task.prepare(self.failures(0.02)) for _ in range(60)])

    def threaded(self):
        return self.send([tasks.threaded.prepare(0.002, self.failures(0.05)) for _ in range(25)])

    def isolated(self):
        return self.send([tasks.isolated.prepare(0.02) for _ in range(5)])

    def keyed(self):
        keys, draw = self.random.sample(range(50), 2), self.random.choice
        calls = [tasks.keyed.prepare(draw(keys), draw([1, 1, 2, 4]), self.failures(0.05)) for _ in range(12)]
        return self.send(calls)

    def narrow(self):
        return self.send([tasks.narrow.prepare(0.01) for _ in range(12)])

    def rated(self):
        key, draw = self.random.randrange(8), self.random.choice
        return self.send([tasks.rated.prepare(key, draw([1, 1, 2]), self.failures(0.05)) for _ in range(20)])

    def ordered(self):
        key = self.random.randrange(10)
        calls = [tasks.ordered.prepare(key, self.failures(0.1)) for _ in range(6)]

        async def in_turn():
            async with self.turns[key]:
                await self.enqueue(calls, line=key)

        self.spawn(in_turn())
        return len(calls)

    def delayed(self):
        delay = self.random.uniform(0.1, 1.5 * rules.LEASE)
        return self.send([tasks.quick.using(delay=delay).prepare() for _ in range(20)], delay=delay)

    def cancelled(self):
        """The cancel finds them scheduled, queued, running or ended."""
        until, pause = time.monotonic() + 0.3, self.random.uniform(0, 0.4)
        calls = [tasks.lingering.prepare(until), tasks.threaded.prepare(0.2), tasks.keyed.prepare(0, 1)]
        calls += [tasks.narrow.prepare(0.1), tasks.quick.using(delay=0.3).prepare()]

        async def cancel():
            jobs = await self.enqueue(calls)
            await asyncio.sleep(pause)
            for job in jobs:
                record("cancel", job=job.id, granted=await patiently(job.acancel))

        self.spawn(cancel())
        return len(calls)

    def polling(self):
        return self.send([tasks.polling.prepare() for _ in range(10)])

    def batched(self):
        ids = [f"item-{next(self.numbers)}" for _ in range(35)]
        return self.send([tasks.batched.using(job_id=each).prepare(each) for each in ids])

    def merged(self):
        mode = self.random.choice(MODES)
        task, key = tasks.merged.using(coalesce=mode(0.1, key="key")), f"merge-{next(self.numbers)}"

        async def call_repeatedly():
            for version in range(6):
                facts = {"key": key, "version": version, "keeps_first": mode is rqlimit.Throttle}
                try:
                    job = await task.aenqueue(key, version)
                except (RedisUnavailable, EnqueueUncertain):
                    record("merge", job=None, **facts)
                else:
                    record("merge", job=job.id, **facts)
                    record("enqueued", job=job.id)
                    self.spawn(self.collect(job))
                await asyncio.sleep(0.03)

        self.spawn(call_repeatedly())
        return 1

    def pooled(self):
        return self.send([tasks.pooled.prepare() for _ in range(15)])

    def waiting(self):
        return self.send([tasks.waiting.prepare() for _ in range(3)])

    def countdown(self):
        counter = rqlimit.Counter(f"countdown-{next(self.numbers)}", app)
        ids = [f"{counter.name}-{index}" for index in range(10)]
        calls = [tasks.counted.using(job_id=each).prepare(counter.name) for each in ids]

        async def count_down():
            await patiently(counter.aset, len(ids))
            jobs = await patiently(rqlimit.aenqueue_many, calls)
            await patiently(counter.await_zero)
            zero_at = time.monotonic()
            for job in jobs:
                await self.collect(job)
            record("countdown", jobs=ids, zero_at=zero_at, value=await patiently(counter.aget))

        self.spawn(count_down())
        return len(calls)

    def additions(self):
        async def add():
            async with self.turns["additions"]:
                for _ in range(10):
                    try:
                        record("added", value=await rqlimit.Counter("additions", app).aadd())
                    except RedisUnavailable:
                        record("added", value=None)

        self.spawn(add())
        return 0

    def group(self):
        self.groups.append(f"group-{next(self.numbers)}")
        self.spawn(self.drive(self.groups[-1]))
        return PARENTS * (1 + CHILDREN) + 1

    def long(self, number):
        until = time.monotonic() + self.random.uniform(1, 2) * rules.LEASE
        holder = [tasks.pinned, tasks.stubborn][number % 2].prepare(number % 4, until)
        calls = [tasks.lingering.prepare(until), tasks.lingering.prepare(until - rules.LEASE), holder]
        return self.send(calls + [tasks.narrow.prepare(0, until)] * (number % 4 == 0))

    def failures(self, share):
        return self.random.randint(1, rules.RETRIES + 1) if self.random.random() < share else 0

    def send(self, calls, **facts):
        self.spawn(self.enqueue(calls, **facts))
        return len(calls)

    async def enqueue(self, calls, **facts):
        """After an error the calls make new jobs. Those that were not acknowledged may run or not."""
        sent_at = time.monotonic()
        jobs = await patiently(rqlimit.aenqueue_many, calls)
        for job in jobs:
            record("enqueued", job=job.id, sent_at=sent_at, **facts)
            self.spawn(self.collect(job))
        return jobs

    async def collect(self, job):
        try:
            record("seen", job=job.id, status="succeeded", token=await patiently(job.aresult))
        except JobCancelled:
            record("seen", job=job.id, status="cancelled", token=None)
        except JobNotFound:
            record("seen", job=job.id, status="not found", token=None)
        except TaskFailed as error:
            token = int(error.message) if error.matches(tasks.Planned) else None
            record("seen", job=job.id, status="failed", token=token)

    async def drive(self, name):
        """After an outage that is too long for it, it attaches again, as a restarted program would."""
        parents = [tasks.parent.prepare(f"{name}-{index}", CHILDREN) for index in range(PARENTS)]

        async def attach():
            heard = []
            hooks = {
                "on_resolved": lambda job: heard.append(job.id),
                "on_rejected": lambda error: heard.append(error.job_id),
            }
            try:
                async with app.group(id=name, concurrency=rules.SLOTS["group"], **hooks) as group:
                    final = await group.athen(tasks.finale.prepare(name))
                    for job in [final, *await group.aenqueue_many(parents)]:
                        record("enqueued", job=job.id)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            return group, final, heard

        group, final, heard = await patiently(attach)
        counts = vars(await patiently(group.acounts))
        record("group", name=name, size=PARENTS * (1 + CHILDREN), counts=counts, heard=heard, final=final.id)
        await self.collect(final)

    async def let_groups_expire(self):
        async def shorten(name):
            async with app.group(id=name, ttl="200ms", on_rejected=lambda _: None):
                pass

        for name in self.groups:
            await patiently(shorten, name)


async def main(seed, jobs, seconds):
    async with asyncio.TaskGroup() as scope:
        producer = Producer(seed, scope)
        await producer.produce(jobs, seconds)
    await producer.let_groups_expire()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
