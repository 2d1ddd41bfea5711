"""Submitted runs. Each `Store` stands for a process, since two share nothing but the database."""

import asyncio
import contextlib
import contextvars
import dataclasses
import datetime
import itertools
import json
import logging
import signal

import pytest
import trio

from tests.store.helpers import Gate, clerk, parrot, pause, put_on_trios_clock, rows, sql, texts
from trio_agents import (
    Agent,
    AgentError,
    Budget,
    BudgetExceeded,
    Completed,
    CompositionError,
    Context,
    ContinuationError,
    Failed,
    Middleware,
    Paused,
    Progress,
    RequestFinished,
    RunPaused,
    StageFinished,
    StageStarted,
    Token,
    ToolCall,
    ToolStarted,
    aio,
    stage,
    tool,
)
from trio_agents._run.start import Options
from trio_agents._stages.stage import node_of
from trio_agents.messages import ToolMessage, UserMessage
from trio_agents.middleware import Blocked, Guard
from trio_agents.store import Busy, LeaseLost, Stopped, Store, _database, _queue, _sql, _watch
from trio_agents.store._bound import binding_of
from trio_agents.store._intake import Order
from trio_agents.store._log import read_events
from trio_agents.store._nearby import nearby
from trio_agents.store._worker import Worker, submit
from trio_agents.testing import ScriptedModel

WORDS = [f"w{number} " for number in range(40)]


@pytest.fixture
def process(where, autojump_clock):
    def make(**options):
        store = Store(where, **options)
        put_on_trios_clock(store)
        return store

    return make


@contextlib.asynccontextmanager
async def serving_until_killed(store, *flows, **options):
    """After its body, nothing more of this process reaches the database."""

    def unreachable(work, atomic):
        raise _database.Setback("killed", may_pass=False)

    async with store.serve(*flows, drain=0, **options):
        yield
        store._database._use = unreachable


def talker(pace=0.1):
    """An agent that says `WORDS`, at that pace."""

    class Paced(ScriptedModel):
        async def respond(self, request, emit):
            async def slowly(piece):
                await trio.sleep(pace)
                await emit(piece)

            return await super().respond(request, slowly)

    return Agent("talker", model=Paced("".join(WORDS), repeat=True))


def steps(done, seconds=1):
    """A flow of three steps, which note their keys as they start."""

    def step(name):
        async def perform(value: int, ctx: Context) -> int:
            done.append((name, ctx.idempotency_key))
            await trio.sleep(seconds)
            return value + 1

        return stage(perform).named(name)

    return step("a") >> step("b") >> step("c")


def listener(heard, seconds=5):
    """An agent that works once for each input, and notes the user's messages in its requests."""

    @tool
    async def work() -> str:
        await trio.sleep(seconds)
        return "Worked."

    def reply(request):
        messages = request.continuation.messages
        heard[:] = [message.text for message in messages if isinstance(message, UserMessage)]
        latest = next(each for each in reversed(messages) if not isinstance(each, UserMessage))
        return "Done." if isinstance(latest, ToolMessage) else ToolCall("work", {})

    def first(request):
        messages = request.continuation.messages
        if all(isinstance(message, UserMessage) for message in messages):
            return ToolCall("work", {})
        return reply(request)

    return Agent("listener", model=ScriptedModel(first, repeat=True), tools=[work])


async def watched(bound, **which):
    async with bound.watch(**which) as events:
        return [event async for event in events]


def shown(events):
    """The text that a page would be left with."""
    text = ""
    for event in events:
        if isinstance(event, Token):
            text += event.text
        elif isinstance(event, StageFinished) and event.outcome == "cancelled":
            text = ""
    return text


async def state_of(bound):
    return (await bound.status()).state


# Submitting and serving


async def test_a_submitted_run_waits_for_a_block_and_its_result_is_read_anywhere(
    process, autojump_clock
):
    flow = parrot()
    report = process().bind(flow, "report", owner="ann")
    run_id = await report.submit("Hello")
    status = await report.status()
    assert (status.state, status.owner) == ("queued", "ann")
    assert "'parrot'" in status.reason
    assert [each.key for each in await process().find(state="queued")] == ["report"]
    async with process().serve(flow):
        result = await report.result(run_id=run_id)
    assert result.output == "Hello"
    assert texts(result.continuation) == ["Hello", "Hello"]
    assert (result.usage.requests, await state_of(report)) == (1, "idle")
    assert await process().find(state="queued") == []


async def test_a_block_takes_the_oldest_runs_first_and_no_more_than_its_limit(
    process, autojump_clock
):
    order, at_once = [], []

    @stage
    async def work(number: int, ctx: Context) -> str:
        order.append(number)
        at_once.append(len(order) - len(ended))
        await trio.sleep(1 + number / 10)
        ended.append(number)
        return ctx.owner

    ended, store = [], process()
    keys = [store.bind(work, str(9 - number), owner=number) for number in range(7)]
    for number, key in enumerate(keys):
        await key.submit(number)
        await trio.sleep(0.01)
    async with process().serve(work, limit=2):
        assert [(await key.result()).output for key in keys] == [*"0123456"]
    assert (sorted(order[:2]), order[2:], max(at_once)) == ([0, 1], [2, 3, 4, 5, 6], 2)


async def test_a_keys_runs_go_in_order_and_a_known_id_adds_nothing(process, autojump_clock):
    flow = parrot()
    chat = process().bind(flow, "chat")
    for text in "one", "two", "one", "three":
        assert await chat.submit(text, run_id=text) == text
    async with process().serve(flow), process().serve(flow):
        last = await chat.result()
        await chat.submit("again", run_id="two")
        assert (await chat.result(run_id="two")).output == "two"
    assert texts(last.continuation)[::2] == ["one", "two", "three"]
    assert await state_of(chat) == "idle"


async def test_a_caller_cannot_jump_the_queue_but_can_wait_for_it(process, autojump_clock):
    flow = parrot()
    chat = process().bind(flow, "chat")
    await chat.submit("first")
    with pytest.raises(Busy, match="submit"):
        await chat.run("second")
    async with process().serve(flow):
        assert (await chat.run()).output == "first"
    await chat.run("second")
    await trio.sleep(1)
    await chat.run("third")
    assert (await chat.result()).output == "third"
    assert [type(event) for event in await watched(chat)] == [Completed]


