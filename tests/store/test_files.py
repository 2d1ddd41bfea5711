"""What is particular to SQLite, and to naming a database."""

import asyncio
import contextlib
import os
import sqlite3
import subprocess
import sys
import threading
import time

import pytest
import sqlalchemy as sa
import trio

from tests.store.helpers import engine_for, expire_leases, parrot, texts
from trio_agents import AgentError, Budget, CompositionError, stage
from trio_agents.store import Store, _database

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["new/folder/a.db", "what?#% 'é'.db", "~/a.db"])
async def test_a_path_needs_no_set_up_and_nothing_stays_open(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    store = Store(name)
    assert os.listdir(tmp_path) == []
    monkeypatch.chdir("/")
    await store.bind(parrot(), "a").run("Hello")
    path = tmp_path / name.removeprefix("~/")
    assert os.listdir(path.parent) == [path.name]  # the log goes with the last connection
    assert await Store(path).keys() == ["a"]


async def test_each_commit_goes_to_the_disk(tmp_path):
    def settings(connection):
        return [connection.scalar(sa.text(f"PRAGMA {x}")) for x in ["journal_mode", "synchronous"]]

    assert await Store(tmp_path / "a.db")._database.transact(settings) == ["wal", 2]


async def test_a_store_in_memory_lasts_as_long_as_its_value():
    store = Store(":memory:")
    async with trio.open_nursery() as nursery:
        for key in "ab":
            nursery.start_soon(store.bind(parrot(), key).run, "Hello")
    assert await store.keys() == ["a", "b"]
    assert await Store("sqlite://").keys() == []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Store(None), "takes a path"),
        (lambda: Store(""), "takes a path"),
        (lambda: Store("mysql://me:secret@localhost/a"), "SQLite or PostgreSQL, not mysql"),
        (lambda: Store("postgresql://me:secret@localhost:port/a"), "cannot be read"),
        (lambda: Store("postgresql+asyncpg://localhost/a"), r"Leave \+asyncpg out"),
        (lambda: Store(sa.create_engine("sqlite://")), ":memory:"),
        (lambda: Store(":memory:", lease=0), "above 0"),
        (lambda: Store(":memory:", lease=float("nan")), "above 0"),
        (lambda: Store(":memory:").bind("key", parrot()), "a stage and then a key"),
        (lambda: Store(":memory:").bind(parrot(), 17), r"str\(key\)"),
        (lambda: Store(":memory:").memory(17), "namespace"),
        (lambda: Store(":memory:").memory(lambda ctx: "a"), "namespace"),
        (lambda: trio.run(Store(":memory:").keys, "done"), "must be one of"),
        (lambda: trio.run(lambda: Store(":memory:").find(state="done")), "must be one of"),
        (lambda: trio.run(lambda: Store(":memory:").find(before="key")), "last Status"),
        (lambda: trio.run(Store(":memory:").erase), "needs owner= or older_than="),
        (lambda: trio.run(lambda: Store(":memory:").erase(older_than=90)), "timedelta"),
        (lambda: Store(":memory:").quota(Budget(), per="week"), '"day" or "month"'),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(CompositionError, match=message) as caught:
        make()
    assert "secret" not in str(caught.value)


def test_an_asyncio_caller_is_told_what_to_write():
    with pytest.raises(RuntimeError, match=r"aio\.call\(ticket\.pending\)"):
        asyncio.run(Store(":memory:").keys())


def test_a_missing_extra_or_driver_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .psycopg"):
        Store("postgres://localhost/a")
    code = "import sys; sys.modules['sqlalchemy'] = None; import trio_agents.store"
    failure = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "trio-agents[store]" in failure.stderr


async def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("Dear diary. " * 100)
    with pytest.raises(AgentError, match=r"notes\.txt failed: file is not a database"):
        await Store(path).keys()
    assert path.read_text() == "Dear diary. " * 100
    with pytest.raises(AgentError, match="unable to open"):
        await Store(tmp_path).keys()


async def test_a_full_disk_is_a_clear_error_and_loses_nothing(where, impatient):
    log = []

    @stage
    async def grow(number: int) -> str:
        log.append(number)
        return f"private {number}" * 5000

    await Store(where).bind(parrot(), "chat").run("Hello")
    with engine_for(where) as engine:
        sa.event.listen(engine, "connect", lambda db, _: db.execute("PRAGMA max_page_count = 60"))
        with pytest.raises(AgentError, match="disk is full") as caught:
            await Store(engine).bind(grow.map(limit=1).retry(3), "job").run(list(range(8)))
    assert "private" not in repr(caught.value) + repr(caught.value.__cause__)
    unsaved = log[-1]
    assert 0 < unsaved < 7
    assert len((await Store(where).bind(grow.map(limit=1).retry(3), "job").run()).output) == 8
    assert log == sorted([*range(8), unsaved])
    assert texts(await Store(where).bind(parrot(), "chat").continuation()) == ["Hello", "Hello"]


