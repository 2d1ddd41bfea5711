"""A caller who never got the task's id: it sends its message again, or it leaves."""

import contextlib
from functools import partial

import pytest
import trio

from tests.a2a.helpers import (
    Caller,
    Slow,
    answer,
    clerk,
    message,
    parrot,
    simulated,
    state,
    user_of,
)
from tests.mcp.helpers import cancel_when
from tests.support.helpers import agent
from tests.support.hosting import hosting_on, listen
from trio_agents import Context, ProviderError, a2a, stage
from trio_agents._convert import jsontext

URL = "https://agents.invalid"
RANDOM = {"messageId": "0c6f6f0e-52a1-4b9c-8d57"}
HEADERS = [(b"a2a-version", b"1.0"), (b"content-type", b"application/json")]
SCOPE = {"type": "http", "method": "POST", "headers": HEADERS, "client": ("127.0.0.1", 1)}


@contextlib.asynccontextmanager
async def behind(gateway, flow):
    """A remote whose streams go through ``gateway(run_the_application, send)``."""

    async def front(scope, receive, send):
        if (b"accept", b"text/event-stream") in scope.get("headers", ()):
            await gateway(partial(app, scope, receive), send)
        else:
            await app(scope, receive, send)

    listener, url = listen()
    async with (
        a2a.serve(flow, url=url) as app,
        hosting_on(listener, front),
        a2a.connect(url) as remote,
    ):
        yield remote


def request(method, **params):
    params["message"] = message("go", role="ROLE_USER", **RANDOM)
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return {"type": "http.request", "body": jsontext.dumps(body)}


async def drop(event):
    pass


@pytest.mark.parametrize("is_done", [True, False])
async def test_a_retry_after_a_lost_reply_does_not_repeat_the_work(is_done):
    started, retried = trio.Event(), trio.Event()

    async def reply(request):
        started.set()
        if not is_done:
            await retried.wait()
        return "Ordered"

    async def gateway(run, send):
        async def relay(event):
            retried.set()
            await send(event)

        if started.is_set():
            return await run(relay)
        await (run(drop) if is_done else cancel_when(started.wait, partial(run, drop)))
        await send({"type": "http.response.start", "status": 504})
        await send({"type": "http.response.body"})

    far = agent("far", reply, repeat=True)
    async with behind(gateway, far) as remote:
        assert await remote.retry(2)("Order") == "Ordered"
    assert len(far.model.requests) == 1


async def test_a_call_that_is_cancelled_before_the_id_comes_still_cancels_its_task(monkeypatch):
    monkeypatch.setattr("trio_agents.a2a._client.ID_SECONDS", 0.05)
    monkeypatch.setattr("trio_agents.a2a._methods.RETRY_SECONDS", 0.05)
    slow = Slow()
    async with behind(lambda run, send: run(drop), slow.stage) as remote:
        await cancel_when(slow.started.wait, partial(remote, "go"))
        with trio.fail_after(20):
            await slow.ended.wait()


@pytest.mark.parametrize(
    ("is_ours", "stays", "sends_again", "outcome"),
    [
        (True, 1, False, "CANCELED"),
        (True, 1, True, "WORKING"),
        (True, 16, False, "WORKING"),
        (False, 1, False, "WORKING"),
    ],
)
async def test_a_stream_that_is_dropped_ends_its_task_only_if_our_client_may_lack_the_id(
    is_ours, stays, sends_again, outcome, autojump_clock
):
    async def receive():
        if requests:
            return requests.pop()
        await trio.sleep(stays)
        return {"type": "http.disconnect"}

    requests = [request("SendStreamingMessage")]
    scope = SCOPE | {"headers": SCOPE["headers"] + [(b"trio-agents-tied", b"1")] * is_ours}
    async with a2a.serve(Slow().stage, url=URL, store=simulated(), caller=lambda _: "ann") as app:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(app, scope, receive, drop)
            if sends_again:
                await trio.sleep(3)
                await Caller(app).send("go", wait=False, **RANDOM)
        [task] = (await Caller(app).call("ListTasks"))["tasks"]
    assert state(task) == outcome


