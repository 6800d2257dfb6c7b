"""The example program, against a mock of a chat completions API."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.servers import wait_until
from tests.support.workers import WorkerProcess

ROOT = Path(__file__).parents[2]


class Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"][0]["content"]
        self.server.prompts.append(prompt)
        is_refused = prompt == "p1" and self.server.prompts.count(prompt) == 1
        self.send_response(429 if is_refused else 200)
        self.send_header("Retry-After", "1")
        self.end_headers()
        reply = {"choices": [{"message": {"content": prompt.upper()}}], "usage": {"total_tokens": 20}}
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def api():
    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        server.prompts = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_killed_batch_resumes_without_sending_a_prompt_twice(project, api):
    url = f"http://127.0.0.1:{api.server_port}"
    environment = {
        **os.environ,
        "LLM_URL": url,
        "LLM_MODEL": "mock",
        "PYTHONPATH": str(ROOT),
        "no_proxy": "*",
    }
    project.workers.append(WorkerProcess(["workers.llm_batch"], project.folder, environment))
    prompts = project.folder / "prompts.jsonl"
    rows = [json.dumps({"tenant": n % 2, "prompt": f"p{n}"}) for n in range(8)]
    prompts.write_text("\r\n\r\n".join(rows), encoding="utf-8-sig")
    command = [sys.executable, "-m", "workers.llm_batch", prompts]

    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as first:
        wait_until(lambda: len(api.prompts) >= 3, "three prompts")
        first.kill()
    second = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, check=True)

    assert sorted(json.loads(line)["answer"] for line in second.stdout.splitlines()) == [
        f"P{n}" for n in range(8)
    ]
    assert sorted(api.prompts) == sorted(["p1", *(f"p{n}" for n in range(8))])
    assert "8/8" in second.stderr


def test_a_bad_line_is_named_before_anything_is_sent(tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"tenant": "a", "prompt": "p"}\n{"tenant": "a"}\n')
    run = subprocess.run(
        [sys.executable, "-m", "workers.llm_batch", prompts], cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 1
    assert "line 2" in run.stderr
    assert "prompt" in run.stderr
