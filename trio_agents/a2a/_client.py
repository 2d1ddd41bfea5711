"""A remote agent as a stage: an `Agent` whose `Model` makes each request one turn of a task.

The remote keeps the conversation, so we send only what it has not heard. A continuation's
``native`` holds the way back to it:

- ``context``: the remote's id for the conversation;
- ``task``: the task that has our latest messages, until it has ended and we know how;
- ``question``: if that task waits for input, a mark of its status; our next message is for it;
- ``heard``: a digest of each message that it has been sent and has not answered;
- ``message``, ``skipped``, ``opened``: the id of the A2A message that we last sent, how many of
  ``heard`` it left out as known, and whether it opened the context.

Another attempt sends the very same message, so that the remote can tell that it is no new order.
If the reply was lost, nothing could be noted here. So the id is not drawn at random, but worked out
from the invocation's idempotency key and the place in the conversation.

A turn that is left before its task has settled, for whatever reason, cancels the task. That takes
the task's id, which comes in the first update. So from sending until that update, cancellation is
put off, for at most `ID_SECONDS`. A server of ours does not depend on that: see `wire.TIED_HEADER`.
"""

from __future__ import annotations

import contextlib
import logging
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

import attrs
import trio
from typing_extensions import TypeForm

from trio_agents import Context, Middleware
from trio_agents._agent.agent import Agent, agent_node_of
from trio_agents._agent.output import Output
from trio_agents._convert import jsontext
from trio_agents._convert.jsonable import Invalid
from trio_agents._http.server import checked_headers, parse_url
from trio_agents._nursery import finishing
from trio_agents._stages.stage import Stage
from trio_agents._values import checks
from trio_agents._values.budget import Budget
from trio_agents._values.continuation import Continuation
from trio_agents._values.errors import (
    AgentError,
    CompositionError,
    ContinuationError,
    IncompleteResponse,
    OutputError,
    ProviderError,
    Refusal,
)
from trio_agents._values.files import File
from trio_agents._values.messages import AssistantMessage, Opaque, Text
from trio_agents._values.requests import Emit, Model, Reply, Request, SessionDelta, Settings, origin
from trio_agents.a2a import _wire as wire
from trio_agents.a2a._outcome import Outcome, Report
from trio_agents.a2a._parts import DATA, digest, file_as_sent, marked, retold, split, text_of
from trio_agents.a2a._peer import Peer, Results, find
from trio_agents.a2a._wire import State

ID_SECONDS = 2.0
CANCEL_SECONDS = 3.0
_FIRST_POLL = 0.05
_LONGEST_POLL = 2.0
_LOG = logging.getLogger("trio_agents.a2a")


class RemoteModel:
    takes_tools = False

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self.provider = f"a2a:{peer.origin.address}"
        self.name = peer.card.name[:200]
        self._turns: dict[trio.CancelScope, trio.Event] = {}
        self._is_open = True

    def describe(self) -> dict[str, Any]:
        return {"protocol": "a2a", "address": self._peer.origin.address}

    async def respond(self, request: Request, emit: Emit) -> Reply:
        checks.refuse_under_override(f"The remote agent {self.name!r}")
        if request.tools or request.instructions or request.settings != Settings():
            raise CompositionError(
                "A remote agent has its own instructions, tools and settings, and cannot take "
                "those of a request. Keep that middleware to other agents."
            )
        turn = _RemoteTurn(self._peer, request.continuation, emit)
        if self._is_open:
            scope = trio.CancelScope()
            self._turns[scope] = trio.Event()
            try:
                with scope:
                    return Reply(AssistantMessage(await turn.take(), origin(self)))
            finally:
                self._turns.pop(scope).set()
        error = AgentError("This remote agent is disconnected. Use it inside the connect() block.")
        error.was_sent = turn.was_sent
        raise error

    async def disconnect(self) -> None:
        """End the turns that tasks from outside the block are still in. Each has a bounded end."""
        self._is_open = False
        for scope in self._turns:
            scope.cancel()
        with trio.CancelScope(shield=True):
            for ended in list(self._turns.values()):
                await ended.wait()


