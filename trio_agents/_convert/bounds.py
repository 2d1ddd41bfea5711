"""Bounds in ``Annotated``, as Pydantic's ``Field`` and ``annotated_types`` write them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, get_args, get_origin

from trio_agents._convert.annotations import QUALIFIERS, alternatives, is_array, is_mapping, layers

# An escaped backslash, which stays; a class and a hyphen that makes no range; any escaped sign.
_LOOSE_SIGN = r"(\\\\)|(\\[wdsWDS]|\\[pP]\{[\w=]+\})-|\\[ -/:-@\[-`{-~]"


def _is_multiple(value: Any, step: Any) -> bool:
    with contextlib.suppress(TypeError, ArithmeticError):
        if not value % step:
            return True
    # In binary 0.3 is no multiple of 0.1, and a Decimal cannot be divided by a float.
    with contextlib.suppress(ArithmeticError):
        return not Decimal(str(value)) % Decimal(str(step))
    return False


def _matches(text: str, pattern: str) -> object:
    try:
        return re.search(pattern, text)
    except re.error:  # Pydantic and JSON Schema both know \p{L}
        return schema_pattern(pattern)(text)


@functools.lru_cache(maxsize=256)
def schema_pattern(pattern: str) -> Callable[[str], object]:
    r"""A search for a pattern of JSON Schema's, or `re.error` if it is none.

    These are JavaScript's: ``\p{L}`` is a letter, and ``$`` allows no line break before it. But
    authors escape what needs no escape, and write ``[\w-.]``, which its Unicode mode refuses. So
    such signs are respelt. What it still refuses was written for Python.
    """
    import regress

    strict = re.sub(_LOOSE_SIGN, lambda m: m[1] or f"{m[2] or ''}\\x{ord(m[0][-1]):02x}", pattern)
    try:
        return regress.Regex(strict, "u").find
    except regress.RegressError:
        return re.compile(pattern).search


# By attribute: the JSON Schema keyword, the words for the model, and the test.
_BOUNDS: dict[str, tuple[str, str, Callable[[Any, Any], object]]] = {
    "gt": ("exclusiveMinimum", "more than {}", operator.gt),
    "ge": ("minimum", "at least {}", operator.ge),
    "lt": ("exclusiveMaximum", "less than {}", operator.lt),
    "le": ("maximum", "at most {}", operator.le),
    "multiple_of": ("multipleOf", "a multiple of {}", _is_multiple),
    "min_length": ("minLength", "a length of at least {}", lambda value, n: len(value) >= n),
    "max_length": ("maxLength", "a length of at most {}", lambda value, n: len(value) <= n),
    "pattern": ("pattern", "a match of {}", _matches),
}
# Of two bounds of one kind, as on an alias and on its use, the one that the model must know.
_TIGHTER: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(["gt", "ge", "min_length"], max),
    **dict.fromkeys(["lt", "le", "max_length"], min),
}
# What else Pydantic may put in a note that has bounds.
_OTHER_RULES = ("strip_whitespace", "to_lower", "to_upper", "max_digits", "decimal_places", "tz")


def notes_of(kind: Any) -> list[Any]:
    """What ``Annotated`` adds to ``kind``, innermost first, with the parts of each ``Field``."""
    return _notes(filter(_is_qualified, layers(kind)))


def direct_notes(kind: Any) -> list[Any]:
    """Of those, the ones that are not behind an alias or a ``NewType``."""
    return _notes(itertools.takewhile(_is_qualified, layers(kind)))


def enforced_notes(kind: Any, where: str = "The type") -> list[Any]:
    """All of them, or a `TypeError` that calls ``kind`` ``where`` if we cannot enforce one."""
    for note in filter(_is_unknown_rule, notes := notes_of(kind)):
        raise TypeError(
            f"{where} has a {type(note).__name__}, which would not be enforced. "
            "Put the field in a Pydantic model, or check it yourself."
        )
    return notes


def _is_qualified(kind: Any) -> bool:
    return get_origin(kind) in QUALIFIERS


def _notes(qualified: Iterable[Any]) -> list[Any]:
    notes = []
    for kind in reversed(list(qualified)):
        for note in get_args(kind)[1:]:
            notes += [note, *getattr(note, "metadata", ())]
    return notes


def bounds_of(note: object) -> dict[str, Any]:
    found = {name: getattr(note, name, None) for name in _BOUNDS}
    return {name: bound for name, bound in found.items() if bound is not None}


def is_rule(note: object) -> bool:
    return bool(bounds_of(note)) or _is_unknown_rule(note)


def _is_unknown_rule(note: object) -> bool:
    """Whether ``note`` is a rule that only Pydantic could enforce, or has one beside its bounds."""
    if type(note).__name__ in ("FieldInfo", "Strict"):
        return False
    if bounds_of(note):
        others = (getattr(note, name, None) for name in _OTHER_RULES)
        return any(other is not None and other is not False for other in others)
    modules = (cls.__module__ for cls in type(note).__mro__)
    is_theirs = any(module.startswith(("pydantic", "annotated_types")) for module in modules)
    return is_theirs or hasattr(note, "__get_pydantic_core_schema__")


def keywords(note: object, kind: Any, schema: dict[str, Any]) -> dict[str, Any]:
    """What ``note`` adds to ``schema``, which describes ``kind``."""
    size = "Length"
    if any(map(is_array, alternatives(kind))):
        size = "Items"
    elif any(map(is_mapping, alternatives(kind))):
        size = "Properties"
    added = {}
    for name, bound in bounds_of(note).items():
        if isinstance(bound, int | float | str):
            keyword = _BOUNDS[name][0].replace("Length", size)
            if keyword in schema and name in _TIGHTER:
                bound = _TIGHTER[name](bound, schema[keyword])
            added[keyword] = bound
    words = note if isinstance(note, str) else getattr(note, "description", None)
    return {**added, "description": words} if isinstance(words, str) else added


def within_bounds(value: Any, bounds: list[tuple[str, Any]]) -> Any:
    for name, bound in bounds:
        _, words, holds = _BOUNDS[name]
        if value is not None and not holds(value, bound):
            raise ValueError(f"expected {words.format(bound)}, got {value!r:.80}")
    return value
