"""The one place that moves a model's bytes: `Post` for a streamed reply, `call` for all else.

Both raise only `ProviderError` for what the network or the server does, with the keys blanked.
"""

from __future__ import annotations

import codecs
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Self, TypedDict, Unpack

import attrs
import httpx2
import trio

from trio_agents._convert import jsontext
from trio_agents._data.errors import CompositionError, IncompleteResponse, ProviderError
from trio_agents._data.requests import Delta
from trio_agents._http.exchange import Response, Streamed, describe, send
from trio_agents._http.log import Log
from trio_agents._http.secrets import hide, secrets_of
from trio_agents._http.sse import EventSplitter, EventTooLarge
from trio_agents._http.transport import BadSettings, Reuse
from trio_agents.models._shared import failures
from trio_agents.models._shared.decoder import Decoder
from trio_agents.models._shared.limits import Limits

logger = logging.getLogger("trio_agents.models")

_ERROR_SECONDS = 5.0
_LINGER_SECONDS = 0.25
_EVENTS_PER_CHECKPOINT = 64
_EVENTS_PER_LOOK = 8
_BLANK = b" \t\r\n" + codecs.BOM_UTF8
_JSON_STARTS = (b"{", b"[")
_JSON = {"content-type": "application/json"}
_STREAM_HEADERS = {"accept": "text/event-stream"} | _JSON
_USED_ON_ASYNCIO = ("no running event loop", "Event loop is closed")
_NEVER_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)


class Download:
    """One request, and then its response. Iterating over it gives the body's chunks."""

    _response: Response

    def __init__(self, url: httpx2.URL, limits: Limits) -> None:
        self.status = 0
        self.headers = httpx2.Headers()
        self.never_connected = False
        self.log: Log | None = None
        self._url = url
        self._limits = limits
        self._silence = min(limits.read_timeout, limits.progress_timeout)

    async def start(
        self,
        method: str,
        headers: Mapping[str, str],
        body: bytes | Streamed | None,
        client: httpx2.AsyncClient | None,
        reuse: Reuse,
    ) -> None:
        """Return once a 2xx response has begun. However this ends, the caller must `aclose`."""
        if logger.isEnabledFor(logging.DEBUG):
            self.log = Log(logger, self._url, headers)
            self.log.request(method, body.length if isinstance(body, Streamed) else body)
        try:
            self._response = await send(
                method,
                self._url,
                headers,
                body,
                client=client,
                connect_timeout=self._limits.connect_timeout,
                read_timeout=self._silence,
                reuse=reuse,
            )
        except BadSettings as error:
            raise failures.unsent(
                f"Could not set up a connection ({error}). Check HTTPS_PROXY, ALL_PROXY, "
                "SSL_CERT_FILE and their like."
            ) from None
        except RuntimeError as error:
            if client is None or not any(symptom in str(error) for symptom in _USED_ON_ASYNCIO):
                raise
            raise CompositionError(
                "The http_client= has been used on asyncio, but flows run on Trio. Give the model "
                "a new httpx2.AsyncClient that nothing else uses."
            ) from error
        except httpx2.RequestError as error:
            self.never_connected = isinstance(error, _NEVER_CONNECTED)
            raise self._translate(error) from error
        self.status = self._response.status
        self.headers = self._response.headers
        if self.log is not None:
            self.log.response(self.status, self.headers)
        if not 200 <= self.status < 300:
            said = await self._response.drain(_ERROR_SECONDS)
            raise failures.from_response(self.status, self.headers, said)

    async def receive(self, deadline: float | None = None) -> bytes:
        """More of the body, or nothing at its end. Progress must come by ``deadline``."""
        limit = self._limits.progress_timeout
        if deadline is None:
            deadline = trio.current_time() + limit
        try:
            return await self._response.receive(deadline)
        except trio.TooSlowError:
            raise self.lost(
                f"nothing but keep-alives came for {limit:g} s", "Raise Limits(progress_timeout=)"
            ) from None
        except httpx2.RequestError as error:
            raise self._translate(error) from error

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        chunk = await self.receive()
        if not chunk:
            raise StopAsyncIteration
        return chunk

    async def read(self) -> bytes:
        """The rest of the body, up to ``Limits.response_bytes``."""
        body = bytearray()
        async for chunk in self:
            body += chunk
            if len(body) > self._limits.response_bytes:
                raise _too_long(self._limits)
        return bytes(body)

    async def linger(self) -> None:
        """Read briefly on to the end of the body, so that the connection can be used again."""
        await self._response.drain(_LINGER_SECONDS)

    async def aclose(self) -> None:
        if self.status:
            await self._response.aclose()

    def failed(self, error: ProviderError, headers: Mapping[str, str]) -> None:
        """Make ``error`` safe to show, for a request that was sent with ``headers``."""
        hide(error, secrets_of(self._url, headers))
        if self.log is not None:
            self.log.failure(error)

    def lost(self, cause: str, advice: str) -> ProviderError:
        """The error for a connection that failed or stalled."""
        server = self._url.netloc.decode()
        if self.status:
            return IncompleteResponse(
                f"The stream from {server} ended before the reply was complete: {cause}. {advice}.",
                retryable=True,
            )
        is_untrusted = "CERTIFICATE_VERIFY_FAILED" in cause
        if is_untrusted:
            advice = "Set SSL_CERT_FILE to trust a private authority"
        return ProviderError(
            f"No response from {server}: {cause}. {advice}.", retryable=not is_untrusted
        )

    def _translate(self, error: httpx2.RequestError) -> ProviderError:
        if isinstance(error, httpx2.ReadTimeout):
            name = "read" if self._silence == self._limits.read_timeout else "progress"
            cause = f"nothing came for {self._silence:g} s"
            return self.lost(cause, f"Raise Limits({name}_timeout=)")
        if isinstance(error, httpx2.ConnectTimeout):
            cause = f"no connection after {self._limits.connect_timeout:g} s"
            return self.lost(cause, "Check base_url, or raise Limits(connect_timeout=)")
        if self.status:
            return self.lost(describe(error), "Try again")
        return self.lost(describe(error), "Check base_url, and that the server is up")


