"""Getting one whole reply from a model: attempts, retries, events and the count of tokens."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import attrs
import trio

from trio_agents._agent.conversation import Conversation, Draft
from trio_agents._agent.output import Output, PartialReader
from trio_agents._format import events
from trio_agents._run import budgets
from trio_agents._run import middleware as hooks
from trio_agents._run.context import Context
from trio_agents._run.invocation import Invocation
from trio_agents._values.continuation import check_provider
from trio_agents._values.errors import CompositionError, IncompleteResponse, ProviderError, Refusal
from trio_agents._values.messages import AssistantMessage, Text, ToolCall, new_call_id
from trio_agents._values.requests import (
    CallDelta,
    CaughtCall,
    Delta,
    Emit,
    EventDelta,
    Model,
    ReasoningDelta,
    Reply,
    Request,
    Respond,
    TextDelta,
    ask_model,
    origin,
    retry_delay,
)
from trio_agents._values.usage import Usage
from trio_agents._values.wording import CHARACTERS_PER_TOKEN, tokens_asked, tokens_in

_CUT_OFF = "the reply was cut off by the token limit (max_tokens). Send less at a time."
_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)


@attrs.define(eq=False, repr=False, slots=False)
class ModelCaller:
    invocation: Invocation
    conversation: Conversation
    output: Output
    model: Model
    """The agent's own, until a middleware swaps in another that answers."""
    _tried: Model | None = None
    _sent: Request | None = None
    _called: Sequence[ToolCall] | None = None
    _answered: Request | None = None

    @functools.cached_property
    def _is_hooked(self) -> bool:
        return bool(self.invocation.layers("respond") or self.invocation.layers("route"))

    async def ask(self, request: Request, tools: Iterable[str]) -> Reply:
        """Have ``request`` answered, and put the reply in the conversation.

        ``tools`` are the names of all that the agent has in this turn, offered or not.
        """
        reply = await self._with_retries(request)
        sent = self._answered or request  # a middleware may have answered by itself
        if sent.model is not self.model and sent.model.provider != self.model.provider:
            home = self.conversation.state.swapped_from or self.model.provider
            self.conversation.change(swapped_from=home)
        self.model = sent.model
        calls = reply.message.tool_calls
        if reply.stop == "length" and calls:
            reply = attrs.evolve(reply, message=_bare(reply.message, _CUT_OFF))
        elif reply.stop in ("length", "refusal"):
            raise self._reject(sent, reply)
        continuation = sent.continuation
        if continuation.provider is None:
            continuation = attrs.evolve(continuation, provider=sent.model.provider)
        withheld = self._withheld(sent, calls, tools) if calls else ()
        self.conversation.accept(continuation, reply.message, withheld)
        self.invocation.save_state()
        if not calls:  # or else `run_calls` saves it, together with the calls
            await self.invocation.run.checkpoint()
        self.invocation.end_grant()
        return reply

    def _withheld(
        self, sent: Request, calls: Sequence[ToolCall], tools: Iterable[str]
    ) -> tuple[str, ...]:
        sent = self._sent or sent
        allowed = set() if sent.settings.tool_choice == "none" else {t.name for t in sent.tools}
        called = [call.name for call in calls]
        if self._called not in (None, calls):  # what a middleware has put in is not the model's
            allowed |= set(called) - {call.name for call in self._called or ()}
        # What was called counts too, since a tool set may have it by the time the turn resumes.
        names = dict.fromkeys([*tools, *called])
        return tuple([name for name in names if name not in allowed])

    async def _with_retries(self, request: Request) -> Reply:
        retries = 0
        while True:
            self._tried = None
            self._answered = self._sent = self._called = None
            try:
                return await self._through_middleware(request)
            except ProviderError as error:
                delay = retry_delay(error, self._tried or self.model, retries)
                if delay is None:
                    raise
                await self.invocation.send(events.Retrying, error, delay)
            retries += 1
            with self.invocation.idle(only_if_asked=True):
                await trio.sleep(delay)

    async def _through_middleware(self, request: Request) -> Reply:
        try:
            reply = await self.invocation.through(
                "request", self._attempt, request, self._is_hooked
            )
        except Exception:
            if self.conversation.draft and self.conversation.draft.message:
                self.conversation.set_draft(None)  # a guardrail turned the reply down
            raise
        if not isinstance(reply, Reply):
            raise TypeError(f"A request middleware returned {reply!r:.80}. It must return a Reply.")
        # `_send` has seen to the ids, unless a hook has made the reply anew.
        return with_call_ids(reply) if self.invocation.layers("request") else reply

    async def _attempt(self, request: Request) -> Reply:
        invocation = self.invocation
        self._tried = request.model
        request = self._fit_for_its_model(request)
        layers = invocation.layers("respond")
        is_priced = bool(invocation.layers("price"))
        if not is_priced:
            _check_no_cost_budget(invocation)
        name = origin(request.model)
        started = events.RequestStarted(invocation.stage.name, invocation.path, name)
        await invocation.announce(started)
        draft = Draft(request.continuation, request.model.provider)
        self.conversation.set_draft(draft)
        receiver = self._receiver(draft)
        try:
            reply = await self._send(layers, request, receiver.emit)
        except BaseException as error:
            self._count_failure(error, request, receiver, is_priced)
            raise
        if getattr(request.model, "reports_model", False) and reply.message.origin:
            invocation.move_request(name, reply.message.origin)
            name = reply.message.origin
        counts = _measured(reply.usage or receiver.usage, is_priced)
        invocation.spend(name, counts)
        if not (counts.get("input_tokens") or counts.get("output_tokens")):
            self._charge_estimate(request, None, max(receiver.tokens, tokens_in(reply.message)))
        if draft.sent is not request.continuation:
            request = attrs.evolve(request, continuation=draft.sent)
        invocation.set_grant("replies")
        draft.message = reply.message
        self._answered = request
        if self._called is None:
            self._called = reply.message.tool_calls
        if invocation.channel is not None:
            await receiver.finish()
            usage = Usage(requests=1, **counts, by_model={name: Usage(requests=1, **counts)})
            citations = reply.message.citations
            await invocation.send(events.RequestFinished, name, usage, citations=citations)
        return reply

    async def _send(self, layers: list[hooks.Middleware], request: Request, emit: Emit) -> Reply:
        ctx = Context(self.invocation)

        def through(send: Respond) -> Respond:
            return hooks.wrap_respond(layers, ctx, functools.partial(self._respond, send))

        route = None
        for layer in self.invocation.layers("route"):
            route = layer.route(route)
        try:
            if route is not None:
                reply = await route(ctx, request, emit, through)
            elif layers:
                reply = await through(ask_model)(request, emit)
            else:
                reply = await request.model.respond(request, emit)
        except CaughtCall as caught:
            if caught.reply is None:
                raise
            reply = caught.reply  # it has the bad call, which the model is then told of
        return with_call_ids(reply)

    async def _respond(self, send: Respond, request: Request, emit: Emit) -> Reply:
        self._sent = request
        reply = await send(request, emit)
        self._called = reply.message.tool_calls
        return reply

    def _fit_for_its_model(self, request: Request) -> Request:
        provider = request.model.provider
        is_home = provider == self.conversation.state.swapped_from
        if is_home and request.continuation.provider not in (None, provider):
            # A snapshot holds no model, so a resumed agent is back with its own.
            request = attrs.evolve(request, continuation=request.continuation.portable())
        check_provider(request.continuation, provider)
        return request

    def _receiver(self, draft: Draft) -> Receiver:
        if self.invocation.wants_partial and self.output.schema is not None:
            return PartialReceiver(self.invocation, self.conversation, draft, self.output)
        return Receiver(self.invocation, self.conversation, draft)

    def _count_failure(
        self, error: BaseException, request: Request, receiver: Receiver, is_priced: bool
    ) -> None:
        invocation = self.invocation
        model = origin(request.model)
        if isinstance(error, ProviderError):
            error.partial = error.partial or receiver.has_delivered
        was_refused = isinstance(error, CompositionError) or not getattr(error, "was_sent", True)
        # One that parks is made again on resuming, and would then be counted twice.
        if was_refused or invocation.is_backing_out:
            invocation.take_back_request(model)
        else:
            invocation.spend(model, _measured(receiver.usage, is_priced))
            # A provider bills nothing for a request that it turned down.
            was_turned_down = isinstance(error, ProviderError) and error.status is not None
            if receiver.has_delivered or not was_turned_down:
                self._charge_estimate(request, receiver.usage, receiver.tokens)
        invocation.end_grant()

    def _charge_estimate(self, request: Request, counted: Usage | None, written: int) -> None:
        """Charge the budgets for what the provider has not counted, or they would be no limit."""
        invocation = self.invocation
        if not any(meter.unit in ("tokens", "cost") for meter in invocation.meters):
            return
        counted = counted or Usage()
        guess = Usage(
            input_tokens=0 if counted.input_tokens else tokens_asked(request),
            output_tokens=max(written - counted.output_tokens, 0),
        )
        costs = [layer.price(request.model, guess) for layer in invocation.layers("price")]
        cost = max(filter(None, costs), default=Decimal())
        budgets.charge_estimate(invocation.meters, guess.input_tokens + guess.output_tokens, cost)

    def _reject(self, sent: Request, reply: Reply) -> ProviderError:
        message = _bare(reply.message)
        parts = message.parts
        draft = Draft(sent.continuation, sent.model.provider, message=message if parts else None)
        self.conversation.set_draft(draft)
        error: ProviderError
        if reply.stop == "refusal":
            draft.unfinished = "This call was not run, because the reply was stopped by a filter."
            # Its words may hold a terminal's escape codes.
            reason = "".join(c if c.isprintable() else " " for c in message.text)
            error = Refusal(f"The model refused: {reason or 'it gave no reason'}")
        else:
            error = IncompleteResponse(
                "The reply was cut off by the token limit. "
                "Raise Settings(max_tokens=), or ask for a shorter answer."
            )
        error.partial = bool(parts)
        return error


