"""What the rows under one key mean. Nothing here does I/O.

``part/<slot>``
    A part of the journal of a paused or unfinished run.
``conversation``
    The conversation as the last run left it. While a run is under way, its journal has it instead.
``result``
    The output and usage of the last run, if that finished.
``usage``
    What the runs before that one have spent.
``cuts``
    How many cuts the transcript has, if any.
``item``
    The digest of the last run's input, if that was an item of `Store.each`.
``begun-by``
    The number of the `EdgeRun` that began the last turn.
``input``
    The digest of the run's input, if its journal has only what a guard made of that.
``guarded``
    Says that a run's hooks have checked its messages, so a letter may not be shown as it is.
``waiting``
    An input that waits while the decided calls of the run before it are carried out.
``letter/<number>``, ``ruled/<digest>``
    A message and a decision that the key's holder has yet to take. See `_mail`.

A chat has further rows, which `_turns` explains.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from trio_agents._agent.background import has_tasks
from trio_agents._format import parts
from trio_agents._format.document import Document
from trio_agents._format.parts import Changes, Contents, Part
from trio_agents._format.snapshot import Snapshot, contents_of
from trio_agents._format.values import digest
from trio_agents._journal import storing
from trio_agents._journal.journal import Journal
from trio_agents._journal.record import MISSING, Record, Stored
from trio_agents._run.conversation import SharedConversation
from trio_agents._run.invocation import Runnable
from trio_agents._run.result import AgentResult, Result
from trio_agents._values.approvals import PendingCall
from trio_agents._values.continuation import EMPTY, INTERRUPTED, Continuation
from trio_agents._values.errors import ContinuationError
from trio_agents._values.messages import Message, Text, ToolMessage, UserMessage
from trio_agents._values.requests import Job
from trio_agents._values.usage import NO_USAGE, Usage
from trio_agents._values.wording import is_the_users
from trio_agents.store._rows import Rows
from trio_agents.store._tables import read_value
from trio_agents.store._transcript import cut_row

_PART = "part/"
_CONVERSATION = "conversation"
_USAGE = "usage"
_CUTS = "cuts"
_INPUT = "input"
_GUARDED = "guarded"
HEADER_ROW = _PART + parts.HEADER
JOB = _PART + "job/"
ITEM = "item"
BEGUN_BY = "begun-by"
WAITING = "waiting"
LETTER = "letter/"
RULED = "ruled/"
_TITLE_LENGTH = 100
RESULT = "result"
_PAUSED = [Text("This call has not finished: the run is paused.")]


@attrs.frozen
class Letter:
    message: UserMessage
    interrupt: bool = False


@attrs.frozen
class _Finished:
    output: Any
    usage: Usage


@attrs.frozen
class Digest:
    value: str


@attrs.frozen
class Count:
    value: int


@attrs.frozen
class Waiting:
    input: Any
    """In the form of `values.store`."""
    continuation: Continuation | None
    turn: str | None
    stamp: dict[str, Any] | None
    sent: tuple[UserMessage, ...] = ()
    overtaken: tuple[UserMessage, ...] = ()
    """What was waiting when it came, and so goes before it."""


_KINDS: dict[str, type] = {
    **parts.PARTS,
    "conversation": Continuation,
    "result": _Finished,
    "usage": Usage,
    "count": Count,
    "waiting": Waiting,
    "digest": Digest,
    "journal": Document,
}


class KeyContents:
    """It reads what was found, and collects changes in ``rows``."""

    earlier: Sequence[Runnable] = ()
    """Other versions of the flow."""

    def __init__(
        self,
        rows: Mapping[str, bytes],
        flow: Runnable,
        state: str | None = None,
        run: int | None = None,
    ) -> None:
        self.rows = Rows(rows, _KINDS)
        self.state = state
        self.run = run
        self.size = sum(map(len, rows.values()))
        self._flow = flow
        self._left: Continuation | None = None

    @functools.cached_property
    def earlier_usage(self) -> Usage:
        return self.rows.get(_USAGE) or NO_USAGE

    @functools.cached_property
    def cuts(self) -> int:
        return (self.rows.get(_CUTS) or Count(0)).value

    def count_the_last_run(self, resumed: Usage = NO_USAGE) -> None:
        """Call this before its journal or its result gives way to another run.

        If that is ``resumed`` with some usage, it will count that again.
        """
        last: Any = self.rows.get(RESULT) or self.journal.get(parts.ROOT)
        if last is not None:
            self.earlier_usage += last.usage
            if resumed != NO_USAGE:
                self.earlier_usage += negated(resumed)
            self.rows.put(_USAGE, self.earlier_usage)

    def add_cut(self, row: bytes) -> None:
        self.rows.writes[cut_row(self.cuts)] = row
        self.cuts += 1
        self.rows.put(_CUTS, Count(self.cuts))

    def forget_cuts_from(self, number: int) -> None:
        if number < self.cuts:
            self.rows.writes |= dict.fromkeys(map(cut_row, range(number, self.cuts)))
            self.cuts = number
            self.rows.put(_CUTS, Count(number))

    @functools.cached_property
    def journal(self) -> dict[str, Part]:
        """The parts that stand, by slot. `apply` keeps them up to date."""
        found = [self.rows.get(name) for name in sorted(self.rows.names(_PART))]
        self.journal = dict(parts.checked(found).parts) if found else {}
        for name, data in self.rows.raw(RULED).items():
            self._take_ruling(read_value(data, parts.RulingPart))
            self.rows.drop(name)
        return self.journal

    @property
    def snapshot(self) -> Snapshot | None:
        return Snapshot(Contents(self.journal.copy())) if self.journal else None

    def snapshot_with_tasks(self) -> Snapshot | None:
        """The snapshot, if this flow's conversation still lacks the result of a background task."""
        snapshot = self.snapshot
        if snapshot is None or not (self._flow.converses and self.fits(snapshot)):
            return None
        return snapshot if has_tasks(storing.load(contents_of(snapshot))) else None

    def check_owns_no_jobs(self, key: str) -> None:
        if self.rows.names(JOB):
            raise owns_jobs(key)

    def drop_jobs(self) -> Snapshot | None:
        """If the run owns any, give its snapshot from before."""
        snapshot = self.snapshot if self.rows.names(JOB) else None
        if snapshot is not None:
            self.apply({parts.JobPart(job).slot: None for job in snapshot.jobs})
        return snapshot

    def note_guard(self) -> None:
        if not self.rows.names(_GUARDED):
            self.rows.put(_GUARDED, Count(1))

    def conversation(self) -> Continuation | None:
        left: Continuation | None = self._left or self.rows.get(_CONVERSATION)
        snapshot = None if left is not None else self.snapshot
        if snapshot is None:
            return left
        # A run that crashed has its turn only in its journal, which its own flow reads best.
        return conversation_in(snapshot, self.flow_of(snapshot) or self._flow)

    def messages_to_show(self) -> tuple[Message, ...]:
        """The conversation's, but a call that waits for a person is not said to be interrupted.

        Letters follow, as a message to a session does: the next run hears them before its input.
        """
        messages = list((self.conversation() or EMPTY).messages)
        snapshot = self.snapshot
        if snapshot is not None and (snapshot.pending or has_unused_ruling(snapshot)):
            for at, message in reversed(list(enumerate(messages))):
                if isinstance(message, ToolMessage):
                    messages[at] = ToolMessage(
                        attrs.evolve(each, parts=_PAUSED) if each.text == INTERRUPTED else each
                        for each in message.results
                    )
                if not isinstance(message, UserMessage):  # which may have been sent meanwhile
                    break
        if messages and not self.rows.names(_GUARDED):
            letters = sorted(self.rows.raw(LETTER).items())
            messages += [read_value(data, Letter).message for _, data in letters]
        return tuple(messages)

    def fits(self, snapshot: Snapshot) -> bool:
        """Whether it is of this flow, and not of one that the program had before."""
        return contents_of(snapshot).shape == self._flow.shape

    def flow_of(self, snapshot: Snapshot) -> Runnable | None:
        """The version of the flow that began that run, if we have it."""
        shape = contents_of(snapshot).shape
        return next((flow for flow in (self._flow, *self.earlier) if flow.shape == shape), None)

    def result(self, row: str = RESULT) -> Result[Any]:
        finished = self.rows.get(row)
        output = self.recall(finished.output)
        continuation = self.conversation() if self._flow.converses else None
        if self._flow.provider is None or continuation is None:
            return Result(output, finished.usage, continuation=continuation)
        return AgentResult(output, finished.usage, continuation)

    def store_input(self, input: object) -> Any:
        return storing.store(self._root(), input, self._flow.name, "input").data

    def recall(self, stored: Any) -> Any:
        return storing.recall(self._root(), Stored(stored))

    def is_input(self, stored: Any, input: object) -> bool:
        try:
            return digest(self.recall(stored)) == digest(input)
        except (ContinuationError, TypeError):  # a class that is gone, or an input with no digest
            return False

    def note_input(self, given: object) -> None:
        with contextlib.suppress(TypeError):  # then it cannot be known again
            self.rows.put(_INPUT, Digest(digest(given)))

    def is_the_runs_input(self, snapshot: Snapshot, input: object) -> bool:
        with contextlib.suppress(TypeError):
            if (noted := self.rows.get(_INPUT)) is not None:
                return bool(noted.value == digest(input))
        return self.is_input(contents_of(snapshot).input, input)

    def apply(self, changes: Changes) -> None:
        journal = self.journal
        for slot, part in changes.items():
            if part is None:
                journal.pop(slot, None)
                self.rows.drop(_part_row(slot))
            else:
                journal[slot] = part
                self.rows.put(_part_row(slot), part)

    def take_decisions(self, decided: Snapshot) -> None:
        """Write the rulings that ``decided`` has on calls which are pending here."""
        for part in contents_of(decided).all(parts.RulingPart):
            self._take_ruling(part)

    def _take_ruling(self, part: parts.RulingPart) -> None:
        if parts.pending_slot(part.call_id) in self.journal:
            self.apply({parts.pending_slot(part.call_id): None, part.slot: part})

    def undecide(self, call: PendingCall) -> None:
        pending = parts.PendingPart(call, 0)
        self.apply({parts.ruling_slot(call.id): None, pending.slot: pending})

    def clear_run(self) -> None:
        self.journal = {}
        for name in [*self.rows.names(_PART), RESULT, _INPUT]:
            self.rows.drop(name)

    def set_conversation(self, conversation: Continuation | None) -> None:
        self._left = conversation
        if conversation is None:
            self.rows.drop(_CONVERSATION)
        else:
            self.rows.put(_CONVERSATION, conversation)

    def finish(self, output: object, usage: Usage) -> None:
        """Put a result in place of the journal. Raises `ContinuationError` if it is unstorable."""
        stored = storing.store(self._root(), output, self._flow.name, "output")
        self.clear_run()
        self.rows.put(RESULT, _Finished(stored.data, usage))

    def _root(self) -> Record:
        """A record that knows the types which the flow declares."""
        return Record(self._flow.name, None, self._flow)


