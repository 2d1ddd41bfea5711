from decimal import Decimal

import genai_prices
import pytest
import trio

from tests.models import wire
from tests.services.fakes import FakeAnthropic, FakeGemini, FakeOpenAI, FakeOpenAIChat
from tests.services.things import REPORT, analyst, answers, by_batch, look_up, questions
from tests.support.helpers import agent, only, paused, read
from tests.support.server import chat_delta, serve
from trio_agents import (
    Agent,
    Budget,
    BudgetExceeded,
    CompositionError,
    Continuation,
    File,
    Reply,
    Request,
    RequestFinished,
    Settings,
    Usage,
)
from trio_agents._services import prices as _prices
from trio_agents.messages import (
    AssistantMessage,
    Text,
    ToolCall,
    ToolMessage,
    ToolResult,
    UserMessage,
)
from trio_agents.middleware import Prices, open_batch, open_sources
from trio_agents.models import Anthropic, Gemini, OpenAIChat

# A fake's request has 1,000 tokens in and 100 out: 2 cents, or 1 in a batch.
RATES = {"input_mtok": 10, "output_mtok": 100}
IDS = {FakeOpenAI: "openai", FakeAnthropic: "anthropic", FakeGemini: "google"}


@pytest.fixture(autouse=True)
def loaded():
    _prices._load()  # or a virtual clock would run on while a thread does it


def listed(fake, batch=False, **counts):
    usage = genai_prices.Usage(
        **{"input_tokens": fake.INPUT, "output_tokens": fake.OUTPUT} | counts
    )
    context = {"processing": "batch"} if batch else None
    price = genai_prices.calc_price(
        usage, fake.NAME, provider_id=IDS[type(fake)], price_context=context
    )
    return price.total_price


def answering(usage):
    return agent("a", lambda request: Reply(AssistantMessage([Text("Hi")]), usage=usage))


async def test_each_request_has_its_cost(vendor, autojump_clock):
    fake = vendor()
    session = analyst(fake).map().session(questions(3), middleware=[Prices()])
    events = await read(session)
    assert [event.usage.cost for event in only(RequestFinished, events)] == [listed(fake)] * 3
    usage = events[-1].usage
    [by_model] = usage.by_model.values()
    assert usage.cost == by_model.cost == 3 * listed(fake) > 0
    assert (await analyst(fake).run("q")).usage.cost is None


@pytest.mark.parametrize("order", [1, -1])
async def test_a_batch_costs_half_in_either_order(vendor, order, autojump_clock):
    fake = vendor()
    async with open_batch() as batch:
        result = await analyst(fake).run("q", middleware=[Prices(), batch][::order])
    assert result.usage.cost == listed(fake, batch=True) == listed(fake) / 2


async def test_cached_tokens_and_long_lived_writes_have_their_own_prices(autojump_clock):
    fake = FakeAnthropic()
    async with open_sources(REPORT) as shared:
        result = await analyst(fake).map().run(questions(2), middleware=[shared, Prices()])
    written = listed(fake, cache_write_tokens=900, cache_write_1h_tokens=900)
    assert result.usage.cost == written + listed(fake, cache_read_tokens=900)


async def test_a_tier_is_crossed_by_a_request_and_not_by_a_sum(autojump_clock):
    fake = FakeOpenAI()
    fake.INPUT = 150_000
    result = await analyst(fake).map().run(questions(4), middleware=[Prices()])
    assert (
        result.usage.cost
        == 4 * listed(fake)
        < listed(fake, input_tokens=600_000, output_tokens=400)
    )
    fake.INPUT = 600_000
    assert (await analyst(fake).run("q", middleware=[Prices()])).usage.cost == listed(fake)


async def test_a_reported_cost_is_used_as_it_is():
    usage = Usage(input_tokens=5, cost=Decimal("0.123"))
    result = await answering(usage).run("q", middleware=[Prices()], budget=Budget(cost=1))
    assert result.usage.cost == Decimal("0.123")


async def test_a_request_that_is_cut_short_is_priced():
    class Cut:
        provider, name = "test", "cut"

        async def respond(self, request, emit):
            await emit(Usage(input_tokens=1000))
            await trio.sleep_forever()

    flow = Agent("a", model=Cut()).timeout(0.01).catch(Exception, lambda input, error: "")
    result = await flow.run("q", middleware=[Prices({"test:cut": RATES})])
    assert result.usage.cost == Decimal("0.01")


