"""Real servers on private loopback ports: alone, behind sentinels, or as a cluster."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from rqlimit.store.local_server import find_server, free_port

HOST = "127.0.0.1"


def server_binary():
    return os.environ.get("RQLIMIT_TEST_SERVER") or find_server()


def wait_until(condition, what="a condition", timeout=30):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {timeout}s for {what}"
        time.sleep(0.01)
    return value


def script_calls(client):
    """How many scripts the server has been asked to run, in any form, since its statistics were reset."""
    stats = client.info("commandstats")
    return sum(stats.get(f"cmdstat_{form}", {"calls": 0})["calls"] for form in ("evalsha", "fcall"))


def forget_scripts(client):
    client.script_flush()
    client.function_flush()


class RedisServer:
    """`RedisServer("--appendonly", "yes")`. Its port and directory last until `close()`.

    `password` protects the default user; `tls` and `unix` replace the plain TCP port.
    """

    def __init__(self, *config_args, password=None, tls=False, unix=False, config=""):
        self.directory = Path(tempfile.mkdtemp(prefix="rq-"))  # Short, as a socket's path must be.
        self.process = None
        self._args = [*map(str, config_args), *(["--requirepass", password] if password else [])]
        self._login = f":{password}@" if password else ""
        self._tls, self._unix = tls, unix
        self._clients = []
        self.port = None
        (self.directory / "redis.conf").write_text(config)
        if tls:
            self._make_certificate()

    @property
    def url(self):
        if self._unix:
            return f"unix://{self._login}{self.directory}/redis.sock"
        if self._tls:
            return f"rediss://{self._login}{HOST}:{self.port}/0?ssl_ca_certs={self.directory}/ca.pem"
        return f"redis://{self._login}{HOST}:{self.port}/0"

    def client(self, **options):
        """A redis-py client that never sends a command twice. It is closed with the server."""
        client = redis.Redis.from_url(self.url, protocol=2, retry=Retry(NoBackoff(), 0), **options)
        self._clients.append(client)
        return client

    def add_user(self, name, password, *rules):
        """Create an ACL user, and return its URL."""
        self.client().execute_command("ACL", "SETUSER", name, "on", f">{password}", *rules)
        return self.url.replace(f"://{self._login}", f"://{name}:{password}@", 1)

    def start(self):
        first = self.port is None
        for _ in range(5):  # Another process may take a port between its choice and its use.
            if first:
                self.port = free_port()
            with (self.directory / "log").open("w") as log:
                self.process = subprocess.Popen(self._command(), stdout=log, stderr=log, cwd=self.directory)
            with self.client() as client:
                wait_until(lambda: self.process.poll() is not None or self._answers(client), "the server")
            if self.process.poll() is None:
                return self
            time.sleep(0.1)
        raise RuntimeError(f"The server did not start:\n{(self.directory / 'log').read_text()}")

    def stop(self):
        """Shut down cleanly."""
        self._end(signal.SIGTERM)

    def kill(self):
        self._end(signal.SIGKILL)

    def restart(self):
        self.stop()
        return self.start()

    def close(self):
        for client in self._clients:
            client.close()
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info):
        self.close()

    def _end(self, signal_number):
        if self.process:
            self.process.send_signal(signal_number)
            self.process.wait(30)

    def _answers(self, client):
        try:
            info = client.info()
        except redis.RedisError as error:
            return isinstance(error, redis.AuthenticationError | redis.ResponseError)
        return info["process_id"] == self.process.pid and not info.get("loading")

    def _command(self):
        listen = ["--port", str(self.port)]
        if self._unix:
            listen = ["--port", "0", "--unixsocket", f"{self.directory}/redis.sock"]
        elif self._tls:
            listen = ["--port", "0", "--tls-port", str(self.port), "--tls-auth-clients", "no"]
            listen += ["--tls-cert-file", "server.pem", "--tls-key-file", "server.pem"]
        if "--cluster-enabled" in self._args:
            listen += ["--cluster-port", str(free_port())]
        quick = [] if "--sentinel" in self._args else ["--save", "", "--repl-diskless-sync-delay", "0"]
        return [server_binary(), f"{self.directory}/redis.conf", "--bind", HOST, *listen, *quick, *self._args]

    def _make_certificate(self):
        import trustme

        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.directory / "ca.pem")
        authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(self.directory / "server.pem")


class _Deployment(contextlib.ExitStack):
    """Servers that start on entering a `with` block, and are all gone after it."""

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.close()
            raise
        return self

    def _server(self, *args, **options):
        return self.enter_context(RedisServer(*args, **options))


def _hosts(servers):
    return ",".join(f"{HOST}:{server.port}" for server in servers)


class Sentinel(_Deployment):
    """A primary and a replica (`servers`), watched by `sentinels`."""

    service = "main"

    def __init__(self, *config_args, sentinels=1, password=None):
        super().__init__()
        self._args, self._count, self._password = config_args, sentinels, password

    @property
    def url(self):
        login = f":{self._password}@" if self._password else ""
        return f"redis+sentinel://{login}{_hosts(self.sentinels)}/{self.service}"

    @property
    def primary(self):
        """The server that the first live sentinel names."""
        port = int(self._ask("GET-MASTER-ADDR-BY-NAME")[1])
        return next(server for server in self.servers if server.port == port)

    def failover(self, kill=False):
        """Promote the replica, by killing the primary or by asking. Return the new primary."""
        old = self.primary
        if kill:
            old.kill()
        else:
            wait_until(self._begin_failover, "a replica fit for promotion")
        wait_until(lambda: self.primary is not old, "the failover", timeout=60)
        return self.primary

    def _build(self):
        args = [*self._args, *(["--masterauth", self._password] if self._password else [])]
        primary = self._server(*args, password=self._password)
        replica = self._server(*args, "--replicaof", HOST, primary.port, password=self._password)
        self.servers = [primary, replica]
        client = primary.client()
        wait_until(lambda: client.info("replication").get("slave0", {}).get("state") == "online", "the sync")
        config = (
            f"sentinel monitor {self.service} {HOST} {primary.port} {self._count // 2 + 1}\n"
            f"sentinel down-after-milliseconds {self.service} 1500\n"
            f"sentinel failover-timeout {self.service} 5000\n"
        )
        if self._password:
            config += f"sentinel auth-pass {self.service} {self._password}\n"
        self.sentinels = [self._server("--sentinel", config=config) for _ in range(self._count)]
        wait_until(lambda: any(b"ok" in each for each in self._ask("REPLICAS")), "the replica's discovery")
        wait_until(lambda: len(self._ask("SENTINELS")) == self._count - 1, "the sentinels to meet")

    def _ask(self, question):
        sentinel = next(each for each in self.sentinels if each.process.poll() is None)
        with sentinel.client() as client:
            return client.execute_command("SENTINEL", question, self.service)

    def _begin_failover(self):
        with contextlib.suppress(redis.ResponseError):
            return self._ask("FAILOVER")


class Cluster(_Deployment):
    """Three primaries (`servers`) that share the slots. Slots are named by any key that is in them."""

    def __init__(self, *config_args):
        super().__init__()
        self._args = ["--cluster-enabled", "yes", *config_args]

    @property
    def url(self):
        return f"redis+cluster://{_hosts(self.servers)}"

    def owner(self, key):
        slot = self._slot(key)
        ranges = self._command(self.servers[0], "SLOTS")
        port = next(node[1] for first, last, node, *_ in ranges if first <= slot <= last)
        return next(server for server in self.servers if server.port == port)

    @contextlib.contextmanager
    def migrating(self, key):
        """Hold a slot in migration to the next server. Yields `move(count)`; the rest moves on leaving."""
        slot, source = self._slot(key), self.owner(key)
        target = self.servers[(self.servers.index(source) + 1) % len(self.servers)]
        target_id = self._command(target, "MYID")

        def move(count=100):
            keys = self._command(source, "GETKEYSINSLOT", slot, count)
            if keys:
                self._clients[source].execute_command(
                    "MIGRATE", HOST, target.port, "", 0, 10000, "KEYS", *keys
                )
            return len(keys)

        self._command(target, "SETSLOT", slot, "IMPORTING", self._command(source, "MYID"))
        self._command(source, "SETSLOT", slot, "MIGRATING", target_id)
        yield move
        while move():
            pass
        for server in sorted(self.servers, key=lambda each: each is not target):
            self._command(server, "SETSLOT", slot, "NODE", target_id)

    def migrate(self, key):
        """Move a slot to the next server, and return that server."""
        with self.migrating(key):
            pass
        return self.owner(key)

    def _build(self):
        self.servers = [self._server(*self._args) for _ in range(3)]
        self._clients = {server: server.client() for server in self.servers}
        for index, server in enumerate(self.servers):
            self._command(server, "SET-CONFIG-EPOCH", index + 1)
            self._command(server, "ADDSLOTSRANGE", index * 16384 // 3, (index + 1) * 16384 // 3 - 1)
        for index, server in enumerate(self.servers):
            bus_port = self._clients[server].config_get("cluster-port")["cluster-port"]
            for other in self.servers[:index]:
                self._command(other, "MEET", HOST, server.port, bus_port)
        wait_until(
            lambda: all(b"cluster_state:ok" in self._command(each, "INFO") for each in self.servers),
            "the cluster to form",
        )

    def _slot(self, key):
        return self._command(self.servers[0], "KEYSLOT", key)

    def _command(self, server, *args):
        return self._clients[server].execute_command("CLUSTER", *args)