async def test_a_failure_is_stored_and_submitting_nothing_goes_on_from_it(
    process, autojump_clock, caplog
):
    done = []

    @stage
    async def flaky(value: int) -> int:
        if not caplog.records:
            raise KeyError("gone")
        return value

    flow = steps(done) >> flaky
    job = process().bind(flow, "job")
    async with process().serve(flow):
        run_id = await job.submit(0)
        with pytest.raises(KeyError, match="gone"):
            await job.result()
        assert await state_of(job) == "failed"
        assert caplog.records[0].levelno == logging.ERROR
        await job.submit(10)
        with pytest.raises(ContinuationError, match="restart=True"):
            await job.result()
        assert await job.submit() == run_id
        assert (await job.result()).output == 3
    assert len(done) == 3


async def test_the_blocks_options_bind_each_run(process, autojump_clock):
    paid = []
    flow = clerk(paid)
    desk = process().bind(flow, "desk")
    async with process().serve(flow, approver=lambda call: True, budget=Budget(requests=1)):
        await desk.submit("Refund me")
        with pytest.raises(BudgetExceeded):
            await desk.result()
    assert paid == [5]


async def test_what_cannot_work_is_refused_at_once(process, autojump_clock):
    store, flow = process(), parrot()
    with pytest.raises(CompositionError, match="two flows named 'parrot'"):
        store.serve(flow, parrot().timeout(5))
    with pytest.raises(CompositionError, match="owner="):
        store.serve(flow, owner="ann")
    key = store.bind(flow, "key", owner="ann")
    for unknown in key.submit, key.result:
        with pytest.raises(ContinuationError, match="Nothing is stored"):
            await unknown()
    with pytest.raises(ContinuationError, match="cannot be stored"):
        await key.submit(object())
    await key.submit("Hello")
    with pytest.raises(ContinuationError, match="No recent run with the id 'other'"):
        await key.result(run_id="other")
    stranger = store.bind(flow, "key", owner="bob")
    for act in stranger.submit, stranger.result, stranger.stop, lambda: stranger.send("Hi"):
        with pytest.raises(ContinuationError, match="another owner"):
            await act()
    assert await state_of(key) == "queued"


@pytest.mark.slow
async def test_a_queue_has_a_limit_and_old_outcomes_are_forgotten(
    process, autojump_clock, monkeypatch
):
    monkeypatch.setattr(_queue, "MAX_QUEUED", 4)
    monkeypatch.setattr(_queue, "KEPT_OUTCOMES", 2)
    flow = parrot()
    chat = process().bind(flow, "chat")
    for text in "abcd":
        await chat.submit(text, run_id=text)
    with pytest.raises(Busy, match="4 runs queued"):
        await chat.submit("e")
    async with process().serve(flow):
        await trio.sleep(150)
    assert (await chat.result(run_id="c")).output == "c"
    with pytest.raises(ContinuationError, match="No recent run"):
        await chat.result(run_id="b")


# Deploys and deaths


@pytest.mark.parametrize("leave", ["return", "raise", "cancel"])
async def test_a_deploy_repeats_nothing_however_the_block_is_left(process, autojump_clock, leave):
    done = []
    flow = steps(done)
    job = process().bind(flow, "job")
    await job.submit(0)
    with contextlib.suppress(KeyError), trio.CancelScope() as scope:
        async with process().serve(flow):
            await trio.sleep(1.5)
            if leave == "raise":
                raise KeyError
            if leave == "cancel":
                scope.cancel()
                await trio.sleep_forever()
    assert ([name for name, _ in done], await state_of(job)) == (["a", "b"], "queued")
    assert await process().keys("paused") == []
    left = trio.current_time()
    async with process().serve(flow):
        assert (await job.result()).output == 3
    assert [name for name, _ in done] == ["a", "b", "c"]
    assert trio.current_time() - left < 2


@pytest.mark.slow
async def test_a_step_that_outlasts_the_drain_is_cancelled_and_runs_again_with_its_key(
    process, autojump_clock
):
    done = []
    flow = steps(done, seconds=10)
    job = process().bind(flow, "job")
    await job.submit(0)
    for _ in range(5):  # which are not deaths
        async with process().serve(flow, drain=2):
            await trio.sleep(1)
            left = trio.current_time()
        assert trio.current_time() - left == pytest.approx(2)
    async with process().serve(flow):
        assert (await job.result()).output == 3
    assert (len(done), len(set(done))) == (8, 3)


async def test_a_changed_flow_gets_new_runs_and_its_former_version_the_unfinished(
    process, autojump_clock
):
    done = []
    old = steps(done)
    new = stage(lambda value: value + 100).named("first") >> steps(done)
    begun, fresh = process().bind(old, "begun"), process().bind(old, "fresh")
    await begun.submit(0)
    async with process().serve(old):
        await trio.sleep(0.5)
    await fresh.submit(0)
    async with process().serve(new):
        assert (await fresh.result()).output == 103
        assert "earlier=" in (await begun.status()).reason
    await fresh.submit(0)
    async with process().serve(new, earlier=[old]):
        assert ((await begun.result()).output, (await fresh.result()).output) == (3, 103)


async def test_a_submitted_message_first_carries_out_what_was_approved_for_a_former_version(
    process, autojump_clock
):
    paid = []
    old, new = clerk(paid).named("desk"), parrot().timeout(60).named("desk")
    before, desk = process().bind(old, "desk"), process().bind(new, "desk")
    await before.approve((await pause(before)).id)
    async with process().serve(new, earlier=[old]):
        await desk.submit("Hello")
        assert ((await desk.result()).output, len(paid)) == ("Hello", 1)


async def test_after_a_kill_only_what_was_in_flight_runs_again(process, autojump_clock):
    done = []
    flow = steps(done)
    job = process().bind(flow, "job")
    await job.submit(0)
    async with serving_until_killed(process(lease=5), flow):
        await trio.sleep(1.5)
    async with process().serve(flow):
        assert (await job.result()).output == 3
    assert [name for name, _ in done] == ["a", "b", "b", "c"]
    assert done[1] == done[2]


@pytest.mark.parametrize(("lifetime", "kills"), [(0.5, 3), (1.5, 2)])
async def test_three_deaths_with_no_step_between_fail_a_run(
    process, autojump_clock, lifetime, kills
):
    done = []
    flow = steps(done) >> steps(done).named("more")
    job = process().bind(flow, "job")
    await job.submit(0)
    for _ in range(3):
        async with serving_until_killed(process(lease=5), flow):
            await trio.sleep(lifetime)
        await trio.sleep(6)
    async with process().serve(flow):
        if kills == 3:
            with pytest.raises(AgentError, match="3 processes in a row died"):
                await job.result()
            assert (await state_of(job), len(done)) == ("failed", 3)
            await job.submit()
        assert (await job.result()).output == 6


