"""The keeper: a script that stands between the host and a command, and ends the command's tree.

A bare ``python -I -S`` reads this module's bytecode from a socket, and calls `main`. The host shuts
the socket down to say "stop". The keeper answers in lines of a word and a number: ``pid``,
``error`` (an errno) if exec fails, ``started``, and ``exit``.

Inside a sandbox that commands share, it calls `serve` instead, which forks a keeper for each.

Every command waits for this script to start, so `ctypes` is the only module written in Python that
it imports.
"""

import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    import signal
    from collections.abc import Callable, Iterator
    from typing import Any
else:
    import _signal as signal
    import posix as os

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36

# How long to wait for what SIGKILL does not end: another user's process, or one stuck in a driver.
PATIENCE = 5.0


def sweep(groups: "Callable[[], set[int]]", grace: float, *, exited: bool) -> "Iterator[float]":
    """Signal ``groups()`` until there are none, yielding the seconds to sleep in between.

    If the command has ``exited`` by itself, the rest get a moment to do the same: a ``tee`` may
    still be passing on its last words.
    """
    start = time.monotonic()
    settle = min(0.1, grace / 2) if exited else 0
    warned: set[int] = set()
    pause = 0.001
    while left := groups():
        elapsed = time.monotonic() - start
        if elapsed >= grace + PATIENCE:
            return
        if elapsed >= grace:
            # Again and again: a process may have forked and left its group since the last look.
            for group in left:
                signal_group(group, signal.SIGKILL)
            pause = 0.001
        elif elapsed >= settle:
            # Only once: many programs take a second SIGTERM as an order to skip their cleanup.
            for group in left - warned:
                signal_group(group, signal.SIGTERM)
                signal_group(group, signal.SIGCONT)
                warned.add(group)
                pause = 0.001
        yield pause
        pause = min(pause * 2, 0.02)


def signal_group(group: int, number: int) -> bool:
    """Say whether the group had anyone to take the signal."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def prctl(option: int, value: int | bytes) -> bool:
    """Say whether Linux accepted the option."""
    try:
        import ctypes

        return not ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
    except (ImportError, OSError):
        return False


def has_proc() -> bool:
    """Whether there is a /proc, and it is not that of another pid namespace."""
    try:
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def processes() -> "Iterator[tuple[int, int, int, bool]]":
    """The pid, parent and group of each process in /proc, and whether it still runs."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                stat = file.read().rpartition(b")")[2].split()
            yield int(name), int(stat[1]), int(stat[2]), stat[0] != b"Z" or int(stat[17]) > 1
        except (OSError, IndexError):
            continue


def children(of: int = 0) -> list[int]:
    """The children of a process, which is by default this one."""
    of = of or os.getpid()
    try:
        with open(f"/proc/{of}/task/{of}/children", "rb") as file:
            return [int(pid) for pid in file.read().split()]
    except FileNotFoundError:  # a kernel built without that file
        return [pid for pid, parent, _, _ in processes() if parent == of]


