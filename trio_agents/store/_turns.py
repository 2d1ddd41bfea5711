"""A chat's turns under one key, so that a post can come twice and a reply be asked for again.

A *turn* is one input and the run that answers it. Nothing here does I/O.

``turn/<number>/<label>``
    The conversation as it stood before the input. The last turn owns the key's run or result.
``kept/<number>/said``
    A digest of the label and the input. A turn that an earlier release stored has none.
``kept/<number>/result``
    The result, once a later turn has begun.
``kept/<number>/journal``
    The run as it stood at its last request to a model. Resuming that regenerates the reply, and
    does nothing again that came before, in whichever stage.
``kept/<number>/line``
    Which part of the run's journal has the conversation. Otherwise only its flow could tell.
``post/<digest>``
    What the turn that a post went to had said. It outlasts the turn, so that a late copy cannot
    bring back a message which was edited away.
``kept/<number>/cuts``
    How many cuts the transcript had before the input, if any.

Only the last two turns are read with the key. The others are in the archive, with a mark for each
label and post, by which a post that needs them is told from a new one.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import attrs

from trio_agents._format import document, parts
from trio_agents._format.parts import Changes, Contents, Part, StatePart
from trio_agents._format.snapshot import Snapshot, contents_of
from trio_agents._journal import storing
from trio_agents._run.conversation import SharedConversation
from trio_agents._run.invocation import Runnable
from trio_agents._run.result import Result
from trio_agents._values.continuation import EMPTY, AgentState, Continuation
from trio_agents._values.errors import ContinuationError
from trio_agents._values.files import File
from trio_agents._values.messages import AssistantMessage, Message, ToolMessage, UserMessage
from trio_agents._values.usage import NO_USAGE
from trio_agents._values.wording import is_the_users
from trio_agents.store._contents import RESULT, WAITING, Count, Digest, KeyContents
from trio_agents.store._tables import MARK, id_of
from trio_agents.store._transcript import find_cut_between_turns

_TURN = "turn/"
_KEPT = "kept/"
_POST = "post/"
_STAND_IN = re.compile(r"turn-([0-9]{1,9})-([0-9a-f]{40})")


class Replaced(ContinuationError):
    """The post is a late copy, and the reply to the first is gone. Nothing was changed."""

    def __init__(self) -> None:
        super().__init__("This was posted before, and the conversation has gone on without it.")


class Outdated(ContinuationError):
    """The run belongs to a version of the flow that the chat no longer has. Nothing was changed."""

    def __init__(self) -> None:
        super().__init__(
            "This run was begun by another version of the flow, so it cannot go on. List that "
            "version in Chat(earlier=), or give the thread a new message."
        )


@attrs.frozen
class Stamp:
    """How to know a chat's post again."""

    post: str | None
    """The same for each copy of it. With ``None``, only its content can tell."""
    content: str = ""
    """A digest of its input, if it has one."""
    regenerates: bool = False
    """Whether an input that its turn already has asks for a new reply, or for the same one."""
    recurs: bool = False
    """Whether a user may mean it twice, for as long as its turn is the last."""


def marks_for(label: str | None, stamp: Stamp | None) -> list[str]:
    """If the key has one of these, the post is about a turn in the archive."""
    post = None if stamp is None else stamp.post
    return [MARK + _digest(each) for each in (label, post) if each is not None]


def number_in(label: str) -> int | None:
    """The number of the turn, if that is from `Turns.label_of`."""
    found = _STAND_IN.fullmatch(label)
    return None if found is None else int(found[1])


def _digest(label: str) -> str:
    found = _STAND_IN.fullmatch(label)
    return id_of(label).hex() if found is None else found[2]


