"""What should be true, kept by plain bookkeeping. It has no tree, turns or timers, and never picks a job."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from rqlimit.store.controls import Declaration


class Broken(AssertionError):
    """The scripts have broken a promise."""


def require(condition, promise, *facts):
    if not condition:
        raise Broken(f"{promise}: {facts}")


@dataclass(eq=False)
class Job:
    id: str
    queue: str
    gates: dict
    priority: int = 0
    fair: str = ""
    group: str = ""
    batch: bool = False
    run_at: int = 0
    ticket: int = 0  # its enqueue order, if it was given `at=`
    state: str = "queued"  # or scheduled, running, away, resuming; or an outcome's code
    attempt: int = 0
    crashes: int = 0
    losses: int = 0
    ran: bool = False
    stray: bool = False
    doomed: bool = False  # cancelled while it runs
    worker: str = ""
    leader: "Job | None" = None
    took: dict = field(default_factory=dict)
    kept: dict = field(default_factory=dict)
    grants: dict = field(default_factory=dict)  # those that have been neither settled nor redated
    passed_by: set = field(
        default_factory=set
    )  # lanes that started a job while this one was first in its own

    @property
    def needs(self):
        if self.state == "resuming":
            return {gate: cost for gate, cost in self.gates.items() if gate.startswith("~")}
        return {gate: cost for gate, cost in self.gates.items() if gate not in self.kept}

    @property
    def lane(self):
        if self.state == "resuming":
            return self.queue, self.worker, self.group
        return self.queue, self.priority, self.fair, self.batch, self.stray, frozenset(self.needs)

    @property
    def rank(self):
        return math.inf if self.state == "resuming" else self.priority

    @property
    def holds(self):
        is_away = self.state in ("away", "resuming")
        held = {gate: cost for gate, cost in self.took.items() if not (is_away and gate.startswith("~"))}
        return {**self.kept, **held}


@dataclass
class Grant:
    at: int
    cost: float


def limit_of(gate):
    return gate.partition("=")[0]


class World:
    """Times are microseconds on the namespace's clock."""

    def __init__(self, clock):
        self._clock = clock
        self.jobs = {}  # unfinished or failed
        self.ended = []  # whose outcomes have not been checked yet
        self.declared = {}
        self.sizes = {}  # an operator's, by (limit, gate or None)
        self.pauses = {}  # their ends, by the same
        self.retry_at = defaultdict(int)
        self.first_wanted = {}
        self.grants = defaultdict(list)
        self.queues = defaultdict(dict)
        self.tallies = defaultdict(Counter)  # of each group's outcomes

    @property
    def now(self):
        return self._clock.now

    def having(self, *states):
        return [job for job in self.jobs.values() if job.state in states]

    def claimed(self, worker):
        return [job for job in self.having("running", "away", "resuming") if job.worker == worker]

    def heads(self):
        """The first job of each lane, counting jobs that are due and not yet promoted."""
        heads = {}
        waiting = self.having("queued", "scheduled", "resuming")
        for job in sorted(waiting, key=lambda job: (job.run_at, job.ticket)):
            if job.state != "scheduled" or job.run_at <= self.now:
                heads.setdefault(job.lane, job)
        return list(heads.values())

    def declaration(self, gate):
        return self.declared.get(limit_of(gate), Declaration(0))

    def size(self, gate):
        limit = limit_of(gate)
        if limit not in self.declared:
            return 0
        return self.sizes.get((limit, gate), self.sizes.get((limit, None), self.declared[limit].size))

    def shut_until(self, gate):
        pauses = (self.pauses.get((limit_of(gate), scope), 0) for scope in (gate, None))
        return max(*pauses, self.retry_at[gate]) if self.size(gate) else math.inf

    def used(self, gate):
        return sum(job.holds.get(gate, 0) for job in self.jobs.values())

    def window(self, gate):
        declaration = self.declaration(gate)
        return (declaration.period + declaration.margin) * 1000

    def spent(self, gate, window):
        return sum(grant.cost for grant in self.grants[gate] if grant.at > self.now - window)

    def running(self, queue):
        return sum(job.queue == queue and not job.leader for job in self.having("running"))

    def room(self, queue, resuming=False):
        settings = self.queues[queue]
        room = (settings.get("size") or math.inf) - self.running(queue)
        if resuming:
            return room
        reserved = sum(job.queue == queue for job in self.having("resuming"))
        return 0 if settings.get("paused") else room - reserved

    def counts(self):
        counts = Counter()
        for job in self.jobs.values():
            states = {
                "scheduled": ["retrying" if job.ran else "scheduled"],
                "queued": ["stray" if job.stray else "queued"],
                "running": ["riding" if job.leader else "running"],
                "away": ["away"],
                "resuming": ["away", "resuming"],
            }
            counts.update(f"{state} {job.queue}" for state in states.get(job.state, ()))
            if job.state in ("queued", "resuming"):
                counts.update(f"backlog {limit_of(gate)}" for gate in job.needs)
            for gate, cost in job.holds.items():
                counts[f"used {limit_of(gate)}"] += round(cost * 1_000_000)
        return {name: count for name, count in counts.items() if count}

    def wait(self, job, run_at=None):
        """Put a job in line: at a new time, or in its old place."""
        if run_at is not None:
            job.run_at = run_at
        self.jobs[job.id] = job
        job.state = "queued"
        for gate in job.gates:
            self.first_wanted.setdefault(gate, self.now)

    def schedule(self, job, run_at):
        self.wait(job, run_at)
        job.state = "scheduled" if run_at > self.now else "queued"

    def promote(self):
        for job in self.having("scheduled"):
            if job.run_at <= self.now:
                job.state = "queued"

    def start(self, job, worker, costs, leader=None):
        if job.state != "resuming":
            job.worker, job.leader, job.took = worker, leader, dict(costs)
            rates = [gate for gate in costs if self.declaration(gate).period]
            job.grants = {gate: self.charge(gate, costs[gate]) for gate in rates}
        job.state = "running"

    def charge(self, gate, cost):
        self.grants[gate].append(Grant(self.now, cost))
        return self.grants[gate][-1]

    def refund(self, gate, grant, amount):
        if self.now // 1000 <= (grant.at + self.window(gate)) // 1000:
            grant.cost -= amount

    def end_run(self, job):
        """Returns whether the job goes on."""
        job.kept |= {gate: cost for gate, cost in job.took.items() if self.declaration(gate).ordered}
        job.took, job.grants, job.leader, job.stray = {}, {}, None, False
        if job.doomed:
            self.conclude(job, "c")
        return not job.doomed

    def conclude(self, job, code):
        job.state, job.kept = code, {}
        self.ended.append(job)
        self.tallies[job.group][code] += 1
        if code != "f":
            del self.jobs[job.id]

    def cancel(self, job):
        if job.state in ("queued", "scheduled"):
            self.conclude(job, "c")
        elif job.state != "f":
            job.doomed = True

    def lose(self, worker, how):
        """A lease has ended: "stopped", "crashed" or "lost"."""
        claimed = self.claimed(worker)
        for job in claimed:
            if self.end_run(job):
                job.ran = True
                self.wait(job)
                if how == "crashed" and len(claimed) == 1:
                    job.crashes += 1
                elif how != "stopped":
                    job.losses += 1
        for job in self.having("queued"):
            if job.queue == f"~{worker}":
                self.conclude(job, "c")
            elif job.crashes == 3 or job.losses == 10:
                self.conclude(job, "f")
