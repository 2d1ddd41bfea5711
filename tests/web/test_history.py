"""`history` and `threads`, and threads that have met with trouble. See tests/live/frontends too."""

import base64
import shutil
from pathlib import Path

import pytest
import trio

from tests.support.helpers import agent, results
from tests.web.browser import Browser
from tests.web.site import AiSdk, Site, heard, said, seldom_ag_ui, seldom_ag_ui_or_served, texts
from trio_agents import (
    Agent,
    Budget,
    Context,
    ContextOverflow,
    IncompleteResponse,
    ProviderError,
    Refusal,
    RunPaused,
    Token,
    ToolCall,
    ToolError,
    stage,
    tool,
)
from trio_agents.messages import AssistantMessage, Citation
from trio_agents.middleware import Blocked, Guard
from trio_agents.models import CallDelta, Reply
from trio_agents.store import _minutes
from trio_agents.testing import ScriptedModel
from trio_agents.web import Chat, redact

pytestmark = pytest.mark.slow


async def history(site, **options):
    return await site.chat.history("ada", "t", **options)


@seldom_ag_ui
async def test_history_is_paged_and_no_turn_reads_the_earlier_ones(site, monkeypatch):
    async def read_turns(*given):
        read.append(len(found := await real(*given)))
        return found

    real, read = _minutes.read_turns, []
    monkeypatch.setattr(_minutes, "read_turns", read_turns)
    site.serve(agent("a", *"ABCDE"))
    for text in "abcde":
        await site.say(text)
    last = await history(site, limit=4)
    middle = await history(site, before=last[0], limit=4)
    first = await history(site, before=middle[0]["id"], limit=4)
    assert ["".join(texts(page)) for page in (first, middle, last)] == ["aA", "bBcC", "dDeE"]
    assert read == [2, 2, 1]
    assert await history(site, before=first[0]) == await history(site, before="\0?") == []
    await site.chat.thread("ada", "t").delete()
    assert await history(site) == []


@seldom_ag_ui
async def test_threads_are_the_users_own_in_this_chat_and_paged(site):
    p, bot = site.protocol, site.serve(agent("a", "Hi", repeat=True))
    for id in "a", 'b"\ud83d', "c":
        await site.post(p.body(p.message(f"About {id[0]}"), thread=id))
    await site.say("Not hers", user="bob")
    await Chat(bot, site.store, name="chat2").thread("ada", "x").run("Not here")
    first = await site.chat.threads("ada", limit=1)
    assert first[0] | {"updated": 0, "cursor": ""} == {
        "id": "c",
        "title": "About c",
        "state": "idle",
        "updated": 0,
        "cursor": "",
    }
    for before in first[0], "c":
        rest = await site.chat.threads("ada", before=before)
        assert [thread["title"] for thread in rest] == ["About b", "About a"]
    for junk in "unknown", "at-" + "9" * 40 + "-c", "at-0-\0":
        assert await site.chat.threads("ada", before=junk) == []
    thread = site.chat.thread("ada", "c")
    for change in lambda: thread.run("More"), thread.delete:
        await change()
        assert await site.chat.threads("ada", before=first[0]["cursor"], limit=10**30) == rest


@seldom_ag_ui
async def test_a_regenerated_reply_begins_with_the_calls_that_it_keeps(site):
    clerk, p = site.serve_clerk(), site.protocol
    paying = ["Paying.", ToolCall("pay", {"cents": 5}, id="c")]
    site.serve(clerk.replace(model=ScriptedModel(paying, "One", "Two", "Three")), approvals=True)
    await site.post(p.answer(await site.say("Pay")))
    for answer in "Two", "Three":
        again = await site.post(p.regenerate("Pay"))
        assert (said(again), b'"pay"' in again.body) == ("Paying." + answer, True)
        assert texts(await history(site)) == ["Pay", "Paying.", answer]
        assert (str(await history(site)).count("pay'"), site.paid) == (1, [5])


