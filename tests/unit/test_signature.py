from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag, auto
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar

import pydantic
import pytest

from rqlimit._codec import unpack
from rqlimit._errors import ConfigurationError, CorruptJob, InvalidArguments, UnstorableValue
from rqlimit._signature import Signature, unpack_plain_call

T = TypeVar("T")


class Colour(Enum):
    RED = auto()
    BLUE = auto()


class Access(Flag):
    READ = auto()
    WRITE = auto()


@dataclass(frozen=True, slots=True)
class Point:
    x: int
    y: int = 0


class Point3(Point):
    pass


@dataclass
class Tree:
    colour: Colour
    children: list[Tree] = field(default_factory=list)


@dataclass
class Box(Generic[T]):
    item: T


class PointBox(Box[Point]):
    pass


@dataclass
class Doubled:
    n: int
    seed: InitVar[int]

    def __post_init__(self, seed):
        self.n *= 2
        self.derived = seed + 1

    @cached_property
    def handle(self):
        return object()


class Pair(NamedTuple):
    left: Point
    right: int = 1


class Row(TypedDict):
    at: Point


class Order(pydantic.BaseModel, extra="allow"):
    count: Annotated[int, pydantic.AfterValidator(lambda n: n + 1), pydantic.Field(alias="Count")]
    colour: Colour = Colour.RED
    url: pydantic.HttpUrl | None = None
    when: datetime | None = None
    _note: str = "none"


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


Place = NewType("Place", Point)


def taking(annotation):
    def function(value): ...

    function.__annotations__ = {"value": annotation, "return": annotation}
    return Signature(function, "f")


def through(signature, value, reader=None):
    (result,), _ = (reader or signature).unpack_call(signature.pack_call((value,), {}))
    return result


def fetch(host: str, path: str = "/", *more: Point, retries: int = 3, **headers: Colour): ...


FETCH = Signature(fetch, "fetch")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Colour, Colour.BLUE),
        (Access, Access.READ | Access.WRITE),
        (Literal[Colour.RED], Colour.RED),
        (Point | Tree | None, Point(1, 2)),
        ("Tree", Tree(Colour.RED, [Tree(Colour.BLUE)])),
        (list["Point"], [Point(n) for n in range(50)]),
        (list[Tree], [Tree(Colour.RED, [Tree(Colour.BLUE)] * n) for n in range(30)]),
        (list[Point | Point3], [Point(1), Point3(2)] * 30),
        (dict[Point, set[Colour]], {Point(1): {Colour.RED}}),
        (Box[Point], Box[Point](Point(1))),
        (PointBox, PointBox(Point(1))),
        (Annotated[Pair, "note"], Pair(Point(1))),
        (Row, {"at": Point(1)}),
        (Place, Point(1)),
        (TypeVar("B", bound=Point), Point(1)),
        ("Point | absent.Thing[int]", Point(1)),
        ("absent.Thing", (1, 2)),
        ("not an annotation", {1}),
        (Order, Order(Count=1, url="https://a.example/x", other=(1,))),
        (Page[Point], Page[Point](items=[Point(1)])),
        (Page[Point], Page(items=[Point(1)])),
        (pydantic.RootModel[list[int]], pydantic.RootModel[list[int]]([1])),
        (float, 1),
        (tuple[int], [1]),
        (Point, {"x": 1}),
    ],
)
def test_annotations_rebuild_and_never_coerce(annotation, value):
    signature = taking(annotation)
    by_keyword = signature.unpack_call(signature.pack_call((), {"value": value}))[1]["value"]
    for result in (
        through(signature, value),
        by_keyword,
        signature.unpack_result(signature.pack_result(value)),
    ):
        assert (result, repr(result)) == (value, repr(value))


@pytest.mark.parametrize("count", [1, 40])
def test_post_init_does_not_run_again(count):
    value = Doubled(2, seed=5)
    assert value.handle
    assert vars(through(taking(list[Doubled]), [value] * count)[-1]) == {"n": 4, "derived": 6}


def test_a_model_keeps_all_of_its_state():
    order = Order(Count=1, when="2020-01-01T00:00:00+02:00")
    order._note = "kept"
    result = through(taking(Order), order)
    assert (result, result.count, result._note) == (order, 2, "kept")
    assert result.model_fields_set == {"count", "when"}


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Any, Point(1), "Argument 'value' of f is of type Point"),
        (Point, Point3(1), "only its base class Point"),
        (int, Colour.RED, "no such class"),
        (Tree, Tree(Colour.RED, [Tree(print)]), "at .children[0].colour,"),
        (list[Tree], [Tree(Colour.RED)] * 40 + [Tree(print)], "at [40].colour,"),
    ],
)
def test_what_the_annotation_cannot_rebuild_is_refused(annotation, value, message):
    with pytest.raises(UnstorableValue, match=re.escape(message)):
        through(taking(annotation), value)


