"""`Guard`: a check of what users say, and of what models say, before anyone else sees it."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import TypeAlias

import attrs

from trio_agents import CompositionError, Context, Middleware, Reply, Request
from trio_agents._format.values import digest
from trio_agents._values.callbacks import call, check_callable
from trio_agents._values.requests import CaughtCall, Delta, Emit, ReasoningDelta, Respond, TextDelta
from trio_agents.messages import AssistantMessage, File, Text, Thinking, UserMessage

Check: TypeAlias = Callable[[str], str | Awaitable[str | None] | None]

# The last character of a piece: a line's end, or the space after a sentence's.
_END = re.compile(r"[\n\u3002\uff01\uff1f]|(?<=[.!?])\s")

# How many output guards are around this one. It tells their notes apart in any process.
_DEPTH: ContextVar[int] = ContextVar("guards", default=0)


class Guard(Middleware):
    """Checks text on its way into a conversation, and on its way out of a model.

    Each check is a function of text, sync or async. It returns ``None`` to pass the text, or other
    text to take its place, or raises `Blocked`. A stage that it calls spends from the run's
    budget, but is not guarded, and gives no events.

    If the flow gives its input only to agents, snapshots and the store hold it as it was passed by
    the ``input`` check.

    :param input: Sees each user message, sent ones too, and each text file in one. A message that
        it blocks never enters the conversation. It also sees each string in an answer to
        `Context.ask`. If it blocks one, the run ends, and the question can be answered again.
    :param output: Sees the model's text and reasoning a sentence or a line at a time, and a typed
        answer whole, before any reader or store does. What it had passed before it blocked stays.
    """

    def __init__(self, *, input: Check | None = None, output: Check | None = None) -> None:
        if input is None and output is None:
            raise CompositionError("Guard() checks nothing. Give input= or output=.")
        for name, check in ("input", input), ("output", output):
            if check is not None:
                check_callable(f"Guard({name}=)", check, takes=["text"])
        self._input = input
        self._output = output

    async def message(
        self,
        ctx: Context,
        message: UserMessage,
        proceed: Callable[[UserMessage], Awaitable[UserMessage]],
    ) -> UserMessage:
        if self._input is None:
            return await proceed(message)
        parts = list(message.parts)
        text = await _verdict(self._input, message.text)
        if text != message.text:
            parts = [Text(text), *(part for part in parts if isinstance(part, File))]
        for at, part in enumerate(parts):
            if isinstance(part, File) and part.text is not None:
                text = await _verdict(self._input, part.text)
                if text != part.text:
                    parts[at] = File.from_bytes(
                        text.encode(), media_type="text/plain", name=part.name
                    )
        return await proceed(UserMessage(parts))

    async def respond(self, ctx: Context, request: Request, emit: Emit, proceed: Respond) -> Reply:
        if self._output is None:
            return await proceed(request, emit)
        screen = _Screen(ctx, self._output, emit, is_typed=request.output is not None)
        outside = _DEPTH.set(_DEPTH.get() + 1)
        try:
            reply = await proceed(request, screen.emit)
        except CaughtCall as caught:  # the agent goes on with its reply
            caught.reply = caught.reply and await screen.finish(caught.reply)
            raise
        finally:
            _DEPTH.reset(outside)
        return await screen.finish(reply)


async def _verdict(check: Check, text: str) -> str:
    """What is to stand in the place of ``text``. The space around it is not the check's to lose."""
    core = text.strip()
    with Context.aside():  # a stage that checks is given what nobody else may see yet
        verdict = await call(check, core) if core else None
    if not isinstance(verdict, str | None):
        raise CompositionError(
            f"A Guard's check returned {verdict!r:.80}. Return None to pass the text, or other "
            "text; to refuse it, raise Blocked(reason)."
        )
    return text if verdict is None else text.replace(core, verdict, 1)


class _Sentences:
    """Cuts text into the same pieces however it arrives."""

    def __init__(self, *, is_whole: bool) -> None:
        self._is_whole = is_whole
        self._held: list[str] = []

    def feed(self, text: str) -> Iterator[str]:
        last = self._held[-1][-1:] if self._held else ""
        start = 0
        for match in () if self._is_whole else _END.finditer(last + text, len(last)):
            end = match.end() - len(last)
            self._held.append(text[start:end])
            start = end
            yield self.rest()
        if text[start:]:
            self._held.append(text[start:])

    def rest(self) -> str:
        held, self._held = self._held, []
        return "".join(held)


class _Screen:
    """One reply on its way through an output check."""

    def __init__(self, ctx: Context, check: Check, emit: Emit, *, is_typed: bool) -> None:
        self._ctx = ctx
        self._depth = _DEPTH.get()
        self._check = check
        self._emit = emit
        self._is_typed = is_typed
        self._text = _Sentences(is_whole=is_typed)
        self._reasoning = _Sentences(is_whole=False)
        # The whole reply has the same pieces again, and a check may cost a request.
        self._verdicts: dict[str, str] = {}

    async def emit(self, delta: Delta) -> None:
        if isinstance(delta, ReasoningDelta):
            for piece in self._reasoning.feed(delta.text):
                await self._emit(ReasoningDelta(await self._passed(piece)))
        elif isinstance(delta, TextDelta):
            await self._let_go(self._reasoning, ReasoningDelta)
            for piece in self._text.feed(delta.text):
                await self._emit(TextDelta(await self._passed(piece)))
        else:
            await self._emit(delta)

    async def finish(self, reply: Reply) -> Reply:
        if reply.usage is not None:
            await self._emit(reply.usage)  # it is paid for, even if it is now blocked
        await self._let_go(self._reasoning, ReasoningDelta)
        await self._let_go(self._text, TextDelta)
        message = reply.message
        parts = list(message.parts)
        # A changed part loses its native state, which holds or signs what it said.
        for at, part in enumerate(parts):
            if isinstance(part, Thinking):
                reasoning = await self._whole(part.text, is_whole=False)
                parts[at] = part if reasoning == part.text else Thinking(reasoning)
        text = await self._whole(message.text, is_whole=self._is_typed)
        for piece in self._verdicts:
            self._ctx.note(self._key(piece), None)
        if text == message.text:
            return attrs.evolve(reply, message=attrs.evolve(message, parts=parts))
        first = next(at for at, part in enumerate(parts) if isinstance(part, Text))
        parts = [part for part in parts if not isinstance(part, Text)]
        parts.insert(first, Text(text))
        return attrs.evolve(reply, message=AssistantMessage(parts, message.origin))

    async def _let_go(self, held: _Sentences, kind: Callable[[str], Delta]) -> None:
        if rest := held.rest():
            await self._emit(kind(await self._passed(rest)))

    async def _whole(self, text: str, *, is_whole: bool) -> str:
        sentences = _Sentences(is_whole=is_whole)
        pieces = [*sentences.feed(text), sentences.rest()]
        return "".join([await self._passed(piece) for piece in pieces])

    async def _passed(self, piece: str) -> str:
        if piece not in self._verdicts:
            # A check may pause the run, and what has passed is then not checked again. No text is
            # noted, since a guard further out may yet refuse it.
            key = self._key(piece)
            text = piece if self._ctx.noted(key) else await _verdict(self._check, piece)
            self._ctx.note(key, text == piece or None)
            self._verdicts[piece] = text
        return self._verdicts[piece]

    def _key(self, piece: str) -> str:
        return f"guard {self._depth} {digest(piece)}"
