"""The server, called with no socket."""

import contextlib
import contextvars
import functools
import subprocess
import sys

import attrs
import pytest
import trio

from tests.a2a.helpers import (
    Caller,
    Order,
    Slow,
    answer,
    clerk,
    double,
    echo,
    message,
    parrot,
    simulated,
    state,
    user_of,
)
from tests.support.helpers import after, agent, no_task_left
from trio_agents import (
    Budget,
    CompositionError,
    Context,
    File,
    ProviderError,
    ToolCall,
    ToolError,
    a2a,
    stage,
    tool,
)
from trio_agents.a2a import _tasks
from trio_agents.a2a._wire import Code
from trio_agents.messages import AssistantMessage, UserMessage
from trio_agents.middleware import Blocked, Guard

URL = "https://agents.invalid/shop"


@contextlib.asynccontextmanager
async def calling(flow, **options):
    async with a2a.serve(flow, url=URL, **options) as app:
        yield Caller(app)


@contextlib.asynccontextmanager
async def two_callers(flow, **options):
    async with a2a.serve(flow, url=URL, caller=user_of, **options) as app:
        yield Caller(app, "a"), Caller(app, "b")


async def test_the_card_is_public_and_describes_the_flow():
    async with calling(double, caller=user_of) as nobody:
        card = (await nobody.http.get("/shop/.well-known/agent-card.json")).json()
        assert (await nobody.post("ListTasks")).status_code == 401
    assert (card["name"], card["skills"][0]["description"]) == ("double", "Double an order.")
    assert card["supportedInterfaces"][0]["url"] == URL


async def test_a_caller_function_that_fails_refuses_the_request(caplog):
    async with calling(echo, caller=lambda scope: scope["user"]) as caller:
        assert (await caller.post("ListTasks")).status_code == 401
    assert "KeyError" in caplog.text


async def test_tasks_end_with_the_block():
    slow = Slow()
    with no_task_left():
        async with calling(slow.stage) as caller:
            task = await caller.send("go", wait=False)
            await slow.started.wait()
            assert await caller.state(task) == "WORKING"
        assert slow.ended.is_set()
    assert await caller.state(task) == "CANCELED"
    assert await caller.send("go") == Code.INTERNAL_ERROR


async def test_cancelling_answers_once_nothing_of_the_run_is_left():
    slow = Slow()
    async with calling(slow.stage) as caller:
        task = await caller.send("go", wait=False)
        await slow.started.wait()
        for _ in "once", "again":
            assert state(await caller.call("CancelTask", id=task["id"])) == "CANCELED"
            assert slow.ended.is_set()


async def test_a_caller_sees_only_its_own_tasks_and_contexts():
    async with two_callers(parrot()) as (a, b):
        task = await a.send("secret")
        for method in "GetTask", "CancelTask", "SubscribeToTask":
            assert await b.call(method, id=task["id"]) == Code.TASK_NOT_FOUND
        assert await b.send("x", taskId=task["id"]) == Code.TASK_NOT_FOUND
        assert await b.send("x", contextId=task["contextId"]) == Code.INVALID_PARAMS
        assert (await b.call("ListTasks", contextId=task["contextId"]))["tasks"] == []
        await a.send("mine", contextId="chosen")
        assert answer(await b.send("x", contextId="chosen")) == "x"
        assert answer(await a.send("more", contextId=task["contextId"])) == "secret more"


async def test_anonymous_callers_list_nothing_and_reach_a_task_by_its_id():
    async with calling(parrot()) as anyone:
        task = await anyone.send("secret")
        for narrowed in {}, {"contextId": task["contextId"]}:
            listed = await anyone.call("ListTasks", historyLength=9, **narrowed)
            assert (listed["tasks"], listed["totalSize"], listed["nextPageToken"]) == ([], 0, "")
        assert await anyone.state(task) == "COMPLETED"


@pytest.mark.parametrize("is_proxied", [False, True])
async def test_strangers_cannot_meet_in_a_context_with_a_short_id(is_proxied):
    async def from_afar(scope, receive, send):
        await app(scope | {"client": ("192.0.2.1", 1)}, receive, send)

    async with a2a.serve(parrot(), url=URL) as app:
        stranger = Caller(app if is_proxied else from_afar)
        if is_proxied:
            stranger.http.headers["x-forwarded-for"] = "192.0.2.1"
        assert await stranger.send("secret", contextId="1") == Code.INVALID_PARAMS
        await stranger.send("one", contextId="d2c1a7e0-5b3f-4c88-9e61")
        assert answer(await stranger.send("two", contextId="d2c1a7e0-5b3f-4c88-9e61")) == "one two"


