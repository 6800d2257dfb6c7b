"""The real scripts under a clock that a test moves, driven through the store's operations."""

import itertools
import uuid

import msgpack
import redis

from rqlimit.store import controls, exchanges, results, submissions
from rqlimit.store.controls import Declaration
from rqlimit.store.exchanges import Exchange
from rqlimit.store.header import ErrorReport, Header, read_error
from rqlimit.store.store import Store
from rqlimit.store.submissions import Placing

DAY_MS = 86_400_000
ERROR = ErrorReport("ValueError", "on purpose", []).encode()
PERMANENT_KEYS = {"meta", "limits", "queues", "headers", "alarm"}
_REAL_CLOCK = 'redis.call("TIME")'
_FROZEN_CLOCK = '{ 0, redis.call("GET", "clock:" .. KEYS[1]) }'


def rate(size, period=1000, **options):
    return Declaration(size, period=period, margin=25, **options)


class Rig:
    """One namespace. `now` is its clock and `wall` is Redis's, both in microseconds."""

    def __init__(self, url, mutate=str):
        def patch(source):
            return mutate(source).replace(_REAL_CLOCK, _FROZEN_CLOCK)

        self.store = Store(url, f"rig-{uuid.uuid4().hex[:12]}", 60, patch)
        self.redis = redis.Redis.from_url(url, protocol=2, decode_responses=True, socket_timeout=60)
        self.key = self.store.key
        self.now = self.wall = 1_800_000_000_000_000
        self.numbers = {}
        self._ids = (f"j{number:06}" for number in itertools.count())
        self.advance(0)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.redis.delete(f"clock:{self.key('meta')}", *self.redis.keys(self.key("*")))
        self.redis.close()
        self.store.transport.close()

    def run(self, operation, *args, **options):
        return self.store.run(operation(self.store, *args, **options))

    def script(self, name, *arguments):
        def operation(store):
            return (yield store.script(name, *arguments))

        return self.run(operation)

    def advance(self, ms):
        self.now += round(ms * 1000)
        self._set_wall(self.wall + round(ms * 1000))

    def step_back(self, ms):
        self.script("upkeep")
        self._set_wall(self.wall - ms * 1000)
        self.script("upkeep")

    def _set_wall(self, micros):
        self.wall = micros
        self.redis.set(f"clock:{self.key('meta')}", micros)

    def declare(self, **limits):
        self.run(controls.declare, limits)

    def change_limit(self, name, key=None, **changes):
        self.run(controls.change_limit, name, key, changes)

    def manage(self, action, argument, *ids):
        return self.run(controls.manage, action, argument, ids)

    def group(self, group_id, action="look", argument=""):
        return self.run(controls.change_group, group_id, action, argument)

    def new_id(self):
        return next(self._ids)

    def submission(self, placing=None, task="task", **header):
        job_id = self.new_id()
        return job_id, Header(task, **header).encode(), (placing or Placing()).encode(), job_id.encode()

    def submit(self, jobs):
        for first in range(0, len(jobs), 250):
            assert self.run(submissions.enqueue, jobs[first : first + 250]) == {}
        return [job[0] for job in jobs]

    def enqueue(self, count=1, placing=None, **header):
        return self.submit([self.submission(placing, **header) for _ in range(count)])

    def join(self, worker, tasks=("task",), lease_ms=1000):
        self.run(exchanges.join, worker, {"lease": lease_ms}, tasks)
        self.numbers[worker] = 0

    def request(self, worker, want=0, queues=("default",), reports=(), succeeded=(), lead_ms=0):
        if worker not in self.numbers:
            self.join(worker)
        self.numbers[worker] += 1
        plan = " ".join(f"{queue} {want}" for queue in queues).encode()
        successes = [part for job_id in succeeded for part in (job_id, b"result")]
        return Exchange(self.numbers[worker], want, plan, reports, successes, lead_ms)

    def exchange(self, want=0, *, worker="w", **parts):
        return self.run(exchanges.exchange, worker, self.request(worker, want, **parts))

    def claim(self, want=100, **parts):
        """The ids of the jobs that start, in order."""
        return [job_id.decode() for job_id in self.exchange(want, **parts).claims[::3]]

    def due(self):
        """The microsecond at which the scripts next want to be called."""
        due = self.redis.hget(self.key("meta"), "due")
        return None if due == "never" else int(due)

    def run_out_timers(self):
        for _ in range(1000):
            if (due := self.due()) is None:
                return
            self.advance(max(1, (due - self.now) / 1000))
            self.script("upkeep")
        raise AssertionError("The timers never end.")

    def gate(self, gate):
        return self.gates().get(gate, {})

    def gates(self):
        states = self.redis.execute_command("HGETALL", self.key("gates"), NEVER_DECODE=True)
        return {gate.decode(): msgpack.unpackb(state) for gate, state in states.items()}

    def counts(self):
        return {name: int(count) for name, count in self.redis.hgetall(self.key("counts")).items()}

    def fate(self, job_id):
        """The job's status, "succeeded" or "cancelled", the name of its error, or None."""
        standing = self.run(results.inspect, job_id, full=True)
        if not standing or not standing.outcome:
            return standing and standing.status
        ends = {"s": "succeeded", "c": "cancelled"}
        return ends.get(chr(standing.outcome.code)) or read_error(standing.outcome.body).type_name

    def leftovers(self):
        """Dismiss the workers and let all time pass. Returns the keys that would then stay for no reason."""
        for worker in self.numbers:
            self.run(exchanges.dismiss, worker)
        self.run_out_timers()
        keys = self.redis.keys(self.key("*"))
        with self.redis.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.pttl(key)
            lasting = [key for key, ttl in zip(keys, pipeline.execute(), strict=True) if ttl == -1]
        return {key.removeprefix(self.store.prefix) for key in lasting} - PERMANENT_KEYS
