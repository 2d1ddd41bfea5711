"""One connection straight to a server: `wire`, over Trio's own TLS, over `tcp`."""

from __future__ import annotations

import math
import ssl
from collections.abc import AsyncIterable

import httpx2
import trio

from trio_agents._http.tcp import Tcp
from trio_agents._http.wire import ResponseParser, encode_head

_WRITE_BYTES = 256 * 1024
_READ_BYTES = 64 * 1024


class DirectLine:
    """Carries one request at a time, and connects for the first. See `pool.Line`."""

    _tcp: Tcp
    _stream: trio.abc.Stream
    _parser: ResponseParser

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self._tls = tls
        self._is_connected = False

    async def send(self, request: httpx2.Request) -> tuple[int, list[tuple[bytes, bytes]]]:
        """Send ``request``, and return the status and the headers of its response."""
        connect_timeout = request.extensions.get("timeout", {}).get("connect")
        if connect_timeout is None:
            connect_timeout = math.inf
        head = encode_head(request.method, request.url.raw_path, request.headers.raw)
        if self._is_connected:
            # A NAT that has forgotten an idle connection may drop its packets without a word. The
            # kernel would send them again for a quarter of an hour.
            self._tcp.expect_acknowledgement(connect_timeout)
        else:
            await self._connect(request.url, connect_timeout)
        self._parser = parser = ResponseParser(request.method)
        try:
            await self._write(head, request)
            while not parser.status:
                parser.check()
                await self._read()
        except (httpx2.RemoteProtocolError, httpx2.ReadError):
            parser.close()
            if self._tcp.write_error is None:
                raise
            raise httpx2.WriteError(str(self._tcp.write_error)) from self._tcp.write_error
        except BaseException:
            parser.close()
            raise
        return parser.status, parser.headers

    async def receive(self) -> bytes:
        """More of the body, or nothing at its end."""
        parser = self._parser
        while True:
            body = parser.take()
            if body or parser.is_complete:
                return body
            await self._read()

    @property
    def is_spent(self) -> bool:
        return self._parser.is_spent

    async def end_response(self) -> bool:
        self._parser.close()
        return self._parser.keeps_alive and self._tcp.write_error is None

    def is_dead(self) -> bool:
        # Between responses a server has nothing to say, other than that it is leaving.
        return self._tcp.is_readable()

    async def aclose(self) -> None:
        """Close at once. HTTP marks its own ends, so TLS needs no goodbye."""
        if self._is_connected:
            self._tcp.close()

    async def _connect(self, url: httpx2.URL, timeout: float) -> None:
        host = url.raw_host.decode().replace("%25", "%")  # which starts an IPv6 zone
        port = url.port or (80 if self._tls is None else 443)
        try:
            with trio.fail_after(timeout):
                self._stream = self._tcp = Tcp(await trio.open_tcp_stream(host, port))
                self._is_connected = True
            if self._tls is not None:
                self._stream = trio.SSLStream(
                    self._tcp, self._tls, server_hostname=host, https_compatible=True
                )
                with trio.fail_after(timeout):
                    await self._stream.do_handshake()
        except trio.TooSlowError:
            raise httpx2.ConnectTimeout("") from None
        except (OSError, UnicodeError, trio.BrokenResourceError) as error:
            raise httpx2.ConnectError(str(error.__cause__ or error)) from error

    async def _write(self, head: bytes, request: httpx2.Request) -> None:
        body = request.stream
        if isinstance(body, httpx2.ByteStream):
            [content] = body
            if len(content) <= _WRITE_BYTES:
                await self._write_some(head + content)
            else:
                await self._write_some(head)
                await self._write_all(content)
            return
        assert isinstance(body, AsyncIterable)
        if "content-length" not in request.headers:
            raise httpx2.LocalProtocolError("A streamed body needs a content-length")
        await self._write_some(head)
        async for piece in body:
            await self._write_all(piece)
            if self._tcp.write_error is not None:
                break

    async def _write_all(self, data: bytes) -> None:
        # In slices, or TLS would hold a second copy of it all.
        view = memoryview(data)
        for start in range(0, len(view), _WRITE_BYTES):
            if self._tcp.write_error is None:
                await self._write_some(view[start : start + _WRITE_BYTES])

    async def _write_some(self, data: bytes | memoryview) -> None:
        try:
            await self._stream.send_all(data)
        except trio.BrokenResourceError as error:
            raise httpx2.WriteError(str(error.__cause__ or error)) from error

    async def _read(self) -> None:
        try:
            self._parser.feed(await self._stream.receive_some(_READ_BYTES))
        except trio.BrokenResourceError as error:
            raise httpx2.ReadError(str(error.__cause__)) from error
