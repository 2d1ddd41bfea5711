"""Reaching a server: addresses, certificates, proxies and redirects."""

import asyncio
import socket
import ssl
import threading
import traceback

import httpx2
import pytest
import trio

from tests.http.helpers import OK, ask, listen, only_our_pool, read_request
from tests.support import server as scripted
from tests.support.server import DROP, Response, chat_text
from trio_agents import Agent, CompositionError, ProviderError
from trio_agents._http import exchange, proxies
from trio_agents._nursery import open_nursery
from trio_agents.models import OpenAIChat


async def test_a_server_that_hangs_up_without_a_word_is_worth_another_try(serve):
    async with serve(DROP) as server:
        with pytest.raises(ProviderError, match=r"a response\. Check") as caught:
            await ask(server.model())
    assert caught.value.retryable


async def test_an_unreachable_server_is_one_plain_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        model = OpenAIChat("m", base_url=f"http://{address}/v1", retries=0)
        with pytest.raises(ProviderError, match=rf"^a: .*{address}.*refused.*base_url") as caught:
            await Agent("a", model=model).run("Hi")
    assert caught.value.retryable


@only_our_pool
async def test_an_untrusted_certificate_is_not_retried(serve, monkeypatch):
    async with serve(tls=True) as server:
        with monkeypatch.context() as patch:
            patch.delenv("SSL_CERT_FILE")
            with pytest.raises(ProviderError, match="SSL_CERT_FILE") as caught:
                await ask(server.model())
    assert not caught.value.retryable and not server.requests


async def test_a_password_in_the_url_is_sent():
    async with scripted.serve(chat_text("ok")) as server:
        await ask(OpenAIChat("m", base_url=server.url.replace("://", "://me:secret@")))
    assert server.requests[0].headers["authorization"] == "Basic bWU6c2VjcmV0"


async def test_the_environment_s_proxy_is_used_except_for_loopback(monkeypatch):
    async with (
        scripted.serve(chat_text("proxied")) as proxy,
        scripted.serve(chat_text("direct")) as server,
    ):
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert await ask(OpenAIChat("m", base_url="http://model.invalid/v1/")) == "proxied"
        assert await ask(server.model()) == "direct"
    assert proxy.requests[0].target == "http://model.invalid/v1/chat/completions"


@pytest.mark.parametrize("proxy_has_tls", [False, True])
async def test_a_proxy_gets_its_password_and_of_a_tunnel_nothing_else(
    monkeypatch, nursery, proxy_has_tls
):
    async def refuse(stream):
        if proxy_has_tls:
            stream = trio.SSLStream(stream, scripted.authority()[1], server_side=True)
        heads.append(await read_request(stream))
        await stream.send_all(b"HTTP/1.1 407 Who?\r\ncontent-length: 0\r\n\r\n")

    heads = []
    url = (await listen(nursery, refuse)).replace("://", "s" * proxy_has_tls + "://me:p%40ss@")
    async with scripted.serve(tls=True):  # so that its authority is trusted
        monkeypatch.setenv("ALL_PROXY", url)
        for scheme in "https", "http":
            with pytest.raises(ProviderError, match="HTTP 407"):
                await ask(OpenAIChat("m", base_url=f"{scheme}://model.invalid", api_key="dummy"))
    tunnel, plain = heads
    assert tunnel.startswith(b"CONNECT model.invalid:443 ") and b"dummy" not in tunnel
    assert plain.startswith(b"POST http://model.invalid/chat/completions ")
    assert all(b"proxy-authorization: Basic bWU6cEBzcw==" in head for head in heads)


async def test_a_socks_proxy_carries_several_requests_on_one_connection(monkeypatch, nursery):
    async def socks(stream):
        streams.append(stream)
        for reply in b"\x05\x00", b"\x05\x00\x00\x01" + bytes(6):
            await stream.receive_some()
            await stream.send_all(reply)
        while await read_request(stream):
            await stream.send_all(OK)

    pytest.importorskip("socksio")
    streams = []
    monkeypatch.setenv("ALL_PROXY", (await listen(nursery, socks)).replace("http", "socks5"))
    model = OpenAIChat("m", base_url="http://model.invalid")
    assert [await ask(model), await ask(model), len(streams)] == ["ok", "ok", 1]


