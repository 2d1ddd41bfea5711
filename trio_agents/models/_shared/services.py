"""An account at a provider: its uploads, caches and batch jobs.

Each vendor's ``services`` module has a subclass of `Account`, whose methods are its operations.
Where two of the three vendors agree, that is the default. They take answers apart without looking
first, so call them through `Account.perform`.

No vendor's create is idempotent. So whatever we make carries a *tag*, a random name that we chose
beforehand, by which it can be looked for if the reply is lost.
"""

from __future__ import annotations

import abc
import contextlib
import math
import mimetypes
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar, TypeVarTuple
from urllib.parse import urlencode

import attrs
import httpx2
import trio

from trio_agents._convert import jsontext
from trio_agents._http.exchange import Streamed
from trio_agents._http.server import RequestOptions, Response
from trio_agents._values.errors import CompositionError, ProviderError
from trio_agents._values.files import File, extension_of, kind_of
from trio_agents._values.requests import CaughtCall, Reply, Request, Settings
from trio_agents.models._shared import encoding
from trio_agents.models._shared.base import HTTPModel, retrying
from trio_agents.models._shared.failures import NOT_THE_API, excerpt
from trio_agents.models._shared.shapes import JSON, WRONG_SHAPE

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

HOUR = 3600
DAY = 24 * HOUR

_MAX_PAGES = 10
"""How far a search reads in a list. What we made a moment ago is on its first page."""

_CHUNK = 2**20
_ID = re.compile(r"\w[\w.:=-]{0,255}", re.ASCII)


@attrs.frozen
class OnDisk:
    """The bytes of a file, which are read only as they are sent."""

    path: Path
    size: int

    def __len__(self) -> int:
        return self.size


Piece: TypeAlias = bytes | OnDisk


@attrs.frozen
class Content:
    """What is to be uploaded."""

    name: str
    media_type: str
    pieces: Sequence[Piece] = attrs.field(repr=False)
    is_job: bool = False
    """Whether it holds a job's requests, rather than something for a model to read."""
    report: Callable[[int, int], None] | None = None
    """Is told how many bytes have been sent, and how many there are."""

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))


@attrs.frozen
class Remote:
    """Something that the provider has made for us."""

    id: str
    reference: str | None = None
    """What a request calls it. An upload has none until the provider has processed it."""


Phase: TypeAlias = Literal["running", "completed", "failed", "expired", "cancelled"]


@attrs.frozen
class JobState:
    phase: Phase
    reason: str = ""
    """Why the whole job failed."""
    data: JSON = attrs.field(factory=dict, repr=False)
    """The vendor's own account, which says where the results are."""
    cap: float | None = None
    """If it failed for want of room in the account's queue: how many tokens that holds."""


Outcome: TypeAlias = JSON | ProviderError
"""For one request of a job: the body of its reply, or why there is none."""


class Unidentifiable(Exception):
    """This vendor keeps no tag on a job, so ours cannot be told from anyone else's."""


def checked_id(id: object, prefix: str = "") -> str:
    """``id``, which comes from a reply or a snapshot, if it is safe as part of a path."""
    if isinstance(id, str) and id.startswith(prefix) and _ID.fullmatch(id.removeprefix(prefix)):
        return id
    raise ValueError(f"{id!r:.80} is not an id")


def tagged_name(content: Content, tag: str) -> str:
    """A file name that holds ``tag``, is safe in a header, and ends as its type should."""
    name = PurePath(re.sub(r"[^\w.-]+", "_", content.name, flags=re.ASCII))
    if kind_of(content.media_type) == "office":
        suffix = extension_of(content.media_type)
    else:
        suffix = mimetypes.guess_extension(content.media_type) or name.suffix[:10]
    return f"{name.stem[:60]}-{tag}{suffix}"