class Turns:
    def __init__(self, contents: KeyContents) -> None:
        self._contents = contents
        self._rows = contents.rows
        self._names = {int(name.split("/")[1]): name for name in self._rows.names(_TURN)}
        self._undo: _Undo | None = None
        self._line: tuple[int, str] | None = None  # as it was last noted
        self.is_appended = False
        """Whether `begin` has added a turn."""

    @property
    def last(self) -> int:
        """The number of the last turn, or -1."""
        return max(self._names, default=-1)

    @property
    def numbers(self) -> Collection[int]:
        return self._names.keys()

    def label_of(self, number: int) -> str:
        """One that stands in for the turn's own, of which only a digest is kept."""
        return f"turn-{number}-{self._names.get(number, '').rpartition('/')[2]}"

    def messages_of(self, number: int) -> tuple[Message, ...]:
        """Its input, and what followed."""
        before, after = self._before(number).messages, self._after(number).messages
        if after[: len(before)] == before:
            return after[len(before) :]
        inputs = [at for at, message in enumerate(after) if is_the_users(message)]
        return after[max(inputs, default=len(after)) :]  # `Compaction` has shortened it

    def labelled(self, label: str | None) -> int | None:
        if label is None:
            return None
        suffix = f"/{_digest(label)}"
        return next((at for at, name in self._names.items() if name.endswith(suffix)), None)

    def repeated(self, label: str | None, input: Any, stamp: Stamp) -> int | None:
        """The turn that an earlier copy of this post went to, if any. Raises `Replaced`."""
        noted = stamp.post and self._rows.get(_post_row(stamp.post))
        if not noted:
            return None if stamp.regenerates else self.unedited(label, input, stamp)
        turns = sorted(self._names, reverse=True)
        number = next((at for at in turns if self._said(at) == noted), None)
        if number is None:
            raise Replaced
        return None if stamp.recurs and number == self.last else number

    def unedited(self, label: str | None, input: Any, stamp: Stamp) -> int | None:
        """The turn that has both this label and this input, if any."""
        number = self.labelled(label)
        if number is None:
            return None
        if self._said(number) == _saying(label, stamp):
            return number
        # A release may have kept no digest, and a reloaded page has the input as a guard passed it.
        is_message = isinstance(input, str) or (
            isinstance(input, list) and all(isinstance(p, str | File) for p in input)
        )
        is_same = is_message and self.messages_of(number)[:1] == (UserMessage(input),)
        return number if is_same else None

    def note(self, stamp: Stamp, said: Digest | None = None) -> None:
        """Remember that this post went to the last turn."""
        if stamp.post is not None and self._names:
            self._rows.put(_post_row(stamp.post), said or self._said(self.last))

    def result_of(self, number: int) -> Result[Any]:
        """For a turn that is not under way. Raises `Replaced` if it was left unanswered."""
        row = RESULT if number == self.last else _kept(number, "result")
        if self._rows.get(row) is not None:
            return self._contents.result(row)
        added = self._after(number).messages[len(self._before(number).messages) :]
        is_old = self._rows.get(_kept(number, "said")) is None
        if is_old and added and isinstance(added[-1], AssistantMessage):
            return Result(added[-1].text, NO_USAGE)
        raise Replaced

    def begin(self, label: str | None, stamp: Stamp | None) -> Continuation | None:
        """The conversation for a new input. A label seen before rewinds to there."""
        number = self.labelled(label)
        conversation: Continuation | None
        if number is None:
            conversation = self._contents.conversation()
            self._close_the_last()
            name = f"{_TURN}{self.last + 1:09}/{_digest(label or os.urandom(16).hex())}"
            self._rows.put(name, conversation or EMPTY)
            self._names[self.last + 1] = name
            self._note_cuts(self.last)
            self.is_appended = True
        else:
            conversation = self._before(number)
            self._forget_cuts_from(number)
            self._rewind(number)
        said = _saying(label, stamp)
        self._rows.put(_kept(self.last, "said"), said)
        if stamp is not None:
            self.note(stamp, said)
        self._undo = None
        return conversation

    def reopen(self, number: int, stamp: Stamp, flow: Runnable) -> Snapshot | Continuation | None:
        """Drop that turn's answer, and all later turns. Return what to go on from.

        That is a snapshot, which the key then holds. If we lack the flow that made it, it is
        the conversation up to the turn's tool results. With no results either, it is ``None``, and
        nothing has changed. Raises `Outdated` if either would do finished work again.
        """
        snapshot = self._contents.snapshot if number == self.last else None
        if kept := self._rows.get(_kept(number, "journal")):
            snapshot = Snapshot(document.disassemble(kept))
        start: Snapshot | Continuation | None
        if snapshot is not None and self._contents.flow_of(snapshot) is not None:
            start = _without_waiting_replies(snapshot)
        else:
            before, after = self._before(number), self._after(number)
            if snapshot is not None and _would_repeat(flow, snapshot, before, after):
                raise Outdated
            start = _up_to_results(before, after)
        if start is None:
            return None
        if number < self.last:
            self._forget_cuts_from(number + 1)
        self._rewind(number)
        self.note(stamp)
        resumed = contents_of(start).root.usage if isinstance(start, Snapshot) else NO_USAGE
        self._contents.count_the_last_run(resumed)
        self._contents.clear_run()
        self._rows.drop(WAITING)  # it is a later turn too
        if isinstance(start, Snapshot):
            self._contents.apply(dict(contents_of(start).parts))
        return start

    def follow(self, changes: Changes) -> None:
        """Take note of a checkpoint of the last turn's run, before it is applied."""
        if self._names:
            self._rows.drop(_kept(self.last, "journal"))
            self._undo = self._undo or _Undo(self._contents.journal)
            self._undo.follow(changes)

    def note_line(self, changes: Changes, messages: Sequence[Message] | None) -> None:
        """Note which part of a checkpoint has ``messages``, the run's conversation, if any does."""
        for slot, part in changes.items() if self._names else ():
            is_line = isinstance(part, StatePart) and part.state.continuation.messages is messages
            if is_line and self._line != (self.last, slot):
                self._line = self.last, slot
                self._rows.put(_kept(self.last, "line"), Digest(slot))

    def salvage(self, flow: Runnable) -> None:
        """If the last turn crashed, under a flow that we lack, take its conversation out of it."""
        contents, line = self._contents, self._rows.get(_kept(self.last, "line"))
        snapshot = None if line is None or self._rows.names("conversation") else contents.snapshot
        if snapshot is None or contents.flow_of(snapshot) is not None:
            return
        if isinstance(part := contents.journal.get(line.value), StatePart):
            slot = SharedConversation(flow, storing.load(contents_of(snapshot)))
            contents.set_conversation(slot.with_unheard(part.state).continuation)

    def keep_journal(self) -> None:
        """Call this when that run has finished, failed or been stopped."""
        if self._names and self._contents.journal:
            kept = Contents(self._contents.journal).changed(
                self._undo.changes if self._undo else {}
            )
            self._rows.put(_kept(self.last, "journal"), document.assemble(kept))

    def archive_the_old(self) -> None:
        old = [number for number in self._names if number < self.last - 1]
        if not old:
            return
        for number in old:
            name = self._names.pop(number)
            self._rows.archive(name)
            self._rows.writes[MARK + name.rpartition("/")[2]] = b"{}"
        for name in self._rows.names(_KEPT):
            if name < _kept(self.last - 1, ""):
                self._rows.archive(name)
        recent = [None, *map(self._said, self._names)]  # a row that was just put reads as None
        for name in self._rows.names(_POST):
            if self._rows.get(name) not in recent:
                self._rows.archive(name)
                self._rows.writes[MARK + name.removeprefix(_POST)] = b"{}"

    def recover_cuts(self) -> None:
        """Version 1 of the tables kept no cuts, but its turns still show where they were."""
        # A run that crashed has its conversation in a journal, which only its flow can read.
        names = [self._names[number] for number in sorted(self._names)]
        names += self._rows.names("conversation")
        if len(names) < 3:
            return
        first, last = self._rows.get(names[1]).messages, self._rows.get(names[-1]).messages
        if last[: len(first)] == first and sum(map(is_the_users, last)) >= len(names) - 1:
            return  # nothing is missing, and to compare each turn would take quadratic time
        histories = (self._rows.get(name).messages for name in names)
        for number, (earlier, later) in enumerate(itertools.pairwise(histories)):
            cut = find_cut_between_turns(earlier, later)
            if cut is not None:
                self._contents.add_cut(cut)
            if number < self.last:
                self._note_cuts(number + 1)

    def _note_cuts(self, number: int) -> None:
        if self._contents.cuts:
            self._rows.put(_kept(number, "cuts"), Count(self._contents.cuts))

    def _forget_cuts_from(self, number: int) -> None:
        count = self._rows.get(_kept(number, "cuts")) or Count(0)
        self._contents.forget_cuts_from(count.value)

    def _close_the_last(self) -> None:
        if not self._names:
            return
        result = self._rows.get(RESULT)
        if result is not None:
            self._rows.put(_kept(self.last, "result"), result)
        elif not self._rows.names(_kept(self.last, "journal")):  # it was paused, or it crashed
            self._undo = None
            self.keep_journal()

    def _rewind(self, number: int) -> None:
        for later in range(number + 1, self.last + 1):
            self._rows.drop(self._names.pop(later))
        staying = _kept(number, "said"), _kept(number, "cuts")
        for name in self._rows.names(_KEPT):
            if name >= _kept(number, "") and name not in staying:
                self._rows.drop(name)

    def _said(self, number: int) -> Digest:
        said: Digest | None = self._rows.get(_kept(number, "said"))
        return said or Digest(self._names[number])

    def _before(self, number: int) -> Continuation:
        before: Continuation = self._rows.get(self._names[number])
        return before

    def _after(self, number: int) -> Continuation:
        if number < self.last:
            return self._before(number + 1)
        return self._contents.conversation() or EMPTY


