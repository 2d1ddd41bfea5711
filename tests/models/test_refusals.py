"""Ordinary requests that real servers turn down, against loopback servers that do the same."""

import json

import attrs
import httpx2
import pytest

from tests.models import wire
from tests.models.wire import CLASSES, Wire, block, encode, item, says
from tests.support.server import Response, chat_delta, error, serve
from trio_agents import (
    Agent,
    AgentError,
    CompositionError,
    ContextOverflow,
    Continuation,
    File,
    ProviderError,
    Settings,
)
from trio_agents.messages import UserMessage
from trio_agents.models import (
    Anthropic,
    Gemini,
    OpenAI,
    OpenAIChat,
    ReasoningDelta,
    Request,
    TextDelta,
    ToolSpec,
)
from trio_agents.models._openai.services import OpenAIAccount
from trio_agents.models._shared.attachments import upload_of
from trio_agents.models._shared.vendors import resolve

CITY = '{"name": "Paris"}'
F = ToolSpec("f", "", {"type": "object"})
CODE = Settings(hosted=["code_execution"])
PDF = File.from_bytes(b"%PDF-1.4", name="a.pdf")
POLICY = (
    "Organization Policy constraint constraints/vertexai.allowedPartnerModelFeatures violated: "
    "disallowed feature structured_outputs"
)
REASONS = [
    (Anthropic, POLICY),
    (Anthropic, "output_config.format: Extra inputs are not permitted"),
    (Anthropic, "The compiled grammar is too large"),
    (OpenAI, "Invalid parameter: 'text.format' of type 'json_schema' is not supported"),
    (OpenAIChat, "This response_format type is unavailable now"),
    (Gemini, "The specified schema produces a constraint that has too many states"),
]


@attrs.frozen
class City:
    name: str


def f(n: int) -> str:
    return "done"


async def ask(model, messages=wire.HELLO, **fields):
    async def ignore(delta):
        pass

    return await model.respond(Request(model, "", Continuation(messages), **fields), ignore)


def has_schema(request):
    return b"json_schema" in request.body or b"responseJsonSchema" in request.body


def without_schemas(cls, reason, answer=CITY):
    return lambda request: error(400, reason) if has_schema(request) else says(cls, answer)


@pytest.mark.parametrize(("cls", "reason"), REASONS)
async def test_a_refused_schema_is_told_in_words_from_then_on(cls, reason):
    async with serve(without_schemas(cls, reason), repeat=True) as server:
        agent = Agent("a", model=server.model(cls), output=City)
        results = [await agent.run("Where?") for _ in range(2)]
    assert [(each.output, each.usage.requests) for each in results] == [(City("Paris"), 1)] * 2
    assert list(map(has_schema, server.requests)) == [True, False, False]
    assert b"in this schema" in server.requests[1].body


async def test_an_answer_to_a_schema_in_words_is_still_checked():
    async with serve(without_schemas(Anthropic, POLICY, '{"name": 3}'), repeat=True) as server:
        with pytest.raises(AgentError, match="name"):
            await Agent("a", model=server.model(Anthropic), output=City)("Where?")


async def test_a_refusal_holds_only_for_its_own_schema():
    replies = error(400, "Schema is too complex"), says(OpenAI, CITY), says(OpenAI, "1")
    async with serve(*replies) as server:
        model = server.model(OpenAI)
        await Agent("a", model=model, output=City)("Where?")
        await Agent("a", model=model, output=int)("How many?")
    assert has_schema(server.requests[2])


@pytest.mark.parametrize(
    ("reply", "sent"),
    [
        (error(400, "Bad schema"), [True, False] * 2),
        (error(400, "Bad temperature"), [True] * 2),
        (error(400, "Invalid schema for function 'f'"), [True] * 2),
        (error(500, "Bad schema"), [True] * 2),
        ([chat_delta(content="{"), {"error": {"code": 400, "message": "Bad schema"}}], [True] * 2),
    ],
)
async def test_other_failures_do_not_cost_the_schema(reply, sent):
    async with serve(reply, repeat=True) as server:
        agent = Agent("a", model=server.model(), output=City)
        for _ in range(2):
            with pytest.raises(ProviderError):
                await agent("Where?")
    assert list(map(has_schema, server.requests)) == sent


