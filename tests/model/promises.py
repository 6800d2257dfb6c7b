"""The promises, as checks of what the scripts did against the world as it should be.

Safety rests on the world alone. Whether a job is rightly left waiting also depends on holds and pacing times,
which are the scheduler's to choose. Those are read from Redis, and the drain at the end shows that they pass.
"""

import json
import math

from tests.model.world import require

KEPT = "1: nothing is lost"
SLOTS = "2: concurrency is bounded"
RATES = "3: rates hold in any window"
WHOLE = "4: all or nothing"
FREE = "5: waiting is free"
TURNS = "6: keys take turns, and nothing that could start is left waiting"
ORDER = "7: order"
BOUNDED = "8: everything is bounded"


def check_start(world, job, costs):
    """The job is about to take these costs."""
    is_resuming = job.state == "resuming"
    require(world.room(job.queue, is_resuming) > 0, SLOTS, "the queue is full or paused", job)
    for gate, cost in costs.items():
        declaration = world.declaration(gate)
        require(world.shut_until(gate) < world.now + 1000, SLOTS, "the gate is shut", gate, job)
        if declaration.period:
            require(world.spent(gate, world.window(gate)) + cost <= world.size(gate), RATES, gate, job)
            first_at = world.first_wanted[gate] + (declaration.first_delay or 0) * 1000
            require(first_at < world.now + 1000 or world.retry_at[gate], RATES, "first_delay", gate, job)
        else:
            require(world.used(gate) + cost <= world.size(gate), SLOTS, gate, job)
    if is_resuming or job.stray:  # These wait in trees of their own, which are served first.
        return
    heads = world.heads()
    for other in heads:
        if other.queue != job.queue or other is job or other.stray or other.batch or other.state != "queued":
            continue
        if _is_unopposed(world, other, heads):
            require(not _outranks(world, other, job), ORDER, "passed a better job", job, other)
            if other.priority == job.priority and not world.queues[job.queue].get("aging"):
                require(job.lane not in other.passed_by, TURNS, "passed twice", job, other)
        other.passed_by.add(job.lane)


def check_place(world, job):
    for other in world.having("queued"):
        if other.lane == job.lane:
            is_tied_and_earlier = other.run_at == job.run_at and 0 < other.ticket < job.ticket
            require(other.run_at >= job.run_at and not is_tied_and_earlier, ORDER, job, other)


def _outranks(world, job, other):
    interval = (world.queues[job.queue].get("aging") or math.inf) * 1000
    return job.priority - job.run_at // interval > other.priority - other.run_at // interval


def _is_unopposed(world, job, heads):
    """Whether the job fits, and no hold or refusal of another job could be in its way."""
    for gate, cost in job.needs.items():
        if world.declaration(gate).period or world.shut_until(gate) > world.now:
            return False
        rivals = [head for head in heads if gate in head.needs and head is not job]
        rival = max((head.needs[gate] for head in rivals), default=0)
        if world.used(gate) + max(cost, rival) + rival > world.size(gate) or any(
            head.batch for head in rivals
        ):
            return False
    return True


