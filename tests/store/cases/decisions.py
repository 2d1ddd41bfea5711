"""Decisions: what they cost, and that a new input abandons none."""

import json
import sys

import attrs
import pytest
import sqlalchemy as sa
import trio

from tests.store.helpers import clerk, engine_for, ordered, parrot, pause, refund_tool, rows, texts
from tests.support.helpers import agent, paused, read
from tests.support.procs import until
from trio_agents import (
    AllFailed,
    CompositionError,
    Context,
    Continuation,
    ContinuationError,
    Failed,
    RunPaused,
    StageFinished,
    ToolCall,
    ToolStarted,
    fallback,
    stage,
    team,
    tool,
)
from trio_agents.messages import UserMessage
from trio_agents.middleware import Blocked, Compaction, Guard
from trio_agents.store import Store, _rows


def where_of(statement):
    return statement.rpartition("WHERE")[2]


def asks_for(count, paid):
    calls = [ToolCall("refund", {"cents": cents}) for cents in range(count)]
    return agent("clerk", calls, "Done.", tools=[refund_tool(paid)])


async def test_a_stored_decision_reads_and_writes_as_much_among_many_as_among_few(where):
    async def cost(count):
        with engine_for(where) as engine:
            ticket = Store(engine).bind(asks_for(count, []), str(count))
            call, *others = (await paused(ticket.run("go"))).pending
            statements = []

            @sa.event.listens_for(engine, "before_cursor_execute")
            def note(connection, cursor, statement, parameters, context, many):
                is_read = statement.startswith("SELECT") and "FROM trio_agents_rows" in statement
                is_whole_key = is_read and "name" not in where_of(statement)
                statements.append(count if is_whole_key else len(parameters) if many else 1)

            await ticket.approve(call.id)
            spent = sum(statements)
            assert list(await ticket.pending()) == others
            return spent

    assert await cost(2) == await cost(20)


async def test_deciding_a_snapshot_takes_as_many_steps_among_many_as_among_few():
    async def steps(count):
        snapshot = await paused(asks_for(count, []).run("go"))
        first, *_, last = snapshot.pending
        snapshot, lines, before = snapshot.approve(first.id), [], sys.gettrace()

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        sys.settrace(trace)
        try:
            snapshot.deny(last.id)
        finally:
            sys.settrace(before)
        return len(lines)

    assert await steps(30) <= await steps(3)


async def test_a_call_with_large_arguments_is_decided_and_spoils_no_other(where):
    saved = []

    @tool(needs_approval=True)
    async def save(texts: list[str]) -> None:
        saved.append(texts)

    large = [[f"{number:4}" * 300 for number in range(size)] for size in (210, 2)]
    flow = agent("a", [ToolCall("save", {"texts": each}) for each in large], "Done.", tools=[save])
    ticket = Store(where).bind(flow, "ticket")
    for call in (await paused(ticket.run("go"))).pending:
        await ticket.approve(call.id)
    await ticket.run()
    assert sorted(saved, key=len, reverse=True) == large


async def test_only_its_owner_decides_a_call(where):
    call = await pause(Store(where).bind(clerk([]), "ticket", owner="ann"))
    with pytest.raises(ContinuationError, match="another owner"):
        await Store(where).bind(clerk([]), "ticket", owner="bob").approve(call.id)


def in_a_team(paid):
    member = agent("clerk", ToolCall("refund", {"cents": 5}), "Hello", tools=[refund_tool(paid)])
    return team(agent("triage", ToolCall("transfer_to_clerk")), member)


def behind_a_function(holder):
    @stage(conversation=holder)
    async def front(text: str) -> str:
        return await holder(text)

    return front


def in_a_function(paid):
    return behind_a_function(clerk(paid))


