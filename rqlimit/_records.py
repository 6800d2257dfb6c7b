"""Users' own classes: which ones an annotation names, and how each is taken apart and rebuilt.

An instance is restored from its state, as `copy` does it. Running `__post_init__` or a validator a second
time could change the value.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterable
from enum import Enum, Flag
from functools import cached_property, lru_cache, partial
from types import MemberDescriptorType
from typing import Annotated, Any, Literal, NewType, TypeVar, get_args, get_origin

from rqlimit._errors import CorruptJob, qualified_name
from rqlimit._hints import field_hints, resolve
from rqlimit._leaves import Refusal


class Form:
    """How one class is stored: as a list of parts, of which the first is its readable plain form."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls

    def take(self, value: Any) -> list[Any]:
        return [str(value)]

    def build(self, state: Any, /) -> Any:
        return self.cls(state)

    def hints(self) -> Iterable[Any]:
        return ()


class _Member(Form):
    """By name, which outlives a reordering of `auto()` values."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.members = cls.__members__

    def take(self, value: Any) -> list[Any]:
        if self.members.get(value._name_) is not value:
            raise Refusal(f"is {value!r}, which is not a declared member of its enum.")
        return [value._name_]

    def build(self, state: Any, /) -> Any:
        if state not in self.members:
            raise CorruptJob(f"The stored member {state!r} is no longer in {self.cls.__name__}.")
        return self.members[state]


class _Flags(Form):
    def take(self, value: Any) -> list[Any]:
        return [value._value_]


class _Fields(Form):
    """Fields go by name, so a class may gain, lose and reorder them between deploys."""

    def __init__(self, cls: Any, defaults: dict[str, Callable[[], Any] | None]) -> None:
        self.cls = cls
        self.defaults = defaults
        self.names = list(defaults)
        """To compare with `list(state)`, which is far quicker than comparing keys as sets."""

    def hints(self) -> Iterable[Any]:
        return field_hints(self.cls)

    def complete(self, stored: dict[str, Any]) -> dict[str, Any]:
        if list(stored) == self.names:
            return stored
        fields: dict[str, Any] = {}
        for name in self.defaults:
            fields[name] = stored[name] if name in stored else self.default(name, fields)
        return fields

    def default(self, name: str, earlier: dict[str, Any]) -> Any:
        if (make := self.defaults[name]) is None:
            raise CorruptJob(
                f"The stored {self.cls.__name__} has no field {name!r}. Give that field a default."
            )
        return make()


def _same(value: Any) -> Any:
    return value


class _NamedTuple(_Fields):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls, dict.fromkeys(cls._fields))
        self.defaults |= {name: partial(_same, value) for name, value in cls._field_defaults.items()}

    def take(self, value: Any) -> list[Any]:
        return [dict(zip(self.defaults, value, strict=True))]

    def build(self, state: Any, /) -> Any:
        return tuple.__new__(self.cls, self.complete(state).values())


def _default_of(field: dataclasses.Field[Any]) -> Callable[[], Any] | None:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory
    return None if field.default is dataclasses.MISSING else partial(_same, field.default)


class _Dataclass(_Fields):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls, {field.name: _default_of(field) for field in dataclasses.fields(cls)})
        members = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
        self.slots = {name for name, each in members.items() if isinstance(each, MemberDescriptorType)}
        caches = {name for name, each in members.items() if isinstance(each, cached_property)}
        self.not_extra = {*self.defaults, *caches, "__orig_class__"}

    def take(self, value: Any) -> list[Any]:
        state = getattr(value, "__dict__", {})
        if not self.slots and list(state) == self.names:
            return [state]
        try:
            fields = {name: getattr(value, name) for name in self.defaults}
        except AttributeError as error:
            raise Refusal(f"has no value for its field {error.name!r}.") from None
        names = [
            name for name in (*state, *self.slots) if name not in self.not_extra and hasattr(value, name)
        ]
        return [fields, {name: getattr(value, name) for name in names}] if names else [fields]

    def build(self, state: Any, extras: Any = None, /) -> Any:
        value = object.__new__(self.cls)
        state = self.complete(state) if extras is None else extras | self.complete(state)
        if self.slots:
            for name, each in state.items():
                if name in self.slots or hasattr(value, "__dict__"):
                    object.__setattr__(value, name, each)
        else:
            value.__dict__.update(state)
        return value


class _Model(_Fields):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls, dict.fromkeys(cls.model_fields))
        self.fields = cls.model_fields
        self.private = cls.__private_attributes__
        self.allows_extra = cls.model_config.get("extra") == "allow"

    def hints(self) -> Iterable[Any]:
        # Pydantic has resolved names local to a function, and filled in type variables.
        own = [field.annotation for field in self.fields.values()]
        generic = self.cls.__pydantic_generic_metadata__
        return [*own, *field_hints(self.cls), generic["origin"], *generic["args"]]

    def default(self, name: str, earlier: dict[str, Any]) -> Any:
        field = self.fields[name]
        if field.is_required():
            return super().default(name, earlier)
        if getattr(field, "default_factory_takes_validated_data", False):
            return field.default_factory(earlier)
        return field.get_default(call_default_factory=True)

    def take(self, value: Any) -> list[Any]:
        state, given = value.__dict__, value.__pydantic_fields_set__
        if list(state) != self.names:
            if missing := self.fields.keys() - state.keys():
                raise Refusal(f"has no value for its field {min(missing)!r}.")
            state = {name: state[name] for name in self.fields}
        extra, private = value.__pydantic_extra__, value.__pydantic_private__
        if extra is None and private is None and len(given) == len(state):
            return [state]
        return [state, extra, private, [name for name in state if name not in given]]

    def build(self, state: Any, extra: Any = None, private: Any = None, unset: Any = (), /) -> Any:
        fields = self.complete(state)
        given = set(state) if fields is state else state.keys() & fields.keys()
        if unset or extra:
            given = given.difference(unset).union(extra or ())
        if extra is None and self.allows_extra:
            extra = {}
        value = object.__new__(self.cls)
        value.__setstate__(
            {
                "__dict__": fields,
                "__pydantic_fields_set__": given,
                "__pydantic_extra__": extra,
                "__pydantic_private__": private,
            }
        )
        if self.private and (private is None or self.private.keys() - private.keys()):
            # Only a newly made instance knows the defaults of private attributes that were added since.
            fresh = self.cls.model_construct(**fields).__pydantic_private__
            object.__setattr__(value, "__pydantic_private__", (fresh or {}) | (private or {}))
        return value


def _is_pydantic(cls: type, module: str, base: str) -> bool:
    """Nobody can hold a pydantic object without having imported pydantic, so it is never imported here."""
    return issubclass(cls, getattr(sys.modules.get(f"pydantic.{module}"), base, ()))


@lru_cache(maxsize=4096)
def form_of(cls: type) -> Form | None:
    """How to store instances of `cls`, if it is a kind of class that can be rebuilt."""
    if issubclass(cls, Enum):
        return _Flags(cls) if issubclass(cls, Flag) else _Member(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_field_defaults"):
        return _NamedTuple(cls)
    if _is_pydantic(cls, "main", "BaseModel"):
        return _Model(cls) if cls.__module__ != "pydantic.main" or cls.__name__ != "BaseModel" else None
    if _is_pydantic(cls, "networks", "_BaseUrl"):
        return Form(cls)
    if dataclasses.is_dataclass(cls):
        try:
            object.__new__(cls)
        except TypeError:  # Abstract, or built on a type such as list, whose state is not in its fields.
            return None
        return _Dataclass(cls)
    return None


def forms_in(annotation: Any) -> dict[type, Form]:
    """Every class that an annotation names, directly or through the fields of those classes."""
    forms: dict[type, Form] = {}
    seen: dict[int, Any] = {}  # Holds each hint, so that its id is not reused.
    pending = [annotation]
    while pending:
        hint = pending.pop()
        if id(hint) in seen:
            continue
        seen[id(hint)] = hint
        origin, args = get_origin(hint), get_args(hint)
        if origin is Annotated:
            pending.append(args[0])
        elif origin is Literal:
            pending += map(type, args)
        elif origin is not None:
            pending += (origin, *args)
        elif isinstance(hint, TypeVar):
            pending += (resolve(each, hint) for each in (hint.__bound__, *hint.__constraints__))
        elif isinstance(hint, NewType):
            pending.append(hint.__supertype__)
        elif isinstance(hint, dataclasses.InitVar):
            pending.append(hint.type)
        elif type(hint).__name__ == "TypeAliasType":
            pending.append(resolve(hint.__value__, hint))
        elif isinstance(hint, type):
            if form := form_of(hint):
                forms[hint] = form
                pending += form.hints()
            elif hasattr(hint, "__required_keys__"):  # A TypedDict, from typing or typing_extensions.
                pending += field_hints(hint)
            else:
                continue
            pending += (arg for base in getattr(hint, "__orig_bases__", ()) for arg in get_args(base))
    return forms


class Catalog:
    """The classes that some annotations name. A stored name only ever selects one of these."""

    def __init__(self, annotations: dict[str, Any]) -> None:
        forms = {key: forms_in(annotation) for key, annotation in annotations.items()}
        every = {cls: form for each in forms.values() for cls, form in each.items()}
        # The bare name lets a class move to another module. Namesakes need their full names.
        names: dict[type, str] = {}
        self._forms: dict[str, Form] = {}
        for name_of in (qualified_name, _bare_name):
            groups: dict[str, list[type]] = {}
            for cls in every:
                groups.setdefault(name_of(cls), []).append(cls)
            for name, (cls, *namesakes) in groups.items():
                if not namesakes:
                    names[cls] = name
                    self._forms[name] = every[cls]
        self.allowed = {
            key: {cls: (names[cls], form) for cls, form in each.items() if cls in names}
            for key, each in forms.items()
        }

    def find(self, name: str) -> Form:
        form = self._forms.get(name) or self._forms.get(name.rpartition(".")[2])
        if form is None:
            raise CorruptJob(
                f"The stored value holds a {name!r}, and the task's annotations do not name exactly one such "
                "class. Keep a class's name until the jobs that hold it have ended."
            )
        return form


def _bare_name(cls: type) -> str:
    return cls.__name__
