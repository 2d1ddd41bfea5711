"""Inputs, outputs and errors in a snapshot: JSON that comes back as the value it was.

Plain JSON stands for itself. Anything else is ``{"$": kind, "value": ...}``, where the kind of
a user's class is its name. That name is only ever looked up among the classes that the flow
declares, so stored data cannot make us import or construct anything else.
"""

from __future__ import annotations

import contextlib
import enum
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MemberDescriptorType
from typing import Any, get_args, get_origin

from trio_agents._convert import annotations as kinds
from trio_agents._convert.jsonable import STRINGS, jsonable, refuse
from trio_agents._values.continuation import Continuation
from trio_agents._values.files import File
from trio_agents._values.stored import read_once, written_once
from trio_agents._values.usage import Usage

Known = Mapping[str, Any]

_OUR_MODULES = re.compile(r"^trio_agents\.(_?[a-z]\w*\.)+")
_sorted_json = json.JSONEncoder(sort_keys=True).encode
_COLLECTIONS = {cls.__name__: cls for cls in (tuple, set, frozenset)}
_STANDARD: dict[str, Any] = {cls.__name__: cls for cls in (*STRINGS, File, Usage)}


def declared_classes(annotations: Iterable[Any]) -> Known:
    """The classes that appear in ``annotations`` or in their fields, by short and full name."""
    known: dict[str, Any] = {}
    pending, aliases = list(annotations), []
    for kind in pending:
        if alias := kinds.alias_of(kind):
            if alias in aliases:  # it may contain itself
                continue
            aliases.append(alias)
        kind = type(kind) if isinstance(kind, enum.Enum) else kinds.plain(kind)
        cls = get_origin(kind) or kind
        if kinds.is_record(cls) or kinds.is_pydantic(cls) or isinstance(cls, enum.EnumType):
            if _full_name(cls) in known:
                continue
            known[_full_name(cls)] = kind
            known.setdefault(cls.__qualname__, kind)
            with contextlib.suppress(NameError):
                fields = kinds.fields_of(kind).values() if kinds.is_record(kind) else ()
                pending += [field.kind for field in fields]
        pending += get_args(kind)
    return known


def store(value: Any, known: Known, otherwise: Callable[[object], Any] | None = None) -> Any:
    """Convert ``value``, or raise `TypeError` if `restore` would not give it back.

    With ``otherwise``, such a part of it is replaced by what that makes of the part.
    """
    cls = type(value)
    if value is None or cls in (str, int, bool) or (cls is float and math.isfinite(value)):
        return value
    if cls is list:
        return [store(item, known, otherwise) for item in value]
    if cls is dict and "$" not in value and all(type(key) is str for key in value):
        return {key: store(item, known, otherwise) for key, item in value.items()}
    if cls is File:
        return _store_file(value)
    try:
        kind, data = _store_tagged(value, known)
    except TypeError:
        if otherwise is None:
            raise
        return store(otherwise(value), known)
    return {"$": kind, "value": data}


def restore(data: Any, known: Known) -> Any:
    """The inverse of `store`. Damaged data can raise any `Exception`."""
    if isinstance(data, list):
        return [restore(item, known) for item in data]
    if not isinstance(data, dict):
        return data
    if "$" not in data:
        return {key: restore(item, known) for key, item in data.items()}
    match _without_our_modules(data["$"]), data["value"]:
        case "float", text:
            return float(text)
        case "range", bounds:
            return range(*bounds)
        case "dict", pairs:
            return dict(_restore_list(pair, known) for pair in pairs)
        case "Continuation", fields:
            return Continuation.from_jsonable(fields)
        case "File", fields:
            return _restore_file(fields, File)
        case "Exception", fields:
            return _restore_error(fields, known)
        case kind, items if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](_restore_list(items, known))
        case kind, fields if kind in _STANDARD or kind in known:
            return _structure(fields, _STANDARD.get(kind) or known[kind])
    raise TypeError(f"it is a {data['$']}, and the flow declares no such type")


def digest(value: object, *, otherwise: Callable[[object], object] = refuse) -> str:
    """A name for ``value`` that is the same in every process. Raises `TypeError` if it has none."""

    def other(value: object) -> object:
        return store(value, {}) if isinstance(value, range) else otherwise(value)

    text = _sorted_json(jsonable(value, tagged=True, otherwise=other))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@written_once
def _store_file(file: File) -> dict[str, Any]:
    return {"$": "File", "value": jsonable(file, tagged=True)}


