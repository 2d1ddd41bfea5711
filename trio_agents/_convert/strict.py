"""cattrs converters that never coerce.

By default cattrs makes ``True`` of ``"false"``, ``"None"`` of null, 3 of 3.7 and a list of a
string. Models and stored files get no such benefit of the doubt.

The core imports this on first use, so that an agent which only talks never waits for cattrs.
"""

from __future__ import annotations

import enum
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, get_args, get_origin

import cattrs
from cattrs.v import format_exception

from trio_agents._convert import annotations as kinds
from trio_agents._convert import bounds
from trio_agents._convert.annotations import TAG, is_pydantic, is_record, name_of, plain
from trio_agents._convert.jsonable import STRINGS, Invalid, choices

Hook = Callable[[Any, Any], Any]

# In one `structure`, by a datum's id and a union: the datum, the member that it is, or its fault.
_CHOSEN: ContextVar[dict[tuple[int, Any], tuple[Any, Any, str]]] = ContextVar("chosen")


def _integer_key(key: str) -> object:
    return int(key) if re.fullmatch("0|-?[1-9][0-9]*", key) else key


def structure(converter: cattrs.Converter, data: object, kind: Any) -> Any:
    """Convert JSON data to ``kind``, or raise `Invalid`."""
    token = _CHOSEN.set({})
    try:
        return converter.structure(data, kind)
    except Exception as error:  # a class's own validators may raise anything
        raise Invalid(_explain(error)) from None
    finally:
        _CHOSEN.reset(token)


def make_converter(
    *,
    omit_if_default: bool = False,
    notes_of: Callable[[Any], Iterable[Any]] = bounds.enforced_notes,
) -> cattrs.Converter:
    def annotated_hook(kind: Any, converter: cattrs.Converter) -> Hook:
        bare = plain(kind)
        rules = [rule for note in notes_of(kind) for rule in bounds.bounds_of(note).items()]
        return lambda data, _: bounds.within_bounds(converter.structure(data, bare), rules)

    converter = cattrs.Converter(forbid_extra_keys=True, omit_if_default=omit_if_default)
    usual = {
        kinds.is_array: _array_hook,
        kinds.is_mapping: _mapping_hook,
        is_record: _record_hook,
        kinds.is_union: _union_hook,
        lambda kind: plain(kind) is not kind: annotated_hook,
    }
    for applies, make in usual.items():
        converter.register_structure_hook_factory(applies, make)
    for applies, hook in [
        (lambda kind: kind is None or kind is type(None), _none),
        (lambda kind: kind is object, lambda data, _: data),
        (kinds.is_literal, _choice),
        (is_pydantic, _pydantic),
    ]:
        converter.register_structure_hook_func(applies, hook)
    for kind in (bool, int, float, str, enum.Enum, *STRINGS):
        converter.register_structure_hook(kind, _scalar)
    return converter


def _explain(error: Exception) -> str:
    def describe(fault: BaseException, kind: type | None) -> str:
        if isinstance(fault, KeyError | cattrs.ForbiddenExtraKeysError):
            return format_exception(fault, kind)
        return str(fault.args[0] if fault.args else fault)

    faults = cattrs.transform_error(error, format_exception=describe)
    return "; ".join(faults[:10]) + (f"; and {len(faults) - 10} more" if faults[10:] else "")


def _expected(what: str, data: object) -> ValueError:
    shown = json.dumps(data) if data is None or isinstance(data, bool) else reprlib.repr(data)
    return ValueError(f"expected {what}, got {shown}")


def _none(data: object, _: object) -> None:
    if data is not None:
        raise _expected("null", data)


def _scalar(data: Any, kind: type) -> object:
    if issubclass(kind, enum.Enum):
        return _choice(data, kind)
    if type(data) is kind:
        return data
    if kind is float and type(data) is int:
        return float(data)
    if kind is int and type(data) is float and data.is_integer() and abs(data) < 2**53:
        return int(data)  # JSON Schema calls 3.0 an integer
    if kind in STRINGS and type(data) is str:
        try:
            return STRINGS[kind][0](data)
        except (ValueError, ArithmeticError):
            pass
    names = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}
    raise _expected(names.get(kind, f"a {kind.__name__} as a string"), data)


