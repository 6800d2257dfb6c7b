"""The scripts under repeats, corrupt records, long waits, a full server and other servers."""

import pytest

from rqlimit._errors import FormatTooNew, RedisRefused
from rqlimit.store import exchanges, local_server, results, submissions
from rqlimit.store.controls import Declaration
from rqlimit.store.exchanges import report
from rqlimit.store.header import Batching, Header
from rqlimit.store.submissions import Merge, Placing
from tests.support.rig import DAY_MS, ERROR, Rig, rate

SPOILED = ["\x00rubbish", '{"task": "task", "group": 5}\n', '{"task": "task", "batch": {}}\n', None]


@pytest.fixture
def rig(redis_url):
    with Rig(redis_url) as rig:
        yield rig


def spoil(rig, job_id, record="rubbish"):
    rig.redis.hdel(rig.key("jobs"), job_id)
    if record:
        rig.redis.hset(rig.key("jobs"), job_id, record)


def test_a_repeated_enqueue_adds_nothing_and_gets_the_same_reply(rig):
    def call(number, *ids):
        jobs = [part for job_id in ids for part in (job_id, b"")]
        unique = Placing(unique="same").encode()
        return rig.script(
            "enqueue", "sender", number, 60_000, Header("task").encode(), unique, len(ids), *jobs
        )

    assert call(1, "a", "b") == [b"b", b"same", b"a"]
    rig.exchange(succeeded=rig.claim())
    assert call(1, "a", "b") == [b"b", b"same", b"a"]
    assert rig.counts() == {}
    assert call(2, "c") == call(1, "a", "b") == []
    assert rig.claim() == ["c"]


def test_a_newer_format_is_refused_untouched(rig):
    rig.enqueue()
    rig.redis.hset(rig.key("meta"), "format", 2)
    for attempt in (rig.enqueue, rig.claim):
        with pytest.raises(FormatTooNew, match="format 2"):
            attempt()
    assert rig.counts() == {"queued default": 1}


@pytest.mark.parametrize("record", SPOILED)
@pytest.mark.parametrize("delay", [None, 50])
@pytest.mark.parametrize(("queue", "group"), [("default", ""), ("other", "g")])
def test_a_corrupt_record_fails_only_its_job(rig, record, delay, queue, group):
    rig.declare(slots=Declaration(5))
    rig.group("g", "open", {"ttl": 1000})
    gates = {"slots": 1, "~g": 1} if group else {}
    first, bad, last = rig.enqueue(3, Placing(delay), queue=queue, group=group, gates=gates)
    spoil(rig, bad, record)
    rig.advance(60)
    assert rig.claim(queues=[queue]) == [first, last]
    rig.exchange(succeeded=[first, last])
    assert rig.fate(bad) == "CorruptJob"
    assert rig.counts() == {}
    state = rig.group("g", "seal")
    assert (state.closed, state.succeeded, state.failed) == ((True, 2, 1) if group else (True, 0, 0))
    spoil(rig, bad)
    assert rig.manage("purge", "", bad) == [1]
    assert rig.leftovers() == set()


def test_a_cancelled_group_closes_despite_a_corrupt_member(rig):
    rig.group("g", "open", {"ttl": 1000, "size": 1})
    first, bad = rig.enqueue(2, group="g", gates={"~g": 1})
    assert rig.claim() == [first]
    spoil(rig, bad)
    rig.group("g", "stop", "enough")
    rig.claim(succeeded=[first])
    assert rig.group("g", "seal").closed


def test_a_corrupt_job_gives_up_its_uniqueness(rig):
    spoil(rig, *rig.enqueue(placing=Placing(unique="same")))
    assert rig.claim() == []
    assert rig.enqueue(placing=Placing(unique="same")) == rig.claim()


@pytest.mark.parametrize("delay", [0, 50])
def test_a_corrupt_job_gives_up_the_ordered_key_that_it_kept_for_a_retry(rig, delay):
    rig.declare(turns=Declaration(1, ordered=True))
    bad, behind = rig.enqueue(2, gates={"turns=a": 1})
    assert rig.claim() == [bad]
    rig.exchange(reports=[report("retry", bad, ERROR, delay=delay)])
    spoil(rig, bad)
    rig.advance(60)
    assert (rig.claim(), rig.fate(bad)) == ([behind], "CorruptJob")
    rig.exchange(succeeded=[behind])
    assert rig.manage("purge", "", bad) == [1]
    assert rig.leftovers() == set()


@pytest.mark.parametrize("delay", [0, 50])
def test_a_corrupt_job_keeps_its_id_until_it_has_failed(rig, delay):
    rig.declare(turns=Declaration(1, ordered=True))
    named = rig.submission(Placing(named=True), gates={"turns=a": 1})
    bad, behind = rig.submit([named, rig.submission(gates={"turns=a": 1})])
    assert rig.claim() == [bad]
    rig.exchange(reports=[report("retry", bad, ERROR, delay=delay)])
    spoil(rig, bad)
    rig.submit([named])
    rig.advance(60)
    assert (rig.claim(), rig.fate(bad)) == ([behind], "CorruptJob")
    rig.exchange(succeeded=[behind])
    assert rig.manage("purge", "", bad) == [1]
    assert rig.leftovers() == set()


def test_a_lease_ends_despite_a_corrupt_claim_and_a_corrupt_permit(rig):
    rig.declare(slots=Declaration(1))
    [job] = rig.enqueue(gates={"slots": 1})
    rig.claim(reports=[report("ask", "p", Header("acquire", "~w", gates={"slots": 1}, permit=True).encode())])
    rig.redis.hset(rig.key("claims:w"), job, "rubbish")
    spoil(rig, "p")
    rig.run(exchanges.dismiss, "w")
    assert rig.claim(worker="next") == [job]
    assert rig.counts() == {"running default": 1, "used slots": 1_000_000}


