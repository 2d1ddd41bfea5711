"""Random compositions: as data, as a model of what they do, and as real stages.

To add a combinator, give it a row in `_SHAPES` and a case in `Builder._combine`. Unless it gives
one of its parts' outputs, it needs a case in `outputs` too.
"""

import itertools

import attrs
import trio

from tests.simulation.models import INVALID, Model
from tests.simulation.world import SECRET, Broken, passed_on, subject_of
from trio_agents import (
    Agent,
    Context,
    ToolError,
    fallback,
    first_of,
    forum,
    parallel,
    stage,
    team,
    tool,
    toolset,
)
from trio_agents.web import page_tool

NONE, LAST, ALL = slice(0), slice(-1, None), slice(None)


@attrs.frozen
class Shape:
    size: int
    """How many parts it has."""
    outer: slice = ALL
    """The parts whose output is its own. The others are inner."""
    times: int = 1
    """How often it may run each part."""
    is_race: bool = False
    """Whether it may cut a part short."""


_SHAPES = {
    "retry": Shape(1),
    "named": Shape(1),
    "catch": Shape(1),
    "timeout": Shape(1, is_race=True),
    "loop": Shape(1, times=2),
    "speculative": Shape(1, times=2, is_race=True),
    "map": Shape(1, NONE, times=2),
    "front": Shape(1),
    "sequence": Shape(2, LAST),
    "branch": Shape(2, LAST),
    "forum": Shape(2, LAST, times=2),
    "fallback": Shape(2),
    "first_of": Shape(2, is_race=True),
    "parallel": Shape(2, NONE),
    "aggregate": Shape(2, NONE),
    "nursery": Shape(2, NONE),
}
_TOOLS = {"work": 5, "pay": 4, "confirm": 1, "query": 1, "edit": 1, "look": 1.5, "wait": 0.4}
_DELAYS = [0, 0, 0.1, 0.1, 0.3, 1]


@attrs.frozen
class Part:
    kind: str
    name: str
    delay: float
    parts: tuple["Part", ...] = ()
    """A combinator's parts, a team's members, or the stage that an agent has for a tool."""
    plan: tuple[tuple[str, ...], ...] = ()
    """The tools that an agent calls, turn by turn."""
    provider: str = "verbose"

    def __str__(self):
        plan = "[" + ", ".join(map("+".join, self.plan)) + "]"
        parts = "(" + ", ".join(map(str, self.parts)) + ")"
        return self.name + plan * bool(self.plan) + parts * bool(self.parts)

    @property
    def shape(self):
        return _SHAPES.get(self.kind) or Shape(0, NONE if self.kind == "agent" else ALL)

    def walk(self):
        return [self, *[below for part in self.parts for below in part.walk()]]

    def has(self, *kinds):
        return any(part.kind in kinds for part in self.walk())


class Designer:
    """Makes up a flow."""

    def __init__(self, random):
        self._random = random
        self._numbers = itertools.count(1)

    def flow_of_at_most(self, effects):
        """Small ones find as much as large ones, in less time and with a shorter history."""
        while True:
            flow = self.flow(self._random.choice([1, 2, 2, 3, 3, 4, 6]))
            often = times(flow)
            leaves = [part for part in flow.walk() if part.kind not in (*_SHAPES, "team")]
            each = [often[p.name] * (1 + len(p.plan) + sum(map(len, p.plan))) for p in leaves]
            if effects / 2 < sum(each) <= effects:
                return flow

    def flow(self, size):
        random = self._random
        if size <= 1:
            kind = random.choices(["agent", "team", "function", "question"], [8, 1, 2, 0.5])[0]
            return self._team() if kind == "team" else self.part(kind, plan=self._plan(kind))
        if random.random() < 0.25:
            plan = [*self._plan("agent")[:1], ()]
            plan[random.randrange(len(plan))] += (random.choice(["helper", "errand"]),)
            return self.part("agent", self.flow(size - 1), plan=tuple(filter(None, plan)))
        kind = random.choice([*_SHAPES, "retry", "sequence"])
        if kind == "front":
            return self.part(kind, self.agent())
        first = random.randint(1, size - 1)
        sizes = [size - 1] if _SHAPES[kind].size == 1 else [first, size - first]
        return self.part(kind, *map(self.flow, sizes))

    def agent(self):
        return self.part("agent", plan=self._plan("agent"))

    def part(self, kind, *parts, plan=()):
        random = self._random
        provider = random.choice(["verbose", "verbose", "terse"])
        name = f"{kind}{next(self._numbers)}"
        return Part(kind, name, random.choice(_DELAYS), parts, plan, provider)

    def _team(self):
        second = self.agent()
        first = self.part("agent", plan=(("work", f"transfer_to_{second.name}"),))
        return self.part("team", first, second)

    def _plan(self, kind):
        random = self._random
        turns = random.choice([0, 1, 1, 1, 2, 3]) if kind == "agent" else 0
        calls = [random.choices([*_TOOLS], _TOOLS.values(), k=3) for _ in range(turns)]
        return tuple(tuple(some[: random.choice([1, 1, 2, 2, 3])]) for some in calls)


