"""`Compaction`: keeping a conversation within a model's context.

Any change to what was sent before costs the provider's cache from there on, and the model's signed
thinking with it. So a result is cut before it is first sent, and the rest of the history is changed
seldom, and then by much.
"""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any, TypeGuard

import attrs
import trio

from trio_agents import Agent, Context, ContextOverflow, Middleware, Reply, Request, Stage, ToolCall
from trio_agents._values.checks import whole_number
from trio_agents._values.continuation import check_provider
from trio_agents._values.errors import CommandError, OutputError, ProviderError
from trio_agents._values.wording import (
    CHARACTERS_PER_TOKEN,
    SUMMARY,
    is_the_users,
    tokens_in,
    transcribe,
)
from trio_agents.messages import AssistantMessage, Message, SystemMessage, ToolMessage, UserMessage
from trio_agents.middleware._results import READ_RESULT, SHORTEST, Archive
from trio_agents.models import Model

_LOG = logging.getLogger("trio_agents")
# A tool's `Context` has notes of its own, so this is how a call finds those of its agent.
_ARCHIVE: ContextVar[Archive | None] = ContextVar("archive", default=None)
_FAILED_SUMMARY = (ProviderError, OutputError, CommandError, trio.TooSlowError)
_SHORTEST_TO_SPLIT = 2000
_MOST_FETCHED = 8  # a few calls, their results, and what was sent meanwhile
_INSTRUCTIONS = (
    "You are given the earlier part of a conversation. Summarise it for the assistant, who must go "
    "on without it. Keep the user's aims, decisions, names, figures and what the tools found."
)


