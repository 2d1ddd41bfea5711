"""A run pauses when it has nothing more to do: no sooner, no later, and whatever it waits for."""

import contextlib
import threading
from functools import partial

import pytest
import trio
import trio.testing
import trio_util

from tests.support.helpers import after, agent, approve_all, gate, paused, step, stored
from trio_agents import (
    Middleware,
    Paused,
    ProviderError,
    RequestStarted,
    Retrying,
    StageFinished,
    StageStarted,
    ToolCall,
    fallback,
    first_of,
    stage,
)
from trio_agents.middleware import RequestLimit
from trio_agents.testing import ScriptedModel


def two_gates(wait, log):
    @stage
    async def own(text):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(gate("a"), text)
            await wait()
            log.append(await gate("b")(text))

    return own


async def many_checkpoints():
    for _ in range(30):
        await trio.lowlevel.checkpoint()


@pytest.mark.parametrize("wait", [many_checkpoints, partial(trio.sleep, 0.01)])
async def test_a_function_with_its_own_nursery_reaches_its_second_call(wait, autojump_clock):
    log = []
    snapshot = await paused(two_gates(wait, log).run("go"))
    a, b = snapshot.pending
    assert (a.path, b.path) == (("own", "a"), ("own", "b"))
    snapshot = await paused(two_gates(wait, log).run(snapshot.approve(b.id)))
    assert (snapshot.pending, log) == ((a,), ["ok"])


async def test_a_replay_that_is_slow_to_reach_an_approved_call_is_waited_for(autojump_clock):
    log = []
    snapshot = await paused(two_gates(many_checkpoints, log).run("go"))
    slower = two_gates(partial(trio.sleep, 30), log)
    await paused(slower.run(snapshot.approve(snapshot.pending[1].id)))
    assert log == ["ok"]


async def test_a_heartbeat_in_a_function_s_nursery_does_not_keep_the_run_going(autojump_clock):
    async def beat():
        for _ in range(9999):
            await trio.sleep(0.1)

    @stage
    async def own(text):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(beat)
            await gate()(text)

    await paused(own.run("go"))
    assert trio.current_time() == pytest.approx(1)


class Dawdle(Middleware):
    """Takes many turns of the scheduler on the way in and out of every stage."""

    async def stage(self, ctx, input, proceed):
        await many_checkpoints()
        try:
            return await proceed(input)
        finally:
            with trio.CancelScope(shield=True):
                await many_checkpoints()


def deep(inner):
    for level in range(12):
        inner = inner / step(f"beside {level}")
    return inner


def rescue(input, error):
    return "caught"


MORE_TO_DO = {
    "a win": lambda: first_of(gate("loser"), deep(step("x"))),
    "a failure": lambda: (gate("loser") / deep(step("x", KeyError()))).catch(KeyError, rescue),
    "a fallback": lambda: first_of(gate("loser"), fallback(deep(step("x", KeyError())), step("y"))),
    "a timeout": lambda: (gate("loser") / step("x", delay=9)).timeout(1).catch(Exception, rescue),
}


@pytest.mark.parametrize("middleware", [(), [Dawdle()]])
@pytest.mark.parametrize("name", MORE_TO_DO)
async def test_what_is_on_its_way_up_is_work(name, middleware, autojump_clock):
    for _ in range(3):  # Trio schedules at random
        flow = (MORE_TO_DO[name]() >> step("text", "go") >> gate("last")) / gate("beside")
        snapshot = await paused(flow.run("go", middleware=middleware))
        assert sorted(call.path[-1] for call in snapshot.pending) == ["beside", "last"]


async def test_a_resumed_race_goes_on_with_each_racer_that_waits_for_a_person(autojump_clock):
    slow = step("slow", "go", delay=3) >> gate("first")
    flow = first_of(slow, gate("second"), step("third", "hedge"), stagger=2)
    snapshot = stored(await paused(flow.run("go")))
    assert (await paused(flow.run(snapshot))).pending == snapshot.pending
    [call] = [call for call in snapshot.pending if call.path[-1] == "second"]
    assert await flow(snapshot.approve(call.id)) == "ok"


async def test_a_failure_that_is_replayed_starts_no_further_racer(autojump_clock):
    second = gate("second") >> step("work", "second", delay=5)
    flow = first_of(step("first", KeyError()), second, step("third", "hedge"), stagger=60)
    assert await flow(approve_all(stored(await paused(flow.run("go"))))) == "second"


async def test_our_own_nurseries_pause_without_waiting(autojump_clock):
    items = step("items", ["x", "y", "z"])
    flow = fallback(gate("a"), step("never")) / deep(gate("b")) / (items >> gate("c").map(limit=2))
    assert len((await paused(flow.run("go"))).pending) == 4
    assert trio.current_time() == 0


async def lock_from_a_task(shared):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(shared["lock"].acquire)


