"""One connection to one server.

Plain TCP is opened here, TLS and Unix sockets by redis-py, and hiredis parses what arrives. The socket
itself is non-blocking and belongs to no event loop, so it can be closed at any time: after its loop has been
closed, in a forked child, or at exit. An asyncio transport can do none of those cleanly.
"""

from __future__ import annotations

import functools
import os
import selectors
import socket
import ssl
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, cast

import hiredis

from rqlimit.store.address import Address, Node
from rqlimit.store.request import Argument

Command: TypeAlias = tuple[Argument, ...]
pack = cast(Callable[[Command], bytes], hiredis.pack_command)  # Its own stub allows just one argument.

# More than a TLS record, so that no decrypted bytes wait where poll cannot see them.
_CHUNK_BYTES = 64 * 1024
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # Neither holds a descriptor.


class Try(NamedTuple):
    """Packed commands to write, and what to wait for."""

    payload: bytes
    reply_count: int
    silence_seconds: float
    """How long the connection may make no progress."""
    blocks_seconds: float = 0


class Failure(Exception):
    """A try that got no usable answer, but that may get one later."""

    def __init__(self, reason: str, *, sent: bool = False, absent: bool = False) -> None:
        super().__init__(reason)
        self.sent = sent
        self.absent = absent
        """Nothing listens there, which at a program's start means a wrong URL more often than an outage."""


class Rejection(Exception):
    """An error reply, or its like, that ended the setting up of a connection."""


class Link:
    """A socket that carries one try at a time. After any exception it must be closed, never used again."""

    def __init__(self, sock: socket.socket, node: Node) -> None:
        self.node = node
        self.era = 0
        self.fd = sock.fileno()
        self.pid = os.getpid()
        self.replies: list[Any] = []
        self.unsent: bytes | memoryview = b""
        self._reply_count = 0
        self._cut_short = False
        self._socket = sock
        self._reader = hiredis.Reader()
        self._selector = _Selector()
        self._events = selectors.EVENT_READ
        self._selector.register(self.fd, self._events)
        sock.setblocking(False)
        kind: type = type(sock)
        sock.__class__ = _closing_when_dropped(kind)
        _links.add(self)

    @classmethod
    def open(cls, address: Address, node: Node, timeout_seconds: float) -> Link:
        """Connect, and say nothing yet. Raises Failure or Rejection."""
        try:
            if node.port is not None and not address.tls:
                sock = socket.create_connection((node.host, node.port), timeout_seconds)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return cls(sock, node)
            return cls(_open_through_driver(address, node, timeout_seconds), node)
        except (OSError, UnicodeError) as error:  # The second is for a host name that cannot exist.
            raise _why_not_connected(error, node) from None

    def close(self) -> None:
        # Without shutdown(), which would end the connection for a parent process too.
        self._socket.close()

    def is_quiet(self) -> bool:
        """Whether this idle link is still open, is this process's own, and has nothing to read."""
        if self.pid != os.getpid() or self._cut_short:
            return False
        try:
            self._socket.recv(1)
        except OSError as error:
            return isinstance(error, _WOULD_BLOCK)
        return False

    def begin(self, step: Try) -> None:
        self.replies = []
        self.unsent = step.payload
        self._reply_count = step.reply_count
        self.write()

    def write(self) -> None:
        """Write as much of `unsent` as the socket takes now."""
        try:
            while (count := self._socket.send(self.unsent)) < len(self.unsent):
                self.unsent = memoryview(self.unsent)[count:]
            self.unsent = b""
        except _WOULD_BLOCK:
            pass
        except OSError:
            # Reading finds the end too, and first any reason that Redis gave, such as a missing password.
            self.unsent = b""

    def read(self) -> bool:
        """Take in what has arrived, and return whether `replies` is complete."""
        try:
            data = self._socket.recv(_CHUNK_BYTES)
        except _WOULD_BLOCK:
            return False
        except OSError as error:
            return self._ended(error)
        if not data:
            return self._ended("closed by the other end")
        self._reader.feed(data)
        try:
            while (reply := self._reader.gets()) is not False:
                self.replies.append(reply)
                if len(self.replies) == self._reply_count:
                    self._cut_short = bool(self.unsent)  # Refused before all of it was written.
                    return True
        except hiredis.ProtocolError:
            raise Rejection(f"NOTREDIS {self.node} answers in another protocol") from None
        return False

    def exchange(self, step: Try) -> list[Any]:
        """Make one try, blocking this thread. Error replies are returned, as hiredis.ReplyError."""
        self.begin(step)
        seconds = step.silence_seconds + step.blocks_seconds
        while self.is_ready(seconds):
            if self.unsent:
                self.write()
            if self.read():
                replies, self.replies = self.replies, []
                return replies
        raise self.silence(seconds)

    def is_ready(self, within_seconds: float = 0) -> bool:
        """Whether the try can make progress."""
        events = selectors.EVENT_WRITE if self.unsent else selectors.EVENT_READ
        if events != self._events:
            self._events = events
            self._selector.modify(self.fd, events)
        return bool(self._selector.select(within_seconds))

    def silence(self, seconds: float) -> Failure:
        return Failure(f"{self.node} was silent for {seconds:.3g}s", sent=True)

    def _ended(self, cause: object) -> bool:
        if self.replies and isinstance(self.replies[0], hiredis.ReplyError):
            return True  # The first command's refusal says more than the hang-up that followed it.
        raise Failure(f"the connection to {self.node} was lost ({cause})", sent=True) from None


@functools.cache
def _closing_when_dropped(kind: type) -> type:
    """A kind of socket that needs no `close()` to avoid a ResourceWarning.

    A finalizer on the link would not do: the collector may reach the socket first, and weakref.finalize
    has stopped by the time that a program's own atexit handler enqueues a job.
    """
    return type(kind.__name__, (kind,), {"__slots__": (), "__del__": lambda sock: sock.close()})


def _open_through_driver(address: Address, node: Node, timeout_seconds: float) -> socket.socket:
    import redis  # It takes longer than all of a short command, so plain TCP does without.

    settings: dict[str, Any] = {
        "protocol": 2,
        "socket_timeout": timeout_seconds,
        "socket_connect_timeout": timeout_seconds,
        # The route logs in, so that error replies are judged in one place.
        "redis_connect_func": lambda connection: None,
    }
    factory: Any = redis.UnixDomainSocketConnection
    if node.port is None:
        settings.update(path=node.host)
    else:
        factory = redis.SSLConnection
        settings.update(address.tls_options, host=node.host, port=node.port)
    connection = factory(**settings)
    try:
        connection.connect()
    except (redis.RedisError, OSError) as error:
        raise _why_not_connected(error.__context__ or error, node) from None
    sock, connection._sock = connection._sock, None
    return cast(socket.socket, sock)


def _why_not_connected(cause: BaseException, node: Node) -> Exception:
    if isinstance(cause, ssl.SSLCertVerificationError):
        return Rejection(f"NOTRUST the certificate of {node} is not trusted ({cause.verify_message})")
    # An ssl_ option's missing file is reported like a missing socket, and is as hopeless at the start.
    absent = isinstance(cause, ConnectionRefusedError | FileNotFoundError | PermissionError | socket.gaierror)
    return Failure(
        f"could not connect to {node} ({getattr(cause, 'strerror', None) or cause})", absent=absent
    )


def _close_inherited_links() -> None:
    # A child's copies would keep the parent's connections open after the parent has closed them, or died.
    for link in list(_links):
        link.close()


_links: weakref.WeakSet[Link] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_links)
