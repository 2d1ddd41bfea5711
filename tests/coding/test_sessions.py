import json

import pytest

from tests.coding.fakes import HANG
from trio_agents import (
    Agent,
    CommandError,
    Continuation,
    ContinuationError,
    ProviderError,
    Snapshot,
    Token,
    ToolCall,
    team,
)
from trio_agents.coding._clis.prompt import CARRY_ON, INTERRUPTED
from trio_agents.messages import AssistantMessage, ToolMessage, ToolResult, UserMessage
from trio_agents.testing import ScriptedModel

pytestmark = pytest.mark.usefixtures("no_keeper")


def stored(value):
    return type(value).from_jsonable(json.loads(json.dumps(value.to_jsonable())))


async def test_a_continuation_resumes_the_session_and_counts_only_its_own_turn(fake):
    agent = fake.agent(*(fake.answer(f"Answer {turn}", turn) for turn in (1, 2, 3)))
    result = await agent.run("One")
    assert result.continuation.provider == fake.wire.provider
    for question in ("Two", "Three"):
        result = await agent.run(question, continuation=stored(result.continuation))
        assert fake.launches[-1].prompt == question
        assert fake.resumed(fake.launches[-1])
        assert (result.usage.input_tokens, result.usage.output_tokens) == (100, 7)
    assert [message.text for message in result.continuation.messages[-2:]] == ["Three", "Answer 3"]


async def test_a_cancelled_run_can_be_carried_on_in_its_session(fake):
    agent = fake.agent([*fake.wire.start(), *fake.wire.say("Half"), HANG], fake.answer("Whole"))
    async with agent.session("Go") as session:
        async for event in session:
            if isinstance(event, Token):
                break
    assert [message.text for message in session.continuation.messages] == ["Go", "Half"]
    assert session.usage.requests == 1
    assert (await agent.run(continuation=stored(session.continuation))).output == "Whole"
    assert fake.resumed(fake.launches[1])


async def test_what_a_cancelled_launch_had_spent_is_counted(claude):
    def stream(kind, **fields):
        return {"type": "stream_event", "event": {"type": kind, **fields}}

    start = stream("message_start", message={"usage": {"input_tokens": 50, "output_tokens": 1}})
    steps = [start, stream("message_delta", usage={"output_tokens": 9}), start]
    async with claude.agent([*steps, *claude.wire.say("Half"), HANG]).session("Go") as session:
        async for event in session:
            if isinstance(event, Token):
                break
    assert (session.usage.input_tokens, session.usage.output_tokens) == (100, 10)


async def test_a_retry_goes_on_in_the_session_that_failed(fake):
    failing = [*fake.wire.start(), *fake.wire.fail("overloaded")]
    assert await fake.agent(failing, fake.answer("OK")).retry(2)("Go") == "OK"
    assert fake.resumed(fake.launches[1])
    assert fake.launches[1].prompt == f"{INTERRUPTED}\n\nGo"


async def test_a_checkpoint_taken_during_a_launch_resumes_its_session(fake):
    agent = fake.agent([*fake.wire.start(), "exit 1"], fake.answer("OK"))
    snapshots: list[Snapshot] = []
    with pytest.raises(CommandError):
        await agent.run("Go", on_checkpoint=snapshots.append)
    assert await agent(stored(snapshots[-1])) == "OK"
    assert fake.resumed(fake.launches[1])


async def test_a_session_that_was_never_stored_is_not_resumed(fakes):
    claude, pi = fakes["claude"], fakes["pi"]
    for fake, steps in [(claude, claude.wire.fail("no key")), (pi, [pi.wire.start()[0], "exit 1"])]:
        assert await fake.agent(steps, fake.answer("OK")).retry(2)("Go") == "OK"
        assert not fake.resumed(fake.launches[1])


async def test_another_providers_continuation_is_refused_before_launch(fake):
    with pytest.raises(ContinuationError, match=r"'openai'.*portable"):
        await fake.agent([]).run("Go", continuation=Continuation([UserMessage("Hi")], "openai"))
    assert fake.launches == []


async def test_another_folder_is_refused_unless_the_cli_can_resume_there(fake):
    earlier = (await fake.agent(fake.answer("One"), fake.answer("Two")).run("Go")).continuation
    moved = fake.agent(cwd=fake.folder)
    if fake.wire.executable == "claude":
        assert (await moved.run("On", continuation=earlier)).output == "Two"
        return
    with pytest.raises(ContinuationError, match=r"started in .*repo.*portable") as caught:
        await moved.run("On", continuation=earlier)
    assert (len(fake.launches), caught.value.usage.requests) == (1, 0)


