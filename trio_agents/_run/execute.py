"""The one way that a stage is run: replayed if the journal has it, or else performed."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs
import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from trio_agents._format.events import StageFinished, StageStarted
from trio_agents._journal import storing
from trio_agents._journal.record import MISSING
from trio_agents._nursery import is_cancellation, without_cancellation
from trio_agents._run import middleware as hooks
from trio_agents._run.context import Context
from trio_agents._run.invocation import Invocation, Runnable
from trio_agents._values.checks import OVERRIDES
from trio_agents._values.continuation import EMPTY
from trio_agents._values.errors import AgentError, ContinuationError


async def run_child(
    parent: Invocation,
    position: int,
    input: object,
    segment: str | None = None,
    contributions: Mapping[str, Any] | None = None,
) -> Any:
    """Run a part of a combinator. Positions past the last part go round again.

    ``position`` is what the journal knows the child by, so it must be the same on a replay.
    """
    await checkpoint_if_cancelled()
    stage = substitute(parent.stage.part_at(position), parent)
    segment = segment or parent.segment_for(stage.name)
    if position in parent.record.outputs:
        await _tell_of_replay(parent, str(position))
        return await recall(parent, parent.record.outputs[position])
    child = Invocation(stage, parent.record.child(str(position), stage), parent, segment)
    child.contributions = contributions or parent.contributions
    child.is_inner = parent.is_inner or parent.stage.is_inner_at(position)
    if parent.slot is not None and parent.stage.passes_conversation_to(position):
        child.slot = parent.slot
    return await execute(child, input)


def skip_children(parent: Invocation, positions: Iterable[int]) -> None:
    """Pass over parts that a replay does not need, so that later ones get the paths they had."""
    for position in positions:
        parent.segment_for(parent.stage.part_at(position).name)


def substitute(stage: Runnable, caller: Invocation | None) -> Runnable:
    """``stage``, or what `testing.override` has put in its place."""
    overrides = OVERRIDES.get()
    if not overrides or stage.name not in overrides or stage.label != stage.name:
        return stage
    other = stage.replaced_by(overrides[stage.name])
    if caller is not None and other.kind != stage.kind:
        for above in caller.lineage():
            if above.stage.name == stage.name and above.stage.kind == other.kind:
                return stage  # a replacement may call what it replaces
    return other


async def execute(invocation: Invocation, input: object, *, hooked: bool = True) -> Any:
    stage = invocation.stage
    record = invocation.record
    has_outcome = record.output is not MISSING or record.error is not None
    if has_outcome and invocation.parent is not None:
        await _tell_of_replay(invocation, None)
    if record.output is not MISSING:
        return await recall(invocation, record.output)
    if record.error is not None:
        raise await recall(invocation, record.error)
    invocation.limit(stage.budget)
    layers = invocation.layers("stage") if hooked else []
    try:
        async with invocation:
            await invocation.send(StageStarted, input=input, is_inner=invocation.is_inner)
            if invocation.parent is None and invocation.channel is not None:
                await checkpoint_if_cancelled()  # a session's producer has only just had its turn
            else:
                await checkpoint()
            if layers:
                invocation.may_replay = True  # a hook may proceed again after a failure
                step = _Proceed(invocation)
                output = await hooks.wrap(layers, "stage", Context(invocation), step)(input)
            else:
                output = await stage.perform(invocation, input)
            await check_approvals_were_reached(invocation)
    except BaseException as error:
        # No other name for it: that would tie it to this frame until the garbage collector came.
        error = without_cancellation(error)
        _failed(invocation, error)
        if error is sys.exception():
            raise
        raise error from None
    _finished(invocation, "completed", output=output)
    if invocation.parent is not None:
        if invocation.slot is not None:
            invocation.slot.leave(stage, record)
        record.finish(output, may_replay=invocation.parent.may_replay)
        if not stage.parts:
            await invocation.run.checkpoint()
    return output


async def check_approvals_were_reached(invocation: Invocation, name: str | None = None) -> None:
    """Refuse to let a resumed function go past a call that holds a person's approval."""
    journal = invocation.run.journal
    if not journal.rulings or invocation.stage.parts:
        return
    missed = journal.unreached_approval(invocation.record, name)
    if missed is not None:
        detail = f"it has not called {missed!r} again with the same input"
        await invocation.run.abort(storing.mismatch(invocation.stage.name, detail))