class Snapshot:
    """What Redis holds after a step."""

    def __init__(self, rig, world, workers):
        self._world = world
        self._workers = workers
        self._ended = [job for job in world.ended if job.state in "sfc" and not job.queue.startswith("~")]
        world.ended.clear()
        with rig.redis.pipeline(transaction=False) as read:
            for name in ("meta", "counts", "groups"):
                read.hgetall(rig.key(name))
            read.hkeys(rig.key("jobs")).keys(rig.key("wake:*"))
            read.mget([rig.key(f"outcome:{job.id}") for job in self._ended] + ["none"])
            for worker in workers:
                read.hkeys(rig.key(f"claims:{worker}"))
            meta, self._counts, self._groups, self._ids, tokens, self._outcomes, *self._claims = (
                read.execute()
            )
        self.gates = rig.gates()
        self.tokens = {key.removeprefix(rig.key("wake:")) for key in tokens}
        self.due = math.inf if meta["due"] == "never" else int(meta["due"])
        self.keeper = meta["keeper"]

    def check(self):
        self._check_jobs()
        self._check_books()
        self._check_wake_ups()

    def _check_jobs(self):
        world = self._world
        require(set(self._ids) == set(world.jobs), KEPT, "records", set(self._ids) ^ set(world.jobs))
        for job, outcome in zip(self._ended, self._outcomes, strict=False):
            require(outcome and outcome.startswith(f"{job.state}{job.attempt + 1} "), KEPT, outcome, job)
        for worker, claims in zip(self._workers, self._claims, strict=True):
            require(set(claims) - {""} == {job.id for job in world.claimed(worker)}, KEPT, worker, claims)
        for name, text in self._groups.items():
            group = json.loads(text)
            pending = sum(job.group == name and job.state != "f" for job in world.jobs.values())
            stored = [group[tally] for tally in ("pending", "succeeded", "failed", "cancelled")]
            require(stored == [pending, *(world.tallies[name][code] for code in "sfc")], KEPT, name, group)

    def _check_books(self):
        world = self._world
        for gate in {*self.gates, *(gate for job in world.jobs.values() for gate in job.holds)}:
            state = self.gates.get(gate, {})
            require(state.get("used", 0) == world.used(gate), WHOLE, gate, state, world.used(gate))
            if hold := state.get("hold"):
                holder = world.jobs.get(hold["job"])
                is_waiting = holder and holder.state in ("queued", "resuming") and gate in holder.needs
                require(is_waiting, TURNS, "a hold has outlived its job's wait", gate, hold)
        counts = {name: int(count) for name, count in self._counts.items()}
        require(counts == world.counts(), BOUNDED, "the counts are off", counts, world.counts())

    def _check_wake_ups(self):
        world = self._world
        for job in world.having("scheduled"):
            require(self.due <= job.run_at, FREE, "nobody will wake up for", job)
        if self.due > world.now:
            for job in self.startable():
                token = f"~{job.worker}" if job.state == "resuming" else job.queue
                require(job.stray or token in self.tokens, TURNS, "nobody is woken for", job, self.gates)

    def startable(self):
        """The jobs that fit, and whose wait neither a better refused job nor a live hold explains."""
        world = self._world
        heads = world.heads()
        return [
            job
            for job in heads
            if not job.batch
            and world.room(job.queue, job.state == "resuming") > 0
            and all(self._fits(gate, cost) for gate, cost in job.needs.items())
            and not any(self._is_explained(job, gate, heads) for gate in job.needs)
        ]

    def _is_explained(self, job, gate, heads):
        world = self._world
        hold = self.gates.get(gate, {}).get("hold")
        if not hold or hold["job"] == job.id:
            return False
        is_ageing = world.queues[job.queue].get("aging")
        better = [
            head
            for head in heads
            if head is not job and gate in head.needs and (is_ageing or head.rank >= job.rank)
        ]
        is_live = hold.get("lapses_at", math.inf) * 1000 > world.now
        reserved = hold["cost"] if is_live and any(head.id == hold["job"] for head in better) else 0
        return not self._fits(gate, job.needs[gate], reserved) or any(
            head.batch or not self._fits(gate, head.needs[gate], 0 if head.id == hold["job"] else reserved)
            for head in better
            if head.needs[gate] <= world.size(gate)
        )

    def _fits(self, gate, cost, reserved=0):
        """Whether there is room beyond doubt: a bucket keeps a grant for up to 1% of a window longer."""
        world, state = self._world, self.gates.get(gate, {})
        declaration, size = world.declaration(gate), world.size(gate)
        if world.shut_until(gate) > world.now or cost > size:
            return False
        if not declaration.period:
            return world.used(gate) + cost + reserved <= size
        if declaration.first_delay and "tat" not in state:
            return False
        burst = max(0, min(declaration.burst or 0, size) - cost) * world.window(gate) / size
        paced_at = max(float(state.get("tat", 0)) * 1000 - burst, state.get("first_at", 0) * 1000)
        spent = world.spent(gate, world.window(gate) * 1.01 + 3000)
        return paced_at + 2000 < world.now and spent + cost + reserved <= (cost if "cut" in state else size)
