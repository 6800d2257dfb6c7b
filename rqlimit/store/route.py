"""Which server to talk to: the one in the URL, the primary that sentinels name, or a slot's owner."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import hiredis

from rqlimit.store.address import Address, Node
from rqlimit.store.link import Command, Failure, Link, Rejection, Try, pack

T = TypeVar("T")

# A deposed primary takes writes until a sentinel gets round to telling it, so its silence proves nothing.
_SENTINEL_TRUST_SECONDS = 1.0


class Route:
    """Opens links to the right server. Threads share it without a lock: a lost update costs one more try."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.reached = False
        """Whether any connection has ever been made."""
        self.era = 0
        """Links from an earlier era may lead to a dead or wrong server, and are not used again."""
        self.confirm_at = math.inf
        """When `confirm` must be called before an open link is used."""
        self._nodes = list(address.nodes)
        self._primary: Node | None = None

    def connect(self, timeout_seconds: float) -> Link:
        """Open a link that is ready for requests. Blocks; raises Failure or Rejection."""
        if self.address.topology == "sentinel":
            primary = self.confirm(timeout_seconds / 2)
            return self._open(primary, timeout_seconds / 2)
        return self._first_to_answer(self._open, timeout_seconds)

    def confirm(self, timeout_seconds: float) -> Node:
        """Ask the sentinels for the primary, and retire the links to any other. Blocks."""
        primary = self._first_to_answer(self._ask_sentinel, timeout_seconds)
        if primary != self._primary:
            self._primary = primary
            self.era += 1
        self.confirm_at = time.monotonic() + _SENTINEL_TRUST_SECONDS
        return primary

    def abandon(self, node: Node) -> None:
        """Retire every link, and try other servers before this one."""
        self._nodes = sorted(self._nodes, key=lambda each: each == node)
        self.era += 1

    def follow(self, source: Node, moved_to: str) -> None:
        """Obey a MOVED reply, whose host is empty or ? when the node does not know its peers' names."""
        host, _, port = moved_to.rpartition(":")
        self._prefer(Node(source.host if host in ("", "?") else host.strip("[]"), int(port)))
        self.era += 1

    def _prefer(self, node: Node) -> None:
        self._nodes = [node, *(each for each in self._nodes if each != node)]

    def _first_to_answer(self, attempt: Callable[[Node, float], T], timeout_seconds: float) -> T:
        nodes = self._nodes
        problems: list[Failure | Rejection] = []
        for node in nodes:
            try:
                answer = attempt(node, timeout_seconds / min(len(nodes), 3))
            except (Failure, Rejection) as problem:
                problems.append(problem)
            else:
                if problems:
                    self._prefer(node)
                return answer
        failures = [problem for problem in problems if isinstance(problem, Failure)]
        if len(failures) < len(problems):
            raise next(problem for problem in problems if isinstance(problem, Rejection))
        raise Failure("; ".join(map(str, failures)), absent=all(failure.absent for failure in failures))

    def _open(self, node: Node, timeout_seconds: float) -> Link:
        address, era = self.address, self.era
        commands = _login(address.username, address.password)
        if address.db:
            commands.append(("SELECT", address.db))
        if address.client_name:
            commands.append(("CLIENT", "SETNAME", address.client_name))
        # A server that cannot wait must be found out before a write, which could not be taken back.
        if address.wait_replicas:
            commands.append(("WAIT", 0, 1))
        if address.wait_aof:
            commands.append(("WAITAOF", 1, 0, 1))
        if address.topology == "sentinel":
            commands.append(("ROLE",))
        link, replies = self._greet(node, commands, timeout_seconds)
        if address.topology == "sentinel" and replies[-1][0] != b"master":
            link.close()
            self.abandon(self._nodes[0])  # That sentinel may be the one that is out of date.
            raise Failure(f"{node}, which a sentinel calls the primary, is a replica")
        link.era = era
        return link

    def _ask_sentinel(self, node: Node, timeout_seconds: float) -> Node:
        address = self.address
        commands = _login(address.sentinel_username, address.sentinel_password)
        commands.append(("SENTINEL", "GET-MASTER-ADDR-BY-NAME", address.service))
        link, replies = self._greet(node, commands, timeout_seconds)
        link.close()
        if not replies[-1]:
            raise Rejection(f"NOSERVICE the sentinel at {node} knows no service {address.service!r}")
        host, port = replies[-1]
        return Node(host.decode(), int(port))

    def _greet(
        self, node: Node, commands: Sequence[Command], timeout_seconds: float
    ) -> tuple[Link, list[Any]]:
        link = Link.open(self.address, node, timeout_seconds)
        self.reached = True
        try:
            payload = b"".join(map(pack, commands))
            replies = link.exchange(Try(payload, len(commands), timeout_seconds)) if commands else []
            for reply in replies:
                if isinstance(reply, hiredis.ReplyError):
                    raise Rejection(str(reply))
        except BaseException as error:
            link.close()
            if isinstance(error, Failure):
                error.sent = False  # Only the greeting was.
            raise
        return link, replies


def _login(username: str, password: str) -> list[Command]:
    if username:
        return [("AUTH", username, password)]
    return [("AUTH", password)] if password else []
