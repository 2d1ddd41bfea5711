"""What real providers are known to refuse, or to get wrong in silence."""

from __future__ import annotations

import json
from typing import Literal

import attrs
import pytest
import trio

from tests.services.fakes import FakeGemini, FakeOpenAI, FakeOpenAIChat
from tests.services.fakes.base import Refused
from tests.services.things import PDF, REPORT, Note, analyst, answers, by_batch, questions
from tests.support.helpers import stored
from trio_agents import Agent, CompositionError, File, ProviderError, RunPaused, stage
from trio_agents.middleware import open_batch, open_sources

pytestmark = pytest.mark.slow

FULL = "Enqueued token limit reached for gpt in organization org-1. Limit: 90,000 enqueued tokens."


@attrs.frozen
class Record:
    text: str
    kind: Literal["a", "b"] = "a"
    notes: list[Note] | None = None


@attrs.frozen
class Tree:
    text: str
    children: list[Tree] = attrs.Factory(list)


@attrs.frozen
class Tally:
    text: str
    counts: dict[str, int] = attrs.Factory(dict)


async def visits(flow, state):
    for _ in range(40):
        try:
            return await by_batch(flow(), state, wait=False)
        except RunPaused as pause:
            state = stored(pause.snapshot)
    raise AssertionError("it never ends")


async def test_a_job_at_gemini_has_its_schema_in_the_dialect_that_it_heeds():
    async with FakeGemini().serving() as fake, open_batch(gather=0, poll=0) as batch:
        assert (await analyst(fake, output=Record).run("q", middleware=[batch])).output == Record(
            "q"
        )
    [job] = fake.jobs.values()
    fields = job.items[0][1]["generationConfig"]["responseSchema"]["properties"]
    assert fields["kind"]["enum"] == ["a", "b"] and fields["notes"]["nullable"]
    assert fields["notes"]["items"]["properties"] == {"text": {"type": "STRING"}}


@pytest.mark.parametrize("output", [Tree, Tally])
async def test_what_that_dialect_cannot_say_is_told_in_words(output, autojump_clock):
    fake = FakeGemini()
    async with open_sources(REPORT) as shared:
        assert (await by_batch(analyst(fake, output=output), "q", shared)).output == output("q")
    [job] = fake.jobs.values()
    assert "in this schema" in str(job.items) and "responseSchema" not in str(job.items)


def refusing_schemas(fake, wording="json_schema|responseSchema"):
    think, error = fake.think, fake.error

    def choosy(body):
        if any(word in json.dumps(body) for word in wording.split("|")):
            raise Refused(400, "no")
        return think(body)

    fake.think = choosy
    fake.error = lambda status, message: error(status, "Invalid schema for response_format.")
    return fake


@pytest.mark.parametrize("vendor", [FakeOpenAI, FakeOpenAIChat])
async def test_a_schema_that_a_job_refuses_goes_again_in_words(vendor, autojump_clock):
    fake = refusing_schemas(vendor())
    flow = analyst(fake, output=Note).map(limit=None)
    result = await by_batch(flow, questions(3))
    assert result.output == list(map(Note, questions(3))) and result.usage.requests == 3
    await by_batch(flow, ["again"])
    assert list(map(len, fake.questions())) == [3, 3, 1] and not fake.leftovers()


async def test_falling_back_ends_though_each_visit_has_a_new_model(autojump_clock):
    fake = refusing_schemas(FakeOpenAI())
    assert (await visits(lambda: analyst(fake, output=Note), "q")).output == Note("q")
    fake = refusing_schemas(FakeOpenAI(), "schema")
    with pytest.raises(ProviderError, match="Invalid schema"):
        await visits(lambda: analyst(fake, output=Note), "q")
    assert len(fake.jobs) == 3


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (429, "TotalCachedContentStorageTokensPerModelFreeTier limit exceeded: limit=0"),
        (404, "models/gemini-4-hydrogen is not supported for createCachedContent."),
        (400, "This model does not support explicit caching."),
        (503, "The service is unavailable."),
    ],
)
async def test_sources_do_without_a_cache_that_is_refused(status, message):
    def refuse(request):
        raise Refused(status, message)

    async with FakeGemini().serving() as fake, open_sources(REPORT) as shared:
        fake.create_cache = refuse
        result = await analyst(fake).map(limit=1).run(questions(3), middleware=[shared])
    assert result.output == answers(3) and all("fileData" in str(body) for body in fake.direct)
    assert len(fake.calls("create_cache")) == 1 and not fake.leftovers()


