"""Small operations for testing the transport."""

import asyncio

import pytest

from rqlimit.store.address import Address
from rqlimit.store.request import Request
from rqlimit.store.scripts import Script
from rqlimit.store.transport import Transport


def connect(url, timeout_seconds=20):
    return Transport(Address(url), timeout_seconds)


def command(*arguments, **options):
    return (yield Request(arguments, **options))


def lua(source, *keys, **options):
    script = Script(source)
    return command("EVALSHA", script.sha, len(keys), *keys, script=script, **options)


def count(key, **options):
    """Not safe to repeat, on purpose: the result says how many tries were applied."""
    return lua("return redis.call('INCR', KEYS[1])", key, **options)


@pytest.fixture(params=["sync", "async"])
def run(request):
    """`run(transport, operation)`, once through each interface."""
    if request.param == "sync":
        yield Transport.run
    else:
        with asyncio.Runner() as runner:
            yield lambda *args, **options: runner.run(Transport.arun(*args, **options))
