"""What is redrawn as work goes on: a run as a tree, and the items of an ``each`` as a bar."""

from __future__ import annotations

import contextlib
import datetime
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any, TypeVar, overload

import attrs
import trio

from trio_agents import AgentResult, AgentSession, Result, Session
from trio_agents._extras import needs_extra
from trio_agents._format import events
from trio_agents._nursery import open_nursery
from trio_agents._stages.each import Each
from trio_agents._values import checks
from trio_agents._values.usage import NO_USAGE, Usage
from trio_agents.display._text import safe, spent

with needs_extra("display"):
    from rich.console import Console, ConsoleOptions, Group, RenderResult
    from rich.live import Live
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column
    from rich.text import Text
    from rich.tree import Tree

Out = TypeVar("Out")

_FRAME_SECONDS = 0.1
_LINE_SECONDS = 10.0
_KEPT_CHARACTERS = 1000
_KEPT_LINES = 3
_KEPT_FINISHED = 8
_COLOURS = {"running": "cyan", "completed": "green", "failed": "red"}


@overload
async def show(
    session: AgentSession[Out], *, console: Console | None = None
) -> AgentResult[Out]: ...
@overload
async def show(session: Session[Out], *, console: Console | None = None) -> Result[Out]: ...
async def show(session: Session[Out], *, console: Console | None = None) -> Result[Out]:
    """Read ``session`` to its end, showing its stages as a live tree, and return its result.

    Where there is no terminal, it writes a line for each change of state. It raises what
    `Session.result` raises.

    A row's tokens and cost include everything under it. A tool call that raised or was cancelled is
    ``interrupted``. Under one stage, eight rows that have ended are kept, and the others are
    counted. A row keeps the last 1,000 characters of its text.

    :param session: Such as ``flow.session(x)``. Unless you have entered it, this does, so that
        cancelling this ends the run.
    :param console: Where to draw. The default is standard error.
    """
    console = console or Console(stderr=True)
    board = _Board(log=None if console.is_interactive else console)
    live = Live(board, console=console, auto_refresh=False, redirect_stdout=_prints_on_screen())
    with live if console.is_interactive else contextlib.nullcontext(), contextlib.closing(board):
        async with open_nursery() as nursery:
            if console.is_interactive:
                nursery.start_soon(_redraw, live)
            async with contextlib.nullcontext() if session.is_open else session:
                async for event in session:
                    board.update(event)
                result = await session.result()
            nursery.cancel_scope.cancel()
    return result


def _prints_on_screen() -> bool:
    """Rich would send `print` to the console even when standard output goes to a file."""
    return sys.stdout is not None and sys.stdout.isatty()


async def _redraw(live: Live) -> None:
    while True:
        await trio.sleep(_FRAME_SECONDS)
        live.refresh()


@attrs.define(eq=False)
class _Row:
    """A stage, or a tool call."""

    name: str
    path: tuple[str, ...] = ()
    parent: _Row | None = None
    is_call: bool = False
    children: list[_Row] = attrs.Factory(list)
    dropped: int = 0
    state: str = "running"
    text: str = ""
    is_reasoning: bool = False
    usage: Usage = NO_USAGE
    started: float = attrs.Factory(trio.current_time)
    ended: float | None = None

    def lineage(self) -> list[_Row]:
        return [*self.parent.lineage(), self] if self.parent else []

    def say(self, text: str) -> None:
        self.text = text if len(text) <= _KEPT_CHARACTERS else f"…{text[-_KEPT_CHARACTERS:]}"

    def figures(self) -> str:
        seconds = (trio.current_time() if self.ended is None else self.ended) - self.started
        return ", ".join([f"{seconds:.1f}s", *spent(self.usage)])

    def tree(self) -> Tree:
        state = self.state, _COLOURS.get(self.state, "yellow")
        head = Text.assemble((safe(self.name), "bold"), " ", state, " ", (self.figures(), "dim"))
        tree = Tree(Group(head, self), guide_style="dim")
        if self.dropped:
            tree.add(Text(f"{self.dropped:,} more have ended", "dim"))
        tree.children += [child.tree() for child in self.children]
        return tree

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """The last few lines of its text."""
        if words := re.sub(r"[ \t\n]+", " ", self.text).strip(" "):
            text = Text(safe(words), "dim italic" if self.is_reasoning else "")
            yield from text.wrap(console, options.max_width)[-_KEPT_LINES:]


