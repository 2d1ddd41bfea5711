"""`Agent`: a model, with instructions, tools and a type for its answer."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable
from types import MethodType
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack, cast, overload

import attrs
from typing_extensions import TypeForm, TypeVar

from trio_agents._agent.loop import AgentSpec, converse
from trio_agents._agent.output import Output
from trio_agents._agent.prompt import content, opening
from trio_agents._agent.skills import Skill
from trio_agents._agent.toolbox import Toolbox
from trio_agents._agent.toolsets import ToolSet
from trio_agents._format.snapshot import Snapshot
from trio_agents._graph.node import Occupants, together
from trio_agents._run.context import Context
from trio_agents._run.invocation import Invocation, Runnable
from trio_agents._run.middleware import Middleware, checked
from trio_agents._run.result import AgentResult
from trio_agents._run.session import AgentSession, Producer
from trio_agents._run.start import Options, RunOptions, Start
from trio_agents._stages.callables import read_signature
from trio_agents._stages.combinators import Errors
from trio_agents._stages.stage import Stage, StageNode, node_of, with_node
from trio_agents._values import checks
from trio_agents._values.budget import Budget
from trio_agents._values.callbacks import check_callable
from trio_agents._values.continuation import Continuation, extended
from trio_agents._values.errors import CompositionError
from trio_agents._values.messages import UserMessage
from trio_agents._values.requests import Model, Settings, origin
from trio_agents.models._shared.vendors import resolve

In = TypeVar("In", contravariant=True, default=Any)
Out = TypeVar("Out", covariant=True, default=str)

Instructions: TypeAlias = (
    str | Callable[[In], str | Awaitable[str]] | Callable[[In, Context], str | Awaitable[str]]
)

_ANY: Any = Any


@attrs.frozen(eq=False, repr=False, slots=False, kw_only=True)
class AgentNode(StageNode):
    spec: AgentSpec
    purpose: str

    def perform(self, invocation: Invocation, input: Any) -> Any:
        return converse(self.spec, invocation, input)

    def replaced_by(self, other: Any) -> Runnable:
        if isinstance(other, Stage):
            return super().replaced_by(other)
        return self.changed(model=other)

    def changed(self, **changes: Any) -> Runnable:
        """A copy with ``changes`` to its spec."""
        node = attrs.evolve(self, spec=attrs.evolve(self.spec, **changes))
        return node_of(with_node(self.face, node))

    @property
    def kind(self) -> str:
        return type(self.face).__name__

    @property
    def occupants(self) -> Occupants:
        inner = self.spec.toolbox.stages()
        if isinstance(self.spec.instructions, Stage):
            inner.append(self.spec.instructions)
        return {**together([node_of(stage) for stage in inner]), self.name: self}

    @property
    def description(self) -> str:
        return self.purpose

    @property
    def provider(self) -> str:
        return self.spec.model.provider

    @property
    def converses(self) -> bool:
        return True

    def details(self) -> dict[str, Any]:
        spec = self.spec
        settings = attrs.asdict(spec.settings, filter=lambda field, value: value != field.default)
        settings["extra"] = sorted(spec.settings.extra) or None  # whose values may be secret
        return {
            "description": self.purpose or None,
            "model": origin(spec.model),
            **getattr(spec.model, "describe", dict)(),
            "settings": settings,
            "instructions": spec.instructions if isinstance(spec.instructions, Stage) else None,
            "validate": spec.validate,
            **spec.toolbox.details(),
            **super().details(),
        }

    def user_message(self, value: object) -> UserMessage:
        try:
            return UserMessage(content(self.spec.prepare(value)))
        except TypeError as error:
            raise CompositionError(
                f"The message cannot be sent: {error}. Give text, Files, or what JSON can hold."
            ) from None

    def opening(self, earlier: Continuation, input: object) -> Continuation:
        try:
            return extended(earlier, opening(earlier, self.spec.prepare(input), {}))
        except CompositionError:
            return earlier


class _SignatureOfInit:
    """`help` and the reference would otherwise show that of ``Agent.__new__``."""

    def __get__(self, agent: object, cls: Any) -> inspect.Signature | None:
        if agent is not None:  # whose own signature is that of a call
            return None
        return inspect.signature(MethodType(cls.__init__, cls))


class Agent(Stage[In, Out]):
    """A stage that asks a model, runs the tools that it calls, and returns its answer.

    An input is a string, or a sequence of strings and `File`\\ s; anything else is sent as JSON.
    An invalid answer or call goes back to the model with the reason. Wherever the agent is
    cancelled or fails, its continuation can be sent again.

    Providers want an answer to be an object, so any other type is asked for as ``{"value": ...}``.
    Where the classes of a union could be mistaken for each other, the model names one in a
    ``"_type"`` field. A code fence around the JSON is ignored.

    :param model: A `~trio_agents.models.Model`, or a string such as ``"ollama:qwen3"``.
    :param description: What it is for. A team, `Stage.as_tool` and remote clients are told this.
    :param instructions: Text, or a function or stage that makes it from the input. A function may
        take a `Context` after the input.
    :param input: The input's type, for `Stage.branch`, `Stage.as_tool`, snapshots and typing.
    :param output: The answer's type, or a JSON Schema as a dict. Conversion is strict.
    :param tools: Functions, `Tool`\\ s, stages and tool sets. The calls of one turn run at once.
    :param budget: Binds each invocation, with whatever its tools call.
    :param validate: Is given the output, and raises `ToolError` to have the model answer again.
    :param middleware: Goes around this agent's own invocations, requests and tools.
    :param tool_errors: Exceptions of tools that the model is told of, as of a `ToolError`. The
        overrun of a budget that encloses the call never is, and that of one inside it always is.
    :param corrections: How many invalid replies in a row go back. The next raises `OutputError`.
    :raises CompositionError: For a type that cannot be described, a duplicate name, and the like.
    """

    if not TYPE_CHECKING:  # which would take this for the constructor's signature
        __signature__ = _SignatureOfInit()

        def __new__(cls, *positional, **named):
            # Here rather than in `__init__`, so that `replace` has a subclass's arguments too.
            stage = super().__new__(cls)
            vars(stage)["_made_with"] = (positional, named)
            return stage

    @overload
    def __init__(
        self,
        name: str,
        *,
        model: Model | str,
        description: str = "",
        instructions: Instructions[In] = "",
        input: TypeForm[In] = _ANY,
        output: TypeForm[Out] = str,  # type: ignore[assignment]
        tools: Iterable[Callable[..., Any] | ToolSet] = (),
        skills: Iterable[Skill] = (),
        settings: Settings = Settings(),
        budget: Budget = Budget(requests=50),
        validate: Callable[[Out], object] | None = None,
        middleware: Iterable[Middleware] = (),
        tool_errors: Errors = (),
        corrections: int = 3,
    ) -> None: ...
    @overload
    def __init__(
        self: Agent[In, Any],
        name: str,
        *,
        model: Model | str,
        description: str = "",
        instructions: Instructions[In] = "",
        input: TypeForm[In] = _ANY,
        output: dict[str, Any],
        tools: Iterable[Callable[..., Any] | ToolSet] = (),
        skills: Iterable[Skill] = (),
        settings: Settings = Settings(),
        budget: Budget = Budget(requests=50),
        validate: Callable[[Any], object] | None = None,
        middleware: Iterable[Middleware] = (),
        tool_errors: Errors = (),
        corrections: int = 3,
    ) -> None: ...
    def __init__(
        self,
        name: str,
        *,
        model: Model | str,
        description: str = "",
        instructions: Instructions[In] = "",
        input: TypeForm[In] = _ANY,
        output: Any = str,
        tools: Iterable[Callable[..., Any] | ToolSet] = (),
        skills: Iterable[Skill] = (),
        settings: Settings = Settings(),
        budget: Budget = Budget(requests=50),
        validate: Callable[[Out], object] | None = None,
        middleware: Iterable[Middleware] = (),
        tool_errors: Errors = (),
        corrections: int = 3,
    ) -> None:
        checks.instance("settings=", settings, Settings, "a Settings(...)")
        checks.instance("budget=", budget, Budget, "a Budget(...)")
        checks.instance("description=", description, str, "a string")
        checks.whole_number("corrections=", corrections, least=0)
        if validate is not None:
            check_callable("validate=", validate, takes=["output"])
        toolbox = Toolbox.of(tools, skills, tool_errors)
        toolbox.check(name, settings.tool_choice)
        spec = AgentSpec(
            model=resolve(model),
            instructions=instructions,
            settings=settings,
            output=Output.of(output, name),
            toolbox=toolbox,
            validate=validate,
            corrections=corrections,
            context_name=_context_parameter(instructions),
        )
        node = AgentNode(
            name,
            accepts=input,
            gives=spec.output.kind,
            budget=budget,
            middleware=checked(middleware),
            purpose=description,
            spec=spec,
        )
        super().__init__(node)
        remember(self, tools, toolbox.tools)
        remember(self, skills, toolbox.skills)
        remember(self, middleware, node.middleware)

    @property
    def description(self) -> str:
        """What it is for."""
        return agent_node_of(self).purpose

    @property
    def model(self) -> Model:
        """The model that it asks."""
        return agent_node_of(self).spec.model

    @property
    def instructions(self) -> str | Callable[..., object]:
        """Its instructions, as they were given."""
        return agent_node_of(self).spec.instructions

    @property
    def settings(self) -> Settings:
        """How its model should answer."""
        return agent_node_of(self).spec.settings

    def replace(self, **arguments: Any) -> Self:
        """A copy with some of the constructor's ``arguments`` changed, and checked as it checks."""
        positional, named = vars(self)["_made_with"]
        _, *parameters = inspect.signature(type(self).__init__).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] or ["name"]
        given = dict(zip(names, positional, strict=False)) | named
        if "name" in given:
            given["name"] = self.name  # which `Stage.named` may have changed
        made = type(self)(**given | arguments)
        vars(node_of(made))["origin"] = node_of(self).origin
        return made

    async def run(
        self, input: In | Snapshot | None = None, **options: Unpack[RunOptions]
    ) -> AgentResult[Out]:
        """Like `Stage.run`, with its options. With no input, it carries on ``continuation``."""
        start = Start(node_of(self), input, Options(**options))
        return cast("AgentResult[Out]", start.result(await start.perform()))

    def session(
        self,
        input: In | Snapshot | None = None,
        *,
        partial: bool = False,
        **options: Unpack[RunOptions],
    ) -> AgentSession[Out]:
        """Like `run`, but as a block in which to read the events. See `Stage.session`."""
        return AgentSession(Producer(node_of(self), input, Options(**options), partial))


def remember(agent: Agent[Any, Any], given: object, kept: object) -> None:
    """Have `Agent.replace` use ``kept`` for the argument ``given``, which may be an iterator."""
    _, named = vars(agent)["_made_with"]
    for name, value in named.items():
        if value is given and value is not None:
            named[name] = kept


def agent_node_of(agent: Agent[Any, Any]) -> AgentNode:
    return cast(AgentNode, node_of(agent))


def _context_parameter(instructions: Any) -> str | None:
    """Check ``instructions``, and give the name of its parameter for a `Context`, if it has one."""
    if isinstance(instructions, str | Stage):
        return None
    what = "instructions=, unless it is a string,"
    check_callable(what, instructions)
    try:
        context = read_signature(instructions).context
        parameters = list(inspect.signature(instructions).parameters)
    except ValueError:  # a built-in with no signature
        return None
    if context is None or context.name == parameters[0]:
        check_callable(what, instructions, takes=["input"])
        return None
    check_callable(what, functools.partial(instructions, **{context.name: None}), takes=["input"])
    return context.name
