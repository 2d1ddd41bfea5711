"""Posts that come twice, regenerating, and editing."""

import itertools
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from tests.support.helpers import agent, results
from tests.web.browser import Browser
from tests.web.site import (
    AiSdk,
    Site,
    heard,
    outside_serve,
    said,
    seldom_ag_ui,
    seldom_ag_ui_or_served,
)
from trio_agents import Agent, Budget, ProviderError, ToolCall, stage, team, tool
from trio_agents.messages import ToolMessage, UserMessage
from trio_agents.store import Store
from trio_agents.testing import ScriptedModel
from trio_agents.web import _replies


class Desk:
    """Its model refunds whenever it is asked to, and numbers its answers."""

    def __init__(self, site, needs_approval=False):
        self.site, self.refunds, self.answers = site, [], itertools.count(1)
        self.before_answering = []
        refund = tool(lambda: self.refunds.append(5), name="refund", needs_approval=needs_approval)
        self.agent = Agent("desk", model=ScriptedModel(self.reply, repeat=True), tools=[refund])
        site.serve(self.agent, approvals=True)

    async def reply(self, request):
        messages = request.continuation.messages
        asked = [message.text for message in messages if isinstance(message, UserMessage)][-1]
        has_refunded = isinstance(messages[-1], ToolMessage) and "'refund'" in repr(messages[-1])
        if "Refund" in asked and not has_refunded:
            return ToolCall("refund")
        if self.before_answering:
            await self.before_answering.pop()()
        return f"Answer {next(self.answers)}"

    async def say(self, text, id=None, **options):
        p = self.site.protocol
        return await self.site.post(p.body(p.message(text, id=id)), **options)

    async def regenerate(self, text):
        return await self.site.post(self.site.protocol.regenerate(text))

    async def conversation(self):
        messages = (await self.site.chat.thread("ada", "t").continuation()).messages
        return [m.text for m in messages if not isinstance(m, ToolMessage) and m.text]


async def outage():
    raise ProviderError("down")


async def test_a_copy_gets_the_same_reply_and_changes_nothing_however_late(site):
    desk = Desk(site)
    first, soon = await desk.say("Refund"), await desk.say("Refund")
    await desk.say("Thanks")
    late = await desk.say("Refund")
    assert said(first) == said(soon) == said(late) == "Answer 1"
    assert first.events[0] == late.events[0]
    assert await desk.conversation() == ["Refund", "Answer 1", "Thanks", "Answer 2"]
    assert said(await desk.say("Refund", id="another")) == "Answer 3"
    assert len(desk.refunds) == 2


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@seldom_ag_ui_or_served
def test_a_copy_that_comes_during_the_reply_waits_for_it(site, monkeypatch, loop):
    async def on_first(body):
        if b"refund" in body and not copy.messages:
            group.start_soon(lambda: desk.say("Refund", browser=copy))
            while not copy.messages:  # noqa: ASYNC110
                await anyio.sleep(0.01)

    async def main():
        nonlocal copy, group
        copy = Browser()
        async with anyio.create_task_group() as group:
            assert said(await desk.say("Refund", browser=Browser(on_first))) == "Answer 1"

    monkeypatch.setattr(_replies, "BUSY_SECONDS", 0)
    desk, copy, group = Desk(site), None, None
    anyio.run(main, backend=loop)
    assert (said(copy), len(desk.refunds)) == ("Answer 1", 1)


@pytest.mark.parametrize("again", [Desk.say, Desk.regenerate])
@pytest.mark.parametrize("end", ["outage", "stop", "crash"])
@seldom_ag_ui_or_served
async def test_a_reply_that_was_cut_short_goes_on_after_its_tools(site, tmp_path, end, again):
    async def stop():
        browser.gone.set()
        await anyio.sleep_forever()

    async def crash():
        with closing(sqlite3.connect(tmp_path / "db")) as db:
            db.execute("VACUUM INTO ?", [str(tmp_path / "copy")])
        with closing(sqlite3.connect(tmp_path / "copy")) as db, db:
            db.execute("UPDATE trio_agents_keys SET expires = 0")
        await stop()

    desk, browser = Desk(site), Browser()
    desk.before_answering = [{"outage": outage, "stop": stop, "crash": crash}[end]]
    await desk.say("Refund", browser=browser)
    if end == "crash":
        site.store = Store(tmp_path / "copy")
        site.serve(desk.agent)
    assert (said(await again(desk, "Refund")), len(desk.refunds)) == ("Answer 1", 1)
    assert await desk.conversation() == ["Refund", "Answer 1"]


def calling(inner):
    @stage(conversation=None)
    async def outer(text):
        return await inner(text)

    return outer


