"""The idle connections of one ``trio.run``.

A request has a `Line` to itself, and the pool holds only those that are idle. A shared client's
pool costs time quadratic in the streams, and can strand a socket when a TLS handshake is
cancelled; a line is simply closed. Each ``trio.run`` has its own pool, so threads share nothing.
"""

from __future__ import annotations

import contextvars
import math
from collections import deque
from collections.abc import Awaitable
from typing import Protocol, TypeAlias

import httpx2
import trio

KEEP_SECONDS = 30.0
_OPENINGS_AT_ONCE = 32

Server: TypeAlias = tuple[str, bytes]
"""A URL's scheme and netloc."""

_POOL: trio.lowlevel.RunVar[Pool] = trio.lowlevel.RunVar("trio_agents.pool")


class Line(Protocol):
    """One connection to one server, which carries one request at a time."""

    async def send(self, request: httpx2.Request) -> tuple[int, list[tuple[bytes, bytes]]]:
        """Send ``request``, and return the status and the headers of its response."""

    def receive(self) -> Awaitable[bytes]:
        """More of the body, or nothing at its end."""

    @property
    def is_spent(self) -> bool:
        """Whether the whole body has been received."""

    async def end_response(self) -> bool:
        """Let go of the response, even under cancellation, and say if another can follow."""

    def is_dead(self) -> bool:
        """Whether the server has closed it while it was idle."""

    async def aclose(self) -> None:
        """Close, even under cancellation. This is bounded, and never raises."""


class Pool:
    def __init__(self) -> None:
        # For each server, its lines with the time when each expires, oldest first.
        self._idle: dict[Server, deque[tuple[float, Line]]] = {}
        self._keeper: trio.lowlevel.Task | None = None
        self._filled = trio.lowlevel.ParkingLot()
        self._openings = trio.CapacityLimiter(_OPENINGS_AT_ONCE)
        self._closed = False

    @staticmethod
    def current() -> Pool:
        try:
            return _POOL.get()
        except LookupError:
            pool = Pool()
            _POOL.set(pool)
            return pool

    async def take(self, server: Server) -> Line | None:
        """An idle line for the caller alone, who must `keep` or close it.

        If there is none, this returns once it is the caller's turn to open one.
        """
        line = await self._take_idle(server)
        if line is None:
            await self._wait_for_turn()
            line = await self._take_idle(server)
        return line

    async def _wait_for_turn(self) -> None:
        # A TLS handshake takes milliseconds of CPU. Thousands in one turn of the scheduler would
        # stall every other task, and outlast their own timeouts. Nobody waits here for a server.
        async with self._openings:
            await trio.lowlevel.checkpoint()

    async def _take_idle(self, server: Server) -> Line | None:
        idle = self._idle.get(server)
        while idle:
            _, line = idle.pop()
            if not line.is_dead():
                return line
            await line.aclose()
        return None

    def keep(self, server: Server, line: Line) -> bool:
        """Take a line whose response has ended, unless the run is ending."""
        if self._keeper is None:
            try:
                # An empty context, or the task would keep the first caller's variables alive.
                self._keeper = trio.lowlevel.spawn_system_task(
                    self._expire, name="trio_agents idle connections", context=contextvars.Context()
                )
            except RuntimeError:
                return False
        if self._closed:
            return False
        if not self._idle:
            self._filled.unpark()
        idle = self._idle.setdefault(server, deque())
        idle.append((trio.current_time() + KEEP_SECONDS, line))
        return True

    async def forget(self, server: Server, until: float = math.inf) -> None:
        """Close the idle lines to ``server`` that expire by ``until``."""
        idle = self._idle.get(server)
        while idle and idle[0][0] <= until:
            _, line = idle.popleft()
            await line.aclose()
        if not self._idle.get(server):
            self._idle.pop(server, None)

    async def _expire(self) -> None:
        try:
            while True:
                if not self._idle:
                    await self._filled.park()
                await trio.sleep(KEEP_SECONDS / 2)
                for server in list(self._idle):
                    await self.forget(server, trio.current_time())
        finally:
            self._closed = True
            for server in list(self._idle):
                await self.forget(server)
