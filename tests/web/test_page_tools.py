"""Tools that the page runs."""

import json

import pytest

from tests.support.helpers import agent, results
from tests.web.browser import Browser
from tests.web.site import outside_serve, said
from trio_agents import CompositionError, Context, ToolCall, stage, tool
from trio_agents.web import page_tool


@page_tool
def locate(digits: int) -> list[float]:
    """Where the user is."""
    raise AssertionError


def guide(calls=1):
    made = [ToolCall("locate", {"digits": 2}, "call_0")] * calls
    return agent("guide", *made, "Here", tools=[locate])


def call_ids(browser):
    return [event["toolCallId"] for event in browser.events if "toolCallId" in event]


def call_in(browser):
    return call_ids(browser)[-1]


def answer_with_first_call(site, browser):
    body, id = site.protocol.answer(browser), call_ids(browser)[0]
    reply = body["messages"][-1]
    reply.get("parts", reply.get("toolCalls")).append({"id": id, "toolCallId": id})
    return body


def result(site, call, output, error=None):
    p = site.protocol
    if p.name == "ag-ui":
        message = {"id": f"r{call}", "role": "tool", "toolCallId": call}
        return p.body(p.message("Hi"), message | {"content": json.dumps(output), "error": error})
    part = {"type": "tool-locate", "toolCallId": call, "output": output, "errorText": error}
    part["state"] = "output-error" if error else "output-available"
    return p.body({"id": "a", "role": "assistant", "parts": [part]})


async def test_a_result_is_believed_only_for_its_call_and_if_it_fits(site):
    bot = site.serve(guide())
    call = call_in(await site.say("Hi"))
    [pending] = await site.chat.thread("ada", "t").pending()
    for status, user, body in [
        (400, "ada", result(site, "another", [1.5])),
        (400, "ada", result(site, call, ["north"])),
        (413, "ada", result(site, call, [1.5] * 300_000)),
        (400, "ada", site.protocol.decision(pending.id)),
        (400, "bob", result(site, call, [1.5])),
    ]:
        assert (await site.post(body, user)).status in (status, 409 * (user == "bob"))
    for _ in "ab":
        assert said(await site.post(result(site, call, [1.5]))) == "Here"
    await site.post(result(site, call, [9.0]))
    assert (len(bot.model.requests), results(bot.model.requests[-1])[0].text) == (2, "[1.5]")


async def test_a_result_does_not_answer_an_approval(site):
    site.serve_clerk(approvals=True)
    call = site.protocol.answer(await site.say("Pay"))["messages"][-1]
    id = call["parts"][0]["toolCallId"] if "parts" in call else call["toolCalls"][0]["id"]
    assert (await site.post(result(site, id, "paid"))).status == 400
    assert len(await site.chat.thread("ada", "t").pending()) == 1


@outside_serve
async def test_the_model_is_told_of_an_error_and_may_call_again(site):
    bot = site.serve(guide(calls=2))
    first = call_in(await site.say("Hi"))
    second = call_in(await site.post(result(site, first, None, "No permission.")))
    [told] = results(bot.model.requests[-1])
    assert (told.is_error, told.text.endswith("No permission.")) == (True, True)
    assert said(await site.post(result(site, second, [2.0]))) == "Here"


@outside_serve
async def test_an_inner_agents_call_reaches_the_page_also_after_a_reload(site):
    site.serve(guide() >> agent("writer", "Written"))
    first = await site.say("Hi")
    await site.chat.history("ada", "t")
    again = await Browser().get(site.chat.watch("ada", "t"))
    assert call_in(again) == call_in(first)
    assert b"locate" in again.body and b"digits" in again.body
    assert said(await site.post(result(site, call_in(again), [1.0]))) == "Written"


def test_it_needs_a_return_type_and_takes_a_tools_options():
    with pytest.raises(CompositionError, match="return type"):
        page_tool(lambda: None)

    def beep() -> None: ...

    assert page_tool(tool(beep, name="ring")).name == "ring"


@outside_serve
async def test_a_tab_cannot_decide_in_a_reply_that_another_has_regenerated(site):
    """The calls stay, since one of them has begun, but the tab does not know their new ids."""
    pay = tool(lambda: site.paid.append(5), name="pay", needs_approval=True)
    calls = [ToolCall("locate", {"digits": 2}), ToolCall("pay")]
    site.serve(agent("guide", calls, "Here", tools=[locate, pay]), approvals=True)
    first = await site.say("Hi")
    second = await site.post(site.protocol.regenerate("Hi"))
    assert site.protocol.asked(first.events) == site.protocol.asked(second.events)
    assert ((await site.post(site.protocol.answer(first))).status, site.paid) == (409, [])
    if site.protocol.name == "ai-sdk":  # in which a result comes with its call
        assert (await site.post(result(site, call_ids(first)[0], [1.5]))).status == 409
    assert ((await site.post(site.protocol.answer(second))).status, site.paid) == (200, [5])
    assert (await site.post(site.protocol.answer(first))).status == 409


@outside_serve
async def test_nor_can_it_answer_a_question_there(site):
    async def pay(ctx: Context) -> None:
        site.paid.append(await ctx.ask("Sure?", bool))

    site.serve(agent("clerk", ToolCall("pay"), "Done", tools=[pay]), approvals=True)
    tabs = [await site.say("Hi"), await site.post(site.protocol.regenerate("Hi"))]
    for tab, status, paid in zip(tabs, (409, 200), ([], [True]), strict=True):
        reply = await site.post(answer_with_first_call(site, tab))
        assert (reply.status, site.paid) == (status, paid)


@outside_serve
async def test_a_copy_of_an_answer_is_not_stale_for_lacking_the_calls_of_a_later_pause(site):
    async def pay(ctx: Context) -> None:
        await ctx.ask("Sure?", bool)

    @stage
    async def confirm(text: str, ctx: Context) -> str:
        return text * await ctx.ask("Go on?", bool)

    scout = agent("scout", ToolCall("look"), "Seen", tools=[tool(lambda: "", name="look")])
    clerk = agent("clerk", ToolCall("pay"), "Done", tools=[pay])
    site.serve(scout >> confirm >> clerk, approvals=True, inner=True)
    body = answer_with_first_call(site, await site.say("Hi"))
    assert [(await site.post(body)).status for _ in "ab"] == [200, 200]