async def test_the_tasks_of_a_conversation_take_turns(autojump_clock):
    talker = agent("talker", after(5, "one"), "two")
    async with calling(talker) as caller:
        first = await caller.send("1", wait=False)
        await trio.sleep(1)
        assert answer(await caller.send("2", contextId=first["contextId"])) == "two"
    assert [m.text for m in talker.model.requests[1].continuation.messages] == ["1", "one", "2"]


async def test_tasks_with_no_conversation_run_at_once_in_one_context(autojump_clock):
    async with calling(Slow().stage, store=simulated()) as caller:
        tasks = [await caller.send("go", wait=False, contextId="c") for _ in "12"]
        await trio.sleep(1)
        assert [await caller.state(task) for task in tasks] == ["WORKING"] * 2


async def test_tasks_that_wait_their_turn_get_their_requests_variables_and_no_unfit_input():
    user, go_on = contextvars.ContextVar("user"), trio.Event()

    async def refuse(request):
        await go_on.wait()
        raise CompositionError("no audio")

    def identify(scope):
        user.set(user_of(scope))
        return "all"

    talker = agent("talker", refuse, lambda request: user.get())
    async with a2a.serve(talker, url=URL, caller=identify) as app:
        await Caller(app, "a").send("odd", contextId="c", wait=False)
        second = await Caller(app, "b").send("2", contextId="c", wait=False)
        go_on.set()
        await Caller(app, "c").stream("SubscribeToTask", id=second["id"])
        assert answer(await Caller(app, "c").call("GetTask", id=second["id"])) == "b"
    assert [m.text for m in talker.model.requests[1].continuation.messages] == ["2"]


async def test_an_output_of_a_class_that_the_flow_does_not_declare_is_sent():
    async with calling(stage(lambda text: Order(text, 1), name="order")) as caller:
        assert answer(await caller.send("tea")) == ORDER


async def test_callers_that_are_objects_are_kept_apart():
    people = {"a": object(), "b": object()}
    async with a2a.serve(echo, url=URL, caller=lambda scope: people[user_of(scope)]) as app:
        task = await Caller(app, "a").send("Hi")
        states = [await Caller(app, name).state(task) for name in people]
    assert states == ["COMPLETED", Code.TASK_NOT_FOUND]


async def test_a_task_has_only_so_many_streams(monkeypatch, autojump_clock):
    monkeypatch.setattr("trio_agents.a2a._methods.MAX_WATCHERS", 1)
    async with calling(Slow().stage, store=simulated()) as caller:
        id = (await caller.send("go", wait=False))["id"]
        for _ in "first", "after that has left":
            with trio.move_on_after(2) as held:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(functools.partial(caller.post, "SubscribeToTask", id=id))
                    await trio.sleep(1)
                    assert (await caller.post("SubscribeToTask", id=id)).status_code == 503
            assert held.cancelled_caught


