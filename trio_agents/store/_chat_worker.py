"""A chat's serving block, whose runs stop when their user has left."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import AsyncIterator
from typing import Any

import sqlalchemy as sa
import trio

from trio_agents._format.values import restore
from trio_agents._nursery import open_nursery
from trio_agents._run.channel import Channel
from trio_agents._run.invocation import Runnable
from trio_agents._run.start import Options, Start
from trio_agents.store import _mail, _minutes, _queue
from trio_agents.store._binding import Binding
from trio_agents.store._chat_run import ChatRun
from trio_agents.store._intake import Order
from trio_agents.store._minutes import Step
from trio_agents.store._nearby import WATCHED_SECONDS, nearby
from trio_agents.store._queue import Claim, Offer, Submission
from trio_agents.store._tables import RUNS, id_of, read_value
from trio_agents.store._turns import Outdated, Replaced
from trio_agents.store._watch import Watch
from trio_agents.store._worker import ServedRun, Worker, submit

POSTED = "post "
"""Starts the id of a run that a post has submitted."""
CARRYING_OUT_SECONDS = 30
"""For how long a call that a page has approved outlasts that page."""
_ANY_SHAPE = b"any"
_PASS_SECONDS = 2
"""For how long a run that fits none of a worker's flows is left to the other workers."""
_LOG = logging.getLogger("trio_agents.store")


class ChatWorker(Worker):
    """It takes each run of its queue, and sees afterwards which of its flows fits.

    If none does, another worker's may, as during a deploy. But a page must not wait for ever for a
    flow that is gone. So it puts the run back once, and refuses it if nobody has taken it by then.
    """

    def __init__(self, binding: Binding, linger: float | None, limit: int, drain: float) -> None:
        terms: dict[str, Any] = {"limit": limit, "drain": drain, "queue": binding.queue}
        super().__init__(binding.database, [], [], binding.defaults, **terms)
        name = _queue.name_in(binding.queue, binding.label)
        self._offers = {name: Offer(name, _ANY_SHAPE, [_ANY_SHAPE])}
        self._flows = {(name, _ANY_SHAPE): binding.flow}
        self._binding = binding
        self._linger = math.inf if linger is None else linger

    def passes_over(self, id: bytes) -> bool:
        """Leave this key to others for a while, unless that has just been tried."""
        now = trio.current_time()
        self._passed = {
            key: end for key, end in self._passed.items() if now < end + _PASS_SECONDS * 5
        }
        if self._passed.pop(id, None) is not None:
            return False
        self._passed[id] = now + _PASS_SECONDS
        return True

    async def submit(self, thread: Binding, input: object, run_id: str, order: Any) -> None:
        """``order`` is the other fields of an `Order`."""
        await submit(thread, Order(input, Options(run_id=run_id), **order), self)

    def make_run(self, flow: Runnable, claim: Claim) -> ServedRun:
        run = _ServedChatRun(self.database, flow, claim, self.options)
        assert self._binding.teller is not None
        run.for_chat(self._binding.teller())
        run.worker = self
        if claim.run_id.startswith(POSTED) and not claim.was_woken:
            run.linger = self._linger
        return run


class _ServedChatRun(ServedRun, ChatRun):
    linger: float | None = None
    """``None`` unless a post has started it."""
    worker: ChatWorker
    _is_served = True

    async def begin(self, channel: Channel | None) -> Start:
        self._seen: float | None = None
        self._is_abandoned = trio.Event()
        try:
            start = await super().begin(channel)
        except Outdated:
            if self.worker.passes_over(self._address.id):
                self.drain(-math.inf)  # which puts it back in the queue
                await trio.lowlevel.checkpoint()
            raise
        if self.claim.attempt > 1 and not self.claim.was_woken:  # its page's server may have died
            await _minutes.note_missed(self._address)
        return start

    async def perform(self, start: Start) -> Any:
        async with open_nursery() as nursery:
            nursery.start_soon(self._stop_when_abandoned)
            try:
                return await super().perform(start)
            finally:
                nursery.cancel_scope.cancel()

    async def _stop_when_abandoned(self) -> None:
        await self._is_abandoned.wait()
        await _mail.stop(self._address, self.claim.run_id)

    def hear(self, letters: dict[str, bytes], is_stopped: bool, unwatched: float) -> None:
        super().hear(letters, is_stopped, unwatched)
        now, address = trio.current_time(), self._address
        if unwatched < WATCHED_SECONDS or nearby(self._database).followers[address.id]:
            self._seen = now
        elif self.linger is not None and not self._is_draining:
            if self._seen is None and now < self._began + 1:
                return  # its post may have yet to start watching
            if self._seen is None:
                # Its page may have left while it waited for room. After a takeover, it is the
                # server that left.
                has_left = self.claim.attempt == 1 and unwatched < math.inf
                self._seen = now - unwatched + WATCHED_SECONDS if has_left else now
            patience = 0 if self._mailbox.is_knocked else self.linger
            if self.teller.is_carrying_out:  # or the approval would be used up for nothing
                patience = max(patience, CARRYING_OUT_SECONDS)
            if now >= self._seen + patience:
                self._is_abandoned.set()

    def report(self, error: Exception) -> None:
        is_refused = isinstance(error, Replaced) or hasattr(error, "status")
        if isinstance(error, Outdated):
            _LOG.warning("The run under the key %r was refused. %s", self._key, error)
        elif self.start is not None or not is_refused:
            super().report(error)

    async def _ending(self, state: str) -> list[Step]:
        is_requeued = state == "interrupted" or (state == "paused" and self._is_draining)
        return [] if is_requeued else await super()._ending(state)

    async def _save(self) -> None:
        # It is the telling task that asks, and a commit waits for that.
        self._save_soon()


async def submitted(binding: Binding, run_id: str) -> tuple[str | None, object]:
    """The label and the input of a run that has not ended."""
    query = sa.select(RUNS.c.input).filter_by(key_id=binding.id, id=id_of(run_id))
    data = await binding.database.transact(lambda c: c.scalar(query), atomic=False)
    given = Submission(None) if data is None else read_value(data, Submission)
    return given.turn, restore(given.input, {}) if given.turn else None


class _Follower(Watch):
    wants_steps = True


@contextlib.asynccontextmanager
async def follow(binding: Binding, run_id: str) -> AsyncIterator[Watch]:
    """A block in which to read a run's steps, and then its last event. It counts as watching."""
    followers = nearby(binding.database).followers
    followers[binding.id] += 1
    try:
        async with _Follower(binding, run_id, wants_log=True).open() as watch:
            yield watch
    finally:
        followers[binding.id] -= 1
        if not followers[binding.id]:
            del followers[binding.id]
