"""Replies that outlive their requests, on a virtual clock. Each `Store` stands for a process."""

import contextlib
import contextvars

import pytest
import trio

from tests.store.helpers import put_on_trios_clock
from tests.support.helpers import agent
from tests.web.browser import Browser, leaving_at
from tests.web.site import heard, said, seldom_ag_ui, texts
from trio_agents import Agent, CompositionError, Context, ToolCall, stage, tool
from trio_agents.middleware import Guard
from trio_agents.store import DatabaseFault, Store, _database
from trio_agents.store._lease import Lease
from trio_agents.store._tables import KEYS
from trio_agents.testing import ScriptedModel
from trio_agents.web import Chat, _replies

pytestmark = seldom_ag_ui
WORDS = "".join(f"w{number} " for number in range(8))


class Paced(ScriptedModel):
    is_asking = False

    async def respond(self, request, emit):
        async def slowly(piece):
            await trio.sleep(0.5)
            await emit(piece)

        self.is_asking = True
        try:
            return await super().respond(request, slowly)
        finally:
            self.is_asking = False


@pytest.fixture
def talker():
    return Agent("talker", model=Paced(WORDS, repeat=True))


@pytest.fixture
def process(site, tmp_path):
    """Makes a chat, which the site then posts to."""

    def make(flow, **options):
        site.store = Store(tmp_path / "db", lease=3)
        put_on_trios_clock(site.store)
        site.serve(flow, **options)
        return site.chat

    return make


async def watch(chat, user="ada", **options):
    return await Browser().get(chat.watch(user, "t", **options), "GET")


def unreachable(work, atomic):
    raise _database.Setback("killed", may_pass=False)


async def state(chat):
    [thread] = await chat.threads("ada")
    return thread["state"]


@pytest.mark.parametrize("is_elsewhere", [False, True])
async def test_a_reply_is_resumed_from_its_start_and_watching_keeps_it(
    site, process, autojump_clock, talker, is_elsewhere
):
    async with process(talker).serve(linger=1):
        await site.say("Hi", browser=leaving_at(b"w1"))
        chat = process(talker) if is_elsewhere else site.chat
        assert said(await watch(chat)) == WORDS
        assert (await watch(chat)).status == 204
        assert texts(await chat.history("ada", "t")) == ["Hi", WORDS]


async def test_a_reply_that_ends_between_history_and_watch_is_given_to_each_tab(
    site, process, autojump_clock, talker, nursery
):
    async with process(talker).serve():
        nursery.start_soon(site.say, "Hi")
        await trio.sleep(3)
        for _ in "AB":
            assert WORDS not in texts(await site.chat.history("ada", "t"))
        await trio.sleep(5)
        assert WORDS in texts(await site.chat.history("ada", "t"))  # a third tab's
        assert [said(await watch(site.chat)) for _ in "AB"] == [WORDS, WORDS]
        assert (await site.post(site.protocol.decision("x"))).status == 409
        assert (await watch(site.chat)).status == 204


@pytest.mark.parametrize("then", ["load", "post"])
async def test_a_replay_is_not_owed_for_ever(site, process, autojump_clock, talker, then):
    async with process(talker).serve():
        await site.say("Hi", browser=leaving_at(b"w1"))
        await trio.sleep(15)
        await (site.say("More") if then == "post" else site.chat.history("ada", "t"))
        assert (await watch(site.chat)).status == 204


@pytest.mark.parametrize(("linger", "end"), [(1, "stopped"), (None, "idle")])
async def test_a_reply_that_nobody_watches_is_stopped(
    site, process, autojump_clock, talker, linger, end
):
    async with process(talker).serve(linger=linger):
        await site.say("Hi", browser=leaving_at(b"w0"))
        assert talker.model.is_asking
        await trio.sleep(5)
        assert (await state(site.chat), await site.store.keys("unfinished")) == (end, [])
        assert (said(await watch(site.chat)) == WORDS) == (end == "idle")
        assert ("stopped" in str(await site.chat.history("ada", "t"))) == (end == "stopped")


