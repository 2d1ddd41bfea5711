"""Hooks around stages, requests and tools."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextvars import ContextVar
from decimal import Decimal
from typing import Any, Literal, TypeAlias

from trio_agents._format.events import RequestStarted, ToolStarted
from trio_agents._run.context import Context
from trio_agents._values import checks
from trio_agents._values.callbacks import call
from trio_agents._values.messages import ToolCall, UserMessage
from trio_agents._values.requests import Emit, Model, Reply, Request, Respond, Through
from trio_agents._values.usage import Usage

HookName: TypeAlias = Literal[
    "stage", "message", "request", "respond", "route", "tool", "before_effect", "replayed", "price"
]
Step: TypeAlias = Callable[[Any], Awaitable[Any]]
Route: TypeAlias = Callable[[Context, Request, Emit, Through], Awaitable[Reply]]

# The middleware whose own code is running. Stages that it calls do not pass through it again.
CALLER: ContextVar[Middleware | None] = ContextVar("middleware", default=None)
ENCLOSING: ContextVar[tuple[Middleware, ...]] = ContextVar("enclosing middleware", default=())


class Middleware:
    """Subclass this, override any of the hooks, and give an instance to an agent or to a run.

    A hook may change what it hands to ``proceed``, change the result, raise, or answer without
    proceeding. The first in a list is the outermost, and a run's go around an agent's own. A stage
    that a hook calls joins the run, but skips that middleware.
    """

    async def stage(
        self, ctx: Context, input: object, proceed: Callable[[object], Awaitable[object]]
    ) -> object:
        """Around each invocation of a stage, combinators included.

        Proceeding again after a failure, with the same input, goes on as ``retry`` would. In any
        other case it is a new invocation.
        """
        return await proceed(input)

    async def message(
        self,
        ctx: Context,
        message: UserMessage,
        proceed: Callable[[UserMessage], Awaitable[UserMessage]],
    ) -> UserMessage:
        """Around each user message, sent ones too. What it returns enters the conversation.

        Each string in an answer to `Context.ask` comes as a message too.
        """
        return await proceed(message)

    async def request(
        self, ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        """Around each attempt at a model request.

        A model or a continuation that is swapped in, and answers, holds until the agent finishes.

        A snapshot holds no model, so a resumed agent starts with its own again, and a portable copy
        of the conversation.
        """
        return await proceed(request)

    async def respond(self, ctx: Context, request: Request, emit: Emit, proceed: Respond) -> Reply:
        """Directly around the model, once the request has been announced and counted.

        It may wrap ``emit``, and so see each piece before any reader or store does. What it changes
        in the request does not enter the conversation. If it parks, or raises an `AgentError` whose
        ``was_sent`` is false, the request goes back to the budget.
        """
        return await proceed(request, emit)

    def route(self, route: Route | None) -> Route | None:
        """How requests reach their model, given the route that the middleware before has chosen.

        The last choice is awaited as ``route(ctx, request, emit, through)``. ``through(send)`` puts
        every ``respond`` hook around ``send``, so a route acts both outside and inside them all.
        """
        return route

    async def tool(
        self, ctx: Context, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[object]]
    ) -> object:
        """Around each tool call, its validation and its approval.

        What goes back to the model as an error passes through here as a `ToolError`.
        """
        return await proceed(call)

    async def before_effect(self, ctx: Context, event: RequestStarted | ToolStarted) -> None:
        """The last thing before a request or a tool starts. If this raises, the whole run ends."""

    async def replayed(self, key: str) -> None:
        """Before the invocation with this idempotency key is answered from the journal."""

    def price(self, model: Model, usage: Usage) -> Decimal | None:
        """What ``usage`` would cost at ``model``. Budgets ask this about estimates.

        Only if some middleware overrides this is a cost counted at all. Its ``respond`` must then
        put one in each usage.
        """
        return None

    def describe(self) -> object:
        """What `Stage.describe` says of it. It must hold no secret."""
        return type(self).__name__

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """A block in which this goes around every stage that is called, inside all others."""
        ENCLOSING.set((*ENCLOSING.get(), self))
        try:
            yield
        finally:  # other blocks may have come and gone meanwhile, in any order
            layers = ENCLOSING.get()
            at = max((at for at, layer in enumerate(layers) if layer is self), default=len(layers))
            ENCLOSING.set((*layers[:at], *layers[at + 1 :]))


def checked(middleware: Middleware | Iterable[Middleware]) -> tuple[Middleware, ...]:
    if not isinstance(middleware, Iterable):
        middleware = [middleware]
    layers = tuple(middleware)
    for layer in layers:
        checks.instance("middleware=", layer, Middleware, "instances of Middleware")
    return layers


def overriding(middleware: Iterable[Middleware], hook: HookName) -> list[Middleware]:
    default = getattr(Middleware, hook)
    return [layer for layer in middleware if getattr(type(layer), hook) is not default]


def wrap(layers: list[Middleware], hook: HookName, ctx: Context, step: Step) -> Step:
    for layer in reversed(layers):
        proceed = functools.partial(on_behalf_of, None, step)
        step = functools.partial(on_behalf_of, layer, _bind(getattr(layer, hook), ctx, proceed))
    return step


def wrap_respond(layers: list[Middleware], ctx: Context, respond: Respond) -> Respond:
    for layer in reversed(layers):
        respond = functools.partial(_respond_through, layer, ctx, respond)
    return respond


async def _respond_through(
    layer: Middleware, ctx: Context, inner: Respond, request: Request, emit: Emit
) -> Reply:
    def proceed(request: Request, given: Emit) -> Awaitable[Reply]:
        if given is not emit:  # the model calls it, but it is the layer's own code
            given = functools.partial(on_behalf_of, layer, given)
        return on_behalf_of(None, inner, request, given)

    reply: Reply = await on_behalf_of(layer, call, layer.respond, ctx, request, emit, proceed)
    return reply


def _bind(method: Callable[..., Awaitable[Any]], ctx: Context, proceed: Step) -> Step:
    return lambda argument: call(method, ctx, argument, proceed)


async def on_behalf_of(
    layer: Middleware | None, function: Callable[..., Awaitable[Any]], *arguments: object
) -> Any:
    token = CALLER.set(layer)
    try:
        return await function(*arguments)
    finally:
        CALLER.reset(token)
