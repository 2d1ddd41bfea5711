"""What `stop` does with a run's batch jobs. Each `Store` stands for a process."""

import contextlib

import pytest
import trio

from tests.services.fakes import FakeOpenAI
from tests.services.fakes.base import Refused
from tests.services.things import analyst
from tests.store.helpers import put_on_trios_clock
from tests.support.helpers import agent
from trio_agents import ContinuationError, ProviderError, RunPaused, stage
from trio_agents.middleware import open_batch
from trio_agents.store import Stopped, Store
from trio_agents.web import Chat


@pytest.fixture
def process(where):
    def make():
        store = Store(where)
        put_on_trios_clock(store)
        return store

    return make


def hidden(agent):
    """A function, so that nobody can tell from the flow which model it uses."""

    @stage
    async def ask(text: str) -> str:
        return await agent(text)

    return ask


@contextlib.asynccontextmanager
async def serving(store, flow, **options):
    async with open_batch(**options) as batch, store.serve(flow, middleware=[batch]):
        yield


@pytest.mark.parametrize("is_inherited", [False, True])
async def test_stop_returns_once_the_holder_has_cancelled_its_jobs(
    process, autojump_clock, is_inherited
):
    fake = FakeOpenAI(polls_to_end=99)
    handle = fake.handle

    async def slowly(*request):
        await trio.sleep(1)
        return await handle(*request)

    fake.handle = slowly
    flow = hidden(analyst(fake))
    job = process().bind(flow, "job")
    await job.submit("q")
    if is_inherited:
        async with serving(process(), flow, wait=False):
            with pytest.raises(RunPaused):
                await job.result()
        await job.submit()
    async with serving(process(), flow):
        await trio.sleep(20)
        assert set(fake.jobs) <= set(fake.leftovers()) and len(fake.jobs) == 1
        await job.stop()
        assert not fake.leftovers() and not (await job.snapshot()).jobs
    await job.delete()


async def paused_for_a_job(process, flow):
    job = process().bind(flow, "job")
    await job.submit("q")
    async with serving(process(), flow, wait=False):
        with pytest.raises(RunPaused):
            await job.result()
    return job


async def test_stop_cancels_the_jobs_of_a_run_that_nobody_holds(process, autojump_clock):
    fake = FakeOpenAI(polls_to_end=2)
    flow = analyst(fake).timeout(3600)
    job = await paused_for_a_job(process, flow)
    await job.stop()
    assert not fake.leftovers() and not (await job.snapshot()).jobs
    with pytest.raises(Stopped):
        await job.result()
    async with serving(process(), flow, poll=1):
        await job.submit()
        assert (await job.result()).output == "You asked: q"
    assert len(fake.jobs) == 2


async def test_stop_cancels_a_job_that_a_deploy_has_left_running(process, autojump_clock):
    fake = FakeOpenAI(polls_to_end=99)
    flow = analyst(fake)
    job = process().bind(flow, "job")
    await job.submit("q")
    async with serving(process(), flow, gather=0):
        await trio.sleep(1)
    assert [each.cancelled for each in fake.jobs.values()] == [False]
    await job.stop()
    assert not fake.leftovers() and not (await job.snapshot()).jobs


async def test_a_job_that_could_not_be_cancelled_is_left_for_another_stop(process, autojump_clock):
    fake = FakeOpenAI(polls_to_end=99)
    job = await paused_for_a_job(process, analyst(fake))

    def refuse(*_):
        raise Refused(403, "Not now.")

    fake.cancel = refuse
    with pytest.raises(ProviderError, match="Not now"):
        await job.stop()
    assert (await job.status()).state == "stopped" and (await job.snapshot()).jobs
    del fake.cancel
    await job.stop()
    assert not fake.leftovers()


async def test_stop_says_so_if_it_has_no_key_for_a_job(process, autojump_clock):
    fake = FakeOpenAI(polls_to_end=99)
    job = await paused_for_a_job(process, hidden(analyst(fake)))
    with pytest.raises(ContinuationError, match=r"stopped, but .* store\.bind\(agent, key\)"):
        await job.stop()
    await process().bind(analyst(fake), "job").stop()
    assert not fake.leftovers()
    await job.delete()


@pytest.mark.parametrize("is_earlier", [False, True])
@pytest.mark.parametrize("names_the_reply", [False, True])
async def test_a_chat_stops_the_jobs_of_a_reply_that_nobody_holds(
    process, autojump_clock, names_the_reply, is_earlier
):
    fake = FakeOpenAI(polls_to_end=99)
    chat = Chat(flow := analyst(fake), process())
    async with open_batch(wait=False) as batch:
        with pytest.raises(RunPaused):
            await chat.thread("ada", "t").run("q", middleware=[batch])
    if is_earlier:
        chat = Chat(agent("new", "Hi"), process(), earlier=[flow])
    reply = (await chat.history("ada", "t"))[-1]
    await chat.stop("ada", "t", run_id=reply["id"] if names_the_reply else None)
    assert len(fake.jobs) == 1 and not fake.leftovers()
    await chat.thread("ada", "t").delete()
