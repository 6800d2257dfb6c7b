"""A state machine that does everything to the scripts that clients, workers and operators can."""

import math
import sys

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from rqlimit._errors import LeaseLost
from rqlimit.store import controls, exchanges
from rqlimit.store.controls import Declaration
from rqlimit.store.exchanges import report
from rqlimit.store.header import Batching, Header, read_header
from rqlimit.store.submissions import Placing
from tests.model import promises
from tests.model.promises import BOUNDED, FREE, KEPT, ORDER, TURNS, Snapshot
from tests.model.world import Job, World, limit_of, require
from tests.support.rig import ERROR, Rig, rate

LIMITS = {
    "slots": Declaration(3),
    "tenant": Declaration(2),
    "calls": rate(4),
    "tokens": rate(6, burst=6),
    "order": Declaration(1, ordered=True),
    "polite": rate(4, adaptive=True),
    "shy": rate(3, 300, first_delay=200),
    "late": Declaration(2),  # No worker has declared it at first.
}
KEYED = {"tenant": "abc", "tokens": "ab", "order": "ab", "shy": "ab"}
BATCHING = Batching(3, 100, {"slots": True, "tokens": True})
QUEUES = ("default", "other")
OLD, ACQUIRER = 0, 3  # Among the workers: one that knows no task, and a process that calls acquire().
LEASE_MS = 1000
NEVER_SILENT = 10**12

picks = st.integers(0, 59)
costs = st.sampled_from([1, 1, 1, 2, 3, 0.5])
uses = st.lists(st.tuples(picks, picks, costs), max_size=3)
wants = st.sampled_from([0, 1, 2, 8, 8])
plans = st.sampled_from([QUEUES, QUEUES[:1], QUEUES[1:], QUEUES[::-1]])
ENDINGS = ["succeed", "fail", "retry", "release", "unused", "snooze", "defer", "refile", "stray"]
INTERIM = ["refund", "debt", "redate", "suspend", "resume"]


def pick(items, number):
    return items[number % len(items)] if items else None


def some(kinds):
    return st.lists(st.tuples(st.sampled_from(kinds), picks, picks), min_size=1, max_size=3)