@attrs.define
class _Board:
    """What the events have said so far. With a ``log``, it also writes a line for each change."""

    _log: Console | None
    _top: _Row = attrs.Factory(lambda: _Row(""))
    _running: dict[tuple[str, ...], _Row] = attrs.Factory(dict)

    def __rich__(self) -> Group:
        return Group(*(row.tree() for row in self._top.children))

    def update(self, event: events.Event) -> None:
        row = self._row_at(event.path)
        match event:
            case events.Token() | events.Reasoning():
                is_reasoning = isinstance(event, events.Reasoning)
                row.say((row.text if row.is_reasoning == is_reasoning else "") + event.text)
                row.is_reasoning = is_reasoning
            case events.StageStarted():
                self._start(_Row(event.path[-1], event.path, row))
            case events.StageFinished() if event.path in self._running:
                row.usage = event.usage
                self._finish(event.path, event.outcome)
            case events.ToolStarted():
                self._start(_Row(f"{event.name}()", (*event.path, event.call_id), row, True))
            case events.ToolFinished() if (path := (*event.path, event.call_id)) in self._running:
                self._running[path].say(str(event.result))
                self._finish(path, "failed" if event.is_error else "completed")
            case events.RequestStarted():
                self._interrupt_calls(row)  # by a message that was sent to the agent
                row.say("")
            case events.OutputRejected():
                self._note(row, f"The answer was turned down: {event.reason}")
            case events.RequestFinished():
                for each in row.lineage():
                    each.usage += event.usage
            case events.Retrying():
                self._note(row, f"Retrying in {event.delay:.1f}s: {event.cause}")
            case events.Progress():
                self._note(row, str(event.value))
            case events.Paused() if self._top.children:
                root = self._top.children[0]
                names = ", ".join(call.name for call in event.snapshot.pending)
                root.state = "paused"
                self._note(root, names and f"Waiting for approval of {names}")

    def close(self) -> None:
        """A reader that is cancelled gets no events about it."""
        while self._running:
            self._finish(next(reversed(self._running)), "cancelled")

    def _row_at(self, path: tuple[str, ...]) -> _Row:
        """The row that is running at ``path``, or else the nearest above it."""
        while path and path not in self._running:
            # A call whose id the agent has seen before is numbered in paths, but not in events.
            row = self._running.get((*path[:-1], path[-1].rpartition("#")[0]))
            if row is not None and row.is_call:
                return row
            path = path[:-1]
        return self._running.get(path, self._top)

    def _start(self, row: _Row) -> None:
        assert row.parent is not None
        row.parent.children.append(row)
        self._running[row.path] = row
        self._write(row)

    def _finish(self, path: tuple[str, ...], state: str) -> None:
        row = self._running.pop(path)
        self._interrupt_calls(row)
        row.state, row.ended = state, trio.current_time()
        self._write(row)
        assert row.parent is not None
        ended = [sibling for sibling in row.parent.children if sibling.ended is not None]
        if len(ended) > _KEPT_FINISHED:
            row.parent.children.remove(ended[0])
            row.parent.dropped += 1

    def _interrupt_calls(self, row: _Row) -> None:
        """A call that raises or is cancelled has no event of its own."""
        for child in list(row.children):
            if child.is_call and self._running.get(child.path) is child:
                self._finish(child.path, "interrupted")

    def _note(self, row: _Row, text: str) -> None:
        row.say(text)
        self._write(row)

    def _write(self, row: _Row) -> None:
        if self._log is not None:
            line = f"{'/'.join(each.name for each in row.lineage())} {row.state}"
            line += "" if row.ended is None else f" ({row.figures()})"
            self._log.out(safe(f"{line}: {row.text}" if row.text else line), highlight=False)


# The bar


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
    words = TextColumn("{task.description}", table_column=Column(no_wrap=False))
    columns = BarColumn(bar_width=20), words
    on_screen = _prints_on_screen()
    bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=on_screen)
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
