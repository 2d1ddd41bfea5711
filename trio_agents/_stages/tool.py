"""Functions and stages as a model can call them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NotRequired, Protocol, TypedDict, overload

import attrs

from trio_agents._convert.docstrings import describe
from trio_agents._convert.forms import Invalid
from trio_agents._convert.schema import annotate, is_object
from trio_agents._data.errors import CompositionError, ToolError
from trio_agents._data.requests import ToolSpec
from trio_agents._run.callbacks import as_async, call, check_callable
from trio_agents._run.context import Context
from trio_agents._stages.signatures import (
    Signature,
    all_parameters,
    name_for,
    read_signature,
    schema_of,
)


class BadCall(ToolError):
    """The model named no tool of ours, or gave it arguments that do not fit."""


@attrs.frozen(eq=False, repr=False)
class Tool:
    """Something that a model can call. Make one with `tool` or `Stage.as_tool`."""

    _spec: ToolSpec
    _perform: Callable[[Any, Context], Awaitable[object]]
    """Takes the arguments, converted to ``_kind``."""
    _kind: Any = Any
    _approval: bool | Callable[[Any], object] = False
    _source: Any = None
    """The function or stage that it was made of."""
    _by_name: Callable[[Any], dict[str, Any]] = dict
    """The converted arguments as a predicate sees them."""

    @property
    def name(self) -> str:
        """What the model calls it."""
        return self._spec.name

    @property
    def description(self) -> str:
        """What the model is told of it."""
        return self._spec.description

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The JSON Schema of its arguments."""
        return self._spec.parameters

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function itself, with no validation and no approval."""
        if self._source is None:
            raise TypeError(f"{self!r} can only be called by an agent.")
        return self._source(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name!r}>"

    def _convert(self, arguments: Mapping[str, Any], *, approved: bool = False) -> Any:
        from trio_agents._convert.strict import STORED, STRICT, structure

        try:
            return structure(STORED if approved else STRICT, dict(arguments), self._kind)
        except Invalid as error:
            raise BadCall(f"Invalid arguments for {self.name}: {error}") from None

    def _with(
        self, name: str | None, description: str | None, rule: bool | Callable[..., object]
    ) -> Tool:
        name, prose = name or self.name, self.description if description is None else description
        approval = _approval_rule(name, rule, self.parameters, self._by_name) or self._approval
        return attrs.evolve(self, spec=ToolSpec(name, prose, self.parameters), approval=approval)

    async def _needs_approval(self, converted: Any) -> bool:
        if isinstance(self._approval, bool):
            return self._approval
        return bool(await call(self._approval, converted))


@overload
def tool(
    function: Callable[..., Any],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    needs_approval: bool | Callable[..., object] = False,
) -> Tool: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    needs_approval: bool | Callable[..., object] = False,
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    needs_approval: bool | Callable[..., object] = False,
) -> Any:
    """Make a tool of a function. An agent does this itself for a bare function.

    The schema comes from the annotations and the descriptions from the docstring. A parameter of
    the type `Context` is filled in, not shown to the model. A sync function runs in a thread,
    which cancellation waits for. Given a `Tool`, this returns a changed copy.

    :param needs_approval: ``True``, or a predicate on the converted arguments. It takes those that
        it needs by name, or all of them as one dict called ``arguments``.
    :raises CompositionError: If a parameter cannot be described.
    """
    if function is None:
        return functools.partial(
            tool, name=name, description=description, needs_approval=needs_approval
        )
    if isinstance(function, Tool):
        return function._with(name, description, needs_approval)
    check_callable("A tool", function)
    name = name or name_for(function)
    signature = read_signature(function)
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    parameters = [p for p in signature.parameters if p.name not in fixed]
    kind = _record({p.name: _parameter_type(name, p, signature) for p in parameters})
    # What the docstring says of a parameter that the model does not give is not for the model.
    prose, notes = describe(function, all_parameters(function))
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    schema = _schema(kind, name)
    annotate(schema, notes, defaults)
    run = as_async(function)

    async def perform(arguments: dict[str, Any], ctx: Context) -> object:
        return await run(
            **arguments, **({signature.context.name: ctx} if signature.context else {})
        )

    spec = ToolSpec(name, prose, schema)
    made = Tool(spec, perform, kind, False, function, lambda arguments: defaults | arguments)
    return made._with(name, description, needs_approval)


class _Stage(Protocol):
    """What a tool needs of a `Stage`, whose module imports this one."""

    @property
    def _accepts(self) -> Any: ...
    @property
    def _description(self) -> str | None: ...
    @property
    def _label(self) -> str: ...
    def __call__(self, input: Any, /) -> Awaitable[object]: ...


def stage_tool(
    stage: _Stage,
    name: str,
    description: str | None,
    needs_approval: bool | Callable[..., object],
) -> Tool:
    spread = is_object(stage._accepts)
    accepts = str if stage._accepts is Any else stage._accepts
    kind = accepts if spread else _record({"input": accepts})
    schema = _schema(kind, name)

    async def perform(arguments: Any, ctx: Context) -> object:
        return await stage(arguments if spread else arguments["input"])

    def by_name(arguments: Any) -> Any:
        if isinstance(arguments, dict):
            return arguments
        return {field: getattr(arguments, field) for field in schema["properties"]}

    prose = stage._description or f"Hand a task to {stage._label}, and get its answer."
    made = Tool(ToolSpec(name, prose, schema), perform, kind, False, stage, by_name)
    return made._with(name, description, needs_approval)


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
