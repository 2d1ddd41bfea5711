"""Reading type annotations."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections import abc
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar, get_args, get_origin

import attrs
import typing_extensions

# The key that says which class an object is, where a union's members look alike.
TAG = "_type"

_ARRAYS = (list, tuple, set, frozenset, collections.deque)
_ABSTRACT_ARRAYS = (abc.Sequence, abc.MutableSequence, abc.Set, abc.Collection, abc.Iterable)
_ALIASES = (typing_extensions.TypeAliasType, getattr(typing, "TypeAliasType", ()))
QUALIFIERS = (Annotated, typing.Required, typing.NotRequired, typing_extensions.ReadOnly)


@attrs.frozen(eq=False, repr=False)
class Field:
    kind: Any
    required: bool
    alias: str
    """What the constructor calls it."""


def plain(kind: Any) -> Any:
    """``kind`` without aliases, ``NewType``, ``Annotated`` and the like around it."""
    *_, kind = layers(kind)
    return type(None) if kind is None else kind


def alias_of(kind: Any) -> Any:
    """The outermost alias among those, or ``None``."""
    return next(filter(_is_alias, layers(kind)), None)


def layers(kind: Any) -> Iterator[Any]:
    """``kind``, and then what is left as each wrapping is taken off."""
    yield kind
    origin = get_origin(kind)
    if origin in QUALIFIERS:
        yield from layers(get_args(kind)[0])
    elif isinstance(kind, typing.NewType):
        yield from layers(kind.__supertype__)
    elif _is_alias(kind):
        alias = origin or kind
        bound = dict(zip(alias.__type_params__, get_args(kind), strict=False))
        yield from layers(_substitute(_value_of(alias), bound))


def _is_alias(kind: Any) -> bool:
    return isinstance(get_origin(kind) or kind, _ALIASES)


def is_union(kind: Any) -> bool:
    return get_origin(kind) in (typing.Union, types.UnionType)


def is_literal(kind: Any) -> bool:
    return get_origin(kind) in (typing.Literal, typing_extensions.Literal)


def is_array(kind: Any) -> bool:
    return (get_origin(kind) or kind) in (*_ARRAYS, *_ABSTRACT_ARRAYS)


def is_mapping(kind: Any) -> bool:
    return (get_origin(kind) or kind) in (dict, abc.Mapping, abc.MutableMapping)


def is_pydantic(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "model_validate_json")


def is_record(kind: Any) -> bool:
    """Whether ``kind`` is an attrs class, a dataclass, a ``TypedDict`` or a ``NamedTuple``."""
    cls = get_origin(kind) or kind
    return isinstance(cls, type) and (
        attrs.has(cls)
        or dataclasses.is_dataclass(cls)
        or typing_extensions.is_typeddict(cls)
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


def name_of(kind: Any) -> str:
    if is_record(kind) or (isinstance(kind, type) and not get_args(kind)):
        return str((get_origin(kind) or kind).__name__)
    return repr(kind).replace("typing.", "")


def alternatives(kind: Any) -> list[Any]:
    """The members of a union, however it is nested, or else ``kind`` alone."""
    kind = plain(kind)
    return [m for arg in get_args(kind) for m in alternatives(arg)] if is_union(kind) else [kind]


@functools.lru_cache(maxsize=1024)
def fields_of(kind: Any) -> dict[str, Field]:
    """The fields that a record's constructor takes. Raises `NameError` for an unknown type."""
    cls = get_origin(kind) or kind
    hints = typing_extensions.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    bound = dict(zip(getattr(cls, "__parameters__", ()), get_args(kind), strict=False))
    for base in getattr(cls, "__orig_bases__", ()):
        parameters = getattr(get_origin(base), "__parameters__", ())
        bound = dict(zip(parameters, get_args(base), strict=False)) | bound
    return {
        name: Field(_substitute(hints.get(name, Any), bound), required, alias)
        for name, required, alias in _declared(cls, hints)
    }


def field_names(cls: type) -> list[str]:
    """The same fields, of a class with instances, without resolving their types."""
    return [name for name, _, _ in _declared(cls, {})]