async def test_a_redirect_is_not_followed(serve):
    async with serve() as other, serve(Response(b"", 307, {"location": other.url})) as server:
        with pytest.raises(ProviderError, match="307"):
            await ask(server.model())
    assert not other.connections


@pytest.mark.parametrize("host", ["example.test", "bücher.test:81", "u:p@[fe80::1%25eth0]:81"])
def test_a_request_is_the_one_that_httpx2_would_build(host):
    url, headers = httpx2.URL(f"http://{host}/v1"), {"x-app": "1"}
    ours = exchange._build("POST", url, headers, b"{}", {})
    theirs = httpx2.Request("POST", url, headers=headers, content=b"{}")
    assert (dict(ours.headers), ours.read()) == (dict(theirs.headers), theirs.content)


@pytest.mark.parametrize(
    "unrelated",
    [
        {"ALL_PROXY": "socks5://127.0.0.1:1"},
        {"HTTPS_PROXY": "socks5://127.0.0.1:1"},
        {"HTTPS_PROXY": "ftp://127.0.0.1:1", "all_proxy": "http://[", "NO_PROXY": "[::1,*.x,a:b"},
    ],
)
async def test_a_proxy_that_does_not_apply_stops_nothing(monkeypatch, unrelated):
    async with scripted.serve(chat_text("proxied")) as proxy:
        for name, value in (unrelated | {"HTTP_PROXY": proxy.url}).items():
            monkeypatch.setenv(name, value)
        assert await ask(OpenAIChat("m", base_url="http://model.invalid/v1")) == "proxied"


async def test_a_proxy_that_applies_and_cannot_be_used_is_named_without_its_password(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "ftp://me:hunter2hunter2@127.0.0.1:1")
    with pytest.raises(ProviderError, match=r"Unknown scheme.*HTTPS_PROXY") as caught:
        await ask(OpenAIChat("m", base_url="http://model.invalid/v1"))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert not caught.value.was_sent


EXEMPTIONS = """
    * example.test .example.test *.example.test EXAMPLE.test ample.test example.test:81 other,*
    http://example.test https://example.test http://*.example.test 10.0.0.0/8 10.1.2.3 10.1.2.4
    10.1.2.3:81 fd00::1 [fd00::1] [fd00::1]:81 fd00::/16 example.test/8 [ , https://
"""
URLS = """
    http://example.test http://a.example.test http://example.test:81 https://example.test
    http://10.1.2.3 http://10.1.2.3:81 http://11.1.2.3 http://[fd00::1] http://[fd00::1]:81
"""


def test_no_proxy_means_what_it_does_to_httpx2(monkeypatch):
    """Nothing is sent: the two are only asked which way they would go."""
    monkeypatch.setenv("ALL_PROXY", "127.0.0.1:1")
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for entry in EXEMPTIONS.split():
        monkeypatch.setenv("NO_PROXY", entry)
        client = httpx2.AsyncClient(verify=trust)
        for url in map(httpx2.URL, URLS.split()):
            is_direct = client._transport_for_url(url) is client._transport
            assert proxies.proxy_for(url) == (None if is_direct else "http://127.0.0.1:1"), (
                entry,
                url,
            )


async def test_a_client_that_was_used_on_asyncio_is_refused_with_the_fix():
    async def on_asyncio():
        await client.post(server.url)
        used.set()
        await asyncio.to_thread(done.wait)
        await client.aclose()

    client, used, done = httpx2.AsyncClient(), threading.Event(), threading.Event()
    async with scripted.serve(chat_text("ok"), repeat=True) as server, open_nursery() as nursery:
        nursery.start_soon(trio.to_thread.run_sync, asyncio.run, on_asyncio())
        try:
            assert await trio.to_thread.run_sync(used.wait, 30)
            with pytest.raises(CompositionError, match=r"new httpx2\.AsyncClient"):
                await ask(server.model(http_client=client))
        finally:
            done.set()


async def test_ctrl_c_while_connecting_comes_out_bare(monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(trio._highlevel_open_tcp_stream, "socket", interrupted)
    model = OpenAIChat("m", base_url="http://127.0.0.1:9", api_key="dummy")
    with pytest.raises(KeyboardInterrupt):
        await Agent("a", model=model)("Hi")
