"""Telling that a worktree has not changed, without starting git.

Any run may be replayed: a tool can ask a question, and a middleware can try again. By then it is
too late to learn what each call did, so a worktree's state is wanted around every call. But most
calls only read. The sizes and times of the files show that, just as they do to git.
"""

from __future__ import annotations

import hashlib
import os
import stat
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Generic, TypeVar

import trio

from trio_agents.coding._worktrees.git import Git

T = TypeVar("T")

# What all worktrees share, and a reading depends on.
_SHARED = ("config", "info", "packed-refs", "refs/heads", "reftable")
_SECOND = 10**9
_TICK = _SECOND // 50  # of the clock that stamps files, at the most


class Watch(Generic[T]):
    """Remembers what ``read`` gave, until a file changes that git does not ignore.

    :param own: The names in git's directory that count too.
    """

    def __init__(self, git: Git, own: Iterable[str], read: Callable[[], Awaitable[T]]) -> None:
        self._git = git
        self._read = read
        self._roots = [git.folder, git.own / "reftable"]
        self._roots += [git.own / name for name in own]
        self._roots += [git.common / name for name in _SHARED]
        self._ignored: set[str] = set()
        self._last: tuple[bytes, T] | None = None
        # Tools may have every one of Trio's threads, and be waiting for this.
        self._limiter = trio.CapacityLimiter(1)

    async def current(self) -> T:
        stamp, newest = await trio.to_thread.run_sync(self._scan, limiter=self._limiter)
        if self._last is not None and self._last[0] == stamp:
            return self._last[1]
        self._last = None
        # A second change within one tick would leave a file's times as they are. So the tick must
        # be over before the reading starts. Some file systems count in whole seconds, or in twos.
        tick = _TICK if newest % _SECOND else 2 * _SECOND
        wait = newest + tick - time.time_ns()
        if 0 < wait <= _TICK:
            await trio.to_thread.run_sync(time.sleep, wait / _SECOND, limiter=self._limiter)
        value = await self._read()
        ignored = await self._list_ignored()
        if wait <= _TICK and ignored >= self._ignored:  # or the scan may have missed something
            self._last = stamp, value
        self._ignored = ignored
        return value

    def _scan(self) -> tuple[bytes, int]:
        """A digest of what the system says of each file, and the time of the latest change."""
        digest = hashlib.sha256()
        newest = 0
        paths = list(map(str, self._roots))
        while paths:
            path = paths.pop()
            try:
                found = os.lstat(path)
                if stat.S_ISDIR(found.st_mode):
                    # Its own times count too: git may have read a file that came and went.
                    with os.scandir(path) as entries:
                        paths += sorted({entry.path for entry in entries} - self._ignored)
            except OSError:  # git cannot see it either
                continue
            facts = path, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
            digest.update(ascii(facts).encode())
            newest = max(newest, found.st_ctime_ns)
        return digest.digest(), newest

    async def _list_ignored(self) -> set[str]:
        # "matching" names a folder only if all that could ever be in it is ignored too.
        status = ("status", "--porcelain", "--no-renames", "--ignore-submodules", "-unormal")
        git = self._git.with_env(GIT_OPTIONAL_LOCKS="0")
        listing = await git.entries(*status, "--ignored=matching")
        return {str(git.folder / entry[3:]) for entry in listing if entry.startswith("!! ")}