@attrs.frozen
class _WayBack:
    """A continuation's ``native``."""

    context: str | None = None
    task: str | None = None
    question: str | None = None
    heard: list[str] = attrs.Factory(list)
    message: str | None = None
    skipped: int = 0
    opened: bool = False

    @classmethod
    def of(cls, continuation: Continuation) -> _WayBack:
        if continuation.native is None or continuation.provider is None:
            return cls()
        try:
            return wire.read(continuation.native, cls)
        except ValueError:
            raise ContinuationError(
                "The remote agent's part of this continuation is damaged. Load an undamaged copy, "
                "or pass continuation.portable() to start anew from the messages."
            ) from None


class _RemoteTurn:
    def __init__(self, peer: Peer, continuation: Continuation, emit: Emit) -> None:
        self._peer = peer
        self._place = _WayBack.of(continuation)
        self._earlier, self._unanswered = split(continuation.messages)
        self._digests = [digest(parts) for parts in self._unanswered]
        self._emit = emit
        self._outcome = Outcome()
        self.was_sent = False

    async def take(self) -> list[Text | Opaque]:
        """Have the remote answer, and return the parts of its reply."""
        try:
            if not await self._rejoin():
                await self._send()
        except trio.Cancelled:
            if self.was_sent and self._place.question is not None:
                self._outcome.task = self._outcome.task or self._place.task
            if self.was_sent and self._outcome == Outcome(context=self._place.context):
                _LOG.warning("A remote task may not have been cancelled: its id never came.")
            raise
        finally:
            await self._cancel_unless_settled()
        outcome = self._outcome
        self._check_success()
        with self._peer.origin.reading():
            answer = outcome.answer()
        await self._report(outcome.closing_tokens())
        waiting_task = outcome.task if outcome.state in wire.WAITING else None
        await self._move(attrs.evolve(self._place, task=waiting_task, heard=[]))
        return answer

    async def _rejoin(self) -> bool:
        """After a cut or a crash, take up the task that has our messages, if it may yet succeed."""
        place = self._place
        if place.task is None or place.heard != self._digests:
            return False
        try:
            task = await self._get(place.task)
        except ProviderError as error:
            if error.retryable:  # it may well have done the work
                raise
        else:
            if task.status.state not in wire.UNSUCCESSFUL:
                await self._report(self._apply(wire.Update(task=task)))
                await self._poll()
                if self._outcome.state is not State.CANCELED:  # as we ourselves asked, on leaving
                    return True
        self._outcome = Outcome()
        self._place = attrs.evolve(place, task=None, question=None)
        return False

    async def _send(self) -> None:
        params: dict[str, Any] = {"message": self._address_message()}
        method = "SendStreamingMessage"
        if not self._peer.streams:
            method = "SendMessage"
            params["configuration"] = {"returnImmediately": True}  # to have an id to cancel
        await trio.lowlevel.checkpoint()
        self.was_sent = True
        self._outcome.context = self._place.context
        async with contextlib.AsyncExitStack() as stack:
            async with finishing(ID_SECONDS):
                opening = self._peer.open(method, params, stream=self._peer.streams)
                results = await stack.enter_async_context(opening)
                reports = await self._next(results)
            while reports is not None:
                await self._report(reports)
                if self._outcome.state in wire.SETTLED:
                    await results.response.linger()
                    return
                reports = await self._next(results)
        if results.response.is_stream:
            what = "ended its stream before its task had a final state."
            raise self._peer.origin.error(what, IncompleteResponse, retryable=True)
        await self._poll()

    def _address_message(self) -> wire.Message:
        """The message to send. It is noted in the place, which is saved with the first update."""
        place = self._place
        if place.heard != self._digests or place.message is None:
            count = len(place.heard)
            if place.heard != self._digests[:count] or count == len(self._digests):
                count = 0
            opened = place.context is None
            place = attrs.evolve(place, message=self._new_id(), skipped=count, opened=opened)
        elif place.opened:
            # That context holds only the failed attempt, which would put the order there twice.
            place = attrs.evolve(place, context=None)
        self._place = place
        assert place.message is not None
        parts: list[wire.Part] = []
        if self._earlier and place.context is None and place.question is None:
            parts += retold(self._earlier)
        parts += [part for message in self._unanswered[place.skipped :] for part in message]
        task = place.task if place.question is not None else None
        return wire.Message(place.message, "ROLE_USER", parts, place.context, task)

    def _new_id(self) -> str:
        ctx = Context.current()
        key = wire.new_id() if ctx is None else ctx.idempotency_key
        # One invocation may send several messages, even of the same words.
        name = repr((key, self._place.message, len(self._earlier), self._digests))
        return str(uuid.uuid5(uuid.NAMESPACE_OID, name))

    async def _next(self, results: Results) -> list[Report] | None:
        update = await results.next(wire.Update)
        if update is None:
            return None
        # A server may show a waiting task as we left it, before it has begun on our answer.
        if update.task and _question(update.task.status) == self._place.question is not None:
            update.task.status = wire.Status(State.WORKING)
            update.task.history = None
        return self._apply(update)

    async def _poll(self) -> None:
        delay = _FIRST_POLL
        while self._outcome.state not in wire.SETTLED:
            assert self._outcome.task is not None
            await trio.sleep(delay)
            delay = min(delay * 2, _LONGEST_POLL)
            task = await self._get(self._outcome.task)
            await self._report(self._apply(wire.Update(task=task)))

    async def _get(self, task: str) -> wire.Task:
        return await self._peer.call("GetTask", {"id": task, "historyLength": 1}, wire.Task)

    def _apply(self, update: wire.Update) -> list[Report]:
        with self._peer.origin.reading():
            reports = self._outcome.take(update)
        limit = self._peer.origin.limits.response_bytes
        if self._outcome.size > limit:
            raise self._peer.origin.over_limit("response_bytes", limit)
        return reports

    async def _report(self, reports: list[Report]) -> None:
        # The reader may leave at any event, so the way back to the conversation goes first.
        outcome = self._outcome
        task = None if outcome.state in wire.UNSUCCESSFUL else outcome.task
        place = attrs.evolve(self._place, context=outcome.context, task=task, heard=self._digests)
        await self._move(attrs.evolve(place, question=_question(outcome.status)))
        for report in reports:
            await self._emit(report)

    async def _move(self, place: _WayBack) -> None:
        if place != self._place:
            self._place = place
            await self._emit(SessionDelta(attrs.asdict(place)))

    async def _cancel_unless_settled(self) -> None:
        outcome = self._outcome
        if outcome.task is None or outcome.state in wire.SETTLED:
            return
        reason = f"it did not answer within {CANCEL_SECONDS:g} s"
        with trio.move_on_after(CANCEL_SECONDS, shield=True):
            try:
                await self._peer.call("CancelTask", {"id": outcome.task}, object)
                return
            except ProviderError as error:
                reason = str(error)
        _LOG.warning("The remote task %r may not have been cancelled: %s", outcome.task, reason)

    def _check_success(self) -> None:
        outcome, fail = self._outcome, self._peer.origin.error
        said = text_of(outcome.status.message.parts if outcome.status.message else [])
        reason = f"{said:.2000}" or "it gave no reason."
        if outcome.state is State.REJECTED:
            raise fail(f"rejected the task: {reason}", Refusal)
        if outcome.state is State.FAILED:
            raise fail(f"failed: {reason}")
        if outcome.state is State.CANCELED:
            raise fail(f"had its task cancelled: {reason}", IncompleteResponse)


