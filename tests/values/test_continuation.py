import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_agents import Continuation, ContinuationError, File
from trio_agents.messages import (
    AssistantMessage,
    Opaque,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    ToolResult,
    UserMessage,
)

words = st.text(max_size=4)
scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | words
objects = st.dictionaries(words, scalars | st.lists(scalars, max_size=2), max_size=2)
natives = st.none() | objects
files = st.builds(File, media_type=words, data=st.binary(max_size=4), name=st.none() | words)
content = st.lists(
    words | files | st.builds(File, media_type=words, url=words.filter(bool)), max_size=2
)
parts = st.one_of(
    st.builds(Text, words, native=natives),
    st.builds(Thinking, words, native=natives),
    st.builds(Opaque, objects),
    st.builds(ToolCall, words, objects, words, malformed=st.none() | words, native=natives),
)


@st.composite
def continuations(draw):
    messages = []
    for _ in range(draw(st.integers(0, 2))):
        messages.append(draw(st.builds(UserMessage, content) | st.builds(SystemMessage, words)))
        messages.append(
            AssistantMessage(draw(st.lists(parts, max_size=3)), draw(st.none() | words))
        )
        if calls := messages[-1].tool_calls:
            results = (ToolResult(c.id, c.name, draw(content), draw(st.booleans())) for c in calls)
            messages.append(ToolMessage(results))
    skills = tuple(draw(st.lists(words, max_size=2)))
    return Continuation(messages, draw(st.none() | words), skills=skills, native=draw(natives))


@settings(max_examples=60)
@given(continuations())
def test_a_continuation_survives_json_and_its_portable_copy_hides_nothing(continuation):
    data = json.loads(json.dumps(continuation.to_jsonable()))
    assert Continuation.from_jsonable(data) == continuation
    portable = continuation.portable()
    assert portable.provider is None and portable.native is None
    for message in portable.messages:
        if isinstance(message, AssistantMessage):
            assert message.origin is None
            assert all(type(p) in (Text, ToolCall) and p.native is None for p in message.parts)


CALLED = [
    UserMessage("Hi"),
    AssistantMessage([ToolCall("f", {"n": [1]}, "a")]),
    ToolMessage([ToolResult("a", "f", "ok")]),
]


def test_stored_data_shares_nothing_with_the_value():
    data = (original := Continuation(CALLED)).to_jsonable()
    loaded = Continuation.from_jsonable(data)
    data["messages"][1]["parts"][0]["arguments"]["n"].append(2)
    assert loaded == original and CALLED[1].tool_calls[0].arguments == {"n": [1]}


def test_another_provider_s_is_refused_and_one_with_no_stamp_is_not():
    stamped = Continuation(CALLED, "openai")
    with pytest.raises(ContinuationError, match=r"'openai'.*'gemini'.*portable\(\)"):
        Continuation.from_jsonable(stamped.to_jsonable(), expected_provider="gemini")
    data = stamped.portable().to_jsonable()
    assert Continuation.from_jsonable(data, expected_provider="gemini").messages == tuple(CALLED)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ('{"version": 1}', "json.loads"),
        ({"version": 2, "provider": None, "messages": []}, "upgrade"),
        ({"version": 1, "messages": []}, "'provider'"),
        ({"version": 1, "provider": None, "messages": [{"type": "user"}]}, r"messages\[0\]"),
    ],
)
def test_what_is_not_a_stored_continuation_is_refused(data, words):
    with pytest.raises(ContinuationError, match=words):
        Continuation.from_jsonable(data)


@pytest.mark.parametrize("cut", [slice(2), slice(2, None)])
def test_a_call_cannot_be_parted_from_its_result(cut):
    with pytest.raises(ContinuationError, match="pair up"):
        Continuation(CALLED).with_messages(CALLED[cut])


