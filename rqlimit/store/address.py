"""Where Redis is: a URL, checked without connecting and printed without its secrets."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode

from rqlimit._errors import ConfigurationError

_SCHEME = re.compile(r"unix|(?:redis|valkey)(?P<tls>s)?(?:\+(?P<topology>sentinel|cluster))?")
_PARTS = re.compile(r"(?P<authority>[^/?#]*)(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?")
_NODE = re.compile(
    r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<name>[\w-]{1,63}(?:\.[\w-]{1,63})*\.?)?)(?::(?P<port>.*))?"
)
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

_TLS_OPTIONS = (
    *("ssl_ca_certs", "ssl_ca_path", "ssl_cert_reqs", "ssl_certfile"),
    *("ssl_check_hostname", "ssl_ciphers", "ssl_keyfile", "ssl_password"),
)
_OPTIONS = (
    *("client_name", "db", "password", "sentinel_password", "sentinel_username", "username"),
    *("wait_aof", "wait_replicas", *_TLS_OPTIONS),
)
# A URL is often shared with other redis-py code. Its tuning is accepted, and has no effect here.
_IGNORED_OPTIONS = (
    *("decode_responses", "encoding", "encoding_errors", "health_check_interval", "legacy_responses"),
    *("max_connections", "protocol", "retry", "retry_on_error", "retry_on_timeout"),
    *("socket_connect_timeout", "socket_keepalive", "socket_read_size", "socket_timeout", "timeout"),
)


class Node(NamedTuple):
    """One server. A Unix socket has its path as `host`, and no port."""

    host: str
    port: int | None

    def __str__(self) -> str:
        if self.port is None:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Address:
    """A Redis URL. `str()` and `repr()` hide passwords; `url` is the full text.

    Raises ConfigurationError for a URL that cannot work.
    """

    def __init__(self, url: str) -> None:
        if not isinstance(url, str):
            raise _invalid(f"it must be text, not {type(url).__name__}")
        self.url = url.strip()
        scheme, separator, rest = self.url.partition("://")
        scheme = scheme.lower()
        kind = _SCHEME.fullmatch(scheme)
        if not separator or not kind:
            raise _invalid(
                "it must start with redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://, "
                "as in redis://localhost:6379/0"
            )
        parts = _PARTS.fullmatch(rest)
        if not parts or (scheme != "unix" and "@" in rest[parts.end("authority") :]):
            raise _invalid("write the characters / ? # @ in a password or option as %2F %3F %23 %40")
        credentials, _, hosts = parts["authority"].rpartition("@")
        username, _, password = credentials.partition(":")
        options = _options(parts["query"] or "")

        self.topology: Literal["single", "sentinel", "cluster"] = "single"
        self.service = ""
        path = parts["path"].strip("/")
        if scheme == "unix":
            if hosts or not path or "@" in path:
                raise _invalid("a socket's path is absolute, with @ as %40, as in unix:///run/redis.sock")
            self.nodes, path = [Node(unquote(parts["path"]), None)], ""
        elif kind["topology"] == "sentinel":
            self.topology, self.nodes = "sentinel", _nodes(hosts, 26379)
            service, _, path = path.partition("/")
            self.service = unquote(service)
            if not service:
                raise _invalid("it needs the service's name, as in redis+sentinel://host:26379/mymaster")
        elif kind["topology"] == "cluster":
            self.topology, self.nodes = "cluster", _nodes(hosts, 6379)
        else:
            self.nodes = _nodes(hosts, 6379)
            if len(self.nodes) > 1:
                raise _invalid("several hosts need redis+sentinel:// or redis+cluster://")

        self.db = _whole_number("the database", options.get("db", path or "0"))
        if self.db and self.topology == "cluster":
            raise _invalid("a Cluster has only database 0; use a namespace to keep applications apart")
        self.username = unquote(username) or options.get("username", "")
        self.password = unquote(password) or options.get("password", "")
        self.sentinel_username = options.get("sentinel_username", "")
        self.sentinel_password = options.get("sentinel_password", "")
        self.client_name = options.get("client_name", "")
        self.wait_replicas = _whole_number("wait_replicas", options.get("wait_replicas", "0"))
        self.wait_aof = _truth("wait_aof", options.get("wait_aof", "false"))
        self.tls = bool(kind["tls"])
        self.tls_options = _tls_options(options)
        if self.tls_options and not self.tls:
            raise _invalid("ssl_ options need TLS, so start it with rediss")

        # A lone word before the @ is as often a password as a user's name.
        login = f"{username}:***@" if password else "***@" if username else ""
        shown = {name: "***" if name.endswith("password") else value for name, value in options.items()}
        query = f"?{urlencode(shown, safe='*/')}" if shown else ""
        self._redacted = f"{scheme}://{login}{hosts}{parts['path']}{query}"

    def __str__(self) -> str:
        return self._redacted

    def __repr__(self) -> str:
        return f"Address({self._redacted!r})"


def _invalid(reason: str) -> ConfigurationError:
    # No value is quoted: in a URL that does not parse, any part may be the password.
    return ConfigurationError(f"The Redis URL is not valid: {reason}.")


def _nodes(hosts: str, default_port: int) -> list[Node]:
    nodes = []
    for text in hosts.split(","):
        match = _NODE.fullmatch(text.strip())
        if not match or not text.strip():
            raise _invalid("it needs a host's name or address, as in redis://localhost or redis://[::1]:6379")
        port = _whole_number("the port", match["port"]) if match["port"] else default_port
        if not 0 < port < 65536:
            raise _invalid("the port must be from 1 to 65535")
        nodes.append(Node(match["ipv6"] or match["name"] or "localhost", port))
    return nodes


def _options(query: str) -> dict[str, str]:
    options = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        name = name.strip().lower()
        if name in _OPTIONS:
            options[name] = value
        elif name not in _IGNORED_OPTIONS:
            # After a password, an unknown name may be the rest of it, cut off by a bare &.
            which = "an option" if any(each.endswith("password") for each in options) else repr(name)
            raise _invalid(f"{which} is unknown. The options are {', '.join(_OPTIONS)}")
    return options


def _tls_options(options: dict[str, str]) -> dict[str, str | bool]:
    found: dict[str, str | bool] = {name: options[name] for name in _TLS_OPTIONS if name in options}
    if "ssl_check_hostname" in found:
        found["ssl_check_hostname"] = _truth("ssl_check_hostname", options["ssl_check_hostname"])
    if "ssl_cert_reqs" in found:
        found["ssl_cert_reqs"] = options["ssl_cert_reqs"].lower().removeprefix("cert_")
        if found["ssl_cert_reqs"] not in ("none", "optional", "required"):
            raise _invalid("ssl_cert_reqs must be required, optional or none")
    return found


def _whole_number(name: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise _invalid(f"{name} must be a whole number")
    return int(text)


def _truth(name: str, text: str) -> bool:
    value = _TRUTH.get(text.strip().lower())
    if value is None:
        raise _invalid(f"{name} must be true or false")
    return value
