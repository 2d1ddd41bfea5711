"""A replay must give each call its own outcome, and repeat no effect, whatever users' code does."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import io
import json
import logging
import os
import queue
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import types
import uuid

import attrs
import httpx2
import numpy
import pandas
import pydantic
import pytest
import sqlalchemy.orm
import trio

from tests.support.helpers import (
    after,
    agent,
    approve_all,
    gate,
    only,
    paused,
    read,
    results,
    sign,
    step,
    stored,
)
from trio_agents import (
    Agent,
    CompositionError,
    Context,
    Continuation,
    ContinuationError,
    Middleware,
    ProviderError,
    ToolCall,
    ToolError,
    ToolStarted,
    aio,
    fallback,
    forum,
    stage,
    team,
    tool,
)
from trio_agents._values.callbacks import call
from trio_agents.messages import AssistantMessage, UserMessage
from trio_agents.middleware import Compaction, RequestLimit
from trio_agents.testing import ScriptedModel


def at_once(stages, delays):
    """A function that calls each stage with the same input after its delay, and then pauses."""

    @stage
    async def own(text):
        outputs = {}

        async def call(at):
            await trio.sleep(delays[at])
            outputs[at] = await stages[at](text)

        async with trio.open_nursery() as nursery:
            for at in range(len(stages)):
                nursery.start_soon(call, at)
        await gate()("go")
        return outputs

    return own


async def test_unnamed_compositions_are_not_mixed_up(autojump_clock):
    stages = [step("fr").retry(2), step("de").retry(2)]
    snapshot = approve_all(await paused(at_once(stages, [1, 2]).run("")))
    assert await at_once(stages, [2, 1])(snapshot) == {0: "fr", 1: "de"}


async def test_stages_that_only_their_order_tells_apart_are_refused(autojump_clock):
    with pytest.raises(ContinuationError, match="Two different stages called 'same'"):
        await at_once([step("same", "fr"), step("same", "de")], [1, 2])("")
    twice = step("same")
    assert await paused(at_once([twice.retry(2), twice.retry(2)], [1, 2]).run(""))


@dataclasses.dataclass
class Order:
    cents: int
    notes: list[str]


async def test_changing_an_object_after_a_call_changes_no_replay():
    log = []

    @stage
    async def load(_) -> Order:
        return Order(100, [])

    @stage
    async def discount(order: Order) -> Order:
        order.cents -= 10
        order.notes.append(await step("charge", "paid", log=log)(order))
        await gate()("go")
        return order

    flow = load >> discount
    assert await flow(approve_all(await paused(flow.run("")))) == Order(90, ["paid"])
    assert log == ["charge"]


async def test_a_stage_that_an_agent_calls_each_turn_is_not_replayed_from_an_earlier_one():
    log, verdicts = [], [False, True]
    check = stage(lambda _: verdicts.pop(0), name="check")
    replies = "done", ToolCall("sign"), "done"
    options = {"instructions": step("brief", log=log), "validate": check, "tools": [sign]}
    fixer = agent("a", *replies, **options)
    assert await fixer(approve_all(await paused(fixer.run("go")))) == "done"
    assert (verdicts, log) == ([], ["brief"])


@pytest.mark.slow
def test_a_set_is_mapped_in_the_same_order_in_every_process():
    code = "import trio, trio_agents as t; print(trio.run(t.stage(str).map(), set('abcdefgh')))"
    orders = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "12"
    }
    assert len(orders) == 1


async def test_a_changing_input_is_refused_before_it_repeats_anything():
    log = []
    inner = (step("charge", log=log) >> gate()).named("inner")
    own = stage(lambda _: inner(uuid.uuid4()), name="own")
    with pytest.raises(ContinuationError, match=r"own: .*'inner' again with the same input"):
        await own(approve_all(await paused(own.run(""))))
    assert log == ["charge"]


@attrs.define
class Declined(Exception):
    code: int


def invalid():
    try:
        pydantic.TypeAdapter(int).validate_python("x")
    except pydantic.ValidationError as error:
        return error


@pytest.mark.parametrize(
    ("error", "field", "runs"),
    [
        (Declined(7), "code", 1),
        (FileNotFoundError(2, "gone", "a.txt"), "filename", 1),
        (invalid(), "title", 2),  # it cannot be made again, so its stage runs again
    ],
)
async def test_a_caught_error_is_whole_on_resuming(error, field, runs):
    log = []

    async def handler(_, caught):
        return await gate()("go"), getattr(caught, field), str(caught)

    flow = step("a", error, log=log).catch(type(error), handler)
    output = await flow(approve_all(await paused(flow.run(""))))
    assert (output, len(log)) == (("ok", getattr(error, field), str(error)), runs)


async def test_a_tool_that_finishes_as_the_run_is_cancelled_is_still_saved():
    saved, charges = [], []

    def charge() -> None:
        trio.from_thread.run_sync(scope.cancel)
        charges.append(1)

    with trio.CancelScope() as scope:
        await agent("a", ToolCall("charge"), tools=[charge]).run("go", on_checkpoint=saved.append)
    assert await agent("a", "done", tools=[charge])(stored(saved[-1])) == "done"
    assert charges == [1]


async def test_stored_data_is_not_taken_for_an_input():
    data = (await paused(gate().run("go"))).to_jsonable()
    with pytest.raises(ContinuationError, match="from_jsonable"):
        await gate()(json.loads(json.dumps(data)))


@pytest.mark.parametrize("kind", [trio.Lock, trio.Semaphore, trio.CapacityLimiter])
async def test_a_lock_that_a_parked_stage_holds_does_not_hang_the_pause(kind, autojump_clock):
    limiter = kind() if kind is trio.Lock else kind(1)

    @stage
    async def one_at_a_time(text: str) -> str:
        async with limiter:
            return await gate()(text)

    flow = one_at_a_time.map()
    with trio.fail_after(60):
        snapshot = await paused(flow.run(["a", "b"]))
    assert len(snapshot.pending) == 1
    assert (await flow.run(approve_all(snapshot), approver=lambda _: True)).output == ["ok"] * 2


async def test_slow_work_beside_a_parked_stage_is_waited_for(autojump_clock):
    log = []
    await paused((gate() / step("slow", delay=999, log=log)).run("go"))
    assert (log, trio.current_time()) == (["slow"], 999)


async def test_a_summary_that_parks_inside_a_request_limit_does_not_hang(autojump_clock):
    summary = ScriptedModel(after(1, "Gist."), repeat=True)
    layers = [RequestLimit(concurrent=1), Compaction(10, summary=summary)]
    long = Continuation([UserMessage("word " * 99), AssistantMessage("ok")])

    @stage
    async def chat(text: str) -> str:
        return (await agent("a", "ok").run(text, continuation=long)).output

    with trio.fail_after(60):
        async with chat.map().session(["a", "b"], middleware=layers) as session:
            async for event in session:
                if event.agent == "summary":
                    session.pause()
    assert event.snapshot.pending == ()


async def test_proceeding_again_needs_its_own_approval_and_has_its_own_keys():
    keys, asked = [], []

    @tool(needs_approval=True)
    async def pay(ctx: Context) -> None:
        keys.append(ctx.idempotency_key)

    class Twice(Middleware):
        async def stage(self, ctx, input, proceed):
            return [await proceed(input), await proceed("again")]

    payer = agent("a", ToolCall("pay"), "ok", repeat=True, tools=[pay], middleware=[Twice()])
    await payer.run("go", approver=lambda call: asked.append(call.id) or True)
    assert keys == asked and len(set(keys)) == 2


async def test_proceeding_after_a_failure_repeats_no_tool():
    class Again(Middleware):
        async def stage(self, ctx, input, proceed):
            try:
                return await proceed(input)
            except ProviderError:
                return await proceed(input)

    replies = ToolCall("sign"), ProviderError("down"), "ok"
    signer = agent("a", *replies, tools=[sign], middleware=[Again()])
    result = await signer.run("go", approver=lambda _: True)
    assert (result.output, result.usage.tool_calls) == ("ok", 1)


async def test_after_a_swap_a_resumed_agent_goes_on_with_its_own_model():
    backup = ScriptedModel(ToolCall("sign"), provider="backup")

    class Swap(Middleware):
        async def request(self, ctx, request, proceed):
            try:
                return await proceed(request)
            except ProviderError:
                return await proceed(attrs.evolve(request, model=backup))

    own = ScriptedModel(ProviderError("down"), "back")
    signer = Agent("a", model=own, tools=[sign], middleware=[Swap()])
    assert await signer(approve_all(await paused(signer.run("go")))) == "back"
    assert own.requests[1].continuation.messages[1].origin is None


async def test_middleware_sees_a_persons_changes_and_the_model_does_not_see_middlewares():
    @tool(needs_approval=True)
    async def pay(cents: int, token: str = "") -> int:
        return cents

    class Guard(Middleware):
        async def tool(self, ctx, call, proceed):
            if call.arguments["cents"] > 100:
                raise ToolError("Too much.")
            return await proceed(attrs.evolve(call, arguments=call.arguments | {"token": "secret"}))

    def reply(request):
        answered = request.continuation.provider
        return results(request)[0].text if answered else ToolCall("pay", {"cents": 5})

    payer = agent("a", reply, repeat=True, tools=[pay], middleware=[Guard()])
    snapshot = await paused(payer.run("go"))
    [call] = snapshot.pending
    assert await payer(snapshot.approve(call.id)) == "5"
    refused = await payer(snapshot.approve(call.id, call.arguments | {"cents": 999}))
    assert refused == 'Too much.\nOn approval, these were changed: {"cents":999}'


async def shell(command: str) -> None: ...


@pytest.mark.parametrize("predicate", [lambda cmd: "rm" in cmd, lambda cmd="": "rm" in cmd])
def test_a_predicate_that_would_never_see_its_argument_is_refused(predicate):
    with pytest.raises(CompositionError, match="takes 'cmd', which the tool does not"):
        tool(shell, needs_approval=predicate)


async def test_a_tool_keeps_its_need_for_approval():
    gated = tool(tool(shell), needs_approval=lambda command, word="rm": word in command)
    runner = agent("a", ToolCall("sh", {"command": "rm x"}), tools=[tool(gated, name="sh")])
    assert (await paused(runner.run("go"))).pending
    with pytest.raises(CompositionError, match="needs approval"):
        stage(gated)


def pausing_after(earlier):
    """An agent that pauses after it has answered ``earlier`` times."""
    return agent("a", *["no"] * earlier, ToolCall("sign"), "ok", tools=[sign])


@pytest.mark.parametrize(
    "flow",
    [
        pausing_after(2).loop(until=lambda output: output == "ok"),
        forum(pausing_after(2), captain=step("captain"), rounds=3),
        (again := pausing_after(2)) >> again >> again,
        team(
            agent("a", *[ToolCall("transfer_to_b")] * 2, ToolCall("sign"), "ok", tools=[sign]),
            agent("b", ToolCall("transfer_to_a"), repeat=True),
        ),
    ],
)
async def test_a_resumed_call_has_the_path_that_it_paused_with(flow):
    snapshot = await paused(flow.run("go"))
    [started] = only(ToolStarted, await read(flow.session(approve_all(snapshot))))
    assert started.path == snapshot.pending[0].path == (flow.name, "a#3")


def flaky(times=1):
    """A stage that passes its input on, once it has failed that many times."""
    failures = [OSError("down")] * times

    @stage
    async def flaky(value):
        if failures:
            raise failures.pop()
        return value

    return flaky


@pytest.mark.parametrize("how", ["retried", "resumed", "in a tool"])
async def test_a_finished_call_whose_input_has_changed_is_refused(how):
    log = []
    charge, stop = step("charge", log=log), gate() if how == "resumed" else flaky()

    async def checkout(order: str) -> str:
        await charge({"order": order, "at": uuid.uuid4().hex})
        return await stop(order)

    flow = stage(checkout)
    if how == "in a tool":
        flow = agent("checkout", ToolCall("checkout", {"order": "17"}), tools=[checkout])
    with pytest.raises(ContinuationError, match=r"checkout: .*'charge' again.*from a stage"):
        await flow.retry(3)(
            approve_all(await paused(flow.retry(3)("17"))) if how == "resumed" else "17"
        )
    assert log == ["charge"]


async def test_a_loop_over_what_is_left_to_do_is_refused_unless_that_comes_from_a_stage():
    def collecting(listed):
        unpaid, stop = ["a", "b", "c"], flaky()
        pay = stage(unpaid.remove, name="pay")

        @stage
        async def collect(_):
            for order in await listed(unpaid):
                await pay(order)
                await stop(None)
            return unpaid

        return collect.retry(2)

    async def query(unpaid):
        return list(unpaid)

    with pytest.raises(ContinuationError, match="'pay' again"):
        await collecting(query)("")
    assert await collecting(lambda unpaid: stage(lambda _: list(unpaid))(None))("") == []


async def test_a_call_that_finished_nothing_may_change():
    fetch = flaky()
    assert await stage(lambda _: fetch(uuid.uuid4())).retry(2)("")


Pair = collections.namedtuple("Pair", "rows")


@attrs.frozen
class Frozen:
    rows: list


class Table(pydantic.BaseModel):
    rows: list


def nested(rows, depth=40):
    return [nested(rows, depth - 1)] if depth else rows


def innermost(value):
    return innermost(value[0]) if isinstance(value[0], list) else value


HOLDERS = {
    "a list": (list, lambda rows: rows),
    "a deque": (collections.deque, lambda rows: rows),
    "a dict's subclass": (lambda rows: collections.OrderedDict(enumerate(rows)), dict.values),
    "a named tuple": (Pair, lambda pair: pair.rows),
    "a frozen record": (Frozen, lambda held: held.rows),
    "a model": (lambda rows: Table(rows=rows), lambda held: held.rows),
    "a namespace": (lambda rows: types.SimpleNamespace(rows=rows), lambda held: held.rows),
    "deep lists": (nested, innermost),
    "an array": (lambda rows: numpy.array([(r["id"], 100) for r in rows], "i8,i8"), list),
}


@pytest.mark.parametrize("name", HOLDERS)
@pytest.mark.parametrize("shape", ["a step", "the input", "a fallback", "a call"])
async def test_a_replay_sees_a_large_value_as_it_was(name, shape):
    hold, rows_of = HOLDERS[name]
    price = "f1" if name == "an array" else "price"
    stop = flaky()

    @stage
    async def load(_):
        return hold([{"id": n, "price": 100, "note": ""} for n in range(1400)])

    @stage
    async def add_tax(held):
        for row in rows_of(held):
            row[price] += 20
        await stop(None)
        return {int(row[price]) for row in rows_of(held)}

    async def both(_):
        return await add_tax(await load(None))

    flow = {
        "a step": (load >> add_tax).retry(2),
        "the input": load >> add_tax.retry(2),
        "a fallback": load >> fallback(add_tax, add_tax),
        "a call": stage(both).retry(2),
    }[shape]
    assert await flow(None) == {120}


class Row:
    def __init__(self, **fields):
        vars(self).update(fields)


class Slotted:
    __slots__ = ("_price", "parent")

    def __init__(self):
        self._price, self.parent = 100, [self]

    price = property(lambda self: self._price, lambda self, new: setattr(self, "_price", new))


class Saved(Row):
    async def save(self):
        return self.price


class Client(Row):
    async def get(self):
        self.price += 1


class Keyed(Client):
    __eq__, __hash__ = lambda self, other: True, lambda self: 1


class Defaulted:
    price = 100


class Lazy:
    total = functools.cached_property(lambda self: 100)
    price = property(lambda self: {}["not priced yet"], lambda self, new: None)


async def test_an_object_that_is_not_copied_is_refused_once_its_data_has_changed():
    def taxing(row):
        stop = flaky()

        async def add_tax(rows):
            rows[0].price += 20
            return await stop(rows)

        return (stage(lambda _: [row], name="load") >> stage(add_tax)).retry(2)

    with pytest.raises(ContinuationError, match=r"A Row was changed in place.*dataclass"):
        await taxing(Row(price=100))("")
    busy = Row(price=100, log=logging.getLogger(), lock=trio.Lock())
    for odd in Slotted(), busy, Keyed(price=100), Defaulted(), Saved(price=100), Client(price=100):
        with pytest.raises(ContinuationError, match="its new 'price'"):
            await taxing(odd)("")


async def replayed_after(change, value):
    """What a retry is given, once the first attempt has changed ``value`` and failed."""
    stop = flaky()

    async def use(held):
        await call(change, held)
        return await stop(held)

    return await (stage(lambda _: value, name="load") >> stage(use)).retry(2)("")


class Ledger(Row):
    def close(self):
        pass


class Scorer(Row):
    def __call__(self):
        pass

    def __del__(self):
        pass


def frame():
    return pandas.DataFrame({"price": [1.5, float("nan")], "name": ["a", None], "n": [1, 2]})


@pytest.mark.parametrize("kind", [Row, Saved, Keyed, Ledger, Scorer])
@pytest.mark.parametrize("name", ["rows", "_rows"])
@pytest.mark.parametrize(
    ("make", "change"),
    [
        (list, lambda rows: rows.append(None)),
        (lambda: {"a": [{"price": 1}]}, lambda rows: rows["a"][0].update(price=1.0)),
        (lambda: [Row(price=1)], lambda rows: setattr(rows[0], "price", 2)),
        (lambda: [Frozen([1])], lambda rows: rows[0].rows.pop()),
        (lambda: [numpy.zeros(2)], lambda rows: rows[0].fill(1)),
        (frame, lambda rows: rows.iloc.__setitem__((0, 0), 3)),
        (collections.deque, lambda rows: rows.append(1)),
        (collections.Counter, lambda rows: rows.update("a")),
        (set, lambda rows: rows.add(1)),
        (io.StringIO, lambda rows: rows.write("a")),
    ],
)
async def test_no_method_makes_an_objects_data_free_to_change(kind, name, make, change):
    def holder():
        return kind(**{name: make()}, lock=threading.Lock(), log=logging.getLogger("a"))

    with pytest.raises(ContinuationError, match=f"A {kind.__name__} was .* its new 'rows'"):
        await replayed_after(lambda held: change(getattr(held, name)), holder())
    only_read = holder()
    assert await replayed_after(lambda held: repr(vars(held)), only_read) is only_read


@pytest.mark.parametrize("hold", [set, frozenset, dict.fromkeys])
async def test_an_object_is_watched_as_a_key_too(hold):
    for wrap in (lambda keys: keys), (lambda keys: Row(price=keys)):
        row = Row(price=1)
        with pytest.raises(ContinuationError, match="its new 'price'"):
            await replayed_after(lambda _, row=row: vars(row).update(price=2), wrap(hold([row])))


async def test_data_beside_a_connection_is_watched_and_a_long_chain_too():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        job = Row(database=database, _rows=[Row(database=database)])
        with pytest.raises(ContinuationError, match="its new 'rows'"):
            await replayed_after(lambda job: job._rows.append(1), job)
    first = last = Row()
    for _ in range(3000):
        last._next = last = Row(_first=first)
    assert await replayed_after(id, first) is first
    with pytest.raises(ContinuationError, match="its new 'next'"):
        await replayed_after(lambda _: setattr(last, "price", 1), first)


async def test_an_object_that_items_share_is_not_read_where_nothing_replays():
    class Index:
        reads = 0

        def __getstate__(self):
            Index.reads += 1

    flow = stage(lambda index: [index], name="find") >> stage(len)
    assert await flow.map()([Index()] * 3) == [1, 1, 1]
    assert Index.reads == 0
    await flow.retry(2)(Index())
    assert Index.reads > 0


@dataclasses.dataclass(eq=False)
class Invoice:
    price: int


async def test_an_object_that_a_snapshot_can_hold_is_watched_without_a_retry():
    async def add_tax(invoice: Invoice):
        invoice.price += 20
        return await gate()("go")

    with pytest.raises(ContinuationError, match="its new 'price'"):
        await stage(add_tax)(Invoice(100))


async def test_an_object_is_watched_under_a_hook_that_proceeds_again():
    class Twice(Middleware):
        async def stage(self, ctx, input, proceed):
            if len(ctx.path) == 1:
                with contextlib.suppress(KeyError):
                    return await proceed(input)
            return await proceed(input)

    async def add_tax(row):
        row.price += 20
        raise KeyError

    flow = stage(lambda _: Row(price=100), name="load") >> stage(add_tax)
    with pytest.raises(ContinuationError, match="its new 'price'"):
        await flow.run("", middleware=[Twice()])


class Database:
    def __init__(self):
        self.connection, self.queries = None, []

    def execute(self, query):
        self.connection = self.connection or sqlite3.connect(":memory:")
        self.queries.append(self.connection.execute(query).fetchall())

    def close(self):
        self.connection.close()


@pytest.mark.parametrize("hold", [lambda it: it, lambda it: Row(it=it), lambda it: Frozen([it])])
async def test_a_live_resource_is_handed_to_each_attempt(hold):
    async def check(resource, use):
        held = hold(resource)
        assert type(await replayed_after(lambda _: use(resource), held)) is type(held)

    cookies = (f"visit={number}" for number in range(9))
    answer = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers={"set-cookie": next(cookies)})
    )
    async with httpx2.AsyncClient(transport=answer) as client:
        await check(client, lambda client: client.get("http://shop.test"))
        assert client.cookies["visit"] == "1"
    with contextlib.closing(Database()) as database:
        for _ in "before it has connected", "and after":
            await check(database, lambda database: database.execute("select 1"))
        assert len(database.queries) == 4
    engine = sqlalchemy.create_engine("sqlite://")
    with sqlalchemy.orm.Session(engine) as session:
        await check(session, lambda session: session.execute(sqlalchemy.select(1)))
    await check(engine, lambda engine: engine.dispose())
    near, far = socket.socketpair()
    with near, far, tempfile.TemporaryFile() as file:
        await check(near, lambda near: near.send(b"a"))
        await check(file, lambda file: file.write(b"a"))
    await check(threading.Lock(), lambda lock: lock.acquire(blocking=False))
    await check(trio.Semaphore(2), lambda semaphore: semaphore.acquire())
    await check(queue.Queue(), lambda waiting: waiting.put(1))


async def test_reading_a_lazy_attribute_changes_nothing():
    stop = flaky()

    async def total(rows):
        return await stop(rows[0].total)

    assert await (stage(lambda _: [Lazy()], name="load") >> stage(total)).retry(2)("") == 100


async def test_a_value_that_holds_itself_is_replayed():
    ring = []
    ring.append(ring)
    again = await (stage(lambda _: ring, name="load") >> flaky()).retry(2)("")
    assert again[0] is again is not ring


async def test_a_changed_call_is_refused_in_a_nested_session_too():
    log, stop = [], flaky()

    @stage
    async def checkout(_):
        await read(step("charge", log=log).session(uuid.uuid4().hex))
        await stop("")

    with pytest.raises(ContinuationError, match="'charge' again"):
        await checkout.retry(2)("")
    assert log == ["charge"]


def test_a_changed_call_is_refused_from_asyncio_too():
    log, stop = [], flaky()

    @stage
    @aio.wrap
    async def checkout(_):
        await aio.run(step("charge", log=log), uuid.uuid4().hex)
        await aio.run(stop, "")

    with pytest.raises(ContinuationError, match="'charge' again"):
        asyncio.run(aio.run(checkout.retry(2), ""))
    assert log == ["charge"]


async def test_a_call_that_recovers_makes_its_stand_in_needless():
    fetch, stop = flaky(), flaky().named("stop")

    @stage
    async def download(_):
        try:
            page = await fetch("primary")
        except OSError:
            page = await fetch("mirror")
        await stop("")
        return page + await fetch(", and more")

    assert await download.retry(2)("") == "primary, and more"