# What a flow does, worked out with no help from the library.


def outputs(part, trail):
    """The trails that it may give."""
    first, last = part.parts[:1] * 2 if len(part.parts) == 1 else part.parts or (None, None)
    match part.kind:
        case "agent" | "function" | "question":
            return {passed_on(part.name, trail)}
        case "catch":
            return outputs(first, trail) | {passed_on(part.name, trail)}
        case "loop":
            once = outputs(first, trail)
            twice = [outputs(first, each) for each in once if not _is_good_enough(each)]
            return set(filter(_is_good_enough, once.union(*twice)))
        case "sequence" | "branch":
            return {end for middle in outputs(first, trail) for end in outputs(last, middle)}
        case "forum":
            return outputs(last, trail)
        case "map":
            each = [outputs(first, item) for item in _items(trail)]
        case "parallel" | "aggregate" | "nursery":
            each = [outputs(below, trail) for below in part.parts]
        case _:
            return {output for below in part.parts for output in outputs(below, trail)}
    return {passed_on(part.name, *values) for values in itertools.product(*each)}


def times(part, so_far=1):
    """How often each stage may run for one task, by name."""
    below = [times(each, so_far * part.shape.times) for each in part.parts]
    return {part.name: so_far} | {name: n for each in below for name, n in each.items()}


def is_certain(part):
    """Whether everything that it starts is allowed to finish, if nothing goes wrong."""
    return not any(each.shape.is_race for each in part.walk())


def calls_are_effects(part):
    """Whether each tool call is one effect. A helper's is not, nor is one that asks first."""
    called = {name for each in part.walk() for turn in each.plan for name in turn}
    return called <= _TOOLS.keys() - {"confirm", "look"}


def holds_conversation(part):
    if part.kind in ("sequence", "agent"):
        return part.kind == "agent" or any(map(holds_conversation, part.parts))
    return any(map(holds_conversation, part.parts[part.shape.outer]))


def is_all_talk(part):
    """Whether an agent takes each task as it comes, and adds it to the conversation."""
    if part.kind in ("agent", "function", "question"):
        return part.kind == "agent"
    return part.shape.outer == ALL and all(map(is_all_talk, part.parts))


def _items(trail):
    return [passed_on("left", trail), passed_on("right", trail)]


