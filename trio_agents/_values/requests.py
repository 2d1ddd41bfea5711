"""What passes between an agent and a model."""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, ClassVar, Literal, Protocol, TypeAlias, get_args

import attrs

from trio_agents._values.checks import whole_number
from trio_agents._values.continuation import Continuation
from trio_agents._values.errors import CompositionError, IncompleteResponse, ProviderError
from trio_agents._values.messages import AssistantMessage, Message, ToolMessage
from trio_agents._values.usage import Usage

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Hosted: TypeAlias = Literal["web_search", "web_fetch", "code_execution"]
Stop: TypeAlias = Literal["end", "tool_calls", "pause", "length", "refusal"]

MAX_RETRY_AFTER = 60.0
_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 8.0


def _hosted(names: Iterable[Hosted]) -> tuple[Hosted, ...]:
    known = get_args(Hosted)
    if isinstance(names, Iterable) and not isinstance(names, str):
        names = list(names)
        if all(name in known for name in names):
            # In one order, so that a set of names makes the same request in every process.
            return tuple([name for name in known if name in names])
    raise CompositionError(
        f"Settings(hosted=) takes a list of names from {', '.join(known)}; got {names!r:.80}. "
        'A provider\'s other tools go in Settings(extra={"tools": [...]}).'
    )


@attrs.frozen(kw_only=True)
class Settings:
    """How a model should answer. ``None`` leaves the choice to the provider.

    A setting that a protocol cannot honour is a `CompositionError`, before anything is sent.
    """

    max_tokens: int | None = None
    """The most output tokens in one reply."""
    temperature: float | None = None
    effort: Effort | int | None = None
    """How hard a reasoning model thinks: a level, or the most tokens to spend on it."""
    cache: bool = False
    """Ask for prompt caching where the provider needs to be asked."""
    tool_choice: str | None = None
    """``"auto"``, ``"none"``, ``"required"`` or a tool's name.

    A forced call holds until the model has made one, or the agent could never answer.
    """
    extra: Mapping[str, Any] = attrs.field(factory=dict, hash=False, repr=False)
    """Goes into the request body as it is."""
    hosted: tuple[Hosted, ...] = attrs.field(default=(), converter=_hosted)
    """The provider's own tools to turn on: ``"web_search"``, ``"web_fetch"``, ``"code_execution"``.

    The provider runs them within one request, so they need no approval and make no tool events.
    """

    def __attrs_post_init__(self) -> None:
        if self.max_tokens is not None:
            whole_number("Settings(max_tokens=)", self.max_tokens, least=1)
        if isinstance(self.effort, int):
            whole_number("Settings(effort=)", self.effort, least=1)
        elif self.effort is not None and self.effort not in get_args(Effort):
            raise CompositionError(
                f"Settings(effort=) must be one of {', '.join(get_args(Effort))}, or a number of "
                f"tokens; got {self.effort!r}."
            )


@attrs.frozen
class ToolSpec:
    """A tool as the model sees it. ``parameters`` is the JSON Schema of an object."""

    name: str
    description: str
    parameters: Mapping[str, Any] = attrs.field(hash=False)


@attrs.frozen(repr=False)
class SearchSpec(ToolSpec):
    """A tool that finds others. A model that cannot defer tools treats it like any other.

    Those that it has found are in `Request.tools` as well, and only they may be called.
    """

    FOUND: ClassVar[str] = "These tools are now loaded:"
    """The first line of a result, whose other lines are names."""

    deferred: tuple[ToolSpec, ...] = attrs.field(repr=False)
    """All that it can find."""

    def found_in(self, messages: Iterable[Message]) -> dict[str, list[str]]:
        """The names that each of its results gives, by the id of the call."""
        found: dict[str, list[str]] = {}
        for message in messages:
            for result in message.results if isinstance(message, ToolMessage) else ():
                if result.name == self.name and result.text.startswith(self.FOUND):
                    found.setdefault(result.call_id, []).extend(result.text.split("\n")[1:])
        return found


@attrs.frozen
class Request:
    """One request to a model. Change it with `attrs.evolve`.

    Its output's schema is adapted to the server, and a constraint that cannot be enforced moves
    into the field's description. At OpenAI it is strict unless it has a ``dict``, a tuple or
    ``Any``, or is a tool's with optional arguments. It goes in the instructions at DeepSeek (with
    JSON mode), at Groq, for Claude at Bedrock, and where Anthropic cannot take it: recursion, or
    over 16 unions or 24 optional fields. So it does beside tools, which could otherwise never be
    called, except at OpenAI, for Claude and for Gemini from 3. If a server refuses a schema, the
    model object remembers that, and the second try counts as the same request. Half of a surrogate
    pair is sent as ``U+FFFD``.
    """

    model: Model
    instructions: str
    continuation: Continuation
    """The whole conversation, the newest message included."""
    tools: tuple[ToolSpec, ...] = ()
    output: Mapping[str, Any] | None = attrs.field(default=None, hash=False)
    """The JSON Schema of an object that the answer must be, or ``None`` for text."""
    settings: Settings = Settings()
    # Shared sources edit the encoded body, to mark where the provider's cache should end.
    rewrite: Callable[[dict[str, Any]], dict[str, Any]] | None = attrs.field(
        default=None, kw_only=True, eq=False, repr=False
    )


