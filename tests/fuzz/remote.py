"""Services that take several calls: batch jobs, uploads, and both sides of A2A.

For a client, an input is the JSON replies that it gets, one to a line. There is no socket.
"""

import contextlib
import json
import logging
from collections import deque
from unittest import mock

import httpx2
import sqlalchemy as sa
import trio

from tests.a2a import helpers as remote
from tests.fuzz import whole
from tests.fuzz.oracle import (
    MODELS,
    as_lines,
    as_text,
    check_error,
    check_sendable,
    round_trip,
    run,
)
from trio_agents import Agent, AgentError, File, a2a
from trio_agents._http import pool
from trio_agents.middleware import open_batch, open_sources
from trio_agents.models import Anthropic, Gemini, OpenAI, OpenAIChat
from trio_agents.store._tables import RUNS

URL = "http://agent.invalid"
PDF = File.from_bytes(b"%PDF-1.4 a report", name="report.pdf")
PNG = {"raw": "iVBORw0KGgo=", "mediaType": "image/png", "filename": "a.png"}
# Without their tool calls, so that one reply ends the run.
CHAT = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
RESPONSE = whole.RESPONSE | {"output": whole.RESPONSE["output"][:-1]}
MESSAGE = whole.MESSAGE | {"content": whole.MESSAGE["content"][:-1], "stop_reason": "end_turn"}
GENERATED = {"candidates": [whole.CANDIDATE | {"content": {"parts": whole.PARTS[:-1]}}]}


class Canned:
    """A line of the pool that answers each request with the next reply, and at last with a 404."""

    is_ready = False

    def __init__(self, replies):
        self._replies = replies
        self._body = b""

    async def send(self, request):
        async for _ in request.stream:
            pass
        await trio.lowlevel.checkpoint()
        if not self._replies:
            self._body = b"{}"
            return 404, []
        if request.url != URL or request.headers["accept"] != "text/event-stream":
            self._body = self._replies.popleft()
            return 200, [(b"content-type", b"application/json")]
        self._body = b"".join(b"data: %b\n\n" % reply for reply in self._replies)
        self._replies.clear()
        return 200, [(b"content-type", b"text/event-stream")]

    async def receive(self):
        body, self._body = self._body, b""
        return body

    @property
    def is_spent(self):
        return not self._body

    async def end_response(self):
        return False

    async def aclose(self):
        pass


def client(use):
    def target(data):
        replies = deque(data.split(b"\n"))
        with (
            mock.patch.object(pool, "_new_line", lambda url: Canned(replies)),
            mock.patch.object(logging.Logger, "handle"),  # what is left behind is warned of
        ):
            return run(use, data)

    return target


async def attempt(agent, **options):
    """Say whether it succeeded. Either way, what it leaves can be stored and sent."""
    try:
        async with agent.session("Hi", **options) as session:
            async for event in session:
                as_text(event.to_jsonable())
            await session.result()
    except AgentError as error:
        check_error(error)
        return False
    check_sendable(round_trip(session.continuation).portable())
    return True


def through(cls, open_middleware):
    async def use(data):
        async with open_middleware() as middleware:
            return await attempt(Agent("a", model=MODELS[cls]), middleware=[middleware])

    return client(use)


def openai_jobs():
    job = {"id": "b", "status": "completed", "output_file_id": "o", "error_file_id": "e"}
    failure = {"error": {"code": "batch_expired", "message": "Late."}}
    for response in [
        {"status_code": 200, "body": RESPONSE},
        {"status_code": 200, "body": CHAT},
        {"status_code": 429, "request_id": "r", "body": failure},
    ]:
        results = [{"custom_id": "0", "response": response}, {"custom_id": "1"} | failure]
        yield as_lines([{"id": "i"}, {"id": "b"}, {"status": "in_progress"}, job, *results])
    yield as_lines([{"id": "i"}, job, {"status": "failed", "errors": {"data": [failure["error"]]}}])


def anthropic_jobs():
    job = {"id": "b", "processing_status": "ended", "request_counts": {"expired": 0}}
    failure = {"request_id": "r", "error": {"type": "overloaded_error", "message": "Busy."}}
    for result in [
        {"type": "succeeded", "message": MESSAGE},
        {"type": "errored", "error": failure},
        {"type": "expired"},
    ]:
        yield as_lines([job, job, {"custom_id": "0", "result": result}])


def gemini_jobs():
    job = {"name": "batches/b", "metadata": {"state": "BATCH_STATE_SUCCEEDED"}}
    for result in {"response": GENERATED}, {"error": {"code": 8, "message": "Quota."}}:
        result |= {"metadata": {"custom_id": "0"}}
        inline = {"inlinedResponses": {"inlinedResponses": [result]}}
        yield as_lines([job, job | {"response": inline}])
        yield as_lines([job, job | {"response": {"responsesFile": "files/o"}}, result])


def batch(data):
    for cls in OpenAI, OpenAIChat, Anthropic, Gemini:
        through(cls, open_batch)(data)