@pytest.mark.parametrize("method", ["SendStreamingMessage", "SendMessage"])
async def test_a_task_belongs_to_the_latest_copy_of_its_message(method, autojump_clock):
    async def attempt(seconds):
        async def receive():
            if requests:
                return requests.pop()
            await trio.sleep(seconds)
            return {"type": "http.disconnect"}

        requests = [request(method)]
        await app(SCOPE | {"headers": [*HEADERS, (b"trio-agents-tied", b"1")]}, receive, drop)

    slow = Slow()
    async with a2a.serve(slow.stage, url=URL, store=simulated()) as app:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(attempt, 2)
            await trio.sleep(1)
            nursery.start_soon(attempt, 9)
            await trio.sleep(8)
            assert not slow.ended.is_set()
        assert slow.ended.is_set()


@pytest.mark.parametrize("method", ["SendStreamingMessage", "SendMessage"])
async def test_a_caller_who_is_gone_before_the_first_reply_leaves_no_task(method, autojump_clock):
    async def receive():
        if requests:
            return requests.pop()
        await committed.wait()
        return {"type": "http.disconnect"}

    async def transact(work, **options):
        result = await original(work, **options)
        if not requests:
            committed.set()
            with trio.CancelScope(shield=True):
                await trio.sleep(0.01)
        return result

    store, committed = simulated(), trio.Event()
    original, store._database.transact = store._database.transact, transact
    requests = [request(method, configuration={"returnImmediately": True})]
    async with a2a.serve(Slow().stage, url=URL, store=store, caller=lambda _: "ann") as app:
        await trio.sleep(0.1)
        await app(SCOPE, receive, drop)
        [task] = (await Caller(app).call("ListTasks"))["tasks"]
    assert state(task) == "CANCELED"


async def test_only_the_same_callers_same_message_is_a_repeat():
    async with a2a.serve(parrot(), url=URL, caller=user_of) as app:
        ann, bob = Caller(app, "ann"), Caller(app, "bob")
        first = await ann.send("Hi", **RANDOM)
        assert await ann.send("Hi", **RANDOM) == first
        others = [
            await bob.send("Hi", **RANDOM),
            await ann.send("Bye", **RANDOM),
            await ann.send("Hi", contextId="other", **RANDOM),
            *[await ann.send("Hi", messageId="1") for _ in "12"],
        ]
    assert len({task["id"] for task in [first, *others]}) == 6


@pytest.mark.parametrize("header", ["x-forwarded-for", "x-real-ip", "forwarded"])
async def test_strangers_who_copy_one_example_get_a_context_each(header):
    async with a2a.serve(parrot(), url=URL) as app:
        contexts = set()
        for address in "192.0.2.1", "192.0.2.2":
            stranger = Caller(app)
            stranger.http.headers[header] = address
            contexts.add((await stranger.send("Hi", **RANDOM))["contextId"])
    assert len(contexts) == 2


async def test_an_answer_that_comes_twice_does_not_approve_the_next_call_too():
    @stage
    async def twice(text: str, ctx: Context) -> list[bool]:
        return [await ctx.ask("First?", bool), await ctx.ask("Second?", bool)]

    async with a2a.serve(twice, url=URL, approvals=True) as app:
        caller = Caller(app)
        id = (await caller.send("go"))["id"]
        for _ in "once", "again":
            assert state(await caller.send("yes", taskId=id, **RANDOM)) == "INPUT_REQUIRED"
        assert answer(await caller.send("no", taskId=id)) == [True, False]


async def test_a_failure_after_an_approval_is_not_taken_out_of_the_conversation():
    desk = clerk([])
    talker = agent("talker", ProviderError("down"), "Fine")
    async with a2a.serve(desk >> talker, url=URL, approvals=True) as app:
        caller = Caller(app)
        task = await caller.send("Refund me")
        assert state(await caller.send("yes", taskId=task["id"], **RANDOM)) == "FAILED"
        again = await caller.send("yes", contextId=task["contextId"], **RANDOM)
        await caller.send("no", taskId=again["id"])
    assert talker.model.requests[1].continuation.messages[0].text == "refunded"