async def test_a_run_that_kills_processes_takes_no_other_with_it(process, autojump_clock):
    @stage
    async def long(value: int) -> int:
        await trio.sleep(10)
        return value

    jobs = [process().bind(long, key) for key in "abc"]
    for job in jobs:
        await job.submit(1)
        await trio.sleep(0.01)
    for _ in range(3):
        async with serving_until_killed(process(lease=5), long):
            await trio.sleep(2)
        await trio.sleep(6)
    async with process().serve(long):
        await trio.sleep(30)
    assert [await state_of(job) for job in jobs] == ["failed", "idle", "idle"]


# Watching


@pytest.mark.parametrize("is_here", [True, False])
async def test_a_watcher_that_joins_at_any_moment_gets_the_same_text_once(
    process, autojump_clock, is_here
):
    flow, server = talker(), process()
    talk = (server if is_here else process()).bind(flow, "talk")
    seen = []

    async def join(delay):
        await trio.sleep(delay)
        seen.append(await watched(talk))

    await talk.submit("Speak")
    async with server.serve(flow), trio.open_nursery() as nursery:
        for delay in 0, 0.05, 0.7, 2.01, 3.9, 4.2, 100:
            nursery.start_soon(join, delay)
    assert [shown(events) for events in seen] == ["".join(WORDS)] * 7
    kinds = {tuple(type(e) for e in events if not isinstance(e, Token)) for events in seen}
    assert [(each[0], each[-1]) for each in kinds] == [(StageStarted, Completed)]


@pytest.mark.parametrize(("is_here", "latest"), [(True, 0), (False, 0.25)])
async def test_tokens_reach_a_watcher_as_they_come(process, autojump_clock, is_here, latest):
    flow, server = talker(pace=0.3), process()
    talk = (server if is_here else process()).bind(flow, "talk")
    await talk.submit("Speak")
    began = trio.current_time()
    async with server.serve(flow), talk.watch() as events:
        times = [trio.current_time() async for event in events if isinstance(event, Token)]
    delays = [time - began - 0.3 * number for number, time in enumerate(times, 1)]
    assert len(delays) >= 40
    assert max(delays[1:]) <= latest + 1e-6


@pytest.mark.slow
async def test_a_stalled_watcher_holds_up_nothing_and_the_run_keeps_few_events(
    process, autojump_clock
):
    kept = []

    @stage
    async def chatter(count: int, ctx: Context) -> None:
        for number in range(count):
            await ctx.emit(number)
        [log] = nearby(server._database).logs.values()
        kept.append(sum(map(len, log.rows.values())))

    server = process()
    job = server.bind(chatter, "job")
    await job.submit(6000)
    async with server.serve(chatter), job.watch() as events:
        await anext(events)
        await job.result()
        values = [event.value async for event in events if isinstance(event, Progress)]
    assert values == list(range(6000))
    assert kept[0] < 3500


@dataclasses.dataclass
class Receipt:
    cents: int
    day: datetime.date


async def test_events_read_back_as_they_were(process, autojump_clock):
    receipt = Receipt(5, datetime.date(2026, 1, 2))

    @tool(needs_approval=True)
    async def refund(cents: int, ctx: Context) -> Receipt:
        await ctx.emit({"$": (1, 2)})
        return receipt

    @stage
    async def fail(text: str) -> Receipt:
        raise ValueError(text)

    def make():
        model = ScriptedModel(ToolCall("refund", {"cents": 5}, id="call"), "Paid.")
        return Agent("clerk", model=model, tools=[refund]) >> fail.catch(
            ValueError, lambda *_: receipt
        )

    async with make().session("Refund me", approver=lambda call: True) as session:
        direct = [event async for event in session]
    flow = make()
    job = process().bind(flow, "job")
    await job.submit("Refund me")
    async with process().serve(flow, approver=lambda call: True):
        await job.result()
    stored = await watched(job)

    def comparable(event):
        if isinstance(event, StageStarted):
            return event.path, event.is_inner
        if isinstance(event, StageFinished):
            return event.path, event.outcome, event.output, event.usage, repr(event.error)
        return event

    for ours, theirs in zip(stored, direct, strict=True):
        assert comparable(ours) == comparable(theirs), (ours, theirs)
    assert stored[-1].output == receipt
    assert not any(event.input for event in stored if isinstance(event, StageStarted))


@pytest.mark.slow
async def test_after_a_kill_a_watcher_learns_that_the_text_in_flight_was_dropped(
    process, autojump_clock
):
    flow = talker()
    talk = process().bind(flow, "talk")
    await talk.submit("Speak")
    seen = []

    async def follow():
        seen.extend(await watched(talk))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(follow)
        async with serving_until_killed(process(lease=5), flow):
            await trio.sleep(2)
        async with process().serve(flow):
            await talk.result()
    assert len("".join(e.text for e in seen if isinstance(e, Token))) > len("".join(WORDS))
    assert shown(seen) == shown(await watched(talk)) == "".join(WORDS)


@pytest.mark.slow
async def test_the_log_lasts_through_a_pause_and_goes_two_minutes_after_the_end(
    process, autojump_clock, where
):
    flow = clerk([])
    desk = process().bind(flow, "desk")
    async with process().serve(flow):
        await desk.submit("Refund me")
        await trio.sleep(200)
        *before, last = await watched(desk)
        assert isinstance(last, Paused)
        await desk.approve(last.snapshot.pending[0].id)
        whole = await watched(desk)
        assert whole[: len(before)] == before
        assert [type(e) for e in whole if isinstance(e, ToolStarted | Paused)] == [ToolStarted]
        await trio.sleep(115)
        assert await watched(desk) == whole
        await trio.sleep(20)
        assert await watched(desk) == whole[-1:]
    assert not [name for name in rows(where) if name.startswith("@")]


# Messages and decisions


