"""Holds a history to the promises. It imports nothing of rqlimit, and takes no worker's word for anything.

Each check yields a sentence for each violation.
"""

import bisect
import collections
import itertools
import math

from tests.chaos import rules

WAKING_SECONDS = 1.0
"""How long a thawed worker may take to notice that its lease is gone."""
CLOCK_SLACK = 0.02  # Redis counts delays on the wall clock, in whole milliseconds.
HARMLESS = {"flush_scripts", "lose_replies"}
"""Faults that never justify a second run. Nor does any fault of the producer's."""
PERMANENT_KEYS = {"meta", "limits", "queues", "headers", "counter-value:additions"}
LONGEST_RETENTION = 86_400  # A counter remembers each `once=` for a day.


def check(history):
    """The violations that each check found, leaving out the checks that found none."""
    found = {each.__name__: list(each(history)) for each in CHECKS}
    return {name: violations for name, violations in found.items() if violations}


def is_touched(history, run):
    """Whether a fault may have cost this run its claim, from the grant until its report arrived."""
    ended = run.ended
    if run.how == "killed":  # At some time between its last record and the next run.
        later = [each.began for each in history.runs_of[run.jobs[0]] if each.token > run.token]
        ended = max(ended, min(later, default=math.inf))
    return any(
        fault["began"] - rules.LEASE <= ended
        and run.began <= fault["at"] + rules.LEASE
        and fault["kind"] not in HARMLESS
        and fault["machine"] in (None, run.worker.partition(".")[0])
        and (fault["kind"] != "kill_child" or run.child in fault["children"])
        for fault in history.events["fault"]
    )


def no_job_is_lost(history):
    for job in {each["job"] for each in history.events["enqueued"]} | history.runs_of.keys():
        if not history.outcomes.get(job):
            yield f"Job {job} has no outcome, after {len(history.runs_of.get(job, ()))} runs."


def one_outcome_each(history):
    for job, outcomes in history.outcomes.items():
        if len(outcomes) > 1:
            yield f"Job {job} has {len(outcomes)} outcomes: {outcomes}."
    for seen in history.events["seen"]:
        recorded = [outcome[:2] for outcome in history.outcomes.get(seen["job"], ())]
        if (seen["status"], seen["token"]) not in recorded:
            yield f"The caller of job {seen['job']} got {seen['status']} {seen['token']}, not {recorded}."


def outcomes_are_of_the_last_run(history):
    cancels = {each["job"]: each["granted"] for each in history.events["cancel"]}
    for job, outcomes in history.outcomes.items():
        runs = history.runs_of.get(job, [])
        for outcome in outcomes:
            if (outcome.status == "cancelled") != cancels.get(job, False):
                yield f"Job {job} {outcome.status}, but cancel() gave {cancels.get(job, 'nothing')}."
            elif outcome.error == "WorkerLost":
                if sum(is_touched(history, run) for run in runs) < 3:
                    yield f"Job {job} failed with WorkerLost, but faults hit fewer than three of its runs."
            elif outcome.status != "cancelled":
                how = "returned" if outcome.status == "succeeded" else "raised"
                if not runs or (runs[-1].token, runs[-1].how) != (outcome.token, how):
                    yield f"Job {job} has {outcome}, but its last run is {runs[-1] if runs else None}."


def no_needless_run(history):
    for job, runs in history.runs_of.items():
        for run, following in itertools.pairwise(runs):
            used = following.attempt - run.attempt
            is_planned = (run.how, used) in {("raised", 1), ("snoozed", 0)}
            if used not in (0, run.how == "raised"):
                yield f"Job {job} went from {run} to attempt {following.attempt}."
            elif not is_planned and not is_touched(history, run):
                yield f"Job {job} ran again, though no fault touched {run}."


def nothing_starts_early(history):
    for each in history.events["enqueued"]:
        for run in history.runs_of.get(each["job"], ()) if "delay" in each else ():
            if run.began < each["sent_at"] + each["delay"] - CLOCK_SLACK:
                yield f"Job {each['job']} was delayed by {each['delay']:.3f}s, but had {run}."
    for job, runs in history.runs_of.items():
        for run, following in itertools.pairwise(runs):
            is_early = run.pause and following.began < run.ended + run.pause - CLOCK_SLACK
            if is_early and not is_touched(history, run):
                yield f"Job {job} snoozed for {run.pause}s in {run}, but had {following}."


