"""Records, and the values in them, to and from the parts that a snapshot and a store hold."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from trio_agents._format import parts, values
from trio_agents._format.parts import (
    Changes,
    Contents,
    Detail,
    EntryPart,
    NotePart,
    OutputPart,
    Part,
    StatePart,
)
from trio_agents._journal.copying import as_it_was, fresh
from trio_agents._journal.record import MISSING, Record, Stored
from trio_agents._values.errors import AgentError, ContinuationError


def recall(record: Record, value: Any) -> Any:
    """A value of ``record`` as it was. Raises `ContinuationError` if it does not fit the flow."""
    if not isinstance(value, Stored):
        return fresh(value)
    try:
        return values.restore(value.data, _known_classes(record))
    except Exception as error:
        raise mismatch(record.name, f"a stored value cannot be read ({error})") from error


def store(record: Record, value: Any, stage: str, what: str, position: int | None = None) -> Stored:
    """Convert a value of ``record``, or of its part at ``position``.

    Raises `ContinuationError` if it cannot be stored.
    """
    if isinstance(value, Stored):
        return value
    value = as_it_was(value)
    try:
        return Stored(values.store(value, _known_classes(record)))
    except (TypeError, RecursionError) as error:
        raise name_item(_unstorable(stage, what, error), record, position) from None


def _stored_output(record: Record, position: int) -> Any:
    """The output of a combinator's child, as JSON data. It is converted only once."""
    output = record.outputs[position]
    if not isinstance(output, Stored):
        assert record.stage is not None
        name = record.stage.part_at(position).name
        output = record.outputs[position] = store(record, output, name, "output", position)
    return output.data


def _stored_outcome(record: Record, *, settled: bool) -> dict[str, Any]:
    """Its output or error. ``settled`` says that no failure is still on its way up."""
    record.check_is_unambiguous()
    if record.unstorable is not None:
        raise name_item(_unstorable(record.name, "input", record.unstorable[1]), record)
    if record.output is not MISSING:
        record.output = store(record, record.output, record.name, "output")
        return {"output": record.output.data}
    if record.error is not None and (record.is_caught or settled):
        # An error that cannot be made again is left out, and its stage runs again instead.
        with contextlib.suppress(ContinuationError):
            record.error = store(record, record.error, record.name, "error")
            return {"error": record.error.data}
    return {}


def load(contents: Contents) -> Record:
    """The root of the tree of records that a snapshot holds."""
    records: dict[str | None, Record] = {}
    for entry, belongings in contents.entries():
        parent = records.get(entry.parent)
        record = records[entry.id] = Record(entry.name, parent, None, entry.key)
        record.account.settled = entry.usage
        record.attempt = entry.attempt
        record.sent = parts.sent_in(belongings)
        record.notes = {p.key: p.value for p in belongings if isinstance(p, NotePart)}
        for part in belongings:
            if isinstance(part, OutputPart):
                record.outputs[part.position] = Stored(part.value)
            elif isinstance(part, StatePart):
                record.state = part.state.detached()
        if "output" in entry.outcome:
            record.output = Stored(entry.outcome["output"])
        if "error" in entry.outcome:
            record.error = Stored(entry.outcome["error"])
            record.is_caught = True
        if parent is not None:
            parent.children[entry.key] = record
    for record in records.values():
        if record.children:
            record.expect_replay()
    return records[parts.ROOT]


