"""Transcripts, the archive of a chat's older turns, and an input that has to wait."""

import pytest
import trio

from tests.store.helpers import Gate, ordered, parrot, pause, rows, sql, texts
from tests.support.helpers import agent, read
from trio_agents import (
    Agent,
    ContinuationError,
    File,
    Middleware,
    ProviderError,
    ToolCall,
    first_of,
    tool,
)
from trio_agents.messages import ToolMessage
from trio_agents.middleware import Compaction
from trio_agents.store import Store
from trio_agents.store._turns import Replaced, Stamp
from trio_agents.testing import ScriptedModel


def words(messages):
    return [m.results[0].text if isinstance(m, ToolMessage) else m.text for m in messages]


def forgetful(**options):
    return parrot().replace(middleware=[Compaction(60, **options)])


def line(number):
    return f"{number:03} " * 10


@pytest.mark.parametrize("say", [line, lambda _: line(0)])
@pytest.mark.parametrize("summary", [None, ScriptedModel("In short.", repeat=True)])
async def test_the_transcript_is_whole_after_compaction(where, summary, say):
    chat = Store(where).bind(forgetful(summary=summary), "chat")
    for number in range(7):
        result = await chat.run(say(number))
    said = [say(number // 2) for number in range(14)]
    assert len(result.continuation.messages) < 8
    assert words(await chat.transcript()) == said
    last = await chat.transcript(limit=3)
    assert words([*await chat.transcript(before=last.start, limit=4), *last]) == said[-7:]


@pytest.mark.parametrize("stagger", [0, 1])
@pytest.mark.parametrize("summary", [None, ScriptedModel("In short.", repeat=True)])
async def test_the_transcript_of_a_race_is_all_that_its_winner_had(where, summary, stagger):
    def racer(name, then):
        @tool
        async def look(number: int) -> str:
            await then(number)
            return line(number)

        calls = [ToolCall("look", {"number": name * 10 + step}) for step in range(4)]
        return agent(f"racer{name}", *calls, "Done.", tools=[look])

    async def get_stuck(number):
        if number == 13:
            is_stuck.set()
            await trio.sleep_forever()

    is_stuck, store = trio.Event(), Store(where)
    await store.bind(parrot(), "chat").run(line(0))
    racers = racer(1, get_stuck), racer(2, lambda _: is_stuck.wait())
    chat = store.bind(first_of(*racers, stagger=stagger / 5), "chat")
    await chat.run("Go", middleware=[Compaction(60, summary=summary)])
    said = [line(0), line(0), "Go", *map(line, range(20, 24)), "Done."]
    assert [each for each in words(await chat.transcript()) if each] == said


@pytest.mark.parametrize("summary", [None, ScriptedModel("In short.", repeat=True)])
async def test_what_two_racers_have_compacted_is_in_the_transcript_once(where, summary):
    """The user repeats themselves, so what is left of a history starts as the whole did."""

    @tool
    async def stall() -> None:
        await stalled.send(None)
        await trio.sleep_forever()

    class Second(Middleware):
        async def respond(self, ctx, request, emit, proceed):
            await its_turn.receive()
            return await proceed(request, emit)

    stalled, its_turn = trio.open_memory_channel(0)
    loser = agent("loser", ToolCall("stall"), repeat=True, tools=[stall])
    winner = agent("winner", line(0) * 5, repeat=True, middleware=[Second()])
    chat = Store(where).bind(first_of(loser, winner), "chat")
    for _ in range(5):
        await chat.run("Go on", middleware=[Compaction(60, summary=summary)])
    assert words(await chat.transcript()) == ["Go on", line(0) * 5] * 5


@pytest.mark.slow
async def test_a_page_reads_only_its_own_part_of_a_thread_that_goes_on(where):
    chat = Store(where).bind(forgetful(), "chat")
    for number in range(20):
        await chat.run(line(number))
    pages = [await chat.transcript(limit=3)]
    for number in range(20, 25):
        await chat.run(line(number))
    while pages[0].start:
        pages.insert(0, await chat.transcript(before=pages[0].start, limit=3))
    assert [len(page) for page in pages] == [1, *[3] * 13]
    assert [w for page in pages for w in words(page)] == [line(n // 2) for n in range(40)]

    sql(where, "UPDATE trio_agents_rows SET data = :junk WHERE name = '!000000000'", junk=b"junk")
    assert words(await chat.transcript(limit=1)) == [line(24)]
    assert await chat.transcript(before=pages[-1].start, limit=3) == pages[-2]
    with pytest.raises(ContinuationError, match="damaged"):
        await chat.transcript()


async def test_the_transcript_has_the_calls_of_a_long_run_that_failed_midway(where):
    @tool
    async def look(number: int) -> str:
        return line(number)

    calls = [ToolCall("look", {"number": number}) for number in range(8)]
    script = *calls[:5], ProviderError("down"), *calls[5:], "Done."
    chat = Store(where).bind(agent("a", *script, tools=[look], middleware=[Compaction(60)]), "a")
    with pytest.raises(ProviderError):
        await chat.run("Go")
    assert len((await chat.run()).continuation.messages) < 12
    assert [w for w in words(await chat.transcript()) if w] == ["Go", *map(line, range(8)), "Done."]


async def test_the_transcript_has_the_whole_of_results_that_were_cut_or_cleared(where):
    @tool
    async def look(number: int) -> str:
        return line(number) * 200

    calls = [ToolCall("look", {"number": number}) for number in range(6)]
    worker = agent("a", *calls, "Done.", tools=[look], middleware=[Compaction(2000)])
    chat = Store(where).bind(worker, "a")
    await chat.run("Go")
    assert words(await chat.transcript())[2::2] == [line(number) * 200 for number in range(6)]


async def post(chat, number, input=None, regenerates=False):
    input = input or line(number)
    stamp = Stamp(None if regenerates else f"{number} {input}", repr(input), regenerates)
    return (await read(ordered(chat, input, turn=str(number), stamp=stamp)))[-1].output


def bytes_read(where):
    return sql(where, "SELECT sum(length(data)) FROM trio_agents_rows WHERE length(key_id) = 20")[0]


@pytest.mark.slow
async def test_a_turn_does_not_read_the_old_ones_and_they_can_still_be_edited(where):
    chat = Store(where).bind(forgetful(), "chat")
    notes = File.from_bytes(b"A line of the notes.\n" * 2000, name="notes.txt")
    sizes = []
    for number in range(12):
        await post(chat, number, [line(1), notes] if number == 1 else None)
        sizes += bytes_read(where)
    assert max(sizes[-3:]) < 10_000 < sizes[1]
    before = rows(where)
    assert await post(chat, 0) == line(0)  # a late copy
    assert rows(where) == before

    assert await post(chat, 8, regenerates=True) == line(8)
    assert words(await chat.transcript()) == [line(number // 2) for number in range(18)]
    await post(chat, 2, "Edited")
    transcript = await chat.transcript()
    assert words(transcript) == [line(0), line(0), line(1), line(1), "Edited", "Edited"]
    assert transcript[2].parts[1] == notes
    assert line(5).encode() not in b"".join(rows(where).values())
    with pytest.raises(Replaced):
        await post(chat, 5)
    await post(chat, 1, regenerates=True, input=[line(1), notes])
    assert (await chat.continuation()).messages[-2].parts[1] == notes
    await chat.delete()
    assert rows(where) == {}


@pytest.mark.parametrize("then", [None, "Next", "Other"])
async def test_an_input_and_a_message_are_saved_while_a_decided_call_runs(where, then):
    gate = Gate()

    @tool(needs_approval=True)
    async def pay() -> str:
        return await gate.stage("Paid.")

    model = ScriptedModel(ToolCall("pay"), "Done.")
    chat = Store(where).bind(Agent("clerk", model=model, tools=[pay]), "chat")
    await chat.approve((await pause(chat, "Pay")).id)
    async with chat.session("Next") as session, trio.open_nursery() as nursery:
        nursery.start_soon(session.result)
        await gate.reached.wait()
        assert b"Next" in rows(where)["waiting"]
        session.send("And this")
        while b"And this" not in rows(where)["waiting"]:  # noqa: ASYNC110
            await trio.sleep(0.01)
        nursery.cancel_scope.cancel()
    gate.opened.set()
    said = texts((await chat.run(then)).continuation)
    assert said[3:] == ["Next", "And this", *["Other"] * (then == "Other"), "Done."]
    assert "waiting" not in rows(where)
