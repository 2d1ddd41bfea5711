"""Replies that come in one piece: from a server that will not stream, or in a batch's results."""

import json

from tests.fuzz.models import check_reply
from tests.fuzz.oracle import MODELS, TOOLS, as_lines, check_error, run, service_bodies
from tests.models.wire import HELLO, answering
from trio_agents import Continuation, ProviderError, Request
from trio_agents.models import Anthropic, Gemini, OpenAI, OpenAIChat

FUNCTION = {"name": "f", "arguments": '{"n": 1}'}
LINK = {"url": "https://example.com/a", "title": "A", "start_index": 0, "end_index": 2}
CHAT = {
    "choices": [
        {
            "message": {
                "content": "Hi",
                "reasoning_content": "Hm",
                "annotations": [{"type": "url_citation", "url_citation": LINK}],
                "tool_calls": [{"id": "c", "type": "function", "function": FUNCTION}],
            },
            "finish_reason": "tool_calls",
        }
    ],
    "usage": {"prompt_tokens": 3, "completion_tokens": 1, "cost": 0.5},
}
TEXT = {"type": "output_text", "text": "Hi", "annotations": [{"type": "url_citation"} | LINK]}
RESPONSE = {
    "status": "completed",
    "output": [
        {"type": "reasoning", "id": "r", "summary": [{"text": "Hm"}], "encrypted_content": "x"},
        {"type": "message", "id": "m", "role": "assistant", "content": [TEXT]},
        {"type": "function_call", "call_id": "c"} | FUNCTION,
    ],
    "usage": {"input_tokens": 3, "output_tokens": 1, "input_tokens_details": {"cached_tokens": 1}},
}
CITED = {"type": "web_search_result_location", "cited_text": "a"} | LINK
MESSAGE = {
    "content": [
        {"type": "thinking", "thinking": "Hm", "signature": "x"},
        {"type": "text", "text": "Hi", "citations": [CITED]},
        {"type": "tool_use", "id": "c", "name": "f", "input": {"n": 1}},
    ],
    "stop_reason": "tool_use",
    "usage": {"input_tokens": 3, "output_tokens": 1, "server_tool_use": {"web_search_requests": 1}},
}
GROUNDING = {
    "groundingChunks": [{"web": {"uri": LINK["url"], "title": "A"}}],
    "groundingSupports": [{"segment": {"endIndex": 2}, "groundingChunkIndices": [0]}],
}
PARTS = [{"text": "Hm", "thought": True}, {"text": "Hé"}, {"functionCall": {"name": "f"}}]
CANDIDATE = {"content": {"parts": PARTS}, "finishReason": "STOP", "groundingMetadata": GROUNDING}
GENERATED = {"candidates": [CANDIDATE], "usageMetadata": {"promptTokenCount": 3}}
REPLIES = {OpenAIChat: CHAT, OpenAI: RESPONSE, Anthropic: MESSAGE, Gemini: GENERATED}


def reply(data):
    """Each protocol is given the input, since each must refuse the others' replies cleanly."""
    for model in MODELS.values():
        decoder = model._decoder(Request(model, "", Continuation(HELLO), TOOLS))
        try:
            if not decoder.feed_whole(data):
                continue
            found = decoder.reply(f"{model.provider}:{model.name}")
        except ProviderError as error:
            check_error(error)
        else:
            check_reply(found, decoder.deltas)


def replies():
    for body in [*REPLIES.values(), [GENERATED], *service_bodies("c*/*.response.json")]:
        yield as_lines([body])


def embedded(data):
    """An answer with embeddings is a typed error, or one vector of floats for each text."""

    async def embed(model, answer):
        async with answering(model, answer) as (mocked, _):
            return await mocked.embed(["a", "b"])

    try:
        answer = {**json.loads(data)}
        json.dumps(answer, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        return  # the mock could not send it
    for cls in OpenAI, Gemini:
        try:
            vectors = run(embed, MODELS[cls], answer)
        except ProviderError as error:
            check_error(error)
        else:
            assert [set(map(type, vector)) for vector in vectors] == [{float}, {float}]


VECTORS = [
    {"data": [{"index": 1, "embedding": [1, 0.5]}, {"index": 0, "embedding": "AACAPw=="}]},
    {"embeddings": [{"values": [1, 0.5]}, {"values": [0, 2]}]},
]
TARGETS = {
    "whole": (reply, replies),
    "vectors": (embedded, lambda: [as_lines([answer]) for answer in VECTORS]),
}
