"""What goes into a request, so that the server accepts it and the model can do its job."""

import itertools
import json

import jsonschema
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.models.wire import CLASSES, HELLO, Wire, encode, says
from tests.support.server import KEY
from trio_agents import CompositionError, Continuation, File, Settings
from trio_agents.messages import (
    AssistantMessage,
    SystemMessage,
    ToolCall,
    ToolMessage,
    ToolResult,
    UserMessage,
)
from trio_agents.models import Anthropic, Gemini, OpenAI, OpenAIChat, Request, ToolSpec
from trio_agents.models._gemini.services import GeminiAccount
from trio_agents.models._shared.attachments import upload_of

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
F = ToolSpec("f", "", SCHEMA)
PNG = File.from_bytes(b"\x89PNG\r\n\x1a\n")
PDF = File.from_bytes(b"%PDF-1")
OWN = "http://own.invalid/v1"


def nodes(value):
    yield value
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from nodes(item)


@settings(max_examples=50)
@given(st.text(st.characters() | st.sampled_from('\ud83d\ude00\udc80\0\\"'), max_size=8))
@example("great \ud83d")
@example("\ud83d\ude00")
def test_any_string_survives_every_encoder(text):
    text = f"<{text}>"
    schema = {"type": "object", "properties": {text: {"type": "string", "default": text}}}
    messages = [
        SystemMessage(text),
        UserMessage([text, File.from_bytes(b"%PDF-1", name=text)]),
        AssistantMessage([text, ToolCall(text, {text: [text]}, text)]),
        ToolMessage([ToolResult(text, text, text)]),
    ]
    # What JSON makes of it, which joins a pair, with each half that is left replaced.
    read = json.loads(json.dumps(text))
    mended = "".join("\ufffd" if "\ud800" <= c <= "\udfff" else c for c in read)
    for cls in CLASSES:
        model = cls("m", base_url=OWN)
        tools = (ToolSpec(text, text, schema),)
        body = model._body(Request(model, text, Continuation(messages), tools, schema))
        parsed = json.loads(body.decode())
        for node in nodes(parsed):
            if isinstance(node, dict) and "arguments" in node:
                assert json.loads(node["arguments"]) == {mended: [mended]}
        strings = [node for node in nodes(parsed) if isinstance(node, str)]
        assert mended in strings and "".join(strings).encode()


@pytest.mark.parametrize(
    ("model", "bound"),
    [
        (OpenAIChat("gpt-6-luna", base_url=OWN), False),
        (OpenAIChat("m", provider="together", base_url=OWN), False),
        (OpenAIChat("m", provider="openrouter", api_key=KEY), False),
        (OpenAI("m", base_url=OWN), False),
        (Anthropic("qwen", base_url=OWN), False),
        (OpenAIChat("m", api_key=KEY), True),
        (OpenAI("m", api_key=KEY), True),
        (OpenAI("gpt-6-luna", provider="azure", base_url=OWN), True),
        (Anthropic("claude-opus-5-6", base_url=OWN), True),
    ],
    ids=repr,
)
async def test_a_schema_binds_beside_tools_only_where_both_are_known_to_work(model, bound):
    def is_bound(body):
        assert "integer" in json.dumps(body | {"tools": None})  # it is told of it either way
        return bool(body.keys() & {"response_format", "text", "output_config"})

    assert is_bound(await encode(model, output=SCHEMA, tools=[F])) == bound
    assert is_bound(await encode(model, output=SCHEMA, extra={"tools": [{}]})) == bound
    assert is_bound(await encode(model, output=SCHEMA))


async def test_roles_take_turns_whatever_the_history_and_no_text_is_lost():
    def called(text):
        results = ToolMessage([ToolResult(text, "f", ["done", PNG])])
        return [AssistantMessage([text, ToolCall("f", {}, text)]), results]

    makers = [
        called,
        *(lambda t, c=c: [c(t)] for c in (SystemMessage, UserMessage, AssistantMessage)),
    ]
    model = OpenAIChat("m", base_url=OWN)
    for order in itertools.product(makers, repeat=4):
        history = [message for at, make in enumerate(order) for message in make(f"text{at}")]
        sent = model._whole_body(Request(model, "Be brief.", Continuation(history)))["messages"]
        roles = "".join(message["role"][0] for message in sent)
        assert roles.startswith("su") and not any(bad in roles[1:] for bad in ("s", "uu", "aa"))
        said = json.dumps([message["content"] for message in sent])
        assert all(said.count(f"text{at}") for at in range(4))
        assert said.count("base64") == roles.count("t") == order.count(called)


NUMBER, WORD = {"type": "number"}, {"type": "string"}