@attrs.frozen
class Reply:
    """A model's whole reply."""

    message: AssistantMessage
    stop: Stop = "end"
    """Why it ended. ``"pause"`` asks for another request with no new input.

    An agent raises `IncompleteResponse` for ``"length"``, and `Refusal` for ``"refusal"``. But if
    the limit cuts a reply that has tool calls, none of them runs, and the model is told so.
    """
    usage: Usage | None = None
    """The token counts, or ``None`` if the provider gave none. The agent counts the request."""
    model: str | None = attrs.field(default=None, kw_only=True)
    """The model that answered, as the provider names it. It may differ from the one asked for."""
    id: str | None = attrs.field(default=None, kw_only=True)
    """The provider's id for the response."""
    # What else decides the price, under the names that genai-prices has for it.
    billed: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True, eq=False, repr=False)


class CaughtCall(IncompleteResponse):
    """The model made a bad tool call, and its provider sent an error in place of the reply.

    The fault is the model's, so an agent takes `reply`, tells the model, and goes on.
    """

    attempt: str = ""
    """What the model wrote, as far as the provider says."""
    reply: Reply | None = None
    """The reply with that call, marked as malformed, or ``None`` if no tool was on offer."""


# One of these is made for each token, so they skip the cost of being frozen.
@attrs.define
class TextDelta:
    """The next piece of the answer."""

    text: str


@attrs.define
class ReasoningDelta:
    """The next piece of the reasoning."""

    text: str


@attrs.define
class CallDelta:
    """The next piece of a tool call's arguments, as JSON text."""

    call_id: str
    name: str
    fragment: str


@attrs.frozen
class SessionDelta:
    """From a model that keeps the conversation itself: the `Continuation.native` that finds it."""

    native: dict[str, Any]


@attrs.frozen
class EventDelta:
    """From a model that runs tools itself: an event for the reader, by its class and fields."""

    kind: Callable[..., Any]
    fields: tuple[object, ...]
    named: Mapping[str, object] = attrs.field(factory=dict, hash=False)


Delta: TypeAlias = TextDelta | ReasoningDelta | CallDelta | Usage | SessionDelta | EventDelta
Emit: TypeAlias = Callable[[Delta], Awaitable[None]]
Respond: TypeAlias = Callable[[Request, Emit], Awaitable[Reply]]
Through: TypeAlias = Callable[[Respond], Respond]


class Model(Protocol):
    """Anything that can answer a `Request`.

    An agent retries a retryable `ProviderError` as often as the model's ``retries`` attribute
    says, if it has one, and waits for at most its ``max_retry_after`` seconds (60 by default).
    """

    @property
    def provider(self) -> str:
        """The stamp on its continuations."""

    @property
    def name(self) -> str:
        """The model's name at that provider."""

    async def respond(self, request: Request, emit: Emit) -> Reply:
        """Make one attempt: await ``emit`` with each piece as it comes, and return the whole.

        A `Usage` given to ``emit`` is the total so far, and counts if the request is then cut
        short. When this returns, raises or is cancelled, nothing of the request may be left.
        """


def ask_model(request: Request, emit: Emit) -> Awaitable[Reply]:
    return request.model.respond(request, emit)


def retry_delay(error: ProviderError, model: Model, retries: int) -> float | None:
    """How long to wait after that many retries, or ``None`` if there is to be no other attempt."""
    if not error.retryable or error.partial or retries >= getattr(model, "retries", 0):
        return None
    if error.retry_after is None:
        backoff = min(_FIRST_BACKOFF * 2.0 ** min(retries, 9), _LONGEST_BACKOFF)
        return backoff * random.uniform(0.5, 1)
    if error.retry_after > getattr(model, "max_retry_after", MAX_RETRY_AFTER):
        return None
    return max(error.retry_after, 0)


def origin(model: Model) -> str:
    """What `AssistantMessage.origin` and `Usage.by_model` call ``model``."""
    return f"{model.provider}:{model.name}"


@attrs.frozen(kw_only=True)
class Job:
    """A batch job whose replies a run has yet to collect. It holds no key."""

    id: str
    """Our own name for the job. It is chosen first, so it can find a job whose creation was cut."""
    provider: str
    """The `Model.provider` of the model that answers."""
    model: str
    """That model's name."""
    requests: int
    """How many requests it holds."""
    remote_id: str | None = None
    """The provider's name for the job, or ``None`` until the provider has confirmed it."""
    files: tuple[str, ...] = ()
    """The provider's names for the uploads that it reads, which are deleted with it."""
    caches: tuple[str, ...] = ()
    """The same for caches."""