class _Undo:
    """The changes that would take a journal back to when a model was last asked.

    While any tool call is open there are none, so that what a tool has done is never taken back.
    """

    def __init__(self, journal: dict[str, Part]) -> None:
        self.changes: Changes = {}
        self._journal = journal
        self._calling = {slot for slot, part in journal.items() if _is_calling(part)}
        self._has_asked = bool(journal)

    def follow(self, changes: Changes) -> None:
        must_stay = bool(self._calling) or not self._has_asked
        for slot, part in changes.items():
            self.changes.setdefault(slot, self._journal.get(slot))
            self._calling.discard(slot)
            if _is_calling(part):
                self._calling.add(slot)
            elif isinstance(part, StatePart) and _is_asking(part.state):
                must_stay = self._has_asked = True
        if must_stay or self._calling:
            self.changes = {}


def _is_calling(part: Part | None) -> bool:
    return isinstance(part, StatePart) and bool(part.state.reply and part.state.reply.tool_calls)


def _is_asking(state: AgentState) -> bool:
    last = state.continuation.messages[-1:]
    return state.reply is None and not any(isinstance(each, AssistantMessage) for each in last)


def _without_waiting_replies(snapshot: Snapshot) -> Snapshot:
    """Take back each reply that has done nothing but ask for approvals."""
    contents = contents_of(snapshot)
    waiting = {call.tool_call_id for call in contents.pending}
    # The calls that are left ask again when the replay comes to them.
    changes: Changes = {part.slot: None for part in contents.all(parts.PendingPart)}
    for part in contents.all(StatePart):
        state = part.state
        calls = {call.id for call in state.reply.tool_calls} if state.reply else set()
        if calls and calls <= waiting.intersection(state.held):
            changes[part.slot] = StatePart(part.entry, attrs.evolve(state, reply=None, held=()))
    return Snapshot(contents.changed(changes))


