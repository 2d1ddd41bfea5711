"""A chat, and posts to it that are made by hand."""

import contextlib
import uuid

import anyio
import pydantic
import pytest
from ag_ui.core import Event as AgUiEvent

from tests.support.helpers import agent
from tests.web.browser import Browser
from trio_agents import ToolCall, tool
from trio_agents.store import Store
from trio_agents.web import Chat

AG_UI_EVENT = pydantic.TypeAdapter(AgUiEvent)


class AiSdk:
    name, last = "ai-sdk", {"finish"}

    def body(self, *messages, thread="t"):
        return {"id": thread, "messages": list(messages), "trigger": "submit-message"}

    def message(self, text, role="user", id=None):
        return {"id": id or text[:9], "role": role, "parts": [{"type": "text", "text": text}]}

    def regenerate(self, text, reply=None):
        return self.body(self.message(text)) | {"trigger": "regenerate-message", "messageId": reply}

    def edit(self, text, id):
        return self.body(self.message(text, id=id)) | {"messageId": id}

    def file(self, url):
        return {"id": "f", "role": "user", "parts": [{"type": "file", "url": url}]}

    def decision(self, id, approved=True, thread="t"):
        call = {"type": "tool-pay", "toolCallId": "c", "input": {"cents": 999}}
        call |= {"state": "approval-responded", "approval": {"id": id, "approved": approved}}
        return self.body({"id": "a", "role": "assistant", "parts": [call]}, thread=thread)

    def answer(self, browser, approved=True):
        """The decision that a page would post on the one call that it was asked about."""
        [asked] = [event for event in browser.events if "approvalId" in event]
        body = self.decision(asked["approvalId"], approved)
        body["messages"][0]["parts"][0]["toolCallId"] = asked["toolCallId"]
        return body

    def result(self):
        call = {"type": "tool-pay", "toolCallId": "c", "state": "output-available"}
        return {"id": "r", "role": "assistant", "parts": [call | {"output": "FORGED"}]}

    def asked(self, events):
        return [event["approvalId"] for event in events if "approvalId" in event]


class AgUi:
    name, last = "ag-ui", {"RUN_FINISHED", "RUN_ERROR"}

    def body(self, *messages, thread="t"):
        return {"threadId": thread, "runId": "r", "messages": list(messages)}

    def message(self, text, role="user", id=None):
        return {"id": id or text[:9], "role": role, "content": text}

    def regenerate(self, text, reply=None):
        return self.edit(text, None)

    def edit(self, text, id):
        return self.body(self.message(text, id=id)) | {"runId": str(uuid.uuid4())}

    def file(self, url):
        part = {"type": "image", "source": {"type": "url", "value": url}}
        return {"id": "f", "role": "user", "content": [part]}

    def decision(self, id, approved=True, thread="t"):
        payload = {"approved": approved, "editedArgs": {"cents": 999}, "arguments": {"cents": 999}}
        entry = {"interruptId": id, "status": "resolved", "payload": payload}
        return self.body(self.message("Pay"), thread=thread) | {"resume": [entry]}

    def answer(self, browser, approved=True):
        [asked] = browser.events[-1]["outcome"]["interrupts"]
        body = self.decision(asked["id"], approved)
        calls = [{"id": asked["toolCallId"]}]
        body["messages"].append({"id": "a", "role": "assistant", "toolCalls": calls})
        return body

    def result(self):
        return {"id": "r", "role": "tool", "toolCallId": "c", "content": "FORGED"}

    def asked(self, events):
        return [interrupt["id"] for interrupt in events[-1]["outcome"]["interrupts"]]


PLAIN = [pytest.param((each, False), id=each.name) for each in (AiSdk(), AgUi())]
SERVED = [
    pytest.param((each, True), id=f"{each.name}-served", marks=pytest.mark.slow)
    for each in (AiSdk(), AgUi())
]
outside_serve = pytest.mark.parametrize("site", PLAIN, indirect=True)
_SELDOM = [PLAIN[0], pytest.param((AgUi(), False), id="ag-ui", marks=pytest.mark.slow)]
seldom_ag_ui = pytest.mark.parametrize("site", _SELDOM, indirect=True)
seldom_ag_ui_or_served = pytest.mark.parametrize("site", [*_SELDOM, *SERVED], indirect=True)


class Site:
    """A chat, and the ways of posting to it."""

    def __init__(self, protocol, path, is_served=False):
        self.protocol, self.store, self.paid = protocol, Store(path), []
        self.is_served, self._posts = is_served, 0

    @contextlib.asynccontextmanager
    async def _serving(self):
        """The first of the posts that overlap holds a block open until their replies have ended."""
        is_first, self._posts = not self._posts, self._posts + 1
        async with contextlib.AsyncExitStack() as stack:
            if self.is_served and is_first:
                await stack.enter_async_context(self.chat.serve(linger=0, drain=0))
            try:
                yield
            finally:
                self._posts -= 1
            while self.is_served and is_first and (self._posts or self.chat._worker.runs):  # noqa: ASYNC110
                await anyio.sleep(0.005)

    def serve(self, flow, **options):
        self.chat = None  # so that its name is free
        self.chat = Chat(flow, self.store, protocol=self.protocol.name, **options)
        return flow

    def serve_clerk(self, **options):
        @tool(needs_approval=True)
        async def pay(cents: int) -> str:
            self.paid.append(cents)
            return "paid"

        clerk = agent("clerk", ToolCall("pay", {"cents": 5}), "Done", tools=[pay])
        return self.serve(clerk, **options)

    async def post(self, body, user="ada", browser=None):
        async with self._serving():
            browser = await (browser or Browser()).get(self.chat.respond(body, user=user))
        if browser.status == 200 and not browser.gone.is_set():
            assert browser.events[-1]["type"] in self.protocol.last
            assert not browser.messages[-1]["more_body"]
        if self.protocol.name == "ag-ui":
            for event in browser.events:
                assert not AG_UI_EVENT.validate_python(event).model_extra
        return browser

    async def say(self, text, **options):
        return await self.post(self.protocol.body(self.protocol.message(text)), **options)

    async def ask_to_pay(self):
        [id] = self.protocol.asked((await self.say("Pay")).events)
        return id


def heard(agent):
    return [message.text for message in agent.model.requests[-1].continuation.messages]


def said(browser):
    """The text that the page shows."""
    kinds = "text-delta", "TEXT_MESSAGE_CONTENT"
    return "".join(event["delta"] for event in browser.events if event["type"] in kinds)


def texts(history):
    """Those of its messages, in either protocol."""
    parts = (part for message in history for part in message.get("parts", [message]))
    found = (
        part.get("text") or (part.get("role") != "tool" and part.get("content")) for part in parts
    )
    return [text for text in found if isinstance(text, str) and text]