@pytest.mark.parametrize(
    "make", [in_a_team, in_a_function, lambda paid: clerk(paid).retry(2).timeout(60)]
)
async def test_an_approved_call_runs_once_before_a_new_input(where, make):
    paid = []
    ticket = Store(where).bind(make(paid), "ticket")
    await ticket.approve((await pause(ticket)).id)
    result = await ticket.run("Hello")
    assert (paid, texts(result.continuation)[-2:]) == ([5], ["Hello", "Hello"])
    assert result.continuation.messages[-3].results[0].text == "Paid 5."


@pytest.mark.parametrize("is_a_tool", [True, False])
async def test_an_answered_question_is_acted_on_before_a_new_input(where, is_a_tool):
    paid = []

    @stage
    async def pay(cents: int) -> str:
        paid.append(cents)
        return "Paid."

    async def refund(input: str, ctx: Context) -> str:
        return input if input == "Hello" else await pay(await ctx.ask("How much?", output=int))

    if is_a_tool:
        flow = agent("a", ToolCall("refund", {"input": ""}), "Hello", tools=[tool(refund)])
    else:
        flow = stage(refund) >> parrot()
    ticket = Store(where).bind(flow, "ticket")
    await ticket.answer((await pause(ticket)).id, 7)
    assert ((await ticket.run("Hello")).output, paid) == ("Hello", [7])


async def test_an_invalid_approval_does_not_take_a_valid_one_with_it(where):
    paid = []
    ticket = Store(where).bind(asks_for(2, paid), "ticket")
    invalid, valid = (await paused(ticket.run("go"))).pending
    await ticket.approve(invalid.id, {"cents": "many"})
    await ticket.approve(valid.id)
    with pytest.raises(ContinuationError, match="cents"):
        await ticket.run("Hello")
    assert await ticket.pending() == (invalid,)
    assert ((await ticket.run("Hello")).output, paid) == ("Done.", [1])


async def test_a_decision_that_a_changed_flow_cannot_carry_out_blocks_no_chat(where):
    ticket = Store(where).bind(clerk([]), "ticket")
    await ticket.approve((await pause(ticket)).id)
    changed = Store(where).bind(parrot(), "ticket")
    with pytest.raises(ContinuationError, match="restart=True"):
        await changed.run("Hello")
    assert (await read(ordered(changed, "Hello", turn="2")))[-1].output == "Hello"
    assert "not run" in (await changed.continuation()).messages[2].results[0].text


@attrs.frozen
class Customer:
    name: str
    tags: frozenset[str] = frozenset("abc")


@pytest.mark.parametrize("make", [set, frozenset, dict.fromkeys, list])
async def test_an_equal_input_of_any_kind_resumes(where, make):
    billed = []

    @stage
    async def bill(customer: Customer, ctx: Context) -> None:
        if len(billed) == 2:
            await ctx.ask("Go on?", output=bool)
        billed.append(customer.name)

    job = Store(where).bind(bill.map(limit=1), "may")
    with pytest.raises(RunPaused):
        await job.run(make(map(Customer, "wxyz")))
    await job.run(make(map(Customer, "wxyz")), approver=lambda call: True)
    assert sorted(billed) == list("wxyz")


def results_in(messages):
    return [result.text for message in messages for result in getattr(message, "results", ())]


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["approve", "deny", None])
@pytest.mark.parametrize(
    "wrap", [stage, behind_a_function, lambda it: behind_a_function(behind_a_function(it)).retry(2)]
)
async def test_a_new_input_comes_after_what_came_of_each_background_task(where, verb, wrap):
    paid = []
    helpers = [agent("quick", "Found it."), clerk(paid)]
    tools = [refund_tool(paid), *(each.as_tool(background=True) for each in helpers)]
    starts = [ToolCall(each.name, {"input": "Go"}) for each in helpers]
    lead = agent("lead", starts, ToolCall("refund", {"cents": 1}), "Done.", tools=tools)
    ticket = Store(where).bind(wrap(lead), "key")
    [call] = [c for c in (await paused(ticket.run("Go"))).pending if c.arguments["cents"] == 1]
    if verb:
        await getattr(ticket, verb)(call.id)
    *before, message, answer = (await ticket.run("Use tabs")).continuation.messages
    assert (message.text, answer.text) == ("Use tabs", "Done.")
    results = results_in(before)[2:]
    assert len(results) == 3
    assert "Found it." in results
    assert any("cancelled before it finished" in text for text in results)
    assert {"approve": "Paid 1.", "deny": "denied", None: "was not run"}[verb] in results[0]
    assert paid == [1] * (verb == "approve")


