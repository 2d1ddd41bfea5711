"""A call of a stage from users' code: it joins the enclosing run, starts one, or resumes one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Awaitable, Callable, Iterable
from types import NoneType
from typing import Any, TypedDict
from uuid import UUID

import attrs
import trio

from trio_agents._format.snapshot import RunPaused, Snapshot, contents_of
from trio_agents._format.values import digest
from trio_agents._journal import storing
from trio_agents._journal.journal import Journal
from trio_agents._journal.record import MISSING, Record, Stored
from trio_agents._nursery import open_nursery, raise_first
from trio_agents._run import middleware as hooks
from trio_agents._run.channel import Channel
from trio_agents._run.context import ASIDE, Context, current_invocation
from trio_agents._run.conversation import SharedConversation
from trio_agents._run.execute import check_approvals_were_reached, execute, substitute
from trio_agents._run.invocation import Invocation, Runnable
from trio_agents._run.result import AgentResult, Result
from trio_agents._run.run import Run
from trio_agents._run.saving import Checkpoints, Saver
from trio_agents._values import checks
from trio_agents._values.approvals import PendingCall
from trio_agents._values.budget import Budget
from trio_agents._values.callbacks import call, check_callable
from trio_agents._values.continuation import EMPTY, AgentState, Continuation, check_provider
from trio_agents._values.errors import AgentError, CompositionError, ContinuationError


class _NoInput:
    def __repr__(self) -> str:
        return "..."


NO_INPUT: Any = _NoInput()


class RunOptions(TypedDict, total=False):
    """What `Stage.run` and `Stage.session` take by name."""

    continuation: Continuation | None
    budget: Budget | None
    middleware: Iterable[hooks.Middleware]
    approver: Callable[[PendingCall], object] | None
    on_checkpoint: Callable[[Snapshot], object] | None
    owner: str | int | UUID | None
    run_id: str | None


def as_owner(owner: str | int | UUID | None) -> str | None:
    # Not any object's `str`, which may be the same for two users, or differ for one.
    checks.instance("owner=", owner, (str, int, UUID, NoneType), "a string, a number or a UUID")
    return None if owner is None else str(owner)


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Options:
    """`RunOptions`, checked."""

    continuation: Continuation | None = None
    budget: Budget | None = None
    middleware: tuple[hooks.Middleware, ...] = attrs.field(default=(), converter=hooks.checked)
    approver: Callable[[PendingCall], object] | None = None
    on_checkpoint: Callable[[Snapshot], object] | None = None
    owner: str | None = attrs.field(default=None, converter=as_owner)
    run_id: str | None = None

    def __attrs_post_init__(self) -> None:
        checks.instance("budget=", self.budget, (Budget, NoneType), "a Budget(...)")
        checks.instance("run_id=", self.run_id, (str, NoneType), "a string")
        if self.approver is not None:
            check_callable("approver=", self.approver, takes=["call"])
        if self.on_checkpoint is not None:
            check_callable("on_checkpoint=", self.on_checkpoint, takes=["snapshot"])
        if not isinstance(self.continuation, Continuation | None):
            raise ContinuationError(
                f"continuation= takes a Continuation, not a {type(self.continuation).__name__}. "
                "Make one with Continuation.from_jsonable() or Continuation.from_history()."
            )


BARE = Options()
"""For a caller who gets the output alone, and so can never ask for a continuation."""


class Start:
    """Made in the caller's task, and performed there or in a session's producer."""

    def __init__(
        self,
        flow: Runnable,
        input: object,
        options: Options,
        channel: Channel | None = None,
        *,
        partial: bool = False,
        store: Saver | None = None,
    ) -> None:
        """If there is a ``store`` and the input is a snapshot, the store holds exactly that."""
        check_is_on_trio(flow)
        check_has_place_for(flow, options.continuation)
        if input is NO_INPUT:
            _check_can_carry_on(flow, options.continuation)
            input = None
        if type(input) is dict and input.keys() >= {"version", "run", "journal"}:
            raise ContinuationError("This is a stored snapshot. Load it: Snapshot.from_jsonable().")
        is_bare = options is BARE
        host = current_invocation()
        stage = substitute(flow, host)
        if host is not None:
            invocation = _join(host, stage, input, options)
            if options.continuation is None and host.stage.converses_through(flow):
                _speak_for(host, invocation)
        elif isinstance(input, Snapshot):
            invocation, input, options = _resume(stage, input, options, store)
        else:
            invocation = _begin(stage, Record(stage.name, None, stage), input, options, store)
        # The outermost call may be resumed by one that does ask for the continuation.
        if flow.converses and (host is None or not is_bare):
            if invocation.slot is None:
                invocation.slot = SharedConversation(stage, invocation.record, options.continuation)
            invocation.slot.kept.add(invocation.record)
        if channel is not None:
            invocation.channel = channel
            invocation.wants_partial = partial
            invocation.is_inner = False
            if invocation.slot is not None:
                invocation.slot.takes_messages = True
        invocation.approver = options.approver or invocation.approver
        invocation.middleware += options.middleware
        invocation.limit(options.budget)
        self._is_in_order = host is not None and host.work.is_in_order()
        self.flow = flow
        self.invocation = invocation
        self.input = input

    def perform(self) -> Awaitable[Any]:
        # Not a coroutine itself: each frame lessens how deeply stages can be nested.
        self._check_stamp()
        host = self.invocation.parent
        if host is None:
            return self._perform_root()
        return self._perform_in(host)

    def go_on_from(self, continuation: Continuation | None) -> None:
        """Before it is performed, give it another conversation than the one in its options."""
        if self.invocation.slot is not None:
            self.invocation.slot.given = self.invocation.run.journal.continuation = continuation

    def continuation(self) -> Continuation | None:
        """The flow's conversation as it stands."""
        invocation = self.invocation
        slot = invocation.slot
        if slot is None:
            return None
        if slot.record is not invocation.record:  # it is a function's speaker
            return slot.continuation_of(invocation.stage, invocation.record)
        flow = self.flow
        has_begun = slot.state_of(invocation.stage, slot.record) is not None
        has_output = invocation.run.has_completed or slot.record.output is not MISSING
        if has_begun or (flow.parts and has_output) or not flow.starts_with_holder():
            return slot.current()
        # The agent has not begun. Its input counts, unless a guardrail has yet to pass it.
        earlier = slot.given or EMPTY
        if not (self.is_hooked("stage") or self.is_hooked("message") or earlier.unheard):
            earlier = flow.holders()[0].opening(earlier, self.input)
        return slot.with_unheard(AgentState(earlier)).continuation

    def is_hooked(self, hook: hooks.HookName) -> bool:
        """Whether some middleware has that hook around an agent that may hold the conversation."""
        own = (layer for holder in self.invocation.stage.holders() for layer in holder.middleware)
        return bool(self.invocation.layers(hook) or hooks.overriding(own, hook))

    def result(self, output: object) -> Result[Any]:
        usage = self.invocation.usage
        continuation = self.continuation()
        if self.flow.provider is None or continuation is None:
            return Result(output, usage, continuation=continuation)
        return AgentResult(output, usage, continuation)

    def _check_stamp(self) -> None:
        """Refuse a continuation that no agent of a composition can take, before any part runs."""
        invocation = self.invocation
        slot = invocation.slot
        if slot is None or not invocation.stage.parts:
            return
        given = slot.before(invocation.record).continuation
        holders = [substitute(holder, invocation) for holder in invocation.stage.holders()]
        providers = [holder.provider for holder in holders if holder.provider is not None]
        slot.stamps = frozenset(providers)
        if given.provider in (None, *slot.stamps) or not providers:
            return
        # A middleware may yet swap the model, and a team takes over what a former member held.
        has_left = given.agent not in (None, *(holder.name for holder in holders))
        if not has_left and not self.is_hooked("request"):
            try:
                check_provider(given, providers[0])
            except ContinuationError as error:
                error.stage = invocation.stage.label
                error.continuation = given
                raise

    async def _perform_in(self, host: Invocation) -> Any:
        invocation = self.invocation
        name = invocation.stage.name
        if self._is_in_order and not invocation.record.is_adopted:
            await _check_is_no_changed_call(host, name)
        if host.is_open and host.work.is_sequential():
            if invocation.record.is_adopted:
                await _give_way(host)
            return await execute(invocation, self.input)
        invocation.work.is_loose = True
        if host.is_open and host.work.owns_current_task():
            return await execute(invocation, self.input)
        if host.is_open:
            with host.run.guests.visit(host.work):
                return await execute(invocation, self.input)
        raise AgentError(
            f"{name!r} was cancelled, because it had joined {host.stage.name!r}, which has ended. "
            "Await it before that returns, or call it from a task that was started outside the run."
        )

    async def _perform_root(self) -> Any:
        run = self.invocation.run
        try:
            output = await self._perform_until_ended(run)
        except BaseException as error:
            await _save_the_end(run, error)
            run.has_paused = error is run.ending and isinstance(error, RunPaused)
            raise
        else:
            run.has_completed = True
            return output
        finally:
            if run.checkpoints is not None:
                run.checkpoints.seal()
            run.over.set()

    async def _perform_until_ended(self, run: Run) -> Any:
        errors = []
        try:
            with run.scope:
                if run.checkpoints is None or self.invocation.channel is None:
                    output = await execute(self.invocation, self.input)
                else:
                    output = await self._perform_with_savers(run)
        except Exception as error:
            if run.ending is None:
                raise
            errors.append(error)
        if run.ending is None:
            return output
        if isinstance(run.ending, AgentError):
            run.ending.usage = self.invocation.usage
        raise_first([*errors, run.ending])

    async def _perform_with_savers(self, run: Run) -> Any:
        async with open_nursery() as run.savers:
            try:
                output = await execute(self.invocation, self.input)
            finally:
                run.savers = None
        return output


