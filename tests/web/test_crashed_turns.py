"""A turn whose process died, and whose flow has changed since."""

import contextlib
import sqlite3

import pytest

from tests.store.helpers import expire_leases
from tests.support.helpers import agent
from trio_agents import ToolCall, stage
from trio_agents.store import Store
from trio_agents.web import Chat


class Crash:
    """Its tool copies the database, as a kill during that call would leave it."""

    def __init__(self, folder):
        self.live, self._copy = folder / "live.db", folder / "crashed.db"

    async def crash(self) -> str:
        with (
            contextlib.closing(sqlite3.connect(self.live)) as source,
            contextlib.closing(sqlite3.connect(self._copy)) as copy,
        ):
            source.backup(copy)
        return "Copied."

    def left(self):
        expire_leases(f"sqlite:///{self._copy}")
        return Store(self._copy)


@pytest.fixture
def kill(tmp_path):
    return Crash(tmp_path)


async def test_a_crashed_turn_outlasts_a_change_to_the_flow_that_lists_the_earlier_one(kill):
    old = agent("a", ToolCall("crash"), "One", tools=[kill.crash]).retry(2)
    await Chat(old, Store(kill.live), protocol="ai-sdk").thread("ann", "t").run("First")
    chat = Chat(agent("b", "Two"), kill.left(), protocol="ai-sdk", earlier=[old])
    thread = chat.thread("ann", "t")
    assert (await thread.transcript())[0].text == "First"
    assert (await thread.run("Second")).output == "Two"
    assert (await thread.transcript())[0].text == "First"


def through_a_function(desk):
    @stage(conversation=desk)
    async def front(text):
        return await desk(text)

    return front


@pytest.mark.parametrize("around", [lambda desk: desk.retry(2), through_a_function])
@pytest.mark.parametrize("before", [[], ["Hi"]])
async def test_a_crashed_turn_of_a_chat_outlasts_the_flow_that_began_it(kill, around, before):
    old = around(agent("a", *before, ToolCall("crash"), "One", tools=[kill.crash]))
    thread = Chat(old, Store(kill.live)).thread("ann", "t")
    for text in [*before, "First"]:
        await thread.run(text)
    result = await Chat(agent("b", "Two"), kill.left()).thread("ann", "t").run("Second")
    *earlier, call, _, question, _ = result.continuation.messages
    assert [message.text for message in earlier] == [*before, *before, "First"]
    assert (call.tool_calls[0].name, question.text) == ("crash", "Second")


async def test_a_chat_that_crashed_in_an_inner_agent_takes_none_of_its_messages(kill):
    old = agent("in", ToolCall("crash"), "Notes", tools=[kill.crash]) >> agent("out", "One")
    await Chat(old, Store(kill.live)).thread("ann", "t").run("First")
    result = await Chat(agent("b", "Two"), kill.left()).thread("ann", "t").run("Second")
    assert [message.text for message in result.continuation.messages] == ["Second", "Two"]


@pytest.mark.parametrize("change", ["renamed", "unwrapped", "listed"])
async def test_a_crashed_turn_outlasts_a_change_to_a_stored_flow(kill, change):
    old = agent("a", "Hello", ToolCall("crash"), "One", tools=[kill.crash])
    old = old if change == "renamed" else old.retry(2).named("desk")
    for text in "Hi", "First":
        await Store(kill.live).bind(old, "key").run(text)
    new = agent("a" if change == "unwrapped" else "b", "Two").timeout(60).retry(2).named("desk")
    store = kill.left()
    bound = store.bind(new, "key")
    async with store.serve(new, earlier=[old] if change == "listed" else []):
        await bound.submit("Second")
        messages = (await bound.result()).continuation.messages
    said = [getattr(message, "text", None) for message in messages]
    assert (said[:3], said[-2:]) == (["Hi", "Hello", "First"], ["Second", "Two"])
    assert messages[3].tool_calls[0].name == "crash"


@pytest.mark.parametrize(
    ("inner", "new", "before"), [("in", "out", []), ("out", "out", []), ("in", "in", ["Hi"])]
)
async def test_an_inner_agents_messages_are_not_taken_for_the_crashed_turn(
    kill, inner, new, before
):
    first = agent(inner, *before, ToolCall("crash"), "Notes", tools=[kill.crash])
    old = first >> agent("out", "Hello", "One")
    for text in [*before, "First"]:
        await Store(kill.live).bind(old, "key").run(text)
    result = await kill.left().bind(agent(new, "Two"), "key").run("Second")
    said = [message.text for message in result.continuation.messages]
    assert said == [*(["Hi", "Hello"] if before else []), "Second", "Two"]
