"""Submitted runs in real processes, which are killed, redeployed and told to stop."""

import asyncio
import collections
import contextlib
import multiprocessing
import random

import pytest
import trio

from tests.live.background_worker import STEPS, make_flows, serve
from tests.live.postgres import postgres  # noqa: F401
from tests.support import procs, server
from trio_agents import Failed, Token, aio
from trio_agents.store import Stopped, Store


@pytest.fixture(params=["sqlite", "postgresql"])
def where(request, tmp_path):
    if request.param == "postgresql":
        return request.getfixturevalue("postgres").new_database()
    return f"sqlite:///{tmp_path / 'runs.db'}"


@pytest.fixture
def start():
    """Starts a serving process."""
    context = multiprocessing.get_context("forkserver")  # so that the imports are done once
    context.set_forkserver_preload([serve.__module__, "psycopg", "sqlalchemy.dialects.postgresql"])

    async def start(*arguments):
        ours, theirs = map(stack.enter_context, context.Pipe())
        process = context.Process(target=serve, args=(theirs, *arguments))
        await trio.to_thread.run_sync(process.start)
        theirs.close()
        stack.callback(process.join)
        stack.callback(process.kill)
        assert await trio.to_thread.run_sync(ours.recv) == "ready"
        return process

    with contextlib.ExitStack() as stack:
        yield start


async def test_three_processes_finish_every_run_through_kills_and_deploys(where, start, tmp_path):
    chance, store, (flow, _) = random.Random(30), Store(where), make_flows(tmp_path)
    jobs = [store.bind(flow, str(number)) for number in range(300)]
    for number, job in enumerate(jobs):
        await job.submit([number, 0])
    serving = [await start(loop, where, tmp_path) for loop in ("trio", "asyncio", "trio")]
    killed = set()
    for mishap in chance.sample(["kill", "terminate"] * 4, 8):
        await trio.sleep(chance.uniform(0.3, 0.7))
        victim = serving.pop(chance.randrange(3))
        getattr(victim, mishap)()
        serving.append(await start(chance.choice(["trio", "asyncio"]), where, tmp_path))
        await trio.to_thread.run_sync(victim.join)
        if mishap == "kill":
            killed.add(victim.pid)
        else:
            assert victim.exitcode == 0
    assert [(await job.result()).output for job in jobs] == [[n, STEPS] for n in range(300)]

    began = collections.defaultdict(list)
    for line in (tmp_path / "log").read_text().splitlines():
        pid, number, step, key = line.split()
        began[int(number)].append((int(pid), int(step), key))
    repeats = 0
    for steps in began.values():
        assert len({key for _, _, key in steps}) == STEPS
        for (pid, *step), (_, *following) in zip(steps, steps[1:], strict=False):  # noqa: RUF007
            repeats += step == following
            assert following[0] == step[0] + 1 or (step == following and pid in killed)
    assert len(began) == 300
    assert 0 < repeats <= 10 * len(killed)


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
async def test_stop_returns_once_the_request_and_the_processes_are_gone(
    where, start, tmp_path, loop
):
    _, flow = make_flows(tmp_path)
    job = Store(where).bind(flow, "job")

    async def on_trio():
        await job.submit("Go")
        async with job.watch() as events:
            async for event in events:
                if isinstance(event, Token):
                    await procs.read_pid(tmp_path / "pid")
                    await job.stop()
                    check()
        return event

    async def on_asyncio():
        await aio.call(job.submit, "Go")
        async with aio.enter(job.watch()) as events:
            async for event in events:
                if isinstance(event, Token):
                    await aio.call(procs.read_pid, tmp_path / "pid")
                    await aio.call(job.stop)
                    check()
        return event

    def check():
        assert not procs.alive(int((tmp_path / "pid").read_text()))
        assert model.requests[0].closed.is_set()

    async with server.serve([server.chat_delta(content="So"), server.PARK]) as model:
        process = await start(loop, where, tmp_path, model.url)
        if loop == "trio":
            last = await on_trio()
        else:
            last = await trio.to_thread.run_sync(asyncio.run, on_asyncio())
    assert (type(last), type(last.error), len(model.requests)) == (Failed, Stopped, 1)
    assert process.is_alive()
