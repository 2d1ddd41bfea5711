import base64
import json
from functools import partial
from pathlib import Path

import httpx2
import pytest
import trio

from tests.mcp.helpers import PNG, cancel_when, use
from tests.support import procs
from tests.support.server import serve
from trio_agents import AgentError, CommandError, CompositionError, File, RunPaused, mcp, stage
from trio_agents.messages import Text
from trio_agents.processes import Sandbox

pytestmark = pytest.mark.slow


def text(value):
    return {"type": "text", "text": value}


async def test_every_page_of_tools_is_offered(fake):
    async with fake.connect({"pages": [["a"], [], ["b", "a"]]}, prefix="x_") as tools:
        assert [tool.name for tool in tools] == ["x_a", "x_b"]
        assert (await use(tools, "x_b")).text == "b"


async def test_a_list_of_tools_with_no_end_is_refused(fake):
    with pytest.raises(CommandError, match="more than 100 pages"):
        async with fake.connect({"endless": True}):
            pass


async def test_too_many_tools_are_refused(fake, monkeypatch):
    monkeypatch.setattr("trio_agents.mcp._client._MAX_TOOLS", 2)
    with pytest.raises(CommandError, match="more than 2 tools"):
        async with fake.connect({"pages": [["a", "b"], ["c"]]}):
            pass


async def test_answers_to_a_server_that_does_not_read_them_do_not_pile_up(fake, monkeypatch):
    monkeypatch.setattr("trio_agents.mcp._link._MAX_BACKLOG", 5)
    async with fake.connect() as tools:
        await use(tools, do="flood", value=100)
        await use(tools)
    assert 5 < len(fake.got(None)) < 50


async def test_a_server_without_tools_is_named_as_such(fake):
    with pytest.raises(CommandError, match="offers no tools"):
        async with fake.connect({"capabilities": {}}):
            pass


async def test_names_are_legal_distinct_and_independent_of_the_other_tools(fake):
    remote = ["notes.add", "notes_add", "n" * 90, "n" * 91]
    async with fake.connect({"pages": [remote]}) as tools:
        names = [tool.name for tool in tools]
        assert [(await use(tools, name)).text for name in names] == remote
    assert len(set(names)) == 4
    assert all(len(name) <= 64 and name.isidentifier() for name in names)
    async with fake.connect({"pages": [["notes.add"]]}) as [alone]:
        assert alone.name == names[0]


