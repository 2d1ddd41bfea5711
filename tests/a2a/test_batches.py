"""A served flow whose requests go in batch jobs."""

import contextlib

import pytest
import trio

from tests.a2a.helpers import Caller, answer, simulated, state
from tests.services.fakes import FakeOpenAI
from tests.services.fakes.base import Refused
from tests.services.things import analyst
from trio_agents import Middleware, a2a
from trio_agents.a2a import _work
from trio_agents.middleware import open_batch

pytestmark = pytest.mark.slow


@contextlib.asynccontextmanager
async def calling(fake, store, wait=True, others=()):
    async with (
        open_batch(wait=wait, gather=0.5, poll=1) as batch,
        a2a.serve(analyst(fake), url="http://a", store=store, middleware=[batch, *others]) as app,
    ):
        yield Caller(app)


@pytest.mark.parametrize("is_stored", [False, True])
async def test_a_task_waits_for_its_job_as_no_caller_could_resume_it(is_stored, autojump_clock):
    fake = FakeOpenAI()
    async with calling(fake, simulated() if is_stored else None, wait=False) as caller:
        for text in "one", "two":
            assert answer(await caller.send(text, contextId="c")).startswith("You asked")
    assert len(fake.jobs) == 2 and not fake.leftovers()


async def test_a_task_that_fails_lets_go_of_its_job_and_its_context_goes_on(autojump_clock):
    fake = FakeOpenAI()
    fake.fail("poll", 401)
    async with calling(fake, simulated()) as caller:
        assert state(await caller.send("one", contextId="c")) == "FAILED"
        assert answer(await caller.send("two", contextId="c")).startswith("You asked")
    assert [job.cancelled for job in fake.jobs.values()] == [True, False]
    assert not fake.leftovers()


async def test_a_job_is_paid_for_once_across_a_deploy(autojump_clock, tmp_path):
    fake, where = FakeOpenAI(polls_to_end=100), str(tmp_path / "tasks.db")
    task = await left_by_a_deploy(fake, where)
    fake.polls_to_end = 1
    async with calling(fake, simulated(where)) as new:
        await new.stream("SubscribeToTask", id=task["id"])
        assert answer(await new.call("GetTask", id=task["id"])) == "You asked: one"
    assert len(fake.jobs) == 1 and not fake.leftovers()


async def left_by_a_deploy(fake, where):
    async with calling(fake, simulated(where)) as old:
        task = await old.send("one", wait=False, contextId="c")
        await trio.sleep(2)
    return task


@pytest.mark.parametrize("is_refused", [False, True])
async def test_cancelling_a_task_that_nobody_holds_cancels_its_job(
    is_refused, autojump_clock, tmp_path, monkeypatch, caplog
):
    def refuse(*_):
        raise Refused(403, "Not now.")

    fake, where = FakeOpenAI(polls_to_end=100), str(tmp_path / "tasks.db")
    task = await left_by_a_deploy(fake, where)
    with monkeypatch.context() as patch:
        patch.setattr(_work._TaskWorker, "open", lambda _: contextlib.nullcontext())
        if is_refused:
            patch.setattr(fake, "cancel", refuse)
        async with calling(fake, simulated(where)) as new:
            assert state(await new.call("CancelTask", id=task["id"])) == "CANCELED"
    assert bool(fake.leftovers()) == ("Not now" in caplog.text) == is_refused
    fake.polls_to_end = 2
    async with calling(fake, simulated(where)) as new:
        assert answer(await new.send("two", contextId="c")).startswith("You asked")
    assert not fake.leftovers()


class Aborting(Middleware):
    async def stage(self, ctx, input, proceed):
        async def abort():
            await trio.sleep(3)
            await ctx.abort(ValueError("Enough."))

        async with trio.open_nursery() as nursery:
            if input != "two":
                nursery.start_soon(abort)
            return await proceed(input)


@pytest.mark.parametrize("is_inherited", [False, True])
@pytest.mark.parametrize("is_followed_at_once", [False, True])
async def test_a_task_that_is_aborted_lets_go_of_its_job_and_its_context_goes_on(
    is_inherited, is_followed_at_once, autojump_clock, tmp_path
):
    fake, where = FakeOpenAI(polls_to_end=30), str(tmp_path / "tasks.db")
    task = await left_by_a_deploy(fake, where) if is_inherited else None
    async with calling(fake, simulated(where), others=[Aborting()]) as caller:
        task = task or await caller.send("one", wait=False, contextId="c")
        if not is_followed_at_once:
            await trio.sleep(10)
            assert len(fake.jobs) == 1 and not fake.leftovers()
        assert answer(await caller.send("two", contextId="c")).startswith("You asked")
        assert await caller.state(task) == "FAILED"
    assert [job.cancelled for job in fake.jobs.values()] == [True, False]
    assert not fake.leftovers()
