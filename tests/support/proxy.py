"""A loopback TCP proxy that fails the way networks do."""

import contextlib
import re
import socket
import threading
import time
from urllib.parse import urlsplit

_LOADING = re.compile(rb"-NOSCRIPT|-ERR Function not found|\$\d+\r\nrqlimit_")


class Proxy:
    """Stands before the server at `url`. Clients connect to `proxy.url`."""

    def __init__(self, url):
        target = urlsplit(url)
        self._target = (target.hostname, target.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        login, at, _ = target.netloc.rpartition("@")
        self.url = target._replace(netloc=f"{login}{at}127.0.0.1:{self.port}").geturl()
        self.delay_seconds = 0
        """Added to each piece of data, of up to 64 KiB, in each direction."""
        self.dropped = 0
        """How many replies have been dropped."""
        self.accepted = 0
        self._to_drop = 0
        self._drop_silently = False
        self._drop_matching = b""
        self._closed = False
        self._lock = threading.Lock()
        self._healthy = threading.Event()
        self._healthy.set()
        self._sockets = set()
        self._acceptor = _spawn(self._accept)

    def partition(self):
        """Go silent: nothing passes and nothing is closed. As with TCP, held data arrives after `heal()`."""
        self._healthy.clear()

    def heal(self):
        self._healthy.set()

    def drop_replies(self, count=1, *, silently=False, matching=b""):
        """Deliver the next requests (those that contain `matching`), and lose their replies.

        Each such connection is then cut, or with `silently` left open and mute. The replies that lead to a
        script's loading pass, since their requests did nothing.
        """
        with self._lock:
            self._to_drop, self._drop_silently, self._drop_matching = count, silently, matching

    def cut(self):
        """Close every open connection."""
        with self._lock:
            _shut_down(*self._sockets)

    def close(self):
        self._closed = True
        socket.create_connection(("127.0.0.1", self.port)).close()  # Wakes accept() on every platform.
        self._acceptor.join()
        self._listener.close()
        self.cut()
        self.heal()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._closed:
                client.close()
                return
            self.accepted += 1
            _spawn(self._serve, client)

    def _serve(self, client):
        with client, contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._sockets |= {client, server}
            matched = threading.Event()
            replies = _spawn(self._pass_replies, server, client, matched)
            with contextlib.suppress(OSError):
                for data in self._receive(client):
                    if self._drop_matching in data:
                        matched.set()
                    server.sendall(data)
            _shut_down(client, server)
            replies.join()
            with self._lock:
                self._sockets -= {client, server}

    def _pass_replies(self, server, client, matched):
        mute = False
        with contextlib.suppress(OSError):
            for data in self._receive(server):
                if not mute and matched.is_set() and self._should_drop(data):
                    if not self._drop_silently:
                        break
                    mute = True
                matched.clear()
                if not mute:
                    client.sendall(data)
        _shut_down(client, server)

    def _should_drop(self, reply):
        with self._lock:
            if not self._to_drop or _LOADING.match(reply):
                return False
            self._to_drop -= 1
            self.dropped += 1
            return True

    def _receive(self, source):
        while True:
            data = source.recv(65536)
            if self.delay_seconds:
                time.sleep(self.delay_seconds)
            self._healthy.wait()
            if not data or self._closed:
                return
            yield data


def _spawn(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True, name="proxy")
    thread.start()
    return thread


def _shut_down(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
