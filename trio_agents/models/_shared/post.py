"""A model's provider as a `Server`, and the POST that asks it for a stream of events."""

from __future__ import annotations

import codecs
import contextlib
import logging
from collections.abc import Iterator, Mapping

import httpx2
import trio

from trio_agents._http.pool import BadSettings
from trio_agents._http.secrets import RequestLog
from trio_agents._http.server import NoProgress, RequestOptions, Response, Server, describe
from trio_agents._http.sse import EventSplitter, EventTooLarge
from trio_agents._values.errors import CompositionError, IncompleteResponse, ProviderError
from trio_agents._values.requests import Emit
from trio_agents.models._shared import failures
from trio_agents.models._shared.decoder import Decoder

logger = logging.getLogger("trio_agents.models")

_USED_ON_ASYNCIO = ("no running event loop", "Event loop is closed")
_EVENTS_PER_CHECKPOINT = 64
_EVENTS_PER_LOOK = 8
_BLANK = b" \t\r\n" + codecs.BOM_UTF8
_JSON_STARTS = (b"{", b"[")
_STREAM_HEADERS = {"accept": "text/event-stream", "content-type": "application/json"}


class Provider(Server):
    """Its failures are in the words of a model's options."""

    redirects = 0

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not any(sign in str(error) for sign in _USED_ON_ASYNCIO):
                raise
            raise CompositionError(
                "The http_client= has been used on asyncio, but flows run on Trio. Give the model "
                "a new httpx2.AsyncClient that nothing else uses."
            ) from error

    def log(self, url: httpx2.URL, headers: Mapping[str, str]) -> RequestLog | None:
        return RequestLog(logger, url, headers) if logger.isEnabledFor(logging.DEBUG) else None

    def broken(self, response: Response, error: httpx2.RequestError) -> ProviderError:
        limits = self.limits
        cause, advice = describe(error), "Check base_url, and that the server is up"
        if isinstance(error, BadSettings):
            return failures.unsent(
                f"Could not set up a connection ({error}). Check HTTPS_PROXY, ALL_PROXY, "
                "SSL_CERT_FILE and their like."
            )
        if isinstance(error, NoProgress):
            cause = f"nothing but keep-alives came for {limits.progress_timeout:g} s"
            advice = "Raise Limits(progress_timeout=)"
        elif isinstance(error, httpx2.ReadTimeout):
            name = "read" if limits.read_timeout <= limits.progress_timeout else "progress"
            cause = f"nothing came for {min(limits.read_timeout, limits.progress_timeout):g} s"
            advice = f"Raise Limits({name}_timeout=)"
        elif isinstance(error, httpx2.ConnectTimeout):
            cause = f"no connection after {limits.connect_timeout:g} s"
            advice = "Check base_url, or raise Limits(connect_timeout=)"
        elif isinstance(error, httpx2.ProxyError):
            advice = "Check HTTPS_PROXY and ALL_PROXY"
        elif response.status:
            advice = "Try again"
        return _lost(response, cause, advice)

    def refusal(self, response: Response, body: bytes) -> ProviderError:
        return failures.from_response(response.status, response.headers, body)

    def over_limit(self, name: str, limit: int) -> ProviderError:
        return failures.over_limit(name, limit)


def _lost(response: Response, cause: str, advice: str) -> ProviderError:
    server = response.url.netloc.decode()
    if response.status:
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


class Post:
    """One POST, whose events go through ``decoder`` and on to ``emit``."""

    def __init__(self, server: Provider, url: httpx2.URL, decoder: Decoder, emit: Emit) -> None:
        self._limits = server.limits
        self._decoder = decoder
        self._emit = emit
        self.response = Response(server, url)
        self._splitter = EventSplitter(server.limits.event_bytes)
        self._size = 0
        self._count = 0

    @trio.lowlevel.enable_ki_protection
    async def run(self, body: bytes) -> None:
        """Return once the decoder has its proof of completion, or raise `ProviderError`."""
        headers = {**_STREAM_HEADERS, **self.response.server.headers}
        options = RequestOptions(headers=headers, body=body, reuse="resend")
        try:
            await self.response.request("POST", options)
            await self._read_events()
        except EventTooLarge:
            raise failures.over_limit("event_bytes", self._limits.event_bytes) from None
        except ProviderError as error:
            self.response.make_safe(error)
            raise
        finally:
            await self.response.aclose()

    @trio.lowlevel.disable_ki_protection
    async def _read_events(self) -> None:
        response = self.response
        decoder = self._decoder
        chunk = await self._read_start()
        if chunk.startswith(_JSON_STARTS) and decoder.feed_whole(chunk):
            return
        try:
            if chunk and await self._take(chunk):
                await response.pour(self._take)
        except ProviderError:
            if decoder.stop is None or not response.is_lost:
                raise
            return  # only the usage, at most, was still to come
        if decoder.ended:
            await response.linger()
            return
        for _, data in self._splitter.finish():
            decoder.feed(data, last=True)
        stray = bytes(self._splitter.stray)
        if decoder.stop is None and stray and (not self._count or b'"error"' in stray):
            raise failures.from_response(response.status, response.headers, stray)
        if decoder.stop is None:
            raise _lost(response, "the server closed it", "Try again")

    async def _take(self, chunk: bytes) -> bool:
        """Emit what ``chunk`` adds, and say whether more is to come."""
        decoder = self._decoder
        deltas = decoder.deltas
        self._size = self._bounded(self._size + len(chunk))
        progressed = False
        for _, data in self._splitter.feed(chunk):
            progressed |= decoder.feed(data)
            for delta in deltas:
                decoder.has_emitted = True
                await self._emit(delta)
            deltas.clear()
            self._count += 1
            if not self._count % _EVENTS_PER_CHECKPOINT:
                await trio.lowlevel.checkpoint()  # one read can hold hundreds of events
            elif not self._count % _EVENTS_PER_LOOK:
                await trio.lowlevel.checkpoint_if_cancelled()
            if decoder.ended:
                return False
        if progressed:  # after emitting, so that a slow reader does not count
            self.response.note_progress()
        return True

    def _bounded(self, size: int) -> int:
        if size > self._limits.response_bytes:
            raise failures.over_limit("response_bytes", self._limits.response_bytes)
        return size

    async def _read_start(self) -> bytes:
        """The first chunk that is not blank. If it starts JSON and not events, the whole body."""
        size = 0
        start = bytearray()
        while chunk := await self.response.receive():
            size = self._bounded(size + len(chunk))
            start += chunk if start else chunk.lstrip(_BLANK)
            if start and not start.startswith(_JSON_STARTS):
                break
            if len(start) > self._limits.event_bytes:  # some servers ignore the request to stream
                raise EventTooLarge
        if self.response.log is not None:
            self.response.log.reply(start)
        return bytes(start)