async def test_each_kind_of_result_reaches_the_model(fake):
    png = base64.b64encode(PNG).decode()
    mislabelled = {"type": "image", "data": png, "mimeType": "image/jpeg"}
    cases = [
        ({"content": [text("a"), text("b")]}, [Text("a\nb")]),
        ({"content": [text("see"), mislabelled]}, [Text("see"), File.from_bytes(PNG)]),
        ({"content": [], "structuredContent": {"n": 1}}, [Text('{"n":1}')]),
        ({"content": [text("Found")], "structuredContent": {"n": 1}}, [Text('Found\n{"n":1}')]),
        ({"content": [text('{"n": 1}')], "structuredContent": {"n": 1}}, [Text('{"n": 1}')]),
        ({"content": [text("hi")], "structuredContent": {"result": "hi"}}, [Text("hi")]),
        (
            {"content": [{"type": "resource", "resource": {"uri": "a://b", "text": "c"}}]},
            [Text("a://b:\nc")],
        ),
        (
            {"content": [{"type": "resource", "resource": {"uri": "a://b/c", "blob": png}}]},
            [File.from_bytes(PNG, name="c")],
        ),
    ]
    notes = [
        ({"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}, "audio/wav content was left"),
        ({"type": "image", "data": "A", "mimeType": "image/png"}, "image/png content was left"),
        ({"type": "resource_link", "uri": "a://b", "name": "b"}, "a://b"),
    ]
    async with fake.connect() as tools:
        for sent, seen in cases:
            result = await use(tools, do="result", value=sent)
            assert (list(result.parts), result.is_error) == (seen, False)
        for block, note in notes:
            assert note in (await use(tools, do="result", value={"content": [block]})).text


async def test_errors_reach_the_model_and_the_connection_goes_on(fake):
    async with fake.connect() as tools:
        for do, value, seen in [
            ("result", {"content": [text("no such note")], "isError": True}, "no such note"),
            ("error", {"code": -32000, "message": "quota"}, "quota"),
            ("result", {"content": "not a list"}, "content"),
        ]:
            result = await use(tools, do=do, value=value)
            assert result.is_error and seen in result.text
        assert (await use(tools)).text == "act"


async def test_approval_is_asked_by_the_servers_name_and_the_arguments(fake):
    def risky(name, arguments):
        return name == "notes.add" and arguments["value"] > 1

    async with fake.connect({"pages": [["notes.add"]]}, needs_approval=risky) as tools:
        await use(tools, tools[0].name, value=1)
        with pytest.raises(RunPaused):
            await use(tools, tools[0].name, value=2)
    async with fake.connect(needs_approval=True) as tools:
        with pytest.raises(RunPaused):
            await use(tools)
    assert len(fake.got("tools/call")) == 1


async def test_a_server_that_exits_at_once_gives_its_status_and_stderr():
    with trio.fail_after(8), pytest.raises(CommandError, match="setting missing") as caught:
        async with mcp.connect(["sh", "-c", 'echo "setting missing" >&2; exit 1']):
            pass
    assert caught.value.returncode == 1


async def test_a_server_that_exits_in_a_tool_fails_pending_and_later_calls(fake):
    async def fails(**arguments):
        with pytest.raises(CommandError, match=r"(?s)exited with status 1.*out of luck") as caught:
            await use(tools, **arguments)
        assert caught.value.returncode == 1

    with trio.fail_after(8):
        async with fake.connect() as tools:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(partial(fails, do="print", value="no answer"))
                await fake.called()
                await fails(do="exit")
            await fails()


async def test_a_missing_program_and_a_silent_one_are_errors(tmp_path):
    with pytest.raises(CommandError) as caught:
        async with mcp.connect([tmp_path / "absent"]):
            pass
    assert caught.value.returncode is None and "absent" in str(caught.value)
    with pytest.raises(CommandError, match="raise start_timeout"):
        async with mcp.connect(["sleep", "300"], env={"MARK": str(tmp_path)}, start_timeout=0.1):
            pass
    assert not procs.marked(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [("x" * 2000, "raise max_message"), ('{"jsonrpc":"2.0"', "invalid message")],
)
async def test_a_message_that_cannot_be_read_fails_the_call(fake, line, message):
    async with fake.connect(max_message=1000) as tools:
        with trio.fail_after(8), pytest.raises(CommandError, match=message):
            await use(tools, do="print", value=line)


async def test_cancelling_a_call_tells_the_server_and_its_late_answer_is_ignored(fake):
    async with fake.connect() as tools:
        await cancel_when(fake.called, partial(use, tools, do="hang"))
        assert (await use(tools)).text == "act"
    [notice] = fake.got("notifications/cancelled")
    assert notice["params"]["requestId"] == fake.got("tools/call")[0]["id"]


async def test_cancelling_the_whole_block_tells_the_server_too(fake):
    async def block():
        async with fake.connect() as tools:
            await use(tools, do="hang")

    for times in 1, 2, 3, 4:
        await cancel_when(partial(fake.called, times), block)
        assert len(fake.got("notifications/cancelled")) == times


async def test_a_server_that_reads_nothing_does_not_hold_up_cancellation(fake):
    async with fake.connect() as tools:
        await cancel_when(fake.called, partial(use, tools, do="deaf"))
        with trio.fail_after(4):  # the SDK would wait 5 s to be rid of its notice
            with trio.move_on_after(0.05):
                await use(tools, value="x" * 200_000)
            await trio.lowlevel.checkpoint()


async def test_the_blocks_exception_comes_out_alone_and_no_descendant_is_left(fake):
    with pytest.raises(KeyError):
        async with fake.connect() as tools:
            pids = json.loads((await use(tools, do="spawn")).text)["pids"]
            assert all(map(procs.alive, pids))
            raise KeyError
    assert not any(map(procs.alive, pids))
    with pytest.raises(AgentError, match=r"inside the connect\(\) block"):
        await use(tools)


async def test_cancelling_at_any_point_of_connecting_leaves_nothing(fake, tmp_path):
    for delay in 0, 0.005, 0.02, 0.04, 0.06, 0.08, 0.1:
        with trio.move_on_after(delay):
            async with fake.connect(env={"MARK": str(tmp_path)}):
                await trio.sleep_forever()
        assert not procs.marked(tmp_path)


@procs.needs_sandbox
async def test_a_sandbox_confines_the_server(fake, tmp_path):
    async with fake.connect(sandbox=Sandbox(write=[tmp_path])) as tools:
        await use(tools, do="write", value=str(tmp_path / "inside"))
    assert (tmp_path / "inside").exists()
    with pytest.raises(CommandError, match="Read-only file system"):
        async with fake.connect(sandbox=Sandbox(), cwd=tmp_path):  # it cannot write its log
            pass


async def test_a_stage_can_connect(fake):
    @stage
    async def inner(name: str) -> str:
        async with fake.connect() as tools:
            return (await use(tools, name)).text

    result = await inner.run("act")
    assert (result.output, result.usage.tool_calls) == ("act", 1)


@pytest.mark.parametrize(
    ("target", "keywords", "message"),
    [
        ("python server.py", {}, "as a list"),
        (Path("server"), {}, "as a list"),
        ([], {}, "as a list"),
        ("{url}", {"env": {}}, "for a command"),
        ("{url}", {"headers": {"key": "secret\n"}}, "'key' must be one line"),
        ("{url}", {"sandbox": Sandbox()}, "for a command"),
        ("{url}", {"auth": "token"}, "httpx2.Auth"),
        (["server"], {"headers": {}}, "for a URL"),
        (["server"], {"auth": httpx2.Auth()}, "for a URL"),
        (["server"], {"prefix": None}, "prefix"),
        (["server"], {"needs_approval": ["act"]}, "must be a function"),
    ],
)
async def test_misuse_is_refused_before_anything_starts(target, keywords, message):
    async with serve() as server:
        with pytest.raises(CompositionError, match=message):
            async with mcp.connect(server.url if target == "{url}" else target, **keywords):
                pass
    assert not server.connections


@pytest.mark.parametrize("env", [None, {"GIVEN": "by-name"}])
async def test_a_command_gets_only_a_few_variables_and_those_it_is_given(env, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-0123456789")
    monkeypatch.setenv("CUSTOMER", "Ada")
    monkeypatch.setenv("HOME", "/nowhere")
    with pytest.raises(CommandError, match="pass that in env=") as caught:
        async with mcp.connect(["sh", "-c", "env >&2; exit 1"], env=env):
            pass
    got = dict(line.split("=", 1) for line in caught.value.stderr.decode().splitlines())
    assert got.keys().isdisjoint({"OPENAI_API_KEY", "CUSTOMER"})
    assert (got["HOME"], got.get("GIVEN")) == ("/nowhere", env and "by-name")


async def test_a_command_s_keys_are_not_in_its_error():
    argv = ["sh", "-c", 'echo "$@ $GH_TOKEN" >&2', "-", "--api-key", "dummy-one-1"]
    with pytest.raises(CommandError, match=r"(?s)stderr.*\[hidden\]") as caught:
        async with mcp.connect([*argv, "db://me:dummy-two-2@db"], env={"GH_TOKEN": "dummy-3-3"}):
            pass
    assert "dummy" not in str(caught.value)
