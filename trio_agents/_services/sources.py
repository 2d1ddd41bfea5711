"""Putting shared files ahead of each request.

This happens inside every hook, where no change enters the conversation. So a continuation has
neither the files nor the provider's ids for them, and stays good after the block has ended.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import os
import re
import stat
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from pathlib import Path

import attrs
import trio

from trio_agents import CompositionError, Context, ProviderError
from trio_agents._convert import jsontext
from trio_agents._services.remote import RemoteFile, account_of
from trio_agents._services.tasks import SharedTasks, logger, mark_unsent, own_copy
from trio_agents._values.checks import refuse_under_override
from trio_agents._values.files import File, media_type_of
from trio_agents._values.messages import SystemMessage, UserMessage
from trio_agents._values.requests import Delta, Emit, Reply, Request, Respond, origin
from trio_agents.models import Anthropic, OpenAIChat
from trio_agents.models._anthropic import services as anthropic
from trio_agents.models._gemini.services import GeminiAccount
from trio_agents.models._openai import services as openai
from trio_agents.models._shared import attachments
from trio_agents.models._shared.base import HTTPModel
from trio_agents.models._shared.services import Account, Content, OnDisk, Remote
from trio_agents.models._shared.shapes import JSON

MAX_INLINE = 100 * 2**20
"""The largest path that is read into memory, for a provider that has no uploads."""
MAX_CACHES = 16
"""Instructions that differ in every request would otherwise buy a cache each, and never hit it."""
LONGEST_WAIT = 60.0
"""For the request that has gone ahead."""

_HEAD = 4096
_UNREAD = "unread"
_NO_SUCH_SERVICE = (404, 405, 501)
_MAY_MEAN_GONE = (400, 403, 404)
_LONGEST_MARGIN = 30.0
_MAX_HEAD_STARTS = 256
_STAYS_WARM = 300.0  # the least that any provider keeps an entry after its last use
_MAX_FAILURES = 3


@attrs.define(eq=False)
class Source:
    file: File
    """For a path that has not been read, a stand-in with its name and type."""
    content: Content | None
    """What to upload. A URL has nothing."""
    _on_disk: OnDisk | None = None
    _reading: trio.Lock = attrs.Factory(trio.Lock)

    @classmethod
    async def open(cls, given: File | str | os.PathLike[str]) -> Source:
        if isinstance(given, File):
            return cls._of_file(given)
        if not isinstance(given, str | os.PathLike):
            raise CompositionError(
                f"open_sources() takes Files and paths, each as an argument; got "
                f"{type(given).__name__}. For a list use *files, and for bytes File.from_bytes()."
            )
        if re.match(r"\w{2,}://", os.fspath(given)):
            raise CompositionError(f"{given!r:.80} is not a path. Use File.from_url() for a URL.")
        return await trio.to_thread.run_sync(cls._of_path, Path(given))

    @classmethod
    def _of_file(cls, file: File) -> Source:
        if file.data is None:
            return cls(file, None)
        # Every provider reads plain text. Under its own type, a CSV might be cut to a summary.
        media_type = file.media_type if file.text is None else "text/plain"
        return cls(file, Content(file.name or "file", media_type, [file.data]))

    @classmethod
    def _of_path(cls, path: Path) -> Source:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise CompositionError(f"{path} is not a file. Give open_sources() each file by name.")
        with path.open("rb") as opened:
            media_type = media_type_of(opened.read(_HEAD), path.name)
        if media_type is None:
            # Text has to be decoded, and any that fits a context window fits in memory.
            _check_fits_in_memory(path, status.st_size, "It is no kind of media that is known")
            return cls._of_file(File.from_path(path))
        on_disk = OnDisk(path.absolute(), status.st_size)
        stand_in = attachments.Upload(
            media_type=media_type, url=_UNREAD, name=path.name, size=on_disk.size
        )
        return cls(stand_in, Content(path.name, media_type, [on_disk]), on_disk)

    def can_upload_for(self, model: HTTPModel) -> bool:
        if self.content is None or not self.content.size:
            return False
        return not isinstance(model, OpenAIChat) or self.content.media_type == "application/pdf"

    def uploaded_as(self, reference: str) -> File:
        assert self.content is not None
        upload = attachments.upload_of(self.file, reference)
        return attrs.evolve(upload, media_type=self.content.media_type)

    async def inline(self) -> File:
        if self._on_disk is not None:
            async with self._reading:
                await self._read()
        return self.file

    async def _read(self) -> None:
        if self._on_disk is not None:  # or else another request has just read it
            path = self._on_disk.path
            _check_fits_in_memory(path, self._on_disk.size, "This model takes no upload of it")
            self.file = await trio.to_thread.run_sync(File.from_path, path)
            self._on_disk = None


def _check_fits_in_memory(path: Path, size: int, why: str) -> None:
    if size > MAX_INLINE:
        raise CompositionError(
            f"{path.name} has {size:,} bytes. {why}, and at most {MAX_INLINE:,} can be sent "
            "inline. Use a smaller file, or a provider that takes uploads."
        )


@attrs.define
class Need:
    """What a request needs of the things that it reads."""

    ctx: Context
    account: Account | None
    """Without one, they go inline."""
    lifetime: float
    """The seconds that a new one is made for."""
    margin: float
    """The seconds that an old one must have left."""
    owner: str | None = None
    """The id of the one run that may share it, if that run's snapshot may come to own it."""
    reads: list[RemoteFile] = attrs.Factory(list)
    """What it turns out to read."""


