import attrs
import pytest
import trio

from tests.support.helpers import after, agent, approve_all, only, read, results, step, stored
from trio_agents import (
    Agent,
    AgentError,
    CompositionError,
    Context,
    ContextOverflow,
    Continuation,
    ContinuationError,
    IncompleteResponse,
    Middleware,
    ProviderError,
    Refusal,
    Reply,
    RequestStarted,
    Settings,
    ToolCall,
    ToolError,
    ToolFinished,
    ToolStarted,
    stage,
)
from trio_agents.messages import AssistantMessage, SystemMessage, Thinking, UserMessage
from trio_agents.middleware import Compaction, Failover, RequestLimit
from trio_agents.models import TextDelta
from trio_agents.testing import ScriptedModel, override


async def echo(text: str) -> str:
    return text


class Log(Middleware):
    def __init__(self, name, log):
        self.name, self.log = name, log

    async def stage(self, ctx, input, proceed):
        self.log.append(f"{self.name} stage {ctx.stage.name}")
        return await proceed(input)

    async def request(self, ctx, request, proceed):
        self.log.append(f"{self.name} request {ctx.stage.name}")
        return await proceed(request)

    async def tool(self, ctx, call, proceed):
        self.log.append(f"{self.name} tool {call.name}")
        return await proceed(call)


async def test_a_runs_middleware_reaches_everything_and_an_agents_only_that_agent():
    log = []
    sub = agent("sub", "ok")
    boss = agent(
        "boss", ToolCall("sub", {"input": "x"}), "ok", tools=[sub], middleware=[Log("own", log)]
    )
    await boss.run("go", middleware=[Log("run", log)])
    assert log == [
        *("run stage boss", "own stage boss", "run request boss", "own request boss"),
        *("run tool sub", "own tool sub", "run stage sub", "run request sub"),
        *("run request boss", "own request boss"),
    ]


async def test_the_request_hook_sees_each_attempt(autojump_clock):
    log, model = [], ScriptedModel(ProviderError("busy", retryable=True), "ok", retries=1)
    await Agent("a", model=model).run("go", middleware=[Log("m", log)])
    assert log.count("m request a") == 2


async def test_hooks_can_rewrite_refuse_and_answer():
    class Edit(Middleware):
        async def stage(self, ctx, input, proceed):
            return (await proceed(input.replace("1234", "****"))).upper()

        async def request(self, ctx, request, proceed):
            if len(request.continuation.messages) > 1:
                return Reply(AssistantMessage(" ".join(r.text for r in results(request))))
            return await proceed(request)

        async def tool(self, ctx, call, proceed):
            if call.arguments["text"] == "bad":
                raise ToolError("blocked")
            return await proceed(attrs.evolve(call, arguments={"text": "edited"}))

    calls = [ToolCall("echo", {"text": text}) for text in ("good", "bad")]
    session = agent("a", calls, tools=[echo], middleware=[Edit()]).session("pin 1234")
    events = await read(session)
    assert (events[-1].output, events[-1].usage.requests) == ("EDITED BLOCKED", 1)
    assert session.continuation.messages[0].text == "pin ****"
    assert {"text": "edited"} in [event.arguments for event in only(ToolStarted, events)]


async def test_a_reply_that_a_guardrail_turns_down_is_not_kept_or_replayed():
    class Guard(Middleware):
        async def request(self, ctx, request, proceed):
            reply = await proceed(request)
            if "secret" in reply.message.text:
                raise AgentError("leak")
            return reply

    with pytest.raises(AgentError) as raised:
        await agent("a", "a secret", middleware=[Guard()])("go")
    assert [message.text for message in raised.value.continuation.messages] == ["go"]
    assert await agent("a", "a secret", "fine", middleware=[Guard()]).retry(2)("go") == "fine"


async def test_a_middleware_can_call_an_agent_without_meeting_itself():
    judge = agent("judge", True, output=bool)

    class Guard(Middleware):
        async def stage(self, ctx, input, proceed):
            return await proceed(input) if await judge(input) else "no"

    result = await agent("a", "ok").run("go", middleware=[Guard()])
    assert (result.output, result.usage.requests) == ("ok", 2)


