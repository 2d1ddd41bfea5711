"""A run as a live tree."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import TypeVar, overload

import attrs
import trio

from trio_agents import AgentResult, AgentSession, Result, Session
from trio_agents._extras import needs_extra
from trio_agents._format import events
from trio_agents._nursery import open_nursery
from trio_agents._values.usage import NO_USAGE, Usage
from trio_agents.display._text import safe, spent

with needs_extra("display"):
    from rich.console import Console, ConsoleOptions, Group, RenderResult
    from rich.live import Live
    from rich.text import Text
    from rich.tree import Tree

Out = TypeVar("Out")

_FRAME_SECONDS = 0.1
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
    # Rich would otherwise send `print` to the console even when standard output goes to a file.
    on_screen = sys.stdout is not None and sys.stdout.isatty()
    live = Live(board, console=console, auto_refresh=False, redirect_stdout=on_screen)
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
