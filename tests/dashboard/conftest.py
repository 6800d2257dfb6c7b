import contextlib
import os
import re
import sys

import psutil
import pytest

from tests.support.servers import wait_until


class Command:
    """A long-running `rqlimit` command, whose dashboard is on a port that the system chose."""

    def __init__(self, arguments, folder, environment):
        self._log = folder / f"command-{id(self)}.log"
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, "-m", "rqlimit", *map(str, arguments), "--port", "0"],
                cwd=folder,
                env={**os.environ, **environment},
                stdout=log,
                stderr=log,
            )

    @property
    def output(self):
        return self._log.read_text()

    @property
    def url(self):
        return self.wait_for(r"http://127\.0\.0\.1:\d+/")

    def wait_for(self, pattern, count=1):
        wait_until(lambda: len(re.findall(pattern, self.output)) >= count, f"{count} of {pattern!r}", 60)
        return re.findall(pattern, self.output)[count - 1]

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()


@pytest.fixture
def start(tmp_path):
    commands = []

    def start(*arguments, **environment):
        commands.append(Command(arguments, tmp_path, environment))
        return commands[-1]

    yield start
    for command in commands:
        command.kill()
        print(command.output)


@pytest.fixture
def shop(project):
    """Tasks whose jobs run until the latch "go" is open, or fail until "mended" is."""
    return project.tasks("""
        slots = Concurrency("slots", 1)

        @task(limits=[slots.by("tenant")])
        async def serve(tenant):
            await await_for("go")

        @task(name="shop.break")
        def break_(message, kind="ValueError"):
            if not is_open("mended"):
                raise {"ValueError": ValueError, "OSError": OSError}[kind](message)
    """)