@pytest.mark.parametrize(
    "around",
    [
        lambda desk: desk,
        lambda desk: desk.timeout(99).retry(2),
        lambda desk: stage(lambda text: text, name="prepare") >> desk,
        lambda desk: desk >> stage(lambda text: text, name="check"),
        lambda desk: team(agent("triage", ToolCall("transfer_to_desk"), repeat=True), desk),
        calling,
    ],
)
@seldom_ag_ui_or_served
async def test_regenerating_keeps_tool_results_and_asks_again(site, around):
    desk = Desk(site)
    site.serve(around(desk.agent), budget=Budget(requests=3))
    await desk.say("Refund")
    assert [said(await desk.regenerate("Refund")) for _ in "ab"] == ["Answer 2", "Answer 3"]
    assert results(desk.agent.model.requests[-1])[-1].name == "refund"
    await desk.say("Thanks")
    assert said(await site.post(site.protocol.regenerate("Refund", "a3"))) == "Answer 5"
    assert "Thanks" not in str(await site.chat.thread("ada", "t").continuation())
    assert (said(await desk.say("Refund")), len(desk.refunds)) == ("Answer 5", 1)


@seldom_ag_ui_or_served
async def test_regenerating_does_not_run_an_earlier_agents_tools_again(site):
    desk = Desk(site)
    site.serve(desk.agent >> agent("writer", "Dear Ada", "Hello Ada"))
    await desk.say("Refund")
    assert (said(await desk.regenerate("Refund")), len(desk.refunds)) == ("Hello Ada", 1)


@seldom_ag_ui_or_served
async def test_regenerating_asks_again_for_an_answer_that_a_later_step_refused(site):
    desk = Desk(site)
    site.serve(desk.agent >> stage(lambda text: {"Answer 2": "Fine"}[text], name="check"))
    await desk.say("Refund")
    assert (said(await desk.regenerate("Refund")), len(desk.refunds)) == ("Fine", 1)


@seldom_ag_ui_or_served
async def test_regenerating_keeps_what_a_tool_that_failed_had_finished(site):
    charges, faults = [], [OSError()]
    charge = stage(lambda cents: charges.append(cents), name="charge")

    async def order():
        await charge(5)
        if faults:
            raise faults.pop()

    bot = site.serve(agent("a", ToolCall("order"), "Done", tools=[order]))
    await site.say("Order")
    assert (said(await site.post(site.protocol.regenerate("Order"))), charges) == ("Done", [5])
    assert [result.is_error for result in results(bot.model.requests[-1])] == [False]


async def test_a_late_copy_of_a_regeneration_drops_no_turn(site):
    desk = Desk(site)
    await desk.say("Hi")
    await site.post(body := site.protocol.regenerate("Hi"))
    await desk.say("More")
    assert said(await site.post(body)) == "Answer 2"
    assert await desk.conversation() == ["Hi", "Answer 2", "More", "Answer 3"]


async def test_an_edit_starts_over_and_no_late_copy_undoes_it(site):
    desk = Desk(site)
    await desk.say("Refund", id="1")
    await desk.say("Refund too", id="2")
    await site.post(edit := site.protocol.edit("Refund all", "1"))
    assert said(await site.post(edit)) == "Answer 3"
    for text, id in ("Refund", "1"), ("Refund too", "2"):
        assert (await desk.say(text, id=id)).status == 409
    assert (await desk.conversation(), len(desk.refunds)) == (["Refund all", "Answer 3"], 3)
    assert said(await site.post(site.protocol.edit("Refund", "1"))) == "Answer 4"


async def test_a_late_copy_does_not_take_over_what_came_after_a_failure(site):
    desk = Desk(site)
    desk.before_answering = [outage]
    await desk.say("Refund")
    await site.chat.thread("ada", "t").run("From the staff")
    assert (await desk.say("Refund")).status == 409
    assert (said(await desk.regenerate("Refund")), len(desk.refunds)) == ("Answer 2", 1)


async def test_at_a_pause_a_copy_gets_the_same_question_and_regenerating_a_new_one(site):
    desk, p = Desk(site, needs_approval=True), site.protocol
    [old] = p.asked((await desk.say("Refund")).events)
    assert p.asked((await desk.say("Refund")).events) == [old]
    [new] = p.asked((await desk.regenerate("Refund")).events)
    assert [(await site.post(p.decision(id))).status for id in (old, new)] == [409, 200]
    assert (said(await desk.regenerate("Refund")), len(desk.refunds)) == ("Answer 2", 1)


