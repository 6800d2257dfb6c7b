"""What happened in a run: the journals, and every outcome that Redis wrote to its append-only files."""

import collections
import json
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import hiredis
import msgpack

from tests.chaos.journal import read_journals

_STATUSES = {b"s": "succeeded", b"f": "failed", b"c": "cancelled"}


@dataclass
class Run:
    token: int
    jobs: list[str]
    task: str
    attempt: int
    began: float
    worker: str
    """Its machine, a dot, and which start of that machine's worker."""
    child: int
    """The supervisor's child that ran it, or that started the process which did."""
    ended: float = math.inf
    """For a run that was killed, its process's last sign of life."""
    how: str = "killed"
    """Or returned, raised, snoozed or stopped."""
    error: str | None = None
    pause: float = 0
    holds: dict[str, int] = field(default_factory=dict)
    draws: dict[str, int] = field(default_factory=dict)
    group: str | None = None
    after: str | None = None
    version: int | None = None
    hooks: list[str] | None = None
    """Those called for it, if its worker has any."""

    def __str__(self):
        return (
            f"run {self.token} of {self.task} (attempt {self.attempt}, worker {self.worker}, child {self.child}, "
            f"{self.began:.3f} to {self.ended:.3f}, {self.how})"
        )


class Outcome(NamedTuple):
    status: str
    token: int | None = None
    """Of the run that it came from, if it says."""
    error: str | None = None


class History:
    def __init__(self, journals, outcomes):
        self.runs = []
        self.events = collections.defaultdict(list)
        """All others, by name. Each has the number of its `process`."""
        for number, journal in enumerate(journals):
            self._read(number, journal)
        self.runs.sort(key=lambda run: run.token)
        self.runs_of = collections.defaultdict(list)
        for run in self.runs:
            for job in run.jobs:
                self.runs_of[job].append(run)
        self.outcomes = collections.defaultdict(list)
        for job, outcome in outcomes:
            self.outcomes[job].append(outcome)
        self.freezes = collections.defaultdict(list)
        """By child, the faults that froze its whole worker."""
        for fault in self.events["fault"]:
            for child in fault["children"] if fault["kind"] == "freeze_worker" else ():
                self.freezes[child].append(fault)

    def _read(self, number, journal):
        runs, hooks, process = {}, collections.defaultdict(list), None
        for entry in journal:
            facts = dict(entry)
            event, at = facts.pop("event"), facts.pop("at")
            if event == "process":
                process = entry
            elif event == "start":
                run = Run(
                    began=at,
                    ended=journal[-1]["at"],
                    worker=process["worker"],
                    child=process["child"],
                    **facts,
                )
                run.hooks = hooks[run.token] if process["hooks"] else None
                runs[run.token] = run
                self.runs.append(run)
            elif event == "end":
                vars(runs[facts["token"]]).update(facts, ended=at)
            elif event == "hook":
                hooks[facts["token"]].append(facts["name"])
            elif event != "beat":
                self.events[event].append({**entry, "process": number})


def load(folder):
    files = sorted((folder / "writes").iterdir(), key=lambda path: int(path.name.split(".")[2]))
    return History(
        read_journals(folder / "journals"), [each for path in files for each in _outcomes_in(path)]
    )


def _outcomes_in(path):
    reader = hiredis.Reader()
    with path.open("rb") as log:
        while data := log.read(2**16):
            reader.feed(data)
            while command := reader.gets():
                if command[0].upper() == b"SET" and b":outcome:" in command[1]:
                    yield command[1].partition(b":outcome:")[2].decode(), _outcome(command[2])


def _outcome(value):
    status, body = _STATUSES[value[:1]], value.partition(b"\n")[2]
    if status == "succeeded":
        return Outcome(status, msgpack.unpackb(body))
    if status == "cancelled":
        return Outcome(status)
    error = json.loads(body)
    name = error["type_name"].rpartition(".")[2]
    return Outcome(status, int(error["message"]) if name == "Planned" else None, name)