@pytest.mark.parametrize("options", [{"name": "unheard-of"}, {"provider": "openai-like"}])
async def test_what_has_no_price_is_counted_and_under_a_budget_refused(options, autojump_clock):
    fake = FakeOpenAIChat()
    asker = Agent("a", model=fake.model(**options))
    usage = (await asker.run("q", middleware=[Prices()])).usage
    assert usage.unpriced_requests == 1 and not usage.cost
    with pytest.raises(CompositionError, match="no price for"):
        await asker.run("q", middleware=[Prices()], budget=Budget(cost=1))
    assert len(fake.direct) == 1


@pytest.mark.parametrize("usage", [None, Usage(input_tokens=5)])
async def test_a_reply_that_cannot_be_priced_ends_a_run_with_a_budget(usage):
    class Vague:
        provider, name, asked = "test", "vague", 0

        async def respond(self, request, emit):
            self.asked += 1
            return Reply(AssistantMessage([Text("Hi")]), usage=usage)

    model = Vague()
    with pytest.raises(BudgetExceeded, match="cannot hold it"):
        await (
            Agent("a", model=model).retry(3).run("q", middleware=[Prices()], budget=Budget(cost=1))
        )
    assert model.asked == 1


async def test_a_budget_stops_direct_requests(autojump_clock):
    fake = FakeOpenAI()
    flow = analyst(fake).map(limit=1)
    with pytest.raises(BudgetExceeded) as caught:
        await flow.run(
            questions(9), middleware=[Prices({fake.NAME: RATES})], budget=Budget(cost=0.05)
        )
    assert caught.value.usage.cost == Decimal("0.06")


async def test_a_job_takes_only_what_fits_and_the_rest_follows(autojump_clock):
    fake = FakeAnthropic()
    flow = analyst(fake, settings=Settings(max_tokens=600)).map(limit=None)  # 3 cents, at most
    prices = Prices({fake.NAME: RATES})
    result = await by_batch(flow, questions(7), prices, budget=Budget(cost=0.1))
    assert result.output == answers(7) and result.usage.cost == Decimal("0.07")
    assert list(map(len, fake.questions())) == [3, 2, 1, 1]

    with pytest.raises(BudgetExceeded, match=r"estimated at \$0.03") as caught:
        await by_batch(flow, questions(100), prices, budget=Budget(cost=0.1))
    assert caught.value.usage.cost == Decimal("0.07") and not fake.leftovers()


async def test_what_a_paused_run_has_submitted_stays_reserved(autojump_clock):
    fake = FakeAnthropic(polls_to_end=2)
    flow = analyst(fake, settings=Settings(max_tokens=600)).map(limit=None)
    prices = Prices({fake.NAME: RATES})
    state = await paused(by_batch(flow, questions(5), prices, wait=False, budget=Budget(cost=0.1)))
    for jobs in [3], [3, 2], [3, 2]:
        state = await paused(by_batch(flow, state, prices, wait=False))
        assert list(map(len, fake.questions())) == jobs
    usage = (await by_batch(flow, state, prices, wait=False)).usage
    assert (usage.requests, usage.cost) == (5, Decimal("0.05"))


async def test_the_estimate_counts_the_sources(tmp_path, autojump_clock):
    (tmp_path / "book.txt").write_text("word " * 100_000)
    fake = FakeAnthropic()
    async with open_sources(tmp_path / "book.txt") as shared:
        with pytest.raises(BudgetExceeded):
            await by_batch(
                analyst(fake), "q", shared, Prices({fake.NAME: RATES}), budget=Budget(cost=0.5)
            )
    assert not fake.jobs


@pytest.mark.parametrize(
    ("file", "tokens", "as_text"),
    [
        (File.from_bytes(b"word " * 600, name="a.txt"), 1000, 1000),
        (File.from_bytes(b"%PDF-" + bytes(99_995), name="a.pdf"), 5000, 0),
        (File.from_url("https://example.test/a.png"), 1600, 0),
        (File.from_url("https://example.test/a.pdf"), 20_000, 0),
    ],
)
def test_a_file_is_estimated_alike_wherever_it_stands(file, tokens, as_text):
    call = ToolCall("read", {}, "c1")
    result = ToolMessage([ToolResult("c1", "read", [file])])
    for messages, sources in [
        ([UserMessage(["q"])], [file]),
        ([UserMessage([file])], []),
        ([UserMessage(["q"]), AssistantMessage([call]), result], []),
    ]:
        request = Request(Gemini("m"), "", Continuation(messages))
        assert 0 <= _prices.estimate(request, sources) - tokens < 20
        assert 0 <= _prices.estimate(request, sources, media=False) - as_text < 20


@pytest.mark.parametrize("extra", _prices._OVERRIDE_KEYS)
async def test_any_override_can_be_used(extra, autojump_clock):
    fake = FakeGemini()
    prices = Prices({fake.NAME: {extra: "0.5"} | RATES})
    assert (await analyst(fake).run("q", middleware=[prices])).usage.cost == Decimal("0.02")


