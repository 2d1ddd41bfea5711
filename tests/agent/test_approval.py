import contextlib
import copy
import dataclasses
from typing import Any

import pytest
import trio

from tests.support.helpers import (
    after,
    agent,
    approve_all,
    only,
    paused,
    read,
    results,
    step,
    stored,
)
from trio_agents import (
    AgentError,
    Budget,
    BudgetExceeded,
    ContinuationError,
    Decision,
    File,
    Middleware,
    Paused,
    RequestStarted,
    RunPaused,
    ToolCall,
    ToolStarted,
    fallback,
    first_of,
    forum,
    stage,
    tool,
)
from trio_agents.messages import ToolMessage
from trio_agents.middleware import RequestLimit


@pytest.fixture
def ran():
    return []


def refunder(ran, name="a", needs_approval=True, **options):
    """An agent that counts and refunds in one turn, and then says what came of the refund."""

    async def count() -> None:
        ran.append("count")

    @tool(needs_approval=needs_approval)
    async def refund(cents: int, note: str = "") -> str:
        ran.append(cents)
        return "refunded"

    def reply(request):
        if isinstance(request.continuation.messages[-1], ToolMessage):
            return results(request)[1].text
        return [ToolCall("count", id="c1"), ToolCall("refund", {"cents": 500}, "c2")]

    return agent(name, reply, repeat=True, tools=[count, refund], **options)


def own_nursery(inner):
    async def own(input):
        outputs = []

        async def call(stage):
            outputs.append(await stage(input))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(call, inner)
            nursery.start_soon(call, step("other", "z", delay=5))
        return min(outputs)

    return stage(own)


def first(items):
    return items[0]


