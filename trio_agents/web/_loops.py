"""What works the same on either loop that a server may have."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import trio

from trio_agents import aio
from trio_agents.aio._crossing import wait_out

T = TypeVar("T")


async def on_trio(function: Callable[..., Awaitable[T]], /, *args: object, **named: object) -> T:
    """Call a function of Trio's from either loop."""
    if trio.lowlevel.in_trio_task():
        return await function(*args, **named)
    return await aio.call(function, *args, **named)


def entered(block: AbstractAsyncContextManager[T]) -> AbstractAsyncContextManager[T]:
    """A block of Trio's, for either loop."""
    return block if trio.lowlevel.in_trio_task() else aio.enter(block)


async def shielded(seconds: float, work: Awaitable[object]) -> None:
    """Await ``work`` even if the caller is cancelled. It fails if it takes ``seconds``."""
    if trio.lowlevel.in_trio_task():
        with trio.fail_after(seconds, shield=True):
            await work
        return
    # anyio's shield does not stop asyncio's own `cancel()`, so that is raised afterwards.
    future, done = asyncio.create_task(asyncio.wait_for(work, seconds)), asyncio.Event()
    future.add_done_callback(lambda _: done.set())
    cancelled = await wait_out(done)
    if cancelled is not None:
        raise cancelled  # asyncio logs the future's error, if it has one
    future.result()