def _would_repeat(flow: Runnable, run: Snapshot, *conversations: Continuation) -> bool:
    """Whether another flow's ``run`` has finished work of which its conversation has no record."""
    contents = contents_of(run)
    has_finished = any("output" in entry.outcome for entry in contents.all(parts.EntryPart))
    if (has_finished or contents.all(parts.OutputPart)) and not flow.starts_with_holder():
        return True  # it begins again with the stages before its agent
    everyones = [part.state.continuation for part in contents.all(StatePart)]
    return not _calls_in(everyones) <= _calls_in(conversations)


def _calls_in(conversations: Iterable[Continuation]) -> set[tuple[str, str]]:
    messages = (message for each in conversations for message in each.messages)
    results = (each for m in messages if isinstance(m, ToolMessage) for each in m.results)
    return {(result.call_id, result.name) for result in results}


def _up_to_results(before: Continuation, after: Continuation) -> Continuation | None:
    messages = list(after.messages)
    while messages and isinstance(messages[-1], AssistantMessage):
        messages.pop()
    added = messages[len(before.messages) :] or messages[-1:]  # `Compaction` may have shortened it
    if after == before or not any(isinstance(message, ToolMessage) for message in added):
        return None
    return after.with_messages(messages)


def _saying(label: str | None, stamp: Stamp | None) -> Digest:
    return Digest(id_of(ascii((label, stamp and stamp.content))).hex())


def _kept(number: int, what: str) -> str:
    return f"{_KEPT}{number:09}/{what}"


def _post_row(post: str) -> str:
    return _POST + id_of(post).hex()