class Scheduler(RuleBasedStateMachine):
    def __init__(self, url, mutate=str):
        super().__init__()
        self.rig = Rig(url, mutate)
        self.world = World(self.rig)
        self.limits = []
        self.names = (f"w{number}" for number in range(1000))
        self.workers = [self._join(index) for index in range(4)]
        self.rig.run(exchanges.renew, self.workers, NEVER_SILENT)
        self.group, self.last_token, self.last_place = "", 0, 0

    @initialize(limits=st.lists(st.sampled_from(list(LIMITS)), min_size=1, max_size=4, unique=True))
    def choose_limits(self, limits):
        """A few limits in each history, so that jobs meet at them."""
        self.limits = limits
        for name in limits:
            if name != "late":
                self._declare(name)

    @invariant()
    def promises_hold(self):
        self._snapshot().check()
        heads = self.world.heads()
        for job in self.world.jobs.values():
            if job not in heads:
                job.passed_by.clear()

    # Producers

    @rule(
        jobs=st.lists(
            st.tuples(
                uses, st.sampled_from([0, 0, 0, 1, -1]), st.sampled_from(["", "", "x"]), st.integers(1, 4)
            ),
            min_size=1,
            max_size=4,
        ),
        queue=st.sampled_from([*QUEUES, "default"]),
        kind=st.sampled_from(["now", "now", "now", "delay", "at", "batch", "group"]),
        number=picks,
    )
    def enqueue(self, jobs, queue, kind, number):
        self._tick()
        rig, world, submissions = self.rig, self.world, []
        group = self._open_group(1 + number % 2) if kind == "group" else ""
        delay = pick([30, 400, 1500], number) if kind == "delay" else None
        at = (rig.wall // 10**6 + number % 3) * 10**6 + 500 if kind == "at" else None
        for wanted, priority, fair, count in jobs:
            gates = self._gates(wanted) | ({f"~{group}": 1} if group else {})
            header = {"queue": queue, "gates": gates, "priority": priority, "fair": fair, "group": group}
            made = [
                rig.submission(Placing(delay, at), batch=BATCHING if kind == "batch" else None, **header)
                for _ in range(count)
            ]
            if at:  # Ids must not be what keeps equal times in order.
                made = [(f"{999_999 - int(job_id[1:])}", *rest) for job_id, *rest in made]
            for job_id, *_ in made:
                job, place = Job(job_id, batch=kind == "batch", **header), self._place()
                job.ticket = place if at else 0
                if at or delay:
                    world.schedule(job, at + rig.now - rig.wall if at else place + delay * 1000)
                else:
                    world.wait(job, place)
            submissions += made
        rig.submit(submissions)

    @rule(number=picks)
    def cancel(self, number):
        if job := self._pick_job(number):
            require(self.rig.manage("cancel", "no", job.id) == [job.state != "f"], KEPT, "cancel", job)
            self.world.cancel(job)

    @rule(number=picks, priority=st.integers(-1, 2))
    def reprioritize(self, number, priority):
        if job := self._pick_job(number):
            is_waiting = job.state in ("queued", "scheduled")
            require(self.rig.manage("priority", priority, job.id) == [is_waiting], ORDER, job)
            if is_waiting:
                job.priority = priority
                job.passed_by.clear()
            if job.state == "scheduled":
                self.world.schedule(job, job.run_at)

    @rule(number=picks)
    def look(self, number):
        """Looking must change nothing, although it reads the job's gates."""
        if job := self._pick_job(number):
            is_due = job.run_at <= self.rig.now
            expected = {"scheduled": "queued" if is_due else "scheduled", "queued": "queued"}.get(job.state)
            fate = self.rig.fate(job.id)
            require(job.state == "f" or fate == (expected or "running"), KEPT, fate, job)

    @rule(number=picks)
    def retry_failed(self, number):
        self._tick()
        if job := pick(self.world.having("f"), number):
            require(self.rig.manage("retry", "", job.id) == [1], KEPT, job)
            gates = {gate: cost for gate, cost in job.gates.items() if not gate.startswith("~")}
            fresh = Job(job.id, job.queue, gates, job.priority, job.fair, batch=job.batch)
            self.world.wait(fresh, self._place())

    # Workers

    @rule(worker=st.integers(0, 2), want=st.sampled_from([8, 1, 3]), plan=plans, repeat=st.booleans())
    def claim(self, worker, want, plan, repeat):
        self._exchange(worker, [], want, plan, repeat)

    @rule(worker=picks, actions=some(["succeed"]), want=wants, plan=plans)
    def succeed(self, worker, actions, want, plan):
        self._exchange(self._busy(worker), actions, want, plan)

    @rule(worker=picks, actions=some(ENDINGS), want=wants, plan=plans, repeat=st.booleans())
    def end_runs(self, worker, actions, want, plan, repeat):
        self._exchange(self._busy(worker), actions, want, plan, repeat)

    @rule(worker=picks, actions=some(INTERIM), want=wants, plan=plans, repeat=st.booleans())
    def report_while_running(self, worker, actions, want, plan, repeat):
        self._exchange(self._busy(worker), actions, want, plan, repeat)

    @rule(worker=st.integers(0, 2), ms=st.sampled_from([40, 130, 270, 520]), rounds=st.integers(1, 5))
    def work_for_a_while(self, worker, ms, rounds):
        for number in range(rounds):
            self.rig.advance(ms)
            self._exchange(worker, [("succeed", number, 0)] * 2, 8, QUEUES)
            self.promises_hold()

    @rule(actions=some(["ask", "ask", "withdraw"]), repeat=st.booleans())
    def acquire(self, actions, repeat):
        self._exchange(ACQUIRER, actions, 8, (), repeat)

    @rule(index=st.integers(0, 3), how=st.sampled_from(["stopped", "crashed", "lost"]))
    def lose_lease(self, index, how):
        self._tick()
        rig, worker = self.rig, self.workers[index]
        late = rig.request(worker, 8, succeeded=[job.id for job in self.world.claimed(worker)])
        if how == "lost":
            rig.advance(LEASE_MS)
            while rig.run(exchanges.renew, set(self.workers) - {worker}, NEVER_SILENT)[0]:
                pass
        else:
            rig.run(exchanges.dismiss, worker, crash="a signal" if how == "crashed" else None)
        self.world.lose(worker, how)
        self.workers[index] = self._join(index)
        try:
            rig.run(exchanges.exchange, worker, late)
        except LeaseLost:
            return
        require(False, KEPT, "a report under a lost lease was accepted")

    # Operators and time

    @rule(name=picks, key=st.none() | picks, size=st.sampled_from([False, 0, 1, 2, 5]))
    def resize(self, name, key, size):
        self._override(self.world.sizes, name, key, size, size=size)

    @rule(name=picks, key=st.none() | picks, ms=st.sampled_from([False, False, 300, math.inf]))
    def pause_limit(self, name, key, ms):
        self._tick()
        paused = ms and ({"by": "test"} if ms == math.inf else {"by": "test", "length": ms})
        ends = ms and (self.rig.now // 1000 + ms) * 1000
        self._override(self.world.pauses, name, key, ends, paused=paused)

    @rule(
        queue=st.sampled_from(QUEUES),
        change=st.sampled_from(
            [
                *({"size": size} for size in (1, 3, False)),
                *({"aging": aging} for aging in (500, False)),
                *({"paused": paused} for paused in ({"by": "test"}, False)),
            ]
        ),
    )
    def change_queue(self, queue, change):
        self._tick()
        self.rig.run(controls.change_queue, queue, change)
        self.world.queues[queue].update(change)
        self._after_control()

    @rule()
    def deploy(self):
        self._declare("late")

    @rule(action=st.sampled_from(["stop", "seal"]))
    def end_group(self, action):
        self._tick()
        group, self.group = self.group, ""
        if group:
            self.rig.group(group, action, "stopped")
        if group and action == "stop":
            self.world.declared[f"~{group}"] = Declaration(0)
            for job in [job for job in self.world.jobs.values() if job.group == group]:
                self.world.cancel(job)
            self._after_control()

    @rule(ms=st.sampled_from([5, 60, 260, 1030, 5000]))
    def pass_time(self, ms):
        self.rig.advance(ms)

    @rule(ms=st.sampled_from([700, 3_600_000]))
    def step_clock_back(self, ms):
        self.rig.step_back(ms)
        self.world.promote()
        for job in self.world.having("scheduled"):
            if job.ticket and not job.ran:
                job.run_at += ms * 1000

    def teardown(self):
        with self.rig:
            if sys.exception() is None and self.limits:
                self._lift_restrictions()
                self._drain()
                self.rig.manage("purge", "", *(job.id for job in self.world.having("f")))
                leftovers = self.rig.leftovers()
                require(not leftovers, BOUNDED, leftovers)

    def _lift_restrictions(self):
        """Pauses that end by themselves are left to do so."""
        world = self.world
        self.deploy()
        self.end_group("seal")
        for scopes, setting in ((world.sizes, "size"), (world.pauses, "paused")):
            for (limit, gate), value in list(scopes.items()):
                if setting == "size" or value == math.inf:
                    self.rig.change_limit(limit, gate and gate.partition("=")[2], **{setting: False})
                    del scopes[limit, gate]
        for queue in QUEUES:
            self.change_queue(queue, {"paused": False})

    def _drain(self):
        """Workers that act only on wake-ups and due times must finish everything."""
        world = self.world
        for _ in range(2000):
            snapshot = self._snapshot()
            snapshot.check()
            if all(job.state == "f" for job in world.jobs.values()):
                return
            if busy := [index for index, worker in enumerate(self.workers) if world.claimed(worker)]:
                count = len(world.claimed(self.workers[busy[0]]))
                self._exchange(busy[0], [("succeed", 0, 0)] * count, 30, QUEUES)
            elif f"~{self.workers[ACQUIRER]}" in snapshot.tokens:
                self._exchange(ACQUIRER, [], 30, ())
            elif snapshot.tokens & set(QUEUES):
                self._exchange(1, [], 30, QUEUES)
            elif snapshot.due < world.now + 3_600_000_000 * 12:
                self.rig.advance(max(0, snapshot.due - world.now) / 1000)
                self._exchange(1, [], 30, QUEUES)
            else:  # Jobs that a worker did not know are found by the slow poll.
                require(
                    any(job.stray for job in world.jobs.values()), TURNS, "wedged", world.jobs, snapshot.gates
                )
                self._exchange(1, [], 30, QUEUES)
        require(False, TURNS, "the backlog never drains", world.jobs)

    def _exchange(self, index, actions, want, plan, repeat=False):
        self._tick()
        rig, world, worker = self.rig, self.world, self.workers[index]
        plan = (f"~{worker}",) if index == ACQUIRER else plan
        reports, succeeded = [], []
        for kind, number, detail in actions:
            for said in self._act(index, kind, number, detail):
                (succeeded if isinstance(said, str) else reports).append(said)
        rig.redis.delete(*(rig.key(f"wake:{queue}") for queue in plan))  # as a worker that was woken has
        request = rig.request(worker, want, plan, reports, succeeded)
        reply = rig.run(exchanges.exchange, worker, request)
        world.promote()
        started = self._accept(worker, reply, plan)
        require(started <= want, promises.SLOTS, "more jobs than free slots", reply)
        doomed = {job.id.encode() for job in world.claimed(worker) if job.doomed}
        require(set(reply.cancels[::2]) == doomed, KEPT, "cancels", reply)
        if started < want and reply.wait_ms != 0:
            self._check_idle(index, plan[-1], reply)
        if repeat:
            again = rig.run(exchanges.exchange, worker, request)
            claimed = sorted(job.id.encode() for job in world.claimed(worker))
            require(again.state == b"repeat" and sorted(again.claims[::3]) == claimed, KEPT, "repeat", again)

    def _accept(self, worker, reply, plan):
        world, runs = self.world, {}
        for job_id, record in zip(reply.claims[::3], reply.claims[1::3], strict=True):
            job, (text, _, payload) = world.jobs.get(job_id.decode()), record.partition(b"\n")
            require(job and job.state in ("queued", "resuming") and job.queue in plan, KEPT, job_id, job)
            header = read_header(text)
            is_intact = job.worker == worker if job.state == "resuming" else job.queue[0] == "~" or payload
            require(is_intact and header.gates == job.gates, KEPT, record, job)
            require(header.attempt == job.attempt, FREE, "an attempt was used", header, job)
            runs.setdefault(header.rider or job.id, []).append(job)
        for leader, *riders in runs.values():
            total = dict(leader.needs)
            for gate in total:
                if limit_of(gate) in BATCHING.summed:
                    total[gate] += sum(rider.gates[gate] for rider in riders)
            require(
                len(riders) < BATCHING.size and all(job.lane == leader.lane for job in riders), ORDER, riders
            )
            promises.check_start(world, leader, total)
            for job in (leader, *riders):
                promises.check_place(world, job)
                job.passed_by.clear()
                world.start(job, worker, *((total,) if job is leader else ({}, leader)))
        require(reply.first_token > self.last_token, KEPT, "fencing tokens must rise", reply)
        self.last_token = reply.first_token + len(reply.claims) // 3 - 1
        return len(runs)

    def _check_idle(self, index, queue, reply):
        """A worker with free slots is going to sleep. Later queues of a plan may have stirred earlier ones."""
        snapshot, worker = self._snapshot(), self.workers[index]
        snapshot.check()
        for job in snapshot.startable():
            is_for_others = job.state == "resuming" or job.stray
            require(job.queue != queue or is_for_others, TURNS, "left waiting", job, snapshot.gates)
        require(queue not in snapshot.tokens, FREE, "woken for nothing", queue)
        if snapshot.due < self.rig.now + 2_000_000 and (index == ACQUIRER or snapshot.keeper in ("", worker)):
            require(0 <= reply.wait_ms * 1000 - (snapshot.due - self.rig.now) < 1000, FREE, "wait", reply)

    def _act(self, index, kind, number, detail):
        """Change the world as one action of a worker should. Yields reports, and the ids of successes."""
        world, worker = self.world, self.workers[index]
        if kind == "ask":
            gates = self._gates([(number, detail, 1 + detail % 2)])
            job = Job(self.rig.new_id(), f"~{worker}", gates)
            world.wait(job, self._place())
            yield report(
                "ask", job.id, Header("acquire", job.queue, gates=gates, permit=True, result_ttl=0).encode()
            )
        elif index == ACQUIRER and kind not in INTERIM[:3]:
            mine = [job for job in world.jobs.values() if job.queue == f"~{worker}"]
            if job := pick(mine if kind == "withdraw" else world.claimed(worker), number):
                if unused := detail % 2 == 1 and self._is_unsettled(job):
                    self._refund_all(job)
                world.end_run(job)
                world.conclude(job, "c")
                yield report("withdraw", job.id, unused=unused)
        elif job := pick([job for job in world.claimed(worker) if not job.leader], number):
            if kind in INTERIM:
                yield from self._interim(job, kind, detail)
            else:
                kind = "release" if kind == "stray" and index != OLD else kind
                for item in [job, *(rider for rider in world.claimed(worker) if rider.leader is job)]:
                    yield self._ending(item, kind, detail)

    def _interim(self, job, kind, detail):
        world = self.world
        gate = pick(list(job.grants), detail)
        if kind == "refund" and gate:
            grant = job.grants.pop(gate)
            change = grant.cost / (1 + detail % 2)
            world.refund(gate, grant, change)
            yield report("settle", job.id, gate=gate, change=-change)
        elif kind == "debt" and gate:
            del job.grants[gate]
            world.charge(gate, 1 + detail % 4)
            yield report("settle", job.id, gate=gate, change=1 + detail % 4)
        elif kind == "redate" and self._is_unsettled(job):
            self._refund_all(job)
            job.grants = {gate: world.charge(gate, job.took[gate]) for gate in job.grants}
            yield report("redate", job.id)
        elif kind in ("suspend", "resume") and job.state == "running" and not job.batch:
            job.state = "away"
            yield report("suspend", job.id)
        if kind == "resume" and job.state == "away":
            job.state = "resuming"
            self._place()
            yield report("resume", job.id)

    def _ending(self, job, kind, detail):
        world, details, now = self.world, {}, self.rig.now
        delay = pick([20, 300, 1200], detail)
        if kind in ("unused", "refile", "stray") and self._is_unsettled(job):
            self._refund_all(job)
            details["unused"] = True
        elif kind in ("retry", "snooze", "defer"):
            details["delay"] = delay
        if kind == "defer":
            details["pause"] = [gate for gate in job.gates if gate[0] != "~"][: detail % 4]
            for gate in details["pause"]:
                world.retry_at[gate] = max(world.retry_at[gate], (now // 1000 + delay) * 1000)
        if kind == "refile":
            added = self._gates([(detail, detail // 4, 1)])
            details["gates"] = job.gates | {gate: 1 for gate in added if limit_of(gate) != "order"}
        if world.end_run(job):
            job.ran |= kind not in ("refile", "stray") and "unused" not in details
            job.attempt += kind == "retry"
            job.gates, job.stray = details.get("gates", job.gates), kind == "stray"
            is_held_back = any(gate not in job.kept for gate in details.get("pause", ()))
            if kind in ("succeed", "fail"):
                world.conclude(job, kind[0])
            elif "delay" in details and not is_held_back:
                job.ticket = 0
                world.schedule(job, self._place() + delay * 1000)
            else:
                world.wait(job)
        if kind == "succeed":
            return job.id
        return report("release" if kind == "unused" else kind, job.id, ERROR, **details)

    def _is_unsettled(self, job):
        return all(gate in job.grants for gate in job.took if self.world.declaration(gate).period)

    def _refund_all(self, job):
        for gate, grant in job.grants.items():
            self.world.refund(gate, grant, grant.cost)

    def _gates(self, wanted):
        gates = {}
        for name, key, cost in wanted:
            name = pick(self.limits, name)
            gate = f"{name}={pick(KEYED[name], key)}" if name in KEYED else name
            gates[name] = gate, min(cost, LIMITS[name].size)
        return dict(gates.values())

    def _override(self, scopes, name, key, value, **changes):
        name = pick(self.limits, name)
        key = None if key is None or name not in KEYED else pick(KEYED[name], key)
        self.rig.change_limit(name, key, **changes)
        scope = name, key and f"{name}={key}"
        scopes[scope] = value
        if value is False:
            del scopes[scope]
        self._after_control()

    def _after_control(self):
        """Controls do the chores, and may give lanes new turns."""
        self.world.promote()
        for job in self.world.jobs.values():
            job.passed_by.clear()

    def _declare(self, name):
        self.rig.declare(**{name: LIMITS[name]})
        self.world.declared[name] = LIMITS[name]
        self._after_control()

    def _open_group(self, size):
        self.group = self.group or f"g{self.rig.new_id()}"
        self.rig.group(self.group, "open", {"size": size, "ttl": 60_000})
        self.world.declared[f"~{self.group}"] = Declaration(size)
        return self.group

    def _join(self, index):
        worker = next(self.names)
        self.rig.join(worker, () if index in (OLD, ACQUIRER) else ("task",), LEASE_MS)
        return worker

    def _busy(self, number):
        return (
            pick([index for index, each in enumerate(self.workers) if self.world.claimed(each)], number) or 0
        )

    def _pick_job(self, number):
        self._tick()
        return pick([job for job in self.world.jobs.values() if job.queue in QUEUES], number)

    def _snapshot(self):
        return Snapshot(self.rig, self.world, self.workers)

    def _place(self):
        self.last_place = max(self.rig.now, self.last_place + 1)
        return self.last_place

    def _tick(self):
        """Calls take time, and do not fall on whole milliseconds."""
        self.rig.advance(1.009)
