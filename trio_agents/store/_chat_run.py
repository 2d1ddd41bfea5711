"""A run in a chat's thread, which writes the minutes, whoever started it and whoever is watching.

Its events go to a task of its own, which has a `Teller` make steps of them. Each commit first waits
for that task, so the minutes never say less than the journal. The task then passes each event on to
the run's reader or log. For a post, and for any run that is served, it passes the steps on too, as
`Progress` with no path. The first of those has all the steps that the turn had before.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import attrs
import trio

from trio_agents._format.events import (
    Completed,
    Event,
    Failed,
    OutputRejected,
    Partial,
    Paused,
    Progress,
    Token,
)
from trio_agents._format.parts import Changes, Contents
from trio_agents._format.snapshot import RunPaused, Snapshot
from trio_agents._nursery import open_nursery
from trio_agents._run.channel import Channel
from trio_agents._run.context import Context
from trio_agents._run.invocation import Runnable
from trio_agents._run.middleware import Middleware, overriding
from trio_agents._run.start import Options, Start
from trio_agents._values.continuation import Continuation
from trio_agents._values.errors import ContextOverflow
from trio_agents._values.messages import AssistantMessage, Text, ToolMessage, ToolResult
from trio_agents._values.requests import Request
from trio_agents._values.wording import is_the_users
from trio_agents.store import _minutes
from trio_agents.store._contents import has_unused_ruling
from trio_agents.store._log import ending_of
from trio_agents.store._mail import Address
from trio_agents.store._minutes import Exchange, Step, index_name, row_name
from trio_agents.store._rows import Writes
from trio_agents.store._stored_run import StoredRun, settled_messages
from trio_agents.store._tables import MINUTES
from trio_agents.store._turns import Outdated, Replaced

_VIEW_SECONDS = 10
"""How long a commit waits for a view, or a reader, that is stuck."""
_SAVE_SECONDS = 2
"""How often the words of a reply that its response owns are saved, in case of a kill."""
_LEFT_OUT = [Text("The call has finished, but its result could not be sent to you.")]
_CAUGHT_UP = Progress("", (), None)


class Teller(Protocol):
    """What `web` does for one run."""

    earlier: Sequence[Runnable]
    """Former versions of the flow."""
    fault: Exception | None
    """What the view has raised. The run then ends with it."""

    @property
    def is_carrying_out(self) -> bool:
        """Whether a call that the page has approved has yet to finish."""

    def question(self, input: object) -> Any:
        """The user's message, as the minutes keep it."""

    async def recall(self, turn: Exchange) -> None:
        """Give minutes to a turn that has none."""

    def decide(self, post: Any, steps: list[Step], paused: Snapshot | None) -> Snapshot | None:
        """The snapshot to resume, or ``None`` if the run has gone on already. It may raise."""

    def has_asked(self, post: Any, steps: list[Step]) -> bool:
        """Whether this reply has ever asked for what the post decides."""

    def open(self, post: Any, steps: list[Step], resumed: Snapshot | None) -> list[Step]:
        """Go on from ``steps``. For a new reply they are empty, and it adds the first."""

    def carry_over(self, steps: list[Step]) -> list[Step]:
        """Begin a regenerated reply with what stands of the ``steps`` of the one it replaces."""

    async def tell(self, event: Event) -> list[Step]: ...

    def cut(self, is_stopped: bool) -> list[Step]: ...

    def refusal(self, error: Exception) -> Exception | None:
        """The error, if it means that the model will never take what it was sent."""

    def to_keep(self, steps: list[Step]) -> list[Step]: ...


class _Porting(Middleware):
    """Takes a conversation to the provider that the flow has changed to."""

    def __init__(self, former: str) -> None:
        self._former = former
        self._done: set[tuple[str, ...]] = set()

    async def request(self, ctx: Context, request: Request, proceed: Any) -> Any:
        # Only once, as an inner middleware may be what sends it to the former.
        is_foreign = request.continuation.provider == self._former != request.model.provider
        if is_foreign and ctx.path not in self._done:
            self._done.add(ctx.path)
            request = attrs.evolve(request, continuation=request.continuation.portable())
        return await proceed(request)


