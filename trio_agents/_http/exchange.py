"""Sending one request, by the library's own transport or by the application's client.

Failures are httpx2's own errors, which all derive from `httpx2.RequestError`. `server` puts them
into words.
"""

from __future__ import annotations

import base64
import math
import re
from collections.abc import AsyncIterable, Mapping
from typing import Any, Self

import attrs
import httpx2
import trio

from trio_agents._http.pool import Pool, Reuse, Transport
from trio_agents._http.secrets import SENDING

TRANSPORT = Transport()
"""For a client that adds cookies or ``auth=`` to the library's own connections."""

_HEADERS = {"user-agent": "trio-agents", "accept-encoding": "identity"}
_IPV6_ZONE = re.compile(r"%[^]]*(?=])")


@attrs.frozen(eq=False, repr=False, slots=False)
class Streamed:
    """A request's body that is never whole in memory.

    The caller closes ``pieces``. Whatever reading them raises comes out as it is.
    """

    pieces: AsyncIterable[bytes]
    length: int


async def send(
    method: str,
    url: httpx2.URL,
    headers: Mapping[str, str],
    body: bytes | Streamed | None = None,
    *,
    client: httpx2.AsyncClient | None = None,
    connect_timeout: float = 15.0,
    response_timeout: float = math.inf,
    reuse: Reuse = "once",
) -> httpx2.Response:
    """Send a request, and return once its response has begun. The caller must close that.

    ``response_timeout`` bounds the wait for the response, counted from the last piece of a
    `Streamed` body that was sent. Past it, `httpx2.ReadTimeout` is raised.
    """
    fields = _HEADERS | {name.lower(): value for name, value in headers.items()}
    if url.userinfo:
        login = f"{url.username}:{url.password}".encode()
        fields["authorization"] = f"Basic {base64.b64encode(login).decode()}"
        url = url.copy_with(userinfo=b"")
    waiting = trio.move_on_after(response_timeout)
    content: bytes | _CheckedBody | None
    if isinstance(body, Streamed):
        fields["content-length"] = str(body.length)
        content = _CheckedBody(body, waiting, response_timeout)
        reuse = "never"  # it could not be read again
    else:
        content = body
    extensions = {"timeout": {"connect": connect_timeout, "read": None}, "reuse": reuse}
    try:
        with waiting:
            if client is None:
                request = _build(method, url, fields, content, extensions)
                return await TRANSPORT.handle_async_request(request)
            request = client.build_request(
                method, url, headers=fields, content=content, extensions=extensions
            )
            if isinstance(content, _CheckedBody):
                request.stream = content  # httpx2 has put a generator around it
            return await _send_by(client, request)
    except _BodyFailed as failed:
        failure = failed.args[0]
    except OSError as error:  # httpx2 lets some through, such as those of TLS
        raise httpx2.ReadError(str(error)) from error
    else:
        await Pool.current().forget((url.scheme, url.netloc))  # they may be as dead as this one
        failure = httpx2.ReadTimeout("")
    try:
        raise failure
    finally:
        del failure  # or it and this frame would keep each other alive


def _build(
    method: str,
    url: httpx2.URL,
    fields: dict[str, str],
    content: bytes | _CheckedBody | None,
    extensions: dict[str, Any],
) -> httpx2.Request:
    """The request that ``content=`` would make, without httpx2's passes over the headers."""
    framing = {"host": _IPV6_ZONE.sub("", url.netloc.decode())}
    stream: httpx2.AsyncByteStream
    if isinstance(content, _CheckedBody):
        stream = content
    else:
        stream = httpx2.ByteStream(content or b"")
        if content or method in ("POST", "PUT", "PATCH"):
            framing["content-length"] = str(len(content or b""))
    return httpx2.Request(
        method, url, headers=framing | fields, stream=stream, extensions=extensions
    )


async def _send_by(client: httpx2.AsyncClient, request: httpx2.Request) -> httpx2.Response:
    sending = trio.CancelScope()

    async def guard_handshake(step: str, info: object) -> None:
        # Cancelled between these steps, httpx2 keeps the socket and its slot until the client is
        # closed, and the client is not ours to close. Nothing there waits for I/O.
        sending.shield = step.endswith(("connect_tcp.complete", "start_tls.complete"))

    request.extensions["trace"] = guard_handshake
    token = SENDING.set(True)
    try:
        with sending:
            response = await client.send(request, stream=True, follow_redirects=False)
    finally:
        SENDING.reset(token)
    return response


class _BodyFailed(Exception):
    """Carries an error from a `Streamed` body past code that would take it for the network's."""


class _CheckedBody(httpx2.AsyncByteStream):
    """Checks a `Streamed` body's length, and stops the clock while that body is being read."""

    def __init__(self, body: Streamed, waiting: trio.CancelScope, timeout: float) -> None:
        self._pieces = aiter(body.pieces)
        self._left = body.length
        self._waiting = waiting
        self._timeout = timeout

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        self._waiting.deadline = math.inf
        try:
            piece = await anext(self._pieces, None)
        except Exception as error:
            raise _BodyFailed(error) from None
        self._waiting.deadline = trio.current_time() + self._timeout
        self._left -= len(piece or b"")
        if self._left < 0 or (piece is None and self._left):
            raise _BodyFailed(ValueError("The body changed its size while it was being sent."))
        if piece is None:
            raise StopAsyncIteration
        return piece
