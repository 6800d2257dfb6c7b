"""A worker's settings, checked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from rqlimit._durations import Duration, seconds
from rqlimit._errors import ConfigurationError
from rqlimit._leases import DEFAULT_LEASE_SECONDS
from rqlimit._limits import whole_number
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
            whole_number(options.get("concurrency", 10), "concurrency", 1, 100_000),
            list(weights),
            [weight or 1 for weight in weights.values()] if any(weights.values()) else [],
            None if cluster is None else whole_number(cluster, "cluster_concurrency", 1),
            seconds(options.get("lease", DEFAULT_LEASE_SECONDS), "lease", at_least=1),
            seconds(options.get("grace", 25), "grace"),
            bool(options.get("burst")),
            on_disconnect == "stop",
            bool(options.get("allow_eviction")),
        )


def _weights(queues: Iterable[str] | Mapping[str, int]) -> dict[str, int | None]:
    pairs: list[tuple[str, int | None]] = []
    if isinstance(queues, Mapping):
        pairs += queues.items()
    else:
        for text in [queues] if isinstance(queues, str) else queues:
            name, _, weight = (part.strip() for part in text.rpartition(":"))
            pairs.append((name, int(weight)) if name and weight.isdecimal() else (text.strip(), None))
    if len(dict(pairs)) < len(pairs):
        raise ConfigurationError("A queue is named twice. Name each once.")
    return {
        checked_name(name, "A queue's name"): None
        if weight is None
        else whole_number(weight, f"{name}'s weight", 1)
        for name, weight in pairs
    }
