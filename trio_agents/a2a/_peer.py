"""A remote agent's address: finding it from its card, and calling its methods.

The card is the other side's word, and may name any server. So the user's headers go with a request
only if it is for the origin that the user named, and no redirect leaves an origin.
"""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, TypeVar

import attrs
import httpx2
import trio

from trio_agents import IncompleteResponse, ProviderError
from trio_agents._convert import jsontext
from trio_agents._http.secrets import shown_url
from trio_agents._http.server import Limits, Response, Server, join_url, origin_of
from trio_agents._secrets import blank
from trio_agents.a2a import _wire as wire
from trio_agents.models._shared.failures import may_pass

T = TypeVar("T")

_CARD_SECONDS = 30.0
_CARD_LIMITS = Limits(response_bytes=1 << 20)
_NO_TIMEOUTS = Limits(read_timeout=math.inf, progress_timeout=math.inf)
_HEADERS = {"accept": "application/json", wire.VERSION_HEADER: wire.VERSION}
_TOO_LATE = (wire.Code.TASK_NOT_FOUND, wire.Code.TASK_NOT_CANCELABLE)
_MAYBE_FORGOTTEN = (wire.Code.TASK_NOT_FOUND, wire.Code.INVALID_PARAMS)
_IF_FORGOTTEN = "\nIf it has lost an earlier conversation, pass continuation.portable()."


class Origin(Server):
    """What the user gave: a URL, and the headers that are for its origin alone."""

    @property
    def address(self) -> str:
        """The URL without its keys, and the same whether or not it names the card."""
        return shown_url(self.url).removesuffix(wire.CARD_PATH).rstrip("/")

    @property
    def title(self) -> str:
        return f"The agent at {self.address}"

    def refusal(self, response: Response, body: bytes) -> ProviderError:
        error = super().refusal(response, body)
        error.retryable = may_pass(response.status)
        return error

    def advice(self, response: Response) -> str:
        if response.status in (401, 403) and not self.owns(response.url):
            return f"Its card leads to {origin_of(response.url)}. To send headers, connect to that."
        return super().advice(response)

    def over_limit(self, name: str, limit: int) -> ProviderError:
        if self.limits is _CARD_LIMITS:
            return self.error(f"has a card of more than {limit:,} bytes.")
        return super().over_limit(name, limit)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Around whatever takes an answer apart, which may have any shape."""
        try:
            yield
        except ValueError as error:
            raise self.error(f"sent what is not A2A {wire.VERSION}: {error!s:.300}") from None


@attrs.frozen(eq=False, repr=False)
class Peer:
    origin: Origin
    card: wire.Card
    _url: httpx2.URL
    _tenant: str | None

    @property
    def streams(self) -> bool:
        return bool(self.card.capabilities and self.card.capabilities.streaming)

    async def call(self, method: str, params: dict[str, Any], kind: type[T]) -> T:
        async with self.open(method, params, stream=False) as results:
            result = await results.next(kind)
        if result is None:
            raise self.origin.error(f"did not answer {method}.", IncompleteResponse, retryable=True)
        return result

    @contextlib.asynccontextmanager
    async def open(
        self, method: str, params: dict[str, Any], *, stream: bool
    ) -> AsyncIterator[Results]:
        if self._tenant:
            params = params | {"tenant": self._tenant}
        body = wire.write({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        headers = _HEADERS | {"content-type": "application/json"}
        if stream:
            headers |= {"accept": "text/event-stream", wire.TIED_HEADER: "1"}
        async with self.origin.open("POST", self._url, headers=headers, body=body) as response:
            yield Results(self.origin, method, response)


class Results:
    """The results in one response: one for each event of a stream, or else the only one."""

    def __init__(self, origin: Origin, method: str, response: Response) -> None:
        self.response = response
        self._method = method
        self._origin = origin
        self._ready: deque[bytes] = deque()
        self._has_ended = False

    async def next(self, kind: type[T]) -> T | None:
        """The next result, or ``None`` at the end. An error that the agent sent is raised."""
        with self._origin.reading():
            while not self._ready:
                if self._has_ended:
                    return None
                await self._receive()
            return wire.read(self._unwrap(self._ready.popleft()), kind)

    async def _receive(self) -> None:
        if not self.response.is_stream:
            self._ready.append(await self.response.read())
            self._has_ended = True
        elif events := await self.response.events():
            self._ready.extend(data for _, data in events)
        else:
            self._has_ended = True
            for _, data in self.response.splitter.finish():
                with contextlib.suppress(ValueError):  # it was cut
                    jsontext.loads(data)
                    self._ready.append(data)

    def _unwrap(self, data: bytes) -> object:
        match jsontext.loads(data):
            case {"error": {"code": code}} if self._method == "CancelTask" and code in _TOO_LATE:
                return {}  # it has ended by itself, which is all that we wanted
            case {"error": {"code": int(code)} as error}:
                said = blank(str(error.get("message")), self.response.secrets)
                what = f"refused the request, with the code {code}: {said:.2000}"
                if code in _MAYBE_FORGOTTEN:
                    what += _IF_FORGOTTEN
                raise self._origin.error(what, retryable=code == wire.Code.INTERNAL_ERROR)
            case {"result": result}:
                return result
        raise ValueError("a response has neither a result nor an error")


async def find(url: httpx2.URL, headers: Mapping[str, str], max_message: int) -> Peer:
    """Read the agent's card, and choose where to call it."""
    limits = attrs.evolve(_NO_TIMEOUTS, event_bytes=max_message, response_bytes=max_message)
    origin = Origin(url, headers, limits)
    with trio.move_on_after(_CARD_SECONDS):
        return _choose(origin, await _read_card(origin))
    raise origin.error(f"did not give its card within {_CARD_SECONDS:g} s.", retryable=True)


async def _read_card(origin: Origin) -> wire.Card:
    server = attrs.evolve(origin, limits=_CARD_LIMITS)
    for url in _card_urls(origin.url):
        try:
            async with server.open("GET", url, headers=_HEADERS) as response:
                with origin.reading():
                    return wire.read(jsontext.loads(await response.read()), wire.Card)
        except ProviderError as error:
            if error.status != 404:
                raise
    raise origin.error(f"has no card at {wire.CARD_PATH}. Check the URL.", status=404)


def _card_urls(url: httpx2.URL) -> list[httpx2.URL]:
    """A server with several agents has a card under each. One with one may have it at the root."""
    path = url.raw_path.decode().partition("?")[0].rstrip("/")
    if path.endswith(".json"):
        return [url]
    paths = dict.fromkeys([path + wire.CARD_PATH, wire.CARD_PATH])
    return [url.copy_with(path=each) for each in paths]


def _choose(origin: Origin, card: wire.Card) -> Peer:
    usable = []
    for interface in card.supported_interfaces or []:
        url = join_url(origin.url, interface.url)
        is_ours = interface.protocol_binding.upper() == wire.BINDING
        if url is not None and is_ours and wire.is_our_version(interface.protocol_version):
            usable.append((url, interface.tenant))
    if not usable:
        raise origin.error(
            f"does not offer A2A {wire.VERSION} over JSON-RPC in its card. "
            "Version 0.3, gRPC and HTTP+JSON are not supported."
        )
    url, tenant = min(usable, key=lambda each: not origin.owns(each[0]))
    if origin.url.scheme == "https" and url.scheme != "https":
        raise origin.error(
            f"has a card that leads to {origin_of(url)}, which is not encrypted. "
            "Have its owner put the public address in the card."
        )
    return Peer(origin, card, url, tenant)
