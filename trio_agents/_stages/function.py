"""Plain functions as stages."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable
from types import EllipsisType
from typing import Any, Protocol, TypedDict, TypeVar, Unpack, overload

import attrs

from trio_agents._convert.docstrings import describe
from trio_agents._run.context import Context
from trio_agents._run.invocation import Invocation, Runnable
from trio_agents._stages.callables import Signature, as_async, read_signature
from trio_agents._stages.stage import Stage, StageNode, node_of
from trio_agents._stages.tool import Tool, callee_of
from trio_agents._values.callbacks import check_callable, name_for
from trio_agents._values.errors import CompositionError

In = TypeVar("In")
Out = TypeVar("Out")


class _StageOptions(TypedDict, total=False):
    name: str
    conversation: Stage[Any, Any] | None


@attrs.frozen(eq=False, repr=False, slots=False, kw_only=True)
class _Function(StageNode):
    function: Callable[..., Awaitable[object]]
    context_name: str | None
    original: Callable[..., object]

    async def perform(self, invocation: Invocation, input: Any) -> object:
        await invocation.pass_gate()
        invocation.work.name = self.name
        if self.context_name is None:
            return await self.function(input)
        return await self.function(input, **{self.context_name: Context(invocation)})

    @property
    def kind(self) -> str:
        return "function"

    @property
    def description(self) -> str:
        return describe(self.original)[0]

    def details(self) -> dict[str, Any]:
        return {"conversation": self.conversation}


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[[In], Awaitable[Out]], /) -> Stage[In, Out]: ...
    @overload
    def __call__(self, function: Callable[[In, Context], Awaitable[Out]], /) -> Stage[In, Out]: ...
    @overload
    def __call__(self, function: Callable[[In], Out], /) -> Stage[In, Out]: ...
    @overload
    def __call__(self, function: Callable[[In, Context], Out], /) -> Stage[In, Out]: ...


@overload
def stage(
    function: Callable[[In], Awaitable[Out]], /, **options: Unpack[_StageOptions]
) -> Stage[In, Out]: ...
@overload
def stage(
    function: Callable[[In, Context], Awaitable[Out]], /, **options: Unpack[_StageOptions]
) -> Stage[In, Out]: ...
@overload
def stage(function: Callable[[In], Out], /, **options: Unpack[_StageOptions]) -> Stage[In, Out]: ...
@overload
def stage(
    function: Callable[[In, Context], Out], /, **options: Unpack[_StageOptions]
) -> Stage[In, Out]: ...
@overload
def stage(**options: Unpack[_StageOptions]) -> _Decorator: ...
def stage(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    conversation: Stage[Any, Any] | EllipsisType | None = ...,
) -> Any:
    """Make a stage of a function of one input, and optionally a `Context` after it.

    Use it as ``@stage``, ``@stage(name=...)`` or ``stage(function)``. A sync function runs in a
    thread, which cancellation waits for. The annotations are the stage's declared types.

    :param conversation: An agent, or a flow that holds a conversation. The function's calls of it,
        or of a changed copy of it, then make one conversation, which is the function's own.
        ``None`` says that it has none on purpose.
    """
    if function is None:
        return functools.partial(stage, name=name, conversation=conversation)
    if isinstance(function, Stage) and conversation is ...:
        return function if name is None else function.named(name)
    if isinstance(function, Tool) and callee_of(function).approval:
        raise CompositionError(
            f"The tool {function.name!r} needs approval, which only an agent's call of it gets. "
            "Give it to an agent, or make the stage of the function itself."
        )
    check_callable("The argument of stage()", function)
    if name is None:
        name = function.name if isinstance(function, Stage) else name_for(function)
    try:
        signature = read_signature(function)
    except ValueError:  # a built-in such as `int`
        signature = Signature([], None, {})
    else:
        _check_parameters(name, function, signature)
    return Stage(
        _Function(
            name,
            conversation=_holder(conversation),
            is_forgetful=conversation is None,
            accepts=signature.hints.get(next((p.name for p in signature.parameters), ""), Any),
            gives=function if isinstance(function, type) else signature.hints.get("return", Any),
            function=as_async(function),
            context_name=signature.context.name if signature.context else None,
            original=function,
        )
    )


def _holder(conversation: Stage[Any, Any] | EllipsisType | None) -> Runnable | None:
    if conversation is None or conversation is ...:
        return None
    if not (isinstance(conversation, Stage) and node_of(conversation).converses):
        raise CompositionError(
            f"stage(conversation=) takes the agent that the function calls, or None; got "
            f"{conversation!r:.80}."
        )
    return node_of(conversation)


def _check_parameters(name: str, function: Callable[..., Any], signature: Signature) -> None:
    try:
        inspect.signature(function).bind(None, **{c.name: None for c in [signature.context] if c})
    except TypeError as error:
        raise CompositionError(
            f"The stage {name!r} must take one input, and optionally `ctx: Context` after it: "
            f"{error}. Pass several values as one object, or bind them with functools.partial."
        ) from None