@pytest.mark.parametrize("cls", [OpenAI, OpenAIChat, Gemini])
@pytest.mark.parametrize(
    ("array", "good", "bad"),
    [
        ({"prefixItems": [NUMBER, NUMBER], "minItems": 2, "maxItems": 2}, [1, 2], [1, "a"]),
        ({"prefixItems": [NUMBER, WORD], "items": False}, [1, "a"], [1, "a", 1]),
        ({"prefixItems": [NUMBER]}, [1, "a"], ["a"]),
        ({"items": [NUMBER, WORD], "additionalItems": False}, [1, "a"], ["a", 1]),
        ({"items": {"anyOf": [{"type": ["array", "null"]}]}}, [[1], None], [1]),
        ({}, [1, "a"], 1),
    ],
)
async def test_every_array_of_a_tool_has_items_and_keeps_its_meaning(cls, array, good, bad):
    schema = {"type": "object", "properties": {"at": {"type": "array"} | array}, "required": ["at"]}
    body = await encode(cls, tools=[ToolSpec("f", "", schema)])
    found = [node for node in nodes(body["tools"]) if isinstance(node, dict)]
    assert all(isinstance(n["items"], dict) for n in found if "array" in n.get("type", ""))
    valid = jsonschema.Draft202012Validator(next(n for n in found if "properties" in n)).is_valid
    assert valid({"at": good}) and not valid({"at": bad})


@pytest.mark.parametrize("cls", [OpenAI, OpenAIChat])
@pytest.mark.parametrize("pattern", ["^(?!admin)[a-z]+$", "a(?=b)", "(?<=a)b", "(?<!a)b", r"(a)\1"])
async def test_a_pattern_that_openai_cannot_compile_goes_in_words(cls, pattern):
    fields = {"a": {"type": "array", "items": WORD | {"pattern": pattern}}}
    fields["b"] = WORD | {"pattern": "^(?:ab)+$"}
    strict = {"type": "object", "properties": fields, "required": ["a", "b"]}
    loose = strict | {"additionalProperties": True}
    for schema in strict, loose:
        body = await encode(cls, tools=[ToolSpec("f", "", schema)], output=schema)
        found = [node for node in nodes(body) if isinstance(node, dict)]
        assert [node["pattern"] for node in found if "pattern" in node] == ["^(?:ab)+$"] * 2
        assert sum(json.dumps(pattern) in node.get("description", "") for node in found) == 2


def marked(body, key):
    return [node for node in nodes(list(body.values())) if isinstance(node, dict) and key in node]


@pytest.mark.parametrize(
    ("model", "key", "marks"),
    [
        (Anthropic("claude-opus-5-6", api_key=KEY), "cache_control", 2),
        (OpenAIChat("m", provider="openrouter", api_key=KEY), "cache_control", 2),
        (OpenAIChat("gpt-6.2-sol", api_key=KEY), "prompt_cache_breakpoint", 2),
        (OpenAI("gpt-6.2-sol", api_key=KEY), "prompt_cache_breakpoint", 1),
    ],
    ids=repr,
)
@pytest.mark.parametrize("file", [PDF, File.from_bytes(b"JVBER")], ids=["pdf", "text"])
async def test_the_cache_is_marked_after_the_instructions_and_the_opening_files(
    model, key, marks, file
):
    opening = [SystemMessage("Be kind."), UserMessage([PNG]), UserMessage([" ", file, "Why?"])]
    history = [*opening, AssistantMessage("So."), UserMessage([PNG])]
    found = marked(await encode(model, history, instructions="Be brief.", cache=True), key)
    assert len(found) == marks and "JVBER" in str(found[-1]) and "Why?" not in str(found)
    assert marks == 1 or "Be brief." in str(found[0])
    assert not marked(await encode(model, history, instructions="Be brief."), key)


async def test_all_of_anthropic_s_breakpoints_have_one_lifetime():
    extra = {"cache_control": {"ttl": "1h"}}
    body = await encode(Anthropic, [UserMessage([PDF, "?"])], tools=[F], cache=True, extra=extra)
    assert [node["cache_control"]["ttl"] for node in marked(body, "cache_control")] == ["1h"] * 2