def _bare(message: AssistantMessage, malformed: str | None = None) -> AssistantMessage:
    """Of a reply that was stopped. Its native state may be cut short too, and would be refused."""
    parts = [
        Text(part.text)
        if isinstance(part, Text)
        else ToolCall(part.name, part.arguments, part.id, malformed=malformed or part.malformed)
        for part in message.parts
        if isinstance(part, Text | ToolCall)
    ]
    return AssistantMessage(parts, citations=message.citations)


def _check_no_cost_budget(invocation: Invocation) -> None:
    for meter in invocation.meters:
        if meter.unit == "cost":
            raise CompositionError(
                f"{meter.owner!r} has a Budget(cost=), but nothing prices its requests. "
                "Add middleware=[Prices()], from trio_agents.middleware."
            )


def _measured(usage: Usage | None, is_priced: bool) -> dict[str, Any]:
    """The fields of `Usage` that a request adds to when it has ended."""
    fields: dict[str, Any] = {"unmeasured_requests": 1}
    if usage is not None:
        fields = {name: getattr(usage, name) for name in _COUNTS}
    if not is_priced:
        return fields
    if usage is None or usage.cost is None:
        return {**fields, "unpriced_requests": 1}
    return {**fields, "cost": usage.cost, "unpriced_requests": usage.unpriced_requests}


