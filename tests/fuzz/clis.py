"""What a coding CLI prints. An input is its output, and no process is started."""

import contextlib
import functools
import json
import os
import types
from unittest import mock

import trio.testing

from tests.coding.fakes import WIRES
from tests.fuzz.oracle import (
    TOOLS,
    as_lines,
    as_text,
    check_error,
    check_sendable,
    recordings,
    round_trip,
    run,
)
from trio_agents import AgentError, ContinuationError
from trio_agents.coding import Acp, Codex
from trio_agents.coding._clis import runner, tool_server
from trio_agents.messages import ToolResult


class Printed:
    """Stands for a command that prints ``data`` and exits with 0."""

    returncode, stderr = 0, b""

    def __init__(self, data, argv, **options):
        assert all(b"\0" not in os.fsencode(argument) for argument in argv)
        self._lines = iter([] if "ensure" in argv else data.split(b"\n"))
        self.lines = self
        self.stdin = trio.testing.MemorySendStream()

    def __aiter__(self):
        return self

    async def __anext__(self):
        for line in self._lines:
            return line
        raise StopAsyncIteration

    async def wait(self):
        return 0


async def two_turns(agent):
    continuation = None
    for _ in range(2):
        try:
            async with agent.session("Hi", continuation=continuation) as session:
                async for event in session:
                    as_text(event.to_jsonable())
        except AgentError as error:
            check_error(error)
            # A session that we stored ourselves must be one that we can resume.
            assert not (isinstance(error, ContinuationError) and "damaged" in str(error))
        continuation = round_trip(session.continuation)
    check_sendable(continuation.portable(), strictly=True)


def read(agent, data):
    def open_command(argv, **options):
        return contextlib.nullcontext(Printed(data, argv, **options))

    with mock.patch.object(runner, "open_command", open_command):
        run(two_turns, agent)


def outputs(wire):
    work = [*wire.start(), *wire.think("hm"), *wire.call("ls", "a"), *wire.say("Hi")]
    yield as_lines([*work, *wire.end("Hi")])
    yield as_lines(["a banner", *wire.start(), *wire.call("ls", "no", True), *wire.fail("no")])
    yield from (path.read_bytes() for path in recordings(f"cli/{wire.executable}/*/stdout.jsonl"))


def acp_outputs():
    def update(kind, /, **fields):
        params = {"sessionId": "s", "update": {"sessionUpdate": kind, **fields}}
        return {"method": "session/update", "params": params}

    hello = {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}}
    models = {"id": "model", "category": "model", "options": [{"options": [{"value": "m"}]}]}
    call = {"toolCallId": "c", "kind": "edit", "title": "Write", "rawInput": {"path": "a"}}
    options = [{"kind": kind, "optionId": kind} for kind in ("allow_once", "reject_once")]
    text = {"type": "text", "text": "Hi"}
    start = [
        {"id": 1, "result": hello},
        {"id": 2, "result": {"sessionId": "s", "configOptions": [models]}},
        {"id": 3, "result": {}},
        update("agent_thought_chunk", content=text),
        update("tool_call", **call),
        {
            "id": 0,
            "method": "session/request_permission",
            "params": {"toolCall": call, "options": options},
        },
        {"id": 1, "method": "fs/read_text_file"},
        update("tool_call_update", toolCallId="c", status="completed", content=[{"content": text}]),
        update("agent_message_chunk", content=text),
    ]
    usage = {"inputTokens": 3, "outputTokens": 1, "thoughtTokens": 1}
    yield as_lines([*start, {"id": 4, "result": {"stopReason": "end_turn", "usage": usage}}])
    spent = update("token_usage", usage=usage)
    yield as_lines([*start, spent, spent, {"id": 4, "result": {"stopReason": "end_turn"}}])
    yield as_lines([*start, {"id": 4, "error": {"code": -32000, "message": "No.", "data": {}}}])


def app_server_outputs():
    def notice(method, /, **params):
        return {"method": method, "params": {"threadId": "t", **params}}

    command = {"id": "c", "type": "commandExecution", "command": "ls"}
    counts = {"inputTokens": 3, "cachedInputTokens": 1, "outputTokens": 1}
    start = [
        {"id": 1, "result": {}},
        {"id": 2, "result": {"layers": [{"disabledReason": "It is not trusted."}]}},
        {"id": 3, "result": {"thread": {"id": "t"}}},
        {"id": 4, "result": {}},
        notice("item/completed", item={"id": "r", "type": "reasoning", "summary": ["Hm"]}),
        notice("item/started", item=command),
        notice("item/commandExecution/requestApproval", itemId="c", reason="Why") | {"id": 0},
        notice("item/completed", item=command | {"status": "declined", "exitCode": 1}),
        notice("item/completed", item={"id": "m", "type": "agentMessage", "text": "Hi"}),
        notice("thread/tokenUsage/updated", tokenUsage={"total": counts}),
    ]
    for turn in {"status": "completed"}, {"status": "failed", "error": {"message": "No."}}:
        yield as_lines([*start, notice("turn/completed", turn=turn)])


def call_tools(data):
    """What a CLI says to our tool server. Each answer is a line of JSON."""

    async def perform(call, withdrawn):
        as_text(call.arguments)
        return ToolResult(call.id, call.name, "Done")

    async def talk():
        requests = trio.testing.MemoryReceiveStream()
        requests.put_data(data + b"\n")
        requests.put_eof()
        server = tool_server.ToolServer(TOOLS, 10_000, types.SimpleNamespace(run=perform))
        await tool_server._Caller(server, trio.StapledStream(answers, requests)).serve()
        answers.close()

    answers = trio.testing.MemorySendStream()
    run(talk)
    for line in answers.get_data_nowait().splitlines():
        assert json.loads(line)["jsonrpc"] == "2.0"


def tool_requests():
    call = {"name": "f", "arguments": {"n": 1}, "_meta": {"progressToken": 1}}
    requests = [
        {"id": 1, "method": "initialize", "params": {"protocolVersion": "2025-06-18"}},
        {"id": 2, "method": "tools/list"},
        {"id": 3, "method": "tools/call", "params": call},
        {"method": "notifications/cancelled", "params": {"requestId": 3}},
        {"id": 4, "method": "ping"},
    ]
    return [as_lines(requests)]


TARGETS = {
    name: (functools.partial(read, wire.cls("coder", cwd=".")), functools.partial(outputs, wire))
    for name, wire in WIRES.items()
}
TARGETS["acp"] = functools.partial(read, Acp("coder", ["agent"], cwd=".", model="m")), acp_outputs
ASKING = Codex("coder", cwd=".", access="ask", project_settings=False)
TARGETS["app-server"] = functools.partial(read, ASKING), app_server_outputs
TARGETS["tool-server"] = call_tools, tool_requests
