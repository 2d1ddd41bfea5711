"""Our responses as Starlette's. Only `as_response` imports this."""

from __future__ import annotations

from typing import Self

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Adapter(Response):
    """A ``StreamingResponse`` could leave its generator, and so the run, to the collector."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self.raw_headers = []  # no content-length
        self._app = app

    def as_response(self) -> Self:
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                kept = [pair for pair in message["headers"] if pair[0].decode() not in self.headers]
                message["headers"] = kept + self.raw_headers
            await send(message)

        await self._app(scope, receive, send_with_headers)
        if self.background is not None:
            await self.background()
