"""Imports point one way, and only the store knows Redis."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "rqlimit"
BASICS = {"_errors", "_names", "_durations"}
ENTRIES = {"__init__", "__main__", "_public", "_pytest_plugin"}
LAYERS = {
    "store": 1,
    "runtime": 3,
    "contrib": 4,
    "dashboard": 4,
    "demo": 4,
    "metrics": 4,
    "testing": 4,
    "cli": 5,
}


def layer(name):
    """User-facing modules, whose names begin with an underscore, are layer 2."""
    return 0 if name in BASICS else 2 if name.startswith("_") else LAYERS[name]


def imports():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, part, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, part, f"{node.module}.{alias.name}") for alias in node.names)


def test_no_module_imports_a_higher_layer():
    def target_layer(name):
        part = [*name.split("."), "__init__"][1]
        is_module = part not in ENTRIES and ((PACKAGE / part).is_dir() or (PACKAGE / f"{part}.py").exists())
        return layer(part) if is_module else 4  # The public names include the worker.

    upwards = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path, part, name in imports()
        if name.split(".")[0] == "rqlimit" and part not in ENTRIES and target_layer(name) > layer(part)
    ]
    assert upwards == []


def test_only_the_store_uses_a_redis_client_and_nothing_uses_pickle():
    users = {(name.split(".")[0], part) for _, part, name in imports()}
    assert {part for module, part in users if module in ("redis", "hiredis")} <= {"store"}
    assert not {part for module, part in users if module in ("pickle", "marshal", "shelve")}
