"""Our tools and our approver, for stand-in CLIs. tests/live/ has them for the real ones."""

import asyncio
import functools
import json
import sys
from pathlib import Path

import pytest
import trio
import trio.testing
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.coding.fakes import events_of
from tests.support.procs import marked
from trio_agents import (
    Agent,
    Budget,
    BudgetExceeded,
    CompositionError,
    Context,
    File,
    Middleware,
    ProviderError,
    RunPaused,
    ToolCall,
    ToolFinished,
    ToolStarted,
    aio,
    search_tools,
    tool,
    toolset,
)
from trio_agents.coding import Acpx, ClaudeCode, Pi
from trio_agents.middleware import Audit, Compaction, Failover, RequestLimit
from trio_agents.otel import Tracing
from trio_agents.store import Store
from trio_agents.testing import ScriptedModel, recording

LIST = {"method": "tools/list", "wait": 1}


@pytest.fixture
def coder(tmp_path, mark):
    program = tmp_path / "claude"
    script = Path(__file__).with_name("caller.py").read_text()
    program.write_text(f"#!{sys.executable} -IS\n{script}")
    program.chmod(0o755)
    yield functools.partial(ClaudeCode, "coder", cwd=tmp_path, executable=program)
    assert marked(mark) == []


def call(name, wait=1, **arguments):
    return {"method": "tools/call", "params": {"name": name, "arguments": arguments}, "wait": wait}


def script(*messages):
    return json.dumps(messages)


def texts(output):
    return [(each["content"][0]["text"], each["isError"]) for each in json.loads(output)]


def double(n: int) -> int:
    """Twice as much."""
    return 2 * n


async def test_calls_and_decisions_show_in_events_spans_and_the_audit(coder, tmp_path):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    agent = coder(tools=[tool(double, needs_approval=lambda n: n > 1)], access="ask")
    session = agent.session(
        script(call("double", n=1), call("double", n=2), call("double", n=3)),
        approver=lambda call: call.arguments["n"] == 2 or "Too much.",
        middleware=[Tracing(provider), Audit(tmp_path / "audit")],
    )
    events = await events_of(session)
    denied = ("The call was denied, and not run. Too much.", True)
    assert texts(events[-1].output) == [("2", False), ("4", False), denied]
    decisions = [e.decision and e.decision.approved for e in events if isinstance(e, ToolStarted)]
    assert decisions == [None, True, False]
    traced = spans.get_finished_spans()
    assert [span.name for span in traced].count("execute_tool double") == 3
    verdicts = [(s.name, e.attributes["trio_agents.approved"]) for s in traced for e in s.events]
    assert verdicts == [("execute_tool double", True), ("chat default", False)]
    written = [json.loads(line)["type"] for line in (tmp_path / "audit").read_text().splitlines()]
    assert written == ["request", "call", "decision", "call", "decision"]
    described = agent.describe()
    assert '"access": "ask"' in json.dumps(described)
    assert '"needs_approval": "sometimes"' in json.dumps(described)


async def test_only_a_valid_call_of_an_offered_tool_runs_and_no_approver_denies(coder):
    tools = [double, tool(double, name="hidden", when=lambda ctx: False)]
    tools.append(tool(double, name="guarded", needs_approval=True))
    calls = call("double", n="x"), call("hidden", n=1), call("guarded", n=1)
    listed, *results = json.loads(await coder(tools=tools)(script(LIST, *calls)))
    assert [each["name"] for each in listed["tools"]] == ["double", "guarded"]
    assert listed["tools"][0]["description"] == "Twice as much."
    said = texts(json.dumps(results))
    assert [(text[:12], failed) for text, failed in said] == [
        ("Invalid argu", True),
        ("There is no ", True),
        ("The call was", True),
    ]


async def test_a_budget_or_a_tools_failure_ends_the_launch(coder):
    agent = coder(tools=[double], budget=Budget(tool_calls=1))
    with pytest.raises(BudgetExceeded):
        await agent(script(call("double", n=1), call("double", n=2)))
    with pytest.raises(ZeroDivisionError):
        await coder(tools=[tool(lambda: 1 / 0, name="fail")])(script(call("fail")))


async def test_a_tool_may_be_an_agent_or_in_a_set_or_give_an_image(coder):
    def draw() -> File:
        return File.from_bytes(b"\x89PNG\r\n\x1a\n", media_type="image/png")

    @toolset
    async def drawing():
        yield [draw]

    helper = Agent("helper", model=ScriptedModel("Helped"), input=str)
    result = await coder(tools=[helper, drawing]).run(
        script(call("helper", input="Help"), call("draw")), middleware=[RequestLimit(concurrent=1)]
    )
    helped, drawn = (each["content"][0] for each in json.loads(result.output))
    assert (helped["text"], drawn["type"], result.usage.requests) == ("Helped", "image", 2)


