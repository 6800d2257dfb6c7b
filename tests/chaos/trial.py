"""One run, from an empty server to the history that the checker reads."""

import contextlib
import signal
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
        wait_until(lambda: _journal_size(cluster, producer), "the producer to start", 90)
        faults.Saboteur(cluster).inflict(faults.plan(seed, fault_count, kinds))
        _await_producer(cluster, producer, patience)
        for stop in stops:
            stop()
        _wind_down(cluster, app, patience)
    return load(folder)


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
        cluster.record(
            "trouble", what=f"The producer failed: {(cluster.folder / 'producer.log').read_text()}"
        )


def _wind_down(cluster, app, patience):
    """Let retention pass with workers there to see to it, stop them, and note what is left in Redis."""
    client = cluster.server.client(decode_responses=True)
    workers = [machine.ready() for machine in cluster.machines.values()]

    def is_settled():
        for queue in ("default", "narrow"):
            for job_id in client.zrange(f"{PREFIX}failed:{queue}", 0, -1):
                app.job(job_id).purge()  # Failed jobs stay until someone does this.
        has_only_live_leases = client.zcard(f"{PREFIX}leases") == sum(
            len(each.children()) for each in workers
        )
        return has_only_live_leases and not client.exists(f"{PREFIX}jobs", f"{PREFIX}timers")

    give_up_at = time.monotonic() + patience
    while not is_settled() and time.monotonic() < give_up_at:
        time.sleep(0.1)
    for worker in workers:
        worker.signal(signal.SIGTERM)
    for worker in workers:
        worker.wait()
    cluster.record("keys", keys=_census(client))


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
