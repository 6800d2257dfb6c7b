"""Values as msgpack bytes. What goes in comes out equal and of the same type, or is refused.

Encoders change some types in silence (a tuple to a list, a bytearray to bytes), so every type is checked
here before one sees it. A value that msgpack lacks becomes an extension type, whose code is a stored format.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from operator import countOf, length_hint
from reprlib import repr as brief
from typing import Any, TypeAlias, TypeVar

from msgspec.msgpack import Decoder, Encoder, Ext

from rqlimit._errors import CorruptJob, UnstorableValue
from rqlimit._leaves import LEAVES, Refusal
from rqlimit._records import Form, form_of

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 100

Allowed: TypeAlias = Mapping[type, tuple[str, Form]]
# Where a value goes: its name in errors, and a way to learn which classes its annotation names.
Place: TypeAlias = tuple[str, Callable[[], Allowed]]
# Gives the outer shape of several values that are stored together.
Join: TypeAlias = Callable[[list[Any]], Any]
Contents = TypeVar("Contents", list[Any], dict[Any, Any])

# It keeps no state between calls, so threads, signal handlers and finalizers can all share it.
encode = Encoder().encode

_FIXED = frozenset({type(None), bool, int, float})  # They have no length to measure.
SCALARS = _FIXED | {str, bytes}
_PLAIN = SCALARS | {list, dict}

_RECORD = 0  # An instance of a user's class: the class's name, then the parts that its `Form` gives.
_SEQUENCES: dict[type, int] = {tuple: 1, set: 2, frozenset: 3}
MAPPINGS: dict[type, int] = {dict: 4, OrderedDict: 5, Counter: 6}
_DEQUE = 7
_TABLE = 8  # A list of records of one class, which is named once.

_NOT_PLAIN = -1
_UNSURE = -2  # Too deep or too large to tell, as a cycle is.
_FEW = 24  # Above this many items, a loop in C repays the cost of setting it up.
_SHALLOW = 8  # How many levels `_plain_size` looks into.


def pack(value: Any, what: str, max_bytes: int = MAX_BYTES) -> bytes:
    """Store a value with no annotation. Raises `UnstorableValue`, naming `what` and the path within it."""
    return pack_plain(value, (value,), max_bytes) or pack_typed(
        (value,), [(what, dict)], only, what, max_bytes
    )


def unpack(data: bytes) -> Any:
    """Read any stored value. An instance comes out in its plain form: a dict, or an enum member's name."""
    try:
        return _decode_plain(data)
    except Exception as error:
        raise corrupt(error) from error


def only(values: list[Any]) -> Any:
    return values[0]


def corrupt(error: Exception) -> CorruptJob:
    """What to raise from any error in decoding."""
    if isinstance(error, CorruptJob):
        return CorruptJob(*error.args)
    return CorruptJob(
        f"The stored bytes are not a value that rqlimit wrote ({type(error).__name__}: {error})."
    )


def pack_plain(whole: Any, values: Sequence[Any], max_bytes: int) -> bytes | None:
    """Encode `whole` if the `values` in it need nothing but msgpack's own types, and fit."""
    size = 0
    for value in values:  # Most calls have only numbers and text, which need no closer look.
        kind = type(value)
        if kind is str:
            size += len(value)
        elif kind not in _FIXED:
            size = _plain_size(values, max_bytes) if kind in _PLAIN else _NOT_PLAIN
            break
    if size < 0 or size > max_bytes:
        return None
    try:
        data = encode(whole)
    except (OverflowError, UnicodeEncodeError):
        return None
    return data if len(data) <= max_bytes else None


