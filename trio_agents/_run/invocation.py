"""One invocation of a stage or a tool: a node in a run's tree, and what it may do there.

How it works
------------

An *invocation* is one call of a stage, or of a tool. It is open for the length of an ``async with``
block, during which the context variable `CURRENT` names it. A stage that is called in that block
becomes its child, and inherits its reader, middleware, budgets and approver. That is all that
makes a plain ``await`` inside a function part of the run.

An invocation holds little itself. What it has done is on its `Record`, which outlives it. Whether
it is working is on its `Work`, which decides when the run pauses.

Every *effect*, a request or a tool call, goes through `Invocation.announce`, in this order:

1. Save a checkpoint, so that a crash cannot forget what came before.
2. Park, if the run has been asked to pause.
3. Reserve the effect from every budget above, so that limits are exact under concurrency.
4. Tell the reader, and wait until it asks for the next event. A reader who leaves stops it here.

Nothing waits between the last step and the effect. Having one such gate is what lets the promises
hold for every combinator, including those that users write.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NoReturn

import attrs
import trio
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from trio_agents._format.events import Event, Progress, RequestStarted, ToolStarted
from trio_agents._graph.node import Node
from trio_agents._journal import storing
from trio_agents._journal.record import Record, Stored
from trio_agents._run import budgets
from trio_agents._run import middleware as hooks
from trio_agents._run.channel import Channel
from trio_agents._run.context import CURRENT, Context
from trio_agents._run.conversation import SharedConversation, speaker_of
from trio_agents._run.pause import Work
from trio_agents._run.run import Run
from trio_agents._run.waits import Idle
from trio_agents._values.approvals import PendingCall
from trio_agents._values.budget import Budget
from trio_agents._values.callbacks import call
from trio_agents._values.continuation import Continuation
from trio_agents._values.errors import AgentError
from trio_agents._values.messages import UserMessage
from trio_agents._values.usage import Usage

_STATE = "state"


@attrs.frozen(eq=False, repr=False, slots=False)
class Runnable(Node):
    """A stage as a run needs it."""

    middleware: tuple[hooks.Middleware, ...] = attrs.field(default=(), kw_only=True)
    face: Any = attrs.field(default=None, init=False)
    """The `Stage` that users hold."""

    async def perform(self, invocation: Invocation, input: Any) -> object:
        raise NotImplementedError("Make a stage with @stage, or use an Agent.")

    def replaced_by(self, other: object) -> Runnable:
        """What runs in its place when `testing.override` gives ``other`` for its name."""
        raise NotImplementedError

    def user_message(self, value: object) -> UserMessage:
        """For an agent, ``value`` as it would send it."""
        raise NotImplementedError

    def details(self) -> dict[str, Any]:
        return {"middleware": self.middleware or None}

    def opening(self, earlier: Continuation, input: object) -> Continuation:
        """The conversation that it would start with, if it is an agent."""
        return earlier


class Invocation:
    # What a child takes from its parent, unless whoever starts it says otherwise.
    channel: Channel | None = None
    wants_partial = False
    """Whether the reader has asked for `Partial` and `OutputRejected`."""
    middleware: tuple[hooks.Middleware, ...] = ()
    skipped: tuple[hooks.Middleware, ...] = ()
    """The middleware on whose behalf it runs, and which would otherwise call itself for ever."""
    meters: tuple[budgets.Meter, ...] = ()
    approver: Callable[[PendingCall], object] | None = None
    is_inner = False
    """Whether its output is not that of the reader's flow."""
    is_aside = False
    """Whether it was called inside `Context.aside`, and so is in no journal."""
    may_replay = False
    """Whether something in this process may go through its calls again, as a retry does."""
    is_held_back = False
    """Whether it must park before any effect.

    A store holds back the root of a run that it is about to abandon, so that only what a person
    has decided is still done. Functions above such a call pass, as the way to it leads through
    them. So does one that is in a call of the agent that holds its conversation, which may have
    tasks to end. A tool call that is decided, or is above one that is, is let go with all under it.
    """

    contributions: Mapping[str, Any] = MappingProxyType({})
    slot: SharedConversation | None = None
    speaker: Invocation | None = None
    """For a function that has a conversation, its latest call of the agent that holds it."""
    pending: PendingCall | None = None
    """What it has put to a person, which stands until it closes."""
    is_open = False
    has_closed = False
    _state: dict[str, Any] | None = None
    known_path: tuple[str, ...] | None = None
    _way_out: trio.CancelScope | None = None
    _granted: budgets.Grant | None = None

    def __init__(
        self, stage: Runnable, record: Record, above: Invocation | Run, segment: str
    ) -> None:
        self.stage = stage
        self.record = record
        self.segment = segment
        self._named: dict[str, int] = {}
        self.parent: Invocation | None
        self.run: Run
        self.depth: int
        self.work: Work
        if isinstance(above, Run):
            self.parent = None
            self.run = above
            self.depth = 0
            self.work = Work(above.pause, None)
            return
        self.parent = above
        self.run = above.run
        self.depth = above.depth + 1
        self.work = Work(above.run.pause, above.work)
        self.channel = above.channel
        self.wants_partial = above.wants_partial
        self.middleware = above.middleware
        self.skipped = above.skipped
        self.meters = above.meters
        self.approver = above.approver
        self.is_inner = above.is_inner
        # A task that is cancelled is replayed, and so is a call that a coding CLI makes again.
        self.may_replay = above.may_replay or record.is_tool_call
        self.is_held_back = above.is_held_back

    @enable_ki_protection
    async def __aenter__(self) -> None:
        self._token = CURRENT.set(self)
        self.is_open = True
        self.work.open()

    @enable_ki_protection
    async def __aexit__(self, *exc_info: object) -> None:
        CURRENT.reset(self._token)
        self.is_open = False
        self.has_closed = True
        if self.work in self.run.guests:
            self.work.hold()
            await self.run.guests.see_off(self.work)
            self.work.release()
        if self.pending is not None:
            self.run.journal.remove_pending(self.pending.id)
        self.work.close()
        self.end_grant()
        self.record.account.settle()

    # Where it is

    @property
    def path(self) -> tuple[str, ...]:
        if self.known_path is None:
            segments = []
            known: tuple[str, ...] = ()
            for invocation in self.lineage():
                if invocation.known_path is not None:
                    known = invocation.known_path
                    break
                segments.append(invocation.segment)
            self.known_path = (*known, *reversed(segments))
        return self.known_path

    @property
    def key(self) -> str:
        """A name for it that survives resuming, and that no other run has."""
        return self.run.journal.key_of(self.record)

    def lineage(self) -> Iterator[Invocation]:
        """This invocation, and those above it."""
        invocation: Invocation | None = self
        while invocation is not None:
            yield invocation
            invocation = invocation.parent

    @property
    def agent(self) -> Invocation:
        """This agent, or the one whose tool call or tool set this is."""
        above = next(each for each in self.lineage() if not each.record.is_tool_call)
        if above.stage.provider is None:
            raise AgentError(f"{above.stage.name!r} has no model. Do this in an agent's tool.")
        return above

    def segment_for(self, name: str) -> str:
        """A child's part of the path: ``name``, then ``name#2`` and so on."""
        count = self._named[name] = self._named.get(name, 0) + 1
        looks_numbered = "#" in name or "[" in name
        if count == 1 and not looks_numbered:
            return name
        return f"{name}#{count}"

    def own_slot(self) -> SharedConversation:
        """Its slot. If no caller has asked for the conversation, it gets one for its errors."""
        if self.slot is None:
            self.slot = SharedConversation(self.stage, self.record)
        return self.slot

    def note(self, key: str, value: object) -> None:
        """Keep JSON data in ``record.notes`` until this finishes. ``None`` removes it."""
        self.record.note(key, value)
        self.run.count_step()

    @property
    def state(self) -> dict[str, Any]:
        """See `Context.state`. It is copied from the journal when it is first wanted."""
        if self.parent is not None and self.parent.stage is self.stage and self.record.is_tool_call:
            return self.parent.state
        if self._state is None:
            saved = self.record.notes.get(_STATE, {})
            self._state = dict(storing.recall(self.record, Stored(saved)))
        return self._state

    def save_state(self) -> None:
        """Raises `ContinuationError` if it cannot be stored."""
        if self._state is not None:
            self.note(
                _STATE, storing.store(self.record, self._state, self.stage.name, "ctx.state").data
            )

    # Events

    async def send(self, kind: Callable[..., Event], *fields: object, **named: object) -> None:
        """Tell the reader, if there is one, and wait if it is behind."""
        if self.channel is None:
            return
        is_full = self.channel.put(kind(self.stage.name, self.path, *fields, **named))
        if is_full:
            await self.channel.wait_for_room()

    async def report(self, value: object) -> None:
        await trio.lowlevel.checkpoint()
        if self.is_open:
            await self.send(Progress, value)

    # Effects, and what they cost

    @property
    def must_stop(self) -> bool:
        """Whether it must park, rather than start a function or a tool."""
        if self.is_held_back and not self.run.journal.is_above_approval(self.record):
            return self.run.pause.is_requested or speaker_of(self.record) is None
        return self.run.pause.is_requested

    async def pass_gate(self, on_parking: Callable[[], None] = lambda: None) -> None:
        """Save a checkpoint if one is due, and stop here if the run is pausing."""
        await self.run.checkpoint()
        await checkpoint_if_cancelled()  # a save may be shielded, or be skipped as the run ends
        if self.must_stop and self.run.ending is None:
            on_parking()
            await self.park()

    async def announce(
        self,
        event: RequestStarted | ToolStarted,
        is_free: bool = False,
        on_parking: Callable[[], None] = lambda: None,
    ) -> None:
        """Reserve a request or a tool call, and wait for the reader to let it start.

        If this returns, the effect must start without another wait. It is counted, unless free.
        """
        resource: budgets.Resource = "tool_calls"
        model = None
        if isinstance(event, RequestStarted):
            resource = "requests"
            model = event.model
            if self.is_held_back:  # no request is ever on the way to a call that was decided
                await self.park()
        await self.pass_gate(on_parking)
        # A call that only stopped to ask a question was counted when it began.
        count = int(not (is_free or (model is None and self.record.has_asked)))
        if count:
            await self._reserve(resource)
        try:
            if self.channel is not None:
                await self.channel.announce(event)
                await checkpoint_if_cancelled()  # the barrier also opens when the reader leaves
            if self.layers("before_effect"):
                await self.tell(event)
        except BaseException:
            budgets.charge(self.meters, resource, -count)
            self.end_grant()
            raise
        self._add(model, {resource: count})

    def take_back_request(self, model: str) -> None:
        """Undo the count of a request that was announced, and turned out not to be sent."""
        budgets.charge(self.meters, "requests", -1)
        self._add(model, {"requests": -1})

    def move_request(self, model: str, to: str) -> None:
        """Count a request under the model that turned out to answer it."""
        self._add(model, {"requests": -1})
        self._add(to, {"requests": 1})

    def spend(self, model: str, fields: Mapping[str, Any]) -> None:
        """Count what a request came to, given as fields of `Usage`."""
        tokens = fields.get("input_tokens", 0) + fields.get("output_tokens", 0)
        budgets.charge(self.meters, "tokens", tokens)
        if "cost" in fields:
            budgets.charge(self.meters, "cost", fields["cost"])
        self._add(model, fields)

    @property
    def usage(self) -> Usage:
        return self.record.usage

    def limit(self, budget: Budget | None) -> None:
        if budget is not None:
            self.meters += budgets.meters_for(budget, self.record, self.depth)

    def set_grant(self, grant: budgets.Grant | None) -> None:
        """Say what of this invocation an overrun should wait for. ``None`` is nothing."""
        for meter in self.meters:
            if grant is not None:
                meter.count_granted(grant, 1)
            if self._granted is not None:
                meter.count_granted(self._granted, -1)
        self._granted = grant

    def end_grant(self) -> None:
        if self._granted is not None:
            self.set_grant(None)

    async def _reserve(self, resource: budgets.Resource) -> None:
        await checkpoint_if_cancelled()
        meter = budgets.exhausted(self.meters, resource)
        if meter is not None:
            await self._let_granted_finish(meter)
            await self.pass_gate()
            await checkpoint_if_cancelled()
            meter = budgets.exhausted(self.meters, resource)  # one may have been given back
            if meter is not None:
                raise budgets.exceeded(meter)
        budgets.charge(self.meters, resource, 1)
        self.set_grant(resource)

    async def _let_granted_finish(self, meter: budgets.Meter) -> None:
        for invocation in self.lineage():  # none of these can finish before this does
            invocation.end_grant()
        await meter.let_granted_finish()

    async def tell(self, event: RequestStarted | ToolStarted) -> None:
        """Call each `Middleware.before_effect`."""
        for layer in self.layers("before_effect"):
            try:
                await hooks.on_behalf_of(layer, call, layer.before_effect, Context(self), event)
            except Exception as error:
                await self.run.abort(error)
            await checkpoint_if_cancelled()

    def _add(self, model: str | None, fields: Mapping[str, Any]) -> None:
        self.record.account.add(model, fields)
        self.record.touch()

    # Middleware

    def layers(self, hook: hooks.HookName) -> list[hooks.Middleware]:
        enclosing = hooks.ENCLOSING.get()
        if enclosing and self.skipped:
            enclosing = tuple(layer for layer in enclosing if layer not in self.skipped)
        middleware = self.middleware + self.stage.middleware + enclosing
        return hooks.overriding(middleware, hook) if middleware else []

    async def through(
        self, hook: hooks.HookName, step: hooks.Step, argument: object, has_inner: bool = False
    ) -> Any:
        """Await ``step(argument)`` inside the message, request or tool middleware.

        ``has_inner`` says that ``step`` itself passes through other hooks.
        """
        layers = self.layers(hook)
        if not layers and not has_inner:
            return await step(argument)
        step = hooks.wrap(layers, hook, Context(self), step)
        # A layer may hold a lock that a sibling needs in order to reach its own pause. So to park,
        # we first back out of the layers.
        try:
            with trio.CancelScope() as self._way_out:
                return await step(argument)
        finally:
            self._way_out = None
        await self.park()
        return await step(argument)  # under a shield

    async def admit(self, message: UserMessage) -> UserMessage:
        """What the ``message`` hooks make of it."""
        passed = await self.through("message", _as_it_is, message)
        if not isinstance(passed, UserMessage):
            raise TypeError(f"A message middleware returned {passed!r:.80}, not a UserMessage.")
        return passed

    # Pausing

    @property
    def is_backing_out(self) -> bool:
        """Whether it is being cancelled out of its middleware, in order to park."""
        return self._way_out is not None and self._way_out.cancel_called

    async def park(self) -> None:
        """Wait for the run to pause, which cancels this. It returns only under a shield."""
        if self._way_out is not None:
            self._way_out.cancel()
            await trio.lowlevel.checkpoint()
        for root in self.lineage():
            root.end_grant()
        self.work.set_parked(True)
        try:
            await self.run.wait_for_pause(root.work)
        finally:
            self.work.set_parked(False)

    async def park_for_good(self, what: str) -> NoReturn:
        await self.park()
        raise AgentError(
            f"{what} must wait for the run to pause, but it is shielded from the cancellation "
            "that pausing takes. Move it out of the shield, or give approver=."
        )

    @contextlib.contextmanager
    def idle(
        self, only_if_asked: bool, holders: Collection[object] | None = None
    ) -> Iterator[None]:
        """See `Context.idle`."""
        task = self.work.task  # which is what waits for a thread, or for a task on asyncio
        if trio.lowlevel.in_trio_task():
            task = trio.lowlevel.current_task()
            if self._granted != "tool_calls" and not only_if_asked:
                self.end_grant()  # the stage that it waits for may be the one that overran
        if holders is not None and not any(above.work.name for above in [*self.lineage()][1:]):
            holders = None  # nothing would be lost
        block = Idle(task, len(task.child_nurseries), () if only_if_asked else holders)
        self.run.pause.idle.add(block)
        try:
            yield
        finally:
            self.run.pause.idle.remove(block)


async def _as_it_is(message: UserMessage) -> UserMessage:
    return message