async def test_history_without_a_session_is_told_in_the_first_prompt(fake):
    history = Continuation(
        [
            UserMessage("I am Ada"),
            AssistantMessage([ToolCall("look_up", {"who": "Ada"}, "1")]),
            ToolMessage([ToolResult("1", "look_up", "born 1815")]),
            AssistantMessage("Hello\nAda"),
        ]
    )
    agent = fake.agent(fake.answer("1815"), fake.answer("Yes", 2))
    result = await agent.run("When?", continuation=history)
    await agent.run("Sure?", continuation=result.continuation)
    first, second = fake.launches
    for said in ("I am Ada", '"who":"Ada"', "born 1815", r"Hello\nAda"):
        assert said in first.prompt
    assert first.prompt.endswith("\n\nWhen?")
    assert second.prompt == "Sure?"


async def test_a_team_can_hand_it_the_conversation(fake):
    triage = Agent("triage", model=ScriptedModel(ToolCall("transfer_to_coder", {})))
    desk = team(triage, fake.agent(fake.answer("Fixed"), fake.answer("Yes", 2)))
    result = await desk.run("Fix the parser")
    assert (result.output, result.continuation.agent) == ("Fixed", "coder")
    assert (await desk.run("Sure?", continuation=stored(result.continuation))).output == "Yes"
    first, second = fake.launches
    assert "Fix the parser" in first.prompt
    assert first.prompt.endswith(CARRY_ON)
    assert (second.prompt, fake.resumed(second)) == ("Sure?", True)


@pytest.mark.parametrize("id", ["--continue", "../other.jsonl", "", 5, None])
async def test_a_damaged_session_never_becomes_an_argument(claude, id):
    earlier = Continuation([], "claude-code", native={"id": id, "cwd": "/"})
    with pytest.raises(ContinuationError, match="damaged"):
        await claude.agent([]).run("Go", continuation=earlier)
    assert claude.launches == []


async def test_a_session_that_is_gone_names_the_way_out(claude):
    gone = claude.wire.end("", subtype="error", is_error=True, errors=["No conversation found"])
    agent = claude.agent(claude.answer("One"), [*gone, "exit 1"])
    earlier = (await agent.run("Go")).continuation
    with pytest.raises(ProviderError, match=r"No conversation found\n.*portable") as caught:
        await agent.run("On", continuation=earlier)
    assert caught.value.continuation.native == earlier.native


@pytest.mark.parametrize("sign", [{"method": "session/new"}, None])
async def test_acpx_may_not_swap_a_lost_session_for_an_empty_one(fakes, sign):
    acpx = fakes["acpx"]
    agent = acpx.agent(acpx.answer("One"), [*([sign] if sign else acpx.wire.start("new")), HANG])
    earlier = (await agent.run("Go")).continuation
    with pytest.raises(ContinuationError, match="could not load"):
        await agent.run("On", continuation=earlier)


async def test_an_acp_agent_that_cannot_load_sessions_is_told_the_history(fakes):
    acpx = fakes["acpx"]
    steps = [*acpx.wire.start(loads=False), *acpx.wire.say("Hello"), *acpx.wire.end("Hello")]
    agent = acpx.agent(steps, steps)
    await agent.run("Who?", continuation=(await agent.run("I am Ada")).continuation)
    assert not acpx.resumed(acpx.launches[1])
    assert "I am Ada" in acpx.launches[1].prompt


async def test_each_agent_behind_acpx_is_another_provider(fakes):
    acpx = fakes["acpx"]
    earlier = (await acpx.agent(acpx.answer("One"), agent="gemini").run("Go")).continuation
    with pytest.raises(ContinuationError, match=r"'acpx@gemini'.*'acpx@mine'"):
        await acpx.agent(agent="./mine --key k").run("On", continuation=earlier)


async def test_codex_counts_all_of_a_total_that_has_started_again(fakes):
    codex = fakes["codex"]
    agent = codex.agent(codex.answer("One", 5), codex.answer("Two", 1))
    earlier = (await agent.run("Go")).continuation
    assert earlier.native["usage"]["input_tokens"] == 500
    assert (await agent.run("On", continuation=earlier)).usage.input_tokens == 100
