import json
import os
import subprocess
import sys

import pytest
import trio

from tests.coding.fakes import WIRES, Fake
from tests.support.helpers import agent, paused
from trio_agents import CompositionError, ToolCall, tool
from trio_agents.middleware import Audit


@pytest.fixture
def path(tmp_path):
    return tmp_path / "audit.jsonl"


def entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def fill(path, count, key=None):
    await agent("a", "ok", repeat=True).map().run(["go"] * count, middleware=[Audit(path, key)])


async def test_each_line_is_there_before_its_effect(path):
    on_disk = []

    def reply(request):
        on_disk.append(entries(path)[-1]["type"])
        return [ToolCall("pay", {"to": "é\n\ud83d"})] if len(on_disk) == 1 else "Paid."

    async def pay(to: str) -> str:
        on_disk.append(entries(path)[-1]["arguments"])
        return "ok"

    await agent("a", reply, repeat=True, tools=[pay]).run("go", middleware=[Audit(path)])
    assert on_disk == ["request", {"to": "é\n\ud83d"}, "request"]
    assert entries(path)[0]["model"] == "scripted:model"
    assert Audit.verify(path) == entries(path)[-1]["hash"]
    assert os.name == "nt" or path.stat().st_mode & 0o077 == 0


async def test_decisions_are_written_with_what_was_decided(path):
    @tool(needs_approval=True)
    async def pay(amount: int) -> str:
        return "ok"

    calls = [ToolCall("pay", {"amount": 1}), ToolCall("pay", {"amount": 2})]
    payer = agent("a", calls, "Done.", tools=[pay], middleware=[Audit(path)])
    snapshot = await paused(payer("go"))
    one, two = snapshot.pending
    await payer(snapshot.approve(one.id, {"amount": 5}).deny(two.id, "Too much"))
    fields = "type", "approved", "reason", "edited"
    found = [[each.get(name) for name in fields] for each in entries(path)[1:-1]]
    assert sorted(found, key=str) == [
        ["call", None, None, None],
        ["decision", False, "Too much", []],
        ["decision", True, "", ["amount"]],
    ]
    assert [e["arguments"] for e in entries(path) if e["type"] == "call"] == [{"amount": 5}]


async def test_a_failed_write_stops_the_run_past_any_catch(path):
    ran = []

    def reply(request):
        path.unlink()
        path.mkdir()
        return ToolCall("pay")

    async def pay() -> None:
        ran.append(True)

    flow = agent("a", reply, tools=[pay]).retry(2).catch(Exception, lambda input, error: "hidden")
    with pytest.raises(OSError, match="so the run has stopped"):
        await flow.run("go", middleware=[Audit(path)])
    assert ran == []


@pytest.mark.parametrize("key", [None, "secret"])
@pytest.mark.parametrize(
    ("change", "number"),
    [
        (lambda a, b, c, d: [a, b.replace(b"scripted", b"scripteD"), c, d], 2),
        (lambda a, b, c, d: [a, b, c, d.replace(b'"request"', b'"call"')], 4),
        (lambda a, b, c, d: [b, c, d], 1),
        (lambda a, b, c, d: [a, b, d], 3),
        (lambda a, b, c, d: [a, b, b, c, d], 3),
        (lambda a, b, c, d: [a, b"\xffjunk", b, c, d], 2),
        (lambda a, b, c, d: [a, b[:30], c, d], 2),
        (lambda a, b, c, d: [a, c, b, d], 2),
    ],
)
async def test_verify_gives_the_first_bad_line(path, key, change, number):
    await fill(path, 4, key)
    path.write_bytes(b"\n".join(change(*path.read_bytes().splitlines())) + b"\n")
    with pytest.raises(ValueError, match=f"^The chain breaks at line {number}:"):
        Audit.verify(path, key)


async def test_a_chain_needs_its_key(path):
    await fill(path, 1, "secret")
    assert Audit.verify(path, b"secret")
    for other in None, "other":
        with pytest.raises(ValueError, match=r"line 1: .* the key"):
            Audit.verify(path, other)
    with pytest.raises(CompositionError, match="not empty"):
        Audit(path, "")


async def test_a_copy_saved_on_windows_is_the_same_log(path):
    await fill(path, 2)
    last = Audit.verify(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert Audit.verify(path) == last
    await fill(path, 1)
    assert Audit.verify(path) != last


async def test_a_torn_line_is_reported_and_the_log_goes_on(path):
    await fill(path, 2)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"^Part of line 2 .* torn"):
        Audit.verify(path)
    await fill(path, 2)
    lines = path.read_bytes().splitlines()
    last = json.loads(lines[3])["hash"]
    with pytest.raises(ValueError, match=f"^Part of line 2 .* others are sound, .* {last}"):
        Audit.verify(path)
    path.write_bytes(b"\n".join([*lines[:3], lines[3].replace(b"scripted", b"other")]))
    with pytest.raises(ValueError, match=r"line 2 .* breaks at line 4"):
        Audit.verify(path)


WRITER = """
import sys, trio
from trio_agents import Agent
from trio_agents.middleware import Audit
from trio_agents.testing import ScriptedModel
flow = Agent("b", model=ScriptedModel("ok", repeat=True), middleware=[Audit(sys.argv[1])]).map()
print(flush=True)
trio.run(flow, ["go"] * 100)
"""


@pytest.mark.slow
def test_runs_and_processes_share_a_file(path):
    with subprocess.Popen([sys.executable, "-c", WRITER, path], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        trio.run(fill, path, 100)
    assert len(entries(path)) == 200
    assert Audit.verify(path)


@pytest.mark.skipif(os.name == "nt", reason="needs flock")
async def test_a_write_waits_for_the_lock_and_can_be_cancelled(path):
    import fcntl

    with path.open("wb") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        with trio.move_on_after(0.2) as scope:
            await fill(path, 1)
    assert scope.cancelled_caught
    assert path.read_bytes() == b""


@pytest.mark.skipif(os.name == "nt", reason="the fake CLI is a script")
async def test_a_clis_own_calls_are_written_as_reported(path, tmp_path, monkeypatch):
    for folder in "bin", "repo":
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    fake = Fake(WIRES["claude"], tmp_path)
    coder = fake.agent([*fake.wire.start(), *fake.wire.call("ls", "a.py"), *fake.wire.end("Ok")])
    await coder.run("Go", middleware=[Audit(path)])
    launch, call = entries(path)
    assert (launch["type"], call["type"]) == ("request", "reported_call")
    assert call["arguments"] == {"command": "ls"}
