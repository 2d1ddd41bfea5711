"""Holding a key, so that one run at a time writes under it.

A key's row names its holder, by a random token, and says when the lease expires. Anyone may take
a key whose lease has expired. The time decides nothing else: every write starts by updating that
row *where the holder is still us*, in the same transaction. So a process that was stopped for an
hour, and knows nothing of it, cannot write a byte once another has taken over; and if nobody
has, it simply goes on.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import trio

from trio_agents._values.errors import AgentError
from trio_agents.store import _writer
from trio_agents.store._database import Database, DatabaseFault, Setback
from trio_agents.store._nearby import nearby
from trio_agents.store._rows import Writes
from trio_agents.store._tables import ARCHIVE, MARK, id_of, owner_columns, to_bytes
from trio_agents.store._writer import Commit, Found, Look, Summary

_MOMENT = 0.25  # seconds
_SILENT = Summary()
_LOCKED = "another transaction keeps this key locked"

# The lease has no time left. It keeps its holder, so that its last commit can be repeated.
ENDED = -1e9

RUNNING_UNDER: ContextVar[tuple[Database | None, bytes]] = ContextVar("key", default=(None, b""))
"""The id of the current run's key. Once that is erased, the run adds no note and no spending."""


class Busy(AgentError):
    """Another run holds the key. Nothing was changed."""


class Queued(Busy):
    """The key has a submitted run, which comes first."""


class Stopped(AgentError):
    """The run was stopped, or left paused until another took its place."""


class LeaseLost(AgentError):
    """This run's key was taken over or erased, so the run has stopped writing.

    No ``retry`` or ``catch`` absorbs it. The lease is checked before each request, tool and
    function. One that had just passed that check may still start, with the same
    ``ctx.idempotency_key`` that the new holder uses.
    """

    is_taken_over = True  # so clean-up leaves the run's batch jobs to the new holder


def new_token() -> str:
    return os.urandom(16).hex()


def current_key(database: Database) -> bytes | None:
    where, id = RUNNING_UNDER.get()
    return id if where is database else None


def stopped(key: str) -> Stopped:
    return Stopped(f"The run under the key {key!r:.80} was stopped.")


def erased() -> LeaseLost:
    return LeaseLost("This run's key was erased, so the run has stopped.")


def busy(key: str, seconds_left: float) -> Busy:
    return Busy(
        f"Another run holds the key {key!r:.80}. Wait for its end, or stop() it. If its process "
        f"has crashed, the key is free when its lease expires, in {math.ceil(seconds_left)} s."
    )


