import math

import httpx2
import pytest
import trio

from tests.services.fakes import FakeAnthropic, FakeGemini, FakeOpenAI, FakeOpenAIChat
from tests.services.fakes.base import LOSE_REPLY, LOSE_REQUEST
from tests.services.things import REPORT, Note, analyst, answers, by_batch, look_up, questions
from tests.support.helpers import agent, no_task_left, read, said
from tests.support.server import KEY
from trio_agents import Agent, CompositionError, File, ProviderError, first_of
from trio_agents._services.jobs import MAX_FAILED_POLLS
from trio_agents._services.remote import account_of
from trio_agents.middleware import open_batch, open_sources
from trio_agents.models import Gemini
from trio_agents.testing import ScriptedModel, override, recording


def or_error(asker):
    return asker.catch(ProviderError, lambda input, error: error).map(limit=None)


async def test_each_caller_gets_its_own_reply_from_one_job(protocol):
    async with protocol(polls_to_end=3).serving() as fake, open_batch(gather=0.05, poll=0) as batch:
        result = await analyst(fake).map(limit=None).run(questions(20), middleware=[batch])
    assert result.output == answers(20)
    assert fake.questions() == [questions(20)] and not fake.direct
    assert (result.usage.requests, result.usage.output_tokens) == (20, 20 * fake.OUTPUT)
    assert not fake.leftovers() and all(file.lifetime < math.inf for file in fake.files.values())
    assert isinstance(fake, FakeOpenAI) or all(job.deleted for job in fake.jobs.values())


async def test_geminis_jobs_may_hold_more_values_than_one_reply():
    job = {"name": "batches/b", "metadata": {"state": "JOB_SUCCEEDED", "displayName": "tag"}}
    answer = job | {"operations": [job], "response": {"dense": [0] * 1_100_000}}
    response = httpx2.Response(200, json=answer)
    async with httpx2.AsyncClient(transport=httpx2.MockTransport(lambda _: response)) as client:
        account = account_of(Gemini("m", api_key=KEY, http_client=client))
        assert (await account.poll("batches/b")).phase == "completed"
        assert await account.find_job("tag") == "batches/b"


async def test_tools_and_typed_output_and_events(protocol, autojump_clock):
    fake = protocol(tool_turns=1)
    with no_task_left():
        async with open_batch() as batch:
            asker = analyst(fake, tools=[look_up], output=Note)
            events = await read(asker.session("q", middleware=[batch]))
    assert events[-1].output == Note("q") and said(events, "analyst") == '{"text": "q"}'


async def test_only_what_failed_and_may_pass_is_sent_again(protocol, autojump_clock):
    fates = {"q1": ["invalid"], "q2": ["expired"], "q3": ["overloaded"] * 2, "q4": ["omitted"]}
    fake = protocol(fates=fates | {"q5": ["overloaded"] * 9})
    result = await by_batch(or_error(analyst(fake, retries=2)), questions(6))
    assert [sorted(job) for job in fake.questions()[1:]] == [["q2", "q3", "q4", "q5"], ["q3", "q5"]]
    good, invalid, *later, hopeless = result.output
    assert [good, *later] == [answers(5)[n] for n in (0, 2, 3, 4)]
    assert "It is invalid" in str(invalid) and not invalid.retryable
    assert "It is overloaded" in str(hopeless) and hopeless.retryable
    assert not fake.leftovers()


async def test_a_job_that_fails_whole_gives_each_caller_an_error_of_its_own(autojump_clock):
    fake = FakeOpenAI()
    fake.poll = lambda *_: {"status": "failed", "errors": {"data": [{"message": "Over quota."}]}}
    one, two = (await by_batch(or_error(analyst(fake, retries=2)), questions(2))).output
    assert "job failed: Over quota." in str(one) and len(fake.jobs) == 1
    assert one.continuation != two.continuation


@pytest.mark.parametrize(("given", "kept"), [("req_7", "req_7"), (7, None)])
async def test_a_failed_request_has_its_id_only_if_that_is_one(given, kept, autojump_clock):
    error = {"error": {"message": "It is invalid."}}
    openai, anthropic = FakeOpenAI(), FakeAnthropic()
    response = {"status_code": 400, "request_id": given, "body": error}
    openai._row = lambda label, *_: {"custom_id": label, "response": response}
    anthropic._result = lambda *_: {"type": "errored", "error": error | {"request_id": given}}
    for fake in openai, anthropic:
        [failure] = (await by_batch(or_error(analyst(fake)), ["q"])).output
        assert "It is invalid" in str(failure) and failure.request_id == kept


