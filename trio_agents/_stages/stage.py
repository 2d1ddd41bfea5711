"""`Stage`, and the operators and methods that compose it."""

from __future__ import annotations

import copy
import math
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, overload

import attrs

from trio_agents._convert.annotations import return_type
from trio_agents._format.snapshot import Snapshot
from trio_agents._graph import description
from trio_agents._graph.node import Occupants, apart, together
from trio_agents._graph.routes import Routes
from trio_agents._run.invocation import Invocation, Runnable
from trio_agents._run.result import Result
from trio_agents._run.session import Producer, Session
from trio_agents._run.start import BARE, NO_INPUT, Options, RunOptions, Start
from trio_agents._stages import combinators
from trio_agents._stages.combinators import Errors
from trio_agents._stages.tool import Tool, stage_tool
from trio_agents._values import checks
from trio_agents._values.callbacks import check_callable
from trio_agents._values.errors import CompositionError

if TYPE_CHECKING:
    from trio_agents._stages.each import Each, EachOptions

In = TypeVar("In", contravariant=True)
Out = TypeVar("Out", covariant=True)
A = TypeVar("A")
C = TypeVar("C")
T = TypeVar("T")
E = TypeVar("E", bound=Exception)
S = TypeVar("S", bound="Stage[Any, Any]")


