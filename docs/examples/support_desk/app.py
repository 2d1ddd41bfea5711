"""The desk's server. It is all here: the page keeps nothing, and asks for what it shows."""

from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, Request
from fastapi.staticfiles import StaticFiles
from starlette.middleware.trustedhost import TrustedHostMiddleware

from trio_agents import Budget, web

PAGE_SIZE = 20


async def signed_in() -> str:
    return "guest"  # put your own check of a cookie or a token here


User = Annotated[str, Depends(signed_in)]


def make_app(desk, shop, store, requests_a_month):
    quota = store.quota(Budget(requests=requests_a_month), per="month")
    chat = web.Chat(desk, store, approvals=True, middleware=[quota])
    app = FastAPI(lifespan=lambda app: chat.serve(drain=5), max_body_size=1_000_000)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    @app.post("/api/chat")
    async def respond(request: Request, user: User):
        return chat.respond(await request.body(), user=user)

    @app.get("/api/chat")
    async def threads(user: User, before: str | None = None):
        return await chat.threads(user, before=before, limit=PAGE_SIZE)

    @app.get("/api/chat/{id}")
    async def history(id: str, user: User, before: str | None = None):
        return await chat.history(user, id, before=before, limit=PAGE_SIZE)

    @app.get("/api/chat/{id}/stream")
    async def watch(id: str, user: User):
        return chat.watch(user, id)

    @app.delete("/api/chat/{id}/stream")
    async def stop(id: str, user: User, reply: str | None = None):
        await chat.stop(user, id, run_id=reply)

    @app.get("/api/orders")
    async def orders(user: User):
        return shop.orders(user)

    app.mount("/", StaticFiles(directory=Path(__file__).parent / "page/public", html=True))
    return app
