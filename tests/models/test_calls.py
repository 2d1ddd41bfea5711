"""`check`, `count_tokens` and `embed`."""

import base64
import struct

import httpx2
import pytest

from tests.models.wire import CLASSES, answering, body_of, says
from tests.support.server import KEY
from trio_agents import CompositionError, File, ProviderError
from trio_agents.models import Anthropic, Gemini, OpenAI, OpenAIChat
from trio_agents.testing import override

OWN = "http://own.invalid/v1"
VERTEX = {"provider": "vertex", "base_url": f"{OWN}/projects/p/locations/l"}


def error(status, message, **fields):
    return status, {"error": {"message": message, **fields}}


def refused(request):
    raise httpx2.ConnectError("refused")


@pytest.mark.parametrize("cls", CLASSES)
async def test_a_check_that_can_look_the_model_up_costs_nothing(cls):
    async with answering(cls("m", api_key=KEY), {"id": "m"}) as (model, sent):
        assert await model.check() is None
    assert [(r.method, r.url.path.endswith("/models/m")) for r in sent] == [("GET", True)]


@pytest.mark.parametrize("cls", CLASSES)
async def test_a_check_asks_for_a_few_tokens_where_it_cannot(cls):
    answers = error(404, "Not Found"), says(cls, "Hel", limited=True)
    async with answering(cls("m", base_url=OWN), *answers) as (model, sent):
        await model.check()
    assert b":16" in sent[1].content


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        (refused, "The address"),
        (error(404, "Not Found"), "The address"),
        ([b"<html><title>Shop</title>"], "The address"),
        ((403, [b"<html><title>Forbidden</title>"]), "The address"),
        (error(401, f"Incorrect API key provided: {KEY}"), "The key"),
        (error(400, "API key not valid. Please pass a valid API key."), "The key"),
        (error(403, "Permission denied"), "The key"),
        (error(404, "The model `m` does not exist", code="model_not_found"), "The model 'm'"),
        (error(404, "model: m", type="not_found_error"), "The model 'm'"),
        (error(404, "models/m is not found for API version v1beta"), "The model 'm'"),
        (error(404, "Model is not found: models/m"), "The model 'm'"),
        (error(400, "m is not a valid model ID"), "The model 'm'"),
        (error(404, "No such thing", code="DeploymentNotFound"), "The model 'm'"),
        (error(503, "Busy"), "HTTP 503"),
    ],
)
async def test_a_check_names_what_is_wrong(answer, verdict):
    async with answering(OpenAIChat("m", base_url=OWN, api_key=KEY), answer) as (model, _):
        with pytest.raises(ProviderError) as caught:
            await model.check()
    assert str(caught.value).startswith(verdict) and KEY not in str(caught.value)


async def test_a_check_names_a_missing_key():
    async with answering(OpenAI("m"), {}) as (model, sent):
        with pytest.raises(ProviderError, match=r"^openai:m needs a key"):
            await model.check()
    assert not sent


@pytest.mark.parametrize(
    ("model", "path"),
    [
        (OpenAI("m", base_url=OWN), "/responses/input_tokens"),
        (OpenAIChat("m", base_url=OWN), "/chat/completions/input_tokens"),
        (Anthropic("m", base_url=OWN), "/messages/count_tokens"),
        (Gemini("m", base_url=OWN), "/v1beta/models/m:countTokens"),
        (Gemini("m", **VERTEX), "/google/models/m:countTokens"),
        (Anthropic("m", **VERTEX), "/anthropic/models/count-tokens:rawPredict"),
    ],
    ids=repr,
)
async def test_tokens_are_counted_by_the_provider(model, path, autojump_clock):
    answers = error(429, "Wait"), {"input_tokens": 7, "totalTokens": 7}, {}
    async with answering(model, *answers) as (model, sent):
        assert await model.count_tokens(["Why?", File.from_bytes(b"%PDF-1")]) == 7
        assert sent[1].url.path.endswith(path) and b"JVBERi0x" in sent[1].content
        with pytest.raises(ProviderError, match="no number"):
            await model.count_tokens("Why?")
        with pytest.raises(CompositionError, match="got dict"):
            await model.count_tokens({})


@pytest.mark.parametrize("model", [OpenAIChat("m", api_key=KEY), OpenAIChat("m", base_url=OWN)])
async def test_a_server_that_cannot_count_says_so(model):
    async with answering(model, error(404, "Not Found")) as (model, _):
        with pytest.raises(CompositionError, match="cannot count"):
            await model.count_tokens("Why?")


def embeddings(request):
    """Each text is a number, and its vector holds that."""
    match body := body_of(request):
        case {"input": texts}:
            vectors = [[float(text), 0.5] for text in texts]
            if body.get("encoding_format") == "base64":
                vectors = [base64.b64encode(struct.pack("<2f", *v)).decode() for v in vectors]
            return {"data": [{"index": at, "embedding": v} for at, v in enumerate(vectors)][::-1]}
        case {"requests": items}:
            return {"embeddings": [values(item["content"]["parts"][0]["text"]) for item in items]}
        case {"instances": items}:
            return {"predictions": [{"embeddings": values(item["content"])} for item in items]}
    return {"embedding": values(body["content"]["parts"][0]["text"])}


def values(text):
    return {"values": [float(text), 0.5]}


@pytest.mark.parametrize(
    ("model", "count", "width", "requests"),
    [
        (OpenAI("m", api_key=KEY), 2049, 1, 2),
        (OpenAI("m", api_key=KEY), 21, 30_000, 3),
        (OpenAIChat("m", base_url=OWN), 3, 1, 1),
        (Gemini("m", api_key=KEY), 201, 1, 3),
        (Gemini("text-embedding-005", **VERTEX), 251, 1, 2),
        (Gemini("gemini-embedding-2", **VERTEX), 3, 1, 3),
        (Gemini("m", api_key=KEY), 0, 1, 0),
    ],
    ids=repr,
)
async def test_embedding_splits_at_the_limits_and_keeps_the_order(model, count, width, requests):
    async with answering(model, embeddings) as (model, sent):
        vectors = await model.embed((f"{n:{width}}" for n in range(count)), dimensions=2)
    assert vectors == [[n, 0.5] for n in range(count)] and len(sent) == requests


@pytest.mark.parametrize(
    "entries",
    [
        [{"index": 0, "embedding": [1]}],
        [{"index": 0, "embedding": [1]}] * 2,
        [{"embedding": []}] * 2,
        [{"embedding": "AAA="}] * 2,
        [{"embedding": [[1]]}] * 2,
        [{"embedding": [10**400]}] * 2,
    ],
)
async def test_vectors_that_do_not_match_the_texts_are_an_error(entries):
    async with answering(OpenAI("m", api_key=KEY), {"data": entries}) as (model, _):
        with pytest.raises(ProviderError, match="one vector for each of 2"):
            await model.embed(["a", "b"])


async def test_a_mistake_in_embedding_is_named():
    async with answering(OpenAI("m", api_key=KEY), embeddings) as (model, sent):
        for texts, words in [("1", r"pass \[text\]"), (["1", ""], r"texts\[1\]"), ([1], "is int")]:
            with pytest.raises(CompositionError, match=words):
                await model.embed(texts)
        with override({}), pytest.raises(CompositionError, match="override"):
            await model.embed(["1"])
        assert not sent
        with pytest.raises(CompositionError, match="2 numbers, not 1"):
            await model.embed(["1"], dimensions=1)
    async with answering(Anthropic("m", api_key=KEY), {}) as (model, _):
        with pytest.raises(CompositionError, match="no embeddings"):
            await model.embed(["1"])
