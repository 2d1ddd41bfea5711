"""When a run's journal is saved: as changes to a `Saver`, and whole to ``on_checkpoint``.

Both come from the same parts, which the journal's `ChangeLog` keeps in memory.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from trio_agents._format.parts import ROOT, Changes, details
from trio_agents._format.snapshot import Snapshot, contents_of
from trio_agents._journal.journal import Journal

LAST_CHECKPOINT_SECONDS = 10


class Saver(Protocol):
    async def append(self, changes: Changes) -> None:
        """Apply all of ``changes`` or none, in a bounded time. If this raises, the run ends.

        It is awaited before every effect, even with no changes, so that it can refuse the effect.
        Calls never overlap. After a call that was cancelled, its changes come again.
        """


class Checkpoints:
    """Saves one at a time. Branches that ask while one is being saved share the next."""

    def __init__(
        self,
        journal: Journal,
        on_checkpoint: Callable[[Snapshot], Awaitable[object]] | None,
        store: Saver | None,
        resumed: Snapshot | None,
    ) -> None:
        """If the run is ``resumed`` from a snapshot, the store holds exactly that."""
        self._journal = journal
        self._on_checkpoint = on_checkpoint
        self._store = store
        self.has_header = store is not None and resumed is not None
        journal.log.watch({} if resumed is None else contents_of(resumed).parts)
        self._log = journal.log
        self._lock = trio.Lock()
        self._is_sealed = False
        self._at_pause: Changes = {}
        self._steps = 1
        self._steps_shown = 0
        self._saves_begun = 0
        self._saves_done = 0

    def count_step(self) -> None:
        """Note that something has been done which is worth a whole snapshot."""
        self._steps += 1

    @property
    def is_due(self) -> bool:
        return self._store is not None or self._steps_shown < self._steps

    async def save(self) -> None:
        """Return once all that has happened so far is saved."""
        steps = self._steps
        begun_before = self._saves_begun
        async with self._lock:
            if self._is_sealed:
                return
            if self._saves_done <= begun_before:
                self._saves_begun += 1
                await self._append()
                self._saves_done = self._saves_begun
            if self._steps_shown < steps:
                await self._show()

    def seal(self) -> None:
        """Save nothing that happens from now on: the run is being cancelled to end it."""
        self._is_sealed = True

    def gather_for_pause(self) -> None:
        """Take the changes of the snapshot just made, before the run's cancellation adds more."""
        self._at_pause = self._log.unsaved.copy()

    async def save_pause(self) -> None:
        await self._append_shielded(self._at_pause)

    async def show_overtaken(self, paused: Snapshot) -> None:
        """If a cancellation has overtaken a pause, its snapshot reaches nobody in any other way."""
        if self._on_checkpoint is not None and 0 < self._steps_shown < self._steps:
            with trio.move_on_after(LAST_CHECKPOINT_SECONDS, shield=True):
                await self._on_checkpoint(paused)

    async def save_last(self) -> None:
        """After a failure or a cancellation, save what finished since the last checkpoint."""
        with trio.CancelScope(shield=True):
            async with self._lock:
                if self._store is not None:
                    await self._append()
                if 0 < self._steps_shown < self._steps:
                    with trio.move_on_after(LAST_CHECKPOINT_SECONDS):
                        await self._show()

    async def save_sent(self) -> None:
        """After a pause, add the messages that were sent before the reader knew of it."""
        root = self._journal.root
        parts = details(ROOT, None, root.notes.items(), root.stored_sent)
        await self._append_shielded({part.slot: part for part in parts})

    async def _append_shielded(self, changes: Changes) -> None:
        if self._store is not None:
            with trio.CancelScope(shield=True):
                await self._store.append(changes)

    async def _append(self) -> None:
        self._journal.gather(settled=False)
        self.has_header = True
        changes, self._log.unsaved = self._log.unsaved, {}
        try:
            if self._store is not None:
                await self._store.append(changes)
        except BaseException:
            self._log.unsaved = changes | self._log.unsaved  # they may not have been written
            raise

    async def _show(self) -> None:
        steps = self._steps
        if self._on_checkpoint is not None:
            await self._on_checkpoint(self._journal.snapshot(settled=False))
        self._steps_shown = steps