async def test_a_post_stops_an_unwatched_reply_and_no_other(
    site, process, autojump_clock, talker, nursery
):
    async with process(talker).serve():
        first = Browser()
        nursery.start_soon(lambda: site.say("One", browser=first))
        await trio.sleep(0.1)
        assert (await site.say("Two")).status == 409
        first.gone.set()
        await trio.sleep(0.6)
        assert talker.model.is_asking  # the post that was refused has left no trace
        assert said(await site.say("Three")) == WORDS
    assert heard(talker)[::2] == ["One", "Three"]
    assert heard(talker)[1] != WORDS


@pytest.mark.parametrize("is_queued", [False, True])
async def test_a_tab_that_leaves_does_not_speak_for_one_that_stays(
    site, process, autojump_clock, nursery, is_queued
):
    talker = Agent("talker", model=Paced(WORDS * 2, repeat=True))
    async with process(talker).serve(limit=1, linger=0.5):
        if is_queued:
            nursery.start_soon(lambda: site.say("Hi", user="bob"))
            await trio.sleep(0.1)
        leaving, staying = Browser(), Browser()
        body = site.protocol.body(site.protocol.message("One"))
        nursery.start_soon(leaving.get, site.chat.respond(body, user="ada"))
        await trio.sleep(0.1)
        here, site.chat = site.chat, process(talker)
        nursery.start_soon(staying.get, site.chat.watch("ada", "t"))
        await trio.sleep(1.3)
        leaving.gone.set()
        await trio.sleep(0.01)
        site.chat = here
        status = (await site.say("Two")).status
        await trio.sleep(15)
    assert (status, said(staying)) == (409, WORDS * 2)


async def test_a_post_outwaits_the_word_of_a_tab_that_has_left_another_process(
    site, process, autojump_clock, nursery
):
    talker = Agent("talker", model=Paced(WORDS * 2, "Two"))
    async with (here := process(talker)).serve():
        await site.say("One", browser=leaving_at(b"w0"))
        await leaving_at(b"w3").get(process(talker).watch("ada", "t"))
        site.chat = here
        assert said(await site.say("Two")) == "Two"


async def test_a_thread_has_only_so_many_streams(
    site, process, autojump_clock, talker, nursery, monkeypatch
):
    monkeypatch.setattr(_replies, "MAX_STREAMS", 2)
    async with (chat := process(talker)).serve():
        first, second = Browser(), Browser()
        nursery.start_soon(lambda: site.say("Hi", browser=first))
        await trio.sleep(0.1)
        nursery.start_soon(second.get, chat.watch("ada", "t"))
        await trio.sleep(0.1)
        for refused in await watch(chat), await site.say("Hi"):
            assert (refused.status, b"2 streams" in refused.body) == (429, True)
        assert (await watch(chat, "bob")).status == 204
        second.gone.set()
        await trio.sleep(0.1)
        assert said(await watch(chat)) == WORDS
        await trio.sleep(1)
    assert said(first) == WORDS


@pytest.mark.parametrize("seconds", [2, 20])
@pytest.mark.parametrize("is_the_agents", [False, True])
async def test_history_never_has_a_message_that_a_guard_is_deciding_on(
    site, process, autojump_clock, nursery, seconds, is_the_agents
):
    async def check(text):
        await trio.sleep(seconds)
        return text.replace("4242", "****")

    guards = [Guard(input=check)]
    talker = Agent("talker", model=Paced(WORDS), middleware=guards * is_the_agents)
    async with process(talker, middleware=guards * (not is_the_agents)).serve():
        nursery.start_soon(site.say, "Card 4242")
        await trio.sleep(1)
        assert texts(await site.chat.history("ada", "t"))[:1] == ["Card ****"] * (seconds == 2)
        await trio.sleep(25)
        assert texts(await site.chat.history("ada", "t")) == ["Card ****", WORDS]