def pending_row(call_id: str) -> str:
    return _part_row(parts.pending_slot(call_id))


def job_row(job: Job) -> str:
    return _part_row(parts.JobPart(job).slot)


def ruling_on(
    rows: Mapping[str, bytes], call_id: str, decide: Callable[[Snapshot], Snapshot]
) -> parts.RulingPart:
    """What ``decide`` makes of a call. It needs only the `pending_row`, and what that refers to."""
    pending = Rows(rows, _KINDS).get(pending_row(call_id))
    [ruling] = contents_of(decide(Snapshot(Contents({pending.slot: pending})))).all(
        parts.RulingPart
    )
    return ruling


def owns_jobs(key: str) -> ContinuationError:
    return ContinuationError(
        f"The run under the key {key!r:.80} owns batch jobs, which cost money and would be lost. "
        "Call run() with no input to collect them, or stop() to cancel them."
    )


def title_of(messages: Iterable[Message], input: object = None) -> str | None:
    """The start of the first thing that the user said, on one line."""
    said = (message.text for message in messages if is_the_users(message))
    text = next(filter(str.strip, said), input if isinstance(input, str) else "")
    return " ".join(text[: 10 * _TITLE_LENGTH].split())[:_TITLE_LENGTH] or None


def title_and_usage(found: Mapping[str, bytes]) -> tuple[str | None, Usage]:
    """As far as the rows tell them, without the flow."""
    rows = Rows(found, _KINDS)
    header = rows.get(HEADER_ROW)
    conversations = [rows.get(name) for name in sorted(rows.names("turn/"))[:2]]
    conversations += [rows.get(_CONVERSATION), header and header.continuation]
    messages = [message for each in conversations if each for message in each.messages]
    last = rows.get(RESULT) or rows.get(_part_row(parts.ROOT))
    usage = NO_USAGE if last is None else last.usage
    return title_of(messages, header and header.input), usage


