"""Reading what a user declares: a function's signature, and the schema of a type."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import attrs

from trio_agents._convert.annotations import alternatives, hints_of
from trio_agents._convert.schema import Schema, json_schema
from trio_agents._data.errors import CompositionError
from trio_agents._run.context import Context


@attrs.frozen(eq=False, repr=False)
class Signature:
    parameters: list[inspect.Parameter]
    """Without the one for the context."""
    context: inspect.Parameter | None
    hints: dict[str, Any]


def read_signature(function: Callable[..., Any]) -> Signature:
    """Raises `ValueError` for a built-in that has none."""
    hints = hints_of(function)
    parameters = list(inspect.signature(function).parameters.values())
    context = next((p for p in parameters if _wants_context(p.name, hints)), None)
    return Signature([p for p in parameters if p is not context], context, hints)


def all_parameters(function: Callable[..., Any]) -> list[str]:
    """The names of a function's parameters, with those that a ``partial`` has filled in."""
    while isinstance(function, functools.partial):
        function = function.func
    return list(inspect.signature(function).parameters)


def schema_of(kind: Any, where: str) -> Schema:
    """Describe ``kind``, or raise a `CompositionError` that calls it ``where``."""
    try:
        return json_schema(kind, where)
    except TypeError as error:
        raise CompositionError(str(error)) from error.__cause__


def name_for(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _wants_context(name: str, hints: dict[str, Any]) -> bool:
    hint = hints.get(name)
    if hint is None or isinstance(hint, str):  # bare, or imported only for the type checker
        return name == "ctx"
    return Context in alternatives(hint)
