"""The library's httpx2 transport: it takes a line for each request, and gives it back after.

An idle connection can die with no sign, as when a NAT forgets it. If one fails before any
response, the others to that server are as old, so they are all closed. Whether the request is
then sent again is for its ``reuse`` extension to say, since only the caller knows what a
repeat would cost.
"""

from __future__ import annotations

import errno
import functools
import os
import ssl
from collections.abc import Awaitable, Iterator
from typing import Literal, Self, TypeAlias

import httpx2

from trio_agents._http.direct import DirectLine
from trio_agents._http.pool import Line, Pool, Server
from trio_agents._http.proxies import ProxiedLine, proxy_for

Reuse: TypeAlias = Literal["resend", "once", "never"]
"""How a request uses idle connections.

- ``"resend"``: it takes one. If that is reset, it is sent again on a new one.
- ``"once"``: it takes one, and is never sent again.
- ``"never"``: it gets a new one, so that a dead one cannot leave its fate in doubt.
"""

# The other end did not know the connection, or never acknowledged the request. A server that
# reads a request and then hangs up gives neither, and may have acted on it.
_RESET = {errno.ECONNRESET, errno.ECONNABORTED, errno.EPIPE, errno.ETIMEDOUT, errno.EHOSTUNREACH}


class BadSettings(httpx2.ConnectError):
    """The environment names a proxy or certificates that cannot be used."""


class Transport(httpx2.AsyncBaseTransport):
    """It holds nothing, so any thread may use one, and it needs no closing.

    Of a request's timeouts it keeps only ``connect``. The caller bounds the rest.
    """

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        if url.scheme not in ("http", "https"):
            raise httpx2.UnsupportedProtocol("The URL must start with http:// or https://")
        server = (url.scheme, url.netloc)
        pool = Pool.current()
        reuse = request.extensions.get("reuse", "once")
        line = None
        if reuse != "never":
            line = await pool.take(server)
        if line is not None:
            try:
                return await _send(request, line, pool, server)
            except httpx2.TransportError as error:
                await pool.forget(server)
                if reuse != "resend" or not _was_reset(error):
                    raise
        return await _send(request, _new_line(url), pool, server)


class Body(httpx2.AsyncByteStream):
    """A response's body, which holds its line until it is closed. It has no generator."""

    def __init__(self, line: Line, pool: Pool, server: Server, may_keep: bool) -> None:
        self._line: Line | None = line
        self._pool = pool
        self._server = server
        self._may_keep = may_keep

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
        if not (is_clean and self._may_keep and self._pool.keep(self._server, line)):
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


async def _send(request: httpx2.Request, line: Line, pool: Pool, server: Server) -> httpx2.Response:
    try:
        status, headers = await line.send(request)
    except BaseException:
        await line.aclose()
        raise
    # llama.cpp offers to keep the connection and then hangs up, perhaps on our next request.
    may_keep = not any(value == b"llama.cpp" for _, value in headers)
    return httpx2.Response(status, headers=headers, stream=Body(line, pool, server, may_keep))


def _new_line(url: httpx2.URL) -> Line:
    try:
        proxy = proxy_for(url)
        if proxy is not None:
            return ProxiedLine(proxy, _tls())
        return DirectLine(_tls() if url.scheme == "https" else None)
    except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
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


def _was_reset(error: BaseException) -> bool:
    return any(isinstance(each, OSError) and each.errno in _RESET for each in causes(error))
