import asyncio
import re
import signal
import sys

import pytest
import trio

from tests.coding.working import agent_for, call, results, results_of
from tests.support.procs import descendants, needs_sandbox, until
from trio_agents import Agent, CommandError, RunPaused, aio, tool
from trio_agents.coding import shell_tool, workspace
from trio_agents.coding._workspace import commands
from trio_agents.processes import Sandbox
from trio_agents.store import Store
from trio_agents.testing import ScriptedModel

pytestmark = pytest.mark.slow

SERVER = """
import socket
with socket.create_server(("127.0.0.1", 8123)) as server:
    print("Listening", end="", flush=True)
    while True:
        server.accept()[0].sendall(b"hello")
"""
CLIENT = "import socket; print(socket.create_connection(('127.0.0.1', 8123)).recv(5).decode())"


def shell(command, **arguments):
    return call("shell", command=command, **arguments)


def output(id=1, **arguments):
    return call("shell_output", id=id, **arguments)


@pytest.fixture(params=["bare", pytest.param("sandboxed", marks=needs_sandbox)])
def options(request, tmp_path):
    sandbox = Sandbox(write=[tmp_path]) if request.param == "sandboxed" else None
    before = descendants()
    yield {"access": "all", "needs_approval": False, "sandbox": sandbox}
    assert set(descendants()) <= set(before)


@pytest.fixture(params=["workspace", "shell_tool"])
def either(request, tmp_path):
    if request.param == "workspace":
        return workspace(tmp_path, access="all", needs_approval=False)
    return shell_tool(tmp_path, needs_approval=False)


@needs_sandbox
async def test_commands_share_one_sandbox_with_its_loopback(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin:/usr/bin:/bin")
    (root := tmp_path / "root").mkdir()
    (root / "server.py").write_text(SERVER)
    (root / "client.py").write_text(CLIENT)
    _, ready, answer, confined, ended, refused = await results(
        root,
        shell("echo shared > /tmp/note; python -S server.py", background=True),
        output(wait=20, until="Listening"),
        shell("python -S client.py; cat /tmp/note"),
        shell("grep -E 'CapEff|NoNewPrivs' /proc/self/status; ls /proc/self/fd; touch /var/tmp/x"),
        call("shell_end", id=1),
        shell("python -S client.py"),
        access="all",
        sandbox=Sandbox(write=[root]),
    )
    assert (ready.text, answer.text) == ("It is running.\nListening", "Exit code: 0\nhello\nshared")
    assert re.search(r"CapEff:\t0+\nNoNewPrivs:\t1\n0\n1\n2\n3\ntouch.*Read-only", confined.text)
    assert ended.text == "The command was ended." and "ConnectionRefused" in refused.text


@needs_sandbox
async def test_a_sandbox_may_hide_our_python_and_is_made_again_if_it_dies(tmp_path):
    sandbox = Sandbox(
        write=[tmp_path], hide=[f"{sys.base_prefix}/bin"] * (sys.base_prefix != "/usr")
    )
    server = "read _ _ _ server _ < /proc/$PPID/stat"  # the parent of this command's keeper
    calls = [
        shell(f"{server}; kill $server $PPID; echo alive"),
        shell(f"{server}; kill -9 $server"),
    ]
    calls += [shell("true"), shell("echo again")]
    first, *_, last = await results(tmp_path, calls, access="all", sandbox=sandbox)
    assert first.text == "Exit code: 0\nalive" and last.text.endswith("\nagain")


@needs_sandbox
@pytest.mark.parametrize(("was_there", "is_under_nohup"), [(True, False), (False, True)])
async def test_a_file_that_is_saved_while_the_sandbox_is_up_is_hidden_too(
    tmp_path, request, was_there, is_under_nohup
):
    def save():
        for _ in range(2):
            (tmp_path / "draft").write_text("invented")
            (tmp_path / "draft").replace(tmp_path / ".env")

    if was_there:
        save()
    if is_under_nohup:
        before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
        request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    sandbox = Sandbox(write=[tmp_path], hide=[tmp_path / ".env"])
    start = [shell("echo up; sleep 300", background=True), output(wait=20, until="up")]
    calls = [start, call("save"), shell("cat .env"), output(wait=20)]
    *_, seen, old = await results(tmp_path, *calls, tools=[save], access="all", sandbox=sandbox)
    assert "made anew" in seen.text and "invented" not in seen.text
    assert old.text == "Exit code: -15"


@needs_sandbox
async def test_a_file_that_alone_is_writable_stays_so_after_an_edit(tmp_path):
    (file := tmp_path / "f").write_text("one\n")
    edit = call("edit_file", path="f", old_str="one", new_str="two")
    calls = [shell("true"), call("read_file", path="f"), edit, shell("echo three >> f")]
    await results(tmp_path, calls, access="all", sandbox=Sandbox(write=[file]))
    assert file.read_text() == "two\nthree\n"


async def test_a_command_is_never_run_without_its_sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CommandError, match=r"bwrap|Linux"):
        await results(tmp_path, shell(": > made"), access="all", sandbox=Sandbox(write=[tmp_path]))
    assert not (tmp_path / "made").exists()


