"""Calling users' functions, which may be sync or async."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import trio

from trio_agents._convert.annotations import without_partials
from trio_agents._values.errors import CompositionError

# What asyncio says when it finds no loop, and what Trio says when it is handed one of its futures.
_ASYNCIO_ON_TRIO = (
    "no running event loop",
    "There is no current event loop",
    "received unrecognized yield message",
)


async def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call something quick, such as a predicate: a sync function runs right here."""
    try:
        result = function(*args, **kwargs)
        if inspect.isawaitable(result):
            return await result
        return result
    except (RuntimeError, TypeError) as error:
        is_for_asyncio = any(symptom in str(error) for symptom in _ASYNCIO_ON_TRIO)
        if not (is_for_asyncio and trio.lowlevel.in_trio_task()):
            raise
        raise CompositionError(
            f"{name_for(function)}() needs asyncio, but flows run on Trio. Decorate it with "
            "@aio.wrap (from trio_agents import aio), and start the run from asyncio with "
            "aio.run() or aio.session()."
        ) from error


def check_callable(what: str, function: object, takes: Sequence[str] | None = None) -> None:
    """Refuse what is not a function, or one that cannot be given the arguments ``takes``."""
    if not callable(function):
        raise CompositionError(f"{what} must be a function; got {function!r}.")
    if inspect.isasyncgenfunction(function):
        raise CompositionError(
            f"{what} is an async generator. Return the result, and report progress with ctx.emit()."
        )
    try:
        if takes is not None:
            inspect.signature(function).bind(*takes)
    except ValueError:  # a built-in with no signature
        pass
    except TypeError as error:
        raise CompositionError(
            f"{what} must be a function of ({', '.join(takes or ())}); got {function!r}: {error}."
        ) from None


def name_for(function: object) -> str:
    function = without_partials(function)
    return getattr(function, "__name__", type(function).__name__)