WAITS = {
    "a lock, from a task": lock_from_a_task,
    "a lock": lambda shared: shared["lock"].acquire(),
    "an event, from tasks": lambda shared: trio_util.wait_any(shared["event"].wait),
    "an event": lambda shared: shared["event"].wait(),
    "a channel": lambda shared: shared["receive"].receive(),
    "a channel with no room": lambda shared: shared["send"].send(1),
}


@pytest.mark.parametrize("name", WAITS)
async def test_waiting_for_a_parked_stage_does_not_hang_the_pause(name, autojump_clock):
    send, receive = trio.open_memory_channel(0)
    shared = {"lock": trio.Lock(), "event": trio.Event(), "send": send, "receive": receive}

    @stage
    async def server(text):
        async with shared["lock"]:
            await gate()(text)

    @stage
    async def client(_, ctx):
        await trio.sleep(1)
        with contextlib.nullcontext() if "lock" in name else ctx.idle():
            await WAITS[name](shared)

    with trio.fail_after(60):
        assert len((await paused((server / client).run("go"))).pending) == 1


async def test_waiting_for_a_parked_stage_s_thread_does_not_hang_the_pause():
    trio.to_thread.current_default_thread_limiter().total_tokens = 3
    gated = gate()
    flow = stage(lambda text: trio.from_thread.run(gated, text), name="sync").map(limit=4)
    assert len((await paused(flow.run(list("abcd")))).pending) == 3


async def test_a_stage_that_is_being_fed_is_not_taken_for_stuck(nursery, autojump_clock):
    send, receive = trio.open_memory_channel(0)
    got = []

    async def feed(channel, count, seconds):
        async with channel:
            for item in range(count):
                await trio.sleep(seconds)
                await channel.send(item)

    @stage
    async def fed_from_outside(_):
        got.extend([item async for item in receive])

    @stage
    async def fed_by_its_own_task(_):
        own_send, own_receive = trio.open_memory_channel(0)
        async with trio.open_nursery() as own:
            own.start_soon(feed, own_send, 1, 999)
            got.append(await own_receive.receive())

    nursery.start_soon(feed, send, 20, 4)
    await paused((gate() / fed_from_outside).run("go"))
    await paused((gate() / fed_by_its_own_task).run("go"))
    assert got == [*range(20), 0]


@pytest.mark.slow
async def test_a_slow_reader_is_not_taken_for_a_lock(autojump_clock):
    worker = agent("worker", "done")
    async with (gate() / (step("x", delay=1) >> worker)).session("go") as session:
        async for event in session:
            if isinstance(event, RequestStarted) and event.agent == "worker":
                await trio.sleep(999)
    assert isinstance(event, Paused) and worker.model.requests


async def pause_on(kind, session):
    async with session:
        async for event in session:
            if isinstance(event, kind):
                await trio.sleep(0.5)
                session.pause()
    assert trio.current_time() < 2
    return stored(event.snapshot)


async def test_a_pause_cuts_short_the_delay_of_a_retry(autojump_clock):
    flow = agent("a", ValueError(), "ok").retry(2, delay=600)
    assert await flow(await pause_on(StageFinished, flow.session("go"))) == "ok"


async def test_a_pause_cuts_short_the_wait_that_a_provider_asked_for(autojump_clock):
    busy = ProviderError("busy", retryable=True, retry_after=50)
    flow = agent("a").replace(model=ScriptedModel(busy, "ok", retries=1))
    assert await flow(await pause_on(Retrying, flow.session("go"))) == "ok"


@pytest.mark.parametrize("limit", [{"per_second": 1}, {"per_second": 1, "concurrent": 50}])
async def test_a_pause_cuts_short_the_queue_of_a_request_limit(limit, autojump_clock):
    worker = agent("a", after(0, "ok"), repeat=True)
    flow = worker.map(limit=None)
    session = flow.session(["go"] * 100, middleware=[RequestLimit(**limit)])
    snapshot = await pause_on(RequestStarted, session)
    assert snapshot.usage.requests == 1
    assert (await flow.run(snapshot)).usage.requests == len(worker.model.requests) == 100


async def test_a_parked_guardrail_that_holds_a_request_slot_does_not_hang(autojump_clock):
    class Guard(Middleware):
        async def request(self, ctx, request, proceed):
            await gate()("go")
            return await proceed(request)

    flow = agent("a", "ok", repeat=True, middleware=[Guard()]).map()
    with trio.fail_after(60):
        snapshot = await paused(flow.run(["x", "y"], middleware=[RequestLimit(concurrent=1)]))
    assert len(snapshot.pending) == 1
    assert (await flow.run(approve_all(snapshot), approver=bool)).output == ["ok", "ok"]


async def test_a_map_with_no_limit_has_every_item_in_flight(autojump_clock):
    outputs = await step("x", delay=1).map(limit=None)(range(300))
    assert (len(outputs), trio.current_time()) == (300, 1)


