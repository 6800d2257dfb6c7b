"""A loopback relay that adds 1 ms to each round trip: `python -m benchmarks.slow_link TARGET_PORT PORT`."""

from __future__ import annotations

import socket
import sys
import threading
import time
from contextlib import suppress

ONE_WAY_SECONDS = 0.0005


def forward(source: socket.socket, sink: socket.socket) -> None:
    # Threads, because an event loop's timers round up to whole milliseconds.
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError):
        while data := source.recv(1 << 20):
            time.sleep(ONE_WAY_SECONDS)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def relay(target_port: int, port: int) -> None:
    with socket.create_server(("127.0.0.1", port)) as listener:
        while True:
            client, _ = listener.accept()
            server = socket.create_connection(("127.0.0.1", target_port))
            for ends in ((client, server), (server, client)):
                threading.Thread(target=forward, args=ends, daemon=True).start()


if __name__ == "__main__":
    relay(int(sys.argv[1]), int(sys.argv[2]))
