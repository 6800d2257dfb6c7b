"""One namespace on one server."""

from __future__ import annotations

from collections.abc import Callable

from rqlimit.store import scripts
from rqlimit.store.address import Address
from rqlimit.store.request import Argument, Request
from rqlimit.store.scripts import Script
from rqlimit.store.text import checked_name, quote
from rqlimit.store.transport import Transport


class Store:
    """Names a namespace's keys, makes requests for its scripts, and runs operations with `run` and `arun`.

    `patch` rewrites each script's source. Tests use it to replace the clock, and to break things on purpose.
    """

    def __init__(
        self,
        url: str,
        namespace: str,
        timeout_seconds: float = 10,
        patch: Callable[[str], str] = str,
    ) -> None:
        self.namespace = checked_name(namespace, "A namespace")
        self.transport = Transport(Address(url), timeout_seconds)
        self.run = self.transport.run
        self.arun = self.transport.arun
        self.prefix = f"rq:{{{quote(namespace)}}}:"
        self._patch = patch
        self._scripts: dict[str, tuple[Script, tuple[bytes, ...]]] = {}

    def with_timeout(self, timeout_seconds: float) -> Store:
        return Store(self.transport.address.url, self.namespace, timeout_seconds, self._patch)

    def key(self, name: str) -> str:
        return self.prefix + name

    def script(self, name: str, *arguments: Argument) -> Request:
        script, start = self._scripts.get(name) or self._load(name)
        return Request(start + arguments, script)

    def _load(self, name: str) -> tuple[Script, tuple[bytes, ...]]:
        script = scripts.build(name, self._patch(scripts.definition(name)))
        # The second key never exists. While the namespace's slot migrates, Redis Cluster then refuses the
        # script whole, rather than abort it halfway at a key that has moved.
        start = ("EVALSHA", script.sha, "2", self.key("meta"), self.key("never"))
        self._scripts[name] = script, tuple(part.encode() for part in start)
        return self._scripts[name]
