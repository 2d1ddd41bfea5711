"""One caller's tasks: finding them, setting them to work, and following them. See `_tasks`."""

from __future__ import annotations

import contextlib
import contextvars
import json
import re
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import attrs
import sqlalchemy as sa
import trio

from trio_agents import Context, Event, Progress, StageStarted
from trio_agents._format.snapshot import contents_of
from trio_agents.a2a import _wire as wire
from trio_agents.a2a._input import input_of, rulings_in
from trio_agents.a2a._parts import text_of
from trio_agents.a2a._tasks import CHANGED, Service
from trio_agents.a2a._wire import Code, LastWord, Part, Rejected, State
from trio_agents.store._binding import Binding
from trio_agents.store._database import Work
from trio_agents.store._log import read_events
from trio_agents.store._mail import post_rulings
from trio_agents.store._nearby import nearby, wait_for_key
from trio_agents.store._queue import Submission, enqueue
from trio_agents.store._rows import reading
from trio_agents.store._tables import KEYS, RUNS, id_of, to_text, write_value
from trio_agents.store._watch import Watch

UNGUESSABLE = 20
"""An id that a caller has made with so many characters is taken to be random."""

_ANSWER = "answer"
_PAGE_SIZE = 50
_PAGE_TOKEN = re.compile("[0-9a-f.]{21,}")
_OUR_CONTEXT_ID = re.compile("context-[0-9a-f-]{36}")
# By a run's state. `_TASKS` works out "served", and `_work` adds "passed" and the last two.
_STATES = {
    "queued": State.SUBMITTED,
    "served": State.WORKING,
    "paused": State.INPUT_REQUIRED,
    "passed": State.CANCELED,
    "stopped": State.CANCELED,
    "idle": State.COMPLETED,
    "failed": State.FAILED,
    "unfit": State.FAILED,
    "rejected": State.REJECTED,
}
_TASKS = f"""SELECT r.text, k.text AS key, r.topic, r.attempts, {CHANGED} AS changed,
        CASE WHEN r.state = 'queued' AND r.holder = k.holder AND k.expires > NOW THEN 'served'
            ELSE r.state END AS state {{more}}
    FROM {RUNS.name} AS r JOIN {KEYS.name} AS k ON k.id = r.key_id WHERE r.party = :party"""

Tell = Callable[[wire.Update], Awaitable[None]]


@attrs.define(eq=False)
class TaskView:
    """A task as it stood when it was read."""

    id: str
    context: str
    binding: Binding
    attempt: int
    """The one that is under way, or else the next."""
    state: State
    changed: float
    history: list[wire.Message]
    message: wire.Message | None = None
    answer: list[Part] = attrs.Factory(list)

    def shown(self, history_length: int | None = None, *, artifacts: bool = True) -> wire.Task:
        task = wire.Task(self.id, self._status(), self.context)
        if artifacts and self.answer:
            task.artifacts = [wire.Artifact(_ANSWER, self.answer)]
        if history_length != 0:
            task.history = self.history[-(history_length or 0) :]
        return task

    def as_reply(self, history_length: int | None) -> wire.Update:
        if self.state is State.COMPLETED and not self.answer:
            return wire.Update(message=self._status().message)
        return wire.Update(task=self.shown(history_length))

    def watch(self, wants_log: bool = True) -> Watch:
        return Watch(self.binding, self.id, wants_log, self.attempt)

    def take(self, event: Event) -> wire.Update | None:
        """Apply an event of its run's `_work.TaskLog`, and give it as a stream is to have it."""
        match event:
            case Progress(value=[str(text), bool(appends)]):
                return self._add([Part(text)], appends)
            case Progress(value=str(message)):
                self.message = wire.read(json.loads(message), wire.Message)
            case StageStarted() if self.state is not State.WORKING:
                self.message = None
            case _:
                return None
        self.state = State.WORKING
        return self._report()

    def updates_to(self, later: TaskView) -> list[wire.Update]:
        """What a stream that has shown this needs, to show that."""
        if (self.state, self.changed) == (later.state, later.changed):
            return []
        if not later.answer:
            return [later._report()]
        is_streamed = bool(self.answer) and later.answer == [Part(text_of(self.answer, ""))]
        last = self._add([Part("")] if is_streamed else later.answer, is_streamed, is_last=True)
        return [last, later._report()]

    def _add(self, parts: list[Part], appends: bool, is_last: bool = False) -> wire.Update:
        if not appends:
            self.answer = []
        self.answer += parts
        flags = appends or None, is_last or None
        piece = wire.ArtifactUpdate(self.id, wire.Artifact(_ANSWER, parts), self.context, *flags)
        return wire.Update(artifact_update=piece)

    def _report(self) -> wire.Update:
        return wire.Update(status_update=wire.StatusUpdate(self.id, self._status(), self.context))

    def _status(self) -> wire.Status:
        time = datetime.fromtimestamp(self.changed, UTC)
        message = self.message and self.message.within(self.context, self.id)
        return wire.Status(self.state, message, f"{time:%Y-%m-%dT%H:%M:%S.%fZ}")


