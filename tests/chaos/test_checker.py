"""Each check is shown a sound history with one thing made wrong, and must be the only one to object."""

import subprocess
import sys

import pytest

from tests.chaos import checker, faults
from tests.chaos.builds import BREAKS, ROOT, build
from tests.chaos.history import History, Outcome


class Story:
    """Builds a history. Each run has a process to itself, and tokens count up from 1."""

    def __init__(self):
        self.notes, self.journals, self.outcomes = [], [], []
        self.keys = {"meta": {"ttl": None, "fields": ["clock"]}, "outcome:x": {"ttl": 60}}

    def note(self, event, at=0, **facts):
        self.notes.append({"event": event, "at": at, **facts})

    def fault(self, kind, began, ended, machine="a", children=None):
        self.note("fault", ended, kind=kind, began=began, machine=machine, children=children)

    def run(self, job, began, ended, how="returned", *, child=1, hooks=None, pause=0, **facts):
        facts = {"token": len(self.journals) + 1, "jobs": [job], "task": "t", "attempt": 1, **facts}
        token = facts["token"]
        end = (
            {"event": "beat"}
            if how == "killed"
            else {"event": "end", "token": token, "how": how, "pause": pause}
        )
        self.journals.append(
            [
                {"event": "process", "at": 0, "worker": "a.1", "child": child, "hooks": hooks is not None},
                *({"event": "hook", "at": began, "token": token, "name": name} for name in hooks or ()),
                {"event": "start", "at": began, **facts},
                {**end, "at": ended},
            ]
        )
        return token

    def job(self, job, began=10, ended=11, **facts):
        """A run, and the success that it gives its job."""
        self.outcomes.append((job, Outcome("succeeded", self.run(job, began, ended, **facts))))

    def group(self, *, finale_at=12, finales=("end",), **wrong):
        self.job("member", group="g")
        for job in finales:
            self.job(job, finale_at, 13, after="g")
        counts = {"total": 1, "pending": 0, "running": 0, "succeeded": 1, "failed": 0, "cancelled": 0}
        facts = {"name": "g", "size": 1, "heard": ["member"], "final": "end", **wrong}
        self.note("group", **{**facts, "counts": counts | facts.get("counts", {})})

    def objections(self):
        census = [{"event": "keys", "at": 99, "keys": self.keys}] if self.keys else []
        return set(checker.check(History([self.notes + census, *self.journals], self.outcomes)))


@pytest.fixture
def story():
    return Story()


def test_a_sound_history_passes(story):
    story.note("enqueued", job="x", sent_at=1, delay=5)
    story.run("x", 6, 7, "snoozed", pause=1)
    story.run("x", 8, 9, "raised", hooks=["before", "raised"])
    story.job("x", attempt=2, hooks=["before", "returned"])
    story.note("seen", job="x", status="succeeded", token=3)
    story.group()
    assert story.objections() == set()


def test_an_acknowledged_job_with_no_outcome(story):
    story.note("enqueued", job="x")
    assert story.objections() == {"no_job_is_lost"}


def test_a_second_outcome(story):
    story.job("x")
    story.outcomes *= 2
    assert story.objections() == {"one_outcome_each"}


@pytest.mark.parametrize(("status", "token"), [("succeeded", 2), ("not found", None)])
def test_a_caller_who_got_something_else(story, status, token):
    story.job("x")
    story.note("seen", job="x", status=status, token=token)
    assert story.objections() == {"one_outcome_each"}


def test_the_outcome_of_a_superseded_run(story):
    story.fault("partition", 10, 13)
    story.job("x")
    story.run("x", 12, 13)
    assert story.objections() == {"outcomes_are_of_the_last_run"}


@pytest.mark.parametrize(
    "outcome",
    [
        Outcome("succeeded", 7),
        Outcome("failed", 1),
        Outcome("failed", None, "WorkerLost"),
        Outcome("cancelled"),
    ],
)
def test_an_outcome_that_nothing_caused(story, outcome):
    story.run("x", 10, 11)
    story.outcomes.append(("x", outcome))
    assert story.objections() == {"outcomes_are_of_the_last_run"}


