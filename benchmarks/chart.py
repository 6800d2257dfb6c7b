"""Draws a run's throughput as one SVG: `python -m benchmarks.chart RESULTS.json > chart.svg`."""

from __future__ import annotations

import json
import sys
from html import escape
from pathlib import Path
from typing import Any

from benchmarks.report import number

CHARTED = ("No-op drain, concurrency 10", "No-op drain, concurrency 100", "Bulk enqueue")
WIDTH, LABELS, LONGEST_BAR, LINE = 720, 110, 530, 20
OURS, THEIRS, INK = "#0969da", "#afb8c1", "#1f2328"


def draw(results: dict[str, Any]) -> str:
    """A panel of bars for each charted row that the run has, each panel on its own linear scale."""
    shapes, y = [], 8
    for row in results["rows"]:
        if row["work"] not in CHARTED:
            continue
        figures = row["against"] | row["others"] | ({"rqlimit": row["value"]} if row["value"] else {})
        y += LINE
        shapes.append(_text(12, y, f"{row['work']} ({row['unit']})", 'font-weight="bold"'))
        for name, value in sorted(figures.items(), key=lambda item: -item[1]):
            y += LINE
            length = round(LONGEST_BAR * value / max(figures.values()))
            colour = OURS if name == "rqlimit" else THEIRS
            shapes += [
                _text(LABELS - 8, y, name, 'text-anchor="end"'),
                f'<rect x="{LABELS}" y="{y - 12}" width="{length}" height="15" fill="{colour}"/>',
                _text(LABELS + length + 6, y, number(value)),
            ]
        y += LINE // 2
    shapes.append(_text(12, y + LINE, results["machine"], 'font-size="11"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + LINE + 12}"'
            f' font-family="sans-serif" font-size="13" fill="{INK}" role="img">',
            "<title>Jobs a second: rqlimit and its peers</title>",
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x: int, y: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'


if __name__ == "__main__":
    sys.stdout.write(draw(json.loads(Path(sys.argv[1]).read_bytes())))