async def test_a_late_copy_of_a_decision_is_refused_once_its_reply_is_regenerated(site):
    desk, p = Desk(site, needs_approval=True), site.protocol
    [id] = p.asked((await desk.say("Refund")).events)
    assert [said(await site.post(p.decision(id))) for _ in range(2)] == ["Answer 1"] * 2
    await desk.regenerate("Refund")
    assert (await site.post(p.decision(id))).status == 409
    assert (await desk.conversation(), len(desk.refunds)) == (["Refund", "Answer 2"], 1)


@outside_serve
@pytest.mark.parametrize("around", [lambda desk: desk, calling])
async def test_an_approval_that_a_new_message_carried_out_is_not_carried_out_again(site, around):
    desk = Desk(site, needs_approval=True)
    site.serve(around(desk.agent))
    [id] = site.protocol.asked((await desk.say("Refund")).events)
    await site.chat.thread("ada", "t").approve(id)
    assert (said(await desk.say("Any news?")), len(desk.refunds)) == ("Answer 1", 1)
    assert (said(await desk.regenerate("Refund")), len(desk.refunds)) == ("Answer 2", 1)


async def test_a_copy_of_an_approval_gets_the_rest_of_the_reply(site):
    desk, p = Desk(site, needs_approval=True), site.protocol
    [id] = p.asked((await desk.say("Refund")).events)
    desk.before_answering = [outage]
    await site.post(p.decision(id))
    again = await site.post(p.decision(id))
    await desk.say("Thanks")
    late = await site.post(p.decision(id))
    assert (said(again), said(late), len(desk.refunds)) == ("Answer 1", "Answer 1", 1)
    assert b"did not finish" not in again.body + late.body
    assert (await site.post(p.decision(id, approved=False))).status == 409


@seldom_ag_ui_or_served
async def test_a_flow_with_no_conversation_takes_a_new_message_after_a_failure(site):
    desk = Desk(site)
    site.serve(calling(desk.agent))
    desk.before_answering = [outage]
    await desk.say("One")
    assert said(await desk.say("Two")) == "Answer 1"


@seldom_ag_ui_or_served
async def test_regenerating_keeps_tool_results_after_the_flow_has_changed(site):
    desk = Desk(site)
    await desk.say("Refund")
    site.serve(desk.agent.timeout(99))
    assert (said(await desk.regenerate("Refund")), len(desk.refunds)) == ("Answer 2", 1)
    assert await desk.conversation() == ["Refund", "Answer 2"]


@pytest.mark.parametrize(
    "around",
    [
        lambda desk: desk.agent >> agent("writer", "Dear Ada", repeat=True),
        lambda desk: stage(lambda _: desk.refunds.append(5) or "Hi", name="pay") >> desk.agent,
        lambda desk: calling(desk.agent),
        lambda desk: agent("first", "Refund", repeat=True) >> calling(desk.agent),
    ],
)
@seldom_ag_ui
async def test_a_regeneration_that_would_repeat_work_needs_the_former_flow(site, around):
    desk = Desk(site)
    flow = site.serve(around(desk))
    await desk.say("Refund")
    before = await site.chat.history("ada", "t")
    site.serve(flow.timeout(99))
    refusal = await desk.regenerate("Refund")
    assert (refusal.status, b"has been updated" in refusal.body, desk.refunds) == (409, True, [5])
    assert await site.chat.history("ada", "t") == before
    assert (await desk.say("Thanks")).status == 200


@pytest.mark.parametrize(
    "around",
    [
        lambda desk: desk >> stage(lambda text: text, name="check"),
        lambda desk: team(agent("triage", ToolCall("transfer_to_desk"), repeat=True), desk),
    ],
)
@seldom_ag_ui
async def test_a_regeneration_that_repeats_nothing_needs_no_former_flow(site, around):
    desk = Desk(site)
    flow = site.serve(around(desk.agent))
    await desk.say("Refund")
    site.serve(flow.timeout(99))
    assert (said(await desk.regenerate("Refund")), len(desk.refunds)) == ("Answer 2", 1)


async def test_a_thread_that_an_earlier_release_stored_goes_on(tmp_path):
    """It has the turns "Refund" and "Thanks", and then "Refund 2", which met an outage."""
    site = Site(AiSdk(), shutil.copy(Path(__file__).with_name("chat_v1.db"), tmp_path))
    desk = Desk(site)
    desk.answers = itertools.count(3)
    replies = [said(await desk.say(text)) for text in ("Refund", "Thanks", "Refund 2")]
    assert replies == ["Answer 1", "Answer 2", "Answer 3"]
    assert said(await desk.regenerate("Refund")) == "Answer 4"
    assert (await desk.conversation(), desk.refunds) == (["Refund", "Answer 4"], [])
    await site.post(site.protocol.edit("Hi", "Refund"))
    assert heard(desk.agent) == ["Hi"]
