"""Running the tool calls of one turn."""

from __future__ import annotations

import functools

import attrs
import trio

from trio_agents._agent.conversation import Conversation
from trio_agents._agent.prompt import result_content
from trio_agents._agent.toolbox import Offer
from trio_agents._convert import jsontext
from trio_agents._convert.jsonable import copy_json
from trio_agents._format.events import ToolFinished, ToolStarted
from trio_agents._journal.record import Keys, Stored
from trio_agents._journal.storing import mismatch
from trio_agents._run import decisions
from trio_agents._run.context import Context
from trio_agents._run.execute import check_approvals_were_reached, recall
from trio_agents._run.invocation import Invocation
from trio_agents._run.pause import Branches
from trio_agents._stages.tool import BadCall, Callee, for_the_model
from trio_agents._values.approvals import Ruling
from trio_agents._values.errors import OutputError, ToolError
from trio_agents._values.messages import Text, ToolCall, ToolResult

# A task for a lone call would add a fifth to the cost of a turn. But without one, agents that call
# agents overflow the stack, and a `RecursionError` inside Trio can leave the run hanging.
_MAX_INLINE_DEPTH = 8


async def run_calls(agent: Invocation, conversation: Conversation, offer: Offer) -> str | None:
    """Run the reply's unfinished calls at once. If none of them was valid, say what was wrong."""
    state = conversation.state
    assert state.reply is not None
    finished = {result.call_id for result in state.results}
    keys = Keys()
    calls = []
    for index, call in enumerate(state.reply.tool_calls):
        key = keys.for_tool(state.turn, call)
        if call.id in finished:
            continue
        may_have_run = key in agent.record.children and call.id not in state.held
        record = agent.record.child(key, agent.stage)
        invocation = Invocation(agent.stage, record, agent, agent.segment_for(call.id))
        calls.append(ToolRun(agent, invocation, conversation, offer, call, index, may_have_run))
    lanes = _lanes(calls, conversation)
    await agent.run.checkpoint()
    if len(calls) == 1 and agent.depth < _MAX_INLINE_DEPTH:
        await calls[0].run()
    else:
        async with Branches(agent.work) as branches:
            for lane in lanes:
                branches.start(_in_order, lane, name=lane[0].call.name)
    if calls and all(each.fault for each in calls):
        return calls[0].fault
    return None


def _lanes(calls: list[ToolRun], conversation: Conversation) -> list[list[ToolRun]]:
    """The sequential calls together, and each other call alone.

    A call waits for its turn outside the middleware, which may have a lock of its own.
    """
    lanes = []
    sequential = []
    for each in calls:
        tool = each.offer.tools.get(each.call.name)
        if tool is not None and tool.is_sequential:
            sequential.append(each)
        else:
            lanes.append([each])
    for each in sequential[1:]:
        conversation.set_held(each.call.id, not each.may_have_run)
    return [*lanes, sequential] if sequential else lanes


async def _in_order(lane: list[ToolRun]) -> None:
    for each in lane:
        await each.run()


