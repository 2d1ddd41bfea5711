"""Functions and stages as a model can call them."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NotRequired, TypedDict, Unpack, overload

import attrs

from trio_agents._convert.annotations import without_partials
from trio_agents._convert.docstrings import describe
from trio_agents._convert.jsonable import Invalid
from trio_agents._convert.schema import annotate, is_object
from trio_agents._run.context import Context
from trio_agents._run.invocation import Runnable
from trio_agents._stages.callables import Signature, as_async, read_signature
from trio_agents._stages.combinators import Errors
from trio_agents._values.callbacks import call, check_callable, name_for
from trio_agents._values.checks import schema_of
from trio_agents._values.errors import CompositionError, ToolError, binds
from trio_agents._values.messages import ToolCall
from trio_agents._values.requests import ToolSpec


class BadCall(ToolError):
    """The model named no tool of ours, or gave it arguments that do not fit."""


def for_the_model(error: Exception, kinds: Errors, depth: int) -> ToolError | None:
    """What the model is told of a tool's ``error``, if its agent, at ``depth``, is to go on."""
    if isinstance(error, ToolError):
        return error
    if binds(error, depth):
        return None
    if isinstance(error, ExceptionGroup) and not isinstance(error, kinds):  # a tool's own nursery's
        told = [for_the_model(member, kinds, depth) for member in error.exceptions]
        return None if None in told else ToolError("\n".join(map(str, told)))
    is_inner_overrun = binds(error, sys.maxsize)
    if is_inner_overrun or isinstance(error, kinds):
        return ToolError(f"{type(error).__name__}: {error}")
    return None


@attrs.frozen(eq=False, repr=False)
class Callee:
    """What is inside a `Tool`."""

    spec: ToolSpec
    perform: Callable[[Any, Context], Awaitable[object]]
    """Takes the arguments, converted to ``kind``."""
    kind: Any = Any
    approval: bool | Callable[[Any], object] = False
    source: Any = None
    """The function or stage that it was made of."""
    by_name: Callable[[Any], dict[str, Any]] = dict
    """The converted arguments as a predicate sees them."""
    details: Mapping[str, Any] = attrs.Factory(dict)
    """What else `Stage.describe` says of it."""
    when: Callable[[Context], object] | None = None
    is_sequential: bool = False
    is_background: bool = False
    arrival: int = 0
    """If a server added it after connecting, when. Of two with one name, the earlier is offered."""
    beside: Any = None
    """A tool set that it needs, which an agent that lists it enters too."""
    then: Callable[[ToolCall, bool], None] | None = None
    """Is given a call, and whether it failed, in the same step in which its result is recorded."""

    def convert(self, arguments: Mapping[str, Any], *, approved: bool = False) -> Any:
        from trio_agents._convert.strict import STORED, STRICT, structure

        try:
            return structure(STORED if approved else STRICT, dict(arguments), self.kind)
        except Invalid as error:
            raise BadCall(f"Invalid arguments for {self.spec.name}: {error}") from None

    def as_tool(
        self,
        name: str | None,
        description: str | None,
        rule: bool | Callable[..., object],
        **options: Any,
    ) -> Tool:
        """A tool of this, with each of the arguments that is given in the place of its own."""
        spec = self.spec
        prose = spec.description if description is None else description
        spec = ToolSpec(name or spec.name, prose, spec.parameters)
        approval = _approval_rule(spec.name, rule, spec.parameters, self.by_name) or self.approval
        given = {option: value for option, value in options.items() if value}
        return Tool(attrs.evolve(self, spec=spec, approval=approval, **given))

    async def needs_approval(self, converted: Any) -> bool:
        if isinstance(self.approval, bool):
            return self.approval
        return bool(await call(self.approval, converted))


@attrs.frozen(eq=False, repr=False)
class Tool:
    """Something that a model can call. Make one with `tool` or `Stage.as_tool`.

    In a result, as in an agent's input, a nested ``File`` becomes a label such as
    ``[attached file 1: door.png]``, and follows the JSON. A table becomes a list of rows, with a
    pandas index unless that only counts them. A ``timedelta``, ``Fraction``, ``complex``, IP
    address or time zone becomes its ``str``, and a ``SimpleNamespace`` or a ``sqlite3.Row`` an
    object. An ``init=False`` field with a leading underscore is left out.
    """

    _callee: Callee

    @property
    def name(self) -> str:
        """What the model calls it."""
        return self._callee.spec.name

    @property
    def description(self) -> str:
        """What the model is told of it."""
        return self._callee.spec.description

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The JSON Schema of its arguments."""
        return self._callee.spec.parameters

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function itself, with no validation and no approval."""
        if self._callee.source is None:
            raise TypeError(f"{self!r} can only be called by an agent.")
        return self._callee.source(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name!r}>"


def callee_of(tool: Tool) -> Callee:
    return tool._callee


class _ToolOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    needs_approval: bool | Callable[..., object]
    when: Callable[[Context], object] | None
    sequential: bool


