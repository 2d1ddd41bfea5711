"""How fast a store goes in a process that has no CPU to spare."""

import itertools
import sys
import tempfile
import threading

import trio

from tests.benchmarks.report import Table, figure
from trio_agents import stage
from trio_agents.store import Store

RUNS_AT_ONCE = 20
SECONDS, MOST_SECONDS = 6, 300
SHORT_INTERVAL = 0.0001
# What else goes on, and its numbers of tasks and of threads.
LOADS = [
    ("Nothing", 0, 0),
    ("80 busy Trio tasks", 80, 0),
    ("One busy thread", 0, 1),
    ("Two busy threads", 0, 2),
]


@stage
async def step(number: int) -> int:
    return number


async def _runs_a_second(store, tasks, threads):
    keys, done = itertools.count(), []
    stop = threading.Event()

    async def run_again_and_again():
        while True:
            await store.bind(step >> step >> step, f"key {next(keys)}").run(1)
            done.append(trio.current_time())

    async def busy_task():
        while True:
            sum(range(10_000))
            await trio.lowlevel.checkpoint()

    def busy_thread():
        while not stop.is_set():
            sum(range(100))

    async with trio.open_nursery() as nursery:
        for function in [run_again_and_again] * RUNS_AT_ONCE + [busy_task] * tasks:
            nursery.start_soon(function)
        for _ in range(threads):
            nursery.start_soon(trio.to_thread.run_sync, busy_thread)
        try:
            # The runs end in waves, as they share their commits. So count whole waves.
            with trio.fail_after(MOST_SECONDS):
                while len(done) < 3 * RUNS_AT_ONCE:  # noqa: ASYNC110
                    await trio.sleep(SECONDS)
            counted = len(done) // RUNS_AT_ONCE * RUNS_AT_ONCE
            return (counted - RUNS_AT_ONCE) / (done[counted - 1] - done[RUNS_AT_ONCE - 1])
        finally:
            stop.set()
            nursery.cancel_scope.cancel()


def _rate(interval, tasks, threads):
    sys.setswitchinterval(interval)
    with tempfile.TemporaryDirectory() as folder:
        return trio.run(_runs_a_second, Store(f"{folder}/agents.db"), tasks, threads)


def store_load(origin):
    shortened = f"With `sys.setswitchinterval({SHORT_INTERVAL})`"
    table = Table("Beside the runs", "Runs a second", shortened)
    intervals = [sys.getswitchinterval(), SHORT_INTERVAL]
    for name, tasks, threads in LOADS:
        table.row(name, *(figure(_rate(interval, tasks, threads)) for interval in intervals))
    return True