async def test_claude_at_bedrock_is_never_sent_a_schema():
    async with serve(without_schemas(Anthropic, REASONS[1][1])) as server:
        await Agent("a", model=server.model(Anthropic, provider="bedrock"), output=City)("Where?")
    assert not has_schema(server.requests[0])


@pytest.mark.parametrize(
    ("field", "limit"), [({"type": ["string", "null"]}, 16), ({"type": "string"}, 24)]
)
async def test_a_record_too_wide_for_anthropic_is_told_in_words(field, limit):
    def answer(request):
        if has_schema(request) and b"a%d" % limit in request.body:
            return error(400, "Schemas contains too many parameters")
        return says(Anthropic, "{}")

    async with serve(answer, repeat=True) as server:
        for width in limit, limit + 1:
            output = {"type": "object", "properties": {f"a{n}": field for n in range(width)}}
            await ask(server.model(Anthropic), output=output)
    shapes = [("output_config" in each.json, "system" in each.json) for each in server.requests]
    assert shapes == [(True, False), (False, True)]


async def test_commentary_is_no_part_of_the_answer_and_goes_back_as_it_came():
    remark = wire.message("Let me see.") | {"id": "msg_0", "phase": "commentary"}
    answer = wire.message(CITY) | {"phase": "final_answer"}
    steps = [
        *item(0, remark, ("output_text", "Let me see.")),
        *item(1, answer, ("output_text", CITY)),
    ]
    for stream in Wire(wire.responses(*steps)), Wire(wire.responses(output=[remark, answer])):
        reply = await stream.respond(OpenAI)
        assert reply.message.text == stream.text(TextDelta) == CITY
        assert stream.text(ReasoningDelta) == "Let me see."
        assert (await encode(OpenAI, wire.after(reply)))["input"][1:3] == [remark, answer]


async def test_a_typed_answer_after_commentary_is_taken_at_once():
    remark = wire.message("Let me see.") | {"id": "msg_0", "phase": "commentary"}
    answer = wire.message(CITY) | {"phase": "final_answer"}
    steps = (
        *item(0, remark, ("output_text", "Let me see.")),
        *item(1, answer, ("output_text", CITY)),
    )
    async with serve(wire.responses(*steps)) as server:
        assert await Agent("a", model=server.model(OpenAI), output=City)("Where?") == City("Paris")


@pytest.mark.parametrize("calls", [[], [wire.function_call(1)]])
async def test_commentary_with_no_answer_is_the_text(calls):
    stream = Wire(wire.responses(output=[wire.message("So.") | {"phase": "commentary"}, *calls]))
    assert (await stream.respond(OpenAI)).message.text == stream.text(TextDelta) == "So."


SEARCHES = {
    OpenAI: wire.responses(
        output=[
            wire.message("I will look.") | {"id": "msg_0"},
            {"type": "web_search_call", "id": "ws"},
            wire.message(CITY),
        ]
    ),
    Anthropic: wire.anthropic(
        *block(0, {"type": "text", "text": "I will look."}),
        *block(1, {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}),
        *block(2, {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}),
        *block(3, {"type": "text", "text": CITY}),
    ),
    Gemini: [
        wire.gemini(
            {"text": "I will look."}, {"codeExecutionResult": {}}, {"text": CITY}, finish="STOP"
        )
    ],
}


@pytest.mark.parametrize("cls", SEARCHES)
async def test_words_before_a_hosted_tool_do_not_spoil_a_typed_answer(cls):
    async with serve(SEARCHES[cls], SEARCHES[cls]) as server:
        agent = Agent("a", model=server.model(cls), output=City)
        result = await agent.run("Where?")
        await agent.run("Sure?", continuation=result.continuation)
    assert result.output == City("Paris") and b"I will look." in server.requests[1].body


def no_thinking_with_tools(request):
    if "tools" in request.json and request.json.get("reasoning_effort") != "none":
        return error(
            400, "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
        )
    return says(OpenAIChat, "ok")


