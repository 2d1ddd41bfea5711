"""A run that lives in a block, and is read as events.

A session has two halves. The `Producer` is the run, in a task of its own. The `Reader` is where
whoever reads it stands, which may be well behind. `Session` joins them on Trio. `aio` joins the
same two across threads, and the store brings a producer of its own.
"""

from __future__ import annotations

from collections.abc import Awaitable
from types import TracebackType
from typing import Any, Generic, NoReturn, Self, TypeAlias, cast

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from trio_agents._format.events import Completed, Event, Failed, Paused
from trio_agents._format.snapshot import RunPaused, with_sent
from trio_agents._nursery import open_nursery, raise_first
from trio_agents._run.channel import Channel
from trio_agents._run.execute import carries_conversation
from trio_agents._run.invocation import Runnable
from trio_agents._run.result import AgentResult, Answer, Out, Result
from trio_agents._run.start import Options, Start
from trio_agents._values.continuation import EMPTY, Continuation
from trio_agents._values.errors import CompositionError
from trio_agents._values.messages import UserMessage
from trio_agents._values.usage import NO_USAGE, Usage

Ending: TypeAlias = Completed | Failed | Paused


class Producer:
    """The run of a session, from `open` to `close`. Both must be called in one task."""

    def __init__(self, flow: Runnable, input: object, options: Options, partial: bool) -> None:
        self.flow = flow
        self.input = input
        self.options = options
        self.partial = partial
        self.start: Start | None = None
        self.ending: Ending | None = None
        self.has_late_messages = False
        self._watching: trio.CancelScope | None = None
        self._is_over = False

    async def open(self, channel: Channel) -> None:
        self.start = await self.begin(channel)
        self._channel = channel
        self._manager = open_nursery()
        self._nursery = await self._manager.__aenter__()
        self._nursery.start_soon(self._produce, self.start, name=self.flow.name)

    async def close(self) -> None:
        """Cancel the run unless it has ended, and wait until all of it has."""
        if self.ending is None:
            self._nursery.cancel_scope.cancel()  # which the reader's code has left by now
            invocation = self.started().invocation
            invocation.run.guests.dismiss(invocation.work)
        self._channel.close()
        # The reader's own exception stays out of the nursery, and so passes through untouched.
        await self._manager.__aexit__(None, None, None)

    async def begin(self, channel: Channel) -> Start:
        return Start(self.flow, self.input, self.options, channel, partial=self.partial)

    def perform(self, start: Start) -> Awaitable[Any]:
        return start.perform()

    def started(self) -> Start:
        if self.start is None:
            raise RuntimeError("Enter the session first, with `async with`.")
        return self.start

    def error(self) -> Exception | None:
        """What to raise for the way that it ended."""
        if isinstance(self.ending, Paused):
            return RunPaused(self.ending.snapshot)
        if isinstance(self.ending, Failed):
            return self.ending.error
        return None

    def result(self) -> Result[Any]:
        if not isinstance(self.ending, Completed):
            raise cast(Exception, self.error())
        return self.started().result(self.ending.output)

    def usage(self) -> Usage:
        return NO_USAGE if self.start is None else self.start.invocation.usage

    def continuation(self) -> Continuation | None:
        if self.start is None:
            continuation = self.options.continuation
        else:
            continuation = self.start.continuation()
        if continuation is None and self.flow.converses and not isinstance(self.ending, Completed):
            return EMPTY
        return continuation

    def send(self, message: object, interrupt: bool) -> None:
        if self.started().invocation.slot is None:
            raise CompositionError(
                f"{self.flow!r} has no conversation to send a message to. Use send() with an "
                "agent, a flow that ends in one, or a function that has conversation=."
            )
        self.deliver(self.flow.holders()[0].user_message(message), interrupt)

    def deliver(self, message: UserMessage, interrupt: bool) -> None:
        start = self.started()
        invocation = start.invocation
        assert invocation.slot is not None
        if start.is_hooked("message"):
            invocation.slot.guard()
        invocation.slot.send(message, interrupt=interrupt)
        invocation.run.save_soon()
        if invocation.run.ending is not None or invocation.has_closed:
            self.has_late_messages = True

    def pause(self) -> None:
        pause = self.started().invocation.run.pause
        if not pause.is_requested and not self._is_over:
            self._watching = trio.CancelScope()
            self._nursery.start_soon(self._watch, self._watching)
        pause.is_requested = True

    async def keep_late_messages(self) -> None:
        """The reader is behind the run, so it may have sent messages after that had ended."""
        if not self.has_late_messages:
            return
        self.has_late_messages = False
        if isinstance(self.ending, Paused):
            record = self.started().invocation.record
            snapshot = with_sent(self.ending.snapshot, record.sent, record.notes)
            self.ending = attrs.evolve(self.ending, snapshot=snapshot)
        elif isinstance(self.ending, Failed) and carries_conversation(self.ending.error):
            vars(self.ending.error)["continuation"] = self.continuation()
        with trio.CancelScope(shield=True):
            await self.save_late_messages()

    async def save_late_messages(self) -> None:
        invocation = self.started().invocation
        run = invocation.run
        if run.checkpoints is None or invocation.parent is not None:
            return
        if isinstance(run.ending, RunPaused):  # even if a cancellation has overtaken that
            await run.checkpoints.save_sent()
        elif run.ending is None and not run.has_completed:
            await run.checkpoints.save_last()

    async def _produce(self, start: Start) -> None:
        invocation = start.invocation
        where = invocation.stage.name, invocation.path
        try:
            self.ending = Completed(*where, await self.perform(start), self.usage())
        except Exception as error:
            if isinstance(error, RunPaused) and error is invocation.run.ending:
                self.ending = Paused(*where, error.snapshot)
            else:
                self.ending = Failed(*where, error)
        finally:
            self._is_over = True
            if self._watching is not None:
                self._watching.cancel()
        self._channel.put(self.ending)

    async def _watch(self, scope: trio.CancelScope) -> None:
        """A parked stage sees to the pause. But if all the stages are idle, none parks."""
        *_, root = self.started().invocation.lineage()
        with scope:
            await root.run.wait_for_pause(root.work)


