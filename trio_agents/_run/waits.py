"""Telling whether a task is in a wait that leads nowhere, as long as the parked stages stay parked.

A parked stage never releases its locks. A sibling that waits for one of those would keep the run
from pausing for ever. Trio has no public way to ask what a task waits for, so this file, and no
other, reads frames: it looks for the lock among them, and then asks the lock who holds it.

Only what is *known* to lead nowhere counts. Nobody can say who will set an event or feed a channel,
so those are waited for, unless they are inside `Context.idle`.
"""

from __future__ import annotations

import functools
import itertools
import traceback
from collections.abc import Collection, Mapping
from types import CodeType, FrameType

import attrs
import trio
from trio.lowlevel import Task

_NURSERY_MANAGER = type(trio.open_nursery(strict_exception_groups=True))
_WAITED_ON = (
    trio.Lock,
    trio.StrictFIFOLock,
    trio.CapacityLimiter,
    trio.Semaphore,
    _NURSERY_MANAGER,
)


@attrs.frozen(eq=False, repr=False, slots=False)
class Idle:
    """One block of `Context.idle`."""

    task: Task
    nurseries_outside: int
    holders: Collection[object] | None
    """If given, a pause that nobody asked for passes over it only when one of these has parked."""


@attrs.define(eq=False, repr=False, slots=False)
class Standstill:
    """One look at a run. It holds if every working task that it is shown is at a dead end."""

    _parked: Collection[Task]
    """The tasks of the invocations that have parked, or that wait for one which has."""
    _idle: Mapping[Task, Idle]
    waits: set[object] = attrs.Factory(set)
    """Something for each wait that stays the same for as long as that wait lasts."""
    _stuck: set[Task] = attrs.Factory(set)
    _holders: set[object] = attrs.Factory(set)

    def add(self, task: Task, nurseries_outside: int) -> bool:
        """Whether ``task``, and all in the nurseries that it has opened since, may be stuck."""
        tasks = [(task, nurseries_outside)]
        for each, outside in tasks:
            idle = self._idle.get(each)
            if idle is not None:
                self.waits.add(idle)
            elif not self._add_wait(each):
                return False
            self._stuck.add(each)
            end = None if idle is None else idle.nurseries_outside
            nurseries = each.child_nurseries[outside:end]
            tasks += [(child, 0) for nursery in nurseries for child in nursery.child_tasks]
        return True

    def holds(self) -> bool:
        return self._holders <= {*self._parked, *self._stuck}

    def _add_wait(self, task: Task) -> bool:
        waited_on = None
        frames = [frame for frame, _ in task.iter_await_frames()]
        while frames and _package(frames[-1]) == "trio":
            frame = frames.pop()
            if waited_on is None and isinstance(frame.f_locals.get("self"), _WAITED_ON):
                waited_on = frame.f_locals["self"]
                self.waits.add(frame)
        if isinstance(waited_on, trio.Semaphore):
            # It has no holder. But a function that waits here is likely to be what holds it.
            own = itertools.takewhile(lambda each: _package(each) != "trio_agents", frames[::-1])
            return any(each.f_code in self._parked_in for each in own)
        if isinstance(waited_on, trio.CapacityLimiter):
            holders = set(waited_on.statistics().borrowers)
        elif isinstance(waited_on, trio.Lock | trio.StrictFIFOLock):
            holders = {waited_on.statistics().owner}
        else:
            return waited_on is not None  # at the end of a nursery, whose tasks decide
        self._holders |= holders
        return bool(holders) and task not in holders  # or else it is about to have it

    @functools.cached_property
    def _parked_in(self) -> set[CodeType]:
        frames = [frame for task in self._parked for frame, _ in task.iter_await_frames()]
        if trio.lowlevel.current_task() in self._parked:  # it is running, so it awaits nothing
            frames += [frame for frame, _ in traceback.walk_stack(None)]
        return {frame.f_code for frame in frames}


def _package(frame: FrameType) -> str:
    module: str = frame.f_globals.get("__name__", "")
    return module.partition(".")[0]
