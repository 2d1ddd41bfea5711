"""A snapshot resumes the same after any store that keeps the meaning of its JSON."""

import json
import pathlib
import random
import shutil
import subprocess
import tracemalloc

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.helpers import agent, approve_all, gate, paused, step, stored
from tests.support.resaving import FRAGILE, check_resumes_the_same, fragile_flow
from trio_agents import ContinuationError, File, Snapshot, forum, stage

PROGRAMS = {
    "jq": ["jq", "--sort-keys", "."],
    "node": ["node", "-p", "JSON.stringify(JSON.parse(require('fs').readFileSync(0, 'utf8')))"],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_after_a_real_program(name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")

    def resave(data):
        return json.loads(subprocess.check_output(PROGRAMS[name], input=json.dumps(data).encode()))

    trio.run(check_resumes_the_same, FRAGILE, resave)


def respelled(data, choose):
    """Other JSON with the same meaning, as far as JavaScript can tell."""
    if isinstance(data, dict):
        return {key: respelled(data[key], choose) for key in choose.sample(list(data), len(data))}
    if isinstance(data, list):
        return [respelled(item, choose) for item in data]
    if isinstance(data, str):
        assert "\0" not in data and data.encode() is not None  # PostgreSQL would refuse it
    if type(data) in (int, float) and float(data).is_integer():
        return choose.choice([int(float(data)), float(data)])
    return data


texts = st.text(st.characters(codec=None) | st.sampled_from("\0$.\ud83d"), max_size=4)
numbers = st.integers(-(2**80), 2**80) | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | numbers | st.integers(-9, 9).map(float) | texts,
    lambda below: st.lists(below, max_size=3) | st.dictionaries(texts, below, max_size=4),
    max_leaves=8,
)


@pytest.mark.slow
@settings(max_examples=max(settings().max_examples // 2, 60))
@given(values, st.integers())
def test_after_any_order_of_keys_and_spelling_of_numbers(value, seed):
    value = json.loads(json.dumps(value))  # JSON itself joins two halves of a surrogate pair
    trio.run(
        check_resumes_the_same,
        value,
        lambda data: respelled(data, random.Random(seed)),
        clock=jumping(),
    )


def jumping():
    return trio.testing.MockClock(autojump_threshold=0)


@pytest.mark.parametrize("exact", [None, 7, "", "[]", '{"shared":[],"repairs":{"shared":3}}'])
async def test_damaged_repairs_are_refused(exact):
    data = (await paused(gate().run("go"))).to_jsonable()
    with pytest.raises(ContinuationError, match="'exact' key cannot be read"):
        Snapshot.from_jsonable(data | {"exact": exact})


async def test_a_version_2_snapshot_opens_whole():
    data = json.loads(pathlib.Path(__file__).with_name("snapshot_v2.json").read_text())
    snapshot, log = Snapshot.from_jsonable(data), []
    assert snapshot.to_jsonable() == data
    output = await fragile_flow(FRAGILE, log)(approve_all(snapshot))
    assert output == [(repr([FRAGILE] * 2), ascii(FRAGILE)), ["zebra", "ok", "ann", "odd"]]
    assert sorted(log) == [repr("ann"), repr("odd"), "pay"]


async def test_a_shared_file_is_stored_once_and_loaded_once():
    pdf = File.from_bytes(b"%PDF-" + random.Random(0).randbytes(30_000))
    questions, saved = [[f"Question {n}", pdf] for n in range(20)], []
    flow = agent("a", "ok", repeat=True).map(limit=20)
    await flow.run(questions, on_checkpoint=saved.append)
    assert max(len(json.dumps(snapshot.to_jsonable())) for snapshot in saved) < 60_000

    resumed = agent("a", "ok", repeat=True)
    await resumed.map(limit=20)(stored(saved[0]))
    files = [request.continuation.messages[0].parts[1] for request in resumed.model.requests]
    assert files == [pdf] * 20
    assert len(set(map(id, files))) <= 2  # one in the input, and one in the conversations


def big(name):
    async def body(_):
        return "x" * 100_000 + name

    return stage(body, name=name)


def looped(rounds):
    left = iter(range(rounds - 1, -1, -1))

    @stage
    async def is_done(_):
        return not next(left)

    return big("a").loop(until=is_done, feedback=big("b"), max_rounds=rounds)


@pytest.mark.parametrize("make", [looped, lambda n: forum(big("a"), captain=big("b"), rounds=n)])
async def test_earlier_rounds_are_not_kept(make):
    tracemalloc.start()
    try:
        await make(100)("")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2_000_000  # all the rounds would take ten


async def test_a_loop_resumes_in_its_round_and_judges_each_round_anew():
    log, verdicts = [], iter([False, False, False, True])

    @stage
    async def judge(_):
        verdict = next(verdicts)
        log.append(verdict)
        return verdict

    async def until(output):
        verdict = await judge(output)
        await gate()("go")
        return verdict

    flow = step("work", "same", log=log).loop(until=until)
    start = "go"
    for _ in range(4):
        start = approve_all(await paused(flow.run(start)))
        assert len(start.to_jsonable()["journal"][0]["outputs"]) == 1
    assert await flow(start) == "same"
    assert log == ["work", False] * 3 + ["work", True]


async def test_a_version_1_loop_resumes_in_the_middle_of_its_until():
    """The file was made by a release that kept every round, after three of them."""
    data = json.loads(pathlib.Path(__file__).with_name("loop_v1.json").read_text())
    log = []

    async def until(output):
        await step("judge", log=log)("same")
        return output == "www" and await gate()("go")

    assert await step("w", log=log).loop(until=until)(approve_all(Snapshot.from_jsonable(data)))
    assert not log
