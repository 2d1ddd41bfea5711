"""Deciding when a run can go no further, and so must pause.

Why not an exception
--------------------

A call that needs approval cannot raise "paused": its nursery would cancel the siblings in the
middle of their effects, and a ``retry`` or a ``catch`` would swallow it. So it *parks*: it waits,
and the rest of the run goes on. Once nothing else can go on, one of the parked calls takes a
snapshot and cancels the whole run, whose root then raises `RunPaused`.

How it knows
------------

The run counts its units of work, and pauses when the count is zero. Each invocation has a `Work`,
and these form a tree. A unit is either of:

- An open invocation that has no open child, and is not parked. A caller thus lends its unit to the
  stage that it awaits, and has it back in the same step in which that stage ends.
- A *hold*, which covers work that no invocation shows: a branch that is about to start, a failure
  on its way to its nursery (see `Branches`), or a checkpoint being saved.

For the library's own nurseries that count is exact. *No clock decides that working code may be
cancelled.* But two cases need more than the count:

- A stage may be in a wait that leads nowhere, such as for a lock that a parked one holds (see
  `waits`). It counts as work, but will never move. Nothing tells us when a task begins to wait, so
  we look now and then, and the run also pauses when that is all the work there is.
- A function may open a nursery of its own and call stages from there. Those calls are *loose*: the
  function has lent its unit, but may only be asleep, and about to call another stage. While a loose
  call is open, the run must stay still for `LOOSE_SECONDS`. That cancels only a function with a
  parked call under it, which runs again in any case.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from types import TracebackType
from typing import Any, Self

import trio
from trio.lowlevel import ParkingLot, enable_ki_protection

from trio_agents._nursery import open_nursery
from trio_agents._run.waits import Idle, Standstill

LOOSE_SECONDS = 1
APPROVED_LOOSE_SECONDS = 60
"""In place of `LOOSE_SECONDS`, while a replay has yet to reach a call that was approved."""

_FIRST_LOOK_SECONDS = 0.001
_LOOK_SECONDS = 0.25
_WARN_SECONDS = 60

logger = logging.getLogger("trio_agents")


class Pause:
    """A run's count of work, and the request to stop adding to it."""

    def __init__(self) -> None:
        self.is_requested = False
        """Whether each stage is to park before its next effect."""
        self.count = 0
        self.loose_calls = 0
        self.idle: set[Idle] = set()
        self._changed = ParkingLot()

    def add(self, units: int) -> None:
        self.count += units
        if units and self._changed:
            self._changed.unpark_all()

    async def wait_until_still(self, root: Work, expects_more: Callable[[], bool]) -> None:
        """Return, without a checkpoint after it, at a moment when the run can go no further."""
        await trio.lowlevel.checkpoint()
        interval = _FIRST_LOOK_SECONDS
        busy_since: dict[Work, float] = {}
        while True:
            if not await self._is_still(root):
                busy_since = _warn_of_slow(root, busy_since)
                with trio.move_on_after(interval):
                    await self._changed.park()
                    while self.count:
                        await self._changed.park()
                interval = min(2 * interval, _LOOK_SECONDS)
                continue
            if self.loose_calls == 0:
                return
            with trio.move_on_after(APPROVED_LOOSE_SECONDS if expects_more() else LOOSE_SECONDS):
                await self._changed.park()
                continue
            if await self._is_still(root):
                return

    async def _is_still(self, root: Work) -> bool:
        if self.count == 0:
            return root.is_open
        waits = self._dead_ends(root)
        if not waits:
            return False
        for _ in range(2):  # a task that has just been woken gets its turn, and leaves its wait
            await trio.lowlevel.checkpoint()
        return root.is_open and (self.count == 0 or self._dead_ends(root) == waits)

    def _dead_ends(self, root: Work) -> set[object]:
        """The waits that the work is in, if all of them lead nowhere. Otherwise none."""
        works = root.walk()
        busy = [work for work in works if work.is_busy]
        if len(busy) < self.count:  # the rest are holds
            return set()
        parked = {work.task for work in works if work.is_open} - {work.task for work in busy}
        idle = [
            each
            for each in self.idle.copy()
            if self.is_requested or each.holders is None or parked.intersection([*each.holders])
        ]
        look = Standstill(parked, {each.task: each for each in idle})
        if all(look.add(work.task, work.nurseries_outside) for work in busy) and look.holds():
            return look.waits
        return set()


def _warn_of_slow(root: Work, busy_since: dict[Work, float]) -> dict[Work, float]:
    """Name, once, each function or tool that has kept the pause waiting for long."""
    now = trio.current_time()
    busy = [work for work in root.walk() if work.is_busy and work.name is not None]
    busy_since = {work: busy_since.get(work, now) for work in busy}
    for work in busy:
        if now - busy_since[work] >= _WARN_SECONDS:
            busy_since[work] = math.inf
            logger.warning(
                "The run cannot pause until %r finishes. If that waits for a stage which has "
                "parked, put its wait inside `with ctx.idle():`.",
                work.name,
            )
    return busy_since