def pack_typed(
    values: Sequence[Any], places: Sequence[Place], join: Join, what: str, max_bytes: int
) -> bytes:
    """Store values, each under its own place's annotation, within one size."""
    try:
        data = _write(values, places, join, max_bytes)
    except UnicodeEncodeError as error:
        raise UnstorableValue(f"{what} cannot be stored: {error.object!a} is not a valid name.") from None
    except RecursionError:
        raise UnstorableValue(f"{what} is nested too deeply for what is left of Python's stack.") from None
    if len(data) > max_bytes:
        culprit = _largest(values, places, max_bytes) if values else what
        raise UnstorableValue(f"{culprit} {_TooLarge(max_bytes).reason}")
    return data


def _write(values: Sequence[Any], places: Sequence[Place], join: Join, max_bytes: int) -> bytes:
    try:
        return encode(join(_Writer(max_bytes).write(values, places)))
    except (OverflowError, UnicodeEncodeError):
        return encode(join(_Writer(max_bytes, careful=True).write(values, places)))


def _largest(values: Sequence[Any], places: Sequence[Place], max_bytes: int) -> str:
    """The name of the value to blame, when they are too large together."""
    sizes = {
        place[0]: len(_write([value], [place], only, max_bytes))
        for value, place in zip(values, places, strict=True)
    }
    return max(sizes, key=sizes.__getitem__)


def _plain_size(level: Sequence[Any], limit: int) -> int:
    """A lower bound on the size of values made only of msgpack's own types; else _NOT_PLAIN or _UNSURE.

    It goes a level at a time, so that the loops over a large value's keys and leaves run in C. A level is measured
    before it is listed, which bounds the work on a value that holds itself, or the same list a billion times.
    """
    size = depth = 0
    while True:
        if len(level) > _FEW:
            if _FIXED.issuperset(map(type, level)):
                return size
            if SCALARS.issuperset(map(type, level)):
                return size + sum(map(length_hint, level))
        nested = []
        for value in level:
            kind = type(value)
            if kind is str:
                size += len(value)
            elif kind is dict or kind is list:
                size += len(value)
                nested.append(value)
            elif kind not in _FIXED:
                if kind is not bytes:
                    return _NOT_PLAIN
                size += len(value)
        if not nested:
            return size
        if size > limit or depth == _SHALLOW:
            return size if depth < 2 else _UNSURE
        depth += 1
        level = []
        keys: list[Any] = []
        for value in nested:
            if type(value) is dict:
                keys += value
                level += value.values()
            else:
                level += value
        if len(keys) > _FEW and countOf(map(type, keys), str) == len(keys):
            size += sum(map(len, keys))
        else:
            level += keys


class _TooLarge(Refusal):
    def __init__(self, max_bytes: int) -> None:
        limit = f"{max_bytes // 2**20} MiB" if max_bytes and not max_bytes % 2**20 else f"{max_bytes:,} bytes"
        super().__init__(
            f"is too large: the limit is {limit} in all. Store it elsewhere and pass a reference."
        )


