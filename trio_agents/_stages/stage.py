"""`Stage`, and the operators and methods that compose it."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

import attrs

from trio_agents._convert.annotations import return_type
from trio_agents._data import checks
from trio_agents._data.approvals import PendingCall
from trio_agents._data.budget import Budget
from trio_agents._data.continuation import Continuation
from trio_agents._data.errors import CompositionError
from trio_agents._data.snapshot import Snapshot
from trio_agents._graph import unique_names
from trio_agents._graph.node import Occupants, check_name
from trio_agents._graph.routes import Routes
from trio_agents._run.callbacks import check_callable
from trio_agents._run.invocation import Invocation, Runnable
from trio_agents._run.middleware import Middleware
from trio_agents._run.result import Result
from trio_agents._run.session import Session
from trio_agents._run.start import NO_INPUT, Options, Start
from trio_agents._stages import kinds
from trio_agents._stages.sequential import Errors
from trio_agents._stages.tool import Tool, stage_tool

In = TypeVar("In", contravariant=True)
Out = TypeVar("Out", covariant=True)
C = TypeVar("C")
T = TypeVar("T")
E = TypeVar("E", bound=Exception)

_BARE = Options(is_bare=True)


@attrs.frozen(eq=False, repr=False, slots=False)
class Stage(Runnable, Generic[In, Out]):
    """Anything that runs: an agent, a function, a coding CLI, or a composition of them.

    A stage is immutable and holds no run state, so it serves any number of runs at once. To make
    one of your own use `stage`; this class is not for subclassing.
    """

    async def __call__(self, input: In | Snapshot) -> Out:
        """Run this, and return the output alone."""
        output: Out = await Start(self, input, _BARE).perform()
        return output

    async def run(
        self,
        input: In | Snapshot = NO_INPUT,
        *,
        continuation: Continuation | None = None,
        budget: Budget | None = None,
        middleware: Iterable[Middleware] = (),
        approver: Callable[[PendingCall], object] | None = None,
        on_checkpoint: Callable[[Snapshot], object] | None = None,
    ) -> Result[Out]:
        """Run this in the caller's task. However that ends, nothing of the run is left.

        Called inside a stage or a tool, it joins the enclosing run.

        :param input: The input, or a `Snapshot` to resume. With a continuation it may be left
            out, to carry on from there.
        :param continuation: An earlier conversation, for the agent that holds this flow's.
        :param budget: Binds everything under this call. On resuming it replaces the stored one.
        :param middleware: Goes around everything under this call.
        :param approver: Decides calls that need approval. It returns ``True``, ``False``, a reason
            for denying, or ``None`` to pause. Without one, the run pauses.
        :param on_checkpoint: Is given a snapshot, and awaited, before each effect and after each
            that finishes. If it raises, so does the run.
        :raises RunPaused: When the run has paused.
        """
        options = Options(budget, middleware, approver, on_checkpoint, continuation)
        start = Start(self, input, options)
        return start.result(await start.perform())

    def session(
        self,
        input: In | Snapshot = NO_INPUT,
        *,
        continuation: Continuation | None = None,
        budget: Budget | None = None,
        middleware: Iterable[Middleware] = (),
        approver: Callable[[PendingCall], object] | None = None,
        on_checkpoint: Callable[[Snapshot], object] | None = None,
        partial: bool = False,
    ) -> Session[Out]:
        """Like `run`, but as a block in which to read the events. See `Session`.

        :param partial: Add the events `Partial` and `OutputRejected`.
        """
        options = Options(budget, middleware, approver, on_checkpoint, continuation, partial)
        return Session(self, input, options)

    def __rshift__(self, other: Stage[Out, C]) -> Stage[In, C]:
        """``a >> b`` gives the output of ``a`` to ``b``."""
        check_stages(">>", [other])
        steps = self._spread(kinds.SEQUENCE) + other._spread(kinds.SEQUENCE)
        return compose(kinds.SEQUENCE, steps, inside=unique_names.together([self, other]))

    def __truediv__(self, other: Stage[In, C]) -> Parallel[In, Out | C]:
        """``a / b`` is ``parallel(a, b)``."""
        check_stages("/", [other])
        branches = (*self._spread(kinds.PARALLEL), other)
        return make_parallel(branches, unique_names.apart([self, other]))

    def __mul__(self, other: Stage[In, C]) -> Stage[In, C]:
        """``a * b * c`` is ``forum(a, b, captain=c)``."""
        if isinstance(self, _Composite) and self._is_unnamed and self._traits is kinds.FORUM:
            return make_forum(self._parts, other, **self._arguments)
        return make_forum([self], other, 1)

    if not TYPE_CHECKING:  # only for the message: a type checker should still object

        def __rrshift__(self, other):
            check_stages("An operator", [other])

        __rtruediv__ = __rmul__ = __rrshift__

    def loop(
        self,
        *,
        until: Callable[[Out], object],
        feedback: Callable[[Out], In | Awaitable[In]] | None = None,
        max_rounds: int = 10,
    ) -> Stage[In, Out]:
        """Repeat until ``until(output)``. The next input is ``feedback(output)``, or the output.

        Raises `BudgetExceeded` if ``max_rounds`` were not enough.
        """
        check_callable("loop(until=)", until, takes=["output"])
        check_callable("loop(feedback=)", feedback or until, takes=["output"])
        checks.whole_number("loop(max_rounds=)", max_rounds, least=1)
        return compose(kinds.LOOP, [self], until=until, feedback=feedback, max_rounds=max_rounds)

    def branch(self, *targets: Stage[Any, C]) -> Stage[In, C]:
        """Hand the output to the target whose declared input type fits it most closely.

        A target that declares none takes the rest. If this stage declares an output that no target
        takes, `CompositionError` is raised now; if it declares none, `OutputError` at the time.
        """
        check_stages("branch()", targets)
        return compose(kinds.BRANCH, [self, *targets], routes=Routes.between(self, targets))

    def map(self, limit: int | None = 8) -> Stage[Iterable[In] | AsyncIterable[In], list[Out]]:
        """Run on each item, ``limit`` at a time, and give the outputs in the items' order.

        An item is drawn only when there is room for it. ``None`` is no limit, which suits a
        batch. One failure cancels the rest.
        """
        if limit is not None:
            checks.whole_number("map(limit=)", limit, least=1)
        return compose(kinds.MAP, [self], limit=limit)

    def speculative(self, n: int, stagger: float = 0) -> Stage[In, Out]:
        """Race ``n`` invocations of this stage, as `first_of` does."""
        checks.whole_number("speculative(n)", n, least=1)
        checks.seconds("speculative(stagger=)", stagger)
        return compose(kinds.SPECULATIVE, [self], racers=n, stagger=stagger)

    def retry(self, attempts: int, on: Errors = Exception, *, delay: float = 0) -> Stage[In, Out]:
        """Make up to ``attempts`` in all, each going on from where the last one failed.

        Stages, requests and tools that had finished are not repeated: to have an agent answer
        anew, use its ``validate``, or `loop`. Between attempts it waits ``delay`` seconds, or for
        a provider's ``retry_after``; if that is over a minute, and over ``delay``, it gives up.
        """
        checks.whole_number("retry(attempts)", attempts, least=1)
        checks.seconds("retry(delay=)", delay)
        _check_errors("retry(on=)", on)
        return compose(kinds.RETRY, [self], attempts=attempts, on=on, delay=delay)

    @overload
    def catch(
        self, on: type[E] | tuple[type[E], ...], handler: Callable[[In, E], Awaitable[C]]
    ) -> Stage[In, Out | C]: ...
    @overload
    def catch(
        self, on: type[E] | tuple[type[E], ...], handler: Callable[[In, E], C]
    ) -> Stage[In, Out | C]: ...
    def catch(self, on: Any, handler: Callable[..., Any]) -> Stage[In, Any]:
        """Turn an error of the type ``on`` into the output ``handler(input, error)``."""
        _check_errors("catch(on)", on)
        check_callable("catch(handler)", handler, takes=["input", "error"])
        return compose(kinds.CATCH, [self], on=on, handler=handler)

    def timeout(self, seconds: float) -> Stage[In, Out]:
        """Cancel this stage after ``seconds``, and raise `trio.TooSlowError`.

        The error has a ``continuation``, as an `AgentError` does, with the text that had arrived.
        """
        checks.seconds("timeout(seconds)", seconds)
        return compose(kinds.TIMEOUT, [self], seconds=seconds)

    def named(self, name: str) -> Self:
        """A copy with another name. The stages inside a composition keep theirs."""
        check_name(name)
        clone = copy.copy(self)
        vars(clone).update(name=name)
        vars(clone).pop("_shape", None)
        return clone

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        needs_approval: bool | Callable[..., object] = False,
    ) -> Tool:
        """This stage as a tool. Its events, usage and failures are those of the calling run.

        The parameters are the fields of its input type, or else one called ``input``.
        """
        return stage_tool(self, name or self._label, description, needs_approval)

    def mermaid(self) -> str:
        """This composition as the text of a Mermaid flowchart."""
        from trio_agents._graph import diagram

        return diagram.mermaid(self)

    def describe(self) -> dict[str, Any]:
        """What this flow may do, as JSON data: models, tools, approvals, budgets and access.

        It is the same in every process. It holds no key, no instructions and no tool's defaults.
        """
        from trio_agents._graph import description

        return description.describe(self)

    def _spread(self, kind: kinds.Combinator) -> tuple[Stage[Any, Any], ...]:
        """Its parts, if an operator of ``kind`` extends it, or else itself."""
        if self._traits is kind and self._is_unnamed:
            return self._parts
        return (self,)

    def _replaced_by(self, other: object) -> Stage[Any, Any]:
        if not isinstance(other, Stage):
            raise CompositionError(f"{self.name!r} has no model. Override it with a stage.")
        return other.named(self.name)


@attrs.frozen(eq=False, repr=False, slots=False, kw_only=True)
class _Composite(Stage[In, Out]):
    """What every combinator makes. Until it is named, its name is its kind."""

    _traits: kinds.Combinator
    _arguments: dict[str, Any]
    _inside: Occupants
    _line: range
    """The positions of the parts that a continuation goes to."""

    def _perform(self, invocation: Invocation, input: Any) -> Any:
        return self._traits.body(invocation, input, **self._arguments)  # not awaited: a frame less

    @property
    def _occupants(self) -> Occupants:
        if self._is_unnamed:
            return self._inside
        return {**self._inside, self.name: self}

    @property
    def _converses(self) -> bool:
        return bool(self._line)

    @property
    def _description(self) -> str:
        # A wrapper, such as a timeout, is for whatever the agent inside it is for.
        is_wrapper = len(self._parts) == 1 and self._converses
        return self._part_at(0)._description if is_wrapper else ""

    def _passes_conversation_to(self, position: int) -> bool:
        return position % len(self._parts) in self._line

    def _types(self) -> Iterable[Any]:
        return map(return_type, self._arguments.values())  # of a vote or a handler

    def _details(self) -> dict[str, Any]:
        return self._arguments


class Parallel(_Composite[In, list[T]]):
    """Stages that run at once on one input. The output is a list of theirs, in written order."""

    def __truediv__(self, other: Stage[In, C]) -> Parallel[In, T | C]:  # type: ignore[override]
        """``a / b / c`` has three branches, unless ``a / b`` was named."""
        wider: Parallel[In, Any] = super().__truediv__(other)
        return wider

    @overload
    def aggregate(self, vote: Callable[[dict[str, T]], Awaitable[C]]) -> Stage[In, C]: ...
    @overload
    def aggregate(self, vote: Callable[[dict[str, T]], C]) -> Stage[In, C]: ...
    def aggregate(self, vote: Callable[..., Any]) -> Stage[In, Any]:
        """Give ``vote({name: output})``. `trio_agents.votes` has the usual ones."""
        check_callable("aggregate(vote)", vote, takes=["outputs"])
        return compose(kinds.AGGREGATE, [self], vote=vote)

    def named(self, name: str) -> Stage[In, list[T]]:  # type: ignore[override]
        """A copy with another name, which ``/`` takes as one branch."""
        return super().named(name)


def compose(
    kind: kinds.Combinator,
    parts: Sequence[Stage[Any, Any]],
    inside: Occupants | None = None,
    **arguments: object,
) -> Stage[Any, Any]:
    """A combinator of ``parts``. If they run at once, ``inside`` is their checked occupants."""
    cls = Parallel if kind is kinds.PARALLEL else _Composite
    return cls(
        kind.kind,
        parts=tuple(parts),
        traits=kind,
        accepts=kind.accepts(parts[0]._accepts),
        gives=kind.gives(parts),
        arguments=arguments,
        inside=inside or unique_names.together(parts),
        line=kind.line(parts),
    )


def make_parallel(branches: Sequence[Stage[Any, Any]], inside: Occupants) -> Parallel[Any, Any]:
    made = compose(kinds.PARALLEL, branches, inside)
    assert isinstance(made, Parallel)
    return made


def make_forum(
    members: Sequence[Stage[Any, Any]], captain: Stage[Any, C], rounds: int
) -> Stage[Any, C]:
    check_stages("forum()", members)
    check_stages("forum(captain=)", [captain])
    checks.whole_number("forum(rounds=)", rounds, least=1)
    inside = {**unique_names.apart(members), **captain._occupants}
    return compose(kinds.FORUM, [*members, captain], inside, rounds=rounds)


def check_stages(where: str, stages: Sequence[object]) -> None:
    if not stages:
        raise CompositionError(f"{where} has no branches. Give it at least one stage.")
    for stage in stages:
        if not isinstance(stage, Stage):
            fix = "Wrap the function: stage(function)." if callable(stage) else "Give each alone."
            raise CompositionError(f"{where} takes stages, and got {stage!r:.80}. {fix}")


def _check_errors(where: str, on: object) -> None:
    classes = on if isinstance(on, tuple) else (on,)
    if not all(isinstance(cls, type) and issubclass(cls, Exception) for cls in classes):
        raise CompositionError(
            f"{where} takes a subclass of Exception, or a tuple of them; got {on!r}. "
            "Cancellation and Ctrl-C are not failures, and cannot be handled."
        )