@pytest.mark.parametrize("limit", ["MAX_REQUESTS", "MAX_BYTES"])
async def test_jobs_are_split_at_the_vendors_limits(vendor, limit, monkeypatch, autojump_clock):
    fake = vendor()
    monkeypatch.setattr(type(account_of(fake.model())), limit, 2 if "REQ" in limit else 7000)
    asked = [question * 1500 for question in questions(5)]
    result = await by_batch(analyst(fake).map(limit=None), asked)
    assert result.output == [f"You asked: {question}" for question in asked]
    assert sorted(map(len, fake.questions())) == [1, 2, 2]


async def test_runs_share_a_job_but_models_do_not(autojump_clock):
    fake = FakeOpenAI()

    async def ask(name, delay):
        await trio.sleep(delay)
        await Agent("a", model=fake.model(name)).run(f"{name} at {delay}", middleware=[batch])

    async with open_batch(gather=2) as batch, trio.open_nursery() as nursery:
        for name, delay in ("m", 0), ("m", 1.5), ("m", 3), ("other", 0), ("m", 6):
            nursery.start_soon(ask, name, delay)
    assert fake.questions() == [["other at 0"], ["m at 0", "m at 1.5", "m at 3"], ["m at 6"]]


@pytest.mark.parametrize("order", [1, -1])
async def test_sources_go_by_reference_and_last_as_long_as_a_job(protocol, order, autojump_clock):
    fake = protocol(polls_to_end=20, tool_turns=1)
    async with open_sources(REPORT, ttl=60) as shared, open_batch(poll=1800) as batch:
        flow = analyst(fake, tools=[look_up]).map(limit=None)
        result = await flow.run(questions(5), middleware=[shared, batch][::order])
    assert result.output == answers(5) and len(fake.sources()) == 1 and len(fake.caches) <= 1
    reference = next(iter(fake.caches or fake.files))
    assert all(reference in str(body) for job in fake.jobs.values() for _, body in job.items)
    assert not fake.leftovers()


async def test_a_job_that_nobody_waits_for_is_cancelled_at_once(vendor, autojump_clock):
    slow, quick = vendor(polls_to_end=99), vendor()
    racers = [Agent(name, model=fake.model(name)) for name, fake in [("a", slow), ("b", quick)]]
    async with open_batch() as batch:
        await first_of(*racers).run("q", middleware=[batch])
        await trio.sleep(1)
        assert [job.cancelled for job in slow.jobs.values()] == [True] and not slow.leftovers()


async def test_a_job_goes_on_for_those_who_still_wait(autojump_clock):
    fake = FakeAnthropic(polls_to_end=5)

    async def give_up(seconds):
        with trio.move_on_after(seconds):
            await analyst(fake).run(f"gone at {seconds}", middleware=[batch])

    async with open_batch() as batch, trio.open_nursery() as nursery:
        nursery.start_soon(give_up, 1)
        nursery.start_soon(give_up, 100)
        assert (await analyst(fake).run("q", middleware=[batch])).output == "You asked: q"
    assert sorted(*fake.questions()) == ["gone at 100", "q"]


@pytest.mark.parametrize("vendor", [FakeOpenAI, FakeGemini])
@pytest.mark.parametrize("how", [LOSE_REPLY, LOSE_REQUEST, 502])
async def test_after_a_lost_create_there_is_exactly_one_job(vendor, how, autojump_clock):
    fake = vendor()
    fake.fail("create_job", how)
    result = await by_batch(analyst(fake, retries=1).map(limit=None), questions(3))
    assert result.output == answers(3) and result.usage.requests == 3
    assert len(fake.jobs) == 1 and not fake.leftovers()


@pytest.mark.parametrize("vendor", [FakeAnthropic, FakeOpenAI])
async def test_a_job_that_cannot_be_identified_is_logged_and_not_sent_again(
    vendor, autojump_clock, caplog
):
    fake = vendor()
    fake.fail("create_job", LOSE_REPLY)
    if vendor is FakeOpenAI:
        fake.fail("list_jobs", 403, times=9)
    with pytest.raises(ProviderError, match="not known whether"):
        await by_batch(analyst(fake, retries=2).retry(3).map(limit=None), questions(3))
    assert len(fake.calls("create_job")) == 1
    assert caplog.text.count("with 3 requests") == 1


