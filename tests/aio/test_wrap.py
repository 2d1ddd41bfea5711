import asyncio
import contextvars
import functools

import pytest
import trio

from tests.support.helpers import agent, only, results, step
from tests.support.loops import each_canceller, on_asyncio, until
from trio_agents import (
    CompositionError,
    Context,
    Middleware,
    Progress,
    RunPaused,
    Token,
    ToolCall,
    ToolError,
    aio,
    first_of,
    stage,
    tool,
)
from trio_agents._stages.tool import callee_of


@tool(needs_approval=True)
async def pay(cents: int) -> str:
    return "paid"


@on_asyncio
async def test_a_tool_keeps_its_schema_and_runs_on_the_callers_loop():
    loop, user = asyncio.get_running_loop(), contextvars.ContextVar("user")

    async def find(number: int, ctx: Context) -> str:
        """Find an order."""
        assert asyncio.get_running_loop() is loop
        await ctx.emit(ctx.usage.tool_calls)
        if number < 0:
            raise ToolError("No such order.")
        return f"{user.get()} {number}"

    assert callee_of(tool(aio.wrap(find))).spec == callee_of(tool(find)).spec
    user.set("Ada")
    calls = [ToolCall("find", {"number": n}) for n in (7, -1)]
    clerk = agent("a", calls, "Done", tools=[aio.wrap(find)])
    async with aio.session(clerk, "") as session:
        events = [event async for event in session]
    assert [r.text for r in results(clerk.model.requests[1])] == ["Ada 7", "No such order."]
    assert [event.value for event in only(Progress, events)] == [1, 1]


@on_asyncio
async def test_partials_methods_and_callable_objects_can_be_wrapped():
    async def look(table: str, key: int) -> str:
        return f"{table} {key}"

    class Counter:
        """Count up."""

        async def __call__(self, key: int) -> int:
            return key + 1

        @aio.wrap
        async def down(self, key: int) -> int:
            return key - 1

    for function in functools.partial(look, table="t"), Counter():
        assert callee_of(tool(aio.wrap(function))).spec == callee_of(tool(function)).spec
    flow = stage(aio.wrap(Counter())) / stage(Counter().down)
    assert (await aio.run(flow, 5)).output == [6, 4]
    assert await Counter().down(5) == 4  # on asyncio it is the plain function


@on_asyncio
async def test_approvers_and_hooks_can_be_wrapped():
    seen = []

    class Log(Middleware):
        @aio.wrap
        async def tool(self, ctx, call, proceed):
            await asyncio.sleep(0)
            try:
                return (await proceed(call)).upper()
            finally:
                seen.append(call.name)

    @aio.wrap
    async def approve(call):
        await asyncio.sleep(0)
        return True

    def clerk():
        return agent("a", ToolCall("pay", {"cents": 1}), lambda r: results(r)[0].text, tools=[pay])

    saved = asyncio.Queue()
    options = {"middleware": [Log()], "on_checkpoint": aio.wrap(saved.put)}
    assert (await aio.run(clerk(), "", approver=approve, **options)).output == "PAID"
    assert not saved.empty()
    with pytest.raises(RunPaused) as paused:
        await aio.run(flow := clerk(), "", **options)
    snapshot = paused.value.snapshot
    assert (
        await aio.run(flow, snapshot.approve(snapshot.pending[0].id), **options)
    ).output == "PAID"
    assert seen == ["pay"] * 3


@each_canceller
@on_asyncio
async def test_cancelling_the_run_cancels_the_function_once_and_waits_for_it(cancelling):
    log = []

    async def run(cancel):
        @aio.wrap
        async def work(_):
            try:
                asyncio.get_running_loop().call_soon(cancel)
                await aio.run(step("inner", delay=99), "")
            finally:
                await asyncio.sleep(0.005)
                log.append(await aio.call(step("tidy"), ""))

        try:
            await aio.run(stage(work), "")
        finally:
            log.append("returned")

    assert await cancelling(run)
    assert log == ["tidy", "returned"]


