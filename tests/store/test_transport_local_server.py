"""LocalServer, and the transport against both of its kinds."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rqlimit._errors import ConfigurationError, RedisRefused, RedisUnavailable
from rqlimit.store.local_server import LocalServer, free_port
from tests.support.operations import command, connect, count, lua
from tests.support.servers import server_binary, wait_until


@pytest.fixture(params=["redis-server", "fakeredis"])
def kind(request, monkeypatch, tmp_path):
    if request.param == "redis-server":
        request.getfixturevalue("needs_server_binary")
        (tmp_path / "redis-server").symlink_to(Path(server_binary()).resolve())
    monkeypatch.setenv("PATH", str(tmp_path))
    return request.param


def is_gone(url):
    try:
        connect(url).run(command("PING"), patience=0)
    except RedisUnavailable:
        return True
    return False


def is_free(port):
    try:
        return free_port(port) == port
    except OSError:
        return False


def test_it_serves_scripts_errors_and_blocking_reads(run, kind):
    with LocalServer() as server:
        assert server.description.startswith(kind)
        transport = connect(server.url)
        assert [run(transport, count("n"), patience=0) for _ in range(2)] == [1, 2]
        with pytest.raises(RedisRefused, match="broken"):
            run(transport, lua("return redis.error_reply('ERR broken')"))
        large = (b"\r\n" + b"\xff" * 65534) * 128
        assert run(transport, command("ECHO", large), patience=0) == large
        assert run(transport, command("XADD", "s", "1-1", "k", "v")) == b"1-1"
        assert run(transport, command("XREAD", "STREAMS", "s", 0)) == [[b"s", [[b"1-1", [b"k", b"v"]]]]]
        assert not run(transport, command("XREAD", "BLOCK", 10, "STREAMS", "s", "$", blocks_seconds=1))
        with pytest.raises(ConfigurationError, match="Choose another"):
            LocalServer(port=server.port)
    assert is_gone(server.url)


@pytest.mark.parametrize("kind", ["redis-server"], indirect=True)
def test_data_outlasts_the_server_in_a_directory(kind, tmp_path):
    for expected in (1, 2):
        with LocalServer(tmp_path / "my data") as server:
            assert connect(server.url).run(count("n")) == expected


@pytest.mark.parametrize("kind", ["redis-server"], indirect=True)
def test_a_server_that_will_not_stop_is_killed(kind, monkeypatch):
    monkeypatch.setattr("rqlimit.store.local_server._STOP_SECONDS", 0.1)
    with LocalServer() as server:
        info = connect(server.url).run(command("INFO", "server"))
        process = psutil.Process(int(re.search(rb"process_id:(\d+)", info)[1]))
        process.suspend()
    try:
        wait_until(lambda: is_free(server.port), "its port to be free")
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def test_it_outlives_ctrl_c_but_not_its_owner(kind):
    program = """if True:
        import signal, sys
        from rqlimit.store.local_server import LocalServer
        signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
        with LocalServer() as server:
            print(server.url, flush=True)
            sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], start_new_session=True, **pipes) as owner:
        url = owner.stdout.readline()
        os.killpg(owner.pid, signal.SIGINT)
        assert owner.stdout.readline() == "interrupted\n"
        assert not is_gone(url)
        owner.kill()
    wait_until(lambda: is_gone(url), "the server to end")


@pytest.mark.parametrize("kind", ["fakeredis"], indirect=True)
def test_with_no_server_at_all_it_names_the_extra(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "fakeredis", None)
    with pytest.raises(ConfigurationError, match=r'pip install "\.\[embedded\]"'):
        LocalServer()