def test_each_argument_has_only_its_own_annotation():
    args, kwargs = ("h", "/", Point(1)), {"accept": Colour.RED}
    assert FETCH.unpack_call(FETCH.pack_call(args, kwargs)) == (list(args), kwargs)
    with pytest.raises(UnstorableValue, match="'path'"):
        FETCH.pack_call(("h", Point(1)), {})


@pytest.mark.parametrize("count", [1, 40])
def test_a_cycle_through_instances_is_refused(count):
    tree = Tree(Colour.RED)
    tree.children += [tree] * count
    with pytest.raises(UnstorableValue, match="contains itself"):
        through(taking(Tree), tree)


def test_the_largest_argument_is_blamed():
    with pytest.raises(UnstorableValue, match="'host' of fetch is too large"):
        FETCH.pack_call(("é" * 60, "/"), {}, 100)
    with pytest.raises(UnstorableValue, match="result of fetch is too large"):
        FETCH.pack_result("x" * 101, 100)


@pytest.mark.parametrize(
    "large", ["x" * 90, ["x" * 90], Tree("x" * 70)], ids=lambda value: type(value).__name__
)
def test_a_small_argument_is_not_blamed_for_being_the_last_straw(large):
    def send(body: Tree, subject: str): ...

    with pytest.raises(UnstorableValue, match="'body' of send is too large"):
        Signature(send, "send").pack_call((large, "y" * 40), {}, 100)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("odd", [(1,), bytearray(b"x"), 2**64, "\ud800", [{"k": (1,)}]], ids=ascii)
def test_one_odd_field_is_found_among_plain_instances(odd, count):
    boxes = [*map(Box, range(count)), Box(odd)]
    assert repr(through(taking(list[Box]), boxes)) == repr(boxes)
    assert boxes[-1].item is odd


@pytest.mark.parametrize("width", [20, 200])
@pytest.mark.parametrize("row", [Point(1), Box("x" * 1000), Colour.RED, make_dataclass("Empty", [])()])
def test_instances_that_would_expand_hugely_are_refused(row, width):
    value = row
    for _ in range(8):
        value = [value] * width
    with pytest.raises(UnstorableValue, match="too large"):
        taking(type(row)).pack_result(value, 10_000)


def test_namesakes_stay_apart():
    one, two = (make_dataclass("Config", ["x"]) for _ in range(2))
    one.__module__, two.__module__ = "one", "two"
    assert through(taking(list[one | two]), [one(1), two(1)]) == [one(1), two(1)]


@pytest.mark.parametrize("count", [1, 40])
def test_stored_values_survive_a_deploy(count):
    old = make_dataclass("Item", ["a", "dropped"])
    new = make_dataclass("Item", ["a", ("b", list, field(default_factory=list))])
    new.__module__ = "moved"
    assert vars(through(taking(old), [old(1, 2)] * count, taking(new))[-1]) == {"a": 1, "b": []}
    with pytest.raises(CorruptJob, match="no field 'c'"):
        through(taking(old), [old(1, 2)] * count, taking(make_dataclass("Item", ["a", "c"])))
    with pytest.raises(CorruptJob, match="holds a 'Item'"):
        through(taking(old), [old(1, 2)] * count, taking(Point))
    old, new = pydantic.create_model("M", a=(int, ...)), pydantic.create_model("M", a=(int, ...), b=(int, 7))
    assert through(taking(old), [old(a=1)] * count, taking(new))[-1] == new(a=1)
    old, new = Enum("E", "A B"), Enum("E", "C B A")
    assert through(taking(old), old.A, taking(new)) is new.A


def test_plain_form():
    data = FETCH.pack_call(("h", "/", Point(1), [Point(2)] * 40), {"accept": Colour.RED})
    assert unpack_plain_call(data) == (
        ["h", "/", {"x": 1, "y": 0}, [{"x": 2, "y": 0}] * 40],
        {"accept": "RED"},
    )
    assert list(unpack(taking(set[Point]).pack_result({Point(1)}))) == [{"x": 1, "y": 0}]


@pytest.mark.parametrize("data", [b"", b"\x01", b"\x81\x00\x01", b"\x81\x01\x01"])
def test_bytes_that_are_no_call(data):
    for read in FETCH.unpack_call, unpack_plain_call:
        with pytest.raises(CorruptJob):
            read(data)


def test_calls_must_bind():
    add = Signature(lambda first, second: None, "add")
    assert len(add.pack_call((1, 2), {})) == 3
    for args, kwargs in [((1,), {}), ((1, 2, 3), {}), ((1, 2), {"first": 1})] * 2:
        with pytest.raises(InvalidArguments, match=r"add\(first, second\)"):
            add.pack_call(args, kwargs)
    with pytest.raises(InvalidArguments, match='Did you mean "second"'):
        add.pack_call((1,), {"secnod": 2})


def test_a_generator_has_no_result_annotation():
    def points() -> Iterator[Point]:
        yield Point(1)

    with pytest.raises(UnstorableValue):
        Signature(points, "points").pack_result(Point(1))