@seldom_ag_ui_or_served
async def test_history_has_only_what_the_view_passed_whoever_ran_it(site):
    def view(event):
        return None if isinstance(event, Token) and "SECRET" in event.text else redact(event)

    inner = agent("inner", "HIDDEN", repeat=True)
    site.serve(inner >> agent("a", "A SECRET word", repeat=True), view=view)
    shown = said(await site.say("Hi"))
    await site.chat.thread("ada", "t").run("From the staff")
    assert texts(await history(site)) == ["Hi", shown, "From the staff", shown]
    assert "SECRET" not in shown


@seldom_ag_ui_or_served
async def test_history_has_a_message_as_its_guard_passed_it(site):
    async def check(text):
        await trio.sleep(0.01)
        if "rude" in text:
            raise Blocked("No.")
        return text.replace("4242", "****")

    site.serve(agent("a", "One", "Two"), middleware=[Guard(input=check)])
    await site.say("Card 4242", user="ada")
    await site.say("So rude")
    await site.post(site.protocol.edit("Too rude", "Card 4242"))
    assert texts(await history(site)) == ["Card ****", "One"]


async def test_regenerating_a_message_as_its_guard_passed_it_runs_no_tool_again(site):
    tools = [tool(lambda: site.paid.append(5), name="pay")]
    guard = Guard(input=lambda text: text.replace("4242", "****"))
    site.serve(agent("a", ToolCall("pay"), "One", "Two", tools=tools, middleware=[guard]))
    await site.say("Card 4242")
    again = site.protocol.regenerate("Card 4242") | {"messages": (await history(site))[:1]}
    assert (said(await site.post(again)), site.paid) == ("Two", [5])
    assert results(site.chat._flow.model.requests[-1])[0].name == "pay"
    assert texts(await history(site)) == ["Card ****", "Two"]


@seldom_ag_ui_or_served
async def test_a_question_that_comes_before_the_guard_is_in_the_history(site):
    @stage
    async def confirm(text: str, ctx: Context) -> str:
        await ctx.ask("Sure?", bool)
        return text

    flow = confirm >> agent("a", "Done")
    site.serve(flow, approvals=True, middleware=[Guard(input=lambda text: None)])
    first = await site.say("Hi")
    assert "Sure?" in str(await history(site))
    await site.post(site.protocol.answer(first))
    assert texts(await history(site)) == ["Hi", "Done"]


@seldom_ag_ui
async def test_an_answer_that_the_token_limit_ends_is_marked_as_cut(site):
    site.serve(agent("a", IncompleteResponse("SECRET")))
    await site.say("Hi")
    assert "'ending': 'cut'" in str(await history(site))


@seldom_ag_ui
async def test_a_message_that_no_guard_has_passed_is_not_in_the_history(site):
    async def check(text):
        browser.gone.set()
        await trio.sleep_forever()

    site.serve(agent("a"), middleware=[Guard(input=check)])
    await site.say("SECRET", browser=(browser := Browser()))
    assert await history(site) == []


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (ProviderError("SECRET", status=400), b"could not take"),
        (ContextOverflow("SECRET"), b"too long"),
        (Refusal("SECRET"), b"declined"),
    ],
)
@seldom_ag_ui_or_served
async def test_a_message_that_the_model_refuses_is_left_out_from_then_on(site, error, reason):
    bot, p = site.serve(agent("a", "One", error, "Two")), site.protocol
    await site.say("Hi")
    image = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()
    body = (await site.post(p.body(p.file(f"data:image/png;base64,{image}")))).body
    assert (reason in body, b"SECRET" in body) == (True, False)
    await site.say("Well?")
    assert heard(bot) == ["Hi", "One", "Well?"]
    assert reason.decode() in str(await history(site))


