"""Type checkers see a task's arguments and its result."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from typing import assert_type

import rqlimit
from rqlimit import Job, task


@task
def add(a: int, b: int) -> int:
    return a + b


@task(rate="10/s", key="host", priority=1)
async def fetch(host: str) -> bytes:
    return b""


@rqlimit.batch_task(size=10)
def embed(texts: list[str]) -> list[float]:
    return []


async def main() -> None:
    assert_type(add(1, 2), int)
    assert_type(await fetch("a"), bytes)
    assert_type(add.using(delay="1s").enqueue(1, b=2), Job[int])
    assert_type(await (await fetch.aenqueue("a")).aresult(), bytes)
    assert_type(rqlimit.enqueue_many([add.prepare(1, 2)]), list[Job[int]])
    assert_type(embed.enqueue("a"), Job[float])
    add.enqueue(1, "2")  # wrong
    add.using(priority=1).enqueue(1)  # wrong
    add.using(priority="high")  # wrong
    await fetch.aenqueue(1)  # wrong
    embed.enqueue(["a"])  # wrong
    with rqlimit.group() as g:
        assert_type(g.enqueue(fetch, "a"), Job[bytes])
        g.enqueue(fetch, 1)  # wrong
"""


@pytest.mark.parametrize(
    "checker", [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]], ids=lambda c: c[0]
)
def test_wrong_arguments_and_only_those_fail(checker, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    run = subprocess.run(
        [sys.executable, "-m", *checker, str(program)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    flagged = {int(line) for line in re.findall(r"program\.py:(\d+).*error", run.stdout)}
    wrong = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert flagged == wrong, run.stdout + run.stderr
