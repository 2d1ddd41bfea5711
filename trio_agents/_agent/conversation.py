"""One agent's side of a conversation, which is fit to be sent at every moment."""

from __future__ import annotations

import contextlib
from typing import Any, cast

import attrs

from trio_agents._agent.prompt import opening, read_back, without_answers
from trio_agents._agent.toolsets import BLOCK
from trio_agents._format import values
from trio_agents._journal.record import Keys, Record
from trio_agents._run.context import ASIDE, TOLD, current_invocation
from trio_agents._run.invocation import Invocation
from trio_agents._values.continuation import INTERRUPTED, SO_FAR, AgentState, Continuation, extended
from trio_agents._values.errors import Blocked
from trio_agents._values.messages import (
    AssistantMessage,
    Text,
    ToolCall,
    ToolMessage,
    ToolResult,
    UserMessage,
    new_call_id,
)
from trio_agents._values.wording import CARRY_ON

_BLOCKED = "blocked"
_PASSED_INPUT = "passed input"


@attrs.define(eq=False, repr=False)
class Draft:
    """A reply that is arriving, or that has not been accepted."""

    sent: Continuation
    provider: str
    text: list[str] = attrs.Factory(list)
    message: AssistantMessage | None = None
    unfinished: str = INTERRUPTED
    """What the model is told of each call in it."""

    def added_to(self, state: AgentState) -> AgentState:
        if not (self.message or self.text):
            return state
        message = self.message or AssistantMessage([Text("".join(self.text))])
        sent = attrs.evolve(self.sent, provider=self.provider, agent=state.continuation.agent)
        return attrs.evolve(state, continuation=sent, reply=message).closed(self.unfinished)


