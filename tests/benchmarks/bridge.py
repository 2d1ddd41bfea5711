"""What `aio` adds: the same agent, read on Trio and from asyncio. CPU is that of all threads."""

import asyncio
import statistics
import threading
import time

import trio

from tests.benchmarks.clients import PROMPT
from tests.benchmarks.clients.ours import count_tokens, make_agent
from tests.benchmarks.report import Table, duration
from tests.benchmarks.server import Script
from trio_agents import Token, aio

# What is measured, the reply, streams at once, runs in each, units in a run, rounds, the target.
CPU = [
    ("CPU per token, 2,000-token burst", Script(2000), 1, 2, 2000, 15, 1.3),
    ("CPU per token, 100 streams at 20 ms a token", Script(100, 20), 100, 1, 100, 3, 1.3),
    ("CPU per one-token run", Script(), 1, 40, 1, 21, 1.5),
]
CHATS = 1000


async def _on_trio(agent, tokens, streams, runs):
    async def stream():
        for _ in range(runs):
            assert await count_tokens(agent) == tokens

    async with trio.open_nursery() as nursery:
        for _ in range(streams):
            nursery.start_soon(stream)


async def _on_asyncio(agent, tokens, streams, runs):
    async def stream():
        for _ in range(runs):
            count = 0
            async with aio.session(agent, PROMPT) as session:
                async for event in session:
                    if isinstance(event, Token):
                        count += 1
            assert count == tokens

    await asyncio.gather(*(stream() for _ in range(streams)))


async def _cpu_of(work):
    start = time.process_time()
    await work
    return time.process_time() - start


async def _cpu(table, origin):
    for measure, script, streams, runs, units, rounds, ceiling in CPU:
        job = make_agent(script.at(origin)), script.tokens, streams, runs
        await _on_asyncio(*job)  # to warm up, and to connect
        native, bridged = [], []
        for _ in range(rounds):  # in turns, so that neighbours meet the same noise
            native.append(await _cpu_of(aio.call(_on_trio, *job)))
            bridged.append(await _cpu_of(_on_asyncio(*job)))
        ratio = statistics.median(b / n for n, b in zip(native, bridged, strict=True))
        medians = [statistics.median(cpu) / (streams * runs * units) for cpu in (native, bridged)]
        cells = *map(duration, medians), f"{ratio:.2f}"
        table.row(measure, *cells, target=f"at most {ceiling}", holds=ratio <= ceiling)


async def _crowd(table, origin):
    job = make_agent(Script(10, 100).at(origin)), 10, CHATS, 1
    await aio.call(_on_trio, make_agent(Script(together=CHATS).at(origin)), 1, CHATS, 1)  # connect
    start = time.perf_counter()
    await aio.call(_on_trio, *job)
    native = time.perf_counter() - start

    start = time.perf_counter()
    chats = asyncio.create_task(_on_asyncio(*job))
    extra = 0
    while not chats.done():
        extra = max(extra, threading.active_count() - 1)
        await asyncio.wait([chats], timeout=0.05)
    await chats
    bridged = time.perf_counter() - start
    cells = duration(native), duration(bridged), f"{bridged / native:.2f}"
    table.row(f"{CHATS:,} one-second chats at once", *cells)
    table.row("Their extra threads", "", str(extra), "", target="1", holds=extra == 1)


def bridge(origin):
    table = Table("Measure", "On Trio", "Through aio", "Ratio")
    asyncio.run(_cpu(table, origin))
    asyncio.run(_crowd(table, origin))
    return table.held
