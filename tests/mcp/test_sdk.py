"""Each side against the official SDK's other side, over HTTP in this process."""

import base64
import contextlib
import json
from functools import partial

import pytest
import trio
from mcp import Client, MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError as SdkToolError

from tests.a2a.helpers import double
from tests.mcp.helpers import PNG, cancel_when, hosting, use
from tests.services.fakes import FakeOpenAI
from tests.services.things import analyst
from trio_agents import Agent, Budget, CompositionError, Context, File, ToolCall, mcp, stage, tool
from trio_agents.middleware import Blocked, Guard, open_batch
from trio_agents.testing import ScriptedModel

# The SDK's own HTTP client does this.
sdk_client = pytest.mark.filterwarnings(
    "ignore:Async generator .* was garbage collected:ResourceWarning"
)


class Slow:
    def __init__(self):
        self.started, self.ended = trio.Event(), trio.Event()

    async def wait(self, input: str) -> str:
        self.started.set()
        try:
            await trio.sleep_forever()
        finally:
            self.ended.set()


@contextlib.asynccontextmanager
async def client_of(*stages, mode="auto", **options):
    app = mcp.server(*stages, **options).http_app()
    async with hosting(app) as url, Client(url, mode=mode) as client:
        yield client


async def test_our_client_uses_the_sdks_server():
    sdk, slow = MCPServer("sdk", log_level="CRITICAL"), Slow()
    sdk.tool()(slow.wait)

    @sdk.tool()
    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        if a < 0:
            raise SdkToolError("too small")
        return a + b

    @sdk.tool()
    async def picture() -> Image:
        return Image(data=PNG, format="png")

    async with hosting(sdk.streamable_http_app()) as url, mcp.connect(url) as tools:
        assert (tools[1].description, tools[1].parameters["required"]) == (add.__doc__, ["a", "b"])
        await cancel_when(slow.started.wait, partial(use, tools, "wait", input=""))
        with trio.fail_after(8):
            await slow.ended.wait()
        assert (await use(tools, "add", a=1, b=2)).text == "3"
        assert list((await use(tools, "picture")).parts) == [File.from_bytes(PNG)]
        refused = await use(tools, "add", a=-1, b=2)
        assert refused.is_error and "too small" in refused.text


@sdk_client
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_sdks_client_uses_our_server_and_cancels_a_run(mode):
    slow = Slow()
    async with client_of(double, stage(slow.wait), mode=mode) as client:
        listed, _ = (await client.list_tools()).tools
        assert (listed.name, listed.description) == ("double", "Double an order.")
        assert listed.input_schema["required"] == ["item", "count"]
        await cancel_when(slow.started.wait, partial(client.call_tool, "wait", {"input": ""}))
        with trio.fail_after(8):
            await slow.ended.wait()
        result = await client.call_tool("double", {"item": "tea", "count": 2})
        assert result.structured_content == {"item": "tea", "count": 4}
        assert json.loads(result.content[0].text) == result.structured_content


@sdk_client
async def test_what_the_client_is_told_of_failures(caplog):
    @stage
    async def broken(input: str) -> str:
        raise OSError("the password is dummy")

    @tool(needs_approval=True)
    async def refund() -> str:
        raise AssertionError

    model = ScriptedModel(ToolCall(id="c", name="refund", arguments={}))
    async with client_of(double, broken, Agent("clerk", model=model, tools=[refund])) as client:
        for name, arguments, told in [
            ("double", {"item": "tea", "count": "2"}, "expected an integer"),
            ("broken", {"input": ""}, "broken failed with OSError. See the server's log."),
            ("clerk", {"input": "hi"}, "refund, which needs approval"),
        ]:
            result = await client.call_tool(name, arguments)
            assert result.is_error and told in result.content[0].text
            assert "password" not in result.content[0].text
        with pytest.raises(MCPError, match="no tool called 'absent'"):
            await client.call_tool("absent", {})
    assert "the password is dummy" in caplog.text


@sdk_client
async def test_files_and_odd_text_come_through():
    pdf, note = File.from_bytes(b"%PDF-1", name="a b.pdf"), File.from_bytes(b"hi")

    @stage
    async def report(input: str) -> list:
        return ["half \ud83d", File.from_bytes(PNG), pdf, note]

    async with client_of(report.as_tool(name="files", description="Make files.")) as client:
        words, image, blob, text = (await client.call_tool("files", {"input": ""})).content
    assert (words.text, text.resource.text) == ("half \ufffd", "hi")
    assert (base64.b64decode(image.data), base64.b64decode(blob.resource.blob)) == (PNG, pdf.data)


async def test_each_call_is_a_run_of_its_own_even_if_the_server_is_inside_one():
    @tool
    async def again() -> str:
        return ""

    once = Agent("once", model=ScriptedModel("hello", repeat=True))
    calls = ScriptedModel(ToolCall(id="c", name="again", arguments={}), repeat=True)
    server = mcp.server(once, Agent("twice", model=calls, tools=[again]), budget=Budget(requests=1))

    @stage
    async def host(name: str) -> list:
        async with hosting(server.http_app()) as url, mcp.connect(url) as tools:
            return [(await use(tools, n, input="hi")).text for n in ("once", "once", "twice")]

    result = await host.run("")
    assert result.output[:2] == ["hello", "hello"] and "BudgetExceeded" in result.output[2]
    assert result.usage.requests == 6  # those of `use` alone


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([], "at least one"),
        ([double, double], "Duplicate tool name 'double'"),
        ([print], "Wrap a function"),
        ([double.as_tool(needs_approval=True)], "Leave out needs_approval"),
    ],
)
def test_what_cannot_be_served_is_refused(stages, message):
    with pytest.raises(CompositionError, match=message):
        mcp.server(*stages)


@sdk_client
async def test_owners_questions_and_guards_in_a_served_stage():
    def check(text):
        if text == "rude":
            raise Blocked("Be polite.")

    bot = Agent("bot", model=ScriptedModel("Hello", repeat=True), middleware=[Guard(input=check)])

    @stage(conversation=bot)
    async def desk(text: str, ctx: Context) -> str:
        answer = await ctx.ask("Well?", str if text == "open" else bool)
        return f"{ctx.owner} {answer} {await bot(text)}"

    @stage
    async def host(text):
        async with client_of(desk, approver=lambda call: True) as client:
            return [await client.call_tool("desk", {"input": word}) for word in text.split()]

    results = (await host.run("hi rude open", owner="the host")).output
    assert [(result.is_error, result.content[0].text) for result in results] == [
        (False, "None True Hello"),
        (True, "Be polite."),
        (True, "desk stopped before ask, which needs approval or an answer."),
    ]


async def test_a_served_stage_waits_for_its_job_as_no_client_could_resume_it():
    fake = FakeOpenAI()
    async with open_batch(wait=False, gather=0, poll=0) as batch:
        app = mcp.server(analyst(fake), middleware=[batch]).http_app()
        async with hosting(app) as url, mcp.connect(url) as tools:
            assert (await use(tools, "analyst", input="one")).text == "You asked: one"
    assert not fake.leftovers()
