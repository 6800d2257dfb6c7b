import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

import rqlimit
from rqlimit import App, Concurrency, Worker
from rqlimit.store import exchanges
from tests.support.servers import script_calls


def queued(app, queue="default"):
    return app.store.run(exchanges.loads(app.store, [queue]))[0].unfinished


@dataclass
class Invoice:
    due: date
    lines: dict[int, tuple[Decimal, ...]]


@pytest.fixture
def add(app):
    @app.task
    def add(a: int, b: int = 0) -> int:
        """Adds."""
        return a + b

    return add


def test_a_task_is_still_a_function(add):
    assert (add(1, 2), add.__name__, add.__doc__) == (3, "add", "Adds.")


async def test_rich_values_come_back_whole_also_by_id_and_when_large(app):
    @app.task
    async def echo(invoice: Invoice, blob: bytes) -> tuple[Invoice, bytes]:
        return invoice, blob

    invoice = Invoice(date(2027, 1, 2), {1: (Decimal("0.10"),)})
    async with Worker(app):
        for blob in (b"\n", os.urandom(100_000)):
            job = await echo.aenqueue(invoice, blob=blob)
            assert await app.job(job.id).aresult(timeout=30) == (invoice, blob)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "named"),
    [
        ((), {}, rqlimit.InvalidArguments, "'a'"),
        ((1,), {"c": 2}, rqlimit.InvalidArguments, "'c'"),
        ((1, object()), {}, rqlimit.UnstorableValue, "'b'"),
        ((bytes(9 * 2**20),), {}, rqlimit.UnstorableValue, "'a'"),
    ],
    ids=["missing", "unknown", "unstorable", "large"],
)
def test_a_bad_call_names_its_argument_and_enqueues_nothing(app, add, args, kwargs, error, named):
    with pytest.raises(error, match=named):
        add.enqueue(*args, **kwargs)
    assert queued(app) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priority": 101}, "from -100 to 100"),
        ({"delay": "soon"}, "not a duration"),
        ({"at": datetime(2030, 1, 1)}, "time zone"),
        ({"at": datetime(2030, 1, 1, tzinfo=UTC), "delay": 1}, "Give one"),
        ({"queue": ""}, "printable"),
        ({"job_id": "a\nb"}, "printable"),
        ({"prority": 1}, "Did you mean priority"),
    ],
)
def test_bad_options_are_refused_by_using(add, options, message):
    with pytest.raises(rqlimit.ConfigurationError, match=message):
        add.using(**options)


async def test_jobs_start_by_priority_then_run_at_then_enqueue_order(app):
    order = []

    @app.task
    async def note(label):
        order.append(label)

    past = datetime.now(UTC) - timedelta(minutes=1)
    note.using(priority=-1).enqueue("low")
    note.enqueue("plain")
    for label in "zyx":
        note.using(at=past, job_id=label).enqueue(label)
    note.using(priority=1).enqueue("high")
    later = note.using(delay="1h").enqueue("later")
    await Worker(app, concurrency=1, burst=True).arun()
    assert order == ["high", "z", "y", "x", "plain", "low"]
    assert later.status() == "scheduled"


async def test_a_job_id_that_is_still_kept_returns_that_job(app, add):
    named = add.using(job_id="order {7}: ü")
    first = named.enqueue(1)
    assert named.enqueue(2) == first
    await Worker(app, burst=True).arun()
    assert named.enqueue(3).result(timeout=0) == 1
    assert queued(app) == 0


async def test_enqueue_many_takes_any_iterable_and_keeps_its_order(app, add):
    jobs = rqlimit.enqueue_many(
        add.prepare(n).using(priority=n % 2) if n % 500 == 0 else add.prepare(n) for n in range(2500)
    )
    await Worker(app, concurrency=500, burst=True).arun()
    assert await asyncio.gather(*(job.aresult(timeout=30) for job in jobs)) == list(range(2500))
    assert rqlimit.enqueue_many([]) == []


def test_enqueue_many_says_exactly_what_was_enqueued_before_an_error(app, add):
    with pytest.raises(rqlimit.UnstorableValue) as raised:
        rqlimit.enqueue_many(add.prepare(n if n < 1200 else object()) for n in range(2000))
    assert len(raised.value.enqueued) == queued(app) == 1200


