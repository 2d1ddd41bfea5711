"""What a function, a tool or a middleware can know of the invocation that it runs in, and do.

This is the door into a run. The library's own edges use it too, and nothing else.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

import attrs
import trio
from typing_extensions import TypeForm

from trio_agents._convert.jsonable import copy_json
from trio_agents._format.snapshot import RunPaused
from trio_agents._values import checks
from trio_agents._values.approvals import Decision
from trio_agents._values.messages import ToolCall
from trio_agents._values.usage import Usage

if TYPE_CHECKING:
    from trio_agents._run.invocation import Invocation
    from trio_agents._run.jobs import RunJobs, Sending
    from trio_agents._stages.stage import Stage

T = TypeVar("T")

# The invocation that a stage joins if it is called now.
CURRENT: ContextVar[Invocation | None] = ContextVar("invocation", default=None)
ASIDE = ContextVar("aside", default=False)
TOLD = "told"
"""The note of what `Context.tell` has for an agent's next request."""


def current_invocation() -> Invocation | None:
    invocation = CURRENT.get()
    if invocation is None or not invocation.is_open:
        return None
    # A thread inherits the variable, and may have a `trio.run` of its own.
    if not trio.lowlevel.in_trio_run():
        return invocation
    is_ours = invocation.run.token is trio.lowlevel.current_trio_token()
    return invocation if is_ours else None