class ChatRun(StoredRun):
    _keeps_turns = True
    _is_served = False

    def for_chat(self, teller: Teller) -> None:
        """Call this first."""
        self.teller = teller
        self.versions = teller.earlier
        self.has_left: Callable[[], bool] = lambda: False
        """Whether it is the user who has cancelled it."""
        self._inbox = Channel()
        self._reader: Channel | None = None
        self._turn = Exchange("")
        self._turn_number = 0
        self._unsealed: list[Step] = []
        self._dropped: Writes = {}
        self._told_as: str | None = None
        self._needs_question = False
        self._with_jobs: Snapshot | None = None  # the run before, if this post has dropped its jobs
        self._passing_on = trio.CancelScope()
        # Only so does a run say that an answer was turned down.
        self._wants_partial, self.partial = self.partial, True

    @property
    def _address(self) -> Address:
        return Address(self._database, self._key, None)

    async def begin(self, channel: Channel | None) -> Start:
        self._reader = channel
        return await super().begin(self._inbox)

    async def _prepare(self) -> None:
        order, teller = self._order, self.teller
        self._turns.salvage(self.flow)
        copied = again = None
        if order.stamp is not None:
            copied = self._turns.repeated(order.turn, order.input, order.stamp)
            again = self._turns.labelled(order.turn) if copied is None else copied
            if order.is_new and copied is None:
                self._with_jobs = self._contents.drop_jobs()  # or they would refuse every post
        number = self._turn_number = self._turns.last if again is None else again
        is_resumed = not order.is_new or copied is not None
        snapshot = self._contents.snapshot if is_resumed else None
        if snapshot is not None and number == self._turns.last:
            self._choose_flow(snapshot)
        if (is_resumed or again is not None) and number >= 0:
            await self._read_turn()
        if order.stamp is None or order.is_new:
            return
        if copied is None:
            paused = snapshot if self._found.state == "paused" else None
            decided = teller.decide(order.post, self._turn.steps, paused)
            if decided is None:
                self._order = attrs.evolve(order, stamp=None)
            else:
                self._order = attrs.evolve(order, decide=lambda _: decided)
        elif not teller.has_asked(order.post, self._turn.steps):
            raise Replaced  # by a regeneration

    def _choose_flow(self, snapshot: Snapshot) -> None:
        super()._choose_flow(snapshot)
        if not (self._contents.fits(snapshot) or self._order.is_new):
            raise Outdated

    async def _read_turn(self) -> None:
        number = self._turn_number
        found = await _minutes.read_turns(self._address, number, number)
        self._contents.state = self._found.state
        if number in found:
            self._turn = found[number]
        elif number in self._turns.numbers:
            self._turn = _minutes.old_turn(self._contents, self._turns, number)
            await self.teller.recall(self._turn)
            self._unsealed = self._turn.steps.copy()

    async def _take(self) -> tuple[object, Options]:
        input, options = await super()._take()
        await self._cancel_jobs(self._with_jobs)  # only now, since a refusal changes nothing
        order, turns = self._order, self._turns
        # An input that waits for the run before it has no turn yet.
        self._turn_number = turns.last + (self._decided is not None)
        is_fresh = order.is_new and self._waiting is None
        if isinstance(input, Snapshot):
            is_fresh = is_fresh and order.stamp is not None and not self.is_repeat
        replaced: list[Step] = []
        if is_fresh and self.earlier is None:
            if not self._is_replacing and self._decided is None:  # it regenerates
                replaced = self._turn.steps
            self._turn, self._unsealed = Exchange(""), []
            if not (turns.is_appended and self._found.state in ("idle", None)):
                later = await _minutes.rows_from(self._address, self._turn_number)
                self._dropped = dict.fromkeys(later)
                if later and self._before is not None:  # if the edit is blocked, they come back
                    self._before |= later
                    self._before[index_name(order.turn or "")] = str(self._turn_number).encode()
        elif self.earlier is None and (self._waiting is not None or not self._turn.id):
            await self._read_turn()
        if not self._turn.question and self.earlier is None:  # it is new, or no guard had passed it
            given = self._stored_input() if isinstance(input, Snapshot) else order.input
            id = order.turn or self._turn.id or turns.label_of(self._turn_number)
            self._turn = attrs.evolve(self._turn, id=id, question=self.teller.question(given))
            self._needs_question = True
        steps = self._turn.steps
        known = len(steps)
        opening = self.teller.open(order.post, steps, self._contents.snapshot)
        self._unsealed += steps[known:]
        self._pass_on([("so_far", steps)])
        if self.earlier is None:
            self._note(opening + self.teller.carry_over(replaced))
        return input, self._ported(options)

    def _stored_input(self) -> object:
        """The run's, as its guards have passed it."""
        return self._contents.recall(Contents(self._contents.journal).input)

    def _ported(self, options: Options) -> Options:
        conversation = options.continuation or self._contents.conversation()
        former = conversation and conversation.provider
        if self.earlier or not former or former in [each.provider for each in self.flow.holders()]:
            return options
        layer = _Porting(former)
        self.options = attrs.evolve(self.options, middleware=[*self.options.middleware, layer])
        return attrs.evolve(options, middleware=[*options.middleware, layer])

    async def perform(self, start: Start) -> Any:
        telling = trio.CancelScope(shield=True)  # what a cancelled run has said is kept too
        async with open_nursery() as nursery:
            nursery.start_soon(self._keep_telling, telling)
            try:
                return await super().perform(start)
            finally:
                telling.cancel()
                self._inbox.close()

    async def _keep_telling(self, scope: trio.CancelScope) -> None:
        # A served run saves its words along with its log.
        due = math.inf if self._is_served else trio.current_time() + _SAVE_SECONDS
        with scope:
            while True:
                event = await self._inbox.receive()
                if event is _CAUGHT_UP:
                    continue
                is_full = not isinstance(event, Partial) and self._note(await self._tell(event))
                if isinstance(event, Token) and trio.current_time() >= due:
                    due = trio.current_time() + _SAVE_SECONDS
                    self._save_soon()
                is_wanted = self._wants_partial or not isinstance(event, Partial | OutputRejected)
                if self._reader is None or not is_wanted:
                    continue
                with trio.CancelScope() as self._passing_on:
                    if self._told_as is not None:
                        self._reader.put(event)
                    elif self._inbox.taken is not None:
                        await self._reader.announce(event)
                    elif self._reader.put(event) or is_full:
                        await self._reader.wait_for_room()

    async def _tell(self, event: Event) -> list[Step]:
        steps = await self.teller.tell(event)
        if self.teller.fault is not None and self._line is not None:
            self._line.invocation.run.end(self.teller.fault)
        return steps

    def _note(self, steps: list[Step]) -> bool:
        self._unsealed += steps
        return bool(steps) and self._pass_on(steps)

    def _pass_on(self, steps: list[Step]) -> bool:
        if self._reader is None or not (self._is_served or self._order.post):
            return False
        return self._reader.put(Progress("", (), steps))

    def _save_soon(self) -> None:
        if self._line is not None and self._told_as is None:
            self._line.invocation.run.save_soon()

    async def append(self, changes: Changes) -> None:
        if self.flow.provider is None:  # a lone agent's conversation needs no finding
            self._turns.note_line(changes, settled_messages(self._line))
        if self._told_as is None:
            with trio.move_on_after(_VIEW_SECONDS):
                await self._inbox.announce(_CAUGHT_UP)
        await super().append(changes)

    def _take_writes(self, *, sweep: bool = False) -> Writes:
        return super()._take_writes(sweep=sweep) | self._seal()

    def _awaits_guard(self) -> bool:
        """Whether a guard may yet change the input."""
        if self._before is None or not self._needs_question:
            return False
        records = self.started().invocation.record.walk()
        return has_guard(self.flow, self.options) and not any(each.state for each in records)

    def _seal(self, is_last: bool = False) -> Writes:
        turn, number = self._turn, self._turn_number
        is_guarded = self._awaits_guard()
        if is_guarded and not is_last:  # what a guard will change must not be kept
            return {}
        journal = self.started().invocation.run.journal
        needs_question, self._needs_question = self._needs_question or not turn.rows, False
        if needs_question and journal.has_replaced_input and self._contents.journal:
            turn.question = self.teller.question(self._stored_input())
        elif needs_question and is_guarded and not self._is_answering():
            turn.question = []
        writes, self._dropped = self._dropped, {}
        steps, self._unsealed = self.teller.to_keep(self._unsealed), []
        if number < 0 or not turn.id:
            return {}
        if needs_question:
            writes[row_name(number)] = json.dumps([turn.id, turn.question]).encode()
            writes[index_name(turn.id)] = str(number).encode()
            turn.rows = turn.rows or 1
        if steps:
            writes[row_name(number, turn.rows)] = json.dumps(steps, separators=(",", ":")).encode()
            turn.rows += 1
        if self._before is not None:
            self._written |= writes
        return writes

    def _is_answering(self) -> bool:
        """Whether it has finished or asks something, though no guard may have had its input."""
        snapshot = self._contents.snapshot
        return isinstance(self._last, Completed) or bool(snapshot and snapshot.pending)

    async def _last_writes(self, state: str) -> Writes:
        if self._told_as != state and self._line is not None:
            self._told_as = state
            self._passing_on.cancel()  # a slow reader must not keep the end out of the minutes
            with trio.move_on_after(_VIEW_SECONDS, shield=True):
                await self._inbox.announce(_CAUGHT_UP)
                self._note(await self._ending(state))
        if self._summary is None or self._is_turned_away:
            return {}
        # The last steps close what earlier ones opened, whose commit may have failed.
        earlier = {name: row for name, row in self._unwritten.items() if name.startswith(MINUTES)}
        return earlier | self._seal(is_last=True)

    async def _ending(self, state: str) -> list[Step]:
        snapshot = self._contents.snapshot if state == "paused" else None
        if isinstance(self._last, Failed) and not isinstance(self._last.error, RunPaused):
            return await self.teller.tell(self._last)
        if snapshot is not None:
            return await self.teller.tell(ending_of(self.flow, Paused, snapshot))
        if isinstance(self._last, Completed):
            return await self.teller.tell(self._last)
        return self.teller.cut(state == "stopped")

    def _state_after(self, error: BaseException) -> str:
        state = super()._state_after(error)
        if state != "interrupted" or not self.has_left():
            return state
        # To stop a run abandons its decisions, and whoever made those has not left.
        snapshot = self._contents.snapshot
        return state if snapshot is not None and has_unused_ruling(snapshot) else "stopped"

    def _left_conversation(self, start: Start) -> Continuation | None:
        conversation = super()._left_conversation(start)
        refusal = isinstance(self._last, Failed) and self.teller.refusal(self._last.error)
        given = start.invocation.slot and start.invocation.slot.given
        if conversation is None or conversation == given or not refusal:
            return conversation
        return without_the_refused(conversation, isinstance(refusal, ContextOverflow))


def has_guard(flow: Runnable, options: Options) -> bool:
    """Whether a hook can change the flow's input. It can if only agents are to have that."""
    own = [layer for holder in flow.holders() for layer in holder.middleware]
    return flow.starts_with_agents() and bool(overriding([*options.middleware, *own], "message"))


def without_the_refused(conversation: Continuation, is_too_long: bool) -> Continuation:
    """Leave out what the last request added, or every later one would be refused too."""
    messages = list(conversation.messages)
    if messages and isinstance(messages[-1], ToolMessage):
        # The calls stay, so that the model does not make them again.
        messages[-1] = ToolMessage(
            attrs.evolve(result, parts=_LEFT_OUT) if is_too_long or _has_file(result) else result
            for result in messages[-1].results
        )
    elif messages and isinstance(messages[-1], AssistantMessage):  # as much as had arrived
        messages.pop()
    while messages and is_the_users(messages[-1]):
        messages.pop()
    return conversation.with_messages(messages)


def _has_file(result: ToolResult) -> bool:
    return not all(isinstance(part, Text) for part in result.parts)