@pytest.mark.parametrize("kill_after", [None, 0, 1])
async def test_messages_and_a_second_input_are_taken_once_and_in_order(
    process, autojump_clock, kill_after
):
    heard = []
    flow = listener(heard)
    chat = process().bind(flow, "chat")
    await chat.submit("one")
    await chat.send("two")
    server = process(lease=2)
    async with server.serve(flow) if kill_after is None else serving_until_killed(server, flow):
        await trio.sleep(1)
        await chat.send("three")
        await chat.send("four")
        await chat.submit("five")
        await trio.sleep(1 if kill_after is None else kill_after)
    async with process().serve(flow):
        await chat.result()
    assert heard == ["one", "two", "three", "four", "five"]
    with pytest.raises(trio.ClosedResourceError, match="as an input"):
        await chat.send("six")


async def test_a_message_can_interrupt_a_callers_own_run(process, autojump_clock):
    heard = []
    flow = listener(heard, seconds=1000)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(process().bind(flow, "chat").run, "Go")
        await trio.sleep(1)
        await process().bind(flow, "chat").send("Enough", interrupt=True)
    assert heard == ["Go", "Enough"]
    assert trio.current_time() < 5


async def test_a_message_that_no_run_heard_goes_before_the_next_input(process, autojump_clock):
    flow = clerk([])
    desk = process().bind(flow, "desk")
    async with process().serve(flow):
        paused = await desk.submit("Refund me")
        with pytest.raises(RunPaused):
            await desk.result()
        await desk.send("Never mind")
        await desk.submit("Hello")
        assert texts((await desk.result()).continuation)[-3:] == ["Never mind", "Hello", "Hello"]
        with pytest.raises(Stopped, match="another has taken its place"):
            await desk.result(run_id=paused)


@pytest.mark.parametrize("is_killed", [False, True])
async def test_a_decision_is_never_busy_and_sets_the_run_going(process, autojump_clock, is_killed):
    paid = []

    @tool(needs_approval=True)
    async def refund(cents: int) -> str:
        await trio.sleep(2)
        paid.append(cents)
        return "Paid."

    def reply(request):
        if isinstance(request.continuation.messages[-1], ToolMessage):
            return "Done."
        return [ToolCall("refund", {"cents": cents}) for cents in (1, 2, 3)]

    flow = Agent("clerk", model=ScriptedModel(reply, repeat=True), tools=[refund])
    desk, server = process().bind(flow, "desk"), process(lease=2)
    async with serving_until_killed(server, flow) if is_killed else server.serve(flow):
        await desk.submit("Refund me")
        with pytest.raises(RunPaused):
            await desk.result()
        first, second, third = await desk.pending()
        await desk.approve(first.id)
        await trio.sleep(1)
        assert await state_of(desk) == "running"
        await desk.approve(second.id)
        await desk.deny(third.id)
        assert await desk.pending() == ()
        with pytest.raises(ContinuationError, match="already denied"):
            await desk.approve(third.id)
        await trio.sleep(0 if is_killed else 10)
        assert await state_of(desk) == ("running" if is_killed else "idle")
    async with process().serve(flow):
        assert (await desk.result()).output == "Done."
    assert sorted(paid) == [1, 2]


async def test_a_callers_own_run_may_finish_a_submitted_one(process, autojump_clock):
    @stage
    async def ask(question: str, ctx: Context) -> str:
        return await ctx.ask(question)

    job = process().bind(ask, "job")
    async with process().serve(ask):
        run_id = await job.submit("Who?")
        with pytest.raises(RunPaused):
            await job.result()
    await job.stop()
    with pytest.raises(RunPaused):
        await job.run()
    await job.answer((await job.pending())[0].id, "Ann")
    assert (await job.run()).output == (await job.result(run_id=run_id)).output == "Ann"


async def strip(text):
    return text.strip()


@pytest.mark.parametrize("wrap", [stage, lambda desk: stage(strip) >> desk])
async def test_an_input_that_is_blocked_leaves_the_paused_run_and_is_not_kept(
    process, autojump_clock, where, wrap
):
    def refuse(text):
        if "secret" in text:
            raise Blocked("No.")
        return text.replace("hunter2", "***")

    paid = []
    flow = wrap(clerk(paid))
    desk = process().bind(flow, "desk")
    async with process().serve(flow, middleware=[Guard(input=refuse)]):
        first = await desk.submit("Refund me, hunter2" if wrap is stage else "Refund me")
        await desk.submit("A secret")
        with pytest.raises(Blocked):
            await desk.result()
        assert not any(b"hunter2" in data for data in rows(where).values())
        await desk.approve((await desk.pending())[0].id)
        assert (await desk.result(run_id=first)).output == "Paid 5."
    assert sql(where, "SELECT 1 FROM trio_agents_runs WHERE input IS NOT NULL") == []
    kept = [name for name, data in rows(where).items() if b"secret" in data]
    # What a function gave is an event, which the run's log has for a while.
    assert [name for name in kept if wrap is stage or not name.startswith("@")] == []


# Stopping


def slow_to_end(log):
    @stage
    async def work(value: int) -> int:
        log.append("began")
        try:
            await trio.sleep(50)
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(3)
            log.append("ended")
        return value

    return work


@pytest.mark.slow
async def test_stop_returns_when_the_work_has_ended_and_nothing_resumes_it(process, autojump_clock):
    log = []
    flow = slow_to_end(log)
    job = process().bind(flow, "job")
    async with process().serve(flow):
        run_id, queued = await job.submit(1), await job.submit(2)
        await trio.sleep(1)
        asked = trio.current_time()
        await job.stop()
        assert log == ["began", "ended"]
        assert trio.current_time() - asked < 3.6
        await trio.sleep(40)
        assert (log, await state_of(job)) == (["began", "ended"], "stopped")
        assert await process().keys("unfinished") == []
        assert [each.key for each in await process().find(state="stopped")] == ["job"]
        for each in run_id, queued:
            with pytest.raises(Stopped):
                await job.result(run_id=each)
        last = (await watched(job, run_id=run_id))[-1]
        assert (type(last), type(last.error)) == (Failed, Stopped)
        assert await job.submit() == run_id
        assert (await job.result()).output == 1


async def test_stop_ends_a_callers_own_run_and_keeps_what_was_said(process, autojump_clock):
    flow = talker()
    talk = process().bind(flow, "talk")

    async def run():
        with pytest.raises(Stopped) as caught:
            await process().bind(flow, "talk").run("Speak")
        assert caught.value.usage.requests == 1

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run)
        await trio.sleep(1)
        await talk.stop()
        assert await state_of(talk) == "stopped"
    said = texts(await talk.continuation())[1]
    assert said.startswith("w0 w1 ")
    assert "w39" not in said
    with pytest.raises(Stopped):
        await talk.result()


