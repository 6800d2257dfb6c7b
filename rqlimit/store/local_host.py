"""The program behind LocalServer: runs a server until SIGTERM, or until its owner's end closes stdin."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from typing import Any


class _PatientSocket(socket.socket):
    """fakeredis makes its sockets non-blocking, and would cut off a reply that overfills one."""

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        unsent = memoryview(data)
        while unsent:
            select.select([], [self], [])
            with contextlib.suppress(BlockingIOError):
                unsent = unsent[self.send(unsent, flags) :]


def run_real(*command: str) -> int:
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as server:
        signal.signal(signal.SIGTERM, lambda *_: server.terminate())
        _terminate_with_owner()
        return server.wait()


def run_fake(host: str, port: str) -> int:
    from fakeredis import TcpFakeServer

    class Server(TcpFakeServer):
        request_queue_size = socket.SOMAXCONN

        def get_request(self) -> tuple[socket.socket, Any]:
            accepted, peer = super().get_request()
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return _PatientSocket(fileno=accepted.detach()), peer

    _terminate_with_owner()
    Server((host, int(port))).serve_forever()
    return 0


def _terminate_with_owner() -> None:
    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    kind, *arguments = sys.argv[1:]
    sys.exit(run_real(*arguments) if kind == "real" else run_fake(*arguments))
