"""What a page's posts do with the batch jobs that its thread owns."""

import contextlib
from unittest import mock

import pytest
import trio

from tests.services.fakes import FakeOpenAI
from tests.services.things import analyst
from tests.store.helpers import put_on_trios_clock
from tests.web.site import AiSdk, Site, said
from trio_agents import ProviderError, RunPaused, stage
from trio_agents.middleware import Blocked, Guard, open_batch
from trio_agents.store import _worker


@pytest.fixture
def site(tmp_path):
    site = Site(AiSdk(), tmp_path / "db")
    put_on_trios_clock(site.store)
    return site


@pytest.fixture
def fake():
    return FakeOpenAI(polls_to_end=6)


@stage
async def first(text: str) -> str:
    """A step that is committed before an agent, or its guard, has the input."""
    return text


@contextlib.asynccontextmanager
async def batching(site, flow):
    async with open_batch(gather=0) as batch:
        site.serve(flow, middleware=[batch])
        yield


async def leave_a_job(site, fake, flow, state="queued"):
    """The thread is in that state, and owns a job that is running."""
    if state == "paused":
        site.serve(flow)
        async with open_batch(wait=False) as batch:
            with pytest.raises(RunPaused):
                await site.chat.thread("ada", "t").run("One", middleware=[batch])
    elif state == "failed":
        fake.fail("poll", 403)
        async with batching(site, flow):
            await site.say("One")
    else:  # as by a deploy
        async with batching(site, flow), site.chat.serve():
            with trio.move_on_after(1):
                await site.say("One")
        await trio.sleep(5)
    if state == "stopped":
        fake.fail("cancel", 403)
        with pytest.raises(ProviderError):
            await site.chat.stop("ada", "t")
    site.serve(flow)
    [job] = fake.jobs.values()
    assert not job.cancelled and await owned(site)
    return job


async def owned(site):
    snapshot = await site.chat.thread("ada", "t").snapshot()
    return snapshot and snapshot.jobs


@pytest.mark.parametrize("state", ["paused", "failed", "stopped"])
async def test_a_new_message_cancels_them(site, fake, autojump_clock, state):
    job = await leave_a_job(site, fake, analyst(fake), state)
    assert (said(await site.say("Two")), job.cancelled) == ("You asked: Two", True)


@pytest.mark.parametrize("refusals", [0, 1, 2])
async def test_a_refusal_to_cancel_does_not_fail_the_post(
    site, fake, autojump_clock, caplog, refusals
):
    job = await leave_a_job(site, fake, analyst(fake))
    fake.fail("cancel", 403, times=refusals)
    # So that the post comes before the worker has taken the reply up.
    with mock.patch.object(_worker.Worker, "claim", mock.AsyncMock()):
        async with site.chat.serve():
            assert said(await site.say("Two")) == "You asked: Two"
    assert (job.cancelled, job.id in caplog.text) == (refusals < 2, refusals == 2)


async def test_a_job_that_no_model_of_the_flow_can_cancel_is_named_in_the_log(
    site, fake, autojump_clock, caplog
):
    hidden = analyst(fake)

    @stage(conversation=None)
    async def ask(text: str) -> str:
        return await hidden(text)

    job = await leave_a_job(site, fake, ask, "failed")
    assert said(await site.say("Two")) == "You asked: Two"
    assert f"{job.id} at openai" in caplog.text and "names no model" in caplog.text


@pytest.mark.parametrize("state", ["failed", "stopped"])
async def test_a_copy_of_its_post_collects_a_job(site, fake, autojump_clock, state):
    job = await leave_a_job(site, fake, flow := analyst(fake), state)
    async with batching(site, flow):
        assert said(await site.say("One")) == "You asked: One"
    assert (len(fake.jobs), job.cancelled) == (1, False)


async def test_a_run_that_is_put_back_no_longer_owns_a_cancelled_job(site, fake, autojump_clock):
    def refuse(text):
        raise Blocked("No.")

    job = await leave_a_job(site, fake, flow := first >> analyst(fake), "stopped")
    site.serve(flow, middleware=[Guard(input=refuse)])
    await site.say("Two")
    assert (job.cancelled, await owned(site)) == (True, ())


async def test_a_post_that_is_cancelled_meanwhile_leaves_no_dead_job(site, fake, autojump_clock):
    job = await leave_a_job(site, fake, analyst(fake), "stopped")
    handle = fake.handle

    async def slowly(*request):
        await trio.sleep(2)
        return await handle(*request)

    fake.handle = slowly
    with trio.move_on_after(1):
        await site.say("Two")
    assert (job.cancelled, await owned(site)) == (True, ())


async def test_a_post_that_is_refused_leaves_them(site, fake, autojump_clock):
    job = await leave_a_job(site, fake, flow := first >> analyst(fake), "failed")
    site.serve(flow.timeout(600))
    assert (await site.post(site.protocol.regenerate("One"))).status == 409
    assert not job.cancelled and await owned(site)