async def test_stopping_one_run_spares_the_others(process, autojump_clock):
    gate = Gate()
    job = process().bind(gate.stage, "job")
    async with process().serve(gate.stage):
        first, second, third = [await job.submit(number) for number in range(3)]
        await gate.reached.wait()
        await job.stop(run_id=second)
        assert await state_of(job) == "running"
        await job.stop(run_id=first)
        await trio.sleep(1)
        await job.stop(run_id=first)
        gate.opened.set()
        assert (await job.result(run_id=third)).output == 2


async def test_stopping_a_dead_holder_waits_for_its_lease_even_if_the_caller_leaves(
    process, autojump_clock
):
    log = []
    flow = slow_to_end(log)
    job = process().bind(flow, "job")
    await job.submit(1)
    async with serving_until_killed(process(lease=20), flow):
        await trio.sleep(1)
    with trio.move_on_after(1):
        await job.stop()
    async with process().serve(flow):
        await job.stop()
        assert 20 <= trio.current_time() < 22
        await trio.sleep(10)
    assert (log.count("began"), await state_of(job)) == (1, "stopped")


async def test_a_holder_that_was_only_stalled_does_nothing_after_a_stop(
    process, autojump_clock, where
):
    done = []

    @stage
    async def stall(value: int) -> int:
        sql(where, "UPDATE trio_agents_keys SET expires = 0")
        await process().bind(flow, "job").stop()
        return value

    flow = stall >> steps(done)
    await trio.sleep(1)
    with pytest.raises((LeaseLost, Stopped)):
        await process().bind(flow, "job").run(0)
    assert done == []


async def test_a_stop_during_a_deploy_is_not_undone_by_it(process, autojump_clock):
    done = []
    flow = steps(done, seconds=0.3)
    job = process().bind(flow, "job")
    await job.submit(0)
    async with trio.open_nursery() as nursery, process().serve(flow):
        await trio.sleep(0.1)
        nursery.start_soon(job.stop)
    async with process().serve(flow):
        await trio.sleep(5)
    assert (len(done), await state_of(job)) == (1, "stopped")


async def test_a_call_that_was_approved_and_then_stopped_never_starts(process, autojump_clock):
    paid = []
    flow = clerk(paid)
    desk = process().bind(flow, "desk")
    async with process().serve(flow):
        await desk.submit("Refund me")
        with pytest.raises(RunPaused):
            await desk.result()
    [call] = await desk.pending()
    await desk.approve(call.id)
    await desk.stop()
    with pytest.raises(ContinuationError, match="no paused run"):
        await desk.deny(call.id)
    async with process().serve(flow):
        await desk.submit("Hello")
        assert (await desk.result()).output == "Hello"
    assert paid == []


async def test_erasing_an_owner_stops_their_runs_first(process, autojump_clock, where):
    log = []
    flow = slow_to_end(log)
    store = process()
    async with process().serve(flow):
        await store.bind(flow, "job", owner="ann").submit(1)
        await store.bind(parrot(), "waiting", owner="ann").submit("Hello")
        await trio.sleep(1)
        assert await store.erase(older_than=datetime.timedelta(0)) == 0
        assert await store.erase(owner="ann") == 2
        assert log == ["began", "ended"]
    assert rows(where) == {}
    assert sql(where, "SELECT 1 FROM trio_agents_runs") == []