def _choice(data: object, kind: Any) -> object:
    for member, value in choices(kind):
        if data == value and isinstance(data, bool) == isinstance(value, bool):
            return member
    raise _expected("one of " + ", ".join(repr(value) for _, value in choices(kind)), data)


def _untagged(data: Any, kind: Any) -> Any:
    if not isinstance(data, dict) or TAG not in data:
        return data
    if data[TAG] != name_of(kind):
        raise _expected(f"{name_of(kind)!r} as {TAG}", data[TAG])
    return {key: value for key, value in data.items() if key != TAG}


def _each(converter: cattrs.Converter, kind: Any, items: Any) -> list[Any]:
    """Convert ``(index, data, type)`` triples, and report the faults of all."""
    values, faults = [], []
    for index, data, item_kind in items:
        try:
            values.append(converter.structure(data, item_kind))
        except Exception as error:
            error.add_note(cattrs.IterableValidationNote(f"at {index!r}", index, item_kind))
            faults.append(error)
    if faults:
        raise cattrs.IterableValidationError("invalid items", faults, kind)
    return values


def _array_hook(kind: Any, converter: cattrs.Converter) -> Hook:
    origin, args = get_origin(kind) or kind, get_args(kind) or (Any, ...)
    fixed = origin is tuple and args[-1] is not ...
    build = next((cls for cls in (list, tuple, set, frozenset) if issubclass(cls, origin)), origin)

    def hook(data: Any, _: object) -> object:
        if not isinstance(data, list) or (fixed and len(data) != len(args)):
            raise _expected(f"an array of {len(args)} items" if fixed else "an array", data)
        items = ((at, item, args[at if fixed else 0]) for at, item in enumerate(data))
        return build(_each(converter, kind, items))

    return hook


def _mapping_hook(kind: Any, converter: cattrs.Converter) -> Hook:
    key_kind, value_kind = get_args(kind) or (Any, Any)

    def hook(data: Any, _: object) -> object:
        if not isinstance(data, Mapping):
            raise _expected("an object", data)
        read_key = _integer_key if key_kind is int else lambda key: key
        keys = _each(converter, kind, ((k, read_key(k), key_kind) for k in data))
        values = _each(converter, kind, ((k, v, value_kind) for k, v in data.items()))
        return dict(zip(keys, values, strict=True))

    return hook


def _record_hook(kind: Any, converter: cattrs.Converter) -> Hook:
    cls = get_origin(kind) or kind
    fields = kinds.fields_of(kind)

    def hook(data: Any, _: object) -> object:
        if not isinstance(data, dict):
            raise _expected("an object", data)
        data = _untagged(data, kind)
        values = {}
        faults: list[Exception] = []
        for name, field in fields.items():
            if name in data or field.required:
                try:
                    values[field.alias] = converter.structure(data[name], field.kind)
                except Exception as error:
                    error.add_note(cattrs.AttributeValidationNote(f"at {name}", name, field.kind))
                    faults.append(error)
        if extra := {str(key) for key in data if key not in fields}:
            faults.append(cattrs.ForbiddenExtraKeysError("", cls, extra))
        if faults:
            raise cattrs.ClassValidationError("invalid fields", faults, cls)
        return cls(**values)

    return hook


def _union_hook(kind: Any, converter: cattrs.Converter) -> Hook:
    members = [member for member in get_args(kind) if member is not type(None)]
    optional = len(members) < len(get_args(kind))

    def hook(data: Any, _: object) -> object:
        if data is None and optional:
            return None
        if len(members) == 1:
            return converter.structure(data, members[0])
        # Members that share a field each convert it. Unless its own choice is made only once,
        # that is exponential in the depth. Values are made afresh, as a class may change them.
        chosen, key = _CHOSEN.get(), (id(data), kind)
        if key in chosen:
            _, member, fault = chosen[key]
            if fault:
                raise ValueError(fault)
            return converter.structure(data, member)
        fits, faults = [], []
        for member in members:
            try:
                fits.append((member, converter.structure(data, member)))
            except Exception as error:
                faults.append(f"as {name_of(member)}: {_explain(error)}"[:500])
        member, value, fault = _best(data, fits, faults)
        if isinstance(data, dict | list):
            chosen[key] = data, member, fault
        if fault:
            raise ValueError(fault)
        return value

    return hook


