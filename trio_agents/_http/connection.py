"""One connection to one server, which we call a *line*.

Nearly every line is a `TcpLine`: `wire`, over Trio's own TLS, over `Tcp`. One through a SOCKS proxy
is httpx2's instead.
"""

from __future__ import annotations

import base64
import contextlib
import inspect
import math
import socket
import ssl
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable
from typing import Any, Protocol

import httpx2
import trio

from trio_agents._http.wire import ResponseParser, encode_head
from trio_agents._nursery import open_nursery

if sys.platform != "win32":
    import resource

CLOSE_SECONDS = 1.0
_LEFTOVER_BYTES = 2**20
_WRITE_BYTES = 256 * 1024
_READ_BYTES = 64 * 1024
_BUFFERED_BYTES = 32 * 1024
"""A body that the two systems' buffers take whole, even if the server reads none of it."""
_USER_TIMEOUT: int | None = getattr(socket, "TCP_USER_TIMEOUT", None)


class Line(Protocol):
    """One connection to one server, which carries one request at a time."""

    async def send(self, request: httpx2.Request) -> tuple[int, list[tuple[bytes, bytes]]]:
        """Send ``request``, and return the status and the headers of its response."""

    def receive(self) -> Awaitable[bytes]:
        """More of the body, or nothing at its end."""

    @property
    def is_ready(self) -> bool:
        """Whether `receive` is known not to wait."""

    @property
    def is_spent(self) -> bool:
        """Whether the whole body has been received."""

    async def end_response(self) -> bool:
        """Let go of the response, even under cancellation, and say if another can follow."""

    def is_dead(self) -> bool:
        """Whether the server has closed it while it was idle."""

    async def aclose(self) -> None:
        """Close, even under cancellation. This is bounded, and never raises."""


def _can_be_spared(descriptor: int) -> bool:
    """Whether an idle line may keep this descriptor.

    The system hands out the lowest number that is free. So if idle lines keep only numbers from the
    lower half, the upper half is always left for work, however many threads have a pool.
    """
    if sys.platform == "win32":
        return True
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit == resource.RLIM_INFINITY or descriptor < limit // 2


class Tcp(trio.abc.Stream):
    """To go under `trio.SSLStream`, or by itself. It differs from `trio.SocketStream` thus:

    - It notes a failed write, and does not raise it. A server may answer before it has the whole
      request, and then hang up or stop reading. That answer is still there to read, but an
      ``SSLStream`` that has seen a write fail, or be cancelled, refuses to.
    - It waits before it reads. Between tokens a socket is nearly always empty, and trying it first
      costs a system call and an exception.
    - A write that need not wait lets no other task run, since ``SSLStream`` has just done that.
    """

    def __init__(self, stream: trio.SocketStream) -> None:
        self.write_error: OSError | None = None
        self.descriptor = stream.socket.detach()
        self._socket = socket.socket(fileno=self.descriptor)
        self._socket.setblocking(False)
        self._writing: trio.CancelScope | None = None

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        rest = memoryview(data)
        while rest and self.write_error is None:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:
                with trio.CancelScope() as self._writing:
                    await self.wait_send_all_might_not_block()
            except OSError as error:
                self.write_error = OSError(*error.args)  # a copy, with no traceback to this frame

    def stop_writing(self) -> None:
        """Drop whatever is being sent, and whatever is sent later."""
        self.write_error = self.write_error or BrokenPipeError("The server has answered already")
        if self._writing is not None:
            self._writing.cancel()

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.wait_writable(self._socket)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            try:
                return self._socket.recv(max_bytes or _READ_BYTES)
            except BlockingIOError:
                continue
            except OSError as error:
                raise trio.BrokenResourceError from error

    def is_readable(self) -> bool:
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def expect_acknowledgement(self, seconds: float) -> None:
        """Where the system can, fail once sent data has gone unacknowledged for ``seconds``."""
        if _USER_TIMEOUT is not None:
            milliseconds = int(seconds * 1000) if seconds < 2**21 else 0
            self._socket.setsockopt(socket.IPPROTO_TCP, _USER_TIMEOUT, milliseconds)

    def close(self) -> None:
        if self._socket.fileno() != -1:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()


