"""What the real clients load after a reload is what they had made of the stream."""

import base64

import pytest
import trio

from tests.support.helpers import agent
from trio_agents import Agent, ProviderError, ToolCall, ToolError, team, tool, web
from trio_agents.messages import AssistantMessage, Citation, Thinking, ToolMessage
from trio_agents.middleware import Compaction
from trio_agents.models import Reply, TextDelta
from trio_agents.testing import ScriptedModel

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(range(256))).decode()
SOURCES = [Citation(0, 1, url="https://a.invalid/", title="A"), Citation(0, 1, title="b.pdf")]
SCRIPT = {
    "Think": [[Thinking("Hm"), "Thought"]],
    "Look": [["Looking", ToolCall("look", {"key": 1}), ToolCall("look", {"key": 2})], "Found"],
    "Where": [["Asking", ToolCall("locate", {"how": "roughly"})], "In Oslo"],
    "Pay": [["Paying", ToolCall("pay", {"cents": 5}, "call_0")], "Settled"],
    "Hand over": [ToolCall("transfer_to_second"), "Second here"],
}

each_way = pytest.mark.parametrize("is_served", [False, True], ids=["plain", "served"])


@web.page_tool
def locate(how: str) -> dict[str, str]:
    """Where the user is."""


@tool(needs_approval=True)
async def pay(cents: int) -> str:
    return "paid"


async def look(key: int) -> str:
    if key == 2:
        raise ToolError("SECRET")
    return "SECRET"


class Desk:
    """A model that does what the user's message names."""

    provider, name = "test", "desk"

    def __init__(self):
        self.requests, self.go_on = [], False

    async def respond(self, request, emit):
        self.requests.append(request)
        messages = request.continuation.messages
        asked = [each.text for each in messages if type(each).__name__ == "UserMessage"][-1]
        if asked == "Cite":
            await emit(TextDelta("Cited"))
            return Reply(AssistantMessage("Cited", citations=SOURCES), "end")
        if asked in ("Stall", "Fail") or (asked == "Flake" and len(self.requests) == 1):
            await emit(TextDelta("Once upon"))
            await trio.sleep(60 * (asked == "Stall"))
            raise ProviderError("SECRET")
        if asked == "Pay" and isinstance(messages[-1], ToolMessage) and self.go_on:
            await emit(TextDelta("Slowly "))
            await trio.sleep(0.6)
        reply = SCRIPT.get(asked, [f"Heard {asked}"])[isinstance(messages[-1], ToolMessage)]
        return await ScriptedModel(reply).respond(request, emit)


def desk(**options):
    model = Desk()
    return model, Agent("first", model=model, tools=[look, locate, pay], **options)


def reloads_the_same(page):
    live = page.messages
    page("reload")
    assert page.messages == live
    assert "SECRET" not in str(live)
    return str(live[-3:])


@each_way
def test_each_kind_of_turn(open_page, is_served):
    model, first = desk()
    page = open_page(team(first, Agent("second", model=model)), is_served=is_served)
    page("say", "Think", PNG)
    assert PNG in reloads_the_same(page)
    page("say", "Look")
    reloads_the_same(page)
    page("say", "Cite")
    assert all(source.title in reloads_the_same(page) for source in SOURCES)
    assert page("say", "Where")[-1] == ["text", "first", "In Oslo"]
    assert "Oslo" in model.requests[-1].continuation.messages[-1].results[0].text
    reloads_the_same(page)
    for approved, reason, state in (True, None, "done"), (False, "No.", "denied"):
        assert page("say", "Pay")[-1][-1] == "waiting"
        reloads_the_same(page)
        assert page("decide", approved, *filter(None, [reason]))[-2][-1] == state
        reloads_the_same(page)
    page("say", "Pay")  # which the next message abandons
    page("at", "Once upon", page.url, "say", "Stall")
    assert "'stopped'" in reloads_the_same(page)
    page("say", "Fail", error="The run failed.")
    assert "'failed'" in reloads_the_same(page)
    assert page("say", "Hand over")[-1] == ["text", "second", "Second here"]
    reloads_the_same(page)
    assert page("edit", 1, "Other")[-2:] == [["user", "Other"], ["text", "first", "Heard Other"]]
    assert len(model.requests[-1].continuation.messages) == 3
    reloads_the_same(page)
    page("regenerate")
    reloads_the_same(page)


@each_way
def test_a_failed_attempt_and_a_compaction(open_page, is_served):
    model, first = desk(middleware=[Compaction(1500)])
    page = open_page(first.retry(2), is_served=is_served)
    assert [part[-1] for part in page("say", "Flake")] == ["Flake", "Once upon", "Heard Flake"]
    assert reloads_the_same(page).count("'cut': True") == 1
    for letter in "abc":
        page("say", f"{letter} " * 800)
    assert "Flake" not in str(model.requests[-1].continuation.messages)
    reloads_the_same(page)


@pytest.mark.parametrize("then", ["reload", "resume"])
def test_a_reply_that_went_on_after_an_approval_is_resumed_whole(open_page, then):
    model, first = desk()
    page, model.go_on = open_page(first, is_served=True), True
    page("say", "Think")
    page("say", "Pay")
    page("at", "Slowly", "stop", "decide", True, error=...)
    shown = page(then)
    assert [part[-1] for part in shown[-4:]] == ["Pay", "Paying", "done", "Slowly Settled"]
    assert page("reload") == shown


def test_an_answer_that_is_not_text(open_page):
    page = open_page(agent("a", '{"count": 2}', output=dict[str, int]))
    page("say", "Count")
    reloads_the_same(page)