def negated(usage: Usage) -> Usage:
    fields = attrs.asdict(usage, recurse=False)
    by_model = {name: negated(each) for name, each in fields.pop("by_model").items()}
    return Usage(**{name: -n for name, n in fields.items() if n is not None}, by_model=by_model)


@functools.lru_cache(maxsize=1024)
def _part_row(slot: str) -> str:
    # A slot may hold a provider's id for a job, and a text column does not take any text.
    return _PART + slot.encode("unicode_escape").decode()


def conversation_in(snapshot: Snapshot, flow: Runnable) -> Continuation | None:
    """The conversation that a run had reached, with its open calls closed.

    If ``flow`` is another version than the run's, the journal does not say which agents were on the
    line. So we take only one that holds the conversation in ``flow`` too, that had no namesake, and
    that went on from the run's conversation. Failing that, the root's own state is on the line.
    """
    contents = contents_of(snapshot)
    if not flow.converses:
        return contents.continuation
    root = storing.load(contents)
    slot = SharedConversation(flow, root, contents.continuation)
    if contents.shape == flow.shape:
        return slot.current()
    names = {each.name for each in flow.holders() if contents.shape.count(each.name) == 1}
    given = (contents.continuation or EMPTY).messages
    records = [root]
    for record in records:
        records += [child for child in record.children.values() if child.position is not None]
        state = record.state if record.name in names else None
        if state is not None and state.continuation.messages[: len(given)] == given:
            return slot.with_unheard(state).continuation
    return slot.with_unheard(root.state).continuation if root.state else contents.continuation


def has_unused_ruling(snapshot: Snapshot) -> bool:
    """Whether a question, or a call of an agent that holds unstarted ones, has been decided."""
    if not contents_of(snapshot).decisions:
        return False
    journal = Journal(storing.load(contents_of(snapshot)), None, None, None)
    journal.resume(snapshot)
    agents = [r for r in journal.root.walk() if r.state is not None and r.state.held]
    calls = [call for agent in agents for call in agent.children.values()]
    questions = [r for r in journal.root.walk() if r.is_question and r.output is MISSING]
    return any(map(journal.ruling_on, calls + questions))