class Reader:
    """Where the reader of a session stands, and so what it may do. It does no I/O."""

    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        self._was_entered = False
        self._is_exhausted = False
        self.is_open = False
        self.is_reading = False
        self.got_last = False

    def enter(self) -> None:
        if self._was_entered:
            raise RuntimeError("A session runs once. Make another for another run.")
        self._was_entered = True

    def check_iterable(self) -> None:
        if self._is_exhausted and self.is_open:
            raise RuntimeError(
                "This session has been read to its end. "
                "Keep the events that you need, or make another session for another run."
            )

    def refuse_read(self) -> NoReturn:
        self._producer.started()
        if not self.is_open:
            raise trio.ClosedResourceError(
                "This session's block has ended, and its run with it. Read it inside the block."
            )
        raise trio.BusyResourceError(
            "Another task is reading this session. Read it in one, and pass the events on."
        )

    def check_can_send(self) -> None:
        self._producer.started()
        if self._producer.flow.converses and (self.got_last or not self.is_open):
            raise trio.ClosedResourceError(
                "This session's run has ended. Start another, with its continuation."
            )

    def read_past_end(self) -> NoReturn:
        self._is_exhausted = True
        if isinstance(self._producer.ending, Failed):
            raise self._producer.ending.error
        raise StopAsyncIteration

    def unseen(self) -> Exception | None:
        """The failure or the pause, if the reader has not come to it."""
        return None if self.got_last else self._producer.error()

    def leave(self, own: BaseException | None, errors: list[BaseException]) -> None:
        """Raise what the block must, given its body's ``own`` error and those of closing it."""
        errors += filter(None, [self.unseen()])
        try:
            if errors:
                raise_first(errors if own is None else [own, *errors])
        finally:
            errors.clear()  # or the traceback would keep itself alive through the frames
            del own