def _spans_that_count(history, run):
    """A run's time, less that in which its whole worker was frozen or just waking."""
    began = run.began
    for fault in history.freezes.get(run.child, ()):
        if fault["began"] <= run.ended and began < fault["at"] + WAKING_SECONDS:
            if began < fault["began"]:
                yield began, fault["began"]
            began = fault["at"] + WAKING_SECONDS
    if began <= run.ended:
        yield began, run.ended


def slot_spans(history):
    spans = collections.defaultdict(list)
    for run in history.runs:
        for gate, weight in run.holds.items():
            spans[gate] += [(began, ended, weight, run) for began, ended in _spans_that_count(history, run)]
    return spans


def rate_spans(history):
    """A start takes up its cost for one period, so the fullest window is the highest overlap."""
    spans = collections.defaultdict(list)
    for run in history.runs:
        for gate, cost in run.draws.items():
            if any(began == run.began for began, _ in _spans_that_count(history, run)):
                spans[gate].append((run.began, run.began + rules.RATE_PERIOD, cost, run))
    return spans


def levels(spans):
    """At each span's start: the weight of all that are open, and those spans."""
    current = []
    for span in sorted(spans, key=lambda span: span[0]):
        current = [*(each for each in current if each[1] > span[0]), span]
        yield sum(each[2] for each in current), current


def _excesses(spans_by_gate, sizes):
    for gate, spans in spans_by_gate.items():
        size = sizes[gate.partition("/")[0]]
        for level, current in levels(spans):
            if level > size:
                runs = "; ".join(str(span[3]) for span in current[:2] + current[2:][-2:])
                yield f"{gate} reached {level} of {size} at {current[-1][0]:.3f}, with {runs}."


def slots_are_never_exceeded(history):
    return _excesses(slot_spans(history), rules.SLOTS)


def rates_are_never_exceeded(history):
    return _excesses(rate_spans(history), rules.RATES)


def ordered_keys_keep_their_order(history):
    latest = {}
    for each in history.events["enqueued"]:
        if "line" in each and (runs := history.runs_of.get(each["job"])):
            if (earlier := latest.get(each["line"])) and earlier.token > runs[0].token:
                yield f"On key {each['line']}, {runs[0]} overtook {earlier}."
            latest[each["line"]] = runs[-1]


def tokens_increase(history):
    for run, following in itertools.pairwise(history.runs):
        if run.token == following.token:
            yield f"One token went to {run} and {following}."
    for job, runs in history.runs_of.items():
        for run, following in itertools.pairwise(runs):
            # A run that has lost its claim may be slow to start. Its token is then rightly the lower.
            if following.began < run.began and not is_touched(history, run):
                yield f"Job {job} had {following} before {run}."
    by_time = sorted(history.runs, key=lambda run: run.began)
    highest = [-1, *itertools.accumulate((run.token for run in by_time), max)]
    times = [run.began for run in by_time]
    for each in history.events["enqueued"]:
        if "sent_at" in each and (runs := history.runs_of.get(each["job"])):
            before = highest[bisect.bisect_left(times, each["sent_at"])]
            if runs[0].token <= before:
                yield f"Token {before} was in use before the job of {runs[0]} was enqueued."


def groups_are_exact(history):
    members, finales = collections.defaultdict(dict), collections.defaultdict(list)
    for run in history.runs:
        if run.group:
            members[run.group][run.jobs[0]] = run
        if run.after:
            finales[run.after].append(run)
    for group in history.events["group"]:
        name, jobs = group["name"], members[group["name"]]
        ends = collections.Counter(each.status for job in jobs for each in history.outcomes.get(job, ()))
        counts = {status: ends[status] for status in ("succeeded", "failed", "cancelled")}
        counts |= {"total": group["size"], "pending": 0, "running": 0}
        if group["counts"] != counts or len(jobs) != group["size"]:
            yield f"Group {name} counts {group['counts']}, but {len(jobs)} jobs ran, which makes {counts}."
        if sorted(group["heard"]) != sorted(jobs):
            yield f"The hooks of group {name} did not hear of each job once: {group['heard']}."
        if (finals := {run.jobs[0] for run in finales[name]}) != {group["final"]}:
            yield f"Group {name} was followed by {finals}, not by job {group['final']} alone."
        elif any(run.ended > finales[name][0].began for run in jobs.values()):
            yield f"Group {name} was not over at {finales[name][0]}."


