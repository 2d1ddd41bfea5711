"""Making things at a provider without losing track of them, and removing them again."""

from __future__ import annotations

import functools
import math
import secrets
import weakref
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Generic, TypeAlias, TypeVar

import attrs
import trio

from trio_agents import Context, ProviderError
from trio_agents._nursery import finishing, open_nursery
from trio_agents._services.tasks import cleaning_up, logger
from trio_agents.models import Model, OpenAIChat
from trio_agents.models._anthropic.services import AnthropicAccount
from trio_agents.models._gemini.services import GeminiAccount
from trio_agents.models._openai.services import OpenAIAccount
from trio_agents.models._shared.base import HTTPModel, Innards
from trio_agents.models._shared.services import Account, Content, Remote, Unidentifiable

T = TypeVar("T")
Find: TypeAlias = Callable[[str], Awaitable[T | None]]
"""Looks at the provider for what bears a tag."""

_GRACE = 2.0
# With these, a server says that it did not take the request on. A 500, or a gateway's 502 or 504,
# can come after the work is done.
_TURNED_AWAY = (501, 503, 529)

# The vendors that have these services.
_ACCOUNTS: dict[str, type[Account]] = {
    "openai": OpenAIAccount,
    "openai-chat": OpenAIAccount,
    "anthropic": AnthropicAccount,
    "gemini": GeminiAccount,
}
# By provider and id. A run may be resumed inside the very block that still uses its uploads.
_KNOWN: trio.lowlevel.RunVar[weakref.WeakValueDictionary[tuple[str, str], RemoteFile]]
_KNOWN = trio.lowlevel.RunVar("trio_agents.remote_files")


def account_of(model: Model) -> Account | None:
    """``None`` if the model's provider is known to have no uploads and no batches."""
    if not isinstance(model, HTTPModel):
        return None
    innards = Innards(model)
    account = _ACCOUNTS[innards.home](model)
    if innards.endpoint.vendor is not None:
        return account if _ACCOUNTS.get(innards.endpoint.vendor) is type(account) else None
    # An unknown server is taken for a gateway to the vendor. But many servers copy Chat
    # Completions and nothing else, so one of those that has a name of its own is not.
    return None if isinstance(model, OpenAIChat) and account.is_named else account


@attrs.define(eq=False, auto_exc=True)
class InDoubt(Exception):
    """The reply was lost, and so was any way to tell whether the provider acted."""

    error: ProviderError


def new_tag() -> str:
    return f"trio-agents-{secrets.token_hex(12)}"


