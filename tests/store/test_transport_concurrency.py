"""Threads, forks, event loops, cancellation and exit."""

import asyncio
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rqlimit._errors import RedisUnavailable
from tests.support.operations import command, connect


async def echoes(transport, numbers, **options):
    calls = [transport.arun(command("ECHO", number), **options) for number in numbers]
    return [int(reply) for reply in await asyncio.gather(*calls)]


async def test_ten_thousand_calls_share_four_connections(own_server):
    server = own_server()
    assert await echoes(connect(server.url), range(10_000)) == list(range(10_000))
    assert len(server.client().client_list()) <= 4 + 1


@pytest.mark.real_redis
async def test_blocked_requests_hold_up_no_others(redis_url, namespace):
    transport = connect(redis_url)
    pops = asyncio.gather(
        *(transport.arun(command("BLPOP", namespace, 0, blocks_seconds=99)) for _ in range(8))
    )
    await asyncio.sleep(0)
    await transport.arun(command("RPUSH", namespace, *range(8)))
    assert sorted(int(value) for _, value in await pops) == list(range(8))


async def test_a_long_queue_fails_together_in_an_outage(proxy):
    transport = connect(proxy.url, 0.4)
    proxy.partition()
    calls = [transport.arun(command("PING")) for _ in range(3000)]
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(error) for error in errors} == {RedisUnavailable}
    assert sum(error.sent for error in errors) < 100
    proxy.heal()
    assert await echoes(transport, range(9), patience=30) == list(range(9))


async def test_cancelling_at_any_moment_mixes_no_replies_and_leaks_no_turn(redis_url):
    transport = connect(redis_url)
    for ticks in range(40):
        calls = [asyncio.create_task(transport.arun(command("ECHO", -1))) for _ in range(12)]
        for _ in range(ticks):
            await asyncio.sleep(0)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        assert await echoes(transport, range(8)) == list(range(8))


async def test_a_stalled_loop_is_not_taken_for_a_silent_server(redis_url):
    transport = connect(redis_url, 1)
    await transport.arun(command("PING"), patience=30)
    asyncio.get_running_loop().call_soon(time.sleep, 0.7)
    assert await transport.arun(command("PING"), patience=0) == b"PONG"


def test_threads_and_their_loops_get_their_own_replies(redis_url):
    transport = connect(redis_url)

    def work(start):
        numbers = list(range(start, start + 50))
        for _ in range(3):
            assert [int(transport.run(command("ECHO", number))) for number in numbers] == numbers
            assert asyncio.run(echoes(transport, numbers)) == numbers
            transport.close()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(0, 600, 100)))


PROGRAMS = {
    "successive loops": """
        for _ in range(30):
            with asyncio.Runner(loop_factory=new_loop) as runner:
                assert runner.run(transport.arun(command("PING"))) == b"PONG"
        assert psutil.Process().num_fds() < 20
    """,
    "loops closed by hand": """
        for _ in range(3):
            loop = new_loop()
            assert loop.run_until_complete(transport.arun(command("PING"))) == b"PONG"
            loop.close()
            gc.collect()
    """,
    "a loop that ends while connecting": """
        async def main():
            asyncio.create_task(transport.arun(command("PING")))
            await asyncio.sleep(0)
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(main())
        for thread in threading.enumerate()[1:]:
            thread.join()
    """,
    "fork": """
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        loop = new_loop()
        def ids(loop):
            waiting = transport.arun(command("CLIENT", "ID"), patience=0)
            return {transport.run(command("CLIENT", "ID"), patience=0), loop.run_until_complete(waiting)}
        before = ids(loop)
        if not os.fork():
            fresh = ids(new_loop())
            transport.close()
            os._exit(len(fresh & before))
        assert os.wait()[1] == 0
        assert ids(loop) == before
        loop.close()
    """,
    "an interrupt": """
        transport.run(command("PING"))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            transport.run(command("BLPOP", "nothing", 0, blocks_seconds=99))
        except KeyboardInterrupt:
            pass
        assert transport.run(command("ECHO", "next"), patience=0) == b"next"
    """,
    "use at exit": """
        last_words.append(lambda: transport.run(command("PING")))
        transport.run(command("PING"))
        waiting = command("BLPOP", "nothing", 0, blocks_seconds=99)
        threading.Thread(target=transport.run, args=[waiting], daemon=True).start()
    """,
}
PRELUDE = """
import asyncio, atexit, gc, os, signal, sys, threading, warnings
last_words = []
atexit.register(lambda: [each() for each in last_words])  # Registered first, so it runs last.
from rqlimit.store.address import Address
from rqlimit.store.request import Request
from rqlimit.store.transport import Transport
transport = Transport(Address(os.environ["RQLIMIT_URL"]))
assert "redis" not in sys.modules
import psutil
from {loop} import new_event_loop as new_loop
def command(*arguments, **options):
    return (yield Request(arguments, **options))
"""


@pytest.mark.real_redis
@pytest.mark.parametrize(
    ("name", "loop"),
    [
        (name, loop)
        for name, text in PROGRAMS.items()
        for loop in ["asyncio", "uvloop"][: 1 + ("loop" in text)]
    ],
)
def test_programs_end_without_a_warning(name, loop):
    program = PRELUDE.format(loop=loop) + textwrap.dedent(PROGRAMS[name])
    python = [sys.executable, "-X", "dev", "-W", "error", "-c", program]
    done = subprocess.run(python, capture_output=True, text=True, timeout=60)
    # In debug mode, asyncio remarks on every step that a busy machine makes slow.
    complaints = [line for line in done.stderr.splitlines() if not line.startswith("Executing <")]
    assert (done.returncode, complaints) == (0, [])
