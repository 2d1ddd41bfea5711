import threading
import time

import pytest
import trio

from tests.store.helpers import Gate, clerk, expire_leases, parrot, pause, rows, sql
from tests.support.helpers import agent, no_task_left
from trio_agents import RunPaused, ToolCall, stage, tool
from trio_agents.store import Busy, LeaseLost, Store
from trio_agents.store._lease import Lease


def expiry(where):
    [(expires,)] = sql(where, "SELECT expires FROM trio_agents_keys")
    return expires


async def test_a_held_key_is_busy_but_can_be_read(where):
    gate = Gate()
    other = Store(where).bind(gate.stage, "job")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(Store(where).bind(gate.stage, "job").run, 1)
        await gate.reached.wait()
        before = rows(where)
        for attempt in [other.run, lambda: other.run(2), other.delete, lambda: other.deny("x")]:
            with pytest.raises(Busy, match="holds the key 'job'"):
                await attempt()
        with pytest.raises(Busy):
            async with other.session(2):
                pass
        assert await other.snapshot() is not None
        assert rows(where) == before
        await Store(where).bind(parrot(), "JOB").run("Hello")
        gate.opened.set()
    assert (await other.run()).output == 1


async def test_the_lease_goes_by_the_databases_clock(where, monkeypatch):
    gate = Gate()
    now = time.time()
    async with trio.open_nursery() as nursery:
        monkeypatch.setattr(time, "time", lambda: now - 1e6)
        nursery.start_soon(Store(where, lease=1000).bind(gate.stage, "job").run, 1)
        await gate.reached.wait()
        monkeypatch.setattr(time, "time", lambda: now + 1e6)
        with pytest.raises(Busy, match=r"expires, in (9\d\d|1000) s"):
            await Store(where, lease=0.001).bind(gate.stage, "job").run()
        assert 999 < expiry(where) - now < 1100
        monkeypatch.undo()
        gate.opened.set()


async def test_the_lease_is_renewed_while_every_thread_of_trios_is_taken(where):
    trio.to_thread.current_default_thread_limiter().total_tokens = 1
    started, stop = threading.Event(), threading.Event()

    @stage
    def block(_):
        started.set()
        stop.wait()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(Store(where, lease=0.06).bind(block, "job").run, 1)
        try:
            seen = set()
            with trio.fail_after(30):
                while len(seen) < 3:
                    await trio.sleep(0.02)
                    if started.is_set():
                        seen.add(expiry(where))
        finally:
            stop.set()


async def take_over(where):
    expire_leases(where)
    job = Store(where).bind(parrot(), "job")
    await trio.to_thread.run_sync(trio.run, job.run, "Mine now")  # outside the run that calls this
    return rows(where)


@pytest.mark.parametrize("then", ["goes on", "finishes", "fails"])
async def test_a_run_that_was_taken_over_writes_nothing_more(where, then):
    taken, effects = [], []

    @stage
    async def stall(_):
        taken.append(await take_over(where))
        if then == "fails":
            raise OSError("down")

    effect = stage(effects.append, name="effect")
    flow = {"goes on": (stall >> effect).catch(Exception, lambda *_: 0), "finishes": stall}
    with no_task_left(), pytest.raises((LeaseLost, OSError)) as caught:
        await Store(where).bind(flow.get(then, stall), "job").run(1)
    assert then == "fails" or caught.type is LeaseLost
    assert taken == [rows(where)]
    assert effects == []
    assert await Store(where).keys("idle") == ["job"]


async def test_no_effect_is_cleared_after_the_loss_even_with_nothing_to_write(where):
    effects = []

    async def judge(arguments):
        await trio.sleep(0.25)  # no lease could expire sooner, were this not a test
        await take_over(where)
        return False

    @tool(needs_approval=judge)
    async def pay() -> None:
        effects.append("paid")

    with pytest.raises(LeaseLost):
        await Store(where).bind(agent("a", ToolCall("pay"), tools=[pay]), "job").run("Go")
    assert effects == []


