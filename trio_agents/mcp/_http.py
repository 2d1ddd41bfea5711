"""A server at a URL, by Streamable HTTP: each message is a POST, and a request's has the answer.

Older versions of the protocol start with a handshake, which may give us a session. A server that
restarts forgets it and refuses the next request without running it, so we greet it again and send
that request once more. Nothing else is ever repeated.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncGenerator, Iterator, Mapping
from http.cookiejar import CookieJar

import httpx2
import trio
from mcp import types

from trio_agents import AgentError, CompositionError, IncompleteResponse, ProviderError
from trio_agents._http.exchange import TRANSPORT
from trio_agents._http.server import Limits, Response, Server, checked_headers, is_header, parse_url
from trio_agents._http.sse import EventSplitter
from trio_agents._nursery import open_nursery
from trio_agents._secrets import blank
from trio_agents.mcp._link import McpLink, encode

_HEADERS = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
_CONNECT_SECONDS = 30.0
_SESSION = "mcp-session-id"
_VERSION = "mcp-protocol-version"
_NOTICE_SECONDS = 30.0
_SHORTEST_DELAY = 0.01
_LONGEST_DELAY = 30.0
_INITIALIZED = types.JSONRPCNotification(jsonrpc="2.0", method="notifications/initialized")
# The protocol says 404 for a forgotten session. Servers use these too, and for other faults.
_AMBIGUOUS_STATUSES = (400, 401, 403, 410, 422)

Answer = types.JSONRPCResponse | types.JSONRPCError


class _SessionLost(ProviderError):
    """The server refused a request without running it, so it may be sent again."""


class _LoginFailed(ProviderError):
    """The user's ``auth=`` raised."""


class _McpEndpoint(Server):
    @property
    def title(self) -> str:
        return f"The MCP server at {self.url.netloc.decode()}"  # the rest of a URL may hold a key

    def advice(self, response: Response) -> str:
        if response.status in (401, 403):
            return "Check headers= or auth=."
        return super().advice(response)

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (self.client and self.client.auth) or isinstance(error, httpx2.RequestError):
                raise
            what = f"could not be logged in to ({type(error).__name__}: {error!s:.500})."
            raise self.error(f"{what} Check auth=.", _LoginFailed) from error

    def call(
        self, method: str, headers: Mapping[str, str], message: types.JSONRPCMessage | None = None
    ) -> contextlib.AbstractAsyncContextManager[Response]:
        body = None if message is None else encode(message)
        return self.open(method, headers=headers, body=body, any_status=True)


class _Login(httpx2.Auth):
    """Tells the SDK's OAuth providers what they expect its own transport to tell them."""

    def __init__(self, auth: httpx2.Auth, url: str, *, may_prompt: bool) -> None:
        self._auth = auth
        self._extensions = {
            "mcp.server_url": url,  # without which BrowserAuth sends no token
            "mcp.message_kind": "request" if may_prompt else "background",
            "mcp.no_interactive_login": not may_prompt,
        }

    def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        request.extensions.update(self._extensions)
        return self._auth.async_auth_flow(request)


