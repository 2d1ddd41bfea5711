"""One sandbox for many commands, which so share its loopback, its ``/tmp`` and its processes.

Nothing joins the sandbox from outside, where one slip would leave it privileges. The sandbox's own
command is `_keeper.serve`, which forks the others. For each we hand it the pipe to print to, and
the socket on which its keeper is told to start and to stop. A command can tamper with that keeper,
so we believe nothing of it but an exit status, and wait for it only so long.

A mount covers a file, and not its name. If an editor or git replaces a hidden or protected file,
or one is created, the sandbox no longer guards it. Nor is a writable file still so once it is
replaced. So the next command gets a new sandbox.
"""

import marshal
import os
import re
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import attrs
import trio

from trio_agents._nursery import open_nursery
from trio_agents._values.errors import CommandError
from trio_agents.processes._buffers import Capture, OutputChunks
from trio_agents.processes._command import open_child
from trio_agents.processes._launch import Launch, has_python
from trio_agents.processes._sandbox import mounts_for, rules

_SERVE = "import marshal, sys; exec(marshal.load(sys.stdin.buffer)); serve(int(sys.argv[1]))"
_KILLED = -9
_PATIENCE = 5
"""The seconds that a keeper gets to end, beyond its command's grace."""


async def run_alone(launch: Launch, sink: Callable[[bytes], object]) -> int:
    """Run a command to its end, with no input, and give ``sink`` all that it prints."""
    await trio.lowlevel.checkpoint_if_cancelled()
    if os.name == "posix":  # only one pipe keeps output and errors in the order printed
        launch = attrs.evolve(launch, command=f"exec 2>&1; {launch.command}")
    # It may have printed before we hear that it has started, so only the wait can be cancelled.
    with trio.CancelScope(shield=True) as scope:
        async with open_child(launch, b"") as child:
            drained = [child.drain(output, sink) for output in (child.stdout, child.stderr)]
            try:
                scope.shield = False
                await child.ended.wait()
            finally:
                scope.shield = True
                child.stop()
                for each in drained:
                    await each.wait()
    return await child.wait()


class SharedSandbox:
    """It is set up by the first command, and lasts until ``nursery`` is cancelled.

    All the commands must have the same folder, environment and `Sandbox`.
    """

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._lock = trio.Lock()
        self._door: socket.socket | None = None
        self._guarded: dict[Path, int] = {}

    async def run(self, launch: Launch, sink: Callable[[bytes], object]) -> int:
        """As `run_alone`. What the command started ends with it, and the others go on."""
        ours, theirs = socket.socketpair()
        with closing(trio.socket.from_stdlib_socket(ours)) as talk:
            reading, writing = os.pipe()
            with closing(OutputChunks(trio.lowlevel.FdStream(reading))) as output:
                with theirs, open(writing, "wb") as pipe:  # noqa: ASYNC230
                    await self._hand_over(launch, [theirs.fileno(), pipe.fileno()], sink)
                async with open_nursery() as nursery:
                    nursery.start_soon(output.pour, sink)
                    try:
                        return await _converse(trio.SocketStream(talk), launch)
                    finally:
                        output.give_up()

    async def _hand_over(
        self, launch: Launch, descriptors: list[int], sink: Callable[[bytes], object]
    ) -> None:
        async with self._lock:
            if self._door is not None:
                with suppress(OSError):  # as when a command has killed it
                    if _guarded(launch) == self._guarded:
                        socket.send_fds(self._door, [b"."], descriptors)
                        return
                self._door.close()
                sink(b"[The sandbox was made anew, which ended other commands and emptied /tmp.]\n")
            self._door, self._guarded = await self._nursery.start(_hold, launch)
            socket.send_fds(self._door, [b"."], descriptors)


def _guarded(launch: Launch) -> dict[Path, int]:
    """The inode of each path that a new sandbox would hide, protect or let be written."""
    assert launch.sandbox is not None and launch.cwd is not None
    mounts = mounts_for(launch.sandbox, Path(launch.cwd), launch.env)
    return {path: path.stat().st_ino for path in mounts if mounts[path] != "empty"}


async def _hold(
    launch: Launch, task_status: trio.TaskStatus[tuple[socket.socket, dict[Path, int]]]
) -> None:
    if sys.platform != "linux" or not has_python():
        raise launch.cannot_start(OSError("its sandbox needs Linux, and a Python to run in it"))
    from trio_agents.processes._posix import keeper_code  # which Windows cannot import

    ours, theirs = socket.socketpair()
    with ours, theirs, ExitStack() as pinned:
        ours.setblocking(False)
        try:
            guarded = _guarded(launch)
            for path in guarded:  # or a later file could be given the same inode
                pinned.callback(os.close, os.open(path, os.O_PATH))
            server = _server(launch, theirs.fileno())
        except OSError as error:
            raise launch.cannot_start(error) from None
        async with open_child(server, marshal.dumps(keeper_code())) as child:
            with ours:  # whose closing tells it to end
                theirs.close()
                said = Capture(head=0, tail=500)
                drained = child.drain(child.stderr, said.feed)
                await trio.lowlevel.wait_readable(ours)
                if not ours.recv(1):
                    await drained.wait()
                    raise CommandError(f"Python did not start in the sandbox: {bytes(said)!r}")
                task_status.started((ours, guarded))
                await child.ended.wait()


def _server(launch: Launch, door: int) -> Launch:
    """What runs `_keeper.serve` in the sandbox, which must then show our Python."""
    sandbox = launch.sandbox
    assert sandbox is not None and launch.cwd is not None
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    needed = [python, os.path.realpath(os.path.join(sys.base_prefix, sys.platlibdir))]
    rule_for = rules(sandbox, Path(launch.cwd))
    unseen = [path for path in needed if rule_for(Path(path)) in ("hidden", "empty")]
    if unseen:
        sandbox = attrs.evolve(sandbox, read=[*sandbox.read, *unseen])
    command = [python, "-I", "-S", "-c", _SERVE, str(door)]
    return attrs.evolve(launch, command=command, sandbox=sandbox, descriptors=(door,))


async def _converse(stream: trio.SocketStream, launch: Launch) -> int:
    """Tell a keeper what to run. However this ends, it has then ended the command's tree."""
    heard = Capture(head=0, tail=100)

    async def listen() -> None:
        with suppress(trio.BrokenResourceError):
            async for data in stream:
                heard.feed(bytes(data))

    try:
        with suppress(trio.BrokenResourceError):
            await stream.send_all(marshal.dumps(launch.order(subreaper=True)))
        await listen()
    finally:
        with trio.move_on_after(launch.grace + _PATIENCE, shield=True):
            with suppress(trio.BrokenResourceError):
                await stream.send_eof()
            await listen()
    status = re.search(rb"exit (-?\d+)\n", bytes(heard))
    return _KILLED if status is None else int(status[1])