@seldom_ag_ui
async def test_a_result_that_is_too_long_is_left_out_but_not_its_call(site):
    tools = [tool(lambda: "HUGE", name="look")]
    bot = site.serve(agent("a", ToolCall("look"), ContextOverflow("No"), "Fine", tools=tools))
    await site.say("Look")
    await site.say("Well?")
    sent = str(bot.model.requests[-1].continuation.messages)
    assert ("look" in sent, "HUGE" in sent) == (True, False)


@seldom_ag_ui
async def test_a_refusal_before_the_conversation_takes_nothing_out_of_it(site):
    bot = agent("a", "One", "Two")
    site.serve(agent("first", "x", Refusal("No"), "y") >> bot)
    for text in "abc":
        await site.say(text)
    assert heard(bot) == ["x", "One", "y"]


@seldom_ag_ui
async def test_a_user_is_told_that_their_quota_is_used_up(site):
    error = RuntimeError()
    error.quota = "SECRET"  # another library's
    site.serve(agent("a", error))
    assert b"The run failed." in (await site.say("Boom")).body
    site.serve(agent("a", "One"), middleware=[site.store.quota(Budget(requests=1), per="month")])
    await site.say("Hi")
    await site.say("More")
    assert "allowance for this month" in str(await history(site))


@seldom_ag_ui_or_served
async def test_an_approval_outlasts_a_change_to_the_flow_that_lists_the_earlier_one(site):
    clerk = site.serve_clerk(approvals=True)
    approval = site.protocol.answer(await site.say("Pay"))
    site.serve(clerk.timeout(120), approvals=True)
    refusal = await site.post(approval)
    assert (refusal.status, b"Send a new message" in refusal.body) == (409, True)
    site.serve(clerk.timeout(120), approvals=True, earlier=[clerk])
    assert (said(await site.post(approval)), site.paid) == ("Done", [5])


@seldom_ag_ui_or_served
async def test_a_new_message_first_carries_out_what_was_approved_for_an_earlier_flow(site):
    clerk = site.serve_clerk()
    with pytest.raises(RunPaused) as paused:
        await site.chat.thread("ada", "t").run("Pay")
    await site.chat.thread("ada", "t").approve(paused.value.snapshot.pending[0].id)
    new = clerk.replace(model=ScriptedModel("New"))
    site.serve(new.timeout(120), earlier=[clerk])
    assert (said(await site.say("More")), site.paid) == ("New", [5])
    assert new.model.requests[-1].continuation.messages[2].results[0].text == "paid"
    assert texts(await history(site)) == ["Pay", "More", "New"]


@pytest.mark.parametrize("then", ["message", "approval", "regeneration"])
@seldom_ag_ui_or_served
async def test_a_thread_outlasts_a_change_of_provider(site, then):
    clerk = site.serve_clerk(approvals=True)
    approval = site.protocol.answer(await site.say("Pay"))
    if then != "approval":
        await site.post(approval)
    model = ScriptedModel("New")
    model.provider = "another"
    site.serve(clerk.replace(model=model), approvals=True)
    p = site.protocol
    body = {"message": p.body(p.message("Hi")), "regeneration": p.regenerate("Pay")}
    assert (said(await site.post(body.get(then, approval))), site.paid) == ("New", [5])


@seldom_ag_ui
async def test_an_answer_that_was_turned_down_is_marked_as_cut(site):
    def validate(answer):
        if answer == "Bad":
            raise ToolError("No.")

    site.serve(agent("a", "Bad", "Good", validate=validate))
    await site.say("Hi")
    before, _, after = str(await history(site)).partition("Good")
    assert (before.count("'cut': True"), "'cut'" in after) == (1, False)


@seldom_ag_ui
async def test_a_call_that_a_failed_attempt_left_unfinished_is_closed_once(site):
    class Flaky(ScriptedModel):
        has_failed = False

        async def respond(self, request, emit):
            if self.has_failed:
                return await super().respond(request, emit)
            self.has_failed = True
            await emit(CallDelta("cut", "pay", '{"cen'))
            raise ProviderError("Cut")

    clerk = site.serve_clerk().replace(model=Flaky(ToolCall("pay", {"cents": 5}), "Done"))
    site.serve(clerk.retry(2), approvals=True)
    first = await site.say("Pay")
    second = await site.post(site.protocol.answer(first))
    assert [each.body.count(b"did not finish") for each in (first, second)] == [1, 0]
    assert said(second) == "Done"


