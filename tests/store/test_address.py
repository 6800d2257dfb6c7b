import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rqlimit._errors import ConfigurationError
from rqlimit.store.address import Address


@pytest.mark.parametrize(
    ("url", "facts"),
    [
        (" REDIS://Host \r\n", {"nodes": [("Host", 6379)], "db": 0, "tls": False, "url": "REDIS://Host"}),
        ("valkeys://u:p%2Fw@[::1]:7/3/", {"nodes": [("::1", 7)], "db": 3, "tls": True, "password": "p/w"}),
        ("redis://:a@b@host", {"username": "", "password": "a@b"}),
        ("unix://u:p@/run/r.sock?db=2", {"nodes": [("/run/r.sock", None)], "db": 2, "username": "u"}),
        ("redis+sentinel://a,b:1/main/4", {"nodes": [("a", 26379), ("b", 1)], "service": "main", "db": 4}),
        ("rediss+cluster://a:1, b:2", {"nodes": [("a", 1), ("b", 2)], "topology": "cluster", "tls": True}),
        ("redis://h?wait_replicas=2&wait_aof=True", {"wait_replicas": 2, "wait_aof": True}),
        ("rediss://h?ssl_cert_reqs=CERT_NONE", {"tls_options": {"ssl_cert_reqs": "none"}}),
    ],
)
def test_urls_are_read_as_people_write_them(url, facts):
    address = Address(url)
    assert {name: getattr(address, name) for name in facts} == facts


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("", "must start with"),
        (None, "must be text"),
        ("localhost:6379", "must start with"),
        ("http://:hunter2@host", "must start with"),
        ("redis://", "needs a host"),
        ("redis://:hunter2@a..b", "needs a host"),
        ("redis://user:hunter2", "port"),
        ("redis://host:70000", "port"),
        ("redis://host/zero", "database"),
        ("redis://:hunter2/x@host", "%2F"),
        ("redis://:1?hunter2@host", "%3F"),
        ("redis://:hunter2#@host", "%23"),
        ("redis://a,b", "several hosts"),
        ("unix://relative.sock", "absolute"),
        ("redis+sentinel://:hunter2@a", "service"),
        ("redis+cluster://a/1", "only database 0"),
        ("redis://h?wait_replica=1", "'wait_replica' is unknown"),
        ("redis://h?password=a&hunter2", "unknown"),
        ("redis://h?wait_replicas=-1", "whole number"),
        ("redis://h?wait_aof=maybe", "true or false"),
        ("redis://h?ssl_ca_certs=ca.pem", "rediss"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, complaint):
    with pytest.raises(ConfigurationError, match=complaint) as caught:
        Address(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "redis://user:hunter2@host",
        "redis://hunter2@host",
        "redis://:a@hunter2@host",
        "unix:///host.sock?PASSWORD=hunter2",
        "rediss+sentinel://host/main?sentinel_password=hunter2&ssl_password=hunter2",
    ],
)
def test_printing_hides_passwords(url):
    address = Address(url)
    assert "hunter2" not in f"{address} {address!r}"
    assert "host" in str(address)
    assert address.url == url


@given(st.sampled_from(["redis", "unix", "redis+sentinel"]), st.text(":/@?#[]%,&=. a1²\0"))
def test_any_text_is_an_address_or_a_configuration_error(scheme, rest):
    with contextlib.suppress(ConfigurationError):
        assert Address(f"{scheme}://{rest}").nodes