@pytest.mark.parametrize(("provider", "requests"), [("openai-chat", 2), (None, 3)])
async def test_tools_over_chat_completions_turn_a_gpt_s_thinking_off(provider, requests):
    async with serve(no_thinking_with_tools, repeat=True) as server:
        agent = Agent("a", model=server.model(name="gpt-5.6", provider=provider), tools=[f])
        assert [await agent("Hi"), await agent("Hi")] == ["ok", "ok"]
    assert len(server.requests) == requests


@pytest.mark.parametrize(
    ("name", "effort", "provider", "requests"),
    [
        ("gpt-6.2-sol", None, "openai-chat", 0),
        ("gpt-5.6", "low", "openai-chat", 0),
        ("gpt-5.4", "low", "azure", 0),
        ("deployment", "low", "azure", 1),
    ],
)
async def test_thinking_beside_tools_is_sent_to_the_other_class(name, effort, provider, requests):
    async with serve(no_thinking_with_tools, repeat=True) as server:
        model = server.model(name=name, provider=provider)
        with pytest.raises((CompositionError, ProviderError), match="OpenAI class"):
            await Agent("a", model=model, tools=[f], settings=Settings(effort=effort))("Hi")
    assert len(server.requests) == requests


def stored(result):
    return Continuation.from_jsonable(json.loads(json.dumps(result.continuation.to_jsonable())))


def runs_code(expires="2999-01-01T00:00:00Z"):
    """A reply that waits for a tool of the agent's, with its code still to run."""
    call = {"type": "server_tool_use", "id": "s", "name": "bash_code_execution", "input": {}}
    container = {"id": "box", "expires_at": expires}
    return wire.anthropic(
        *block(0, call), *wire.tool_use(1, 1), stop="tool_use", container=container
    )


async def test_claude_s_code_goes_on_in_its_container():
    def answer(request):
        if request.json.get("container") != "box":
            return error(400, "container_id is required when there are pending tool uses")
        return says(Anthropic, "ok")

    async with serve(runs_code(), answer, answer, says(Anthropic, "ok")) as server:
        model = server.model(Anthropic)
        agent = Agent("a", model=model, tools=[f], settings=CODE)
        result = await agent.run("Work it out")
        await agent.run("Again", continuation=stored(result))
        await Agent("a", model=model).run("With no code", continuation=stored(result))
    assert len(server.requests) == 4 and b"box" not in server.requests[3].body


@pytest.mark.parametrize("refusal", [error(404, "Container not found"), error(500, "Internal")])
async def test_claude_goes_on_without_a_container_that_is_gone(refusal):
    def answer(request):
        is_stale = b"box" in request.body or b"server_tool_use" in request.body
        return refusal if is_stale else says(Anthropic, "ok")

    async with serve(runs_code("2020-01-01T00:00:00Z"), answer, repeat=True) as server:
        agent = Agent("a", model=server.model(Anthropic), tools=[f], settings=CODE)
        assert await agent("Work it out") == "ok"


@pytest.mark.parametrize("cls", [OpenAI, Anthropic])
async def test_a_schema_s_refusal_that_says_container_is_about_the_schema(cls):
    call = {"type": "code_interpreter_call", "id": "ci", "container_id": "box"}
    ran = wire.responses(output=[call, wire.message("Ran")])
    if cls is Anthropic:
        ran = wire.anthropic(*block(0, {"type": "text", "text": "Ran"}), container={"id": "box"})
    refuse = without_schemas(cls, "Invalid schema: in context=('properties', 'container')")
    async with serve(ran, refuse, repeat=True) as server:
        model = server.model(
            cls, "gpt-5.6" if cls is OpenAI else "claude-sonnet-5-6", provider=cls.__name__.lower()
        )
        result = await Agent("a", model=model, settings=CODE).run("Work")
        typed = Agent("a", model=model, settings=CODE, output=City)
        assert (await typed.run("Where?", continuation=stored(result))).output == City("Paris")
    assert len(server.requests) == 3 and b"box" in server.requests[2].body