async def test_proceeding_twice_does_the_work_twice():
    class Twice(Middleware):
        async def stage(self, ctx, input, proceed):
            return [await proceed(input), await proceed("again")]

    worker = agent("a", "one", "two", middleware=[Twice()])
    assert await worker("go") == ["one", "two"]


async def test_a_swapped_model_is_checked_against_the_stamp():
    other = ScriptedModel("leak", provider="other")

    class Swap(Middleware):
        async def request(self, ctx, request, proceed):
            return await proceed(attrs.evolve(request, model=other))

    with pytest.raises(ContinuationError):
        await agent("a", middleware=[Swap()]).run("go", continuation=Continuation([], "scripted"))
    assert not other.requests


@pytest.mark.parametrize(
    ("limit", "starts"),
    [
        ({"concurrent": 2}, [0, 0, 10, 10]),
        ({"per_second": 0.5}, [0, 2, 4, 6]),
        ({"concurrent": 2, "per_second": 1}, [0, 1, 10, 11]),
    ],
)
async def test_a_request_limit(limit, starts, autojump_clock):
    seen = []

    async def reply(request):
        seen.append(trio.current_time())
        return await after(10, "ok")(request)

    await agent("a", reply, repeat=True).map().run(list("abcd"), middleware=[RequestLimit(**limit)])
    assert seen == starts


def test_a_request_limit_outlives_a_trio_run():
    worker = agent("a", "ok", repeat=True, middleware=[RequestLimit(per_second=1000)])

    async def main():
        with trio.fail_after(10):
            return await worker("go")

    assert [trio.run(main) for _ in range(10)] == ["ok"] * 10
    with pytest.raises(CompositionError, match="limits nothing"):
        RequestLimit()


async def test_failover_in_the_middle_of_a_conversation_reruns_no_tool():
    call = ToolCall("echo", {"text": "x"})
    first = ScriptedModel([Thinking("hm", native={"sig": 1}), call], ProviderError("down"), "back")
    broken = ScriptedModel(ProviderError("too"), provider="broken")
    backup = ScriptedModel(call, "done", provider="backup")
    options = {"settings": Settings(extra={"own": 1}), "middleware": [Failover(broken, backup)]}
    worker = Agent("a", model=first, tools=[echo], **options)
    result = await worker.run("go")
    assert (result.output, result.usage.tool_calls, len(first.requests)) == ("done", 2, 2)
    assert backup.requests[0].continuation == first.requests[1].continuation.portable()
    assert [request.settings.extra for request in backup.requests] == [{}, {}]
    assert result.continuation.provider == "backup"
    assert (await worker.run("more", continuation=result.continuation)).output == "back"


class Cut:
    provider, name = "cut", "cut"

    async def respond(self, request, emit):
        await emit(TextDelta("Half"))
        raise IncompleteResponse("cut")


async def test_what_does_not_fail_over():
    backup = ScriptedModel("ok", provider="backup")
    for model, kind in [(Cut(), IncompleteResponse), (ScriptedModel(Refusal("no")), Refusal)]:
        with pytest.raises(kind):
            await Agent("a", model=model, middleware=[Failover(backup)])("go")
    with pytest.raises(ContinuationError):
        await agent("a", middleware=[Failover(backup)]).run(
            "go", continuation=Continuation([], "x")
        )
    assert not backup.requests


async def test_when_every_model_fails_the_conversation_keeps_its_stamp():
    backup = ScriptedModel(ProviderError("second"), provider="backup")
    worker = agent("a", ProviderError("first"), middleware=[Failover(backup)])
    with pytest.raises(ProviderError, match="first") as raised:
        await worker.run("go", continuation=Continuation([], "scripted"))
    assert raised.value.continuation.provider == "scripted"


def history(turns):
    pairs = [(UserMessage(f"question {n} " * 20), AssistantMessage("answer")) for n in range(turns)]
    return Continuation([SystemMessage("Rules."), *(message for pair in pairs for message in pair)])


