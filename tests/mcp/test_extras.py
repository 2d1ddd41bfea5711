"""Instructions, resources, a changing list and questions."""

import json

import pytest
import trio
from mcp.server import MCPServer

from tests.mcp.helpers import hosting, use
from tests.support.helpers import agent, paused
from trio_agents import CompositionError, ToolCall, mcp, search_tools


def names(tools):
    return [tool.name for tool in tools]


def change(*to):
    return ToolCall("act", {"do": "change", "value": to})


async def test_the_tool_set_has_the_instructions_and_follows_the_list(fake):
    async with fake.connect({"instructions": "Act first.", "pages": [["act", "old"]]}) as tools:
        replies = change("new", "act"), ToolCall("new"), "done"
        a = agent("a", *replies, instructions="Be brief.", tools=tools)
        await a("Go.")
    first, second, third = a.model.requests
    assert first.instructions == third.instructions == "Be brief.\n\nAct first."
    assert names(first.tools) == ["act", "old"] and names(second.tools) == ["act", "new"]
    assert third.continuation.messages[-1].results[0].text == "new"
    assert len(fake.got("tools/list")) == 2


async def test_a_server_adds_nothing_to_a_list_that_the_program_has_cut(fake):
    async with fake.connect({"pages": [["act", "drop"]]}) as tools:
        del tools[1]
        a = agent("a", change("act", "drop", "new"), "done", tools=[tools])
        await a("Go.")
    assert names(a.model.requests[-1].tools) == ["act"]


async def test_a_search_finds_a_new_tool_of_a_server_that_has_to_be_asked(fake):
    async with fake.connect({"modern": True, "changing": True}) as tools:
        await use(tools, do="change", value=["act", "new"])
        search = ToolCall("search_tools", {"queries": ["new"]})
        a = agent("a", search, "done", tools=[search_tools(tools)])
        await a("Go.")
    assert names(a.model.requests[-1].tools) == ["search_tools", "new"]


@pytest.mark.slow
async def test_a_list_that_cannot_be_read_again_stands(fake, caplog):
    async with fake.connect() as tools:
        a = agent("a", change("act", *map(str, range(10_001))), "done", tools=[tools.toolset])
        await a("Go.")
    assert names(a.model.requests[-1].tools) == ["act"] and "again" in caplog.text


async def test_resources_are_listed_and_read_through_one_tool_that_obeys_approval():
    sdk, asked = MCPServer("sdk", log_level="CRITICAL"), []
    sdk.resource("notes://today", name="today")(lambda: "Buy milk.")
    sdk.resource("notes://day/{n}", name="day")(lambda n: f"Day {n}")
    options = {"prefix": "n_", "needs_approval": lambda name, arguments: asked.append(name)}
    async with hosting(sdk.streamable_http_app()) as url, mcp.connect(url, **options) as tools:
        listing = json.loads((await use(tools, "n_read_resource")).text)
        assert [each["name"] for each in listing["resources"]] == ["today", "day"]
        assert "Day 3" in (await use(tools, "n_read_resource", uri="notes://day/3")).text
        for uri in "notes://absent", 7:
            assert (await use(tools, "n_read_resource", uri=uri)).is_error
    assert asked == ["read_resource"] * 4


def broken(question, schema):
    raise ValueError("private")


@pytest.mark.parametrize(
    ("elicit", "answer"),
    [
        (None, {"action": "decline"}),
        (lambda question, schema: None, {"action": "decline"}),
        (lambda q, s: {"a": q + s["type"]}, {"action": "accept", "content": {"a": "Who?object"}}),
        (lambda question, schema: "yes", {"action": "cancel"}),
        (broken, {"action": "cancel"}),
    ],
)
async def test_a_question_goes_to_elicit(fake, elicit, answer, caplog):
    async with fake.connect(elicit=elicit) as tools:
        assert json.loads((await use(tools, do="ask")).text) == answer
    assert ("elicit= failed" in caplog.text) == (answer["action"] == "cancel")


async def test_an_open_question_ends_with_the_block(fake):
    ended = []

    async def wait(question, schema):
        scope.cancel()
        try:
            await trio.sleep_forever()
        finally:
            ended.append(True)

    with trio.CancelScope() as scope:
        async with fake.connect(elicit=wait) as tools:
            await use(tools, do="ask")
    assert ended


async def test_elicit_must_take_a_question_and_a_schema(fake):
    with pytest.raises(CompositionError, match="elicit="):
        async with fake.connect(elicit=lambda: None):
            pass


async def test_a_server_that_is_slow_to_list_its_resources_connects(fake, monkeypatch):
    monkeypatch.setattr("trio_agents.mcp._client._LOOK_SECONDS", 0.05)
    options = {"capabilities": {"tools": {}, "resources": {}}, "slow_resources": True}
    async with fake.connect(options, prefix="n_", start_timeout=10) as tools:
        assert names(tools) == ["n_act", "n_read_resource"]


@pytest.mark.parametrize("hold", [lambda tools: tools, search_tools])
async def test_a_new_tool_whose_name_is_taken_is_left_out(fake, caplog, hold):
    async def mine() -> str:
        return "My own."

    async with fake.connect() as tools:
        await use(tools, do="change", value=["act", "mine", "new"])
        search = ToolCall("search_tools", {"queries": ["mine", "new"]})
        for _ in "while the agent runs", "before it is made":
            name = f"{hold.__name__} {_}"
            a = agent(name, search, ToolCall("mine"), "done", tools=[hold(tools), mine])
            assert await a("Go.") == "done"
            last = a.model.requests[-1]
            assert names(last.tools)[1:] == ["new", "mine"]
            assert last.continuation.messages[-1].results[0].text == "My own."
            assert caplog.text.count(f"{name!r} has a tool 'mine'") == 1


async def test_of_two_servers_that_add_one_name_the_first_to_do_so_keeps_it(fake):
    second = fake.connect({"pages": [["other"]]}, needs_approval=lambda name, _: name == "new")
    async with fake.connect() as late, second as early:
        add = ToolCall("other", {"do": "change", "value": ["other", "new"]})
        a = agent("a", add, change("act", "new"), ToolCall("new"), tools=[late, early])
        assert [call.name for call in (await paused(a.run("Go."))).pending] == ["new"]


async def test_nothing_is_kept_of_the_tools_that_a_server_no_longer_lists(fake):
    async with fake.connect() as tools:
        await agent("a", change("act", "one"), change("act", "two"), "done", tools=[tools])("Go.")
    assert "one" not in tools._connection.arrivals and tools._connection.arrivals["two"]
