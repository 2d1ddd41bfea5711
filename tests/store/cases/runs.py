"""What a key does from one run to the next. Each `Store` stands for another process."""

import attrs
import pytest
import trio

from tests.store.helpers import (
    AWKWARD,
    Gate,
    clerk,
    ordered,
    parrot,
    pause,
    refund_tool,
    rows,
    sql,
    texts,
)
from tests.support.helpers import agent, no_task_left, only, read, step
from trio_agents import (
    Agent,
    AgentResult,
    Budget,
    BudgetExceeded,
    Completed,
    CompositionError,
    Context,
    Continuation,
    ContinuationError,
    Failed,
    Paused,
    ProviderError,
    RunPaused,
    StageFinished,
    Token,
    ToolCall,
    ToolStarted,
    stage,
    team,
    tool,
)
from trio_agents._run.context import current_invocation
from trio_agents._run.session import producer_of
from trio_agents._values.requests import Job
from trio_agents.store import Store
from trio_agents.testing import ScriptedModel


@attrs.frozen
class Verdict:
    guilty: bool
    counts: tuple[int, ...]


async def test_a_conversation_goes_on_from_run_to_run(where):
    with no_task_left():
        await Store(where).bind(parrot(), "a").run("one")
    await Store(where).bind(parrot(), "b").run("other")
    result = await Store(where).bind(parrot().retry(2), "a").run("two")
    assert texts(result.continuation) == ["one", "one", "two", "two"]
    assert await Store(where).bind(parrot(), "a").continuation() == result.continuation
    assert await Store(where).keys() == await Store(where).keys("idle") == ["a", "b"]


async def test_a_paused_run_is_approved_and_resumed_elsewhere_once(where):
    paid = []

    def ticket():
        return Store(where).bind(clerk(paid), "ticket")

    call = await pause(ticket())
    assert (await ticket().snapshot()).pending == (call,)
    assert texts(await ticket().continuation())[0] == "Refund me"
    assert await pause(ticket(), None) == call
    await ticket().approve(call.id, {"cents": 3})
    assert await ticket().pending() == ()
    assert await Store(where).keys("paused") == ["ticket"]
    with pytest.raises(ContinuationError, match="already approved"):
        await ticket().deny(call.id)
    first, again = await ticket().run(), await ticket().run()
    assert paid == [3]
    assert first.output.startswith("Paid 3.")
    assert (first.usage.requests, first.usage.tool_calls) == (2, 1)
    assert again == first
    assert isinstance(again, AgentResult)
    assert await ticket().snapshot() is None
    with pytest.raises(ContinuationError, match="No call"):
        await ticket().approve(call.id)


async def test_a_call_can_be_denied_or_answered(where):
    paid = []
    ticket = Store(where).bind(clerk(paid), "ticket")
    await ticket.deny((await pause(ticket)).id, "Too late.")
    assert "Too late." in (await ticket.run()).output
    await ticket.answer((await pause(ticket)).id, "Paid by hand.")
    assert (await ticket.run()).output == "Paid by hand."
    assert paid == []


async def test_an_approval_with_invalid_arguments_can_be_mended(where):
    paid = []
    ticket = Store(where).bind(clerk(paid), "ticket")
    call = await pause(ticket)
    await ticket.approve(call.id, {"cents": "many"})
    with pytest.raises(ContinuationError, match="cents"):
        await ticket.run()
    await ticket.approve(call.id, {"cents": 4})
    await ticket.run()
    assert paid == [4]


async def test_a_failed_run_goes_on_with_the_same_idempotency_key(where):
    log = []

    @stage
    async def step(number: int, ctx: Context) -> Verdict:
        log.append((number, ctx.idempotency_key))
        if len(log) == 3:
            raise OSError("down")
        return Verdict(True, (number,))

    job = Store(where).bind(step.map(limit=1), "job")
    with pytest.raises(OSError, match="down"):
        await job.run([0, 1, 2, 3])
    assert await Store(where).keys("unfinished") == ["job"]
    result = await job.run()
    assert [number for number, _ in log] == [0, 1, 2, 2, 3]
    assert log[2] == log[3]
    assert result.output == [Verdict(True, (number,)) for number in range(4)]
    assert result.continuation is await job.continuation() is None
    assert await job.run() == result
    await job.run([0])
    assert log[-1] != log[0]


