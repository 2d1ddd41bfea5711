"""However a request is left, its socket is closed and nothing is left to the collector."""

import functools
import gc
import random
import ssl
import sys

import attrs
import httpx2
import pytest
import trio

from tests.http.helpers import (
    PARKED,
    ask,
    by_breaking,
    by_cancelling_result,
    by_cancelling_run,
    by_cancelling_the_reader,
    by_raising,
    cancel_after,
)
from tests.models.wire import CLASSES, until_text
from tests.support import server as scripted
from tests.support.server import PARK, authority, chat_calls, chat_delta, chat_text, event
from trio_agents import Agent, Continuation
from trio_agents.models import OpenAIChat, Request

WAYS = [by_breaking, by_raising, by_cancelling_the_reader, by_cancelling_run, by_cancelling_result]


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("leave", WAYS)
async def test_leaving_closes_a_parked_stream(serve, leave, tls):
    async with serve(PARKED, tls=tls) as server:
        await leave(Agent("a", model=server.model()), server)
        await server.all_closed()
        assert len(server.requests) == 1


@pytest.mark.parametrize("cls", CLASSES)
async def test_leaving_a_stream_that_never_ends_closes_it(serve, cls):
    *start, text = until_text(cls, "x")

    def endless():
        yield from start
        while True:
            yield text

    async with serve(endless()) as server:
        await by_breaking(Agent("a", model=server.model(cls)), server)
        await server.all_closed()


async def leave_at_the_first_delta(model):
    async def leave(delta):
        scope.cancel()
        await trio.sleep_forever()

    started, hooks = [], sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=started.append)
    try:
        with trio.CancelScope() as scope:
            await ask(model, leave)
    finally:
        sys.set_asyncgen_hooks(*hooks)
    assert [generator for generator in started if generator.ag_frame] == []


@pytest.mark.parametrize("tls", [False, True])
async def test_leaving_between_reads_unwinds_every_generator(serve, tls):
    async with serve([chat_delta(content="Hi"), *PARKED], tls=tls) as server:
        await leave_at_the_first_delta(server.model())
        await server.all_closed()


async def test_a_burst_stops_within_a_few_events_of_being_cancelled(serve):
    async def cancel(delta):
        deltas.append(delta)
        scope.cancel()

    deltas = []
    async with serve([event(chat_delta(content="Hi")) * 60, PARK]) as server:
        with trio.CancelScope() as scope:
            await ask(server.model(), cancel)
    assert 1 <= len(deltas) <= 8


@attrs.define
class Wrapped(httpx2.AsyncByteStream):
    """As a cache might wrap a body."""

    stream: httpx2.AsyncByteStream
    is_whole: bool = False

    async def __aiter__(self):
        async for chunk in self.stream:
            yield chunk
        self.is_whole = True

    async def aclose(self):
        await self.stream.aclose()


@pytest.mark.parametrize("wrapped", [False, True])
async def test_leaving_a_burst_unwinds_a_client_s_layers(wrapped, nursery):
    data, responses = event(chat_delta(content="Hi")), []

    async def burst(stream):
        head = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
        await stream.send_all(head + b"%x\r\n%b\r\n" % (len(data), data) * 50)
        await trio.sleep_forever()

    async def note(response):
        responses.append(response)
        response.stream = Wrapped(response.stream) if wrapped else response.stream

    [listener] = await nursery.start(functools.partial(trio.serve_tcp, burst, 0, host="127.0.0.1"))
    url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
    async with httpx2.AsyncClient(event_hooks={"response": [note]}, trust_env=False) as client:
        await leave_at_the_first_delta(OpenAIChat("m", base_url=url, http_client=client))
    assert responses[0].num_bytes_downloaded == len(data) * 50
    assert not (wrapped and responses[0].stream.is_whole)


@pytest.mark.parametrize("leave", [by_breaking, by_cancelling_the_reader])
async def test_a_session_that_is_left_is_freed_without_the_collector(serve, leave):
    async with serve(PARKED) as server:
        gc.disable()
        try:
            await leave(Agent("a", model=server.model()), server)
            await server.all_closed()
            assert not [each for each in gc.get_objects() if type(each) in (Continuation, Request)]
        finally:
            gc.enable()


async def test_no_tool_runs_after_the_reader_has_left(serve):
    ran = []

    async def write() -> None:
        ran.append(1)

    async with serve([chat_delta(content="Hi"), *chat_calls(("write", {}))]) as server:
        await by_breaking(Agent("a", model=server.model(), tools=[write]), server)
        await trio.sleep(0.02)
    assert (ran, len(server.requests)) == ([], 1)


@pytest.mark.parametrize("tls", [False, True])
async def test_cancelling_at_any_moment_strands_no_socket(serve, tls):
    async with serve(PARKED, tls=tls, repeat=True) as server:
        ticks = 0
        while len(server.requests) < 10:  # by when the moments have passed the first token
            ticks += 1
            await cancel_after(ticks, ask, server.model())
            await server.all_closed()
        assert any(request.parked.is_set() for request in server.requests)


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
async def test_cancelled_requests_do_not_use_up_the_application_s_pool(tls):
    trust, rng = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), random.Random(0)
    authority()[0].configure_trust(trust)
    limits = httpx2.Limits(max_connections=2)
    async with (
        scripted.serve(PARKED, tls=tls, repeat=True) as server,
        httpx2.AsyncClient(verify=trust, limits=limits, headers={"x-app": "1"}) as client,
    ):
        model = server.model(http_client=client)
        for _ in range(25):
            async with trio.open_nursery() as race:
                for _ in range(4):
                    race.start_soon(cancel_after, rng.randrange(50), ask, model)
        await server.all_closed()
        server.replies = [chat_text("ok")]
        with trio.fail_after(10):
            assert await ask(model) == "ok"
        assert server.requests[-1].headers["x-app"] == "1" and not client.is_closed


async def test_an_error_from_emit_is_not_taken_for_the_network_s(serve):
    async def broken(delta):
        raise BrokenPipeError

    async with serve(PARKED) as server:
        with pytest.raises(BrokenPipeError):
            await ask(server.model(), broken)
        await server.all_closed()