async def test_a_stop_ends_only_the_reply_that_it_names(
    site, process, autojump_clock, talker, nursery
):
    async with process(talker).serve():
        browser = Browser()
        nursery.start_soon(lambda: site.say("Hi", browser=browser))
        await trio.sleep(1.2)
        other = process(talker)
        await other.stop("ada", "t", run_id="an earlier one")
        assert (await watch(other, run_id="an earlier one")).status == 204
        assert talker.model.is_asking
        start = browser.events[0]
        await other.stop("ada", "t", run_id=start.get("messageId") or start["runId"])
        assert not talker.model.is_asking
        await trio.sleep(1)
    assert (b"stopped" in browser.body, b"rror" in browser.body) == (True, False)
    assert texts(await other.history("ada", "t")) == ["Hi", said(browser)]


async def test_no_user_reaches_anothers_thread(site, process, autojump_clock, talker):
    async with (chat := process(talker)).serve():
        await site.say("Hi", browser=leaving_at(b"w0"))
        for user in "bob", "Ada", "ad", 'ada", "t':
            await chat.stop(user, "t")
            assert (await watch(chat, user)).status == 204
            assert await chat.history(user, "t") == await chat.threads(user) == []
            assert (await site.post(site.protocol.decision("x"), user)).status == 409
        assert said(await watch(chat)) == WORDS
        assert len(await site.store.keys()) == 1


@pytest.mark.parametrize("end", ["drained", "cancelled", "killed"])
async def test_another_process_goes_on_and_keeps_what_was_shown(
    site, process, autojump_clock, talker, end
):
    browser, old = Browser(), process(talker)
    async with trio.open_nursery() as nursery:
        async with old.serve(drain=20 * (end == "drained")):
            await site.say("Hi", browser=leaving_at(b"w0"))
            new = process(talker)
            nursery.start_soon(browser.get, new.watch("ada", "t"))
            await trio.sleep(1.2)
            if end == "killed":
                old._store._database._use = unreachable
        async with new.serve():
            await trio.sleep(10)
    history = await new.history("ada", "t")
    _, *cut, whole = texts(history)
    assert (whole, "".join([*cut, whole])) == (WORDS, said(browser))
    assert len(cut) == str(history).count("'cut': True") == (end != "drained")


async def test_a_kill_early_in_a_call_leaves_one_call(site, process, autojump_clock):
    async def work():
        if site.chat is old:
            old._store._database._use = unreachable
            await trio.sleep(5)

    clerk = agent("a", ToolCall("work"), "Done", tools=[work])
    async with (old := process(clerk)).serve(drain=0):
        await site.say("Hi", browser=leaving_at(b"work"))
        await trio.sleep(1)
    async with process(clerk).serve():
        await trio.sleep(5)
    history = await site.chat.history("ada", "t")
    assert (str(history).count("work'"), texts(history)) == (1, ["Hi", "Done"])


async def test_the_words_of_a_reply_are_saved_as_they_come_outside_serve_too(
    site, process, autojump_clock, talker, nursery
):
    process(talker)
    nursery.start_soon(site.say, "Hi")
    await trio.sleep(3)
    assert texts(await process(talker).history("ada", "t"))[-1].startswith("w0 w1 w2")
    await trio.sleep(3)


@pytest.mark.parametrize("is_gone", [False, True])
async def test_a_decision_is_left_to_a_worker_whose_flow_fits(
    site, process, autojump_clock, is_gone, caplog
):
    clerk = slow_clerk(site)
    new = process(clerk.timeout(120), approvals=True)
    approval = site.protocol.answer(await site.say("Pay"))
    old = process(clerk, approvals=True)
    async with contextlib.nullcontext() if is_gone else new.serve(), old.serve():
        reply = await site.post(approval)
    assert (reply.status, site.paid) == ((409, []) if is_gone else (200, [5]))
    assert [record.levelname for record in caplog.records] == ["WARNING"] * is_gone


@pytest.mark.parametrize("is_gone", [False, True])
async def test_a_regeneration_is_left_to_a_worker_that_will_repeat_nothing(
    site, process, autojump_clock, talker, is_gone
):
    flow = stage(lambda text: site.paid.append(5) or text, name="pay") >> talker
    old = process(flow)
    await site.say("Pay")
    new = process(flow.timeout(120))
    async with contextlib.nullcontext() if is_gone else old.serve(), new.serve():
        reply = await site.post(site.protocol.regenerate("Pay"))
    assert (reply.status, site.paid) == (409 if is_gone else 200, [5])