async def test_a_create_that_was_turned_away_is_tried_again(vendor, autojump_clock):
    fake = vendor()
    fake.fail("create_job", 429)
    assert (await by_batch(analyst(fake, retries=1), "q")).usage.requests == 1
    assert not fake.leftovers()


async def test_a_create_that_is_cancelled_is_seen_through_and_undone(vendor, autojump_clock):
    async def slowly():
        scope.cancel()
        await trio.sleep(3)

    fake = vendor()
    fake.fail("create_job", slowly)
    with trio.CancelScope() as scope:
        await by_batch(analyst(fake), "q")
    assert [job.cancelled for job in fake.jobs.values()] == [True] and not fake.leftovers()


async def test_an_outage_does_not_end_a_job_unless_it_lasts(vendor, autojump_clock, caplog):
    fake = vendor()
    fake.fail("poll", LOSE_REQUEST, times=20)
    assert (await by_batch(analyst(fake), "q")).output == "You asked: q"
    fake.fail("poll", 503, times=4 * MAX_FAILED_POLLS)
    fake.fail("cancel", 503, times=9)
    with pytest.raises(ProviderError, match="Could not ask after"):
        await by_batch(analyst(fake, retries=2), "q")
    _, stranded = fake.jobs
    assert f"Could not cancel or delete the batch job {stranded}" in caplog.text


@pytest.mark.parametrize("results", [b"<html>", b"[1]\n", b'{"custom_id": "0"}\n'])
async def test_results_of_another_shape_are_a_provider_error(results, autojump_clock):
    fake = FakeAnthropic()
    fake.results = lambda *_: results
    with pytest.raises(ProviderError, match="not what its API describes"):
        await by_batch(analyst(fake), "q")


@pytest.mark.parametrize("provider", ["groq", "ollama", "azure", "local"])
async def test_a_provider_with_no_batches_is_refused_before_anything_is_sent(provider):
    fake = FakeOpenAIChat()
    async with open_sources(REPORT) as shared:
        with pytest.raises(CompositionError, match="no batch API") as caught:
            await by_batch(Agent("a", model=fake.model(provider=provider)), "q", shared)
    assert not fake.seen and caught.value.usage.requests == 0


async def test_a_stand_in_answers_at_once_only_under_an_override():
    fake = FakeOpenAI()
    with override({"analyst": ScriptedModel("Fine.")}):
        assert (await by_batch(analyst(fake), "q")).output == "Fine."
    with override(), pytest.raises(CompositionError):
        await by_batch(analyst(fake), "q")
    with pytest.raises(CompositionError, match="no batch API"):
        await by_batch(agent("a", "Fine."), "q")
    assert not fake.seen


async def test_misuse_is_named(autojump_clock):
    fake = FakeAnthropic()
    for options in {"gather": -1}, {"poll": math.inf}, {"poll": "60"}:
        with pytest.raises(CompositionError, match="open_batch"):
            async with open_batch(**options):
                pass
    with pytest.raises(CompositionError, match="cannot take"):
        await by_batch(analyst(fake), ["q", File.from_bytes(b"ID3\4" + bytes(99))])

    async def outlive(delay):
        await trio.sleep(delay)
        with pytest.raises(CompositionError, match="block has ended"):
            await analyst(fake).run("q", middleware=[batch])

    async with trio.open_nursery() as nursery, open_batch() as batch:
        for delay in 0, 9, 20:  # in a job, in the queue, and too late
            nursery.start_soon(outlive, delay)
        await trio.sleep(10)
    assert len(fake.jobs) == 1 and not fake.leftovers()


async def test_a_recording_has_no_upload_and_no_job(tmp_path):
    fake = FakeGemini()
    for _ in "recorded", "replayed":
        with recording(tmp_path / "tape.json"):
            async with open_sources(REPORT) as shared:
                assert (await by_batch(analyst(fake), "q", shared)).output == "You asked: q"
    assert [route for route, _ in fake.seen] == ["ask"] and "inlineData" in str(fake.direct)


async def test_a_job_s_error_shows_no_key_and_no_escape_code(autojump_clock):
    fake = FakeOpenAI()
    errors = {"data": [{"message": f"\x1b[2J {KEY}"}]}
    fake.poll = lambda *_: {"status": "failed", "errors": errors}
    with pytest.raises(ProviderError, match=r"failed: \\x1b\[2J \[hidden\]"):
        await by_batch(analyst(fake), "q")
