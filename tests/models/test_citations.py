"""What a reply says besides its answer: its sources, and what it cost."""

import json
from decimal import Decimal

import pytest

from tests.models import wire
from tests.models.sdks import by_rules_and_by_types
from tests.models.wire import Wire, after, block, decode, encode
from tests.support.server import KEY, chat_delta, chat_end
from trio_agents import File
from trio_agents.messages import (
    AssistantMessage,
    Citation,
    ToolCall,
    ToolMessage,
    ToolResult,
    UserMessage,
)
from trio_agents.models import Anthropic, Gemini, OpenAI, OpenAIChat
from trio_agents.models._shared.attachments import upload_of

BEFORE, CLAIM = "Żółw 🐢: ", "ünf 🐢"
SOURCE = {"url": "https://a.invalid", "title": "A"}


def annotated(text, *annotations):
    return wire.message(text) | {
        "content": [{"type": "output_text", "text": text, "annotations": list(annotations)}]
    }


def grounded(*parts, start, index=0, **segment):
    event = wire.gemini(*parts, finish="STOP")
    segment |= {"startIndex": start, "endIndex": start + len(CLAIM.encode()), "text": CLAIM}
    event["candidates"][0]["groundingMetadata"] = {
        "groundingChunks": [{"web": {"uri": SOURCE["url"], "title": "A"}}],
        "groundingSupports": [{"segment": segment, "groundingChunkIndices": [index]}],
    }
    return event


def cites(cls):
    if cls is OpenAIChat:
        span = {"start_index": len(BEFORE), "end_index": len(BEFORE + CLAIM)}
        note = {"type": "url_citation", "url_citation": SOURCE | span}
        return [chat_delta(content=BEFORE + CLAIM), chat_delta(annotations=[note]), *chat_end()]
    if cls is OpenAI:
        note = {"type": "url_citation", "start_index": 0, "end_index": len(CLAIM)} | SOURCE
        second = annotated(CLAIM, note) | {"id": "msg_2"}
        return wire.responses(output=[wire.message(BEFORE), second])
    if cls is Anthropic:
        note = {"type": "citations_delta", "citation": SOURCE}
        said = {"type": "text_delta", "text": CLAIM}
        first = block(0, {"type": "text", "text": BEFORE})
        return wire.anthropic(*first, *block(1, {"type": "text"}, note, said))
    first = wire.gemini({"text": "hm", "thought": True}, {"text": BEFORE})
    return [first, grounded({"text": CLAIM}, start=len(BEFORE.encode()))]


EXPECTED = (Citation(len(BEFORE), len(BEFORE + CLAIM), **SOURCE),)


@pytest.mark.parametrize("cls", wire.CLASSES)
async def test_a_citation_has_one_shape_counts_characters_and_is_stored(cls):
    reply = await decode(cls, *cites(cls))
    assert reply.message.citations == after(reply).messages[1].citations == EXPECTED


async def test_gemini_s_offsets_may_count_from_a_part():
    event = grounded({"text": BEFORE}, {"text": CLAIM}, start=0, partIndex=1)
    assert (await decode(Gemini, json.dumps(event).encode())).message.citations == EXPECTED


@pytest.mark.parametrize(
    ("cls", "steps"),
    [
        (Gemini, [grounded({"text": CLAIM}, start=99)]),
        (Gemini, [grounded({"text": CLAIM}, start=0, index=1)]),
        (OpenAI, wire.responses(output=[annotated(CLAIM, {"type": "url_citation", "index": 99})])),
        (OpenAI, wire.responses(output=[annotated(CLAIM, "junk")])),
    ],
)
async def test_a_citation_that_points_nowhere_is_dropped_and_the_answer_stands(cls, steps):
    message = (await decode(cls, *steps)).message
    assert (message.text, message.citations) == (CLAIM, ())