@attrs.frozen(eq=False, repr=False, slots=False)
class Stage(Generic[In, Out]):
    """Anything that runs: an agent, a function, a coding CLI, or a composition of them.

    A stage is immutable and holds no run state, so it serves any number of runs at once. To make
    one of your own use `stage`; this class is not for subclassing.
    """

    _node: Runnable

    def __attrs_post_init__(self) -> None:
        vars(self._node)["face"] = self

    def __repr__(self) -> str:
        return repr(self._node)

    @property
    def name(self) -> str:
        """What its events call it."""
        return self._node.name

    async def __call__(self, input: In | Snapshot) -> Out:
        """Run this, and return the output alone."""
        output: Out = await Start(self._node, input, BARE).perform()
        return output

    async def run(
        self, input: In | Snapshot = NO_INPUT, **options: Unpack[RunOptions]
    ) -> Result[Out]:
        """Run this in the caller's task. However that ends, nothing of the run is left.

        Called inside a stage or a tool, it joins the enclosing run.

        It joins only while the enclosing invocation is open. A call from a task that outlives the
        invocation is cancelled with it and raises ``AgentError``, and a later one starts a new run.
        A nested session joins too, but its events go to its own reader alone.

        :param input: The input, or a `Snapshot` to resume. With a continuation it may be left
            out, to carry on from there.
        :param continuation: An earlier conversation, for the agent that holds this flow's.
        :param budget: Binds everything under this call. On resuming it replaces the stored one.
        :param middleware: Goes around everything under this call.
        :param approver: Decides calls that need approval. It returns ``True``, ``False``, a reason
            for denying, or ``None`` to pause. Without one, the run pauses.
        :param on_checkpoint: Is given a snapshot, and awaited, before each effect and after each
            that finishes. If it raises, so does the run.
        :param owner: Whom the run is for, as `Context.owner`. A resumed run keeps its own.
        :param run_id: What a new run's idempotency keys are made from. By default it is random.
        :raises RunPaused: When the run has paused.
        """
        start = Start(self._node, input, Options(**options))
        return start.result(await start.perform())

    def session(
        self,
        input: In | Snapshot = NO_INPUT,
        *,
        partial: bool = False,
        **options: Unpack[RunOptions],
    ) -> Session[Out]:
        """Like `run`, with the same options, but as a block in which to read the events.

        :param partial: Add the events `Partial` and `OutputRejected`.
        """
        return Session(Producer(self._node, input, Options(**options), partial))

    def each(
        self,
        items: Iterable[In] | AsyncIterable[In],
        limit: int | None = 8,
        **options: Unpack[EachOptions],
    ) -> AbstractAsyncContextManager[Each[Any, Out]]:
        """A block in which to read what comes of each item, in the order that they finish.

        Each has ``input``, ``output``, ``error`` and ``usage``. One item's failure or pause is its
        ``error``, and the rest go on. Leaving the block cancels those in flight, waits for them,
        and closes a generator.

        Inside a stage the items join that run, which keeps their outputs. When the budget is
        overrun, those in flight get a minute to end. Batch jobs are refused with ``wait=False``,
        and under ``Store.each``, since each item would need its own.

        :param limit: How many items may be running or unread. ``None`` is no limit.
        :param options: The ``middleware``, ``approver`` and ``owner`` of `run`, and a ``budget``
            for all the items together.
        :raises BudgetExceeded: If that is overrun, once the finished items have been read. An
            error from ``items`` comes in the same way.
        """
        from trio_agents._stages.each import Each  # which most programs never need

        return Each[Any, Out](self._node, items, limit, **options).open()

    def __rshift__(self, other: Stage[Out, C]) -> Stage[In, C]:
        """``a >> b`` gives the output of ``a`` to ``b``."""
        nodes = nodes_of(">>", [self, other])
        steps = [step for node in nodes for step in _spread(node, combinators.SEQUENCE)]
        return compose(combinators.SEQUENCE, steps, inside=together(nodes))

    def __truediv__(self, other: Stage[In, C]) -> Parallel[In, Out | C]:
        """``a / b`` is ``parallel(a, b)``."""
        left, right = nodes_of("/", [self, other])
        branches = [*_spread(left, combinators.PARALLEL), right]
        return Parallel(_composite(combinators.PARALLEL, branches, apart([left, right])))

    def __mul__(self, other: Stage[In, C]) -> Stage[In, C]:
        """``a * b * c`` is ``forum(a, b, captain=c)``."""
        node = self._node
        if isinstance(node, _Composite) and node.is_unnamed and node.traits is combinators.FORUM:
            return forum(*[part.face for part in node.parts], captain=other, **node.arguments)
        return forum(self, captain=other)

    if not TYPE_CHECKING:  # only for the message: a type checker should still object

        def __rrshift__(self, other):
            nodes_of("An operator", [other])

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
        return compose(
            combinators.LOOP, [self._node], until=until, feedback=feedback, max_rounds=max_rounds
        )

    def branch(self, *targets: Stage[Any, C]) -> Stage[In, C]:
        """Hand the output to the target whose declared input type fits it most closely.

        A target that declares none takes the rest. If this stage declares an output that no target
        takes, `CompositionError` is raised now; if it declares none, `OutputError` at the time.
        """
        nodes = nodes_of("branch()", targets)
        return compose(
            combinators.BRANCH, [self._node, *nodes], routes=Routes.between(self._node, nodes)
        )

    def map(self, limit: int | None = 8) -> Stage[Iterable[In] | AsyncIterable[In], list[Out]]:
        """Run on each item, ``limit`` at a time, and give the outputs in the items' order.

        An item is drawn only when there is room for it. ``None`` is no limit, which suits a
        batch. One failure cancels the rest.
        """
        if limit is not None:
            checks.whole_number("map(limit=)", limit, least=1)
        return compose(combinators.MAP, [self._node], limit=limit)

    def speculative(self, n: int, stagger: float = 0) -> Stage[In, Out]:
        """Race ``n`` invocations of this stage, as `first_of` does."""
        checks.whole_number("speculative(n)", n, least=1)
        checks.seconds("speculative(stagger=)", stagger)
        return compose(combinators.SPECULATIVE, [self._node], racers=n, stagger=stagger)

    def retry(self, attempts: int, on: Errors = Exception, *, delay: float = 0) -> Stage[In, Out]:
        """Make up to ``attempts`` in all, each going on from where the last one failed.

        Stages, requests and tools that had finished are not repeated: to have an agent answer
        anew, use its ``validate``, or `loop`. Between attempts it waits ``delay`` seconds, or for
        a provider's ``retry_after``; if that is over a minute, and over ``delay``, it gives up.

        A retryable `ProviderError` that follows a finished request starts the count again.

        After such an error an agent goes on with what is left of its own budget. After any other
        that budget starts afresh, at most ``attempts - 1`` times, so bound them all with the run's.
        """
        checks.whole_number("retry(attempts)", attempts, least=1)
        checks.seconds("retry(delay=)", delay)
        checks.errors("retry(on=)", on)
        return compose(combinators.RETRY, [self._node], attempts=attempts, on=on, delay=delay)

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
        checks.errors("catch(on)", on)
        check_callable("catch(handler)", handler, takes=["input", "error"])
        return compose(combinators.CATCH, [self._node], on=on, handler=handler)

    def timeout(self, seconds: float) -> Stage[In, Out]:
        """Cancel this stage after ``seconds``, and raise `trio.TooSlowError`.

        The error has a ``continuation``, as an `AgentError` does, with the text that had arrived.
        """
        checks.seconds("timeout(seconds)", seconds)
        return compose(combinators.TIMEOUT, [self._node], seconds=seconds)

    def named(self, name: str) -> Self:
        """A copy with another name. The stages inside a composition keep theirs."""
        return with_node(self, attrs.evolve(self._node, name=name))

    def as_tool(
        self,
        *,
        name: str | None = None,
        description: str | None = None,
        needs_approval: bool | Callable[..., object] = False,
        background: bool = False,
    ) -> Tool:
        """This stage as a tool. Its events, usage and failures are those of the calling run.

        The parameters are the fields of its input type, or else one called ``input``.

        A background task fails as any tool does, and one that is cancelled too late gives its
        result. A ``wait_for_task`` that the agent calls itself is not counted. An agent that waits
        hears a sent message at once, and its tasks go on.

        :param background: A call is answered at once, and the stage runs while the agent goes on.
            Its output comes later, as a result of the tool ``wait_for_task``. An agent that has
            answered waits for the tasks that are left, and then takes another turn.
        """
        name = name or self._node.label
        return stage_tool(self._node, name, description, needs_approval, background)

    def mermaid(self) -> str:
        """This composition as the text of a Mermaid flowchart."""
        return description.mermaid(self._node)

    def describe(self) -> dict[str, Any]:
        """What this flow may do, as JSON data: models, tools, approvals, budgets and access.

        It is the same in every process. It holds no key, no instructions and no tool's defaults.
        """
        return description.describe(self._node)