def test_a_granted_cancel_that_did_not_hold(story):
    story.job("x")
    story.note("cancel", job="x", granted=True)
    assert story.objections() == {"outcomes_are_of_the_last_run"}


@pytest.mark.parametrize(
    ("fault", "excuses"),
    [
        (("kill_worker", 11, 11), True),
        (("kill_redis", 11, 12, None), True),
        (("kill_child", 11, 11, "a", [1]), True),
        (("kill_child", 11, 11, "a", [2]), False),
        (("kill_worker", 11, 11, "b"), False),
        (("kill_worker", 5, 5), False),
        (("kill_worker", 15, 15), False),
        (("lose_replies", 10, 12), False),
        (("flush_scripts", 11, 11, None), False),
        (("partition_producer", 10, 13, "producer"), False),
    ],
)
def test_only_a_fault_that_reached_a_run_excuses_another(story, fault, excuses):
    story.fault(*fault)
    story.run("x", 10, 11)
    story.job("x", 20, 21)
    assert story.objections() == (set() if excuses else {"no_needless_run"})


@pytest.mark.parametrize(("killed_at", "excuses"), [(15, True), (30, False)])
def test_a_silent_run_may_have_been_killed_at_any_time_before_the_next(story, killed_at, excuses):
    story.fault("kill_worker", killed_at, killed_at)
    story.run("x", 10, 11, "killed")
    story.job("x", 20, 21)
    assert story.objections() == (set() if excuses else {"no_needless_run"})


def test_a_fault_uses_no_attempt(story):
    story.fault("kill_worker", 11, 11)
    story.run("x", 10, 11, "killed")
    story.job("x", 20, 21, attempt=2)
    assert story.objections() == {"no_needless_run"}


def test_a_delay_cut_short(story):
    story.note("enqueued", job="x", sent_at=9, delay=1.1)
    story.job("x")
    assert story.objections() == {"nothing_starts_early"}


def test_a_snooze_cut_short(story):
    story.run("x", 8, 9, "snoozed", pause=1.1)
    story.job("x")
    assert story.objections() == {"nothing_starts_early"}


@pytest.mark.parametrize(
    ("holds", "began", "fits"),
    [
        ({"tenant/1": 1}, 10.5, True),
        ({"tenant/1": 2}, 10.5, False),
        ({"tenant/2": 2}, 10.5, True),
        ({"tenant/1": 2}, 11, True),
    ],
)
def test_slots_count_by_key_and_weight(story, holds, began, fits):
    story.job("x", holds={"tenant/1": 2})
    story.job("y", began, 12, holds=holds)
    assert story.objections() == (set() if fits else {"slots_are_never_exceeded"})


@pytest.mark.parametrize(
    ("kind", "frozen", "other_began", "is_excused"),
    [
        ("freeze_worker", 1, 13, True),
        ("freeze_worker", 3, 13, False),
        ("freeze_worker", 1, 10.5, False),
        ("freeze_worker", 1, 16, False),
        ("freeze_supervisor", 1, 13, False),
        ("partition", 1, 13, False),
    ],
)
def test_only_a_frozen_run_is_excused_and_only_meanwhile(story, kind, frozen, other_began, is_excused):
    story.fault(kind, 11, 14, children=[frozen])
    story.run("x", 10, 17, "killed", holds={"pin/1": 1})
    story.job("x", other_began, other_began + 0.1, child=2, holds={"pin/1": 1})
    assert story.objections() == (set() if is_excused else {"slots_are_never_exceeded"})


@pytest.mark.parametrize(("cost", "began", "fits"), [(5, 11.4, True), (6, 11.4, False), (6, 11.6, True)])
def test_a_rate_holds_in_windows_that_begin_anywhere(story, cost, began, fits):
    story.job("x", 10.5, 10.5, draws={"quota/1": 15})
    story.job("y", began, began, draws={"quota/1": cost})
    assert story.objections() == (set() if fits else {"rates_are_never_exceeded"})


def test_a_job_that_overtakes_a_retry_on_its_ordered_key(story):
    story.note("enqueued", job="x", line=1)
    story.note("enqueued", job="y", line=1)
    story.run("x", 1, 2, "raised")
    story.job("y", 3, 4)
    story.job("x", attempt=2)
    assert story.objections() == {"ordered_keys_keep_their_order"}


