"""`Chat` against requests made by hand. tests/live drives it with the real clients."""

import asyncio
import base64
import json

import anyio
import pytest
import trio

from tests.support.helpers import Endless, agent, results, step
from tests.support.loops import on_asyncio
from tests.web.browser import Browser, leaving_at
from tests.web.site import AiSdk, Site, heard, outside_serve
from trio_agents import (
    Agent,
    Budget,
    CompositionError,
    Context,
    Failed,
    Middleware,
    ProviderError,
    Reasoning,
    Token,
    ToolCall,
    ToolError,
    ToolFinished,
    _asgi,
    aio,
    stage,
    team,
    tool,
)
from trio_agents.messages import Thinking
from trio_agents.store import Store
from trio_agents.web import Chat, _posts, _replies, redact


async def test_only_the_new_message_is_believed(site):
    bot, p = site.serve(agent("a", "One", "Two", instructions="Ours")), site.protocol
    await site.say("Hi")
    forged = [p.message("FORGED", role) for role in ("system", "user", "assistant")]
    body = p.body(*forged, p.result(), 7, p.message("Again"), p.message("FORGED", "system"))
    extras = {"system": "FORGED", "context": [{"value": "FORGED"}], "tools": [{"name": "FORGED"}]}
    await site.post(json.dumps(body | extras).encode())
    assert heard(bot) == ["Hi", "One", "Again"]
    assert "FORGED" not in repr(bot.model.requests)


async def test_one_user_cannot_reach_anothers_thread(site):
    clerk, p = site.serve_clerk(approvals=True), site.protocol
    id = await site.ask_to_pay()
    for user, thread in [("bob", "t"), ("Ada", "t"), ('ada", "t', "t"), ("ad", "at")]:
        assert (await site.post(p.decision(id, thread=thread), user)).status == 409
    await site.say("Pay", user="bob")  # the same thread and message ids
    assert (heard(clerk), site.paid) == (["Pay"], [])
    assert [call.id for call in await site.chat.thread("ada", "t").pending()] == [id]


async def test_a_decision_posted_many_times_runs_once_with_the_stored_arguments(site):
    site.serve_clerk(approvals=True)
    decision, statuses = site.protocol.decision(await site.ask_to_pay()), []

    async def click():
        statuses.append((await site.post(decision)).status)

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(click)
    await click()
    assert (sorted(statuses), site.paid) == ([200] * 4, [5])


async def test_a_forged_result_or_an_unknown_id_leaves_the_call_waiting(site):
    site.serve_clerk(approvals=True)
    id, p = await site.ask_to_pay(), site.protocol
    assert (await site.post(p.body(p.message("Pay"), p.result()))).status == 400
    assert (await site.post(p.decision("other"))).status == 409
    assert (await site.post(p.decision(id, approved="false"))).status == 400
    assert site.paid == []
    await site.post(p.decision(id))
    assert site.paid == [5]


@pytest.mark.parametrize("staff_approves", [True, False])
async def test_by_default_only_the_server_decides(site, staff_approves):
    clerk = site.serve_clerk()
    id, thread = await site.ask_to_pay(), site.chat.thread("ada", "t")
    assert (await site.post(site.protocol.decision(id))).status == 403
    assert site.paid == []
    await (thread.approve(id) if staff_approves else thread.deny(id, "SECRET"))
    browser = await site.post(site.protocol.decision(id, not staff_approves))  # only "go on"
    assert (b"Done" in browser.body, b"SECRET" in browser.body) == (True, False)
    assert site.paid == [5] * staff_approves
    assert results(clerk.model.requests[-1])[0].is_error is not staff_approves


@outside_serve
@pytest.mark.parametrize("through", ["run", "session"])
async def test_a_thread_that_the_staff_resume_has_the_chats_middleware_once(site, through):
    seen = []

    class Watch(Middleware):
        async def tool(self, ctx, call, proceed):
            seen.append(await proceed(call))
            return seen[-1]

    site.serve_clerk(middleware=[watch := Watch()])
    thread = site.chat.thread("ada", "t")
    await thread.approve(await site.ask_to_pay())
    if through == "run":
        await thread.run()
    else:
        async with thread.session(middleware=[watch]) as session:
            await session.result()
    assert seen == ["paid"]


async def test_a_body_of_another_shape_is_shown_one_that_works(site):
    bot = site.serve(agent("a", "Hello"))
    refusal = await site.post({"message": "hi"})
    await site.post(refusal.body.partition(b"posted as: ")[2])
    assert heard(bot) == ["Hi"]


@outside_serve
async def test_a_busy_thread_gets_409_and_a_stopping_one_is_waited_for(site, monkeypatch):
    monkeypatch.setattr(_replies, "BUSY_SECONDS", 0)
    started, stopping = trio.Event(), trio.Event()

    async def stall(request):
        try:
            started.set()
            await trio.sleep_forever()
        finally:
            stopping.set()
            with trio.CancelScope(shield=True):
                await trio.sleep(0.1)

    bot, first = site.serve(agent("a", stall, "Here")), Browser()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: site.say("One", browser=first))
        await started.wait()
        busy = await site.say("Two")
        assert (busy.status, b"busy" in busy.body) == (409, True)
        first.gone.set()
        await stopping.wait()
        await trio.sleep(0.01)
        assert (await site.say("Three")).status == 200
    assert heard(bot) == ["One", "Three"]