@read_once
def _restore_file(fields: Any, kind: Any) -> File:
    file: File = _structure(fields, kind)
    return file


def _structure(data: object, kind: Any) -> Any:
    from trio_agents._convert.strict import STORED, structure

    return structure(STORED, data, kind)


def _restore_list(items: object, known: Known) -> list[Any]:
    if not isinstance(items, list):  # a range in its place could fill the memory
        raise TypeError("expected a list")
    return [restore(item, known) for item in items]


def _store_tagged(value: Any, known: Known) -> tuple[str, Any]:
    cls = type(value)
    if cls is float:
        return "float", repr(value)
    if cls is range:
        return "range", [value.start, value.stop, value.step]
    if cls is dict:
        return "dict", [store([key, item], known) for key, item in value.items()]
    if cls in _COLLECTIONS.values():
        return cls.__name__, store(list(value), known)
    if cls is Continuation:
        return "Continuation", value.to_jsonable()
    if isinstance(value, Exception):
        return "Exception", _store_error(value, known)
    return _store_instance(value, known)


def _store_instance(value: Any, known: Known) -> tuple[str, Any]:
    cls: Any = type(value)
    names = [name for name, kind in _STANDARD.items() if isinstance(value, kind)]
    for name in (cls.__qualname__, _full_name(cls)):
        kind = _STANDARD.get(name) or known.get(name)
        if (get_origin(kind) or kind) is cls:
            names.insert(0, name)
            break
    data = jsonable(value, tagged=True)
    if not names:
        raise TypeError(f"the flow declares no type {cls.__qualname__}")
    try:
        again = restore({"$": names[0], "value": data}, known)
    except ValueError as error:
        raise TypeError(f"this {cls.__qualname__} does not fit its annotations: {error}") from None
    if cls.__eq__ is not object.__eq__ and again != value:
        raise TypeError(f"this {cls.__qualname__} would come back as a different value")
    return names[0], data


def _store_error(error: Exception, known: Known) -> dict[str, Any]:
    args: Any = [str(error)]
    with contextlib.suppress(TypeError):
        args = store(list(error.args), known)
    attributes = {}
    for name in [*vars(error), *_slots(type(error))]:
        with contextlib.suppress(TypeError, AttributeError):
            value = getattr(error, name)
            if value is not None or not hasattr(OSError, name):  # to OSError, None is not unset
                attributes[name] = store(value, known)
    classes = [_full_name(cls) for cls in type(error).__mro__ if issubclass(cls, Exception)]
    fields = {"classes": classes, "args": args, "attributes": attributes}
    _restore_error(fields, known)  # some, written in C, refuse to be made so with a TypeError
    return fields


def _slots(cls: type) -> list[str]:
    """The attributes that an instance keeps outside its ``__dict__``, and that can be set."""
    if issubclass(cls, BaseExceptionGroup):
        return []
    members = [(name, value) for base in cls.__mro__ for name, value in vars(base).items()]
    return [n for n, v in members if isinstance(v, MemberDescriptorType) and n[:2] != "__"]


def _restore_error(fields: Mapping[str, Any], known: Known) -> Exception:
    """An instance of the nearest class that is already loaded, made without running its code."""
    loaded = {_full_name(cls): cls for cls in _subclasses(Exception)}
    names = map(_without_our_modules, fields["classes"])
    cls = next((loaded[name] for name in names if name in loaded), Exception)
    builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    args = _restore_list(fields["args"], known)
    if issubclass(builtin, BaseExceptionGroup | SyntaxError) and range in map(type, args[1:]):
        raise TypeError("expected a list")  # these spell their second argument out
    error: Exception = builtin.__new__(cls, *args)
    builtin.__init__(error, *args)
    slots = _slots(cls)
    for name, value in restore(fields["attributes"], known).items():
        if name in slots:
            getattr(cls, name).__set__(error, value)
        else:
            vars(error)[name] = value
    return error


def _subclasses(cls: type[Exception]) -> Iterator[type[Exception]]:
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _subclasses(subclass)


def _full_name(cls: type) -> str:
    return _without_our_modules(f"{cls.__module__}.{cls.__qualname__}")


def _without_our_modules(name: str) -> str:
    """Our own classes go by their names alone, so that stored data does not tie our files down.

    Names are read through this too, since a release stored some with their modules.
    """
    return _OUR_MODULES.sub("trio_agents.", name)
