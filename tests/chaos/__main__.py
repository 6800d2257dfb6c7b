"""The command line of `scripts/chaos`."""

import collections
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import click

from tests.chaos import checker, rules
from tests.chaos.builds import BREAKS
from tests.chaos.faults import KINDS
from tests.chaos.trial import run_trial

_EXAMPLES = 5


def summary(history):
    """How hard the run pressed, without which a pass would say little."""
    faults = collections.Counter(fault["kind"] for fault in history.events["fault"])
    stalls = faults.pop("stall", 0)
    del faults["deploy"]
    ends = collections.Counter(each[0].status for each in history.outcomes.values())
    hows = collections.Counter(run.how for run in history.runs)
    untouched = sum(not checker.is_touched(history, run) for run in history.runs)
    peaks = collections.Counter()
    for gate, spans in (checker.slot_spans(history) | checker.rate_spans(history)).items():
        peaks |= {gate.partition("/")[0]: max((level for level, _ in checker.levels(spans)), default=0)}
    sizes = rules.SLOTS | rules.RATES
    yield f"{faults.total()} faults: {_listed(faults)}"
    yield f"{stalls} times Redis did not answer for {rules.LEASE / 4}s, through a fault or the machine's load"
    yield f"{ends.total():,} jobs: {_listed(ends)}; {len(history.events['group']):,} groups"
    yield f"{hows.total():,} runs: {_listed(hows)}; {untouched:,} had no fault near that could excuse another"
    yield "Peaks: " + ", ".join(f"{name} {peaks[name]}/{size}" for name, size in sizes.items())


def _listed(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


@click.command()
@click.option(
    "--seed", type=int, default=lambda: random.randrange(10**6), help="Settles the jobs and the faults."
)
@click.option("--jobs", type=click.IntRange(1), default=100_000, show_default=True)
@click.option("--faults", type=click.IntRange(0), default=200, show_default=True)
@click.option("--break", "broken", type=click.Choice(list(BREAKS)), help="Run a copy without this safeguard.")
@click.option("--only", type=click.Choice(list(KINDS)), multiple=True, help="Inject only these faults.")
def main(seed, jobs, faults, broken, only):
    """Run workers on a private Redis under faults, and check what they did. Exits with 1 on a violation."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind, so that no process is left frozen.
    folder, began = Path(tempfile.mkdtemp(prefix="rqlimit-chaos-")), time.monotonic()
    click.echo(f"Seed {seed}. Logs and history go to {folder}, which is kept if the run fails.")
    history = run_trial(folder, seed, jobs, faults, broken=broken, kinds=only)
    click.echo("\n".join(summary(history)))
    found = checker.check(history)
    for name, violations in found.items():
        click.echo(f"\nFAILED {name.replace('_', ' ')}: {len(violations):,}")
        click.echo("\n".join(f"  {each}" for each in violations[:_EXAMPLES]))
    passed = len(checker.CHECKS) - len(found)
    click.echo(f"\n{passed} of {len(checker.CHECKS)} checks passed, in {time.monotonic() - began:.0f}s.")
    if found:
        sys.exit(1)
    shutil.rmtree(folder)


main(prog_name="scripts/chaos")