async def test_a_file_that_only_claude_s_code_could_open_must_be_uploaded():
    sheet = File.from_bytes(b"PK\3\4", name="a.xlsx")
    with pytest.raises(CompositionError, match=r"a\.xlsx.*open_sources"):
        await encode(Anthropic, [UserMessage([sheet])], hosted=["code_execution"])


async def test_an_outage_does_not_cost_a_container_that_lives():
    async with serve(runs_code(), error(500), says(Anthropic, "ok")) as server:
        with pytest.raises(ProviderError, match="500"):
            await Agent("a", model=server.model(Anthropic), tools=[f], settings=CODE)("Work")


async def test_claude_s_code_can_open_the_uploads():
    files = [File.from_bytes(b"a,b", name="a.csv"), File.from_bytes(b"PK\3\4", name="a.xlsx"), PDF]
    sources = UserMessage([upload_of(file, f"file-{n}") for n, file in enumerate(files)])
    body = await encode(Anthropic, [sources, UserMessage("Sum it")], hosted=["code_execution"])
    blocks = body["messages"][0]["content"]
    ids = [each["file_id"] for each in blocks if each["type"] == "container_upload"]
    assert ids == ["file-0", "file-1", "file-2"] and blocks[2]["type"] == "document"


async def test_openai_s_code_is_sent_back_only_while_its_container_lives():
    def ran_in(container):
        call = {"type": "code_interpreter_call", "id": "ci", "container_id": container}
        return wire.responses(output=[wire.REASONING, call, wire.message(f"Ran {container[-1]}")])

    expired = error(400, "Container is expired.")
    async with serve(ran_in("cntr_1"), expired, ran_in("cntr_2"), says(OpenAI, "ok")) as server:
        continuation = None
        for _ in range(3):
            agent = Agent("a", model=server.model(OpenAI), settings=CODE)
            continuation = stored(await agent.run("Work", continuation=continuation))
    _, first, again, last = (request.body for request in server.requests)
    assert b"cntr_1" in first and b"cntr_1" not in again + last and b"cntr_2" in last
    assert b"Ran 1" in again and b"rs_1" not in again


@pytest.mark.parametrize(
    ("cls", "name", "provider", "sizes"),
    [
        (OpenAI, "m", "openai", [60]),
        (OpenAIChat, "m", "openai-chat", [30, 30]),
        (Gemini, "gemini-4-hydrogen", "gemini", [60]),
    ],
)
async def test_documents_that_the_model_cannot_read_are_not_sent(cls, name, provider, sizes):
    files = [attrs.evolve(upload_of(PDF, "file-1"), size=size * 10**6) for size in sizes]
    async with serve(says(cls, "ok"), error(400, "The files are over 50 MB")) as server:
        model = server.model(cls, name, provider=provider)
        await ask(model, [UserMessage([attrs.evolve(files[0], size=50 * 10**6)])])
        with pytest.raises(CompositionError, match="reads at most 52,428,800 bytes"):
            await ask(model, [UserMessage(files)])
    assert len(server.requests) == 1
    assert OpenAIAccount.UPLOAD_BYTES < 60 * 10**6


class ToLoopback(httpx2.AsyncHTTPTransport):
    """Takes every request to the test's server, with the ``Host`` that it was meant for."""

    def __init__(self, server):
        super().__init__(verify=False)
        self._port = httpx2.URL(server.url).port

    async def handle_async_request(self, request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=self._port)
        return await super().handle_async_request(request)


PLACE = "projects/claude-trial/locations/europe-west4"
VERTEX = f"europe-west4-aiplatform.googleapis.com/v1/{PLACE}"
MANTLE = "bedrock-mantle.us-west-2.api.aws"


