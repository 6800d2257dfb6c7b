"""A process that we start, and the messages between the two. A message is a list: a name, then its values."""

from __future__ import annotations

import asyncio
import contextlib
import io
import os
import selectors
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator
from typing import Any, NoReturn

import msgpack

_TEXT_ERRORS = "surrogatepass"  # A path or an error's message need not be valid Unicode.


class Subprocess:
    """The starting side, on an event loop."""

    def __init__(self, process: asyncio.subprocess.Process, sock: socket.socket, lifeline: int) -> None:
        self.pid = process.pid
        self._process = process
        self._socket = sock
        self._lifeline = lifeline
        self._outbox = bytearray()
        self._loop = asyncio.get_running_loop()

    @classmethod
    async def start(cls, module: str, settings: dict[str, Any], *, own_group: bool) -> Subprocess:
        """Run `python -m module` afresh. Nothing is forked, so no lock or socket of ours is inherited."""
        ours, theirs = socket.socketpair()
        held, lifeline = os.pipe()
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", module, str(theirs.fileno()), str(held)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), held),
                start_new_session=own_group,
            )
        except BaseException:
            ours.close()
            os.close(lifeline)
            raise
        finally:
            theirs.close()
            os.close(held)
        ours.setblocking(False)
        started = cls(process, ours, lifeline)
        started.send("settings", {**settings, "path": sys.path})
        return started

    def send(self, *message: Any) -> None:
        """Never blocks. A message to a process that has died is dropped."""
        if self._socket.fileno() >= 0:
            self._outbox += msgpack.packb(message, unicode_errors=_TEXT_ERRORS)
            self._write()

    async def messages(self) -> AsyncIterator[list[Any]]:
        """All that it says, until it has exited. Its own children may keep the socket open for longer."""
        unpacker = msgpack.Unpacker(max_buffer_size=0, unicode_errors=_TEXT_ERRORS)
        has_news = asyncio.Event()
        exited = asyncio.create_task(self._process.wait())
        exited.add_done_callback(lambda _: has_news.set())
        self._loop.add_reader(self._socket.fileno(), has_news.set)
        try:
            while True:
                has_exited = exited.done()
                has_news.clear()
                while data := self._read():
                    unpacker.feed(data)
                    for message in unpacker:
                        yield message
                if has_exited:
                    return
                await has_news.wait()
        finally:
            exited.cancel()
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            os.close(self._lifeline)

    def kill_group(self) -> bool:
        """Kill the process group that it leads, or led. Returns whether there was anything in it."""
        try:
            os.killpg(self.pid, signal.SIGKILL)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    @property
    def cause_of_death(self) -> str:
        code = self._process.returncode or 0
        return f"exit status {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"

    def _read(self) -> bytes:
        try:
            if data := self._socket.recv(2**18):
                return data
        except BlockingIOError:
            return b""
        except OSError:
            pass
        self._loop.remove_reader(self._socket.fileno())
        return b""

    def _write(self) -> None:
        try:
            del self._outbox[: self._socket.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()
        if self._outbox:
            self._loop.add_writer(self._socket.fileno(), self._write)
        else:
            self._loop.remove_writer(self._socket.fileno())


class Parent:
    """The started side, which blocks. It dies with its parent, and so does its process group if it leads one."""

    def __init__(self) -> None:
        channel, lifeline = map(int, sys.argv[1:3])
        del sys.argv[1:3]
        for descriptor in (channel, lifeline):
            os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=channel)
        self._socket.setblocking(True)
        self._lifeline = lifeline
        self._selector = selectors.DefaultSelector()
        self._selector.register(channel, selectors.EVENT_READ)
        self._selector.register(lifeline, selectors.EVENT_READ)
        self._unpacker = msgpack.Unpacker(max_buffer_size=0, unicode_errors=_TEXT_ERRORS)
        self._sending = threading.Lock()
        self._target = -os.getpid() if os.getpgid(0) == os.getpid() else os.getpid()
        if sys.platform == "linux":
            import fcntl

            # The kernel itself signals when the pipe's other end closes, so this needs no interpreter lock.
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, self._target)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        self.settings: dict[str, Any] = (self.receive(None) or [])[1]
        sys.path[:] = self.settings["path"]
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # What a job prints must survive a kill.

    def send(self, *message: Any) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(msgpack.packb(message, unicode_errors=_TEXT_ERRORS))

    def receive(self, seconds: float | None) -> list[Any] | None:
        """The next message, or None after so long without one."""
        while (message := next(self._unpacker, None)) is None:
            readable = [key.fd for key, _ in self._selector.select(seconds)]
            if not readable:
                return None
            if self._lifeline in readable:  # It may have closed before it was armed.
                self.die()
            data = b""
            with contextlib.suppress(OSError):
                data = self._socket.recv(2**18)
            if not data:
                self.die()
            self._unpacker.feed(data)
        return list(message)

    def die(self) -> NoReturn:
        os.kill(self._target, signal.SIGKILL)
        os._exit(1)