@pytest.mark.parametrize("is_served", [False, True])
async def test_a_failure_is_logged_with_its_thread_and_a_refusal_is_not(
    site, process, autojump_clock, is_served, caplog
):
    chat = process(agent("a", RuntimeError("Boom")))
    async with chat.serve() if is_served else contextlib.nullcontext():
        await site.say("Hi")
        assert (await site.post(site.protocol.decision("x"))).status == 409
    assert caplog.messages == ["""The run of 'a' under the key '["chat", "ada", "t"]' failed"""]


async def test_only_so_many_decisions_wait_behind_a_reply(
    site, process, autojump_clock, talker, nursery, monkeypatch
):
    monkeypatch.setattr(_replies, "_MAX_QUEUED", 2)
    async with process(talker).serve():
        for body in site.protocol.body(site.protocol.message("Hi")), site.protocol.decision("x"):
            nursery.start_soon(site.post, body)
            await trio.sleep(0.1)
        assert b"is busy" in (await site.post(site.protocol.decision("y"))).body
        await trio.sleep(3)


async def test_a_page_that_has_more_than_was_stored_is_told_to_resume(
    site, process, autojump_clock, talker, nursery
):
    async with process(talker).serve():
        browser, database = Browser(), site.store._database
        nursery.start_soon(lambda: site.say("Hi", browser=browser))
        await trio.sleep(1.2)
        await database.transact(lambda c: c.execute(KEYS.update().values(holder=None, expires=0)))
        await trio.sleep(15)
        assert (said(browser) != WORDS, b"the reply goes on" in browser.body) == (True, True)
        assert said(await watch(site.chat)) == WORDS


async def test_a_message_that_waits_for_room_is_in_the_history(
    site, process, autojump_clock, talker, nursery
):
    async with process(talker).serve(limit=1):
        nursery.start_soon(lambda: site.say("Hi", user="bob"))
        await trio.sleep(0.1)
        nursery.start_soon(site.say, "Me too")
        await trio.sleep(1)
        assert texts(await site.chat.history("ada", "t")) == ["Me too"]
        assert said(await watch(site.chat)) == WORDS
        await trio.sleep(1)


async def test_time_in_the_queue_counts_towards_linger(
    site, process, autojump_clock, talker, nursery
):
    async with process(talker).serve(limit=1, linger=3):
        nursery.start_soon(lambda: site.say("Hi", user="bob"))
        await trio.sleep(0.1)
        with trio.move_on_after(0.1):
            await site.say("Me too")
        await trio.sleep(6)
        assert await state(site.chat) == "stopped"
        assert texts(await site.chat.history("ada", "t"))[0] == "Me too"


async def test_a_reply_starts_in_its_requests_context(site, process, autojump_clock):
    tenant, seen = contextvars.ContextVar("tenant"), []

    async def look(ctx: Context):
        seen.append((tenant.get(), ctx.owner))

    async with process(agent("a", ToolCall("look"), "Done", tools=[look])).serve():
        tenant.set("acme")
        await site.say("Hi")
    assert seen == [("acme", "ada")]


def slow_clerk(site, **options):
    @tool(needs_approval=True)
    async def pay():
        await trio.sleep(3)
        site.paid.append(5)

    return Agent("clerk", model=Paced(ToolCall("pay"), WORDS, WORDS), tools=[pay], **options)


@pytest.mark.parametrize("is_served", [False, True])
async def test_an_approval_is_carried_out_though_its_page_has_gone(
    site, process, autojump_clock, is_served
):
    chat = process(slow_clerk(site), approvals=True)
    async with chat.serve(linger=0) if is_served else contextlib.nullcontext():
        approval = site.protocol.answer(await site.say("Pay"))
        await site.post(approval, browser=leaving_at(b"data"))
        await trio.sleep(6)
        assert (site.paid, await state(chat)) == ([5], "stopped")
        assert said(await site.post(approval)).endswith(WORDS)
    assert site.paid == [5]