def check_has_place_for(flow: Runnable, continuation: Continuation | None) -> None:
    if continuation is not None and not flow.converses:
        raise CompositionError(
            f"{flow!r} has no place for a continuation: a function, a parallel and a map hold no "
            "conversation. Give it to an agent, or to a flow that ends in one."
        )


def _check_can_carry_on(flow: Runnable, continuation: Continuation | None) -> None:
    if continuation is None:
        raise CompositionError(f"{flow!r} has nothing to go on. Give it an input.")
    if not flow.starts_with_holder():
        raise CompositionError(
            f"{flow!r} cannot carry on with no input, because other stages come before the agent "
            "that holds the conversation. Give it an input, or carry on with that agent alone."
        )


def check_is_on_trio(flow: Runnable) -> None:
    checks.on_trio(flow, "`await aio.run(flow, input)`, or `async with aio.session(flow, input)`")


async def _check_is_no_changed_call(host: Invocation, name: str) -> None:
    """In a fixed order, a new call in place of one that has done something is that one, changed."""
    # An agent's replay starts at its latest turn, and so never comes to the calls of the others.
    is_agent = host.stage.provider is not None and not host.record.is_tool_call
    if not is_agent and host.record.has_unclaimed(name):
        error = ContinuationError(
            f"On being retried or resumed, it has not called {name!r} again with the same input, "
            "so work that had finished would be done twice. If the input holds something that "
            "changes, such as the time, a random id or the result of a query, get that from a "
            "stage, whose result is replayed."
        )
        error.stage = host.stage.name
        await host.run.abort(error)
    await check_approvals_were_reached(host, name)