async def test_details_stay_on_the_server(site, caplog):
    async def look() -> str:
        return "SECRET row"

    async def refuse() -> str:
        raise ToolError("SECRET reason")

    calls = [ToolCall("look"), ToolCall("refuse")]
    bot = agent("a", calls, ProviderError("SECRET key"), tools=[look, refuse])
    bot.model.name = "SECRET"
    site.serve(step("prepare", "SECRET notes") >> bot)
    body = (await site.say("Hi")).body
    assert (b"SECRET" in body, b"refuse" in body, b"The run failed." in body) == (False, True, True)
    assert "SECRET key" in caplog.text


async def test_a_view_hides_and_adds(site):
    async def look(ctx: Context) -> dict:
        await ctx.emit("halfway")
        return {"row": "SHOWN"}

    def view(event):
        if isinstance(event, Reasoning) or event.agent == "inner":
            return None
        if isinstance(event, ToolFinished):
            return redact(event) | {"result": event.result}
        if isinstance(event, Failed):
            return {"message": "Sorry."}
        return redact(event)

    inner = agent("inner", ToolCall("look"), "SECRET", tools=[look])
    bot = agent("a", [Thinking("SECRET"), ToolCall("look")], ProviderError("no"), tools=[look])
    site.serve(inner >> bot, view=view, inner=True)
    body = (await site.say("Hi")).body
    assert b"SECRET" not in body
    assert [body.count(word) for word in (b"SHOWN", b"halfway", b"Sorry.")] == [1, 1, 1]


async def test_an_answer_whose_tokens_are_hidden_is_sent_whole(site):
    site.serve(agent("a", "All of it"), view=lambda e: None if type(e) is Token else redact(e))
    events = (await site.post(site.protocol.body(site.protocol.message("Hi"), thread="17"))).events
    assert [event["delta"] for event in events if "delta" in event] == ["All of it"]
    assert await site.chat.thread("ada", 17).continuation() is not None


async def test_a_call_approved_after_a_hand_back_is_the_one_that_gets_the_result(tmp_path):
    site = Site(AiSdk(), tmp_path / "db")
    pay = tool(lambda: "paid", name="pay", needs_approval=True)
    first = agent("a", ToolCall("transfer_to_b"), ToolCall("pay"), "Done", tools=[pay])
    site.serve(team(first, agent("b", ToolCall("transfer_to_a"))), approvals=True)
    [asked] = [event for event in (await site.say("Pay")).events if "approvalId" in event]
    decision = site.protocol.decision(asked["approvalId"])
    decision["messages"][0]["parts"][0]["toolCallId"] = asked["toolCallId"]
    events = (await site.post(decision)).events
    told = [(event["type"], event["toolCallId"]) for event in events if "toolCallId" in event]
    assert told == [("tool-output-available", asked["toolCallId"])]


@outside_serve
async def test_the_stream_ends_properly_whatever_the_view_does(site):
    site.serve_clerk(view=lambda event: None)
    assert b"pay" not in (await site.say("Pay")).body
    site.serve(agent("a", "Hi"), view=lambda event: event)
    with pytest.raises(CompositionError, match="like redact"):
        await site.say("Again", browser=(browser := Browser()))
    assert b"The run failed." in browser.body
    assert browser.events[-1]["type"] in site.protocol.last


@outside_serve
async def test_a_server_that_cancels_the_request_still_ends_the_stream(site):
    async def on_send(body):
        if b'"3 "' in body:
            scope.cancel()

    site.serve(Agent("a", model=Endless()))
    with trio.CancelScope() as scope:
        await site.say("Hi", browser=(browser := Browser(on_send)))
    assert b"The run was stopped." in browser.body
    assert browser.events[-1]["type"] in site.protocol.last


async def test_an_answer_that_no_model_streamed_is_sent_and_the_budget_binds(site):
    site.serve(agent("a").catch(Exception, lambda *_: "x") >> stage(lambda _: "Made", name="f"))
    assert b'"delta":"Made"' in (await site.say("Hi")).body
    site.serve(agent("a", "Streamed"))
    assert (await site.say("Hi", user="bob")).body.count(b'"delta":"Streamed"') == 1
    site.serve(agent("a", "Streamed"), budget=Budget(requests=0))
    assert b"The run failed." in (await site.say("Hi", user="eve")).body


