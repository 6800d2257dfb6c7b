import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from tests.support.workers import WorkerProcess

ROOT = Path(__file__).parents[2]


@pytest.fixture
async def web(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "examples.fastapi_app:api",
            "--fd",
            str(listener.fileno()),
        ]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            async with aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}") as session:
                yield session
            server.kill()


async def test_it_enqueues_streams_and_awaits(web, project):
    async def ask(method, path):
        async with web.request(method, path) as response:
            return response.status, await response.json()

    async def order(pages):
        return f"/reports/{(await ask('POST', f'/reports?tenant=acme&pages={pages}'))[1]['id']}"

    short, endless, failing = await order(3), await order(10**6), await order(0)
    assert await ask("GET", f"{short}?timeout=0") == (202, {"status": "queued"})
    project.workers.append(WorkerProcess(["examples.fastapi_app"], project.folder, os.environ))

    async with web.get(f"{short}/updates") as response:
        *updates, end = (await response.text()).strip().split("\n\n")
    assert [json.loads(each.removeprefix("data: "))["value"] for each in updates] == [1, 2, 3]
    assert end == "event: end\ndata: succeeded"
    assert await ask("GET", short) == (200, {"report": "3 pages for acme"})

    async with web.get(f"{endless}/updates") as response:
        assert (await response.content.readline()).startswith(b"data: ")
    assert await ask("GET", f"{endless}?timeout=0") == (202, {"status": "running"})

    statuses = [(await ask("GET", path))[0] for path in (failing, "/reports/none", "/reports/none/updates")]
    assert statuses == [500, 404, 404]
