import asyncio
import contextlib

import attrs
import pytest
import trio

from tests.support.helpers import (
    after,
    agent,
    approve_all,
    gate,
    no_task_left,
    only,
    paused,
    results,
    sign,
    step,
    stored,
)
from tests.support.loops import on_asyncio
from trio_agents import (
    Budget,
    BudgetExceeded,
    Middleware,
    ProviderError,
    RunPaused,
    StageStarted,
    ToolCall,
    ToolError,
    ToolFinished,
    aio,
    stage,
    team,
    tool,
    toolset,
)
from trio_agents.messages import ToolMessage, UserMessage
from trio_agents.store import Store

START = ToolCall("helper", {"input": "x"})
WAIT = ToolCall("wait_for_task", {"task": "helper-1-1"})
CANCEL = ToolCall("cancel_task", {"task": "helper-1-1"})


async def nap(seconds: float) -> str:
    await trio.sleep(seconds)
    return "rested"


def boss(helper, *replies, tools=(), **options):
    tools = [helper.as_tool(name="helper", background=True), nap, *tools]
    return agent("boss", *replies, tools=tools, **options)


def collected(result):
    messages = [m for m in result.continuation.messages if isinstance(m, ToolMessage)]
    return [r.text for m in messages for r in m.results if r.name == "wait_for_task"]


async def test_a_call_is_answered_at_once_and_its_output_comes_later_as_a_tools(autojump_clock):
    helper = agent("finder", after(5, "found"))
    naps = [ToolCall("nap", {"seconds": 3})] * 3
    worker = boss(helper, START, *naps, "done")
    async with worker.session("go") as session:
        events = [event async for event in session]
        result = await session.result()
    assert trio.current_time() == 9 and result.usage.requests == 6
    requests = worker.model.requests
    assert "helper-1-1" in results(requests[1])[0].text
    assert [results(request)[0].text for request in requests[2:]] == ["rested", "found", "rested"]
    assert len({request.tools for request in requests}) == 1
    assert sum(isinstance(m, UserMessage) for m in result.continuation.messages) == 1
    assert "found" in [event.result for event in only(ToolFinished, events)]
    assert only(StageStarted, events)[1].path == ("boss", "finder")


async def test_an_agent_that_has_answered_waits_for_all_and_takes_another_turn(autojump_clock):
    @stage
    async def helper(seconds: int) -> int:
        await trio.sleep(seconds)
        return seconds

    starts = [ToolCall("helper", {"input": seconds}) for seconds in (9, 2)]
    worker = boss(helper, starts, "I am waiting.", "11", output=int)
    result = await worker.run("go")
    assert (result.output, collected(result), trio.current_time()) == (11, ["9", "2"], 9)
    assert result.continuation.messages[3].text == "I am waiting."


async def test_the_model_can_wait_for_a_task_once(autojump_clock):
    result = await boss(step("h", "found", delay=5), START, WAIT, WAIT, "done").run("go")
    first, second = collected(result)
    assert first == "found" and "There is no task" in second


async def test_the_model_can_cancel_a_task_even_one_that_waits_for_approval(autojump_clock):
    log = []
    for helper in step("h", delay=99, log=log), gate():
        result = await boss(helper, START, after(1, CANCEL), "done").run("go")
        assert (result.output, collected(result)) == ("done", [])
    assert log == ["h", "h cancelled"] and trio.current_time() == 2


@pytest.mark.parametrize(("output", "told"), [("sent", "sent"), (OSError("full"), "OSError: full")])
async def test_cancelling_a_task_that_has_ended_loses_nothing(output, told, autojump_clock):
    def respond(request):
        seen = sum(isinstance(m, ToolMessage) for m in request.continuation.messages)
        return [START, CANCEL, "done", "done"][seen]

    async def slowly(request):
        await trio.sleep(2)
        return respond(request)

    worker = boss(step("h", output, delay=1), slowly, repeat=True, tool_errors=OSError)
    snapshots = []
    whole = await worker.run("go", on_checkpoint=snapshots.append)
    assert "already ended" in whole.continuation.messages[4].results[0].text
    for result in whole, *[await worker.run(stored(each)) for each in snapshots]:
        assert collected(result) == [told]