def sources(data):
    for cls in OpenAI, Anthropic:
        through(cls, lambda: open_sources(PDF))(data)


def uploads():
    for reply in RESPONSE, MESSAGE:
        yield as_lines([{"id": "file-1", "status": "processed"}, reply, {"deleted": True}])


async def call_remote(data):
    try:
        async with a2a.connect(URL) as agent:
            return await attempt(agent)
    except AgentError as error:
        check_error(error)
        return False


def remote_answers():
    about = {"description": "Far away.", "skills": [{"description": "Adds."}]}
    streams, polled = (remote.card(URL, streaming).body | about for streaming in (True, False))
    parts = ["Hi", {"data": {"a": 1}}, PNG, {"url": "https://example.com/a.pdf"}]
    done = remote.task("COMPLETED", artifacts=[{"artifactId": "a", "parts": [{"text": "Hi"}]}])
    pieces = [remote.piece(*parts), remote.piece("!", append=True, lastChunk=True)]
    yield as_lines([streams, remote.STARTED, *pieces, remote.changed("COMPLETED", "Done.")])
    yield as_lines([streams, remote.STARTED, remote.changed("INPUT_REQUIRED", "Which?")])
    yield as_lines([streams, remote.result(message=remote.message(*parts))])
    yield as_lines([streams, {"error": {"code": -32603, "message": "No."}}])
    yield as_lines([polled, remote.STARTED, remote.result(**done)])


async def serve_calls(data):
    """Here an input is requests. ``"$task"`` stands for the id of the latest task."""
    for flow in remote.clerk([]), remote.double:
        task = b'"none"'
        async with a2a.serve(flow, url=URL, approvals=True) as app:
            http = httpx2.AsyncClient(transport=httpx2.ASGITransport(app))
            for line in data.split(b"\n")[:5]:
                body = line.replace(b'"$task"', task)
                with trio.move_on_after(1000):  # a subscription can last
                    response = await http.post(URL, content=body, headers={"a2a-version": "1.0"})
                    assert response.status_code < 500
                    events = response.text.removeprefix("data: ").split("\n\ndata: ")
                    first, *_ = map(json.loads, events)
                    assert first.get("error", {}).get("code") != -32603, "an internal error"
                    with contextlib.suppress(KeyError):
                        task = as_text(first["result"]["task"]["id"]).encode()


def served(data):
    with mock.patch.object(logging.Logger, "handle"):
        run(serve_calls, data)


def requests():
    def request(method, **params):
        return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}

    def send(method, *parts, **ids):
        message = remote.message(*parts, role="ROLE_USER", **ids)
        return request(method, message=message, configuration={"historyLength": 1})

    listing = {"pageSize": 1, "statusTimestampAfter": "2020-01-01T00:00:00Z", "pageToken": ""}
    approval = send("SendMessage", {"data": {"approved": True}}, taskId="$task")
    yield as_lines([send("SendMessage", "Hi", PNG), approval, request("GetTask", id="$task")])
    order = send("SendStreamingMessage", {"data": {"item": "a", "count": 1}})
    yield as_lines([order, request("ListTasks", **listing), request("CancelTask", id="$task")])
    yield as_lines([order, request("SubscribeToTask", id="$task")])


async def reread(data):
    """Store a paused task, replace its history and outcome with ``data``, and ask for it.

    Gives what they were, and the answer.
    """
    store = remote.simulated()
    async with a2a.serve(remote.clerk([]), url=URL, store=store) as app:
        http = httpx2.AsyncClient(transport=httpx2.ASGITransport(app))

        async def call(method, **params):
            body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            return (await http.post(URL, json=body, headers={"a2a-version": "1.0"})).json()

        def replace(connection):
            note, outcome = connection.execute(sa.select(RUNS.c.note, RUNS.c.outcome)).one()
            if data is not None:
                new_note, _, new_outcome = data.partition(b"\n")
                connection.execute(RUNS.update().values(note=new_note, outcome=new_outcome))
            return note + b"\n" + outcome

        sent = await call("SendMessage", message=remote.message("Hi", PNG, role="ROLE_USER"))
        stored = await store._database.transact(replace)
        return stored, await call("GetTask", id=sent["result"]["task"]["id"])


def stored_task(data):
    """However it is damaged, its caller gets the task or one of the protocol's errors."""
    with mock.patch.object(logging.Logger, "handle"):
        _, answer = run(reread, data)
    assert "error" in answer or answer["result"]["status"]["state"] == "TASK_STATE_INPUT_REQUIRED"


TARGETS = {
    "a2a-task": (stored_task, lambda: [run(reread, None)[0]]),
    "batch": (batch, lambda: [*openai_jobs(), *anthropic_jobs(), *gemini_jobs()]),
    "uploads": (sources, uploads),
    "a2a-client": (client(call_remote), remote_answers),
    "a2a-server": (served, requests),
}
