"""The busiest scripts run as Redis functions where they can, and by EVALSHA where they cannot."""

import pytest

from rqlimit import RedisFull, RedisRefused
from rqlimit.store import results, scripts
from rqlimit.store.controls import Declaration
from tests.support.rig import Rig, rate


def calls(client, command):
    stats = client.info("commandstats").get(f"cmdstat_{command}", {})
    return stats.get("calls", 0) - stats.get("failed_calls", 0)


def run_a_job(rig):
    (job,) = rig.enqueue()
    assert rig.claim() == [job]
    rig.exchange(succeeded=[job])
    assert rig.fate(job) == "succeeded"


def test_a_deleted_function_is_loaded_again(own_server):
    server = own_server()
    client = server.client()
    with Rig(server.url) as rig:
        run_a_job(rig)
        client.function_flush()
        run_a_job(rig)
    assert (calls(client, "fcall"), calls(client, "function|load")) == (8, 6)


def test_a_function_is_named_after_all_of_its_text(monkeypatch):
    """Redis would otherwise go on running an older release's."""
    definition = scripts.definition("enqueue")
    before = scripts.build("enqueue", definition).function
    monkeypatch.setattr(scripts, "_read", lambda _: "local function call() end\n")
    assert scripts.build("enqueue", definition).function != before


@pytest.mark.parametrize("denied", ["-fcall", "-function"])
def test_a_user_who_may_not_use_functions_stops_asking(own_server, denied):
    server = own_server()
    with Rig(server.add_user("app", "secret", "~*", "+@all", denied)) as rig:
        for _ in range(3):
            run_a_job(rig)
    assert [entry["count"] for entry in server.client().acl_log()] == [1]


def test_a_server_without_functions_runs_the_same_scripts(own_server):
    server = own_server(config='rename-command FCALL ""')
    with Rig(server.url) as rig:
        run_a_job(rig)


def test_a_full_server_drains_though_it_refuses_functions(own_server):
    server = own_server()
    with Rig(server.url) as rig:
        run_a_job(rig)
        jobs = rig.enqueue(3)
        server.client().config_set("maxmemory", 1)
        rig.exchange(succeeded=rig.claim())
        with pytest.raises(RedisFull):
            rig.enqueue()
        assert [rig.fate(job) for job in jobs] == ["succeeded"] * 3


@pytest.mark.parametrize("is_loaded", [True, False])
@pytest.mark.parametrize(("setting", "value"), [("min-replicas-to-write", 1), ("maxmemory", 1)])
def test_a_job_can_be_inspected_while_writes_are_refused(own_server, setting, value, is_loaded):
    server = own_server()
    client = server.client()
    with Rig(server.url) as rig:
        rig.declare(slots=Declaration(1), pace=rate(1))
        job, blocked = rig.enqueue(2, gates={"slots": 1, "pace=a": 1})
        assert rig.claim() == [job]
        if is_loaded:
            rig.fate(job)
        client.config_set(setting, value)
        try:
            standings = [
                rig.store.run(results.inspect(rig.store, each), patience=0) for each in (job, blocked)
            ]
        finally:
            client.config_set(setting, 0)
        assert [each.status for each in standings] == ["running", "queued"]


def test_a_function_that_fails_halfway_is_not_run_again_as_a_script(own_server):
    """Its receipt would make the second run report success."""
    server = own_server()
    with Rig(server.add_user("app", "secret", "~*", "+@all", "-zadd")) as rig, pytest.raises(RedisRefused):
        rig.enqueue()
    assert calls(server.client(), "evalsha") == calls(server.client(), "eval") == 0


def test_a_call_that_fails_leaves_nothing_behind_for_the_next(redis_url):
    def fail_on_request(source):
        return source.replace(
            "grants.record(claims.key", 'assert(worker ~= "doomed")\ngrants.record(claims.key'
        )

    with Rig(redis_url, fail_on_request) as rig:
        rig.declare(slots=Declaration(2))
        first, second = rig.enqueue(gates={"slots": 1}), rig.enqueue(2, gates={"slots": 1}, queue="other")
        rig.exchange(0)
        rig.exchange(succeeded=rig.claim())
        assert rig.fate(*first) == "succeeded"
        with pytest.raises(RedisRefused):
            rig.claim(1, worker="doomed", queues=["other"])
        assert rig.claim(queues=["other"]) == second[1:]
        assert rig.gate("slots")["used"] == 1


def test_what_functions_remember_does_not_outlive_the_data(redis_url):
    with Rig(redis_url) as rig:
        for size, task in ((1, "one"), (3, "other")):
            rig.declare(slots=Declaration(size), pace=rate(100, burst=100))
            plain = rig.enqueue(task=task)
            limited = rig.enqueue(5, gates={"slots": 1, "pace": 1})
            claims = rig.exchange(100).claims
            assert [each.decode() for each in claims[::3]] == plain + limited[:size]
            assert task.encode() in claims[1]
            rig.redis.delete(*rig.redis.keys(rig.key("*")))
            rig.numbers.clear()


def test_what_functions_remember_is_bounded(own_server):
    server = own_server()

    def lua_bytes_after(rig, keys):
        rig.submit([rig.submission(gates={f"slots={rig.new_id()}": 1}) for _ in range(keys)])
        return server.client().info("memory")["used_memory_vm_functions"]

    with Rig(server.url) as rig:
        early = max(lua_bytes_after(rig, 1000) for _ in range(12))
        late = max(lua_bytes_after(rig, 1000) for _ in range(36))
    assert late < 1.5 * early < 50_000_000