class ChangeLog:
    """A running journal's parts, kept up to date at a cost in proportion to what changes.

    As the records' `Observer`, it only remembers which were touched. They are converted when
    something is about to be saved, so a record that comes and goes between two saves costs nothing.
    A run that nothing saves is not watched at all, until it pauses.
    """

    def __init__(self, root: Record) -> None:
        self.parts: dict[str, Part] = {}
        self.unsaved: Changes = {}
        self._root = root
        self._touched: dict[Record, None] = {}
        self._outputs: dict[tuple[Record, int], None] = {}
        self._ids: dict[Record, str] = {}
        self._details: dict[str, set[str]] = {}  # an entry's slots, but for those of its outputs
        self._positions: dict[str, set[int]] = {}

    def watch(self, saved: Mapping[str, Part]) -> None:
        """Follow the records from now on. If they were loaded, ``saved`` is what from."""
        self.parts |= saved
        self.unsaved = {slot: part for slot, part in self.unsaved.items() if slot not in saved}
        for slot, part in saved.items():
            if isinstance(part, OutputPart):
                self._positions.setdefault(part.entry, set()).add(part.position)
            elif isinstance(part, Detail):
                self._details.setdefault(part.entry, set()).add(slot)
            elif isinstance(part, parts.PendingPart):  # it is put again when the replay reaches it
                self.remove(slot)
        self.changed(self._root)
        for record in self._root.walk():
            record.observer = self
            self._identify(record)
            if not saved:
                self._outputs |= {(record, position): None for position in record.outputs}

    def put(self, part: Part) -> None:
        slot = part.slot
        # Python takes 1, 1.0 and True for equal, so a user's value is told by its identity.
        before = self.parts.get(slot)
        if before != part or getattr(before, "value", None) is not getattr(part, "value", None):
            self.unsaved[slot] = part
        self.parts[slot] = part

    def remove(self, slot: str) -> None:
        if self.parts.pop(slot, None) is not None:
            self.unsaved[slot] = None

    def changed(self, record: Record) -> None:
        self._touched[record] = None

    def output_changed(self, record: Record, position: int) -> None:
        self._touched[record] = None
        self._outputs[record, position] = None

    def dropped(self, record: Record) -> None:
        records = [record]
        for each in records:
            records += each.children.values()
            id = self._ids.pop(each, "")
            for slot in id, *self._details.pop(id, ()):
                self.remove(slot)
            for position in self._positions.pop(id, ()):
                self.remove(parts.output_slot(id, position))

    def gather(self, *, settled: bool) -> None:
        """Convert what was touched. Raises `ContinuationError` if it cannot be stored."""
        if self._root.observer is None:
            self.watch({})
        if settled:
            self._touched = dict.fromkeys(self._root.walk())
        seen: set[Record] = set()
        for record in self._touched:
            self._report_with_ancestors(record, seen, settled)
        for record, position in self._outputs:
            if record in self._ids:
                self._report_output(record, position)
        self._touched.clear()
        self._outputs.clear()

    def _report_with_ancestors(
        self, record: Record | None, seen: set[Record], settled: bool
    ) -> None:
        # What a record has spent is in the usage of each ancestor too.
        line = []
        while record is not None and record not in seen:
            seen.add(record)
            line.append(record)
            record = record.parent
        for each in reversed(line):
            if self._identify(each):
                self._report(each, settled)

    def _identify(self, record: Record) -> bool:
        """Give ``record`` its id, once its parent has one. False if it has left the tree."""
        parent = record.parent
        if record in self._ids:
            return True
        if parent is None:
            self._ids[record] = parts.ROOT
            return True
        if parent not in self._ids:
            return False
        key = record.key  # which may put it among the parent's children
        if parent.children.get(key) is not record:
            return False
        self._ids[record] = parts.entry_id(self._ids[parent], key)
        return True

    def _report(self, record: Record, settled: bool) -> None:
        id = self._ids[record]
        parent = None if record.parent is None else self._ids[record.parent]
        outcome = _stored_outcome(record, settled=settled)
        fields = record.name, parent, record.key, record.usage, outcome, record.attempt
        self.put(EntryPart(id, *fields))
        slots = set()
        for part in parts.details(id, record.state, record.notes.items(), record.stored_sent):
            self.put(part)
            slots.add(part.slot)
        for slot in self._details.get(id, slots) - slots:
            self.remove(slot)
        self._details[id] = slots

    def _report_output(self, record: Record, position: int) -> None:
        id = self._ids[record]
        if position in record.outputs:
            self.put(OutputPart(id, position, _stored_output(record, position)))
            self._positions.setdefault(id, set()).add(position)
        else:
            self.remove(parts.output_slot(id, position))
            self._positions.get(id, set()).discard(position)


def mismatch(stage: str, detail: str) -> ContinuationError:
    error = ContinuationError(
        f"The snapshot does not match this flow: {detail}. "
        "Resume it with the flow that made it, or start a new run (in a store, with restart=True)."
    )
    error.stage = stage
    return error


def name_item(error: Exception, record: Record | None, position: int | None = None) -> Exception:
    """Have ``error`` say in which item of each map it arose: in ``record``, or that part of it."""
    items = []
    while record is not None:
        if position is not None and record.stage is not None and record.stage.kind == "map":
            items.append(f"item {position}")
        position = record.position
        record = record.parent
    where = f"in {' of '.join(items)} of the map, counting from 0"
    # An inner map has already named the outer ones.
    if items and isinstance(error, AgentError):
        error.where = error.where or where
    elif items and not any(" of the map, " in note for note in getattr(error, "__notes__", ())):
        with contextlib.suppress(AttributeError):  # it may be frozen
            error.add_note(where)
    return error


def _known_classes(record: Record | None) -> values.Known:
    # Each call from users' code, and the root, brings the types of a whole composition.
    scopes: list[Any] = []
    while record is not None:
        if record.stage is not None and record.position is None:
            scopes.append(record.stage.classes)
        record = record.parent
    return ChainMap(*scopes)


def _unstorable(stage: str, what: str, cause: Exception) -> ContinuationError:
    error = ContinuationError(
        f"Its {what} cannot be stored in a snapshot: {cause}. Use JSON data, with a list for "
        "an iterator, or a class with annotated fields that the stage declares, in its "
        "signature or as input= or output=."
    )
    error.stage = stage
    return error