async def test_compaction_keeps_the_task_and_each_call_with_its_result():
    calls = [ToolCall("echo", {"text": f"{n} " * 100}) for n in range(10)]
    worker = agent("a", *calls, "done", tools=[echo], middleware=[Compaction(500)])
    result = await worker.run("The task.", continuation=history(3))
    system, task, *rest = result.continuation.messages
    assert (system.text, task.text) == ("Rules.", "The task.")
    assert rest[-2].results[0].text.startswith("9 ")
    assert max(len(request.continuation.messages) for request in worker.model.requests) < 16


async def test_compaction_summarises_on_overflow_within_a_request_limit():
    def reply(request):
        return ContextOverflow("long") if len(request.continuation.messages) > 30 else "ok"

    def summarise(request):
        too_long = len(request.continuation.messages[0].text) > 3000
        return ContextOverflow("long") if too_long else "Gist."

    summary = ScriptedModel(summarise, repeat=True)
    layers = [RequestLimit(concurrent=1), Compaction(summary=summary)]
    with trio.fail_after(10):
        worker = agent("a", reply, repeat=True)
        result = await worker.run("Now?", continuation=history(24), middleware=layers)
    assert result.continuation.messages[1].text.endswith("Gist.\nGist.")
    assert "question 0" in summary.requests[0].continuation.messages[0].text
    assert result.usage.requests == 5


async def test_an_overflow_that_compaction_cannot_cure_is_raised():
    worker = agent("a", ContextOverflow("long"), repeat=True, middleware=[Compaction()])
    with pytest.raises(ContextOverflow) as raised:
        await worker.run("go", continuation=history(8))
    assert len(raised.value.continuation.messages) == 18
    assert len(worker.model.requests[-1].continuation.messages) == 2


async def test_override_replaces_by_name_and_keeps_real_models_out():
    real = Agent("real", model="openai:gpt-5")
    flow = agent("boss", ToolCall("real", {"input": "x"}), "ok", tools=[real]) >> step("a") >> real
    with override({"real": ScriptedModel("fake", repeat=True)}), override({"a": step("b", "x")}):
        assert await flow("go") == "fake"
    with override({"real": step("b")}):
        result = await real.run("go")
    assert (result.output, len(result.continuation.messages)) == ("gob", 1)
    with override(), pytest.raises(CompositionError, match=r"real: .*override") as raised:
        await real("go")
    assert raised.value.usage.requests == 0


async def test_an_override_may_wrap_what_it_replaces():
    flaky = agent("a", OSError(), "ok")
    with override({"a": flaky.retry(2)}):
        assert await flaky("go") == "ok"


async def test_a_script_that_runs_out_says_so():
    with pytest.raises(AssertionError, match="no reply left for request 1"):
        await agent("a")("go")


def long_calls(count):
    return [ToolCall("echo", {"text": f"{n} " * 100}) for n in range(count)]


def said_by_the_user(request):
    return [m.text for m in request.continuation.messages if isinstance(m, UserMessage)]


async def test_compaction_keeps_the_task_when_an_answer_was_corrected():
    replies = *long_calls(3), "no number", *long_calls(9), 7
    worker = agent("a", *replies, tools=[echo], output=int, middleware=[Compaction(500)])
    assert (await worker.run("The task.", continuation=history(3))).output == 7
    assert all("The task." in said_by_the_user(request) for request in worker.model.requests)


@pytest.mark.parametrize("turn", range(1, 10, 2))
@pytest.mark.parametrize("summary", [None, ScriptedModel("Gist.", repeat=True)])
async def test_compaction_keeps_every_message_that_was_sent(turn, summary):
    layers = [Compaction(1000, summary=summary)]
    worker = agent("a", *long_calls(20), "done", tools=[echo], middleware=layers)
    async with worker.session("The task.") as session:
        async for event in session:
            if isinstance(event, ToolFinished) and session.usage.tool_calls in (turn, turn + 1):
                session.send("Also use tabs.")
    requests = worker.model.requests
    assert said_by_the_user(requests[-1])[-3:] == ["The task.", "Also use tabs.", "Also use tabs."]
    assert all("The task." in said_by_the_user(request) for request in requests)
    assert min(len(request.continuation.messages) for request in requests[5:]) >= 7


