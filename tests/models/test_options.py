"""Model strings, endpoints, keys, and the sorting of HTTP errors."""

import datetime
import email.utils
import json
import re

import attrs
import pytest

from tests.models.wire import CLASSES, Wire, says
from tests.support.server import KEY, error, serve
from trio_agents import Agent, CompositionError, ContextOverflow, ProviderError, Refusal
from trio_agents.models import Anthropic, Gemini, Limits, OpenAI, OpenAIChat
from trio_agents.models._shared.vendors import resolve
from trio_agents.testing import override

GEMINI = "generativelanguage.googleapis.com/v1beta/models/m%3A1:streamGenerateContent?alt=sse"


async def sent(model):
    wire = Wire(says(type(model), "ok"))
    await wire.respond(model)
    return wire.sent


@pytest.fixture
def keys(monkeypatch):
    for vendor in ["OPENAI", "ANTHROPIC", "GEMINI", "OPENROUTER", "DEEPSEEK", "GROQ", "MISTRAL"]:
        monkeypatch.setenv(f"{vendor}_API_KEY", f" key-of-{vendor.lower()}\n")


def keys_in(request):
    return [value.split("key-of-")[1] for value in request.headers.values() if "key-of-" in value]


@pytest.mark.parametrize(
    ("prefix", "url"),
    [
        ("openai", "https://api.openai.com/v1/responses"),
        ("openai-chat", "https://api.openai.com/v1/chat/completions"),
        ("anthropic", "https://api.anthropic.com/v1/messages"),
        ("gemini", f"https://{GEMINI}"),
        ("ollama", "http://localhost:11434/v1/chat/completions"),
        ("openrouter", "https://openrouter.ai/api/v1/chat/completions"),
        ("deepseek", "https://api.deepseek.com/chat/completions"),
        ("groq", "https://api.groq.com/openai/v1/chat/completions"),
        ("mistral", "https://api.mistral.ai/v1/chat/completions"),
    ],
)
async def test_a_model_string_goes_to_its_own_host_with_its_own_key(keys, prefix, url):
    model = resolve(f"{prefix}:m:1")
    request = await sent(model)
    assert (model.provider, model.name, str(request.url)) == (prefix, "m:1", url)
    assert keys_in(request) == ([] if prefix == "ollama" else [prefix.removesuffix("-chat")])


@pytest.mark.parametrize("bad", ["gpt-5", "claude:x", "openai:", "", None, 3, OpenAI])
def test_what_is_not_a_model_is_refused_with_the_prefixes(bad):
    with pytest.raises(CompositionError, match="openai, openai-chat, anthropic"):
        resolve(bad)


@pytest.mark.parametrize(
    ("cls", "options", "key"),
    [
        (Anthropic, {"base_url": "https://api.deepseek.com/anthropic"}, ["deepseek"]),
        (OpenAIChat, {"base_url": "https://api.groq.com/openai/v1", "provider": "x"}, ["groq"]),
        (OpenAIChat, {"base_url": "http://localhost:11434/v1"}, []),
        (OpenAIChat, {"base_url": "https://gateway.invalid"}, []),
        (OpenAI, {"base_url": "http://api.openai.com/v1"}, []),
        (OpenAI, {"base_url": "https://api.openai.com.x.invalid/v1", "provider": "openai"}, []),
        (OpenAIChat, {"base_url": "https://gateway.invalid", "provider": "groq"}, []),
        (OpenAIChat, {"base_url": "https://other.invalid", "provider": "other"}, []),
        (OpenAIChat, {"base_url": "https://other.invalid", "api_key": ""}, []),
    ],
)
async def test_which_key_a_base_url_gets(keys, cls, options, key):
    assert keys_in(await sent(cls("m", **options))) == key


@pytest.mark.parametrize("cls", CLASSES)
async def test_a_missing_key_is_named_unless_the_server_is_one_s_own(cls):
    variable = f"{cls.__name__.removesuffix('Chat').upper()}_API_KEY"
    wire = Wire([])
    with pytest.raises(ProviderError, match=variable) as caught:
        await wire.respond(cls("m"))
    assert wire.sent is None and not caught.value.retryable
    own = cls("m", base_url="http://localhost:1")
    assert not {"authorization", "x-api-key", "x-goog-api-key"} & set((await sent(own)).headers)
    with pytest.raises(ProviderError, match=r"No key was sent. Pass api_key="):
        await Wire([b"{}"], 401).respond(own)


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("status", [401, 403])
async def test_no_call_to_a_server_of_one_s_own_has_a_key_from_the_environment(keys, cls, status):
    async with serve(error(status), repeat=True) as server:
        model = server.model(cls, api_key=None)
        calls = [
            model.check,
            lambda: model.count_tokens("Hi"),
            lambda: Agent("a", model=model)("Hi"),
        ]
        for call in calls + [lambda: model.embed(["Hi"])] * (cls is not Anthropic):
            with pytest.raises(ProviderError, match="Pass api_key="):
                await call()
    assert not any(map(keys_in, server.requests))


