"""Reading a response of httpx2's own, and leaving it with no generator for the collector.

httpx2 passes a body up through several async generators, and closing the top one does not close
those below it. An exception that comes up from the bottom does unwind them all.
"""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import AsyncGenerator
from typing import Protocol

import httpx2
import trio

CLOSE_SECONDS = 1.0
_LEFTOVER_BYTES = 2**20


class _Resource(Protocol):
    async def aclose(self) -> None: ...


async def close(*resources: _Resource) -> None:
    """Close each, even under cancellation. This is bounded, and never raises."""
    with trio.move_on_after(CLOSE_SECONDS, shield=True):
        for resource in resources:
            with contextlib.suppress(Exception):
                await resource.aclose()


async def abandon(response: httpx2.Response, chunks: AsyncGenerator[bytes]) -> None:
    """Give up on ``response``, whose body was being read through ``chunks``."""
    await close(response)
    if inspect.isasyncgen(chunks) and chunks.ag_frame is None:
        return  # it ended, or a read raised
    # Reading on runs the generators into an error, at the cost of parsing what is buffered.
    # Nothing is waited for in a scope that has expired.
    ignored = contextlib.suppress(httpx2.HTTPError, httpx2.StreamError, OSError)
    with trio.CancelScope(deadline=-math.inf, shield=True), ignored:
        size = 0
        async for chunk in chunks:
            size += len(chunk)
            if size > _LEFTOVER_BYTES:
                break
    await close(chunks)


class Chunks:
    """The body of ``response``, as it comes through ``chunks``."""

    def __init__(self, response: httpx2.Response, chunks: AsyncGenerator[bytes]) -> None:
        self.is_spent = False
        self._response = response
        self._chunks = chunks

    async def receive(self) -> bytes:
        """More of the body, or nothing at its end."""
        try:
            async for chunk in self._chunks:
                if chunk:
                    return chunk
        except OSError as error:  # httpx2 lets some through, such as those of TLS
            raise httpx2.ReadError(str(error)) from error
        self.is_spent = True
        return b""

    async def aclose(self) -> None:
        if not (self.is_spent and self._response.is_closed):
            await abandon(self._response, self._chunks)
