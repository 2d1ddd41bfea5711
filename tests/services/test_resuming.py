"""Jobs that outlive their block: a run that does not wait, and a run that is killed."""

import copy
import functools
import itertools
import json
from pathlib import Path

import pytest
import trio

from tests.services.fakes import FakeAnthropic, FakeGemini, FakeOpenAI
from tests.services.things import REPORT, analyst, answers, by_batch, look_up, questions
from tests.support.helpers import approve_all, paused, stored
from tests.support.server import KEY
from trio_agents import (
    Agent,
    Budget,
    BudgetExceeded,
    CompositionError,
    ContinuationError,
    Middleware,
    ProviderError,
    RunPaused,
    Snapshot,
    first_of,
    stage,
    tool,
)
from trio_agents._services.remote import account_of
from trio_agents.middleware import RequestLimit, open_batch, open_sources
from trio_agents.store import LeaseLost, Store

pytestmark = pytest.mark.slow


async def step(flow, input, *others, **options):
    """One visit of a program that does not wait."""
    async with open_sources(REPORT) as shared:
        return await by_batch(flow, input, shared, *others, wait=False, **options)


async def to_the_end(flow, input, *others):
    for _ in range(20):
        try:
            return await step(flow, input, *others)
        except RunPaused as pause:
            input = stored(pause.snapshot)
    raise AssertionError("it never ends")


async def test_a_run_pauses_and_is_collected_later(protocol, autojump_clock):
    fake = protocol(polls_to_end=2)
    flow = analyst(fake).map(limit=None)
    snapshot = await paused(step(flow, questions(5)))
    [job] = snapshot.jobs
    assert (job.remote_id, job.requests) == (*fake.jobs, 5)
    assert set(fake.leftovers()) == {job.remote_id, *job.files, *job.caches}
    assert KEY not in str(snapshot.to_jsonable()) and not fake.calls("poll")

    await trio.sleep(20 * 3600)
    snapshot = await paused(step(flow, snapshot))
    assert snapshot.jobs == (job,)
    result = await step(flow, snapshot)
    assert result.output == answers(5)
    assert (result.usage.requests, result.usage.unmeasured_requests) == (5, 0)
    assert len(fake.jobs) == len(fake.sources()) == 1 and not fake.leftovers()


async def test_a_visit_collects_the_job_of_a_racer_that_started_late(autojump_clock):
    @stage
    async def dawdle(question):
        await trio.sleep(30)
        return question

    slow, fast = FakeOpenAI(polls_to_end=999), FakeAnthropic(polls_to_end=2)
    flow = first_of(dawdle >> analyst(slow).named("slow"), analyst(fast), stagger=20)
    assert [(await to_the_end(flow, "q0")).output] == answers(1)


@pytest.mark.parametrize("others", [[], [RequestLimit(concurrent=3)]])
async def test_a_tool_loop_goes_a_turn_at_each_visit(vendor, others, autojump_clock):
    fake = vendor(tool_turns=2)
    clock = itertools.count()
    asker = Agent("a", model=fake.model(), tools=[look_up], instructions=lambda _: f"{next(clock)}")
    result = await to_the_end(asker.map(limit=None), questions(6), *others)
    assert result.output == answers(6) and result.usage.requests == 18
    assert sum(map(len, fake.questions())) == 18 and (others or len(fake.jobs) == 3)
    assert not fake.leftovers()


async def test_resuming_inside_the_same_blocks_keeps_their_sources(vendor, autojump_clock):
    fake = vendor(tool_turns=1)
    flow = analyst(fake, tools=[look_up])
    async with open_sources(REPORT) as shared, open_batch(wait=False) as batch:
        state = "q"
        for _ in range(2):
            state = await paused(flow.run(state, middleware=[shared, batch]))
            await trio.sleep(10)
            assert len(state.jobs) == 1
        assert (await flow.run(state, middleware=[shared, batch])).output == "You asked: q"
    assert len(fake.sources()) == 1 and not fake.leftovers()