def _best(data: object, fits: list[tuple[Any, Any]], faults: list[str]) -> tuple[Any, Any, str]:
    """A union's member and the value that it makes of ``data``, or else what is wrong."""
    if not fits:
        return None, None, f"fits no alternative ({'; '.join(faults)})"
    names = {name_of(member) for member, _ in fits if is_record(member) or is_pydantic(member)}
    if len(names) > 1:
        return None, None, f"could be {' or '.join(sorted(names))}: say which in {TAG!r}"
    exact = (fit for fit in fits if type(fit[1]) is type(data) and not names)
    return *next(exact, fits[0]), ""


# Pydantic's strict mode knows that JSON spells a date as a string and a tuple as an array. But a
# `before` or `wrap` validator is handed Python values, and what it hands on is judged as Python,
# where a string is no date. So valid JSON fails, even if the validator changes nothing. When that
# is what happened, lax mode converts the data, once we know that it has nothing else to coerce.

# Faults that can come of JSON's spelling alone, by the types of input that they then have.
_OF_SCALARS: dict[str, tuple[type, ...]] = {
    "bytes_type": (str,),
    "date_type": (str,),
    "datetime_type": (str,),
    "time_type": (str,),
    "time_delta_type": (str,),
    "is_instance_of": (str, int, float),  # a Decimal, a UUID, a Path, an enum
}
_OF_CONTAINERS: dict[str, tuple[type, ...]] = {
    "dataclass_exact_type": (dict,),
    "deque_type": (list,),
    "frozen_set_type": (list,),
    "is_instance_of": (list, dict),
    "set_type": (list,),
    "tuple_type": (list,),
}


def _pydantic(data: Any, kind: Any) -> object:
    """An instance of ``kind``. Raises `ValueError`, with the path of each fault."""
    data = _untagged(data, kind)
    text = json.dumps(data)
    try:
        return kind.model_validate_json(text, strict=True)
    except ValueError as error:
        faults = error.errors()  # type: ignore[attr-defined]
    real = [fault for fault in faults if not _is_spelling(fault)]
    if len(real) == len(faults):
        raise _explained(real)
    # A container that was refused hides its items, and a union has faults for its other members.
    if not all(_is_in(_OF_SCALARS, fault) for fault in faults):
        broken = _against_schema(kind, data)
        if broken:
            raise _explained(real or broken)
    try:
        return kind.model_validate_json(text, strict=False)
    except ValueError as error:
        raise _explained(error.errors()) from None  # type: ignore[attr-defined]


def _is_spelling(fault: Any) -> bool:
    is_key = fault["loc"][-1:] == ("[key]",) and fault["type"].endswith("_type")
    return is_key or _is_in(_OF_SCALARS, fault) or _is_in(_OF_CONTAINERS, fault)


def _is_in(table: dict[str, tuple[type, ...]], fault: Any) -> bool:
    return type(fault["input"]) in table.get(fault["type"], ())


def _against_schema(kind: Any, data: Any) -> list[dict[str, Any]]:
    import jsonschema.validators  # slow to import, and seldom needed

    # Pydantic checks patterns itself, in a dialect that `re` does not share.
    checker = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
        jsonschema.Draft202012Validator, {"pattern": lambda *_: ()}
    )
    errors = checker(kind.model_json_schema()).iter_errors(data)
    return [{"loc": error.absolute_path, "msg": error.message[:200]} for error in errors]


def _explained(faults: list[Any]) -> ValueError:
    return ValueError(
        ", ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in faults)
    )


STRICT = make_converter()
"""For what a model sends now."""

STORED = make_converter(notes_of=bounds.direct_notes)
"""For what was accepted before. A snapshot may have been stored by a release that did not enforce
the bounds behind an alias or a ``NewType``, and it must still resume."""