def _question(status: wire.Status) -> str | None:
    if status.state not in wire.WAITING:
        return None
    return f"{status.timestamp} {status.message and status.message.message_id}"[:2000]


_ANY: Any = Any
_MAX_NAME = 64
_MAX_DESCRIPTION = 4000


@contextlib.asynccontextmanager
async def connect(
    url: str,
    headers: Mapping[str, str] | None = None,
    *,
    name: str | None = None,
    input: TypeForm[Any] = _ANY,
    output: TypeForm[Any] = _ANY,
    max_message: int = 128 << 20,
) -> AsyncIterator[Agent[Any, Any]]:
    """Read a remote agent's card, and give the agent as a stage for the length of a block.

    Each call of the stage counts as one request. If a call is cancelled, or fails, while its task
    is at work, the remote is asked to cancel that task. This is shielded, and takes at most five
    seconds. Leaving the block does the same to calls that are still going.

    :param url: Where the agent is served, or the URL of its card.
    :param headers: They are sent to the origin of ``url``, and to no other.
    :param name: The stage's name. By default it is the one on the card.
    :param input: The input's type, for `Stage.branch`, `Stage.as_tool` and snapshots.
    :param output: The type to convert the answer to, strictly. By default text is a string, data is
        JSON data, a file is a `File`, and several of those are a list.
    :param max_message: The most bytes that one answer may have.
    :raises ProviderError: If the card cannot be read, or does not offer A2A 1.0 over JSON-RPC.
    """
    parsed = parse_url(url)
    if parsed is None:
        raise CompositionError("connect() takes the agent's http:// or https:// URL, as a string.")
    checks.whole_number("connect(max_message=)", max_message, least=1)
    peer = await find(parsed, checked_headers(headers), max_message)
    remote = RemoteModel(peer)
    if name is None:
        name = " ".join(peer.card.name.split())[:_MAX_NAME] or "remote"
    try:
        yield RemoteAgent(
            name, model=remote, description=_describe(peer.card), input=input, output=output
        )
    finally:
        await remote.disconnect()