async def test_a_cancelled_run_is_unfinished_and_its_key_is_free(where):
    gate = Gate()
    flow = agent("once", "said") >> gate.stage
    with no_task_left():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(Store(where).bind(flow, "job").run, "go")
            await gate.reached.wait()
            nursery.cancel_scope.cancel()
    gate.opened.set()
    result = await Store(where).bind(flow, "job").run()
    assert (result.output, texts(result.continuation)) == ("said", ["go", "said"])


async def test_a_new_input_abandons_an_undecided_call(where):
    paid = []
    ticket = Store(where).bind(clerk(paid), "ticket")
    await pause(ticket)
    result = await ticket.run("Hello")
    assert texts(result.continuation) == ["Refund me", "", None, "Hello", "Hello"]
    [closed] = result.continuation.messages[2].results
    assert closed.is_error and "not run" in closed.text
    assert (await ticket.run()).output == "Hello"
    assert paid == []


async def test_decided_calls_are_carried_out_before_a_new_input(where):
    paid = []
    refund = refund_tool(paid)
    calls = [ToolCall("refund", {"cents": cents}) for cents in (1, 2, 3, 4)]
    model = ScriptedModel(calls, "No news.")
    ticket = Store(where).bind(Agent("clerk", model=model, tools=[refund]), "ticket")
    with pytest.raises(RunPaused):
        await ticket.run("Refund me")
    approved, denied, answered, _ = await ticket.pending()
    await ticket.approve(approved.id)
    await ticket.deny(denied.id, "Too much.")
    await ticket.answer(answered.id, "Paid by hand.")
    events = await read(ticket.session("Any news?"))
    assert (paid, events[-1].output) == ([1], "No news.")
    assert {"cents": 1} in [event.arguments for event in only(ToolStarted, events)]
    conversation = await ticket.continuation()
    assert texts(conversation) == ["Refund me", "", None, "Any news?", "No news."]
    first, second, third, fourth = [r.text for r in conversation.messages[2].results]
    assert (first, third) == ("Paid 1.", "Paid by hand.")
    assert "Too much." in second and "not run" in fourth
    assert len(model.requests) == 2


async def test_an_approved_call_deep_in_a_flow_runs_before_a_new_input(where):
    paid, log = [], []

    @stage
    async def delegate(text: str) -> str:
        return await (clerk(paid) >> step("after", log=log))(text)

    boss = agent("boss", ToolCall("delegate", {"input": "Refund"}), "Hi", tools=[delegate])
    ticket = Store(where).bind(boss, "ticket")
    await ticket.approve((await pause(ticket)).id)
    assert (await ticket.run("Hello")).output == "Hi"
    assert (paid, log) == ([5], ["after"])


async def test_an_approved_call_that_fails_is_reported_once_and_blocks_nothing(where):
    @tool(needs_approval=True)
    async def refund() -> str:
        raise OSError("down")

    ticket = Store(where).bind(agent("a", ToolCall("refund"), "Hi", tools=[refund]), "ticket")
    await ticket.approve((await pause(ticket)).id)
    with pytest.raises(OSError, match="down"):
        await ticket.run("Hello")
    assert texts((await ticket.run("Hello")).continuation)[-2:] == ["Hello", "Hi"]


async def test_a_reader_who_leaves_stops_an_approved_call(where):
    paid = []
    ticket = Store(where).bind(clerk(paid), "ticket")
    await ticket.approve((await pause(ticket)).id)
    async with ticket.session("Hello") as session:
        async for event in session:
            if isinstance(event, ToolStarted):
                break
    assert paid == []
    assert (await ticket.run("Hello")).output == "Hello"
    assert paid == [5]  # only `stop` or a restart takes a decision back


