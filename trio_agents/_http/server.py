"""A server that we call: its URL, the headers that are for it, and the limits on what it sends.

::

    async with server.open("POST", "/chat", json=question) as response:
        while events := await response.events():
            ...

Models, A2A and MCP all speak HTTP this way, so these rules are kept once:

- The server's headers and password go to its own origin, and no redirect leaves an origin.
- Whatever the network or the server does wrong is a `ProviderError`, with the keys blanked.
- However a block ends, its connection is then closed, or idle and clean.

What a user can do about a failure depends on what they called, so a subclass may change the words.
Events and lines come a list at a time, and not from a generator, which would need closing.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, ClassVar, Self, TypedDict, Unpack

import attrs
import httpx2
import trio

from trio_agents._convert import jsontext
from trio_agents._convert.jsontext import MAX_DEPTH, MAX_VALUES
from trio_agents._http.connection import Chunks
from trio_agents._http.exchange import Streamed, send
from trio_agents._http.pool import NO_DESCRIPTOR, Body, Reuse, causes, has_errno
from trio_agents._http.secrets import RequestLog, hide, secrets_of, shown_url
from trio_agents._http.sse import Event, EventSplitter, EventTooLarge
from trio_agents._nursery import open_nursery
from trio_agents._secrets import blank
from trio_agents._values.checks import seconds, whole_number
from trio_agents._values.errors import CompositionError, IncompleteResponse, ProviderError

_ERROR_SECONDS = 5.0
_LINGER_SECONDS = 0.25
_LEFTOVER_BYTES = 64 * 1024
_CHUNKS_BEFORE_WATCHDOG = 8  # its task costs about as much as their cancel scopes
_NO_BLOCK = contextlib.nullcontext()
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_NEVER_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)


@attrs.frozen(kw_only=True)
class Limits:
    """How long a model waits for its server, and how much it takes from it.

    Time spent waiting for a slow reader counts against no timeout. ``math.inf`` turns one off.

    A response's headers may take 100 KiB. One that repeats its ``Content-Length`` is refused,
    except with ``http_client=``, whose transport must honour httpx2's read timeout. Gemini spreads
    a very long reply over several responses: up to 32 are joined, and count as one request.
    """

    connect_timeout: float = 15.0
    """Seconds to connect, and again for the TLS handshake."""
    read_timeout: float = 600.0
    """Seconds with no response, or no more of its body. A keep-alive starts it again."""
    progress_timeout: float = 1800.0
    """Seconds with nothing but keep-alives, or other bytes that add nothing to the reply."""
    event_bytes: int = 32 * 2**20
    """The size of one event of the stream."""
    response_bytes: int = 256 * 2**20
    """The size of the whole stream."""
    json_depth: int = MAX_DEPTH
    """How deeply an event, or a call's arguments, may nest."""
    json_values: int = MAX_VALUES
    """How many keys and values an event, or a call's arguments, may hold."""

    def __attrs_post_init__(self) -> None:
        for name in ("connect_timeout", "read_timeout", "progress_timeout"):
            seconds(f"Limits({name}=)", getattr(self, name))
        for name in ("event_bytes", "response_bytes", "json_depth", "json_values"):
            whole_number(f"Limits({name}=)", getattr(self, name), least=1)


class RequestOptions(TypedDict, total=False):
    """Of one request."""

    headers: Mapping[str, str]
    """Besides the server's own, which they replace."""
    json: Any
    """The body, as JSON data."""
    body: bytes | Streamed | None
    reuse: Reuse
    """By default ``"once"``. Give ``"never"`` for a request that creates something."""
    any_status: bool
    """Whether a response that is not a 2xx is for the caller to read, and so is no error."""


class NoProgress(httpx2.ReadTimeout):
    """Nothing but keep-alives came within ``progress_timeout``."""