@pytest.mark.slow
def test_only_serving_needs_the_store():
    code = """if True:
        import sys, trio
        sys.modules["sqlalchemy"] = None
        from trio_agents import a2a, stage
        assert "trio_agents.store" not in sys.modules
        trio.run(a2a.serve(stage(str.strip), url="http://a").__aenter__)"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "a2a.serve() needs" in said and said.endswith('"trio-agents[store]"\n')


async def test_an_input_that_the_model_cannot_take_does_not_spoil_the_conversation():
    talker = agent("talker", "one", CompositionError("no audio"), "two")
    async with calling(talker) as caller:
        states = [state(await caller.send(text, contextId="c")) for text in ("1", "odd", "2")]
    assert states == ["COMPLETED", "FAILED", "COMPLETED"]
    assert [m.text for m in talker.model.requests[2].continuation.messages] == ["1", "one", "2"]


def no_secrets(text):
    if "secret" in text:
        raise Blocked("Not that.")


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("between", [["odd", "secret"], ["secret", "odd"], ["odd", "secret"] * 2])
async def test_a_blocked_message_does_not_keep_an_unfit_one_in_the_conversation(between, is_stored):
    replies = "one", *[CompositionError("no audio")] * between.count("odd"), "two"
    talker = agent("talker", *replies, middleware=[Guard(input=no_secrets)])
    async with calling(talker, store=simulated() if is_stored else None) as caller:
        for text in "1", *between, "2":
            await caller.send(text, contextId="c")
    assert [m.text for m in talker.model.requests[-1].continuation.messages] == ["1", "one", "2"]


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("failure", ["A secret", ProviderError("down"), ToolCall("unstorable")])
async def test_a_task_that_fails_leaves_its_message_in_the_conversation(failure, is_stored):
    @tool
    async def unstorable(ctx: Context) -> str:
        return await (Box.pack >> Box.unpack_if_allowed)("x")

    guard = Guard(output=no_secrets)
    talker = agent("talker", "one", failure, "three", middleware=[guard], tools=[unstorable])
    async with calling(talker, store=simulated() if is_stored else None) as caller:
        states = [state(await caller.send(text, contextId="c")) for text in "123"]
    assert states[0] == states[2] == "COMPLETED" and states[1] in ("FAILED", "REJECTED")
    asked = talker.model.requests[-1].continuation.messages
    assert [m.text for m in asked if isinstance(m, UserMessage)] == ["1", "2", "3"]


class Box:
    """No snapshot can hold one."""

    pack = stage(lambda text: Box(), name="pack")
    unpack = stage(lambda box: "unpacked", name="unpack")

    @stage
    async def unpack_if_allowed(box, ctx: Context):
        return await ctx.ask("Open it?", bool)


async def test_in_memory_only_what_a_pause_holds_must_be_storable():
    boxing = Box.pack >> Box.unpack >> agent("a", "Hi", repeat=True)
    flow = boxing >> clerk(refunds := []) >> Box.pack >> Box.unpack
    async with calling(flow, approvals=True) as caller:
        task = await caller.send("Refund me")
        assert answer(await caller.send("yes", taskId=task["id"])) == "unpacked"
    assert refunds == [5]


async def test_in_memory_an_input_need_not_be_storable():
    @attrs.define
    class Search:
        words: str
        pattern: object = attrs.field(init=False, factory=object)

    @stage
    async def search(asked: Search) -> str:
        return asked.words

    async with calling(search) as caller:
        assert answer(await caller.send({"data": {"words": "tea"}})) == "tea"


@pytest.mark.parametrize("is_stored", [False, True])
async def test_an_approved_call_is_made_once_though_its_task_then_fails(is_stored):
    @tool(needs_approval=True)
    async def refund() -> str:
        refunds.append(5)
        return "refunded"

    refunds = []
    desk = agent("desk", ToolCall("refund"), ProviderError("down"), "Done", tools=[refund])
    async with calling(desk, approvals=True, store=simulated() if is_stored else None) as caller:
        task = await caller.send("Refund me", contextId="c")
        assert state(await caller.send("yes", taskId=task["id"])) == "FAILED"
        assert answer(await caller.send("Well?", contextId="c")) == "Done"
    assert refunds == [5]
    assert desk.model.requests[-1].continuation.messages[2].results[0].text == "refunded"


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("sequel", ["a new message", "an answer that is refused", "a cancel"])
async def test_an_approved_call_is_made_once_whatever_comes_of_the_other(sequel, is_stored):
    @attrs.frozen
    class Count:
        value: int = attrs.field(validator=attrs.validators.gt(0))

    @tool(needs_approval=True)
    async def refund() -> str:
        refunds.append(5)
        return "refunded"

    @tool
    async def count(ctx: Context) -> int:
        await trio.sleep(0.01)
        return (await ctx.ask("How many?", Count)).value

    refunds = []
    desk = agent("desk", [ToolCall("refund"), ToolCall("count")], "Done", tools=[refund, count])
    async with calling(desk, approvals=True, store=simulated() if is_stored else None) as caller:
        task = await caller.send("Refund me", contextId="c")
        approval, question = task["status"]["message"]["parts"][1]["data"]["pending"]
        decision = {"approve": [approval["id"]]}
        if sequel == "an answer that is refused":
            decision["answer"] = {question["id"]: {"value": 0}}
        assert state(await caller.send({"data": decision}, taskId=task["id"])) == "INPUT_REQUIRED"
        if sequel == "a cancel":
            await caller.call("CancelTask", id=task["id"])
        if sequel == "an answer that is refused":
            decision = {"answer": {question["id"]: {"value": 1}}}
            done = await caller.send({"data": decision}, taskId=task["id"])
        else:
            done = await caller.send("Never mind", contextId="c")
    assert (answer(done), refunds) == ("Done", [5])
    assert desk.model.requests[-1].continuation.messages[2].results[0].text == "refunded"


async def test_a_context_goes_on_after_a_task_fails_with_a_call_still_pending():
    @tool(needs_approval=True)
    async def refund(amount: int) -> str:
        raise OSError("the till is shut")

    calls = [ToolCall("refund", {"amount": amount}) for amount in (1, 2)]
    async with calling(agent("desk", calls, "Sorry", tools=[refund]), approvals=True) as caller:
        task = await caller.send("Refund me", contextId="c")
        first, _ = task["status"]["message"]["parts"][1]["data"]["pending"]
        decision = {"data": {"approve": [first["id"]]}}
        assert state(await caller.send(decision, taskId=task["id"])) == "FAILED"
        assert answer(await caller.send("Well?", contextId="c")) == "Sorry"


async def test_a_new_task_cancels_the_one_that_waits_at_once_and_for_good():
    slow = Slow()
    replies = ToolCall("refund"), ToolCall("refund"), slow.wait
    refund = tool(lambda: "refunded", name="refund", description="Refund.", needs_approval=True)
    desk = agent("desk", *replies, tools=[refund], middleware=[Guard(input=no_secrets)])
    async with calling(desk) as caller:
        for next_message in "secret", "slow":
            task = await caller.send("Refund me", contextId="c")
            await caller.send(next_message, contextId="c", wait=next_message == "secret")
            if next_message == "slow":
                await slow.started.wait()
            assert await caller.state(task) == "CANCELED"


async def test_the_stream_of_a_task_that_waits_ends_with_the_block(autojump_clock):
    async def subscribe():
        updates.extend(await caller.stream("SubscribeToTask", id=id))

    updates = []
    with trio.fail_after(30):
        async with trio.open_nursery() as nursery, calling(clerk([])) as caller:
            id = (await caller.send("Refund me"))["id"]
            nursery.start_soon(subscribe)
            await trio.sleep(1)
    assert state(updates[-1]["statusUpdate"]) == "CANCELED"


async def test_tasks_are_listed_newest_first_a_page_at_a_time():
    async with two_callers(echo) as (caller, _):
        ids = [(await caller.send(str(n)))["id"] for n in range(3)]
        first = await caller.call("ListTasks", pageSize=2)
        rest = await caller.call("ListTasks", page_size=2, pageToken=first["nextPageToken"])
        assert (await caller.call("ListTasks", status="TASK_STATE_WORKING"))["totalSize"] == 0
        assert await caller.call("ListTasks", pageToken="x") == Code.INVALID_PARAMS
    assert [task["id"] for task in first["tasks"] + rest["tasks"]] == ids[::-1]
    assert (rest["nextPageToken"], "artifacts" in rest["tasks"][0]) == ("", False)


async def test_an_errors_details_stay_on_the_server(caplog):
    @stage
    async def broken(text: str) -> object:
        errors = {"ours": OSError("the password is dummy"), "theirs": ToolError("no such order")}
        if text in errors:
            raise errors[text]
        return object()

    async with calling(broken) as caller:
        ours, theirs, odd = [await caller.send(text) for text in ("ours", "theirs", "odd")]
    assert state(ours) == state(theirs) == state(odd) == "FAILED"
    assert "dummy" not in str(ours) and "OSError" not in str(ours)
    assert "no such order" in str(theirs)
    assert "the password is dummy" in caplog.text and ours["id"] in caplog.text


async def test_a_caller_may_not_approve_unless_the_server_opts_in():
    async with calling(clerk(refunds := [])) as caller:
        task = await caller.send("Refund me")
        assert state(task) == "INPUT_REQUIRED" and "amount" not in str(task)
        assert await caller.send("approve", taskId=task["id"]) == Code.UNSUPPORTED_OPERATION
        again = await caller.send("approve", contextId=task["contextId"])
        assert (state(again), await caller.state(task)) == ("INPUT_REQUIRED", "CANCELED")
        assert state(await caller.call("CancelTask", id=again["id"])) == "CANCELED"
    assert not refunds


@pytest.mark.parametrize(
    ("reply", "told"),
    [("Approve.", "refunded"), ("no", "denied"), ("yes, but only half", "only half")],
)
async def test_words_answer_a_pause_and_only_a_plain_yes_approves(reply, told):
    async with calling(clerk(refunds := []), approvals=True) as caller:
        task = await caller.send("Refund me")
        assert told in answer(await caller.send(reply, taskId=task["id"]))
        assert await caller.send(reply, taskId=task["id"]) == Code.UNSUPPORTED_OPERATION
    assert refunds == ([5] if told == "refunded" else [])


async def test_data_answers_each_call_by_its_id():
    async with two_callers(clerk(refunds := []), approvals=True) as (a, b):
        task = await a.send("Refund me")
        [call] = task["status"]["message"]["parts"][1]["data"]["pending"]
        assert (call["name"], call["arguments"]) == ("refund", {"amount": 5})
        decision = {"data": {"approve": [call["id"]]}}
        assert await b.send(decision, taskId=task["id"]) == Code.TASK_NOT_FOUND
        for wrong in {"approve": ["other"]}, {"approve": [call["id"]], "arguments": {}}:
            assert await a.send({"data": wrong}, taskId=task["id"]) == Code.INVALID_PARAMS
        assert answer(await a.send(decision, taskId=task["id"])) == "refunded"
    assert refunds == [5]


async def test_the_servers_own_approver_and_budget_bind_each_task():
    options = {"approver": lambda call: True, "budget": Budget(requests=1)}
    async with calling(clerk(refunds := []), **options) as caller:
        assert [state(await caller.send("Refund me")) for _ in "12"] == ["FAILED"] * 2
    assert refunds == [5, 5]


async def test_a_task_joins_no_enclosing_run_and_sees_the_requests_variables():
    user = contextvars.ContextVar("user")

    @stage
    async def host(text: str) -> str:
        flow = agent("who", lambda request: user.get())
        async with calling(flow, caller=lambda scope: bool(user.set("ada"))) as caller:
            return answer(await caller.send(text))

    result = await host.run("Who?")
    assert (result.output, result.usage.requests) == ("ada", 0)


async def test_an_assistant_message_is_sent_as_a_message():
    @stage
    async def greet(text: str) -> AssistantMessage:
        return AssistantMessage("Hello")

    async with calling(greet) as caller:
        reply = await caller.call("SendMessage", message=message("Hi", role="ROLE_USER"))
    assert reply["message"]["parts"] == [{"text": "Hello"}]


@stage
async def size(file: File) -> int:
    return len(file.data)


ORDER = {"item": "tea", "count": 1}


@pytest.mark.parametrize(
    ("flow", "parts", "outcome"),
    [
        (echo, ["a", "b"], "a\nb"),
        (echo, [{"data": [1]}], [1]),
        (double, ["Please:", {"data": ORDER}], ORDER | {"count": 2}),
        (double, ['{"item": "tea", "count": 1}'], ORDER | {"count": 2}),
        (size, [{"raw": "aGk"}], 2),
        (double, [{"data": ORDER | {"count": "1"}}], Code.INVALID_PARAMS),
        (double, [{"data": None}], Code.INVALID_PARAMS),
        (double, [{"raw": "aGk="}], Code.CONTENT_TYPE_NOT_SUPPORTED),
        (echo, [{"raw": "AP8="}], Code.CONTENT_TYPE_NOT_SUPPORTED),
        (echo, [{"url": "file:///absent.txt"}], Code.CONTENT_TYPE_NOT_SUPPORTED),
        (echo, [{"raw": "!"}], Code.INVALID_PARAMS),
        (echo, [{"kind": "file"}], Code.INVALID_PARAMS),
        (echo, [], Code.INVALID_PARAMS),
    ],
)
async def test_parts_become_the_input_that_the_flow_declares(flow, parts, outcome):
    async with calling(flow) as caller:
        task = await caller.send(*parts)
    assert (answer(task) if isinstance(task, dict) else task) == outcome


LIST = b'{"jsonrpc": "2.0", "id": 1, "method": "ListTasks"}'


@pytest.mark.parametrize(
    ("body", "headers", "code"),
    [
        (b"{", {}, Code.PARSE_ERROR),
        (b"[" * 1000, {}, Code.PARSE_ERROR),
        (b"[]", {}, Code.INVALID_REQUEST),
        (LIST.replace(b"ListTasks", b"message/send"), {}, Code.METHOD_NOT_FOUND),
        (LIST.replace(b"ListTasks", b"GetTask"), {}, Code.INVALID_PARAMS),
        (LIST, {"a2a-version": ""}, Code.VERSION_NOT_SUPPORTED),
        (LIST, {"content-type": "text/plain"}, Code.CONTENT_TYPE_NOT_SUPPORTED),
    ],
)
async def test_a_bad_request_gets_its_code(body, headers, code):
    async with calling(echo) as caller:
        headers = {"content-type": "application/json"} | headers
        reply = await caller.http.post("/", content=body, headers=headers)
    assert reply.json()["error"]["code"] == code


async def test_a_run_and_a_kept_task_have_their_lifetimes(autojump_clock, monkeypatch):
    assert (_tasks.RUN_SECONDS, _tasks.KEEP_SECONDS) == (6 * 3600, 24 * 3600)
    for name, seconds in ("RUN", 6), ("KEEP", 24), ("SWEEP", 1):  # a store polls, so hours are slow
        monkeypatch.setattr(_tasks, f"{name}_SECONDS", seconds)
    slow = Slow()
    async with calling(slow.stage, store=simulated()) as caller:
        task = await caller.send("go")
        assert (state(task), slow.ended.is_set()) == ("FAILED", True)
        assert trio.current_time() == pytest.approx(6, abs=0.5)
        await trio.sleep(23)
        assert await caller.state(task) == "FAILED"
        await trio.sleep(2.5)
        assert await caller.state(task) == Code.TASK_NOT_FOUND
        assert await caller.send("go", contextId=task["contextId"]) == Code.INVALID_PARAMS


async def test_tasks_at_work_are_limited_for_each_caller_and_in_all(monkeypatch):
    monkeypatch.setattr("trio_agents.a2a._tasks.MAX_WORKING", 3)
    monkeypatch.setattr("trio_agents.a2a._tasks.MAX_WORKING_PER_CALLER", 2)
    async with two_callers(Slow().stage) as (a, b):
        tasks = [await caller.send("go", wait=False) for caller in (a, a, a, b, b)]
        assert [task == Code.INTERNAL_ERROR for task in tasks] == [0, 0, 1, 0, 1]
        await a.call("CancelTask", id=tasks[0]["id"])
        assert state(await b.send("go", wait=False)) == "SUBMITTED"


@pytest.mark.parametrize(("limit", "value"), [("MAX_TASKS", 4), ("MAX_BYTES", 10_000)])
async def test_room_is_taken_from_the_caller_who_has_most(limit, value, monkeypatch):
    monkeypatch.setattr(f"trio_agents.a2a._tasks.{limit}", value)
    async with two_callers(echo) as (a, b):
        quiet = await a.send("x" * 1000)
        loud = [await b.send("x" * 1000) for _ in range(6)]
        assert await a.state(quiet) == "COMPLETED"
        assert [await b.state(t) for t in loud] == [Code.TASK_NOT_FOUND] * 3 + ["COMPLETED"] * 3
        endless = [await b.send("x" * 1000, contextId="one") for _ in range(4)]
        assert (endless[-1], await a.state(quiet)) == (Code.INTERNAL_ERROR, "COMPLETED")


async def test_a_run_that_says_too_much_fails(monkeypatch):
    monkeypatch.setattr("trio_agents.a2a._tasks.MAX_OUTPUT", 1000)
    for flow in echo, parrot():
        async with calling(flow) as caller:
            task = await caller.send("word " * 500)
        assert (state(task), "artifacts" in task) == ("FAILED", False)


@pytest.mark.parametrize(
    ("flow", "options", "words"),
    [
        (print, {}, "Wrap a function"),
        (echo, {"url": "/shop"}, "https://"),
        (echo, {"url": "https://user:secret@agents.invalid"}, "password"),
        (echo, {"caller": lambda: None}, "scope"),
        (echo, {"approvals": "no"}, "True or False"),
        (echo, {"budget": 5}, "Budget"),
        (echo, {"store": "tasks.db"}, "Store"),
    ],
)
async def test_misuse_is_refused(flow, options, words):
    with pytest.raises(CompositionError, match=words):
        async with a2a.serve(flow, **{"url": URL} | options):
            pass


async def test_a_run_that_starts_before_its_commit_returns_has_the_requests_variables(
    autojump_clock, monkeypatch
):
    user, store = contextvars.ContextVar("user", default="nobody"), simulated()
    transact = store._database.transact

    async def slow_to_return(work, **options):
        done = await transact(work, **options)
        await trio.sleep(2 if user.get() == "ada" and not flow.model.requests else 0)
        return done

    monkeypatch.setattr(store._database, "transact", slow_to_return)
    flow = agent("who", lambda request: user.get())
    async with calling(flow, store=store, caller=lambda scope: user.set("ada") and 1) as caller:
        assert answer(await caller.send("Who?")) == "ada"