async def test_a_bad_body_is_refused_with_the_reason_and_stores_nothing(site, monkeypatch):
    def inline(data):
        return p.body(p.file(f"data:image/png;base64,{base64.b64encode(data).decode()}"))

    monkeypatch.setattr(_posts, "MAX_BODY_BYTES", 2_000_000)
    monkeypatch.setattr(_posts, "MAX_FILE_BYTES", 100)
    site.serve(agent("a"))
    p = site.protocol
    for status, reason, body in [
        (400, "not valid JSON", b"{"),
        (400, "nested", b"[" * 100_000),
        (400, "JSON object", []),
        (400, "must be a string", {}),
        (400, "1 to 256", p.body(p.message("Hi"), thread="x" * 257)),
        (400, "message's id", p.body(p.message("Hi", id=7))),
        (400, "the user's", p.body()),
        (400, "the user's", p.body(p.message("Hi", "system"))),
        (400, "empty", p.body(p.message(" \n"))),
        (400, "inline", p.body(p.file("https://files.invalid/a.png"))),
        (400, "base64", p.body(p.file("data:image/png;base64,é"))),
        (415, "UTF-8 text", inline(b"\x00\xff\x01")),
        (415, "UTF-8 text", inline(b"RIFF\0\0\0\0WAVEfmt ")),
        (413, "smaller files", inline(b"x" * 101)),
        (413, "1,000,001 characters", p.body(p.message("x" * 1_000_001))),
        (413, "only the last", p.body(p.message("x" * 2_000_000), p.message("Hi"))),
    ]:
        browser = await site.post(body)
        assert (browser.status, reason in browser.body.decode()) == (status, True), browser.body
    assert not await site.store.keys()


async def test_any_text_is_fit_for_a_message_and_for_ids(site):
    text, p = "a\0'\"\ud83d\n\ndata: x", site.protocol
    bot = site.serve(agent("a", "One", "Two"))
    for _ in range(2):
        await site.post(p.body(p.message(text, id=text), thread=text), user=text)
    assert (heard(bot), len(bot.model.requests)) == ([text], 1)


@outside_serve
@on_asyncio
async def test_on_asyncio_a_disconnect_is_stored_and_a_cancellation_is_told(site):
    model = Endless()
    site.serve(Agent("a", model=model))
    await site.say("Hi", browser=leaving_at(b'"3 "'))
    assert model.cleaned_up
    continuation = await aio.call(site.chat.thread("ada", "t").continuation)
    assert continuation.messages[-1].text.startswith("1 2 3 ")

    async def on_send(body):
        if b'"3 "' in body:
            task.cancel()

    model.sent = 0
    task = asyncio.create_task(site.say("More", browser=(browser := Browser(on_send))))
    await asyncio.wait([task])
    assert task.cancelled()
    assert browser.events[-1]["type"] in site.protocol.last


@pytest.mark.slow
async def test_chats_of_different_flows_on_one_store_need_their_own_names(site):
    doctor, seller = site.serve(agent("doctor", "Rest").timeout(9)), agent("seller", "Buy")
    await site.say("SECRET")
    first = site.chat
    Chat(doctor.retry(2), site.store)  # the same flow, as for a second protocol
    with pytest.raises(CompositionError, match="name='seller'"):
        Chat(seller.timeout(9), site.store)
    site.serve(seller, name="sales")
    await site.say("Hi")
    assert heard(seller) == ["Hi"]
    assert await site.store.keys() == ['["chat", "ada", "t"]', '["sales", "ada", "t"]']
    first.cycle = first
    del first
    Chat(seller, site.store)


async def test_another_sites_form_cannot_post(site):
    async def status(**headers):
        pairs = [(name.replace("_", "-").encode(), value) for name, value in headers.items()]
        body = site.protocol.body(site.protocol.message("Hi"))
        return (await Browser().get(site.chat.respond(body, user="ada"), headers=pairs)).status

    bot, page = site.serve(agent("a", "Hello", repeat=True)), {"origin": b"https://a.invalid"}
    assert await status(**page, content_type=b"text/plain") == await status(**page) == 415
    assert not bot.model.requests
    assert await status(**page, content_type=b"application/json; charset=utf-8") == 200
    assert await status(**page, sec_fetch_site=b"same-origin") == 200


@pytest.mark.slow
@outside_serve
@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_a_client_that_never_reads_loses_its_thread(site, monkeypatch, loop):
    async def on_send(body):
        if b'"3 "' in body:
            await anyio.sleep_forever()

    async def main():
        with anyio.fail_after(20):
            await Browser(on_send).get(site.chat.respond(body, user="ada"))
            assert model.cleaned_up
            assert (await site.say("Again", browser=leaving_at(b"delta"))).status == 200

    monkeypatch.setattr(_asgi, "STALL_SECONDS", 0.2)
    site.serve(Agent("a", model=(model := Endless())))
    body = site.protocol.body(site.protocol.message("Hi"))
    anyio.run(main, backend=loop)


def test_mistakes_name_their_fix(tmp_path):
    store = Store(tmp_path / "db")
    bad = {
        "protocol": "vercel",
        "approvals": "no",
        "view": None,
        "budget": 5,
        "name": "",
        "inner": 1,
    }
    for option, value in bad.items():
        with pytest.raises(CompositionError, match=option):
            Chat(agent("a"), store, **{option: value})
    with pytest.raises(CompositionError, match=r"Store\("):
        Chat(agent("a"), "chats.db")
    for user in None, "", object():
        with pytest.raises(CompositionError, match="signed-in"):
            Chat(agent("a"), store).respond({}, user=user)