async def test_a_restart_abandons_decisions_too(where):
    paid = []
    ticket = Store(where).bind(clerk(paid), "ticket")
    await ticket.approve((await pause(ticket)).id)
    assert (await ticket.run("Hello", restart=True)).output == "Hello"
    assert paid == []


def billing(billed, fails_at):
    @stage
    async def bill(name: str, ctx: Context) -> str:
        if name == fails_at:
            raise OSError("down")
        billed.append(name)
        return name

    return bill.map(limit=1)


@pytest.mark.parametrize("names", [["ann", "bob"], ("ann", "bob")])
async def test_the_same_input_resumes_an_unfinished_run(where, names):
    billed = []
    with pytest.raises(OSError, match="down"):
        await Store(where).bind(billing(billed, "bob"), "may").run(names)
    assert (await Store(where).bind(billing(billed, None), "may").run(names)).output == list(names)
    assert billed == ["ann", "bob"]


async def test_the_same_message_resumes_a_conversation_that_failed(where):
    chat = Store(where).bind(agent("a", ProviderError("down"), "Hi"), "chat")
    with pytest.raises(ProviderError):
        await chat.run("Hello")
    assert texts((await chat.run("Hello")).continuation) == ["Hello", "Hi"]


async def test_another_input_for_an_unfinished_job_needs_a_restart(where):
    billed = []
    job = Store(where).bind(billing(billed, "bob"), "may")
    with pytest.raises(OSError, match="down"):
        await job.run(["ann", "bob"])
    with pytest.raises(ContinuationError, match="restart=True"):
        await job.run(["ann", "cy"])
    with pytest.raises(ContinuationError, match="restart=True"):
        await Store(where).bind(billing(billed, None).retry(2), "may").run(["ann", "bob"])
    assert billed == ["ann"]
    assert (await job.run(["ann", "cy"], restart=True)).output == ["ann", "cy"]


async def test_a_sent_message_is_saved_while_a_tool_works(where):
    gate = Gate()
    coder = agent("coder", ToolCall("gate", {"input": ""}), "Done.", tools=[gate.stage])
    job = Store(where).bind(coder, "job")
    async with job.session("Fix it") as session, trio.open_nursery() as nursery:
        nursery.start_soon(session.result)
        await gate.reached.wait()
        session.send("DO NOT PUSH")
        with trio.fail_after(30):
            while "DO NOT PUSH" not in texts(await job.continuation()):  # noqa: ASYNC110
                await trio.sleep(0.01)
        gate.opened.set()


async def test_a_new_input_keeps_what_a_failed_run_had_done(where):
    @tool
    async def look() -> str:
        return "seen"

    replies = ["first", ToolCall("look"), ProviderError("down"), "last"]
    chat = Store(where).bind(agent("a", *replies, tools=[look]), "chat")
    await chat.run("one")
    with pytest.raises(ProviderError):
        await chat.run("two")
    messages = (await chat.run("three")).continuation
    assert texts(messages) == ["one", "first", "two", "", None, "three", "last"]
    assert messages.messages[4].results[0].text == "seen"


async def test_a_key_that_owns_batch_jobs_is_neither_abandoned_nor_deleted(where):
    job = Job(id="job\0", provider="test", model="model", requests=1)

    @stage
    async def submit(text: str) -> str:
        journal = current_invocation().run.journal
        if not journal.jobs:
            journal.save_job(job)
            raise OSError("down")
        return text

    key = Store(where).bind(submit, "key")
    with pytest.raises(OSError, match="down"):
        await key.run("first")
    for attempt in [key.delete, lambda: key.run("second")]:
        with pytest.raises(ContinuationError, match="owns batch jobs"):
            await attempt()
    assert (await key.snapshot()).jobs == (job,)
    assert (await key.run()).output == "first"
    await key.delete()


