"""Taking a key, and deciding what an order means for what is under it.

It may resume the key's run, give its last result again, repeat or regenerate a chat's turn, or
replace the run with a new one. All that this changes is still in memory: `_stored_run` commits it
with the run's first checkpoint.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import trio

from trio_agents._format.snapshot import Snapshot, contents_of
from trio_agents._run.context import current_invocation
from trio_agents._run.invocation import Runnable
from trio_agents._run.result import Result
from trio_agents._run.session import Producer
from trio_agents._run.start import (
    NO_INPUT,
    Options,
    check_has_place_for,
    check_is_on_trio,
    check_owner,
)
from trio_agents._values.continuation import EMPTY, Continuation
from trio_agents._values.errors import CompositionError, ContinuationError
from trio_agents._values.messages import UserMessage
from trio_agents._values.usage import Usage
from trio_agents.store import _jobs
from trio_agents.store._contents import (
    ITEM,
    LETTER,
    RESULT,
    WAITING,
    KeyContents,
    Waiting,
    has_unused_ruling,
    job_row,
)
from trio_agents.store._database import Database
from trio_agents.store._lease import Lease
from trio_agents.store._mail import Mailbox
from trio_agents.store._rows import Writes
from trio_agents.store._transcript import shared_length
from trio_agents.store._turns import Stamp, Turns, marks_for
from trio_agents.store._writer import Found


@attrs.frozen
class Order:
    """What a caller has asked of a key."""

    input: object
    options: Options
    turn: str | None = None
    """A label for this input. If an earlier one had it, the conversation first goes back there."""
    decide: Callable[[Snapshot | None], Snapshot] | None = None
    """With no input: given the snapshot if the key is paused, it returns the one to resume."""
    restart: bool = False
    stamp: Stamp | None = None
    partial: bool = False
    post: Any = None
    """For a chat's `Teller`, as JSON data."""

    @property
    def is_new(self) -> bool:
        return self.input is not None or self.options.continuation is not None


def check_is_outermost(what: str, fix: str) -> None:
    if (host := current_invocation()) is not None:
        raise CompositionError(
            f"{what} inside {host.stage.name!r}, but a stored run cannot be part of another. {fix}"
        )


