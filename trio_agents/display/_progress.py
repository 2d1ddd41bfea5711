"""A bar for the items of an ``each`` block."""

from __future__ import annotations

import contextlib
import datetime
import sys
import threading
from collections.abc import Iterator
from typing import Any

from trio_agents._extras import needs_extra
from trio_agents._stages.each import Each
from trio_agents._values import checks
from trio_agents.display._text import spent

with needs_extra("display"):
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

_FRAME_SECONDS = 0.1
_LINE_SECONDS = 10.0


@contextlib.contextmanager
def progress(
    results: Each[Any, Any], total: int | None = None, *, console: Console | None = None
) -> Iterator[None]:
    """A block that shows how many items have been read, the failures, the cost and the time left.

    Where there is no terminal, it writes a line every ten seconds, and one at the end.

    The time left goes by the pace of new items and how often they come. The cost includes the items
    of earlier passes.

    :param results: What ``flow.each`` or ``store.each`` gives, on Trio or through `aio.enter`.
    :param total: How many items there are, if they have no ``len``.
    :param console: Where to draw. The default is standard error.
    """
    checks.instance("progress()", results, Each, "the `results` of `async with flow.each(...)`")
    if total is None:
        total = results.total
    else:
        checks.whole_number("progress(total=)", total, least=0)
    console = console or Console(stderr=True)
    bar = Progress(
        BarColumn(bar_width=20),
        TextColumn("{task.description}", table_column=Column(no_wrap=False)),
        console=console,
        auto_refresh=False,
        # Rich would otherwise send `print` to the console even when standard output goes to a file.
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
    )
    task = bar.add_task("", total=total)
    over = threading.Event()

    def draw() -> None:
        done = sum(results.counts.values())
        figures = _figures(results, done, total)
        if console.is_interactive:
            bar.update(task, completed=done, description=figures, refresh=True)
        else:
            console.out(figures, highlight=False)

    def redraw() -> None:
        while not over.wait(_FRAME_SECONDS if console.is_interactive else _LINE_SECONDS):
            draw()

    # A thread serves Trio and asyncio alike. It is ours, because Rich never waits for its own.
    thread = threading.Thread(target=redraw, name="trio_agents.display", daemon=True)
    with bar if console.is_interactive else contextlib.nullcontext():
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()
            draw()


def _figures(results: Each[Any, Any], done: int, total: int | None) -> str:
    counts = results.counts
    figures = [f"{done:,} done" if total is None else f"{done:,}/{total:,} done"]
    if counts["earlier"]:
        figures[0] += f" ({counts['earlier']:,} earlier)"
    figures.append(f"{counts['failed']:,} failed")
    if counts["paused"]:
        figures.append(f"{counts['paused']:,} paused")
    figures += spent(results.usage)
    pace = results.seconds_per_item()
    if pace is not None and total is not None and done < total:
        figures.append(f"{datetime.timedelta(seconds=round(pace * (total - done)))} left")
    return ", ".join(figures)
