"""What is written, and what is left."""

import base64
import random

import pytest
import sqlalchemy as sa

from tests.store.helpers import engine_for, parrot, rows, sql, texts, watched
from tests.support.helpers import agent
from trio_agents import ContinuationError, File, ToolCall, stage, tool
from trio_agents.store import Store, _rows

PDF = File.from_bytes(b"%PDF-" + random.Random(0).randbytes(20_000))


def times_in(written, data):
    return sum(data in row for row in written)


@pytest.mark.parametrize("in_the_input", [True, False])
async def test_a_shared_file_is_written_once(where, in_the_input):
    reader = agent("reader", "Read.", repeat=True)

    @stage
    async def ask(question: str) -> str:
        return await reader([PDF, question])

    questions = [f"Question {number}" for number in range(5)]
    with watched(where) as (engine, written):
        if in_the_input:
            await Store(engine).bind(reader.map(limit=1), "a").run([[PDF, q] for q in questions])
        else:
            await Store(engine).bind(ask.map(limit=1), "a").run(questions)
    assert times_in(written, base64.b64encode(PDF.data)) == 1
    assert sum(map(len, rows(where).values())) < 1000


async def test_each_turn_writes_only_its_own_messages(where):
    @tool
    async def look() -> File:
        return PDF

    flow = agent("a", ToolCall("look"), "Seen.", tools=[look], repeat=True)
    sizes = []
    with watched(where) as (engine, written):
        for turn in range(6):
            await Store(engine).bind(flow, "chat").run(f"Turn {turn}")
            sizes.append(sum(map(len, written)))
            written.clear()
    assert sizes[0] > 20_000 > sizes[1]
    assert sizes[5] < 1.05 * sizes[1]
    messages = (await Store(where).bind(flow, "chat").continuation()).messages
    assert [message.results[0].parts for message in messages[2::4]] == [(PDF,)] * 6


@pytest.mark.slow
async def test_a_map_appends_and_its_branches_commit_together(where):
    @stage
    async def double(number: int) -> int:
        return 2 * number

    async def measure(items):
        commits = []
        with watched(where) as (engine, written):
            sa.event.listen(engine, "commit", commits.append)
            await Store(engine).bind(double.map(limit=20), str(items)).run(list(range(items)))
        return sum(map(len, written)), len(commits)

    small, _ = await measure(40)
    large, commits = await measure(400)
    assert large <= 13 * small
    assert commits < 400 / 2
    assert not any(name.startswith("part/") for name in rows(where))


async def test_a_finished_run_leaves_only_its_conversation_and_its_result(where):
    @stage
    async def prepare(secret: str) -> str:
        return "Hello"

    await Store(where).bind(prepare >> parrot(), "a").run("scaffolding " * 1000)
    left = rows(where)
    assert sorted(name for name in left if not name.startswith("#")) == ["conversation", "result"]
    assert len(left) == 4
    assert b"scaffolding" not in b"".join(left.values())


async def test_a_long_run_sweeps_as_it_goes(where, monkeypatch):
    monkeypatch.setattr(_rows, "SWEEP_AFTER", 20_000)
    reader, sizes = agent("reader", "Read.", repeat=True), []

    @stage
    async def read(number: int) -> str:
        sizes.append(sum(map(len, rows(where).values())))
        if len(sizes) == 20:
            raise OSError("down")
        return await reader(f"{number:5}" * 2000)

    job = Store(where).bind(read.map(limit=2), "a")
    with pytest.raises(OSError, match="down"):
        await job.run(list(range(24)))
    assert (await job.run()).output == ["Read."] * 24
    assert max(sizes) < 80_000


async def test_values_come_back_as_they_were(where):
    value = {
        "z": [50.0, 50, True, 10**30, float("inf"), "\ud83d"],
        "a": {"data": None, "pieces": [["#0", "z"]], "after": "#0", "$": 1},
        "large": [{"text": "\0" * 2000, "again": ["\0" * 2000]}] * 3,
        "many": {str(number): (number,) for number in range(300)},
    }
    job = Store(where).bind(stage(lambda value: value, name="same"), "a")
    await job.run(value)
    assert repr((await job.run()).output) == repr(value)


async def test_an_output_that_cannot_be_stored_is_an_error_and_the_run_unfinished(where):
    outputs = ["fine", object()]
    job = Store(where).bind(stage(lambda _: outputs.pop(), name="make"), "a")
    with pytest.raises(ContinuationError, match="make: Its output cannot be stored"):
        await job.run(1)
    assert (await job.run()).output == "fine"


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM trio_agents_rows WHERE name LIKE '#%'",
        "UPDATE trio_agents_rows SET data = :data WHERE name LIKE '#%'",
        "UPDATE trio_agents_rows SET data = :data WHERE name = 'conversation'",
    ],
)
async def test_damage_is_a_clear_error_and_the_key_can_be_deleted(where, damage):
    chat = Store(where).bind(parrot(), "a")
    await chat.run("Hello")
    sql(where, damage, data=b'{"data":{"type":"user","parts":[]}}')
    with pytest.raises(ContinuationError, match="is damaged"):
        await chat.run("Again")
    await chat.delete()
    assert texts((await chat.run("New")).continuation) == ["New", "New"]


async def test_the_tables_have_a_prefix_and_a_newer_version_is_refused(where):
    store = Store(where)
    await store.bind(parrot(), "a").run("Hello")
    with engine_for(where) as engine:
        assert all(name.startswith("trio_agents_") for name in sa.inspect(engine).get_table_names())
    sql(where, "UPDATE trio_agents_version SET version = 3")
    before = rows(where)
    for attempt in [store.keys, lambda: store.bind(parrot(), "a").run("Again")]:
        with pytest.raises(ContinuationError, match=r"version 3.*upgrade trio-agents"):
            await attempt()
    assert rows(where) == before