def groups_adopted_by(pid: int) -> set[int]:
    """If ``pid`` is the init of a sandbox, its children's groups: orphans go to it, not to us."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            is_init = any(line.startswith(b"NSpid:") and line.endswith(b"\t1\n") for line in file)
        return {os.getpgid(child) for child in children(pid)} if is_init else set()
    except OSError:  # one has just ended, and the next look will find the rest
        return set()


def group_runs(group: int) -> bool:
    """Whether a group has more than zombies, which the init of a container may never reap."""
    if not signal_group(group, 0):
        return False
    if not has_proc() or any(runs and its == group for _, _, its, runs in processes()):
        return True
    signal_group(group, signal.SIGKILL)  # for any that was forked while we looked
    return False


class Keeper:
    def __init__(self, socket: int, host: int) -> None:
        self.socket = os.dup(socket)  # low enough for select(), and closed by exec
        os.close(socket)
        self.host = host
        self.pid = 0
        self.subreaper = self.exited = self.stopping = False
        self.wakeup, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self.stop)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        # The socket alone is no lifeline: a fork of the host holds it open.
        try:
            self.lifelines, self.interval = [self.socket, os.pidfd_open(host)], None
        except (AttributeError, OSError):
            self.lifelines, self.interval = [self.socket], 0.25

    def stop(self, *_: object) -> None:
        self.stopping = True

    def report(self, word: str, number: int) -> None:
        try:  # noqa: SIM105
            os.write(self.socket, f"{word} {number}\n".encode())
        except OSError:
            pass  # the host is gone

    def sleep(self, seconds: float | None, *watched: int) -> list[int]:
        """Sleep until a signal comes, or one of ``watched`` is readable."""
        ready: list[int] = select.select([self.wakeup, *watched], [], [], seconds)[0]
        if self.wakeup in ready:
            os.read(self.wakeup, 4096)
        return ready

    def listen(self) -> None:
        """Wait for something to happen, and stop if the host has hung up or died."""
        if os.getppid() != self.host or self.socket in self.sleep(self.interval, *self.lifelines):
            self.stop()

    def run(
        self,
        paths: list[bytes],
        argv: list[bytes],
        env: dict[bytes, bytes],
        grace: float,
        subreaper: bool,
    ) -> None:
        self.subreaper = subreaper and has_proc() and prctl(PR_SET_CHILD_SUBREAPER, 1)
        executed, held = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self.execute(paths, argv, env)
            finally:
                os._exit(127)
        try:
            for descriptor in (held, 0, 1, 2):
                os.close(descriptor)
            os.read(executed, 1)  # returns once exec, or exit, has closed the child's copy
            self.report("started", 1)
            while self.reap() and not (self.exited or self.stopping):
                self.listen()
        finally:
            for pause in sweep(self.groups, grace, exited=self.exited):
                self.sleep(pause)

    def execute(self, paths: list[bytes], argv: list[bytes], env: dict[bytes, bytes]) -> None:
        """In the child: become the first of ``paths`` that can be run."""
        os.setsid()
        self.report("pid", os.getpid())
        if self.subreaper:
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        errors = []
        for path in paths:
            try:
                os.execve(path, argv, env)
            except OSError as error:
                errors.append(error)
        telling = [e for e in errors if not isinstance(e, FileNotFoundError | NotADirectoryError)]
        self.report("error", (telling or errors)[0].errno or 0)

    def reap(self) -> bool:
        """Collect the children that have ended, and say whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self.pid and not self.exited:
                self.exited = True
                self.report("exit", os.waitstatus_to_exitcode(status))

    def groups(self) -> set[int]:
        """The process groups to signal now.

        They are those of our own children. Nobody else can reap these, so their numbers cannot
        have gone to a stranger; and each deeper descendant becomes one when its parent ends.
        Inside a sandbox it becomes a child of that sandbox's init, so those count too.
        """
        while self.reap() and self.subreaper:
            if ours := children():
                return {os.getpgid(pid) for pid in ours}.union(*map(groups_adopted_by, ours))
            self.sleep(0.001)
        if self.subreaper:
            return set()
        return {self.pid} if not self.exited or group_runs(self.pid) else set()


def main(socket: int, host: int, disposable: list[bytes], *order: "Any") -> None:
    Keeper(socket, host).run(*order)
    for file in disposable:
        try:
            os.unlink(file)
            os.rmdir(file.rpartition(b"/")[0])
        except OSError:
            continue  # the host tries too, if it lives
    os._exit(0)


def serve(door: int) -> None:
    """Fork a keeper for each socket and pipe that come through ``door``, until that is closed.

    The commands can see us, and a model is apt to try ``pkill python``. So we take another name,
    and heed only the host.
    """
    import marshal
    import socket

    prctl(PR_SET_NAME, b"keeper")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so none is left a zombie
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # or under nohup, the keepers would not heed it
    host = os.getpid()
    with socket.socket(fileno=door) as orders:
        orders.send(b".")
        while descriptors := socket.recv_fds(orders, 1, 2)[1]:
            talk, output = descriptors
            if os.fork() == 0:
                orders.close()
                os.dup2(output, 1)
                os.dup2(output, 2)
                os.close(output)
                with open(talk, "rb", closefd=False) as stream:
                    order = marshal.load(stream)
                keeper = Keeper(talk, host)
                signal.signal(signal.SIGTERM, lambda *_: None)  # a handler, which exec takes away
                keeper.run(*order)
                os._exit(0)
            os.close(talk)
            os.close(output)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    os.killpg(0, signal.SIGHUP)  # which tells the keepers to stop
    try:
        os.wait()  # for all of them: the sandbox ends with us, and would cut their grace short
    except ChildProcessError:
        os._exit(0)