def _describe(card: wire.Card) -> str:
    texts = [card.description, *(skill.description for skill in card.skills or [])]
    return "\n".join(dict.fromkeys(filter(None, texts)))[:_MAX_DESCRIPTION]


class RemoteAgent(Agent[Any, Any]):
    """To the loop it gives text, so that a wrong answer never has the remote do its work again."""

    _typed: Output | None
    _output: object

    def __init__(
        self,
        name: str,
        *,
        model: Model,
        description: str = "",
        input: TypeForm[Any] = _ANY,
        output: TypeForm[Any] = _ANY,
        budget: Budget = Budget(requests=50),
        middleware: Iterable[Middleware] = (),
    ) -> None:
        super().__init__(
            name,
            model=model,
            description=description,
            input=input,
            budget=budget,
            middleware=middleware,
        )
        typed = None if output is Any or output is File else Output.of(output, name)
        vars(self).update(_typed=typed, _output=output)
        node = agent_node_of(self)
        spec = attrs.evolve(node.spec, prepare=_marked_if_possible, read=self._read)
        gives = output if typed is None else typed.kind
        Stage.__init__(self, attrs.evolve(node, spec=spec, gives=gives))

    def _read(self, reply: AssistantMessage) -> Any:
        values: list[Any] = []
        for part in reply.parts:
            match part:
                case Text(text=text):
                    values.append(jsontext.loads(text) if part.native == DATA else text)
                case Opaque(native={"file": stored}):
                    values.append(file_as_sent(wire.read(stored, wire.Part)))
                case Opaque(native={"blocked": _}):
                    raise IncompleteResponse(
                        f"The remote task waits for an approval or a login: {reply.text:.2000}\n"
                        "To answer it, run this stage with the error's continuation."
                    )
        if self._typed is None and self._output is not File:
            return values[0] if len(values) == 1 else values or ""
        try:
            return self._convert(reply, values)
        except Invalid as error:
            raise OutputError(
                f"The remote's answer does not fit output=: {error}\n"
                "Leave out output= to get it as it is."
            ) from None

    def _convert(self, reply: AssistantMessage, values: list[Any]) -> Any:
        files = [value for value in values if isinstance(value, File)]
        if len(files) != (self._typed is None):
            raise Invalid(f"it has {len(files)} files")
        if self._typed is None:
            return files[0]
        texts = [part for part in reply.parts if isinstance(part, Text)]
        data = [part for part in texts if part.native == DATA]
        if self._typed.schema is not None:
            texts = data or texts  # words beside the data are a comment on it
        return self._typed.read("\n".join(part.text for part in texts))


def _marked_if_possible(value: object) -> object:
    """What cannot be sent is left for `Agent` to refuse, and ``None`` means that there is none."""
    with contextlib.suppress(TypeError):
        if value is not None:
            return marked(value)
    return value
