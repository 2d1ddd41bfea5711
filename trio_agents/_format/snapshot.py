"""A run's journal at one moment, as a value that can be stored."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

from trio_agents._convert.annotations import field_names, is_record
from trio_agents._convert.jsonable import copy_json, jsonable
from trio_agents._convert.shown import shown
from trio_agents._format import values
from trio_agents._format.parts import ROOT, Changes, Contents, RulingPart, details, pending_slot
from trio_agents._values.approvals import PendingCall, Ruling
from trio_agents._values.errors import ContinuationError
from trio_agents._values.messages import UserMessage
from trio_agents._values.requests import Job
from trio_agents._values.usage import Usage

_Rulings: TypeAlias = "tuple[RulingPart, _Rulings] | None"


@attrs.frozen(repr=False, eq=False, slots=False)
class Snapshot:
    """What a run has done so far. Give it to the same flow in place of an input to go on.

    It cannot be changed: what it hands out is a copy, and deciding a call gives a new snapshot.
    """

    # A decision does not copy the parts, or deciding every call would take quadratic time. It adds
    # to a linked list, and sets the bit of the call's place among those that were pending.
    _base: Contents
    _rulings: _Rulings = None
    _decided: int = 0

    def __repr__(self) -> str:
        return f"<Snapshot of {self._base.root.name!r}, {len(self._contents.pending)} pending>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._contents == other._contents

    def __hash__(self) -> int:
        return hash(self._base.header.run)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self._contents,)  # the linked list may be too deep to copy

    @functools.cached_property
    def _contents(self) -> Contents:
        decided = []
        rulings = self._rulings
        while rulings is not None:
            part, rulings = rulings
            decided.append(part)
        changes: Changes = {}
        for part in reversed(decided):
            changes |= {pending_slot(part.call_id): None, part.slot: part}
        return self._base.changed(changes) if changes else self._base

    @property
    def pending(self) -> tuple[PendingCall, ...]:
        """The calls that still need a decision."""
        return tuple(
            PendingCall(c.id, c.path, c.name, copy_json(c.arguments), tool_call_id=c.tool_call_id)
            for c in self._contents.pending
        )

    @property
    def usage(self) -> Usage:
        """What the run has spent."""
        return copy.deepcopy(self._base.root.usage)

    @property
    def jobs(self) -> tuple[Job, ...]:
        """The batch jobs that the run has submitted, and that resuming collects."""
        return self._base.jobs

    def approve(self, call_id: str, arguments: Mapping[str, Any] | None = None) -> Snapshot:
        """A copy in which a pending call may run, with ``arguments`` in place of its own if given.

        They are validated when the run resumes. Raises `ContinuationError` unless it is pending.
        """
        call = self._find(call_id)
        before = call.arguments
        if call.is_question and before["schema"] != {"type": "boolean"}:
            raise ContinuationError("This question needs an answer: use answer().")
        after = jsonable(before if arguments is None else arguments)
        if not isinstance(after, dict):
            raise ContinuationError(f"approve() takes the arguments as a dict; got {after!r:.80}.")
        same = {name for name in before.keys() & after.keys() if before[name] == after[name]}
        edited = tuple(name for name in before | after if name not in same)
        return self._decide(call, Ruling(True, after, edited=edited))

    def deny(self, call_id: str, reason: str = "") -> Snapshot:
        """A copy in which a pending call does not run, and the model is told ``reason``."""
        return self._decide(self._find(call_id), Ruling(False, reason=reason))

    def answer(self, call_id: str, result: object) -> Snapshot:
        """A copy in which a pending call does not run, and ``result`` is taken for its result.

        This is the way to ask a person: the model calls a tool, and they answer in its place.
        """
        call = self._find(call_id)
        return self._decide(call, Ruling(True, call.arguments, answer=(_stored_answer(result),)))

    def to_jsonable(self) -> dict[str, Any]:
        """The snapshot as JSON data, stamped with the format's version.

        It resumes the same after any store that keeps the JSON's meaning, such as ``jsonb``.
        """
        from trio_agents._format import document  # which most programs never need

        return document.write(self._contents)

    @classmethod
    def from_jsonable(cls, data: object) -> Snapshot:
        """Read what `to_jsonable` gave, importing and running nothing that it names.

        Raises `ContinuationError` for damaged data and for an unknown version.

        A stored class name is only looked up among those that the flow declares. A caught exception
        comes back as its own class if that is already loaded, and otherwise as the nearest base
        that is, with its arguments and those attributes that can be stored; its ``__init__`` is not
        run. If it cannot be made that way, its stage runs again.
        """
        from trio_agents._format import document

        return Snapshot(document.read(data))

    def _find(self, call_id: str) -> PendingCall:
        place = self._base.places.get(call_id) if isinstance(call_id, str) else None
        if place is not None and not self._decided >> place & 1:
            return self._base.pending[place]
        if isinstance(call_id, str) and call_id in self._contents.decisions:
            ruling = self._contents.decisions[call_id]
            verb = "answered" if ruling.answer else "approved" if ruling.approved else "denied"
            raise ContinuationError(
                f"Call {call_id!r} was already {verb}. "
                "Only a snapshot in which it is still pending can decide otherwise."
            )
        raise ContinuationError(
            f"No call with the id {call_id!r} is pending. Use the id of one that is: "
            f"{[call.id for call in self._contents.pending]}."
        )

    def _decide(self, call: PendingCall, ruling: Ruling) -> Snapshot:
        rulings = RulingPart(call.id, ruling), self._rulings
        return Snapshot(self._base, rulings, self._decided | 1 << self._base.places[call.id])


class RunPaused(Exception):
    """The run has stopped to wait, and ``snapshot`` resumes it. This is not a failure."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        self.snapshot = snapshot

    def __str__(self) -> str:
        pending = self.snapshot.pending
        names = ", ".join(call.name for call in pending if not call.is_question)
        reason = f" for approval of {names}" if names else " for an answer" if pending else ""
        return (
            f"The run paused{reason}. Catch RunPaused, and give its snapshot to the same flow to "
            "go on. Under a store, decide the key's pending() calls, and run() it or wait again."
        )


def contents_of(snapshot: Snapshot) -> Contents:
    return snapshot._contents


def with_sent(
    snapshot: Snapshot, sent: tuple[UserMessage, ...], notes: Mapping[str, Any]
) -> Snapshot:
    """Add to its root the messages and the notes that it lacks."""
    contents = snapshot._contents
    parts = details(ROOT, None, notes.items(), sent)
    return Snapshot(contents.changed({p.slot: p for p in parts if p.slot not in contents.parts}))


def _stored_answer(result: object) -> Any:
    try:
        # No flow is at hand to declare a class, so an instance of one is kept as its fields.
        return values.store(result, {}, otherwise=_as_data)
    except (TypeError, RecursionError) as error:
        raise ContinuationError(
            f"The answer cannot be stored: {error}. Give text, Files, or what JSON can hold."
        ) from None


def _as_data(value: object) -> object:
    if is_record(type(value)):  # one level at a time, so that a file inside it stays a file
        return {name: getattr(value, name) for name in field_names(type(value))}
    return shown(value)