async def test_collecting_one_run_does_not_take_anothers_sources(vendor, autojump_clock):
    fake = vendor()
    flow = analyst(fake)
    async with open_sources(REPORT) as shared, open_batch(wait=False) as batch:
        snapshots = [await paused(flow.run(q, middleware=[shared, batch])) for q in questions(2)]
    assert [(await step(flow, snapshot)).output for snapshot in snapshots] == answers(2)
    assert not fake.leftovers()


async def test_sources_go_with_the_last_job_that_reads_them(vendor, monkeypatch, autojump_clock):
    fake = vendor(polls_to_end=2)
    monkeypatch.setattr(type(account_of(fake.model())), "MAX_REQUESTS", 1)
    flow = analyst(fake).map(limit=None)
    snapshot = await paused(step(flow, questions(2)))
    fake.end(fake.jobs[snapshot.jobs[0].remote_id])
    snapshot = await paused(step(flow, snapshot))
    assert len(snapshot.jobs) == 1 and fake.sources()[0].is_alive
    assert (await by_batch(flow, snapshot)).output == answers(2)
    assert not fake.leftovers()


async def test_retries_are_counted_across_visits(autojump_clock):
    fake = FakeAnthropic(fates={"q": ["overloaded"] * 99})
    with pytest.raises(ProviderError, match="overloaded"):
        await to_the_end(analyst(fake, retries=2), "q")
    assert len(fake.jobs) == 3


class Judged(Middleware):
    async def request(self, ctx, request, proceed):
        reply = await proceed(request)
        await Agent("judge", model=request.model)(f"Is '{reply.message.text}' fair?")
        return reply


async def test_the_jobs_and_replies_in_a_snapshot_of_the_release_are_collected(autojump_clock):
    """It has two replies, whose judges wait for a job that reads an upload."""
    kept = json.loads(Path(__file__).with_name("snapshot_of_the_release.json").read_bytes())
    fake = FakeAnthropic()
    asked = [{"role": "user", "content": [{"type": "text", "text": "Is it fair?"}]}]
    fake.add_job("msgbatch_4", None, [(label, {"messages": asked}) for label in "01"])
    fake.add_file("file_3", "report.pdf", b"")
    result = await step(analyst(fake).map(limit=None), Snapshot.from_jsonable(kept), Judged())
    assert result.output == answers(2)
    assert (result.usage.requests, result.usage.output_tokens) == (4, 4 * fake.OUTPUT)
    assert [job.deleted for job in fake.jobs.values()] == [True] and not fake.leftovers()


async def test_a_reply_is_kept_while_a_guardrail_waits_for_its_own_job(autojump_clock):
    fake = FakeAnthropic()
    result = await to_the_end(analyst(fake), "q", Judged())
    assert fake.questions() == [["q"], ["Is 'You asked: q' fair?"]]
    assert result.usage.output_tokens == 2 * fake.OUTPUT


async def test_a_pause_for_approval_owns_no_finished_job(autojump_clock):
    @tool(needs_approval=True)
    async def refund(text: str) -> str:
        return "done"

    fake = FakeOpenAI(tool_turns=1)
    flow = analyst(fake, tools=[refund]).map(limit=None)
    snapshot = await paused(step(flow, await paused(step(flow, questions(2)))))
    assert len(snapshot.pending) == 2 and not snapshot.jobs and not fake.leftovers()
    assert (await to_the_end(flow, approve_all(snapshot))).output == answers(2)


async def test_a_run_does_not_pause_while_another_branch_waits_for_its_job(autojump_clock):
    @tool(needs_approval=True)
    async def refund(text: str) -> str:
        return "done"

    fake = FakeOpenAI(tool_turns=1, fates={"q1": ["overloaded"]})
    snapshot = await paused(by_batch(analyst(fake, retries=1, tools=[refund]).map(), questions(2)))
    assert len(snapshot.pending) == 2 and not snapshot.jobs


