"""Worker processes and waiting clients, on Redis as it is deployed."""

from collections import Counter

import pytest

import rqlimit
from rqlimit.store import scripts
from tests.support.servers import Cluster, Sentinel, wait_until
from tests.support.workers import peak


def assert_each_ran_once_within_the_limit(project, load):
    runs = project.events("ran")
    assert load.unacknowledged == []
    assert Counter(run["number"] for run in runs) == Counter(list(load.results))
    for key in range(3):
        assert peak((run["began"], run["at"]) for run in runs if run["number"] % 3 == key) <= 2


def assert_workers_carried_on(project):
    assert [worker.stop() for worker in project.workers] == [0, 0]


@pytest.mark.parametrize("listener", ["tls", "unix"])
def test_tls_and_unix_sockets(listener, own_server, project, load_on):
    with load_on(own_server(password="s3cret", **{listener: True}).url) as load:
        load.see_progress(30)
    load.assert_all_answered()
    assert_each_ran_once_within_the_limit(project, load)
    assert_workers_carried_on(project)
    assert not any("s3cret" in worker.output for worker in project.workers)


@pytest.mark.parametrize("kill", [True, False], ids=["primary killed", "planned"])
def test_a_failover_loses_no_acknowledged_job(kill, project, load_on):
    with Sentinel() as sentinel:
        old = sentinel.primary
        with load_on(f"{sentinel.url}?wait_replicas=1") as load:
            load.see_progress()
            new = sentinel.failover(kill=kill)
            if kill:  # Until it is back as a replica, no enqueue can be acknowledged.
                old.start()
            old.client().replicaof("127.0.0.1", new.port)
            load.see_progress()
        load.assert_all_answered()
        assert {run["number"] for run in project.events("ran")} >= load.results.keys()
        assert_workers_carried_on(project)


def test_a_slot_migrates_under_load_and_no_script_is_half_applied(project, namespace, load_on):
    tag = f"{{{namespace}}}"
    with Cluster() as cluster:
        clients = [server.client() for server in cluster.servers]
        for client in clients:
            for name in scripts.FUNCTIONS:  # A client that finds one missing gets an ERR too.
                client.function_load(scripts.build(name, scripts.definition(name)).library)
            client.config_resetstat()  # Redis 7.0 counts the greeting of these clients as errors.

        def errors(*kinds):
            stats = [client.info("errorstats") for client in clients]
            return sum(
                each.get(f"errorstat_{kind}", {"count": 0})["count"] for each in stats for kind in kinds
            )

        with load_on(cluster.url) as load:
            for _ in range(3):
                load.see_progress(50)
                with cluster.migrating(tag) as move:
                    for _ in range(3):
                        refused = errors("TRYAGAIN", "ASK")
                        move(5)
                        wait_until(lambda n=refused: errors("TRYAGAIN", "ASK") > n, "a call in mid-migration")
            load.see_progress(50)
        load.assert_all_answered()
        assert_each_ran_once_within_the_limit(project, load)
        assert_workers_carried_on(project)
        assert errors("ERR") == 0  # What a script raises on reaching a key that has moved.
        prefix, owner = f"rq:{tag}:", cluster.owner(tag).client()
        assert [owner.exists(prefix + name) for name in ("meta", "jobs", "lanes:default")] == [1, 0, 0]


def test_with_wait_aof_acknowledged_jobs_survive_a_crash(own_server, project, load_on):
    server = own_server("--appendonly", "yes", "--appendfsync", "always")
    url = f"{server.url}?wait_aof=true"
    if b"waitaof" not in server.client().command_list():
        with pytest.raises(rqlimit.RedisRefused, match=r"needs Redis 7\.2"):
            rqlimit.App(url).task(print, name="never").enqueue()
        assert server.client().dbsize() == 0
        return
    with load_on(url) as load:
        load.see_progress(30)
        assert server.client().info("commandstats")["cmdstat_waitaof"]["calls"] >= 30
        server.kill()
        server.start()
        load.see_progress(30)
    load.assert_all_answered()
    assert_workers_carried_on(project)