@overload
def tool(function: Callable[..., Any], /, **options: Unpack[_ToolOptions]) -> Tool: ...
@overload
def tool(**options: Unpack[_ToolOptions]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    needs_approval: bool | Callable[..., object] = False,
    when: Callable[[Context], object] | None = None,
    sequential: bool = False,
) -> Any:
    """Make a tool of a function. An agent does this itself for a bare function.

    The schema comes from the annotations and the descriptions from the docstring. A parameter of
    the type `Context` is filled in, not shown to the model. A sync function runs in a thread,
    which cancellation waits for. Given a `Tool`, this returns a changed copy.

    A default is shown unless JSON cannot hold it, it is longer than 2,000 bytes, it holds a secret,
    or it comes from a factory other than a container such as ``list``.

    :param needs_approval: ``True``, or a predicate on the converted arguments. It takes those that
        it needs by name, or all of them as one dict called ``arguments``.
    :param when: A predicate on the agent's `Context`, asked before each request. If it is false
        the tool is not offered, and a call of it in that turn does not run.
    :param sequential: A reply's calls of all such tools run one at a time, in the order written.
    :raises CompositionError: If a parameter cannot be described.
    """
    if function is None:
        return functools.partial(
            tool,
            name=name,
            description=description,
            needs_approval=needs_approval,
            when=when,
            sequential=sequential,
        )
    if when is not None:
        check_callable("when=", when, takes=["ctx"])
    options = {"when": when, "is_sequential": sequential}
    if isinstance(function, Tool):
        return callee_of(function).as_tool(name, description, needs_approval, **options)
    check_callable("A tool", function)
    name = name or name_for(function)
    signature = read_signature(function)
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    parameters = [p for p in signature.parameters if p.name not in fixed]
    kind = _record({p.name: _parameter_type(name, p, signature) for p in parameters})
    # What the docstring says of a parameter that the model does not give is not for the model.
    prose, notes = describe(
        function, list(inspect.signature(without_partials(function)).parameters)
    )
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    schema = _schema(kind, name)
    annotate(schema, notes, defaults)
    run = as_async(function)

    async def perform(arguments: dict[str, Any], ctx: Context) -> object:
        return await run(
            **arguments, **({signature.context.name: ctx} if signature.context else {})
        )

    spec = ToolSpec(name, prose, schema)
    made = Callee(spec, perform, kind, False, function, lambda arguments: defaults | arguments)
    return made.as_tool(name, description, needs_approval, **options)


def stage_tool(
    stage: Runnable,
    name: str,
    description: str | None,
    needs_approval: bool | Callable[..., object],
    background: bool,
) -> Tool:
    spread = is_object(stage.accepts)
    accepts = str if stage.accepts is Any else stage.accepts
    kind = accepts if spread else _record({"input": accepts})
    schema = _schema(kind, name)

    async def perform(arguments: Any, ctx: Context) -> object:
        return await stage.face(arguments if spread else arguments["input"])

    def by_name(arguments: Any) -> Any:
        if isinstance(arguments, dict):
            return arguments
        return {field: getattr(arguments, field) for field in schema["properties"]}

    prose = stage.description or f"Hand a task to {stage.label}, and get its answer."
    made = Callee(ToolSpec(name, prose, schema), perform, kind, False, stage.face, by_name)
    return made.as_tool(name, description, needs_approval, is_background=background)


def _record(fields: dict[str, Any]) -> Any:
    return TypedDict("Arguments", fields)  # type: ignore[operator]


def _schema(kind: Any, name: str) -> dict[str, Any]:
    return {key: value for key, value in schema_of(kind, name).items() if key != "title"}


def _parameter_type(name: str, parameter: inspect.Parameter, signature: Signature) -> Any:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise CompositionError(
            f"The tool {name!r} has the {parameter.kind.description} parameter {parameter.name!r}, "
            "but a model gives each argument by name. Wrap it in a function that names them."
        )
    if parameter.name not in signature.hints:
        fix = "Use a bound method." if parameter.name == "self" else "Annotate it."
        raise CompositionError(
            f"The parameter {parameter.name!r} of the tool {name!r} has no type. {fix}"
        )
    kind = signature.hints[parameter.name]
    if type(parameter.default).__name__ == "FieldInfo":
        raise CompositionError(
            f"The parameter {parameter.name!r} of the tool {name!r} has a Field() as its default, "
            "which Python would pass as it is. Write Annotated[type, Field(...)] = default."
        )
    return kind if parameter.default is parameter.empty else NotRequired[kind]


def _approval_rule(
    name: str,
    predicate: bool | Callable[..., object],
    schema: Mapping[str, Any],
    by_name: Callable[[Any], dict[str, Any]],
) -> bool | Callable[[Any], object]:
    """A rule on the converted arguments. A misspelt name is refused, or it would let calls by."""
    if isinstance(predicate, bool):
        return predicate
    check_callable("needs_approval=, unless it is True or False,", predicate)
    offered = schema.get("properties", {})
    parameters = inspect.signature(predicate).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    wanted = offered.keys() if takes_all else offered.keys() & parameters.keys()
    if list(parameters) in (["args"], ["arguments"]) and not wanted and not takes_all:
        return lambda value: predicate(by_name(value))
    for p in parameters.values():
        is_bound = p.kind is p.VAR_KEYWORD or (p.default is not p.empty and wanted)
        if p.name not in offered and not is_bound:
            raise CompositionError(
                f"The needs_approval of {name!r} takes {p.name!r}, which the tool does not. Let "
                f"it take some of {list(offered)} by name, or all in one dict called `arguments`."
            )
    return lambda value: predicate(**{k: v for k, v in by_name(value).items() if k in wanted})