def node_of(stage: Stage[Any, Any]) -> Runnable:
    return stage._node


def checked_options(**options: Unpack[RunOptions]) -> RunOptions:
    """For options that will serve many runs: refuse them now, and use up no iterator later."""
    return {**options, "middleware": Options(**options).middleware}


def with_node(stage: S, node: Runnable) -> S:
    """A copy of ``stage``, of the same class, with another node inside."""
    clone = copy.copy(stage)
    Stage.__init__(clone, node)
    return clone


class StageNode(Runnable):
    def replaced_by(self, other: object) -> Runnable:
        if not isinstance(other, Stage):
            raise CompositionError(f"{self.name!r} has no model. Override it with a stage.")
        return node_of(other.named(self.name))


@attrs.frozen(eq=False, repr=False, slots=False, kw_only=True)
class _Composite(StageNode):
    """What every combinator makes. Until it is named, its name is its kind."""

    traits: combinators.Combinator
    arguments: dict[str, Any]
    inside: Occupants
    line: range
    """The positions of the parts that a continuation goes to."""

    def perform(self, invocation: Invocation, input: Any) -> Any:
        return self.traits.body(invocation, input, **self.arguments)  # not awaited: a frame less

    @property
    def occupants(self) -> Occupants:
        if self.is_unnamed:
            return self.inside
        return {**self.inside, self.name: self}

    @property
    def converses(self) -> bool:
        return bool(self.line)

    @property
    def description(self) -> str:
        # A wrapper, such as a timeout, is for whatever the agent inside it is for.
        is_wrapper = len(self.parts) == 1 and self.converses
        return self.part_at(0).description if is_wrapper else ""

    def passes_conversation_to(self, position: int) -> bool:
        return position % len(self.parts) in self.line

    def types(self) -> Iterable[Any]:
        return map(return_type, self.arguments.values())  # of a vote or a handler

    def details(self) -> dict[str, Any]:
        return self.arguments