class Conversation:
    """Changes the state that the journal has for an agent's invocation."""

    def __init__(self, invocation: Invocation, holder: str | None = None) -> None:
        """``holder`` is what `Continuation.agent` is while this agent has the conversation."""
        self._holder = holder
        self.slot = invocation.own_slot()
        self._invocation = invocation
        self._record = invocation.record
        self._run = invocation.run

    @property
    def state(self) -> AgentState:
        assert self._record.state is not None
        return self._record.state

    @property
    def has_calls(self) -> bool:
        reply = self.state.reply
        return reply is not None and bool(reply.tool_calls)

    @property
    def is_handed_off(self) -> bool:
        return self.state.continuation.agent != self._holder

    @property
    def draft(self) -> Draft | None:
        return cast("Draft | None", self.slot.drafts.get(self._record))

    def set_draft(self, draft: Draft | None) -> None:
        if draft is None:
            self.slot.drafts.pop(self._record, None)
        else:
            self.slot.drafts[self._record] = draft

    async def begin(self, input: object, provider: str) -> None:
        """Add the input to the given conversation, unless an earlier attempt has done so."""
        self.set_draft(None)
        if self._invocation.layers("message"):
            self.slot.guard()
        if self._record.state is not None:
            return
        handed = self.slot.handed.get(self._record)
        if handed is not None:
            earlier = handed.continuation
            if earlier.provider not in (None, provider):
                earlier = earlier.portable()
            self._record.set_state(AgentState(earlier, heard=handed.heard))
            return
        before = self.slot.before(self._record)
        earlier = before.continuation
        is_from_alternative = earlier.provider in self.slot.stamps and earlier.provider != provider
        is_from_former_member = self._holder and earlier.agent not in (None, self._holder)
        if is_from_alternative or is_from_former_member:
            earlier = earlier.portable()
        unheard = earlier.unheard
        if earlier.agent != self._holder or unheard:
            earlier = attrs.evolve(earlier, agent=self._holder, unheard=())
        for message in unheard:
            with contextlib.suppress(Blocked):  # it was sent to a run that is over
                earlier = extended(earlier, [await self._invocation.admit(message)])
        for message in opening(earlier, input, self._invocation.contributions):
            try:
                passed = message if input is None else await self._invocation.admit(message)
            except Blocked:
                self.slot.was_blocked = True
                raise
            if passed != message:
                self._replace_input(input, passed)
            # A function may ask again what has got no answer.
            is_again = earlier.messages[-1:] == (passed,) and self.slot.inputs(self._record) > 1
            if not is_again:
                earlier = extended(earlier, [passed])
        self._record.set_state(AgentState(earlier, heard=before.heard))
        self._invocation.save_state()
        if self.slot.record.parent is None:  # a run that is abandoned after a crash keeps it too
            self._run.count_step()

    def passed_input(self, input: object) -> object:
        """``input`` as the ``message`` hooks let it in, for whatever else the model sees."""
        passed = self._asked.notes.get(_PASSED_INPUT)
        if passed is None:
            return input
        return read_back(values.restore(passed, {}), input, self._invocation.stage.accepts)

    def _replace_input(self, input: object, passed: UserMessage) -> None:
        """Keep ``passed`` in its place, and in the journal too if it is the run's own input."""
        items = [part.text if isinstance(part, Text) else part for part in passed.parts]
        in_forum = bool(self._invocation.contributions)
        if in_forum:
            items = without_answers(items)
        self._asked.note(_PASSED_INPUT, values.store(items, {}))
        if not in_forum:
            self._run.journal.replace_input(input, self.passed_input(input))

    @property
    def _asked(self) -> Record:
        """The record that was given the input. A team's members share it."""
        parent = self._record.parent
        if parent is not None and parent.stage is not None and parent.stage.kind == "team":
            return parent
        return self._record

    def accept(
        self, sent: Continuation, reply: AssistantMessage, withheld: tuple[str, ...]
    ) -> None:
        self.set_draft(None)
        state = self.state
        if sent.agent != state.continuation.agent:  # a middleware has made the continuation anew
            sent = attrs.evolve(sent, agent=state.continuation.agent)
        self._set(
            AgentState(
                sent, reply, (), state.turn + 1, state.swapped_from, (), state.heard, withheld
            )
        )
        # Nothing replays a call that is made aside, so it brings no retry further.
        record = None if ASIDE.get() else self._record
        while record is not None:
            record.has_replies = True
            record = record.parent

    def add_calls(self, calls: list[ToolCall]) -> None:
        """Make ``calls`` in the model's name: as a reply, or at the end of its answer."""
        reply = self.state.reply or AssistantMessage([])
        # With no origin and no native state, as a provider would find that it had not signed them.
        said = [Text(reply.text)] if reply.text else []
        self.change(reply=AssistantMessage([*said, *calls], citations=reply.citations))

    def add_result(self, result: ToolResult) -> None:
        self.change(results=(*self.state.results, result))

    def add_skill(self, name: str) -> None:
        skills = self.state.continuation.skills
        if name not in skills:
            self.change(continuation=attrs.evolve(self.state.continuation, skills=(*skills, name)))

    def hand_to(self, member: str) -> None:
        self.change(continuation=attrs.evolve(self.state.continuation, agent=member))

    def set_held(self, call_id: str, is_held: bool) -> None:
        """Say whether a call is known not to have started."""
        if (call_id in self.state.held) == is_held:
            return
        others = tuple(other for other in self.state.held if other != call_id)
        self.change(held=(*others, call_id) if is_held else others)

    def end_turn(self, correction: str | None = None) -> None:
        """Make the reply and its results history, and then say ``correction`` if there is one."""
        state = self.state.closed()
        if correction is not None:
            corrected = extended(state.continuation, [UserMessage(correction)])
            state = attrs.evolve(state, continuation=corrected)
        self._set(state)

    def cut_turn_short(self) -> None:
        """Make history of what has arrived, and give up on the calls that have not finished."""
        keys = Keys()
        for call in self.state.reply.tool_calls if self.state.reply else ():
            record = self._record.children.get(keys.for_tool(self.state.turn, call))
            if record is not None and SO_FAR in record.notes:
                text = f"{INTERRUPTED}\n{record.notes[SO_FAR]}"
                self.add_result(ToolResult(call.id, call.name, text, is_error=True))
        state = self.state
        if self.draft is not None:
            state = self.draft.added_to(state)
        self.set_draft(None)
        for child in list(self._record.children.values()):
            if child.is_tool_call and not child.key.startswith(BLOCK):
                self._record.forget_child(child)
        self._set(state.closed())

    @property
    def has_unheard(self) -> bool:
        return self.slot.has_unheard(self.state)

    async def hear(self) -> None:
        """Add the messages that were sent to the session. The turn must have ended."""
        while self.has_unheard:
            self._record.epoch = self.state.turn
            heard = self.state.heard
            try:
                message = await self._invocation.admit(self.slot.record.sent[heard])
            except Blocked:
                self.change(heard=heard + 1)  # or it would fail every later attempt too
                self._record.note(_BLOCKED, True)
                raise
            self.slot.record.store_sent_as(heard, message)
            self.change(continuation=extended(self.state.continuation, [message]), heard=heard + 1)
            self._invocation.save_state()
        if _BLOCKED in self._record.notes:
            self._record.note(_BLOCKED, None)
            if self.is_in_mid_reply:  # the reply was made history for a message that never came
                self.end_turn(CARRY_ON)

    @property
    def is_in_mid_reply(self) -> bool:
        """Between turns, whether a provider has paused, and must get its own words back last."""
        return any(isinstance(m, AssistantMessage) for m in self.state.continuation.messages[-1:])

    def pass_on_notices(self) -> None:
        """Add what `Context.tell` was given, as the result of a call. The turn must have ended."""
        if TOLD not in self._record.notes or self.is_in_mid_reply:
            return
        call = ToolCall("notice", {}, new_call_id())
        result = ToolResult(call.id, call.name, self._record.notes[TOLD])
        pair = (AssistantMessage([call]), ToolMessage([result]))
        self._record.note(TOLD, None)
        self.change(continuation=extended(self.state.continuation, pair))

    def change(self, **changes: Any) -> None:
        self._set(attrs.evolve(self.state, **changes))

    def _set(self, state: AgentState) -> None:
        self._record.set_state(state)
        self._run.count_step()


def current_conversation() -> Conversation:
    """In one of the library's own tools or tool sets, the conversation of its agent."""
    invocation = current_invocation()
    assert invocation is not None
    return Conversation(invocation.agent)
