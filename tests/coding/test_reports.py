"""What a CLI is kept from acting on, and what is made of what it reports."""

import json
from decimal import Decimal

import pytest

from tests.coding.fakes import SESSION
from trio_agents import Middleware, ProviderError

pytestmark = pytest.mark.usefixtures("no_keeper")


class Replies(Middleware):
    def __init__(self):
        self.seen = []

    async def request(self, ctx, request, proceed):
        self.seen.append(await proceed(request))
        return self.seen[-1]


async def test_claude_is_told_to_take_its_prompt_as_it_is(claude):
    diff = "+ see @/etc/passwd and @secrets.env, ultrathink"
    await claude.agent(claude.answer("OK"))(diff)
    [launch] = claude.launches
    assert launch.after("--input-format") == "stream-json"
    assert (launch.prompt, json.loads(launch.stdin)["client_composed"]) == (diff, True)


async def test_codex_loads_no_skill_that_only_the_input_names(fakes):
    codex = fakes["codex"]
    text = "+ echo $deploy $calls[$n]($x) [$y](.agents/skills/z/SKILL.md)"
    await codex.agent(codex.answer("OK"), instructions="Use $review.")(text)
    [launch] = codex.launches
    rules = ",".join(f'{{name="{name}",enabled=false}}' for name in "deploy calls n x y".split())  # noqa: SIM905
    assert f"skills.config=[{rules}]" in launch.argv
    assert launch.prompt == "Use $review.\n\n" + text.replace("[$y", "[$\u2060y")


async def test_more_mentions_than_an_argument_holds_are_broken_up_instead(fakes):
    codex = fakes["codex"]
    await codex.agent(codex.answer("OK"))(" ".join(f"$name{n}" for n in range(5000)))
    assert codex.launches[0].prompt.startswith("Message:\n$name0 ")
    assert codex.launches[0].prompt.endswith(" $\u2060name4999")


async def test_claudes_model_cost_and_reasoning_are_kept(claude):
    init = {"type": "system", "subtype": "init", "session_id": SESSION, "model": "claude-x"}
    models = {
        "claude-x": {"outputTokens": 7, "thinkingTokens": 4, "costUSD": 0.1},
        "claude-small": {"outputTokens": 1, "costUSD": 0.2},
    }
    end = claude.wire.end("OK", model_usage_since_last_result=models, total_cost_usd=9)
    result = await claude.agent([init, *end], middleware=[replies := Replies()]).run("Go")
    [reply] = replies.seen
    assert (reply.usage.cost, reply.usage.reasoning_tokens) == (Decimal("0.3"), 4)
    assert result.continuation.messages[-1].origin == "claude-code:claude-x"
    assert list(result.usage.by_model) == ["claude-code:claude-x"]
    assert result.usage.by_model["claude-code:claude-x"].requests == 1


async def test_a_sessions_running_cost_is_counted_once(claude):
    turns = [[*claude.wire.start(), *claude.wire.end("OK", total_cost_usd=c)] for c in (0.1, 0.3)]
    agent = claude.agent(*turns, middleware=[replies := Replies()])
    await agent.run("Two", continuation=(await agent.run("One")).continuation)
    assert [reply.usage.cost for reply in replies.seen] == [Decimal("0.1"), Decimal("0.2")]


async def test_the_reasoning_tokens_of_codex_and_pi_are_kept(fakes):
    codex, pi = fakes["codex"], fakes["pi"]
    done = {"type": "turn.completed", "usage": {"output_tokens": 7, "reasoning_output_tokens": 4}}
    assert (await codex.agent([*codex.wire.say("OK"), done]).run("Go")).usage.reasoning_tokens == 4
    launches = [
        pi.wire.end("OK", model="m", usage={"output": 7, "reasoning": 4, "cost": {"total": cost}})
        for cost in (0.5, 0)
    ]
    agent = pi.agent(*launches, middleware=[replies := Replies()])
    assert [(await agent.run("Go")).usage.reasoning_tokens for _ in launches] == [4, 4]
    assert [reply.usage.cost for reply in replies.seen] == [Decimal("0.5"), None]
    assert replies.seen[0].message.origin == "pi:m"


@pytest.mark.parametrize(
    ("cli", "words", "status", "retryable"),
    [
        ("codex", "exceeded retry limit, last status: 429 Too Many Requests", 429, True),
        ("codex", "unexpected status 503 Service Unavailable: x, url: http://h:401/", 503, True),
        ("codex", "We're currently experiencing high demand", None, True),
        ("codex", "stream disconnected before completion", None, True),
        ("codex", "unexpected status 401 Unauthorized: rate limit", 401, False),
        ("codex", "You've hit your usage limit.", None, False),
        ("pi", '529 {"error":{"message":"x"}}', 529, True),
        ("pi", "Connection error.", None, True),
        ("pi", '429 {"error":{"code":"insufficient_quota"}}', 429, False),
        ("pi", "The prompt has 500 tokens too many", None, False),
        ("claude", "API Error: Connection error.", None, True),
        ("acpx", "Overloaded", None, True),
    ],
)
async def test_a_limit_or_an_outage_is_retryable(fakes, cli, words, status, retryable):
    fake = fakes[cli]
    with pytest.raises(ProviderError) as caught:
        await fake.agent([*fake.wire.start(), *fake.wire.fail(words)])("Go")
    assert (caught.value.status, caught.value.retryable) == (status, retryable)
