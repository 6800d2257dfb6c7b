"""Short runs: the package passes, and copies with a safeguard cut out do not."""

import sys

import pytest

from tests.chaos import checker
from tests.chaos.faults import KINDS
from tests.chaos.trial import run_trial

pytestmark = [
    pytest.mark.usefixtures("needs_server_binary"),
    pytest.mark.timeout(300),
    pytest.mark.skipif(sys.platform != "linux", reason="needs one monotonic clock for all processes"),
]


def test_the_promises_hold_under_every_kind_of_fault(tmp_path):
    history = run_trial(tmp_path, seed=1, jobs=2000, fault_count=len(KINDS))
    assert checker.check(history) == {}, f"The logs and the history are in {tmp_path}"
    assert len(history.outcomes) >= 1000
    assert {fault["kind"] for fault in history.events["fault"]} >= set(KINDS)
    assert any(run.how == "killed" for run in history.runs)


@pytest.mark.parametrize(
    ("broken", "kind", "objections"),
    [
        ("fencing", "partition", {"one_outcome_each", "outcomes_are_of_the_last_run"}),
        ("replay", "withhold_producer_reply", {"one_outcome_each"}),
    ],
    ids=["fencing", "replay"],
)
def test_a_broken_build_is_caught(tmp_path, broken, kind, objections):
    """So few faults can all miss, as when they cut off idle workers. Another seed then aims them anew."""
    trials = (
        run_trial(tmp_path / str(seed), seed, 600, 3, broken=broken, kinds=[kind], patience=4)
        for seed in range(1, 5)
    )
    assert any(checker.check(history).keys() & objections for history in trials)
