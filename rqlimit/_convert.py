"""Command-line text and JSON values, converted to annotated types."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from datetime import timedelta
from enum import EnumType
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec

from rqlimit._durations import seconds
from rqlimit._hints import Unresolved
from rqlimit._leaves import LEAVES
from rqlimit._records import form_of


def from_json(value: Any, hint: Any) -> Any:
    """Raises ValueError with the reason."""
    return _convert([value], _choices(hint), strict=True)


def from_text(text: str, hint: Any) -> Any:
    """Text stays text where the annotation allows that; otherwise it is a bare value or JSON."""
    choices = _choices(hint)
    if str in choices:
        return text
    if bytes in choices:
        return os.fsencode(text)
    parsed = []
    with suppress(ValueError, RecursionError):
        parsed.append(json.loads(text))
    if Any in choices:
        return parsed[0] if parsed else text
    if NoneType in choices and text.strip().lower() in ("null", "none"):
        return None
    return _convert([text, text.strip(), *parsed], choices, strict=False)


def _choices(hint: Any) -> list[Any]:
    """A union's members. msgspec refuses many unions whole, such as that of two dataclasses."""
    origin = get_origin(hint)
    if origin is Annotated and not any(isinstance(each, msgspec.Meta) for each in hint.__metadata__):
        return _choices(hint.__origin__)
    if origin is Union or origin is UnionType:
        return [choice for member in get_args(hint) for choice in _choices(member)]
    return [Any if hint is Unresolved or hint is object else hint]


def _convert(readings: list[Any], choices: list[Any], *, strict: bool) -> Any:
    reasons = []
    for choice in choices:
        for value in readings:
            if choice is timedelta:
                with suppress(ValueError):
                    return timedelta(seconds=seconds(value, "duration"))
            try:
                return msgspec.convert(value, choice, strict=strict, str_keys=True, dec_hook=_custom)
            except (ValueError, TypeError, NameError, ArithmeticError, msgspec.ValidationError) as error:
                reason = str(error)
        if isinstance(choice, EnumType) and isinstance(readings[0], str):
            members: dict[str, Any] = dict(choice.__members__)
            for name in readings[0].strip(), readings[0].strip().upper():
                if name in members:
                    return members[name]
        if choice is not NoneType or len(choices) == 1:
            reasons.append(reason)
    raise ValueError("; or ".join(dict.fromkeys(reasons)))


def _custom(cls: Any, value: Any) -> Any:
    if hasattr(cls, "model_validate_json"):
        return cls.model_validate_json(json.dumps(value))
    if isinstance(value, str) and (form_of(cls) or any(issubclass(leaf, cls) for leaf in LEAVES)):
        return cls(value)
    raise TypeError(f"Cannot make a {cls.__name__} from `{type(value).__name__}`")
