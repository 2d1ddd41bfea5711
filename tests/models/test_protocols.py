"""What holds for all four protocols."""

import contextlib
import json
import random
import re

import attrs
import httpx2
import pytest

from tests.models.wire import (
    CLASSES,
    HELLO,
    SIGNATURE,
    Wire,
    after,
    decode,
    encode,
    mangle,
    says,
    until_text,
    works,
)
from tests.support.server import KEY, event
from trio_agents import (
    CompositionError,
    Continuation,
    ContinuationError,
    IncompleteResponse,
    ProviderError,
)
from trio_agents.messages import Text, Thinking
from trio_agents.models import CallDelta, Limits, ReasoningDelta, Request, TextDelta, ToolSpec

pytestmark = pytest.mark.parametrize("cls", CLASSES)

F = ToolSpec("f", "Does it.", {"type": "object", "properties": {"n": {"type": "integer"}}})


def raw(steps):
    return b"".join(f"data: {json.dumps(s, ensure_ascii=False)}\n\n".encode() for s in steps)


async def test_reasoning_text_and_parallel_calls_stream_and_add_up(cls):
    wire = Wire(works(cls))
    reply = await wire.respond(cls)
    assert (wire.text(ReasoningDelta), wire.text(TextDelta)) == ("hm", "Sí")
    thinking, text, *calls = reply.message.parts
    assert (type(thinking), thinking.text, type(text), text.text) == (Thinking, "hm", Text, "Sí")
    assert [(call.name, call.arguments) for call in calls] == [("f", {"n": 1}), ("f", {"n": 2})]
    for call in calls:
        pieces = [
            d.fragment for d in wire.deltas if isinstance(d, CallDelta) and d.call_id == call.id
        ]
        assert json.loads("".join(pieces)) == call.arguments
    assert reply.stop == "tool_calls"
    usage = reply.usage  # running totals are not added up
    assert (usage.input_tokens, usage.output_tokens, usage.cached_tokens) == (10, 5, 3)


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
async def test_chunk_boundaries_line_endings_and_comments_change_nothing(cls, ending):
    body = b"\xef\xbb\xbf" + raw(works(cls)).replace(b"\n\n", b"\nid: 1\n\n:\n\n: waiting\n\n")
    body = body.replace(b', "', b',\ndata: "').replace(b"\n", ending)
    reply = await decode(cls, *(bytes([byte]) for byte in body))
    assert reply.message.text == "Sí"
    assert [call.arguments for call in reply.message.tool_calls] == [{"n": 1}, {"n": 2}]


async def ask(model):
    async def ignore(delta):
        pass

    return await model.respond(Request(model, "", Continuation(HELLO)), ignore)


@pytest.mark.slow
async def test_a_stream_cut_at_any_byte_is_an_error(cls):
    body = raw(works(cls)).rstrip()
    cuts = (httpx2.Response(200, content=body[:end]) for end in range(len(body) + 1))
    async with httpx2.AsyncClient(transport=httpx2.MockTransport(lambda _: next(cuts))) as client:
        model = cls("m", api_key=KEY, http_client=client)
        for _ in body:
            with pytest.raises(IncompleteResponse) as caught:
                await ask(model)
            assert caught.value.retryable
        assert (await ask(model)).stop == "tool_calls"


async def test_the_token_limit_is_reported(cls):
    reply = await decode(cls, *says(cls, "The total is", limited=True))
    assert (reply.stop, reply.message.text) == ("length", "The total is")