def form(content: Content, tag: str, fields: Mapping[str, object]) -> Content:
    """The ``multipart/form-data`` of ``fields``, and then of ``content`` as ``file``."""
    # The tag is random, so no content holds it, and it can be the boundary.
    start = f"--{tag}\r\nContent-Disposition: form-data; name="
    head = "".join(f'{start}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items())
    head += f'{start}"file"; filename="{tagged_name(content, tag)}"\r\n'
    head += f"Content-Type: {content.media_type}\r\n\r\n"
    pieces = [head.encode(), *content.pieces, f"\r\n--{tag}--\r\n".encode()]
    return attrs.evolve(content, media_type=f"multipart/form-data; boundary={tag}", pieces=pieces)


def json_array(before: bytes, items: Sequence[bytes], after: bytes) -> Content:
    """A JSON text in which ``items``, each already encoded, form an array."""
    pieces = [before + b"["]
    for item in items:
        pieces += [item, b","]
    pieces[-1] = b"]" + after
    return Content("requests", "application/json", pieces)


def not_run(phase: Phase, reason: str = "") -> ProviderError:
    """The error for a request that a job ended without answering."""
    if phase == "expired":
        return ProviderError("The batch job expired before it ran this request.", retryable=True)
    if phase == "cancelled":
        return ProviderError("The batch job was cancelled before it ran this request.")
    if phase == "failed":
        reason = excerpt(reason or "no reason was given", 2000)
        return ProviderError(f"The batch job failed: {reason}")
    return ProviderError("The batch job's results leave out this request.", retryable=True)


Put: TypeAlias = Callable[[str, Outcome], None]
"""Is given each request's number, as text, and its outcome."""
Read: TypeAlias = Callable[[Response], Awaitable[Any]]


class Account(abc.ABC):
    """A model's key at its provider."""

    FILES: ClassVar[str]
    JOBS: ClassVar[str]
    """Where its lists of those are."""
    AFTER: ClassVar[str] = "after"
    """The parameter that asks for the items after a given one."""
    UPLOAD_BYTES: ClassVar[int]
    UPLOAD_SECONDS: ClassVar[tuple[int, int]]
    """The shortest and the longest that an upload can be asked to last."""
    MAX_REQUESTS: ClassVar[int]
    MAX_BYTES: ClassVar[int]
    """Of all the lines of one job together."""
    MISSING: ClassVar[tuple[int, ...]] = (404,)

    # Not the model's own: whatever that says, what is being paid for must be found and removed.
    retries = 2
    max_retry_after = 3

    def __init__(self, model: HTTPModel) -> None:
        self.model = model
        self.path = model._path()
        """Where a request would go if it were sent alone."""
        self._last_headers: dict[str, str] = {}

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for models that can read each other's uploads."""
        model = self.model
        headers = tuple(sorted(model._headers.items()))
        return type(self), str(model._endpoint.url), model._api_key, headers

    @property
    def is_named(self) -> bool:
        """Whether the model was given a ``provider=``."""
        return self.model._provider is not None

    # Uploads

    def path_of(self, id: str) -> str:
        """Where an upload or a cache is."""
        return f"{self.FILES}/{checked_id(id)}"

    @abc.abstractmethod
    async def upload(self, content: Content, tag: str, lifetime: int) -> Remote: ...

    async def find_upload(self, tag: str) -> Remote | None:
        file = await self.search(self.FILES, lambda file: tag in file["filename"])
        return None if file is None else Remote(checked_id(file["id"]))

    async def ready(self, remote: Remote) -> Remote:
        """Wait until a request can use an upload."""
        return Remote(remote.id, remote.id)

    def lifetime(self, wanted: float) -> int:
        """The seconds that an upload lasts, if we ask for ``wanted``."""
        least, most = self.UPLOAD_SECONDS
        return math.ceil(min(max(wanted, least), most))

    async def exists(self, id: str) -> bool:
        return await self.unless_missing("GET", self.path_of(id)) is not None

    async def delete(self, id: str) -> None:
        await self.unless_missing("DELETE", self.path_of(id))

    def check_files(self, files: list[File], settings: Settings) -> None:
        """Raise `CompositionError` if one request cannot have them. Hosted tools may take more."""
        hosted = Settings(hosted=settings.hosted)
        self.model._encode(attrs.evolve(self.model._request(files), settings=hosted), "words")

    # Jobs

    def path_of_job(self, id: str) -> str:
        return f"{self.JOBS}/{checked_id(id)}"

    def body(self, request: Request) -> bytes:
        """What asks for ``request`` in a job."""
        return encoding.dumps(self.model._whole_body(request))

    @abc.abstractmethod
    def line(self, number: int, body: bytes) -> bytes:
        """A job's ``number``-th request."""

    def input_file(self, lines: Sequence[bytes]) -> Content | None:
        """What must be uploaded before `create_job`, if anything."""
        return None

    @abc.abstractmethod
    async def create_job(self, lines: Sequence[bytes], file: str | None, tag: str) -> str: ...

    async def find_job(self, tag: str) -> str | None:
        # A job of the same size and age may be another program's, which we must not cancel.
        raise Unidentifiable

    @abc.abstractmethod
    async def poll(self, id: str) -> JobState: ...

    @abc.abstractmethod
    async def results(self, id: str, state: JobState, put: Put) -> None: ...

    async def cancel(self, id: str) -> None:
        await self.call("POST", f"{self.path_of_job(id)}/cancel")

    async def discard(self, id: str, state: JobState) -> None:
        """Delete the results of a job that has ended."""
        await self.unless_missing("DELETE", self.path_of_job(id))

    def reply(self, request: Request, outcome: Outcome) -> Reply:
        """The reply in ``outcome``, or the error that it is or reports."""
        if not isinstance(outcome, ProviderError):
            return self.model._read_whole(request, outcome)
        if isinstance(outcome, CaughtCall):
            outcome.reply = self.model._decoder(request).reply_with(outcome)
        raise self.shown(outcome)

    def shown(self, error: ProviderError) -> ProviderError:
        """``error``, made fit to show. It may quote an answer that was itself a success."""
        self.model._hide(error, self._last_headers)
        return error

    def learn(self, request: Request, error: ProviderError, left_out: list[str]) -> bool:
        """Whether ``request`` should go again, without what ``error`` turns down."""
        return self.model._learn(request, error, left_out)

    # Calls

    async def perform(
        self, operation: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments
    ) -> T:
        """Await one of the operations. An answer of the wrong shape is a `ProviderError`."""
        try:
            return await operation(*arguments)
        except ProviderError as error:
            self.shown(error)
            raise
        except (*WRONG_SHAPE, httpx2.InvalidURL) as error:
            if isinstance(error, CompositionError):
                raise
            problem = ProviderError(
                f"An answer from {self.model.provider} is not what its API describes "
                f"({error!r:.200}). {NOT_THE_API}"
            )
            raise self.shown(problem) from error

    async def call(self, method: str, target: str, data: JSON | None = None) -> Any:
        """The JSON answer to a call that is safe to repeat. ``target`` is below ``base_url``."""
        options = RequestOptions() if data is None else RequestOptions(json=data)
        return await self.exchange(method, target, options, Response.json)

    async def unless_missing(self, method: str, target: str) -> Any:
        """`call`, or ``None`` if the provider says that there is no such thing."""
        try:
            return await self.call(method, target) or {}
        except ProviderError as error:
            if error.status not in self.MISSING:
                raise
            return None

    async def search(self, path: str, is_ours: Callable[[JSON], bool]) -> JSON | None:
        """Look through one of the provider's lists, which have the newest first."""
        cursor: JSON = {}
        for _ in range(_MAX_PAGES):
            items, cursor = await self.page(path, cursor)
            for item in items:
                if is_ours(item):
                    return item
            if not cursor:
                break
        return None

    async def page(self, path: str, cursor: JSON) -> tuple[list[JSON], JSON]:
        """Some items of a list, and the query that asks for the next, if there are more."""
        page = await self.call("GET", f"{path}?{urlencode({'limit': 100} | cursor)}")
        if page.get("next_page"):  # in some versions of Anthropic's API
            return page["data"], {"page": page["next_page"]}
        if page.get("has_more"):
            return page["data"], {self.AFTER: page["data"][-1]["id"]}
        return page["data"], {}

    async def create(self, target: str, body: JSON | Content, **headers: str) -> Any:
        """A POST that is sent only once, since twice it could make two of something."""
        if not isinstance(body, Content):
            options = RequestOptions(json=body, reuse="never")
            return await self._attempt("POST", target, options, Response.json)
        headers["content-type"] = body.media_type
        async with contextlib.aclosing(_chunks(body)) as chunks:
            options = RequestOptions(headers=headers, body=Streamed(chunks, body.size))
            return await self._attempt("POST", target, options, Response.json)

    async def each_line(self, target: str, take: Callable[[JSON], None]) -> None:
        """Download JSON Lines, and give ``take`` each line as that arrives."""

        async def read(response: Response) -> None:
            while lines := await response.lines():
                for line in lines:
                    take(jsontext.loads(line, self.model.limits.json_depth))

        await self.exchange("GET", target, RequestOptions(), read)

    async def exchange(self, method: str, target: str, options: RequestOptions, read: Read) -> Any:
        """What ``read`` makes of the response to a call that is safe to repeat."""
        options["reuse"] = "resend"
        return await retrying(self, self._attempt, method, target, options, read)

    async def _attempt(self, method: str, target: str, options: RequestOptions, read: Read) -> Any:
        headers = await self.model._credentials()
        self._last_headers.update(headers)
        server = self.model._provider_with(headers)
        url = server.at(target) if target.startswith("/") else httpx2.URL(target)
        if not server.owns(url):
            # A reply that came through a gateway names the provider behind it, which gets no key.
            url = server.at(url.raw_path.decode())
        with self.model._explaining(headers):
            async with server.open(method, url, **options) as response:
                return await read(response)


async def _chunks(content: Content) -> AsyncGenerator[bytes]:
    """The bytes of its pieces: small ones joined, and large ones cut."""
    total = content.size
    sent = 0
    chunk = bytearray()
    for piece in content.pieces:
        for start in range(0, len(piece), _CHUNK):
            if isinstance(piece, OnDisk):
                chunk += await trio.to_thread.run_sync(_read, piece, start)
            else:
                chunk += piece[start : start + _CHUNK]
            if len(chunk) >= _CHUNK or sent + len(chunk) == total:
                yield bytes(chunk)
                sent += len(chunk)
                chunk.clear()
                if content.report is not None:
                    content.report(sent, total)


def _read(piece: OnDisk, start: int) -> bytes:
    # Opened anew for each chunk, so that an abandoned upload has nothing to close.
    with piece.path.open("rb") as file:
        if file.seek(0, 2) != piece.size:
            raise CompositionError(
                f"{piece.path} has changed since open_sources() was given it. "
                "Finish writing it first."
            )
        file.seek(start)
        return file.read(_CHUNK)
