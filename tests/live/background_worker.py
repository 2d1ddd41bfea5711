"""A process that serves runs until ``SIGTERM``, on Trio or through `aio`."""

import asyncio
import os
import signal
from pathlib import Path

import trio

from trio_agents import Agent, Context, aio, stage
from trio_agents.models import OpenAIChat
from trio_agents.processes import run_command
from trio_agents.store import Store

STEPS = 3
LEASE = 3


def make_flows(folder, url="http://unused.invalid"):
    """The first notes in ``<folder>/log`` when each step begins. The second never ends."""

    def note(*words):
        with Path(folder, "log").open("a") as log:
            print(os.getpid(), *words, file=log)

    @stage
    async def step(value: list[int], ctx: Context) -> list[int]:
        number, done = value
        note(number, done, ctx.idempotency_key)
        await trio.sleep(0.2)
        return [number, done + 1]

    @stage
    async def command(text: str) -> str:
        await run_command("setsid sleep 300 & echo $! > pid; wait", cwd=folder)
        return text

    writer = Agent("writer", model=OpenAIChat("test-model", base_url=f"{url}/v1", api_key="dummy"))
    return (step >> step >> step).named("steps"), (writer / command).named("endless")


def serve(pipe, loop, where, *arguments):
    block = Store(where, lease=LEASE).serve(*make_flows(*arguments), limit=10, drain=30)

    async def on_trio():
        with trio.open_signal_receiver(signal.SIGTERM) as signals:
            async with block:
                pipe.send("ready")
                await anext(signals)

    async def on_asyncio():
        told = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told.set)
        async with aio.enter(block):
            pipe.send("ready")
            await told.wait()

    trio.run(on_trio) if loop == "trio" else asyncio.run(on_asyncio())
