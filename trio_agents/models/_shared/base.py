"""What the four models share: their options, their keys, and one attempt at a request."""

from __future__ import annotations

import abc
import contextlib
import copy
import hashlib
import itertools
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from types import NoneType
from typing import Any, ClassVar, cast

import attrs
import httpx2
import trio

from trio_agents._http.secrets import secrets_of, shown_url
from trio_agents._http.server import Limits, RequestOptions, checked_headers
from trio_agents._values.checks import refuse_under_override, seconds, whole_number
from trio_agents._values.continuation import Continuation, check_provider
from trio_agents._values.errors import (
    AgentError,
    CompositionError,
    ContinuationError,
    ProviderError,
)
from trio_agents._values.files import File
from trio_agents._values.messages import Text, UserMessage
from trio_agents._values.requests import (
    MAX_RETRY_AFTER,
    CaughtCall,
    Delta,
    Emit,
    Reply,
    Request,
    Settings,
    origin,
    retry_delay,
)
from trio_agents.models._shared import encoding, failures, vendors
from trio_agents.models._shared.decoder import Decoder
from trio_agents.models._shared.families import Family, family_of
from trio_agents.models._shared.post import Post, Provider
from trio_agents.models._shared.schemas import Schema, Way, in_words
from trio_agents.models._shared.shapes import JSON, WRONG_SHAPE, without
from trio_agents.models._shared.think_tags import ThinkTags
from trio_agents.models._shared.vendors import Endpoint, Key, KeySource

_KEY_HEADERS = {"authorization", "api-key", "x-api-key", "x-goog-api-key"}
_MAX_REFUSED = 1024
_FEWEST_TOKENS = 16  # that OpenAI lets a reply be limited to
# Where looking a model up proves both the key and the name. Other servers let anyone look.
_LOOKS_UP = (None, "openai", "anthropic", "gemini", "groq", "mistral", "ollama")


