"""The loop: ask the model, run the tools that it calls, and go on until it gives a valid answer."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import attrs

from trio_agents._agent.conversation import Conversation
from trio_agents._agent.live_calls import ASKING
from trio_agents._agent.model_call import ModelCaller
from trio_agents._agent.output import Output
from trio_agents._agent.prompt import resolve_instructions
from trio_agents._agent.tool_calls import run_calls
from trio_agents._agent.toolbox import Offer, OpenToolbox, Toolbox
from trio_agents._convert.jsonable import Invalid
from trio_agents._format.events import OutputRejected
from trio_agents._run.context import Context
from trio_agents._run.invocation import Invocation
from trio_agents._values.callbacks import call
from trio_agents._values.continuation import AgentState, check_provider
from trio_agents._values.errors import CompositionError, OutputError, ToolError
from trio_agents._values.messages import AssistantMessage
from trio_agents._values.requests import Model, Request, Settings
from trio_agents._values.wording import ANSWER_AGAIN, CORRECTION

_NO_ANSWER: Any = object()


@attrs.frozen(eq=False, repr=False)
class AgentSpec:
    model: Model
    instructions: str | Callable[..., object]
    settings: Settings
    output: Output
    toolbox: Toolbox
    validate: Callable[[Any], object] | None
    corrections: int
    context_name: str | None = None
    """The parameter of ``instructions`` that takes a `Context`."""
    is_member: bool = False
    """Whether it runs in a team, and so puts its name on the conversation."""
    prepare: Callable[[object], object] = lambda input: input
    """What is sent for an input."""
    read: Callable[[AssistantMessage], object] | None = None
    """In place of ``output``, for a model that must never be asked to answer again."""


async def converse(spec: AgentSpec, invocation: Invocation, input: object) -> object:
    conversation = Conversation(invocation, invocation.stage.name if spec.is_member else None)
    await conversation.begin(spec.prepare(input), spec.model.provider)
    if not invocation.layers("request"):  # a middleware may yet swap the model, or the history
        check_provider(conversation.state.continuation, spec.model.provider)
    instructions = spec.instructions
    if not isinstance(instructions, str):
        input = conversation.passed_input(input)
        instructions = await _make_instructions(spec, instructions, invocation, input)
    caller = ModelCaller(invocation, conversation, spec.output, spec.model)
    slot = conversation.slot
    async with spec.toolbox.opened(invocation) as toolbox:
        turns = _Loop(spec, invocation, conversation, caller, toolbox, instructions)
        if not slot.takes_messages:
            return await turns.take_all()
        while True:
            with slot.until_interrupted(conversation.state):
                return await turns.take_all()
            conversation.cut_turn_short()
            await conversation.hear()


@attrs.define(eq=False, repr=False)
class _Loop:
    _spec: AgentSpec
    _invocation: Invocation
    _conversation: Conversation
    _caller: ModelCaller
    _toolbox: OpenToolbox
    _instructions: str
    _faults: int = 0
    """How many turns in a row have been invalid."""

    async def take_all(self) -> object:
        conversation = self._conversation
        offer = None
        while True:
            is_new = conversation.state.reply is None
            if is_new and not conversation.is_handed_off:
                await conversation.hear()
            self._invocation.record.epoch = conversation.state.turn
            if is_new or offer is None:  # it may resume in the middle of a turn
                offer = await self._toolbox.offer()
            if offer.tasks:
                await offer.tasks.call_for_results(conversation)
            if conversation.has_calls:
                await self._run_calls(offer)
            elif conversation.state.reply is not None:
                if (output := await self._answer()) is not _NO_ANSWER:
                    return output
            elif conversation.is_handed_off:
                return self._last_words()
            else:
                await self._ask(offer)

    async def _run_calls(self, offer: Offer) -> None:
        fault = await run_calls(self._invocation, self._conversation, offer)
        self._conversation.end_turn()
        self._count(fault)
        await self._invocation.run.checkpoint()

    def _last_words(self) -> object:
        """The output of an agent that has handed off: what it said, if its output is text."""
        if self._spec.output.schema is not None:
            return None
        messages = reversed(self._conversation.state.continuation.messages)
        return next((m.text for m in messages if isinstance(m, AssistantMessage)), "")

    async def _ask(self, offer: Offer) -> None:
        conversation = self._conversation
        conversation.pass_on_notices()
        state = conversation.state
        instructions = self._instructions
        if offer.instructions:
            instructions = "\n\n".join([instructions, *offer.instructions]).strip()
        settings = self._spec.settings
        if state.turn and settings.tool_choice not in (None, "auto", "none"):
            settings = attrs.evolve(settings, tool_choice=None)
        schema = self._spec.output.schema
        model = self._caller.model
        request = Request(model, instructions, state.continuation, offer.specs, schema, settings)
        token = ASKING.set((self._invocation, conversation, offer))
        try:
            reply = await self._caller.ask(request, offer.tools)
        finally:
            ASKING.reset(token)
        if reply.stop == "pause" and not conversation.has_calls:
            conversation.end_turn()  # the provider has only paused, and is asked again

    async def _answer(self) -> object:
        conversation = self._conversation
        if not conversation.has_unheard:
            try:
                output = await _checked_answer(self._spec, conversation.state)
            except (Invalid, ToolError) as error:
                conversation.end_turn(f"{CORRECTION}{error}{ANSWER_AGAIN}")
                self._count(str(error))
                if self._invocation.wants_partial:
                    await self._invocation.send(OutputRejected, str(error))
                return _NO_ANSWER
            if not conversation.has_unheard:  # one may have come while it was being checked
                return output
        conversation.end_turn()
        return _NO_ANSWER

    def _count(self, fault: str | None) -> None:
        self._faults = 0 if fault is None else self._faults + 1
        if self._faults > self._spec.corrections:
            raise OutputError(
                f"The model's last {self._faults} replies were all invalid. The last: {fault}\n"
                "Make the instructions or the types simpler, or use a stronger model."
            )


async def _make_instructions(
    spec: AgentSpec, instructions: Callable[..., object], invocation: Invocation, input: object
) -> str:
    if spec.context_name is not None:
        instructions = functools.partial(instructions, **{spec.context_name: Context(invocation)})
    assert invocation.slot is not None
    return await resolve_instructions(
        instructions, input, invocation.slot.before(invocation.record).continuation
    )


async def _checked_answer(spec: AgentSpec, state: AgentState) -> object:
    assert state.reply is not None
    if spec.read is not None:
        return spec.read(state.reply)
    text = state.reply.text
    if spec.output.schema is None:  # a provider that paused has spread it over several replies
        history = reversed(state.continuation.messages)
        for earlier in itertools.takewhile(lambda m: isinstance(m, AssistantMessage), history):
            text = getattr(earlier, "text", "") + text
    output = spec.output.read(text)
    if spec.validate is None:
        return output
    verdict = await call(spec.validate, output)
    if verdict is None or verdict is True or verdict is output:
        return output
    if verdict is False:
        raise ToolError("it did not pass validation.")
    raise CompositionError(
        f"validate= returned {verdict!r:.80}. To accept the answer return None or True; to refuse "
        "it, return False or raise ToolError(reason)."
    )
