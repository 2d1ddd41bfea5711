"""Plain calls to a provider: whole replies, downloads and uploads."""

import contextlib
import functools
import socket
import tracemalloc

import httpx2
import pytest
import trio

from tests.http.helpers import OK, call, listen, only_our_pool, open_call, read_request
from tests.support import server as scripted
from tests.support.server import DROP, KEY, PARK, Response, authority, error
from trio_agents import IncompleteResponse, ProviderError
from trio_agents._http import exchange
from trio_agents._http.exchange import Streamed
from trio_agents._http.server import Server
from trio_agents.models import Limits


def address(server):
    return httpx2.URL(server.url + "/v1/files")


async def pieces(count, size=2**16, pause=0):
    for _ in range(count):
        await trio.sleep(pause)
        yield b"x" * size


async def test_any_method_goes_with_any_kind_of_body(serve):
    async with serve(Response({"id": 1}), repeat=True, tls=True) as server:
        send = functools.partial(call, url=address(server), headers={}, client=server.client)
        assert (await send("GET")).json() == {"id": 1}
        await send("DELETE")
        await send("POST", json={"a": "é"})
        await send("PUT", body=b"x" * 600_000)
        assert server.connections == 1
        await send("POST", body=Streamed(pieces(10), 10 * 2**16))
    get, _, posted, put, uploaded = server.requests
    assert "content-length" not in get.headers
    assert (posted.json, posted.headers["content-type"]) == ({"a": "é"}, "application/json")
    assert (put.body, uploaded.body) == (b"x" * 600_000, b"x" * 10 * 2**16)


async def test_a_whole_reply_is_bounded_and_a_download_is_not(serve):
    async with serve([b"x" * 100] * 3, repeat=True) as server:
        options = {"client": server.client, "limits": Limits(response_bytes=250)}
        with pytest.raises(ProviderError, match="response_bytes"):
            await call("GET", address(server), {}, **options)
        async with open_call("GET", address(server), {}, **options) as download:
            size = 0
            while chunk := await download.receive():
                size += len(chunk)
            assert size == 300


async def test_a_download_that_is_left_is_closed_and_one_that_is_cut_is_an_error(serve):
    async with serve([b"a", PARK], [b"a", DROP]) as server:
        async with open_call("GET", address(server), {}, client=server.client) as download:
            assert await download.receive() == b"a"
        await server.all_closed()
        with pytest.raises(IncompleteResponse):
            await call("GET", address(server), {}, client=server.client)


async def test_a_failure_is_typed_and_shows_no_key(serve):
    async with serve(error(429, f"Not {KEY}"), Response("<html>")) as server:
        send = functools.partial(call, "GET", address(server), client=server.client)
        with pytest.raises(ProviderError, match=r"Not \[hidden\]") as caught:
            await send({"x-api-key": KEY})
        assert (caught.value.status, caught.value.retryable) == (429, True)
        with pytest.raises(ProviderError, match="Expected JSON"):
            (await send({})).json()


async def test_only_a_request_that_never_connected_is_known_to_be_unsent():
    async with scripted.serve(DROP) as server:
        with pytest.raises(ProviderError) as dropped:
            await call("POST", address(server), {})
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ProviderError) as refused:
            await call("POST", address(server).copy_with(port=unused.getsockname()[1]), {})
    assert (dropped.value.was_sent, refused.value.was_sent) == (True, False)


async def test_an_upload_is_never_whole_in_memory(nursery):
    async def swallow(stream):
        size = 0
        while size < 20 * 2**20:
            size += len(await stream.receive_some(2**18))
        await stream.send_all(OK)
        await stream.receive_some()

    url = httpx2.URL(await listen(nursery, swallow))
    tracemalloc.start()
    try:
        async with contextlib.aclosing(pieces(80, 2**18)) as body:
            await call("POST", url, {}, body=Streamed(body, 20 * 2**20))
        assert tracemalloc.get_traced_memory()[1] < 5 * 2**20
    finally:
        tracemalloc.stop()


async def test_an_upload_that_makes_progress_does_not_time_out(autojump_clock):
    transport = httpx2.MockTransport(
        lambda request: httpx2.Response(200, json=len(request.content))
    )
    async with httpx2.AsyncClient(transport=transport) as client:
        options = {"client": client, "limits": Limits(read_timeout=10)}
        body = Streamed(pieces(5, 1, pause=20), 5)
        answer = await call("POST", httpx2.URL("http://model.invalid"), {}, body=body, **options)
    assert answer.json() == 5


async def test_a_body_s_own_faults_are_not_taken_for_the_network_s(serve):
    async def unreadable():
        yield b"x"
        raise PermissionError

    async with serve() as server:
        for body, kind in [
            (Streamed(unreadable(), 2), PermissionError),
            (Streamed(pieces(1, 1), 2), ValueError),
            (Streamed(pieces(1, 3), 2), ValueError),
        ]:
            async with contextlib.aclosing(body.pieces):
                with pytest.raises(kind):
                    await call("POST", address(server), {}, body=body, client=server.client)
        await server.all_closed()


