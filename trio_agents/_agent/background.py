"""Tool calls that go on while their agent takes further turns.

A *task* is the stage of one such call. The call itself is answered at once, so the task has a
record of its own, and a note says what it was asked. A resumed agent starts each noted task again,
and the journal replays what it had finished.

A task's output reaches the model in one way only: as the result of ``wait_for_task``. If the model
does not call that, the agent does so in its name. So the output passes every hook, and is to every
reader, just as a tool's result is. The task is forgotten in the step that records that result.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Mapping
from contextvars import ContextVar
from typing import Any

import attrs
import trio

from trio_agents._agent.conversation import Conversation
from trio_agents._agent.toolsets import TASKS, Block
from trio_agents._journal.record import MISSING, Record, Stored
from trio_agents._journal.storing import recall
from trio_agents._run.context import Context, current_invocation
from trio_agents._run.invocation import Invocation
from trio_agents._run.pause import Branches, Work
from trio_agents._stages.combinators import Errors
from trio_agents._stages.tool import Callee, callee_of, for_the_model, tool
from trio_agents._values.errors import ContinuationError, ToolError
from trio_agents._values.messages import ToolCall, new_call_id

_CANCELLED = "The task was cancelled before it finished. What it had done by then is not undone."

WINDING_UP: ContextVar[object] = ContextVar("winding up", default=None)
"""The slot of a conversation that another run is to go on with, and whose tasks must first end."""


def has_tasks(root: Record) -> bool:
    """Whether an agent in a run has a task whose result its model has not been given."""
    return any(record.key == TASKS and record.notes for record in root.walk())


@attrs.define(eq=False, repr=False)
class _BackgroundTask:
    record: Record
    error: str | None
    """What the model is to be told, if it has failed or been cancelled."""
    output: object = None
    is_claimed: bool = False
    """Whether it has ended, and a call has been made whose result is to be the task's."""
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    ended: trio.Event = attrs.Factory(trio.Event)
    waiters: set[Work] = attrs.Factory(set)

    async def wait(self, waiter: Invocation) -> None:
        """Waiting is not work, or the run could not pause for a task that has parked."""
        waiter.end_grant()  # nor should an overrun in the task wait for this
        self.waiters.add(waiter.work)
        waiter.work.set_parked(not self.ended.is_set())
        try:
            await self.ended.wait()
        finally:
            self.waiters.remove(waiter.work)
            waiter.work.set_parked(False)

    def end(self) -> None:
        self.ended.set()
        for work in self.waiters:  # at once, as the run might be seen to be still before they wake
            work.set_parked(False)


