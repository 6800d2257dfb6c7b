"""The program behind LocalServer: runs a server until SIGTERM, or until its owner's end closes stdin."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import threading
from typing import Any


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
            connection, peer = super().get_request()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection, peer

    _terminate_with_owner()
    Server((host, int(port))).serve_forever()
    return 0


def _terminate_with_owner() -> None:
    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    sys.exit({"real": run_real, "fake": run_fake}[sys.argv[1]](*sys.argv[2:]))  # type: ignore[operator]
