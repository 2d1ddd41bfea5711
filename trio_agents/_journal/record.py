"""The journal's tree: what each invocation has finished, so that it need not be done again.

How it works
------------

Each invocation has a `Record`, below that of its caller. The invocation lasts only while it runs.
Its record outlives it: a retry, or a run that resumes from a snapshot, walks the flow from the top
again, and each new invocation *adopts* the record that has its key. If that record has an output,
the invocation is skipped. This is a *replay*.

A record is adopted and changed in place, never rebuilt. So whatever a replay has not reached yet
is still there for the next snapshot.

A key says what was asked, not when (see `Keys`). A combinator's children go by their position.
Calls from users' code go by a digest of their input, which is costly, and so is put off until
something needs it. Most runs never do.

When an invocation finishes, its output takes the place of everything below it. The journal
therefore holds only what a replay could still need. Values are held as they are, or as cheap
copies, and are converted to JSON only when they are stored (see `storing`).

Every method that changes a record tells its `Observer`, if the run has one. That is how a store
learns what to write without reading the whole tree (see `storing`).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, Protocol

import attrs
import trio

from trio_agents._format.parts import is_position
from trio_agents._format.values import digest
from trio_agents._graph.node import Node
from trio_agents._journal.copying import TooLarge, keep, small_copy
from trio_agents._journal.usage_tree import UsageNode
from trio_agents._values.continuation import AgentState
from trio_agents._values.errors import ContinuationError
from trio_agents._values.messages import ToolCall, UserMessage
from trio_agents._values.usage import NO_USAGE, Usage

MISSING: Any = object()
ESTIMATED = "estimated"
"""The note of what its budget has been charged for requests that were not counted."""
RENEWALS = "renewals"
"""The note of how often a retry has given the agents under it their budgets anew."""

_LARGEST_KEPT_INPUT = 1000  # items


@attrs.frozen(repr=False)
class Stored:
    """A value in the form that a snapshot has it."""

    data: Any


class Observer(Protocol):
    def changed(self, record: Record) -> None: ...

    def output_changed(self, record: Record, position: int) -> None: ...

    def dropped(self, record: Record) -> None:
        """``record``, and all below it, have left the tree."""


class Record:
    # Most records never use most of these, so they are defaults of the class.
    output: Any = MISSING
    error: Any = None
    is_caught = False
    """Whether its caller went on after ``error``. If not, resuming would only fail again."""
    was_caught = False
    """The same, in the attempt before this one."""
    is_adopted = False
    """Whether an earlier attempt made it, and this one has come to it."""
    attempt = 0
    """For a retry, how many attempts have failed."""
    has_replies = False
    """Whether a model has finished a reply under it, since a retry last asked."""
    state: AgentState | None = None
    notes: Mapping[str, Any] = {}
    """JSON data that its stage, or a block inside that, needs again on a replay."""
    sent: tuple[UserMessage, ...] = ()
    _passed: Mapping[int, UserMessage] = {}
    epoch = 0
    """The turn or round that calls are now made in. A replay does not go through the others."""
    source: object = None
    """The iterator that a map has drawn from."""
    unstorable: tuple[object, TypeError] | None = None
    """An input with no digest, held so that its `id` stays its own, and why it has none."""
    is_ambiguous = False
    _keys: Keys | None = None
    _unclaimed: dict[str, list[Record]] | None = None

    def __init__(
        self, name: str, parent: Record | None, stage: Node | None, key: str | None = None
    ) -> None:
        self.name = name
        self.parent = parent
        self.stage = stage
        """``None`` in a loaded record that the replay has not reached."""
        self.children: dict[str, Record] = {}
        self.outputs: MutableMapping[int, Any] = {}
        """A combinator's finished children leave only these, by position."""
        self.account: UsageNode = UsageNode(parent.account if parent else None)
        self.observer: Observer | None = parent.observer if parent else None
        self._key = key
        # Calls from users' code wait here with their inputs until something needs their keys.
        self._unkeyed: list[tuple[Record, object, trio.lowlevel.Task]] = []
        self._failures: list[Record] = []

    @property
    def usage(self) -> Usage:
        """What has been spent here and below."""
        return self.account.total()

    @property
    def key(self) -> str:
        """What its parent calls it, in every attempt and every process."""
        if self._key is None and self.parent is not None:
            self.parent._assign_keys()
        return self._key or ""

    @property
    def position(self) -> int | None:
        """Its place in a combinator, if it is a part of one."""
        return int(self.key) if is_position(self._key) else None

    @property
    def is_tool_call(self) -> bool:
        """Whether it acts for the agent above it: a call of a tool, or a tool set's block."""
        return (self._key or "").startswith("#")

    @property
    def is_question(self) -> bool:
        return (self._key or "").startswith("?")

    @property
    def has_asked(self) -> bool:
        """Whether it was loaded with a question that the replay has yet to come to."""
        return any(child.is_question and not child.stage for child in self.children.values())

    def question(self, arguments: object) -> Record:
        """The record of a `Context.ask`."""
        assert self.stage is not None
        self._keys = self._keys or Keys()
        return self.child(self._keys.for_question(self.epoch, arguments), self.stage)

    def child(self, key: str, stage: Node) -> Record:
        """The record of a child that the library starts: the one it had before, or a new one."""
        self.go_on()
        record = self.children.get(key)
        if record is None:
            record = self.children[key] = Record(stage.name, self, stage, key)
            record.touch()
        record.stage = stage
        return record

    def call(self, stage: Node, input: object) -> Record:
        """The same for a call from users' code, which is known by its input."""
        self.go_on()
        record = Record(stage.name, self, stage)
        asked = (self.epoch, input) if self.epoch else input
        task = trio.lowlevel.current_task()
        try:
            self._unkeyed.append((record, small_copy(asked, _LARGEST_KEPT_INPUT), task))
        except TooLarge:  # its digest takes no memory, however often it is passed
            self._unkeyed.append((record, asked, task))
            self._assign_keys()
        if self.children and self.children[record.key] is not record:
            record = self.children[record.key]
            record.stage = stage
            record.is_adopted = True
        record.touch()
        return record

    def expect_replay(self) -> None:
        """Note which calls have done something, and so should be made again."""
        self._unclaimed = {}
        for child in self.children.values():
            child.is_adopted = False
            if child.position is None and not (child.is_tool_call or child.is_question):
                self._unclaimed.setdefault(child.name, []).append(child)

    def has_unclaimed(self, name: str) -> bool:
        """Whether the replay has yet to come to a call of that name with finished work in it."""
        calls = (self._unclaimed or {}).get(name, [])
        while calls and (calls[-1].is_adopted or not calls[-1].holds_finished_work()):
            calls.pop()
        return bool(calls)

    def holds_finished_work(self) -> bool:
        return any(
            each.output is not MISSING or each.outputs or (each.state and each.state.turn)
            for each in self.walk()
        )

    def finish(self, output: object, *, may_replay: bool = True) -> None:
        """Keep ``output`` in place of everything under this record."""
        parent = self.parent
        assert parent is not None and parent.stage is not None
        traits = parent.stage.traits
        position = self.position
        if position is None or traits is None or not traits.hides_outputs:
            output = keep(output, may_replay=may_replay)
        self.output = output
        if self.was_caught and parent._unclaimed:  # so a call that stood in for it is not due
            parent._unclaimed.pop(self.name, None)
        self.notes = {}
        self.forget_children()
        if position is None:
            for earlier in list(self.outputs):
                self.forget_output(earlier)
            self.touch()
            return
        self.outputs = {}
        parent.forget_child(self)
        if traits is not None and traits.is_exclusive and parent.outputs:
            return  # another racer has won
        parent.outputs[position] = output
        if self.observer is not None:
            self.observer.output_changed(parent, position)

    def fail(self, error: Exception) -> None:
        self.error = error
        if self.parent is not None:
            self.parent._failures.append(self)

    def go_on(self) -> None:
        """Note that the children's failures so far have been caught."""
        while self._failures:
            failed = self._failures.pop()
            failed.is_caught = True
            failed.touch()

    def store_sent_as(self, index: int, passed: UserMessage) -> None:
        """Only at the root, since a function that is replayed sends its own again, as they were."""
        if self.parent is None and passed != self.sent[index]:
            self._passed = {**self._passed, index: passed}
            self.touch()

    @property
    def stored_sent(self) -> Iterator[UserMessage]:
        """``sent``, without what a guard has taken out."""
        return map(self._passed.get, range(len(self.sent)), self.sent)

    def set_state(self, state: AgentState | None) -> None:
        self.state = state
        self.touch()

    def note(self, key: str, value: object) -> None:
        """Keep JSON data under ``key`` until this finishes. ``None`` removes it."""
        notes = {**self.notes, key: value}
        if value is None:
            del notes[key]
        self.notes = notes
        self.touch()

    def count(self, label: str) -> int:
        """0, 1, 2 and so on for each ``label``, starting again with each attempt."""
        self._keys = self._keys or Keys()
        return self._keys.count(label)

    def touch(self) -> None:
        if self.observer is not None:
            self.observer.changed(self)

    def forget_output(self, position: int) -> None:
        was_there = self.outputs.pop(position, MISSING) is not MISSING
        if was_there and self.observer is not None:
            self.observer.output_changed(self, position)

    def forget_child(self, child: Record) -> None:
        self.children.pop(child.key, None)
        if self.observer is not None:
            self.observer.dropped(child)

    def forget_children(self) -> None:
        if self.observer is not None:
            for child in self.children.values():
                self.observer.dropped(child)
        self.children = {}
        self._unkeyed = []
        self._failures = []
        self._keys = None
        self._unclaimed = None

    def rewind(self, *, renews_budgets: bool = True) -> None:
        """Prepare what is under this record for another attempt: what failed will run again."""
        for record in self.walk():
            record.check_is_unambiguous()
            if record is not self and record.output is MISSING:
                record.error = None
                record.was_caught = record.is_caught
                record.is_caught = False
                record.attempt = 0
                record.epoch = 0
                if renews_budgets:
                    record.account.settled = NO_USAGE
                    record.note(ESTIMATED, None)
                    record.note(RENEWALS, None)
            record._keys = None
            record._failures.clear()
            record.expect_replay()
            record.touch()

    def walk(self) -> Iterator[Record]:
        """This record and all under it, parents first."""
        records = [self]
        for record in records:
            record._assign_keys()
            yield record
            records += record.children.values()

    def check_is_unambiguous(self) -> None:
        if self.is_ambiguous:
            raise ContinuationError(
                f"Two different stages called {self.name!r} were given the same input by "
                "concurrent tasks, so a replay could mix them up. Give each its own name."
            )

    def _assign_keys(self) -> None:
        if not self._unkeyed:
            return
        unkeyed = self._unkeyed
        self._unkeyed = []
        self._keys = self._keys or Keys()
        for record, input, task in unkeyed:
            assert record.stage is not None
            key, no_digest, is_ambiguous = self._keys.for_call(record.stage, input, task)
            record._key = key
            kept = self.children.setdefault(key, record)
            kept.unstorable = (input, no_digest) if no_digest else None
            kept.is_ambiguous = is_ambiguous