@seldom_ag_ui
async def test_each_source_is_sent_once_and_only_the_web_is_linked(site):
    class Citing:
        provider = name = "test"

        async def respond(self, request, emit):
            urls = "https://a.invalid", "https://a.invalid", "javascript:alert(1)"
            citations = [Citation(0, 1, url=url, title="T", quote="SECRET") for url in urls]
            return Reply(AssistantMessage("Yes", citations=citations), "end")

    site.serve(Agent("inner", model=Citing()) >> agent("a", "Plain"))
    assert b"a.invalid" not in (await site.say("Hi")).body
    site.serve(Agent("a", model=Citing()))
    body = (await site.say("More")).body
    assert [body.count(word) for word in (b"a.invalid", b"javascript", b"SECRET")] == [1, 0, 0]


async def test_a_thread_that_an_earlier_release_stored_has_a_history(tmp_path):
    site = Site(AiSdk(), shutil.copy(Path(__file__).with_name("chat_v1.db"), tmp_path))
    desk = site.serve(agent("desk", "Three", "Again", "Edited"))
    old = await history(site)
    assert texts(old) == ["Refund", "Answer 1", "Thanks", "Answer 2", "Refund 2"]
    assert "tool-refund" in str(old[1])
    assert [thread["title"] for thread in await site.chat.threads("ada")] == ["Refund"]
    await site.say("New")
    assert (await history(site))[:-2] == old
    assert await history(site, before=old[2], limit=2) == old[:2]
    again = site.protocol.regenerate("Refund")
    again["messages"] = old[:1]
    await site.post(again)
    assert results(desk.model.requests[-1])[0].name == "refund"
    await site.post(site.protocol.edit("Hi", old[0]["id"]))
    assert (heard(desk), texts(await history(site))) == (["Hi"], ["Hi", "Edited"])


async def test_an_approval_that_an_earlier_release_asked_for_keeps_its_ids(tmp_path):
    """So a page that has stayed open since then gets the result of the call that it shows."""
    site = Site(AiSdk(), shutil.copy(Path(__file__).with_name("paused_chat_v1.db"), tmp_path))

    @tool(needs_approval=True)
    async def pay(cents: int):
        site.paid.append(cents)

    site.serve(agent("c", "Done", tools=[pay]).timeout(9), approvals=True)
    call, approval = "0f39f8c51cf30f39f8c51cf3", "f50e5bece88376c3e60fe24b9635175d"
    part = (await site.chat.history("ada", "u"))[-1]["parts"][-1]
    assert (part["toolCallId"], part["approval"]) == (call, {"id": approval})
    events = (await site.post(site.protocol.decision(approval, thread="u"))).events
    assert [event["toolCallId"] for event in events if "toolCallId" in event] == [call]
    assert (texts(await site.chat.history("ada", "u")), site.paid) == (
        ["Pay", "Paying", "Done"],
        [5],
    )


@seldom_ag_ui_or_served
async def test_a_regeneration_repeats_no_inner_tool_of_a_flow_that_is_listed_as_earlier(site):
    async def pay() -> str:
        paid.append(1)
        return "Paid."

    paid = []
    inner = Agent("inner", model=ScriptedModel(ToolCall("pay"), "Ok", repeat=True), tools=[pay])
    flow = inner >> Agent("outer", model=ScriptedModel("Done", repeat=True))
    site.serve(flow)
    await site.say("Pay")
    site.serve(flow.timeout(120), earlier=[flow])
    assert said(await site.post(site.protocol.regenerate("Pay"))) == "Done"
    assert paid == [1]
