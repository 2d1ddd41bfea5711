"""The store on a real PostgreSQL: the tests that SQLite passes, and a server that goes away."""

import multiprocessing
import re
import signal

import psycopg
import pytest
import sqlalchemy as sa
import trio

from tests.live.postgres import pooling, postgres, postgres_url  # noqa: F401
from tests.store.cases.background import *  # noqa: F403
from tests.store.cases.decisions import *  # noqa: F403
from tests.store.cases.each import *  # noqa: F403
from tests.store.cases.faults import *  # noqa: F403
from tests.store.cases.histories import *  # noqa: F403
from tests.store.cases.leases import *  # noqa: F403
from tests.store.cases.memory import *  # noqa: F403
from tests.store.cases.owners import *  # noqa: F403
from tests.store.cases.rows import *  # noqa: F403
from tests.store.cases.runs import *  # noqa: F403
from tests.store.helpers import Gate, engine_for, expire_leases, impatient, parrot, sql, texts  # noqa: F401
from trio_agents import AgentError, Budget, stage
from trio_agents.store import DatabaseFault, Store, _database
from trio_agents.store._tables import id_of


@pytest.fixture
def where(request):
    return request.getfixturevalue("postgres_url")


def job_that(where, mishap, log):
    @stage
    async def step(number: int) -> int:
        log.append(number)
        if log == [0, 1]:
            mishap()
        return number

    return Store(where.replace("tests@", "tests:secret@")).bind(step.map(limit=1), "job")


async def test_a_server_that_crashes_is_a_clear_error_and_loses_nothing(where, postgres, impatient):  # noqa: F811
    log = []
    job = job_that(where, postgres.crash, log)
    try:
        with pytest.raises(AgentError, match=r"127\.0\.0\.1.* failed: .*refused") as caught:
            await job.run([0, 1, 2])
    finally:
        postgres.start()
    assert "secret" not in str(caught.value)
    expire_leases(where)
    assert (await job.run()).output == [0, 1, 2]
    assert log == [0, 1, 1, 2]


async def test_a_run_outlasts_a_restart_between_two_commits(where, postgres):  # noqa: F811
    def restart():
        postgres.crash()
        postgres.start()

    log = []
    assert (await job_that(where, restart, log).run([0, 1, 2])).output == log == [0, 1, 2]


async def test_runs_wait_for_a_server_that_is_down_and_repeat_nothing(where, postgres):  # noqa: F811
    store, gates, log = Store(where), [Gate() for _ in range(50)], []
    note = stage(log.append, name="note")
    async with trio.open_nursery() as nursery:
        for number, gate in enumerate(gates):
            nursery.start_soon(store.bind(gate.stage >> note, str(number)).run, number)
        for gate in gates:
            await gate.reached.wait()
        postgres.crash()
        try:
            for gate in gates:
                gate.opened.set()
            nursery.start_soon(Store(where).bind(note, "new").run, 50)
            await trio.sleep(10)
            assert log == []
        finally:
            postgres.start()
    assert sorted(log) == list(range(51))
    assert len(await store.keys("idle")) == 51


@pytest.mark.parametrize("table", ["keys WHERE id", "rows WHERE key_id"])
async def test_a_locked_row_fails_only_its_own_run(where, table, monkeypatch):
    monkeypatch.setattr(_database, "PATIENCE_SECONDS", 1.5)
    store, gates = Store(where), [Gate() for _ in range(30)]

    async def stuck():
        with pytest.raises(DatabaseFault, match="lock"):
            await store.bind(gates[0].stage, "0").run(0)

    with psycopg.connect(where) as other:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stuck)
            for number in range(1, 30):
                nursery.start_soon(store.bind(gates[number].stage, str(number)).run, number)
            for gate in gates:
                await gate.reached.wait()
            other.execute(f"SELECT 1 FROM trio_agents_{table} = %s FOR UPDATE", [id_of("0")])
            for gate in gates:
                gate.opened.set()
    assert len(await store.keys("idle")) == 29


async def test_a_commit_that_arrives_after_later_ones_changes_nothing(where):
    """The server may still be at a statement whose connection was cut, and which was sent again."""
    commits = []
    with engine_for(where) as engine:

        @sa.event.listens_for(engine, "before_cursor_execute")
        def note(connection, cursor, statement, parameters, *_):
            if "INSERT INTO trio_agents_rows" in statement:
                commits.append((statement, parameters))

        await Store(engine).bind(parrot(), "chat").run("one")
    tables = [f"SELECT * FROM trio_agents_{table} ORDER BY 1, 2" for table in ["keys", "rows"]]
    before = [sql(where, table) for table in tables]
    with psycopg.connect(where) as late:
        late.execute(*commits[0])
    assert [sql(where, table) for table in tables] == before


async def test_a_database_that_does_not_exist_is_not_waited_for(postgres):  # noqa: F811
    with trio.fail_after(20), pytest.raises(DatabaseFault, match="does not exist"):
        await Store(f"{postgres.url}_missing").keys()


