"""Checks of a request against the official SDKs' types, and the providers' rules of order.

The SDKs take ten seconds to import, so the default tests keep to the rules, and slow ones add the
types.
"""

import functools
import json
import types
import typing
from collections import abc

import pytest
import typing_extensions

from trio_agents.models import Anthropic, Gemini, OpenAI, OpenAIChat

hints = functools.cache(functools.partial(typing_extensions.get_type_hints, include_extras=True))


def fits(value, kind):
    """Whether JSON data is of an SDK's type, with no key missing and none to spare."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return fits(value, args[0])
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, arg) for arg in args)
    if origin is typing.Literal:
        return value in args
    if origin in (list, abc.Iterable, abc.Sequence) or "SequenceNotStr" in str(origin):
        return isinstance(value, list) and all(fits(item, args[0]) for item in value)
    if typing_extensions.is_typeddict(kind):
        fields = hints(kind)
        required = {k for k, v in fields.items() if typing.get_origin(v) is typing.Required}
        if not (isinstance(value, dict) and required <= value.keys() <= fields.keys()):
            return False
        return all(fits(item, fields[key]) for key, item in value.items())
    return isinstance(value, int | float if kind is float else origin or kind)


def check_chat(body):
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

    assert fits(body, CompletionCreateParamsStreaming)
    chat_rules(body)


def chat_rules(body):
    waiting = []
    for message in body["messages"]:
        assert message["content"] or message["tool_calls"]
        if message["role"] == "tool":
            assert message["tool_call_id"] == waiting.pop(0)
        else:
            assert not waiting
            waiting = [call["id"] for call in message.get("tool_calls", ())]
    assert not waiting


def check_responses(body):
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    assert fits(body, ResponseCreateParamsStreaming)
    responses_rules(body)


def responses_rules(body):
    calls, outputs = (
        [item["call_id"] for item in body["input"] if item.get("type") == kind]
        for kind in ("function_call", "function_call_output")
    )
    assert body["input"] and calls == outputs and len(set(calls)) == len(calls)


def check_anthropic(body):
    from anthropic.types.message_create_params import MessageCreateParamsStreaming

    assert fits(body, MessageCreateParamsStreaming)
    anthropic_rules(body)


def anthropic_rules(body):
    roles = [message["role"] for message in body["messages"]]
    assert roles == [*["user", "assistant"] * (len(roles) // 2), "user"]
    waiting, seen = [], []
    for message in body["messages"]:
        blocks = message["content"]
        assert blocks and all(block.get("text", "x").strip() for block in blocks)
        assert [block.get("tool_use_id") for block in blocks[: len(waiting)]] == waiting
        seen += (waiting := [block["id"] for block in blocks if block["type"] == "tool_use"])
    assert len(set(seen)) == len(seen)


def check_gemini(body):
    from google.genai import types as google

    google.GenerationConfig.model_validate(body.get("generationConfig", {}))
    google.ToolConfig.model_validate(body.get("toolConfig", {}))
    google.Content.model_validate(body.get("systemInstruction", {}))
    for tool in body.get("tools", ()):
        google.Tool.model_validate(tool)
    for content in body["contents"]:
        google.Content.model_validate_json(json.dumps(content))
    gemini_rules(body)


def gemini_rules(body):
    roles = "".join(content["role"][0] for content in body["contents"])
    assert roles[0] == roles[-1] == "u" and "mm" not in roles
    waiting = []
    for parts in (content["parts"] for content in body["contents"]):
        assert parts and all(p.get("text") != "" or p.get("thoughtSignature") for p in parts)
        assert [p["functionResponse"]["name"] for p in parts if "functionResponse" in p] == waiting
        calls = [part for part in parts if "functionCall" in part]
        assert not calls or calls[0]["thoughtSignature"]
        waiting = [part["functionCall"]["name"] for part in calls]


RULES = {OpenAIChat: chat_rules, OpenAI: responses_rules}
RULES |= {Anthropic: anthropic_rules, Gemini: gemini_rules}
CHECKS = {OpenAIChat: check_chat, OpenAI: check_responses}
CHECKS |= {Anthropic: check_anthropic, Gemini: check_gemini}

by_rules_and_by_types = pytest.mark.parametrize(
    "checks",
    [pytest.param(RULES, id="rules"), pytest.param(CHECKS, id="types", marks=pytest.mark.slow)],
)