class HttpLink(McpLink):
    def __init__(
        self,
        url: str,
        headers: Mapping[str, str] | None,
        auth: httpx2.Auth | None,
        max_message: int,
    ) -> None:
        parsed = parse_url(url)
        if parsed is None:
            raise CompositionError(
                "A string given to connect() must be an http:// or https:// URL. "
                'Give a command as a list, such as ["python", "server.py"].'
            )
        if not isinstance(auth, httpx2.Auth | None):
            raise CompositionError(
                f"auth= takes an httpx2.Auth, such as mcp.client.oauth.BrowserAuth(...); got a "
                f"{type(auth).__name__}. Give a fixed token in headers=."
            )
        fields = _HEADERS | checked_headers(headers)
        super().__init__(f"at {parsed.netloc.decode()}")
        limits = Limits(
            connect_timeout=_CONNECT_SECONDS,
            read_timeout=math.inf,
            progress_timeout=math.inf,
            event_bytes=max_message,
            response_bytes=max_message,
        )
        cookies = CookieJar()  # a load balancer may route by them

        def endpoint(*, may_prompt: bool) -> _McpEndpoint:
            login = auth and _Login(auth, url, may_prompt=may_prompt)
            # On the library's transport a client holds no connection, and so needs no closing.
            client = httpx2.AsyncClient(
                transport=TRANSPORT, cookies=cookies, auth=login, trust_env=False
            )
            return _McpEndpoint(parsed, fields, limits, client)

        self._server = endpoint(may_prompt=True)
        # A notice, which nobody waits for, never asks a person to log in.
        self._notices = endpoint(may_prompt=False)
        self._session: dict[str, str] = {}
        """The headers that the handshake settled."""
        self._greeting: types.JSONRPCRequest | None = None
        self._failed_login: _LoginFailed | None = None
        self._renewing = trio.Lock()
        self._in_flight: dict[object, trio.CancelScope] = {}

    async def _carry(self, task_status: trio.TaskStatus[None]) -> None:
        task_status.started()
        async with open_nursery() as nursery:
            async for item in self._outgoing:
                headers = getattr(item.metadata, "headers", None) or {}
                match item.message:
                    case types.JSONRPCRequest(id=id):
                        self._in_flight[id] = trio.CancelScope()
                        nursery.start_soon(self._ask, item.message, headers)
                    case types.JSONRPCNotification(method="notifications/cancelled", params=params):
                        if scope := self._in_flight.get((params or {}).get("requestId")):
                            scope.cancel()
                        if self._greeting:  # with no handshake, hanging up is the notice
                            nursery.start_soon(self._tell, item.message)
                    case message:
                        await self._tell(message)
            for scope in self._in_flight.values():
                scope.cancel()
        if _SESSION in self._session:
            with contextlib.suppress(ProviderError):
                async with self._notices.call("DELETE", self._session):
                    pass

    async def _tell(self, message: types.JSONRPCMessage) -> None:
        with trio.move_on_after(_NOTICE_SECONDS), contextlib.suppress(ProviderError):
            async with self._notices.call("POST", self._session, message):
                pass

    async def _ask(self, request: types.JSONRPCRequest, headers: Mapping[str, str]) -> None:
        with self._in_flight[request.id]:
            try:
                answer = await self._in_session(request, headers)
            except ProviderError as failure:
                # The SDK raises this in the caller's task, where `data` is taken out again.
                ours = AgentError(str(failure))
                ours.__cause__ = failure.__cause__
                error = types.ErrorData(code=types.CONNECTION_CLOSED, message="none", data=ours)
                answer = types.JSONRPCError(jsonrpc="2.0", id=request.id, error=error)
            answer.id = request.id  # an error may come with none
            await self._deliver(answer)
        del self._in_flight[request.id]

    async def _in_session(
        self, request: types.JSONRPCRequest, headers: Mapping[str, str]
    ) -> Answer:
        if request.method == "initialize":
            return await self._initialize(request)
        session = self._session
        try:
            return (await self._exchange(request, {**headers, **session}))[0]
        except _LoginFailed as failure:
            self._failed_login = failure
            raise
        except _SessionLost:
            async with self._renewing:
                if self._session is session and self._greeting:
                    await self._renew(self._greeting)
            return (await self._exchange(request, {**headers, **self._session}))[0]

    async def _initialize(self, request: types.JSONRPCRequest) -> Answer:
        if self._failed_login:
            # The SDK takes any failure of its probe for an old server. Do not ask a person twice.
            raise self._failed_login
        answer, received = await self._exchange(request, {})
        if isinstance(answer, types.JSONRPCResponse):
            self._session = self._settled(answer, received)
            self._greeting = request
        return answer

    async def _renew(self, greeting: types.JSONRPCRequest) -> None:
        answer, received = await self._exchange(greeting, {})
        if isinstance(answer, types.JSONRPCError):
            raise self._server.error(
                f"lost our session, and refused another: {answer.error.message:.200}"
            )
        session = self._settled(answer, received)
        async with self._server.call("POST", session, _INITIALIZED):
            self._session = session  # only now, so that no call uses it half made

    async def _exchange(
        self, request: types.JSONRPCRequest, headers: Mapping[str, str]
    ) -> tuple[Answer, httpx2.Headers]:
        async with self._server.call("POST", headers, request) as response:
            if _SESSION in headers and await self._is_forgotten(request, headers, response.status):
                what = f"has lost our session twice (HTTP {response.status}). Connect again."
                raise self._server.error(what, _SessionLost)
            answer = await self._read_answer(response)
        if answer is None:
            answer = await self._resume(response.splitter, _session_in(response.headers))
        return answer, response.headers

    async def _is_forgotten(
        self, request: types.JSONRPCRequest, headers: Mapping[str, str], status: int
    ) -> bool:
        """Whether ``status`` refuses the session rather than the request."""
        if status not in _AMBIGUOUS_STATUSES:
            return status == 404
        # No two servers word it alike, but nothing can be wrong with a ping except its session.
        ping = types.JSONRPCRequest(jsonrpc="2.0", id=f"ping-{request.id}", method="ping")
        session = {name: headers[name] for name in (_SESSION, _VERSION)}
        async with self._notices.call("POST", session, ping) as response:
            return response.status == status

    async def _resume(self, events: EventSplitter, session: Mapping[str, str]) -> Answer:
        """A server that numbers its events may hang up, and have us come back for the rest."""
        asked_after = ""
        delay = 1.0
        while True:
            last = (events.last_id or b"").decode(errors="replace")
            if last in ("", asked_after) or not all(map(is_header, [last, *session.values()])):
                raise self._server.error(
                    "closed the connection before it answered. The call may have run."
                )
            if events.retry is not None:
                delay = min(max(events.retry, _SHORTEST_DELAY), _LONGEST_DELAY)
            await trio.sleep(delay)
            asked_after = last
            headers = {**self._session, **session, "last-event-id": last}
            async with self._server.call("GET", headers) as response:
                answer = await self._read_answer(response)
            if answer is not None:
                return answer
            events = response.splitter

    async def _read_answer(self, response: Response) -> Answer | None:
        if response.is_stream:
            return await self._read_events(response)
        body = await response.read()
        message = self._decode(body)
        # The protocol gives some of its errors a 400 or 404. Any other status is not the model's.
        if isinstance(message, Answer) and response.status in (200, 400, 404):
            return message
        raise self._server.refusal(response, body)

    async def _read_events(self, response: Response) -> Answer | None:
        with contextlib.suppress(IncompleteResponse):  # which is the same as an early end
            while events := await response.events():
                for name, data in events:
                    if name not in (b"", b"message"):
                        continue
                    message = self._decode(data)
                    if message is None:
                        said = blank(data.decode(errors="replace"), response.secrets)
                        raise self._server.error(f"sent an invalid message: {said[:200]!r}.")
                    if isinstance(message, Answer):
                        await response.linger()
                        return message
                    await self._deliver(message)
        return None

    def _settled(self, answer: types.JSONRPCResponse, received: httpx2.Headers) -> dict[str, str]:
        session = _session_in(received) | {_VERSION: str(answer.result.get("protocolVersion"))}
        if not all(map(is_header, session.values())):
            raise self._server.error(
                "gave a session id or a protocol version that is not plain ASCII."
            )
        return session


def _session_in(received: httpx2.Headers) -> dict[str, str]:
    return {_SESSION: received[_SESSION]} if _SESSION in received else {}