@attrs.define(eq=False, repr=False, slots=False)
class _Proceed:
    """The body of a stage, as its innermost middleware calls it: once, as a rule."""

    _invocation: Invocation
    _is_used: bool = False
    _failed_on: object = MISSING

    async def __call__(self, input: object) -> Any:
        invocation = self._invocation
        if input is self._failed_on:
            invocation.record.rewind()  # it goes on from where it stood, as after `retry`
        elif self._is_used:
            return await self._again(input)
        self._is_used = True
        self._failed_on = MISSING
        try:
            return await invocation.stage.perform(invocation, input)
        except Exception:
            self._failed_on = input
            raise

    async def _again(self, input: object) -> Any:
        # A call of its own, so that it shares no results, approvals or keys with the first.
        first = self._invocation
        record = first.record.call(first.stage, input)
        again = Invocation(first.stage, record, first, first.segment_for(first.stage.name))
        again.contributions = first.contributions
        again.slot = first.slot
        if first.slot is not None:
            first.slot.stand_in(first.record, record)
        return await execute(again, input, hooked=False)


async def _tell_of_replay(at: Invocation, key: str | None) -> None:
    """Of the replay of ``at`` or, given a ``key``, of that child of it."""
    for layer in at.layers("replayed"):
        at.work.hold()
        try:
            await layer.replayed(at.run.journal.key_of(at.record, below=key))
        finally:
            at.work.release()


async def recall(invocation: Invocation, value: object) -> Any:
    """A value from the journal as it was. One that does not fit the flow ends the run."""
    try:
        return storing.recall(invocation.record, value)
    except ContinuationError as error:
        error.stage = error.stage or invocation.stage.name
        await invocation.run.abort(error)


def _failed(invocation: Invocation, error: BaseException) -> None:
    if isinstance(error, AgentError):
        error.stage = error.stage or invocation.stage.label
        error.usage = invocation.usage
    if carries_conversation(error):
        _attach_conversation(invocation, error)
    if isinstance(error, Exception):
        invocation.record.fail(error)
    if is_cancellation(error) or isinstance(error, KeyboardInterrupt):
        _finished(invocation, "cancelled")
    else:
        _finished(invocation, "failed", error=error)


def carries_conversation(error: BaseException) -> bool:
    """Whether it is an error of ours, or the `trio.TooSlowError` of a ``timeout``."""
    is_timeout = isinstance(error, trio.TooSlowError) and hasattr(error, "continuation")
    return is_timeout or isinstance(error, AgentError)


def _attach_conversation(invocation: Invocation, error: Any) -> None:
    slot = invocation.slot
    if slot is None:
        return
    # The error may come from an agent that is not the flow's own. Its conversation stays on the
    # error, unless the caller is in a conversation with the flow, and so wants that one back.
    is_agent = invocation.stage.provider is not None
    if is_agent or slot.given is not None or error.continuation is None:
        continuation = slot.continuation_of(invocation.stage, invocation.record)
        error.continuation = continuation or (EMPTY if is_agent else None)


def _finished(
    invocation: Invocation,
    outcome: Literal["completed", "failed", "cancelled"],
    *,
    output: object = None,
    error: BaseException | None = None,
) -> None:
    invocation.run.count_step()
    if invocation.channel is not None:
        name = invocation.stage.name
        event = StageFinished(name, invocation.path, outcome, output, invocation.usage, error=error)
        # A cancelled stage cannot wait for room. The queue stays bounded, as its start did wait.
        invocation.channel.put(event)
