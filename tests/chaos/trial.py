"""One run, from an empty server to the history that the checker reads."""

import contextlib
import json
import subprocess
import time

import rqlimit
from tests.chaos import faults, rules
from tests.chaos.builds import build
from tests.chaos.cluster import Cluster
from tests.chaos.history import load
from tests.support.servers import wait_until

PREFIX = f"rq:{{{rules.NAMESPACE}}}:"


def run_trial(folder, seed, jobs, fault_count, *, broken=None, kinds=(), patience=30):
    """`patience` is for how many seconds nothing may happen, once the faults are over, before it gives up."""
    build(folder, broken)
    with Cluster(folder) as cluster:
        cluster.start()
        app = rqlimit.App(cluster.server.url, namespace=rules.NAMESPACE)
        app.queue("narrow").set(concurrency=rules.SLOTS["narrow"])
        stops = [cluster.repeat(machine.keep_running, 0.1) for machine in cluster.machines.values()]
        producer = cluster.start_producer(seed, jobs, (fault_count + 2) * faults.SECONDS_APART)
        wait_until(lambda: producer.poll() is not None or _has_a_result(cluster, producer), "a result", 90)
        faults.Saboteur(cluster).inflict(faults.plan(seed, fault_count, kinds))
        _await_producer(cluster, producer, patience)
        for stop in stops:
            stop()
        _wind_down(cluster, app, patience)
    return load(folder)


def _has_a_result(cluster, process):
    return any('"seen"' in path.read_text() for path in cluster.journals.glob(f"{process.pid}-*"))


def _journal_size(cluster, process):
    return sum(path.stat().st_size for path in cluster.journals.glob(f"{process.pid}-*"))


def _await_producer(cluster, producer, patience):
    size = None
    while size != (size := _journal_size(cluster, producer)) and producer.poll() is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            producer.wait(patience)
    if producer.poll() is None:
        cluster.record("trouble", what=f"The producer was still waiting after {patience}s with no news.")
        producer.kill()
    elif producer.returncode:
        cluster.record("trouble", what=f"The producer failed. See {cluster.folder / 'producer.log'}.")


def _wind_down(cluster, app, patience):
    """Deploy code with no schedule, let retention pass, stop, and note what is left in Redis."""
    client = cluster.server.client(decode_responses=True)

    def latest_tick():
        return json.loads(client.hget(f"{PREFIX}schedules", "tick") or "{}").get("job")

    def is_settled():
        for queue in ("default", "narrow"):
            for job_id in client.zrange(f"{PREFIX}failed:{queue}", 0, -1):
                app.job(job_id).purge()  # Failed jobs stay until someone does this.
        pending = client.exists(*(PREFIX + name for name in ("jobs", "timers", "schedules")))
        return not pending and client.zcard(f"{PREFIX}leases") == 1

    earlier = latest_tick()
    if not _comes_true(lambda: latest_tick() != earlier, patience):
        cluster.record("trouble", what="The schedule did not tick after the faults.")
    workers, began = [machine.ready() for machine in cluster.machines.values()], time.monotonic()
    _stop(workers)
    cluster.record("fault", kind="deploy", began=began, machine=None, children=None)
    last = cluster.machines["a"]
    with last.ending():
        last.environment = {"CHAOS_NO_SCHEDULE": "1"}
    last.ready()
    _comes_true(is_settled, patience)
    _stop([last.worker])
    cluster.record("keys", keys=_census(client))


def _comes_true(condition, seconds):
    with contextlib.suppress(AssertionError):
        return wait_until(condition, timeout=seconds)


def _stop(workers):
    for worker in workers:
        worker.signal()
    for worker in workers:
        worker.wait()


def _census(client):
    """Each key's seconds to live; for one that stays, None and the names of a hash's fields."""
    names, pipeline = list(client.scan_iter(count=10_000)), client.pipeline(transaction=False)
    for name in names:
        pipeline.ttl(name)
    return {
        name.removeprefix(PREFIX): {"ttl": ttl}
        if ttl != -1
        else {"ttl": None, "fields": client.hkeys(name) if client.type(name) == "hash" else []}
        for name, ttl in zip(names, pipeline.execute(), strict=True)
    }
