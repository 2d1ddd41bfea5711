"""What all the invocations of one run share, and the ways in which it ends early."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import trio
from trio.lowlevel import ParkingLot

from trio_agents._format.snapshot import RunPaused
from trio_agents._journal.journal import Journal
from trio_agents._run.context import ASIDE
from trio_agents._run.pause import Pause, Work
from trio_agents._run.saving import Checkpoints
from trio_agents._values.errors import ContinuationError


class Run:
    def __init__(self, journal: Journal, checkpoints: Checkpoints | None) -> None:
        self.journal = journal
        self.checkpoints = checkpoints
        """``None`` if nothing saves the run."""
        self.pause = Pause()
        self.guests = OutsideCalls()
        self.token = trio.lowlevel.current_trio_token()
        self.scope = trio.CancelScope()
        self.ending: Exception | None = None
        """Why ``scope`` was cancelled. The root raises it, where no stage can absorb it."""
        self.has_completed = False
        self.has_paused = False
        """Whether the caller gets the snapshot. A failure or a cancellation may yet come first."""
        self.over = trio.Event()
        """Set when the run has ended, in any way, and its last checkpoint is saved."""
        self.savers: trio.Nursery | None = None
        """Where `save_soon` starts its tasks, while the root runs."""
        self.refusal_of_jobs: Exception | None = None
        """If it may own no batch job, what it ends with before one is created."""
        self._is_watched = False
        self._parked = ParkingLot()

    def count_step(self) -> None:
        """Note that something has been done which the next checkpoint must save."""
        if self.checkpoints is not None:
            self.checkpoints.count_step()

    async def checkpoint(self) -> None:
        """Return once all that has happened so far is saved. If that fails, the run ends."""
        if self.checkpoints is None or not self.checkpoints.is_due:
            return
        # A guard may be asking a model about the input, which is not to be stored before it passes.
        if ASIDE.get() and not (self.checkpoints.has_header or self.journal.jobs):
            return
        self.pause.add(1)
        try:
            await self.checkpoints.save()
        except Exception as error:
            await self.abort(error)
        finally:
            self.pause.add(-1)

    def save_soon(self) -> None:
        """Save what has just happened outside the run, without waiting for its next effect."""
        self.count_step()
        if self.savers is not None:
            self.savers.start_soon(self.checkpoint)

    def end(self, ending: Exception) -> None:
        """Cancel the whole run, and have its root raise ``ending``."""
        self.ending = self.ending or ending
        if self.checkpoints is not None:
            self.checkpoints.seal()
        self.scope.cancel()
        self._parked.unpark_all()

    async def abort(self, error: Exception) -> NoReturn:
        """End the whole run with ``error``, past any ``retry`` or ``catch``."""
        self.end(error)
        await trio.lowlevel.checkpoint()
        raise error  # under a shield

    async def wait_for_pause(self, root: Work) -> None:
        """Wait to be cancelled, which one of the waiters sees to. Returns only under a shield."""
        while self.ending is None:
            if self._is_watched:
                await self._parked.park()
                continue
            self._is_watched = True
            try:
                await self.pause.wait_until_still(root, self.journal.has_unreached_approval)
                self._pause_now()
            finally:
                # If this one was cancelled, as a race's loser is, another takes over.
                self._is_watched = False
                self._parked.unpark()
        await trio.lowlevel.checkpoint()

    def _pause_now(self) -> None:
        try:
            snapshot = self.journal.snapshot(settled=True)
            if self.checkpoints is not None:
                self.checkpoints.gather_for_pause()
        except ContinuationError as error:
            self.end(error)
        else:
            self.end(RunPaused(snapshot))


class OutsideCalls:
    """Calls from tasks that inherited an invocation's context, but live in a nursery outside it.

    Such a *guest* joins the run, and yet no cancel scope of the run reaches it. So it gets a scope
    of its own, which its host cancels, and waits for, when it ends.
    """

    def __init__(self) -> None:
        self._by_host: dict[Work, dict[trio.CancelScope, trio.Event]] = {}

    def __contains__(self, host: Work) -> bool:
        return host in self._by_host

    @contextlib.contextmanager
    def visit(self, host: Work) -> Iterator[None]:
        """A block that is cancelled when ``host`` ends, and that it then waits for."""
        guests = self._by_host.setdefault(host, {})
        with trio.CancelScope() as scope:
            guests[scope] = trio.Event()
            try:
                yield
            finally:
                guests.pop(scope).set()
                if not guests:
                    del self._by_host[host]

    def dismiss(self, host: Work) -> None:
        """Cancel the guests of ``host``, and of every invocation below it."""
        if not self._by_host:
            return
        for work in host.walk():
            for scope in self._by_host.get(work, ()):
                scope.cancel()

    async def see_off(self, host: Work) -> None:
        """Dismiss them, and wait until they have gone. This cannot be cancelled."""
        self.dismiss(host)
        with trio.CancelScope(shield=True):
            for gone in list(self._by_host.get(host, {}).values()):
                await gone.wait()