def call(id, arguments='{"n": 1}', name="f"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


PNG = File.from_bytes(b"\x89PNG\r\n\x1a\n")


def test_history_in_openai_s_shape():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
    history = [
        {"role": "system", "content": "A"},
        {"role": "developer", "content": [{"type": "text", "text": "B"}]},
        {"role": "User", "content": ["C", {"type": "input_text", "text": "D"}, image], "at": 1},
        {"role": "assistant", "content": None, "tool_calls": [call("a"), call("b", "", "g")]},
        {"role": "tool", "tool_call_id": "b", "content": {"x": 1}},
        {"role": "tool", "tool_call_id": "a", "content": ""},
        {"role": "assistant", "content": "", "tool_calls": None},
        {"role": "assistant", "content": None, "refusal": "No."},
    ]
    assert Continuation.from_history(history) == Continuation(
        [
            SystemMessage("A"),
            SystemMessage("B"),
            UserMessage(["C", "D", PNG]),
            AssistantMessage([ToolCall("f", {"n": 1}, "a"), ToolCall("g", {}, "b")]),
            ToolMessage([ToolResult("b", "g", '{"x":1}'), ToolResult("a", "f", [])]),
            AssistantMessage("No."),
        ]
    )


def test_history_in_anthropic_s_shape():
    source = {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}
    thought = {"type": "thinking", "thinking": "hm", "signature": "S"}
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True}
    result["content"] = [{"type": "image", "source": source}]
    history = [
        {"role": "assistant", "content": [thought, use]},
        {"role": "user", "content": [result, "So?"]},
    ]
    assert Continuation.from_history(history).messages == (
        AssistantMessage([ToolCall("f", {"n": 1}, "a")]),
        ToolMessage([ToolResult("a", "f", [PNG], is_error=True)]),
        UserMessage("So?"),
    )


@pytest.mark.parametrize(
    "part",
    [
        {"type": "input_image", "image_url": "data:image/png;base64,iVBORw0KGgo="},
        {"type": "input_file", "file_data": "iVBORw0KGgo="},
    ],
)
def test_a_tool_may_give_any_file_that_the_user_may(part):
    history = [
        {"role": "user", "content": [part]},
        {"role": "assistant", "tool_calls": [call("a")]},
        {"role": "tool", "tool_call_id": "a", "content": [part]},
    ]
    said, _, answered = Continuation.from_history(history).messages
    assert said.parts == answered.results[0].parts == (PNG,)


def test_a_file_s_name_tells_apart_formats_that_start_alike():
    part = {"type": "file", "file": {"file_data": "0M8R4KGxGuE=", "filename": "sales.xls"}}
    [said] = Continuation.from_history([{"role": "user", "content": [part]}]).messages
    [file] = said.parts
    assert (file.media_type, file.name) == ("application/vnd.ms-excel", "sales.xls")


def test_a_result_with_no_id_is_matched_when_only_one_call_fits():
    asked = {"role": "assistant", "function_call": {"name": "f", "arguments": {"n": 1}}}
    history = [asked, {"role": "function", "name": "f", "content": "ok"}]
    first, second = Continuation.from_history(history).messages
    assert first.tool_calls[0].id == second.results[0].call_id != ""


ASKED = {"role": "assistant", "tool_calls": [call("a"), call("b")]}


@pytest.mark.parametrize(
    ("history", "words"),
    [
        ("[]", "json.loads"),
        ({"messages": []}, "its list of messages"),
        (["Hi"], r"history\[0\].*got str"),
        ([{"role": "narrator", "content": "x"}], "'narrator'"),
        ([{"role": "user", "text": "x"}], "no \"content\".*'text'"),
        ([{"role": "user", "content": 3}], "int"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "'input_audio'"),
        ([{"role": "user", "content": [{"image_url": "data:image/png;base64,!"}]}], "base64"),
        ([{"role": "system", "content": [PNG]}], "cannot hold a file"),
        ([{"role": "tool", "tool_call_id": "z", "content": "x"}], "'z' answers no call"),
        ([ASKED], "'a' to 'f' has no result"),
        ([ASKED, {"role": "user", "content": "x"}], r"history\[1\].*has no result"),
        ([ASKED, {"role": "tool", "content": "x"}], "several calls"),
        ([{"role": "assistant", "tool_calls": [call("a"), call("a")]}], "same id"),
        ([{"role": "assistant", "tool_calls": [call("a", '{"n"')]}], "not a JSON object"),
    ],
)
def test_history_that_is_ambiguous_is_refused_by_name(history, words):
    with pytest.raises(ContinuationError, match=words):
        Continuation.from_history(history)


@pytest.mark.parametrize("arguments", ["", " ", "null", None])
def test_a_history_keeps_a_refusal_and_a_call_with_no_arguments(arguments):
    call = {"id": "1", "function": {"name": "now", "arguments": arguments}}
    called, _, refused = Continuation.from_history(
        [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "noon"},
            {"role": "assistant", "content": "", "refusal": "I will not."},
        ]
    ).messages
    assert (called.tool_calls[0].arguments, refused.text) == ({}, "I will not.")


def test_images_beside_the_content_are_not_dropped_silently():
    with pytest.raises(ContinuationError, match=r'history\[0\]: it has "images"'):
        Continuation.from_history([{"role": "user", "content": "See", "images": ["R0lGODlh"]}])
