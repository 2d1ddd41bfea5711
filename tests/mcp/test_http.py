"""The client against a scripted server of the era of sessions."""

import gc
import json
from functools import partial

import pytest
import trio

from tests.mcp.helpers import Script, answer, cancel_when, use
from tests.support import procs
from tests.support.server import DROP, KEY, PARK, Response, serve
from trio_agents import AgentError, mcp


@pytest.fixture(autouse=True)
def no_generator_is_left():
    yield
    gc.collect(1)  # Trio warns of each


async def test_headers_go_with_every_request_and_the_session_is_ended():
    async with (
        serve(script := Script(), repeat=True) as server,
        mcp.connect(server.url, headers={"Authorization": "Bearer dummy"}) as tools,
    ):
        assert (await use(tools)).text == "ok"
    assert {request.headers["authorization"] for request in script.requests} == {"Bearer dummy"}
    [call], last = script.got("tools/call"), script.requests[-1]
    assert (call.headers["mcp-protocol-version"], call.headers["cookie"]) == (
        "2025-11-25",
        "node=1",
    )
    assert (last.body, last.headers["mcp-session-id"]) == (b"", "old")


def refusal(status, code, message):
    return Response(
        {"jsonrpc": "2.0", "id": 1, "error": {"code": code, "message": message}}, status
    )


@pytest.mark.parametrize(
    "stale",
    [
        Response("no such session", 404),
        refusal(400, -32000, "Bad Request: No valid session ID provided"),
        Response(status=400),
        Response("Session not found", 401),
    ],
)
async def test_after_a_restart_concurrent_calls_share_one_new_session(stale):
    async def call():
        assert (await use(tools)).text == "ok"

    async with serve(script := Script(), repeat=True) as server, mcp.connect(server.url) as tools:
        script.session, script.stale = "new", stale
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(call)
    _, again = script.got("initialize")
    assert "mcp-session-id" not in again.headers
    assert len(script.got("notifications/initialized")) == 2
    assert [r.headers["mcp-session-id"] for r in script.got("tools/call")].count("new") == 3


async def test_a_400_that_is_about_the_call_goes_to_the_model_and_keeps_the_session():
    script = Script(lambda request: refusal(400, -32602, "session_name is required"))
    async with serve(script, repeat=True) as server, mcp.connect(server.url) as tools:
        assert "session_name is required" in (await use(tools)).text
    assert (len(script.got("tools/call")), len(script.got("initialize"))) == (1, 1)


async def test_a_request_is_repeated_only_once():
    script = Script(lambda request: Response(status=404))
    async with serve(script, repeat=True) as server, mcp.connect(server.url) as tools:
        with pytest.raises(AgentError, match="lost our session twice"):
            await use(tools)
    assert len(script.got("tools/call")) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (DROP, "could not be reached"),
        ([b": working\n\n", DROP], "before it answered"),
        ([], "before it answered"),
        (Response("expired", 401), "HTTP 401 with 'expired'. Check headers="),
        (Response("x" * 2000), "raise max_message"),
        (["x" * 2000, PARK], "raise max_message"),
        (["<html>", PARK], "invalid message"),
    ],
)
async def test_a_call_with_no_answer_fails_at_once_and_the_next_works(reply, message):
    async with (
        serve(script := Script(lambda request: reply), repeat=True) as server,
        mcp.connect(server.url + "/?key=secret", max_message=1000) as tools,
    ):
        with trio.fail_after(8), pytest.raises(AgentError, match=message) as caught:
            await use(tools)
        script.on_call = lambda request: [answer(request), PARK]
        assert (await use(tools)).text == "ok"
    assert "secret" not in str(caught.value)
    assert len(script.got("tools/call")) == 2


