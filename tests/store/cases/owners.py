"""Statuses, finding, erasing and quotas."""

import asyncio
import contextlib
import datetime
from decimal import Decimal

import pytest
import sqlalchemy as sa
import trio

from tests.services.fakes import FakeOpenAI
from tests.services.things import analyst
from tests.store.helpers import (
    AWKWARD,
    Gate,
    clerk,
    engine_for,
    expire_leases,
    parrot,
    pause,
    put_on_trios_clock,
    sql,
)
from tests.support.helpers import agent
from trio_agents import (
    Agent,
    Budget,
    BudgetExceeded,
    CompositionError,
    Context,
    ContinuationError,
    Middleware,
    ProviderError,
    RequestStarted,
    RunPaused,
    Token,
    ToolCall,
    ToolStarted,
    aio,
    stage,
    tool,
)
from trio_agents.middleware import open_batch
from trio_agents.models import TextDelta
from trio_agents.store import LeaseLost, Stopped, Store
from trio_agents.store._database import Setback
from trio_agents.store._tables import METADATA, id_of
from trio_agents.testing import ScriptedModel

DAY = 86_400


def at(where, *date):
    """A store whose clock stands still, and a list that holds its time."""
    store, now = Store(where), [datetime.datetime(*date, tzinfo=datetime.UTC).timestamp()]
    store._database.clock = lambda: now[0]
    return store, now


def everything(where):
    with engine_for(where) as engine, engine.connect() as connection:
        return {t.name: set(connection.execute(sa.select(t))) for t in METADATA.sorted_tables}


async def test_a_status_follows_its_runs(where):
    store = Store(where)
    ticket = store.bind(clerk([]), "ticket", owner=17)
    assert await ticket.status() is None
    call = await pause(ticket, "  Refund\nme " + "x" * 500)
    paused = await ticket.status()
    assert (paused.key, paused.owner, paused.state) == ("ticket", "17", "paused")
    assert paused.title == "Refund me " + "x" * 90
    await ticket.approve(call.id)
    await ticket.run()
    await ticket.rename(AWKWARD[2])
    await ticket.run("Hello")
    idle = await ticket.status()
    assert (idle.state, idle.title, idle.usage.requests) == ("idle", AWKWARD[2], 3)
    assert paused.updated < idle.updated <= datetime.datetime.now(datetime.UTC)
    other = store.bind(clerk([]), "ticket", owner="bob")
    for attempt in other.status, other.transcript, other.delete, lambda: other.rename("Mine"):
        with pytest.raises(ContinuationError, match="another owner"):
            await attempt()
    assert await store.find(owner=17) == [idle]


async def test_running_failed_and_interrupted_are_told_apart(where):
    async def found(state):
        return {status.key for status in await store.find(state=state) if status.state == state}

    store, gates = Store(where), [Gate(), Gate()]
    with pytest.raises(ZeroDivisionError):
        await store.bind(stage(lambda n: 1 / n, name="invert"), "failed").run(0)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.bind(gates[0].stage, "dead").run, 1)
        await gates[0].reached.wait()
        expire_leases(where)
        nursery.start_soon(store.bind(gates[1].stage, "live").run, 1)
        await gates[1].reached.wait()
        assert (await found("running"), await found("interrupted")) == ({"live"}, {"dead"})
        nursery.cancel_scope.cancel()
    assert (await found("failed"), await found("interrupted")) == ({"failed"}, {"dead", "live"})
    assert await store.keys("unfinished") == ["dead", "failed", "live"]


async def test_pages_give_each_key_once_even_if_times_are_equal(where):
    store, now = at(where, 2030, 1, 1)
    for number in range(7):
        now[0] += number % 2 * 0.1234567
        await store.bind(parrot(), str(number), owner=AWKWARD[5] if number else "bob").run("Hi")
    found = []
    while page := await store.find(owner=AWKWARD[5], before=found[-1] if found else None, limit=1):
        found += page
    assert sorted(status.key for status in found) == list("123456")
    assert found == sorted(found, key=lambda status: status.updated, reverse=True)