class SourceBlock:
    """One `open_sources`. Each upload or cache is made once, however many requests wait for it."""

    def __init__(self, sources: Sequence[Source], cache: bool, ttl: float) -> None:
        self.sources = sources
        self.tasks = SharedTasks("open_sources()")
        self.made: set[RemoteFile] = set()
        """All that may exist, and so must be released."""
        self._cache = cache
        self._ttl = ttl
        self._latest: dict[Hashable, RemoteFile] = {}
        self._caches: dict[str | None, set[Hashable]] = {}
        """For each owner, the keys of its caches."""
        self._head_start: Callable[[Hashable], HeadStart]
        self._head_start = functools.lru_cache(_MAX_HEAD_STARTS)(lambda start: HeadStart())

    # Of a request's ``blocks``, the first speaks for all, since it has only one start to cache.

    async def send(
        self,
        blocks: Sequence[SourceBlock],
        ctx: Context,
        proceed: Respond,
        request: Request,
        emit: Emit,
        *,
        is_inline: bool = False,
    ) -> Reply:
        """Have ``proceed`` answer ``request`` with its sources."""

        async def attempt() -> Reply:
            attached = await self.attach(blocks, request, need)
            if not self._cache or not isinstance(request.model, HTTPModel) or attached is request:
                return await proceed(attached, emit)
            start = (origin(request.model), self._key(request))
            return await self._head_start(start).send(attached, emit, proceed)

        account = None if is_inline else account_of(request.model)
        need = Need(ctx, account, self._ttl, min(self._ttl / 10, _LONGEST_MARGIN))
        try:
            return await attempt()
        except ProviderError as error:
            if error.status not in _MAY_MEAN_GONE or not await _any_gone(need.reads):
                raise
        return await attempt()

    async def attach(self, blocks: Sequence[SourceBlock], request: Request, need: Need) -> Request:
        """``request`` with the files of every block."""
        account = need.account
        for block in blocks:
            block.tasks.check_open()
        if account is not None:
            _check(account, request, [source for block in blocks for source in block.sources])
        files = [await block._file(source, need) for block in blocks for source in block.sources]
        if not files:
            return request
        if not self._cache:
            return _with_files(request, files)
        extra = request.settings.extra
        if isinstance(account, GeminiAccount) and "cachedContent" not in extra:
            cache = await self._cached(account, account.cache_body(request, files), need)
            if cache is not None:
                extra = {**extra, "cachedContent": cache.id}
                return attrs.evolve(request, settings=attrs.evolve(request.settings, extra=extra))
        return self._marked(_with_files(request, files), len(files))

    async def _file(self, source: Source, need: Need) -> File:
        account, content = need.account, source.content
        if account is not None and content and source.can_upload_for(account.model):
            key = (account.identity, need.owner, id(content))
            blank = RemoteFile(account, self)
            make = functools.partial(blank.upload, content, need.lifetime)
            if upload := await self._obtain(key, need, blank, make):
                assert upload.reference is not None
                return source.uploaded_as(upload.reference)
        return await source.inline()

    async def _cached(self, account: GeminiAccount, body: JSON, need: Need) -> Remote | None:
        """``None`` if ``body`` cannot be cached, or there are too many caches."""
        key = (account.identity, need.owner, hashlib.sha256(jsontext.dumps(body)).digest())
        keys = self._caches.setdefault(need.owner, set())
        if key not in keys:
            keys -= {old for old in keys if not self._serves(old, need)}
            if len(keys) >= MAX_CACHES:
                return None
            keys.add(key)
        blank = RemoteFile(account, self, is_cache=True)
        cache = functools.partial(account.cache, body)
        make = functools.partial(blank.create, cache, math.ceil(need.lifetime))
        return await self._obtain(key, need, blank, make)

    def _serves(self, key: Hashable, need: Need) -> bool:
        file = self._latest.get(key)
        return file is not None and file.lasts(0 if file.is_unavailable else need.margin)

    async def _obtain(
        self, key: Hashable, need: Need, blank: RemoteFile, make: Callable[[], Awaitable[None]]
    ) -> Remote | None:
        """What there is under ``key``, or else ``blank``, once ``make`` has filled it."""
        if not self._serves(key, need):
            self._latest[key] = blank
            self.tasks.start(functools.partial(self._fill, blank, make))
        file = self._latest[key]
        try:
            await file.wait(need.ctx)
            if file.error is not None:
                raise own_copy(file.error)
        except BaseException as error:
            mark_unsent(error)
            raise
        if file.is_unavailable:
            return None
        need.reads.append(file)
        return file.remote

    async def _fill(self, file: RemoteFile, make: Callable[[], Awaitable[None]]) -> None:
        self.made.add(file)
        try:
            await make()
        except ProviderError as error:
            # A cache only saves money, so no refusal of one is worth a request: the start may be
            # too short, the key a free one, or the model one that has no caches.
            if file.is_cache or (error.status in _NO_SUCH_SERVICE and not file.may_exist):
                logger.info("Doing without %s: %s", file, error)
                file.is_unavailable = True
                may_pass = error.retryable and not re.search(r"limit(=|: )0\b", str(error))
                file.expires = trio.current_time() + _STAYS_WARM if may_pass else math.inf
            else:
                file.error = error
        except Exception as error:
            file.error = error
        except BaseException:
            file.error = self.tasks.closed()
            raise
        finally:
            if not file.may_exist:
                self.made.remove(file)
            file.finish()

    def _marked(self, request: Request, files: int) -> Request:
        """``request``, asking that it be cached as far as its files, if it can ask."""
        model = request.model
        if isinstance(model, Anthropic):
            mark = anthropic.mark
        elif isinstance(account_of(model), openai.OpenAIAccount):
            mark = openai.mark
        else:
            return request
        rewrite = functools.partial(mark, files=files, key=self._key(request), ttl=self._ttl)
        return attrs.evolve(request, rewrite=rewrite)

    def _key(self, request: Request) -> str:
        """The same for requests that start alike, in any process."""
        names = [source.file.name for source in self.sources]
        start = [names, request.instructions, [tool.name for tool in request.tools]]
        return hashlib.sha256(ascii(start).encode()).hexdigest()[:32]


