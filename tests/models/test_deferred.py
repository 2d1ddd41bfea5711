"""The vendors' forms for tools that a search finds.

TRIO_AGENTS_CASSETTES may name a git repository of pydantic-ai, which has real traffic for them.
"""

import json
import os
import subprocess

import pytest

from tests.models import sdks, wire
from tests.models.wire import answering, block, body_of, item
from tests.support.catalogue import MANY, search
from tests.support.helpers import agent
from tests.support.server import KEY
from trio_agents import Agent, Settings, ToolCall, search_tools
from trio_agents.models import Anthropic, OpenAI

CLAUDE, GPT = Anthropic("claude-sonnet-4-5", api_key=KEY), OpenAI("gpt-5.4", api_key=KEY)
CASSETTES = os.environ.get("TRIO_AGENTS_CASSETTES")
QUERY = {"queries": ["list_ticket"]}


async def bodies(model, *answers, **options):
    async with answering(model, *answers, wire.says(type(model), "ok")) as (model, sent):
        await Agent("a", model=model, tools=[search_tools(MANY)], **options)("Go.")
    return list(map(body_of, sent))


def claude_calls(id, name, input):
    use = {"type": "tool_use", "id": id, "name": name, "input": input}
    return wire.anthropic(*block(0, use), stop="tool_use")


@sdks.by_rules_and_by_types
async def test_claude_gets_references_and_the_same_tools_in_every_request(checks):
    calls = claude_calls("s", "search_tools", QUERY), claude_calls("c", "list_ticket", {})
    first, _, last = sent = await bodies(CLAUDE, *calls, settings=Settings(cache=True))
    for body in sent:
        checks[Anthropic](body)
    [visible] = [tool for tool in first["tools"] if not tool.get("defer_loading")]
    assert visible["name"] == "search_tools" and "cache_control" in visible
    assert len(first["tools"]) == 151 and last["tools"] == first["tools"]
    found, ran = (last["messages"][at]["content"][0]["content"] for at in (2, 4))
    assert found == [{"type": "tool_reference", "tool_name": "list_ticket"}]
    assert ran[0]["text"] == "ran list_ticket"


@sdks.by_rules_and_by_types
async def test_gpt_gets_definitions_in_the_result_and_the_same_tools_in_every_request(checks):
    searching = {"type": "tool_search_call", "id": "tsc_1", "call_id": "s", "execution": "client"}
    call = {"type": "function_call", "call_id": "c", "name": "list_ticket", "arguments": "{}"}
    answers = (wire.responses(*item(0, each)) for each in (searching | {"arguments": QUERY}, call))
    first, second, last = sent = await bodies(GPT, *answers)
    for body in sent:
        checks[OpenAI](body)
    assert [tool["type"] for tool in first["tools"]] == ["tool_search"]
    assert last["tools"] == first["tools"] and last["input"][:3] == second["input"]
    _, asked, found, called, ran = last["input"]
    assert asked == searching | {"arguments": QUERY, "status": "completed"}
    assert [tool["name"] for tool in found["tools"]] == [called["namespace"]] == ["list_ticket"]
    assert ran["output"] == "ran list_ticket"


@pytest.mark.parametrize("model", [CLAUDE, GPT], ids=repr)
async def test_a_found_tool_whose_search_was_compacted_is_listed(model):
    a = agent("a", search("list_ticket"), ToolCall("list_ticket"), "ok", tools=[search_tools(MANY)])
    await a("Go.")
    request = a.model.requests[-1]
    task, _, _, *rest = request.continuation.messages
    body = await wire.encode(model, [task, *rest], tools=request.tools)
    assert "list_ticket" in [t.get("name") for t in body["tools"] if not t.get("defer_loading")]


@pytest.mark.parametrize(
    "model",
    [
        Anthropic("claude-opus-4-1", api_key=KEY),
        Anthropic("claude-sonnet-4-5", api_key=KEY, base_url="http://127.0.0.1:1"),
        OpenAI("gpt-5.2", api_key=KEY),
        OpenAI("gpt-5.4", api_key=KEY, base_url="http://127.0.0.1:1"),
    ],
    ids=repr,
)
async def test_an_older_model_or_an_unknown_server_gets_a_plain_tool(model):
    [body] = await bodies(model)
    assert [tool["name"] for tool in body["tools"]] == ["search_tools"]


def recorded(name):
    yaml = pytest.importorskip("yaml")
    path = f"HEAD:tests/cassettes/test_tool_search/test_{name}.yaml"
    return yaml.safe_load(subprocess.check_output(["git", "-C", CASSETTES, "show", path]))


def steps(response):
    if "parsed_body" in response:
        return response["parsed_body"]
    lines = response["body"]["string"].splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("data:")]


def outline(body):
    """The kinds of the items or blocks, and the fields that tie them together."""
    blocks = body.get("input") or [b for message in body["messages"] for b in message["content"]]
    keys = "type", "call_id", "tool_use_id", "execution", "namespace"
    loads = [[t.get("name") or t.get("tool_name") for t in loaded(b)] for b in blocks]
    return [[b.get(key) for key in keys] for b in blocks], loads


def loaded(block):
    return block.get("tools") or (block["content"] if block.get("type") == "tool_result" else [])


@pytest.mark.skipif(not CASSETTES, reason="TRIO_AGENTS_CASSETTES is not set")
@pytest.mark.parametrize(
    ("model", "name"),
    [
        (CLAUDE, "anthropic_custom_callable_round_trip"),
        (GPT, "openai_execution_client_round_trip"),
        (GPT, "openai_client_tool_search_streaming"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_a_real_search_replays_and_we_send_what_the_vendor_accepted(model, name):
    exchanges, asked = recorded(name)["interactions"], []

    async def get_exchange_rate(from_currency: str, to_currency: str) -> str:
        """Give the exchange rate of two currencies."""
        asked.append((from_currency, to_currency))
        return "0.92"

    async with answering(model, *(steps(each["response"]) for each in exchanges)) as (model, sent):
        tools = [search_tools([*MANY, get_exchange_rate])]
        assert "0.92" in await Agent("a", model=model, tools=tools)("USD to EUR?")
    assert asked == [("USD", "EUR")]
    for ours, theirs in zip(sent, exchanges, strict=True):
        assert outline(body_of(ours)) == outline(theirs["request"]["parsed_body"])