@attrs.frozen(eq=False, repr=False)
class Server:
    """It holds no connection, so it needs no closing, and any task or thread may use it."""

    url: httpx2.URL
    headers: Mapping[str, str]
    limits: Limits
    client: httpx2.AsyncClient | None = None
    """What sends the requests, in place of the library's own transport."""

    redirects: ClassVar[int] = 3

    def open(
        self, method: str, target: httpx2.URL | str = "", **options: Unpack[RequestOptions]
    ) -> contextlib.AbstractAsyncContextManager[Response]:
        """Make one attempt at a request, and give its response once that has begun.

        ``target`` is a path below the server's URL, or a whole URL. An error's ``was_sent`` is
        false if the request surely never reached the server.
        """
        url = self.at(target) if isinstance(target, str) else target
        return Response(self, url).opened(method, options)

    def at(self, path: str) -> httpx2.URL:
        """The URL of ``path`` below this one. Both keep their queries."""
        if not path:
            return self.url
        base, _, query = self.url.raw_path.decode().partition("?")
        if query:
            path += ("&" if "?" in path else "?") + query
        return self.url.copy_with(raw_path=(base.rstrip("/") + path).encode())

    def owns(self, url: httpx2.URL) -> bool:
        ours = self.url
        if url is ours:
            return True
        return (url.scheme, url.raw_host, url.port) == (ours.scheme, ours.raw_host, ours.port)

    # What a subclass may change.

    def sending(self) -> contextlib.AbstractContextManager[object]:
        """Around each send by ``client``, to put into words what that raises of its own."""
        return _NO_BLOCK

    def log(self, url: httpx2.URL, headers: Mapping[str, str]) -> RequestLog | None:
        return None

    @property
    def title(self) -> str:
        """How an error's message starts."""
        return f"The server at {shown_url(self.url)}"

    def error(
        self, what: str, kind: type[ProviderError] = ProviderError, **details: Any
    ) -> ProviderError:
        message = blank(f"{self.title} {what}", secrets_of(self.url, self.headers))
        return kind(message, **details)

    def broken(self, response: Response, error: httpx2.RequestError) -> ProviderError:
        """The error for a connection that failed or stalled."""
        if response.status:
            what = f"broke off its answer ({describe(error)})."
            return self.error(what, IncompleteResponse, retryable=True)
        place = "" if self.owns(response.url) else f" at {origin_of(response.url)}"
        what = f"could not be reached{place} ({describe(error)}). Check that it is running."
        return self.error(what, retryable=True)

    def refusal(self, response: Response, body: bytes) -> ProviderError:
        """The error for a response that is not what was asked for."""
        said = blank(body.decode(errors="replace"), response.secrets)[:300]
        what = f"answered HTTP {response.status} with {said!r}. {self.advice(response)}"
        return self.error(what, status=response.status)

    def advice(self, response: Response) -> str:
        """What to do about a `refusal`."""
        if response.status in (401, 403):
            return "Check headers=."
        return "Check the URL, and the server."

    def over_limit(self, name: str, limit: int) -> ProviderError:
        """The error for going past the one of ``limits`` that has this name."""
        if name.startswith("json"):
            return self.error(f"sent JSON whose {name.removeprefix('json_')} went past {limit:,}.")
        return self.error(
            f"sent more than {limit:,} bytes in one answer. "
            "If that is to be expected, raise max_message."
        )


