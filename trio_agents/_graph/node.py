"""`Node`: what a stage is, apart from what it does.

Users hold a `Stage`, which has only what they may call. The library works with the node inside it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import attrs

from trio_agents._format import values
from trio_agents._values.budget import Budget
from trio_agents._values.errors import CompositionError

# By name, the agents, functions and named compositions in a stage, itself and its tools included.
Occupants: TypeAlias = "Mapping[str, Node]"

# Selections from a combinator's parts.
ALL = slice(None)
NONE = slice(0)
FIRST = slice(1)
LAST = slice(-1, None)
BUT_FIRST = slice(1, None)
BUT_LAST = slice(-1)


@attrs.frozen(eq=False, repr=False, slots=False)
class Traits:
    """All that the rest of the library knows of one kind of combinator."""

    kind: str
    """Its name until it is given one. Snapshots hold this."""
    gives: Callable[[Sequence[Node]], Any]
    """Its output type, from its parts."""
    accepts: Callable[[Any], Any] = lambda first: first
    """Its input type, from that of its first part."""
    speaker: int = 0
    """The part whose name it goes by in a vote."""
    converses: slice = ALL
    """The parts that a continuation may go to."""
    answers: slice = ALL
    """The parts whose output may be its own. The others are *inner*: see `StageStarted`."""
    is_chain: bool = False
    """Whether its parts follow each other, so that only one of them gets the continuation."""
    is_exclusive: bool = False
    """Whether the first part to finish is the one that counts."""
    steps: tuple[slice, ...] = (ALL,)
    """The groups of parts that a diagram draws one after another, unless it is a chain."""
    is_conditional: bool = False
    """Whether the way from one step to the next is drawn dotted."""
    repeats: bool = False
    """Whether a diagram draws a way back to the start."""
    is_boxed: bool = True
    """Whether a diagram draws a box around it when it has no name."""
    hides_outputs: bool = False
    """Whether nobody sees a part's output until all are done, so the journal need not copy it."""

    def line(self, parts: Sequence[Node]) -> range:
        """The positions of the parts that a continuation goes to. Empty if none could use one."""
        positions = range(len(parts))[self.converses]
        for last in reversed(positions):
            if parts[last].converses:
                return range(last, last + 1) if self.is_chain else positions
        return range(0)


