import json
import os
import shlex
from pathlib import Path

import attrs
import pytest

from tests.coding.fakes import events_of
from trio_agents import (
    Budget,
    BudgetExceeded,
    CompositionError,
    File,
    Middleware,
    OutputError,
    RequestStarted,
    Settings,
    Token,
    ToolFinished,
    ToolStarted,
    stage,
)
from trio_agents.testing import ScriptedModel, override

pytestmark = pytest.mark.usefixtures("no_keeper")


@attrs.frozen
class Verdict:
    risk_level: str
    score: int


async def test_a_cli_gives_the_events_of_an_agent(fake):
    wire = fake.wire
    steps = [*wire.start(), *wire.think("Hm."), *wire.say("Looking."), *wire.call("ls", "a.py")]
    events = await events_of(
        fake.agent([*steps, *wire.say("Done."), *wire.end("Done.")]).session("Go")
    )
    assert [type(event).__name__ for event in events] == [
        *("StageStarted", "RequestStarted", "Reasoning", "Token", "ToolStarted", "ToolFinished"),
        *("Token", "RequestFinished", "StageFinished", "Completed"),
    ]
    assert [event.text for event in events if hasattr(event, "text")] == [
        "Hm.",
        "Looking.",
        "Done.",
    ]
    started, finished = events[4:6]
    assert started.arguments == finished.arguments == {"command": "ls"}
    assert (finished.call_id, finished.result, finished.is_error) == ("c1", "a.py", False)
    assert events[-1].output == "Done."
    usage = events[-1].usage
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (100, 40, 7)
    assert usage.requests == usage.by_model[f"{wire.provider}:default"].requests == 1


async def test_a_failed_tool_is_reported_and_the_run_goes_on(fake):
    wire = fake.wire
    steps = [
        *wire.start(),
        *wire.call("ls", "denied", failed=True),
        *wire.say("No"),
        *wire.end("No"),
    ]
    events = await events_of(fake.agent(steps).session("Go"))
    assert [e.is_error for e in events if isinstance(e, ToolFinished)] == [True]
    assert events[-1].output == "No"


async def test_the_prompt_goes_by_stdin_which_is_then_closed(fake):
    prompt = "--help $(echo no) é\n" + "x" * 300_000
    assert await fake.agent(fake.answer("OK"))(prompt) == "OK"  # the fake first reads to the end
    [launch] = fake.launches
    assert launch.prompt == prompt
    assert "--help" not in " ".join(launch.argv)


async def test_a_prompt_is_never_a_slash_command(claude):
    await claude.agent(claude.answer("OK"))("/clear is broken")
    assert claude.launches[0].prompt == "Message:\n/clear is broken"


async def test_instructions_reach_the_cli_and_no_scratch_file_is_left(fake):
    await fake.agent(fake.answer("OK"), instructions=lambda task: f"Be brief on {task}.")("Go")
    [launch] = fake.launches
    assert "Be brief on Go." in launch.prompt + launch.files
    assert not any(os.path.exists(word) for word in launch.argv if word.startswith("/"))  # noqa: ASYNC240


async def test_text_files_are_sent_and_images_are_refused(claude):
    agent = claude.agent(claude.answer("OK"))
    with pytest.raises(CompositionError, match=r"a\.png is image/png.*working folder") as caught:
        await agent(["Look", File.from_bytes(b"\x89PNG\r\n\x1a\n", name="a.png")])
    assert caught.value.usage.requests == 0
    await agent(["Look", File.from_bytes(b"print(1)", name="a.py")])
    assert [launch.prompt for launch in claude.launches] == ["Look\n\nThe file a.py:\nprint(1)"]


async def test_an_invalid_answer_is_corrected_in_the_same_session(fake):
    bad, good = '{"risk_level": "low", "score": "3"}', '{"risk_level": "low", "score": 3}'
    agent = fake.agent(fake.answer(bad), fake.answer(good, 2), output=Verdict)
    assert await agent("Judge") == Verdict("low", 3)
    first, second = fake.launches
    assert '"risk_level"' in first.everything
    assert fake.resumed(second)
    assert "not valid" in second.prompt
    assert "Judge" not in second.prompt


async def test_corrections_are_bounded(claude):
    with pytest.raises(OutputError, match="not JSON"):
        await claude.agent(*[claude.answer("No.")] * 9, output=Verdict)("Judge")
    assert len(claude.launches) == 4