SHAPES = {
    "alone": lambda a: a,
    "sequence": lambda a: step("x") >> a >> stage(str),
    "parallel": lambda a: a / step("x", delay=9) >> stage(first),
    "aggregate": lambda a: (a / step("x")).aggregate(lambda outputs: outputs["a"]),
    "member": lambda a: forum(a, captain=stage(lambda _, ctx: ctx.contributions["a"])),
    "captain": lambda a: forum(step("x"), captain=a, rounds=2),
    "race": lambda a: first_of(a, step("x", ValueError(), delay=9)),
    "fallback": lambda a: fallback(step("x", ValueError()), a, step("y")),
    "loop": lambda a: a.loop(until=bool),
    "branch": lambda a: step("x").branch(a),
    "map": lambda a: step("x", ["one"]) >> a.map() >> stage(first),
    "retry": lambda a: a.retry(3),
    "catch": lambda a: a.catch(Exception, lambda *_: "swallowed"),
    "handler": lambda a: step("x", KeyError("k")).catch(KeyError, lambda _, e: a(e.args[0])),
    "timeout": lambda a: a.timeout(1) / step("x", delay=9) >> stage(first),
    "own nursery": own_nursery,
    "tool": lambda a: agent(
        "boss",
        lambda r: results(r)[0].text if r.continuation.provider else ToolCall("a", {"input": "x"}),
        repeat=True,
        tools=[a],
    ),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
async def test_pause_approve_resume_runs_each_tool_once(shape, ran, autojump_clock):
    snapshot = await paused(shape(refunder(ran)).run("go"))
    [call] = snapshot.pending
    assert (call.name, call.arguments, call.path[-1][0]) == ("refund", {"cents": 500}, "a")
    assert ran == ["count"]

    began, rebuilt = trio.current_time(), refunder(ran)
    result = await shape(rebuilt).run(stored(snapshot.approve(call.id)))
    assert (result.output, ran, trio.current_time()) == ("refunded", ["count", 500], began)
    assert len(rebuilt.model.requests) == 1
    assert result.usage.requests == 2 * snapshot.usage.requests


async def test_in_a_session_a_pause_is_the_last_event(ran):
    async with refunder(ran).session("go") as session:
        events = [event async for event in session]
        with pytest.raises(RunPaused, match="approval of refund") as raised:
            await session.result()
    assert isinstance(events[-1], Paused) and not isinstance(raised.value, AgentError)
    assert [event.name for event in only(ToolStarted, events)] == ["count"]


async def test_a_pause_that_the_reader_never_got_is_raised_on_exit(ran, autojump_clock):
    with pytest.raises(RunPaused):
        async with step("a").session("") as session:
            session.pause()
            await trio.sleep(1)


async def test_some_decisions_now_and_the_rest_later(ran):
    flow = refunder(ran, "a") / refunder(ran, "b") / refunder(ran, "c")
    snapshot = await paused(flow.run("go"))
    a, b, c = snapshot.pending
    snapshot = await paused(flow.run(snapshot.approve(a.id, {"cents": 1}).deny(b.id, "Too much.")))
    assert snapshot.pending == (c,)
    changed, denied, approved = await flow(snapshot.approve(c.id))
    assert changed == 'refunded\nOn approval, these were changed: {"cents":1}'
    assert (denied, approved) == ("The call was denied, and not run. Too much.", "refunded")
    assert ran == ["count"] * 3 + [1, 500]


async def test_pending_calls_are_in_the_order_that_the_model_made_them():
    @tool(needs_approval=True)
    async def pay(cents: int) -> None: ...

    amounts = [5, 3, 3, 9, 1, 7]
    payer = agent("a", [ToolCall("pay", {"cents": cents}) for cents in amounts], tools=[pay])
    pending = (await paused(payer.run("go"))).pending
    assert [call.arguments["cents"] for call in pending] == amounts
    assert len({call.id for call in pending}) == len(amounts)


async def test_a_wrong_decision_is_refused_and_leaves_the_snapshot_usable(ran):
    flow = refunder(ran).catch(Exception, print)
    snapshot = await paused(flow.run("go"))
    [call] = snapshot.pending
    with pytest.raises(ContinuationError, match=f"'c2' is pending.*{call.id}"):
        snapshot.approve("c2")
    with pytest.raises(ContinuationError, match=f"'{call.id}' was already denied"):
        stored(snapshot.deny(call.id)).approve(call.id)
    with pytest.raises(ContinuationError, match=r"a: Invalid arguments.*\$\.cents"):
        await flow(snapshot.approve(call.id, {"cents": "1"}))
    assert await flow(snapshot.approve(call.id)) == "refunded"
    assert ran == ["count", 500]


@pytest.mark.parametrize(
    ("answer", "output"),
    [(True, "refunded"), (False, "not run."), ("No.", "not run. No."), (None, None)],
)
async def test_an_approver_decides_in_line(answer, output, ran):
    async def approver(call):
        assert call.arguments == {"cents": 500}
        return answer

    running = (step("x") >> refunder(ran)).run("go", approver=approver)
    if answer is None:
        assert (await paused(running)).pending
    else:
        assert (await running).output.endswith(output)
    assert (500 in ran) == (answer is True)


@pytest.mark.parametrize(
    ("predicate", "asked"),
    [
        (lambda cents: cents > 100, True),
        (lambda cents, note: cents > 900 or note, False),
        (lambda **arguments: arguments["note"] == "", True),
        (lambda arguments: arguments["cents"] > 900, False),
    ],
)
async def test_a_predicate_sees_the_arguments(predicate, asked, ran):
    await refunder(ran, needs_approval=predicate).run("go", approver=lambda call: False)
    assert (500 not in ran) == asked


async def test_a_racer_that_waits_for_approval_can_still_lose(ran, autojump_clock):
    flow = first_of(refunder(ran), step("x", delay=9)) >> refunder(ran, "b")
    assert [call.path[-1] for call in (await paused(flow.run("go"))).pending] == ["b"]


async def test_map_goes_on_with_other_items_while_one_waits(ran):
    worker = refunder(ran)

    @stage
    async def item(n: int) -> str:
        return await worker("go") if n == 0 else ran.append(n) or "plain"

    snapshot = await paused(item.map(limit=2).run(range(30)))
    assert len(ran) == 30
    assert await item.map(limit=2)(approve_all(snapshot)) == ["refunded"] + ["plain"] * 29
    assert len(ran) == 31


async def test_a_parked_call_holds_no_lock_of_a_middleware(ran, autojump_clock):
    class OneAtATime(Middleware):
        lock = trio.Lock()

        async def tool(self, ctx, call, proceed):
            async with self.lock:
                return await proceed(call)

    flow = refunder(ran, "a") / refunder(ran, "b")
    with trio.fail_after(1):
        assert len((await paused(flow.run("go", middleware=[OneAtATime()]))).pending) == 2


async def test_a_shield_cannot_hang_a_pause(ran, autojump_clock):
    @stage
    async def shielded(input):
        with trio.move_on_after(1, shield=True):
            return await refunder(ran)(input)

    with pytest.raises(AgentError, match="shield"):
        await shielded("go")


async def test_pause_finishes_what_is_in_flight_and_starts_nothing_new(autojump_clock):
    worker = agent("a", after(5, "ok"), repeat=True)
    flow, limit = worker.map(limit=4) >> stage(len), [RequestLimit(concurrent=2)]
    async with flow.session(list("abcdef"), middleware=limit) as session:
        async for event in session:
            if isinstance(event, RequestStarted) and len(worker.model.requests) == 0:
                await trio.sleep(1)
                session.pause()
    snapshot = stored(event.snapshot)
    assert (snapshot.pending, snapshot.usage.requests, snapshot.usage.output_tokens) == ((), 2, 2)
    assert (await read(flow.session(snapshot)))[-1].output == len(worker.model.requests) == 6


async def test_budgets_carry_over(ran):
    snapshot = approve_all(await paused(refunder(ran).run("go", budget=Budget(requests=1))))
    with pytest.raises(BudgetExceeded):
        await refunder(ran).run(snapshot)
    with pytest.raises(BudgetExceeded):
        await refunder(ran, budget=Budget(tool_calls=1)).run(snapshot, budget=Budget())
    assert (await refunder(ran).run(snapshot, budget=Budget(requests=2))).usage.requests == 2


async def test_a_resumed_conversation_goes_only_to_its_provider(ran):
    snapshot, other = approve_all(await paused(refunder(ran).run("go"))), refunder(ran)
    other.model.provider = "other"
    with pytest.raises(ContinuationError, match="'scripted' and cannot go to 'other'"):
        await other(snapshot)
    assert (ran, other.model.requests) == (["count"], [])


@pytest.mark.slow
async def test_a_long_replay_gives_way_and_is_not_cut_short_by_a_call_still_pending(ran, nursery):
    order, count = [], step("count")
    first, second = refunder(ran, "first"), refunder(ran, "second")

    async def guest():
        with contextlib.suppress(AgentError):
            await second("go")

    @stage
    async def long(input):
        nursery.start_soon(guest)
        for n in range(100):
            await count(n)
            order.append(n)
        return await first(input)

    async def other():
        while True:
            await trio.lowlevel.checkpoint()
            order.append("other")

    snapshot = await paused(long.run("go"))
    [call] = [call for call in snapshot.pending if "first" in call.path]
    order.clear()
    nursery.start_soon(other)
    assert await long(snapshot.approve(call.id)) == "refunded"
    assert "other" in order[order.index(0) : order.index(99)]


async def test_a_replayed_winner_of_a_function_s_own_race_wins_again(ran, autojump_clock):
    clerk = refunder(ran)
    racers = [step("fast", delay=1)] * 5, [agent("slow", after(9, "late"), repeat=True)]

    @stage
    async def race(input):
        async def run(racer):
            for each in racer:
                await each(input)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for racer in racers:
                nursery.start_soon(run, racer)
        return await clerk(input)

    snapshot = await paused(race.run("go"))
    assert (await paused(race.run(snapshot))).usage == snapshot.usage


async def test_a_call_that_waits_says_that_it_did_not_run_and_has_the_models_id(ran):
    async with refunder(ran).session("go") as session:
        *_, last = [event async for event in session]
    counted, waiting = session.continuation.messages[-1].results
    assert (counted.is_error, waiting.is_error) == (False, True)
    assert "was not run" in waiting.text
    [call] = stored(last.snapshot).pending
    assert call.tool_call_id == waiting.call_id == "c2"


async def test_once_approved_and_started_a_call_may_have_had_its_effect(autojump_clock):
    @tool(needs_approval=True)
    async def pay() -> None:
        await trio.sleep_forever()

    payer, saved = agent("a", ToolCall("pay"), tools=[pay]), []
    with trio.move_on_after(1):
        await payer.run(approve_all(await paused(payer.run("go"))), on_checkpoint=saved.append)
    async with payer.session(stored(saved[-1])) as session:
        session.pause()
        async for _ in session:
            pass
    assert "may or may not" in session.continuation.messages[-1].results[0].text


async def test_a_call_that_a_pause_stopped_says_that_it_did_not_run(ran):
    async with refunder(ran, needs_approval=False).session("go") as session:
        async for event in session:
            if isinstance(event, RequestStarted):
                session.pause()
    assert all("was not run" in each.text for each in session.continuation.messages[-1].results)
    assert not ran


def shipper(seen):
    @tool(needs_approval=True)
    async def ship(order: dict[str, Any]) -> None:
        seen.append(copy.deepcopy(order))
        order["items"].append("changed by the tool")

    class Watch(Middleware):
        async def tool(self, ctx, call, proceed):
            seen.append(copy.deepcopy(call.arguments["order"]))
            return await proceed(call)

    def reply(request):
        return (
            "ok" if request.continuation.provider else ToolCall("ship", {"order": {"items": [1]}})
        )

    return agent("a", reply, repeat=True, tools=[ship], middleware=[Watch()])


async def test_changing_what_a_snapshot_hands_out_does_not_change_it():
    snapshot, seen = await paused(shipper([]).run("go")), []
    before = snapshot.to_jsonable()
    [call] = snapshot.pending
    call.arguments["order"]["items"].append(9000)
    snapshot.usage.by_model.clear()
    approved = snapshot.approve(call.id, call.arguments)
    call.arguments["order"]["items"].append("too late")
    for _ in range(2):
        await shipper(seen)(approved)
    assert seen == [{"items": [1, 9000]}] * 4
    assert snapshot.to_jsonable() == before


async def test_changing_a_continuation_does_not_change_a_snapshot():
    snapshot = await paused(shipper([]).run("go"))
    before = snapshot.to_jsonable()
    for start in "go", snapshot:
        last = (await read(session := shipper([]).session(start)))[-1]
        expected = last.snapshot.to_jsonable()
        session.continuation.messages[1].tool_calls[0].arguments["order"]["items"].clear()
        assert (last.snapshot.to_jsonable(), snapshot.to_jsonable()) == (expected, before)


async def test_neither_an_approver_nor_a_reader_nor_a_tool_can_change_a_call():
    seen = []

    def approver(call):
        call.arguments["order"]["items"].append("changed by the approver")
        return True

    async with shipper(seen).session("go", approver=approver) as session:
        async for event in session:
            if isinstance(event, ToolStarted):
                event.arguments["order"]["items"].append("changed by the reader")
    assert seen == [{"items": [1]}] * 2
    assert session.continuation.messages[1].tool_calls[0].arguments == {"order": {"items": [1]}}


async def test_the_events_say_what_was_decided(ran):
    flow = refunder(ran, "a") / refunder(ran, "b") / refunder(ran, "c")
    snapshot = await paused(flow.run("go"))
    a, b, c = snapshot.pending
    snapshot = snapshot.approve(a.id, {"cents": 1}).deny(b.id, "No.").approve(c.id)
    events = only(ToolStarted, await read(flow.session(snapshot)))
    assert {event.agent: event.decision for event in events} == {
        "a": Decision(True, edited=("cents",)),
        "b": Decision(False, "No."),
        "c": Decision(True),
    }
    events = await read(refunder(ran, needs_approval=False).session("go"))
    assert [event.decision for event in only(ToolStarted, events)] == [None, None]


@dataclasses.dataclass
class Receipt:
    total: float
    scan: File


PNG = File.from_bytes(b"\x89PNG\r\n\x1a\n")


@pytest.mark.parametrize(
    ("answer", "parts"),
    [
        ("Lisbon", ["Lisbon"]),
        (None, ["null"]),
        ({"b": 5.0, "a": [1]}, ['{"b":5.0,"a":[1]}']),
        (["See this", PNG], ["See this", PNG]),
        (Receipt(5.0, PNG), ['{"total":5.0,"scan":"[attached file 1: image/png]"}', PNG]),
    ],
)
async def test_a_persons_answer_stands_in_for_the_tool(answer, parts, ran):
    flow = refunder(ran)
    snapshot = await paused(flow.run("go"))
    result = await flow.run(stored(snapshot.answer(snapshot.pending[0].id, answer)))
    given = result.continuation.messages[2].results[1]
    assert [getattr(part, "text", None) or part for part in given.parts] == parts
    assert (given.is_error, ran) == (False, ["count"])


async def test_an_answer_that_cannot_be_stored_is_refused(ran):
    snapshot = await paused(refunder(ran).run("go"))
    with pytest.raises(ContinuationError, match="The answer cannot be stored"):
        snapshot.answer(snapshot.pending[0].id, object())
    with pytest.raises(ContinuationError, match="No call with the id 'c2'"):
        snapshot.answer("c2", "yes")