@pytest.mark.real_redis
async def test_concurrent_aenqueue_calls_share_round_trips_and_keep_their_own_errors(own_server):
    server = own_server()
    app = App(server.url)

    @app.task(limits=[Concurrency("slots", 5).costing("n")])
    def weigh(n): ...

    await weigh.aenqueue(1)
    with server.client() as client:
        client.config_resetstat()
        results = await asyncio.gather(
            *(weigh.aenqueue(6 if n == 77 else 1) for n in range(500)), return_exceptions=True
        )
        assert script_calls(client) <= 5
    assert [n for n, result in enumerate(results) if isinstance(result, rqlimit.CostTooHigh)] == [77]
    assert queued(app) == 500


def test_threads_and_successive_event_loops_share_one_app(app, add):
    def enqueue(n):
        return asyncio.run(add.aenqueue(n)) if n % 2 else add.enqueue(n)

    with ThreadPoolExecutor(8) as pool:
        jobs = list(pool.map(enqueue, range(200)))
    assert len({job.id for job in jobs}) == queued(app) == 200


def test_forked_children_get_their_own_ids_connections_and_reader(project):
    tasks = project.tasks("""
        @task
        def double(n): return 2 * n

        if __name__ == "__main__":
            assert double.enqueue(0).result(30) == 0
            children = [os.fork() or os._exit(any(double.enqueue(n).result(30) != 2 * n for n in range(k, 60, 3)))
                        for k in range(3)]
            assert double.enqueue(100).result(30) == 200
            print([os.waitpid(child, 0)[1] for child in children], double.name)
    """)
    project.worker()
    run = subprocess.run([sys.executable, tasks.__file__], capture_output=True, text=True, timeout=60)
    assert run.stdout == f"[0, 0, 0] {tasks.__name__}.double\n", run.stderr


@pytest.mark.real_redis
def test_a_lost_reply_enqueues_once(proxy, namespace):
    app = App(proxy.url, namespace=namespace)
    noop = app.task(name="noop")(lambda: None)
    noop.enqueue()
    proxy.drop_replies(2)
    rqlimit.enqueue_many(noop.prepare() for _ in range(3))
    assert queued(app) == 4


@pytest.mark.real_redis
def test_a_silent_network_ends_in_enqueue_uncertain_and_its_remedy_works(proxy, namespace):
    app = App(proxy.url, namespace=namespace, timeout=1)
    noop = app.task(name="noop")(lambda: None)
    noop.enqueue()
    proxy.drop_replies(1000, silently=True, matching=b"noop")
    with pytest.raises(rqlimit.EnqueueUncertain) as raised:
        noop.enqueue()
    proxy.drop_replies(0)
    app.configure(timeout=30)
    assert noop.using(job_id=raised.value.job_id).enqueue().status() == "queued"
    assert queued(app) == 2


def test_the_default_app_reads_the_environment_at_first_use_and_not_at_import(redis_url, monkeypatch):
    monkeypatch.delenv("RQLIMIT_URL")
    app = App()
    assert (app.url, app.namespace) == ("redis://localhost:6379/0", "default")
    monkeypatch.setenv("REDIS_URL", "redis://second")
    assert app.url == "redis://second"
    monkeypatch.setenv("RQLIMIT_URL", f" {redis_url}\r\n")
    assert app.url == redis_url
    assert "store" not in vars(app)


def test_two_functions_cannot_share_a_name(app):
    def first(): ...

    def second(): ...

    app.task(name="same")(first)
    with pytest.raises(rqlimit.ConfigurationError, match="both the task"):
        app.task(name="same")(second)


@pytest.mark.parametrize(
    "options", [{"unique": True}, {"coalesce": rqlimit.Debounce("1h", key=lambda query: query["page"])}]
)
def test_a_prepared_call_is_not_changed_by_its_caller_afterwards(app, options):
    fetch = app.task(name="fetch", **options)(lambda query: None)
    query, calls = {}, []
    for page in (0, 1, 2, 1):
        query["page"] = page
        calls.append(fetch.prepare(query))
    assert len(set(rqlimit.enqueue_many(calls))) == queued(app) == 3


async def test_aenqueue_still_works_after_all_other_tasks_are_cancelled(add):
    before = asyncio.all_tasks()
    follower = asyncio.create_task(add.aenqueue(2))
    await add.aenqueue(1)
    for task in asyncio.all_tasks() - before:
        task.cancel()
    await asyncio.wait([follower])
    await asyncio.wait_for(add.aenqueue(3), 30)
    assert follower.cancelled()