async def test_a_resumption_that_fails_leaves_the_snapshot_good(vendor, autojump_clock):
    bugs = [ValueError("a bug")]

    @stage
    async def report(lines: list[str]) -> list[str]:
        if bugs:
            raise bugs.pop()
        return lines

    fake = vendor()
    flow = analyst(fake).map(limit=None) >> report
    snapshot = await paused(step(flow, questions(2)))
    fake.fail("poll", 401)
    with pytest.raises(ProviderError, match="401"):
        await step(flow, snapshot)
    with pytest.raises(ValueError, match="a bug"):
        await step(flow, snapshot)
    assert (await step(flow, snapshot)).output == answers(2)
    with pytest.raises(ProviderError, match="collected by an earlier resumption"):
        await step(flow, snapshot)
    assert len(fake.jobs) == 1 and not fake.leftovers()


async def test_a_losers_job_is_cancelled_when_the_run_finishes(autojump_clock):
    slow, quick = FakeGemini(polls_to_end=99), FakeOpenAI()
    flow = first_of(Agent("slow", model=slow.model()), Agent("quick", model=quick.model()))
    await to_the_end(flow, "q")
    assert [job.cancelled for job in slow.jobs.values()] == [True] and not slow.leftovers()


async def test_a_block_inside_a_stage(autojump_clock):
    fake = FakeOpenAI()

    @stage
    async def cheaply(asked: list[str]) -> list[str]:
        return (await step(analyst(fake).map(limit=None), asked)).output

    snapshot = await paused(cheaply.run(questions(2)))
    assert (await cheaply.run(snapshot)).output == answers(2) and len(fake.jobs) == 1


async def test_status_and_cancel(vendor, autojump_clock):
    fake = vendor(polls_to_end=99)
    flow = analyst(fake, retries=2).map(limit=None)
    snapshot = await paused(step(flow, questions(2)))
    [job] = snapshot.jobs
    async with open_batch() as batch:
        with pytest.raises(CompositionError, match="Give that model"):
            await batch.status(snapshot, "ollama:other")
        assert await batch.status(snapshot, fake.model()) == {job.id: "running"}
        await batch.cancel(snapshot, fake.model())
        assert fake.jobs[job.remote_id].cancelled and not fake.leftovers()
        fake.end(fake.jobs[job.remote_id])
        with pytest.raises(ProviderError, match="cancelled"):
            await step(flow, snapshot)
        await batch.cancel(snapshot, fake.model())
        assert (await batch.status(snapshot, fake.model()))[job.id] in ("cancelled", "missing")
    assert len(fake.jobs) == 1 and not fake.leftovers()


async def test_a_kill_at_any_moment_submits_nothing_twice(vendor, autojump_clock):
    """Each moment is a saved snapshot, with what the provider held at some call before the next."""
    fake = vendor(tool_turns=1)
    saved = []
    moments = []

    def record():
        if saved:
            moments.append((saved[-1], copy.deepcopy((fake.files, fake.caches, fake.jobs))))

    def on_checkpoint(snapshot):
        record()
        saved.append(stored(snapshot))
        record()

    async def run(input, **options):
        async with open_sources(REPORT) as shared:
            flow = analyst(fake, tools=[look_up]).map(limit=None)
            return await by_batch(flow, input, shared, **options)

    await run(questions(2), on_checkpoint=on_checkpoint)
    unidentified = 0
    for snapshot, (fake.files, fake.caches, fake.jobs) in moments:
        in_doubt = any(job.remote_id is None for job in snapshot.jobs)
        if in_doubt and vendor is FakeAnthropic:
            before = len(fake.jobs)
            with pytest.raises(ProviderError, match="not known whether"):
                await run(snapshot)
            assert len(fake.jobs) == before
        else:
            assert (await run(snapshot)).output == answers(2)
            assert sorted(itertools.chain(*fake.questions())) == ["q0", "q0", "q1", "q1"]
        unidentified += in_doubt
    assert unidentified >= 4