def test_a_tool_may_run_on_asyncio(coder):
    @aio.wrap
    async def nap() -> str:
        return await asyncio.sleep(0, "Rested")

    result = asyncio.run(aio.run(coder(tools=[nap]), script(call("nap"))))
    assert texts(result.output) == [("Rested", False)]


@pytest.mark.parametrize(("sequential", "order"), [(False, "++--"), (True, "+-+-")])
async def test_calls_overlap_unless_they_are_sequential(coder, sequential, order):
    log, keys, both = [], set(), trio.Event()

    async def work(ctx: Context) -> None:
        keys.add(ctx.idempotency_key)
        log.append("+")
        if len(log) > 1:
            both.set()
        with trio.move_on_after(0.1 if sequential else 30):
            await both.wait()
        log.append("-")

    await coder(tools=[tool(work, sequential=sequential)])(script(call("work", 0), call("work", 2)))
    assert ("".join(log), len(keys)) == (order, 2)


async def test_a_call_that_the_cli_gives_up_on_is_cancelled(coder):
    async def wait() -> None:
        await trio.sleep_forever()

    withdraw = {"method": "notifications/cancelled", "params": {"requestId": 0}}
    tools = [tool(wait, sequential=True), tool(double, sequential=True)]
    prompt = script(call("wait", 0), LIST, withdraw, call("double", n=1))
    events = await events_of(coder(tools=tools).session(prompt))
    assert {e.result for e in events if isinstance(e, ToolFinished)} == {
        "The call was cancelled.",
        2,
    }


async def test_the_port_takes_only_the_launchs_secret_and_closes_with_it(coder, tmp_path):
    seen = {}

    async def look() -> str:
        launch = json.loads((tmp_path / "launch").read_text())
        [value] = launch["env"].values()
        seen["port"], secret = value.split()
        assert secret not in " ".join(launch["argv"])
        async with await trio.open_tcp_stream("127.0.0.1", int(seen["port"])) as stream:
            await stream.send_all(
                b"0" * len(secret) + json.dumps(LIST | {"id": 1}).encode() + b"\n"
            )
            with pytest.raises(trio.BrokenResourceError):  # closed, with the request unread
                await stream.receive_some()
        return "Refused"

    assert texts(await coder(tools=[look])(script(call("look")))) == [("Refused", False)]
    with pytest.raises(OSError, match="connect"):
        await trio.open_tcp_stream("127.0.0.1", int(seen["port"]))


async def test_cancelling_ends_the_tool_and_the_cli(coder):
    async def wait() -> None:
        scope.cancel()
        await trio.sleep_forever()

    with trio.CancelScope() as scope:
        await coder(tools=[wait])(script(call("wait")))
    assert scope.cancelled_caught