def no_lottery(text):
    if "lottery" in text:
        raise Blocked("Off topic")


async def no_lottery_says_a_model(text):
    no_lottery(await parrot("judge")(text))


GUARDED = {
    "an agent": (stage, no_lottery),
    "a guard that asks a model": (stage, no_lottery_says_a_model),
    "a function first": (lambda desk: stage(str.strip) >> desk, no_lottery),
    "a function around": (behind_a_function, no_lottery),
    "a race": (lambda desk: fallback(desk, desk), no_lottery),
}


@pytest.mark.parametrize("is_approved", [True, False])
@pytest.mark.parametrize("shape", GUARDED)
async def test_a_blocked_input_loses_nothing_and_leaves_nothing(where, is_approved, shape):
    paid, (wrap, check) = [], GUARDED[shape]
    ticket = Store(where).bind(wrap(clerk(paid)), "key")
    call = await pause(ticket)
    if is_approved:
        await ticket.approve(call.id)
    with pytest.raises(AllFailed if shape == "a race" else Blocked):
        await ticket.run("lottery", middleware=[Guard(input=check)])
    assert (await ticket.status()).state == "paused"
    assert not any(b"lottery" in data for data in rows(where).values())
    if not is_approved:
        await ticket.approve(call.id)
    assert (await ticket.run()).output == "Paid 5."
    assert paid == [5]


async def test_a_blocked_input_ends_no_background_task_even_if_it_is_caught(where):
    paid = []
    helpers = [agent("quick", "Found it."), clerk(paid)]
    starts = [ToolCall(each.name, {"input": "Go"}) for each in helpers]
    tools = [each.as_tool(background=True) for each in helpers]
    lead = agent("lead", starts, *["Done."] * 3, tools=tools, middleware=[Guard(input=no_lottery)])
    ticket = Store(where).bind(lead.catch(Blocked, lambda _, error: error.reason), "key")
    call = await pause(ticket)
    before = rows(where)
    assert (await ticket.run("lottery")).output == "Off topic"
    assert (rows(where), await ticket.pending()) == (before, (call,))
    await ticket.approve(call.id)
    assert {"Found it.", "Paid 5."} <= set(results_in((await ticket.run()).continuation.messages))


@pytest.mark.parametrize("shape", ["an agent", "a function first"])
async def test_a_key_whose_first_input_is_blocked_does_not_seem_to_have_a_result(where, shape):
    (wrap, check), store = GUARDED[shape], Store(where)
    flow, guards = wrap(parrot()), [Guard(input=check)]
    chat, served = store.bind(flow, "key"), store.bind(flow, "served")
    with pytest.raises(Blocked):
        await chat.run("lottery", middleware=guards)
    assert (await chat.status(), await store.keys()) == (None, [])
    assert (await chat.run("Hi", middleware=guards)).output == "Hi"
    async with store.serve(flow, middleware=guards):
        await served.submit("lottery")
        with pytest.raises(Blocked):
            await served.result()
        assert (await served.status()).state == "failed"
        await served.submit("Hi")
        assert (await served.result()).output == "Hi"


