"""The shell commands of one agent, and what they printed. The tools' docstrings are for the model.

Output stays in memory, so it goes with the commands at a pause or a crash. Notes keep what is
needed after that: the last id, so that none is used twice, and the commands whose end the model
has not seen.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import attrs
import trio
from trio_util import AsyncValue, wait_any

from trio_agents import Context, ToolError
from trio_agents._values.continuation import SO_FAR
from trio_agents.coding._workspace import pages
from trio_agents.processes._buffers import Capture

Start: TypeAlias = Callable[[str, Callable[[bytes], object]], Awaitable[int]]
"""Runs a command to its end, passing on what it prints, and gives its exit status."""

UNOPENED: Any = None
"""In the place of what a block would give, for tools that are only described, and never called."""

MAX_COMMAND = 100_000
"""In bytes. Linux takes no argument of more than 128 KiB."""
MAX_SECONDS = 3600
MAX_RUNNING = 16
KEPT = 16 << 20
"""The bytes that are kept of one command's output, from its end."""
_KEPT_OF_FINISHED = 64 << 20
_MOST_FINISHED = 100
_RUNNING = "It is running."


class ShellCommand:
    """One command. All that it prints can be read by the line, and what is new is reported once."""

    def __init__(self, command: str, max_output: int) -> None:
        _check(command)
        self.command = command
        self.id: int | None = None
        """It gets one when the model has cause to ask for more."""
        self.status = _RUNNING
        self.scope = trio.CancelScope()
        self.ended = trio.Event()
        self.kept = Capture(head=0, tail=KEPT)
        self.size = AsyncValue(0)
        self.news = Capture.of_both_ends(max_output)
        self._lines = self._lines_reported = 0

    async def run(self, start: Start, timeout: float) -> None:
        self.scope.relative_deadline = timeout
        try:
            with self.scope:
                self.status = f"Exit code: {await start(self.command, self._feed)}"
            if self.scope.cancelled_caught:
                after = f" after {timeout:g} seconds" if timeout < math.inf else ""
                self.status = f"The command was ended{after}."
        finally:
            self.ended.set()

    def _feed(self, chunk: bytes) -> None:
        self.kept.feed(chunk)
        self.news.feed(chunk)
        self._lines += chunk.count(b"\n")
        self.size.value += len(chunk)

    async def wait_for(self, text: bytes) -> None:
        """Return once ``text`` is in what has not been reported."""
        fresh = self.news.omitted + len(self.news.first) + len(self.news.last)
        while text not in self.kept.last[max(0, len(self.kept.last) - fresh) :]:
            before = self.size.value
            await self.size.wait_transition()
            fresh = self.size.value - before + len(text) - 1

    def text(self) -> tuple[int, str]:
        """What is kept, and the number of its first line."""
        text = self.kept.last.decode(errors="replace")
        return self._lines - text.count("\n") + 1, text.replace("\r\n", "\n")

    def report(self, headline: str, reader: str) -> str:
        """What it has printed since the last report: of too much, the start and the end."""
        news = self.news
        shown = bytes(news)
        if news.omitted and self.id is not None:
            # Naming the way to the rest takes some of the room, if there is any.
            room = max(news.head - 20, news.head // 2)
            first, last = news.first[:room], news.last[-room - 1 :]
            omitted = news.omitted + len(news.first) + len(news.last) - len(first) - len(last)
            line = self._lines_reported + first.count(b"\n") + 1
            gap = f"\n[{omitted} bytes omitted: see {reader}(id={self.id}, offset={line})]\n"
            shown = b"".join((first, gap.encode(), last))
        self.news, self._lines_reported = Capture(news.head, news.tail), self._lines
        text = shown.decode(errors="replace").replace("\r\n", "\n")
        return f"{headline}\n{text}".removesuffix("\n")


async def run_to_end(
    job: ShellCommand, start: Start, timeout: float, ctx: Context, kept: Jobs | None
) -> str:
    """The whole of a tool's call. Output that is too long for its result goes to ``kept``."""

    def report(headline: str) -> str:
        if kept is None:
            return job.report(headline, "")
        if job.news.omitted:
            kept.add(job)
        return job.report(headline, kept.reader)

    try:
        await job.run(start, timeout)
    except trio.Cancelled:
        ctx.note(SO_FAR, report("The command was ended. Its output so far:"))
        raise
    if job.scope.cancelled_caught:
        raise ToolError(report(job.status))
    return report(job.status)


@attrs.define(eq=False, repr=False)
class Jobs:
    """The commands that the model can ask about."""

    _ctx: Context
    reader: str = "shell_output"
    """What the model calls `shell_output`."""
    _jobs: dict[int, ShellCommand] = attrs.Factory(dict)

    @property
    def count(self) -> int:
        return self._ctx.noted("count") or 0

    def add(self, job: ShellCommand) -> None:
        job.id = self.count + 1
        self._ctx.note("count", job.id)
        self._jobs[job.id] = job
        finished = [(id, each) for id, each in self._jobs.items() if each.ended.is_set()]
        room = _KEPT_OF_FINISHED
        for later, (id, each) in enumerate(reversed(finished)):
            room -= len(each.kept.last)
            if room < 0 or later >= _MOST_FINISHED:
                del self._jobs[id]
                self._watch(each, None)

    def add_running(self, job: ShellCommand) -> None:
        running = [id for id, each in self._jobs.items() if not each.ended.is_set()]
        if len(running) >= MAX_RUNNING:
            raise ToolError(f"The command was not run: too many are running. End one of {running}.")
        self.add(job)
        self._watch(job, f"{job.command:.200}")

    def _watch(self, job: ShellCommand, command: str | None) -> None:
        watched = dict(self._ctx.noted("running") or []) | {job.id: command}
        self._ctx.note("running", [[id, text] for id, text in watched.items() if text] or None)

    def tell_of_the_lost(self) -> None:
        if lost := self._ctx.noted("running"):
            listing = "\n".join(f"{id}: {command}" for id, command in lost)
            self._ctx.tell(
                "Your work was stopped for a time. These commands of yours are gone, with their "
                f"output. Start again any that you need.\n{listing}"
            )
            self._ctx.note("running", None)

    async def shell_output(
        self,
        ctx: Context,
        id: int,
        wait: float = 0,
        until: str = "",
        pattern: str = "",
        offset: int | None = None,
        limit: int = 2000,
        column: int = 1,
    ) -> str:
        """Get a command's status, and what it has printed since you last asked.

        With pattern or offset you get numbered lines of all its output instead.

        :param wait: First wait up to this many seconds for it to end.
        :param until: Stop waiting once it prints this text.
        :param pattern: Only the lines that match this regular expression of Python's.
        :param offset: The first line to show, or with a pattern the first match.
        :param limit: The most lines to show from an offset.
        :param column: Where to start in each line, to read on in a very long one.
        """
        job = self._find(id)
        _check_seconds("wait", wait)
        if wait:
            waits = [lambda: job.wait_for(until.encode(errors="replace"))] if until else []
            with trio.move_on_after(wait), ctx.idle(only_if_asked=True):
                await wait_any(job.ended.wait, *waits)
        if not pattern and offset is None:
            return self._report(job)
        status = job.status
        first, text = job.text()
        if job.kept.omitted:
            status += f"\nOnly its last {KEPT:,} bytes are kept, from line {first}."
        offset = 1 if offset is None else offset
        if pattern:
            return f"{status}\n{await pages.matches(pattern, iter([('', first, text)]), offset)}"
        return f"{status}\n{pages.numbered(text, offset, limit, column, first)}"

    async def shell_end(self, id: int) -> str:
        """End a command that runs in the background, and all that it started."""
        job = self._find(id)
        job.scope.cancel()
        await job.ended.wait()
        return self._report(job)

    def _report(self, job: ShellCommand) -> str:
        if job.ended.is_set():
            self._watch(job, None)
        return job.report(job.status, self.reader)

    def _find(self, id: int) -> ShellCommand:
        if id in self._jobs:
            return self._jobs[id]
        if 0 < id <= self.count:
            raise ToolError(f"Command {id} has ended, and its output is no longer kept.")
        raise ToolError(f"There is no command {id}. There are: {list(self._jobs)}.")


@attrs.frozen(eq=False, repr=False)
class Shell:
    """A workspace's shell. What it leaves running belongs to ``nursery``."""

    _jobs: Jobs
    _start: Start
    _nursery: trio.Nursery

    async def shell(
        self, ctx: Context, command: str, background: bool = False, timeout: float = 120
    ) -> str:
        """Run a command in a new shell, in the workspace's folder, with no input.

        You get its exit code and output. Whatever it starts is ended with it, so for a server give
        background, and do not use &.

        :param background: Leave it running until your final answer, and get its id at once.
        :param timeout: Seconds after which it is ended, unless it is in the background.
        """
        job = ShellCommand(command, pages.PAGE)
        if not background:
            _check_seconds("timeout", timeout)
            return await run_to_end(job, self._start, timeout, ctx, self._jobs)
        self._jobs.add_running(job)
        self._nursery.start_soon(job.run, self._start, math.inf)
        return f"It is running, with id={job.id}. Use shell_output and shell_end."


def _check_seconds(name: str, seconds: float) -> None:
    if not 0 <= seconds <= MAX_SECONDS:
        raise ToolError(f"{name} must be from 0 to {MAX_SECONDS} seconds; got {seconds}.")


def _check(command: str) -> None:
    """What no shell can be given is the model's mistake, and goes back to it."""
    try:
        size = len(command.encode())
    except UnicodeEncodeError:
        raise ToolError("The command was not run: it is not valid Unicode.") from None
    if not command.strip() or "\0" in command:
        raise ToolError("The command was not run: it is blank, or holds a NUL character.")
    if size > MAX_COMMAND:
        raise ToolError(f"The command was not run: it is over {MAX_COMMAND:,} bytes. Split it.")
