"""The idle connections of one ``trio.run``, and the httpx2 transport that uses them.

A request has a `Line` to itself, and the pool holds only those that are idle. A shared client's
pool costs time quadratic in the streams, and can strand a socket when a TLS handshake is
cancelled; a line is simply closed. Each ``trio.run`` has its own pool, so threads share nothing.

An idle connection can die with no sign, as when a NAT forgets it. If one fails before any
response, the others to that server are as old, so they are all closed. Whether the request is
then sent again is for its ``reuse`` extension to say, since only the caller knows what a
repeat would cost.
"""

from __future__ import annotations

import contextvars
import errno
import functools
import math
import os
import ssl
from collections import deque
from collections.abc import Awaitable, Container, Iterator
from typing import Literal, Self, TypeAlias

import httpx2
import trio

from trio_agents._http.connection import Line, SocksLine, TcpLine
from trio_agents._http.proxies import proxy_for

KEEP_SECONDS = 30.0
_OPENINGS_AT_ONCE = 32

Address: TypeAlias = tuple[str, bytes]
"""A URL's scheme and netloc."""

_POOL: trio.lowlevel.RunVar[Pool] = trio.lowlevel.RunVar("trio_agents.pool")

Reuse: TypeAlias = Literal["resend", "once", "never"]
"""How a request uses idle connections.

- ``"resend"``: it takes one. If that is reset, it is sent again on a new one.
- ``"once"``: it takes one, and is never sent again.
- ``"never"``: it gets a new one, so that a dead one cannot leave its fate in doubt.
"""

# The other end did not know the connection, or never acknowledged the request. A server that
# reads a request and then hangs up gives neither, and may have acted on it.
_RESET = {errno.ECONNRESET, errno.ECONNABORTED, errno.EPIPE, errno.ETIMEDOUT, errno.EHOSTUNREACH}
NO_DESCRIPTOR = {errno.EMFILE, errno.ENFILE}


class BadSettings(httpx2.ConnectError):
    """The environment names a proxy or certificates that cannot be used."""


class Pool:
    def __init__(self) -> None:
        # For each server, its lines with the time when each expires, oldest first.
        self._idle: dict[Address, deque[tuple[float, Line]]] = {}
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

    async def take(self, address: Address) -> Line | None:
        """An idle line for the caller alone, who must `keep` or close it.

        If there is none, this returns once it is the caller's turn to open one.
        """
        line = await self._take_idle(address)
        if line is None:
            # A TLS handshake takes milliseconds of CPU. Thousands in one turn of the scheduler
            # would stall every other task, and outlast their own timeouts. Nobody waits here for a
            # server.
            async with self._openings:
                await trio.lowlevel.checkpoint()
            line = await self._take_idle(address)
        return line

    async def _take_idle(self, address: Address) -> Line | None:
        idle = self._idle.get(address)
        while idle:
            _, line = idle.pop()
            if not line.is_dead():
                return line
            await line.aclose()
        return None

    def keep(self, address: Address, line: Line) -> bool:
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
        idle = self._idle.setdefault(address, deque())
        idle.append((trio.current_time() + KEEP_SECONDS, line))
        return True

    async def forget(self, address: Address, until: float = math.inf) -> None:
        """Close the idle lines to ``address`` that expire by ``until``."""
        idle = self._idle.get(address)
        while idle and idle[0][0] <= until:
            _, line = idle.popleft()
            await line.aclose()
        if not self._idle.get(address):
            self._idle.pop(address, None)

    async def empty(self) -> bool:
        """Close every idle line, and say if there was one."""
        addresses = [address for address, idle in self._idle.items() if idle]
        for address in addresses:
            await self.forget(address)
        return bool(addresses)

    async def _expire(self) -> None:
        try:
            while True:
                if not self._idle:
                    await self._filled.park()
                await trio.sleep(KEEP_SECONDS / 2)
                for address in list(self._idle):
                    await self.forget(address, trio.current_time())
        finally:
            self._closed = True
            await self.empty()


