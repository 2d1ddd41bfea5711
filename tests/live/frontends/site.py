"""A chat's endpoints in FastAPI. As a program, it is one worker of a deployment."""

import contextlib
import socket
import sys
from pathlib import Path

import trio
import uvicorn
from fastapi import FastAPI, Request

from trio_agents import Agent, web
from trio_agents.messages import AssistantMessage
from trio_agents.models import Reply, TextDelta
from trio_agents.store import Store

CHATS = {}


def make_app(**options):
    app = FastAPI(**options)

    @app.post("/chat")
    async def talk(request: Request):
        return CHATS["chat"].respond(await request.json(), user="ada")

    @app.get("/chat")
    async def threads():
        return await CHATS["chat"].threads("ada")

    @app.get("/chat/{id}/stream")
    async def watch(id: str):
        return CHATS["chat"].watch("ada", id)

    @app.get("/chat/{id}/history")
    async def history(id: str):
        return await CHATS["chat"].history("ada", id)

    @app.post("/chat/{id}/stop")
    async def stop(id: str, run_id: str):
        await CHATS["chat"].stop("ada", id, run_id=run_id)

    return app


class Counting:
    """Says as many words as it is asked for. After "stall", its first attempt then never ends.

    While it has a request, there is a file of that name.
    """

    provider, name = "test", "counting"

    def __init__(self, folder):
        self.folder = folder

    async def respond(self, request, emit):
        asked = request.continuation.messages[-1].text
        words = [f"w{number} " for number in range(int(asked.split()[0]))]
        is_first = not (self.folder / f"{asked}.seen").exists()
        (self.folder / f"{asked}.seen").touch()
        (self.folder / asked).touch()
        try:
            for word in words:
                await emit(TextDelta(word))
                await trio.sleep(0.02)
            if "stall" in asked and is_first:
                await trio.sleep_forever()
        finally:
            (self.folder / asked).unlink()
        return Reply(AssistantMessage("".join(words)), "end")


def work(url, folder, descriptor, drain):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with CHATS["chat"].serve(linger=2, drain=float(drain)):
            print("ready", flush=True)
            yield

    CHATS["chat"] = web.Chat(Agent("counter", model=Counting(Path(folder))), Store(url, lease=3))
    options = {"log_level": "critical", "ws": "none", "timeout_graceful_shutdown": 0}
    config = uvicorn.Config(make_app(lifespan=lifespan), **options)
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    work(*sys.argv[1:])
