import contextlib
import json

import attrs
import httpx2
import trio

from tests.store.helpers import put_on_trios_clock
from tests.support.hosting import hosting_on, listen
from tests.support.server import Response, serve
from trio_agents import Agent, ToolCall, a2a, stage, tool
from trio_agents.store import Store
from trio_agents.testing import ScriptedModel


@attrs.frozen
class Order:
    item: str
    count: int


@stage
async def double(order: Order) -> Order:
    """Double an order."""
    return Order(order.item, order.count * 2)


@stage
async def echo(value):
    return value


class Slow:
    """A stage that never ends by itself, and takes a moment to clean up."""

    def __init__(self):
        self.started, self.ended = trio.Event(), trio.Event()
        self.stage = stage(self.wait)

    async def wait(self, input):
        self.started.set()
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.01)
            self.ended.set()


def parrot(name="parrot"):
    """An agent that answers with all that the user has said."""

    def reply(request):
        return " ".join(m.text for m in request.continuation.messages[::2])

    return Agent(name, model=ScriptedModel(reply, repeat=True))


def clerk(refunds):
    """An agent that asks to refund, and then answers with how that went."""

    @tool(needs_approval=True)
    async def refund(amount: int) -> str:
        refunds.append(amount)
        return "refunded"

    def reply(request):
        results = getattr(request.continuation.messages[-1], "results", None)
        return results[0].text if results else ToolCall("refund", {"amount": 5})

    return Agent("clerk", model=ScriptedModel(reply, repeat=True), tools=[refund])


@contextlib.asynccontextmanager
async def served(flow, **options):
    """Our server on a real socket. This gives its URL."""
    listener, url = listen()
    async with a2a.serve(flow, url=url, **options) as app, hosting_on(listener, app):
        yield url


def simulated(where=":memory:"):
    """A store that goes by Trio's clock."""
    store = Store(where)
    put_on_trios_clock(store)
    return store


def user_of(scope):
    return dict(scope["headers"])[b"x-user"].decode() or None


class Caller:
    """Speaks JSON-RPC to an application, with no socket."""

    def __init__(self, app, user=""):
        headers = {"a2a-version": "1.0", "x-user": user}
        transport = httpx2.ASGITransport(app)
        self.http = httpx2.AsyncClient(transport=transport, base_url="http://a", headers=headers)

    async def post(self, method, **params):
        body = {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}
        return await self.http.post("/", json=body)

    async def call(self, method, **params):
        """The result, or the error's code."""
        reply = (await self.post(method, **params)).json()
        return reply["result"] if "result" in reply else reply["error"]["code"]

    async def send(self, *parts, wait=True, **ids):
        """The task, or the error's code."""
        configuration = {"returnImmediately": not wait}
        sent = message(*parts, role="ROLE_USER", **ids)
        result = await self.call("SendMessage", message=sent, configuration=configuration)
        return result["task"] if isinstance(result, dict) else result

    async def stream(self, method, **params):
        """The results, once the stream has ended."""
        lines = (await self.post(method, **params)).text.splitlines()
        return [json.loads(line[5:])["result"] for line in lines if line.startswith("data:")]

    async def state(self, task):
        found = await self.call("GetTask", id=task["id"])
        return state(found) if isinstance(found, dict) else found


def state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_")


def answer(task):
    [artifact] = task["artifacts"]
    [part] = artifact["parts"]
    return part.get("text", part.get("data"))


def message(*parts, role="ROLE_AGENT", **fields):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {"messageId": "m", "role": role, "parts": parts, **fields}


def result(**fields):
    return {"jsonrpc": "2.0", "id": 1, "result": fields}


def status(name, *parts):
    return {"state": f"TASK_STATE_{name}", **({"message": message(*parts)} if parts else {})}


def task(name="WORKING", *parts, **fields):
    return {"id": "t", "contextId": "c", "status": status(name, *parts), **fields}


def changed(name, *parts):
    return result(statusUpdate={"taskId": "t", "contextId": "c", "status": status(name, *parts)})


def piece(*parts, id="a", **flags):
    artifact = {"artifactId": id, "parts": message(*parts)["parts"]}
    return result(artifactUpdate={"taskId": "t", "artifact": artifact, **flags})


STARTED = result(task=task())


def card(url, streaming=True, **interface):
    about = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0", **interface}
    capabilities = {"streaming": streaming}
    return Response({"name": "far", "supportedInterfaces": [about], "capabilities": capabilities})


class Script:
    """A remote agent. Each message gets the next of ``sends``, and each GetTask of ``gets``."""

    def __init__(self, sends, gets, streaming):
        self.sends, self.gets, self.streaming = list(sends), list(gets), streaming
        self.on_cancel = Response(result(**task("CANCELED")))

    def got(self, word):
        return [
            r.json["params"] for r in self.server.requests if r.body and word in r.json["method"]
        ]

    def __call__(self, request):
        if not request.body:
            return card(self.server.url, self.streaming)
        if request.json["method"] == "CancelTask":
            return self.on_cancel
        if request.json["method"] == "GetTask":
            return Response(result(**self.gets.pop(0)))
        return self.sends.pop(0)


@contextlib.asynccontextmanager
async def scripted(*sends, gets=(), streaming=True, **options):
    """A `Script`, and the stage that is connected to it."""
    script = Script(sends, gets, streaming)
    async with (
        serve(script, repeat=True) as script.server,
        a2a.connect(script.server.url, **options) as remote,
    ):
        yield script, remote
