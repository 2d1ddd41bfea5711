"""A reply that breaks off and goes on, as a strict client sees it."""

import itertools

import pytest
import trio

from tests.simulation.pages import AgUiPage, AiSdkPage
from tests.store.helpers import put_on_trios_clock
from tests.support.helpers import agent, sign
from tests.web.browser import Browser
from trio_agents import Agent, Context, IncompleteResponse, RunPaused, ToolCall, first_of, stage
from trio_agents.middleware import Blocked, Guard
from trio_agents.models import CallDelta
from trio_agents.store import Store, _database
from trio_agents.testing import ScriptedModel
from trio_agents.web import Chat


@pytest.fixture(params=[AiSdkPage, AgUiPage])
def page(request):
    return request.param(itertools.count())


async def post(chat, page, body):
    browser = await Browser().get(chat.respond(body, user="ada"))
    page.begin()
    for chunk in browser.events:
        page.feed(chunk)
    return browser


async def test_a_page_that_decides_is_not_sent_again_the_end_of_a_cut_call(page):
    class CutOnce(ScriptedModel):
        is_cut = False

        async def respond(self, request, emit):
            if not self.is_cut:
                self.is_cut = True
                await emit(CallDelta("cut", "sign", "{"))
                raise IncompleteResponse("The stream was cut.")
            return await super().respond(request, emit)

    desk = Agent("desk", model=CutOnce(ToolCall("sign"), "Done."), tools=[sign])
    chat = Chat(desk.retry(2), Store(":memory:"), protocol=page.protocol, approvals=True)
    await post(chat, page, page.say("m", "Sign"))
    browser = await post(chat, page, page.decide(dict.fromkeys(page.asked, True)))
    assert page.outcome == "completed"
    assert b"TOOL_CALL_END" not in browser.body and b"tool-input-available" not in browser.body


@pytest.mark.parametrize("cut_by", ["an error", "a timeout", "a race", "its caller's timeout"])
async def test_a_call_that_was_cut_is_not_shown_as_waiting_at_a_pause(page, autojump_clock, cut_by):
    async def slow():
        await trio.sleep(5)
        raise OSError

    async def quick(text: str) -> str:
        await trio.sleep(1)
        return text

    first = agent("first", ToolCall("slow"), tools=[slow])
    caller = agent("caller", ToolCall("first", {"input": "Go"}), tools=[first.as_tool()])
    flow = {
        "an error": first,
        "a timeout": first.timeout(1),
        "a race": first_of(first, stage(quick)),
        "its caller's timeout": caller.timeout(1),
    }[cut_by].catch(Exception, lambda *_: "Go on")
    flow >>= agent("desk", ToolCall("sign"), tools=[sign])
    store = Store(":memory:")
    put_on_trios_clock(store)
    chat = Chat(flow, store, protocol=page.protocol, inner=True)
    body = (await post(chat, page, page.say("m", "Sign"))).body
    assert (len(page.asked), b"paused" in body) == (1, False)
    assert body.count(b"did not finish") == 1 + (cut_by == "its caller's timeout")


async def test_a_call_that_a_new_message_has_abandoned_does_not_wait_in_its_reply(page):
    inner = agent("inner", ToolCall("sign"), repeat=True, tools=[sign])
    calls = ToolCall("inner", {"input": "Go"}), ToolCall("sign")
    model = ScriptedModel(lambda r: calls[r.continuation.messages[-1].text == "More"], repeat=True)
    desk = Agent("desk", model=model, tools=[inner.as_tool(), sign])
    chat = Chat(desk, Store(":memory:"), protocol=page.protocol)
    await post(chat, page, page.say("m", "Sign"))
    await chat.thread("ada", "thread").approve(*page.asked)
    body = (await post(chat, page, page.say("n", "More"))).body
    assert (b"paused" in body, body.count(b"did not finish")) == (False, 1)


async def test_a_question_of_a_racer_that_has_lost_is_not_asked_again(page):
    racers = [agent(name, ToolCall("sign"), "Done", tools=[sign]) for name in "ab"]
    flow = first_of(*racers) >> agent("desk", ToolCall("sign"), tools=[sign])
    chat = Chat(flow, Store(":memory:"), protocol=page.protocol, approvals=True)
    await post(chat, page, page.say("m", "Sign"))
    winner, _ = page.asked
    await chat.thread("ada", "thread").approve(winner)
    with pytest.raises(RunPaused):
        await chat.thread("ada", "thread").run()
    history = str(await chat.history("ada", "thread"))
    assert history.count("approval-requested") + history.count("'isPending': True") == 1


async def test_a_page_that_is_ahead_of_the_store_is_told_to_resume(page, autojump_clock):
    def away(work, atomic):
        if trio.current_time() < 50:
            raise _database.Setback("it is away")
        return use(work, atomic)

    async def lose_the_database(request):
        store._database._use = away
        return "First."

    store = Store(":memory:")
    put_on_trios_clock(store)
    use = store._database._use
    desk = Agent("desk", model=ScriptedModel(lose_the_database, "Second."))
    chat = Chat(desk, store, protocol=page.protocol)
    async with chat.serve():
        browser = await post(chat, page, page.say("m", "Hi"))
    assert list(page.texts.values()) == ["First."]
    assert b"the reply goes on" in browser.body


@pytest.mark.parametrize("fails_first", [False, True])
async def test_history_has_a_turn_that_pauses_before_its_guard_is_reached(page, fails_first):
    @stage
    async def check(text: str, ctx: Context) -> str:
        if failures:
            raise failures.pop()
        await ctx.ask("Go on?", output=bool)
        return text

    failures = [OSError("It is down.")] * fails_first
    flow = check >> Agent("desk", model=ScriptedModel("Done."))
    guard = Guard(input=lambda text: None)
    chat = Chat(flow, Store(":memory:"), protocol=page.protocol, middleware=[guard])
    await post(chat, page, page.say("m", "Hi"))
    if fails_first:
        with pytest.raises(RunPaused):
            await chat.thread("ada", "thread").run()
    assert "Go on?" in repr(page.reply_to("m", await chat.history("ada", "thread")))


async def test_an_edit_is_in_the_history_while_it_runs_and_is_taken_back_if_it_is_blocked(page):
    @stage
    async def first(text: str) -> str:
        meanwhile.append(repr(await chat.history("ada", "thread")))
        return text

    def refuse(text):
        if text == "Rude":
            raise Blocked("No.")

    meanwhile, flow = [], first >> Agent("desk", model=ScriptedModel("Hello."))
    chat = Chat(flow, Store(":memory:"), protocol=page.protocol, middleware=[Guard(input=refuse)])
    await post(chat, page, page.say("m", "Hi"))
    before = await chat.history("ada", "thread")
    page.go_back_to("m")
    await post(chat, page, page.say("m", "Rude", is_edit=True))
    assert "Rude" in meanwhile[-1]  # so a crash would have left the history as it left the turn
    assert await chat.history("ada", "thread") == before