def with_call_ids(reply: Reply) -> Reply:
    """``reply``, with each of its calls under an id that the others do not have."""
    ids = [call.id for call in reply.message.tool_calls]
    if all(ids) and len(set(ids)) == len(ids):
        return reply
    parts = list(reply.message.parts)
    taken = {""}
    for at, part in enumerate(parts):
        if isinstance(part, ToolCall):
            if part.id in taken:
                parts[at] = attrs.evolve(part, id=new_call_id())
            taken.add(part.id)
    return attrs.evolve(reply, message=attrs.evolve(reply.message, parts=parts))


# Turning what a model streams into events, and into the draft of its reply.


class Receiver:
    """For one attempt at a request. ``emit`` runs for every token."""

    def __init__(self, invocation: Invocation, conversation: Conversation, draft: Draft) -> None:
        self.usage: Usage | None = None
        self.has_delivered = False
        self._invocation = invocation
        self._conversation = conversation
        self._draft = draft
        self._text = draft.text
        self._other_characters = 0

    @property
    def tokens(self) -> int:
        """About how many have arrived."""
        return (sum(map(len, self._text)) + self._other_characters) // CHARACTERS_PER_TOKEN

    async def emit(self, delta: Delta) -> None:
        invocation = self._invocation
        if isinstance(delta, TextDelta):
            if not delta.text:
                return
            self.has_delivered = True
            self._text.append(delta.text)
            # `Invocation.send`, without the cost of another coroutine.
            channel = invocation.channel
            if channel is not None:
                token = events.Token(invocation.stage.name, invocation.path, delta.text)
                if channel.put(token):
                    await channel.wait_for_room()
        elif isinstance(delta, Usage):
            self.usage = delta
        elif isinstance(delta, ReasoningDelta):
            if delta.text:
                self.has_delivered = True
                self._other_characters += len(delta.text)
                await invocation.send(events.Reasoning, delta.text)
        elif isinstance(delta, CallDelta):
            self.has_delivered = True
            self._other_characters += len(delta.fragment)
            await invocation.send(events.ToolCallDelta, delta.call_id, delta.name, delta.fragment)
        elif isinstance(delta, EventDelta):
            self.has_delivered = True
            await invocation.send(delta.kind, *delta.fields, **delta.named)
        else:  # into the journal at once, so that a retry or a resumed run finds that session
            draft = self._draft
            draft.sent = attrs.evolve(draft.sent, provider=draft.provider, native=delta.native)
            self._conversation.change(continuation=draft.sent)
            await invocation.run.checkpoint()

    async def finish(self) -> None:
        """The whole reply has come."""


class PartialReceiver(Receiver):
    """One that also sends `Partial` events. A session that did not ask for them pays nothing."""

    def __init__(
        self, invocation: Invocation, conversation: Conversation, draft: Draft, output: Output
    ) -> None:
        super().__init__(invocation, conversation, draft)
        self._reader = PartialReader(is_wrapped=output.is_wrapped)

    async def emit(self, delta: Delta) -> None:
        await super().emit(delta)
        if isinstance(delta, TextDelta):
            await self._show(self._reader.feed(delta.text))

    async def finish(self) -> None:
        await self._show(self._reader.flush())

    async def _show(self, values: list[object]) -> None:
        for value in values:
            await self._invocation.send(events.Partial, value)