async def _give_way(host: Invocation) -> None:
    """Let other tasks run during a long replay. A racer does not: having won, it must again."""
    host.work.hold()
    try:
        await trio.lowlevel.cancel_shielded_checkpoint()
    finally:
        host.work.release()


async def _save_the_end(run: Run, error: BaseException) -> None:
    checkpoints = run.checkpoints
    if checkpoints is None:
        return
    was_refused = isinstance(error, CompositionError) and not checkpoints.has_header
    if isinstance(run.ending, RunPaused):
        await checkpoints.save_pause()
        if error is not run.ending:
            await checkpoints.show_overtaken(run.ending.snapshot)
    elif run.ending is None and not was_refused:
        await checkpoints.save_last()


def _begin(
    stage: Runnable,
    root: Record,
    input: object,
    options: Options,
    store: Saver | None,
    snapshot: Snapshot | None = None,
) -> Invocation:
    journal = Journal(root, input, options.continuation, options.budget)
    journal.id = options.run_id or journal.id
    on_checkpoint = None
    if options.on_checkpoint is not None:
        on_checkpoint = functools.partial(_call_outside_run, options.on_checkpoint)
    checkpoints = None
    if snapshot is not None:
        journal.resume(snapshot)
    if on_checkpoint is not None or store is not None:
        checkpoints = Checkpoints(journal, on_checkpoint, store, snapshot)
    check_owner(journal.owner, options.owner)
    journal.owner = journal.owner or options.owner
    return Invocation(stage, root, Run(journal, checkpoints), root.name)


