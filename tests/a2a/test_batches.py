"""A served flow whose requests go in batch jobs."""

import contextlib

import pytest
import trio

from tests.a2a.helpers import Caller, answer, simulated, state
from tests.services.fakes import FakeOpenAI
from tests.services.things import analyst
from trio_agents import a2a
from trio_agents.middleware import open_batch


@contextlib.asynccontextmanager
async def calling(fake, store, wait=True):
    async with (
        open_batch(wait=wait, gather=0.5, poll=1) as batch,
        a2a.serve(analyst(fake), url="http://a", store=store, middleware=[batch]) as app,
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
    async with calling(fake, simulated(where)) as old:
        task = await old.send("one", wait=False)
        await trio.sleep(2)
    fake.polls_to_end = 1
    async with calling(fake, simulated(where)) as new:
        await new.stream("SubscribeToTask", id=task["id"])
        assert answer(await new.call("GetTask", id=task["id"])) == "You asked: one"
    assert len(fake.jobs) == 1 and not fake.leftovers()
