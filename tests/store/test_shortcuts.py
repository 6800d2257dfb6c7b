"""The scripts' shortcuts change nothing: one random history gives the same replies and state without them."""

import copy
import os
import random

import pytest

from rqlimit.store import controls, scripts
from rqlimit.store.controls import Declaration
from rqlimit.store.exchanges import report
from rqlimit.store.header import Batching, read_header
from rqlimit.store.submissions import Placing
from tests.support.rig import ERROR, Rig, rate

pytestmark = pytest.mark.real_redis

SEEDS = range(int(os.environ.get("RQLIMIT_SHORTCUT_SEEDS", "3")))
QUEUES = ("default", "other")

# Serving in bulk takes fewer steps, so neither side may run out of them.
NO_BUDGET = ("CLAIM_STEPS = 300", "CLAIM_STEPS = 1000000")
ONE_LANE_AT_A_TIME = ("math.min(most, room - count)", "1")
NOTHING_DEFERRED = ("tree.move_later(lane, digits(score))", "tree.move(lane, digits(score))")
ALWAYS_CONFIGURE = ("if not is_same or state.cut", "if true or state.cut")
EXPIRE_AT_ONCE = ("    rates.configure(gate)\n", "    rates.configure(gate) rates.total(gate)\n")


def replacing(*changes):
    assert all(old in scripts.definition("exchange") for old, _ in changes)

    def mutate(source):
        for old, new in changes:
            source = source.replace(old, new)
        return source

    return mutate


def new_jobs(rig, choose):
    jobs = []
    for _ in range(choose.randint(1, 60)):
        gates = {}
        for gate, chance in (
            ("slots", 0.4),
            ("calls", 0.4),
            (f"tenant={choose.randrange(25)}", 0.6),
            (f"model={choose.randrange(3)}", 0.3),
        ):
            if choose.random() < chance:
                gates[gate] = choose.choice([1, 1, 1, 0.5, 3])
        header = {
            "gates": gates,
            "queue": choose.choices(QUEUES, [5, 1])[0],
            "priority": choose.choices([0, 1, -1], [10, 1, 1])[0],
            "fair": choose.choice(["", "", f"f{choose.randrange(12)}"]),
            "batch": Batching(3, 20) if choose.random() < 0.03 else None,
        }
        placing = Placing(delay=choose.randint(1, 300)) if choose.random() < 0.1 else None
        jobs += [rig.submission(placing, **header) for _ in range(choose.choice([1, 2, 5]))]
    return jobs


def exchange(rig, choose, running):
    worker = choose.choice("vw")
    reports, succeeded = [], []
    for job, gates in list(running[worker].items()):
        lot = choose.random()
        if lot < 0.3:
            continue
        del running[worker][job]
        if lot < 0.34:
            reports.append(report("retry", job, ERROR, delay=choose.randint(0, 50)))
        elif lot < 0.36:
            reports.append(report("release", job, unused=True))
        elif lot < 0.363:
            reports.append(report("defer", job, delay=30, pause=gates[:1]))
        else:
            if lot < 0.45 and gates:
                reports.append(report("settle", job, gate=gates[0], change=choose.choice([-0.5, 1])))
            elif lot < 0.5:
                reports.append(report("redate", job))
            succeeded.append(job)
    reply = rig.exchange(
        choose.choice([1, 7, 50, 200]),
        worker=worker,
        queues=choose.sample(QUEUES, 2),
        reports=reports,
        succeeded=succeeded,
        lead_ms=choose.choice([0, 0, 30]),
    )
    started = [job.decode() for job in reply.claims[::3]]
    for job, record in zip(started, reply.claims[1::3], strict=True):
        header = read_header(record.partition(b"\n")[0])
        running[worker][job] = [] if header.batch else sorted(header.gates)
    return started, reply.wait_ms


def save(rig, running):
    keys = rig.redis.keys(rig.key("*"))
    dumps = {key: dump for key in keys if (dump := rig.redis.dump(key))}  # It may have expired since.
    return dumps, copy.deepcopy((rig.numbers, running))


def fail_over(rig, dumps, workers):
    """Lose all writes since `save`. Returns the jobs that were running then."""
    rig.redis.delete(*rig.redis.keys(rig.key("*")))
    for key, dump in dumps.items():
        rig.redis.restore(key, 0, dump)
    rig.numbers, running = copy.deepcopy(workers)
    return running


def history(rig, seed):
    """Yields what can be seen after each step.

    No job is oversize and ageing is set once, as those sweeps draw turns in an order that Redis chooses.
    """
    choose, running, ids = random.Random(seed), {"v": {}, "w": {}}, []
    rig.declare(
        slots=Declaration(choose.choice([5, 60])),
        calls=rate(choose.choice([40, 400]), 200, burst=choose.choice([0, 40]), adaptive=seed % 3 == 0),
        tenant=choose.choice([Declaration(4), rate(8, 200, burst=8)]),
        model=rate(60, 300, burst=30),
    )
    rig.run(controls.change_queue, "default", {"aging": choose.choice([False, 50])})
    for step in range(150):
        if step % 10 == 0:
            saved = save(rig, running)
        lot, seen = choose.random(), None
        if lot < 0.15:
            ids += rig.submit(new_jobs(rig, choose))
        elif lot < 0.19:
            name, key = choose.choice([("slots", None), ("calls", None), ("tenant", None), ("model", "1")])
            rig.change_limit(name, key, size=choose.choice([False, 3, 30]))
        elif lot < 0.22:
            running = fail_over(rig, *saved)
        elif lot < 0.25 and ids:
            seen = rig.manage("cancel", "", *choose.sample(ids, min(len(ids), 10)))
        else:
            seen = exchange(rig, choose, running)
        yield seen, rig.counts(), rig.due()
        rig.advance(choose.choice([0, 0.3, 4, 25, 120]))


def assert_alike(seed, one, other):
    with one, other:
        for step, (seen, expected) in enumerate(zip(history(one, seed), history(other, seed), strict=True)):
            assert seen == expected, f"step {step}"


@pytest.mark.parametrize("seed", SEEDS)
def test_functions_do_what_scripts_do(own_server, seed):
    server = own_server()
    assert_alike(seed, Rig(server.url), Rig(server.add_user("app", "secret", "~*", "+@all", "-fcall")))


@pytest.mark.parametrize("seed", SEEDS)
def test_serving_in_bulk_keeps_the_order(redis_url, seed):
    singly = replacing(NO_BUDGET, ONE_LANE_AT_A_TIME, NOTHING_DEFERRED)
    assert_alike(seed, Rig(redis_url, replacing(NO_BUDGET)), Rig(redis_url, singly))


@pytest.mark.parametrize("seed", SEEDS)
def test_expiring_buckets_late_admits_the_same_jobs(redis_url, seed):
    assert_alike(seed, Rig(redis_url), Rig(redis_url, replacing(ALWAYS_CONFIGURE, EXPIRE_AT_ONCE)))
