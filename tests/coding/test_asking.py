"""``access="ask"``, against shell scripts. tests/live/ has it against the real CLIs."""

import json
import shlex

import pytest
import trio

from tests.coding.fakes import SESSION, WIRES, events_of
from tests.support.procs import marked
from trio_agents import Agent, CommandError, CompositionError, Decision, ProviderError, ToolStarted
from trio_agents.coding import ClaudeCode, Codex
from trio_agents.testing import ScriptedModel, recording

CLAUDE = WIRES["claude"]
REQUEST = {"subtype": "can_use_tool", "tool_name": "Bash", "input": {"command": "ls"}}
CLAUDE_ASKS = [
    "hear",
    *CLAUDE.start(),
    CLAUDE.call("ls", "")[0],
    {"type": "control_request", "request_id": "r", "request": REQUEST | {"tool_use_id": "c1"}},
    "hear",
]


def note(method, thread=SESSION, **params):
    return {"method": method, "params": {"threadId": thread, **params}}


def opened(*layers):
    settings = {"id": 2, "result": {"layers": layers}}
    return ["hear", {"id": 1, "result": {}}, "hear", "hear", settings, "hear"]


OPENED = opened()
CODEX_ASKS = [
    *OPENED,
    {"id": 3, "result": {"thread": {"id": SESSION}}},
    "hear",
    note("item/started", item={"type": "commandExecution", "id": "c1", "command": "ls"}),
    note("item/commandExecution/requestApproval", itemId="c1") | {"id": 3},
    "hear",
]


@pytest.fixture
def make(tmp_path, mark):
    def make(cls, *steps, **options):
        lines = [s if isinstance(s, str) else f"echo {shlex.quote(json.dumps(s))}" for s in steps]
        hear = """hear() { read -r line; printf '%s\\n' "$line" >> heard; }"""
        (tmp_path / "cli").write_text("\n".join(["#!/bin/sh", hear, *lines]))
        (tmp_path / "cli").chmod(0o755)
        return cls("coder", cwd=tmp_path, executable=tmp_path / "cli", access="ask", **options)

    yield make
    assert marked(mark) == []


def heard(tmp_path):
    return [json.loads(line) for line in (tmp_path / "heard").read_text().splitlines()]


def decided(events):
    return [(e.arguments, e.decision.approved) for e in events if isinstance(e, ToolStarted)]


@pytest.mark.parametrize(
    ("verdict", "answer"),
    [
        (True, {"behavior": "allow", "updatedInput": {"command": "ls"}}),
        ("No.", {"behavior": "deny", "message": "The call was denied, and not run. No."}),
        (None, {"behavior": "deny", "message": "The call was denied, and not run."}),
    ],
)
async def test_claude_gets_the_decision_and_then_the_end_of_input(make, tmp_path, verdict, answer):
    agent = make(ClaudeCode, *CLAUDE_ASKS, *CLAUDE.end("Done"), "cat")
    events = await events_of(agent.session("Go", approver=lambda call: verdict))
    assert (events[-1].output, decided(events)) == ("Done", [({"command": "ls"}, verdict is True)])
    response = {"request_id": "r", "subtype": "success", "response": answer}
    assert heard(tmp_path)[-1]["response"] == response


async def test_a_replay_asks_each_question_again_and_compares_the_decision(make, tmp_path):
    agent = make(ClaudeCode, *CLAUDE_ASKS, *CLAUDE_ASKS[-2:], *CLAUDE.end("Done"), "cat")
    judge = Agent("judge", model=ScriptedModel("No.", "Never."))
    asked = []

    async def approver(call):
        asked.append(call.arguments)
        return await judge("Well?")

    for _ in range(2):
        with recording(tmp_path / "run.json"):
            events = await events_of(agent.session("Go", approver=approver))
        assert [e.decision for e in events if isinstance(e, ToolStarted)] == [
            Decision(False, "No.")
        ]
        (tmp_path / "cli").unlink(missing_ok=True)
    assert asked == [{"command": "ls"}] * 4
    with recording(tmp_path / "run.json"), pytest.raises(AssertionError, match="approved"):
        await agent.run("Go", approver=lambda call: True)


async def test_claude_may_take_longer_than_its_grace_to_exit(make):
    agent = make(ClaudeCode, "hear", *CLAUDE.end("Done"), "exec >&-; sleep 0.1", grace=0)
    assert await agent("Go") == "Done"


async def test_claude_must_still_exit_cleanly(make):
    with pytest.raises(CommandError, match="status 3"):
        await make(ClaudeCode, "hear", *CLAUDE.end("Done"), "exit 3")("Go")


@pytest.mark.parametrize(("verdict", "answer"), [(True, "accept"), (None, "decline")])
async def test_codex_gets_the_decision(make, tmp_path, verdict, answer):
    rest = [
        note("turn/completed", "of a subagent", turn={"status": "failed"}),
        note("thread/tokenUsage/updated", tokenUsage={"total": {"inputTokens": 5}}),
        note("thread/tokenUsage/updated", tokenUsage={"total": {"inputTokens": 9}}),
        note("item/completed", item={"type": "agentMessage", "text": "Done"}),
        note("turn/completed", turn={"status": "completed"}),
    ]
    session = make(Codex, *CODEX_ASKS, *rest).session("Go", approver=lambda call: verdict)
    events = await events_of(session)
    assert (events[-1].output, decided(events)) == ("Done", [({"command": "ls"}, bool(verdict))])
    assert heard(tmp_path)[-1]["result"] == {"decision": answer}
    assert (session.usage.input_tokens, session.continuation.native["id"]) == (9, SESSION)


@pytest.mark.parametrize(
    ("rule", "more", "error"),
    [
        ('prefix_rule(["git"], decision="allow")', {}, CompositionError),
        ('prefix_rule(["git"])\n# decision="prompt"', {}, CompositionError),
        ('prefix_rule(["git"])', {"disabledReason": "Not trusted"}, ProviderError),
        ('# prefix_rule(["git"])', {}, ProviderError),
    ],
)
async def test_codex_starts_no_thread_under_a_rule_that_allows(make, tmp_path, rule, more, error):
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules/a.rules").write_text(f'prefix_rule(["rm"], decision = "forbidden")\n{rule}')
    layer = {"name": {"type": "project", "dotCodexFolder": str(tmp_path)}, **more}
    with pytest.raises(error, match=r"a\.rules|a thread was asked for"):
        steps = *opened(layer), {"id": 3, "error": {"message": "a thread was asked for"}}
        await make(Codex, *steps)("Go")


async def test_codexs_refusal_of_a_thread_is_an_error(make):
    with pytest.raises(ProviderError, match="no such thread"):
        await make(Codex, *OPENED, {"id": 3, "error": {"message": "no such thread"}})("Go")


@pytest.mark.parametrize(
    ("cls", "steps", "word"), [(ClaudeCode, CLAUDE_ASKS, "deny"), (Codex, CODEX_ASKS, "cancel")]
)
async def test_cancelling_while_the_approver_thinks_says_no(make, tmp_path, cls, steps, word):
    async def approver(call):
        scope.cancel()
        await trio.sleep_forever()

    with trio.CancelScope() as scope:
        await make(cls, *steps).run("Go", approver=approver)
    assert word in json.dumps(heard(tmp_path)[-1])


async def test_codexs_settings_may_have_any_shape(make):
    steps = [{"id": 2, "result": {"layers": 1}} if s == OPENED[4] else s for s in OPENED]
    with pytest.raises(ProviderError, match="No thread"):
        await make(Codex, *steps, {"id": 3, "error": {"message": "No thread"}})("Go")
