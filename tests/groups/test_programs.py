"""The example programs against mock servers, and the manual's example."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def site():
    """Serves `site.pages`: for each path a body, or a function that gives (status, headers, body)."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.hits.append(self.path)
            page = server.pages.get(self.path, lambda: (404, {}, ""))
            status, headers, body = page() if callable(page) else (200, {}, page)
            self.send_response(status)
            for header in {"Content-Type": "text/html", **headers}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hits, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def runner(project, module):
    """Start a worker for a module, and return a function that runs it as a program."""
    extra = {"PYTHONPATH": str(ROOT), "no_proxy": "*"}
    project.worker(module=SimpleNamespace(__name__=module), **extra)
    options = {"cwd": project.folder, "env": {**os.environ, **extra}, "capture_output": True, "text": True}
    return lambda *arguments: subprocess.run(
        [sys.executable, "-m", module, *arguments], timeout=60, **options
    )


def test_the_crawler_is_polite_and_ends(project, site):
    inside, crowds = [], []

    def slow():
        inside.append(1)
        crowds.append(len(inside))
        time.sleep(0.3)
        inside.pop()
        return 200, {}, '<a href="/#top">'

    away = f"http://localhost:{site.server_port}/away"
    links = ["/1", "/2", "/3", "/private/x", "moved", "/busy", "/gone", away, "http://[", "mailto:x"]
    busy = iter([(429, {"Retry-After": "0"}, ""), (200, {}, "")])
    site.pages = {
        "/robots.txt": "User-agent: *\nDisallow: /private",
        "/": "".join(f'<a href="{link}">' for link in links),
        "/moved": lambda: (301, {"Location": "/4"}, ""),
        "/busy": lambda: next(busy),
        **{f"/{number}": slow for number in range(1, 5)},
    }
    done = runner(project, "workers.crawler")(site.url)
    pages = ["/", "/1", "/2", "/3", "/4", "/busy", "/gone", "/moved"]
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(line.split()[1] for line in done.stdout.splitlines()) == [site.url + page for page in pages]
    assert sorted(site.hits) == sorted([*pages, "/busy", "/robots.txt"])
    assert max(crowds) <= 2


def test_the_catalogue_fetches_while_it_lists_and_stops_at_an_error(project, site):
    fetched = threading.Event()
    site.pages = {
        "/list": {"items": ["/a"], "next": "/more"},
        "/a": lambda: fetched.set() or (200, {}, {"price": 1}),
        "/more": lambda: (200 if fetched.wait(15) else 400, {}, {"items": ["/a", "/b"], "next": None}),
        "/b": {"price": 2},
        "/broken": {"items": ["/gone", *(f"/b?{number}" for number in range(500))]},
        **{f"/b?{number}": {} for number in range(500)},
    }
    run = runner(project, "workers.catalogue")
    assert json.loads(run(site.url + "/list").stdout) == {
        site.url + "/a": {"price": 1},
        site.url + "/b": {"price": 2},
    }
    failed = run(site.url + "/broken")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "/gone answered 404" in failed.stderr
    assert len(site.hits) < 400


def test_the_manuals_example(project):
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/groups.md").read_text(), re.DOTALL)
    (project.folder / "manual.py").write_text(source)
    done = runner(project, "manual")()
    assert (done.returncode, done.stderr) == (0, "")