async def test_claudes_structured_output_is_the_answer_and_no_tool_call(claude):
    use = {"type": "tool_use", "id": "c", "name": "StructuredOutput", "input": {"value": [1]}}
    steps = [{"type": "assistant", "message": {"content": [use]}}]
    steps += claude.wire.end("", structured_output={"value": [1]})
    events = await events_of(claude.agent(steps, output=list[int]).session("Count"))
    assert events[-1].output == [1]
    assert [type(e) for e in events if isinstance(e, Token | ToolStarted)] == [Token]


async def test_codex_gets_a_strict_schema_or_else_one_in_words(fakes):
    @attrs.frozen
    class Note:
        text: str = ""

    codex = fakes["codex"]
    codex.install(codex.answer('{"text": "a"}'), codex.answer('{"value": {"a": 1}}'))
    assert await codex.agent(output=Note)("Go") == Note("a")
    assert await codex.agent(output=dict[str, int])("Go") == {"a": 1}
    strict, loose = codex.launches
    assert json.loads(strict.files)["required"] == ["text"]
    assert "--output-schema" not in loose.argv
    assert "additionalProperties" in loose.prompt


async def test_claudes_subagents_are_counted_but_do_not_speak(claude):
    inner = [e | {"parent_tool_use_id": "t"} for e in claude.wire.say("Inner")]
    models = {name: {"inputTokens": 5, "outputTokens": 1} for name in ("big", "small")}
    steps = [*inner, *claude.wire.end("OK", model_usage_since_last_result=models)]
    events = await events_of(claude.agent(steps).session("Go"))
    assert not any(isinstance(event, Token) for event in events)
    assert (events[-1].usage.input_tokens, events[-1].usage.output_tokens) == (10, 2)


async def test_leaving_on_the_announcement_launches_nothing(fake):
    async with fake.agent(fake.answer("OK")).session("Go") as session:
        async for event in session:
            if isinstance(event, RequestStarted):
                break
    assert not list((fake.folder / f"{fake.wire.executable}-log").iterdir())
    assert session.usage.requests == 0


@pytest.mark.parametrize("budget", [Budget(tokens=107), Budget(requests=1)])
async def test_a_launch_counts_against_budgets(claude, budget):
    agent = claude.agent(claude.answer("One"), claude.answer("Two"))
    with pytest.raises(BudgetExceeded):
        await (agent >> agent).run("Go", budget=budget)
    assert len(claude.launches) == 1


async def test_request_middleware_goes_around_a_launch(claude):
    class Change(Middleware):
        def __init__(self, **changes):
            self.changes = changes

        async def request(self, ctx, request, proceed):
            return await proceed(attrs.evolve(request, **self.changes))

    agent = claude.agent(claude.answer("OK"))
    with pytest.raises(CompositionError, match="its own tools and settings"):
        await agent.run("Go", middleware=[Change(settings=Settings(temperature=0))])
    await agent.run("Go", middleware=[Change(instructions="No secrets.")])
    assert [launch.files for launch in claude.launches] == ["No secrets."]


async def test_an_override_replaces_or_blocks_a_cli(fake):
    agent = fake.agent(fake.answer("Real"), instructions="Judge.", output=Verdict)
    with override(), pytest.raises(CompositionError, match="is real"):
        await agent("Go")
    with override({"coder": (model := ScriptedModel(Verdict("low", 1)))}):
        assert await agent("Go") == Verdict("low", 1)
    assert model.requests[0].instructions == "Judge."
    with override({"coder": stage(str.upper, name="upper")}):
        assert await agent("Go") == "GO"
    assert fake.launches == []


@pytest.mark.parametrize("case", ["plain", "structured"])
@pytest.mark.parametrize("cli", ["claude", "codex"])
async def test_recorded_output_is_read(fakes, cli, case):
    if "TRIO_AGENTS_WIRE" not in os.environ:
        pytest.skip("TRIO_AGENTS_WIRE does not name a folder of recordings")
    folder = Path(os.environ["TRIO_AGENTS_WIRE"], "cli", cli, case)
    expected = json.loads((folder / "expected.json").read_text())
    value = expected["structured_output"]
    fields = {
        key: attrs.field(type=str if item else list[str]) for key, item in (value or {}).items()
    }
    output = attrs.make_class("Findings", fields) if value else str
    agent = fakes[cli].agent([f"cat {shlex.quote(str(folder / 'stdout.jsonl'))}"], output=output)
    async with agent.session("Go") as session:
        text = "".join([event.text async for event in session if isinstance(event, Token)])
        result = await session.result()
    assert result.output == (output(**value) if value else expected["text"])
    assert json.loads(text) == value if value else text == expected["text"]
    usage = result.usage
    counts = {"input": usage.input_tokens, "output": usage.output_tokens}
    assert counts | {"cached": usage.cached_tokens} == expected["usage"]
    assert result.continuation.native["id"] == expected["session_id"]