@pytest.mark.parametrize("tls", [False, True])
async def test_an_answer_that_comes_before_the_request_is_whole_is_read(nursery, tls):
    async def refuse(stream):
        if tls:
            stream = trio.SSLStream(stream, authority()[1], server_side=True)
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 413 Too large\r\ncontent-length: 2\r\n\r\n{}")

    url = (await listen(nursery, refuse)).replace("http", "http" + "s" * tls)
    async with scripted.serve(tls=tls), contextlib.aclosing(pieces(10**5)) as body:
        with pytest.raises(ProviderError) as caught:
            await call("POST", httpx2.URL(url), {}, body=Streamed(body, 10**5 * 2**16))
    assert (caught.value.status, caught.value.retryable) == (413, False)


@only_our_pool
@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize(("status", "is_streamed"), [(413, False), (401, True), (200, True)])
async def test_an_answer_is_read_though_the_server_neither_reads_on_nor_closes(
    serve, nursery, tls, status, is_streamed
):
    async def answer_and_wait(stream):
        if tls:
            stream = trio.SSLStream(stream, authority()[1], server_side=True)
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 %d X\r\ncontent-length: 6\r\n\r\n" % status)
        await trio.sleep(0.01)
        await stream.send_all(b'"Stop"')
        await trio.sleep_forever()

    url = httpx2.URL((await listen(nursery, answer_and_wait)).replace("http", "http" + "s" * tls))
    size = 40 * 2**20
    async with serve(tls=tls), contextlib.aclosing(pieces(size // 2**16)) as chunks:
        for _ in "first", "on another connection":
            body = Streamed(chunks, size) if is_streamed else bytes(size)
            try:
                with trio.fail_after(10):
                    assert (await call("POST", url, {}, body=body)).json() == "Stop"
                assert status == 200
            except ProviderError as error:
                assert (error.status, error.retryable) == (status, False) and "Stop" in str(error)


@pytest.mark.parametrize("start", [b"HTTP/1.1 100 Continue\r\n\r\n", OK[:-3]])
async def test_a_server_that_only_begins_to_answer_gets_the_whole_request(nursery, start):
    async def eager(stream):
        await stream.send_all(start)
        assert await read_request(stream)
        await stream.send_all(OK.removeprefix(start))
        await stream.receive_some()

    url = httpx2.URL(await listen(nursery, eager))
    with trio.fail_after(20):
        assert OK.endswith((await call("POST", url, {}, body=bytes(2**20))).body)


async def test_a_server_gives_json_events_and_lines_within_its_limits():
    replies = [
        Response({"id": 1}),
        Response(b""),
        [b"data: a\n", b"\ndata: b\n\n"],
        [b'{"a"', b": 1}\n\n2\n", b"3"],
        [b"x" * 15, b"x" * 15],
        [b"1\n" + b"x" * 30 + b"\n"],
    ]
    async with scripted.serve(*replies) as theirs:
        server = Server(httpx2.URL(theirs.url + "/v1/?v=2"), {"x-a": "1"}, Limits(event_bytes=20))
        async with server.open("POST", "/files?n=1", json=[1]) as response:
            assert await response.json() == {"id": 1}
        async with server.open("DELETE", "/files/1") as response:
            assert await response.json() is None
        got = []
        async with server.open("GET") as response:
            while events := await response.events():
                got += [data for _, data in events]
        async with server.open("GET") as response:
            while lines := await response.lines():
                got += map(response.parse, lines)
        for _ in "unfinished", "whole":
            with pytest.raises(ProviderError, match="more than 20 bytes"):
                async with server.open("GET") as response:
                    await response.lines()
    assert got == [b"a", b"b", {"a": 1}, 2, 3]
    first = theirs.requests[0]
    assert (first.target, first.json, first.headers["x-a"]) == ("/v1/files?n=1&v=2", [1], "1")


async def test_a_client_can_add_cookies_to_the_library_s_own_connections():
    client = httpx2.AsyncClient(transport=exchange.TRANSPORT, trust_env=False)
    first = Response(b"hi", headers={"set-cookie": "lb=1"})
    async with scripted.serve(first, [b"a", b"b", PARK]) as server:
        get = functools.partial(call, "GET", address(server), {}, client=client)
        assert (await get(limits=Limits(response_bytes=2))).body == b"hi"
        with pytest.raises(ProviderError, match="response_bytes"):
            await get(limits=Limits(response_bytes=1))
        await server.all_closed()
    assert (server.requests[1].headers["cookie"], server.connections) == ("lb=1", 1)
