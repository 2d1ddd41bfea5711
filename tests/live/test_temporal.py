"""The activity on a real Temporal server, with real worker processes.

Temporal's client is asyncio's, so it runs in a thread, and the tests stay on Trio.
"""

import asyncio
import concurrent.futures
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest
import trio
from temporalio.client import Client, WorkflowFailureError
from temporalio.exceptions import CancelledError
from temporalio.worker import Worker

from tests.live.temporal_workflow import RunFlow
from tests.support import procs
from tests.support.server import PARK, chat_calls, chat_delta, chat_text, error, serve
from trio_agents import Agent, Completed, Token, ToolStarted
from trio_agents.processes import open_command
from trio_agents.store import Stopped, Store
from trio_agents.testing import ScriptedModel


def temporal_cli():
    if found := shutil.which("temporal"):
        return found
    prefix = Path.home() / ".cache/trio-agents-live/temporal"
    if not (prefix / "bin/temporal").exists():
        if not shutil.which("micromamba"):
            pytest.fail("Put Temporal's CLI on PATH, or micromamba to install it with.")
        install = ["micromamba", "create", "-yq", "-p", prefix, "-c", "conda-forge"]
        subprocess.run([*install, "temporalio-cli"], check=True, timeout=600)
    return prefix / "bin/temporal"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    argv = [temporal_cli(), "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}"]
    env = {"HOME": tmp_path_factory.mktemp("home"), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with subprocess.Popen([*argv, "--log-level=error"], env=env) as server:
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def temporal(address):
    """A client and its loop, which also has the worker for workflows."""
    ready = concurrent.futures.Future()

    async def main():
        deadline, stop = time.monotonic() + 60, asyncio.Event()
        while True:
            try:
                client = await Client.connect(address)
                async with Worker(client, task_queue="workflows", workflows=[RunFlow]):
                    ready.set_result((client, asyncio.get_running_loop(), stop))
                    return await stop.wait()
            except RuntimeError as failure:
                if time.monotonic() > deadline:
                    return ready.set_exception(failure)
                await asyncio.sleep(0.2)

    thread = threading.Thread(target=asyncio.run, args=[main()], daemon=True)
    thread.start()
    client, loop, stop = ready.result(90)
    yield client, loop
    loop.call_soon_threadsafe(stop.set)
    thread.join(30)


class Cluster:
    def __init__(self, address, client, loop, folder):
        self.address, self.client, self.loop, self.folder = address, client, loop, folder
        self.queue = uuid.uuid4().hex

    async def do(self, coroutine):
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        return await trio.to_thread.run_sync(future.result, 60)

    @contextlib.asynccontextmanager
    async def worker(self, model):
        argv = [sys.executable, "-m", "tests.live.temporal_worker"]
        argv += [self.address, self.queue, self.folder, model.url]
        async with open_command(argv, cwd=Path(__file__).parents[2]) as worker:
            assert await anext(worker.lines, None) == b"ready", worker.stderr
            yield worker

    async def start(self, flow, input="go", heartbeat_seconds=3):
        arguments = [flow, input, heartbeat_seconds]
        return await self.do(
            self.client.start_workflow(
                RunFlow.run, args=arguments, id=self.queue, task_queue="workflows"
            )
        )

    async def stored(self, handle, text):
        """Wait until the server holds a heartbeat with ``text`` in it."""
        with trio.fail_after(30):
            while True:
                pending = (await self.do(handle.describe())).raw_description.pending_activities
                if any(text in p.data for each in pending for p in each.heartbeat_details.payloads):
                    return
                await trio.sleep(0.1)

    def log(self):
        return [json.loads(line) for line in (self.folder / "log").read_text().splitlines()]


@pytest.fixture
def cluster(address, temporal, tmp_path):
    return Cluster(address, *temporal, tmp_path)


async def test_when_a_worker_is_killed_the_other_finishes_its_activity(cluster):
    async with (
        serve(chat_calls(("build", {}, "the_call")), chat_text("all built")) as model,
        cluster.worker(model) as one,
        cluster.worker(model) as other,
    ):
        handle = await cluster.start("builder")
        sleeper = await procs.read_pid(cluster.folder / "pid")
        await cluster.stored(handle, b"the_call")
        _, victim, key = cluster.log()[-1]
        [survivor] = {one.pid, other.pid} - {victim}
        (cluster.folder / "quick").touch()
        os.kill(victim, signal.SIGKILL)
        result = await cluster.do(handle.result())
        assert not procs.alive(sleeper)
    assert (result["output"], result["usage"]["requests"], len(model.requests)) == (
        "all built",
        2,
        2,
    )
    assert [step[:2] for step in cluster.log()] == [
        ["prepare", victim],
        ["build", victim],
        ["build", survivor],
    ]
    assert cluster.log()[-1][2] == key


async def test_cancelling_the_workflow_leaves_no_request_and_no_process(cluster):
    def reply(request):
        return (
            chat_calls(("build", {}))
            if "tools" in request.json
            else [chat_delta(content="a"), PARK]
        )

    async with serve(reply, repeat=True) as model, cluster.worker(model) as worker:
        handle = await cluster.start("both")
        sleeper = await procs.read_pid(cluster.folder / "pid")
        [parked] = await procs.until(lambda: [r for r in model.requests if r.parked.is_set()])
        await trio.sleep(5)  # past the heartbeat timeout, with no checkpoint
        assert len(cluster.log()) == 1 and procs.alive(sleeper) and not parked.closed.is_set()
        await cluster.do(handle.cancel())
        with pytest.raises(WorkflowFailureError) as caught:
            await cluster.do(handle.result())
        assert isinstance(caught.value.cause, CancelledError)
        assert not procs.alive(sleeper) and not procs.descendants(worker.pid)
        await procs.until(parked.closed.is_set, 1)
        assert procs.alive(worker.pid)


async def test_an_approval_outlasts_the_worker_that_asked_for_it(cluster):
    async with serve(chat_calls(("refund", {})), chat_text("done")) as model:
        async with cluster.worker(model):
            handle = await cluster.start("builder")
            with trio.fail_after(30):
                while not (pending := await cluster.do(handle.query(RunFlow.waiting))):  # noqa: ASYNC110
                    await trio.sleep(0.1)
        async with cluster.worker(model):
            await cluster.do(handle.signal(RunFlow.decide, args=[pending[0]["id"], True]))
            result = await cluster.do(handle.result())
    assert (pending[0]["name"], result["output"]) == ("refund", "done")
    assert [step for step, _, _ in cluster.log()] == ["prepare", "refund"]


async def test_a_failure_sends_the_heartbeat_that_throttling_held_back(cluster):
    (cluster.folder / "quick").touch()
    async with (
        serve(chat_calls(("build", {})), error(503), chat_text("done")) as model,
        cluster.worker(model),
    ):
        handle = await cluster.start("builder", heartbeat_seconds=120)
        assert (await cluster.do(handle.result()))["output"] == "done"
    assert [step for step, _, _ in cluster.log()] == ["prepare", "build"]


async def test_a_crash_repeats_nothing_that_had_finished(cluster):
    async with serve(chat_calls(("build", {})), chat_text("done")) as model:
        async with cluster.worker(model) as worker:
            # The worker holds its own heartbeats back for 6.4 seconds.
            handle = await cluster.start("builder", heartbeat_seconds=8)
            await procs.read_pid(cluster.folder / "pid")
            os.kill(worker.pid, signal.SIGKILL)
        (cluster.folder / "quick").touch()
        async with cluster.worker(model):
            await cluster.do(handle.result())
    assert [step for step, _, _ in cluster.log()] == ["prepare", "build", "build"]
    assert len(model.requests) == 2
    assert len({(step, key) for step, _, key in cluster.log()}) == 2


async def test_a_worker_that_has_lost_its_activity_starts_no_more_effects(cluster):
    calls = chat_calls(("build", {}))
    async with serve(calls, chat_text("done")) as model, cluster.worker(model) as frozen:
        handle = await cluster.start("builder")
        sleeper = await procs.read_pid(cluster.folder / "pid")
        os.kill(frozen.pid, signal.SIGSTOP)
        try:
            (cluster.folder / "quick").touch()
            async with cluster.worker(model):
                assert (await cluster.do(handle.result()))["output"] == "done"
            os.kill(sleeper, signal.SIGKILL)  # which ends its call of the tool
        finally:
            os.kill(frozen.pid, signal.SIGCONT)
        await procs.until(lambda: not procs.descendants(frozen.pid))
        await trio.sleep(1)
    assert len(model.requests) == 2


async def test_the_default_payload_limit_is_within_the_servers(cluster):
    async with serve() as model, cluster.worker(model):
        handle = await cluster.start("measure", "1999000")
        assert (await cluster.do(handle.result()))["output"] == 1_999_000
        handle = await cluster.start("measure", "2200000")
        with pytest.raises(WorkflowFailureError) as caught:
            await cluster.do(handle.result())
    assert "max_payload" in caught.value.cause.cause.message
    assert len(cluster.log()) == 2


def the_stored_job(cluster):
    """A watcher needs no more of the flow than the types in its events."""
    return Store(cluster.folder / "runs.db").bind(Agent("any", model=ScriptedModel()), "job")


async def test_with_a_store_a_large_run_survives_a_kill_and_is_watched_and_steered(cluster):
    job = the_stored_job(cluster)
    async with (
        serve(chat_calls(("build", {})), chat_text("all ", "built")) as model,
        cluster.worker(model) as one,
        cluster.worker(model) as other,
    ):
        handle = await cluster.start("stored", "3000000")
        await procs.read_pid(cluster.folder / "pid")
        _, victim, key = cluster.log()[-1]
        [survivor] = {one.pid, other.pid} - {victim}
        await job.send("Be brief")
        (cluster.folder / "quick").touch()
        os.kill(victim, signal.SIGKILL)
        async with job.watch() as watch:
            events = [event async for event in watch]
        result = await cluster.do(handle.result())
    assert (result["output"], result["snapshot"], len(model.requests)) == ("all built", None, 2)
    said = [
        each["content"] for each in model.requests[-1].json["messages"] if each["role"] == "user"
    ]
    assert said == ["3000000", "Be brief"]
    steps = [step[:2] for step in cluster.log()]
    assert steps == [["inflate", victim], ["build", victim], ["build", survivor]]
    assert cluster.log()[-1][2] == key
    assert "".join(event.text for event in events if isinstance(event, Token)) == "all built"
    assert ToolStarted in map(type, events)
    assert isinstance(events[-1], Completed)


@pytest.mark.parametrize("through", ["the store", "the workflow"])
async def test_with_a_store_a_run_is_stopped_from_either_side(cluster, through):
    job = the_stored_job(cluster)
    async with serve(chat_calls(("build", {}))) as model, cluster.worker(model):
        handle = await cluster.start("stored", "3000000")
        sleeper = await procs.read_pid(cluster.folder / "pid")
        if through == "the store":
            await job.stop()
            assert not procs.alive(sleeper)
        else:
            await cluster.do(handle.cancel())
        with pytest.raises(WorkflowFailureError):
            await cluster.do(handle.result())
        assert not procs.alive(sleeper)
    with pytest.raises(Stopped):
        await job.result()
    assert [step[0] for step in cluster.log()] == ["inflate", "build"]