@attrs.frozen(eq=False, repr=False, slots=False)
class Node:
    name: str
    parts: tuple[Any, ...] = attrs.field(default=(), kw_only=True)
    """The stages that a combinator runs."""
    traits: Traits | None = attrs.field(default=None, kw_only=True)
    """``None`` unless it is a combinator."""
    accepts: Any = attrs.field(default=Any, kw_only=True)
    gives: Any = attrs.field(default=Any, kw_only=True)
    budget: Budget | None = attrs.field(default=None, kw_only=True)
    conversation: Node | None = attrs.field(default=None, kw_only=True)
    """For a function, the stage whose calls hold its conversation."""
    is_forgetful: bool = attrs.field(default=False, kw_only=True)
    """Whether it has no conversation on purpose."""
    origin: object = attrs.field(factory=object, kw_only=True)
    """What it has in common with its renamed and changed copies."""

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise CompositionError(
                f"A stage's name must be a string, and not empty; got {self.name!r:.80}."
            )

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name!r}>"

    @property
    def kind(self) -> str:
        if self.traits is None:
            return type(self).__name__
        return self.traits.kind

    @property
    def is_unnamed(self) -> bool:
        return self.traits is not None and self.name == self.traits.kind

    @property
    def label(self) -> str:
        """What votes, forums and errors call it: the name of the stage that gives its answer."""
        node = self
        while node.traits is not None and node.is_unnamed:
            node = node.parts[node.traits.speaker]
        return node.name

    @property
    def description(self) -> str:
        return ""

    @property
    def occupants(self) -> Occupants:
        return {self.name: self}

    @functools.cached_property
    def shape(self) -> tuple[str, ...]:
        """What a snapshot compares, to tell whether it belongs to this flow."""
        shape = []
        for node in self.walk():
            if node.parts:
                shape.append(f"{node.name} ({node.kind} of {len(node.parts)})")
            else:
                shape.append(node.name)
        return tuple(shape)

    @functools.cached_property
    def classes(self) -> values.Known:
        """The classes whose instances a snapshot of this flow can hold."""
        return values.declared_classes(kind for node in self.walk() for kind in node.types())

    def types(self) -> Iterable[Any]:
        return self.accepts, self.gives

    def details(self) -> dict[str, Any]:
        """What `Stage.describe` says of it, besides its name, budget and parts."""
        return {}

    def walk(self) -> list[Self]:
        nodes = [self]
        for node in nodes:
            nodes += node.parts
        return nodes

    def part_at(self, position: int) -> Self:
        part: Self = self.parts[position % len(self.parts)]  # later rounds go round again
        return part

    def is_inner_at(self, position: int) -> bool:
        assert self.traits is not None
        size = len(self.parts)
        return position % size not in range(size)[self.traits.answers]

    # Where a conversation goes

    @property
    def provider(self) -> str | None:
        """For an agent, the stamp on its continuations."""
        return None

    @property
    def converses(self) -> bool:
        """Whether a continuation has a place in it."""
        return self.conversation is not None

    def passes_conversation_to(self, position: int) -> bool:
        return False

    def starts_with_holder(self) -> bool:
        """Whether its input goes straight to the agent that holds the conversation."""
        if not self.parts:
            return self.provider is not None
        parts = [part for part in self.parts if part.converses]
        if self.traits is not None and self.traits.is_chain:
            parts = parts[:1]
        return self.passes_conversation_to(0) and all(p.starts_with_holder() for p in parts)

    def starts_with_agents(self) -> bool:
        """Whether only agents are given its input."""
        if self.traits is None:
            return self.provider is not None
        is_piped = self.traits.is_chain or self.traits.is_conditional
        return all(part.starts_with_agents() for part in self.parts[: 1 if is_piped else None])

    def holders(self) -> list[Self]:
        """The agents that a continuation can reach. If there are several, they are alternatives."""
        nodes: list[Any] = [self]
        for node in nodes:
            nodes += filter(None, [node.conversation])
            nodes += [p for at, p in enumerate(node.parts) if node.passes_conversation_to(at)]
        return [node for node in nodes if node.provider is not None]

    def converses_through(self, callee: Node) -> bool:
        """For a function, whether its call of ``callee`` goes on with its own conversation."""
        if self.conversation is None or not callee.converses:
            return False
        ours = {holder.origin for holder in self.conversation.holders()}
        return any(holder.origin in ours for holder in callee.holders())


# Names in concurrent branches must differ, so that their events can be told apart.


def together(stages: Sequence[Node]) -> Occupants:
    """The occupants of stages that never run at once, and so may share names."""
    if len(stages) == 1:
        return stages[0].occupants
    occupants: dict[str, Node] = {}
    for stage in stages:
        occupants.update(stage.occupants)
    return occupants


def apart(branches: Sequence[Node]) -> Occupants:
    """The occupants of concurrent branches. Raises `CompositionError` if two share a name."""
    occupants = dict(branches[0].occupants)
    for branch in branches[1:]:
        for name, stage in branch.occupants.items():
            if name in occupants:
                raise _clash(name, same=occupants[name] is stage)
            occupants[name] = stage
    return occupants


def _clash(name: str, *, same: bool) -> CompositionError:
    if same:
        return CompositionError(
            f"The same instance, {name!r}, is in two concurrent branches. Give one of them a copy, "
            f"with .named({name + '_2'!r}); or use .speculative(n) or .map() to repeat it."
        )
    return CompositionError(
        f"Duplicate name {name!r}: two stages in concurrent branches have it, so their events "
        f"could not be told apart. Rename one, with .named({name + '_2'!r})."
    )