async def test_a_saved_run_that_is_cancelled_cancels_its_job_and_forgets_it(autojump_clock):
    fake = FakeOpenAI(polls_to_end=3)
    saved = []
    with trio.move_on_after(100):
        await by_batch(analyst(fake), "q", on_checkpoint=saved.append)
    assert not fake.leftovers() and saved[-2].jobs and not saved[-1].jobs
    assert (await by_batch(analyst(fake), saved[-1])).output == "You asked: q"


async def test_collecting_after_a_kill_does_not_count_the_requests_again(autojump_clock):
    fake = FakeOpenAI(polls_to_end=9)
    flow = analyst(fake).map(limit=None)
    saved = []
    fake.cancel = lambda *_: {}  # a killed process cancels nothing, and deletes nothing
    fake.delete_file = lambda *_: {}
    with trio.move_on_after(100):
        await by_batch(flow, questions(3), on_checkpoint=saved.append, budget=Budget(requests=3))
    result = await by_batch(flow, saved[-2])
    assert result.output == answers(3) and result.usage.requests == 3 and len(fake.jobs) == 1


async def test_a_run_that_another_process_has_taken_over_leaves_its_job(autojump_clock):
    def save(snapshot):
        if any(job.remote_id for job in snapshot.jobs):
            raise LeaseLost("Another process has the key.")

    fake = FakeOpenAI()
    with pytest.raises(LeaseLost):
        await by_batch(analyst(fake), "q", on_checkpoint=save)
    assert set(fake.leftovers()) == {*fake.jobs, *fake.files}


async def test_a_key_in_the_store_owns_its_jobs_until_they_are_collected_or_cancelled():
    fake = FakeAnthropic()
    bound = Store(":memory:").bind(analyst(fake).map(limit=None), "key")

    async def visit(*input):
        async with open_sources(REPORT) as shared, open_batch(wait=False, gather=0.2) as batch:
            return await bound.run(*input, middleware=[shared, batch])

    await paused(visit(questions(1)))
    with pytest.raises(ContinuationError, match="batch jobs"):
        await bound.delete()
    assert (await visit()).output == answers(1) and not fake.leftovers()

    await paused(visit(["again"]))
    async with open_batch() as batch:
        await batch.cancel(await bound.snapshot(), fake.model())
    fake.end(list(fake.jobs.values())[-1])
    with pytest.raises(ProviderError, match="cancelled"):
        await visit()
    await bound.delete()
    assert len(fake.jobs) == 2 and not fake.leftovers()


@pytest.mark.parametrize("moment", [1, 3, 8, 100])
async def test_a_saved_run_that_is_asked_to_pause_leaves_its_job_running(
    vendor, moment, autojump_clock
):
    """It is asked as the requests gather, as the job is being created, and as that runs."""

    async def ask_to_pause():
        await trio.sleep(moment)
        session.pause()

    fake = vendor(polls_to_end=10)
    fake.fail("create_job", functools.partial(trio.sleep, 10))
    flow = analyst(fake).map(limit=None)
    async with open_batch() as batch, trio.open_nursery() as nursery:
        saved = {"middleware": [batch], "on_checkpoint": lambda snapshot: None}
        async with flow.session(questions(3), **saved) as session:
            nursery.start_soon(ask_to_pause)
            *_, last = [event async for event in session]
    assert trio.current_time() < moment + 15
    result = await by_batch(flow, stored(last.snapshot))
    assert (result.output, result.usage.requests) == (answers(3), 3)
    assert len(fake.jobs) == 1 and not fake.leftovers()


async def test_an_overrun_waits_for_the_job_of_a_saved_run(autojump_clock):
    fake = FakeOpenAI()
    options = {"budget": Budget(requests=3), "on_checkpoint": lambda snapshot: None}
    with pytest.raises(BudgetExceeded) as raised:
        await by_batch(analyst(fake).map(limit=None), questions(5), **options)
    assert raised.value.usage.output_tokens == 3 * fake.OUTPUT
