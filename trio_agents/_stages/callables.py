"""Users' functions: reading what they declare, and calling them."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from typing import Any

import attrs
import trio

from trio_agents._convert.annotations import alternatives, hints_of, without_partials
from trio_agents._run.context import Context
from trio_agents._values.callbacks import call, name_for

_UNDER_THREAD = ContextVar("under a thread", default=False)
_THREADS: trio.lowlevel.RunVar[Any] = trio.lowlevel.RunVar("users' threads")


@attrs.frozen(eq=False, repr=False, slots=False)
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


def as_async(function: Callable[..., Any]) -> Callable[..., Any]:
    """An async version of ``function``. A sync one runs in a thread.

    A thread cannot be interrupted, so cancellation waits for it rather than leave it behind.
    """
    inner = without_partials(function)
    if inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__):
        return functools.partial(call, function)

    async def in_thread(*args: Any, **kwargs: Any) -> Any:
        def work() -> list[Any]:
            _UNDER_THREAD.set(True)
            # In a list, because Trio objects to a thread that returns a coroutine, as a lambda may.
            return [function(*args, **kwargs)]

        async with _room_for_a_thread():
            [result] = await trio.to_thread.run_sync(work, limiter=trio.CapacityLimiter(1))
        return await result if inspect.isawaitable(result) else result

    in_thread.__name__ = name_for(function)  # for `call` to say which one needs asyncio
    return functools.partial(call, in_thread)


@contextlib.asynccontextmanager
async def _room_for_a_thread() -> AsyncIterator[None]:
    """Users' functions get as many threads as Trio's default, but apart from it.

    Or slow ones would keep every run from looking up a host's name, or from closing a file.
    """
    if _UNDER_THREAD.get():  # its caller has a token. If all did, sharing them would deadlock
        yield
        return
    limiter, holders = _THREADS.get(None) or (trio.CapacityLimiter(1), set[object]())
    _THREADS.set((limiter, holders))
    limiter.total_tokens = trio.to_thread.current_default_thread_limiter().total_tokens
    ctx = Context.current()
    with contextlib.nullcontext() if ctx is None else ctx.idle(holders=holders):
        await limiter.acquire()
    holders.add(trio.lowlevel.current_task())
    try:
        yield
    finally:
        holders.remove(trio.lowlevel.current_task())
        limiter.release()


def _wants_context(name: str, hints: dict[str, Any]) -> bool:
    hint = hints.get(name)
    if hint is None or isinstance(hint, str):  # bare, or imported only for the type checker
        return name == "ctx"
    return Context in alternatives(hint)