async def test_a_run_that_only_waits_learns_of_the_loss(where):
    gate = Gate()

    async def lose():
        await gate.reached.wait()
        sql(where, "UPDATE trio_agents_keys SET holder = 'another'")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(lose)
        with trio.move_on_after(20) as patience, pytest.raises(LeaseLost, match="longer lease="):
            await Store(where, lease=0.06).bind(gate.stage.retry(3), "job").run(1)
    assert not patience.cancel_called


async def test_an_expired_lease_that_nobody_took_goes_on(where):
    slow = stage(lambda value: expire_leases(where) or value, name="slow")
    assert (await Store(where).bind(slow >> parrot(), "job").run("Hi")).output == "Hi"


async def test_a_run_that_has_stalled_does_not_go_on_past_a_decision(where):
    @tool(needs_approval=True)
    async def pay() -> None:
        paid.append(1)

    @tool
    async def stall() -> None:
        if not stalled:
            while not await job.pending():
                await stage(str)(1)  # which saves the run
            stalled.append(expire_leases(where))
            await job.approve((await job.pending())[0].id)

    paid, stalled = [], []
    flow = agent("a", [ToolCall("pay"), ToolCall("stall")], "Done.", tools=[pay, stall])
    job = Store(where).bind(flow, "job")
    with pytest.raises(LeaseLost):
        await job.run("Go")
    assert ((await job.run()).output, paid) == ("Done.", [1])


async def test_decisions_made_at_once_are_all_kept(where):
    @tool(needs_approval=True)
    async def pay(cents: int) -> None:
        pass

    flow = agent("a", [ToolCall("pay", {"cents": n}) for n in range(4)], "Done.", tools=[pay])
    with pytest.raises(RunPaused) as paused:
        await Store(where).bind(flow, "job").run("Go")
    async with trio.open_nursery() as nursery:
        for call in paused.value.snapshot.pending:
            nursery.start_soon(Store(where).bind(flow, "job").approve, call.id)
    assert (await Store(where).bind(flow, "job").run()).usage.tool_calls == 4


async def test_cancellation_at_any_step_leaves_the_key_free_and_the_call_run_once(where):
    class CancelAt(trio.abc.Instrument):
        def __init__(self, steps, scope):
            self.steps, self.scope = steps, scope

        def after_task_step(self, task):
            self.steps -= 1
            if self.steps == 0:
                self.scope.cancel()

    paid = []
    ticket = Store(where).bind(clerk(paid), "ticket")
    await ticket.approve((await pause(ticket)).id)
    for steps in range(1, 1000, 2):
        with no_task_left(), trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(instrument := CancelAt(steps, scope))
            try:
                await ticket.run()
            finally:
                trio.lowlevel.remove_instrument(instrument)
        if not scope.cancelled_caught:
            break
    assert steps > 3
    assert ((await ticket.run()).output, paid) == ("Paid 5.", [5])


async def test_a_commit_that_is_cancelled_goes_with_the_last_one(where, monkeypatch):
    """As that of a race's loser is. The run may then end with no other checkpoint."""
    scope = trio.CancelScope()
    commit = Lease.commit

    async def cancelled_if_it_deletes(lease, writes, summary=None):
        if None in writes.values():
            scope.cancel()
        await commit(lease, writes, summary)

    @stage
    async def impatient(text: str) -> str:
        with scope:
            await parrot()(text)
        return "Too slow"

    monkeypatch.setattr(Lease, "commit", cancelled_if_it_deletes)
    ticket = Store(where).bind(impatient, "ticket")
    await ticket.run("Hello")
    assert scope.cancelled_caught
    assert list(rows(where)) == ["result"]
    assert (await ticket.run()).output == "Too slow"


def test_one_store_serves_many_threads_and_loops(where):
    store = Store(where)

    async def chat(name):
        async with trio.open_nursery() as nursery:
            for number in range(3):
                nursery.start_soon(store.bind(parrot(), f"{name}{number}").run, "Hello")

    threads = [threading.Thread(target=trio.run, args=(chat, name)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(trio.run(store.keys, "idle")) == 9


async def test_a_clock_that_jumps_does_not_time_the_database_out(where, autojump_clock):
    @stage
    async def nap(value):
        await trio.sleep(100)
        return value

    assert (await Store(where).bind(nap >> parrot(), "job").run("Hi")).output == "Hi"
