"""`RequestLimit(tokens_per_minute=)`, and a ``Retry-After`` that is shared."""

import math
import random

import pytest
import trio

from tests.support.helpers import agent, paused
from tests.support.server import chat_text, error, serve
from trio_agents import (
    Agent,
    Budget,
    BudgetExceeded,
    CompositionError,
    Middleware,
    Paused,
    ProviderError,
    Reply,
    Settings,
    Usage,
)
from trio_agents.messages import AssistantMessage, Text
from trio_agents.middleware import Failover, RequestLimit


class Metered:
    """A model that notes when it is asked. A request's text is the tokens that it will use."""

    retries = 1

    def __init__(self, provider="test", *errors, cached=0):
        self.provider, self.name = provider, "m"
        self.errors, self.cached, self.starts = list(errors), cached, []

    async def respond(self, request, emit):
        self.starts.append(round(trio.current_time()))
        await trio.sleep(1)
        if self.errors:
            raise self.errors.pop(0)
        tokens = len(request.continuation.messages[0].text) // 4
        usage = Usage(input_tokens=tokens, cached_tokens=self.cached)
        return Reply(AssistantMessage([Text("ok")]), usage=usage)


def of(tokens):
    return "word" * tokens


def limited(model, *middleware, **settings):
    return Agent("a", model=model, middleware=middleware, settings=Settings(**settings))


def ban(seconds):
    return ProviderError("slow down", status=429, retryable=True, retry_after=seconds)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["openai", "anthropic", "window"])