@attrs.frozen(repr=False)
class Context:
    """One invocation of a stage or a tool. To get it, take a parameter of this type."""

    _invocation: Invocation

    def __repr__(self) -> str:
        return f"<Context {self.path}>"

    @property
    def stage(self) -> Stage[Any, Any]:
        """The stage that is running; for a tool, the agent that called it."""
        stage: Stage[Any, Any] = self._invocation.stage.face
        return stage

    @property
    def path(self) -> tuple[str, ...]:
        """The way from the root to here. A tool's ends with the id of its call."""
        return self._invocation.path

    @property
    def usage(self) -> Usage:
        """What this invocation, and everything under it, has spent so far."""
        return self._invocation.usage

    @property
    def contributions(self) -> Mapping[str, Any]:
        """In a forum, each member's answer in the round before, by name. Elsewhere it is empty."""
        return self._invocation.contributions

    @property
    def idempotency_key(self) -> str:
        """A key that is the same when this invocation is retried or resumed, and unique to it."""
        return self._invocation.key

    @property
    def owner(self) -> str | None:
        """Whom the run is for, if it was told. It is stored, so it is the same whoever resumes."""
        return self._invocation.run.journal.owner

    @property
    def state(self) -> dict[str, Any]:
        """JSON data for one invocation of an agent, which its tools and hooks share.

        It is saved as each tool call and request finishes, and a retried or resumed agent finds it
        as it was then. A function's starts empty on each replay, as the function does.
        """
        return self._invocation.state

    def tell(self, text: str) -> None:
        """From a tool set or a tool: have the agent's model read ``text`` in its next request.

        It comes once, at the end of the conversation, as a tool's result, not in the user's voice.
        """
        checks.instance("tell(text)", text, str, "a string")
        agent = self._invocation.agent
        told = agent.record.notes.get(TOLD, [])
        if text not in told:  # or a block would say it again each time that it is resumed
            agent.note(TOLD, [*told, text])

    async def emit(self, value: object) -> None:
        """Send the reader a `Progress` event, waiting if it is behind. This is a checkpoint."""
        await self._invocation.report(value)

    @overload
    async def ask(self, question: str) -> str: ...
    @overload
    async def ask(self, question: str, output: TypeForm[T]) -> T: ...
    async def ask(self, question: str, output: Any = str) -> Any:
        """Park until a person answers, and return the answer as an ``output``.

        The run pauses with a pending call named ``ask``, whose arguments are the ``question`` and
        the ``schema`` of an answer. Give it `Snapshot.answer`. If ``output`` is ``bool``,
        ``approve``, ``deny`` and the run's ``approver`` answer too. On resuming, the caller runs
        again from the top: the same question gets the same answer, and a changed one is asked anew.

        :raises ToolError: If the question was denied, unless ``output`` is ``bool``.
        """
        from trio_agents._run.decisions import ask  # which builds on this module

        return await ask(self._invocation, question, output)

    def idle(
        self, *, only_if_asked: bool = False, holders: Collection[object] | None = None
    ) -> AbstractContextManager[None]:
        """A block around a wait that a pause need not wait for.

        The pause cancels it, and its stage or tool runs again on resuming. So put it before any
        effect. A thread cannot be cancelled, and is waited for all the same.

        Some waits need no such block: one for a ``trio.Lock`` or a ``CapacityLimiter`` that only
        parked stages of this run hold; one for a ``trio.Semaphore``, in a function that a parked
        stage was also called from; and one for a free thread or a ``RequestLimit``, unless a
        running function or tool would be cancelled with it.

        :param only_if_asked: The wait will end by itself, so only `Session.pause` cuts it short.
        :param holders: For a wait for something shared, the tasks that have it at any moment. A
            function or a tool above is then not cancelled for it, unless one of them has parked.
        """
        return self._invocation.idle(only_if_asked, holders)

    # For middleware, models and blocks

    @staticmethod
    def current() -> Context | None:
        """That of the invocation which a stage would join if it were called now."""
        invocation = current_invocation()
        return None if invocation is None else Context(invocation)

    @staticmethod
    @contextlib.contextmanager
    def outside() -> Iterator[None]:
        """A block in which the stages that are called, and tasks' too, start runs of their own."""
        token = CURRENT.set(None)
        try:
            yield
        finally:
            CURRENT.reset(token)

    @staticmethod
    @contextlib.contextmanager
    def aside() -> Iterator[None]:
        """A block whose stages join the run and its budgets, but reach no reader and no journal."""
        token = ASIDE.set(True)
        try:
            yield
        finally:
            ASIDE.reset(token)

    @property
    def run_id(self) -> str:
        """The run's id, which it keeps when it is resumed."""
        return self._invocation.run.journal.id

    @property
    def inputs(self) -> int:
        """For an agent, how many of its conversation's user messages have come during this run."""
        invocation = self._invocation
        return 0 if invocation.slot is None else invocation.slot.inputs(invocation.record)

    @property
    def ending(self) -> Exception | None:
        """Why the run is cancelling itself, if it is: a `RunPaused`, or what `abort` was given."""
        return self._invocation.run.ending

    @property
    def is_pausing(self) -> bool:
        """Whether the cancellation that is under way, if there is one, is for a pause."""
        return isinstance(self.ending, RunPaused) or self._invocation.is_backing_out

    @property
    def is_replay(self) -> bool:
        """At its start, whether an earlier attempt has left it calls to go through again."""
        record = self._invocation.record
        return bool(record.children or record.outputs)

    @property
    def is_own_task(self) -> bool:
        """Whether the caller is the invocation's own task, whose steps come in a fixed order."""
        return trio.lowlevel.current_task() is self._invocation.work.task

    def count(self, label: str) -> int:
        """0, 1, 2 and so on for each ``label``, starting again with each replay."""
        return self._invocation.record.count(label)

    def noted(self, key: str) -> Any:
        """What `note` was given under ``key``, in this attempt or an earlier one, or ``None``."""
        keeper, key = self._keeper(key)
        return copy_json(keeper.record.notes.get(key))

    def note(self, key: str, value: object) -> None:
        """Keep JSON data for a replay, until this invocation finishes. ``None`` removes it.

        It is saved with the next checkpoint. Start ``key`` with a word of your own.
        """
        keeper, key = self._keeper(key)
        keeper.note(key, copy_json(value))

    def _keeper(self, key: str) -> tuple[Invocation, str]:
        """What is `aside` is in no journal, so the invocation above it keeps its notes."""
        keeper = self._invocation
        while keeper.parent is not None and any(each.is_aside for each in keeper.lineage()):
            keeper, key = keeper.parent, f"{key} {keeper.record.key}"
        return keeper, key

    @property
    def jobs(self) -> RunJobs:
        """For a `Middleware.route`: the providers' jobs that the run's snapshots name."""
        from trio_agents._run.jobs import RunJobs  # which builds on this module

        return RunJobs(self._invocation.run)

    @property
    def sending(self) -> Sending:
        """For a `Middleware.route`: the request's turn, its cost budgets, and taking it back."""
        from trio_agents._run.jobs import Sending  # which builds on this module

        return Sending(self._invocation)

    async def decide(self, call: ToolCall) -> Decision:
        """For a model that runs tools itself: put ``call`` to the run's ``approver``, at once.

        With none, or with no verdict, it is denied. `Middleware.before_effect` hears the outcome.
        """
        from trio_agents._run.decisions import decide_now  # which builds on this module

        return await decide_now(self._invocation, call)

    async def park(self) -> NoReturn:
        """Wait for the run to pause, which cancels this. What called it runs again on resuming."""
        await self._invocation.park_for_good("park()")

    async def abort(self, error: Exception) -> NoReturn:
        """End the whole run with ``error``, past any ``retry`` or ``catch``."""
        await self._invocation.run.abort(error)
