"""A run's journal as many small *parts*, so that a store can write only those that change.

Each part has a *slot*: a short string that is the same in every process. A change puts a part in
its slot, or empties the slot, and applying it twice does no harm. A snapshot holds the parts that
stand at one moment, as its `Contents`.

The names of the classes' fields, and the tags in `PARTS`, are part of the store's format.
"""

from __future__ import annotations

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar, cast

import attrs

from trio_agents._values.approvals import PendingCall, Ruling
from trio_agents._values.budget import Budget
from trio_agents._values.continuation import AgentState, Continuation
from trio_agents._values.errors import ContinuationError
from trio_agents._values.messages import UserMessage
from trio_agents._values.requests import Job
from trio_agents._values.usage import MAX_COUNT, NO_USAGE, Usage

ROOT = "root"
HEADER = "header"

P = TypeVar("P")


@attrs.frozen(repr=False)
class Header:
    """What the run was started with."""

    run: str
    shape: tuple[str, ...]
    """The stages of the flow, to be compared on resuming."""
    input: Any
    continuation: Continuation | None = None
    budget: Budget | None = None
    owner: str | None = None

    @property
    def slot(self) -> str:
        return HEADER


@attrs.frozen(repr=False)
class EntryPart:
    """An invocation. The parts below belong to one, which they name by its ``id``."""

    id: str
    name: str
    parent: str | None = None
    key: str = ""
    usage: Usage = NO_USAGE
    outcome: dict[str, Any] = attrs.Factory(dict)
    """Empty if it is unfinished; otherwise it has ``output`` or ``error``."""
    attempt: int = 0

    @property
    def slot(self) -> str:
        return self.id


@attrs.frozen(repr=False)
class OutputPart:
    """The output of a combinator's finished child, in the form of `values.store`."""

    entry: str
    position: int
    value: Any

    @property
    def slot(self) -> str:
        return output_slot(self.entry, self.position)


@attrs.frozen(repr=False)
class StatePart:
    """An agent's state, or the conversation that a finished agent left to its caller."""

    entry: str
    state: AgentState

    @property
    def slot(self) -> str:
        return f"{self.entry}/state"


@attrs.frozen(repr=False)
class NotePart:
    entry: str
    key: str
    value: Any

    @property
    def slot(self) -> str:
        return f"{self.entry}/note/{_digest(self.key)}"


@attrs.frozen(repr=False)
class SentPart:
    entry: str
    index: int
    message: UserMessage

    @property
    def slot(self) -> str:
        return f"{self.entry}/sent/{self.index}"


@attrs.frozen(repr=False)
class PendingPart:
    call: PendingCall
    index: int = attrs.field(eq=False)
    """Its place among the calls of its agent. It only orders them, so there may be gaps."""

    @property
    def slot(self) -> str:
        return pending_slot(self.call.id)


@attrs.frozen(repr=False)
class RulingPart:
    call_id: str
    ruling: Ruling

    @property
    def slot(self) -> str:
        return ruling_slot(self.call_id)


@attrs.frozen(repr=False)
class JobPart:
    job: Job

    @property
    def slot(self) -> str:
        return f"job/{self.job.id}"


Detail: TypeAlias = OutputPart | StatePart | NotePart | SentPart
Part: TypeAlias = Header | EntryPart | Detail | PendingPart | RulingPart | JobPart

PARTS: dict[str, type[Part]] = {
    "header": Header,
    "entry": EntryPart,
    "output": OutputPart,
    "state": StatePart,
    "note": NotePart,
    "sent": SentPart,
    "pending": PendingPart,
    "ruling": RulingPart,
    "job": JobPart,
}


Changes: TypeAlias = dict[str, Part | None]
"""Parts by slot, with ``None`` for a slot to empty."""


