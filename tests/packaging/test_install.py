"""What users install: it must work away from the checkout, with only the dependencies that it declares."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROGRAM = """
import rqlimit

@rqlimit.task(concurrency=1, rate="100/s")
def add(a, b):
    return a + b

@rqlimit.task(executor="process")
def origin():
    return rqlimit.__file__
"""


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def dependencies_of(distribution):
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            found = importlib.metadata.distribution(requirement.name)
            assert found.version in requirement.specifier
            yield found
            yield from dependencies_of(found)


def lend_dependencies(site):
    """Link them from this environment, so that the test needs no package index."""
    (installed,) = importlib.metadata.distributions(name="rqlimit", path=[str(site)])
    for distribution in dependencies_of(installed):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(distribution.locate_file(name))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's package, committed, so that the test sees what `git clone` would."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("rqlimit", "workers"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_a_worker_and_a_producer(source, repository, tmp_path, namespace, monkeypatch):
    monkeypatch.setenv("RQLIMIT_NAMESPACE", namespace)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("UV_NO_CACHE", "1")
    venv, uv = tmp_path / "venv", [sys.executable, "-m", "uv"]
    python, site = venv / "bin" / "python", Path(sysconfig.get_path("purelib", "venv", {"base": venv}))
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    if source == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=repository)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{repository.as_uri()}"
    with monkeypatch.context() as build:
        build.setenv("PYTHONPATH", sysconfig.get_path("purelib"))  # For hatchling.
        options = ["--no-deps", "--no-index", "--no-build-isolation", "--python", python]
        run(*uv, "pip", "install", *options, requirement, cwd=tmp_path)

    def files_of(package):
        return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}

    assert files_of(site / "rqlimit") == files_of(repository / "rqlimit")
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["rqlimit"]
    lend_dependencies(site)

    (tmp_path / "tasks.py").write_text(PROGRAM)
    producer = "from tasks import *; print(add.enqueue(1, 2).result(60), origin.enqueue().result(60))"
    with subprocess.Popen([venv / "bin" / "rqlimit", "worker", "tasks"], cwd=tmp_path) as worker:
        try:
            assert run(python, "-c", producer, cwd=tmp_path).split() == ["3", f"{site}/rqlimit/__init__.py"]
        finally:
            worker.terminate()
    assert worker.returncode == 0
    run(venv / "bin" / "rqlimit", "--help", cwd=tmp_path)

    for extra, program in {
        "django": "import rqlimit.contrib.django",
        "otel": "import rqlimit.contrib.opentelemetry",
        "testing": "import rqlimit.testing; rqlimit.testing.Sandbox()",
    }.items():
        refusal = subprocess.run([python, "-c", program], cwd=tmp_path, capture_output=True, text=True)
        assert f'pip install ".[{extra}]"' in refusal.stderr.splitlines()[-1]
