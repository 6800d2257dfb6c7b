"""A task's parameters and annotations: checking, storing and rebuilding its calls and results."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property, lru_cache, partial
from inspect import Parameter
from reprlib import repr as brief
from types import UnionType
from typing import Annotated, Any, TypeAlias, Union, get_args, get_origin

from rqlimit._codec import (
    MAX_BYTES,
    SCALARS,
    Allowed,
    Place,
    corrupt,
    decoder,
    encode,
    only,
    pack_plain,
    pack_typed,
    unpack,
)
from rqlimit._convert import from_json, from_text
from rqlimit._digest import fingerprint
from rqlimit._errors import ConfigurationError, InvalidArguments
from rqlimit._hints import resolve
from rqlimit._leaves import Refusal
from rqlimit._records import Catalog

Getter: TypeAlias = Callable[[Sequence[Any], Mapping[str, Any]], Any]

# A call is stored as the list of its arguments or, if it has keywords, as their map with that list under 0.
_ARGS = 0
_RETURN = "return"
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_MOST_SHAPES = 1024
_LARGEST_REDIS_VALUE = 512 * 2**20


def unpack_plain_call(data: bytes) -> tuple[Sequence[Any], dict[str, Any]]:
    """Read a call without its task. Class instances come out in their plain form."""
    return _split(unpack(data))


def _split(call: Any) -> tuple[Sequence[Any], dict[str, Any]]:
    if type(call) is list:
        return call, {}
    if type(call) is dict:
        args = call.pop(_ARGS, [])
        if type(args) is list:
            for key in call:
                if type(key) is not str:
                    break
            else:
                return args, call
    raise corrupt(ValueError("it is not a call"))


def _join_keywords(keywords: Collection[str], values: list[Any]) -> dict[object, Any]:
    positional = len(values) - len(keywords)
    return {_ARGS: values[:positional], **dict(zip(keywords, values[positional:], strict=True))}


class Signature:
    """Annotations are resolved only once a value needs them, so they may name classes defined later."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.name = name
        self._function = function
        self._adopt(inspect.signature(function))
        self._shapes: set[object] = set()
        """Each count of arguments, with any keywords, that is known to bind."""
        self._places = lru_cache(_MOST_SHAPES)(self._find_places)
        self._result_place: Place = f"The result of {name}", lambda: self._result_catalog.allowed[_RETURN]
        self._decode_call = decoder(lambda name: self._call_catalog.find(name))
        self._decode_result = decoder(lambda name: self._result_catalog.find(name))

    def _adopt(self, signature: inspect.Signature) -> None:
        self._signature = signature
        self._parameters = signature.parameters
        self._positional = [each.name for each in self._parameters.values() if each.kind in _POSITIONAL]
        self._keywords = {
            each.name
            for each in self._parameters.values()
            if each.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        }
        self._variadic: dict[object, str] = {
            each.kind: each.name for each in self._parameters.values() if each.kind in _VARIADIC
        }

    @classmethod
    def of_items(cls, function: Callable[..., Any], name: str) -> Signature:
        """For `(items: list[T]) -> list[R]`, the signature of one call, `(item: T) -> R`."""
        return _ItemSignature(function, name)

    def __str__(self) -> str:
        stars: dict[object, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
        names = (stars.get(each.kind, "") + each.name for each in self._parameters.values())
        return f"{self.name}({', '.join(names)})"

    def pack_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], max_bytes: int = MAX_BYTES) -> bytes:
        """Raises `InvalidArguments` if the call does not bind, or `UnstorableValue` naming the argument."""
        call: Any
        if kwargs:
            shape: object = (len(args), *kwargs)
            call = {_ARGS: args, **kwargs} if args else kwargs
            values = (*args, *kwargs.values())
        else:
            shape = len(args)
            call = values = args
        if shape not in self._shapes:
            self._bind(args, kwargs)
            if len(self._shapes) < _MOST_SHAPES:  # With **kwargs there is no end of shapes.
                self._shapes.add(shape)
        return pack_plain(call, values, max_bytes) or pack_typed(
            values,
            self._places(len(args), *kwargs),
            partial(_join_keywords, kwargs) if kwargs else list,
            self.name,
            max_bytes,
        )

    def _find_places(self, positional: int, *keywords: str) -> list[Place]:
        located = [*map(self._locate, range(positional)), *map(self._locate, keywords)]
        return [(what, partial(self._allowed, parameter)) for parameter, what in located]

    def unpack_call(self, data: bytes) -> tuple[Sequence[Any], dict[str, Any]]:
        """Raises `CorruptJob` for damaged bytes, or a stored class that the annotations no longer fit."""
        try:
            call = self._decode_call(data)
        except Exception as error:
            raise corrupt(error) from error
        return (call, {}) if type(call) is list else _split(call)

    def pack_result(self, value: Any, max_bytes: int = MAX_BYTES) -> bytes:
        """Raises `UnstorableValue`."""
        if type(value) in SCALARS:
            try:
                data = encode(value)
                if len(data) <= max_bytes:
                    return data
            except (OverflowError, UnicodeEncodeError):
                pass
        what, _ = place = self._result_place
        return pack_plain(value, (value,), max_bytes) or pack_typed((value,), (place,), only, what, max_bytes)

    def unpack_result(self, data: bytes) -> Any:
        try:
            return self._decode_result(data)
        except Exception as error:
            raise corrupt(error) from error

    def getter(self, spec: str | Callable[..., Any], what: str) -> Getter:
        """A function of `(args, kwargs)` that gives the named argument, or what `spec` makes of some."""
        if isinstance(spec, str):
            return self._argument(spec, f'{what}="{spec}" is')
        try:
            wanted = inspect.signature(spec).parameters.values()
        except (TypeError, ValueError):
            raise ConfigurationError(
                f"{what}={spec!r} must be the name of an argument of {self}, "
                "or a function whose parameters name some of them."
            ) from None
        positional: list[Getter] = []
        keywords: dict[str, Getter] = {}
        skipped = False
        for each in wanted:
            if each.name not in self._parameters and each.default is not each.empty:
                skipped = True  # Its own default serves, as in `lambda host, table=table: ...`.
                continue
            if each.kind in _VARIADIC:
                raise ConfigurationError(
                    f"The function for {what} takes {each}. Name the arguments of {self} that it needs."
                )
            get = self._argument(each.name, f'The function for {what} takes "{each.name}", which is')
            if each.kind in _POSITIONAL and not skipped:
                positional.append(get)
            else:
                keywords[each.name] = get
        if len(positional) == 1 and not keywords:
            first = positional[0]
            return lambda args, kwargs: spec(first(args, kwargs))
        return lambda args, kwargs: spec(
            *[get(args, kwargs) for get in positional],
            **{name: get(args, kwargs) for name, get in keywords.items()},
        )

    def _argument(self, name: str, subject: str) -> Getter:
        parameter = self._parameters.get(name)
        if parameter is None:
            raise ConfigurationError(
                f"{subject} not an argument of {self}.{_suggest(name, self._parameters)}"
            )
        if parameter.kind is Parameter.VAR_POSITIONAL:
            return lambda args, kwargs: tuple(args[len(self._positional) :])
        if parameter.kind is Parameter.VAR_KEYWORD:
            return lambda args, kwargs: {key: kwargs[key] for key in kwargs if key not in self._keywords}
        index = self._positional.index(name) if name in self._positional else None
        by_keyword, default = name in self._keywords, parameter.default

        def get(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            if index is not None and index < len(args):
                return args[index]
            if by_keyword and name in kwargs:
                return kwargs[name]
            if default is Parameter.empty:
                raise InvalidArguments(f"{self} is missing the argument {name!r}.")
            return default

        return get

    def digest(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """Hex text that is the same, in any process, for calls that bind to equal values."""
        self.pack_call(tuple(args), dict(kwargs), _LARGEST_REDIS_VALUE)  # For its errors, and to stop cycles.
        # Leaving defaults out covers those that cannot be stored, and parameters added in a later deploy.
        marks = {name: fingerprint(value) for name, value in self._bind(args, kwargs).items()}
        given = sorted(pair for pair in marks.items() if pair[1] != self._default_marks.get(pair[0]))
        return fingerprint(encode(given)).hex()

    @cached_property
    def _default_marks(self) -> dict[str, bytes]:
        marks = {}
        for name, parameter in self._parameters.items():
            try:
                marks[name] = fingerprint(parameter.default)
            except (Refusal, RecursionError):
                continue
        return marks

    def from_text(self, values: Mapping[str, str]) -> dict[str, Any]:
        """Keyword arguments from command-line text. Raises `InvalidArguments`, naming the argument."""
        self._bind((), values)
        return {key: self._convert(from_text, key, text) for key, text in values.items()}

    def from_json(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call from parsed JSON. Raises `InvalidArguments`, naming the argument."""
        self._bind(args, kwargs)
        return (
            tuple(self._convert(from_json, index, value) for index, value in enumerate(args)),
            {key: self._convert(from_json, key, value) for key, value in kwargs.items()},
        )

    def _convert(self, convert: Callable[[Any, Any], Any], key: int | str, value: Any) -> Any:
        parameter, what = self._locate(key)
        try:
            return convert(value, self._hints[parameter])
        except ValueError as error:
            raise InvalidArguments(f"{what} cannot be {brief(value)}: {error}") from None

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            # A misspelt keyword is the cause of the missing argument that `bind` reports first.
            unknown = [key for key in kwargs if key not in self._parameters]
            if unknown and Parameter.VAR_KEYWORD not in self._variadic:
                hint = _suggest(str(unknown[0]), self._keywords)
                raise InvalidArguments(f"{unknown[0]!r} is not an argument of {self}.{hint}") from None
            raise InvalidArguments(f"The call does not fit {self}: {error}.") from None

    def _locate(self, key: int | str) -> tuple[str, str]:
        """The parameter that takes a position or keyword, and that argument's name in errors."""
        if isinstance(key, str):
            label = key
            parameter = key if key in self._keywords else self._variadic[Parameter.VAR_KEYWORD]
        elif key < len(self._positional):
            parameter = label = self._positional[key]
        else:
            parameter = self._variadic[Parameter.VAR_POSITIONAL]
            label = f"{parameter}[{key - len(self._positional)}]"
        return parameter, f"Argument {label!r} of {self.name}"

    def _resolve(self, annotation: Any) -> Any:
        return Any if annotation is Parameter.empty else resolve(annotation, self._function)

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return {name: self._resolve(parameter.annotation) for name, parameter in self._parameters.items()}

    @cached_property
    def _call_catalog(self) -> Catalog:
        return Catalog(self._hints)

    def _allowed(self, parameter: str) -> Allowed:
        return self._call_catalog.allowed[parameter]

    @cached_property
    def _result_catalog(self) -> Catalog:
        function = inspect.unwrap(self._function)
        yields = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        return Catalog({_RETURN: Any if yields else self._resolve(self._signature.return_annotation)})


class _ItemSignature(Signature):
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__(function, name)
        try:
            self._signature.bind([])
            items = self._parameters[self._positional[0]]
        except (TypeError, IndexError):
            raise ConfigurationError(
                f"The batch task {self} must take one argument: the list of items."
            ) from None
        item = Parameter("item", Parameter.POSITIONAL_OR_KEYWORD, annotation=items.annotation)
        self._adopt(self._signature.replace(parameters=[item]))

    def _resolve(self, annotation: Any) -> Any:
        return _element(super()._resolve(annotation))


def _element(hint: Any) -> Any:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _element(args[0])
    if origin is Union or origin is UnionType:
        return Union[tuple(_element(each) for each in args if each is not type(None))]  # noqa: UP007
    return args[0] if args else Any


def _suggest(name: str, known: Iterable[str]) -> str:
    matches = get_close_matches(name.strip().lower(), list(known), n=1)
    return f' Did you mean "{matches[0]}"?' if matches else ""
