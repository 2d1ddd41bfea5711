"""Stream a run to a browser, from any ASGI server on asyncio or Trio."""

from trio_agents.web._chat import Chat
from trio_agents.web._page_tool import page_tool
from trio_agents.web._response import EventStream
from trio_agents.web._screen import redact

__all__ = ["Chat", "EventStream", "page_tool", "redact"]
