"""One run's whole journal: its tree of records, and what belongs to none of them."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection
from typing import Any

from trio_agents._format import parts
from trio_agents._format.snapshot import Snapshot, contents_of
from trio_agents._journal import storing
from trio_agents._journal.copying import keep
from trio_agents._journal.record import Record, Stored
from trio_agents._values.approvals import PendingCall, Ruling
from trio_agents._values.budget import Budget
from trio_agents._values.continuation import Continuation
from trio_agents._values.requests import Job


class Journal:
    def __init__(
        self, root: Record, input: object, continuation: Continuation | None, budget: Budget | None
    ) -> None:
        self.id = os.urandom(16).hex()
        self.root = root
        self.owner: str | None = None
        self.rulings: dict[str, Ruling] = {}
        self.from_version_1: Collection[str] = ()
        """The ids of the rulings that a snapshot of that version held."""
        self.jobs: dict[str, Job] = {}
        self.log = storing.ChangeLog(root)
        self._has_header = False
        self._input: Any = keep(input, may_replay=False)
        self._given = self._passed = input
        self.continuation = continuation
        self.budget = budget
        # Under each record, by their names, the loaded children that hold an approved call.
        self._approved: dict[Record, dict[str, list[Record]]] = {}
        self._asked: Collection[str] = ()  # the snapshot's calls, decided or not

    def resume(self, snapshot: Snapshot) -> None:
        """Take over from the run that ``snapshot`` is of, and that ``root`` was loaded from."""
        contents = contents_of(snapshot)
        self.from_version_1 = contents.from_version_1
        self.id = contents.header.run
        self.owner = contents.header.owner
        self._input = Stored(contents.input)
        self._asked = {*contents.decisions, *(call.id for call in contents.pending)}
        for call_id, given in contents.decisions.items():
            self.add_ruling(call_id, given)
        for job in contents.jobs:
            self.save_job(job)
        if not self.rulings:
            return
        for record in reversed(list(self.root.walk())):
            ruling = self.ruling_on(record)
            holds_one = record in self._approved or (ruling is not None and ruling.approved)
            holds_one |= record.is_question and ruling is not None
            if holds_one and record.parent is not None:
                siblings = self._approved.setdefault(record.parent, {})
                if not record.is_question:  # which may have changed, and is then asked again
                    siblings.setdefault(record.name, []).append(record)

    def replace_input(self, given: object, passed: object) -> None:
        """If ``given`` is the run's input, store what a guard has ``passed`` in its place.

        Not if users' code has had it, or may yet: a replay knows that code's calls by their inputs.
        """
        if given is not self._given or self.has_replaced_input:
            return
        assert self.root.stage is not None
        _, *below = self.root.walk()
        if self.root.stage.starts_with_agents() and all(r.position is not None for r in below):
            self._passed = passed
            self._input = keep(passed)
            self._has_header = False

    @property
    def has_replaced_input(self) -> bool:
        return self._passed is not self._given

    def as_replayed(self, value: object) -> object:
        """``value`` or, if it is the run's input, what a resumed run would have in its place."""
        return self._passed if value is self._given else value

    def key_of(self, record: Record | None, below: str | None = None) -> str:
        """A name for an invocation that survives resuming, and that no other run has.

        With ``below``, it is that of the child which has that key.
        """
        keys = [self.id] if below is None else [self.id, below]
        while record is not None:
            keys.append(record.key)
            record = record.parent
        return hashlib.sha256(ascii(keys).encode()).hexdigest()[:32]

    # Approvals

    def ruling_on(self, record: Record) -> Ruling | None:
        if not self.rulings:
            return None
        return self.rulings.get(self.key_of(record))

    def add_ruling(self, call_id: str, ruling: Ruling) -> None:
        self.rulings[call_id] = ruling
        self.log.put(parts.RulingPart(call_id, ruling))

    def add_pending(self, call: PendingCall, index: int) -> None:
        self.log.put(parts.PendingPart(call, index))

    def remove_pending(self, call_id: str) -> None:
        self.log.remove(parts.pending_slot(call_id))

    def unreached_approval(self, record: Record, name: str | None = None) -> str | None:
        """The name of a child that holds an approved call, and that the replay has not come to."""
        by_name = self._approved.get(record, {})
        names = by_name.keys() if name is None else by_name.keys() & {name}
        for each in names:
            children = by_name[each]
            while children and children[-1].stage is not None:
                children.pop()
            if children:
                return each
        return None

    def may_have_waited(self, record: Record) -> bool:
        """Whether the replay has yet to come to ``record``, where a call or a job may be left."""
        if record.stage is not None or not (self._asked or self.jobs):
            return False
        return bool(self.jobs) or any(self.key_of(each) in self._asked for each in record.walk())

    def is_above_approval(self, record: Record) -> bool:
        return record in self._approved

    def has_unreached_approval(self) -> bool:
        return any(self.unreached_approval(record) for record in self._approved)

    # Batch jobs

    def save_job(self, job: Job) -> None:
        self.jobs[job.id] = job
        self.log.put(parts.JobPart(job))

    def drop_job(self, job_id: str) -> None:
        if job_id in self.jobs:
            self.log.remove(parts.JobPart(self.jobs.pop(job_id)).slot)

    # Storing. Each raises `ContinuationError` for a value that cannot be stored.

    def gather(self, *, settled: bool) -> None:
        """Bring ``log`` up to date. ``settled`` says that no failure is still on its way up."""
        if not self._has_header:
            root = self.root
            assert root.stage is not None
            self._input = storing.store(root, self._input, root.name, "input")
            given = self._input.data, self.continuation, self.budget, self.owner
            self.log.put(parts.Header(self.id, root.stage.shape, *given))
            self._has_header = True
        self.log.gather(settled=settled)

    def snapshot(self, *, settled: bool) -> Snapshot:
        self.gather(settled=settled)
        standing = self.log.parts.copy()
        for slot, part in standing.items():
            if isinstance(part, parts.StatePart):
                standing[slot] = parts.StatePart(part.entry, part.state.detached())
        return Snapshot(parts.Contents(standing))