@on_asyncio
async def test_the_loser_of_a_race_is_cancelled_and_waited_for():
    started, log = asyncio.Event(), []

    @aio.wrap
    async def loser(_):
        try:
            started.set()
            await asyncio.sleep(99)
        finally:
            await asyncio.sleep(0.005)
            log.append("ended")

    winner = stage(aio.wrap(lambda _: started.wait()), name="winner")
    assert (await aio.run(first_of(stage(loser), winner), "")).output is True
    assert log == ["ended"]


@on_asyncio
async def test_a_flow_that_the_function_runs_joins_the_run():
    inner = agent("inner", "One", "Two", repeat=True)

    @stage
    @aio.wrap
    async def outer(text: str) -> list[str]:
        both = await asyncio.gather(aio.run(inner, "a"), aio.run(inner, "b"))
        return sorted(result.output for result in both)

    async with aio.session(outer, "") as session:
        events = [event async for event in session]
    assert (events[-1].output, events[-1].usage.requests) == (["One", "Two"], 2)
    assert {token.path[0] for token in only(Token, events)} == {"outer"}


@pytest.mark.slow
@on_asyncio
async def test_an_approval_below_the_function_pauses_the_run():
    clerk = agent("clerk", ToolCall("pay", {"cents": 1}), "Paid", tools=[pay])

    @stage
    @aio.wrap
    async def outer(text: str) -> str:
        return (await aio.run(clerk, text)).output

    with pytest.raises(RunPaused) as paused:
        await aio.run(outer, "")
    snapshot = paused.value.snapshot
    assert (await aio.run(outer, snapshot.approve(snapshot.pending[0].id))).output == "Paid"


@on_asyncio
async def test_what_the_function_left_running_through_the_bridge_ends_with_it():
    log, strays = [], []

    @stage
    @aio.wrap
    async def careless(_):
        strays.append(asyncio.create_task(aio.run(step("a", delay=99, log=log), "")))
        await until(lambda: log)

    await aio.run(careless, "")
    assert log == ["a", "a cancelled"]
    await asyncio.wait(strays)
    assert strays[0].cancelled()


@on_asyncio
async def test_a_function_that_asyncio_alone_cancels_is_a_failure():
    @stage
    @aio.wrap
    async def doomed(_):
        asyncio.current_task().cancel()
        await asyncio.sleep(99)

    with pytest.raises(RuntimeError, match=r"doomed\(\) was cancelled on asyncio"):
        await aio.run(doomed, "")


@pytest.mark.parametrize("seconds", [0, 0.001])  # asyncio fails in two ways
def test_an_asyncio_tool_that_is_not_wrapped_names_the_fix(seconds):
    async def find() -> None:
        await asyncio.sleep(seconds)

    fix = r"find\(\) needs asyncio.*@aio\.wrap"
    with pytest.raises(CompositionError, match=fix):
        asyncio.run(aio.run(agent("a", ToolCall("find"), tools=[find]), ""))
    with pytest.raises(CompositionError, match=fix):
        trio.run(agent("a", ToolCall("find"), tools=[find]), "")


def test_a_hook_that_is_not_wrapped_and_a_stage_that_is_awaited_name_the_fix():
    class Slow(Middleware):
        async def stage(self, ctx, input, proceed):
            await asyncio.sleep(0.001)

    with pytest.raises(CompositionError, match=r"stage\(\) needs asyncio.*@aio\.wrap"):
        asyncio.run(aio.run(step("a"), "", middleware=[Slow()]))
    with pytest.raises(RuntimeError, match=r"aio\.run"):
        asyncio.run(step("a")(""))


async def test_other_mistakes_name_their_fix():
    @aio.wrap
    async def find(_):
        pass

    with pytest.raises(CompositionError, match=r"no asyncio loop behind it.*aio\.run"):
        await stage(find)("")
    with pytest.raises(CompositionError, match="below @tool"):
        aio.wrap(pay)