class Transport(httpx2.AsyncBaseTransport):
    """It holds nothing, so any thread may use one, and it needs no closing.

    Of a request's timeouts it keeps only ``connect``. The caller bounds the rest.
    """

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        if url.scheme not in ("http", "https"):
            raise httpx2.UnsupportedProtocol("The URL must start with http:// or https://")
        address = (url.scheme, url.netloc)
        pool = Pool.current()
        reuse = request.extensions.get("reuse", "once")
        line = None
        if reuse != "never":
            line = await pool.take(address)
        if line is not None:
            try:
                return await _send(request, line, pool, address)
            except httpx2.TransportError as error:
                await pool.forget(address)
                if reuse != "resend" or not has_errno(error, _RESET):
                    raise
        try:
            return await _send(request, _new_line(url), pool, address)
        except httpx2.ConnectError as error:
            if not (has_errno(error, NO_DESCRIPTOR) and await pool.empty()):
                raise
        return await _send(request, _new_line(url), pool, address)


class Body(httpx2.AsyncByteStream):
    """A response's body, which holds its line until it is closed. It has no generator."""

    def __init__(self, line: Line, pool: Pool, address: Address, may_keep: bool) -> None:
        self._line: Line | None = line
        self._pool = pool
        self._address = address
        self._may_keep = may_keep

    @property
    def is_ready(self) -> bool:
        return self._line is not None and self._line.is_ready

    @property
    def is_spent(self) -> bool:
        return self._line is None or self._line.is_spent

    def receive(self) -> Awaitable[bytes]:
        """More of the body, or nothing at its end."""
        if self._line is None:
            raise httpx2.StreamClosed
        return self._line.receive()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        chunk = await self.receive()
        if not chunk:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        line = self._line
        if line is None:
            return
        self._line = None
        is_clean = await line.end_response()
        if not (is_clean and self._may_keep and self._pool.keep(self._address, line)):
            await line.aclose()


def causes(error: BaseException) -> Iterator[BaseException]:
    """``error``, and then what led to it, down to ten deep."""
    below: BaseException | None = error
    for _ in range(10):
        if below is None:
            return
        yield below
        if isinstance(below, BaseExceptionGroup):
            below = below.exceptions[0]
        else:
            below = below.__cause__ or below.__context__


async def _send(
    request: httpx2.Request, line: Line, pool: Pool, address: Address
) -> httpx2.Response:
    try:
        status, headers = await line.send(request)
    except BaseException:
        await line.aclose()
        raise
    # llama.cpp offers to keep the connection and then hangs up, perhaps on our next request.
    may_keep = not any(value == b"llama.cpp" for _, value in headers)
    return httpx2.Response(status, headers=headers, stream=Body(line, pool, address, may_keep))


def _new_line(url: httpx2.URL) -> Line:
    try:
        named = proxy_for(url)
        if named is None:
            return TcpLine(_tls() if url.scheme == "https" else None, None)
        proxy = httpx2.Proxy(named)
        if proxy.url.scheme.startswith("socks"):
            return SocksLine(proxy, _tls())
        return TcpLine(_tls(), proxy)
    except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
        if has_errno(error, NO_DESCRIPTOR):
            raise httpx2.ConnectError(str(error)) from error
        problem = str(error)
    raise BadSettings(problem)  # with no chain, which could show a proxy's password


def _tls() -> ssl.SSLContext:
    return _tls_for(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.lru_cache(maxsize=4)
def _tls_for(*settings: str | None) -> ssl.SSLContext:
    # It takes 50 times as long to build as the rest of a line. httpx2 reads the settings itself.
    context = httpx2.create_ssl_context()
    context.set_alpn_protocols(["http/1.1"])
    return context


def has_errno(error: BaseException, numbers: Container[int | None]) -> bool:
    return any(isinstance(each, OSError) and each.errno in numbers for each in causes(error))