@pytest.mark.slow
async def test_a_blocked_edit_leaves_a_long_chat_as_it_was(where):
    desk = parrot().replace(middleware=[Guard(input=no_lottery), Compaction(60)])
    chat = Store(where).bind(stage(str.strip) >> desk, "key")
    with pytest.raises(Blocked):
        await chat.run("lottery")
    assert not rows(where)
    for turn in "12345":
        await read(ordered(chat, turn * 60, turn=turn))
    said = await chat.transcript()
    assert len((await chat.continuation()).messages) < len(said) == 10
    for turn in "26":
        assert isinstance((await read(ordered(chat, "lottery", turn=turn)))[-1].error, Blocked)
        assert (await chat.transcript(), (await chat.run()).output) == (said, "5" * 60)
    await read(ordered(chat, "Edited", turn="2"))
    assert [message.text for message in await chat.transcript()] == ["1" * 60] * 2 + ["Edited"] * 2


async def test_an_input_that_was_rewritten_is_not_stored_and_is_known_again(where):
    paid, guard = [], Guard(input=lambda text: text.replace("hunter2", "***"))
    ticket = Store(where).bind(clerk(paid).replace(middleware=[guard]), "key")
    call = await pause(ticket, "Refund me, hunter2")
    assert not any(b"hunter2" in data for data in rows(where).values())
    assert await pause(ticket, "Refund me, hunter2") == call
    await ticket.approve(call.id)
    assert ((await ticket.run("Refund me, hunter2")).output, paid) == ("Paid 5.", [5])


async def test_a_transcript_does_not_say_that_a_call_which_waits_was_interrupted(where):
    async def card(ctx: Context) -> str:
        return await ctx.ask("Which card?")

    ticket = Store(where).bind(agent("clerk", ToolCall("card"), tools=[card]), "key")
    call = await pause(ticket)
    waiting = ["This call has not finished: the run is paused."]
    assert results_in(await ticket.transcript()) == waiting
    await ticket.answer(call.id, "Mine")
    assert results_in(await ticket.transcript()) == waiting


async def test_find_takes_only_the_states_that_a_key_can_have(where):
    with pytest.raises(CompositionError, match=r"one of \('queued', 'running', 'paused', "):
        await Store(where).find(state="unfinished")


async def test_an_interruption_of_a_paused_run_does_not_undo_a_later_approval(where):
    paid = []
    ticket = Store(where).bind(clerk(paid), "key")
    call = await pause(ticket)
    await ticket.send("Hello", interrupt=True)
    await ticket.approve(call.id)
    assert (await ticket.run()).output == "Hello"
    assert paid == [5]


@pytest.mark.parametrize("how", ["break", "pause"])
async def test_an_approved_call_that_was_kept_from_starting_runs_before_a_new_input(where, how):
    paid = []
    ticket = Store(where).bind(clerk(paid), "key")
    await ticket.approve((await pause(ticket)).id)

    async def save(snapshot):
        # The checkpoint before the call is the first in which it is not known to be waiting.
        if how == "pause" and '"held"' not in json.dumps(snapshot.to_jsonable()):
            session.pause()

    async with ticket.session(on_checkpoint=save) as session:
        async for event in session:
            if isinstance(event, ToolStarted):
                break
    assert not paid
    assert (await ticket.run("Hello")).output == "Hello"
    assert paid == [5]


async def test_a_transcript_has_a_message_that_was_sent_between_the_rounds_of_a_loop(where):
    @stage
    async def check(text: str) -> str:
        if text == "One":
            session.send("Meanwhile")
        return text

    flow = (agent("a", "One", "Two") >> check).loop(until=lambda text: text == "Two")
    ticket = Store(where).bind(flow, "key")
    async with ticket.session("Go") as session:
        await session.result()
    assert [message.text for message in await ticket.transcript()].count("Meanwhile") == 1


