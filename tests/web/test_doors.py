"""Owners, questions, a function's conversation and guards, as a page meets them."""

import json

import pytest

from tests.support.helpers import agent
from tests.web.browser import Browser
from tests.web.site import heard, outside_serve, said
from trio_agents import Context, ToolCall, first_of, stage, tool
from trio_agents.middleware import Blocked, Guard
from trio_agents.web import EventStream


def asking(kind, where):
    async def confirm(text: str, ctx: Context) -> str:
        return f"{ctx.owner} said {await ctx.ask('Well?', kind)}"

    def report(request):
        return request.continuation.messages[-1].results[0].text

    if where == "function":
        return stage(confirm, conversation=None)
    return agent("a", ToolCall("confirm", {"text": "x"}), report, tools=[confirm])


def results_for(browser, call):
    kinds = "tool-output-available", "tool-output-error", "TOOL_CALL_RESULT"
    found = [e for e in browser.events if e["type"] in kinds and e["toolCallId"] == call]
    return [e.get("output") or json.loads(e.get("content", "null")) for e in found]


@outside_serve
async def test_the_user_is_the_owner_whoever_resumes(site):
    @tool(needs_approval=True)
    async def pay(ctx: Context) -> str:
        site.paid.append(ctx.owner)
        return "paid"

    site.serve(agent("a", ToolCall("pay"), "Done", tools=[pay]))
    [id] = site.protocol.asked((await site.say("Pay", user=7)).events)
    await site.chat.thread(7, "t").approve(id)
    await site.chat.thread("7", "t").run()
    assert site.paid == ["7"]


@pytest.mark.parametrize("where", ["function", "tool"])
@pytest.mark.parametrize("yes", [True, False])
async def test_a_yes_or_no_question_is_an_approval(site, where, yes):
    site.serve(asking(bool, where), approvals=True)
    first = await site.say("Hi")
    assert b"Well?" in first.body
    second = await site.post(site.protocol.answer(first, yes))
    assert said(second) == f"ada said {yes}"
    [id] = site.protocol.asked(first.events)
    assert results_for(second, f"ask_{id[:16]}") == [{"status": "ended"}]
    assert said(await site.post(site.protocol.answer(first, yes))) == said(second)


@pytest.mark.parametrize("where", ["function", "tool"])
@pytest.mark.parametrize("approvals", [True, False])
async def test_any_other_question_waits_for_the_server(site, where, approvals):
    site.serve(asking(int, where), approvals=approvals)
    first = await site.say("Hi")
    [id] = site.protocol.asked(first.events)
    assert (await site.post(site.protocol.answer(first))).status == 403
    await site.chat.thread("ada", "t").answer(id, 12)
    assert said(await site.post(site.protocol.answer(first))) == "ada said 12"


async def test_a_stream_gives_the_question_and_goes_on_with_its_answer():
    flow, ends = asking(str, "function"), []
    first = await Browser().get(EventStream(flow.session("Hi", owner="ada"), on_end=ends.append))
    [call] = first.events[-1]["pending"]
    assert call["arguments"] == {"question": "Well?", "schema": {"type": "string"}}
    session = flow.session(ends[0].snapshot.answer(call["id"], "blue"))
    assert (await Browser().get(EventStream(session))).events[-1]["output"] == "ada said blue"


async def test_a_function_talks_through_its_agent_and_no_other(site):
    bot, helper = agent("bot", "One", "Two", "Three"), agent("helper", "SECRET", repeat=True)

    @stage(conversation=bot)
    async def desk(text):
        await helper(text)
        return await bot(text)

    site.serve(desk)
    first, second = await site.say("Hi"), await site.say("Again")
    assert (said(first), said(second), heard(bot)) == ("One", "Two", ["Hi", "One", "Again"])
    stream = await Browser().get(EventStream(desk.session("Hi")))
    assert [event["text"] for event in stream.events if event["type"] == "Token"] == ["Three"]


def no_secrets(text):
    if "SECRET" in text:
        raise Blocked("Let us talk of something else.")


@pytest.mark.parametrize("side", ["input", "output"])
async def test_a_page_is_told_why_a_guard_blocked_and_the_chat_goes_on(site, side):
    def echo(request):
        return request.continuation.messages[-1].text

    bot = agent("a", echo, repeat=True, middleware=[Guard(**{side: no_secrets})])
    site.serve(bot)
    stream = await Browser().get(EventStream(bot.session("A SECRET")))
    for browser in stream, await site.say("A SECRET"), await site.say("A SECRET"):
        assert b"Let us talk of something else." in browser.body
        assert b"SECRET" not in browser.body
    assert said(await site.say("Hi")) == "Hi"
    assert ("A SECRET" in heard(bot)) == (side == "output")


async def test_a_guard_that_stops_a_whole_race_gives_its_reason(site):
    site.serve(first_of(agent("a", "x"), agent("b", "y")), middleware=[Guard(input=no_secrets)])
    assert b"Let us talk of something else." in (await site.say("A SECRET")).body


async def test_a_function_is_regenerated_without_its_agents_tools_running_again(site):
    async def pay():
        site.paid.append(5)

    bot = agent("bot", ToolCall("pay"), "One", "Two", tools=[pay])

    @stage(conversation=bot)
    async def desk(text):
        return await bot(text)

    site.serve(desk)
    first, copy = await site.say("Hi"), await site.say("Hi")
    again = await site.post(site.protocol.regenerate("Hi"))
    assert ([said(first), said(copy), said(again)], site.paid) == (["One", "One", "Two"], [5])