def test_getters():
    assert FETCH.getter("host", "key")(("a",), {}) == FETCH.getter("host", "key")((), {"host": "a"}) == "a"
    get = FETCH.getter(lambda path, own=1, host="?", *, retries: (path, own, host, retries), "key")
    assert get(("a",), {"retries": 5}) == ("/", 1, "a", 5)
    assert FETCH.getter(lambda more, headers: (more, headers), "key")("abc", {"x": 1}) == (("c",), {"x": 1})
    for spec in "hots", lambda hots: hots:
        with pytest.raises(ConfigurationError, match=r'not an argument of fetch\(.*Did you mean "host"'):
            FETCH.getter(spec, "key")
    for spec in 3, lambda *args: 1:
        with pytest.raises(ConfigurationError):
            FETCH.getter(spec, "key")


def test_digest_follows_bound_values():
    assert FETCH.digest(("a",), {}) == FETCH.digest((), {"retries": 3, "path": "/", "host": "a"})
    noon = datetime(2020, 1, 1, 12, tzinfo=UTC)
    groups = [
        [1, 1.0, Decimal("1.00")],
        [{"a": 1, "b": {8, 0}}, {"b": {0, 8}, "a": 1}],
        [noon, noon.astimezone(timezone(timedelta(hours=2)))],
        *([value] for value in ["1", "1/1", b"1", [1], (1,), None, Point(1), Point(2), {"x": 1, "y": 0}]),
    ]
    digests = [{taking(Point).digest((value,), {}) for value in group} for group in groups]
    assert [len(each) for each in digests] == [1] * len(groups)
    assert len(set.union(*digests)) == len(groups)
    assert Signature(lambda a, b=print: None, "f").digest((1,), {}) == Signature(lambda a: 0, "f").digest(
        (1,), {}
    )


def test_digest_is_the_same_in_another_process_which_never_imports_pydantic():
    code = (
        "import sys; from rqlimit._signature import Signature\n"
        "print(Signature(lambda value: 0, 'f').digest((set('abcdefgh'),), {}), 'pydantic' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "1"})
    assert output.decode().split() == [taking(Any).digest((set("abcdefgh"),), {}), "False"]


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (str, " 007", " 007"),
        (str | None, "12", "12"),
        (int, " 12 ", 12),
        (int | None, "None", None),
        (bool, "True", True),
        (float, "1", 1.0),
        (bytes, "abc", b"abc"),
        (Decimal, "1.10", Decimal("1.10")),
        (date, "2020-01-02", date(2020, 1, 2)),
        (timedelta, "5m", timedelta(minutes=5)),
        (Path, "a/b", Path("a/b")),
        (Colour, "2", Colour.BLUE),
        (Colour, "blue", Colour.BLUE),
        (tuple[int, ...], "[1, 2]", (1, 2)),
        (Tree | Point, '{"x": 1}', Point(1)),
        (Order, '{"Count": 1}', Order(Count=1)),
        (Any, "[1]", [1]),
        (Any, "word", "word"),
        ("absent.Thing", "1", 1),
    ],
)
def test_from_text(annotation, text, value):
    assert repr(taking(annotation).from_text({"value": text})["value"]) == repr(value)


def test_from_json():
    assert FETCH.from_json(["h", "/", {"x": 1}], {"a": 1}) == (("h", "/", Point(1)), {"a": Colour.RED})
    assert taking(dict[int, Path]).from_json([{"1": "a"}], {}) == (({1: Path("a")},), {})


def test_conversion_errors_name_the_argument():
    with pytest.raises(InvalidArguments, match="'retries' of fetch cannot be 'many': Expected `int`"):
        FETCH.from_text({"host": "a", "retries": "many"})
    with pytest.raises(InvalidArguments, match=r"'more\[0\]'.*missing required field `x`"):
        FETCH.from_json(["h", "/", {}], {})
    with pytest.raises(InvalidArguments, match="missing"):
        FETCH.from_text({})


def test_batch_signature_is_that_of_one_item():
    def paint(points: list[Point]) -> list[Colour | ValueError]: ...

    signature = Signature.of_items(paint, "paint")
    assert through(signature, Point(1)) == Point(1)
    assert signature.unpack_result(signature.pack_result(Colour.RED)) is Colour.RED
    assert signature.getter(lambda item: item.x, "key")((Point(4),), {}) == 4
    assert signature.from_text({"item": '{"x": 1}'}) == {"item": Point(1)}
    with pytest.raises(ConfigurationError, match="one argument"):
        Signature.of_items(lambda a, b: None, "f")


def test_the_manuals_example(monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/values.md").read_text()
    example = {"__name__": __name__}
    monkeypatch.setattr("rqlimit.task", lambda function: function, raising=False)
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], example)
    merge, line = example["merge"], example["Line"]
    signature = Signature(merge, "merge")
    total = merge(through(signature, [line("a"), line("a", 2)]))
    assert signature.unpack_result(signature.pack_result(total)) == line("a", 3)
