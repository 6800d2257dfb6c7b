"""Replies, refusals and retries on one server."""

import socketserver
import threading

import pytest

from rqlimit._errors import FormatTooNew, RedisFull, RedisRefused, RedisUnavailable
from rqlimit.store.local_server import free_port
from rqlimit.store.request import Request
from tests.support.operations import command, connect, count, lua
from tests.support.proxy import Proxy
from tests.support.servers import wait_until


def unavailable(run, *args, match=None, **options):
    with pytest.raises(RedisUnavailable, match=match) as caught:
        run(*args, **options)
    return caught.value


def test_replies_are_raw_whatever_the_url_asks(run, redis_url, namespace):
    transport = connect(redis_url + "?decode_responses=true&protocol=3")
    assert run(transport, command("HSET", namespace, "é", b"\xff", 1, 2.5)) == 2
    assert run(transport, command("HGETALL", namespace)) == ["é".encode(), b"\xff", b"1", b"2.5"]
    assert run(transport, command("HGET", namespace, "absent")) is None
    assert run(transport, lua("return {0, {'a'}, {}}")) == [0, [b"a"], []]


@pytest.mark.real_redis  # fakeredis takes quadratic time over a value with many line breaks.
def test_large_commands_and_replies(run, redis_url, namespace):
    transport, value = connect(redis_url), bytes(range(256)) * 32768
    assert run(transport, command("ECHO", value)) == value
    assert run(transport, command("RPUSH", namespace, *range(20000))) == 20000


def test_errors_are_thrown_into_the_operation(run, redis_url):
    def operation():
        try:
            yield from lua("return redis.error_reply('ERR broken')")
        except RedisRefused as error:
            return str(error), (yield Request(["PING"]))

    message, reply = run(connect(redis_url), operation())
    assert "broken" in message and redis_url in message
    assert reply == b"PONG"


def test_a_newer_format_is_named(run, redis_url):
    with pytest.raises(FormatTooNew, match=r"format 7.*format 1\. Upgrade"):
        run(connect(redis_url), lua("return redis.error_reply('RQLIMIT_FORMAT 7 1')"))


def test_a_forgotten_script_is_loaded_once_even_without_patience(run, own_server):
    server = own_server()
    transport, client = connect(server.url), server.client()
    assert run(transport, count("n")) == 1
    client.script_flush()
    assert [run(transport, count("n"), patience=0) for _ in range(3)] == [2, 3, 4]
    assert client.info("commandstats")["cmdstat_eval"]["calls"] == 2


def test_lost_replies_are_asked_for_again(run, proxy, namespace):
    proxy.drop_replies(3)
    assert run(connect(proxy.url), count(namespace)) == 4


def test_silence_is_retried(run, proxy, namespace):
    proxy.drop_replies(silently=True)
    assert run(connect(proxy.url, 0.4), count(namespace), patience=30) >= 2


def test_no_patience_means_one_try(run, proxy, namespace, redis_client):
    proxy.drop_replies()
    assert unavailable(run, connect(proxy.url + "?retry_on_timeout=true"), count(namespace), patience=0).sent
    assert redis_client.get(namespace) == b"1"


def test_a_partition_ends_in_an_error_and_heals(run, proxy):
    transport = connect(proxy.url, 0.3)
    proxy.partition()
    assert unavailable(run, transport, command("ECHO", "old"), match="silent").sent
    proxy.heal()
    assert run(transport, command("ECHO", "new"), patience=30) == b"new"


def test_a_slow_transfer_is_not_cut(run, proxy):
    proxy.delay_seconds = 0.05
    reply = run(connect(proxy.url, 2), lua("return string.rep('x', 24 * 65536)"), patience=0)
    assert len(reply) == 24 * 65536


def test_a_blocking_request_may_outlast_the_timeout(run, redis_url, namespace):
    operation = command("BLPOP", namespace, 1, blocks_seconds=20)
    assert run(connect(redis_url, 0.2), operation, patience=0) is None


def test_a_wrong_address_fails_at_once(run, tmp_path):
    for url in (f"redis://:hunter2@127.0.0.1:{free_port()}", f"unix://{tmp_path}/absent"):
        error = unavailable(run, connect(url), command("PING"), patience=3600, match="could not connect")
        assert not error.sent
        assert "hunter2" not in str(error)


def test_a_restart_is_waited_out(run, own_server):
    server = own_server("--appendonly", "yes")
    transport = connect(server.url)
    assert run(transport, count("n")) == 1
    server.restart()
    assert run(transport, count("n"), patience=0) == 2
    server.stop()
    assert not unavailable(run, transport, count("n"), patience=0.05).sent
    starter = threading.Timer(0.1, server.start)
    starter.start()
    assert run(transport, count("n")) == 3
    starter.join()


@pytest.mark.parametrize(
    ("args", "code"),
    [(("--min-replicas-to-write", 1), "NOREPLICAS"), (("--replicaof", "127.0.0.1", 0), "READONLY")],
)
def test_passing_refusals_are_retried_and_apply_nothing(run, own_server, args, code):
    server = own_server(*(each or free_port() for each in args))
    assert not unavailable(run, connect(server.url), count("n"), patience=0.5, match=code).sent
    assert server.client().info("errorstats")[f"errorstat_{code}"]["count"] > 1


