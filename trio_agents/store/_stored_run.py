"""One run under a key that `_intake` has taken: each of its commits, and giving the key up.

Nothing is written until the run's first checkpoint. What a new input does to the key, such as
abandoning the run before, is committed together with that. So an input or an option that is
refused changes nothing, and a crash leaves either the old run or the new one. But a guard may
block an input only after a checkpoint. So until a conversation has taken its input, we keep the
rows that were there before, and can put them back.

A person's decision is never abandoned. If the run before holds decided calls that have not
started, it is first resumed *held back*: those calls go through, and everything else parks.
If it has background tasks, it is then resumed so once more, to tell its model what came of them.
Meanwhile the new input, and whatever is sent after it, is stored as *waiting*.
"""

from __future__ import annotations

import copy
from typing import Any

import attrs
import trio

from trio_agents._agent.background import WINDING_UP
from trio_agents._format.events import Completed, Failed
from trio_agents._format.parts import HEADER, Changes, pending_slot
from trio_agents._format.snapshot import RunPaused, Snapshot, contents_of
from trio_agents._nursery import open_nursery
from trio_agents._run.channel import Channel
from trio_agents._run.invocation import Runnable
from trio_agents._run.session import Ending
from trio_agents._run.start import Start
from trio_agents._values.approvals import InvalidDecision
from trio_agents._values.continuation import EMPTY, Continuation
from trio_agents._values.errors import AgentError, Blocked, ContinuationError
from trio_agents._values.messages import UserMessage
from trio_agents._values.usage import Usage
from trio_agents.store import _jobs
from trio_agents.store._contents import (
    HEADER_ROW,
    LETTER,
    WAITING,
    Waiting,
    has_unused_ruling,
    title_of,
)
from trio_agents.store._database import Database
from trio_agents.store._intake import Intake, Order
from trio_agents.store._lease import RUNNING_UNDER, Lease, stopped
from trio_agents.store._log import ending_of, write_events
from trio_agents.store._rows import SHARED, Writes
from trio_agents.store._tables import CUTS, MARK, id_of
from trio_agents.store._transcript import Histories, Messages
from trio_agents.store._writer import UNUSED, RunEnd, Summary