async def test_erasing_an_owner_leaves_the_tables_as_they_were_before_them(where):
    store = Store(where)
    quota = store.quota(Budget(requests=100), per="day")
    flow = agent("a", ToolCall("remember", {"text": "A"}), "Ok.", tools=store.memory(), repeat=True)

    async def use(owner):
        await store.bind(flow, f"{owner} 1", owner=owner).run("Hi", middleware=[quota])
        await pause(store.bind(clerk([]), f"{owner} 2", owner=owner))
        shelf = {"id": id_of(f"{owner} 1") + b"~", "data": b"{}"}
        sql(where, "INSERT INTO trio_agents_rows VALUES (:id, '~old', :data)", **shelf)

    await use("bob")
    before = everything(where)
    await use("ann")
    assert await store.erase(owner="ann") == 2
    assert everything(where) == before


@pytest.fixture
def too_late_to_stop(monkeypatch):
    """As if the run had taken its key just after `erase` looked for runs to stop."""

    async def miss(address, run_id):
        pass

    monkeypatch.setattr("trio_agents.store._status.stop", miss)


async def test_an_erased_run_writes_nothing_more(where, too_late_to_stop):
    store, gate = Store(where), Gate()

    async def erase():
        await gate.reached.wait()
        assert await store.erase(older_than=datetime.timedelta(0)) == 0
        assert await store.erase(owner="ann") == 1
        gate.opened.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(erase)
        with pytest.raises(LeaseLost, match="erased"):
            await store.bind(gate.stage, "job", owner="ann").run(1)
    assert [name for name, rows in everything(where).items() if rows] == ["trio_agents_version"]


def slow(gate, error=None):
    """An agent whose request waits at the gate."""

    class Slow:
        provider = name = "slow"

        async def respond(self, request, emit):
            gate.reached.set()
            await gate.opened.wait()
            if error is not None:
                raise error
            return await ScriptedModel("Hello.").respond(request, emit)

    return Agent("slow", model=Slow())


@pytest.mark.parametrize("is_stored", [True, False])
async def test_a_request_in_flight_adds_no_spending_to_an_erased_owner(where, is_stored):
    store, gate = Store(where), Gate()
    flow = store.bind(slow(gate), "chat") if is_stored else slow(gate)

    async def erase():
        await gate.reached.wait()
        await store.erase(owner="ann")
        gate.opened.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(erase)
        with contextlib.suppress(Stopped):
            await flow.run("Hi", owner="ann", middleware=[store.quota(Budget(), per="day")])
    assert [name for name, rows in everything(where).items() if rows] == ["trio_agents_version"]


@pytest.mark.parametrize("moment", [RequestStarted, ToolStarted])
async def test_an_effect_about_to_start_leaves_nothing_of_an_erased_owner(
    where, moment, too_late_to_stop
):
    store = Store(where)
    flow = agent("a", ToolCall("remember", {"text": "A"}), "Ok.", tools=store.memory())
    quotas = [store.quota(Budget(), per="day")] * (moment is RequestStarted)
    with pytest.raises(LeaseLost, match="erased"):
        async with store.bind(flow, "chat", owner="ann").session("Hi", middleware=quotas) as events:
            async for event in events:
                if isinstance(event, moment):
                    await store.erase(owner="ann")
    assert [name for name, rows in everything(where).items() if rows] == ["trio_agents_version"]


async def test_an_empty_name_is_an_owner_like_any_other(where):
    store = Store(where)
    await store.bind(parrot(), "chat", owner="ann").run("My secret")
    with pytest.raises(ContinuationError, match="another owner"):
        await store.bind(parrot(), "chat").run(owner="")


async def test_erasing_by_age(where):
    store, now = at(where, 2030, 1, 1)
    for key, owner in [("old", "ann"), ("older", "bob"), ("new", "ann")]:
        now[0] += 10 * DAY * (key == "new")
        await store.bind(parrot(), key, owner=owner).run("Hi")
    week = datetime.timedelta(days=7)
    assert await store.erase(older_than=datetime.timedelta.max) == 0
    assert await store.erase(owner="ann", older_than=week) == 1
    assert await store.erase(older_than=week) == 1
    assert await store.keys() == ["new"]