class Session(Generic[Out]):
    """A run that lasts as long as an ``async with`` block. Get one from `Stage.session`.

    Leaving the block, in any way, cancels the run and waits until all of it has ended. A failure
    or a pause that the reader never got is then raised.

    Requests and tools start only when the reader has taken the event that announces them and asked
    for the next. So a loop body that waits for the effect just announced waits for ever.
    """

    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        self._reader = Reader(producer)
        self._channel = Channel()

    @enable_ki_protection
    async def __aenter__(self) -> Self:
        self._reader.enter()
        await self._producer.open(self._channel)
        self._reader.is_open = True
        return self

    @enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._reader.is_open = False
        errors = []
        for step in self._producer.close, self._producer.keep_late_messages:
            try:
                await step()
            except BaseException as escaped:
                errors.append(escaped)
        try:
            self._reader.leave(error, errors)
        finally:
            del error  # or the traceback would keep itself alive through this frame

    def __aiter__(self) -> Self:
        self._reader.check_iterable()
        return self

    async def __anext__(self) -> Event:
        reader = self._reader
        if reader.is_reading or not reader.is_open:
            reader.refuse_read()
        if reader.got_last:
            await trio.lowlevel.checkpoint_if_cancelled()
            reader.read_past_end()
        reader.is_reading = True
        try:
            event = await self._channel.receive()
        finally:
            reader.is_reading = False
        producer = self._producer
        if event is producer.ending:
            reader.got_last = True
            await producer.keep_late_messages()
            return producer.ending
        return event

    async def result(self) -> Result[Out]:
        """Skip the events that are left, and return the result.

        Raises the run's error, or `RunPaused`. Cancelling this is like cancelling any read: the
        run ends when the block does.
        """
        while not self._reader.got_last:
            await self.__anext__()
        return self._producer.result()

    @property
    def is_open(self) -> bool:
        """Whether its block has been entered, and not yet left."""
        return self._reader.is_open

    @property
    def ending(self) -> Completed | Failed | Paused | None:
        """The last event, once the run has ended, even if the reader has yet to come to it."""
        return self._producer.ending

    @property
    def usage(self) -> Usage:
        """What the run has spent so far. It stays valid after the block, however that ended."""
        return self._producer.usage()

    @property
    def continuation(self) -> Continuation | None:
        """The flow's conversation so far, or ``None`` if it has none. Valid after the block too.

        The provider will accept it. It has the text that has arrived, and an error result for each
        call that has not finished.
        """
        return self._producer.continuation()

    def send(self, message: object, *, interrupt: bool = False) -> None:
        """Say something to the agent that holds the conversation, while it works.

        This never waits. A run that is saved starts to save the message at once. It goes into that
        agent's next request, and the agent takes another turn if it was about to finish. If it has
        finished, or the run ends first, the message stands unanswered in the continuation or the
        snapshot.

        An agent that has not started yet gets the message after its input. Every branch of a race,
        and every later round of a loop, gets it too. In a snapshot it waits behind any call that is
        pending.

        :param message: Anything that an agent takes as an input.
        :param interrupt: First cancel that agent's request or tools. What had arrived is kept.
        :raises CompositionError: If the flow has no conversation.
        :raises trio.ClosedResourceError: Once the last event has been read, or the block has ended.
            Under a store, also once the run has ended without taking its input.
        """
        self._reader.check_can_send()
        self._producer.send(message, interrupt)

    def pause(self) -> None:
        """Finish what has been announced, start nothing new, and end with `Paused`.

        Keep reading until then. A run with nothing left to start completes as usual. In a nested
        session, this pauses the whole run that it joined.
        """
        self._producer.pause()


class AgentSession(Session[Answer]):
    """The `Session` of an agent, which always has a conversation."""

    @property
    def continuation(self) -> Continuation:
        """See `Session.continuation`."""
        return super().continuation or EMPTY

    async def result(self) -> AgentResult[Answer]:
        """See `Session.result`."""
        return cast("AgentResult[Answer]", await super().result())


def producer_of(session: Session[Any]) -> Producer:
    return session._producer