async def test_compaction_keeps_about_half_of_one_long_earlier_turn():
    earlier = await agent("a", *long_calls(20), "done", tools=[echo]).run("The first task.")
    worker = agent("a", "ok", middleware=[Compaction(2000)])
    await worker.run("And now?", continuation=earlier.continuation)
    [request] = worker.model.requests
    assert said_by_the_user(request) == ["The first task.", "And now?"]
    assert 10 < len(request.continuation.messages) < 25


async def test_a_large_message_that_must_be_kept_costs_few_summaries():
    summary = ScriptedModel("Gist.", repeat=True)
    layers = [Compaction(2000, summary=summary)]
    await agent("a", *long_calls(20), "done", tools=[echo], middleware=layers)("word " * 2080)
    assert 1 <= len(summary.requests) <= 4


class Hide(Middleware):
    async def request(self, ctx, request, proceed):
        tools = tuple(spec for spec in request.tools if spec.name != "drop_db")
        return await proceed(attrs.evolve(request, tools=tools))


async def drop_db() -> None:
    raise AssertionError("It ran.")


async def test_a_tool_that_a_hook_took_out_is_neither_named_nor_run():
    calls = [ToolCall("drop_db"), ToolCall("nothing"), ToolCall("echo", {"text": "x"})]
    worker = agent("a", calls, "ok", tools=[drop_db, echo], middleware=[Hide()])
    async with worker.session("go") as session:
        async for event in session:
            if isinstance(event, RequestStarted):
                session.pause()
    await worker(stored(event.snapshot))
    hidden, unknown, offered = results(worker.model.requests[1])
    assert hidden.text == "There is no tool called 'drop_db'. The tools are: echo."
    assert "drop_db" not in unknown.text and offered.text == "x"


async def test_no_call_runs_when_the_request_allowed_none():
    worker = agent("a", ToolCall("drop_db"), "ok", tools=[drop_db])
    assert await worker.replace(settings=Settings(tool_choice="none"))("go") == "ok"


async def test_compaction_keeps_the_task_through_a_functions_second_call():
    replies = "Draft.", *long_calls(12), "done"
    worker = agent("a", *replies, tools=[echo], middleware=[Compaction(500)])

    @stage(conversation=worker)
    async def twice(text):
        await worker(text)
        return await worker("Now check it.")

    await twice.run("The task.", continuation=history(3))
    assert said_by_the_user(worker.model.requests[-1]) == ["The task.", "Now check it."]


@pytest.mark.parametrize("input", [None, "Go on."])
async def test_compaction_keeps_the_task_of_a_run_that_failed(input):
    replies = *long_calls(2), ProviderError("down"), *long_calls(12), "done"
    worker = agent("a", *replies, tools=[echo], middleware=[Compaction(500)])
    with pytest.raises(ProviderError) as raised:
        async with worker.session("The task.", continuation=history(3)) as session:
            session.send("Also use tabs.")
            await session.result()
    await worker.run(input, continuation=raised.value.continuation)
    assert said_by_the_user(worker.model.requests[-1])[:2] == ["The task.", "Also use tabs."]


async def test_a_message_hook_can_ask_and_keep_state():
    class Confirm(Middleware):
        async def message(self, ctx, message, proceed):
            if message.text == "two":
                ctx.state["sure"] = await ctx.ask("Sure?", bool)
            return await proceed(message)

    def reply(request):
        return ProviderError("down") if len(worker.model.requests) == 2 else "ok"

    def validate(_):
        seen.append(Context.current().state.get("sure"))

    seen = []
    worker = agent("a", reply, repeat=True, middleware=[Confirm()], validate=validate)
    async with worker.retry(2).session("one") as session:
        async for event in session:
            if isinstance(event, RequestStarted):
                session.send("two")
    assert (await worker.retry(2)(approve_all(stored(event.snapshot))), seen) == ("ok", [True])


async def test_what_to_fail_over_on_may_be_an_async_function_and_nothing_else():
    async def never(error):
        return False

    backup = ScriptedModel("Hi")
    with pytest.raises(ProviderError, match="down"):
        await agent("a", ProviderError("down"), middleware=[Failover(backup, when=never)])("go")
    with pytest.raises(CompositionError, match="when="):
        Failover(backup, when=(ProviderError,))