async def test_a_quota_holds_each_owner_for_its_period(where):
    store, now = at(where, 2030, 1, 30, 23)
    quotas = [
        store.quota(Budget(requests=2), per="day"),
        store.quota(Budget(requests=3), per="month"),
    ]

    async def answered(owner):
        for count in range(9):
            try:
                await store.bind(parrot().retry(3), owner, owner=owner).run("Hi", middleware=quotas)
            except BudgetExceeded:
                return count

    assert (await answered("ann"), await answered("bob")) == (2, 2)
    assert (await store.find(owner="ann"))[0].state == "failed"
    now[0] += 3600
    assert await answered("ann") == 1
    now[0] += DAY
    assert await answered("ann") == 2
    february = datetime.datetime(2030, 2, 1, tzinfo=datetime.UTC)
    assert (await store.spent("ann")).requests == 5
    assert (await store.spent("ann", since=february)).requests == 2


async def test_a_request_that_is_not_sent_goes_back_to_the_day_that_counted_it(where):
    (store, now), gate, unsent = at(where, 2030, 1, 31, 23), Gate(), ProviderError("down")
    unsent.was_sent = False
    options = {"owner": "ann", "middleware": [store.quota(Budget(requests=1), per="day")]}

    async def pass_midnight():
        await gate.reached.wait()
        now[0] += 7200
        await parrot().run("Hi", **options)
        gate.opened.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(pass_midnight)
        with pytest.raises(ProviderError):
            await slow(gate, unsent).run("Hi", **options)
    with pytest.raises(BudgetExceeded):
        await parrot().run("Hi", **options)
    assert (await store.spent("ann")).requests == 1


async def test_a_quota_on_both_a_run_and_its_agent_counts_once(where):
    store = Store(where)
    quota = store.quota(Budget(requests=1), per="day")
    result = await parrot().replace(middleware=[quota]).run("Hi", owner="ann", middleware=[quota])
    spent = await store.spent("ann")
    assert (spent.requests, spent.output_tokens) == (1, result.usage.output_tokens)


async def test_a_call_that_stops_to_ask_a_question_counts_once(where):
    @tool
    async def order(ctx: Context) -> str:
        return await ctx.ask("Which one?")

    store = Store(where)
    quota = store.quota(Budget(tool_calls=1), per="day")
    flow = agent("a", ToolCall("order"), "Done.", tools=[order], middleware=[quota])
    ticket = store.bind(flow, "ticket", owner="ann")
    await ticket.answer((await pause(ticket)).id, "Red")
    assert (await ticket.run()).output == "Done."
    assert (await store.spent("ann")).tool_calls == 1


async def test_runs_at_once_do_not_overrun_a_count_of_requests(where):
    store, answers = Store(where), []
    quota = store.quota(Budget(requests=5), per="day")

    async def ask():
        try:
            answers.append(await parrot().run("Hi", owner="ann", middleware=[quota]))
        except BudgetExceeded as error:
            assert "quota of Budget(requests=5)" in str(error)

    async with trio.open_nursery() as nursery:
        for _ in range(20):
            nursery.start_soon(ask)
    assert len(answers) == 5


class Cent(Middleware):
    def price(self, model, usage):
        return Decimal("0.01")


async def test_a_reply_that_is_stopped_counts_towards_tokens_and_cost(where):
    class Endless:
        provider = name = "endless"

        async def respond(self, request, emit):
            await emit(TextDelta("word " * 100))
            await trio.sleep_forever()

    store, talker = Store(where), Agent("talker", model=Endless())
    middleware = [store.quota(Budget(cost=0.01), per="month"), Cent()]
    async with talker.session("Hi", owner="ann", middleware=middleware) as session:
        async for event in session:
            if isinstance(event, Token):
                break
    spent = await store.spent("ann")
    assert (spent.requests, spent.output_tokens, spent.cost) == (1, 125, Decimal("0.01"))
    with pytest.raises(BudgetExceeded, match=r"cost=0\.01"):
        await parrot().run("Hi", owner="ann", middleware=middleware)


async def test_what_needs_an_owner_or_a_price_refuses_a_run_without(where):
    store = Store(where)
    with pytest.raises(CompositionError, match="owner="):
        await parrot().run("Hi", middleware=[store.quota(Budget(requests=1), per="day")])
    with pytest.raises(CompositionError, match="Prices"):
        await parrot().run("Hi", owner="a", middleware=[store.quota(Budget(cost=1), per="day")])
    with pytest.raises(CompositionError, match="owner="):
        await agent("a", ToolCall("recall", {"query": ""}), tools=store.memory())("Hi")