@pytest.mark.parametrize(
    "reply", [Response("x" * 290 + KEY, 401), Response(f"Not {KEY}", 500), [f"{KEY}?", PARK]]
)
async def test_a_key_that_the_server_quotes_is_not_in_the_error(reply):
    async with (
        serve(Script(lambda request: reply), repeat=True) as server,
        mcp.connect(server.url, headers={"Authorization": f"Bearer {KEY}"}) as tools,
    ):
        with pytest.raises(AgentError, match=r"\[hidden\]") as caught:
            await use(tools)
    assert KEY[:8] not in str(caught.value)


async def test_a_refused_connection_is_a_plain_error():
    with trio.socket.socket() as ours:  # bound, and not listening
        await ours.bind(("127.0.0.1", 0))
        with pytest.raises(AgentError, match="could not be reached"):
            async with mcp.connect(f"http://127.0.0.1:{ours.getsockname()[1]}"):
                pass


async def test_cancelling_sends_the_notice_and_closes_the_request():
    async def parked():
        [call] = await procs.until(lambda: script.got("tools/call"))
        await call.parked.wait()

    script = Script(lambda request: [PARK])
    async with serve(script, repeat=True) as server, mcp.connect(server.url) as tools:
        await cancel_when(parked, partial(use, tools))
        [call] = script.got("tools/call")
        [notice] = await procs.until(lambda: script.got("notifications/cancelled"), 5)
        assert notice.json["params"]["requestId"] == call.json["id"]
        await procs.until(call.closed.is_set, 5)


async def test_cancelling_the_whole_block_sends_the_notice_and_ends_the_session():
    async def block():
        async with mcp.connect(server.url) as tools:
            await use(tools)

    async with serve(script := Script(lambda request: [PARK]), repeat=True) as server:
        await cancel_when(partial(procs.until, lambda: script.got("tools/call")), block)
        notice, end = script.requests[-2:]
        assert (notice.json["method"], end.body) == ("notifications/cancelled", b"")


async def test_a_stream_that_the_server_hangs_up_is_resumed_while_it_brings_news():
    def on_get(request):
        assert request.headers["last-event-id"] == "e1"
        return [answer(script.got("tools/call")[-1], "resumed")]

    script = Script(lambda request: [b"id: e1\nretry: 1\ndata:\n\n"], on_get)
    async with serve(script, repeat=True) as server, mcp.connect(server.url) as tools:
        assert (await use(tools)).text == "resumed"
        script.on_get = lambda request: []
        with pytest.raises(AgentError, match="before it answered"):
            await use(tools)


async def test_the_servers_ping_is_answered_during_a_call():
    async def pong():
        await procs.until(lambda: any(b'"id":"p"' in r.body for r in script.requests), 5)

    ping = json.dumps({"jsonrpc": "2.0", "id": "p", "method": "ping"})
    script = Script(lambda request: [ping, pong, answer(request)])
    async with serve(script, repeat=True) as server, mcp.connect(server.url) as tools:
        assert (await use(tools)).text == "ok"


async def test_a_redirect_is_followed_only_within_the_origin():
    def reply(request):
        places = {"/mcp": "/mcp/", "/away": other.url}
        if request.target in places:
            return Response(status=307, headers={"location": places[request.target]})
        return script(request)

    script = Script()
    async with serve() as other, serve(reply, repeat=True) as server:
        async with mcp.connect(server.url + "/mcp") as tools:
            assert (await use(tools)).text == "ok"
        with pytest.raises(AgentError, match="redirects to"):
            async with mcp.connect(server.url + "/away"):
                pass
    assert not other.connections


async def test_other_events_are_skipped_and_the_delay_before_resuming_is_bounded(monkeypatch):
    monkeypatch.setattr("trio_agents.mcp._http._LONGEST_DELAY", 0)
    stream = b": hi\r\nid: 1\r\n\r\nevent: x\ndata: c\n\nretry: 99999\nid: 2\n"
    script = Script(lambda request: [stream], lambda _: [answer(script.got("tools/call")[0])])
    async with serve(script, repeat=True) as server, mcp.connect(server.url) as tools:
        with trio.fail_after(20):
            assert (await use(tools)).text == "ok"
        assert script.requests[-1].headers["last-event-id"] == "1"