@attrs.define
class Creation(Generic[T]):
    """One thing that we ask a provider to make."""

    tag: str = attrs.Factory(new_tag)
    made: T | None = None
    in_doubt: bool = False
    """Whether it may exist, though we have not heard so."""

    async def attempt(
        self, account: Account, make: Callable[[], Awaitable[T]], find: Find[T], grace: float
    ) -> T:
        """Make it, once. If the reply is lost, look for it.

        Once cancelled, this waits ``grace`` seconds more for the reply. The provider would go on
        without us, and a search might come too early to find what it made.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        self.in_doubt = True
        try:
            async with finishing(grace):
                self.made = await account.perform(make)
        except ProviderError as error:
            self.in_doubt = _may_have_acted(error)
            try:
                await self.resolve(account, find)
            except (ProviderError, Unidentifiable):
                raise InDoubt(error) from error
            if self.made is None:
                raise
        assert self.made is not None
        return self.made

    async def resolve(self, account: Account, find: Find[T]) -> T | None:
        """What was made, if anything. Raises `ProviderError` or `Unidentifiable` if unknown."""
        if self.made is None and self.in_doubt:
            self.made = await account.perform(find, self.tag)
        return self.made


def _may_have_acted(error: ProviderError) -> bool:
    if not error.was_sent:
        return False
    if error.status is None or error.status < 300:
        return True
    return error.status >= 500 and error.status not in _TURNED_AWAY


class RemoteFile:
    """An upload or a cache, which is deleted when the last of its holders lets go.

    A holder is an `open_sources` block, or a batch job that reads it. A job that a snapshot owns
    never lets go, so what it reads outlives the block. Whoever collects that job takes it over.
    """

    def __init__(self, account: Account, holder: Hashable, *, is_cache: bool = False) -> None:
        self.account = account
        self.holders = {holder}
        self.is_cache = is_cache
        self.expires = math.inf
        """By Trio's clock."""
        self.is_unavailable = False
        """The provider would not make it. Until it ``expires``, requests do without."""
        self.error: Exception | None = None
        self._creation: Creation[Remote] = Creation()
        self._is_done = False
        self._progress: dict[str, object] | None = None
        self._changed = trio.Event()
        self._reporter = trio.Lock()

    @classmethod
    def take_over(
        cls, account: Account, holder: Hashable, id: str, *, is_cache: bool
    ) -> RemoteFile:
        """Hold something that a snapshot names."""
        file = _known().get((account.model.provider, id))
        if file is None:
            file = cls(account, holder, is_cache=is_cache)
            file._creation.made = Remote(id)
            _known()[account.model.provider, id] = file
        file.holders.add(holder)
        return file

    @property
    def remote(self) -> Remote:
        assert self._creation.made is not None
        return self._creation.made

    @property
    def may_exist(self) -> bool:
        return self._creation.made is not None or self._creation.in_doubt

    async def upload(self, content: Content, wanted: float) -> None:
        """Upload ``content`` for ``wanted`` seconds, and wait until a request can use it."""

        def report(sent: int, total: int) -> None:
            self._progress = {"upload": content.name, "sent": sent, "total": total}
            self._notify()

        account = self.account
        watched = attrs.evolve(content, report=report)
        await self.create(functools.partial(account.upload, watched), account.lifetime(wanted))
        limit = account.model.limits.progress_timeout
        with trio.move_on_after(limit):
            self._creation.made = await account.perform(account.ready, self.remote)
            return
        raise ProviderError(
            f"The provider was still processing {content.name} after {limit:g} s. "
            "Raise Limits(progress_timeout=)."
        )

    async def create(self, make: Callable[[str, int], Awaitable[Remote]], lifetime: int) -> None:
        """Have it made by ``make(tag, lifetime)``."""
        self.expires = trio.current_time() + lifetime
        tagged = functools.partial(make, self._creation.tag, lifetime)
        try:
            remote = await self._creation.attempt(self.account, tagged, self._find, _GRACE)
        except InDoubt as doubt:
            raise doubt.error from None  # a second one would do no harm, as both will expire
        _known()[self.account.model.provider, remote.id] = self

    async def _find(self, tag: str) -> Remote | None:
        if self.is_cache and isinstance(self.account, GeminiAccount):
            return await self.account.find_cache(tag)
        return await self.account.find_upload(tag)

    def finish(self) -> None:
        """It has been made, or has an ``error``, or is unavailable. This ends each `wait`."""
        self._is_done = True
        self._notify()

    async def wait(self, ctx: Context) -> None:
        if self._is_done:
            return
        # One of the requests that wait tells its reader of the progress, for all of them.
        async with self._reporter:
            while self._progress is not None or not self._is_done:
                progress, self._progress = self._progress, None
                if progress is None:
                    await self._changed.wait()
                else:
                    await ctx.emit(progress)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    def lasts(self, seconds: float) -> bool:
        return self.error is None and self.expires > trio.current_time() + seconds

    async def has_gone(self) -> bool:
        """Ask whether it has expired early, or been deleted by someone else."""
        if self.lasts(0) and not await self.account.perform(self.account.exists, self.remote.id):
            self.expires = -math.inf
        return not self.lasts(0)

    async def release(self, holder: Hashable) -> None:
        """Let go. The last to do so deletes it, shielded and bounded, and logs a failure."""
        self.holders.discard(holder)
        if self.holders or not self.may_exist:
            return
        self.expires = -math.inf
        with cleaning_up(lambda: f"Could not delete {self}, which is left to expire"):
            remote = await self._creation.resolve(self.account, self._find)
            if remote is None:
                logger.warning("Found no trace of %s. If it was made, it will expire.", self)
            else:
                await self.account.perform(self.account.delete, remote.id)

    def __str__(self) -> str:
        made = self._creation.made
        name = f"tagged {self._creation.tag}" if made is None else made.id
        kind = "cache" if self.is_cache else "upload"
        return f"the {kind} {name} at {self.account.model.provider}"


async def release_all(files: Iterable[RemoteFile], holder: Hashable) -> None:
    """Release them together, so that a provider that is down costs only one wait."""
    with trio.CancelScope(shield=True):
        async with open_nursery() as nursery:
            for file in files:
                nursery.start_soon(file.release, holder)


def _known() -> weakref.WeakValueDictionary[tuple[str, str], RemoteFile]:
    _KNOWN.set(_KNOWN.get(weakref.WeakValueDictionary()))
    return _KNOWN.get()