async def test_a_tools_question_pauses_a_stored_run_and_the_same_call_gets_the_answer(coder):
    keys = []

    async def name(ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        return await ctx.ask("Who?")

    def note(ctx: Context) -> None:
        keys.append(ctx.idempotency_key)

    store = Store(":memory:")
    ticket = store.bind(coder(tools=[note, name]), "key")
    with pytest.raises(RunPaused) as paused:
        await ticket.run(script(call("note"), call("name")))
    [pending] = paused.value.snapshot.pending
    await ticket.answer(pending.id, "Ada")
    assert texts((await ticket.run()).output)[1] == ("Ada", False)
    assert keys[0] != keys[2]  # which had finished, so this is another call
    assert keys[1] == keys[3]


def beside_a_question(coder, outcome):
    """An agent whose call of ``pay`` ends while its call of ``name`` has parked."""
    paying = trio.Event()

    async def name(ctx: Context, of: str) -> str:
        await paying.wait()
        return await ctx.ask("Who?")

    async def pay() -> str:
        paying.set()
        await trio.testing.wait_all_tasks_blocked()
        return outcome()

    return coder(tools=[name, pay]), script(call("pay", 0), call("name", 2, of="the payee"))


async def test_after_a_pause_the_cli_is_told_which_call_ran_and_which_to_repeat(coder, tmp_path):
    agent, prompt = beside_a_question(coder, lambda: "Receipt 7")
    with pytest.raises(RunPaused) as paused:
        await agent(prompt)
    snapshot = paused.value.snapshot
    await agent.run(snapshot.answer(snapshot.pending[0].id, "Ada"))
    notice = json.loads((tmp_path / "prompt").read_text().splitlines()[-1])
    unfinished, finished = notice["results"][0]["text"].split("\n\n")
    assert 'name with {"of":"the payee"} was interrupted' in unfinished
    assert finished == "Your call of pay with {} has ended. Its result: Receipt 7"


async def test_a_pause_stops_before_the_next_call(coder):
    async def pause() -> None:
        session.pause()

    agent = coder(tools=[pause, double])
    session = agent.session(script(call("pause"), call("double", n=1)))
    events = await events_of(session)
    assert [e.name for e in events if isinstance(e, ToolStarted)] == ["pause"]
    assert texts((await agent.run(events[-1].snapshot)).output)[1] == ("2", False)


async def test_calls_that_were_answered_leave_no_notice(coder, tmp_path):
    class TurnDown(Middleware):
        async def request(self, ctx, request, proceed):
            await proceed(request)
            raise ZeroDivisionError

    agent = coder(tools=[double], middleware=[TurnDown()]).retry(2, on=ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        await agent(script(call("double", 0, n=1), call("double", 2, n=2)))
    assert "Your call" not in (tmp_path / "prompt").read_text()


async def test_a_parked_call_does_not_hide_anothers_failure(coder):
    agent, prompt = beside_a_question(coder, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await agent(prompt)


async def test_a_tools_provider_error_does_not_let_the_launch_be_repeated(coder):
    def fail() -> None:
        raise ProviderError("Overloaded", retryable=True)

    with pytest.raises(ProviderError) as caught:
        await coder(tools=[fail])(script(call("fail")))
    assert caught.value.partial


async def test_an_approvers_failure_ends_the_launch(coder):
    agent = coder(tools=[tool(double, needs_approval=True)])
    with pytest.raises(ZeroDivisionError):
        await agent.run(script(call("double", n=1)), approver=lambda call: 1 / 0)


async def test_two_launches_at_once_keep_their_calls_apart(coder):
    arrived, both = [], trio.Event()

    async def meet(n: int) -> int:
        arrived.append(n)
        if len(arrived) == 2:
            both.set()
        await both.wait()
        return n

    outputs = await coder(tools=[meet]).map()([script(call("meet", n=n)) for n in (1, 2)])
    assert [*map(texts, outputs)] == [[("1", False)], [("2", False)]]


async def test_a_connection_that_sends_too_long_a_line_is_closed(coder, tmp_path):
    async def flood() -> str:
        [value] = json.loads((tmp_path / "launch").read_text())["env"].values()
        port, secret = value.split()
        async with await trio.open_tcp_stream("127.0.0.1", int(port)) as stream:
            await stream.send_all(secret.encode() + b" " * 1001)
            return repr(await stream.receive_some())

    output = await coder(tools=[flood], max_line=1000)(script(call("flood")))
    assert texts(output) == [("b''", False)]


async def test_an_approval_under_a_call_waits_for_a_pause(coder):
    model = ScriptedModel(ToolCall("double", {"n": 2}), "Four")
    helper = Agent("helper", model=model, input=str, tools=[tool(double, needs_approval=True)])
    agent = coder(tools=[helper])
    with pytest.raises(RunPaused) as paused:
        await agent(script(call("helper", input="Double 2")))
    snapshot = paused.value.snapshot
    result = await agent.run(snapshot.approve(snapshot.pending[0].id))
    assert texts(result.output) == [("Four", False)]


@pytest.mark.parametrize("cls", [Pi, Acpx])
def test_a_cli_that_cannot_refuses(cls):
    with pytest.raises(CompositionError, match="cannot be given tools="):
        cls("coder", cwd=".", tools=[double])
    with pytest.raises(CompositionError, match="cannot enforce access='ask'"):
        cls("coder", cwd=".", access="ask")


async def test_an_application_that_embeds_python_is_not_started_as_the_relay(coder, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
    with pytest.raises(CompositionError, match="embedding application has none"):
        await coder(tools=[double])(script(LIST))


async def test_a_session_is_told_a_notice(claude):
    @toolset
    async def news(ctx: Context):
        ctx.tell("The server was restarted.")
        yield []

    first = await claude.agent(claude.answer("One"), claude.answer("Two")).run("Go")
    await claude.agent(tools=[news]).run("Go on", continuation=first.continuation)
    assert "Go on" in claude.launches[1].prompt
    assert "The server was restarted." in claude.launches[1].prompt


async def test_a_background_call_answers_at_once_and_can_be_waited_for(coder):
    helper = Agent("helper", model=ScriptedModel("Helped"), input=str)
    prompt = script(call("helper", input="Help"), call("wait_for_task", task="helper-0-1"))
    started, waited = texts(await coder(tools=[helper.as_tool(background=True)])(prompt))
    assert ("in the background" in started[0], waited) == (True, ("Helped", False))


async def test_a_cli_gets_every_tool_that_is_behind_a_search(coder):
    output = await coder(tools=[search_tools([double])])(script(call("double", n=2)))
    assert texts(output) == [("4", False)]


async def test_compaction_gives_a_cli_no_tool(coder):
    output = await coder(tools=[double], middleware=[Compaction(1000)])(script(LIST))
    assert "double" in output and "read_result" not in output
    a = coder(tools=[tool(double, name="read_result")], middleware=[Compaction(1000)])
    assert texts(await a(script(call("read_result", n=2)))) == [("4", False)]


async def test_no_model_stands_in_for_a_cli(coder):
    class Down(Middleware):
        async def respond(self, ctx, request, emit, proceed):
            if request.model is backup:
                return await proceed(request, emit)
            raise ProviderError("down")

    backup = ScriptedModel("I have fixed it.")
    with pytest.raises(ProviderError, match="down"):
        await coder(middleware=[Failover(backup), Down()])("Fix it.")


@pytest.fixture
def tape(tmp_path):
    """A block that records the first time, and then replays with the CLI gone."""

    def tape():
        if (tmp_path / "run.json").exists():
            (tmp_path / "claude").unlink(missing_ok=True)
        return recording(tmp_path / "run.json")

    return tape


async def test_a_replay_runs_the_calls_with_their_events_approvals_and_audit(coder, tape, tmp_path):
    model = ScriptedModel("Helped", "Fine")
    helper, judge = (Agent(name, model=model, input=str) for name in ("helper", "judge"))
    agent = coder(tools=[helper, tool(double, needs_approval=True)])
    prompt = script(call("helper", input="Help"), call("double", n=2), call("double", n="x"))

    async def approver(call):
        return await judge("Well?") == "Fine"

    runs = []
    for audit in tmp_path / "recorded", tmp_path / "replayed":
        with tape():
            session = agent.session(prompt, approver=approver, middleware=[Audit(audit)])
            events = [each.to_jsonable() | {"time": 0} for each in await events_of(session)]
        runs.append((events, [json.loads(line)["type"] for line in audit.read_text().splitlines()]))
    assert runs[0] == runs[1]
    assert (runs[1][1].count("call"), len(model.requests)) == (3, 2)
    with tape(), pytest.raises(BudgetExceeded):
        await agent.run(prompt, approver=approver, budget=Budget(tool_calls=1))
    with tape(), pytest.raises(AssertionError, match=r"(?s)call of 'double'.*'4'.*denied"):
        await agent.retry(2, on=Exception)(prompt)


async def test_a_replayed_result_may_have_another_key_but_no_other_change(
    coder, tape, tmp_path, monkeypatch
):
    agent = coder(tools=[tool(lambda: f"{word} {key}", name="show")])
    for key in "first-invented-key", "other-invented-key":
        monkeypatch.setenv("SHOP_API_KEY", key)
        word = "Use"
        with tape():
            await agent(script(call("show")))
    assert "invented" not in (tmp_path / "run.json").read_text()
    word = "Drop"
    with tape(), pytest.raises(AssertionError, match=r"now: +'Drop \[hidden\]'"):
        await agent(script(call("show")))


async def test_a_recorded_result_with_no_call_is_damage(coder, tape, tmp_path):
    with tape():
        await coder(tools=[double])(script(call("double", n=1)))
    file = tmp_path / "run.json"
    file.write_text(file.read_text().replace('"called"', '"ended"'))
    with pytest.raises(CompositionError, match="cannot be read"), tape():
        pass


async def test_a_replayed_call_that_failed_must_fail_again(coder, tape):
    errors = [ProviderError("First"), ProviderError("Again")]

    def fail() -> None:
        if errors:
            raise errors.pop(0)

    agent = coder(tools=[fail])
    for words in "First", "Again":
        with tape(), pytest.raises(ProviderError, match=words) as caught:
            await agent(script(call("fail")))
        assert caught.value.partial
    with tape(), pytest.raises(AssertionError, match="recorded: 'ProviderError'"):
        await agent(script(call("fail")))


async def test_replayed_calls_overlap_and_pause_as_they_did(coder, tape):
    for _ in range(2):
        agent, prompt = beside_a_question(coder, lambda: "Receipt 7")
        with tape():
            with pytest.raises(RunPaused) as paused:
                await agent(prompt)
            snapshot = paused.value.snapshot
            result = await agent.run(snapshot.answer(snapshot.pending[0].id, "Ada"))
        assert ("Ada", False) in texts(result.output)


@pytest.mark.parametrize("is_withdrawn", [True, False])
async def test_a_replay_cancels_a_call_that_the_cli_did_not_wait_for(coder, tape, is_withdrawn):
    began = []

    async def wait() -> None:
        began.append(trio.current_time())
        await trio.sleep_forever()

    async def watch() -> None:
        await trio.testing.wait_all_tasks_blocked()

    withdraw = {"method": "notifications/cancelled", "params": {"requestId": 0}}
    agent = coder(tools=[tool(wait, sequential=True), tool(double, sequential=True), watch])
    rest = [withdraw, call("double", n=1)] if is_withdrawn else []
    for _ in range(2):
        with tape():
            await agent(script(call("wait", 0), call("watch"), *rest))
    assert len(began) == 2
