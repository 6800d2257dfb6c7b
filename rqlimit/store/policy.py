"""When to send a request again, and what to raise instead. No I/O, so sync and async share it."""

from __future__ import annotations

import contextlib
import math
import random
import re
import time
from collections.abc import Generator
from typing import Any, TypeAlias, TypeVar

import hiredis

from rqlimit._errors import FormatTooNew, RedisFull, RedisRefused, RedisUnavailable
from rqlimit.store.address import Address, Node
from rqlimit.store.link import Failure, Rejection, Try, pack
from rqlimit.store.request import Operation, Request
from rqlimit.store.route import Route
from rqlimit.store.scripts import Script

T = TypeVar("T")
Answer: TypeAlias = tuple[Node, list[Any]]
Steps: TypeAlias = Generator[Try | float, Any, T]
"""Yields a Try, to be answered with an Answer, a Failure or a Rejection; or seconds to sleep."""

_FIRST_BACKOFF_SECONDS = 0.01
_MAX_BACKOFF_SECONDS = 0.25
_FREE_REDIRECTS = 3
_WITHOUT_FUNCTIONS_SECONDS = 60
_jitter = random.SystemRandom()  # Differs between forks, and leaves a program's seeded sequence alone.

# Each of these refuses a command before it has written anything.
_WAIT_HERE = ("ASK ", "BUSY ", "LOADING ", "MISCONF ", "NOREPLICAS ", "TRYAGAIN ")
_LOOK_ELSEWHERE = ("CLUSTERDOWN ", "MASTERDOWN ", "MOVED ", "READONLY ", "REDIRECT ", "UNBLOCKED ")
_PASSING = (*_WAIT_HERE, *_LOOK_ELSEWHERE, "ERR max number of clients")

# FCALL was refused before the function began, where EVAL may do: an old or managed server, an ACL, a full Redis
# that could still drain. An error from inside a function says where it arose.
_FUNCTION_REFUSED = re.compile(
    r"(ERR unknown command|ERR Function not found|ERR Can not|NOPERM|OOM)(?!.*@user_f)"
)

_REMEDIES = {
    r"^(NOAUTH|WRONGPASS|ERR AUTH|ERR Protocol error: unauthenticated)": (
        "Check the user and password in the URL, as in redis://user:password@host. "
        "Sentinels take theirs from the options sentinel_username and sentinel_password."
    ),
    r"^NOPERM|can't (run|access)|ACL failure": "Grant this user that command or key with ACL SETUSER.",
    r"^NOTRUST": "Name its authority with ?ssl_ca_certs=/path/ca.pem, and use a host name that it covers.",
    r"^NOTREDIS": "Check the port, and whether the URL should start with rediss:// for TLS.",
    r"^NOSERVICE": "Use the name from the sentinels' `sentinel monitor` line.",
    r"(?i)^ERR.*WAITAOF": "wait_aof needs Redis 7.2 or later with `appendonly yes`.",
    r"^ERR (DB index|SELECT)": "Change the database number in the URL.",
    r"": "Check that the server is Redis 7 or later, or Valkey, and that nothing else writes rqlimit's keys.",
}


