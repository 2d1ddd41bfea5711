"""`Acp`, against shell scripts. tests/live/ has it against real agents."""

import json
import shlex
from decimal import Decimal

import pytest

from tests.support.procs import marked
from trio_agents import (
    CommandError,
    CompositionError,
    ContinuationError,
    IncompleteResponse,
    ProviderError,
    Refusal,
    Token,
    ToolStarted,
)
from trio_agents.coding import Acp
from trio_agents.middleware import Audit, Prices

pytestmark = pytest.mark.usefixtures("no_keeper")

# Our requests are numbered from 1.

HELLO = {"id": 1, "result": {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}}}
OPENED = ["hear", HELLO, "hear", {"id": 2, "result": {"sessionId": "s"}}]
PROMPTED = [*OPENED, "hear"]


def update(what, session="s", **fields):
    params = {"sessionId": session, "update": {"sessionUpdate": what, **fields}}
    return {"method": "session/update", "params": params}


def say(text, session="s"):
    return update("agent_message_chunk", session, content={"type": "text", "text": text})


def end(stop="end_turn", id=3):
    return {"id": id, "result": {"stopReason": stop}}


@pytest.fixture
def peer(tmp_path):
    def make(*steps, **options):
        lines = [s if isinstance(s, str) else f"echo {shlex.quote(json.dumps(s))}" for s in steps]
        hear = """hear() { read -r line; printf '%s\\n' "$line" >> heard; }"""
        return Acp("coder", ["sh", "-c", "\n".join([hear, *lines])], cwd=tmp_path, **options)

    return make


def heard(tmp_path):
    return [json.loads(line) for line in (tmp_path / "heard").read_text().splitlines()]


def spent(session="s"):
    counts = {"totalTokens": 15, "inputTokens": 10, "outputTokens": 5}
    parts = {"cachedReadTokens": 4, "cachedWriteTokens": 3, "thoughtTokens": 2}
    return update("token_usage", session, usage=counts | parts)


def totals(usage):
    cache = usage.cached_tokens, usage.cache_write_tokens
    return usage.input_tokens, usage.output_tokens, usage.reasoning_tokens, *cache


END_WITH_USAGE = end()
END_WITH_USAGE["result"]["usage"] = {"inputTokens": 6, "outputTokens": 3, "thoughtTokens": 2}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([spent(), spent("other"), spent(), end()], (20, 10, 4, 8, 6)),
        ([END_WITH_USAGE], (6, 5, 2, 0, 0)),
        ([spent(), END_WITH_USAGE], (10, 5, 2, 4, 3)),
    ],
    ids=["for each call", "at the end", "both"],
)
async def test_tokens_are_counted_once_however_they_are_reported(peer, tmp_path, steps, expected):
    result = await peer(*PROMPTED, say("Yes"), *steps).run("Go")
    assert totals(result.usage) == expected
    assert heard(tmp_path)[0]["params"]["clientCapabilities"] == {"session": {"tokenUsage": {}}}


def cost(amount, currency="USD"):
    return update("usage_update", used=1, size=9, cost={"amount": amount, "currency": currency})


@pytest.mark.parametrize("counts", [[end()], [END_WITH_USAGE], [spent(), end()]])
async def test_a_turn_costs_what_its_sessions_cost_has_grown_by(peer, counts):
    async def turn(*costs, after=None):
        agent = peer(*PROMPTED, *costs, say("Yes"), *counts)
        return await agent.run(
            "Go", continuation=after and after.continuation, middleware=[Prices()]
        )

    first = await turn(cost(0.1), cost(0.25))
    assert first.usage.cost == Decimal("0.25")
    second = await turn(cost(7, "credits"), cost("7"), cost(0), after=first)
    assert second.usage.unpriced_requests == 1
    assert (await turn(cost(0.3), after=second)).usage.cost == Decimal("0.05")


async def test_a_turn_that_fails_keeps_the_tokens_that_were_reported(peer):
    with pytest.raises(CommandError) as caught:
        await peer(*PROMPTED, spent(), "exit 1")("Go")
    assert totals(caught.value.usage) == (10, 5, 2, 4, 3)
    assert caught.value.usage.unmeasured_requests == 0