class Compaction(Middleware):
    """Keep a history within ``max_tokens``, and shorten one that the model finds too long.

    A result over a quarter of the limit is cut before it is first sent. Past the limit, old results
    are cleared. An agent that has tools gets ``read_result``, which reads a cut result for as long
    as it is in the history, and a cleared one until the agent finishes. If clearing is not enough,
    the oldest messages go, until about half is left.

    Calls stay with their results. System messages, the run's input and every message that was sent
    during it are kept. The shorter history is what the agent's continuation then holds.

    The results of one turn share half of the limit. The latest 1,000 cleared results are kept, up
    to 64 million characters, across a pause or a crash. Earlier messages that got no answer are
    kept too, in up to half of the room.

    :param max_tokens: The history's limit, estimated at four characters a token. With ``None``,
        it is shortened only on `ContextOverflow`.
    :param summary: A model, or a stage from text to text, that summarises the messages that go.
        If it fails, their start and their end stand in for the summary.
    """

    def __init__(
        self, max_tokens: int | None = None, *, summary: Stage[str, str] | Model | str | None = None
    ) -> None:
        if max_tokens is not None:
            whole_number("Compaction(max_tokens)", max_tokens, least=1)
        if summary is not None and not isinstance(summary, Stage):
            summary = Agent("summary", model=summary, instructions=_INSTRUCTIONS)
        self._max_tokens = max_tokens
        self._summary = summary

    async def stage(
        self, ctx: Context, input: object, proceed: Callable[[object], Awaitable[object]]
    ) -> object:
        token = _ARCHIVE.set(Archive(ctx) if has_history(ctx.stage) else None)
        try:
            return await proceed(input)
        finally:
            _ARCHIVE.reset(token)

    async def tool(
        self, ctx: Context, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[object]]
    ) -> object:
        archive = _ARCHIVE.get()
        if archive is None or call.name != archive.tool_name:
            return await proceed(call)
        arguments = READ_RESULT.by_name(READ_RESULT.convert(call.arguments))
        return archive.read(self._max_tokens and _share(self._max_tokens, 4), **arguments)

    async def request(
        self, ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        if not has_history(ctx.stage):
            return await proceed(request)
        archive = Archive(ctx, bool(request.tools))
        request = _offering(archive, request)
        limit = self._max_tokens
        if limit is not None:
            request = _fitted(archive, request, limit)
            if _size(request) > limit:
                request = await self._shorten(ctx, archive, request, limit)
        while True:
            try:
                return await proceed(request)
            except ContextOverflow as error:
                if error.partial:
                    raise
                size = _size(request)
                request = _fitted(archive, request, size)
                if _size(request) > size * 3 // 4:
                    request = await self._shorten(ctx, archive, request, None)
                if _size(request) >= size:
                    raise

    async def _shorten(
        self, ctx: Context, archive: Archive, request: Request, limit: int | None
    ) -> Request:
        """Keep what must be kept, and clear or drop enough of the rest for many turns."""
        whole = request.continuation.messages
        fixed = _fixed(ctx, whole, limit or _size(request))
        needed = sum(tokens_in(whole[at]) for at in fixed)
        rest = _size(request) - needed
        # However much must be kept, the rest gets some room. Or each turn would be shortened.
        room = rest if limit is None else max(limit - needed, limit // 2)
        if rest < room:
            return request
        messages = _cleared(archive, whole, room // 4)
        request = _with(request, messages)
        if _size(request) - needed <= room * 2 // 3:
            return request
        target = room // 2
        cut = _cut(messages, fixed, target)
        cut, opener = _at_a_turn(messages, cut, fixed, target)
        kept = [messages[at] for at in sorted({*fixed, *opener}) if at < cut]
        if len(kept) == cut:
            return request
        system = [m for m in kept if isinstance(m, SystemMessage)]
        task = [m for m in kept if isinstance(m, UserMessage)]
        summary = []
        if self._summary is not None:
            check_provider(request.continuation, request.model.provider)  # before any of it leaves
            text = "\n".join(map(transcribe, whole[:cut]))
            try:
                text = await _summarise(self._summary, text)
            except _FAILED_SUMMARY as error:
                _LOG.warning("The summary for %r failed: %s", ctx.stage.name, error)
            summary = [UserMessage([archive.excerpt(text, _share(room, 4), SUMMARY)])]
        return _with(request, [*system, *summary, *task, *messages[cut:]])


def has_history(stage: object) -> TypeGuard[Agent[Any, Any]]:
    """A coding CLI and a remote agent keep their own."""
    return isinstance(stage, Agent) and getattr(stage.model, "takes_tools", True)


def _offering(archive: Archive, request: Request) -> Request:
    """Add ``read_result``. It is there from the start, since tools are the head of the prefix."""
    if not request.tools:
        return request
    while True:
        ours = attrs.evolve(READ_RESULT.spec, name=archive.tool_name)
        if ours in request.tools:  # from another `Compaction`
            return request
        if all(tool.name != ours.name for tool in request.tools):
            return attrs.evolve(request, tools=(*request.tools, ours))
        archive.avoid_name()


def _share(tokens: int, parts: int) -> int:
    """One of that many parts of ``tokens``, in characters."""
    return max(tokens * CHARACTERS_PER_TOKEN // parts, SHORTEST)


def _fitted(archive: Archive, request: Request, limit: int) -> Request:
    """Cut each result that the model has yet to see to a quarter of ``limit``, and all to half."""
    messages = request.continuation.messages
    at = _last_reply(messages)
    unseen = archive.fitted(messages[at:], _share(limit, 4), _share(limit, 2))
    return _with(request, [*messages[:at], *unseen])


def _cleared(archive: Archive, messages: Sequence[Message], spare: int) -> list[Message]:
    """Clear all results but the newest ``spare`` tokens, and those the model has yet to see."""
    cleared = list(messages)
    spare -= sum(tokens_in(m) for m in messages if isinstance(m, ToolMessage))
    for at, message in enumerate(messages[: _last_reply(messages)]):
        if spare < 0 and isinstance(message, ToolMessage):
            spare += tokens_in(message)
            cleared[at] = ToolMessage(map(archive.cleared, message.results))
    return cleared


def _with(request: Request, messages: Sequence[Message]) -> Request:
    if tuple(messages) == request.continuation.messages:
        return request
    return attrs.evolve(request, continuation=request.continuation.with_messages(messages))


def _fixed(ctx: Context, messages: Sequence[Message], limit: int) -> set[int]:
    """The indexes of the messages that must be kept."""
    system = [at for at, message in enumerate(messages) if isinstance(message, SystemMessage)]
    users = [at for at, message in enumerate(messages) if is_the_users(message)]
    # This run's messages are always kept, so they are always the latest.
    fixed = {*system, *users[-ctx.inputs :]}
    # It may be going on with a run that ended before it had answered. There may be any number of
    # those, and one may have ended because its message was too long, so they get half of the room.
    room = (limit - sum(tokens_in(messages[at]) for at in fixed)) // 2
    answered = max((at for at in users if at and _is_answer(messages[at - 1])), default=0)
    for at in reversed(users[: -ctx.inputs]):
        if at >= answered and tokens_in(messages[at]) <= room:
            room -= tokens_in(messages[at])
            fixed.add(at)
    return fixed


def _is_answer(message: Message) -> bool:
    return isinstance(message, AssistantMessage) and not message.tool_calls


def _cut(messages: Sequence[Message], fixed: Collection[int], target: int) -> int:
    """Where the longest tail starts that fits ``target``, or else the shortest that there is."""
    cut, size = None, 0
    for at in reversed(range(len(messages))):
        size += 0 if at in fixed else tokens_in(messages[at])
        if size > target and cut is not None and _has_latest_results(messages, cut):
            break
        if not isinstance(messages[at], ToolMessage):
            cut = at
    return cut or 0


def _at_a_turn(
    messages: Sequence[Message], cut: int, fixed: Collection[int], target: int
) -> tuple[int, list[int]]:
    """Providers want a conversation to start with the user, which an earlier run's tail does not.

    So the rest of that turn goes too or, if that would lose more, the message that opened it stays.
    """
    task = min((at for at in fixed if isinstance(messages[at], UserMessage)), default=0)
    turns = [at for at in range(task + 1) if is_the_users(messages[at])]
    later = next((at for at in turns if at >= cut), cut)
    opener = [at for at in turns if at < cut][-1:]
    is_much = sum(map(tokens_in, messages[cut:later])) > target // 2
    if is_much and opener and tokens_in(messages[opener[0]]) <= target // 2:
        return cut, opener
    return later, []


def _has_latest_results(messages: Sequence[Message], cut: int) -> bool:
    """Whether the tail holds the results that the model has yet to see, if there are any."""
    return not any(isinstance(m, ToolMessage) for m in messages[_last_reply(messages) : cut])


def _last_reply(messages: Sequence[Message]) -> int:
    """Where the model last spoke. The agent fetches notices and helpers' results in its name.

    Only their names tell those calls from the model's own, so only the latest are taken for such.
    """
    for at in reversed(range(len(messages))):
        match messages[at]:
            case AssistantMessage(
                parts=[ToolCall(name="notice" | "wait_for_task"), *_], origin=None
            ) if at >= len(messages) - _MOST_FETCHED:
                pass
            case AssistantMessage():
                return at
    return 0


async def _summarise(summary: Stage[str, str], text: str) -> str:
    try:
        return await summary(text)
    except ContextOverflow:
        if len(text) < _SHORTEST_TO_SPLIT:
            raise
    halves = text[: len(text) // 2], text[len(text) // 2 :]
    return "\n".join([await _summarise(summary, half) for half in halves])


def _size(request: Request) -> int:
    return sum(map(tokens_in, request.continuation.messages))
