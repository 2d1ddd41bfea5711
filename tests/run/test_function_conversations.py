"""A function with ``conversation=`` holds a conversation as its agent would."""

import pytest
import trio

from tests.store.helpers import parrot, texts
from tests.support.helpers import after, agent, approve_all, only, paused, sign
from trio_agents import (
    CompositionError,
    Continuation,
    ProviderError,
    RunPaused,
    StageStarted,
    Token,
    ToolCall,
    stage,
    team,
)
from trio_agents._stages.stage import node_of
from trio_agents.store import Store
from trio_agents.store._contents import conversation_in
from trio_agents.web import Chat


def front_of(desk, wrap=lambda desk: desk):
    @stage(conversation=desk)
    async def front(text: str) -> str:
        await parrot("aside")("private")
        return (await wrap(desk)(text)).upper()

    return front


@pytest.mark.parametrize(
    "wrap",
    [
        lambda desk: desk,
        lambda desk: desk.replace(instructions="Be brief.").named("other"),
        lambda desk: desk.retry(2).timeout(9),
    ],
)
async def test_the_conversation_goes_through_the_function(wrap):
    front = front_of(parrot(), wrap)
    first = await front.run("one")
    second = await front.retry(2).run("two", continuation=first.continuation)
    assert (second.output, texts(second.continuation)) == ("TWO", ["one", "one", "two", "two"])


async def test_each_call_goes_on_from_the_last_also_across_a_pause():
    desk = agent("desk", "A", ToolCall("sign"), "B", "aside", tools=[sign])

    @stage(conversation=desk)
    async def twice(text):
        first = await desk.run(text)
        await desk("two")
        await desk.run("apart", continuation=Continuation())
        return texts(first.continuation)

    result = await twice.run(approve_all(await paused(twice.run("one"))))
    assert result.output == ["one", "A"]
    assert texts(result.continuation) == ["one", "A", "two", "", None, "B"]


async def test_a_sent_message_reaches_the_agent_and_only_its_work_is_the_flows():
    async with front_of(parrot()).session("one") as session:
        session.send("more")
        events = [event async for event in session]
    assert texts(session.continuation) == ["one", "more", "more"]
    assert [e.agent for e in only(StageStarted, events) if e.is_inner] == ["aside"]


async def test_a_reader_who_leaves_keeps_the_text_so_far():
    async with front_of(agent("desk", "word " * 999)).session("one") as session:
        async for event in session:
            if isinstance(event, Token) and event.agent == "desk":
                break
    assert session.continuation.messages[-1].text.startswith("word")


async def test_a_failed_call_is_on_the_error_and_not_in_the_next_call():
    desk = agent("desk", ProviderError("down"), ProviderError("down"), "Hi")
    with pytest.raises(ProviderError) as raised:
        await front_of(desk).run("one")
    assert texts(raised.value.continuation) == ["one"]

    @stage(conversation=desk)
    async def again(text):
        try:
            return await desk(text)
        except ProviderError:
            return await desk.replace(instructions="Try harder.")(text)

    assert texts((await again.run("one")).continuation) == ["one", "Hi"]


async def test_a_team_behind_a_function_remembers_who_holds_it():
    front = front_of(team(agent("a", ToolCall("transfer_to_b")), agent("b", "B", repeat=True)))
    first = await front.run("one")
    assert (await front.run("two", continuation=first.continuation)).output == "B"


async def test_the_store_keeps_it_and_a_snapshot_shows_it():
    desk = agent("desk", "A", ToolCall("sign"), "B", tools=[sign])
    front = front_of(desk, lambda desk: desk.retry(2))
    ticket = Store(":memory:").bind(front, "key")
    await ticket.run("one")
    with pytest.raises(RunPaused):
        await ticket.run("two")
    after_a_crash = conversation_in(await ticket.snapshot(), node_of(front))
    assert texts(after_a_crash) == ["one", "A", "two", "", None]
    assert texts((await ticket.run("three")).continuation)[-3:] == [None, "three", "B"]


async def test_two_calls_at_once_are_refused():
    desk = parrot()

    @stage(conversation=desk)
    async def both(text):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(desk, "a")
            nursery.start_soon(desk, "b")

    with pytest.RaisesGroup(pytest.RaisesExc(CompositionError, match="twice at once")):
        await both("")


def test_a_chat_refuses_a_flow_that_would_forget():
    with pytest.raises(CompositionError, match="conversation="):
        Chat(stage(lambda text: parrot()(text)), Store(":memory:"))
    with pytest.raises(CompositionError, match="takes the agent"):
        stage(str, conversation=stage(str))
    assert Chat(stage(str, conversation=None).timeout(9), Store(":memory:"))


async def test_what_a_cancelled_call_had_done_is_in_the_next(autojump_clock):
    desk = agent("desk", ToolCall("sign"), after(99, "late"), "Summed up.", tools=[sign])

    @stage(conversation=desk)
    async def hurried(text):
        with trio.move_on_after(5):
            return await desk(text)
        return await desk("Sum up")

    result = await hurried.run("one", approver=bool)
    assert texts(result.continuation) == ["one", "", None, "Sum up", "Summed up."]


async def test_the_checkpoint_before_a_request_has_the_message_that_a_function_passed_on():
    snapshots, before_request = [], []
    inner = agent("inner", lambda request: before_request.append(snapshots[-1]) or "Hello.")

    @stage(conversation=inner)
    async def front(text):
        return await inner(text.upper())

    await front.run("hi", on_checkpoint=snapshots.append)
    async with front.session(before_request[0]) as resumed:
        pass
    assert [message.text for message in resumed.continuation.messages] == ["HI"]