@attrs.define(eq=False, repr=False)
class CallerTasks:
    """The tasks of one request's caller. Strangers share theirs, and only ids keep them apart."""

    service: Service
    name: str | None = None
    owner: str | None = None
    address: str = ""
    """A stranger's, so that two who have copied one example do not get one task."""
    sent_to: TaskView | None = None
    """The task that has this request's message, whether or not that was a repeat."""

    @property
    def party(self) -> bytes:
        return id_of(ascii((self.service.name, self.name)))

    def open_for(self, caller: object) -> None:
        if isinstance(caller, str | int | UUID) and caller is not True:
            self.owner = str(caller)
            self.name = ascii((self.owner, isinstance(caller, str)))
        elif self.service.is_private:
            self.name = self.service.name_for(caller)
        else:
            raise TypeError(
                "With store=, a caller must be a string, a whole number or a UUID, so that another "
                f"process knows it again. Return its id, in place of a {type(caller).__name__}."
            )

    async def find(self, id: str, history: bool = True) -> TaskView:
        """A history can hold many megabytes, so it is not read without need."""
        database = self.service.binding.database
        task = await database.transact(lambda c: self._read(c, id, history), atomic=False)
        if task is None:
            raise wire.no_task()
        return task

    async def get(self, id: str) -> TaskView:
        """Like `find`, but with what its run has said so far."""
        task = await self.find(id)
        if task.state is State.WORKING:
            async with task.watch().open() as watch:
                watch.waits = False
                async for event in watch:
                    task.take(event)
        return task

    async def page(self, params: wire.ListParams) -> dict[str, Any]:
        """Those that fit, newest first. A page's token is its last task's place in that order."""
        if params.page_token and not _PAGE_TOKEN.fullmatch(params.page_token):
            raise Rejected("The pageToken is not one that we gave.")
        after, size = params.status_timestamp_after, params.page_size or _PAGE_SIZE
        topic = self._topic(params.context_id) if params.context_id else None
        query = _TASKS.format(more="")
        found = {
            f"{row.changed:020.6f}{row.text.hex()}": to_text(row.text)
            for row in (await self.service.query(query, party=self.party) if self.name else [])
            if topic in (None, row.topic)
            and params.status in (None, State.UNSPECIFIED, _STATES[row.state])
            and (after is None or datetime.fromtimestamp(row.changed, UTC) >= after)
        }
        rest = [at for at in sorted(found)[::-1] if not params.page_token or at < params.page_token]
        # With no length given there is no history, which could hold every file that was sent.
        length, artifacts = params.history_length or 0, bool(params.include_artifacts)
        tasks = []
        for place in rest[:size]:
            with contextlib.suppress(Rejected):  # it has just been forgotten
                task = await self.find(found[place], history=length > 0)
                tasks.append(task.shown(length, artifacts=artifacts))
        token = rest[size - 1] if len(rest) > size else ""
        return {"tasks": tasks, "nextPageToken": token, "pageSize": size, "totalSize": len(found)}

    async def settled(self, task: TaskView) -> TaskView:
        """Wait until it does no more work."""
        while task.state not in wire.SETTLED:
            async with task.watch(wants_log=False).open() as watch:
                await anext(watch)
            task = await self.find(task.id)
        return task

    async def follow(self, task: TaskView, until: frozenset[State], tell: Tell) -> None:
        """Tell each update, until it has one of those states."""
        database, key = task.binding.database, task.binding.id
        bell = None
        while task.state not in until:
            if task.state is not State.INPUT_REQUIRED:
                async with task.watch().open() as watch:
                    async for event in watch:
                        if update := task.take(event):
                            await tell(update)
            elif bell is not None:
                await wait_for_key(database, key, bell, reads_log=False)
            bell = nearby(database).bell(key)
            earlier, task = task, await self.find(task.id, history=False)
            for update in earlier.updates_to(task):
                await tell(update)

    async def stop_unless_wanted(self, task: TaskView, seconds: float) -> None:
        """It is wanted if it has a stream, or if its message has come again, to any server.

        After a gateway's failure that may take some ``seconds``. The later copy then has the task.
        """
        with trio.move_on_after(seconds):
            await self.settled(task)
        now = await self.find(task.id, history=False)
        is_at_work = now.state not in wire.SETTLED
        if is_at_work and now.changed == task.changed and not self.service.streams[task.id]:
            await self.service.stop(task.binding.key, task.id)

    async def send(self, message: wire.Message) -> TaskView:
        """Set a task to work on ``message``, unless one has it already that may yet succeed."""
        service = self.service
        content = wire.write([message.parts, message.task_id or ""]).decode()
        mark = id_of(ascii((self.party, self.address, message.message_id)) + content)
        if message.task_id:
            task = await self.find(message.task_id)
            queue = await self._answering(task, message)
        else:
            task = self._new_task(message)
            queue = self._opening(task, message)
        history = [*task.history, *filter(None, [task.message]), message]
        note = wire.write([each.within(task.context, task.id) for each in history])
        topic = self._topic(task.context)
        describe = f"""UPDATE {RUNS.name}
            SET party = :party, topic = :topic, mark = :mark, note = :note, submitted = NOW
            WHERE key_id = :id AND id = :run_id"""
        same = f"{_TASKS.format(more='')} AND r.mark = :mark"
        again = f"UPDATE {RUNS.name} SET submitted = NOW WHERE mark = :mark AND state = 'queued'"

        with Context.outside():
            variables = contextvars.copy_context()

        def work(connection: sa.Connection) -> TaskView | None:
            service.lock(connection)
            # Some programs give every message the id "1", and do not mean it as a repeat.
            if len(message.message_id) >= UNGUESSABLE:
                for row in service.ask(connection, same, party=self.party, mark=mark):
                    is_there = row.topic == topic or not message.context_id
                    if is_there and _STATES[row.state] not in wire.UNSUCCESSFUL:
                        service.ask(connection, again, mark=mark)
                        return self._read(connection, to_text(row.text))
            service.admit(connection, self.party if self.name else None, topic, len(note))
            queue(connection)
            service.variables[task.id] = variables  # before the commit lets a worker take it
            fields = {"party": self.party, "topic": topic, "mark": mark, "note": note}
            task.binding.address.ask(connection, describe, run_id=id_of(task.id), **fields)
            return self._read(connection, task.id)

        self.sent_to = found = await service.binding.database.transact(work)
        assert found is not None
        if found.state is State.SUBMITTED:
            service.variables.setdefault(found.id, variables)
            found.binding.address.ring()
        return found

    def _new_task(self, message: wire.Message) -> TaskView:
        id, context = wire.new_id(), message.context_id or f"context-{wire.new_id()}"
        alone = "" if self.service.binding.flow.converses else id
        binding = self.service.under(f"a2a/{self.party.hex()}/{alone}/{context}")
        return TaskView(id, context, binding, 1, State.SUBMITTED, 0, [])

    def _opening(self, task: TaskView, message: wire.Message) -> Work[None]:
        """Check a new task's message, and give the step that queues the task."""
        service = self.service
        input_of(message.parts, task.binding.flow.accepts)
        # The run converts them again, since what it makes of them may not be storable.
        submission = write_value(Submission(wire.write(message.parts).decode()))
        exists = f"SELECT 1 FROM {RUNS.name} WHERE topic = :topic LIMIT 1"

        def queue(connection: sa.Connection) -> None:
            # A caller may choose an id. But to start again under one of ours would hide a loss.
            is_ours = _OUR_CONTEXT_ID.fullmatch(message.context_id or "")
            if is_ours and not service.ask(connection, exists, topic=self._topic(task.context)):
                raise Rejected("There is no such context. It may have expired.")
            to = attrs.evolve(task.binding.address, owner=self.owner)
            enqueue(connection, to, service.name, task.id, submission)

        return queue

    async def _answering(self, task: TaskView, message: wire.Message) -> Work[None]:
        """The same for an answer to a pause. If it is a repeat, that step is never taken."""
        if message.context_id not in (None, "", task.context):
            raise Rejected("This task belongs to another context.")
        to, snapshot = task.binding.address, None
        if task.state is State.INPUT_REQUIRED:
            snapshot = await task.binding.read(lambda contents: contents.snapshot)

        def queue(connection: sa.Connection) -> None:
            key = to.lock(connection)
            now = self._read(connection, task.id, history=False)
            is_same = now is not None and (now.state, now.attempt) == (task.state, task.attempt)
            if snapshot is None or not is_same or key.is_held:
                reason = "This task is not waiting for input."
            elif not self.service.approvals:
                reason = "This server takes no approvals from callers."
            elif contents_of(snapshot).shape != task.binding.flow.shape:
                reason = "The agent has changed since this task began."
            else:
                return post_rulings(connection, to, key, rulings_in(message.parts, snapshot))
            reason += " For a new task, send the message with the contextId alone."
            raise Rejected(reason, Code.UNSUPPORTED_OPERATION)

        return queue

    def _read(self, connection: sa.Connection, id: str, history: bool = True) -> TaskView | None:
        query = _TASKS.format(more=", r.outcome" + ", r.note" * history) + " AND r.id = :id"
        for row in self.service.ask(connection, query, party=self.party, id=id_of(id)):
            key, state = to_text(row.key), _STATES[row.state]
            ending = LastWord()
            with reading():
                said = wire.read(json.loads(row.note), list[wire.Message]) if history else []
                if row.state == "passed":
                    ending.message = wire.say([Part("The conversation went on.")], row.text.hex())
                elif row.outcome is not None and state in wire.SETTLED - {State.CANCELED}:
                    last: Any = read_events(row.outcome, {})[0]
                    ending = wire.read(json.loads(last.output), LastWord)
            return TaskView(
                id=to_text(row.text),
                context=key.split("/", 3)[-1],
                binding=self.service.under(key),
                attempt=row.attempts + (state is not State.WORKING),
                state=state,
                changed=row.changed,
                history=said,
                message=ending.message,
                answer=ending.answer,
            )
        return None

    def _topic(self, context: str) -> bytes:
        return id_of(self.party.hex() + context)