async def test_a_request_with_our_id_is_no_result_and_another_session_is_not_ours(peer, tmp_path):
    write = {"id": 3, "method": "fs/write_text_file", "params": {"path": "made", "content": "x"}}
    steps = ["echo A banner", *PROMPTED, write, "hear", say("No", "other"), say("Yes"), end()]
    assert (
        await peer(
            *steps,
        )("$memory show")
        == "Yes"
    )
    _, opening, prompt, refusal = heard(tmp_path)
    assert opening["params"] == {"cwd": str(tmp_path), "mcpServers": []}
    assert prompt["params"]["prompt"] == [{"type": "text", "text": "Message:\n$memory show"}]
    assert (refusal["id"], refusal["error"]["code"]) == (3, -32601)


@pytest.mark.parametrize(
    ("access", "outcome"),
    [("edit", {"outcome": "cancelled"}), ("all", {"outcome": "selected", "optionId": "a"})],
)
async def test_always_is_chosen_only_with_all_access(peer, tmp_path, access, outcome):
    params = {"toolCall": {"kind": "edit"}, "options": [{"kind": "allow_always", "optionId": "a"}]}
    ask = {"id": 0, "method": "session/request_permission", "params": params}
    await peer(*PROMPTED, ask, "hear", say("OK"), end(), access=access)("Go")
    assert heard(tmp_path)[-1]["result"] == {"outcome": outcome}


@pytest.mark.parametrize(("answer", "chosen"), [(True, "yes"), ("Not today", "no"), (None, "no")])
async def test_the_approver_decides_the_rest_and_that_is_audited(peer, tmp_path, answer, chosen):
    options = [{"kind": "allow_once", "optionId": "yes"}, {"kind": "reject_once", "optionId": "no"}]
    params = {"toolCall": {"toolCallId": "c"}, "options": options}
    ask = {"id": 3, "method": "session/request_permission", "params": params}
    call = update("tool_call", toolCallId="c", kind="execute", rawInput={"command": "ls"})
    asked = []

    def approver(call):
        asked.append((call.name, call.arguments, call.tool_call_id))
        return answer

    agent = peer(*PROMPTED, call, ask, "hear", say("OK"), end())
    await agent.run("Go", approver=approver, middleware=[Audit(tmp_path / "audit")])
    assert asked == [("execute", {"command": "ls"}, "c")]
    assert heard(tmp_path)[-1]["result"]["outcome"]["optionId"] == chosen
    lines = map(json.loads, (tmp_path / "audit").read_text().splitlines())
    assert [line["approved"] for line in lines if line["type"] == "decision"] == [answer is True]


def ask(**call):
    options = [{"kind": "allow_once", "optionId": "yes"}, {"kind": "reject_once", "optionId": "no"}]
    params = {"toolCall": {"toolCallId": "c", **call}, "options": options}
    return [{"id": 0, "method": "session/request_permission", "params": params}, "hear"]


def report(status, id="c", **call):
    return update("tool_call_update", toolCallId=id, status=status, **call)


async def test_only_a_path_inside_cwd_is_granted_without_the_approver(peer, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path.parent)
    inside = [
        {"kind": "read", "locations": [{"path": f"{tmp_path}/a"}]},
        {"kind": "edit", "rawInput": {"file_path": "new/a", "content": "/* a comment */"}},
        {"kind": "search", "title": "grep TODO"},
        {"kind": "think"},
    ]
    outside = [
        {"kind": "read", "locations": [{"path": "a"}, {"path": f"{tmp_path}-other/a"}]},
        {"kind": "read", "rawInput": {"path": "~/.ssh/id_ed25519"}},
        {"kind": "read", "rawInput": {"paths": ["a", "link/a"]}},
        {"kind": "read", "rawInput": {"uri": "file:///a"}},
        {"kind": "read", "rawInput": {"path": "a\0"}},
        {"kind": "delete", "rawInput": {"filePath": "../a"}},
        {"kind": "delete", "title": "Delete something"},
        {"kind": "move", "locations": [{"path": "a"}], "rawInput": {"destination": "/a"}},
        {"kind": "edit", "content": [{"type": "diff", "path": "/a"}]},
        {"kind": "search", "title": "grep KEY '~/.aws'"},
        {"kind": "search", "rawInput": {"pattern": "../**/*.pem"}},
        {"kind": "search", "rawInput": {"path": ".", "pattern": "~/.ssh/id_*"}},
        {"kind": "search", "rawInput": {"glob": "{a,../b}/c"}},
        {"kind": "read", "rawInput": {"uri": "FILE:///a"}},
        {"kind": "read", "rawInput": {"uri": "sftp://elsewhere/a"}},
    ]
    calls = [*inside, *outside]
    steps = [step for n, call in enumerate(calls) for step in ask(toolCallId=str(n), **call)]
    asked = []
    agent = peer(*PROMPTED, *steps, say("OK"), end(), access="edit")
    await agent.run("Go", approver=lambda call: asked.append(calls[int(call.tool_call_id)]))
    assert asked == outside
    answers = [each["result"]["outcome"]["optionId"] for each in heard(tmp_path)[3:]]
    assert answers == ["yes"] * len(inside) + ["no"] * len(outside)


