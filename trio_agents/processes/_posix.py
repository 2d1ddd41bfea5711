"""A command's tree on POSIX: under a keeper or, where none can run, as a bare process group."""

import functools
import marshal
import os
import signal
import socket
import sys
from contextlib import suppress
from types import CodeType
from typing import Any

import attrs
import trio

from trio_agents.processes import _keeper
from trio_agents.processes._launch import Disposable, Launch, Tree, has_python

# Sending the keeper's bytecode spares each command from compiling it where none is cached on disk.
KEEPER = (
    "import marshal, sys; "
    "code, *order = marshal.loads(marshal.load(open(int(sys.argv[2]), 'rb', closefd=False))); "
    "exec(code); main(int(sys.argv[2]), *order)"
)
SUBREAPER = sys.platform == "linux"


def new_tree(launch: Launch) -> Tree:
    return Kept(launch) if has_python() else Group(launch)


@functools.cache
def keeper_code() -> CodeType:
    loader: Any = _keeper.__loader__
    code: CodeType = loader.get_code(_keeper.__name__)
    return code


async def end_group(group: int, grace: float, *, exited: bool) -> None:
    def groups() -> set[int]:
        return {group} if _keeper.group_runs(group) else set()

    for pause in _keeper.sweep(groups, grace, exited=exited):
        await trio.sleep(pause)


@attrs.frozen
class Group:
    """The command is our own child, and we sweep its group."""

    launch: Launch

    def options(self) -> dict[str, Any]:
        return {"command": self.launch.argv, "env": self.launch.env, "start_new_session": True}

    async def start(self, process: trio.Process) -> int:
        return process.pid

    async def end(self, process: trio.Process) -> int | None:
        await end_group(process.pid, self.launch.grace, exited=process.returncode is not None)
        return await process.wait()

    def close(self) -> None:
        pass


class Kept:
    """Our child is a keeper, and this is our half of the conversation with it."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        ours, self._theirs = socket.socketpair()
        self._theirs.setblocking(True)
        self._ours = trio.socket.from_stdlib_socket(ours)
        self._heard = b""

    def options(self) -> dict[str, Any]:
        theirs = self._theirs.fileno()
        command = [sys.executable, "-I", "-S", "-c", KEEPER, "trio_agents keeper", str(theirs)]
        inherited = [theirs, *self._launch.descriptors]
        # A session of its own, so that it survives a SIGKILL to the host's group.
        return {"command": command, "pass_fds": inherited, "start_new_session": True}

    async def start(self, process: trio.Process) -> int:
        self._theirs.close()
        stream = trio.SocketStream(self._ours)
        with suppress(trio.BrokenResourceError):
            await stream.send_all(self._order())
            while "started" not in self._reports() and (data := await stream.receive_some()):
                self._heard += data
        reports = self._reports()
        if "error" in reports:
            raise OSError(reports["error"], os.strerror(reports["error"]), self._launch.argv[0])
        if "pid" not in reports:
            assert process.stderr is not None
            status, said = await process.wait(), await process.stderr.receive_some()
            raise OSError(
                f"its keeper process, run by {sys.executable}, ended with status {status} "
                f"and said {said[-500:].decode(errors='replace').strip()!r}"
            )
        return reports["pid"]

    async def end(self, process: trio.Process) -> int | None:
        with suppress(OSError):
            self._ours.shutdown(socket.SHUT_WR)  # unlike close(), felt through a fork's copy
        process.send_signal(signal.SIGCONT)
        killed = await process.wait() != 0
        with suppress(OSError):
            self._heard += os.read(self._ours.fileno(), 4096)
        reports = self._reports()
        if killed and "pid" in reports:
            await end_group(reports["pid"], self._launch.grace, exited=False)
        return reports.get("exit")

    def close(self) -> None:
        self._ours.close()
        self._theirs.close()

    def _order(self) -> bytes:
        files = [os.fsencode(each) for each in self._launch.argv if isinstance(each, Disposable)]
        to_run = self._launch.order(subreaper=SUBREAPER)
        order = marshal.dumps((keeper_code(), os.getpid(), files, *to_run))
        return marshal.dumps(order)  # as bytes, which are read at one go

    def _reports(self) -> dict[str, int]:
        lines = self._heard.decode().split("\n")[:-1]
        return {word: int(number) for word, number in map(str.split, lines)}