class TcpLine:
    """Carries one request at a time, and connects for the first. See `Line`."""

    _tcp: Tcp
    _stream: trio.abc.Stream
    _parser: ResponseParser

    def __init__(self, tls: ssl.SSLContext | None, proxy: httpx2.Proxy | None) -> None:
        self._tls = tls
        self._proxy = proxy
        self._is_connected = False

    async def send(self, request: httpx2.Request) -> tuple[int, list[tuple[bytes, bytes]]]:
        """Send ``request``, and return the status and the headers of its response."""
        connect_timeout = request.extensions.get("timeout", {}).get("connect")
        if connect_timeout is None:
            connect_timeout = math.inf
        url = request.url
        target, headers = url.raw_path, request.headers.raw
        if self._proxy is not None and url.scheme == "http":  # the proxy reads the request itself
            target = b"http://" + url.netloc + target
            headers += _login_to(self._proxy)
        head = encode_head(request.method, target, headers)
        if self._is_connected:
            # A NAT that has forgotten an idle connection may drop its packets without a word. The
            # kernel would send them again for a quarter of an hour.
            self._tcp.expect_acknowledgement(connect_timeout)
        else:
            await self._connect(url, connect_timeout)
        self._parser = parser = ResponseParser(request.method)
        try:
            await self._write(head, request)
            await self._read_head()
        except BaseException as error:
            parser.close()
            is_unanswered = isinstance(error, httpx2.RemoteProtocolError | httpx2.ReadError)
            if is_unanswered and self._tcp.write_error is not None:
                raise httpx2.WriteError(str(self._tcp.write_error)) from self._tcp.write_error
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
    def is_ready(self) -> bool:
        return self._parser.is_ready

    @property
    def is_spent(self) -> bool:
        return self._parser.is_spent

    async def end_response(self) -> bool:
        self._parser.close()
        is_clean = self._parser.keeps_alive and self._tcp.write_error is None
        return is_clean and _can_be_spared(self._tcp.descriptor)

    def is_dead(self) -> bool:
        # Between responses a server has nothing to say, other than that it is leaving.
        return self._tcp.is_readable()

    async def aclose(self) -> None:
        """Close at once. HTTP marks its own ends, so TLS needs no goodbye."""
        if self._is_connected:
            self._tcp.close()

    async def _connect(self, url: httpx2.URL, timeout: float) -> None:
        nearest = url if self._proxy is None else self._proxy.url
        try:
            with trio.fail_after(timeout):
                self._stream = self._tcp = Tcp(await trio.open_tcp_stream(*_address(nearest)))
                self._is_connected = True
            with trio.fail_after(timeout):
                if nearest.scheme == "https":
                    await self._start_tls(nearest)
                if self._proxy is not None and url.scheme == "https":
                    await self._open_tunnel(self._proxy, url)
                    await self._start_tls(url)
        except trio.TooSlowError:
            raise httpx2.ConnectTimeout("") from None
        except (OSError, UnicodeError, trio.BrokenResourceError) as error:
            raise httpx2.ConnectError(str(error.__cause__ or error)) from error
        except BaseExceptionGroup as group:
            # Trio connects in a nursery of its own, which wraps a Ctrl-C that lands there.
            if group.subgroup(KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise

    async def _start_tls(self, url: httpx2.URL) -> None:
        assert self._tls is not None
        host, _ = _address(url)
        stream = trio.SSLStream(
            self._stream, self._tls, server_hostname=host, https_compatible=True
        )
        self._stream = stream
        await stream.do_handshake()

    async def _open_tunnel(self, proxy: httpx2.Proxy, url: httpx2.URL) -> None:
        target = url.netloc if url.port else url.netloc + b":443"
        head = encode_head("CONNECT", target, [(b"host", target), *_login_to(proxy)])
        self._parser = ResponseParser("HEAD")  # whose answer has no body either
        try:
            await self._write_some(head)
            await self._read_head()
        except httpx2.TransportError as error:
            raise httpx2.ProxyError(f"The proxy opened no tunnel ({error})") from error
        finally:
            self._parser.close()
        if self._parser.status >= 300:
            raise httpx2.ProxyError(f"The proxy answered HTTP {self._parser.status}")

    async def _write(self, head: bytes, request: httpx2.Request) -> None:
        body: AsyncIterable[bytes] | bytes
        if isinstance(request.stream, httpx2.ByteStream):
            [body] = request.stream
            if len(body) <= _BUFFERED_BYTES:
                await self._write_some(head + body)
                return
        elif "content-length" in request.headers:
            assert isinstance(request.stream, AsyncIterable)
            body = request.stream
        else:
            raise httpx2.LocalProtocolError("A streamed body needs a content-length")
        await self._write_some(head)
        async with open_nursery() as nursery:
            nursery.start_soon(self._watch_for_answer)
            if isinstance(body, bytes):
                await self._write_all(body)
            else:
                async for piece in body:
                    await self._write_all(piece)
                    if self._tcp.write_error is not None:
                        break
            nursery.cancel_scope.cancel()

    async def _watch_for_answer(self) -> None:
        """A server that has made up its mind may stop reading, so that a write would never end."""
        await self._read_head()
        size = 0
        # A success that has only begun may still be waiting for the rest of the request.
        while self._parser.status < 300 and not self._parser.is_complete:
            self._parser.check()
            if size > _LEFTOVER_BYTES:
                return
            size += await self._read()
        self._tcp.stop_writing()

    async def _read_head(self) -> None:
        while not self._parser.status:
            self._parser.check()
            await self._read()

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
        if self._stream is self._tcp:
            await trio.lowlevel.cancel_shielded_checkpoint()

    async def _read(self) -> int:
        try:
            data = await self._stream.receive_some(_READ_BYTES)
        except trio.BrokenResourceError as error:
            raise httpx2.ReadError(str(error.__cause__)) from error
        self._parser.feed(data)
        return len(data)


class SocksLine:
    """One connection through a SOCKS proxy, on httpx2's own transport. See `Line`."""

    is_ready = False
    _body: Chunks
    _descriptor: int

    def __init__(self, proxy: httpx2.Proxy, tls: ssl.SSLContext) -> None:
        limits = httpx2.Limits(keepalive_expiry=None)  # our own pool ends it
        self._transport = httpx2.AsyncHTTPTransport(verify=tls, proxy=proxy, limits=limits)

    async def send(self, request: httpx2.Request) -> tuple[int, list[tuple[bytes, bytes]]]:
        response = await self._transport.handle_async_request(request)
        self._body = Chunks(response, response.aiter_raw())
        self._descriptor = response.extensions["network_stream"].get_extra_info("socket").fileno()
        return response.status_code, response.headers.raw

    def receive(self) -> Awaitable[bytes]:
        return self._body.receive()

    @property
    def is_spent(self) -> bool:
        return self._body.is_spent

    async def end_response(self) -> bool:
        await self._body.aclose()
        return self._body.is_spent and _can_be_spared(self._descriptor)

    def is_dead(self) -> bool:
        return False  # httpx2 looks for itself, and connects again

    async def aclose(self) -> None:
        await _close(self._transport)


class Chunks:
    """The body of a response of httpx2's own, as it comes through ``chunks``.

    httpx2 passes a body up through several async generators, and closing the top one does not close
    those below it. An exception that comes up from the bottom does unwind them all.
    """

    is_ready = False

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
        """Give up on the response, and leave no generator for the collector."""
        if self.is_spent and self._response.is_closed:
            return
        await _close(self._response)
        chunks = self._chunks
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
        await _close(chunks)


async def _close(resource: Any) -> None:
    """Close it, even under cancellation. This is bounded, and never raises."""
    with trio.move_on_after(CLOSE_SECONDS, shield=True), contextlib.suppress(Exception):
        await resource.aclose()


def _login_to(proxy: httpx2.Proxy) -> list[tuple[bytes, bytes]]:
    if proxy.raw_auth is None:
        return []
    return [(b"proxy-authorization", b"Basic " + base64.b64encode(b":".join(proxy.raw_auth)))]


def _address(url: httpx2.URL) -> tuple[str, int]:
    host = url.raw_host.decode().replace("%25", "%")  # which starts an IPv6 zone
    return host, url.port or (443 if url.scheme == "https" else 80)
