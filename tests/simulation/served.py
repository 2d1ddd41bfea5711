"""Users who submit their runs, and watch them from whichever process they come to."""

import contextlib
import functools

import trio

from tests.simulation import checks, machines
from tests.simulation.ways import OUTCOMES, StoreUser
from tests.simulation.world import Note
from trio_agents.store import DatabaseFault
from trio_agents.store._tables import LOG, LOG_SECONDS


async def host(process, make_block):
    """Keep a serving block open, until a deploy or a crash."""
    with process.running():
        while not process.is_leaving.is_set():
            with contextlib.suppress(DatabaseFault):  # it does not start without its database
                async with make_block(process):
                    await process.is_leaving.wait()


async def check_that_logs_expire(world, block):
    """Once all blocks have been left. A block sweeps as it is entered."""
    await trio.sleep(LOG_SECONDS + 1)
    async with block:
        left = machines.query(f"SELECT name FROM trio_agents_rows WHERE name LIKE '{LOG}%'")
    world.expect(not left, f"{len(left)} rows of a log are left")


class ServedUser(StoreUser):
    _is_due = False
    """Whether it has yet to be submitted, as far as the user knows."""
    _has_ended = False
    _has_decided = False
    _is_sending = False

    async def say(self, task):
        self._run_id, self._is_due, self._has_ended = task.name, True, False
        await self.go_on(task)

    async def go_on(self, task):
        if self._has_ended and not self._has_decided:
            if not task.began and self.scenario.reshapes and self.converses:
                self.outcome = "overtaken"  # to a flow of another shape, it would be a new message
                return
            self._run_id, self._is_due = None if task.began else f"{self._run_id} again", True
        self._has_ended = self._has_decided = False
        async with self.among_others() as others:
            self.lurk(others, "stop", lambda: self.stop(task))
            self.outcome = await self.attempt(functools.partial(self._watch, task))
        self.may_move_on = not self._is_due and (self.converses or self._has_ended)

    async def _submit(self, task, bound):
        task.is_stopped = False
        if self._run_id is None:
            return await bound.submit()
        restart = not self.converses and not task.began and await bound.snapshot() is not None
        if restart:
            self.mishaps.happen(self.name, "restart")
        return await bound.submit(task.text, run_id=self._run_id, restart=restart)

    async def _watch(self, task, process, nursery):
        bound = self.bound(process)
        if self._is_due:
            self._run_id, self._is_due = await self._submit(task, bound), False
        self.lurk(nursery, "copy", lambda: bound.submit(task.text, run_id=self._run_id))
        if self.converses:
            self.lurk(nursery, "message", lambda: self._send(bound, task, False))
            self.lurk(nursery, "interruption", lambda: self._send(bound, task, True))
        events = []
        with trio.CancelScope() as scope:
            self.lurk(nursery, "cancel", scope.cancel)
            async with bound.watch(run_id=self._run_id) as watched:
                events = [event async for event in watched]
        if not events or not process.is_alive:
            return "cut"
        checks.events_are_nested(self.world, events)
        self._has_ended = True
        self.take_note_of(events[-1], task, process)
        return OUTCOMES[type(events[-1])]

    async def _send(self, bound, task, interrupt):
        if not task.began:  # an earlier run might hear it
            return
        if self._is_sending:  # two that are on their way at once have no order
            return
        text = self.new_note(task)
        task.notes.append(note := Note(text))
        self.world.log(self.name, f"sends {text!r}")
        self._is_sending = True
        try:
            with contextlib.suppress(trio.ClosedResourceError):
                await bound.send(text, interrupt=interrupt)
                note.is_stored = True
        finally:
            self._is_sending = False

    async def decide(self, task):
        self._has_decided = await super().decide(task)