async def test_many_workers_fill_a_vendors_quota_and_stay_within_it(rule, mock_clock):
    """The vendors have a bucket that refills steadily. OpenAI's takes `max_tokens` at once, and
    Anthropic's the reply at its end. A gateway may rather add up the last minute."""
    quota, chance = 100_000, random.Random(0)
    level, looked, refused, taken = quota, 0, 0, []

    def take(tokens):
        nonlocal level, looked
        level = min(quota, level + (trio.current_time() - looked) * quota / 60) - tokens
        looked = trio.current_time()
        taken.append((looked, tokens))

    async def reply(request):
        nonlocal refused
        read = len(request.json["messages"][-1]["content"]) // 3  # more than we would guess
        written = chance.randrange(50, 400)
        due = max(read, 2000) if rule == "openai" else read
        take(0)
        room = level
        if rule == "window":
            due += written
            room = quota - sum(tokens for at, tokens in taken if at > looked - 60)
        if due > room:
            refused += 1
            return error(429, headers={"retry-after": math.ceil((due - room) * 60 / quota)})
        take(due)
        await trio.sleep(chance.choice([2, 8]))
        take(written if rule == "anthropic" else 0)
        return chat_text("ok", usage=(read, written))

    mock_clock.autojump_threshold = 0.002
    texts = ["x" * chance.randrange(600, 7000) for _ in range(200)]
    async with serve(reply, repeat=True) as server:
        model = server.model(provider=rule, retries=9)
        flow = limited(model, RequestLimit(tokens_per_minute=quota), max_tokens=2000)
        async with flow.each(texts, limit=32) as results:
            assert [item.error async for item in results] == [None] * 200
    assert refused < 2
    for minute in range(3):
        assert sum(tokens for at, tokens in taken if at // 60 == minute) >= 0.85 * quota


async def test_requests_settle_on_what_they_used(autojump_clock):
    model, limit = Metered(), RequestLimit(tokens_per_minute=1000)
    flow = limited(model, limit).map()
    await flow.run([of(300)] * 4, middleware=[limit])  # it counts once, though given twice
    assert model.starts == [0, 1, 1, 61]


async def test_each_vendor_is_counted_in_its_own_way(autojump_clock):
    for model, waits in (Metered("openai"), True), (Metered("anthropic", cached=590), False):
        flow = limited(model, RequestLimit(tokens_per_minute=1000), max_tokens=600)
        await flow.map(1)([of(10 if waits else 600)] * 3)
        assert (model.starts[-1] - model.starts[0] > 60) == waits


async def test_a_request_larger_than_the_quota_goes_alone(autojump_clock):
    model = Metered()
    await limited(model, RequestLimit(tokens_per_minute=1000)).map(1)([of(9), of(5000), of(9)])
    assert model.starts == [0, 61, 122]


@pytest.mark.parametrize("way", ["queue", "reader", "budget", "refused", "parked"])
async def test_what_is_not_served_gives_its_reservation_back(way, autojump_clock):
    class Parks(Middleware):
        async def request(self, ctx, request, proceed):
            await ctx.park()

    model, limit = Metered(), RequestLimit(tokens_per_minute=1000)
    flow = limited(model, limit)
    await flow(of(300))
    if way == "queue":
        with trio.move_on_after(5):
            await flow(of(900))
    elif way == "reader":
        async with flow.session(of(600)):
            await trio.sleep(5)
    elif way == "budget":
        with pytest.raises(BudgetExceeded):
            await flow.run(of(600), budget=Budget(requests=0))
    elif way == "refused":
        model.errors.append(ProviderError("bad", status=400))
        with pytest.raises(ProviderError):
            await flow(of(600))
    else:
        await paused(limited(model, limit, Parks())(of(600)))
    await flow(of(600))
    assert model.starts[-1] < 10


async def test_a_request_that_is_cut_off_still_counts(autojump_clock):
    model = Metered()
    flow = limited(model, RequestLimit(tokens_per_minute=1000))
    with trio.move_on_after(0.5):
        await flow(of(600))
    await flow(of(600))
    assert model.starts == [0, 61]


@pytest.mark.parametrize("errors", [[], [ban(30)]])
async def test_a_pause_cuts_a_wait_short(errors, autojump_clock):
    model = Metered("test", *errors)
    flow = limited(model, RequestLimit(tokens_per_minute=1000)).map()
    async with flow.session([of(900)] * 3) as session:
        async for _ in session:
            if model.starts:
                await trio.sleep(2)
                session.pause()
    assert isinstance(session.ending, Paused)
    assert model.starts == [0] and trio.current_time() < 25


@pytest.mark.parametrize("options", [{}, {"per_second": 50}, {"tokens_per_minute": 9999}])
async def test_a_retry_after_holds_back_every_request_to_that_model(options, autojump_clock):
    banned, other = Metered("one", ban(30)), Metered("two")
    limit = RequestLimit(concurrent=1, **options)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(limited(banned, limit).map(), ["x"] * 3)
        await trio.sleep(5)
        await limited(other, limit)("x")
    assert banned.starts == [0, 31, 32, 33] and other.starts == [5]


async def test_a_ban_is_of_the_model_that_gave_it_wherever_the_limit_stands(autojump_clock):
    down = agent("a", ProviderError("down"), repeat=True)
    backup, limit = Metered("backup", ban(30)), RequestLimit(concurrent=9)
    with pytest.raises(ProviderError):
        await down.run("x", middleware=[limit, Failover(backup)])
    await down.run("x", middleware=[limit, Failover(backup)])
    assert backup.starts == [0, 31]


async def test_a_ban_too_long_to_wait_for_fails_requests_unsent_and_has_an_end(autojump_clock):
    model = Metered("test", ban(1e9))
    flow = limited(model, RequestLimit(tokens_per_minute=1000))
    with pytest.raises(ProviderError, match="slow down"):
        await flow("x")
    with pytest.raises(ProviderError, match="no requests in the next 3600 seconds") as caught:
        await flow("x")
    assert caught.value.usage.requests == 0
    await trio.sleep(3600)
    assert await flow("x") == "ok" and len(model.starts) == 2


@pytest.mark.parametrize("quota", [0, 1.5, "9", True])
def test_a_quota_is_a_whole_number(quota):
    with pytest.raises(CompositionError, match="tokens_per_minute"):
        RequestLimit(tokens_per_minute=quota)
