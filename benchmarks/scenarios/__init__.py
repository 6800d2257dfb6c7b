"""The scenarios, by name. Each takes the `Run` and yields `Row`s.

A module that measures rqlimit alone holds its own tasks, and its workers import it. Its measurements
take a `Trial` and are called through `alone`.
"""

_DEFAULT = {
    "drain": "throughput:drain",
    "def": "throughput:plain_functions",
    "enqueue": "producers:enqueue",
    "latency": "producers:latency",
    "memory": "producers:memory",
    "cluster-limit": "throughput:cluster_limit",
    "keys": "limits:keys",
    "rate": "limits:saturated_rate",
    "blocked": "limits:blocked",
    "tenants": "limits:tenants",
    "quota": "quota:quota",
    "adaptive": "adaptive:adaptive",
    "map": "groups:lazy_map",
    "awaited": "groups:awaited",
    "group": "groups:group",
    "lateness": "schedule:lateness",
    "due-at-once": "schedule:due_at_once",
    "insight": "insight:insight",
}
_WIDE = {
    f"wide-{part}": f"wide:{part}"
    for part in ("values", "backlog", "keys", "workers", "failures", "interfaces", "commands")
}

SCENARIOS = _DEFAULT | _WIDE | {"soak": "soak:soak"}
SETS = {"default": list(_DEFAULT), "wide": list(_WIDE)}