async def test_erasing_an_owner_starts_none_of_their_runs_in_the_room_that_it_makes(
    process, autojump_clock
):
    log = []
    flow, store = slow_to_end(log), process()
    async with store.serve(flow, limit=2):
        for key in "abcd":
            await store.bind(flow, key, owner="ann").submit(1)
            await trio.sleep(1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(store.bind(flow, "b").stop)
            await trio.sleep(2)
            assert await store.erase(owner="ann") == 4
        assert log == ["began", "began", "ended", "ended"]


async def test_stopping_a_run_that_has_yet_to_commit_spares_the_paused_one(process, autojump_clock):
    flow = clerk([])
    desk = process().bind(flow, "desk")
    async with process().serve(flow):
        await desk.submit("Refund me")
        with pytest.raises(RunPaused):
            await desk.result()
    second, server = await desk.submit("Hello"), process()

    worker = Worker(server._database, [node_of(flow)], [], Options(), limit=1, drain=0)
    worker.start = lambda claims: None  # it dies once it has the key
    async with worker.open(takes_work=False):
        await worker.claim()
    await desk.stop(run_id=second)
    assert (await state_of(desk), len(await desk.pending())) == ("paused", 1)


async def test_a_run_that_has_failed_can_be_stopped_so_that_nothing_resumes_it(
    process, autojump_clock
):
    flow = stage(lambda value: 1 / value).named("divide")
    job = process().bind(flow, "job")
    async with process().serve(flow):
        await job.submit(0)
        await trio.sleep(1)
    await job.submit()
    await job.stop()
    assert (await state_of(job), await process().keys("unfinished")) == ("stopped", [])


# Races, crashes and crowds


@pytest.mark.parametrize("is_killed", [True, False])
async def test_a_reply_that_middleware_still_has_is_not_finished_in_the_log(
    process, autojump_clock, is_killed
):
    class Slow(Middleware):
        async def request(self, ctx, request, proceed):
            reply = await proceed(request)
            await trio.sleep(5)
            return reply

    flow, server = talker(pace=0).replace(middleware=[Slow()]), process(lease=5)
    talk = process().bind(flow, "talk")
    await talk.submit("Speak")
    async with serving_until_killed(server, flow) if is_killed else server.serve(flow, drain=0):
        await trio.sleep(4)
    async with process().serve(flow):
        events = await watched(talk)
    assert [type(event) for event in events].count(RequestFinished) == 1


async def test_a_run_that_exits_its_process_counts_as_killing_it(process, autojump_clock):
    @stage
    async def leave(value: int) -> int:
        raise SystemExit

    job = process().bind(leave, "job")
    await job.submit(1)
    for _ in range(3):
        with pytest.raises(SystemExit):
            async with process().serve(leave):
                await trio.sleep(1)
    async with process().serve(leave):
        with pytest.raises(AgentError, match="3 processes in a row"):
            await job.result()


async def test_a_first_run_whose_input_is_damaged_leaves_its_key_failed(
    process, autojump_clock, where
):
    flow = parrot()
    chat = process().bind(flow, "chat")
    await chat.submit("Hello")
    sql(where, "UPDATE trio_agents_runs SET input = :input", input=b"{}")
    async with process().serve(flow):
        with pytest.raises(ContinuationError):
            await chat.result()
    assert [each.state for each in await process().find(state="failed")] == ["failed"]


async def test_a_last_commit_that_is_repeated_does_not_undo_a_submit(process, autojump_clock):
    tries = []

    @stage
    async def flaky(value: int) -> int:
        tries.append(value)
        return 1 // (len(tries) - 1)

    job, server = process().bind(flaky, "job"), process()
    submit = server._database.submit

    async def repeat(perform, commit, *rest):
        if hasattr(commit, "summary") and commit.summary.end and len(tries) == 1:
            await submit(perform, commit, *rest)
            await job.submit()
        return await submit(perform, commit, *rest)

    server._database.submit = repeat
    async with server.serve(flaky):
        await job.submit(1)
        await trio.sleep(2)
    assert (await job.result()).output == 1


async def test_a_watcher_of_an_erased_key_never_reads_its_next_owners_run(process, autojump_clock):
    flow, store = parrot(), process()
    await store.bind(flow, "chat", owner="ann").submit("Hello")
    async with process().bind(flow, "chat", owner="ann").watch() as events:
        await store.erase(owner="ann")
        await trio.sleep(1)
        async with store.serve(flow):
            await store.bind(flow, "chat", owner="bob").submit("My secret")
            await trio.sleep(1)
        [last] = [event async for event in events]
    assert (type(last), type(last.error)) == (Failed, ContinuationError)


async def test_result_waits_while_a_caller_runs_what_was_submitted(process, autojump_clock):
    done = []
    flow = steps(done)
    job = process().bind(flow, "job")
    async with process().serve(flow):
        await job.submit(0)
        await trio.sleep(0.5)
        await job.stop()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(process().bind(flow, "job").run)
        await trio.sleep(0.5)
        assert (await job.result()).output == 3


async def test_a_message_to_a_first_run_that_is_refused_can_be_erased(
    process, autojump_clock, where
):
    class Doubt(Middleware):
        async def stage(self, ctx, input, proceed):
            await trio.sleep(0.01)
            raise CompositionError("No.")

    async def send():
        await trio.sleep(0.005)
        await process().bind(flow, "chat").send("First")

    flow = parrot()
    chat = process().bind(flow, "chat")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        with pytest.raises(CompositionError):
            await chat.run("Lost", middleware=[Doubt()], owner="ann")
    assert await process().find() == []
    await process().erase(owner="ann")
    assert rows(where) == {}


async def test_a_session_whose_input_was_blocked_refuses_a_message(process, autojump_clock):
    def refuse(text):
        raise Blocked("No.")

    chat = process().bind(parrot(), "chat")
    with pytest.raises(Blocked):
        async with chat.session("Rude", middleware=[Guard(input=refuse)]) as session:
            await trio.sleep(1)
            with pytest.raises(trio.ClosedResourceError):
                session.send("Sorry")


async def test_a_message_is_saved_in_its_own_runs_context(process, autojump_clock):
    user, seen, store = contextvars.ContextVar("user"), set(), process()

    async def chat(name):
        user.set(name)
        options = {"on_checkpoint": lambda snapshot: seen.add((name, user.get()))}
        async with store.bind(listener([]), name).session("Go", **options) as session:
            await session.result()

    async with trio.open_nursery() as nursery:
        for name in "ann", "bob":
            nursery.start_soon(chat, name)
            await trio.sleep(1)
        await store.bind(listener([]), "bob").send("More")
    assert seen == {("ann", "ann"), ("bob", "bob")}


def counting(store):
    """A list that gets an item for each of its transactions."""
    use, used = store._database._use, []
    store._database._use = lambda *given: used.append(1) or use(*given)
    return used


@pytest.mark.slow
async def test_waiters_share_one_poll_however_many_they_are(process, autojump_clock, monkeypatch):
    monkeypatch.setattr(_sql, "_IDS_AT_ONCE", 7)
    gate, store, outputs = Gate(), process(), []
    reads, tail = [], _watch._tail
    monkeypatch.setattr(_watch, "_tail", lambda *given: reads.extend(given[-1]) or tail(*given))

    async def wait_for(number):
        job = store.bind(gate.stage, str(number))
        await job.submit(number)
        outputs.append((await job.result()).output)

    async with process().serve(gate.stage), trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(wait_for, number)
        await trio.sleep(2)
        reads.clear()
        await trio.sleep(15)
        assert reads == []
        gate.opened.set()
    assert sorted(outputs) == list(range(20))


async def test_a_long_queue_goes_on_past_the_runs_that_are_stopped(process, autojump_clock):
    flow = parrot()
    chat = process().bind(flow, "chat")
    for text in "abcdef":
        await chat.submit(text, run_id=text)
    for text in "ab":
        await chat.stop(run_id=text)
    async with process().serve(flow):
        with trio.fail_after(10):
            assert texts((await chat.result(run_id="f")).continuation)[::2] == [*"cdef"]


async def test_a_virtual_day_takes_a_users_test_few_transactions(where, autojump_clock):
    @stage
    async def nap(seconds: int) -> None:
        await trio.sleep(seconds)

    store = Store(where)
    used = counting(store)
    await store.bind(nap, "own").run(86_400)
    async with store.serve(nap):
        await store.bind(nap, "served").submit(86_400)
        await store.bind(nap, "served").result()
    assert len(used) < 2000


def test_from_asyncio_a_cancelled_block_drains_and_leaves_no_connection(where):
    async def main():
        began, ended = asyncio.Event(), []

        @tool
        @aio.wrap
        async def work() -> str:
            began.set()
            try:
                await asyncio.sleep(0 if ended else 1000)
            finally:
                ended.append(True)
            return "Worked."

        flow = Agent("a", model=ScriptedModel(ToolCall("work", {}), "Done."), tools=[work])
        job = store.bind(flow, "job")

        async def serve():
            async with aio.enter(store.serve(flow, drain=0.01)):
                await asyncio.Event().wait()

        async def watch():
            async with aio.enter(job.watch()) as events:
                return [event async for event in events]

        await aio.call(job.submit, "Go")
        tasks = [asyncio.create_task(serve()), asyncio.create_task(watch())]
        await began.wait()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert ([task.cancelled() for task in tasks], ended) == ([True, True], [True])
        assert (store._database._users, store._database._kept) == (set(), None)
        assert (await aio.call(job.status)).state == "queued"
        async with aio.enter(store.serve(flow)):
            assert (await watch())[-1].output == "Done."

    store = Store(where)
    asyncio.run(main())


async def test_no_lost_answer_changes_what_a_submitted_run_does(process, autojump_clock):
    def forgetful():
        store = process(lease=1000)
        use = store._database._use

        def use_and_lose_the_answer(work, atomic):
            answer = use(work, atomic)
            if next(loses):
                raise _database.Setback("the connection was cut")
            return answer

        store._database._use = use_and_lose_the_answer
        return store

    paid, loses = [], itertools.cycle([True, False])
    flow = clerk(paid)
    desk = forgetful().bind(flow, "desk")
    await desk.submit("Refund me")
    async with forgetful().serve(flow):
        with pytest.raises(RunPaused):
            await desk.result()
    for text in "one", "two":
        loses = itertools.cycle([True, False])
        await desk.send(text)
    loses = itertools.cycle([True, False])
    await desk.approve((await process().bind(flow, "desk").pending())[0].id)
    loses = itertools.cycle([False, False, True])  # so each block's first claim
    async with forgetful().serve(flow, approver=lambda call: False):
        await desk.result()
    said = [each.text for each in await desk.transcript() if isinstance(each, UserMessage)]
    assert (said, paid) == (["Refund me", "one", "two"], [5])
    assert trio.current_time() < 100


async def test_a_block_outlasts_its_database_and_blames_no_run(process, autojump_clock, caplog):
    def away(work, atomic):
        raise _database.Setback("it is away")

    done, server = [], process(lease=100)
    flow, use = steps(done), server._database._use
    job = process().bind(flow, "job")
    await job.submit(0)
    async with server.serve(flow):
        await trio.sleep(1.5)
        server._database._use = away
        await trio.sleep(31)
        server._database._use = use
        assert (await job.result()).output == 3
    assert [name for name, _ in done] == ["a", "b", "b", "c"]
    assert "goes on trying" in caplog.text


@pytest.mark.parametrize("delay", [0.5, 0.9, 1, 1.1])
async def test_a_message_sent_as_the_run_ends_is_said_once_and_in_order(
    process, autojump_clock, delay
):
    flow = listener([], seconds=1)
    chat = process().bind(flow, "chat")
    await chat.submit("one")
    async with process().serve(flow):
        await trio.sleep(delay)
        is_sent = False
        with contextlib.suppress(trio.ClosedResourceError):
            await chat.send("two")
            is_sent = True
        await chat.submit("three")
        await chat.result()
    said = [each.text for each in await chat.transcript() if isinstance(each, UserMessage)]
    assert said == (["one", "two", "three"] if is_sent else ["one", "three"])


@pytest.mark.parametrize("is_stopped", [False, True])
async def test_a_message_outlasts_a_run_that_is_held_back(process, autojump_clock, is_stopped):
    @tool(needs_approval=True)
    async def refund() -> None:
        await chat.send("Meanwhile")
        await trio.sleep(1)
        if is_stopped:
            await chat.stop()

    model = ScriptedModel(ToolCall("refund", {}), "Done.", "Done.")
    chat = process().bind(Agent("clerk", model=model, tools=[refund]), "chat")
    await chat.approve((await pause(chat)).id)
    with contextlib.suppress(Stopped):
        await chat.run("Next")
    if is_stopped:
        await chat.run("Last")
    said = [each.text for each in await chat.transcript() if isinstance(each, UserMessage)]
    assert said[1:] == (["Meanwhile", "Last"] if is_stopped else ["Next", "Meanwhile"])


async def test_a_decision_does_not_succeed_on_a_run_that_is_being_replaced(process, autojump_clock):
    class Slow(Middleware):
        async def stage(self, ctx, input, proceed):
            await trio.sleep(1 if input == "Hello" else 0)
            return await proceed(input)

    flow = clerk([])
    desk = process().bind(flow, "desk")
    async with process().serve(flow, middleware=[Slow()]):
        await desk.submit("Refund me")
        with pytest.raises(RunPaused):
            await desk.result()
        [call] = await desk.pending()
        await desk.submit("Hello")
        await trio.sleep(0.5)
        with pytest.raises(ContinuationError, match="is pending"):
            await desk.approve(call.id)


async def test_a_run_that_is_claimed_as_its_block_opens_or_closes_goes_back_in_the_queue(
    process, autojump_clock
):
    store, flow = process(), steps([])
    job = store.bind(flow, "job")
    worker = Worker(store._database, [node_of(flow)], [], Options(), limit=1, drain=0)
    await submit(binding_of(store.bind(flow, "early")), Order(0, Options()), worker)
    transact = store._database.transact

    async def slowly(work, **how):
        await trio.sleep(1)
        return await transact(work, **how)

    async with trio.open_nursery() as nursery, worker.open(takes_work=False):
        store._database.transact = slowly
        nursery.start_soon(submit, binding_of(job), Order(0, Options()), worker)
        await trio.sleep(0.5)
    assert len(await process().find(state="queued")) == 2


async def test_ctrl_c_drains_the_block(process, autojump_clock):
    done = []
    flow = steps(done)
    job = process().bind(flow, "job")
    await job.submit(0)
    with pytest.raises(KeyboardInterrupt):
        async with process().serve(flow):
            await trio.sleep(1.5)
            signal.raise_signal(signal.SIGINT)
            await trio.sleep(5)
    async with process().serve(flow):
        await job.result()
    assert [name for name, _ in done] == ["a", "b", "c"]


async def test_a_watcher_of_a_silent_run_is_still_known_to_be_there(process, autojump_clock):
    @stage
    async def late(value: int, ctx: Context) -> None:
        for seconds in 1, 7.1:
            await trio.sleep(seconds)
            await ctx.emit(trio.current_time())
        await trio.sleep(5)

    job = process().bind(late, "job")
    await job.submit(0)
    async with process().serve(late), job.watch() as events:
        delays = [trio.current_time() - e.value async for e in events if isinstance(e, Progress)]
    assert max(delays) <= 0.25


@pytest.mark.parametrize("data", [b"{}", b"{", b"\xff"])
async def test_a_damaged_message_fails_only_its_own_key(data, process, autojump_clock, where):
    flow = listener([])
    first, second = process().bind(flow, "first"), process().bind(flow, "second")
    async with process().serve(flow):
        for chat in first, second:
            await chat.submit("Go")
            await trio.sleep(1)
        await second.send("More")
        sql(where, "UPDATE trio_agents_rows SET data = :data WHERE name LIKE 'letter/%'", data=data)
        assert (await first.result()).output == "Done."
        with pytest.raises(ContinuationError, match="letter"):
            await second.result()


@pytest.mark.parametrize(
    "entry",
    [
        ["Token", None, ["a"], 0, ["Hi"]],
        ["Token", "a", ["a"], 0, [1]],
        ["Completed", "a", ["a"], 0, {"output": "Hi", "usage": {"requests": "many"}}],
    ],
)
def test_a_damaged_log_is_said_to_be_so(entry):
    with pytest.raises(ContinuationError, match="damaged"):
        read_events(json.dumps([entry]).encode(), node_of(parrot()).classes)


async def test_a_message_outlasts_a_pause_that_a_cancellation_overtakes(process, autojump_clock):
    class Overtake(Middleware):
        async def stage(self, ctx, input, proceed):
            try:
                return await proceed(input)
            finally:
                session.send("Meanwhile")
                scope.cancel()

    desk = process().bind(clerk([]), "desk")
    with trio.CancelScope() as scope:
        async with desk.session("Refund me", middleware=[Overtake()]) as session:
            await session.result()
    assert "Meanwhile" in texts(await desk.continuation())
    await desk.approve((await desk.pending())[0].id)
    with contextlib.suppress(RunPaused):
        await desk.run()
    assert "Meanwhile" in texts(await desk.continuation())


async def test_flows_that_only_end_alike_do_not_take_each_others_runs(process, autojump_clock):
    load, upper, lower, publish = [
        stage(function).named(name)
        for name, function in [
            ("load", lambda text: text),
            ("upper", lambda text: text.upper()),
            ("lower", lambda text: text.lower()),
            ("publish", lambda text: text + "!"),
        ]
    ]
    ours, theirs = load >> upper >> publish, load >> lower >> publish
    job, other = process().bind(ours, "job"), process().bind(theirs, "other")
    await job.submit("Hi")
    await other.submit("Hi")
    async with process().serve(theirs, limit=1):
        assert (await other.result()).output == "hi!"
        assert "stages" in (await job.status()).reason
    async with process().serve((load >> upper >> load >> publish).timeout(5)):
        assert (await job.result()).output == "HI!"
    await job.submit("Ho")
    async with process().serve(theirs, earlier=[ours]):
        assert (await job.result()).output == "ho!"


async def test_whoever_waits_is_told_of_a_decision_that_proves_invalid(process, autojump_clock):
    paid = []
    flow = clerk(paid)
    desk = process().bind(flow, "desk")
    async with process().serve(flow):
        await desk.submit("Refund me")
        with pytest.raises(RunPaused):
            await desk.result()
        [call] = await desk.pending()
        await desk.approve(call.id, {"cents": "many"})
        with pytest.raises(ContinuationError, match="cents"):
            await desk.result()
        await desk.approve(call.id)
        assert (await desk.result()).output == "Paid 5."


async def test_a_quota_that_is_used_up_ends_a_block_of_items(process, autojump_clock):
    store, given = process(), []
    quota = store.quota(Budget(requests=2), per="day")
    with pytest.raises(BudgetExceeded, match="quota"):
        async with store.each(
            parrot(), [*"abcdef"], key=str, limit=1, owner="ann", middleware=[quota]
        ) as items:
            async for item in items:
                given.append(item.output)
    assert given == ["a", "b"]


async def test_a_key_that_is_left_to_others_holds_up_no_later_run(process, autojump_clock):
    flow, store = parrot(), process()
    left, later = store.bind(flow, "left"), store.bind(flow, "later")
    for chat in left, later:
        await chat.submit("Hello")
        await trio.sleep(1)
    worker = Worker(store._database, [node_of(flow)], [], Options(), limit=1, drain=0)
    worker._passed[binding_of(left).id] = trio.current_time() + 60
    async with worker.open():
        await later.result()
        assert await state_of(left) == "queued"
        assert (await left.result()).output == "Hello"


@pytest.mark.parametrize("is_guarded", [False, True])
async def test_a_message_that_comes_too_late_stands_in_the_transcript(
    process, autojump_clock, is_guarded
):
    async def said():
        return [each.text for each in await chat.transcript() if isinstance(each, UserMessage)]

    class Late(Middleware):
        async def stage(self, ctx, input, proceed):
            output = await proceed(input)
            if input == "one":
                await chat.send("my secret")
            return output

    guards = [Guard(input=lambda text: text.replace("secret", "***"))] * is_guarded
    chat = process().bind(parrot(), "chat")
    await chat.run("one", middleware=[Late(), *guards])
    assert await said() == (["one"] if is_guarded else ["one", "my secret"])
    await chat.run("two", middleware=guards)
    assert await said() == ["one", "my ***" if is_guarded else "my secret", "two"]


async def test_a_message_to_a_paused_run_is_in_the_transcript_once(process, autojump_clock):
    desk = process().bind(clerk([]), "desk")
    call = await pause(desk)
    await desk.send("Hello")
    assert [type(each) for each in await desk.transcript(limit=2)] == [ToolMessage, UserMessage]
    await desk.approve(call.id)
    await desk.run()
    assert (await desk.transcript()).count(UserMessage("Hello")) == 1


async def test_a_key_is_found_as_queued_for_as_long_as_it_has_a_queue(
    process, autojump_clock, where
):
    async def check(is_queued):
        assert [each.key for each in await store.find(state="queued")] == ["desk"] * is_queued
        marked = sql(where, "SELECT 1 FROM trio_agents_keys WHERE queued IS NOT NULL")
        assert len(marked) == is_queued  # or each later page would have to pass over it

    async def work_it_off():
        async with process().serve(flow):
            await trio.sleep(2)
        await check(False)

    flow, store = clerk([]), process()
    desk = store.bind(flow, "desk")
    for run_id in "aba":
        await desk.submit("Hello", run_id=run_id)
    await check(True)
    await work_it_off()
    await desk.submit("Hello", run_id="a")
    await check(False)
    for run_id in "cd":
        await desk.submit("Refund me", run_id=run_id)
    await desk.stop(run_id="d")
    await check(True)
    await work_it_off()
    await desk.approve((await desk.pending())[0].id)
    await check(True)
    await desk.stop()
    await check(False)
    await desk.submit()
    await check(True)
    await work_it_off()