KINDS = {
    "wav": (File(media_type="audio/wav", data=b"RIFF\0\0\0\0WAVE"), [OpenAIChat, Gemini]),
    "flac": (File.from_bytes(b"fLaC\0"), [Gemini]),
    "video": (File.from_bytes(b"\0\0\0\x18ftypisom"), [Gemini]),
    "youtube": (File.from_url("https://youtu.be/abc"), [Gemini]),
    "office": (File.from_bytes(b"PK\3\4", name="a.docx"), [OpenAI]),
    "arxiv": (File.from_url("https://arxiv.org/abs/1706.03762"), [OpenAI, Anthropic, Gemini]),
    "binary": (File(media_type="application/zip", data=b"PK\3\4\0"), []),
    "error page": (File.from_bytes(b"<html>404", media_type="image/png"), []),
}


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize(("file", "takers"), KINDS.values(), ids=KINDS)
async def test_a_file_goes_as_what_it_is_or_is_refused_before_sending(cls, file, takers):
    stream = Wire(says(cls, "ok"))
    if cls in takers:
        await stream.respond(cls, [UserMessage([file])])
        assert (file.url or file.media_type.split("/")[1]) in stream.sent.content.decode()
        assert b"<file" not in stream.sent.content
    else:
        with pytest.raises(CompositionError, match=file.media_type):
            await stream.respond(cls, [UserMessage([file])])
        assert stream.sent is None


async def test_a_clip_keeps_its_times_when_it_is_uploaded():
    clip = KINDS["video"][0].clip(start=10, end=90.25, fps=0.5)
    for file in clip, upload_of(clip, "https://files.invalid/1"):
        [part] = (await encode(Gemini, [UserMessage([file])]))["contents"][0]["parts"]
        assert part["videoMetadata"] == {"startOffset": "10s", "endOffset": "90.25s", "fps": 0.5}


async def test_anthropic_s_betas_add_to_the_user_s():
    stream = Wire(says(Anthropic, "ok"))
    model = Anthropic("m", api_key=KEY, headers={"Anthropic-Beta": "mine"})
    await stream.respond(model, [UserMessage([upload_of(PDF, "file_1")])])
    assert stream.sent.headers["anthropic-beta"] == "mine,files-api-2025-04-14"


async def test_a_gemini_cache_stands_for_the_instructions_and_the_tools():
    model = Gemini("m", api_key=KEY)
    request = Request(model, "A", Continuation([SystemMessage("B"), *HELLO]), (F,))
    cache = GeminiAccount(model).cache_body(request, [PDF])
    assert cache.keys() == {"model", "contents", "systemInstruction", "tools"}
    assert cache["systemInstruction"]["parts"] == [{"text": "A\n\nB"}] and "Hi" not in str(cache)
    body = await encode(model, tools=[F], instructions="A", extra={"cachedContent": "c"})
    assert body.keys() == {"contents", "cachedContent"}


@pytest.mark.parametrize(
    ("cls", "words"),
    [
        (OpenAI, ["web_search", "code_interpreter"]),
        (Anthropic, ["web_search_2", "web_fetch_2", "code_execution_2"]),
        (Gemini, ["googleSearch", "urlContext", "codeExecution"]),
    ],
)
async def test_hosted_tools_stand_beside_the_agent_s(cls, words):
    body = await encode(cls, tools=[F], hosted={"code_execution", "web_fetch", "web_search"})
    assert all(word in str(tool) for word, tool in zip(words, body["tools"][1:], strict=True))


@pytest.mark.parametrize(
    ("model", "hosted"),
    [
        (OpenAI("m", api_key=KEY), "web_fetch"),
        (OpenAIChat("m", api_key=KEY), "code_execution"),
        (OpenAIChat("m", provider="ollama"), "web_search"),
        (OpenAIChat("m", base_url=OWN), "web_search"),
        (Gemini("gemini-2.5-flash", api_key=KEY), "web_search"),
    ],
    ids=repr,
)
async def test_a_hosted_tool_that_is_not_there_is_refused(model, hosted):
    with pytest.raises(CompositionError, match="hosted"):
        await encode(model, tools=[F], hosted=[hosted])


@pytest.mark.parametrize(
    "options", [{"hosted": "web_search"}, {"hosted": ["search"]}, {"effort": 0}, {"effort": True}]
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(CompositionError, match=f"{next(iter(options))}="):
        Settings(**options)


async def test_a_text_that_is_labelled_as_media_stays_text():
    source = File.from_bytes(b"let a = 1;\r\n", name="a.ts", media_type="video/mp2t")
    assert "let a = 1;" in str(await encode(Anthropic, [UserMessage([source])]))
    video = File.from_bytes(b"G@\0\x10\xff", name="a.ts", media_type="video/mp2t")
    assert video.text is None


async def test_a_linked_file_that_is_no_pdf_keeps_its_name():
    routed = OpenAIChat("m", provider="openrouter", api_key=KEY)
    body = await encode(routed, [UserMessage([File.from_url("https://a.invalid/a.csv")])])
    assert body["messages"][0]["content"][0]["file"]["filename"] == "a.csv"