async def test_a_page_that_posts_its_approval_again_gets_only_what_it_lacks(
    site, process, autojump_clock
):
    async with process(slow_clerk(site), approvals=True).serve():
        approval = site.protocol.answer(await site.say("Pay"))
        await site.post(approval, browser=leaving_at(b"w2"))
        last = approval["messages"][-1]
        if "parts" in last:
            last["parts"][0] |= {"state": "output-available", "providerExecuted": True}
            last["parts"].append({"type": "text", "text": "w0 w"})
        else:
            last["content"] = "w0 w"
        assert ("w0 w" + said(await site.post(approval)), site.paid) == (WORDS, [5])


async def test_what_the_staff_approve_goes_on_with_nobody_watching(site, process, autojump_clock):
    async with process(slow_clerk(site)).serve(linger=0):
        await site.chat.thread("ada", "t").approve(await site.ask_to_pay())
        await trio.sleep(20)
        assert (texts(await site.chat.history("ada", "t")), site.paid) == (["Pay", WORDS], [5])


async def test_a_post_does_not_stop_what_the_staff_have_approved_while_it_waits_for_room(
    site, process, autojump_clock, nursery
):
    async def keep_busy(text: str):
        await trio.sleep(10 * (text == "Wait"))
        return text

    async with process(stage(keep_busy) >> slow_clerk(site)).serve(limit=1):
        id = await site.ask_to_pay()
        nursery.start_soon(lambda: site.say("Wait", user="bob"))
        await trio.sleep(0.1)
        await site.chat.thread("ada", "t").approve(id)
        status = (await site.say("More")).status
        await trio.sleep(40)
        assert (site.paid, status) == ([5], 409)


@pytest.mark.parametrize("is_served", [False, True])
async def test_a_reply_that_its_user_stops_is_not_left_to_a_sweeper(
    site, process, autojump_clock, is_served
):
    def check(text):
        return text.replace("w1", "--")

    chat = process(Agent("a", model=Paced("Fine.\nw0 w1 w2 w3"), middleware=[Guard(output=check)]))
    async with chat.serve(linger=0.6) if is_served else contextlib.nullcontext():
        await site.say("Hi", browser=leaving_at(b"Fine"))
        await trio.sleep(0.9)
        await chat.stop("ada", "t") if is_served else None
    assert (await state(chat), await site.store.keys("unfinished")) == ("stopped", [])
    kept = await chat.history("ada", "t"), await chat.thread("ada", "t").continuation()
    assert ("Fine" in str(kept[0]), "w1" in str(kept)) == (True, False)


async def test_a_thread_can_be_read_after_the_commit_of_a_calls_start_has_failed(
    site, process, autojump_clock, monkeypatch
):
    async def commit(lease, writes, *summary):
        if any(b"call_opened" in (row or b"") for row in writes.values()):
            raise DatabaseFault("It cannot be reached.")
        await real(lease, writes, *summary)

    real = Lease.commit
    monkeypatch.setattr(Lease, "commit", commit)
    chat = process(slow_clerk(site))
    assert b"The run failed." in (await site.say("Pay")).body
    assert "The call did not finish." in str(await chat.history("ada", "t"))


async def test_mistakes_name_their_fix(site):
    chat = Chat(agent("a"), site.store)
    for option in "linger", "limit", "drain":
        with pytest.raises(CompositionError, match=option):
            await chat.serve(**{option: -1}).__aenter__()
    async with chat.serve():
        with pytest.raises(CompositionError, match="already"):
            await chat.serve().__aenter__()
    with pytest.raises(CompositionError, match="signed-in"):
        await chat.threads(None)


@pytest.mark.parametrize("is_served", [False, True])
async def test_a_stop_is_not_logged_as_a_failure(
    site, process, autojump_clock, talker, caplog, is_served
):
    chat = process(talker)
    async with chat.serve() if is_served else contextlib.nullcontext(), trio.open_nursery() as tabs:
        tabs.start_soon(site.say, "Hi")
        await trio.sleep(1)
        await chat.stop("ada", "t")
    assert (await state(chat), caplog.messages) == ("stopped", [])
