"""A worker: ``python -m tests.live.temporal_worker <address> <queue> <folder> <model URL>``.

Each step notes itself in ``<folder>/log``.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import trio
from temporalio.client import Client
from temporalio.worker import Worker

from trio_agents import Agent, Context, stage, tool
from trio_agents.models import OpenAIChat
from trio_agents.processes import run_command
from trio_agents.store import Store
from trio_agents.temporal import activity

address, queue, folder, url = sys.argv[1:]
model = OpenAIChat("test-model", base_url=f"{url}/v1", api_key="dummy", retries=0)


def note(step, ctx):
    with Path(folder, "log").open("a") as log:
        print(json.dumps([step, os.getpid(), ctx.idempotency_key]), file=log)


@stage
async def prepare(text: str, ctx: Context) -> str:
    note("prepare", ctx)
    return text.upper()


@tool
async def build(ctx: Context) -> str:
    """Takes for ever, unless the file ``quick`` exists."""
    note("build", ctx)
    await run_command("test -e quick || { setsid sleep 300 & echo $! > pid; wait; }", cwd=folder)
    return "built"


@tool(needs_approval=True)
async def refund(ctx: Context) -> str:
    note("refund", ctx)
    return "refunded"


@stage
async def inflate(size: str, ctx: Context) -> str:
    note("inflate", ctx)
    return "x" * int(size)


@stage
async def measure(text: str) -> int:
    await trio.sleep(3)  # so that the heartbeat is sent
    return len(text)


@stage
async def shrink(text: str) -> str:
    return str(len(text))


builder = Agent("builder", model=model, tools=[build, refund])
activities = [
    activity(prepare >> builder),
    activity(builder / Agent("writer", model=model), name="both"),
    activity(inflate >> measure),
    activity(
        inflate >> shrink >> builder, name="stored", store=Store(Path(folder, "runs.db"), lease=2)
    ),
]


async def main():
    worker = Worker(await Client.connect(address), task_queue=queue, activities=activities)
    print("ready", flush=True)
    await worker.run()


asyncio.run(main())