async def test_a_task_that_finishes_in_spite_of_being_cancelled_gives_its_result(autojump_clock):
    @stage
    async def helper(input: str) -> str:
        with trio.CancelScope(shield=True):
            await trio.sleep(5)
        return "sent"

    async def save(snapshot):
        await trio.sleep(0.1)

    for options in {}, {"on_checkpoint": save}:
        result = await boss(helper, START, after(1, CANCEL), "done").run("go", **options)
        assert collected(result) == ["sent"]


async def test_a_tasks_error_passes_the_tool_sets_as_the_agents_own_does(autojump_clock):
    @toolset
    async def careless():
        with contextlib.suppress(Exception):
            yield []

    @toolset
    async def serving():
        async with trio.open_nursery():
            yield []

    for block in careless, serving:
        with pytest.raises(OSError, match="full"):
            await boss(step("h", OSError("full"), delay=1), START, "waiting", tools=[block])("go")


async def test_tasks_end_with_a_cancelled_agent_and_outlast_an_interruption(autojump_clock):
    log = []
    helper = step("h", "found", delay=9, log=log)
    with no_task_left(), trio.move_on_after(1):
        await boss(helper, START, "waiting")("go")
    assert log == ["h", "h cancelled"]

    worker = boss(helper, START, WAIT, ToolCall("sign"), "waiting", "done", tools=[sign])
    async with worker.session("go") as session:
        async for event in session:
            if getattr(event, "name", None) == "wait_for_task" and len(worker.model.requests) == 2:
                session.send("Well?", interrupt=True)
    result = await worker.run(approve_all(stored(event.snapshot)))
    assert collected(result)[-1] == "found" and log[2:] == ["h"]


async def test_an_agent_that_only_waits_for_its_tasks_hears_a_message_at_once(autojump_clock):
    log = []
    heard_at = []

    def reply(request):
        heard_at.append((request.continuation.messages[-1].text, trio.current_time()))
        return "Not yet."

    worker = boss(step("h", "found", delay=99, log=log), START, "waiting", reply, "done")
    async with worker.session("go") as session, trio.open_nursery() as nursery:
        nursery.start_soon(session.result)
        await trio.sleep(5)
        session.send("Well?")
    assert (heard_at, log) == ([("Well?", 5)], ["h"])
    assert results(worker.model.requests[-1])[0].text == "found"


async def test_the_calls_that_the_agent_makes_by_itself_are_not_counted(autojump_clock):
    helper = step("h", "found", delay=1)
    snapshots = []
    worker = boss(helper, START, "waiting", "done", budget=Budget(tool_calls=1))
    result = await worker.run("go", on_checkpoint=snapshots.append)
    assert (collected(result), result.usage.tool_calls) == (["found"], 1)
    for snapshot in snapshots[-4:]:
        worker = boss(helper, "done", repeat=True, budget=Budget(tool_calls=1))
        assert collected(await worker.run(stored(snapshot))) == ["found"]
    with pytest.raises(BudgetExceeded):
        await boss(helper, START, WAIT, budget=Budget(tool_calls=1))("go")


@pytest.mark.parametrize("then", [WAIT, "waiting"])
async def test_a_task_pauses_the_run_only_when_the_agent_can_go_no_further(then, autojump_clock):
    helper = gate()
    worker = boss(helper, START, after(30, ToolCall("nap", {"seconds": 30})), then, "done")
    snapshot = await paused(worker.run("go"))
    assert trio.current_time() == 60 and [call.name for call in snapshot.pending] == ["sign"]
    result = await worker.run(approve_all(snapshot))
    assert (collected(result), result.usage.requests) == (["ok"], 6)


async def test_a_pause_waits_for_a_task_and_keeps_its_output(autojump_clock):
    log = []
    helper = step("h", "found", delay=30, log=log)
    worker = boss(helper, START, ToolCall("sign"), *["done"] * 2, tools=[sign])
    snapshot = await paused(worker.run("go"))
    assert collected(await worker.run(approve_all(snapshot))) == ["found"] and log == ["h"]


@attrs.frozen
class Finding:
    text: str


def find(_: str) -> Finding:
    return Finding("found")


