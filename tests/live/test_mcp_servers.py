"""Our client against the MCP project's own filesystem, git and everything servers."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
from functools import partial
from pathlib import Path

import pytest

from tests.live.programs import mcp_servers
from tests.mcp.helpers import PNG, use
from tests.support import procs
from tests.support.helpers import agent, only, read
from trio_agents import File, Progress, ToolCall, mcp
from trio_agents.messages import Text
from trio_agents.processes import Sandbox, open_command

pytestmark = pytest.mark.timeout(900)  # the first test may have to install them

# The everything server has no option to keep it off the other interfaces.
ON_LOOPBACK = """
const {Server} = require("net"), listen = Server.prototype.listen;
Server.prototype.listen = function (port, ready) {
  return listen.call(this, port, "127.0.0.1", () => { ready(); console.log("ready"); });
};
"""


@pytest.fixture(scope="session")
def installed():
    return mcp_servers()


def environment(folder, base=None):
    places = [folder / "node_modules/.bin", folder / "node/bin", os.environ["PATH"]]
    return {**(base or {}), "PATH": os.pathsep.join(map(str, places))}


@pytest.fixture
def env(installed, tmp_path_factory):
    return environment(installed, {"HOME": str(tmp_path_factory.mktemp("home"))})


async def test_the_filesystem_server_gives_each_result_once(env, tmp_path, caplog):
    picture = PNG + random.Random(0).randbytes(480_000)
    (tmp_path / "big.png").write_bytes(picture)
    note = str(tmp_path / "note.txt")
    async with mcp.connect(["mcp-server-filesystem", tmp_path], env=env) as tools:
        assert not (await use(tools, "write_file", path=note, content="héllo\n")).is_error
        assert (await use(tools, "read_text_file", path=note)).parts == (Text("héllo\n"),)
        image = await use(tools, "read_media_file", path=str(tmp_path / "big.png"))
        assert image.parts == (File.from_bytes(picture),)
        tree = await use(tools, "directory_tree", path=str(tmp_path))
        assert [entry["name"] for entry in json.loads(tree.text)] == ["big.png", "note.txt"]
        missing = await use(tools, "read_text_file", path=str(tmp_path / "absent"))
        assert missing.is_error and "ENOENT" in missing.text
    assert not caplog.records


@procs.needs_sandbox
async def test_a_sandbox_makes_the_filesystem_server_read_only(env, tmp_path):
    (note := tmp_path / "note.txt").write_text("kept")
    argv = ["mcp-server-filesystem", tmp_path]
    async with mcp.connect(argv, cwd=tmp_path, env=env, sandbox=Sandbox()) as tools:
        assert (await use(tools, "write_file", path=str(note), content="lost")).is_error
        assert (await use(tools, "read_text_file", path=str(note))).text == "kept"


async def test_the_git_server_commits(installed, env, tmp_path, caplog):
    make_repository(tmp_path, env)
    argv = [installed / "python/bin/mcp-server-git", "--repository", tmp_path]
    async with mcp.connect(argv, env=env) as tools:
        git = partial(use, tools, repo_path=str(tmp_path))
        assert "a.txt" in (await git("git_status")).text
        await git("git_add", files=["a.txt"])
        assert not (await git("git_commit", message="Add a file")).is_error
        assert (await git("git_log")).text.count("Add a file") == 1
        assert (await git("git_show", revision="absent")).is_error
    assert not caplog.records


def make_repository(folder, env):
    (folder / "a.txt").write_text("a\n")
    Path(env["HOME"], ".gitconfig").write_text(
        "[user]\nname = test\nemail = test@example.invalid\n"
    )
    for arguments in ["init", "-q"], ["commit", "-qm", "Start", "--allow-empty"]:
        subprocess.run(["git", *arguments], cwd=folder, env=env, check=True)


async def check_everything(tools):
    assert "simulate-research-query" not in [tool.name for tool in tools]  # it needs a task
    assert (await use(tools, "echo", message="hi")).text == "Echo: hi"
    assert (await use(tools, "get-sum", a="x")).is_error
    parts = (await use(tools, "get-tiny-image")).parts
    assert [part.media_type for part in parts if isinstance(part, File)] == ["image/png"]
    weather = await use(tools, "get-structured-content", location="Chicago")
    assert "temperature" in json.loads(weather.text)
    assert "demo://" in (await use(tools, "get-resource-links", count=2)).text
    call = ToolCall("trigger-long-running-operation", {"duration": 0.3, "steps": 3})
    events = await read(agent("user", call, "done", tools=tools).session("go"))
    assert [event.value["progress"] for event in only(Progress, events)] == [1, 2, 3]
    [reader] = [tool.name for tool in tools if tool.name.startswith("read_resource")]
    resources = json.loads((await use(tools, reader)).text)["resources"]
    assert any("uri_template" in each for each in resources)
    assert "# Everything" in (await use(tools, reader, uri=resources[0]["uri"])).text
    # The server adds this tool after the greeting, and says that its list has changed.
    user = agent("user", ToolCall("trigger-elicitation-request"), "done", tools=[tools.toolset])
    await user("go")
    assert "Everything Server" in user.model.requests[0].instructions
    return user.model.requests[1].continuation.messages[-1].results[0].text


async def test_the_everything_server_over_stdio(env, caplog):
    async with mcp.connect(["mcp-server-everything", "stdio"], env=env) as tools:
        assert "declined" in await check_everything(tools)
    [warning] = caplog.records
    assert "simulate-research-query" in warning.message


async def test_the_everything_server_over_http_and_across_a_restart(env, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (preload := tmp_path / "loopback.cjs").write_text(ON_LOOPBACK)
    env |= {"PORT": str(port), "NODE_OPTIONS": f"--require={preload}"}

    async def answer(question, schema):
        return {"name": "Tester"}

    async def start(stack):
        opening = open_command(["mcp-server-everything", "streamableHttp"], env=env)
        server = await stack.enter_async_context(opening)
        while await server.lines.receive() != b"ready":
            pass
        return server

    async with contextlib.AsyncExitStack() as stack:
        first = await start(stack)
        async with mcp.connect(f"http://127.0.0.1:{port}/mcp", elicit=answer) as tools:
            assert "Name: Tester" in await check_everything(tools)
            os.kill(first.pid, signal.SIGKILL)
            await first.wait()
            async with contextlib.AsyncExitStack() as second:
                await start(second)
                assert (await use(tools, "echo", message="again")).text == "Echo: again"
