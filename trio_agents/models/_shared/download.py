"""A provider's response as bytes, within `Limits`: `call` for a plain one, `Download` for any.

They raise only `ProviderError` for what the network or the server does, with the keys blanked.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Self, TypedDict, Unpack

import attrs
import httpx2
import trio

from trio_agents._convert import jsontext
from trio_agents._data.errors import CompositionError, IncompleteResponse, ProviderError
from trio_agents._http.exchange import Response, Streamed, describe, send
from trio_agents._http.log import Log
from trio_agents._http.secrets import hide, secrets_of
from trio_agents._http.transport import BadSettings, Reuse
from trio_agents._http.watchdog import Watchdog
from trio_agents._nursery import open_nursery
from trio_agents.models._shared import failures
from trio_agents.models._shared.limits import Limits

logger = logging.getLogger("trio_agents.models")

_ERROR_SECONDS = 5.0
_LINGER_SECONDS = 0.25
_CHUNKS_BEFORE_WATCHDOG = 8  # its task costs about as much as their cancel scopes
_USED_ON_ASYNCIO = ("no running event loop", "Event loop is closed")
_NEVER_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)


class Download:
    """One request, and then its response. Iterating over it gives the body's chunks."""

    headers: httpx2.Headers
    """Set together with ``status``."""
    _response: Response

    def __init__(self, url: httpx2.URL, limits: Limits) -> None:
        self.status = 0
        self.never_connected = False
        self.is_lost = False
        """Whether the connection has failed or stalled."""
        self.log: Log | None = None
        self._url = url
        self._limits = limits
        self._silence = min(limits.read_timeout, limits.progress_timeout)
        self._progress_by = math.inf
        self._silent_at = math.inf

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
                response_timeout=self._silence,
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
        self.note_progress()

    def note_progress(self) -> None:
        """Start the progress timeout again."""
        self._progress_by = trio.current_time() + self._limits.progress_timeout

    async def receive(self) -> bytes:
        """More of the body, or nothing at its end."""
        with trio.move_on_at(self._next_deadline()):
            try:
                return await self._response.receive()
            except httpx2.RequestError as error:
                raise self._translate(error) from error
        raise self._stalled()

    async def pour(self, take: Callable[[bytes], Awaitable[bool]]) -> None:
        """Give each chunk to ``take``, until that returns false or the body ends.

        For a long stream this costs less than `receive`. No time in ``take`` counts as silence.
        """
        for _ in range(_CHUNKS_BEFORE_WATCHDOG):
            chunk = await self.receive()
            if not chunk or not await take(chunk):
                return
        await self._pour_under_watchdog(take)

    async def _pour_under_watchdog(self, take: Callable[[bytes], Awaitable[bool]]) -> None:
        watchdog = Watchdog(self._next_deadline())

        async def keep_time() -> None:
            await watchdog.wait_until_late()
            raise self._stalled()

        async with open_nursery() as nursery:
            nursery.start_soon(keep_time)
            while True:
                watchdog.begin_wait(self._next_deadline())
                try:
                    chunk = await self._response.receive()
                except httpx2.RequestError as error:
                    raise self._translate(error) from error
                watchdog.end_wait()
                # A chunk that ties with its deadline is left whole, as `take` would be cancelled.
                if not chunk or self.is_lost or not await take(chunk):
                    break
            nursery.cancel_scope.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        self.note_progress()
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
                raise too_long(self._limits)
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
        self.is_lost = True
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

    def _next_deadline(self) -> float:
        self._silent_at = trio.current_time() + self._silence
        return min(self._silent_at, self._progress_by)

    def _stalled(self) -> ProviderError:
        if self._silent_at <= self._progress_by:
            return self._translate(httpx2.ReadTimeout(""))
        cause = f"nothing but keep-alives came for {self._limits.progress_timeout:g} s"
        return self.lost(cause, "Raise Limits(progress_timeout=)")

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
        headers = {"content-type": "application/json", **headers}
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


def too_long(limits: Limits) -> ProviderError:
    return failures.over_limit("more than {:,} bytes", "response_bytes", limits.response_bytes)
