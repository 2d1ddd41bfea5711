"""How soon a block ends, how late other tasks run, and what a stalled reader holds."""

import functools
import gc
import random
import ssl
import statistics
import time
import tracemalloc

import httpx2
import trio

from tests.benchmarks import wire
from tests.benchmarks.clients import PROMPT
from tests.benchmarks.clients.ours import count_tokens, make_agent
from tests.benchmarks.report import Table, duration, figure
from tests.benchmarks.server import Script
from trio_agents import Token, parallel

TREES = 120


async def _cancel(flow, agents):
    """Seconds from ``cancel()``, in another task, to the end of a block whose agents all stream."""
    streaming, scope, cancelled = set(), trio.CancelScope(), None

    async def cancel_soon():
        nonlocal cancelled
        await trio.sleep(random.uniform(0, 0.005))
        cancelled = time.perf_counter()
        scope.cancel()

    async with trio.open_nursery() as nursery:
        with scope:
            async with flow.session(PROMPT) as session:
                async for event in session:
                    if isinstance(event, Token) and event.agent not in streaming:
                        streaming.add(event.agent)
                        if len(streaming) == agents:
                            nursery.start_soon(cancel_soon)
        assert scope.cancelled_caught
        return time.perf_counter() - cancelled


async def _cancel_bare(url, streams, tls):
    """The same for streams of bare httpx2, each on a client of its own."""

    async def read(task_status):
        async with (
            httpx2.AsyncClient(verify=tls, trust_env=False) as client,
            client.stream("POST", f"{url}/chat/completions", json={}) as response,
        ):
            task_status.started()
            async for _ in response.aiter_lines():
                pass

    async with trio.open_nursery() as nursery:
        async with trio.open_nursery() as starting:
            for _ in range(streams):
                starting.start_soon(nursery.start, read)
        await trio.sleep(random.uniform(0, 0.005))
        cancelled = time.perf_counter()
        nursery.cancel_scope.cancel()
    return time.perf_counter() - cancelled


async def _lateness(job):
    """How late each of another task's 10 ms timers fires while ``job`` runs."""
    late = []

    async def tick():
        while True:
            due = trio.current_time() + 0.01
            await trio.sleep_until(due)
            late.append(trio.current_time() - due)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(tick)
        await job()
        nursery.cancel_scope.cancel()
    return late


async def _latency(origin):
    table = Table("Measure", "Samples", "Median", "99th percentile", "Worst")

    def row(what, samples, limit, *, of_worst=False):
        figures = statistics.median(samples), _percentile(samples, 99), max(samples)
        target = f"{'worst' if of_worst else '99th'} under {limit} ms" if limit else ""
        holds = not limit or figures[2 if of_worst else 1] < limit / 1000
        table.row(what, f"{len(samples):,}", *map(duration, figures), target=target, holds=holds)

    for what, script in [("at 2 ms a token", Script(2000, 2)), ("in a burst", Script(10_000))]:
        agent = make_agent(script.at(origin))
        row(f"Cancel one agent, {what}", [await _cancel(agent, 1) for _ in range(500)], 5)

    url = Script(2000, 20).at(origin)
    teams = [
        parallel(*(make_agent(url, name=f"agent{team}.{n}") for n in range(10)))
        for team in range(10)
    ]
    tree = parallel(*teams)
    tls = ssl.create_default_context()
    samples = [(await _cancel(tree, 100), await _cancel_bare(url, 100, tls)) for _ in range(TREES)]
    ours, bare = zip(*samples, strict=True)
    row("Cancel 100 streams of bare httpx2", bare, None)
    row("Cancel a tree of 100 agents", ours, None)
    median = statistics.median(ours) / statistics.median(bare)
    tail = _percentile(ours, 99) / _percentile(bare, 99)
    cells = "The tree to the bare streams", "", f"{median:.2f}", f"{tail:.2f}", ""
    table.row(*cells, target="at most 1.1 and 1.5", holds=median <= 1.1 and tail <= 1.5)

    agent = make_agent(Script(100_000).at(origin))

    async def session():
        assert await count_tokens(agent) == 100_000

    async def run():
        assert await agent(PROMPT) == wire.WORD * 100_000

    for how, job in [("session", session), ("run", run)]:
        what = f"Lateness of a 10 ms timer, in a burst under `{how}()`"
        row(what, await _lateness(job), 20, of_worst=True)
    return table.held


def _percentile(samples, percent):
    return statistics.quantiles(samples, n=100, method="inclusive")[percent - 1]


async def _stall(agent, seconds):
    """Megabytes that a session holds when its reader has stopped at the first token."""
    gc.collect()
    tracemalloc.start()
    try:
        async with agent.session(PROMPT) as session:
            while not isinstance(await anext(session), Token):
                pass
            await trio.sleep(seconds)
            return tracemalloc.get_traced_memory()[0] / 1e6
    finally:
        tracemalloc.stop()


async def _stalled(origin):
    table = Table("Reply that waits", "Held after 1 s", "Held after 3 s")
    await make_agent(Script().at(origin))(PROMPT)  # what the first request imports is not held
    for tokens in (20_000, 200_000):
        stall = functools.partial(_stall, make_agent(Script(tokens).at(origin)))
        held = [await stall(1), await stall(3)]
        what = f"{tokens:,} tokens, {sum(map(len, wire.chat(tokens))) / 1e6:.0f} MB"
        cells = (f"{figure(megabytes)} MB" for megabytes in held)
        table.row(what, *cells, target="under 1 MB", holds=max(held) < 1)
    return table.held


def latency(origin):
    return trio.run(_latency, origin)


def stalled(origin):
    return trio.run(_stalled, origin)