class Work:
    """One invocation's place in the count, from `open` to `close`."""

    is_open = False
    is_loose = False
    name: str | None = None
    """That of the function or the tool, once users' code runs in it."""
    deputy: trio.lowlevel.Task | None = None
    """The task that makes a call for it, if its own code runs on asyncio."""
    _is_parked = False
    _set_aside = 0
    holds = 0

    def __init__(self, pause: Pause, parent: Work | None) -> None:
        self.parent = parent
        self._pause = pause
        self.children: set[Work] = set()

    @property
    def is_busy(self) -> bool:
        return self.is_open and not self._is_parked and len(self.children) == self._set_aside

    def open(self) -> None:
        self.task = trio.lowlevel.current_task()
        self.nurseries_outside = len(self.task.child_nurseries)
        self.is_open = True
        self._pause.loose_calls += self.is_loose
        parent = self.parent
        if parent is None or not parent.is_busy:
            self._pause.add(1)
        if parent is not None:
            parent.children.add(self)

    def close(self) -> None:
        self.is_open = False
        self._pause.loose_calls -= self.is_loose
        parent = self.parent
        if parent is not None:
            parent.children.remove(self)
        if parent is None or not parent.is_busy:
            self._pause.add(-1)

    def hold(self, units: int = 1) -> None:
        self.holds += units
        self._pause.add(units)

    def release(self, units: int = 1) -> None:
        self.hold(-units)

    def set_parked(self, is_parked: bool) -> None:
        was_busy = self.is_busy
        self._is_parked = is_parked
        self._pause.add(self.is_busy - was_busy)

    @contextlib.contextmanager
    def beside_parent(self) -> Iterator[None]:
        """A block in which this only holds its tasks, and its parent goes on in the same task.

        The parent has its unit back, and what those tasks call is counted apart from it.
        """
        parent = self.parent
        assert parent is not None
        outside = parent.nurseries_outside
        parent.nurseries_outside = len(parent.task.child_nurseries)
        self._stand_aside(parent, True)
        try:
            yield
        finally:
            self._stand_aside(parent, False)
            parent.nurseries_outside = outside

    def _stand_aside(self, parent: Work, is_aside: bool) -> None:
        was_busy = parent.is_busy
        parent._set_aside += 1 if is_aside else -1
        self._pause.add(parent.is_busy - was_busy)
        self.set_parked(is_aside)

    def is_all_parked(self) -> bool:
        return not any(work.is_busy or work.holds for work in self.walk())

    def walk(self) -> list[Work]:
        works = [self]
        for work in works:
            works += work.children
        return works

    # Its tasks

    def own_nurseries(self) -> list[trio.Nursery]:
        return self.task.child_nurseries[self.nurseries_outside :]

    def is_sequential(self) -> bool:
        """Whether the caller is this invocation's own task, and that has opened no nursery."""
        return trio.lowlevel.current_task() is self.task and not self.own_nurseries()

    def is_in_order(self) -> bool:
        """Whether a call made now comes at a fixed place among its calls."""
        task = trio.lowlevel.current_task()
        return self.is_sequential() or (task is self.deputy and not task.child_nurseries)

    def owns_current_task(self) -> bool:
        task = trio.lowlevel.current_task()
        nursery = None
        while task is not self.task:
            nursery = task.parent_nursery
            if nursery is None:
                return False
            task = nursery.parent_task
        return nursery is None or nursery in self.own_nurseries()


class Branches:
    """The nursery in which the library runs stages at once, keeping the count of work exact.

    Its body, which starts the branches, is work except in `next_end`. So is a task that has not had
    its first turn, and a failure or a win until the parent can act on it. Without a hold for each,
    a parked sibling would find the count at zero in between, and pause a run that has more to do.
    """

    def __init__(self, work: Work) -> None:
        self.running = 0
        self._work = work
        self._holds = 0
        self._body = ParkingLot()
        self._body_has_hold = False

    @enable_ki_protection
    async def __aenter__(self) -> Self:
        self._manager = open_nursery()
        self._nursery = await self._manager.__aenter__()
        self._hold_for_body(True)
        return self

    @enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        if error is None:
            self._hold_for_body(False)
        try:
            return await self._manager.__aexit__(kind, error, traceback)
        finally:
            self._work.release(self._holds)
            error = None  # or the traceback would keep itself alive through this frame

    def start(
        self, function: Callable[..., Awaitable[object]], *arguments: Any, name: str | None = None
    ) -> None:
        """Start a branch, which must open its invocation before it first waits."""
        self.running += 1
        self._hold(1)
        self._nursery.start_soon(self._branch, function, arguments, name=name or function)

    def cancel(self) -> None:
        self._hold(1)
        self._nursery.cancel_scope.cancel()

    async def next_end(self) -> None:
        """Wait until a branch ends. That passes its unit of work to the body."""
        self._hold_for_body(False)
        try:
            await self._body.park()
        finally:
            self._hold_for_body(True)

    async def _branch(self, function: Callable[..., Awaitable[object]], arguments: Any) -> None:
        self._hold(-1)
        try:
            await function(*arguments)
        except BaseException:
            self._hold(1)
            raise
        self.running -= 1
        if self._body:
            self._hold_for_body(True)
            self._body.unpark()

    def _hold_for_body(self, has_hold: bool) -> None:
        self._hold(has_hold - self._body_has_hold)
        self._body_has_hold = has_hold

    def _hold(self, units: int) -> None:
        self._holds += units
        self._work.hold(units)