async def test_an_address_from_the_environment_gets_its_key(keys, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://gateway.invalid/ours/")
    assert keys_in(await sent(OpenAI("m"))) == ["openai"]
    assert keys_in(await sent(OpenAI("m", base_url="http://gateway.invalid/ours"))) == ["openai"]
    assert keys_in(await sent(OpenAI("m", base_url="http://gateway.invalid/theirs"))) == []


async def test_a_key_that_cannot_be_a_header_is_refused_unseen():
    with pytest.raises(ProviderError, match="line break") as caught:
        await sent(OpenAI("m", api_key="secret\nsecret"))
    assert "secret" not in str(caught.value)


async def test_the_stamp_and_the_url_follow_the_base_url(monkeypatch):
    model = OpenAIChat("m", base_url="https://me:secret@x.invalid:8/v1/?key=secret")
    assert model.provider == "openai-chat@x.invalid:8/v1" and "secret" not in repr(model)
    assert (await sent(model)).url.raw_path == b"/v1/chat/completions?key=secret"
    assert attrs.evolve(model, base_url="https://api.openai.com:443/v1/").provider == "openai-chat"
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://x.invalid/a/")
    assert resolve("anthropic:m").provider == "anthropic@x.invalid/a"


@pytest.mark.parametrize(
    "options",
    [
        {"base_url": "localhost:8000/v1"},
        {"base_url": "http://"},
        {"base_url": "http://x:99999"},
        {"base_url": "http://x:-1"},
        {"base_url": 3},
        {"retries": -1},
        {"api_key": b"k"},
        {"http_client": object()},
        {"limits": None},
        {"headers": {"x-a": "b\r\nx-c: d"}},
        {"headers": {"x a": "b"}},
        {"provider": "anthropic"},
    ],
)
def test_a_bad_option_is_named_at_construction(options):
    with pytest.raises(CompositionError, match=next(iter(options)).removesuffix("s")):
        Gemini("m", **options)


def test_a_bad_limit_is_named():
    with pytest.raises(CompositionError, match="read_timeout"):
        Limits(read_timeout=None)


async def test_a_real_model_does_not_start_under_an_override():
    wire = Wire([])
    with override({}), pytest.raises(CompositionError, match="override"):
        await wire.respond(OpenAI)
    assert wire.sent is None


async def failure(status, body, **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    wire = Wire([body], status, {name.replace("_", "-"): value for name, value in headers.items()})
    with pytest.raises(ProviderError) as caught:
        await wire.respond(OpenAIChat)
    return caught.value


@pytest.mark.parametrize(
    ("status", "error", "kind", "retryable"),
    [
        (400, {"message": "x", "code": "context_length_exceeded"}, ContextOverflow, False),
        (400, {"message": "prompt is too long: 9 tokens > 8 maximum"}, ContextOverflow, False),
        (400, {"message": "The input token count (9) exceeds the maximum"}, ContextOverflow, False),
        (
            500,
            {"message": "the request exceeds the available context size"},
            ContextOverflow,
            False,
        ),
        (400, {"message": "x", "code": "content_filter"}, Refusal, False),
        (400, "just a string", ProviderError, False),
        (403, {"message": "x"}, ProviderError, False),
        (408, {"message": "x"}, ProviderError, True),
        (429, {"message": "x"}, ProviderError, True),
        (429, {"message": "x", "code": "insufficient_quota"}, ProviderError, False),
        (529, {"message": "x"}, ProviderError, True),
    ],
)
async def test_http_errors_are_sorted(status, error, kind, retryable):
    raised = await failure(status, {"error": error})
    assert (type(raised), raised.status, raised.retryable) == (kind, status, retryable)


async def test_the_wait_is_read_in_each_of_its_forms():
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    info = [{"error": {"message": "x", "details": [{"retryDelay": "7.5s"}]}}]
    assert (await failure(429, {}, retry_after="2")).retry_after == 2
    assert (await failure(429, {}, retry_after="2", retry_after_ms="1500")).retry_after == 1.5
    assert (
        3000
        < (await failure(429, {}, retry_after=email.utils.format_datetime(soon))).retry_after
        <= 3600
    )
    assert (await failure(429, info)).retry_after == 7.5
    for nonsense in "soon", "nan", "-1":
        assert (await failure(429, {}, retry_after=nonsense)).retry_after is None


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (
            502,
            b"<html><title>Bad Gateway</title>" + b"x" * 10**6,
            "502: an HTML page titled 'Bad G",
        ),
        (200, b"<!DOCTYPE html>\n<p>Sign in", "got an HTML page. Check base_url"),
        (200, {"choices": []}, "Expected an event stream"),
        (200, {"error": {"message": "no such model"}}, "no such model"),
        (301, b"", "HTTP 301.*Check base_url"),
        (404, {"detail": "Not Found"}, "Not Found. Check the model's name and base_url"),
        (401, {"error": {"message": f"Bad key {KEY}"}}, r"Bad key \[hidden\]"),
    ],
    ids=range(7),
)
async def test_a_response_that_is_no_stream_is_explained_briefly(status, body, words):
    error = await failure(status, body)
    assert re.search(words, str(error)) and len(str(error)) < 300