@pytest.mark.parametrize("kind", [trio.Event, trio.Lock, trio.CapacityLimiter, trio.Semaphore])
@pytest.mark.parametrize("seconds", [12, 200])
async def test_no_clock_cancels_a_tool_that_waits_for_the_outside(
    kind, seconds, nursery, autojump_clock, caplog
):
    shared = kind() if kind in (trio.Event, trio.Lock) else kind(1)
    charges = []

    async def application(task_status):
        async with contextlib.nullcontext() if kind is trio.Event else shared:
            task_status.started()
            await trio.sleep(seconds)
        if kind is trio.Event:
            shared.set()

    async def charge() -> None:
        charges.append(1)
        await (shared.wait() if kind is trio.Event else shared.acquire())

    await nursery.start(application)
    flow = gate() / agent("a", ToolCall("charge"), "ok", tools=[charge])
    snapshot = await paused(flow.run("go"))
    assert await flow(approve_all(snapshot)) == ["ok", "ok"]
    assert charges == [1]
    warnings = [record.getMessage() for record in caplog.records]
    assert len(warnings) == (seconds > 60)
    assert all("'charge'" in text and "ctx.idle()" in text for text in warnings)


async def test_a_lock_that_a_working_stage_holds_is_waited_for(autojump_clock):
    lock, log = trio.Lock(), []

    @stage
    async def in_turn(item):
        async with lock:
            await trio.sleep(20)
            log.append(item)

    await paused((gate() / in_turn.map()).run(["a", "b", "c"]))
    assert sorted(log) == ["a", "b", "c"]


async def test_an_idle_wait_is_cancelled_by_a_pause_and_runs_again(autojump_clock):
    webhook, starts = trio.Event(), []

    @stage
    async def waits(_, ctx):
        starts.append(1)
        with ctx.idle():
            await webhook.wait()
        return "came"

    snapshot = await pause_on(StageStarted, waits.session("go"))
    webhook.set()
    assert (await waits(snapshot), starts) == ("came", [1, 1])


async def test_an_idle_task_does_not_make_its_working_function_idle(autojump_clock):
    log = []

    @stage
    async def works(_, ctx):
        async def listen():
            with ctx.idle():
                await trio.sleep_forever()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            await trio.sleep(30)
            log.append("done")

    await paused((gate() / works).run("go"))
    assert log == ["done"]


async def test_the_delay_of_a_retry_is_waited_for_beside_a_parked_call(autojump_clock):
    flaky = agent("a", ValueError(), "ok")
    await paused((gate() / flaky.retry(2, delay=30)).run("go"))
    assert len(flaky.model.requests) == 2


async def test_a_queue_for_a_request_limit_goes_on_beside_a_parked_call(autojump_clock):
    worker = agent("a", after(1, "ok"), repeat=True, middleware=[RequestLimit(concurrent=1)])
    await paused((gate() / worker.map()).run(list("abcdef")))
    assert len(worker.model.requests) == 6


async def test_slow_functions_leave_trio_its_own_threads():
    trio.to_thread.current_default_thread_limiter().total_tokens = 2
    started, done = [], threading.Event()
    flow = stage(lambda item: (started.append(item), done.wait()), name="slow").map()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(flow, range(5))
        try:
            with trio.fail_after(30):
                while len(started) < 2:  # noqa: ASYNC110
                    await trio.sleep(0.001)
                assert await trio.to_thread.run_sync(len, started) == 2
        finally:
            done.set()


async def test_a_tool_is_not_cancelled_for_a_limit_that_another_run_holds(nursery, autojump_clock):
    limit, charges = [RequestLimit(concurrent=1)], []
    nursery.start_soon(agent("other", after(30, "ok"), middleware=limit), "go")
    await trio.sleep(1)

    async def charge() -> str:
        charges.append(1)
        return await agent("receipt", "ok", middleware=limit)("go")

    flow = gate() / agent("a", ToolCall("charge"), "ok", tools=[charge])
    await flow(approve_all(await paused(flow.run("go"))))
    assert charges == [1]


async def test_a_semaphore_that_a_helper_takes_does_not_hang_the_pause(autojump_clock):
    semaphore = trio.Semaphore(1)

    @contextlib.asynccontextmanager
    async def turn():
        async with semaphore:
            yield

    @stage
    async def in_turn(text):
        async with turn():
            return await gate()(text)

    with trio.fail_after(30):
        assert len((await paused(in_turn.map().run(["a", "b"]))).pending) == 1


@pytest.mark.parametrize("how", ["cancelled", "failed"])
async def test_a_function_does_not_start_if_the_run_ends_during_its_checkpoint(how):
    started = []

    async def save(snapshot):
        with trio.CancelScope(shield=True):
            await trio.testing.wait_all_tasks_blocked()
        if how == "failed":
            raise OSError("The disk is full.")
        scope.cancel()

    async def work(text):
        started.append(text)

    flow = stage(work, name="a") / stage(work, name="b")
    with trio.CancelScope() as scope, contextlib.suppress(OSError):
        await flow.run("go", on_checkpoint=save)
    assert not started