def test_a_token_given_twice(story):
    story.job("x", token=5)
    story.job("y", token=5)
    assert story.objections() == {"tokens_increase"}


def test_tokens_that_start_over(story):
    story.job("x", token=5)
    story.note("enqueued", job="y", sent_at=12)
    story.job("y", 13, 14, token=4)
    assert story.objections() == {"tokens_increase"}


@pytest.mark.parametrize(
    "wrong",
    [
        {"counts": {"succeeded": 2}},
        {"counts": {"running": 1}},
        {"size": 2, "counts": {"total": 2}},
        {"heard": ["member", "member"]},
        {"finales": ()},
        {"finales": ("end", "again")},
        {"finale_at": 10.5},
    ],
)
def test_an_inexact_group(story, wrong):
    story.group(**wrong)
    assert story.objections() == {"groups_are_exact"}


@pytest.mark.parametrize("keeps_first", [True, False])
@pytest.mark.parametrize("version", [0, 1])
def test_merged_calls(story, keeps_first, version):
    for call in (0, 1):
        story.note("merge", job="x", key="k", version=call, keeps_first=keeps_first)
    story.job("x", version=version)
    assert story.objections() == (
        set() if keeps_first == (version == 0) else {"merged_calls_run_the_right_one"}
    )


@pytest.mark.parametrize(
    ("values", "is_sound"),
    [([1, 2], True), ([1, None, 2, 4], True), ([1, 3], False), ([1, 1], False), ([None, 2, 4], False)],
)
def test_additions(story, values, is_sound):
    for value in values:
        story.note("added", value=value)
    assert story.objections() == (set() if is_sound else {"counters_count_once"})


@pytest.mark.parametrize(("zero_at", "value"), [(9, 0), (12, -1)])
def test_a_wrong_countdown(story, zero_at, value):
    story.job("x")
    story.note("countdown", jobs=["x"], zero_at=zero_at, value=value)
    assert story.objections() == {"counters_count_once"}


def test_a_tick_that_every_worker_enqueued(story):
    for worker in range(4):
        story.job(f"tick-{worker}", 10 + worker / 10, 10.05 + worker / 10, task="tick")
    assert story.objections() == {"one_job_for_each_tick"}


def test_an_oversize_batch(story):
    jobs = list("abcdefghijk")
    token = story.run("a", 10, 11, jobs=jobs)
    story.outcomes += [(job, Outcome("succeeded", token)) for job in jobs]
    assert story.objections() == {"batches_fit"}


@pytest.mark.parametrize("steps", [["open", "open"], ["open", "close", "use"]])
def test_a_misused_resource(story, steps):
    for step in steps:
        story.note("resource", name="r", step=step)
    assert story.objections() == {"resources_are_shared_and_open"}


@pytest.mark.parametrize("hooks", [[], ["before"], ["before", "raised"], ["before", "returned", "returned"]])
def test_wrong_hooks(story, hooks):
    story.job("x", hooks=hooks)
    assert story.objections() == {"hooks_surround_each_run"}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"gates": {"ttl": None, "fields": ["pin=1"]}},
        {"outcome:x": {"ttl": 10**7}},
        {"limits": {"ttl": None, "fields": ["pin", "~group-1"]}},
    ],
)
def test_leftovers(story, keys):
    story.keys = keys
    assert story.objections() == {"no_key_is_left"}


def test_a_worker_that_gave_up(story):
    story.job("x")
    story.note("exit", worker="a.1", status=1)
    assert story.objections() == {"processes_behave"}


def test_the_checker_imports_nothing_of_rqlimit():
    program = "import sys, tests.chaos.checker, tests.chaos.history; sys.exit('rqlimit' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


def test_a_seed_settles_the_plan_and_every_kind_comes_first():
    assert faults.plan(1, 50) == faults.plan(1, 50) != faults.plan(2, 50)
    assert {fault.kind for fault in faults.plan(1, len(faults.KINDS))} == set(faults.KINDS)


def test_a_patch_that_does_not_fit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(BREAKS, "stale", [("store/lua/exchange.lua", "no such text", "")])
    with pytest.raises(AssertionError, match="does not fit"):
        build(tmp_path, "stale")