def defaults_of(cls: type) -> dict[str, Any]:
    """The defaults of a record's fields. A factory is not called, unless it is just a container."""
    values: dict[str, Any] = dict(getattr(cls, "_field_defaults", {}))
    factories: dict[str, Any] = {}
    if attrs.has(cls):
        for attribute in attrs.fields(cls):
            if isinstance(attribute.default, attrs.Factory):  # type: ignore[arg-type]
                factories[attribute.name] = getattr(attribute.default, "factory", None)
            elif attribute.default is not attrs.NOTHING:
                values[attribute.name] = attribute.default
    elif dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            # In a Pydantic dataclass, a `Field()` stands in for the default.
            is_theirs = hasattr(cls, "__pydantic_fields__") and is_field(field.default)
            holder: Any = field.default if is_theirs else field
            factories[field.name] = holder.default_factory
            if holder.default is not dataclasses.MISSING:
                values[field.name] = holder.default
    return values | {name: make() for name, make in factories.items() if make in (dict, *_ARRAYS)}


def is_field(value: object) -> bool:
    """Whether it is what Pydantic's ``Field()`` returns."""
    return type(value).__name__ == "FieldInfo"


def without_partials(function: Any) -> Any:
    """The callable inside any number of `functools.partial`. Anything else comes back as it is."""
    while isinstance(function, functools.partial):
        function = function.func
    return function


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The annotations of a callable. One that cannot be resolved stays the string it was."""
    signature = inspect.signature(function)
    written = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    written["return"] = signature.return_annotation
    function = without_partials(function)
    source = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    scope = getattr(source, "__globals__", {})
    return {
        name: _resolve(hint, scope, _closure(source))
        for name, hint in written.items()
        if hint is not inspect.Signature.empty
    }


def return_type(function: Any) -> Any:
    """What ``function`` declares that it returns, if it is a function and does."""
    return hints_of(function).get("return", Any) if inspect.isfunction(function) else Any


def _value_of(alias: Any) -> Any:
    # Before Python 3.12, an alias can name itself only in a string.
    scope = getattr(sys.modules.get(alias.__module__), "__dict__", {})
    try:
        return _resolve(alias.__value__, scope, {alias.__name__: alias})
    except (TypeError, SyntaxError):  # such as a string that only a type checker can read
        return alias.__value__


def _closure(function: Any) -> dict[str, Any]:
    names = {}
    cells = getattr(function, "__closure__", None) or ()
    for at, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # a cell that is not filled yet
            names[function.__code__.co_freevars[at]] = cell.cell_contents
    return names


def _resolve(hint: Any, scope: dict[str, Any], closure: dict[str, Any]) -> Any:
    holder = types.SimpleNamespace(__annotations__={"hint": hint})
    try:
        return typing.get_type_hints(holder, scope, closure, include_extras=True)["hint"]
    except (NameError, AttributeError):
        return hint


def _declared(cls: Any, hints: dict[str, Any]) -> list[tuple[str, bool, str]]:
    if attrs.has(cls):
        return [(f.name, f.default is attrs.NOTHING, f.alias) for f in attrs.fields(cls) if f.init]
    if dataclasses.is_dataclass(cls):
        # An `InitVar` is listed so that it is refused, as no instance could be written back.
        once = [(n, True, n) for n, hint in hints.items() if isinstance(hint, dataclasses.InitVar)]
        return once + [
            (f.name, f.default is f.default_factory is dataclasses.MISSING, f.name)
            for f in dataclasses.fields(cls)
            if f.init
        ]
    if issubclass(cls, tuple):
        return [(name, name not in cls._field_defaults, name) for name in cls._fields]
    # `__required_keys__` misses qualifiers that are written as strings.
    marked = {typing.Required: True, typing.NotRequired: False}
    return [
        (name, marked.get(get_origin(hint), name in cls.__required_keys__), name)
        for name, hint in hints.items()
    ]


def _substitute(kind: Any, bound: dict[Any, Any]) -> Any:
    if isinstance(kind, TypeVar):
        return bound.get(kind, Any)
    if get_origin(kind) and (parameters := getattr(kind, "__parameters__", ())):
        return kind[tuple(bound.get(parameter, Any) for parameter in parameters)]
    return kind