async def _call_outside_run(function: Callable[[Snapshot], object], snapshot: Snapshot) -> None:
    with Context.outside():
        await call(function, snapshot)


def check_owner(first: str | None, now: str | None) -> None:
    if first is not None and now is not None and first != now:
        raise ContinuationError(
            f"This belongs to another owner than {now!r:.80}. Check the key or the snapshot."
        )


def _resume(
    stage: Runnable, snapshot: Snapshot, options: Options, store: Saver | None
) -> tuple[Invocation, object, Options]:
    contents = contents_of(snapshot)
    if options.continuation is not None and options.continuation.messages:
        raise ContinuationError("A snapshot holds its own conversation. Leave out continuation=.")
    for was, now in itertools.zip_longest(contents.shape, stage.shape):
        if was != now:
            detail = f"where it has {was or 'nothing'}, the flow has {now or 'nothing'}"
            raise storing.mismatch(stage.name, detail)
    root = storing.load(contents)
    root.stage = stage
    input = storing.recall(root, Stored(contents.input))
    options = attrs.evolve(
        options,
        budget=options.budget or contents.header.budget,
        continuation=contents.continuation or options.continuation,
    )
    return _begin(stage, root, input, options, store, snapshot), input, options


def _join(host: Invocation, stage: Runnable, input: object, options: Options) -> Invocation:
    is_anothers = options.owner not in (None, host.run.journal.owner)
    if isinstance(input, Snapshot) or options.on_checkpoint or options.run_id or is_anothers:
        raise CompositionError(
            f"{stage.name!r} was called inside {host.stage.name!r}, so it is part of that run and "
            "of its snapshots. Give a snapshot, on_checkpoint=, owner= or run_id= to the outermost "
            "call only."
        )
    earlier = options.continuation
    if ASIDE.get():  # with a key of its own, it never becomes one of the host's children
        key = f"aside:{digest((stage.name, input), otherwise=repr)}"
        record = Record(stage.name, host.record, stage, key)
    elif earlier is not None and earlier.messages:
        record = host.record.call(stage, (input, earlier))
    else:
        record = host.record.call(stage, input)
    invocation = Invocation(stage, record, host, host.segment_for(stage.name))
    invocation.is_inner = True
    if ASIDE.get():
        invocation.channel = None
        invocation.is_aside = True
    caller = hooks.CALLER.get()
    if caller is not None:
        invocation.middleware = tuple(layer for layer in host.middleware if layer is not caller)
        invocation.skipped += (caller,)
    return invocation


def _speak_for(function: Invocation, callee: Invocation) -> None:
    """Put ``callee`` on the line of ``function``, whose conversation it goes on with."""
    if hooks.CALLER.get() is not None:  # a hook's call is not the function's
        return
    if function.speaker is not None and not function.speaker.has_closed:
        raise CompositionError(
            f"{function.stage.name!r} has called {callee.stage.name!r} twice at once, in one "
            "conversation. Await each in turn, or give one its own: continuation=Continuation()."
        )
    callee.slot = function.own_slot()
    callee.is_inner = function.is_inner
    if callee.record.output is MISSING and callee.record.error is None:
        function.speaker = callee
        callee.slot.give_the_floor(callee.record)
