"""`Bound`: all that can be done with a flow under one key."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Unpack

from typing_extensions import TypeVar

from trio_agents._format.events import Event
from trio_agents._format.snapshot import Snapshot
from trio_agents._run.result import Result
from trio_agents._run.session import Session
from trio_agents._run.start import Options, RunOptions, check_owner
from trio_agents._values import checks
from trio_agents._values.approvals import PendingCall
from trio_agents._values.continuation import Continuation
from trio_agents._values.errors import CompositionError, ContinuationError
from trio_agents.store import _mail, _orphans
from trio_agents.store._binding import Binding
from trio_agents.store._contents import KeyContents, Letter
from trio_agents.store._intake import Order
from trio_agents.store._lease import Queued
from trio_agents.store._status import Status, status_of
from trio_agents.store._tables import CUTS, to_bytes
from trio_agents.store._transcript import Page, read_page
from trio_agents.store._watch import Watch, result_of
from trio_agents.store._worker import submit

In = TypeVar("In", contravariant=True, default=Any)
Out = TypeVar("Out", covariant=True, default=Any)


class Bound(Generic[In, Out]):
    """A flow, and the conversation or run that is stored under a key. Get one from `Store.bind`.

    It holds no state of its own. While a run holds the key, `run`, `session` and `delete` raise
    `Busy`, and so does a decision, unless that run was submitted.
    """

    def __init__(self, binding: Binding) -> None:
        self._binding = binding

    def __repr__(self) -> str:
        return f"<Bound {self._binding.flow.name!r} under {self._binding.key!r:.80}>"

    async def run(
        self, input: In | None = None, *, restart: bool = False, **options: Unpack[RunOptions]
    ) -> Result[Out]:
        """Like `Stage.run`, with its options, but going on with what is stored.

        A run that fails or is cancelled is left unfinished, and its key is free.

        When a conversation goes on with another input, the model gets the result of each background
        task that had finished, and is told that the others were cancelled. The new run starts with
        an empty ``ctx.state``. If a decided call fails or is invalid, that error is raised, and the
        new input is not taken; after a crash meanwhile, ``run()`` goes on with both. An input that
        a ``Guard`` blocks leaves the key as it was, with its pending calls.

        :param input: With none, or with its own input again, a paused or unfinished run is
            resumed. With none and no such run, the last result is given again. Another input
            abandons that run, once the calls that were decided have been carried out.
        :param restart: Abandon that run whatever the input, and its decisions too.
        :param continuation: Takes the place of the stored conversation.
        :raises Busy: If another run holds the key, or is queued for it. With no input, it waits
            for the result of one that was submitted.
        :raises Stopped: If `stop` ended it.
        :raises LeaseLost: If this one stalled for so long that another took the key.
        :raises ContinuationError: With no input, for an unknown key. With another input, for
            an unfinished run that has no conversation, or that owns batch jobs.
        :raises RunPaused: When the run has paused, and that is stored.
        """
        stored = self._binding.stored_run(input, options, restart=restart)
        try:
            start = await stored.begin(None)
        except Queued:
            if input is not None or options.get("continuation") is not None:
                raise
            return await self.result()
        output = await stored.perform(start)
        return stored.earlier or start.result(output)

    def session(
        self,
        input: In | None = None,
        *,
        partial: bool = False,
        restart: bool = False,
        **options: Unpack[RunOptions],
    ) -> Session[Out]:
        """Like `run`, but as a block in which to read the events. See `Session`.

        Entering the block takes the key. By the last event, the end is stored and the key is free.
        """
        return Session(self._binding.stored_run(input, options, restart=restart, partial=partial))

    async def submit(
        self, input: In | None = None, *, run_id: str | None = None, restart: bool = False
    ) -> str:
        """Queue a run for a block of `Store.serve`, and return its id once that is committed.

        When the key's earlier runs have ended or paused, it acts as `run` does. If this is
        cancelled, the run may have been queued: give a ``run_id``, and submit it again.

        :param input: With none, what is unfinished is queued, even if it was stopped.
        :param run_id: If the key knows it, nothing is added. It knows its last 100 runs.
        :raises Busy: If the key has 1,000 runs queued.
        """
        if isinstance(input, Snapshot) or (restart and input is None):
            raise CompositionError("submit() takes an input, or else nothing, to resume the key.")
        return await submit(self._binding, Order(input, Options(run_id=run_id), restart=restart))

    def watch(
        self, *, run_id: str | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """A block in which to read a run's events, from its start to its last, in any process.

        Leaving it, or reading slowly, does nothing to the run. Tokens may come joined. A stage that
        a crash or a deploy cut short finishes as ``"cancelled"``, and starts again. Two minutes
        after the end, and for a run that was not submitted, there is only the last event.

        :param run_id: By default, the key's newest run.
        :raises ContinuationError: If there is no such run.
        """
        return Watch(self._binding, _checked(run_id), wants_log=True).open()

    async def result(self, *, run_id: str | None = None) -> Result[Out]:
        """Wait for a run to end, and return its result. Cancelling this does nothing to the run.

        It raises the run's error, `RunPaused` or `Stopped`. Once the key has gone on to another
        run, the result has no continuation.
        """
        return await result_of(self._binding, _checked(run_id))

    async def send(self, message: object, *, interrupt: bool = False) -> None:
        """Like `Session.send`, from any process. It returns once the message is committed.

        The run that is under way hears it, or else the next that the key has.

        :raises trio.ClosedResourceError: If the key's runs have all completed.
        """
        flow = self._binding.flow
        if not flow.converses:
            raise CompositionError(f"{flow!r} has no conversation to send a message to.")
        letter = Letter(flow.holders()[0].user_message(message), bool(interrupt))
        await _mail.send(self._binding.address, letter)

    async def stop(self, *, run_id: str | None = None) -> None:
        """End a run, in any process, and return once its requests, tools and processes have ended.

        If its process has died, that is when its lease expires. If this is cancelled once it has
        told the run, the run stops all the same. Nothing resumes it unless asked.

        Its batch jobs are cancelled, and their replies are lost. For a run that no process has,
        this call asks the provider, with the models that the flow names. If that raises or is
        cancelled, the run is stopped and still owns its jobs: call this again.

        :param run_id: With none, whatever holds the key or is unfinished, and all that is queued.
        """
        await _orphans.stop(self._binding, _checked(run_id))

    async def pending(self) -> tuple[PendingCall, ...]:
        """The calls that wait for a decision."""
        snapshot = await self._binding.read(_unless_stopped)
        return () if snapshot is None else snapshot.pending

    async def approve(self, call_id: str, arguments: Mapping[str, Any] | None = None) -> None:
        """Let a pending call run. See `Snapshot.approve`.

        Any decision sets a submitted run going again. Another run waits for the next `run`.

        If the run finds the arguments invalid, the call is pending again.
        """
        await self._decide(call_id, lambda snapshot: snapshot.approve(call_id, arguments))

    async def deny(self, call_id: str, reason: str = "") -> None:
        """Refuse a pending call. See `Snapshot.deny`."""
        await self._decide(call_id, lambda snapshot: snapshot.deny(call_id, reason))

    async def answer(self, call_id: str, result: object) -> None:
        """Give a pending call its result, in place of running it. See `Snapshot.answer`."""
        await self._decide(call_id, lambda snapshot: snapshot.answer(call_id, result))

    async def continuation(self) -> Continuation | None:
        """The conversation so far, if there is one. Each open call has an error for its result."""
        return await self._binding.read(KeyContents.conversation)

    async def transcript(self, *, before: int | None = None, limit: int | None = None) -> Page:
        """All the messages, oldest first, whatever `Compaction` has left the model of them.

        It is a list, whose ``start`` is 0 if nothing comes before it. Of what the model no longer
        sees, only the part on that page is read. It ends with the messages that were sent and that
        no run has heard, unless a ``Guard`` has yet to pass them.

        :param before: The ``start`` of a page, for what comes before that.
        :param limit: Only the last so many of those.
        """
        if before is not None:
            checks.whole_number("before=", before, least=0)
        if limit is not None:
            checks.whole_number("limit=", limit, least=1)

        binding = self._binding
        latest, cuts = await binding.read(lambda found: (found.messages_to_show(), found.cuts))
        fetch = functools.partial(binding.address.rows_on, CUTS)
        page = await read_page(latest, cuts, fetch, before, limit)
        if cuts:
            await self.status()  # which refuses a key that has gone to another owner meanwhile
        return page

    async def status(self) -> Status | None:
        """Where the key stands, or ``None`` if nothing is stored under it."""
        status = await status_of(self._binding.database, self._binding.key)
        if status is not None:
            check_owner(status.owner, self._binding.defaults.owner)
        return status

    async def rename(self, title: str) -> None:
        """Give it a title of up to 1,000 characters, even while a run holds it."""
        if not isinstance(title, str) or len(title) > 1000:
            raise CompositionError(f"A title is up to 1,000 characters; got {title!r:.80}.")
        key = self._binding.key
        if await self.status() is None:
            raise ContinuationError(f"Nothing is stored under the key {key!r:.80} to rename.")
        rename = "UPDATE $keys SET title = :title WHERE id = :id"
        await self._binding.address.change(rename, title=to_bytes(title))

    async def snapshot(self) -> Snapshot | None:
        """The paused or unfinished run, if there is one."""
        return await self._binding.read(lambda contents: contents.snapshot)

    async def delete(self) -> None:
        """Remove all that is under the key. Raises `ContinuationError` if it owns batch jobs."""
        await _mail.delete(self._binding.address)

    async def _decide(self, call_id: str, decide: Callable[[Snapshot], Snapshot]) -> None:
        binding = self._binding
        checks.instance("call_id", call_id, str, "the id of a pending call")

        try:
            return await _mail.decide(binding.address, call_id, decide)
        except _mail.NotPending:
            snapshot = await binding.read(_unless_stopped)
        if snapshot is not None:
            decide(snapshot)  # which says why it is not, unless a run has paused again meanwhile
        raise ContinuationError(
            f"No call with the id {call_id!r:.80} is pending: there is no paused run under "
            f"the key {self._binding.key!r:.80}. It may have ended, or been abandoned."
        )


def _unless_stopped(contents: KeyContents) -> Snapshot | None:
    return None if contents.state == "stopped" else contents.snapshot


def _checked(run_id: str | None) -> str | None:
    checks.instance("run_id=", run_id, str | None, "a string")
    return run_id


def binding_of(bound: Bound[Any, Any]) -> Binding:
    return bound._binding
