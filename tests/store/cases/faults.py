"""A database that fails at the worst moments."""

import base64
import contextlib
import itertools
import multiprocessing
import signal
import threading

import pytest
import sqlalchemy as sa
import trio

from tests.store.helpers import Gate, clerk, engine_for, parrot, pause, put_on_trios_clock, texts
from trio_agents import AgentError, stage
from trio_agents.store import LeaseLost, Store, _database
from trio_agents.store._tables import id_of


@pytest.mark.slow
async def test_a_failure_at_any_write_loses_nothing_that_was_committed(where):
    """The engine commits each statement, as some do, and the store must still be atomic."""
    with engine_for(where, isolation_level="AUTOCOMMIT") as engine:
        await Store(engine).keys()
        countdown = 0

        @sa.event.listens_for(engine, "after_cursor_execute")
        def fail(connection, cursor, statement, *_):
            nonlocal countdown
            if "trio_agents_rows" in statement:
                countdown -= 1
                if countdown == 0:
                    raise OSError("No space left on device")

        for writes in itertools.count(1):
            paid = []
            ticket = Store(engine).bind(clerk(paid).retry(3), f"ticket {writes}")
            countdown = 0
            await ticket.run("Hello")
            countdown = writes
            try:
                await ticket.run("Refund me", approver=lambda call: True)
                break
            except AgentError as error:
                assert "No space left on device" in str(error)
            result = await ticket.run(approver=lambda call: True)
            if result.output == "Hello":  # it had not begun
                assert (paid, texts(result.continuation)) == ([], ["Hello", "Hello"])
            else:
                assert texts(result.continuation)[2:] == ["Refund me", "", None, "Paid 5."]
                assert paid in ([5], [5, 5])
    assert writes > 5


@pytest.mark.slow
async def test_no_answer_that_is_lost_changes_what_happens(where, monkeypatch):
    paid, countdown = [], 0
    store = Store(where)
    use = store._database._use

    def use_and_lose_the_answer(*given):
        nonlocal countdown
        answer = use(*given)
        countdown -= 1
        if countdown == 0:
            raise _database.Setback("the connection was cut", is_general=True)
        return answer

    monkeypatch.setattr(store._database, "_use", use_and_lose_the_answer)
    for lost in itertools.count(1):
        countdown = lost
        ticket = store.bind(clerk(paid), f"ticket {lost}")
        await ticket.approve((await pause(ticket)).id)
        await ticket.run()
        assert texts(await ticket.continuation()) == ["Refund me", "", None, "Paid 5."]
        assert paid == [5] * lost
        await ticket.delete()
        if countdown > 0:
            break
    assert lost > 8


async def test_a_run_that_is_cancelled_as_its_connections_are_cut_leaves_its_key_free(
    where, monkeypatch
):
    store, attempts = Store(where), itertools.count()
    store._database.uses_threads = False
    use = store._database._use

    def cut_twice(*given):
        attempt = next(attempts)
        if attempt >= 2:
            return use(*given)
        if attempt == 0:  # it takes the key, and is not told
            use(*given)
            scope.cancel()
        raise _database.Setback("the connection was cut", is_general=True)

    monkeypatch.setattr(store._database, "_use", cut_twice)
    chat = store.bind(parrot(), "chat")
    with trio.CancelScope() as scope:
        await chat.run("one")
    assert texts((await chat.run("two")).continuation) == ["two", "two"]


async def test_an_error_that_one_run_causes_in_a_shared_commit_is_only_its_own(where):
    bad = id_of("bad")

    async def run_bad():
        with pytest.raises(OverflowError):
            await store.bind(parrot(), "bad").run("Hello")

    with engine_for(where) as engine:

        @sa.event.listens_for(engine, "before_cursor_execute")
        def refuse(connection, cursor, statement, parameters, *_):
            if bad in parameters or base64.b64encode(bad).decode() in str(parameters):
                raise OverflowError("too large for the driver")

        store = Store(engine)
        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(store.bind(parrot(), str(number)).run, "Hello")
                if number == 10:
                    nursery.start_soon(run_bad)
        assert len(await store.keys("idle")) == 20


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_child_that_is_forked_during_a_run_has_connections_of_its_own(where):
    store, gate = Store(where), Gate()
    forking = multiprocessing.get_context("fork")
    here, there = forking.Pipe()

    @stage
    def outlast_the_parents_run(value):
        there.send("begun")
        there.recv()
        return value

    def work():
        signal.set_wakeup_fd(-1)  # or Trio would warn of the parent's
        trio.run(store.bind(outlast_the_parents_run, "child").run, 1)
        there.send("ended")
        there.recv()

    async def hear():
        assert await trio.to_thread.run_sync(here.poll, 20)
        return here.recv()

    child = forking.Process(target=work)
    with here, there:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(store.bind(gate.stage, "parent").run, 1)
                await gate.reached.wait()
                await trio.to_thread.run_sync(child.start)
                assert await hear() == "begun"
                gate.opened.set()
            here.send("go on")
            assert await hear() == "ended"
            assert await store.keys("idle") == ["child", "parent"]
        finally:
            child.kill()
            child.join()


async def test_runs_at_once_share_their_statements(where):
    with engine_for(where) as engine:
        store, statements = Store(engine), []
        await store.keys()
        sa.event.listen(engine, "before_cursor_execute", lambda *given: statements.append(given))
        async with trio.open_nursery() as nursery:
            for number in range(60):
                nursery.start_soon(store.bind(parrot(), str(number)).run, "Hello")
    assert len(statements) < 60


async def test_a_simulation_supplies_the_clock_and_needs_no_thread(
    where, autojump_clock, monkeypatch
):
    @stage
    async def nap(value):
        await trio.sleep(100)
        assert (await job.status()).state == "running"
        return value

    store = Store(where)
    put_on_trios_clock(store)
    monkeypatch.setattr(threading.Thread, "start", None)
    monkeypatch.setattr(trio.lowlevel, "start_thread_soon", None)
    job = store.bind(nap, "job")
    await job.run(1)
    assert (await job.status()).updated.timestamp() == 100


@pytest.mark.parametrize("seconds", [1, 4])
async def test_a_run_has_finished_though_its_key_is_taken_before_it_hears_so(
    where, monkeypatch, autojump_clock, seconds
):
    """Unless that was so long ago that its lease may have expired instead."""
    first, second = stores = Store(where, lease=3), Store(where, lease=3)
    for store in stores:
        put_on_trios_clock(store)
    attempt, has_ended = first._database._attempt, False

    async def lose_the_last_answer(*given):
        nonlocal has_ended
        answer = await attempt(*given)
        status = await second.bind(parrot(), "key").status()
        if not has_ended and status and status.state == "idle":
            has_ended = True
            await second.bind(parrot(), "key").run("Two")
            await trio.sleep(seconds)
            raise _database.Setback("the connection was cut", is_general=True)
        return answer

    monkeypatch.setattr(first._database, "_attempt", lose_the_last_answer)
    with pytest.raises(LeaseLost) if seconds > 3 else contextlib.nullcontext():
        assert (await first.bind(parrot(), "key").run("One")).output == "One"
    assert texts(await second.bind(parrot(), "key").continuation())[::2] == ["One", "Two"]
