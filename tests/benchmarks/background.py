"""What it costs to serve runs, and how soon other processes learn of them."""

import contextlib
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import trio

from tests.benchmarks import wire
from tests.benchmarks.clients import PROMPT
from tests.benchmarks.clients.ours import count_tokens, make_agent
from tests.benchmarks.report import Table, duration
from tests.benchmarks.server import Script
from tests.benchmarks.storage import isolate
from tests.live import postgres
from trio_agents import Context, Progress, Token, stage
from trio_agents.store import Store

RUNS, TOKENS, GAP_MS = 500, 300, 100
_FORK = multiprocessing.get_context("fork")


async def _cpu_of_a_crowd(url, where):
    agent = make_agent(url)

    async def plain(number):
        assert await count_tokens(agent) == TOKENS

    async def served(number):
        job = store.bind(agent, str(number))
        await job.submit(PROMPT)
        async with job.watch() as events:
            text = "".join([event.text async for event in events if isinstance(event, Token)])
        assert text == wire.WORD * TOKENS

    store = where and Store(where)
    async with store.serve(agent, limit=RUNS) if where else contextlib.nullcontext():
        start = time.process_time()
        async with trio.open_nursery() as nursery:
            for number in range(RUNS):
                nursery.start_soon(served if where else plain, number)
        return time.process_time() - start


@stage
async def wait(seconds: float, ctx: Context) -> float:
    await ctx.emit(time.time())
    await trio.sleep(seconds)
    return seconds


_WAITS = wait.map(limit=1)


async def _serve(url, where, told):
    async with Store(where).serve(make_agent(url), _WAITS):
        await trio.to_thread.run_sync(told.wait)


@contextlib.contextmanager
def _serving(url, where):
    told = _FORK.Event()
    process = _FORK.Process(target=lambda: trio.run(_serve, url, where, told))
    process.start()
    try:
        yield
    finally:
        told.set()
        process.join()


async def _delay_of_a_token(url, where):
    """A row gives its tokens the time of its first, so this is the longest wait in each row."""
    job = Store(where).bind(make_agent(url), "tokens")
    await job.submit(PROMPT)
    async with job.watch() as events:
        return statistics.median(
            [time.time() - event.time async for event in events if isinstance(event, Token)]
        )


async def _deploy_and_stop(where):
    job, left = Store(where).bind(_WAITS, "deployed"), time.time()
    async with job.watch() as events:
        async for event in events:
            if isinstance(event, Progress) and event.value > left:
                handover = event.value - left
                break
    start = time.time()
    await job.stop()
    return handover, time.time() - start


async def _idle(where):
    async with Store(where).serve(_WAITS):
        await trio.sleep(1)
        start = time.process_time()
        await trio.sleep(10)
        return (time.process_time() - start) / 10


def _in_a_process(function, *arguments):
    with ProcessPoolExecutor(1, _FORK, isolate) as process:
        return process.submit(trio.run, function, *arguments).result()


def _handover(url, where):
    """From one block's end to the run's next step in another; and then how long `stop` takes."""
    job = Store(where).bind(_WAITS, "deployed")
    trio.run(job.submit, [0.05] * 1000)
    with contextlib.ExitStack() as later:
        with _serving(url, where):
            time.sleep(2)
            later.enter_context(_serving(url, where))
            time.sleep(2)
        return trio.run(_deploy_and_stop, where)


def background(origin):
    crowd = Script(tokens=TOKENS, gap_ms=GAP_MS).at(origin)
    url = Script(tokens=200, gap_ms=30).at(origin)
    plain = _in_a_process(_cpu_of_a_crowd, crowd, None)
    columns = []
    with tempfile.TemporaryDirectory() as folder, postgres.serving() as server:
        for where in f"{folder}/runs.db", server.new_database():
            ratio = _in_a_process(_cpu_of_a_crowd, crowd, where) / plain
            idle = _in_a_process(_idle, where)
            with _serving(url, where):
                delay = trio.run(_delay_of_a_token, url, where)
            columns.append((ratio, idle, delay, *_handover(url, where)))
    table = Table("Background runs", "SQLite", "PostgreSQL")
    rows = [
        (f"CPU of {RUNS} watched runs, to that of as many sessions", "{:.2f}".format, 2),
        ("An idle block's share of a core", "{:.2%}".format, 0.01),
        ("A token to a watcher in another process, at the median", duration, 0.25),
        ("From a deploy to the run's next step in another process", duration, 1),
        ("`stop` from another process", duration, 2),
    ]
    for (what, show, most), figures in zip(rows, zip(*columns, strict=True), strict=True):
        target = f"at most {show(most)}"
        table.row(what, *map(show, figures), target=target, holds=max(figures) <= most)
    return table.held
