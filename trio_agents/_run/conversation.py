"""The place of a conversation in a flow, so that it survives composition.

A caller gives one continuation to a whole flow, and wants one back at any moment. The flow's
*line* is the set of stages that the conversation can pass through: `Node.passes_conversation_to`
says which parts of a combinator are on it. All the invocations on a line share one slot.

The conversation itself lives in the journal, so that it survives a retry, a pause and a crash. An
agent keeps its state on its own record. When a stage on the line finishes, its record is dropped,
and it leaves its conversation on the record of its parent. So the conversation of any stage is
found by looking down the line from its record.

Messages from `Session.send` are appended to one list, which nothing ever takes from. Each agent's
state says how many of them it has heard, and a continuation is that state followed by the rest.
That is why every racer gets a message, and why it is in a continuation exactly once.

A function with ``conversation=`` is on the line too. Its latest call of that agent is its
*speaker*. Each such call starts from what the one before left on the function's record.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Protocol

import attrs
import trio

from trio_agents._graph.node import Node
from trio_agents._journal.record import Record
from trio_agents._values.continuation import EMPTY, AgentState, Continuation, extended
from trio_agents._values.messages import UserMessage


class Arriving(Protocol):
    """A reply that is arriving. It is not in the journal, so a retry asks for it again."""

    def added_to(self, state: AgentState) -> AgentState: ...


_SPEAKER = "speaker"
_SPOKEN = "spoken"
_GUARDED = "guarded"


class SharedConversation:
    stamps: frozenset[str | None] = frozenset()
    """The providers of the agents on the line, between which the given one is made portable."""
    takes_messages = False
    was_blocked = False
    """Whether a guard has refused an input, though a stage may have caught that."""

    def __init__(self, flow: Node, record: Record, given: Continuation | None = None) -> None:
        self.given = given
        self.record = record
        self.kept: set[Record] = set()
        """The calls whose callers may ask for the continuation again on a replay."""
        self.drafts: dict[Record, Arriving] = {}
        self._stand_ins: dict[Record, Record] = {}
        self.handed: dict[Record, AgentState] = {}
        """For a team's member that was handed the conversation, what it starts from."""
        self._flow = flow
        self._interrupting = 0  # how many messages there were at the last interruption
        self._listeners: dict[trio.CancelScope, bool] = {}  # and whether any message will do
        # A function that is replayed may send its messages again, on its way to where it stood.
        self._resent = len(record.sent) if record.parent is None else 0
        self._stood_at = record.account.settled

    def current(self) -> Continuation | None:
        return self.continuation_of(self._flow, self.record)

    def continuation_of(self, stage: Node, record: Record) -> Continuation | None:
        """The conversation of a stage on the line as it stands, fit to be sent."""
        state = self.state_of(stage, record)
        if state is None:
            if self.given is None and not self.record.sent:
                return None
            state = self.before(record)
        return self.with_unheard(state).continuation

    def before(self, record: Record) -> AgentState:
        """What a stage on the line starts from."""
        above = record
        while above is not self.record and above.parent is not None:
            above = above.parent
            is_function = above.stage is not None and above.stage.conversation is not None
            if above.state and is_function and above not in self._stand_ins:
                return above.state
        return AgentState(self.given or EMPTY)

    def state_of(self, stage: Node, record: Record) -> AgentState | None:
        """``None`` if no agent in the stage has begun."""
        record = self._stand_ins.get(record, record)
        if stage.parts and not _is_decided(stage, record):
            for part, child in _unfinished_parts(stage, record):
                state = self.state_of(part, child)
                if state is not None:
                    return state
        speaker = speaker_of(record)
        if speaker is not None:
            return self._state_of_speaker(speaker) or record.state
        if record in self.drafts and record.state is not None:
            return self.drafts[record].added_to(record.state)
        return record.state

    def states_in(self, stage: Node, record: Record) -> Iterator[AgentState]:
        """Those of all the agents that may yet have the conversation, as each racer may."""
        record = self._stand_ins.get(record, record)
        for part, child in _unfinished_parts(stage, record):
            yield from self.states_in(part, child)
        if (speaker := speaker_of(record)) is not None and speaker.stage is not None:
            yield from self.states_in(speaker.stage, speaker)
        if stage.provider is not None and record.state is not None:
            yield record.state

    def leave(self, stage: Node, record: Record) -> None:
        """Keep the conversation of a stage that has finished, before its record is emptied."""
        state = self.state_of(stage, record) or self.handed.get(record)
        if state is not None:
            state = state.closed()
        self.drafts.pop(record, None)
        self.handed.pop(record, None)
        parent = record.parent
        if record is self.record:
            record.set_state(state if record in self.kept else None)
        elif parent and speaker_of(parent) is record:
            record.set_state(state if record in self.kept else None)
            self._pass_on(parent, state)
        elif record.position is None:  # a stand-in
            record.set_state(state)
        elif parent and parent.stage and not _is_decided(parent.stage, parent):
            parent.set_state(state)

    def stand_in(self, first: Record, again: Record) -> None:
        """Note that a stage's middleware runs it again, and that the latest time is what counts."""
        self._stand_ins[first] = again
        if first in self.handed:
            self.handed[again] = self.handed[first]

    def give_the_floor(self, call: Record) -> None:
        """Make ``call`` the speaker of the function that makes it."""
        assert call.parent is not None
        function = call.parent
        earlier = speaker_of(function)
        if earlier is not None and earlier is not call:  # which has failed, or been cancelled
            state = self._state_of_speaker(earlier)
            self._pass_on(function, state and state.closed())
        function.note(_SPEAKER, call.key)

    def inputs(self, record: Record) -> int:
        """How many user messages an agent's conversation has gained in this run."""
        count = 1 + (0 if record.state is None else record.state.heard)
        while record is not self.record and record.parent is not None:
            record = record.parent
            count += record.notes.get(_SPOKEN, 0)
        return count

    def _state_of_speaker(self, speaker: Record) -> AgentState | None:
        return self.state_of(speaker.stage, speaker) if speaker.stage else _latest_in(speaker)

    def _pass_on(self, function: Record, state: AgentState | None) -> None:
        function.note(_SPEAKER, None)
        if state is not None:
            function.set_state(state)
            function.note(_SPOKEN, function.notes.get(_SPOKEN, 0) + 1)

    # Messages

    def guard(self) -> None:
        """Keep sent messages out of the conversation until an agent's hooks have passed them."""
        if _GUARDED not in self.record.notes:
            self.record.note(_GUARDED, True)

    def send(self, message: UserMessage, *, interrupt: bool) -> None:
        record = self.record
        is_repeat = record.sent[self._resent : self._resent + 1] == (message,)
        if is_repeat and record.usage == self._stood_at:
            self._resent += 1
            return
        record.sent += (message,)
        record.touch()
        self._resent = len(record.sent)
        if interrupt:
            self._interrupting = len(record.sent)
        for scope, takes_any in self._listeners.items():
            if interrupt or takes_any:
                scope.cancel()

    def has_unheard(self, state: AgentState) -> bool:
        return state.heard < len(self.record.sent)

    def with_unheard(self, state: AgentState) -> AgentState:
        """``state``, closed, and then the messages that it has not heard."""
        state = state.closed()
        if not self.has_unheard(state):
            return state
        unheard = self.record.sent[state.heard :]
        earlier = state.continuation
        if earlier.unheard or _GUARDED in self.record.notes:
            continuation = attrs.evolve(earlier, unheard=earlier.unheard + unheard)
        else:
            continuation = extended(earlier, unheard)
        return attrs.evolve(state, continuation=continuation, heard=len(self.record.sent))

    @contextlib.contextmanager
    def until_interrupted(self, state: AgentState, *, by_any: bool = False) -> Iterator[None]:
        """A block that ends at an interrupting message, or any, that ``state`` has not heard."""
        with trio.CancelScope() as scope:
            if state.heard < (len(self.record.sent) if by_any else self._interrupting):
                scope.cancel()
            self._listeners[scope] = by_any
            try:
                yield
            finally:
                del self._listeners[scope]


def speaker_of(record: Record) -> Record | None:
    if _SPEAKER not in record.notes:
        return None
    return record.children.get(str(record.notes[_SPEAKER]))


def _latest_in(record: Record) -> AgentState | None:
    """The conversation under a loaded call, whose stage is not known until a replay reaches it."""
    parts = [child for child in record.children.values() if child.position is not None]
    return next(filter(None, map(_latest_in, parts)), record.state)


def _is_decided(stage: Node, record: Record) -> bool:
    """Whether it is a race that has been won, so that the other racers no longer count."""
    return stage.traits is not None and stage.traits.is_exclusive and bool(record.outputs)


def _unfinished_parts(stage: Node, record: Record) -> list[tuple[Node, Record]]:
    """Its parts on the line: those still running, in written order, then the latest failures."""
    running: dict[int, tuple[Node, Record]] = {}
    failed: dict[int, tuple[Node, Record]] = {}
    for child in record.children.values():
        position = child.position
        if position is not None and stage.passes_conversation_to(position):
            group = running if child.error is None else failed
            group[position] = (child.stage or stage.part_at(position), child)
    first = [running[position] for position in sorted(running)]
    return first + [failed[position] for position in sorted(failed, reverse=True)]