async def test_the_id_of_an_upload_stays_out_of_the_conversation():
    asked = [UserMessage([upload_of(File.from_bytes(b"%PDF-1"), "file_1"), "Why?"])]
    notes = [{"type": "file_citation", "file_id": f"file_{n}", "filename": f"{n}"} for n in (1, 2)]
    reply = await Wire(wire.responses(output=[annotated("So", *notes)])).respond(OpenAI, asked)
    stored = str(after(reply).to_jsonable())
    assert "file_1" not in stored and "file_2" in stored and len(reply.message.citations) == 2
    note = {"file_id": "file_1", "start_page_number": 3, "cited_text": "As", "document_title": "R"}
    steps = wire.anthropic(*block(0, {"type": "text", "text": "So", "citations": [note]}))
    reply = await Wire(steps).respond(Anthropic, asked)
    assert "file_1" not in str(after(reply).to_jsonable())
    assert reply.message.citations == (Citation(0, 2, title="R", quote="As", page=3),)


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({}, None),
        ({"cost": 0.0000113}, "0.0000113"),
        ({"cost": 0}, "0"),
        ({"cost": -1}, None),
        ({"cost": "free"}, None),
        ({"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}, "0.3"),
    ],
)
async def test_a_reported_cost_is_taken_as_it_is(usage, cost):
    usage = usage | {"prompt_tokens": 1, "input_tokens": 1}
    chat = await decode(OpenAIChat, chat_delta("stop") | {"usage": usage})
    responses = await decode(OpenAI, *wire.responses(usage=usage))
    assert chat.usage.cost == responses.usage.cost == (cost and Decimal(cost))


async def test_anthropic_s_own_compaction_is_counted_and_its_turns_are_not_counted_twice():
    steps = wire.says(Anthropic, "ok")
    step = {"input_tokens": 100, "output_tokens": 20, "cache_read_input_tokens": 7}
    steps[-2]["usage"] |= {
        "iterations": [step | {"type": "compaction"}, step | {"type": "message"}],
        "output_tokens_details": {"thinking_tokens": 4},
    }
    usage = (await decode(Anthropic, *steps)).usage
    assert (usage.input_tokens, usage.output_tokens) == (10 + 107, 5 + 20)
    assert (usage.cached_tokens, usage.reasoning_tokens) == (3 + 7, 4)


CITING = Anthropic("test-model", api_key=KEY, cite_files=True)
NOTES = File.from_bytes(b"It is so.", name="notes.txt")
REPORT = File.from_bytes(b"%PDF-1", name="report.pdf")


@by_rules_and_by_types
async def test_anthropic_is_asked_to_cite_every_file_or_none(checks):
    messages = [
        UserMessage([NOTES, File.from_bytes(b""), REPORT, "Why?"]),
        AssistantMessage([ToolCall("f", {}, "c1")]),
        ToolMessage([ToolResult("c1", "f", [NOTES])]),
    ]
    body = await encode(CITING, messages, cache=True)
    checks[Anthropic](body)
    notes, empty, report, _ = body["messages"][0]["content"]
    [returned] = body["messages"][2]["content"][0]["content"]
    assert notes["source"]["data"] == "It is so." and empty["type"] == "text"
    assert notes["citations"] == report["citations"] == returned["citations"] == {"enabled": True}
    assert "cache_control" in report
    assert "citations" not in str(await encode(Anthropic, messages))
    assert "citations" not in str(await encode(CITING, messages, output={"type": "object"}))


@pytest.mark.parametrize(
    ("model", "files", "is_kept"),
    [
        (CITING, [NOTES], True),
        (CITING, [], False),
        (CITING, [REPORT], False),
        (Anthropic, [NOTES], False),
    ],
)
async def test_a_citation_is_sent_back_only_with_its_document(model, files, is_kept):
    note = {"type": "char_location", "document_index": 0, "document_title": "notes.txt"}
    steps = wire.anthropic(*block(0, {"type": "text", "text": "So", "citations": [note]}))
    reply = await decode(CITING, *steps)
    body = await encode(model, [UserMessage([*files, "Why?"]), reply.message, UserMessage("And?")])
    assert ("citations" in body["messages"][1]["content"][0]) == is_kept
    assert reply.message.parts[0].native == {"citations": [note]}


@pytest.mark.parametrize("index", [{}, "0", 0.5, [0], -1])
async def test_a_citation_with_a_damaged_number_does_not_end_the_conversation(index):
    note = {"type": "char_location", "document_index": index, "document_title": "notes.txt"}
    steps = wire.anthropic(*block(0, {"type": "text", "text": "So", "citations": [note]}))
    reply = await decode(CITING, *steps)
    body = await encode(CITING, [UserMessage([NOTES, "Why?"]), reply.message, UserMessage("And?")])
    assert body["messages"][1]["content"] == [{"type": "text", "text": "So"}]


@pytest.mark.parametrize("odd", [{"type": "tool_result"}, {"type": "document"}])
async def test_a_block_of_the_server_s_is_not_taken_for_one_of_our_documents(odd):
    reply = await decode(CITING, *wire.anthropic(*block(0, odd)))
    body = await encode(CITING, [UserMessage("Why?"), reply.message, UserMessage("And?")])
    assert body["messages"][1]["content"] == [odd]
