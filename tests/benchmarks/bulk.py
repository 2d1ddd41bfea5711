"""Whether `each` takes more memory for more items."""

import ctypes
import gc
import statistics
import tempfile
from pathlib import Path

import trio

from tests.benchmarks.report import Table, duration, figure
from trio_agents import Budget, stage
from trio_agents.store import Store

FEW, MANY = 10_000, 100_000
SLACK = 2e6  # bytes, which is about 20 for each further item


@stage
async def shout(text: str) -> str:
    if text.startswith("13 "):
        raise ValueError(text)
    return text.upper()


def _resident():
    """Without what has been freed, and which the allocator's threads would keep for later."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


async def _measure(each):
    """The memory after few items and after many, and the time for one.

    Each is the median of 20 readings, since the items in flight move it by a few megabytes.
    """
    texts = (f"{number % 100} {number} {'word ' * 200}" for number in range(MANY))
    sizes, count, began = ([], []), 0, trio.current_time()
    async with each(texts, limit=32, budget=Budget(requests=1)) as results:
        async for _ in results:
            count += 1
            if count % 250 == 0 and (FEW - 5000 < count <= FEW or count > MANY - 5000):
                paused = trio.current_time()
                sizes[count > FEW].append(_resident())
                began += trio.current_time() - paused
    return *map(statistics.median, sizes), (trio.current_time() - began) / MANY


def bulk(origin):
    table = Table("Items of a generator", f"At {FEW:,}", f"At {MANY:,}", "Time for one")
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder, "bulk.db"))

        def stored(texts, **options):
            return store.each(shout, texts, key=lambda text: text.split()[1], **options)

        for name, each in {"`flow.each`": shout.each, "`store.each`": stored}.items():
            few, many, seconds = trio.run(_measure, each)
            sizes = [f"{figure(size / 1e6)} MB" for size in (few, many)]
            target = f"under {SLACK / 1e6:.0f} MB more"
            table.row(name, *sizes, duration(seconds), target=target, holds=many - few < SLACK)
    return table.held
