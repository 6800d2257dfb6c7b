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


def test_a_build_without_fencing_is_caught(tmp_path):
    history = run_trial(
        tmp_path, seed=1, jobs=400, fault_count=2, broken="fencing", kinds=["partition"], patience=3
    )
    assert checker.check(history).keys() & {"one_outcome_each", "outcomes_are_of_the_last_run"}


def test_a_build_without_replay_is_caught(tmp_path):
    kinds = ["withhold_producer_reply"]
    history = run_trial(tmp_path, seed=1, jobs=400, fault_count=2, broken="replay", kinds=kinds, patience=5)
    assert any(len(outcomes) > 1 for outcomes in history.outcomes.values())
    assert "one_outcome_each" in checker.check(history)