def _with_files(request: Request, files: list[File]) -> Request:
    messages = request.continuation.messages
    system = list(itertools.takewhile(lambda m: isinstance(m, SystemMessage), messages))
    longer = [*system, UserMessage(files), *messages[len(system) :]]
    return attrs.evolve(request, continuation=request.continuation.with_messages(longer))


async def _any_gone(reads: list[RemoteFile]) -> bool:
    """Providers word this failure in many ways, so we ask, and do not read the message."""
    try:
        answers = [await file.has_gone() for file in reads]
    except ProviderError:
        return False
    return any(answers)


def _check(account: Account, request: Request, sources: Iterable[Source]) -> None:
    """Refuse what the provider would, before any of it is uploaded."""
    refuse_under_override(f"The model {origin(request.model)}")
    uploads = [source for source in sources if source.can_upload_for(account.model)]
    if uploads:  # together, since a model may limit their sum
        account.check_files([each.uploaded_as("unsent") for each in uploads], request.settings)
    for content in filter(None, (source.content for source in uploads)):
        if content.size > account.UPLOAD_BYTES:
            raise CompositionError(
                f"{content.name} has {content.size:,} bytes, and {request.model.provider} "
                f"takes at most {account.UPLOAD_BYTES:,}. Split it, or compress it."
            )


class HeadStart:
    """Lets one request go ahead of the others that start as it does.

    A provider's prompt cache can be read only once the reply that fills it has begun. So a hundred
    requests that are sent together would all miss it, and all pay to write it.
    """

    def __init__(self) -> None:
        self._warm_until = -math.inf
        self._ahead: trio.Event | None = None
        """Set when the request that is ahead has begun, or has ended without beginning."""
        self._failures = 0

    async def send(self, request: Request, emit: Emit, proceed: Respond) -> Reply:
        with trio.move_on_after(LONGEST_WAIT):
            while self._ahead is not None:
                await self._ahead.wait()
        if self._ahead is None and trio.current_time() >= self._warm_until:
            return await self._go_ahead(request, emit, proceed)
        self._keep_warm()
        return await proceed(request, emit)

    async def _go_ahead(self, request: Request, emit: Emit, proceed: Respond) -> Reply:
        ahead = self._ahead = trio.Event()

        def step_aside() -> None:
            if not ahead.is_set():
                self._ahead = None
                ahead.set()

        def watch(delta: Delta) -> Awaitable[None]:
            if not ahead.is_set():
                self._keep_warm()
                step_aside()
            return emit(delta)

        try:
            reply = await proceed(request, watch)
            self._keep_warm()
            return reply
        except Exception:
            # The next one leads. But if all are to fail, they should not do so one at a time.
            self._failures += 1
            if self._failures >= _MAX_FAILURES:
                self._keep_warm()
            raise
        finally:
            step_aside()

    def _keep_warm(self) -> None:
        self._warm_until = trio.current_time() + _STAYS_WARM
        self._failures = 0
