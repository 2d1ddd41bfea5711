"""The example's server, on Hypercorn and real sockets. tests/live has it in a browser."""

import contextlib
import runpy

import httpx2
import pytest
from fastapi.testclient import TestClient

from tests.support.desk import CHOOSE, EXAMPLE, TO_BILLING, load, refund, running
from tests.support.server import chat_text, serve


@pytest.fixture
def start(tmp_path):
    """Starts the desk on a model server, always with the same database."""
    example = load()

    @contextlib.asynccontextmanager
    async def start(server, *middleware, **options):
        # The server closes a connection whose body it has refused, so none is used twice.
        fresh = httpx2.Limits(max_keepalive_connections=0)
        async with (
            running(example, server, tmp_path / "db", *middleware, **options) as url,
            httpx2.AsyncClient(
                base_url=f"{url}/api", verify=False, timeout=60, limits=fresh
            ) as client,
        ):
            yield client

    return start


def saying(text, thread="t"):
    message = {"id": text[:9], "role": "user", "parts": [{"type": "text", "text": text}]}
    return {"id": thread, "messages": [message]}


async def get(client, path, **query):
    return (await client.get(path, params=query)).raise_for_status().json()


@pytest.mark.parametrize(("approved", "status"), [(True, "refunded"), (False, "delivered")])
async def test_a_refund_waits_across_a_restart_and_is_decided_once(approved, status, start):
    async with serve(TO_BILLING, refund("kettle"), chat_text("So be it.")) as server:
        async with start(server) as client:
            await client.post("chat", json=saying("Refund it."))
            assert (await get(client, "orders"))[0]["status"] == "delivered"
        async with start(server) as client:
            [thread] = await get(client, "chat")
            assert (thread["title"], thread["state"]) == ("Refund it.", "paused")
            _, reply = await get(client, "chat/t")
            [call] = [part for part in reply["parts"] if part["type"] == "tool-refund"]
            call["state"], call["approval"]["approved"] = "approval-responded", approved
            for _ in range(2):
                response = await client.post("chat", json={"id": "t", "messages": [reply]})
                assert "So be it." in response.text
            assert (await get(client, "orders"))[0]["status"] == status
    assert len(server.requests) == 3


async def test_the_quota_holds_across_threads_and_restarts(start):
    async with serve(chat_text("On Friday.")) as server:
        for thread, answer in ("a", "On Friday."), ("b", "allowance for this month"):
            async with start(server, quota=1) as client:
                assert answer in (await client.post("chat", json=saying("When?", thread))).text
    assert len(server.requests) == 1


async def test_a_weak_model_is_steered_through_a_choice_of_order(start):
    async with (
        serve(TO_BILLING, CHOOSE, refund("lamp")) as server,
        start(server, load()["Steer"]()) as client,
    ):
        await client.post("chat", json=saying("A refund."))
        _, reply = await get(client, "chat/t")
        [call] = [part for part in reply["parts"] if part["type"] == "tool-choose_order"]
        for output, status in ("yacht", 400), ("lamp", 200):
            call |= {"state": "output-available", "output": output}
            response = await client.post("chat", json={"id": "t", "messages": [reply]})
            assert response.status_code == status
    forced = [request.json["tool_choice"]["function"]["name"] for request in server.requests]
    assert forced == ["transfer_to_billing", "choose_order", "refund"]


async def test_bad_requests_are_refused_and_store_nothing(start):
    async with serve() as server, start(server) as client:
        for status, options in [
            (400, {"content": b"{"}),
            (400, {"json": saying(" ")}),
            (413, {"json": saying("x" * 1_000_000)}),
            (400, {"json": saying("Hi"), "headers": {"host": "shop.invalid"}}),
        ]:
            assert (await client.post("chat", **options)).status_code == status, options
        assert await get(client, "chat") == await get(client, "chat/t", before="none") == []
        assert (await client.get("chat/t/stream")).status_code == 204
        assert (await client.delete("chat/t/stream", params={"reply": "none"})).is_success
    assert server.requests == []


def test_the_manuals_fastapi_chat_answers_and_remembers(tmp_path, monkeypatch):
    page = (EXAMPLE.parents[1] / "how-to/fastapi-chat.md").read_text()
    (tmp_path / "app.py").write_text(page.split("```python\n")[1].split("```")[0])
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path("app.py")
    with TestClient(names["app"], base_url="http://app/api") as client:
        assert "lamp" in client.post("chat", json=saying("My orders?")).text
        assert [thread["title"] for thread in client.get("chat").json()] == ["My orders?"]
        assert client.get("chat/t").json()[1]["parts"][-1]["text"] == "You ordered a lamp."
        assert client.get("chat/t/stream").status_code == 204
        assert client.delete("chat/t/stream").is_success
    assert "A lamp for ada" in names["model"].requests[-1].continuation.messages[-1].results[0].text
