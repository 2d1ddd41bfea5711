"""`web.Chat` in FastAPI on uvicorn, driven by the real npm clients."""

import base64
import itertools
import json

import pytest
import trio

from tests.live.frontends.site import CHATS
from tests.support.helpers import agent
from tests.support.procs import until
from trio_agents import (
    Agent,
    Context,
    File,
    ProviderError,
    ToolCall,
    ToolError,
    first_of,
    stage,
    team,
    tool,
)
from trio_agents.messages import AssistantMessage, Thinking, ToolMessage
from trio_agents.models import Reply, TextDelta

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
# Agents that talk at once hold no conversation, which a chat must be told is meant.
AFRESH = stage(lambda text: text, name="afresh", conversation=None)


def heard(agent):
    """The texts of the last request's conversation."""
    messages = agent.model.requests[-1].continuation.messages
    return [m.results[0].text if isinstance(m, ToolMessage) else m.text for m in messages]


def payments(paid):
    @tool(needs_approval=True)
    async def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    return pay


def pay(cents):
    return ToolCall("pay", {"cents": cents}, "call_0")  # always the same id, as some servers give


def test_text_and_reasoning_over_two_turns(open_page):
    poet = agent("poet", [Thinking("Let me think"), "Roses are red"], "Violets\n\ndata: blue")
    do = open_page(poet)
    _, thought, answer = do("say", "A poem")
    assert (thought[::2], answer) == (
        ["reasoning", "Let me think"],
        ["text", "poet", "Roses are red"],
    )
    assert do("say", "More")[3:] == [["user", "More"], ["text", "poet", "Violets\n\ndata: blue"]]
    assert heard(poet) == ["A poem", "Roses are red", "More"]


def test_tools_that_repeat_an_id_stay_apart(open_page):
    async def look(key: int) -> str:
        if key == 2:
            raise ToolError("SECRET")
        return "SECRET"

    calls = [ToolCall("look", {"key": key}, "call_0") for key in (1, 2, 3)]
    do = open_page(
        agent("a", ["Looking", calls[0]], calls[1], "Found", calls[2], "Too", tools=[look])
    )
    do("say", "Look")
    assert do("say", "Again") == [
        ["user", "Look"],
        ["text", "a", "Looking"],
        ["call", "look", {"key": 1}, "done"],
        ["call", "look", {"key": 2}, "failed"],
        ["text", "a", "Found"],
        ["user", "Again"],
        ["call", "look", {"key": 3}, "done"],
        ["text", "a", "Too"],
    ]


def test_parallel_agents_interleave_while_one_calls_tools(open_page):
    async def look() -> None:
        pass

    long = " ".join(map(str, range(200)))
    busy = agent("busy", ToolCall("look", id="c"), ToolCall("look", id="c"), "Seen", tools=[look])
    shown = open_page(AFRESH >> agent("talker", long) / busy)("say", "Go")
    assert shown[-1] == ["output", [long, "Seen"]]
    assert sorted(shown[1:-1], key=str) == [
        *[["call", "look", {}, "done"]] * 2,
        ["text", "busy", "Seen"],
        ["text", "talker", long],
    ]


def test_a_racer_that_loses_in_mid_word_is_closed(open_page):
    slow = Agent("slow", model=Stalling())

    @stage
    async def quick(_):
        await until(lambda: slow.model.requests)
        return "Won"

    shown = open_page(first_of(slow, quick))("say", "Go")
    assert [part[-1] for part in shown] == ["Go", "Once upon", "Won"]


def test_a_hand_off_lasts_into_the_next_turn(open_page):
    triage = agent("triage", ToolCall("transfer_to_billing"))
    do = open_page(team(triage, agent("billing", "Billing here", "Still here")))
    do("say", "My bill")
    assert do("say", "Hello?")[1:] == [
        ["call", "transfer_to_billing", {}, "done"],
        ["text", "billing", "Billing here"],
        ["user", "Hello?"],
        ["text", "billing", "Still here"],
    ]


def test_an_image_reaches_the_model(open_page):
    viewer = agent("a", "A cat")
    open_page(viewer)("say", "What is it?", base64.b64encode(PNG).decode())
    image, text = viewer.model.requests[0].continuation.messages[0].parts
    assert (image, text.text) == (File.from_bytes(PNG), "What is it?")


def test_approval_and_then_denial_in_one_reply(open_page):
    clerk = agent("clerk", pay(1), pay(2), "One of two", tools=[payments(paid := [])])
    do = open_page(clerk)
    assert do("say", "Pay")[1:] == [["call", "pay", {"cents": 1}, "waiting"]]
    assert paid == []
    assert [part[-1] for part in do("decide", True, "")] == ["Pay", "done", "waiting"]
    assert do("decide", False, "Too much.")[1:] == [
        ["call", "pay", {"cents": 1}, "done"],
        ["call", "pay", {"cents": 2}, "denied"],
        ["text", "clerk", "One of two"],
    ]
    assert paid == [1]
    assert heard(clerk)[-1].endswith("Too much.")