class Intake(Producer):
    """The start of a `StoredRun`, up to the input and the options for its flow."""

    _keeps_turns = False
    """Whether an input with no label begins the key's first turn."""
    versions: Sequence[Runnable] = ()
    """Other versions of the flow, one of which may have begun the key's run."""

    def __init__(
        self, database: Database, flow: Runnable, key: str, order: Order, lease: Lease | None = None
    ) -> None:
        super().__init__(flow, order.input, order.options, order.partial)
        self.earlier: Result[Any] | None = None
        """The last run's result, if there is nothing to do but give it again."""
        self.is_repeat = False
        """Whether the order is a copy of an earlier post."""
        self._key = key
        self._order = order
        self._database = database
        self._lease = lease or Lease(database, key)
        self._found = Found(None, None, {})  # without its rows
        self._contents = KeyContents({}, flow)  # until the key has been taken
        self._number: int | None = None  # if it is a submitted run
        self._mailbox = Mailbox(self._lease.token)
        self._waiting: Waiting | None = None
        self._overtaken: tuple[UserMessage, ...] = ()
        self._sent_while_waiting: tuple[UserMessage, ...] = ()  # to an earlier attempt
        self._decided: Snapshot | None = None  # the run before, if it holds decisions or tasks
        self._is_replacing = False  # whether the run before has been dropped for a new one
        self._before: Writes | None = None  # the key's rows, while the input may yet be blocked

    def result(self) -> Result[Any]:
        return self.earlier or super().result()

    def usage(self) -> Usage:
        return super().usage() if self.earlier is None else self.earlier.usage

    def continuation(self) -> Continuation | None:
        return super().continuation() if self.earlier is None else self.earlier.continuation

    async def give_up(self) -> None:
        await self._lease.release_if_possible()

    async def _cancel_jobs(self, dropped: Snapshot | None) -> None:
        """Cancel the batch jobs that `KeyContents.drop_jobs` has dropped. It is shielded.

        If a provider refuses, that is logged, and the next commit forgets them all the same.
        """
        if dropped is None or not await _jobs.abandon(dropped, [self.flow, *self.versions]):
            return
        gone = dict.fromkeys(map(job_row, dropped.jobs))
        if self._before is not None and self._lease.is_held:
            # At once and for good, or a run that is put back would wait for them.
            self._before = {name: row for name, row in self._before.items() if name not in gone}
            with trio.CancelScope(shield=True):
                await self._lease.commit(gone)

    async def _take(self) -> tuple[object, Options]:
        """Take the key, and return the input and the options for the flow."""
        self._check()
        is_new = self._order.is_new
        marks = marks_for(self._order.turn, self._order.stamp)
        found = await self._lease.take(self.options.owner, marks, only_to_resume=not is_new)
        check_owner(found.owner, self.options.owner)
        if found.owner is not None:
            self.options = attrs.evolve(self.options, owner=found.owner)
        options = self.options
        self._found = attrs.evolve(found, rows={})
        self._before = dict(found.rows)
        self._mailbox.mail = found.mail
        if not is_new:
            self._number = self._number or found.run
        self._contents = KeyContents(found.rows, self.flow)
        self._contents.earlier = self.versions
        self._mailbox.add(self._contents.rows.raw(LETTER))
        self._turns = Turns(self._contents)
        await self._prepare()
        off_the_loop = functools.partial(self._database.off_the_loop, size=self._contents.size)
        if await off_the_loop(self._is_for_waiting_input):
            return await off_the_loop(self._take_input)
        stamp = self._order.stamp
        if stamp is not None:
            start = await off_the_loop(lambda: self._take_post(stamp))
            if self.earlier is not None:
                await self.give_up()
            if start is not None:
                return start
        if is_new:
            return await off_the_loop(self._take_input)
        snapshot = await off_the_loop(lambda: self._contents.snapshot)
        if self._order.decide is not None:
            snapshot = self._order.decide(snapshot if found.state == "paused" else None)
            self._contents.take_decisions(snapshot)
            if stamp is not None:
                self._turns.note(stamp)
        if snapshot is not None:
            self._choose_flow(snapshot)
            return snapshot, options
        if not self._contents.rows.names(RESULT):
            raise ContinuationError(
                f"Nothing is stored under the key {self._key!r:.80}, so there is nothing to go on "
                "with. Give an input to start a run."
            )
        await self.give_up()
        self.earlier = await off_the_loop(self._contents.result)
        return None, options

    async def _prepare(self) -> None:
        """For a subclass. The key has been read, and nothing has been changed."""

    def _choose_flow(self, snapshot: Snapshot) -> None:
        """Go on as the version that began that run, if we have it."""
        self.flow = self._contents._flow = self._contents.flow_of(snapshot) or self.flow

    def _flow_to_hold_back(self, snapshot: Snapshot) -> Runnable:
        """The version that began that run, if it can hand its conversation on to ours."""
        flow = self._contents.flow_of(snapshot)
        return flow if flow is not None and flow.converses == self.flow.converses else self.flow

    def _check(self) -> None:
        check_is_on_trio(self.flow)
        check_has_place_for(self.flow, self._order.options.continuation)
        check_is_outermost(f"The key {self._key!r:.80} was run", "Bind the outermost flow only.")
        if self._order.restart and not self._order.is_new:
            raise CompositionError("restart=True starts a new run, so it needs an input.")
        if isinstance(self._order.input, Snapshot):
            raise CompositionError(
                "A key resumes only the run that it holds, so that none is resumed twice. Decide "
                "its calls with the key's own approve() or deny(), and call run() with no input."
            )

    def _is_for_waiting_input(self) -> bool:
        """If this resumes a run that was cut short before its input, take that input's order."""
        order, contents = self._order, self._contents
        waiting: Waiting | None = contents.rows.get(WAITING)
        if waiting is None or order.restart or order.decide is not None:
            return False
        is_same = order.turn == waiting.turn and contents.is_input(waiting.input, order.input)
        if not (is_same if order.is_new else self._lease.is_held):
            return False
        self._waiting, self._sent_while_waiting = waiting, waiting.sent
        self.options = attrs.evolve(self.options, continuation=waiting.continuation)
        stamp = None if waiting.stamp is None else Stamp(**waiting.stamp)
        self._order = Order(
            contents.recall(waiting.input), self.options, waiting.turn, stamp=stamp, post=order.post
        )
        return True

    def _take_post(self, stamp: Stamp) -> tuple[object, Options] | None:
        """For a post that repeats or regenerates a turn, what `_take` returns."""
        order, turns = self._order, self._turns
        options = self.options
        number = turns.repeated(order.turn, order.input, stamp)
        if number is not None:
            self.is_repeat = True
            snapshot = self._contents.snapshot
            if snapshot is None or number != turns.last:
                self.earlier = turns.result_of(number)
                return None, options
            if self._contents.fits(snapshot) or not order.is_new:
                return snapshot, options
        number = turns.unedited(order.turn, order.input, stamp)
        if number is None:
            return None
        self._contents.check_owns_no_jobs(self._key)
        start = turns.reopen(number, stamp, self.flow)
        if isinstance(start, Continuation) and self.flow.converses:
            input = NO_INPUT if self.flow.starts_with_holder() else order.input
            return input, attrs.evolve(options, continuation=start)
        if isinstance(start, Snapshot):
            self._choose_flow(start)  # only the flow that made a reply knows all that it has done
            return start, options
        return None

    def _take_input(self) -> tuple[object, Options]:
        """Resume the unfinished run if this is its input again, and otherwise start a new one."""
        order, contents = self._order, self._contents
        snapshot = None if order.restart else contents.snapshot
        self._overtaken = self._unanswered()
        is_resumed = self._waiting is not None
        if snapshot is not None and not is_resumed and self._is_repeat_of(snapshot):
            return snapshot, attrs.evolve(self.options, continuation=None)
        contents.check_owns_no_jobs(self._key)
        if self._found.state == "stopped":
            snapshot = None  # it was abandoned on purpose, and its decisions with it
        is_chat = order.turn is not None  # whose user has no `restart`, and so is never refused
        if snapshot is not None and not (self.flow.converses or is_chat):
            raise ContinuationError(
                f"The key {self._key!r:.80} holds an unfinished run of another input, and a new "
                "run would do its finished steps again. Call run() with no input to finish it, or "
                "pass restart=True to abandon it."
            )
        is_edit = self._turns.labelled(order.turn) is not None
        if snapshot is not None and not is_edit and (is_resumed or has_unused_ruling(snapshot)):
            # Another flow cannot carry them out. It refuses to try, which would block a chat.
            fits = self._flow_to_hold_back(snapshot).shape == contents_of(snapshot).shape
            self._decided = snapshot if fits or not is_chat else None
        elif snapshot is not None and not is_edit:
            self._decided = contents.snapshot_with_tasks()
        if self._decided is not None:
            conversation = self.options.continuation or contents.conversation()  # until then
        else:
            conversation = self._replace_run()
        options = attrs.evolve(
            self.options, continuation=conversation if self.flow.converses else None
        )
        return NO_INPUT if order.input is None else order.input, options

    def _unanswered(self) -> tuple[UserMessage, ...]:
        """What waited, if another input has overtaken it."""
        waiting: Waiting | None = self._contents.rows.get(WAITING)
        if waiting is None or not self.flow.converses:
            return ()
        if self._waiting is not None:
            return waiting.overtaken
        own = []
        if waiting.input is not None and self.flow.starts_with_holder():
            own = [self.flow.holders()[0].user_message(self._contents.recall(waiting.input))]
        waited = [*waiting.overtaken, *own, *waiting.sent]
        given = self.options.continuation or EMPTY  # that of their own session has them already
        earlier = waiting.continuation or EMPTY, self._contents.conversation() or EMPTY
        start = max(shared_length(given.messages, each.messages, operator.eq) for each in earlier)
        known = [*given.messages[start:], *given.unheard]
        return tuple(message for message in waited if message not in known)

    def _is_repeat_of(self, snapshot: Snapshot) -> bool:
        given = self.options.continuation
        if self._order.turn is not None or given not in (None, contents_of(snapshot).continuation):
            return False
        if self.flow.converses and not self._contents.fits(snapshot):
            return False  # the conversation outlasts a change to the flow
        return self._contents.is_the_runs_input(snapshot, self._order.input)

    def _replace_run(self) -> Continuation | None:
        """Drop the key's run or result for a new run, and give the conversation for that."""
        order, contents = self._order, self._contents
        conversation = self.options.continuation
        if order.turn is not None or self._turns.last >= 0 or self._keeps_turns:
            earlier = self._turns.begin(order.turn, order.stamp)
            conversation = conversation or earlier
        elif conversation is None:
            conversation = contents.conversation()
        early = self._mailbox.take(contents.rows, before=self._number or self._found.mail + 1)
        if unheard := self._overtaken + tuple(letter.message for letter in early):
            conversation = conversation or EMPTY
            conversation = attrs.evolve(conversation, unheard=conversation.unheard + unheard)
        contents.count_the_last_run()
        contents.rows.drop(ITEM)
        contents.rows.drop(WAITING)
        contents.clear_run()
        self._waiting, self._is_replacing = None, True
        if not self.flow.converses:  # it is kept for a flow that can go on with it
            contents.set_conversation(conversation)
        return conversation