@pytest.mark.parametrize(
    "overrides",
    [[], {"m": 3}, {"m": {"input_mtok": 1}}, {"m": RATES | {"cached": 1}}]
    + [{"m": RATES | {"input_mtok": bad}} for bad in (-1, "$3", None, float("nan"))],
)
def test_a_bad_override_is_named(overrides):
    with pytest.raises(CompositionError, match="overrides="):
        Prices(overrides)


@pytest.mark.parametrize("batched", [False, True])
async def test_a_call_that_the_provider_caught_is_paid_for(batched, autojump_clock):
    fake = FakeGemini()
    whole = fake.whole
    endings = iter(["MALFORMED_FUNCTION_CALL", "STOP"])

    def spoiled(said):
        body = whole(said)
        body["candidates"][0]["finishReason"] = next(endings)
        return body

    fake.whole = spoiled
    asker = analyst(fake, tools=[look_up])
    if batched:
        result = await by_batch(asker, "q", Prices())
    else:
        result = await asker.run("q", middleware=[Prices()])
    assert result.usage.cost == 2 * listed(fake, batched) and not result.usage.unpriced_requests


async def test_audio_beside_cached_text_has_a_price(autojump_clock):
    usage = Usage(input_tokens=1000, output_tokens=100, cached_tokens=500)
    reply = Reply(AssistantMessage([Text("Hi")]), usage=usage, billed={"input_audio_tokens": 100})
    asker = agent("a", lambda request: reply)
    rates = RATES | {"input_audio_mtok": 20, "cache_read_mtok": 1}
    result = await asker.run("q", middleware=[Prices({asker.model.name: rates})])
    assert result.usage.cost == Decimal("0.0165")


async def cost_of(cls, name, steps, prices=None, wrap=lambda model: model, **options):
    async with serve(steps) as server:
        model = wrap(server.model(cls, name, **options))
        return (await Agent("a", model=model).run("q", middleware=[Prices(prices)])).usage.cost


@pytest.mark.parametrize("name", ["claude-opus-5-6", "claude-opus-4-6"])
async def test_claude_s_fast_mode_costs_double(name):
    standard, fast = wire.says(Anthropic, "Hi"), wire.says(Anthropic, "Hi")
    fast[0]["message"]["usage"]["speed"] = "fast"
    assert await cost_of(Anthropic, name, fast) == 2 * await cost_of(Anthropic, name, standard)


@pytest.mark.parametrize("name", ["gemini-4-hydrogen", "gemini-3.1-pro-preview"])
async def test_priority_at_vertex_costs_more(name):
    standard, priority = wire.says(Gemini, "Hi"), wire.says(Gemini, "Hi")
    priority[-1]["usageMetadata"]["trafficType"] = "ON_DEMAND_PRIORITY"
    costs = [await cost_of(Gemini, name, each, provider="vertex") for each in (standard, priority)]
    assert costs[1] == Decimal("1.8") * costs[0]


@pytest.mark.parametrize(("name", "charged"), [("gemini-2.5-pro", 1), ("gemini-4-hydrogen", 3)])
async def test_gemini_2_charges_a_prompt_s_searches_as_one(name, charged):
    steps = wire.says(Gemini, "Hi")
    steps[-1]["candidates"][0]["groundingMetadata"] = {"webSearchQueries": ["a", "b", "c"]}
    rates = {"input_mtok": 0, "output_mtok": 0, "web_searches_kcount": 1000}
    assert await cost_of(Gemini, name, steps, {name: rates}) == charged


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 10, "prompt_tokens_details": {"cache_creation_tokens": 8}},
        {"prompt_tokens": 10, "cache_creation_input_tokens": 8},
        {"prompt_tokens": 2, "cache_creation_input_tokens": 8},
    ],
)
async def test_a_gateway_s_cache_writes_have_their_price(usage):
    steps = [chat_delta("stop", content="Hi") | {"usage": usage}]
    rates = {"input_mtok": 10**6, "output_mtok": 0, "cache_write_mtok": 10**7}
    assert await cost_of(OpenAIChat, "m", steps, {"m": rates}) == 82


async def test_a_model_that_forwards_is_priced_as_the_one_that_answered():
    class Forwarder:
        provider, name = "mine", "forwarder"

        def __init__(self, inner):
            self.respond = inner.respond

    steps = wire.says(OpenAIChat, "Hi")
    direct = await cost_of(OpenAIChat, "gpt-4o", steps)
    assert await cost_of(OpenAIChat, "gpt-4o", steps, wrap=Forwarder) == direct > 0
    steps[0]["model"] = "gpt-4o-2024-08-06"
    assert await cost_of(OpenAIChat, "my-deployment", steps) == direct