async def test_a_command_ends_with_its_tree_and_with_grace(tmp_path, options):
    tidy = "trap 'echo tidied | tee $NAME; exit' TERM; setsid sleep 300 & echo ready; wait"
    _, _, ended, _, _, late, done = await results(
        tmp_path,
        [shell(f"NAME=one; {tidy}", background=True), output(wait=20, until="ready")],
        call("shell_end", id=1),
        [shell(f"NAME=two; {tidy}", background=True), output(2, wait=20, until="ready")],
        shell("sleep 300", timeout=0.01),
        shell("setsid sleep 300 & cat; echo out; exit 3"),
        **options,
    )
    assert ended.text == "The command was ended.\ntidied"
    assert (late.text, late.is_error) == ("The command was ended after 0.01 seconds.", True)
    assert (done.text, (tmp_path / "two").read_text()) == ("Exit code: 3\nout", "tidied\n")


async def test_cancellation_ends_every_command(tmp_path, options):
    calls = [shell("sleep 300", background=True), shell(": > started; sleep 300")]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(agent_for(tmp_path, calls, **options), "Go")
        await until((tmp_path / "started").exists)
        nursery.cancel_scope.cancel()


async def test_a_pause_ends_commands_and_the_model_is_told_which(tmp_path):
    before = descendants()
    agent = agent_for(
        tmp_path,
        [shell("sleep 300", background=True), shell("true", background=True), output(2, wait=20)],
        call("deploy"),
        [output(), shell("sleep 301", background=True)],
        tools=[tool(lambda: "Done", name="deploy", needs_approval=True)],
        access="all",
        needs_approval=False,
    )
    job = Store(tmp_path / "db").bind(agent, "job")
    with pytest.raises(RunPaused) as paused:
        await job.run("Go")
    assert set(descendants()) <= set(before)
    await job.approve(paused.value.snapshot.pending[0].id)
    await job.run()
    *_, told, gone, again = results_of(agent)
    assert told.text.endswith("that you need.\n1: sleep 300")
    assert "no longer kept" in gone.text and "id=3" in again.text


@pytest.mark.parametrize(
    ("sandbox", "rule", "expected"),
    [
        (None, None, True),
        (Sandbox(network=True), None, True),
        (Sandbox(), True, True),
        (None, lambda command: command == "true", True),
        (None, lambda command: command != "true", False),
        pytest.param(Sandbox(), None, False, marks=needs_sandbox),
    ],
)
async def test_which_commands_need_approval(tmp_path, sandbox, rule, expected):
    asked = []
    agent = agent_for(tmp_path, shell("true"), access="all", sandbox=sandbox, needs_approval=rule)
    await agent.run("Go", approver=lambda call: bool(asked.append(call)))
    assert bool(asked) == expected


async def test_an_interrupted_command_gives_its_output_so_far(tmp_path, either):
    command = "echo 'FAILED test_x'; : > started; sleep 300"
    agent = Agent("a", model=ScriptedModel(shell(command), "OK"), tools=[either])
    async with agent.session("Go") as session, trio.open_nursery() as nursery:

        @nursery.start_soon
        async def steer():
            await until((tmp_path / "started").exists)
            session.send("Stop. What failed?", interrupt=True)

        async for _ in session:
            pass
    [result] = results_of(agent)
    assert result.is_error and result.text.endswith("so far:\nFAILED test_x")


async def test_the_middle_of_long_output_can_be_read_and_searched(either):
    calls = [shell("seq 300000"), output(pattern="^150000$"), output(offset=777, limit=2)]
    agent = Agent("a", model=ScriptedModel(*calls, "OK"), tools=[either])
    await agent("Go")
    cut, found, paged = (each.text for each in results_of(agent))
    before, line = re.search(r"(\d+)\n\d*\n\[.*shell_output\(id=1, offset=(\d+)", cut).groups()
    assert len(cut) < 20_100 and int(line) == int(before) + 1
    assert found == "Exit code: 0\n150000:150000"
    assert paged == "Exit code: 0\n777\t777\n778\t778\n[There is more. Go on with offset=779.]"


async def test_output_and_running_commands_have_limits(tmp_path, monkeypatch):
    for name, limit in {"KEPT": 1000, "_KEPT_OF_FINISHED": 1500, "MAX_RUNNING": 1}.items():
        monkeypatch.setattr(commands, name, limit)
    _, _, old, tail, _, refused = await results(
        tmp_path,
        [shell("seq 9999"), shell("seq 9999"), output(1), output(2, offset=1, limit=1)],
        [shell("sleep 300", background=True), shell("sleep 301", background=True)],
        access="all",
        needs_approval=False,
    )
    assert "no longer kept" in old.text and "End one of [3]" in refused.text
    assert "from line 9800.\n9800\t9800\n" in tail.text


def test_it_works_from_asyncio(tmp_path):
    calls = [shell("echo up; sleep 300", background=True), output(wait=20, until="up")]
    agent = agent_for(tmp_path, calls, access="all", needs_approval=False)

    async def main():
        return await aio.call(agent, "Go")

    before = descendants()
    assert asyncio.run(main()) == "OK"
    assert results_of(agent)[-1].text == "It is running.\nup"
    assert set(descendants()) <= set(before)


async def test_output_and_errors_come_in_the_order_printed(tmp_path, options):
    command = "for n in $(seq 300); do echo out; echo error >&2; done"
    [result] = await results(tmp_path, shell(command), **options)
    assert result.text == "Exit code: 0" + "\nout\nerror" * 300