def merged_calls_run_the_right_one(history):
    calls, doubtful = collections.defaultdict(list), collections.defaultdict(set)
    for call in history.events["merge"]:
        if call["job"]:
            calls[call["job"]].append(call)
        else:
            doubtful[call["key"]].add(call["version"])
    for job, merged in calls.items():
        call = merged[0 if merged[0]["keeps_first"] else -1]
        for run in history.runs_of.get(job, ()):
            if run.version not in {call["version"], *doubtful[call["key"]]}:
                yield f"Job {job} should have the arguments of call {call['version']}, not {run.version}."


def counters_count_once(history):
    last = doubts = 0
    for each in history.events["added"]:
        if each["value"] is None:
            doubts += 1  # It may land at any later time.
            continue
        extra, last = each["value"] - last - 1, each["value"]
        if 0 <= extra <= doubts:
            doubts -= extra
        else:
            yield f"Adding 1 took a counter from {last - extra - 1} to {last}."
    for each in history.events["countdown"]:
        if each["value"] != 0:
            yield f"The jobs {each['jobs']} counted down to {each['value']}."
        for job in each["jobs"]:
            if not any(run.began < each["zero_at"] for run in history.runs_of.get(job, ())):
                yield f"A wait for zero ended before job {job} had started."


def one_job_for_each_tick(history):
    """A tick's job comes after the last one has ended, so four of them span at least one period."""
    firsts = [run for run in history.runs if run.task == "tick" and run is history.runs_of[run.jobs[0]][0]]
    for run, fourth in zip(firsts, firsts[3:], strict=False):
        if fourth.began - run.began < rules.TICK_SECONDS - CLOCK_SLACK and not is_touched(history, run):
            yield f"A schedule had four jobs within one period, from {run} to {fourth}."


def batches_fit(history):
    for run in history.runs:
        if len(run.jobs) > rules.BATCH_SIZE or len(set(run.jobs)) < len(run.jobs):
            yield f"{run} had the items {run.jobs}."


def resources_are_shared_and_open(history):
    current = {}
    for each in history.events["resource"]:
        process, name, step = each["process"], each["name"], each["step"]
        if current.get(process) != (None if step == "open" else name):
            yield f"A process came to {step} resource {name} while it had {current.get(process)} open."
        current[process] = None if step == "close" else name


def hooks_surround_each_run(history):
    for run in history.runs:
        if run.hooks is not None and run.how in ("returned", "raised"):
            is_cancelled = any(each.status == "cancelled" for each in history.outcomes.get(run.jobs[0], ()))
            is_whole = run.hooks == ["before", *[run.how] * len(run.jobs)]
            if not (is_whole or is_cancelled or is_touched(history, run)):
                yield f"{run} had the hooks {run.hooks}."


def no_key_is_left(history):
    if not history.events["keys"]:
        yield "Nobody looked at what was left in Redis."
    for census in history.events["keys"]:
        for name, key in census["keys"].items():
            if key["ttl"] is None and name not in PERMANENT_KEYS:
                yield f"The key {name} stays for ever. Its fields: {key['fields'][:10]}."
            elif (key["ttl"] or 0) > LONGEST_RETENTION:
                yield f"The key {name} stays for {key['ttl']}s."
            elif name == "limits" and (extra := set(key["fields"]) - {*rules.SLOTS, *rules.RATES}):
                yield f"Limits that nobody declared are left: {sorted(extra)[:10]}."


def processes_behave(history):
    yield from (each["what"] for each in history.events["trouble"])
    have_worked = {run.worker for run in history.runs}
    for each in history.events["exit"]:
        if each["worker"] in have_worked:  # One that cannot reach Redis as it starts is right to give up.
            yield f"Worker {each['worker']} exited by itself, with status {each['status']}."


CHECKS = [
    no_job_is_lost,
    one_outcome_each,
    outcomes_are_of_the_last_run,
    no_needless_run,
    nothing_starts_early,
    slots_are_never_exceeded,
    rates_are_never_exceeded,
    ordered_keys_keep_their_order,
    tokens_increase,
    groups_are_exact,
    merged_calls_run_the_right_one,
    counters_count_once,
    one_job_for_each_tick,
    batches_fit,
    resources_are_shared_and_open,
    hooks_surround_each_run,
    no_key_is_left,
    processes_behave,
]