async def test_a_cache_that_was_refused_for_a_moment_is_asked_for_again(autojump_clock):
    fake = FakeGemini()
    fake.fail("create_cache", 429)
    async with open_sources(REPORT) as shared:
        for _ in range(2):
            await analyst(fake).run("q", middleware=[shared])
            await trio.sleep(600)
    assert ["cachedContent" in body for body in fake.direct] == [False, True]


def with_room_for(room, fake):
    """Its queue holds ``room()`` requests. Gives the jobs that it has taken."""
    create, poll, taken = fake.create_job, fake.poll, []

    def create_job(request, *arguments):
        answer = create(request, *arguments)
        *_, job = fake.jobs.values()
        if sum(len(each.items) for each in [*taken, job] if each.results is None) <= room():
            taken.append(job)
            return answer
        job.results = []
        if not isinstance(fake, FakeOpenAI):
            raise Refused(429, "You exceeded your current quota.")
        return answer

    def poll_job(request, id):
        if any(job.id == id for job in taken):
            return poll(request, id)
        errors = {"data": [{"code": "token_limit_exceeded", "message": FULL}]}
        return {"id": id, "status": "failed", "errors": errors}

    fake.create_job, fake.poll = create_job, poll_job
    return taken


async def test_a_job_that_is_too_large_for_the_queue_is_split():
    async with FakeOpenAI().serving() as fake, open_batch(gather=0.05, poll=0) as batch:
        taken = with_room_for(lambda: 2, fake)
        result = await analyst(fake).map(limit=None).run(questions(5), middleware=[batch])
    assert result.output == answers(5) and sum(len(job.items) for job in taken) == 5


@pytest.mark.parametrize("wait", [True, False])
async def test_each_request_is_run_once_however_small_the_queue(vendor, wait, autojump_clock):
    fake = vendor(polls_to_end=2)
    taken = with_room_for(lambda: 6, fake)
    flow = analyst(fake).map(limit=None)
    result = await (by_batch(flow, questions(20)) if wait else visits(lambda: flow, questions(20)))
    assert result.output == answers(20) and result.usage.requests == 20
    assert sum(len(job.items) for job in taken) == 20 and not fake.leftovers()


async def test_requests_are_held_back_while_others_jobs_fill_the_queue(autojump_clock):
    fake = FakeOpenAI()
    with_room_for(lambda: 99 * (trio.current_time() > 8 * 3600), fake)
    assert (await by_batch(analyst(fake).map(limit=None), questions(8))).output == answers(8)
    assert len(fake.jobs) < 30 and not fake.leftovers()


async def test_requests_are_held_back_while_our_own_job_fills_the_queue(vendor, autojump_clock):
    fake = vendor(polls_to_end=120)
    with_room_for(lambda: 4, fake)

    @stage
    async def late(question: str) -> str:
        await trio.sleep(0 if question in questions(4) else 30)
        return await analyst(fake)(question)

    assert (await by_batch(late.map(limit=None), questions(6))).output == answers(6)
    assert not fake.leftovers()


async def test_a_scan_is_not_taken_for_more_than_the_queue_holds(autojump_clock):
    fake = FakeOpenAI()
    with_room_for(lambda: trio.current_time() > 600, fake)
    scan = File.from_bytes(PDF + bytes(4 * 2**20), name="scan.pdf")
    async with open_sources(scan) as shared:
        assert (await by_batch(analyst(fake), questions(1)[0], shared)).output == answers(1)[0]


@pytest.mark.parametrize(
    ("question", "hours"), [("q", 27), ("word " * 200_000, 1)], ids=["full", "large"]
)
async def test_what_the_queue_will_never_take_is_an_error(question, hours, autojump_clock):
    fake = FakeOpenAI()
    with_room_for(lambda: 0, fake)
    with trio.fail_after(hours * 3600), pytest.raises(ProviderError, match="Enqueued token limit"):
        await by_batch(analyst(fake), question)
    assert not fake.leftovers()


@pytest.mark.parametrize(("vendor", "sizes"), [(FakeOpenAI, [30, 30]), (FakeGemini, [60])])
async def test_documents_that_a_model_cannot_read_are_not_uploaded(vendor, sizes, tmp_path):
    paths = [tmp_path / f"{n}.pdf" for n, _ in enumerate(sizes)]
    for path, size in zip(paths, sizes, strict=True):
        with path.open("wb") as file:
            file.write(PDF)
            file.truncate(size * 2**20)
    fake = vendor()
    asker = Agent("a", model=fake.model(provider="openai" if vendor is FakeOpenAI else None))
    async with open_sources(paths[0]) as first, open_sources(*paths[1:]) as second:
        with pytest.raises(CompositionError, match="reads at most"):
            await asker.run("q", middleware=[first, second])
    assert not fake.seen