class _Writer:
    """Turns values into what the encoder stores unchanged, for one call.

    Unless it is `careful`, it trusts each int to fit 64 bits and each str to be UTF-8, and the encoder raises
    where that is wrong.
    """

    __slots__ = ("allowed", "careful", "find_allowed", "left", "max_bytes")

    def __init__(self, max_bytes: int, careful: bool = False) -> None:
        self.left = self.max_bytes = max_bytes
        self.careful = careful

    def write(self, values: Sequence[Any], places: Sequence[Place]) -> list[Any]:
        written = list(values)
        for index, value in enumerate(values):
            if self.careful or type(value) not in _FIXED:
                what, self.find_allowed = places[index]
                self.allowed: Allowed = {}
                try:
                    written[index] = self.value(value, 0)
                except Refusal as refusal:
                    if isinstance(refusal, _TooLarge) and index > 0:  # Earlier values have had their share.
                        what = _largest(values, places, self.max_bytes)
                    raise UnstorableValue(_explain(refusal, what)) from None
        return written

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise _TooLarge(self.max_bytes)

    def value(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in SCALARS and _is_native(value):
            self.spend(length_hint(value))
            return value
        if leaf := LEAVES.get(kind):
            data = leaf.write(value)
            self.spend(len(data))
            return Ext(leaf.code, data)
        if depth >= MAX_DEPTH:
            raise Refusal(f"is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if kind is list:
            return (len(value) > _FEW and self.table(value, depth)) or self.items(value, value, depth)
        if kind in MAPPINGS:
            return self.mapping(value, value, depth)
        if kind in _SEQUENCES:
            return Ext(_SEQUENCES[kind], encode(self.items(value, value, depth)))
        if kind is deque:
            return Ext(_DEQUE, encode((self.items(value, value, depth), value.maxlen)))
        return self.record(value, depth)

    def record(self, value: Any, depth: int) -> Ext:
        """An instance of a user's class. The names of its fields are the class's own, and need no check."""
        kind = type(value)
        if kind not in self.allowed:
            self.allowed = self.find_allowed()
            if kind not in self.allowed:
                raise Refusal(_why_not(kind, self.allowed))
        name, form = self.allowed[kind]
        parts = form.take(value)
        fields = parts[0].values() if type(parts[0]) is dict else parts
        if len(parts) == 1 and not self.careful and SCALARS.issuperset(map(type, fields)):
            # It has too few values to grow without bound, so it is cheapest to measure once encoded.
            data = encode((name, parts[0]))
            self.spend(len(data))
            return Ext(_RECORD, data)
        if self.is_plain([*fields, *parts[1:]], depth):
            return Ext(_RECORD, encode([name, *parts]))
        record = [name]
        for part in parts:
            record.append(self.mapping(part, value, depth) if type(part) is dict else self.value(part, depth))
        return Ext(_RECORD, encode(record))

    def is_plain(self, values: list[Any], depth: int) -> bool:
        """Whether `values` can go to the encoder as they are. If so, their size is spent."""
        if self.careful or depth >= MAX_DEPTH - _SHALLOW - 1:
            return False
        size = _plain_size(values, self.left)
        if size < 0:
            # Without this, each level of a cycle would be measured again.
            self.careful = size == _UNSURE
            return False
        self.spend(len(values) + size)
        return True

    def table(self, rows: list[Any], depth: int) -> Ext | None:
        """A list of one class's instances with plain fields, checked and encoded in bulk."""
        kind: type = type(rows[0])
        if self.careful or len(rows) > self.left or not form_of(kind):
            return None
        self.allowed = self.find_allowed()
        if kind not in self.allowed or countOf(map(type, rows), kind) < len(rows):
            return None
        name, form = self.allowed[kind]
        try:
            states = list(chain.from_iterable(map(form.take, rows)))
        except Refusal:  # Raised again, with its path, when the rows are written one by one.
            return None
        if len(states) > len(rows):  # Some row is more than its fields.
            return None
        fields = list(chain.from_iterable(map(dict.values, states))) if type(states[0]) is dict else []
        return Ext(_TABLE, encode((name, states))) if self.is_plain(fields or states, depth) else None

    def mapping(self, mapping: dict[Any, Any], owner: Any, depth: int) -> Any:
        written = dict(mapping)
        if len(written) <= _FEW or not self.is_plain(list(written.values()), depth):
            self.rewrite(written, owner, depth)
        if type(mapping) is dict and not self.careful and SCALARS.issuperset(map(type, mapping)):
            self.spend(sum(map(length_hint, mapping)))
            return written
        keys = self.items(written, owner, depth)
        return Ext(MAPPINGS[type(mapping)], encode((keys, list(written.values()))))

    def items(self, items: Iterable[Any], owner: Any, depth: int) -> list[Any]:
        written = list(items)
        if len(written) > _FEW and self.is_plain(written, depth):
            return written
        return self.rewrite(written, owner, depth)

    def rewrite(self, contents: Contents, owner: Any, depth: int) -> Contents:
        """In a copy of what `owner` holds, replace each value that the encoder cannot take as it is."""
        self.spend(len(contents))
        careful, size = self.careful, 0
        for key, value in contents.items() if isinstance(contents, dict) else enumerate(contents):
            kind = type(value)
            if careful or kind not in SCALARS:
                try:
                    contents[key] = self.value(value, depth + 1)
                except Refusal as refusal:
                    refusal.trail.append((owner, _step(owner, contents, key)))
                    raise
            elif kind not in _FIXED:
                size += len(value)
        if size:
            self.spend(size)
        return contents


def _is_native(value: Any) -> bool:
    if type(value) is int:
        return -(2**63) <= value < 2**64
    if type(value) is str and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return False
    return True


def _step(owner: Any, contents: list[Any] | dict[Any, Any], key: Any) -> str:
    """The part of an error's path that leads from `owner` to one of its contents."""
    if isinstance(contents, dict):
        return f"[{brief(key)}]" if isinstance(owner, dict) else f".{key}"
    if isinstance(owner, Sequence):
        return f"[{key}]"
    return "{key}" if isinstance(owner, dict) else "{item}"


def _explain(refusal: Refusal, what: str) -> str:
    path, seen = "", set()
    for owner, step in reversed(refusal.trail):
        if id(owner) in seen:
            return f"{what} contains itself, at {path}. Pass a value with no cycle."
        seen.add(id(owner))
        path += step
    if not path or isinstance(refusal, _TooLarge):
        return f"{what} {refusal.reason}"
    return f"{what}, at {path if len(path) <= 120 else path[:117] + '...'}, {refusal.reason}"


def _why_not(kind: type, allowed: Allowed) -> str:
    name = kind.__qualname__
    base = next((base for base in kind.__mro__[1:] if base in allowed), None)
    if form_of(kind):
        found = f"only its base class {base.__qualname__}" if base else "no such class"
        return (
            f"is of type {name}, and could not be rebuilt: its annotation names {found}. "
            f"Name {name} in the task's annotation, and import it outside TYPE_CHECKING."
        )
    for base in kind.__mro__[1:]:
        if base in chain(_PLAIN, LEAVES, _SEQUENCES, MAPPINGS):
            return f"is of type {name}, and would come back as a plain {base.__name__}. Convert it first."
    return (
        f"is of type {name}, which cannot be stored. Pass plain data, a dataclass, or an id to look it up by."
    )


def decoder(find: Callable[[str], Form] | None) -> Callable[[bytes], Any]:
    """A function that reads stored bytes, rebuilding classes with `find`. Pass its errors to `corrupt`."""
    find = lru_cache(find) if find else None

    def read(code: int, data: memoryview) -> Any:
        if code == _RECORD:
            name, *parts = decode(data)
            if find:
                return find(name).build(*parts)
            return _PlainForm(parts[0]) if type(parts[0]) is dict else parts[0]
        if code == _TABLE:
            name, rows = decode(data)
            return list(map(find(name).build, rows) if find else rows)
        if code in _READ_LEAF:
            return _READ_LEAF[code](data)
        return _READ_CONTAINER[code](decode(data))

    decode: Callable[[bytes | memoryview], Any] = Decoder(ext_hook=read).decode
    return decode


class _PlainForm(dict[str, Any]):
    """An instance's fields. It is hashable because the instance may have been in a set, or a key."""

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


def _read_mapping(kind: type) -> Callable[[Any], Any]:
    return lambda stored: kind(dict(zip(*stored, strict=True)))


_READ_LEAF = {leaf.code: leaf.read for leaf in LEAVES.values()}
_READ_CONTAINER: dict[int, Callable[[Any], Any]] = {
    **{code: kind for kind, code in _SEQUENCES.items()},
    **{code: _read_mapping(kind) for kind, code in MAPPINGS.items()},
    _DEQUE: lambda stored: deque(*stored),
}
_decode_plain = decoder(None)
