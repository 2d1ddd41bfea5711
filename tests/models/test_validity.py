"""Requests are checked against the official SDKs' types, and the providers' rules of order."""

import json
import random

import pytest

from tests.models.sdks import CHECKS, by_rules_and_by_types, fits
from tests.models.wire import CLASSES, SIGNATURE, after, answering, body_of, decode, encode, works
from tests.support.server import KEY
from trio_agents import Continuation, File, Settings
from trio_agents.messages import (
    AssistantMessage,
    SystemMessage,
    Thinking,
    ToolCall,
    ToolMessage,
    ToolResult,
    UserMessage,
)
from trio_agents.models import Anthropic, Gemini, OpenAI, OpenAIChat, Request, ToolSpec
from trio_agents.models._shared.attachments import upload_of

SCHEMA = {"type": "object", "title": "A b", "properties": {"n": {"type": "integer"}}}
TOOLS = [ToolSpec("f", "Does it.", SCHEMA), ToolSpec("g.h", "", {"type": "object"})]
PNG = File.from_bytes(b"\x89PNG\r\n\x1a\n")
FILES = [PNG, File.from_bytes(b"%PDF-1"), File.from_bytes(b"notes", name="a.txt")]
FILES += [File.from_url("https://x.invalid/a.png")]
CURRENT = {OpenAIChat: "gpt-6-sol", OpenAI: "gpt-6.2-sol"}
CURRENT |= {Anthropic: "claude-sonnet-5-6", Gemini: "gemini-4-hydrogen"}
HOSTED = dict.fromkeys(CLASSES, ("web_search", "web_fetch", "code_execution"))
HOSTED[OpenAIChat] = ("web_search",)
WAV = File.from_bytes(b"RIFF\0\0\0\0WAVE")
UPLOADS = [upload_of(FILES[1], "file-1"), upload_of(PNG, "file-2"), upload_of(FILES[2], "file-3")]
MEDIA = {
    OpenAIChat: [UPLOADS[0], WAV],
    OpenAI: [*UPLOADS, File.from_bytes(b"PK\3\4", name="a.docx")],
    Anthropic: UPLOADS,
    Gemini: [*UPLOADS, WAV, File.from_url("https://youtu.be/x").clip(start=1.5, end=9, fps=2)],
}


def awkward_conversation(rng):
    def some(choices):
        return rng.choices(choices, k=rng.randrange(3))

    messages, texts = [], ["", " \n", "words"]
    for _ in range(rng.randrange(7)):
        match rng.randrange(4):
            case 0:
                messages.append(SystemMessage(rng.choice(texts)))
            case 1:
                messages.append(UserMessage(some(texts + FILES)))
            case _:
                ids = some(["a", "a", "", "x" * 70, "f.g:0"])
                calls = [ToolCall(rng.choice(["f", "g.h", "gone", ""]), {"n": 1}, id) for id in ids]
                parts = [*some([*texts, Thinking("hm", native={"signature": "S"})]), *calls]
                messages.append(AssistantMessage(parts, rng.choice([None, "other:model"])))
                results = [
                    ToolResult(c.id, c.name, some(texts + FILES), rng.random() < 0.3) for c in calls
                ]
                messages += [ToolMessage(reversed(results))] * (bool(calls) or rng.random() < 0.2)
    return messages


@pytest.mark.slow
@pytest.mark.parametrize("cls", [OpenAI, Anthropic])
async def test_counting_embedding_and_sending_thinking_back_fit_the_types(cls):
    model = cls(CURRENT[cls], api_key=KEY)
    settings = Settings(max_tokens=99, effort="low", cache=True)
    asked = Continuation([UserMessage("Hi")])
    request = Request(model, "Be brief.", asked, tuple(TOOLS), SCHEMA, settings)
    answer = {"input_tokens": 1, "totalTokens": 1, "data": [{"embedding": [1]}]}
    async with answering(model, answer) as (mocked, sent):
        if isinstance(model, OpenAI):
            from openai.types import EmbeddingCreateParams
            from openai.types.responses import InputTokenCountParams

            await mocked.count_tokens(request)
            await mocked.embed(["a"], dimensions=1)
            assert fits(body_of(sent[0]), InputTokenCountParams)
            assert fits(body_of(sent[1]), EmbeddingCreateParams)
        elif isinstance(model, Anthropic):
            from anthropic.types import MessageCountTokensParams
            from anthropic.types.beta import BetaThinkingConfigParam

            await mocked.count_tokens(request)
            assert fits(body_of(sent[0]), MessageCountTokensParams)
            body = await encode(model, after(await decode(model, *works(Anthropic))))
            assert fits(body["thinking"], BetaThinkingConfigParam)


@pytest.mark.slow
@by_rules_and_by_types
@pytest.mark.parametrize("cls", CLASSES)
async def test_requests_are_valid(cls, checks):
    check, rng = checks[cls], random.Random(0)
    for _ in range(60):
        check(await encode(cls, awkward_conversation(rng), tools=rng.choice([(), TOOLS])))

    settings = {"max_tokens": 50, "effort": "low", "cache": True, "instructions": "Be brief."}
    for choice in ("auto", "none", "required", "g.h"):
        check(await encode(cls, tools=TOOLS, output=SCHEMA, tool_choice=choice, **settings))

    current = cls(CURRENT[cls], api_key=KEY)
    for _ in range(30):
        check(await encode(current, awkward_conversation(rng), tools=TOOLS, cache=True))
    check(await encode(current, [UserMessage(MEDIA[cls])], output=SCHEMA, **settings))
    check(await encode(current, tools=TOOLS, tool_choice="auto", hosted=HOSTED[cls]))

    target = cls("test-model", api_key=KEY)
    for source in [other("test-model", api_key=KEY) for other in CLASSES]:
        conversation = after(await decode(source, *works(type(source))), source)
        check(body := await encode(target, conversation.portable(), tools=TOOLS))
        assert SIGNATURE not in str(body) and "Sí" in str(body) and str(body).count("done") == 2
        if source == target and cls is not OpenAIChat:  # whose reasoning is not OpenAI's own
            check(await encode(target, conversation, tools=TOOLS))


@pytest.mark.slow
@pytest.mark.parametrize("cls", CLASSES)
async def test_the_check_of_types_refuses_a_made_up_field(cls):
    with pytest.raises((AssertionError, ValueError)):
        CHECKS[cls](await encode(cls, extra={"made_up": 1, "generationConfig": {"made_up": 1}}))


@pytest.mark.parametrize("cls", CLASSES)
async def test_files_reach_the_model_from_the_user_and_from_a_tool(cls):
    called = [
        AssistantMessage([ToolCall("f", {}, "a")]),
        ToolMessage([ToolResult("a", "f", FILES)]),
    ]
    body = json.dumps(await encode(cls, [UserMessage(FILES), *called]))
    for sign in "iVBORw0KGgo=", "JVBERi0x", "a.txt'>\\nnotes", "https://x.invalid/a.png":
        assert body.count(sign) == 2
