import threading
from collections import Counter, OrderedDict, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from enum import IntEnum
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from zoneinfo import ZoneInfo

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rqlimit._codec import MAX_DEPTH, pack, unpack
from rqlimit._errors import CorruptJob, UnstorableValue

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))

zones = st.sampled_from(
    [
        None,
        UTC,
        ZoneInfo("Europe/London"),
        timezone(timedelta(hours=-3.5)),
        timezone(timedelta(hours=1), "CET"),
    ]
)
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.sampled_from([-(2**63) - 1, -(2**63), 2**64 - 1, 2**64, "\ud83d\ude00", "a\udc80"]),
    st.floats(allow_nan=False),
    st.text(st.sampled_from("a\0é😀\ud800")),
    st.binary(),
    st.dates(),
    st.times(timezones=zones),
    st.datetimes(timezones=zones),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.complex_numbers(allow_nan=False),
    st.uuids(),
    st.ip_addresses(),
    st.sampled_from([Path("a/\udcff"), PurePosixPath("/x"), PureWindowsPath("C:/x"), range(-1, 2**70, 3)]),
)
keys = leaves | st.tuples(leaves, leaves) | st.frozensets(leaves, max_size=2)
values = st.recursive(
    leaves | st.binary().map(bytearray),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner, min_size=1, max_size=2).map(lambda items: items * 25),
        st.lists(inner).map(tuple),
        st.lists(inner).map(lambda items: deque(items, 3)),
        st.sets(keys, max_size=3),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(st.sampled_from("abc"), inner).map(OrderedDict),
    ),
    max_leaves=6,
)


def exactly(value):
    """Text that differs wherever a type, a zone or a fold does."""
    if isinstance(value, set | frozenset):
        return f"{type(value)}{sorted(map(exactly, value))}"
    if isinstance(value, dict):
        return f"{type(value)}({','.join(map(exactly, value.items()))})"
    if isinstance(value, list | tuple | deque):
        return f"{type(value)}{getattr(value, 'maxlen', '')}({','.join(map(exactly, value))})"
    return repr(value)


def nest(levels, wrap, value=1):
    for _ in range(levels):
        value = wrap(value)
    return value


@settings(seeded, max_examples=300)
@given(values)
def test_what_goes_in_comes_out(value):
    result = unpack(pack(value, "value"))
    assert result == value
    assert exactly(result) == exactly(value)


@pytest.mark.parametrize("width", [0, 30])
@pytest.mark.parametrize("depth", [0, 1, 7, 8, 9, 20])
@pytest.mark.parametrize(
    "odd", [bytearray(b"x"), (1,), 2**64, "\ud800", {(1,): 2}, {2**64: 1}, Counter("aab")]
)
def test_one_odd_value_is_found_anywhere_in_plain_data(odd, depth, width):
    value = nest(depth, lambda inner: {"k": [*range(width), inner]}, odd)
    assert exactly(unpack(pack(value, "value"))) == exactly(value)


def test_an_ordered_dict_keeps_a_changed_order():
    value = OrderedDict(a=(1,), b=2)
    value.move_to_end("a")
    assert list(unpack(pack(value, "value")).items()) == [("b", 2), ("a", (1,))]


def test_numbers_too_long_for_decimal_text():
    value = [7**20_000, Fraction(1, 7**20_000)]
    assert unpack(pack(value, "value")) == value


def test_plain_data_is_ordinary_msgpack():
    assert pack({"a": [1, None]}, "value") == b"\x81\xa1a\x92\x01\xc0"


class Text(str):
    pass


class Level(IntEnum):
    LOW = 1


class Zone(tzinfo):
    pass


@dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    "odd",
    [
        object(),
        Text("a"),
        Level.LOW,
        Point(1),
        Point,
        defaultdict(list),
        memoryview(b"a"),
        msgspec.msgpack.Ext(1, b"\x90"),
        datetime(2020, 1, 1, tzinfo=Zone()),
    ],
    ids=lambda odd: type(odd).__name__,
)
@pytest.mark.parametrize("width", [1, 50])
def test_what_would_change_is_refused_with_its_path(odd, width):
    with pytest.raises(UnstorableValue, match=rf"^payload, at \['rows'\]\[{width}\], "):
        pack({"rows": [0] * width + [odd]}, "payload")


@pytest.mark.parametrize("width", [1, 50])
def test_a_key_of_a_str_subclass_is_refused(width):
    with pytest.raises(UnstorableValue, match="plain str"):
        pack({**{str(n): n for n in range(width)}, Text("a"): 1}, "value")


@pytest.mark.parametrize(
    "wrap", [lambda v: [v], lambda v: (v,), lambda v: {"k": v}, lambda v: [*range(30), v]]
)
def test_depth_limit_is_exact(wrap):
    assert unpack(pack(nest(MAX_DEPTH, wrap), "value")) == nest(MAX_DEPTH, wrap)
    with pytest.raises(UnstorableValue, match="more than 100 levels"):
        pack(nest(MAX_DEPTH + 1, wrap), "value")


@pytest.mark.parametrize("width", [1, 2, 30])
def test_cycles_are_refused(width):
    value = []
    value += [value] * width
    with pytest.raises(UnstorableValue, match=r"contains itself, at \[0\]"):
        pack(value, "value", 100_000)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nest(60, lambda v: [v, v]),
        lambda: nest(60, lambda v: (v, v)),
        lambda: nest(5, lambda v: [v] * 1000),
        lambda: ["x" * 50_000] * 50_000,
        lambda: [{"x" * 50_000: 1}] * 40_000,
    ],
)
def test_a_small_value_that_would_expand_hugely_is_refused(make):
    with pytest.raises(UnstorableValue, match="too large"):
        pack(make(), "value", 100_000)


@pytest.mark.parametrize("value", ["é" * 100, (1.5,) * 100, {"a": [b"x" * 100]}])
def test_size_limit_is_exact(value):
    data = pack(value, "value")
    assert pack(value, "value", len(data)) == data
    with pytest.raises(UnstorableValue, match=f"limit is {len(data) - 1} bytes"):
        pack(value, "value", len(data) - 1)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xc1",
        b"\x01\x02",
        b"\xa2\xff\xff",
        b"\xd4\x63\x00",
        b"\xd4\x00\x01",
        b"\x91" * 100_000,
        b"\xdd" * 5,
    ],
    ids=lambda data: data[:5].hex(),
)
def test_corrupt_bytes(data):
    with pytest.raises(CorruptJob):
        unpack(data)


def test_every_truncation_is_corrupt():
    data = pack({"a": (1, {2}, datetime.now(UTC))}, "value")
    for length in range(len(data)):
        with pytest.raises(CorruptJob):
            unpack(data[:length])


def test_threads_never_mix_their_values():
    start = threading.Barrier(4)

    def work(n):
        value = [(n, {i}, Path(str(n))) for i in range(50)]
        start.wait()
        return all(unpack(pack(value, "value")) == value for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_the_attributes_of_an_object_are_checked_like_any_dict():
    """From Python 3.13 such a dict borrows its values from the object, and hides them from the collector."""

    class Holder:
        def __init__(self):
            self.pair = (1, 2)

    holder = Holder()
    assert unpack(pack([vars(holder)], "The value")) == [{"pair": (1, 2)}]