class Policy:
    def __init__(self, route: Route, timeout_seconds: float) -> None:
        self._route = route
        self._address = route.address
        self._timeout_seconds = timeout_seconds
        self._functions_again_at = 0.0

    def drive(self, operation: Operation[T], patience: float | None) -> Steps[T]:
        """Deliver each of an operation's requests, and send it the reply or throw it the error."""
        if patience is None:
            patience = self._timeout_seconds
        try:
            request = next(operation)
            while True:
                try:
                    reply = yield from self._deliver(request, patience)
                except (RedisUnavailable, RedisRefused) as error:
                    request = operation.throw(error)
                else:
                    request = operation.send(reply)
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            operation.close()

    def _deliver(self, request: Request, patience: float) -> Steps[Any]:
        started = time.monotonic()
        script = request.script
        function = script.function if script and started > self._functions_again_at else None
        command = pack(("FCALL", function, *request.command[2:]) if function else tuple(request.command))
        may_load = True
        left = patience or math.inf  # A single try gets its full time.
        blocked = 0.0
        backoff = _FIRST_BACKOFF_SECONDS
        redirects = 0
        sent = False
        while True:
            outcome: Answer | Failure | Rejection = yield self._try(request, command, left)
            if isinstance(outcome, Failure):
                failure = outcome
            elif isinstance(outcome, Rejection):
                failure = self._judge(str(outcome), sent)
            else:
                node, replies = outcome
                if not isinstance(replies[0], hiredis.ReplyError):
                    if len(replies) == 1 or not (shortfall := self._shortfall(replies)):
                        return replies[0]
                    failure = Failure(shortfall, sent=True)
                else:
                    text = str(replies[0])
                    if script and function and _FUNCTION_REFUSED.match(text):
                        if may_load and "not found" in text:
                            may_load = False
                            yield from self._load(script)
                        else:
                            self._functions_again_at = time.monotonic() + _WITHOUT_FUNCTIONS_SECONDS
                            function, command = None, pack(tuple(request.command))
                        continue
                    if script and text.startswith("NOSCRIPT"):
                        # EVAL loads and runs in one step, so no flush or failover can come between the two.
                        command = pack(("EVAL", script.source, *request.command[2:]))
                        script = None
                        continue
                    if text.startswith("MOVED "):
                        self._route.follow(node, text.split()[2])
                        if (redirects := redirects + 1) <= _FREE_REDIRECTS:
                            continue
                    elif text.startswith(_LOOK_ELSEWHERE):
                        self._route.abandon(node)
                    failure = self._judge(text, sent)

            elapsed = time.monotonic() - started
            if failure.sent and not sent:
                sent = True
                blocked = min(elapsed, request.blocks_seconds)  # Waiting as asked is not an outage.
            left = patience + blocked - elapsed
            if not patience or left <= 0 or (failure.absent and not self._route.reached):
                raise RedisUnavailable(
                    f"Redis at {self._address} is unavailable: {str(failure).rstrip('.')}. "
                    "Check that it is running and healthy, and that the URL is right.",
                    sent=sent,
                )
            pause = min(left, _jitter.uniform(backoff / 2, backoff))
            yield pause
            left -= pause
            backoff = min(backoff * 2, _MAX_BACKOFF_SECONDS)

    def _load(self, script: Script) -> Steps[None]:
        """Another client may have loaded it first. The next FCALL shows whether it is there."""
        with contextlib.suppress(RedisUnavailable, RedisRefused):
            yield from self._deliver(Request(("FUNCTION", "LOAD", script.library)), 0)

    def _try(self, request: Request, command: bytes, left: float) -> Try:
        silence = self._timeout_seconds / 2
        if left < silence:
            silence = max(left, silence / 5)  # Even the last try gets a fair chance.
        count = 1
        if request.durable:
            wait_ms = max(1, int(silence * 750))  # So that a shortfall is reported, not taken for silence.
            if self._address.wait_replicas:
                command += pack(("WAIT", self._address.wait_replicas, wait_ms))
                count += 1
            if self._address.wait_aof:
                command += pack(("WAITAOF", 1, 0, wait_ms))
                count += 1
        return Try(command, count, silence, request.blocks_seconds)

    def _shortfall(self, replies: list[Any]) -> str | None:
        """What keeps a write from being as durable as the URL asks."""
        for reply in replies[1:]:
            if isinstance(reply, hiredis.ReplyError):
                return f"the write was not confirmed ({reply})"
        if (wanted := self._address.wait_replicas) and replies[1] < wanted:
            return f"the write reached {replies[1]} replicas in time, and the URL has wait_replicas={wanted}"
        if self._address.wait_aof and not replies[-1][0]:
            return "the write did not reach the AOF in time, and the URL has wait_aof=true"
        return None

    def _judge(self, text: str, sent: bool) -> Failure:
        """Return a Failure for an error reply that time may cure, and raise for any other."""
        if text.startswith(_PASSING):
            return Failure(f"it answers {text}")
        raise _refusal(self._address, text, sent)


def _refusal(address: Address, text: str, sent: bool) -> Exception:
    if versions := re.search(r"RQLIMIT_FORMAT (\w+) (\w+)", text):
        return FormatTooNew(
            f"This namespace in Redis at {address} has format {versions[1]}, and this release of rqlimit "
            f"reads up to format {versions[2]}. Upgrade rqlimit, or use another namespace."
        )
    if text.startswith("OOM ") or "OOM command not allowed" in text:
        full = f"Redis at {address} has reached maxmemory"
        remedy = "Let workers drain the queues, purge failed jobs, or raise maxmemory."
        if sent:
            return RedisUnavailable(f"{full}, and an earlier try may have been applied. {remedy}", sent=True)
        return RedisFull(f"{full}, so nothing was written. {remedy}")
    remedy = next(remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, text))
    # A server that does not know a command quotes its arguments, which for AUTH are secret.
    cause = re.sub(r"^(NOTRUST|NOTREDIS|NOSERVICE) |, with args beginning with.*", "", text, flags=re.DOTALL)
    return RedisRefused(f"Redis at {address} cannot be used: {cause.rstrip('. ')}. {remedy}")