@attrs.define(eq=False, repr=False)
class BackgroundTasks:
    """Those of one invocation of an agent. Each has a note on ``block``, under its name."""

    _block: Block
    _errors: Errors
    _branches: Branches = attrs.field(init=False)
    _tasks: dict[str, _BackgroundTask] = attrs.Factory(dict)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[BackgroundTasks]:
        work = self._block.work
        async with Branches(work) as self._branches:
            work.release()  # the body is the agent's work, and is counted there
            try:
                yield self
            finally:
                work.hold()

    @property
    def _notes(self) -> Mapping[str, Any]:
        return self._block.record.notes

    def __len__(self) -> int:
        return len(self._notes)

    def start(self, name: str, tool: Callee, call: ToolCall) -> str:
        """Start ``call`` as the task ``name``, unless an earlier attempt has. Gives its answer."""
        asked = [call.name, call.arguments]
        while name in self._notes and self._notes[name]["asked"] != asked:
            name += "+"  # a middleware has proceeded twice
        if name not in self._notes:
            Context(self._block).note(name, {"asked": asked})
            self._launch(name, tool)
        return (
            f"It is running in the background, as the task {name}. Go on with other work: you will "
            "get its result when it ends. You may also call wait_for_task, or cancel_task."
        )

    def resume(self, tools: Mapping[str, Callee]) -> None:
        """Start again whatever an earlier attempt has left."""
        for name in sorted(self._notes.keys() - self._tasks.keys()):
            self._launch(name, tools.get(self._notes[name]["asked"][0]))

    async def call_for_results(self, conversation: Conversation) -> None:
        """Add the call that the model has not made, for each task that has ended.

        An agent that has answered, or handed off, first waits for them all. One that is winding up
        cancels them, and those that had finished keep their outputs.
        """
        state, slot = conversation.state, conversation.slot
        if WINDING_UP.get() is slot:
            conversation.cut_turn_short()
            for task in self._tasks.values():
                task.scope.cancel()
                await task.ended.wait()
        elif conversation.has_calls:
            return
        elif state.reply is not None:
            with slot.until_interrupted(state, by_any=True):
                await self._wait_for_all()
            if conversation.has_unheard:
                return
        elif conversation.is_handed_off:
            await self._wait_for_all()
        elif conversation.is_in_mid_reply:
            return
        ended = sorted(name for name, task in self._tasks.items() if task.ended.is_set())
        calls = [ToolCall("wait_for_task", {"task": name}, new_call_id()) for name in ended]
        for name, call in zip(ended, calls, strict=True):
            self._tasks[name].is_claimed = True  # even if a hook refuses, or we would ask for ever
            self._block.note(name, {**self._notes[name], "call": call.id})
        if calls:
            conversation.add_calls(calls)

    async def _wait_for_all(self) -> None:
        for task in self._tasks.values():
            await task.wait(self._block.agent)

    def has_made(self, call: ToolCall) -> bool:
        """Whether it is from `call_for_results`, and so has no effect, and costs nothing."""
        return any(note.get("call") == call.id for note in self._notes.values())

    def _launch(self, name: str, tool: Callee | None) -> None:
        here = Block(self._block, name)
        self._tasks[name] = _BackgroundTask(here.record, self._notes[name].get("error"))
        self._branches.start(self._run, name, tool, here, name=name)

    async def _run(self, name: str, tool: Callee | None, here: Block) -> None:
        task = self._tasks[name]
        async with here:
            try:
                if task.error is None:
                    task.output = await self._perform(name, tool, here)
            except Exception as error:
                told = for_the_model(error, self._errors, here.agent.depth)
                if told is None:
                    raise
                here.record.forget_children()
                task.error = str(told)
                self._block.note(name, {**self._notes[name], "error": task.error})
        task.end()

    async def _perform(self, name: str, tool: Callee | None, here: Block) -> object:
        if tool is None or not tool.is_background:
            return _output_left_in(here.record)
        if any(call.name != tool.source.name for call in _finished_in(here.record)):
            return _output_left_in(here.record)  # the tool's name has gone to another stage
        _, arguments = Context(self._block).noted(name)["asked"]
        with self._tasks[name].scope:
            return await tool.perform(tool.convert(arguments, approved=True), Context(here))
        # The cancellation may have met a stage that had finished, and was being saved or replayed.
        here.record.rewind(renews_budgets=False)
        if not _finished_in(here.record):
            raise ToolError(_CANCELLED)
        return await tool.perform(tool.convert(arguments, approved=True), Context(here))

    def _find(self, name: str) -> _BackgroundTask:
        if name not in self._tasks:
            left = ", ".join(self._tasks) or "none"
            raise ToolError(f"There is no task {name!r}, or you have its result. Left are: {left}.")
        return self._tasks[name]

    @functools.cached_property
    def tools(self) -> list[Callee]:
        async def wait_for_task(task: str) -> object:
            """Wait for a task that is running in the background, and get its result."""
            found, waiter = self._find(task), current_invocation()
            assert waiter is not None
            await found.wait(waiter)
            found.is_claimed = True
            if found.error is not None:
                raise ToolError(found.error)
            return found.output

        async def cancel_task(task: str) -> str:
            """End a task that is running in the background."""
            found = self._find(task)
            found.scope.cancel()
            await found.ended.wait()  # which is work, so that no pause finds it half cancelled
            if found.error != _CANCELLED:
                return "The task had already ended, so nothing was cancelled. Its result follows."
            found.is_claimed = True
            return _CANCELLED

        def then(call: ToolCall, is_error: bool) -> None:
            name = str(call.arguments.get("task"))
            task = self._tasks.get(name)
            if task is not None and task.is_claimed:
                del self._tasks[name]
                self._block.record.forget_child(task.record)
                self._block.note(name, None)

        made = [callee_of(tool(wait_for_task)), callee_of(tool(cancel_task))]
        return [attrs.evolve(each, then=then) for each in made]


def _finished_in(task: Record) -> list[Record]:
    return [child for child in task.children.values() if child.output is not MISSING]


def _output_left_in(task: Record) -> object:
    """That of a task whose tool is gone, and which so cannot be replayed."""
    for call in _finished_in(task):
        try:
            return recall(call, call.output)
        except ContinuationError:  # its class has gone with the tool, but a model reads JSON anyway
            if isinstance(call.output, Stored):
                return call.output.data
    raise ToolError("The task could not be resumed, because its tool is gone.")