def test_a_busy_server_is_waited_for(run, own_server):
    server = own_server("--busy-reply-threshold", 10)
    spin = "while true do end"
    transport = connect(server.url)
    spinner = server.client().connection_pool.get_connection()
    spinner.send_command("EVAL", spin, 0)
    with pytest.raises(RedisUnavailable, match="BUSY") as caught:
        wait_until(lambda: run(transport, command("GET", "n"), patience=0.05))
    assert not caught.value.sent
    run(transport, command("SCRIPT", "KILL"))
    assert run(transport, count("n")) == 1


def test_a_full_server_says_so_unless_a_try_may_have_been_applied(run, own_server):
    server = own_server("--maxmemory", 1)
    for operation in (count("n"), command("SET", "n", 1)):
        with pytest.raises(RedisFull, match="maxmemory"):
            run(connect(server.url), operation)
    with Proxy(server.url) as proxy:
        proxy.drop_replies()
        assert unavailable(run, connect(proxy.url), count("n"), match="maxmemory").sent


def test_passwords_and_acl_users(run, own_server):
    server = own_server(password="hunter2")
    assert run(connect(server.url.removesuffix("0") + "3"), count("n")) == 1
    assert server.client().info("keyspace").keys() == {"db3"}
    limited = connect(server.add_user("app", "hunter3", "~mine*", "+evalsha", "+eval", "+incr"))
    assert run(limited, count("mine")) == 1
    anonymous = connect(server.url.replace(":hunter2@", ""))
    for transport, operation, remedy in [
        (limited, count("theirs"), "ACL SETUSER"),
        (limited, lua("return redis.call('GET', KEYS[1])", "mine"), "ACL SETUSER"),
        (connect(server.url.replace("hunter2", "hunter4")), count("n"), "password"),
        (anonymous, count("n"), "password"),
        (anonymous, command("RPUSH", "n", *range(50)), "password"),
        (anonymous, command("ECHO", bytes(8 << 20)), "password"),
        (connect(server.url.removesuffix("0") + "99"), count("n"), "database number"),
    ]:
        with pytest.raises(RedisRefused, match=remedy) as caught:
            run(transport, operation, patience=3600)
        assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("kind", ["tls", "unix"])
def test_tls_and_unix_sockets(run, own_server, kind):
    server = own_server(password="pw", **{kind: True})
    transport, value = connect(server.url), b"x" * (8 << 20)
    assert run(transport, command("ECHO", value)) == value
    assert run(transport, count("n")) == 1
    server.restart()
    assert run(transport, count("n"), patience=0) == 1


def test_an_untrusted_certificate_is_refused(run, own_server):
    url = own_server(tls=True).url.partition("?")[0]
    with pytest.raises(RedisRefused, match="ssl_ca_certs"):
        run(connect(url), command("PING"))
    assert run(connect(url + "?ssl_cert_reqs=none"), command("PING")) == b"PONG"


def test_another_protocol_is_named(run):
    class Http(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(1000)
            self.request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Http) as server:
        threading.Thread(target=server.handle_request).start()
        with pytest.raises(RedisRefused, match="another protocol"):
            run(connect(f"redis://127.0.0.1:{server.server_address[1]}"), command("PING"))


def test_durable_requests_wait_for_replicas(run, own_server):
    primary = own_server()
    url = primary.url + "?wait_replicas=1"
    assert run(connect(url), count("n")) == 1
    error = unavailable(run, connect(url, 2), count("n", durable=True), patience=0)
    assert error.sent
    replica = own_server("--replicaof", "127.0.0.1", primary.port)
    # A primary counts no offsets until its first replica has come, so WAIT says nothing of writes before that.
    wait_until(lambda: replica.client().info("replication")["master_link_status"] == "up", "the first sync")
    assert run(connect(url), count("m", durable=True)) == int(replica.client().get("m"))


def test_wait_aof_waits_or_is_refused_before_writing(run, own_server):
    for appendonly in ("yes", "no"):
        server = own_server("--appendonly", appendonly, "--appendfsync", "always")
        transport, client = connect(server.url + "?wait_aof=true"), server.client()
        if appendonly == "yes" and not client.info()["redis_version"].startswith("7.0."):
            assert run(transport, count("n", durable=True)) == 1
            assert client.info("commandstats")["cmdstat_waitaof"]["calls"] > 1
        else:
            with pytest.raises(RedisRefused, match="wait_aof needs"):
                run(transport, count("n", durable=True))
            assert not client.exists("n")


def test_closing_drops_connections_and_leaves_the_transport_usable(run, own_server):
    server = own_server()
    transport, client = connect(server.url), server.client()
    assert run(transport, count("n")) == 1
    transport.close()
    wait_until(lambda: len(client.client_list()) == 1)
    assert run(transport, count("n")) == 2
    del transport
    wait_until(lambda: len(client.client_list()) == 1)