@attrs.define
class Builder:
    """Makes the stages of one process."""

    scenario: object
    process: object

    def build(self, part, is_inner=False):
        outer = part.parts[part.shape.outer]
        below = [self.build(each, is_inner or each not in outer) for each in part.parts]
        if part.kind == "agent":
            return self._agent(part, below, is_inner)
        if part.kind in ("function", "question"):
            return self._function(part, is_inner)
        return self._combine(part, below)

    def _combine(self, part, below):
        first, last, name = below[0], below[-1], part.name

        async def split(input: str) -> list[str]:
            return _items(input)

        async def join(values) -> str:
            return passed_on(name, *(values.values() if isinstance(values, dict) else values))

        async def front(input: str) -> str:
            return await first(input)

        async def nursery(input: str) -> str:
            values = [None] * len(below)

            async def call(at):
                values[at] = await below[at](input)

            async with trio.open_nursery() as tasks:
                for at in range(len(below)):
                    tasks.start_soon(call, at)
            return passed_on(name, *values)

        match part.kind:
            case "retry":
                return first.retry(3, on=self.scenario.failures, delay=part.delay)
            case "named":
                return first.retry(1).named(name)
            case "catch":
                return first.catch(self.scenario.failures, lambda input, _: passed_on(name, input))
            case "timeout":
                return first.timeout(part.delay + 0.45)
            case "loop":
                return first.loop(until=_is_good_enough, max_rounds=2)
            case "speculative":
                return first.speculative(2, stagger=part.delay)
            case "map":
                mapped = stage(split, name=f"split{name}") >> first.map(
                    limit=1 + (part.delay < 0.3)
                )
                return mapped >> stage(join, name=name)
            case "front":
                return stage(front, name=name, conversation=first)
            case "sequence":
                return (first >> last).named(name)
            case "branch":
                return first.branch(last)
            case "forum":
                return forum(first, captain=last, rounds=1 + (part.delay == 0.1))
            case "fallback":
                return fallback(*below).named(name)
            case "first_of":
                return first_of(*below, stagger=part.delay).named(name)
            case "parallel":
                return parallel(*below) >> stage(join, name=name)
            case "aggregate":
                return parallel(*below).named(f"all{name}").aggregate(join)
            case "nursery":
                return stage(nursery, name=name)
            case "team":
                return team(*below)

    def _function(self, part, is_inner):
        world = self.scenario.world

        async def function(input: str, ctx: Context) -> str:
            if part.kind == "question":
                await self._ask(ctx, passed_on(part.name, input))
            async with world.effect(self.process, ctx, "function", part.name, input):
                await self._take(part.delay, part.name)
            return passed_on(part.name, input) + f" {SECRET}" * is_inner

        return stage(function, name=part.name)

    def _agent(self, part, helpers, is_inner):
        world = self.scenario.world
        delay = _DELAYS[
            -1 - _DELAYS.index(part.delay)
        ]  # the quicker its model, the slower its tools

        async def act(name, input, ctx, wait=None):
            # Each call of the plan has a name of its own: its turn, and its place there.
            place = f"{part.name}.{name}.{input.split()[3]}.{ctx.path[-1].rpartition('_')[2][0]}"
            async with world.effect(self.process, ctx, "tool", place, input):
                await (wait() if wait else self._take(delay, name))
            return f"Did {subject_of(input)}. " + f"{SECRET} " * 20

        async def work(input: str, ctx: Context) -> str:
            return await act("work", input, ctx)

        async def pay(input: str, ctx: Context) -> str:
            world.expect(world.verdicts.get(subject_of(input)), f"nobody approved {input}")
            return await act("pay", input, ctx)

        async def confirm(input: str, ctx: Context) -> str:
            if not await self._ask(ctx, subject_of(input)):
                raise ToolError("The user said no.")
            return await act("confirm", input, ctx)

        async def edit(input: str, ctx: Context) -> str:
            return await act("edit", input, ctx)

        async def wait(input: str, ctx: Context) -> str:
            return await act("wait", input, ctx, self._wait_for_the_application)

        def look(input: str) -> str: ...

        @toolset
        async def database():
            async def query(input: str, ctx: Context) -> str:
                world.expect(connection in self.scenario.connections, "a closed tool set was used")
                return await act("query", input, ctx)

            self.scenario.connections.add(connection := object())
            try:
                yield [query]
            finally:
                self.scenario.connections.remove(connection)

        makers = {
            "work": lambda: work,
            "pay": lambda: tool(pay, needs_approval=True),
            "confirm": lambda: confirm,
            "edit": lambda: tool(edit, sequential=True),
            "look": lambda: page_tool(look),
            "wait": lambda: wait,
            "query": lambda: database,
            "helper": lambda: helpers[0].as_tool(name="helper"),
            "errand": lambda: helpers[0].as_tool(name="errand", background=True),
        }
        return Agent(
            part.name,
            model=Model(self.scenario, self.process, part, is_inner),
            tools=[make() for name, make in makers.items() if any(name in t for t in part.plan)],
            tool_errors=(Broken,) if part.provider == "terse" else (),
            validate=lambda answer: INVALID not in answer,
        )

    async def _take(self, seconds, who):
        await trio.sleep(seconds)
        if self.scenario.mishaps.strikes(who, "broken effect"):
            raise Broken(SECRET)

    async def _ask(self, ctx, subject):
        answer = await ctx.ask(subject, output=bool)
        await trio.lowlevel.checkpoint()
        world = self.scenario.world
        world.expect(answer == world.verdicts.get(subject), f"{subject} got another's answer")
        return answer

    async def _wait_for_the_application(self):
        """For a webhook, or for a limiter that other work holds. A pause must wait for both."""
        webhook, limiter = trio.Event(), trio.CapacityLimiter(1)

        async def application():
            await trio.sleep(12)
            webhook.set()
            limiter.release_on_behalf_of(webhook)

        limiter.acquire_on_behalf_of_nowait(webhook)
        self.scenario.nursery.start_soon(application)
        await self.scenario.world.random.choice([webhook.wait, limiter.acquire])()


def _is_good_enough(output):
    """Whether a loop ends with this. It cannot count its rounds, since a replay skips some."""
    return output[output.index(":") + 1] > "4"