async def test_a_server_is_waited_for_whatever_its_name(tmp_path, monkeypatch):
    attempts = []
    monkeypatch.setattr(_database, "PATIENCE_SECONDS", 0.3)
    with engine_for(f"postgresql:///name?host={tmp_path}/authentication") as engine:
        sa.event.listen(engine, "do_connect", lambda *_: attempts.append(1))
        with pytest.raises(DatabaseFault, match="authentication"):
            await Store(engine).keys()
    assert len(attempts) > 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_forked_child_does_not_speak_on_its_parents_connection(where):
    store, gate = Store(where), Gate()
    forking = multiprocessing.get_context("fork")
    childs = forking.Value("i")

    async def backend():
        query = sa.select(sa.func.pg_backend_pid())
        return await store._database.transact(lambda connection: connection.scalar(query))

    def work():
        signal.set_wakeup_fd(-1)  # or Trio would warn of the parent's
        childs.value = trio.run(backend)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.bind(gate.stage, "parent").run, 1)
        await gate.reached.wait()
        parents, child = await backend(), forking.Process(target=work)
        await trio.to_thread.run_sync(child.start)
        await trio.to_thread.run_sync(child.join)
        assert childs.value not in (0, parents)
        assert await backend() == parents
        gate.opened.set()


async def test_behind_pgbouncer_in_transaction_mode(postgres):  # noqa: F811
    async def talk(store, key):
        quota = store.quota(Budget(requests=1000), per="day")
        for _ in range(8):
            await store.bind(parrot(), key, owner="ann").run("Hello", middleware=[quota])
            await store.find(owner="ann")

    with pooling(postgres) as url, engine_for(url) as engine:
        async with trio.open_nursery() as nursery:
            for number, where in enumerate([url, url, engine, engine]):
                nursery.start_soon(talk, Store(where), str(number))
        assert (await Store(url).spent("ann")).requests == 32
        assert await Store(url).erase(owner="ann") == 4


async def test_a_connection_that_was_dropped_while_idle_is_made_again(where):
    with engine_for(where) as engine:
        chat = Store(engine).bind(parrot(), "chat")
        await chat.run("one")
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        assert sql(
            where, f"SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE {others}"
        )
        assert texts((await chat.run("two")).continuation) == ["one", "one", "two", "two"]


async def test_a_page_of_a_long_queue_reads_few_rows(where):
    pages = []
    with engine_for(where) as engine:
        store = Store(engine)
        await store.keys()
        for statement in [
            """INSERT INTO trio_agents_keys (id, text, state, expires, updated, queued)
                SELECT int8send(n), '', 'idle', 0, n, CASE WHEN n < 5000 THEN n END
                FROM generate_series(1, 10000) AS n""",
            """INSERT INTO trio_agents_runs (key_id, number, id, text, flow, state, submitted)
                SELECT id, 1, id, '', '', 'queued', 0 FROM trio_agents_keys WHERE queued > 0""",
            "ANALYZE trio_agents_keys, trio_agents_runs",
        ]:
            sql(where, statement)
        sa.event.listen(engine, "before_cursor_execute", lambda *given: pages.append(given[2:4]))
        assert len(await store.find(state="queued", limit=5)) == 5
    statement, parameters = pages[-1]
    with psycopg.connect(where) as connection:
        plan = str(connection.execute(f"EXPLAIN ANALYZE {statement}", parameters).fetchall())
    counts = re.findall(r"rows=(\d+)[.\d]* loops|Removed by Filter: (\d+)", plan)
    assert max(int(read or removed) for read, removed in counts) == 5


@pytest.mark.parametrize("owner", [None, "ann"])
async def test_a_page_of_what_is_running_passes_over_no_stopped_key(where, owner):
    pages = []
    with engine_for(where) as engine:
        store = Store(engine)
        await store.keys()
        fill = f"""INSERT INTO trio_agents_keys
                (id, text, state, holder, expires, updated, owner_id)
            SELECT int8send(n), '', 'stopped', 'token', CASE WHEN n < 4 THEN 1e10 ELSE -1 END, n,
                decode('{id_of("ann").hex()}', 'hex') FROM generate_series(1, 10000) AS n"""
        sql(where, fill)
        sql(where, "ANALYZE trio_agents_keys")
        sa.event.listen(engine, "before_cursor_execute", lambda *given: pages.append(given[2:4]))
        assert len(await store.find(owner=owner, state="running")) == 3
    with psycopg.connect(where) as connection:
        explain = [(f"EXPLAIN ANALYZE {page}", given) for page, given in pages if "LIMIT" in page]
        plans = str([connection.execute(*each).fetchall() for each in explain])
    counts = re.findall(r"rows=(\d+)[.\d]* loops|Removed by Filter: (\d+)", plans)
    assert max(int(read or removed) for read, removed in counts) == 3