async def test_a_run_that_is_refused_changes_nothing(where):
    store = Store(where)
    ticket = store.bind(clerk([]), "ticket")
    call = await pause(ticket)
    before = rows(where)
    with pytest.raises(CompositionError, match="budget="):
        await ticket.run("Hello", budget=5)
    with pytest.raises((CompositionError, ContinuationError), match="cannot be"):
        await ticket.run(object())
    with pytest.raises(ContinuationError, match="does not match"):
        await store.bind(parrot(), "ticket").run()
    with pytest.raises(CompositionError, match="approve"):
        await ticket.run((await ticket.snapshot()).approve(call.id))
    with pytest.raises(CompositionError, match="outermost"):
        await stage(lambda _: ticket.run("Hello"), name="outer")(None)
    with pytest.raises(CompositionError, match="cannot carry on"):
        await store.bind(Gate().stage >> parrot(), "ticket").run(
            continuation=await ticket.continuation()
        )
    assert rows(where) == before
    assert await store.keys("paused") == ["ticket"]
    assert await pause(ticket, None) == call


async def test_an_unknown_key_stays_unknown(where):
    store = Store(where)
    nobody = store.bind(parrot(), "nobody")
    with pytest.raises(ContinuationError, match="Nothing is stored under the key 'nobody'"):
        await nobody.run()
    with pytest.raises(ContinuationError, match="No call"):
        await nobody.approve("x")
    with pytest.raises((CompositionError, ContinuationError)):
        await nobody.run(object())
    await nobody.delete()
    assert await nobody.pending() == ()
    assert await nobody.continuation() is await nobody.snapshot() is None
    assert sql(where, "SELECT * FROM trio_agents_keys") == []


async def test_delete_leaves_nothing_of_one_key(where):
    store = Store(where)
    await store.bind(parrot(), "kept").run("Hello")
    before = rows(where)
    ticket = store.bind(clerk([]), "ticket")
    await ticket.run("Hello")
    await pause(ticket)
    await ticket.delete()
    assert rows(where) == before
    assert await store.keys() == ["kept"]
    assert texts((await ticket.run("Hello")).continuation) == ["Hello", "Hello"]


async def test_any_text_is_safe_as_a_key_and_as_a_message(where):
    store = Store(where)
    for text in AWKWARD:
        await store.bind(parrot(), text).run(f"say {text}")
    assert await store.keys() == sorted(AWKWARD)
    for text in AWKWARD:
        again = await store.bind(parrot(), text).run()
        assert [again.output, *texts(again.continuation)] == [f"say {text}"] * 3


async def test_a_stages_options_are_taken(where):
    paid, snapshots = [], []
    ticket = Store(where).bind(clerk(paid), "ticket")
    earlier = Continuation.from_history([{"role": "user", "content": "Long ago"}])
    with pytest.raises(BudgetExceeded):
        await ticket.run(
            "Refund me",
            continuation=earlier,
            budget=Budget(requests=1),
            approver=lambda call: True,
            on_checkpoint=snapshots.append,
        )
    assert snapshots and paid == [5]
    with pytest.raises(BudgetExceeded):
        await ticket.run()
    result = await ticket.run(budget=Budget(requests=2))
    assert texts(result.continuation)[:2] == ["Long ago", "Refund me"]


async def test_a_team_remembers_who_holds_the_conversation(where):
    def desk():
        return team(agent("triage", ToolCall("transfer_to_billing")), agent("billing", "Here."))

    await Store(where).bind(desk(), "chat").run("Charged twice")
    result = await Store(where).bind(desk(), "chat").run("And again")
    assert (result.continuation.agent, result.usage.requests) == ("billing", 1)