async def test_an_error_inside_a_200_is_sorted_by_its_body(cls):
    failure = {"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}
    wire = Wire([*until_text(cls, "So"), b"event: error\n", failure])
    with pytest.raises(ProviderError, match="busy") as caught:
        await wire.respond(cls)
    assert (caught.value.status, caught.value.retryable, wire.text(TextDelta)) == (529, True, "So")


async def test_unknown_events_are_skipped(cls):
    assert (await decode(cls, {"type": "made_up"}, *says(cls, "ok"))).message.text == "ok"


async def test_a_character_cut_in_two_is_mended(cls):
    first, second = until_text(cls, "a\ud83d"), until_text(cls, "\ude00b")
    wire = Wire([*first, second[-1], *says(cls, "a😀b")[len(first) :]])
    assert (await wire.respond(cls)).message.text == wire.text(TextDelta) == "a😀b"


async def test_signed_state_goes_back_only_to_the_model_that_made_it(cls):
    model = cls("one", base_url="http://x.invalid/v1")
    conversation = after(await decode(model, *works(cls)), model)
    assert SIGNATURE in json.dumps(await encode(model, conversation))
    sibling = json.dumps(await encode(attrs.evolve(model, name="two"), conversation))
    assert SIGNATURE not in sibling and "hm" not in sibling and "\\u00ed" in sibling
    wire = Wire([])
    with pytest.raises(ContinuationError, match=r"x\.invalid.*y\.invalid.*portable"):
        await wire.respond(cls("one", base_url="http://y.invalid/v1"), conversation)
    assert wire.sent is None


async def test_an_edit_to_the_text_is_what_goes_back(cls):
    reply = await decode(cls, *works(cls))
    parts = [
        attrs.evolve(p, text="EDIT") if isinstance(p, Text) else p for p in reply.message.parts
    ]
    edited = attrs.evolve(reply, message=attrs.evolve(reply.message, parts=parts))
    sent = json.dumps(await encode(cls, after(edited)), ensure_ascii=False)
    assert "EDIT" in sent and "Sí" not in sent and SIGNATURE in sent


async def test_any_tool_name_is_mapped_out_and_back(cls):
    tools = [attrs.evolve(F, name=n) for n in ("notes.add", "notes_add", "n" * 90, "1st", "знать")]

    async def names(tools):
        return re.findall(r'"name": "(.*?)"', json.dumps((await encode(cls, tools=tools))["tools"]))

    sent = await names(tools)
    assert len(set(sent)) == 5 and sent[1] == "notes_add"
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in sent)
    assert await names(tools[:1]) == sent[:1]
    for tool, name in zip(tools, sent, strict=True):
        reply = await decode(cls, *works(cls, name), tools=tuple(tools))
        assert {call.name for call in reply.message.tool_calls} == {tool.name}
        assert name in json.dumps(await encode(cls, after(reply)))
        assert (
            json.dumps(await encode(cls, tools=tools, tool_choice=tool.name)).count(f'"{name}"')
            == 2
        )


async def test_forcing_a_tool_that_is_not_there_is_refused(cls):
    with pytest.raises(CompositionError, match=r"'g'.*\['f'\]"):
        await encode(cls, tools=[F], tool_choice="g")


async def test_extra_adds_to_the_body_and_to_the_tools(cls):
    body = await encode(cls, tools=[F], extra={"seed": 1, "tools": [{"type": "web_search"}]})
    assert (body["seed"], len(body["tools"]), body["tools"][1]) == (1, 2, {"type": "web_search"})
    with pytest.raises(CompositionError, match="extra"):
        await encode(cls, extra={"seed": object()})


@pytest.mark.parametrize(
    ("limit", "steps"),
    [
        ({"event_bytes": 500}, [{"text": "x" * 500}]),
        ({"event_bytes": 500}, [b"data: ", *[b"x" * 100] * 6]),
        ({"event_bytes": 500}, [b"data: x\n"] * 300),
        ({"response_bytes": 2000}, [b": waiting\n\n"] * 200),
        ({"json_depth": 20}, ["[" * 21 + "]" * 21]),
        ({"json_depth": 20}, ["[" * 100_000]),
    ],
)
async def test_going_past_a_limit_names_it(cls, limit, steps):
    model = cls("m", api_key=KEY, limits=Limits(**limit))
    with pytest.raises(ProviderError, match=rf"Limits\({next(iter(limit))}=\)") as caught:
        await decode(model, *steps, *says(cls, "ok"))
    assert not caught.value.retryable


@pytest.mark.slow
async def test_a_mangled_stream_gives_our_error_or_a_reply_that_can_be_sent_back(cls):
    rng, model, replies = random.Random(0), cls("m", api_key=KEY), 0
    for _ in range(150):
        body = bytearray(b"".join(event(json.dumps(s)) for s in mangle(works(cls), rng)))
        if rng.random() < 0.2:
            body[rng.randrange(len(body))] = rng.randrange(256)
        with contextlib.suppress(ProviderError):
            await encode(model, after(await decode(model, bytes(body))))
            replies += 1
    assert 30 < replies < 150
