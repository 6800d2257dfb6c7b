"""Fixtures for every test: a Redis of the suite's own, and no way to reach anyone else's."""

import contextlib
import os
import uuid
from typing import NamedTuple

import pytest
import redis
from hypothesis import HealthCheck, settings

from rqlimit.store.local_server import LocalServer
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer, server_binary

pytest_plugins = ["tests.support.operations", "tests.support.workers"]

settings.register_profile(
    "rqlimit", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("rqlimit")


class SharedServer(NamedTuple):
    url: str
    is_real: bool


def pytest_configure(config):
    config.addinivalue_line("markers", "real_redis: needs a real server, and is skipped on fakeredis")
    # For code that runs at import, before any fixture. Nothing can listen at this path.
    os.environ["RQLIMIT_URL"] = f"unix://{os.devnull}/no-redis-outside-a-test"
    os.environ.pop("REDIS_URL", None)
    os.environ.pop("RQLIMIT_NAMESPACE", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Hundreds of workers would each compile their imports.


def _lacking_redis(reason):
    if os.environ.get("RQLIMIT_REQUIRE_REDIS") == "1":
        pytest.fail(f"RQLIMIT_REQUIRE_REDIS=1, but this test {reason}", pytrace=False)
    pytest.skip(reason)


def _docker_answers():
    from docker.errors import DockerException
    from testcontainers.core.docker_client import DockerClient

    try:
        return DockerClient(timeout=2).client.ping()
    except (DockerException, OSError):
        return False


@pytest.fixture(scope="session")
def shared_server():
    if server_binary():
        with RedisServer() as server:
            yield SharedServer(server.url, is_real=True)
    elif _docker_answers():
        from testcontainers.community.redis import RedisContainer

        with RedisContainer("redis:7") as container:
            host, port = container.get_container_host_ip(), container.get_exposed_port(6379)
            yield SharedServer(f"redis://{host}:{port}/0", is_real=True)
    else:
        with LocalServer() as server:
            yield SharedServer(server.url, is_real=False)


@pytest.fixture(scope="session")
def redis_url(shared_server):
    """A server that tests share. Keep to your `namespace`; to reconfigure or stop one, use `own_server`."""
    return shared_server.url


@pytest.fixture(scope="session", autouse=True)
def _environment_for_wider_fixtures(redis_url):
    os.environ["RQLIMIT_URL"] = redis_url


@pytest.fixture(autouse=True)
def _only_the_test_server(request, shared_server, monkeypatch):
    monkeypatch.setenv("RQLIMIT_URL", shared_server.url)
    monkeypatch.delenv("REDIS_URL", raising=False)
    if request.node.get_closest_marker("real_redis") and not shared_server.is_real:
        _lacking_redis("needs real Redis: put redis-server on PATH, or start Docker")


@pytest.fixture
def redis_client(redis_url):
    with redis.Redis.from_url(redis_url, protocol=2) as client:
        yield client


@pytest.fixture
def namespace():
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def needs_server_binary():
    """For tests that start servers themselves, such as a Sentinel or a Cluster."""
    if not server_binary():
        _lacking_redis("needs redis-server or valkey-server on PATH, or RQLIMIT_TEST_SERVER")


@pytest.fixture
def own_server(needs_server_binary):
    """`own_server("--maxmemory", "2mb")` starts a RedisServer that lasts for this test."""
    with contextlib.ExitStack() as servers:
        yield lambda *args, **options: servers.enter_context(RedisServer(*args, **options))


@pytest.fixture
def proxy(redis_url):
    with Proxy(redis_url) as proxy:
        yield proxy
