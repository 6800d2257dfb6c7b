"""Figures, their targets, and the Markdown table that shows them."""

from __future__ import annotations

import operator
from dataclasses import asdict, dataclass, field
from typing import Any

_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}

HEADER = (
    "| Work | rqlimit | Compared with | Ratio | Target | Result | Others |\n|---|--:|---|--:|---|---|---|"
)


@dataclass
class Row:
    work: str
    unit: str
    value: float | None
    """rqlimit's figure, or None if it could not be measured."""
    target: str = ""
    """A bound on the figure, as in "<= 200", or on its ratio, as in ">= 7x"."""
    against: dict[str, float] = field(default_factory=dict)
    """The ratio is taken to the best of these."""
    others: dict[str, float] = field(default_factory=dict)
    """Shown beside the figure, with no part in the ratio."""
    series: list[float] = field(default_factory=list)
    """Samples over time; in the JSON only."""

    @property
    def best(self) -> str | None:
        pick = min if self.target.startswith("<") else max
        return pick(self.against, key=self.against.__getitem__) if self.against else None

    @property
    def ratio(self) -> float | None:
        if self.value is None or self.best is None or not self.against[self.best]:
            return None
        return self.value / self.against[self.best]

    @property
    def result(self) -> str:
        if self.value is None:
            return "failed"
        if not self.target:
            return ""
        comparison, bound = self.target.split()
        figure = self.ratio if bound.endswith("x") else self.value
        if figure is None:
            return "not compared"
        return "met" if _COMPARISONS[comparison](figure, float(bound.removesuffix("x"))) else "missed"

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"best": self.best, "ratio": self.ratio, "result": self.result}

    def as_markdown(self) -> str:
        figures = {name: f"{name} {number(value)}" for name, value in (self.against | self.others).items()}
        cells = [
            f"{self.work} ({self.unit})" if self.unit else self.work,
            "" if self.value is None else number(self.value),
            figures.pop(self.best) if self.best else "",
            "" if self.ratio is None else f"{self.ratio:.2f}x",
            self.target.replace(">=", "≥").replace("<=", "≤"),
            self.result,
            ", ".join(figures.values()),
        ]
        return f"| {' | '.join(cells)} |"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