@attrs.define(eq=False, repr=False)
class ToolRun:
    """One call, from its middleware and its approval to its recorded result."""

    agent: Invocation
    invocation: Invocation
    conversation: Conversation
    offer: Offer
    call: ToolCall
    index: int
    may_have_run: bool
    """Whether an earlier attempt got as far as this call."""
    fault: str | None = None
    _announced: ToolCall | None = None
    _notes: list[Text] = attrs.Factory(list)

    async def run(self) -> None:
        invocation = self.invocation
        async with invocation:
            result, is_error = await self._outcome()
            if self._announced is None:  # no tool ran, but the reader sees a pair all the same
                await self._announce(self.call)
            await check_approvals_were_reached(invocation)
            self._record(result, is_error)
            call = self._announced or self.call
            await self.agent.send(
                ToolFinished, call.id, call.name, call.arguments, result, is_error
            )
            # The last result is saved together with the end of the turn, which spares a commit.
            state = self.conversation.state
            if state.reply is not None and len(state.results) < len(state.reply.tool_calls):
                await invocation.run.checkpoint()

    async def _outcome(self) -> tuple[object, bool]:
        try:
            return await self.invocation.through("tool", self._perform, self._as_decided()), False
        except ToolError as error:
            if isinstance(error, BadCall):
                self.fault = str(error)
            return str(error), True

    @property
    def _ruling(self) -> Ruling | None:
        return self.invocation.run.journal.ruling_on(self.invocation.record)

    def _as_decided(self) -> ToolCall:
        """The call with a person's changes, which middleware must see as it saw the model's."""
        ruling = self._ruling
        if ruling is None or not ruling.edited:
            return _with_arguments(self.call, self.call.arguments)
        changes = {name: ruling.arguments.get(name) for name in ruling.edited}
        self._notes = [Text(f"On approval, these were changed: {jsontext.dumps(changes).decode()}")]
        kept = {name: value for name, value in self.call.arguments.items() if name not in changes}
        given = {name: value for name, value in changes.items() if name in ruling.arguments}
        return _with_arguments(self.call, kept | given)

    async def _perform(self, call: ToolCall) -> object:
        invocation = self.invocation
        ruling = self._ruling
        if ruling is None:
            tool = self._find(call)
            arguments = tool.convert(call.arguments)
            if await tool.needs_approval(arguments):
                ruling = await self._decide(attrs.evolve(call, id=self.call.id))
        if ruling is not None:
            if not ruling.approved:
                raise ToolError(f"The call was denied, and not run. {ruling.reason}".strip())
            if ruling.answer:
                return await recall(invocation, Stored(ruling.answer[0]))
            if not ruling.edited:  # what runs is what was shown, whatever middleware does now
                call = _with_arguments(call, ruling.arguments)
            tool, arguments = await self._approved(call, ruling)
        await self._announce(call)
        if tool.is_background and self.offer.tasks is not None:
            # Named by its place, which is the same on resuming and however the calls are scheduled.
            name = f"{call.name}-{self.conversation.state.turn}-{self.index + 1}"
            return self.offer.tasks.start(name, tool, call)
        try:
            return await tool.perform(arguments, Context(invocation))
        except Exception as error:
            told = for_the_model(error, self.offer.errors, self.agent.depth)
            if told is None or told is error:
                raise
            raise told from error

    async def _decide(self, call: ToolCall) -> Ruling:
        self._hold(True)
        return await decisions.decide(self.invocation, call, self.index)

    def _hold(self, is_held: bool) -> None:
        self.conversation.set_held(self.call.id, is_held)

    def _deliver(self, result: ToolResult) -> None:
        self.conversation.add_result(result)

    def _find(self, call: ToolCall) -> Callee:
        withheld = self.conversation.state.withheld
        # A middleware may send an offered call on to a tool that the model is not shown.
        if call.name not in self.offer.tools or (
            call.name in withheld and call.name == self.call.name
        ):
            offered = ", ".join(name for name in self.offer.tools if name not in withheld) or "none"
            raise BadCall(f"There is no tool called {call.name!r}. The tools are: {offered}.")
        if call.malformed is not None:
            raise BadCall(f"{call.name} was not run: {call.malformed}")
        return self.offer.tools[call.name]

    async def _approved(self, call: ToolCall, ruling: Ruling) -> tuple[Callee, object]:
        """A fault here is not the model's, so it goes to whoever resumed the run."""
        name = self.agent.stage.name
        run = self.invocation.run
        if call.name not in self.offer.tools:
            await run.abort(mismatch(name, f"the approved tool {call.name!r} is gone"))
        tool = self.offer.tools[call.name]
        # A bound that was not enforced when the call was decided does not stop it now.
        was_checked = not ruling.edited or self.invocation.key in run.journal.from_version_1
        try:
            return tool, tool.convert(call.arguments, approved=was_checked)
        except BadCall as fault:
            reason = f"{fault}. Approve the stored snapshot again, with valid ones."
        await decisions.refuse_decision(self.invocation, self.call, reason)

    async def _announce(self, call: ToolCall) -> None:
        invocation = self.invocation
        ruling = self._ruling
        is_decided = ruling is not None and not self.may_have_run
        is_free = self.offer.tasks is not None and self.offer.tasks.has_made(self.call)
        if is_decided or is_free or invocation.run.journal.is_above_approval(invocation.record):
            invocation.is_held_back = False
        if invocation.must_stop and not self.may_have_run:
            self._hold(True)
            await invocation.pass_gate()
        # Before the checkpoint that precedes the effect, or a crash would leave the call "not run".
        self._hold(False)
        shown = ToolCall(call.name, copy_json(call.arguments), self.call.id)
        event = ToolStarted(
            self.agent.stage.name,
            self.agent.path,
            shown.id,
            shown.name,
            shown.arguments,
            decision=None if ruling is None else ruling.decision,
        )
        # If a pause or a cancellation comes first, a person's decision has not been used up.
        hold_again = functools.partial(self._hold, is_decided and self._announced is None)
        try:
            await invocation.announce(event, is_free, on_parking=hold_again)
        except trio.Cancelled:
            hold_again()
            raise
        invocation.work.name = call.name
        self._announced = shown

    def _record(self, result: object, is_error: bool) -> None:
        call = self.call
        self.agent.record.forget_child(self.invocation.record)
        try:
            parts = [*result_content(result), *self._notes]
        except TypeError as error:
            # It has had its effect, so a retry must not find it unfinished.
            lost = "The tool ran, but its result cannot be shown."
            self._add(ToolResult(call.id, call.name, lost, is_error=True))
            raise OutputError(
                f"The result of the tool {call.name!r} cannot be sent: {error}. "
                "Return text, Files, or a value that JSON can hold."
            ) from None
        self._add(ToolResult(call.id, call.name, parts, is_error))
        self.agent.save_state()

    def _add(self, result: ToolResult) -> None:
        self._deliver(result)
        tool = self.offer.tools.get(self.call.name)
        if tool is not None and tool.then is not None:
            tool.then(self.call, result.is_error)


def _with_arguments(call: ToolCall, arguments: dict[str, object]) -> ToolCall:
    """``call`` with a copy of ``arguments``, so that no change to it reaches the journal."""
    copied = copy_json(arguments)
    return ToolCall(call.name, copied, call.id, malformed=call.malformed, native=call.native)