@pytest.mark.parametrize(
    ("string", "cls", "address"),
    [
        ("vertex:claude", Anthropic, f"{VERTEX}/publishers/anthropic/models/claude:"),
        (f"vertex:{PLACE}/endpoints/123", Gemini, f"{VERTEX}/endpoints/123:"),
        ("bedrock:xai.grok-4.3", OpenAI, f"{MANTLE}/openai/v1/responses"),
        ("bedrock:xai.grok-4-thinking", OpenAI, f"{MANTLE}/openai/v1/responses"),
        ("bedrock:google.gemma-4-31b", OpenAI, f"{MANTLE}/openai/v1/responses"),
        ("bedrock:google.gemma-3-4b-it", OpenAI, f"{MANTLE}/v1/responses"),
        ("openai:m", OpenAI, "api.openai.com/v1/responses"),
    ],
)
async def test_a_model_is_asked_at_the_one_address_that_has_it(monkeypatch, string, cls, address):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "other")
    monkeypatch.setenv("ANTHROPIC_VERTEX_PROJECT_ID", "claude-trial")
    monkeypatch.setenv("CLOUD_ML_REGION", "europe-west4")
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj_1")

    def answer(request):
        headers = request.headers
        if not (headers["host"] + request.target).startswith(address):
            return error(404, "No such model here")
        account = headers.get("openai-organization"), headers.get("openai-project")
        if (account == ("org-1", "proj_1")) != string.startswith("openai"):
            return error(401, "The wrong organization")
        return says(cls, "ok")

    async with serve(answer) as server, httpx2.AsyncClient(transport=ToLoopback(server)) as client:
        model = attrs.evolve(resolve(string), api_key="key", http_client=client)
        # A recent Claude takes no temperature, and a tuned Gemini is none, whatever its project.
        settings = Settings(temperature=0.5 if cls is Gemini else None)
        assert await Agent("a", model=model, settings=settings)("Hi") == "ok"


async def test_ollama_does_not_embed_just_the_start_of_a_text():
    def answer(request):
        if request.target != "/api/embed":
            return Response({"data": [{"embedding": [1]}]})
        if request.json.get("truncate") is False and len(request.json["input"][0]) > 5:
            return Response({"error": "the input length exceeds the context length"}, 400)
        return Response({"embeddings": [[1, 2]]})

    async with serve(answer, repeat=True) as server:
        model = server.model(provider="ollama")
        assert await model.embed(["Short"], dimensions=2) == [[1, 2]]
        with pytest.raises(ContextOverflow):
            await model.embed(["Much longer"])


@pytest.mark.parametrize("cls", CLASSES)
async def test_an_answer_is_not_searched_for_tags_once_its_server_has_parted_the_reasoning(cls):
    steps = json.loads(json.dumps(wire.works(cls)).replace("S\\u00ed", "Write </think> so"))
    reply = await wire.decode(cls("kimi-k2-thinking", api_key=""), *steps)
    assert reply.message.text == "Write </think> so"


@pytest.mark.parametrize("tools", [(), (F,)])
async def test_anthropic_counts_without_what_it_refuses_to_count(tools):
    def count(request):
        if b"web_search" in request.body or ("tool_choice" in request.json and not tools):
            return error(400, "Server tools are not supported in the count_tokens endpoint")
        if has_schema(request):
            return error(400, POLICY)
        return Response({"input_tokens": 7 + len(request.json.get("tools", ()))})

    async with serve(count, repeat=True) as server:
        model = server.model(Anthropic, "claude-sonnet-5-6")
        settings = Settings(hosted=["web_search"], tool_choice="auto")
        output = {"type": "object", "properties": {"a": {"type": "string"}}}
        request = Request(model, "", Continuation(wire.HELLO), tools, output, settings)
        assert await model.count_tokens(request) == 7 + len(tools)


@pytest.mark.parametrize("cls", CLASSES)
async def test_a_reply_names_its_model_and_its_id(cls):
    steps = says(cls, "ok")
    names = {"model": "m-1", "id": "r-1"}
    if cls is Gemini:
        names = {"modelVersion": "m-1", "responseId": "r-1"}
    holder = {OpenAI: lambda: steps[-1]["response"], Anthropic: lambda: steps[0]["message"]}
    holder.get(cls, lambda: steps[0])().update(names)
    reply = await wire.decode(cls, *steps)
    assert (reply.model, reply.id) == ("m-1", "r-1")
