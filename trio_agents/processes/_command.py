"""The life of one child process, and the two ways to run one: to its end, or for a block.

The library starts no process elsewhere.
"""

import inspect
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from typing import SupportsBytes, final

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from trio_agents._nursery import open_nursery
from trio_agents._values import checks
from trio_agents._values.errors import CommandError
from trio_agents.processes._buffers import Capture, Input, Lines, LineSplitter, OutputChunks
from trio_agents.processes._launch import Launch, StrPath, Tree
from trio_agents.processes._sandbox import READY, Sandbox

if sys.platform == "win32":
    from trio_agents.processes._windows import JobObject as new_tree
else:
    from trio_agents.processes._posix import new_tree

_LINES_PER_TURN = 256
LONGEST_LOG_LINE = 1 << 20
MAX_OUTPUT = 16 << 20
STDERR_TAIL = 64 << 10


class Child:
    """A running command. Its tasks are shielded: only `stop`, or its own exit, ends it."""

    pid: int
    stdin: Input
    stdout: OutputChunks
    stderr: OutputChunks

    def __init__(self, launch: Launch, nursery: trio.Nursery, pipes: ExitStack) -> None:
        self.launch = launch
        self.returncode: int | None = None
        self.started = trio.Event()
        self.ended = trio.Event()
        self._nursery = nursery
        self._pipes = pipes
        self._running = trio.CancelScope()

    async def wait(self, stdout: SupportsBytes = b"", stderr: SupportsBytes = b"") -> int:
        """Its exit status. If that is lost, the error has the output that is given here."""
        await self.ended.wait()
        if self.returncode is None:
            message = (
                f"The exit status of {self.launch} is unknown: the keeper process that watched it "
                "was killed, or could not end it. Some of its descendants may be left."
            )
            raise CommandError(message, stdout=bytes(stdout), stderr=bytes(stderr))
        return self.returncode

    def stop(self) -> None:
        self._running.cancel()

    def drain(self, output: OutputChunks, sink: Callable[[bytes], object]) -> trio.Event:
        """Pass ``output`` to ``sink`` in the background. The event is set at its end."""
        drained = trio.Event()

        @enable_ki_protection
        async def pour() -> None:
            await output.pour(sink)
            drained.set()

        self._nursery.start_soon(pour)
        return drained

    async def feed(self, data: bytes) -> None:
        """Send ``data`` to stdin, and then close it."""
        # Not closed on cancellation, when the command would take half of its input for the whole.
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            await self.stdin.send_all(data)
            await self.stdin.aclose()

    @enable_ki_protection
    async def live(self) -> None:
        try:
            with trio.CancelScope(shield=True), closing(new_tree(self.launch.confined())) as tree:
                async with open_nursery() as nursery:
                    await self._supervise(tree, await nursery.start(self._run_process, tree))
        except OSError as error:
            if self.started.is_set():
                raise
            failure = self.launch.cannot_start(error)
            raise failure from failure.__cause__
        finally:
            self.ended.set()

    @enable_ki_protection
    async def _run_process(self, tree: Tree, task_status: trio.TaskStatus[trio.Process]) -> None:
        options = tree.options()
        options.update(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        await trio.run_process(**options, cwd=self.launch.cwd, check=False, task_status=task_status)

    async def _supervise(self, tree: Tree, process: trio.Process) -> None:
        self.stdin = Input(process.stdin)
        self.stdout, self.stderr = OutputChunks(process.stdout), OutputChunks(process.stderr)
        self._pipes.callback(self.stdout.close)
        self._pipes.callback(self.stderr.close)
        try:
            with self._running:
                self.pid = await tree.start(process)
                if self.launch.sandbox is not None:
                    await _wait_until_confined(process)
                self.started.set()
                await process.wait()
        finally:
            # Not left to deliver_cancel, which Trio cuts short, or skips, once the leader is gone.
            try:
                self.returncode = await tree.end(process)
            finally:
                for pipe in (self.stdin, self.stdout, self.stderr):
                    pipe.give_up()


async def _wait_until_confined(process: trio.Process) -> None:
    assert process.stdout is not None and process.stderr is not None
    if await process.stdout.receive_some(len(READY)) != READY:
        said = (await process.stderr.receive_some()).decode(errors="replace").strip()
        raise OSError(
            f"its sandbox could not be set up: {said[-500:]!r}. Check its paths, and that this "
            "system lets bubblewrap make user namespaces"
        )


@asynccontextmanager
@enable_ki_protection
async def open_child(launch: Launch, stdin: bytes | None) -> AsyncIterator[Child]:
    """Start it. ``stdin`` is sent in the background. With ``None``, the pipe stays open."""
    checks.on_trio("A command", "`aio.call(run_command, ...)`, or `aio.enter(open_command(...))`")
    await trio.lowlevel.checkpoint_if_cancelled()
    with ExitStack() as pipes:
        async with open_nursery() as nursery:
            child = Child(launch, nursery, pipes)
            nursery.start_soon(child.live, name=f"command {launch}")
            try:
                await child.started.wait()
                if stdin is not None:
                    nursery.start_soon(child.feed, stdin)
                yield child
            finally:
                child.stop()
                if child.started.is_set():
                    # A command that logs its cleanup must not block on a pipe that nobody reads.
                    child.drain(child.stdout, len)


def _check_stdin(stdin: object) -> None:
    if not isinstance(stdin, bytes | bytearray | memoryview):
        raise TypeError(f"stdin must be bytes, not {type(stdin).__name__}. Encode text first.")


@attrs.frozen
class CommandResult:
    """What `run_command` returns."""

    returncode: int
    """The exit status, which is ``-N`` if signal N ended the command."""
    stdout: bytes
    stderr: bytes
    truncated: bool = False
    """Whether the middle of ``stdout`` or ``stderr`` was left out, to keep to ``max_output``."""


async def run_command(
    command: str | Sequence[StrPath],
    *,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    check: bool = True,
    grace: float = 5,
    on_line: Callable[[str], object] | None = None,
    max_output: int | None = None,
    sandbox: Sandbox | None = None,
) -> CommandResult:
    """Run a command, and leave none of its descendants behind.

    When the command exits, or this call is cancelled or fails, whatever remains gets ``SIGTERM``,
    up to ``grace`` seconds, and ``SIGKILL``. The call ends once they have.

    An inherited ``PWD`` is changed to match ``cwd``.

    :param command: A list of arguments, or a string for the shell.
    :param env: Replaces the environment.
    :param stdin: The command's whole input. It never reads the host's own.
    :param check: Whether an exit status other than 0 raises `CommandError`. So does output that
        was not kept whole, unless you gave ``max_output``.
    :param on_line: A function, sync or async, that gets each line of stdout and of stderr as it
        comes, as text without its ending. Calls never overlap, and a slow one slows the command.
        An unfinished line is passed on at the end, on cancellation, and once it exceeds 1 MiB.
    :param max_output: The most bytes to keep of stdout, and of stderr; by default 16 MiB. Of more,
        the start and the end are kept, around a line that says how much was omitted.
    :param sandbox: Confines the command. If it cannot, the command does not start.
    :raises CommandError: also if the command cannot start. The ``__cause__`` is then a
        `FileNotFoundError` if the program is missing, and a `NotADirectoryError` if ``cwd`` is.
    """
    launch = Launch.of(command, cwd, env, grace, sandbox)
    limit = MAX_OUTPUT if max_output is None else max_output
    checks.whole_number("max_output", limit, least=2)
    if on_line is not None and not callable(on_line):
        raise TypeError(f"on_line must be a function that takes a line; got {on_line!r}.")
    log = None if on_line is None else _LineLog(on_line)
    out, err = Capture.of_both_ends(limit), Capture.of_both_ends(limit)
    _check_stdin(stdin)  # which here cannot be None
    async with open_child(launch, stdin) as child:
        try:
            async with open_nursery() as nursery:
                nursery.start_soon(_read, child.stdout, out, log)
                nursery.start_soon(_read, child.stderr, err, log)
            await child.ended.wait()
        finally:
            child.drain(child.stderr, len)
    returncode = await child.wait(out, err)
    done = CommandResult(returncode, bytes(out), bytes(err), bool(out.omitted or err.omitted))
    if check and returncode:
        message = _why_it_failed(launch, done)
    elif check and done.truncated and max_output is None:
        message = (
            f"{launch} succeeded, but printed more than the {limit:,} bytes that are kept. Pass "
            "max_output=: a larger one to keep it all, or any to accept the start and the end."
        )
    else:
        return done
    raise CommandError(message, returncode=returncode, stdout=done.stdout, stderr=done.stderr)


@attrs.frozen
class _LineLog:
    on_line: Callable[[str], object]
    turn: trio.Lock = attrs.Factory(trio.Lock)

    async def write(self, lines: list[bytes]) -> None:
        if not lines:
            return
        with trio.CancelScope(shield=True):  # lines that were read are passed on, even if cancelled
            await self.turn.acquire()
        try:
            for count, line in enumerate(lines, 1):
                if inspect.isawaitable(result := self.on_line(line.decode(errors="replace"))):
                    await result
                if not count % _LINES_PER_TURN:  # one read can hold tens of thousands
                    await trio.lowlevel.cancel_shielded_checkpoint()
        finally:
            self.turn.release()


async def _read(output: OutputChunks, capture: Capture, log: _LineLog | None) -> None:
    splitter = LineSplitter()
    while True:
        try:
            chunk = await output.receive()
        except trio.Cancelled:
            if log:  # an unfinished line is often the prompt at which the command hung
                await log.write(splitter.flush())
            raise
        capture.feed(chunk)
        if log:
            await log.write(splitter.feed(chunk))
            if not chunk or splitter.pending > LONGEST_LOG_LINE:
                await log.write(splitter.flush())
        if not chunk:
            return


def _why_it_failed(launch: Launch, done: CommandResult) -> str:
    if -done.returncode in set(signal.Signals):
        message = f"{launch} was ended by {signal.Signals(-done.returncode).name}."
    else:
        message = f"{launch} exited with status {done.returncode}."
    if launch.sandbox is not None:
        message += " Its sandbox hides credentials, unless Sandbox(read=) names them."
    name, output = ("stderr", done.stderr) if done.stderr.strip() else ("stdout", done.stdout)
    if tail := output[-2000:].decode(errors="replace").strip():
        message += f" Its {name} ended:\n{tail}"
    return message


@final
class Command:
    """A running command, as given by `open_command`."""

    pid: int
    """The command's process id."""
    stdin: trio.abc.SendStream
    """Its input. Sending raises `trio.BrokenResourceError` once it has ended."""
    lines: trio.abc.ReceiveChannel[bytes]
    """The lines of its stdout, without their endings: ``async for line in command.lines``.

    A last line with no ending counts too. A cancelled read loses nothing.
    """

    def __init__(self, child: Child, lines: Lines) -> None:
        self.pid, self.stdin, self.lines = child.pid, child.stdin, lines
        self._child = child
        self._stderr = Capture(head=0, tail=STDERR_TAIL)
        self._drained = child.drain(child.stderr, self._stderr.feed)

    def __repr__(self) -> str:
        return f"<Command {self._child.launch}, pid {self.pid}, returncode {self.returncode}>"

    @property
    def stderr(self) -> bytes:
        """The last 64 KiB of its stderr so far; final after `wait`, and after the block."""
        return bytes(self._stderr)

    @property
    def returncode(self) -> int | None:
        """What `wait` returns, or ``None`` until then."""
        return self._child.returncode

    async def wait(self) -> int:
        """Wait until the command and its descendants have ended, and return its exit status.

        The status is ``-N`` if signal N ended it. Read `lines` first, or meanwhile: a command
        whose output is not read stops when the pipe is full. Cancelling the wait leaves the
        command running.

        :raises CommandError: if the status is lost, because the command's keeper was killed.
        """
        await self._drained.wait()
        return await self._child.wait(stderr=self._stderr)


@asynccontextmanager
async def open_command(
    command: str | Sequence[StrPath],
    *,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bytes | None = None,
    grace: float = 5,
    max_line: int = 128 << 20,
    sandbox: Sandbox | None = None,
) -> AsyncIterator[Command]:
    """Start a command that lives no longer than the ``async with`` block.

    However the block is left, what remains of the command and its descendants gets ``SIGTERM``,
    up to ``grace`` seconds, and ``SIGKILL``; the block ends once they have. To let the command
    finish, call `Command.wait`. Its exit status is yours to check.

    :param command: A list of arguments, or a string for the shell.
    :param env: Replaces the environment.
    :param stdin: Sent in the background, after which stdin is closed. By default it stays open,
        as `Command.stdin`. It is never the host's own.
    :param max_line: Reading a line of more bytes than this raises `CommandError`.
    :param sandbox: Confines the command. If it cannot, the command does not start.
    :raises CommandError: if the command cannot start. The ``__cause__`` is a `FileNotFoundError`
        if the program is missing, and a `NotADirectoryError` if ``cwd`` is.
    """
    launch = Launch.of(command, cwd, env, grace, sandbox)
    checks.whole_number("max_line", max_line, least=2)
    if stdin is not None:
        _check_stdin(stdin)
    async with open_child(launch, stdin) as child:
        with closing(Lines(child.stdout, max_line, str(launch))) as lines:
            try:
                yield Command(child, lines)
            finally:
                if stdin is None:
                    child.stdin.give_up()  # a server on stdio may wait for this, not for a signal