async def test_a_session_ends_only_after_its_end_is_stored(where):
    store = Store(where)
    ticket = store.bind(clerk([]), "ticket")
    states = {Paused: "paused", Completed: "idle", Failed: "unfinished"}
    broken = store.bind(agent("a", ProviderError("down")), "ticket")
    for bound, input, last in [
        (ticket, "Hi", Paused),
        (broken, "Hi", Failed),
        (ticket, "Hello", Completed),
    ]:
        async with bound.session(input) as session:
            async for event in session:
                if type(event) in states:
                    assert type(event) is last
                    assert await store.keys(states[last]) == ["ticket"]
                    await ticket.delete()  # so it is not held
                    break


async def test_a_session_gives_the_last_result_again(where):
    chat = Store(where).bind(parrot(), "chat")
    first = await chat.run("Hello")
    [event] = await read(chat.session())
    assert (type(event), event.output, event.usage) == (Completed, "Hello", first.usage)
    async with chat.session() as session:
        session.pause()
        assert await session.result() == first
    assert (session.usage, session.continuation) == (first.usage, first.continuation)


async def test_a_session_that_is_left_keeps_the_text_so_far(where):
    model = agent("a", "word " * 500, "Sorry.", "word again").model
    store = Store(where)
    chat = store.bind(Agent("a", model=model), "chat")

    async def stop_early():
        with no_task_left():
            async with chat.session("Talk") as session:
                async for event in session:
                    if isinstance(event, Token):
                        break
        return session.continuation

    so_far = await stop_early()
    assert texts(so_far)[1].startswith("word")
    assert await chat.continuation() == so_far
    assert await store.keys("unfinished") == ["chat"]
    assert texts((await chat.run("Stop")).continuation) == [*texts(so_far), "Stop", "Sorry."]


async def test_a_session_can_be_sent_to_and_paused(where):
    chat = Store(where).bind(parrot(), "chat")
    with pytest.raises(RunPaused):
        async with chat.session("one") as session:
            session.send("two")
            session.pause()
            await session.result()
    assert texts((await chat.run()).continuation) == ["one", "two", "two"]


@pytest.mark.parametrize("state", ["idle", "paused", "unfinished"])
async def test_a_message_sent_after_the_run_has_ended_is_stored_once(where, state):
    store = Store(where)
    flow = agent("a", ProviderError("down")) if state == "unfinished" else clerk([])
    chat = store.bind(flow, "chat")
    async with chat.session("Hello" if state == "idle" else "Refund me") as session:
        async for event in session:
            if isinstance(event, StageFinished):
                while not producer_of(session)._left_as:  # noqa: ASYNC110
                    await trio.sleep(0.001)
                session.send("Late")
            elif isinstance(event, Failed):
                break
    assert await store.keys(state) == ["chat"]
    assert texts(await chat.continuation()).count("Late") == 1
    if state != "idle":
        assert str((await chat.snapshot()).to_jsonable()).count("Late") == 1


async def test_a_labelled_turn_can_be_rewound_to(where):
    chat = Store(where).bind(clerk([]), "chat")

    async def say(text, turn):
        await read(ordered(chat, text, turn=turn))
        return texts(await chat.continuation())

    await say("Hello", "1")
    await say("Hello", "\0")
    assert len(await say("Refund me", "3")) == 7
    assert await say("Hello", "\0") == ["Hello"] * 4
    assert await say("Hello", "3") == ["Hello"] * 6  # that label had gone with its turn
    assert await say("Hello", "1") == ["Hello"] * 2
    assert b"Refund me" not in b"".join(rows(where).values())


async def test_a_decision_made_under_the_lease_counts_once(where):
    paid = []
    chat = Store(where).bind(clerk(paid), "chat")
    call = await pause(chat)

    def decide(snapshot):
        if snapshot is None:
            raise LookupError("nothing waits")
        return snapshot.approve(call.id)

    await read(ordered(chat, None, decide=decide))
    with pytest.raises(LookupError):
        await read(ordered(chat, None, decide=decide))
    assert paid == [5]