class Lease:
    """One attempt to hold one key."""

    def __init__(self, database: Database, key: str, claimed: str | None = None) -> None:
        """If the key has been ``claimed`` for a submitted run, that is the token."""
        self._database = database
        self._key = key
        self._id = id_of(key)
        self.token = claimed or new_token()
        self._is_claimed = claimed is not None
        self._renewed = -math.inf, -math.inf  # when that was asked for, by each of `_clocks`
        self._trusted_for = 0.0
        self._is_patient = True
        self.is_held = self._is_claimed
        """Whether we have taken the key, and not yet given it up. It may have been lost."""

    async def read(self, shelves: Sequence[str] = ()) -> Found:
        """Look, without holding the key. If it has a mark in ``shelves``, read the archive."""
        return await self._look(Look(self._id, shelves))

    async def take(self, owner: str | None, marks: Sequence[str], *, only_to_resume: bool) -> Found:
        """Hold the key, and `read` it. Raises `Busy`.

        With ``only_to_resume``, a key that is idle or unknown is only read. Call
        `release_if_possible` afterwards, even if this raises.
        """

        def check(seen: Found) -> None:
            self.is_held = seen.holder == self.token
            if seen.is_queued and not self._is_claimed:
                raise Queued(
                    f"The key {self._key!r:.80} has a submitted run, which comes first. Use "
                    "submit() to queue another, or wait for its result()."
                )
            if self.is_held:
                return
            if seen.seconds_left > 0:
                raise busy(self._key, seen.seconds_left)
            if not (only_to_resume and seen.state in (None, "idle")):
                raise Setback(_LOCKED)

        terms = self._database.lease, only_to_resume, to_bytes(self._key), *owner_columns(owner)
        self.is_held = True  # an attempt that fails may have taken it all the same
        self._renewed = self._clocks()
        try:
            return await self._look(Look(self._id, marks, self.token, terms), check)
        except BaseException:
            self._is_patient = False  # there is no work to save, so no long wait is worth it
            raise

    async def confirm(self) -> None:
        """Raise `LeaseLost` unless the key is ours, and will be for a while yet."""
        if self._age() >= self._trusted_for:
            await self.commit({})

    async def commit(self, writes: Writes, summary: Summary | None = None) -> None:
        """Write, all or nothing, and renew the lease. Raises `LeaseLost`."""
        seconds = self._database.lease
        asked = self._clocks()
        await self._commit(seconds, writes, summary)
        self._renewed = asked
        # It is trusted for a moment, unless the answer was so slow that the lease is running out.
        self._trusted_for = min(self._database.monotonic() - asked[0] + _MOMENT, seconds / 3)

    async def release(self, writes: Writes, summary: Summary | None = None) -> None:
        """Write like `commit`, and give the key up. It is shielded.

        It may be called again, for as long as nobody else has taken the key.
        """
        self._database.let_close(self.token)
        with trio.CancelScope(shield=True):
            await self._commit(ENDED, writes, summary)
        self.is_held = False
        nearby(self._database).ring(self._id)

    async def release_if_possible(
        self, summary: Summary | None = None, writes: Writes | None = None
    ) -> None:
        """For clean-up after another error. A lease that cannot be given up will expire."""
        if self.is_held:
            with contextlib.suppress(AgentError):
                await self.release(writes or {}, summary)
        self.is_held = False

    async def keep(self) -> NoReturn:
        """Renew the lease until cancelled. Raises once it is lost, or may have been."""
        seconds = self._database.lease
        renewed = self._database.monotonic()
        while True:
            await trio.sleep(seconds / 3)
            try:
                await self.commit({})
                renewed = self._database.monotonic()
            except DatabaseFault:
                if self._database.monotonic() - renewed >= seconds:
                    raise

    def _clocks(self) -> tuple[float, float]:
        """The monotonic one stops while the machine sleeps, and the other may be set back."""
        return self._database.monotonic(), (self._database.clock or time.time)()

    def _age(self) -> float:
        return max(now - then for now, then in zip(self._clocks(), self._renewed, strict=True))

    async def _commit(self, seconds: float, writes: Writes, summary: Summary | None) -> None:
        job = Commit(self._id, self.token, seconds, writes, summary or _SILENT)

        def check(was_ours: bool | None) -> None:
            if was_ours is None:
                raise Setback(_LOCKED)
            # If the lease cannot have expired, an attempt whose answer was lost has given it up.
            is_repeat = seconds == ENDED and job.attempts > 1 and self.is_held
            if not (was_ours or (is_repeat and self._age() < self._database.lease)):
                raise LeaseLost(
                    f"The key {self._key!r:.80} was erased, or its lease expired and it was taken "
                    "over, so this run has stopped. If the process was only slow, give Store() a "
                    "longer lease=."
                )

        await self._submit(job, check)

    async def _submit(self, job: Look | Commit, check: Callable[[Any], None]) -> Any:
        """Once it has waited for the database in vain, its clean-up hardly waits."""
        try:
            outcome = await self._database.submit(_writer.perform, job, check, self._is_patient)
        except DatabaseFault:
            self._is_patient = False
            raise
        self._is_patient = True
        return outcome

    async def _look(self, job: Look, check: Callable[[Found], None] = lambda _: None) -> Found:
        found: Found = await self._submit(job, check)
        is_archived = any(shelf in found.rows for shelf in job.shelves if shelf.startswith(MARK))
        return await self.read([ARCHIVE]) if is_archived else found