class CallOptions(TypedDict, total=False):
    limits: Limits
    client: httpx2.AsyncClient | None
    """The model's ``http_client``."""
    json: Any
    """The body, as JSON data."""
    body: bytes | Streamed
    once: bool
    """True for a request that must not be repeated, such as one that creates something."""


@attrs.frozen(eq=False, repr=False)
class Answer:
    """A whole 2xx response."""

    status: int
    headers: httpx2.Headers
    body: bytes
    _limits: Limits

    def json(self) -> Any:
        """The body as JSON data, or `ProviderError`."""
        depth = self._limits.json_depth
        # A list of embeddings has millions of values, but is text enough to cost little more.
        values = max(self._limits.json_values, len(self.body) // 8)
        try:
            return jsontext.loads(self.body, depth, values)
        except jsontext.TooMany:
            raise failures.over_limit("JSON of over {:,} values", "json_values", values) from None
        except jsontext.TooDeep:
            raise failures.over_limit(
                "JSON more than {} levels deep", "json_depth", depth
            ) from None
        except ValueError:
            kind = self.headers.get("content-type", "no content-type")
            raise ProviderError(
                f"Expected JSON, and got {len(self.body):,} bytes of something else ({kind!r:.80})."
                " Check base_url, and any proxy on the way.",
                status=self.status,
            ) from None


async def call(
    method: str, url: httpx2.URL, headers: Mapping[str, str], **options: Unpack[CallOptions]
) -> Answer:
    """`open_call`, with the whole body read."""
    async with open_call(method, url, headers, **options) as download:
        body = await download.read()
    return Answer(download.status, download.headers, body, options.get("limits", Limits()))


@contextlib.asynccontextmanager
async def open_call(
    method: str, url: httpx2.URL, headers: Mapping[str, str], **options: Unpack[CallOptions]
) -> AsyncIterator[Download]:
    """Make one attempt at a plain request, and yield its response if that is a 2xx.

    An error's ``_sent`` is false if the request surely never reached the server. However the
    block ends, its connection is then closed, or idle and clean.
    """
    body = options.get("body")
    if "json" in options:
        body = jsontext.dumps(options["json"])
        headers = {**_JSON, **headers}
    reuse: Reuse = "never" if options.get("once") else "resend"
    download = Download(url, options.get("limits", Limits()))
    try:
        await download.start(method, headers, body, options.get("client"), reuse)
        yield download
    except ProviderError as error:
        if download.never_connected:
            error._sent = False
        download.failed(error, headers)
        raise
    finally:
        await download.aclose()


class Post:
    """One POST, whose events go through ``decoder`` and on to ``emit``."""

    def __init__(
        self,
        url: httpx2.URL,
        limits: Limits,
        decoder: Decoder,
        emit: Callable[[Delta], Awaitable[None]],
    ) -> None:
        self._url = url
        self._limits = limits
        self._decoder = decoder
        self._emit = emit
        self._download = Download(url, limits)

    @property
    def headers(self) -> httpx2.Headers | None:
        """Those of the response, once there is one."""
        return self._download.headers if self._download.status else None

    @trio.lowlevel.enable_ki_protection
    async def run(
        self, headers: dict[str, str], body: bytes, client: httpx2.AsyncClient | None
    ) -> None:
        """Return once the decoder has its proof of completion, or raise `ProviderError`."""
        try:
            await self._download.start("POST", _STREAM_HEADERS | headers, body, client, "resend")
            await self._read_events()
        except EventTooLarge:
            limit = self._limits.event_bytes
            raise failures.over_limit(
                "an event of more than {:,} bytes", "event_bytes", limit
            ) from None
        except ProviderError as error:
            self._download.failed(error, headers)
            raise
        finally:
            await self._download.aclose()

    @trio.lowlevel.disable_ki_protection
    async def _read_events(self) -> None:
        download = self._download
        decoder = self._decoder
        deltas = decoder.deltas
        emit = self._emit
        splitter = EventSplitter(self._limits.event_bytes)
        size = count = 0
        deadline = trio.current_time() + self._limits.progress_timeout
        chunk = await self._read_start(deadline)
        if chunk.startswith(_JSON_STARTS) and decoder.feed_whole(chunk):
            return
        while chunk:
            size += len(chunk)
            if size > self._limits.response_bytes:
                raise _too_long(self._limits)
            progressed = False
            for _, data in splitter.feed(chunk):
                progressed |= decoder.feed(data)
                for delta in deltas:
                    await emit(delta)
                deltas.clear()
                count += 1
                if not count % _EVENTS_PER_CHECKPOINT:
                    await trio.lowlevel.checkpoint()  # one read can hold hundreds of events
                elif not count % _EVENTS_PER_LOOK:
                    await trio.lowlevel.checkpoint_if_cancelled()
                if decoder.ended:
                    await download.linger()
                    return
            if progressed:  # set after emitting, so that a slow reader does not count
                deadline = trio.current_time() + self._limits.progress_timeout
            try:
                chunk = await download.receive(deadline)
            except ProviderError:
                if decoder.stop is None:
                    raise
                return  # only the usage, at most, was still to come
        for _, data in splitter.finish():
            decoder.feed(data, last=True)
        stray = bytes(splitter.stray)
        if decoder.stop is None and stray and (not count or b'"error"' in stray):
            raise failures.from_response(download.status, download.headers, stray)
        if decoder.stop is None:
            raise download.lost("the server closed it", "Try again")

    async def _read_start(self, deadline: float) -> bytes:
        """The first chunk that is not blank. If it starts JSON and not events, the whole body."""
        size = 0
        start = b""
        while not start:
            chunk = await self._download.receive(deadline)
            if not chunk:
                return b""
            size += len(chunk)
            if size > self._limits.response_bytes:
                raise _too_long(self._limits)
            start = chunk.lstrip(_BLANK)
        if start.startswith(_JSON_STARTS):  # some servers ignore the request to stream
            start = await self._read_whole(start, deadline)
        if self._download.log is not None:
            self._download.log.reply(start)
        return start

    async def _read_whole(self, start: bytes, deadline: float) -> bytes:
        body = bytearray()
        chunk = start
        while chunk:
            body += chunk
            if len(body) > self._limits.response_bytes:
                raise _too_long(self._limits)
            if len(body) > self._limits.event_bytes:
                raise EventTooLarge
            chunk = await self._download.receive(deadline)
        return bytes(body)


def _too_long(limits: Limits) -> ProviderError:
    return failures.over_limit("more than {:,} bytes", "response_bytes", limits.response_bytes)