class DenseOutputs(MutableMapping[int, Any]):
    """The outputs of a map, at one pointer each. A dict would take six times the memory."""

    def __init__(self, earlier: MutableMapping[int, Any]) -> None:
        # Those from a snapshot stay apart, as one damaged position there could fill the memory.
        self._earlier = earlier
        self._values: list[Any] = []

    def __contains__(self, position: Any) -> bool:
        return self._is_dense(position) or position in self._earlier

    def __getitem__(self, position: int) -> Any:
        if self._is_dense(position):
            return self._values[position]
        return self._earlier[position]

    def __setitem__(self, position: int, value: Any) -> None:
        self._values += [MISSING] * (position + 1 - len(self._values))
        self._values[position] = value

    def __delitem__(self, position: int) -> None:
        if self._is_dense(position):
            self._values[position] = MISSING
        else:
            del self._earlier[position]

    def __iter__(self) -> Iterator[int]:
        yield from self._earlier
        yield from filter(self._is_dense, range(len(self._values)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _is_dense(self, position: int) -> bool:
        return 0 <= position < len(self._values) and self._values[position] is not MISSING


@attrs.define(eq=False, repr=False)
class Keys:
    """Names the calls under one invocation by what they ask, and never by when they came.

    Trio schedules at random, and a reply that a crash lost may come back with other calls. Only
    equal calls are told apart by their order, where it makes no difference.

    Keys are stored, so their spelling is part of the format.
    """

    _counts: dict[str, int] = attrs.Factory(dict)
    _first: dict[str, tuple[Node, object]] = attrs.Factory(dict)

    def for_tool(self, turn: int, call: ToolCall) -> str:
        return self._numbered(f"#{turn}:{digest([call.name, call.arguments])}")

    def for_question(self, turn: int, arguments: object) -> str:
        return self._numbered(f"?{turn}:{digest(arguments)}")

    def for_call(
        self, stage: Node, input: object, task: object
    ) -> tuple[str, TypeError | None, bool]:
        """The key; why it holds in this process only, if so; and whether it is ambiguous."""
        local = None
        try:
            asked = digest([stage.shape, input])
        except TypeError as error:
            asked = digest([stage.shape, input], otherwise=id)
            local = error
        identity = f"{stage.name}:{asked}"
        first, first_task = self._first.setdefault(identity, (stage, task))
        ambiguous = first_task is not task and _leaves(first) != _leaves(stage)
        return self._numbered(identity), local, ambiguous

    def count(self, label: str) -> int:
        self._counts[label] = self._counts.get(label, -1) + 1
        return self._counts[label]

    def _numbered(self, identity: str) -> str:
        return f"{identity}:{self.count(identity)}"


def _leaves(stage: Node) -> list[Node]:
    return [part for part in stage.walk() if not part.parts]
