"""Checks of the arguments that the library is given, and of where it is called."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import trio

from trio_agents._convert.schema import Schema, json_schema
from trio_agents._values.errors import CompositionError


def instance(what: str, value: object, kind: Any, expected: str, fix: str = "") -> None:
    if not isinstance(value, kind):
        raise CompositionError(f"{what} takes {expected}; got {value!r:.80}. {fix}".rstrip())


def whole_number(what: str, value: object, *, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise CompositionError(f"{what} must be a whole number, {least} or more; got {value!r}.")


def seconds(what: str, value: object) -> None:
    if not isinstance(value, int | float) or isinstance(value, bool) or not value >= 0:
        raise CompositionError(f"{what} must be a number of seconds, 0 or more; got {value!r}.")


def errors(where: str, on: object) -> None:
    """Refuse what may not follow ``except``, or is no failure."""
    classes = on if isinstance(on, tuple) else (on,)
    if not all(isinstance(cls, type) and issubclass(cls, Exception) for cls in classes):
        raise CompositionError(
            f"{where} takes a subclass of Exception, or a tuple of them; got {on!r}. "
            "Cancellation and Ctrl-C are not failures, and cannot be handled."
        )


def schema_of(kind: Any, where: str) -> Schema:
    """Describe ``kind``, or raise a `CompositionError` that calls it ``where``."""
    try:
        return json_schema(kind, where)
    except TypeError as error:
        raise CompositionError(str(error)) from error.__cause__


def on_trio(what: object, fix: str) -> None:
    """Refuse a call from asyncio, for which Trio's own message would not say what to do."""
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            f"{what} was awaited outside Trio. From asyncio, use trio_agents.aio: {fix}."
        )


# The switch that `trio_agents.testing.override` sets.


OVERRIDES: ContextVar[Mapping[str, object] | None] = ContextVar("overrides", default=None)


def refuse_under_override(what: str) -> None:
    """Called by every real model and CLI before it starts."""
    if OVERRIDES.get() is not None:
        raise CompositionError(
            f"{what} is real, and testing.override() or a replayed testing.recording() is active. "
            "Add this stage's name to an override, with a ScriptedModel or a stage."
        )