async def test_a_run_waits_for_room_on_the_disk_and_repeats_nothing(where):
    log, failures = [], []

    @stage
    async def grow(number: int) -> str:
        log.append(number)
        return f"{number}" * 50_000

    def set_room(connection):
        pages = 60 if len(failures) < 4 else 10_000
        connection.exec_driver_sql(f"PRAGMA max_page_count = {pages}")

    await Store(where).keys()
    with engine_for(where) as engine:
        sa.event.listen(engine, "engine_connect", set_room)
        sa.event.listen(engine, "handle_error", failures.append)
        await Store(engine).bind(grow.map(limit=1), "job").run(list(range(4)))
    assert (log, len(failures)) == ([0, 1, 2, 3], 4)


async def test_a_locked_file_is_a_clear_error_and_loses_nothing(where, tmp_path, impatient):
    log = []
    with contextlib.closing(sqlite3.connect(tmp_path / "agents.db")) as other:

        @stage
        async def step(number: int) -> int:
            log.append(number)
            if log == [0, 1]:
                other.execute("BEGIN IMMEDIATE")
            return number

        job = Store(f"{where}?timeout=0.02").bind(step.map(limit=1), "job")
        with pytest.raises(AgentError, match="database is locked"):
            await job.run([0, 1, 2])
        assert await job.snapshot() is not None
    expire_leases(where)
    assert (await job.run()).output == [0, 1, 2]
    assert log == [0, 1, 1, 2]


async def test_a_run_that_cannot_renew_for_a_whole_lease_stops(where, tmp_path, impatient):
    with contextlib.closing(sqlite3.connect(tmp_path / "agents.db")) as other:

        @stage
        async def wait(_):
            other.execute("BEGIN IMMEDIATE")
            await trio.sleep_forever()

        with trio.move_on_after(20) as patience, pytest.raises(AgentError, match="is locked"):
            await Store(f"{where}?timeout=0.02", lease=0.1).bind(wait, "job").run(1)
    assert not patience.cancel_called


async def test_a_database_that_never_answers_is_given_up_on_once_for_a_whole_queue(
    where, monkeypatch
):
    monkeypatch.setattr(_database, "GIVE_UP_SECONDS", 0.01)
    thaw, closed = threading.Event(), threading.Event()

    async def ask():
        with pytest.raises(AgentError, match="no answer"):
            await store.keys()

    with engine_for(where) as engine:
        sa.event.listen(engine, "connect", lambda *_: thaw.wait())
        sa.event.listen(engine, "checkin", lambda *_: closed.set())
        store = Store(engine)
        started = time.monotonic()
        async with trio.open_nursery() as nursery:
            for _ in range(1000):
                nursery.start_soon(ask)
        assert time.monotonic() - started < 60  # one after another, they would take 110
        thaw.set()
        assert closed.wait(60)


@pytest.mark.parametrize("spelling", ["{}", "sqlite:///{}", "sqlite:///file:{}?uri=true"])
async def test_a_new_store_and_its_side_files_are_private(tmp_path, spelling):
    @stage
    async def modes(_: str) -> dict[str, int]:
        return {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}

    result = await Store(spelling.format(tmp_path / "a.db")).bind(modes, "key").run("")
    assert result.output == {"a.db": 0o600, "a.db-wal": 0o600, "a.db-shm": 0o600}


@contextlib.contextmanager
def counting_steps():
    """A store, and a list that grows with each step of SQLite's machine."""
    steps = []
    with engine_for("sqlite://", poolclass=sa.StaticPool) as engine:
        store = Store(engine)
        store._database.uses_threads = False
        with engine.connect() as connection:
            connection.connection.set_progress_handler(lambda: steps.append(1), 1)
        yield store, steps


@pytest.mark.parametrize("state", ["queued", "failed"])
async def test_a_page_costs_the_same_however_long_the_queue_is(state):
    async def cost_with(numbers):
        for number in numbers:
            await store.bind(parrot(), str(number), owner="ann").submit("Hello")
        steps.clear()
        for owner in None, "ann":
            assert len(await store.find(owner=owner, state=state, limit=3)) in (0, 3)
        return len(steps)

    with counting_steps() as (store, steps):
        assert await cost_with(range(5)) * 1.3 > await cost_with(range(5, 50))


@pytest.mark.parametrize("state", ["running", "interrupted", "queued", "failed", "paused", "idle"])
async def test_a_page_costs_the_same_however_many_keys_were_stopped(state):
    async def cost_with(numbers):
        for number in numbers:
            job = store.bind(parrot(), str(number), owner="ann")
            await job.submit("Hello")
            await job.stop()
        steps.clear()
        for owner in None, "ann":
            assert await store.find(owner=owner, state=state) == []
        return len(steps)

    with counting_steps() as (store, steps):
        assert await cost_with(range(2)) * 1.3 > await cost_with(range(2, 20))
