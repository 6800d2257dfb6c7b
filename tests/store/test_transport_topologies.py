"""Sentinel and Cluster."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from rqlimit._errors import RedisRefused, RedisUnavailable
from rqlimit.store.local_server import free_port
from tests.support.operations import command, connect, lua
from tests.support.servers import Cluster, Sentinel, wait_until

pytestmark = pytest.mark.usefixtures("needs_server_binary")


def add(number):
    return lua(f"return redis.call('SADD', KEYS[1], {number})", "{a}set", "{a}never", durable=True)


@contextmanager
def load(transport):
    """Add numbers to a set through both interfaces. Yields those acknowledged, and `progress()`."""
    numbers, acknowledged, stop = itertools.count(), [[], []], threading.Event()

    def work(run, done):
        while not stop.wait(0.005):
            run(add(number := next(numbers)), patience=60)
            done.append(number)

    def work_on_a_loop(done):
        with asyncio.Runner() as runner:
            work(lambda operation, patience: runner.run(transport.arun(operation, patience=patience)), done)

    def progress():
        marks = [len(done) + 5 for done in acknowledged]
        wait_until(lambda: all(len(done) > mark for done, mark in zip(acknowledged, marks, strict=True)))

    with ThreadPoolExecutor() as threads:
        writers = [
            threads.submit(work, transport.run, acknowledged[0]),
            threads.submit(work_on_a_loop, acknowledged[1]),
        ]
        try:
            progress()
            yield acknowledged, progress
            progress()
        finally:
            stop.set()
            for writer in writers:
                writer.result()


def assert_all_stored(acknowledged, server):
    assert {int(each) for each in server.client().smembers("{a}set")} == set(itertools.chain(*acknowledged))


def test_a_failover_under_load_loses_no_durable_write():
    with Sentinel(password="pw") as sentinel:
        with load(connect(sentinel.url + "?wait_replicas=1", 2)) as (acknowledged, _):
            old = sentinel.primary
            new = sentinel.failover(kill=True)
            old.start()
            old.client().replicaof("127.0.0.1", new.port)
        assert_all_stored(acknowledged, new)


def test_a_deposed_primary_is_left_before_it_knows():
    with Sentinel() as sentinel:
        with pytest.raises(RedisRefused, match="no service 'other'"):
            connect(sentinel.url.replace("/main", "/other")).run(command("PING"))
        transport = connect(sentinel.url.replace("://", f"://127.0.0.1:{free_port()},"))
        old = sentinel.primary
        with asyncio.Runner() as runner:

            def are_on(server):
                replies = transport.run(command("INFO")), runner.run(transport.arun(command("INFO")))
                return all(b"tcp_port:%d\r" % server.port in reply for reply in replies)

            assert are_on(old)
            new = sentinel.failover()
            wait_until(lambda: are_on(new))
        assert old.client().role()[0] == b"master"


@pytest.fixture(scope="module")
def cluster(needs_server_binary):
    with Cluster() as cluster:
        yield cluster


def test_any_node_leads_to_the_owner(run, cluster):
    for url in (cluster.url, *(server.url for server in cluster.servers)):
        assert run(connect(url), command("SET", "{a}key", url), patience=0) == b"OK"
        assert cluster.owner("{a}").client().get("{a}key") == url.encode()


def test_a_slot_migrates_under_load(cluster):
    with load(connect(cluster.url)) as (acknowledged, progress):
        for _ in range(2):
            with cluster.migrating("{a}") as move:
                for code in ("TRYAGAIN", "ASK"):
                    with pytest.raises(RedisUnavailable, match=code) as caught:
                        connect(cluster.url).run(add(-1), patience=0.05)
                    assert not caught.value.sent
                    move()
            progress()
    assert_all_stored(acknowledged, cluster.owner("{a}"))


def test_other_seeds_are_tried_when_the_node_dies():
    with Cluster() as cluster:
        transport, old = connect(cluster.url), cluster.owner("{a}")
        assert transport.run(add(1)) == 1
        new = cluster.migrate("{a}")
        old.kill()
        assert transport.run(add(2)) == 1
        assert_all_stored([[1, 2]], new)
