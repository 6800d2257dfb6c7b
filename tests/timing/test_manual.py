"""Runs the examples of docs/scheduling.md and docs/recipes.md. A comment after `print` ends with its output."""

import ast
import asyncio
import re
import sys
import types
from pathlib import Path

import pytest

import rqlimit
from rqlimit._hooks import Hooks

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = {
    section.partition("\n")[0]: source
    for page in ("scheduling.md", "recipes.md")
    for section in (DOCS / page).read_text().split("\n## ")
    for source in re.findall(r"```python\n(.*?)```", section, re.DOTALL)
}


@pytest.fixture
def default_app(monkeypatch, namespace):
    monkeypatch.setenv("RQLIMIT_NAMESPACE", namespace)
    for name, empty in {"definitions": {}, "tasks": {}, "limits": {}, "hooks": Hooks()}.items():
        monkeypatch.setattr(rqlimit.app, name, empty)
    rqlimit.app.attach(None)
    yield rqlimit.app
    rqlimit.app.attach(None)


@pytest.mark.parametrize("title", EXAMPLES)
async def test_example(title, default_app, monkeypatch):
    source, printed = EXAMPLES[title], []
    module = types.ModuleType("example")
    module.print = lambda *values: printed.append(" ".join(map(str, values)))
    monkeypatch.setitem(sys.modules, "example", module)

    def run(statements):
        exec(compile(ast.Module(statements, []), title, "exec"), vars(module))

    body = ast.parse(source).body
    end = max(index for index, statement in enumerate(body) if hasattr(statement, "decorator_list")) + 1
    run(body[:end])
    assert default_app.tasks
    if "Worker(" in source:
        await asyncio.to_thread(run, body[end:])
    else:
        async with rqlimit.Worker():
            await asyncio.to_thread(run, body[end:])
    assert printed == re.findall(r"print\(.*  # (?:[\w ']+: )?(.*)", source)