@pytest.mark.parametrize("has_run", [False, True])
def test_a_job_that_no_worker_knows_fails_after_a_day(rig, has_run):
    [job] = rig.enqueue(task="new")
    rig.claim()
    if has_run:
        rig.claim(reports=[report("release", job)])
    assert rig.claim(reports=[report("stray", job, unused=True)]) == []
    for ms, fate in ((DAY_MS - 1, "queued"), (1, "UnknownTask")):
        rig.advance(ms)
        assert (rig.claim(), rig.fate(job)) == ([], fate)


def test_a_job_that_a_newer_worker_has_run_is_no_longer_unknown(rig):
    [job] = rig.enqueue(task="new")
    rig.exchange(reports=[report("stray", *rig.claim(), unused=True)])
    rig.join("newer", ["new"])
    assert rig.claim(worker="newer") == [job]
    rig.exchange(worker="newer", reports=[report("retry", job, ERROR, delay=2 * DAY_MS)])
    rig.run_out_timers()
    assert rig.claim(worker="newer") == [job]


def test_expiry_and_failed_ttl_end_on_time_and_leave_nothing(rig):
    [failed] = rig.enqueue(failed_ttl=DAY_MS)
    rig.exchange(reports=[report("fail", *rig.claim(), ERROR)])
    [stale] = rig.enqueue(placing=Placing(expires={"after": DAY_MS - 1}), gates={"undeclared": 1})
    for ms, fates in ((DAY_MS - 2, ["ValueError", "queued"]), (2, [None, "cancelled"])):
        rig.advance(ms)
        rig.claim()
        assert [rig.fate(failed), rig.fate(stale)] == fates
    assert rig.leftovers() == set()


def test_a_timed_pause_and_a_follower_leave_nothing(rig):
    rig.declare(slots=Declaration(1))
    rig.change_limit("slots", "key", paused={"by": "test", "length": 500})
    [job] = rig.enqueue()
    assert rig.run(results.Stream("updates", job).follow, "reader", results.START) == b"live"
    rig.exchange(succeeded=rig.claim())
    assert rig.leftovers() == set()


def test_at_maxmemory_enqueue_is_refused_while_workers_renew_and_drain(own_server):
    with Rig(own_server().url) as rig:
        rig.declare(slots=Declaration(2))
        jobs = rig.enqueue(4, gates={"slots": 1})
        rig.redis.config_set("maxmemory", 1)
        with pytest.raises(RedisRefused, match="maxmemory"):
            rig.run(submissions.enqueue, [rig.submission()])
        assert rig.claim() == jobs[:2]
        assert rig.run(exchanges.renew, ["w"], 1000) == (False, [])
        assert rig.claim(succeeded=jobs[:2]) == jobs[2:]
        rig.exchange(succeeded=jobs[2:])
        assert rig.counts() == {}


def test_the_scripts_run_on_fakeredis(monkeypatch):
    monkeypatch.setattr(local_server, "find_server", lambda: None)
    with local_server.LocalServer() as server, Rig(server.url) as rig:
        assert "fakeredis" in server.description
        rig.declare(slots=Declaration(1), calls=rate(5))
        rig.group("g", "open", {"ttl": 1000})
        gates = {"slots=a": 1, "calls": 1, "~g": 1}
        first, second, third = rig.enqueue(3, Placing(at=rig.wall + 1000), gates=gates, group="g")
        rig.advance(1)
        assert rig.claim() == [first]
        rig.advance(300)
        settled = report("settle", first, gate="calls", change=-0.5)
        assert rig.claim(reports=[settled, report("retry", first, ERROR, delay=100)]) == [second]
        assert rig.manage("cancel", "no", third) == [1]
        rig.run(exchanges.dismiss, "w", crash="a signal")
        for job in (second, first):
            rig.advance(800)
            assert rig.claim(worker="next") == [job]
            rig.exchange(worker="next", succeeded=[job])
        assert rig.group("g", "seal").succeeded == 2
        assert rig.leftovers() == set()


def test_a_retried_batch_gives_its_ordered_key_back(rig):
    rig.declare(order=Declaration(1, ordered=True))
    [job] = rig.enqueue(gates={"order": 1}, batch=Batching(2, 0))
    assert rig.claim() == rig.claim(reports=[report("release", job)]) == [job]
    rig.exchange(succeeded=[job])
    assert rig.leftovers() == set()


@pytest.mark.parametrize("was_granted", [0, 1])
def test_the_end_of_a_lease_spares_a_permit_that_was_asked_for_again(rig, was_granted):
    rig.declare(slots=Declaration(1))
    for worker, want in (("old", was_granted), ("new", 0)):
        header = Header("acquire", f"~{worker}", gates={"slots": 1}, permit=True, result_ttl=0)
        rig.claim(want, worker=worker, queues=[f"~{worker}"], reports=[report("ask", "p", header.encode())])
    rig.run(exchanges.dismiss, "old")
    assert rig.claim(worker="new", queues=["~new"]) == ["p"]
    assert rig.leftovers() == set()


def test_calls_of_different_groups_are_not_merged(rig):
    for group in "ab":
        rig.group(group, "open", {"ttl": 1000})
        rig.enqueue(placing=Placing(merge=Merge("debounce", "key", 10)), group=group, gates={f"~{group}": 1})
    rig.advance(11)
    rig.exchange(succeeded=rig.claim())
    assert [rig.group(group).succeeded for group in "ab"] == [1, 1]