def test_owners_from_asyncio(where):
    async def main():
        quota = store.quota(Budget(tool_calls=0), per="day")
        chat = store.bind(parrot(), "chat", owner="ann")
        await aio.run(chat, "Hi", middleware=[quota])
        assert (await aio.call(chat.status)).title == "Hi"
        assert (await aio.call(store.spent, "ann")).requests == 1

    store = Store(where)
    asyncio.run(main())


async def test_an_owner_does_not_reach_a_namespace_of_their_name(where):
    store = Store(where)
    remember, recall, _ = store.memory("team")
    await remember("The code is 1234.")
    model = ScriptedModel(
        ToolCall("recall", {"query": ""}),
        lambda request: request.continuation.messages[-1].results[0].text,
    )
    result = await Agent("a", model=model, tools=store.memory()).run("Hi", owner="team")
    assert result.output == "No note matches."
    await store.erase(owner="team")
    assert "1234" in await recall("code")


async def test_old_spending_is_pruned_and_still_adds_up(where, monkeypatch):
    monkeypatch.setattr("trio_agents.store._quota._PRUNED_AT_ONCE", 2)
    store, now = at(where, 2030, 1, 1, 12)
    options = {"owner": "ann", "middleware": [store.quota(Budget(), per="day"), Cent()]}
    for days in 0, 0, 1, 0, 40, 0.25:
        now[0] += days * DAY
        await parrot().run("Hi", **options)
    dates = (2030, 1, 1), (2030, 1, 2), (2030, 1, 3), (2030, 2, 11, 13)
    moments = [None, *[datetime.datetime(*date, tzinfo=datetime.UTC) for date in dates]]
    before = [await store.spent("ann", since=moment) for moment in moments]
    now[0] += 60 * DAY
    for _ in range(2):
        await parrot().run("Hi", **options)
    added = await store.spent("ann", since=datetime.datetime(2030, 3, 1, tzinfo=datetime.UTC))
    for moment, usage in zip(moments, before, strict=True):
        assert await store.spent("ann", since=moment) == usage + added
    assert len(sql(where, "SELECT 1 FROM trio_agents_spending")) == 8


async def test_a_batch_counts_once_it_is_submitted_and_can_always_be_collected(where):
    store, fake = Store(where), FakeOpenAI(polls_to_end=3)
    quota = store.quota(Budget(requests=1), per="day")

    async def visit(key, input=None):
        async with open_batch(wait=False, gather=0) as batch:
            job = store.bind(analyst(fake), key, owner="ann")
            return await job.run(input, middleware=[quota, batch])

    with pytest.raises(RunPaused):
        await visit("first", "q")
    deposit = await store.spent("ann")
    assert (deposit.requests, deposit.input_tokens > 0) == (1, True)
    with pytest.raises(BudgetExceeded):
        await visit("second", "q")
    for _ in range(9):
        with contextlib.suppress(RunPaused):
            result = await visit("first")
            break
        assert await store.spent("ann") == deposit
    assert await store.spent("ann") == result.usage


@pytest.mark.parametrize("is_answer_lost", [False, True])
@pytest.mark.parametrize("moment", [RequestStarted, ToolStarted])
async def test_a_quota_gives_back_what_was_cancelled_while_it_was_being_counted(
    where, moment, is_answer_lost
):
    store = Store(where)
    store._database.uses_threads = False
    use = store._database._use

    def cancelling(work, atomic):
        scope.cancel()
        store._database._use = use
        outcome = use(work, atomic)
        if is_answer_lost:
            raise Setback("the connection broke", is_general=True)
        return outcome

    class Trap(Middleware):
        async def before_effect(self, ctx, event):
            if isinstance(event, moment):
                store._database._use = cancelling

    layers = [Trap(), store.quota(Budget(), per="day")]
    with trio.CancelScope() as scope:
        await clerk([]).run("Refund me", owner="ann", approver=bool, middleware=layers)
    spent = await store.spent("ann")
    assert (spent.requests, spent.tool_calls) == (moment is ToolStarted, 0)


async def test_a_run_that_waits_for_its_quota_is_cancelled_promptly(where, autojump_clock):
    def down(work, atomic):
        raise Setback("the database is down", is_general=True)

    store = Store(where)
    put_on_trios_clock(store)
    store._database._use = down
    with trio.move_on_after(1) as scope:
        await clerk([]).run("Hello", owner="ann", middleware=[store.quota(Budget(), per="day")])
    assert scope.cancelled_caught and trio.current_time() < 3