@attrs.frozen(repr=False)
class HTTPModel(abc.ABC):
    name: str
    """The model's name at the provider."""
    base_url: str | None = attrs.field(default=None, kw_only=True)
    """Where the API is, written as for the vendor's own SDK."""
    _api_key: KeySource = attrs.field(default=None, kw_only=True)
    _provider: str | None = attrs.field(default=None, kw_only=True)
    http_client: httpx2.AsyncClient | None = attrs.field(default=None, kw_only=True)
    """The application's own client, which the application closes."""
    retries: int = attrs.field(default=2, kw_only=True)
    """How often an agent repeats a request that failed before its first output."""
    max_retry_after: float = attrs.field(default=MAX_RETRY_AFTER, kw_only=True)
    """The longest ``Retry-After``, in seconds, that an agent waits for."""
    _headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, hash=False)
    limits: Limits = attrs.field(default=Limits(), kw_only=True)
    """Timeouts and sizes."""
    _endpoint: Endpoint = attrs.field(init=False, eq=False)
    _url: httpx2.URL = attrs.field(init=False, eq=False)
    # What the server has turned down, and requests therefore do without. See `_culprit`.
    _refused: set[str] = attrs.field(init=False, eq=False, factory=set)

    _VENDOR: ClassVar[str]
    _DECODER: ClassVar[type[Decoder]]

    def __attrs_post_init__(self) -> None:
        cls = type(self).__name__
        if not isinstance(self.name, str) or not self.name.strip():
            raise CompositionError(f"{cls}() needs the model's name as a string, first.")
        whole_number(f"{cls}(retries=)", self.retries, least=0)
        seconds(f"{cls}(max_retry_after=)", self.max_retry_after)
        for option, value, kind, wanted in [
            ("api_key", self._api_key, (str, NoneType, Callable), "a string or an async function"),
            ("provider", self._provider, str | None, "a string"),
            ("http_client", self.http_client, httpx2.AsyncClient | None, "an httpx2.AsyncClient"),
            ("headers", self._headers, Mapping, "a dict"),
            ("limits", self.limits, Limits, "a Limits"),
        ]:
            if not isinstance(value, cast(type, kind)):
                found = type(value).__name__
                raise CompositionError(f"{cls}({option}=) takes {wanted}; got {found}.")
        checked_headers(self._headers)
        endpoint = vendors.locate(
            vendors.VENDORS[self._VENDOR], self.name, self.base_url, self._provider
        )
        object.__setattr__(self, "_endpoint", endpoint)
        object.__setattr__(self, "_url", self._provider_with({}).at(self._path()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, provider={self.provider!r})"

    @property
    def provider(self) -> str:
        """The stamp on its continuations."""
        return self._endpoint.provider

    @property
    def _family(self) -> Family:
        """The rules to hold a request to."""
        return family_of(self.name)

    def _think_tags(self) -> ThinkTags | None:
        """Whichever protocol its server speaks, an open model may reason in its answer."""
        if not self._family.is_open:
            return None
        return ThinkTags(may_be_open=family_of(self.name).starts_in_thought)

    def _decoder(self, request: Request) -> Decoder:
        return self._DECODER(request, self.limits, self._think_tags())

    # What each protocol supplies.

    @abc.abstractmethod
    def _path(self) -> str: ...

    @abc.abstractmethod
    def _best_way(self, request: Request, schema: Schema) -> Way:
        """The best way to ask for typed output that this server is thought to take."""

    @abc.abstractmethod
    def _encode(self, request: Request, way: Way) -> JSON:
        """The body. Where ``way`` needs the schema in words, the instructions have it already."""

    @abc.abstractmethod
    def _lookup_path(self) -> str:
        """Where the server describes this model."""

    @abc.abstractmethod
    async def _count(self, request: Request) -> Any:
        """Ask the server for the number of tokens in ``request``."""

    @abc.abstractmethod
    def _embed_limits(self) -> tuple[int, int]:
        """The most texts, and bytes, to embed at once. No token is shorter than a byte."""

    @abc.abstractmethod
    async def _embed(self, texts: list[str], dimensions: int | None) -> Iterable[Iterable[float]]:
        """Ask the server for their vectors."""

    @abc.abstractmethod
    def _protocol_headers(self, key: Key, request: Request | None) -> dict[str, str]:
        """Those for a reply to ``request``, or with ``None`` for any other call."""

    async def respond(self, request: Request, emit: Emit) -> Reply:
        """Make one attempt. However it ends, its connection is then closed, or idle and clean.

        If the server turns the request down for something that it can do without, such as its
        schema, it goes again at once without that. Such a refusal has no output, and is free.
        """
        refuse_under_override(f"The model {origin(self)}")
        left_out: list[str] = []
        while True:
            decoder = self._decoder(request)
            try:
                return await self._stream(request, decoder, emit)
            except ProviderError as error:
                has_begun = decoder.has_emitted or decoder.usage is not None
                if has_begun or not self._learn(request, error, left_out):
                    raise

    def _culprit(self, request: Request, error: ProviderError) -> str | None:
        """A name for what ``error`` turns down, if ``request`` could go without it."""
        schema = request.output
        if schema is not None and self._best_way(request, schema) != "words":
            return _schema_name(request) if failures.turns_down_schema(error) else None
        return None

    def _learn(self, request: Request, error: ProviderError, left_out: list[str]) -> bool:
        """Remember what ``error`` turns down, and say if the request should now go again."""
        culprit = self._culprit(request, error)
        if culprit is None or culprit in left_out:
            self._refused.difference_update(left_out)  # doing without was no cure
            return False
        if len(self._refused) >= _MAX_REFUSED:
            self._refused.intersection_update(left_out)
        self._refused.add(culprit)
        left_out.append(culprit)
        return True

    async def _stream(self, request: Request, decoder: Decoder, emit: Emit) -> Reply:
        body = self._body(request)
        headers = await self._credentials(request)
        server = Provider(self._url, headers, self.limits, self.http_client)
        try:
            while body:
                post = Post(server, self._url, decoder, emit)
                await post.run(body)
                body = self._body(request, more) if (more := decoder.resume()) else b""
            reply = decoder.reply(origin(self))
        except BaseException as error:
            if isinstance(error, ProviderError):
                failures.add_request_id(error, post.response.headers)
                self._explain(error, headers)
            if isinstance(error, CaughtCall):
                error.reply = decoder.reply_with(error)
            if (usage := decoder.usage) is not None:
                await emit(usage)  # so that a request that is cut short is still counted
            raise
        for delta in decoder.deltas:
            await emit(delta)
        return reply

    async def check(self) -> None:
        """Return if the model can be used, or raise a `ProviderError` that names what is wrong.

        That is the address, the key or the model. It looks the model up, which is free. Where the
        server cannot do that, it asks for a reply of a few tokens. It makes one attempt.
        """
        refuse_under_override(f"The model {origin(self)}")
        await self._credentials()  # a missing key has its own message
        try:
            if not await self._is_listed():
                await self._try_out()
        except ProviderError as error:
            failures.name_culprit(error, self.name, shown_url(self._endpoint.url))
            raise

    async def _is_listed(self) -> bool:
        vendor = self._endpoint.vendor
        if vendor not in _LOOKS_UP:
            return False
        try:
            found = await self._call("GET", self._lookup_path())
        except ProviderError as error:
            # A gateway may lack this path, and a key may be allowed replies but not the list.
            if error.status is None or failures.culprit(error) == "model":
                raise
            return False
        return isinstance(found, dict) and not found.keys().isdisjoint({"id", "name"})

    async def _try_out(self) -> None:
        async def ignore(delta: Delta) -> None:
            pass

        if "embed" in self.name.lower():
            await self._vectors(["Hi"], None)
        else:
            settings = Settings(max_tokens=_FEWEST_TOKENS)
            await self.respond(attrs.evolve(self._request("Hi"), settings=settings), ignore)

    async def count_tokens(
        self, input: str | File | Iterable[str | File] | Continuation | Request
    ) -> int:
        """Ask the provider how many input tokens this is, without having it answered.

        A `Request` is counted with its instructions and tools. Raises `CompositionError` if the
        provider cannot count.
        """
        request = self._request(input)
        tokens = None
        with _ignoring_wrong_shape():
            tokens = await retrying(self, self._count_without_refused, request)
        if type(tokens) is not int or tokens < 0:
            raise ProviderError(f"The server sent no number of tokens. {failures.NOT_THE_API}")
        return tokens

    async def _count_without_refused(self, request: Request) -> Any:
        left_out: list[str] = []
        while True:
            try:
                return await self._count(request)
            except ProviderError as error:
                if not self._learn(request, error, left_out):
                    raise

    async def embed(
        self, texts: Iterable[str], *, dimensions: int | None = None
    ) -> list[list[float]]:
        """A vector for each text, in the same order. The model must be one for embeddings.

        A long list goes in several requests, one after another, each repeated up to ``retries``
        times. If one fails, or this is cancelled, no vectors are returned.

        :param dimensions: The length of a vector, for a model that can shorten them.
        """
        if dimensions is not None:
            whole_number("embed(dimensions=)", dimensions, least=1)
        limits = self._embed_limits()
        sized = [(text, len(text.encode(errors="surrogatepass"))) for text in _checked(texts)]
        vectors: list[list[float]] = []
        await trio.lowlevel.checkpoint()
        for batch in encoding.in_batches(sized, *limits):
            vectors += await retrying(self, self._vectors, batch, dimensions)
        return vectors

    async def _vectors(self, texts: list[str], dimensions: int | None) -> list[list[float]]:
        vectors = []
        with _ignoring_wrong_shape():
            vectors = [list(map(float, each)) for each in await self._embed(texts, dimensions)]
        if len(vectors) != len(texts) or not all(vectors):
            raise ProviderError(
                f"The server did not send one vector for each of {len(texts)} texts. "
                "Check that this is an embedding model, and that base_url speaks this protocol."
            )
        if dimensions not in (None, len(vectors[-1])):  # some servers ignore it
            raise CompositionError(
                f"{self.name} gave vectors of {len(vectors[-1])} numbers, not {dimensions}. "
                "Leave out dimensions=."
            )
        return vectors

    def _request(self, input: object) -> Request:
        if isinstance(input, Request):
            return input
        if isinstance(input, Continuation):
            return Request(self, "", input)
        parts: list[Any] = list(input) if isinstance(input, list | tuple) else [input]
        for part in parts:
            if not isinstance(part, str | Text | File):
                raise CompositionError(
                    "count_tokens() takes a string, a File, a list of those, a Continuation or a "
                    f"Request; got {type(part).__name__}."
                )
        return Request(self, "", Continuation([UserMessage(parts)]))

    # Bodies, for a stream and for a batch job.

    def _body(self, request: Request, more: JSON | None = None) -> bytes:
        check_provider(request.continuation, self.provider)
        encoding.check_settings(self.name, self._family, request.settings)
        try:
            body = self._encode(*self._with_way(request))
        except CompositionError:
            raise
        except WRONG_SHAPE as error:
            raise ContinuationError(
                f"A message's native state, or a schema, is damaged ({error!r:.200}). "
                "continuation.portable() drops the native state."
            ) from error
        if request.rewrite is not None:
            body = request.rewrite(body)
        try:
            return encoding.dumps(body | (more or {}))
        except (TypeError, ValueError) as error:
            raise CompositionError(
                f"The request is not JSON data ({error}). Check Settings(extra=)."
            ) from None

    def _with_way(self, request: Request) -> tuple[Request, Way]:
        """The first of the ways that is left, and the request with any words that it needs."""
        if request.output is None:
            return request, "words"
        way = self._best_way(request, request.output)
        if self._refused and _schema_name(request) in self._refused:
            way = "words"
        if way == "json_schema":
            return request, way
        told = in_words(request.instructions, request.output)
        return attrs.evolve(request, instructions=told), way

    def _whole_body(self, request: Request) -> JSON:
        """The body that asks for a reply in one piece. It shares nothing with ``request``."""
        return without(json.loads(self._body(request)), "stream", "stream_options")

    def _read_whole(self, request: Request, body: object) -> Reply:
        """The reply in a body that came in one piece, or the `ProviderError` that it reports."""
        decoder = self._decoder(request)
        try:
            with self._explaining({}):
                if decoder.take_whole(body):
                    return decoder.reply(origin(self))
                raise failures.from_response(200, {}, encoding.dumps(body))
        except CaughtCall as error:
            error.reply = decoder.reply_with(error)
            raise

    # Calls.

    async def _credentials(self, request: Request | None = None) -> dict[str, str]:
        """The headers for one attempt, the key among them."""
        key = await vendors.find_key(self._api_key, self._endpoint, origin(self))
        headers = self._protocol_headers(key, request)
        for name, value in self._headers.items():
            name = name.lower()
            if name == "anthropic-beta" and name in headers:  # a list, which we add to
                value = f"{value},{headers[name]}"
            headers[name] = value
        return headers

    async def _call(self, method: str, path: str, body: JSON | None = None) -> Any:
        """One attempt at a plain call, below ``base_url``. It gives the JSON of the answer."""
        refuse_under_override(f"The model {origin(self)}")
        headers = await self._credentials()
        options = RequestOptions(reuse="resend")
        if body is not None:
            options["body"] = encoding.dumps(body)
            headers = {"content-type": "application/json"} | headers
        with self._explaining(headers):
            async with self._provider_with(headers).open(method, path, **options) as response:
                return response.parse(await response.read())

    def _provider_with(self, headers: Mapping[str, str]) -> Provider:
        return Provider(self._endpoint.url, headers, self.limits, self.http_client)

    @contextlib.contextmanager
    def _explaining(self, headers: Mapping[str, str]) -> Iterator[None]:
        try:
            yield
        except ProviderError as error:
            self._explain(error, headers)
            raise

    def _explain(self, error: ProviderError, headers: Mapping[str, str]) -> None:
        """Add advice to the error of a call that had these headers, and hide what they held."""
        has_key = not _KEY_HEADERS.isdisjoint(headers)
        if failures.is_bad_key(error) or (error.status == 403 and not has_key):
            state = "The key was refused" if has_key else "No key was sent"
            advice = f"{state}. {vendors.how_to_give_a_key(self._endpoint)}"
            error.args = (failures.join(str(error.args[0]), advice),)
        self._hide(error, headers)

    def _hide(self, error: ProviderError, headers: Mapping[str, str]) -> None:
        message = str(error.args[0]) if error.args else ""
        secrets = secrets_of(self._url, headers)
        error.args = (failures.fit_to_show(message, secrets),)
        if error.request_id is not None:
            error.request_id = failures.fit_to_show(error.request_id, secrets)


class Innards:
    """What the rest of the library may know of an `HTTPModel`, and its users need not."""

    def __init__(self, model: HTTPModel) -> None:
        self.model = model
        self.endpoint = model._endpoint
        self.url = model._url
        """Where it asks for a reply."""
        self.home = model._VENDOR
        """The vendor whose protocol it speaks."""
        self.api_key = model._api_key
        self.headers = model._headers

    def with_key(self, api_key: KeySource) -> HTTPModel:
        """A copy that differs in nothing else, and shares what the model has learnt."""
        twin = copy.copy(self.model)
        object.__setattr__(twin, "_api_key", api_key)
        return twin


async def retrying(caller: Any, attempt: Callable[..., Awaitable[Any]], *arguments: object) -> Any:
    """For calls that no agent is there to repeat. ``caller`` has ``retries``, as a model does."""
    for retries in itertools.count():
        try:
            return await attempt(*arguments)
        except ProviderError as error:
            delay = retry_delay(error, caller, retries)
            if delay is None:
                raise
        await trio.sleep(delay)


@contextlib.contextmanager
def _ignoring_wrong_shape() -> Iterator[None]:
    try:
        yield
    except WRONG_SHAPE as error:
        if isinstance(error, AgentError):  # two of ours are a `ValueError` as well
            raise


def _checked(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise CompositionError(
            f"embed() takes a list of strings; got {type(texts).__name__}. For one, pass [text]."
        )
    texts = list(texts)
    for at, text in enumerate(texts):
        if not isinstance(text, str):
            raise CompositionError(f"embed() takes strings; texts[{at}] is {type(text).__name__}.")
        if not text:
            raise CompositionError(f"texts[{at}] is empty, and has no embedding. Leave it out.")
    return texts


def _schema_name(request: Request) -> str:
    """A server may take one schema and not another, or take it only without tools."""
    return hashlib.sha256(encoding.dumps([request.output, encoding.may_call(request)])).hexdigest()
