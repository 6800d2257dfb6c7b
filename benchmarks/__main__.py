"""Measure rqlimit beside its peers, and print a Markdown table."""

from __future__ import annotations

import argparse
import json
import os
import pkgutil
import platform
import signal
import sys
import time
from pathlib import Path

from benchmarks import chart
from benchmarks.queues import PEERS
from benchmarks.report import HEADER, Row
from benchmarks.run import Run
from benchmarks.scenarios import SCENARIOS, SETS
from benchmarks.trial import fresh_trial


def parse_arguments() -> argparse.Namespace:
    sets = "\n".join(f"{name}: {' '.join(members)}" for name, members in SETS.items())
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog=f"{sets}\nin no set: soak\npeers: {' '.join(PEERS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "scenarios", nargs="*", metavar="SCENARIO", default=["default"], help="or a set of them"
    )
    parser.add_argument("--peers", default=",".join(PEERS), metavar="A,B", help="or 'none'; by default all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies sizes; try 0.02 for a quick check")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw an SVG chart here")
    options = parser.parse_args()

    options.scenarios = list(
        dict.fromkeys(one for name in options.scenarios for one in SETS.get(name, [name]))
    )
    options.peers = set(options.peers.lower().replace(",", " ").split()) - {"none"}
    for kind, chosen, known in (("scenario", options.scenarios, SCENARIOS), ("peer", options.peers, PEERS)):
        if unknown := sorted(set(chosen) - set(known)):
            parser.error(f"no {kind} is called {unknown[0]!r}; choose from {', '.join(known)}")
    if not 0 < options.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    for file in (options.json, options.chart):
        if file and not file.parent.is_dir():
            parser.error(f"the folder {file.parent} does not exist")
    return options


def describe_machine() -> str:
    with fresh_trial() as trial:
        server = trial.redis.info("server")
    name = "valkey" if "valkey_version" in server else "redis"
    return (
        f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, "
        f"Python {platform.python_version()}, {name.title()} {server[f'{name}_version']} on loopback"
    )


def main() -> int:
    options = parse_arguments()
    # Unwinds like Ctrl-C, so that the servers and workers are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run = Run(options.peers, options.scale)
    machine = describe_machine()
    rows: list[Row] = []
    seconds: dict[str, int] = {}

    print(f"{machine}; scale {run.scale:g}.\n\n{HEADER}", flush=True)
    for name in options.scenarios:
        start = time.monotonic()
        with run.attempt(name):
            for row in pkgutil.resolve_name(f"benchmarks.scenarios.{SCENARIOS[name]}")(run):
                rows.append(row)
                print(row.as_markdown(), flush=True)
        seconds[name] = round(time.monotonic() - start)
        results = {
            "machine": machine,
            "scale": run.scale,
            "rows": [row.as_json() for row in rows],
            "notes": run.notes,
            "seconds": seconds,
        }
        if options.json:  # After each scenario, so that an interrupted run keeps what it has.
            options.json.write_text(json.dumps(results, indent=1) + "\n")

    print("", *(f"- {note}" for note in dict.fromkeys(run.notes)), sep="\n")
    print("Seconds:", ", ".join(f"{name} {spent}" for name, spent in seconds.items()), file=sys.stderr)
    if options.chart:
        options.chart.write_text(chart.draw(results), encoding="utf-8")
    return int(run.failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
