"""Random histories against the real scripts, and against scripts that are broken on purpose.

For a longer search with new seeds: RQLIMIT_MODEL_EXAMPLES=2000 pytest tests/model -k histories
"""

import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.errors import FlakyFailure
from hypothesis.stateful import run_state_machine_as_test

from rqlimit.store import scripts
from tests.model.machine import Scheduler
from tests.model.world import Broken

pytestmark = pytest.mark.real_redis

# Each is named for the promise that it breaks.
MUTATIONS = {
    "1 a repeated exchange is applied again": (
        'number <= last_number and "repeat"',
        'number <= last_number and "ok"',
    ),
    "1 a lost lease drops its jobs": ('crashes.suspect(job, ending == "crashed")', "jobs.delete(job)"),
    "2 a limit admits one more": ("< gate.size + 5e-7", "< gate.size + 1 + 5e-7"),
    "2 a queue's semaphore is ignored": ("elseif not queue.size then", "elseif true then"),
    "3 the window is not consulted": ("or window_admits_at(gate, cost, reserved)", "or now"),
    "4 only the last gate is taken": (
        "gates.take(gate, costs[gate.id] or 0, place)",
        "gates.take(gate, depth == #path and costs[gate.id] or 0, place)",
    ),
    "5 a blocked queue wakes its workers": ("if has_branches(name) and queues.room", "if queues.room"),
    "5 RetryAfter uses an attempt": (
        "{ deferred_at = job.header.deferred_at or space.now,",
        "{ attempt = job.header.attempt + 1, deferred_at = space.now,",
    ),
    "6 a release opens nothing": ("if not gate.rate then\n    gates.open(gate)", "if not gate.rate then"),
    "6 a rate sets no timer": ("gates.remind(gate, ready)", ""),
    "6 a lane keeps its turn": (
        "move_later(lane, digits(score))",
        "move_later(lane, -lane.priority * STRICT)",
    ),
    "7 priorities are ignored": ("return turn - lane.priority * STRICT", "return turn"),
    "7 equal times are ordered by id": ("jobs.edit(job, { ticket = jobs.ticket(place) })", ""),
    "8 idle gates are kept": ("return matters_until > now", "return true"),
}


def explore(url, mutate=str, **options):
    chosen = settings(stateful_step_count=50, suppress_health_check=list(HealthCheck), **options)
    run_state_machine_as_test(lambda: Scheduler(url, mutate), settings=chosen)


@pytest.mark.timeout(0 if "RQLIMIT_MODEL_EXAMPLES" in os.environ else 300)
def test_random_histories_keep_every_promise(redis_url):
    examples = os.environ.get("RQLIMIT_MODEL_EXAMPLES")
    explore(redis_url, max_examples=int(examples or 60), derandomize=not examples)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", MUTATIONS)
def test_a_broken_script_is_caught(redis_url, name):
    right, wrong = MUTATIONS[name]
    assert any(scripts.definition(script).count(right) == 1 for script in ("exchange", "enqueue", "dismiss"))
    with pytest.raises((Broken, FlakyFailure)) as caught:
        explore(
            redis_url,
            lambda source: source.replace(right, wrong),
            max_examples=500,
            phases=[Phase.generate],
            report_multiple_bugs=False,
        )
    # A lease's jobs are handed back in an order of Redis's choosing, so a failure may not repeat.
    assert all(isinstance(error, Broken) for error in getattr(caught.value, "exceptions", [caught.value]))