class Response:
    """The response to one request.

    After a read has raised or been cancelled, it can only be closed.
    """

    headers = httpx2.Headers()
    """Replaced together with ``status``."""
    _body: Body | Chunks

    def __init__(self, server: Server, url: httpx2.URL) -> None:
        self.server = server
        self.url = url
        self.status = 0
        self.is_lost = False
        """Whether the connection has failed or stalled."""
        self.log: RequestLog | None = None
        self._request_headers: Mapping[str, str] = {}
        self._never_connected = False
        self._limits = server.limits
        self._silence = min(server.limits.read_timeout, server.limits.progress_timeout)
        self._progress_by = math.inf
        self._silent_at = math.inf
        self._line = bytearray()  # the one that has not ended yet

    @contextlib.asynccontextmanager
    async def opened(self, method: str, options: RequestOptions) -> AsyncIterator[Self]:
        """`request`, as a block that closes the response and makes its errors safe to show."""
        try:
            await self.request(method, options)
            yield self
        except ProviderError as error:
            if self._never_connected:
                error.was_sent = False
            self.make_safe(error)
            raise
        finally:
            await self.aclose()

    async def request(self, method: str, options: RequestOptions) -> None:
        """Return once the response has begun. However this ends, the caller must `aclose`."""
        server = self.server
        headers = dict(options.get("headers", {}))
        if server.owns(self.url):
            headers = {**server.headers, **headers}
        body = options.get("body")
        if "json" in options:
            body = jsontext.dumps(options["json"])
            headers = {"content-type": "application/json", **headers}
        self._request_headers = headers
        self.log = server.log(self.url, headers)
        if self.log is not None:
            self.log.request(method, body.length if isinstance(body, Streamed) else body)
        for left in reversed(range(server.redirects + 1)):
            raw = await self._send(method, headers, body, options.get("reuse", "once"))
            if not (server.redirects and raw.has_redirect_location):
                break
            await self.aclose()
            # Other statuses would drop the body, and a streamed one cannot be read again.
            is_same_request = method == "GET" or self.status >= 307
            self._follow(bool(left) and is_same_request and not isinstance(body, Streamed))
        if self.log is not None:
            self.log.response(self.status, self.headers)
        if self.status >= 300 and not options.get("any_status"):
            raise server.refusal(self, await self._drain(_ERROR_SECONDS))
        self.note_progress()

    async def _send(
        self, method: str, headers: dict[str, str], body: bytes | Streamed | None, reuse: Reuse
    ) -> httpx2.Response:
        server, url = self.server, self.url
        userinfo = server.url.userinfo if server.url.userinfo and server.owns(url) else b""
        if url.userinfo != userinfo:  # a copy is parsed again, which costs a tenth of a short run
            url = url.copy_with(userinfo=userinfo)
        self.status = 0
        try:
            with _NO_BLOCK if server.client is None else server.sending():
                raw = await send(
                    method,
                    url,
                    headers,
                    body,
                    client=server.client,
                    connect_timeout=self._limits.connect_timeout,
                    response_timeout=self._silence,
                    reuse=reuse,
                )
        except httpx2.RequestError as error:
            self._never_connected = isinstance(error, _NEVER_CONNECTED)
            raise self._broken(error) from error
        if server.client is not None:  # which may have added a cookie or a login
            self._request_headers = {**headers, **raw.request.headers}
        self.status = raw.status_code
        self.headers = raw.headers
        if raw.is_stream_consumed or "content-encoding" in raw.headers:
            self._body = Chunks(raw, raw.aiter_bytes())
        elif isinstance(raw.stream, Body):
            self._body = raw.stream
        else:
            self._body = Chunks(raw, raw.aiter_raw())
        return raw

    def _follow(self, is_allowed: bool) -> None:
        target = join_url(self.url, self.headers["location"])
        if target is None:
            raise self.server.error("redirects to what is not an http:// or https:// URL.")
        if not is_allowed or origin_of(target) != origin_of(self.url):
            place = blank(shown_url(target), self.secrets)
            raise self.server.error(f"redirects to {place:.200}. If that is right, connect to it.")
        self.url = target

    @property
    def is_stream(self) -> bool:
        """Whether it is a success, and says that it has `events`."""
        kind = self.headers.get("content-type", "").lower()
        return self.status < 300 and kind.startswith("text/event-stream")

    # Reading the body.

    async def read(self) -> bytes:
        """The rest of the body, up to ``response_bytes``."""
        body = bytearray()
        while chunk := await self._next_chunk():
            body += chunk
            if len(body) > self._limits.response_bytes:
                raise self.server.over_limit("response_bytes", self._limits.response_bytes)
        return bytes(body)

    async def json(self) -> Any:
        """The rest of the body as JSON data, or ``None`` if it is blank."""
        body = await self.read()
        return self.parse(body) if body.strip() else None

    def parse(self, text: bytes) -> Any:
        """The JSON data in the body, or in one of its events or lines."""
        depth = self._limits.json_depth
        # A list of embeddings has millions of values, but is text enough to cost little more.
        values = max(self._limits.json_values, len(text) // 8)
        try:
            return jsontext.loads(text, depth, values)
        except jsontext.TooMany:
            raise self.server.over_limit("json_values", values) from None
        except jsontext.TooDeep:
            raise self.server.over_limit("json_depth", depth) from None
        except ValueError:
            kind = self.headers.get("content-type", "no content-type")
            raise ProviderError(
                f"Expected JSON, and got {len(text):,} bytes of something else ({kind!r:.80})."
                " Check base_url, and any proxy on the way.",
                status=self.status,
            ) from None

    @functools.cached_property
    def splitter(self) -> EventSplitter:
        """What `events` reads with. It has the last id, and any event that was left unfinished."""
        return EventSplitter(self._limits.event_bytes)

    async def events(self) -> list[Event]:
        """The next events, each of up to ``event_bytes``, or none at the end."""
        try:
            while chunk := await self._next_chunk():
                if events := self.splitter.feed(chunk):
                    return events
        except EventTooLarge:
            raise self.server.over_limit("event_bytes", self._limits.event_bytes) from None
        return []

    async def lines(self) -> list[bytes]:
        """The next lines that are not blank, each of up to ``event_bytes``, or none at the end."""
        while True:
            chunk = await self._next_chunk()
            first, *others = (chunk or b"\n").split(b"\n")
            self._line += first
            if max(map(len, [self._line, *others])) > self._limits.event_bytes:
                raise self.server.over_limit("event_bytes", self._limits.event_bytes)
            lines = []
            if others:
                lines = [line for line in (bytes(self._line), *others[:-1]) if line.strip()]
                self._line = bytearray(others[-1])
            if lines or not chunk:
                return lines

    async def _next_chunk(self) -> bytes:
        """`receive`, for a reader to whom any chunk is progress."""
        self.note_progress()
        return await self.receive()

    def note_progress(self) -> None:
        """Start the progress timeout again."""
        self._progress_by = trio.current_time() + self._limits.progress_timeout

    async def receive(self) -> bytes:
        """More of the body, or nothing at its end."""
        # A cancel scope costs as much as decoding several tokens.
        with _NO_BLOCK if self._body.is_ready else trio.move_on_at(self._next_deadline()):
            try:
                return await self._body.receive()
            except httpx2.RequestError as error:
                raise self._broken(error) from error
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
        # A cancel scope around each wait would cost more than decoding the token that ends it. One
        # scope around them all would also count the time in between, when the stream waits for its
        # reader. So a task sleeps until the deadline that it last saw, which never moves back, and
        # then looks at how things stand.
        deadline = self._next_deadline()
        is_waiting = False
        between_waits = trio.lowlevel.ParkingLot()

        async def watchdog() -> None:
            while True:
                if trio.current_time() < deadline:
                    await trio.sleep_until(deadline)
                elif is_waiting:
                    raise self._stalled()
                else:
                    await between_waits.park()

        async with open_nursery() as nursery:
            nursery.start_soon(watchdog)
            while True:
                deadline = self._next_deadline()
                is_waiting = True
                if between_waits:
                    between_waits.unpark()
                try:
                    chunk = await self._body.receive()
                except httpx2.RequestError as error:
                    raise self._broken(error) from error
                is_waiting = False
                # A chunk that ties with its deadline is left whole, as `take` would be cancelled.
                if not chunk or self.is_lost or not await take(chunk):
                    break
            nursery.cancel_scope.cancel()

    def _next_deadline(self) -> float:
        self._silent_at = trio.current_time() + self._silence
        return min(self._silent_at, self._progress_by)

    # Ending.

    async def linger(self) -> None:
        """Read briefly on to the end of the body, so that the connection can be used again."""
        await self._drain(_LINGER_SECONDS)

    async def _drain(self, seconds: float) -> bytes:
        """Up to 64 KiB of the body: what comes in ``seconds``, and before any failure."""
        if self._body.is_spent:
            return b""
        body = bytearray()
        with trio.move_on_after(seconds), contextlib.suppress(httpx2.RequestError):
            while not self._body.is_spent and len(body) <= _LEFTOVER_BYTES:
                body += await self._body.receive()
        return bytes(body[:_LEFTOVER_BYTES])

    async def aclose(self) -> None:
        """Close, even under cancellation. This is bounded, and never raises."""
        if self.status:
            await self._body.aclose()

    @property
    def secrets(self) -> list[str]:
        return secrets_of(self.server.url, self._request_headers)

    def make_safe(self, error: ProviderError) -> None:
        """Take this request's keys out of ``error``, and note it in the log."""
        hide(error, self.secrets)
        if self.log is not None:
            self.log.failure(error)

    def _stalled(self) -> ProviderError:
        if self._silent_at <= self._progress_by:
            return self._broken(httpx2.ReadTimeout(""))
        return self._broken(NoProgress(""))

    def _broken(self, error: httpx2.RequestError) -> ProviderError:
        self.is_lost = True
        if has_errno(error, NO_DESCRIPTOR):
            return ProviderError(
                f"No connection could be opened to {self.url.netloc.decode()}: this process has "
                "too many open files. Raise its limit (ulimit -n), or make fewer requests at once.",
                retryable=True,
            )
        return self.server.broken(self, error)


def describe(error: BaseException) -> str:
    """What went wrong at the bottom, since httpx2's own messages are often empty."""
    for cause in causes(error):
        if isinstance(cause, OSError) and cause.errno:
            return str(cause)
    return str(error).rstrip(".") or "the connection broke"


def parse_url(text: object) -> httpx2.URL | None:
    """``text`` as an ``http`` or ``https`` URL, if it is one."""
    if not isinstance(text, str):
        return None
    try:
        url = httpx2.URL(text)
    except (httpx2.InvalidURL, UnicodeError):
        return None
    if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 1 << 16:
        return url
    return None


def join_url(base: httpx2.URL, reference: str) -> httpx2.URL | None:
    """Where a link on the page ``base`` leads, if that is to an ``http`` or ``https`` URL."""
    try:
        return parse_url(str(base.join(reference)))
    except (httpx2.InvalidURL, ValueError):
        return None


def origin_of(url: httpx2.URL) -> str:
    """Its scheme, host and port. Headers given for one origin are sent to no other."""
    return f"{url.scheme}://{url.netloc.decode()}"


def is_header(text: object) -> bool:
    return isinstance(text, str) and bool(re.fullmatch(r"(?!\s)[\t -~]*(?<!\s)", text))


def checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """``headers``, with their names in lower case."""
    if not isinstance(headers, Mapping | None):
        raise CompositionError(f"headers= takes a dict; got a {type(headers).__name__}.")
    for name, value in (headers or {}).items():
        # Here, since httpx2's error would quote the value.
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name) and is_header(value)):
            raise CompositionError(
                f"The header {name!r} must be one line of ASCII text, with no space at either end."
            )
    return {name.lower(): value for name, value in (headers or {}).items()}