@attrs.frozen(slots=False, repr=False)
class Contents:
    """The parts of one snapshot, by slot, and views of them. Nobody may change any of it."""

    parts: Mapping[str, Part]
    from_version_1: frozenset[str] = attrs.field(default=frozenset(), eq=False)
    """The ids of the rulings that a snapshot of that version held."""

    @property
    def header(self) -> Header:
        return cast(Header, self.parts[HEADER])

    @property
    def root(self) -> EntryPart:
        return cast(EntryPart, self.parts[ROOT])

    @property
    def shape(self) -> tuple[str, ...]:
        return self.header.shape

    @property
    def input(self) -> Any:
        return self.header.input

    @property
    def continuation(self) -> Continuation | None:
        return self.header.continuation

    @functools.cached_property
    def pending(self) -> tuple[PendingCall, ...]:
        parts = sorted(self.all(PendingPart), key=lambda part: (part.call.path, part.index))
        return tuple(part.call for part in parts)

    @functools.cached_property
    def places(self) -> dict[str, int]:
        """Where each call is in `pending`, by its id."""
        return {call.id: place for place, call in enumerate(self.pending)}

    @functools.cached_property
    def decisions(self) -> dict[str, Ruling]:
        return {part.call_id: part.ruling for part in self.all(RulingPart)}

    @property
    def jobs(self) -> tuple[Job, ...]:
        return tuple(sorted((part.job for part in self.all(JobPart)), key=lambda job: job.id))

    def all(self, kind: type[P]) -> list[P]:
        return [part for part in self.parts.values() if isinstance(part, kind)]

    def entries(self) -> Iterator[tuple[EntryPart, list[Detail]]]:
        """Each entry with what belongs to it, breadth first. It ends by checking for orphans."""
        children: dict[str | None, list[EntryPart]] = defaultdict(list)
        belongings: dict[str, list[Detail]] = defaultdict(list)
        for part in self.parts.values():
            if isinstance(part, EntryPart):
                children[part.parent].append(part)
            elif isinstance(part, Detail):
                belongings[part.entry].append(part)
        reached = children.pop(None, [])
        if HEADER not in self.parts or [entry.id for entry in reached] != [ROOT]:
            raise damaged()
        for entry in reached:
            reached += children.pop(entry.id, [])
            yield entry, belongings.pop(entry.id, [])
        if children or belongings:
            raise damaged()

    def changed(self, changes: Changes) -> Contents:
        parts = {**self.parts, **changes}
        standing = {slot: part for slot, part in parts.items() if part is not None}
        return Contents(standing, self.from_version_1)


def checked(parts: Iterable[Part], from_version_1: Iterable[str] = ()) -> Contents:
    """For parts that were stored. Raises `ContinuationError` if no run could have made them."""
    contents = Contents({part.slot: part for part in parts}, frozenset(from_version_1))
    if not all(_is_sound(*each) for each in contents.entries()):
        raise damaged()
    return contents


def damaged() -> ContinuationError:
    return ContinuationError(
        "The stored snapshot is damaged: its journal is not a tree of invocations that a "
        "run could have made. Load an undamaged copy."
    )


def sent_in(belongings: Iterable[Detail]) -> tuple[UserMessage, ...]:
    sent = {part.index: part.message for part in belongings if isinstance(part, SentPart)}
    return tuple(sent[index] for index in sorted(sent))


def is_position(key: str | None) -> bool:
    """Whether it is a combinator's child, which goes by its position."""
    return key is not None and key.isascii() and key.isdigit() and len(key) < 19


def entry_id(parent: str | None, key: str) -> str:
    return ROOT if parent is None else _digest(f"{parent}/{key}")


def output_slot(entry: str, position: int) -> str:
    # Padded, so that a map's outputs are written side by side in a database's index.
    return f"{entry}/{position:09}"


def pending_slot(call_id: str) -> str:
    return f"pending/{call_id}"


def ruling_slot(call_id: str) -> str:
    return f"ruling/{call_id}"


def details(
    entry: str,
    state: AgentState | None,
    notes: Iterable[tuple[str, Any]],
    sent: Iterable[UserMessage],
) -> Iterator[Detail]:
    """The parts that belong to an entry, but for its outputs."""
    if state is not None:
        yield StatePart(entry, state)
    for key, value in notes:
        yield NotePart(entry, key, value)
    for index, message in enumerate(sent):
        yield SentPart(entry, index, message)


def _is_sound(entry: EntryPart, belongings: list[Detail]) -> bool:
    """Whether it has an outcome and counts that a run could have reached, and can add to."""
    match list(entry.outcome.items()):
        case [] | [("output", _)] | [("error", {"$": "Exception"})]:
            counts = [entry.attempt]
        case _:
            return False
    for part in belongings:
        if isinstance(part, StatePart):
            counts += [part.state.turn, part.state.heard]
        elif isinstance(part, OutputPart):
            counts.append(part.position)
    models = entry.usage.by_model.values()
    if any(usage.by_model for usage in models):
        return False
    for usage in entry.usage, *models:
        if usage.cost is not None and not (usage.cost.is_finite() and usage.cost < MAX_COUNT):
            return False
        counts += [n for n in attrs.astuple(usage, recurse=False) if isinstance(n, int)]
    return all(0 <= count < MAX_COUNT**2 for count in counts)


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:24]
