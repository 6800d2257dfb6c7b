"""Runs the examples of the README, the tutorial and the page on limits, and checks the manual's links."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import rqlimit
from tests.support.workers import WorkerProcess

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def serve(project, module_source):
    (project.folder / "tasks.py").write_text(module_source)
    project.workers.append(WorkerProcess(["tasks"], project.folder, os.environ))
    project.workers[-1].ready()


def output_of(project, *arguments):
    run = subprocess.run([sys.executable, *arguments], cwd=project.folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


def test_the_readme_example_prints_what_it_says(project):
    example = blocks("README.md", "python")[0]
    serve(project, example)
    assert output_of(project, "tasks.py") == re.findall(r"print\(.*  # (.*)", example) != []


def test_the_tutorial_prints_what_it_says_and_its_commands_work(project):
    module, *steps = blocks("docs/tutorial.md", "python")
    serve(project, module)
    session = "\n".join(steps)
    assert output_of(project, "-c", session) == re.findall(r"^# (.*)", session, re.MULTILINE)
    lines = "".join(blocks("docs/tutorial.md", "sh")).splitlines()
    commands = [shlex.split(line)[1:] for line in lines if re.match(r"rqlimit (?!worker|dashboard)", line)]
    assert [project.cli(*command).returncode for command in commands] == [0, 0, 0]


def test_the_examples_of_limits_run(project):
    declarations, keys, *uses = blocks("docs/limits.md", "python")
    api = """
from types import SimpleNamespace
statuses = [200, 429]
async def call_api(prompt):
    return SimpleNamespace(status=statuses.pop(), headers={"retry-after": "0"}, tokens_used=9, text=prompt * 2)
"""
    serve(project, declarations + keys + api)
    calls = "print(complete.enqueue('acme', 'hi').result(30), render.enqueue('http://a.example/', 0.5).result(30))"
    assert output_of(project, "-c", "\n".join(["from tasks import *", calls, *uses])) == ["hihi None"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in rqlimit.__all__ if not re.search(rf"\b{name}\b", manual)] == []