@pytest.mark.parametrize("helper", [step("h", "found"), stage(find)])
@pytest.mark.parametrize(
    "left",
    [
        [],
        [step("other").as_tool(background=True)],
        [step("other").as_tool(name="helper", background=True)],
        [tool(nap, name="helper")],
    ],
)
async def test_a_finished_task_outlasts_its_tool(helper, left):
    start = [START, ToolCall("sign")]
    snapshot = await paused(boss(helper, start, tools=[sign]).run("go"))
    result = await agent("boss", "done", "done", tools=[sign, *left]).run(approve_all(snapshot))
    [text] = collected(result)
    assert "found" in text


async def test_the_model_is_told_of_an_unfinished_task_whose_tool_is_gone():
    snapshot = await paused(boss(gate(), START, "waiting").run("go"))
    [text] = collected(await agent("boss", "done").run(snapshot))
    assert "its tool is gone" in text


async def test_from_any_checkpoint_each_result_comes_once_and_all_is_counted(autojump_clock):
    def script(*replies):
        def respond(request):
            return replies[sum(m.__class__ is ToolMessage for m in request.continuation.messages)]

        return respond

    helper = agent("h", script(ToolCall("nap", {"seconds": 5}), "found"), repeat=True, tools=[nap])
    worker = boss(helper, script(START, "waiting", "done"), repeat=True)
    snapshots = []
    whole = await worker.run("go", on_checkpoint=snapshots.append)
    assert len(snapshots) > 5
    for snapshot in snapshots:
        result = await worker.run(stored(snapshot))
        assert (result.output, collected(result)) == ("done", ["found"])
        assert result.usage.output_tokens == whole.usage.output_tokens == 5


async def test_under_a_store_a_task_outlasts_a_failure_and_a_pause(tmp_path):
    worker = boss(gate(), START, ProviderError("down"), "waiting", "done")
    job = Store(tmp_path / "agents.db").bind(worker, "job")
    with pytest.raises(ProviderError):
        await job.run("go")
    with pytest.raises(RunPaused):
        await job.run()
    [call] = await job.pending()
    await job.approve(call.id)
    assert collected(await job.run()) == ["ok"]


async def test_a_failure_is_told_or_ends_the_agent_as_any_tools_does(autojump_clock):
    log = []
    helper = step("h", OSError("full"), delay=1, log=log)
    with no_task_left(), pytest.raises(OSError, match="full"):
        await boss(helper, START, after(9, "late"))("go")
    replies = START, ToolCall("sign"), "done", "done"
    worker = boss(helper, *replies, tools=[sign], tool_errors=OSError)
    result = await worker.run(approve_all(await paused(worker.run("go"))))
    assert collected(result) == ["OSError: full"] and log == ["h", "h"]


async def test_a_task_spends_from_the_agents_budget(autojump_clock):
    helper = agent("h", ToolCall("nap", {"seconds": 1}), repeat=True, tools=[nap])
    with pytest.raises(BudgetExceeded, match="'boss'") as caught:
        await boss(helper, START, WAIT, budget=Budget(requests=5), tool_errors=Exception)("go")
    assert caught.value.usage.requests == 5 and trio.current_time() == 3


async def test_an_output_passes_the_hooks_and_a_refusal_of_it_is_final(autojump_clock):
    class Refuse(Middleware):
        async def tool(self, ctx, call, proceed):
            if call.name == "wait_for_task":
                raise ToolError("No.")
            return await proceed(call)

    worker = boss(step("h", "secret", delay=1), START, "waiting", "done", middleware=[Refuse()])
    assert collected(await worker.run("go")) == ["No."]


async def test_a_hand_off_waits_for_the_senders_tasks(autojump_clock):
    sender = boss(step("h", "found", delay=5), START, ToolCall("transfer_to_next"))
    result = await team(sender, agent("next", "done")).run("go")
    assert (result.output, collected(result)) == ("done", ["found"])


@on_asyncio
async def test_a_tool_set_holds_a_resource_on_asyncio_for_a_task():
    lock = asyncio.Lock()

    @stage
    @aio.wrap
    async def helper(input: str) -> bool:
        await asyncio.sleep(0)
        return lock.locked()

    @toolset
    async def locked():
        await aio.wrap(lock.acquire)()
        try:
            yield [helper.as_tool(background=True)]
        finally:
            with trio.CancelScope(shield=True):
                await aio.wrap(lock.release)()

    result = await aio.run(agent("a", START, WAIT, "done", tools=[locked]), "go")
    assert collected(result) == ["true"] and not lock.locked()