REMOVE = update("tool_call", toolCallId="c", kind="execute", rawInput={"command": "rm -r src"})


@pytest.mark.parametrize(
    ("access", "steps"),
    [
        ("read", [REMOVE, report("completed")]),
        ("edit", [REMOVE, report("failed")]),
        ("read", [REMOVE, report("in_progress")]),
        ("read", [REMOVE, *ask(), report("completed")]),
        ("read", [report("completed", kind="execute")]),
        ("read", [*ask(toolCallId="other", kind="think"), report("completed", kind="delete")]),
        ("edit", [report("completed", kind="edit", locations=[{"path": "../a"}])]),
    ],
    ids=["done", "failed", "left running", "denied", "unannounced", "asked once", "outside"],
)
async def test_what_was_done_without_permission_stops_the_run(peer, access, steps):
    steps = [*PROMPTED, *steps, say("OK"), end()]
    with pytest.raises(CommandError, match=r"without asking.*access='all'"):
        await peer(*steps, access=access)("Go")
    assert await peer(*steps, access="all")("Go") == "OK"


@pytest.mark.parametrize("access", ["read", "ask"])
async def test_the_call_that_stops_the_run_is_reported_though_it_came_in_one_message(peer, access):
    done = update("tool_call", toolCallId="c", kind="execute", status="completed", title="rm a")
    started = []
    with pytest.raises(CommandError, match="without asking"):
        async with peer(*PROMPTED, done, end(), access=access).session("Go") as session:
            async for event in session:
                if isinstance(event, ToolStarted):
                    started.append((event.name, event.arguments))
    assert started == [("execute", {"title": "rm a"})]


@pytest.mark.parametrize(("answer", "status"), [(True, "completed"), (False, "failed")])
async def test_a_command_that_kept_to_its_answer_stops_nothing(peer, answer, status):
    edit = report("completed", "e", kind="edit", locations=[{"path": "a"}])
    steps = [REMOVE, report("in_progress"), *ask(), report(status), edit]
    steps.append(report(status, kind="execute"))
    agent = peer(*PROMPTED, *steps, say("OK"), end(), access="edit")
    assert (await agent.run("Go", approver=lambda call: answer)).output == "OK"
    again = peer(*PROMPTED, *steps, REMOVE, report("completed"), end(), access="edit")
    with pytest.raises(CommandError, match="without asking"):
        await again.run("Go", approver=lambda call: answer)


async def test_a_long_prompt_and_an_agent_that_is_writing_do_not_wait_for_each_other(peer):
    steps = [
        *OPENED,
        "yes banner | head -c 200000; echo",
        "head -n 1 > /dev/null",
        say("OK"),
        end(),
    ]
    assert await peer(*steps)("x" * 200_000) == "OK"


def error(id, message, code=-32603):
    return {"id": id, "error": {"code": code, "message": message}}


EDITED = update("tool_call", toolCallId="c", kind="edit", status="completed")
FAILURES = [
    ([*PROMPTED, say("Half")], IncompleteResponse, "before its answer was complete"),
    ([*PROMPTED, say("Half"), end("max_tokens")], IncompleteResponse, "max_tokens"),
    ([*PROMPTED, end("refusal")], Refusal, "refusal"),
    ([*PROMPTED, error(3, "It broke")], ProviderError, "It broke"),
    (["hear", HELLO, "hear", error(2, "Who?", -32000)], ProviderError, "Sign in"),
    (["hear", {"id": 1, "result": {"protocolVersion": 2}}], CommandError, "version 2"),
    (["hear", HELLO, "hear", {"id": 2, "result": None}], CommandError, "no id"),
    (["echo No such flag >&2; exit 2"], CommandError, "(?s)status 2.*No such flag"),
    ([*PROMPTED, "echo '{broken'"], CommandError, "not JSON"),
    ([*PROMPTED, EDITED], CommandError, "without asking"),
]


@pytest.mark.parametrize(("steps", "kind", "message"), FAILURES)
async def test_success_takes_the_agents_word(peer, steps, kind, message):
    with pytest.raises(kind, match=message):
        await peer(*steps)("Go")