@pytest.mark.parametrize("how", ["stop", "failure"])
@pytest.mark.parametrize("then", ["Last", "Next", None, "Refund me"])
async def test_a_message_outlasts_a_failure_of_the_run_that_it_waited_for(where, how, then):
    @tool(needs_approval=True)
    async def refund() -> None:
        if session.ending:  # it is being resumed
            return
        session.send("Meanwhile")
        if how == "stop":
            await ticket.stop()
        raise KeyError

    ticket = Store(where).bind(agent("clerk", ToolCall("refund"), *"abcd", tools=[refund]), "key")
    await ticket.approve((await pause(ticket)).id)
    async with ticket.session("Next") as session:
        async for event in session:
            if isinstance(event, StageFinished):
                await until(lambda: session.ending)
                with pytest.raises(trio.ClosedResourceError):
                    session.send("Too late")
            elif isinstance(event, Failed):
                break
    if then != "Last":
        await ticket.run(then)
    await ticket.run("Last", continuation=await ticket.continuation())
    said = [each.text for each in await ticket.transcript() if isinstance(each, UserMessage)]
    assert said[1:] == ["Next", "Meanwhile", "Last"]


async def leave_waiting(where, ticket, text, **options):
    """Cancel a session while its input waits, and the approved call is still to be made."""
    async with ticket.session(text, **options) as session:
        session.send(f"After {text}")
        async for event in session:
            if isinstance(event, ToolStarted):
                await until(lambda: "waiting" in rows(where))
                break
    return session


def said_in(result):
    return [each.text for each in result.continuation.messages if isinstance(each, UserMessage)]


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ("Two", ["One", "After One", "Two", "After Two"]),
        ("Three", ["One", "After One", "Two", "After Two", "Three"]),
        ("With a continuation", ["Two", "After Two", "One", "After One", "With a continuation"]),
    ],
)
async def test_an_input_that_was_overtaken_is_kept_once_while_the_next_waits(where, last, expected):
    ticket = Store(where).bind(asks_for(1, []), "key")
    await ticket.approve((await pause(ticket)).id)
    for text in "One", "Two":
        session = await leave_waiting(where, ticket, text)
    options = {"continuation": session.continuation} if "continuation" in last else {}
    assert said_in(await ticket.run(last, **options))[1:] == expected


async def test_a_blocked_input_does_not_take_with_it_one_that_it_overtook(where, monkeypatch):
    monkeypatch.setattr(_rows, "SWEEP_AFTER", 0)  # so that the long result below causes a sweep

    def check(text):
        if text == "Rude":
            raise Blocked("No.")

    refund = tool(lambda: "Paid. " * 5000, name="refund", needs_approval=True)
    flow = agent("a", ToolCall("refund"), "Done.", tools=[refund], middleware=[Guard(input=check)])
    ticket = Store(where).bind(flow, "key")
    await ticket.approve((await pause(ticket)).id)
    other = (await parrot().run("Rows that only the waiting input refers to")).continuation
    await leave_waiting(where, ticket, "One", continuation=other)
    with pytest.raises(Blocked):
        await ticket.run("Rude")
    assert b"Rude" not in b"".join(rows(where).values())
    assert said_in(await ticket.run("Last"))[1:] == ["One", "After One", "Last"]


@pytest.mark.parametrize("own", [None, Continuation()])
async def test_a_continuation_does_not_stand_for_a_message_that_repeats_an_earlier_one(where, own):
    ticket = Store(where).bind(asks_for(1, []), "key")
    await ticket.approve((await pause(ticket, "After One")).id)
    await leave_waiting(where, ticket, "One", continuation=own)
    result = await ticket.run("Last", continuation=await ticket.continuation())
    assert said_in(result) == ["After One", "One", "After One", "Last"]


async def test_a_continuation_that_has_what_waited_does_not_get_it_again_later(where):
    flow = agent("a", ToolCall("refund", {"cents": 5}), *"abc", tools=[refund_tool([])])
    ticket = Store(where).bind(flow, "key")
    await ticket.approve((await pause(ticket)).id)
    session = await leave_waiting(where, ticket, "One")
    await ticket.run("Refund me")  # which finishes the run before
    result = await ticket.run("Last", continuation=session.continuation)
    assert said_in(result)[1:] == ["One", "After One", "Last"]
