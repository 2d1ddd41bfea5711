"""A chat's endpoints, with no glue, in each framework and on each loop."""

import contextlib
import socket

import anyio
import httpx2
import hypercorn.asyncio
import hypercorn.trio
import pytest
import quart
import trio
from fastapi import FastAPI, Request
from quart_trio import QuartTrio
from starlette.applications import Starlette
from starlette.routing import Route

from trio_agents import Agent, web
from trio_agents.messages import AssistantMessage
from trio_agents.models import Reply, TextDelta
from trio_agents.store import Store
from trio_agents.web import _replies


def in_fastapi(chat, lifespan, loop):
    app = FastAPI(lifespan=lifespan)

    @app.post("/chat")
    async def talk(request: Request):
        return chat.respond(await request.body(), user="ada")

    add_the_others(app, chat, "{id}")
    return app


def in_quart(chat, lifespan, loop):
    app = (QuartTrio if loop == "trio" else quart.Quart)(__name__)

    @app.while_serving
    async def serving():
        async with lifespan(app):
            yield

    @app.post("/chat")
    async def talk():
        app.config["RESPONSE_TIMEOUT"] = 0.01
        return chat.respond(await quart.request.get_data(), user="ada")

    @app.before_request
    async def be_patient():
        app.config["RESPONSE_TIMEOUT"] = 60

    add_the_others(app, chat, "<id>")
    return app


def add_the_others(app, chat, id):
    @app.get("/events")
    async def events():
        return web.EventStream(Agent("a", model=Stalling()).session("Hi")).as_response()

    @app.get("/chat")
    async def threads():
        return await chat.threads("ada")

    @app.get(f"/chat/{id}")
    async def history(id: str):
        return await chat.history("ada", id)

    @app.get(f"/chat/{id}/stream")
    async def watch(id: str):
        return chat.watch("ada", id)


def in_starlette(chat, lifespan, loop):
    async def talk(request):
        return chat.respond(await request.body(), user="ada")

    async def threads(request):
        return await chat.threads("ada")

    async def history(request):
        return await chat.history("ada", request.path_params["id"])

    async def watch(request):
        return chat.watch("ada", request.path_params["id"])

    routes = [Route("/chat", talk, methods=["POST"]), Route("/chat", threads)]
    routes += [Route("/chat/{id}", history), Route("/chat/{id}/stream", watch)]
    return Starlette(routes=routes, lifespan=lifespan)


class Stalling:
    provider, name, is_asking = "test", "stalling", False

    async def respond(self, request, emit):
        self.is_asking = True
        try:
            await trio.sleep(0.05)
            await emit(TextDelta("Once upon"))
            await trio.sleep(60 * (request.continuation.messages[-1].text == "Stall"))
        finally:
            self.is_asking = False
        return Reply(AssistantMessage("Once upon"), "end")


def post(text):
    message = {"id": text, "role": "user", "parts": [{"type": "text", "text": text}]}
    return {"id": "t", "messages": [message]}


@pytest.mark.parametrize("is_served", [False, True], ids=["plain", "served"])
@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@pytest.mark.parametrize("host", [in_fastapi, in_starlette, in_quart])
def test_a_whole_chat(tmp_path, monkeypatch, host, loop, is_served):
    monkeypatch.setattr(_replies, "BUSY_SECONDS", -1)
    model = Stalling()
    chat = web.Chat(Agent("a", model=model), Store(tmp_path / "db"), view=lambda e: web.redact(e))

    def lifespan(app):
        return chat.serve() if is_served else contextlib.nullcontext()

    async def visit(client):
        reply = await client.post("/chat", json=post("Hi"))
        assert reply.headers["content-type"].startswith("text/event-stream")
        assert "Once upon" in reply.text and reply.text.endswith("[DONE]\n\n")
        assert host is in_starlette or "Completed" in (await client.get("/events")).text
        assert (await client.post("/chat", json={})).status_code == 400
        assert (await client.get("/chat/t/stream")).status_code == 204
        async with client.stream("POST", "/chat", json=post("Stall")) as stalled:
            async for line in (lines := stalled.aiter_lines()):
                if "Once upon" in line:
                    break
            assert (await client.post("/chat", json=post("Busy"))).status_code == 409
            if is_served:
                async with client.stream("GET", "/chat/t/stream") as resumed:
                    await chat.stop("ada", "t")
                    assert b"Once upon" in await resumed.aread()
            else:
                await stalled.aclose()
            with contextlib.suppress(httpx2.HTTPError, anyio.ClosedResourceError):
                async for _ in lines:
                    pass
        while (await client.get("/chat")).json()[0]["state"] != "stopped":  # noqa: ASYNC110
            await anyio.sleep(0.02)
        history = (await client.get("/chat/t")).json()
        assert (len(history), history[-1]["metadata"]["ending"]) == (4, "stopped")
        assert not model.is_asking

    async def main():
        listener, done = socket.create_server(("127.0.0.1", 0)), anyio.Event()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = hypercorn.Config.from_mapping(bind=[f"fd://{listener.detach()}"], errorlog=None)
        serve = (hypercorn.trio if loop == "trio" else hypercorn.asyncio).serve
        app = host(chat, lifespan, loop)
        with anyio.fail_after(30):
            async with anyio.create_task_group() as group:
                group.start_soon(lambda: serve(app, config, shutdown_trigger=done.wait))
                async with httpx2.AsyncClient(base_url=url, timeout=20) as client:
                    await visit(client)
                done.set()

    anyio.run(main, backend=loop)