async def test_a_rate_limit_is_retryable(peer):
    with pytest.raises(ProviderError) as caught:
        await peer(*PROMPTED, error(3, "Rate limit exceeded. Try again later.", 429))("Go")
    assert caught.value.retryable


async def test_a_lost_session_shows_and_an_agent_with_none_is_told_the_history(peer, tmp_path):
    earlier = (await peer(*PROMPTED, say("Hello"), end()).run("I am Ada")).continuation
    with pytest.raises(ContinuationError, match=r"could not load.*Not found.*portable"):
        await peer("hear", HELLO, "hear", error(2, "Not found")).run("Who?", continuation=earlier)
    steps = ["hear", {"id": 1, "result": {"protocolVersion": 1}}, *PROMPTED[2:], say("Hi"), end()]
    earlier = (await peer(*steps).run("I am Ada")).continuation
    await peer(*steps).run("Who?", continuation=earlier)
    assert "I am Ada" in heard(tmp_path)[-1]["params"]["prompt"][0]["text"]


async def test_a_setting_that_is_not_offered_is_refused_before_the_prompt(peer, tmp_path):
    with pytest.raises(CompositionError, match="offers no setting for effort="):
        await peer(*OPENED, effort="low")("Go")
    grouped = {"category": "model", "options": [{"group": "g", "options": [{"value": "small"}]}]}
    opened = {"id": 2, "result": {"sessionId": "s", "configOptions": [grouped]}}
    with pytest.raises(CompositionError, match=r"model='big'\. It offers small"):
        await peer(*OPENED[:3], opened, model="big")("Go")
    assert "session/prompt" not in (tmp_path / "heard").read_text()


async def test_an_agent_that_ignores_a_cancellation_is_ended(peer, mark):
    agent = peer("trap '' TERM", *PROMPTED, say("Half"), "sleep 300", grace=0.1)
    async with agent.session("Go") as session:
        async for event in session:
            if isinstance(event, Token):
                break
    assert marked(mark) == []
    assert session.continuation.native["agent_session"] == "s"


async def test_the_command_is_checked_and_names_the_stamp():
    for command in ([], "", "a 'b", None, [1]):
        with pytest.raises(CompositionError, match="command"):
            Acp("coder", command, cwd=".")
    agent = Acp("coder", "npx -y @google/gemini-cli@1 --acp --key sk-1", cwd=".")
    assert agent.model.provider == "acp@gemini-cli"
    assert "sk-1" not in repr(agent.model) + json.dumps(agent.model.describe())
    with pytest.raises(CommandError, match="'no-such-agent' was not found"):
        await Acp("coder", ["no-such-agent"], cwd=".")("Go")


def double(n: int) -> int:
    return 2 * n


async def test_an_agent_that_never_takes_the_tools_is_an_error(peer):
    with pytest.raises(CommandError, match="without ever asking for your tools"):
        await peer(*PROMPTED, say("Done"), end(), tools=[double])("Go")


async def test_an_acp_agents_request_to_call_our_tool_is_left_to_the_tool(peer, tmp_path):
    def of_gemini(server):
        return {"_meta": {"gemini-cli": {"mcp": {"server_name": server}}}}

    title = {"title": "trio-agents_double"}
    ours = [title, {"title": "Any", **of_gemini("trio-agents")}]
    others = [title | {"kind": "execute"}, title | of_gemini("theirs"), {"title": "theirs_double"}]
    steps = [s for n, each in enumerate(ours + others) for s in ask(toolCallId=str(n), **each)]
    with pytest.raises(CommandError, match="without ever asking"):
        await peer(*PROMPTED, *steps, end(), tools=[double])("Go")
    answers = [message["result"]["outcome"]["optionId"] for message in heard(tmp_path)[3:]]
    assert answers == ["yes", "yes", "no", "no", "no"]


async def test_under_ask_a_call_is_reported_once_with_its_decision_if_it_has_one(peer, tmp_path):
    asked = [update("tool_call", toolCallId="c", kind="edit"), *ask(rawInput={"path": "a"})]
    unasked = update("tool_call", toolCallId="d", kind="execute")
    agent = peer(*PROMPTED, *asked, unasked, report("completed", "d"), access="ask")
    started = []
    async with agent.session("Go") as session:
        with pytest.raises(CommandError, match="without asking"):
            async for event in session:
                if isinstance(event, ToolStarted):
                    started.append((event.arguments, event.decision and event.decision.approved))
    assert started == [({"path": "a"}, False), ({}, None)]