class StoredRun(Intake):
    """Call `begin`, and `perform` what that gives; or else `give_up`.

    If there is only an earlier result to give, a session's one event is `Completed`.
    """

    saves_steps = True
    """If no process could take over, it may be saved only as it ends. See `_perform_unsaved`."""

    def __init__(
        self, database: Database, flow: Runnable, key: str, order: Order, lease: Lease | None = None
    ) -> None:
        super().__init__(database, flow, key, order, lease)
        self._last: Completed | Failed | None = None
        self._stopping = trio.CancelScope()
        self._ending_jobs: _jobs.Tended = {}
        self._lingering: set[str] = set()
        self._summary: Summary | None = None  # the last that was committed
        self._title: str | None = None
        self._line: Start | None = None  # the run that is being performed
        self._histories = Histories()
        self._unwritten: Writes = {}  # taken from the rows, for a commit that may be cancelled
        self._has_begun = False
        self._will_not_begin = False  # true once the run before has failed to make way
        self._is_in_step = True  # false once the storing has failed
        self._left_as: str | None = None
        self._written: Writes = {}  # since then

    async def begin(self, channel: Channel | None) -> Start:
        try:
            input, options = await self._take()
            saver = self if self.saves_steps else None
            start = Start(self.flow, input, options, channel, partial=self.partial, store=saver)
            self.start = start
            if isinstance(input, Snapshot) and self._number is not None:
                self._lingering = {pending_slot(call.id) for call in input.pending}
            if start.invocation.slot is not None and self.earlier is None:
                start.invocation.slot.takes_messages = True
                for message in self._sent_while_waiting:
                    start.invocation.slot.send(message, interrupt=False)
                if self._decided is None:
                    # A message that waited for the run does not undo what was decided meanwhile.
                    mail = self._contents.rows.names(LETTER)
                    is_decided = mail and isinstance(input, Snapshot) and has_unused_ruling(input)
                    self._hear_letters(may_interrupt=not is_decided)
            return start
        except BaseException:
            await self.give_up()
            raise

    def deliver(self, message: UserMessage, interrupt: bool) -> None:
        if self.earlier is not None or self._is_turned_away or self._will_not_begin:
            raise trio.ClosedResourceError(
                "This key's run has ended. Give the message as an input."
            )
        super().deliver(message, interrupt)
        if self._waiting is not None and self._line is not None:
            self._keep_waiting(self.started())
            self._line.invocation.run.save_soon()

    def hear(self, letters: dict[str, bytes], is_stopped: bool, unwatched: float) -> None:
        """See `Mailbox`. A letter that comes too late stays where it is, for the key's next run."""
        self._mailbox.add(letters)
        if is_stopped:
            assert self._line is not None
            self._ending_jobs = self._ending_jobs or _jobs.disown(self._line.invocation)
            self._stopping.cancel()
        elif letters and self._line is self.start:
            invocation = self.started().invocation
            if not (invocation.run.ending or invocation.has_closed or self._is_turned_away):
                try:
                    self._hear_letters()
                except ContinuationError as error:  # this task may be another key's
                    invocation.run.end(error)

    def _hear_letters(self, may_interrupt: bool = True) -> None:
        """Not while a run is held back: if that fails, they are for the key's next run."""
        for letter in self._mailbox.take(self._contents.rows) if self.flow.converses else ():
            self.deliver(letter.message, letter.interrupt and may_interrupt)

    async def _last_writes(self, state: str) -> Writes:
        """For a subclass: what to add to the commit that leaves the run in that state."""
        return {}

    async def perform(self, start: Start) -> Any:
        """Run the flow. However that ends, it is stored and the key is given up."""
        if self.earlier is not None:
            return self.earlier.output
        try:
            if self._decided is not None:
                if has_unused_ruling(self._decided) or self._waiting is not None:
                    is_overtaking = self._waiting is None
                    await self._resume_held_back(self._decided, start)
                    self._let_stand(is_overtaking)
                if (left := self._contents.snapshot_with_tasks()) is not None:
                    await self._resume_held_back(left, start, winds_up=True)
                start.go_on_from(self._replace_run())
                self._hear_letters()
            try:
                output = await self._perform_renewing(start)
            except BaseException as error:
                await self._save_unfinished(start, error)
                raise
            self._conclude(output, start.invocation.usage)
            if self._is_turned_away:
                await self._put_back("idle")
                return output
            self._turns.keep_journal()
            self._contents.finish(output, start.invocation.usage)
            await self._save_the_end(start, "idle")
            return output
        except BaseException as error:
            self._note_failure(error)
            if self._summary is not None and self._is_turned_away:
                await self._put_back("failed")
            elif self._lease.is_held:
                state = self._state_after(error)
                writes = await self._last_writes(state)
                if self._summary is not None:
                    await self._lease.release_if_possible(self._summarise(state), writes)
            raise
        finally:
            await self.give_up()

    async def append(self, changes: Changes) -> None:
        """See `trio_agents._run.saving.Saver`."""
        if self._is_turned_away or (not self._lease.is_held and self._left_as is None):
            return
        self._is_in_step = False
        if not self._has_begun and self.flow.converses:
            assert self._line is not None  # whose journal has it from now on, if that is saved
            left = None if self.saves_steps else self._left_conversation(self._line)
            self._contents.set_conversation(left)
            if self._line.is_hooked("message"):
                self._contents.note_guard()
        self._turns.follow(changes)
        if not self._has_begun:
            self._turns.archive_the_old()
        self._contents.apply(self._sparing_pending_calls(changes))
        messages = settled_messages(self._line)
        self._follow_history(messages)
        is_taken = self._is_replacing and (messages is not None or not self.flow.converses)
        if is_taken or not (self._is_replacing or self._decided):
            self._before = None
        if (
            HEADER in changes
            and self._line
            and self._line.invocation.run.journal.has_replaced_input
        ):
            self._contents.note_input(self._line.input)
        self._unwritten |= self._take_writes()
        summary = Summary("unfinished", self.options.owner, self._title, run=self._number)
        try:
            if not self._lease.is_held:  # a message that was sent just as the run ended
                await self._lease.release(self._unwritten)
            elif summary != self._summary:
                await self._lease.commit(self._unwritten, summary)
                self._summary = summary
            elif self._unwritten:
                await self._lease.commit(self._unwritten)
            else:
                await self._lease.confirm()
        except trio.Cancelled:
            # As a race's loser is. Its writes go with the next commit, which may be the last.
            self._is_in_step = True
            raise
        self._unwritten = {}
        self._has_begun = self._is_in_step = True

    async def save_late_messages(self) -> None:
        """Store the conversation again. Raises `LeaseLost` if the key has been used since."""
        await super().save_late_messages()
        if self._left_as is not None:
            await self._save_the_end(self.started(), self._left_as)

    def _take_writes(self, *, sweep: bool = False) -> Writes:
        rows = self._contents.rows
        writes = rows.take_writes(sweep=sweep)
        if self._before is not None:
            # The transcript's cuts are not read with the key, so we could not put them back.
            for name in [name for name in writes if name.startswith(CUTS) and not writes[name]]:
                rows.writes[name] = writes.pop(name)
            self._written |= writes
        return writes

    def _let_stand(self, is_overtaking: bool) -> None:
        """What a held-back run has done is not put back. An input that was overtaken is."""
        swept = [n for n, row in self._written.items() if row is None and n.startswith(SHARED)]
        undone = dict.fromkeys([WAITING, *swept])  # that input may refer to them
        done = {name: row for name, row in self._written.items() if name not in undone}
        self._before = (self._before or {}) | done | ({} if is_overtaking else undone)
        self._written = undone
        self._found = attrs.evolve(self._found, state="paused")

    async def _put_back(self, state: str) -> None:
        """Leave the key as the run before did. ``state`` is how this one has ended."""
        before, found = self._before or {}, self._found
        # Marks were not read either. One too many only costs a look in the archive.
        writes = {name: before.get(name) for name in self._written if not name.startswith(MARK)}
        writes |= await self._last_writes(state)
        left = found.state or UNUSED
        summary = Summary(left, self.options.owner, None, run=found.run, end=self._end(state))
        await self._lease.release(writes, summary)

    def _sparing_pending_calls(self, changes: Changes) -> Changes:
        """A replay forgets them until it comes to them again. Meanwhile they can be decided."""
        if not self._lingering:
            return changes
        self._lingering -= {slot for slot, part in changes.items() if part is not None}
        return {slot: part for slot, part in changes.items() if slot not in self._lingering}

    def _conclude(self, output: object, usage: Usage) -> None:
        self._last = ending_of(self.flow, Completed, output, usage)

    def _note_failure(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self._last = ending_of(self.flow, Failed, error)

    def _end(self, state: str) -> RunEnd | None:
        """What to record of a submitted run that is left in that state."""
        if self._number is None or state == "interrupted":
            return None
        state, last = self.outcome(state, self._last)
        outcome = None if last is None else write_events([last], self.flow.classes)
        return RunEnd(self._number, state, outcome, self._found.mail)

    def outcome(self, state: str, last: Ending | None) -> tuple[str, Ending | None]:
        """The state and the last event to keep of a submitted run. A pause comes as `Failed`."""
        is_misjudged = isinstance(last, Failed) and isinstance(last.error, InvalidDecision)
        return state, last if state in ("idle", "failed") or is_misjudged else None

    @property
    def _is_turned_away(self) -> bool:
        """Whether a new run has ended because a guard blocked its input."""
        if self._before is None or not self._is_replacing or self._line is None:
            return False
        root, slot = self._line.invocation, self._line.invocation.slot
        # If the flow has caught that, its output is kept, unless that would abandon a run.
        is_answered = root.run.has_completed and self._before.get(HEADER_ROW)
        is_over = root.record.error is not None or is_answered
        is_blocked = isinstance(root.record.error, Blocked) or (slot and slot.was_blocked)
        return bool(is_blocked and is_over) and not (root.record.sent or root.run.journal.jobs)

    def _keep_waiting(self, new: Start) -> None:
        assert self._waiting is not None
        self._waiting = attrs.evolve(self._waiting, sent=new.invocation.record.sent)
        self._contents.rows.put(WAITING, self._waiting)

    def _follow_history(self, messages: Messages | None) -> None:
        if messages is not None:
            assert self._line is not None
            root = self._line.invocation
            slot = root.own_slot()
            every = [each.continuation.messages for each in slot.states_in(root.stage, slot.record)]
            histories = [messages, *(each for each in every if each is not messages)]
            for cut in self._histories.cuts_to(histories, (slot.given or EMPTY).messages):
                self._contents.add_cut(cut)
        if self._title is None:
            # A conversation's input counts only once its guardrails have passed it.
            input = None if self.flow.converses else self.input
            self._title = title_of(self._histories.known[0], input)

    def _summarise(self, state: str) -> Summary:
        assert self._line is not None
        usage = self._contents.earlier_usage + self._line.invocation.usage
        return Summary(
            state, self.options.owner, self._title, usage, self._number, self._end(state)
        )

    async def _resume_held_back(
        self, snapshot: Snapshot, new: Start, winds_up: bool = False
    ) -> None:
        """Resume the run before, so that its decided calls finish, or else its tasks end."""
        options = attrs.evolve(self.options, continuation=None)
        saver = self if self.saves_steps else None
        flow = self._flow_to_hold_back(snapshot)
        old = Start(flow, snapshot, options, new.invocation.channel, store=saver)
        old.invocation.is_held_back = True
        order = self._order
        stamp = None if order.stamp is None else attrs.asdict(order.stamp)
        input = self._contents.store_input(order.input)
        self._waiting = Waiting(
            input, order.options.continuation, order.turn, stamp, overtaken=self._overtaken
        )
        self._keep_waiting(new)
        token = WINDING_UP.set(old.invocation.slot if winds_up else None)
        try:
            await self._perform_renewing(old)
        except BaseException as error:
            if not (isinstance(error, RunPaused) and error is old.invocation.run.ending):
                self._will_not_begin = True
                # The caller is told, so its input can go, unless that would take messages with it.
                if isinstance(error, Exception) and not (self._waiting.sent or self._overtaken):
                    self._contents.rows.drop(WAITING)
                await self._save_unfinished(old, error)
                raise
        finally:
            WINDING_UP.reset(token)
            self._waiting = None
        self._contents.check_owns_no_jobs(self._key)
        if self.flow.converses:
            self._contents.set_conversation(old.continuation())
        self._has_begun = False

    async def _perform_renewing(self, start: Start) -> Any:
        self._line, self._histories.known = start, [()]
        # Shielded, since a cancelled run may take long to stop, and holds the key until it has.
        renewing = trio.CancelScope(shield=True)

        async def renew() -> None:
            with renewing:
                try:
                    await self._lease.keep()
                except AgentError as error:
                    start.invocation.run.end(error)

        self._stopping = trio.CancelScope()
        async with open_nursery() as nursery:
            nursery.start_soon(renew)
            nursery.start_soon(self._mailbox.listen, self._database, id_of(self._key), self.hear)
            token = RUNNING_UNDER.set((self._database, id_of(self._key)))
            try:
                with self._stopping:
                    output = await (
                        start.perform() if self.saves_steps else self._perform_unsaved(start)
                    )
                await _jobs.wait_until_gone(self._ending_jobs)
            finally:
                RUNNING_UNDER.reset(token)
                renewing.cancel()
                nursery.cancel_scope.cancel()
        if self._stopping.cancelled_caught:
            error = stopped(self._key)
            error.usage, error.continuation = start.invocation.usage, start.continuation()
            raise error
        return output

    async def _perform_unsaved(self, start: Start) -> Any:
        """As with no store, only what a pause holds must be storable. Then make one checkpoint."""
        run = start.invocation.run
        changes: Changes = dict.fromkeys(self._contents.journal)
        self._lingering = set()
        try:
            return await start.perform()
        except RunPaused as pause:
            changes |= contents_of(pause.snapshot).parts if pause is run.ending else {}
            raise
        except InvalidDecision:
            changes |= contents_of(run.journal.snapshot(settled=False)).parts
            raise
        finally:
            if self._is_replacing and settled_messages(start) is not None:
                self._before = None  # the input was taken, so a guard has blocked something else
            with trio.CancelScope(shield=True):
                await self.append(changes)

    async def _save_the_end(self, start: Start, state: str) -> None:
        """Commit the conversation, with the text of a reply that was cut, and give the key up."""
        if start.invocation.slot is not None:
            conversation = self._left_conversation(start)
            self._contents.set_conversation(conversation)
            self._follow_history(None if conversation is None else conversation.messages)
        if state != "paused":
            self._turns.keep_journal()
        await self._release(state)
        self._left_as = state

    def _left_conversation(self, start: Start) -> Continuation | None:
        assert start.invocation.slot is not None
        return start.continuation() or start.invocation.slot.given

    async def _release(self, state: str) -> None:
        self._unwritten |= await self._last_writes(state)
        self._before = None
        self._unwritten |= self._take_writes(sweep=True)
        await self._lease.release(self._unwritten, self._summarise(state))
        self._unwritten = {}

    async def _save_unfinished(self, start: Start, error: BaseException) -> None:
        run = start.invocation.run
        if not self._is_in_step or run.has_completed:  # it is the storing that has failed
            return
        if self._is_turned_away:
            return
        self._note_failure(error)
        if isinstance(error, RunPaused) and error is run.ending:
            if not run.pause.is_requested:  # or the replay may not have come to them
                self._contents.apply(dict.fromkeys(self._lingering))
            await self._save_the_end(start, "paused")
        elif isinstance(error, InvalidDecision) and error.call is not None:
            # Whoever approved it cannot go back to an earlier snapshot, so we do it for them.
            self._contents.undecide(error.call)
            await self._release("paused")
        elif isinstance(run.ending, RunPaused | None) and self._has_begun:
            await self._save_the_end(start, self._state_after(error))

    def _state_after(self, error: BaseException) -> str:
        return "failed" if isinstance(error, Exception) else "interrupted"


def settled_messages(start: Start | None) -> Messages | None:
    """The flow's history, without a reply that is still arriving."""
    if start is None or start.invocation.slot is None:
        return None
    slot = start.invocation.slot
    if slot.drafts:
        slot = copy.copy(slot)
        slot.drafts = {}
    state = slot.state_of(start.invocation.stage, slot.record)
    return None if state is None else state.continuation.messages