class Parallel(Stage[In, list[T]]):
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
        return compose(combinators.AGGREGATE, [self._node], vote=vote)

    def named(self, name: str) -> Stage[In, list[T]]:  # type: ignore[override]
        """A copy with another name, which ``/`` takes as one branch."""
        return super().named(name)


def parallel(*branches: Stage[A, C]) -> Parallel[A, C]:
    """Run every branch at once on the same input. One failure cancels the rest."""
    nodes = nodes_of("parallel()", branches)
    return Parallel(_composite(combinators.PARALLEL, nodes, apart(nodes)))


def forum(*members: Stage[A, object], captain: Stage[A, C], rounds: int = 1) -> Stage[A, C]:
    """Have the members answer at once, ``rounds`` times over, and then the captain.

    All get the same input. The captain, and the members after the first round, also get the latest
    answers by name as `Context.contributions`, which an agent puts in its prompt.
    """
    nodes = nodes_of("forum()", members)
    [chair] = nodes_of("forum(captain=)", [captain])
    checks.whole_number("forum(rounds=)", rounds, least=1)
    inside = {**apart(nodes), **chair.occupants}
    return compose(combinators.FORUM, [*nodes, chair], inside, rounds=rounds)


def first_of(*branches: Stage[A, C], stagger: float = 0) -> Stage[A, C]:
    """Give the first success. The losers are cancelled and awaited, and their usage counts.

    Each branch starts ``stagger`` seconds after the one before, or as soon as one fails. If all
    fail, `AllFailed` is raised.
    """
    nodes = nodes_of("first_of()", branches)
    checks.seconds("first_of(stagger=)", stagger)
    return compose(combinators.FIRST_OF, nodes, apart(nodes), racers=len(nodes), stagger=stagger)


def fallback(*branches: Stage[A, C]) -> Stage[A, C]:
    """Try each branch in turn until one succeeds: `first_of`, with no overlap."""
    nodes = nodes_of("fallback()", branches)
    return compose(combinators.FALLBACK, nodes, racers=len(nodes), stagger=math.inf)


def compose(
    kind: combinators.Combinator,
    parts: Sequence[Runnable],
    inside: Occupants | None = None,
    **arguments: object,
) -> Stage[Any, Any]:
    """A combinator of ``parts``. If they run at once, ``inside`` is their checked occupants."""
    return Stage(_composite(kind, parts, inside or together(parts), **arguments))


def _composite(
    kind: combinators.Combinator, parts: Sequence[Runnable], inside: Occupants, **arguments: object
) -> _Composite:
    return _Composite(
        kind.kind,
        parts=tuple(parts),
        traits=kind,
        accepts=kind.accepts(parts[0].accepts),
        gives=kind.gives(parts),
        arguments=arguments,
        inside=inside,
        line=kind.line(parts),
    )


def _spread(node: Runnable, kind: combinators.Combinator) -> tuple[Runnable, ...]:
    """Its parts, if an operator of ``kind`` extends it, or else itself."""
    return node.parts if node.traits is kind and node.is_unnamed else (node,)


def nodes_of(where: str, stages: Sequence[Stage[Any, Any]]) -> list[Runnable]:
    if not stages:
        raise CompositionError(f"{where} has no branches. Give it at least one stage.")
    for stage in stages:
        if not isinstance(stage, Stage):
            fix = "Wrap the function: stage(function)." if callable(stage) else "Give each alone."
            raise CompositionError(f"{where} takes stages, and got {stage!r:.80}. {fix}")
    return [node_of(stage) for stage in stages]
