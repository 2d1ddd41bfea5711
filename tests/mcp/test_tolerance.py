"""Servers that are old, sloppy or wordy."""

import base64
import copy
import json
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import types

from tests.mcp.helpers import PNG, use
from trio_agents import File
from trio_agents.mcp._content import from_result
from trio_agents.mcp._listing import usable_tools

OBJECT = {"type": "object"}


def taking(schema):
    return {"name": "odd", "inputSchema": schema}


def with_property(schema):
    return OBJECT | {"properties": {"a": schema}}


UNUSABLE = [
    None,
    "odd",
    {"inputSchema": OBJECT},
    {"name": 5, "inputSchema": OBJECT},
    {"name": "", "inputSchema": OBJECT},
    {"name": "half \ud83d", "inputSchema": OBJECT},
    taking({"type": "string"}),
    taking("object"),
    taking(OBJECT | {"required": "a"}),
    taking(with_property("string")),
    taking(with_property({"type": "str"})),
    taking(with_property({"$ref": "#/$defs/Gone"})),
    taking(reduce(lambda inner, _: with_property(inner), range(70), OBJECT)),
    taking(OBJECT) | {"execution": {"taskSupport": "required"}},
]
MENDED = [
    ({}, OBJECT),
    (taking(None), OBJECT),
    (taking({}), OBJECT),
    (taking({"properties": {"a": {}}}), with_property({})),
    (taking({"type": ["object", "null"]}), OBJECT),
    (taking(OBJECT | {"properties": [], "required": None}), OBJECT),
    (taking(with_property({"items": {"title": None}})), with_property({"items": {}})),
    (taking(OBJECT) | {"description": 5, "annotations": "x", "outputSchema": 1}, OBJECT),
    (taking(OBJECT) | {"description": "half \ud83d", "execution": []}, OBJECT),
]
SOUND = [
    with_property(True) | {"required": []},
    with_property({"default": None, "enum": [None], "examples": [{"$ref": "#/x"}]}),
    with_property({"minimum": 0, "exclusiveMinimum": True}),
    with_property({"$ref": "#/$defs/a~1b"}) | {"$defs": {"a/b": {"prefixItems": [{}]}}},
]


async def test_an_unusable_entry_is_left_out_with_a_warning(fake, caplog):
    async with fake.connect({"entries": UNUSABLE}) as tools:
        assert [tool.name for tool in tools] == ["act"]
        assert (await use(tools)).text == "act"
    assert [record.levelname for record in caplog.records] == ["WARNING"] * len(UNUSABLE)
    assert "the tool 'odd'" in caplog.text and "has the type 'string'" in caplog.text


async def test_an_entry_whose_meaning_is_plain_is_offered(fake, caplog):
    cases = MENDED + [(taking(schema), schema) for schema in SOUND]
    entries = [entry | {"name": f"t{n}"} for n, (entry, _) in enumerate(cases)]
    async with fake.connect({"entries": entries}) as [_, *tools]:
        assert [tool.parameters for tool in tools] == [schema for _, schema in cases]
    assert not caplog.records


KEYS = st.sampled_from(["type", "properties", "required", "items", "anyOf", "$ref", "$schema", "a"])
JSON = st.recursive(
    st.sampled_from([None, True, 0, "", "object", "#/a/0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(JSON)
def test_whatever_is_kept_passes_the_sdks_check(schema):
    kept = usable_tools([taking(copy.deepcopy(schema))], "s")
    types.methods.validate_server_result("tools/list", "2025-11-25", {"tools": kept})


@pytest.mark.parametrize("reaction", [{"do": "exit"}, {"do": "deaf"}])
async def test_a_server_that_must_be_greeted_first_is_started_once(fake, reaction):
    async with fake.connect({"if_not_greeted": reaction}) as tools:
        assert (await use(tools)).text == "act"
    assert (len(fake.got("initialize")), fake.got("server/discover")) == (1, [])


async def test_a_server_that_has_only_the_newest_protocol_connects_too(fake):
    async with fake.connect({"modern": True}) as tools:
        assert [tool.name for tool in tools] == ["act"]


WORDS = "A text that is longer than the note."
DATA = base64.b64encode(PNG).decode()
TEXT = {"type": "text", "text": WORDS}
IMAGE = {"type": "image", "data": DATA, "mimeType": "image/png"}


def seen(blocks, structured):
    result = {"content": blocks, "structuredContent": structured}
    return from_result(types.CallToolResult.model_validate(result))


@pytest.mark.parametrize(
    ("blocks", "structured"),
    [
        ([TEXT], {"content": WORDS}),
        ([TEXT], {"result": {"text": WORDS}}),
        ([TEXT, TEXT], {"output": f"{WORDS}\n{WORDS}"}),
        ([IMAGE], {"content": [IMAGE]}),
        ([IMAGE], IMAGE),
        ([TEXT, IMAGE], {"content": [TEXT, IMAGE]}),
    ],
)
def test_structured_content_that_only_repeats_is_dropped(blocks, structured):
    assert seen(blocks, structured) == seen(blocks, None)


def test_structured_content_keeps_only_what_it_adds():
    structured = {"body": WORDS, "shots": [DATA, f"data:image/png;base64,{DATA}"], "width": 3}
    words, picture, rest = seen([TEXT, IMAGE], structured)
    assert (words, picture) == (WORDS, File.from_bytes(PNG))
    assert json.loads(rest) == {"body": "[as above]", "shots": ["[as above]"] * 2, "width": 3}


def test_a_file_that_most_models_refuse_is_left_out_whatever_its_label():
    sound = base64.b64encode(b"RIFF\0\0\0\0WAVEfmt ").decode()
    assert "left out" in seen(
        [{"type": "resource", "resource": {"uri": "a:b", "blob": sound}}], None
    )