@pytest.mark.parametrize("yes", [True, False])
def test_a_yes_or_no_question_is_an_approval(open_page, yes):
    @stage(conversation=None)
    async def confirm(text, ctx: Context):
        return f"{ctx.owner}: {await ctx.ask('Sure?', bool)}"

    do = open_page(confirm)
    asked = ["call", "ask", {"question": "Sure?", "schema": {"type": "boolean"}}]
    assert do("say", "Go")[1:] == [[*asked, "waiting"]]
    assert do("decide", yes, "")[1:] == [[*asked, "done"], ["text", "confirm", f"ada: {yes}"]]


def test_approvals_in_parallel_and_below_a_tool(open_page):
    tools = [payments(paid := [])]
    inner = agent("inner", pay(1), "Paid", tools=tools)
    boss = agent("boss", ToolCall("inner", {"input": "Pay"}), "Done", tools=[inner])
    do = open_page(AFRESH >> boss / agent("other", pay(2), "Too", tools=tools))
    assert [part[-1] for part in do("say", "Pay")[1:]] == ["waiting"] * 3
    shown = do("decide", True, "")
    assert [part[-1] for part in shown if part[0] == "call"] == ["done"] * 3
    assert (shown[-1], sorted(paid)) == (["output", ["Done", "Too"]], [1, 2])


@pytest.mark.parametrize(("approved", "state"), [(True, "done"), (False, "denied")])
def test_an_inner_agent_is_seen_only_by_its_approval(open_page, approved, state):
    tools = [payments(paid := [])]
    clerk = agent("clerk", ["SECRET", pay(1)], "SECRET", tools=tools)
    do = open_page(clerk >> agent("writer", "Over"))
    assert do("say", "Pay")[1:] == [["call", "pay", {"cents": 1}, "waiting"]]
    assert do("decide", approved, "")[1:] == [
        ["call", "pay", {"cents": 1}, state],
        ["text", "writer", "Over"],
    ]
    assert paid == [1] * approved


def test_posts_that_are_sent_again_and_regenerating_pay_once(open_page):
    do = open_page(agent("clerk", pay(1), "Paid", "Settled", tools=[payments(paid := [])]))
    assert do("twice", "say", "Pay")[1:] == [["call", "pay", {"cents": 1}, "waiting"]]
    assert [part[-1] for part in do("twice", "decide", True, "")] == ["Pay", "done", "Paid"]
    assert (do("regenerate")[-1], paid) == (["text", "clerk", "Settled"], [1])


def test_a_new_message_carries_out_what_the_staff_approved(open_page):
    do = open_page(agent("clerk", pay(1), "Paid", tools=[payments(paid := [])]), approvals=False)
    do("say", "Pay")

    async def approve():
        [key] = await CHATS["chat"]._store.keys()
        thread = CHATS["chat"].thread(*json.loads(key)[1:])
        await thread.approve((await thread.pending())[0].id)

    trio.run(approve)
    shown = do("say", "Any news?")
    assert ([part[-1] for part in shown[-3:]], paid) == (["Any news?", "done", "Paid"], [1])


def test_a_user_who_may_not_decide_is_told_so_and_can_go_on(open_page):
    do = open_page(agent("clerk", pay(1), "Fine", tools=[payments(paid := [])]), approvals=False)
    do("say", "Pay")
    do("decide", True, "", error="not yours to decide")
    assert (do("say", "Never mind")[-1], paid) == (["text", "clerk", "Fine"], [])


class Stalling:
    """A model that stops in the middle of its first reply, and is slow to let go of it."""

    provider, name = "test", "stalling"

    def __init__(self):
        self.requests = []

    async def respond(self, request, emit):
        self.requests.append(request)
        if len(self.requests) > 1:
            await emit(TextDelta("a time"))
            return Reply(AssistantMessage("a time"), "end")
        try:
            await emit(TextDelta("Once upon"))
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.2)


def test_stop_keeps_the_text_and_the_next_message_waits_for_it(open_page):
    teller = Agent("teller", model=Stalling())
    do = open_page(teller)
    do("sayAndStop", "A story", "Once upon", error=...)
    assert [part[-1] for part in do("say", "Go on")] == ["A story", "Once upon", "Go on", "a time"]
    assert heard(teller) == ["A story", "Once upon", "Go on"]


def test_a_failure_is_an_error_with_no_details_and_can_be_tried_again(open_page):
    flaky = agent("a", ProviderError("SECRET"), "Better")
    do = open_page(flaky)
    do("say", "Hi", error="The run failed.")
    assert do("regenerate") == [["user", "Hi"], ["text", "a", "Better"]]
    assert heard(flaky) == ["Hi"]


def test_regenerating_and_editing_rewind_the_conversation(open_page):
    count = itertools.count(1)
    counter = agent("a", lambda request: f"Reply {next(count)}", repeat=True)
    do = open_page(counter)
    for text in "One", "Two", "Three":
        do("say", text)
    assert do("regenerate")[-2:] == [["user", "Three"], ["text", "a", "Reply 4"]]
    assert heard(counter) == ["One", "Reply 1", "Two", "Reply 2", "Three"]
    do("edit", 1, "Deux")
    shown = [part[-1] for part in do("say", "Trois")]
    assert shown[:-1] == heard(counter) == ["One", "Reply 1", "Deux", "Reply 5", "Trois"]
