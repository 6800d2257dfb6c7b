"""Annotations, resolved as far as the running program allows."""

from __future__ import annotations

import inspect
import sys
from types import SimpleNamespace
from typing import Any, get_type_hints


class _Permissive(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, item: object) -> Any:
        return cls


class Unresolved(metaclass=_Permissive):
    """Stands for a name that exists only under TYPE_CHECKING, so the rest of its annotation still counts."""


def resolve(annotation: Any, owner: Any) -> Any:
    """Evaluate an annotation written on the function or class `owner`. What cannot be evaluated is `Any`."""
    owner = inspect.unwrap(getattr(owner, "func", owner)) if not isinstance(owner, type) else owner
    module = sys.modules.get(getattr(owner, "__module__", ""))
    outer = getattr(owner, "__globals__", None) or getattr(module, "__dict__", {})
    inner = {each.__name__: each for each in getattr(owner, "__type_params__", ())}
    if isinstance(owner, type):
        inner |= {name: each for name, each in vars(owner).items() if isinstance(each, type)}
        inner[owner.__name__] = owner
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    while True:
        try:
            return get_type_hints(holder, outer, inner, include_extras=True)["hint"]
        except NameError as error:
            if not error.name or error.name in inner:
                return Any
            inner[error.name] = Unresolved
        except Exception:
            # An annotation is any expression at all, and a broken one must not stop plain values.
            return Any


def field_hints(cls: type) -> list[Any]:
    """The annotations of a class and its bases, each resolved in the module that wrote it."""
    return [
        resolve(annotation, base)
        for base in cls.__mro__
        if base.__module__.partition(".")[0] != "pydantic"
        for annotation in inspect.get_annotations(base).values()
    ]
