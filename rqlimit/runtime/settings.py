"""A worker's settings, checked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from rqlimit._checks import whole_number
from rqlimit._durations import Duration, seconds
from rqlimit._errors import ConfigurationError
from rqlimit._leases import DEFAULT_LEASE_SECONDS
from rqlimit.store.text import checked_name


class WorkerOptions(TypedDict, total=False):
    concurrency: int
    queues: Iterable[str] | Mapping[str, int]
    """Names in strict order; or with weights, as "name:3" or a mapping."""
    cluster_concurrency: int | None
    lease: Duration
    grace: Duration
    burst: bool
    on_disconnect: Literal["stop", "continue"]
    allow_eviction: bool


@dataclass
class WorkerSettings:
    concurrency: int
    queues: list[str]
    weights: list[int]
    """Empty for strict order."""
    cluster_concurrency: int | None
    lease: float
    grace: float
    burst: bool
    stops_on_disconnect: bool
    allow_eviction: bool

    # These need a supervisor.
    max_jobs: int | None = None
    max_memory: int | None = None
    modules: list[str] = field(default_factory=list)
    log_level: str | None = None

    @classmethod
    def of(cls, options: WorkerOptions) -> WorkerSettings:
        on_disconnect, cluster = options.get("on_disconnect", "stop"), options.get("cluster_concurrency")
        if on_disconnect not in ("stop", "continue"):
            raise ConfigurationError(f'on_disconnect={on_disconnect!r} must be "stop" or "continue".')
        weights = _weights(options.get("queues") or ["default"])
        return cls(
            concurrency=whole_number(options.get("concurrency", 10), "concurrency", 1, 100_000),
            queues=list(weights),
            weights=[weight or 1 for weight in weights.values()] if any(weights.values()) else [],
            cluster_concurrency=None if cluster is None else whole_number(cluster, "cluster_concurrency", 1),
            lease=seconds(options.get("lease", DEFAULT_LEASE_SECONDS), "lease", at_least=1),
            grace=seconds(options.get("grace", 25), "grace"),
            burst=bool(options.get("burst")),
            stops_on_disconnect=on_disconnect == "stop",
            allow_eviction=bool(options.get("allow_eviction")),
        )


def _weights(queues: Iterable[str] | Mapping[str, int]) -> dict[str, int | None]:
    if isinstance(queues, str):
        queues = [queues]
    weights: dict[str, int | None] = {}
    for name, weight in queues.items() if isinstance(queues, Mapping) else map(_name_and_weight, queues):
        if checked_name(name, "A queue's name") in weights:
            raise ConfigurationError(f"The queue {name!r} is named twice. Name each once.")
        weights[name] = None if weight is None else whole_number(weight, f"{name}'s weight", 1)
    return weights


def _name_and_weight(text: str) -> tuple[str, int | None]:
    name, _, weight = (part.strip() for part in text.rpartition(":"))
    return (name, int(weight)) if name and weight.isdecimal() else (text.strip(), None)
