"""What each combinator does, and one record of its traits.

Those that run one stage at a time come first. Each is a few lines around a loop or a ``try``.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Sequence,
)
from typing import Any, TypeAlias, Union

import attrs
import trio

from trio_agents._format.values import digest
from trio_agents._graph.node import BUT_FIRST, BUT_LAST, FIRST, LAST, NONE, Node, Traits
from trio_agents._graph.routes import Routes
from trio_agents._journal.copying import keep
from trio_agents._journal.record import MISSING, RENEWALS, DenseOutputs, Record
from trio_agents._journal.storing import mismatch, name_item
from trio_agents._nursery import open_nursery
from trio_agents._run.execute import recall, run_child, skip_children
from trio_agents._run.invocation import Invocation
from trio_agents._run.pause import Branches
from trio_agents._values.callbacks import call
from trio_agents._values.errors import (
    AllFailed,
    BudgetExceeded,
    CompositionError,
    ProviderError,
    binds,
)
from trio_agents._values.requests import MAX_RETRY_AFTER

Errors: TypeAlias = type[Exception] | tuple[type[Exception], ...]

# Marks a loop whose earlier rounds are dropped. A version 1 snapshot has all of them instead.
_DROPS_ROUNDS = "drops rounds"


async def sequence(here: Invocation, value: object) -> object:
    steps = range(len(here.stage.parts))
    # Only the latest output is kept, so a replay starts from the step that gave it.
    first = max((step for step in here.record.outputs if step in steps), default=0)
    skip_children(here, steps[:first])
    for step in steps[first:]:
        value = await run_child(here, step, value)
        here.record.forget_output(step - 1)
    return value


async def loop(
    here: Invocation,
    input: object,
    *,
    until: Callable[..., object],
    feedback: Callable[..., object] | None,
    max_rounds: int,
) -> object:
    record = here.record
    if not record.outputs:
        record.note(_DROPS_ROUNDS, True)
    drops_rounds = _DROPS_ROUNDS in record.notes
    first = max(record.outputs, default=0) if drops_rounds else 0
    skip_children(here, range(min(first, max_rounds)))
    for round in range(first, max_rounds):
        output = await run_child(here, round, input)
        if drops_rounds:
            record.epoch = round
            if round - 1 in record.outputs:
                record.forget_output(round - 1)
                record.forget_children()  # the stages that `until` and `feedback` called
        if await call(until, output):
            return output
        if round + 1 < max_rounds:
            input = output if feedback is None else await call(feedback, output)
    raise BudgetExceeded(
        f"until= was still false after max_rounds={max_rounds}. Raise it, or relax the condition."
    )


async def branch(here: Invocation, input: object, *, routes: Routes) -> object:
    output = await run_child(here, 0, input)
    return await run_child(here, 1 + routes.choose(output), output)


async def retry(
    here: Invocation, input: object, *, attempts: int, on: Errors, delay: float
) -> object:
    record = here.record
    here.may_replay = True
    kept = keep(input)  # the attempt may change it
    while True:
        record.has_replies = False
        try:
            return await run_child(here, 0, input)
        except on as error:
            wait = delay
            has_advanced = False
            if isinstance(error, ProviderError):
                wait = max(delay, error.retry_after or 0)
                has_advanced = error.retryable and record.has_replies and not _has_strayed(record)
            record.attempt = 1 if has_advanced else record.attempt + 1
            is_hopeless = binds(error, here.depth) or wait > max(delay, MAX_RETRY_AFTER)
            if is_hopeless or record.attempt >= attempts:
                raise
            # Since the count can start again, it is the agents' budgets that must end the work.
            renewals = record.notes.get(RENEWALS, 0)
            renews = not has_advanced and renewals < attempts - 1
            record.note(RENEWALS, renewals + renews)
            record.rewind(renews_budgets=renews)
        with here.idle(only_if_asked=True):
            await trio.sleep(wait)
        input = await recall(here, kept)


def _has_strayed(record: Record) -> bool:
    """Whether a function has passed over its finished calls, so that new replies are no advance."""
    # An agent's replay starts at its latest turn, and so never comes to the calls of the others.
    callers = (e for e in record.walk() if e.stage and (e.is_tool_call or not e.stage.provider))
    return any(e.has_unclaimed(child.name) for e in callers for child in e.children.values())


async def catch(
    here: Invocation, input: object, *, on: Errors, handler: Callable[..., object]
) -> object:
    try:
        return await run_child(here, 0, input)
    except on as error:
        if binds(error, here.depth):
            raise
        here.record.go_on()
        return await call(handler, here.run.journal.as_replayed(input), error)


async def timeout(here: Invocation, input: object, *, seconds: float) -> object:
    async def watch() -> None:
        await trio.sleep(seconds)
        # Waiting for a person is not being slow. But a message may wake it, so go on watching.
        while here.work.is_all_parked():  # noqa: ASYNC110
            await trio.sleep(max(seconds, 1))
        nursery.cancel_scope.cancel()

    if here.stage.converses:
        here.own_slot()
    async with open_nursery() as nursery:
        nursery.start_soon(watch)
        output = await run_child(here, 0, input)
        nursery.cancel_scope.cancel()
        return output
    error = trio.TooSlowError(
        f"{here.stage.label}: It took more than {seconds:g} seconds. Give timeout() longer."
    )
    vars(error)["continuation"] = None  # which `execute` fills in, as on our own errors
    raise error


# What each combinator that runs stages at once does: a few lines around a nursery.


# A map with no limit gives way to other tasks after starting this many items.
_ITEMS_AT_A_TIME = 64


async def parallel(here: Invocation, input: object) -> list[object]:
    return await _at_once(here, range(len(here.stage.parts)), input, None)


async def aggregate(here: Invocation, input: object, *, vote: Callable[..., object]) -> object:
    names = [branch.label for branch in here.stage.parts[0].parts]
    was_stored = 0 in here.record.outputs
    outputs = await run_child(here, 0, input)
    if was_stored and not (isinstance(outputs, list) and len(outputs) == len(names)):
        await here.run.abort(mismatch(here.stage.name, "it has no output for each branch"))
    return await call(vote, dict(zip(names, outputs, strict=True)))


async def forum(here: Invocation, input: object, *, rounds: int) -> object:
    *members, _ = here.stage.parts
    stride = len(members) + 1  # the captain's position is skipped in each round
    # Only the last whole round is kept, so a replay starts from that one.
    earliest = min((at // stride for at in here.record.outputs if at != len(members)), default=0)
    answers = None
    first = min(earliest, rounds - 1)
    skip_children(here, (at for at in range(first * stride) if at % stride != len(members)))
    for round in range(first, rounds):
        positions = range(round * stride, round * stride + len(members))
        outputs = await _at_once(here, positions, input, answers)
        answers = {member.label: output for member, output in zip(members, outputs, strict=True)}
        for position in positions:
            here.record.forget_output(position - stride)
    return await run_child(here, len(members), input, contributions=answers)


async def race(here: Invocation, input: object, *, racers: int, stagger: float) -> object:
    record, journal = here.record, here.run.journal
    wins: dict[int, object] = {}
    errors: dict[int, Exception] = {}
    kept = keep(input) if stagger else None  # an earlier racer may change it

    async def racer(position: int, segment: str) -> None:
        try:
            given = await recall(here, kept) if position and stagger else input
            wins[position] = await run_child(here, position, given, segment)
            branches.cancel()
        except Exception as error:
            if binds(error, here.depth):
                raise
            errors[position] = error

    if not record.outputs:  # or else it was won before a crash
        # These do not wait for their turn again, or the run could pause before it came to them.
        earlier = list(record.children.values())
        waited = [each.position or 0 for each in earlier if journal.may_have_waited(each)]
        begun = max(waited, default=0) if stagger < math.inf else 0
        failures_used = min(begun, sum(each.error is not None for each in earlier))
        async with Branches(here.work) as branches:
            for position in range(racers):
                if position > begun and stagger:
                    with trio.move_on_after(stagger):
                        while len(errors) <= failures_used:
                            await branches.next_end()
                        failures_used += 1
                    await trio.lowlevel.checkpoint_if_cancelled()
                branches.start(racer, position, _segment(here, position))
    if not record.outputs:
        raise _all_failed([errors[position] for position in range(racers)])
    # The journal has the first to finish. Another may have been the first to return.
    winner = min(record.outputs)
    if winner in wins:
        return wins[winner]
    return await run_child(here, winner, input)


async def map_(here: Invocation, items: Any, *, limit: int | None) -> list[object]:
    _check_items(here, items)
    if isinstance(items, set | frozenset):  # whose order would be another in another process
        items = sorted(items, key=lambda item: digest(item, otherwise=id))
    name = here.stage.parts[0].name
    outputs: list[object] = []
    if not isinstance(here.record.outputs, DenseOutputs):
        here.record.outputs = DenseOutputs(here.record.outputs)

    async def work(position: int, item: object) -> None:
        try:
            outputs[position] = await run_child(here, position, item, f"{name}[{position}]")
        except Exception as error:
            name_item(error, here.record, position)
            raise

    async with contextlib.AsyncExitStack() as stack:
        source = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        if isinstance(source, AsyncGenerator):
            stack.push_async_callback(source.aclose)
        async with Branches(here.work) as branches:
            for position in itertools.count():
                if position % _ITEMS_AT_A_TIME == _ITEMS_AT_A_TIME - 1:
                    await trio.lowlevel.checkpoint()
                # Before the item is taken, which may be costly.
                while branches.running == limit:
                    await branches.next_end()
                await trio.lowlevel.checkpoint_if_cancelled()
                item = await next_of(source)
                if item is MISSING:
                    break
                outputs.append(None)
                branches.start(work, position, item)
    return outputs


async def _at_once(
    here: Invocation, positions: range, input: object, answers: dict[str, object] | None
) -> list[object]:
    outputs = dict.fromkeys(positions)

    async def branch(position: int, segment: str) -> None:
        outputs[position] = await run_child(here, position, input, segment, answers)

    async with Branches(here.work) as branches:
        for position in positions:
            branches.start(branch, position, _segment(here, position))
    return list(outputs.values())


def _segment(here: Invocation, position: int) -> str:
    # Taken before the task starts, so that paths follow the written order and not the scheduler's.
    return here.segment_for(here.stage.part_at(position).name)


def _all_failed(errors: list[Exception]) -> AllFailed:
    first = errors[0]
    while isinstance(first, ExceptionGroup):  # whose repr would double with each nested race
        first = first.exceptions[0]
    return AllFailed(f"Every branch failed, the first with {first!r}. See .exceptions", errors)


async def next_of(source: Iterator[object] | AsyncIterator[object]) -> object:
    if isinstance(source, AsyncIterator):
        return await anext(source, MISSING)
    return next(source, MISSING)


def check_iterable(where: str, items: object) -> None:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable | AsyncIterable):
        raise CompositionError(
            f"{where} takes an iterable of inputs, and got a {type(items).__name__}. "
            "Put it in a list."
        )


def _check_items(here: Invocation, items: object) -> None:
    check_iterable("map()", items)
    if isinstance(items, Iterator | AsyncIterator):
        if items is here.record.source:
            raise CompositionError(
                "map() cannot be retried over an iterator that it has already used. "
                "Give it a list, or retry each item: stage.retry(n).map()."
            )
        here.record.source = items


# Every kind of combinator, as one record of its traits and its body.


@attrs.frozen(eq=False, repr=False, slots=False)
class Combinator(Traits):
    body: Callable[..., Awaitable[object]] = attrs.field(kw_only=True)
    """Takes the invocation, the input, and by name the arguments that it was made with."""


def any_of(parts: Sequence[Node]) -> Any:
    return Union[tuple(part.gives for part in parts)]  # noqa: UP007


def _last(parts: Sequence[Node]) -> Any:
    return parts[-1].gives


def _list_of(item: Any) -> Any:
    return list[item]


SEQUENCE = Combinator(
    "sequence",
    _last,
    body=sequence,
    speaker=-1,
    answers=LAST,
    is_chain=True,
    is_boxed=False,
)
# Until a round has been judged, nobody knows that it is the last.
LOOP = Combinator("loop", _last, body=loop, answers=NONE, repeats=True)
BRANCH = Combinator(
    "branch",
    lambda parts: any_of(parts[BUT_FIRST]),
    body=branch,
    converses=BUT_FIRST,
    answers=BUT_FIRST,
    steps=(FIRST, BUT_FIRST),
    is_conditional=True,
)
RETRY = Combinator("retry", _last, body=retry)
CATCH = Combinator("catch", _last, body=catch)
TIMEOUT = Combinator("timeout", _last, body=timeout)

PARALLEL = Combinator("parallel", lambda _: list, body=parallel, converses=NONE, is_boxed=False)
AGGREGATE = Combinator("aggregate", lambda _: Any, body=aggregate, converses=NONE, answers=NONE)
FORUM = Combinator(
    "forum",
    _last,
    body=forum,
    speaker=-1,
    converses=LAST,
    answers=LAST,
    steps=(BUT_LAST, LAST),
)
MAP = Combinator("map", lambda _: list, _list_of, body=map_, converses=NONE, hides_outputs=True)
FIRST_OF = Combinator("first_of", any_of, body=race, is_exclusive=True)
FALLBACK = attrs.evolve(FIRST_OF, kind="fallback")
SPECULATIVE = attrs.evolve(FIRST_OF, kind="speculative")
