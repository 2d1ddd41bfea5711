"""Adding and removing git worktrees, safely beside other processes that do the same.

Git keeps an *entry* for each worktree, in ``.git/worktrees/``. Two kinds of ``flock`` order our
work on those. Both are on directories that git made, so they leave no file behind, and the system
lets go of them when a process dies.

- The repository's lock is held while an entry is added or removed. Git itself reads half-written
  entries, and fails.
- An entry's lock is held for as long as its worktree is in use. An entry that has our mark, and
  whose lock can be taken, was left by a process that was killed.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import trio

from trio_agents import CommandError
from trio_agents.coding._worktrees.git import MARK, PATIENCE, Git, disk_errors, has_mark, lock
from trio_agents.processes._sandbox import named_in

PREFIX = "trio-agents-worktree-"
_ATTEMPTS = 3
_KEYS = "git-crypt/keys"
# What git itself keeps in its directory, and what we do. Git LFS finds its own, and keys are
# copied.
_GITS_OWN = re.compile(
    r"[A-Z_]+|.*\.lock|(config|gc|index|sharedindex|packed-refs)(\..*)?|(rebase|trio-agents)-.*"
    "|branches|commondir|description|fsmonitor.*|git-crypt|gitdir|hooks|info|lfs|locked|logs"
    "|modules|next-index.*|objects|refs|reftable|remotes|rr-cache|sequencer|shallow|worktrees"
)


@asynccontextmanager
async def open_checkout(repo: Git, commit: str, path: Path) -> AsyncIterator[Git]:
    """A worktree at ``path`` that has the files of ``commit``."""
    with ExitStack() as locks:
        entry = None
        try:
            async with repo.locked():
                _make_folder(path)
                # Shielded, as we must learn of an entry that was made, in order to remove it.
                with trio.fail_after(PATIENCE, shield=True):
                    entry = await _add(repo, commit, path)
                await lock(entry, locks)
            checkout = Git(path, entry, repo.common)
            async with _copy_of_keys(repo, entry):
                _share_filter_state(repo, entry)
                # The slow part, unlocked.
                await checkout.run("read-tree", "--reset", "-u", "HEAD", may_be_sparse=True)
                yield checkout
        finally:
            if entry is not None:
                with trio.move_on_after(PATIENCE, shield=True):
                    await _remove(repo, entry, path)


@asynccontextmanager
async def _copy_of_keys(repo: Git, entry: Path) -> AsyncIterator[None]:
    """Give ``entry`` the keys of git-crypt, so that ``git-crypt lock`` there harms nothing else.

    That command deletes a key, of which the user may have no other copy. Then it takes the filter
    out of the settings that all worktrees share, and the user's next commit would be in the clear.
    A read-only folder stops it at the first step. Root gets past that, so the filter is put back.
    """
    copy = entry / _KEYS
    keys = [*repo.common.glob(f"{_KEYS}/*"), *repo.own.glob(f"{_KEYS}/*")]
    settings = b""
    if keys:
        ask = ("config", "--local", "-z", "--get-regexp", r"^(filter|diff)\.git-crypt")
        settings = (await repo.run(*ask, check=False)).stdout
        with disk_errors(f"The keys of git-crypt cannot be copied to {entry}"):
            copy.mkdir(parents=True)
            for key in keys:
                shutil.copy(key, copy)
            copy.chmod(0o500)
    try:
        yield
    finally:
        if any(key.exists() and not (copy / key.name).exists() for key in keys):
            with trio.move_on_after(PATIENCE, shield=True):
                for setting in os.fsdecode(settings).split("\0")[:-1]:
                    await repo.run("config", *setting.split("\n", 1))


def _share_filter_state(repo: Git, entry: Path) -> None:
    """A filter may look for its state in git's directory, which is now ``entry``.

    It gets links, since what it stores there may be large, and must last as long as a patch does.
    """
    with disk_errors(f"{entry} cannot be written"):
        for path in [*repo.own.iterdir(), *repo.common.iterdir()]:
            if not _GITS_OWN.fullmatch(path.name) and not os.path.lexists(entry / path.name):
                (entry / path.name).symlink_to(path.resolve())


async def sweep(repo: Git, spare: Callable[[Git], Awaitable[bool]]) -> None:
    """Remove what killed processes left, but for those that ``spare`` wants kept."""
    # Under the repository's lock throughout, so that nobody finds a path that is only half free.
    async with repo.locked():
        for entry in filter(has_mark, list(repo.common.glob("worktrees/*"))):
            with ExitStack() as locks:
                if not await lock(entry, locks):
                    continue
                folder = _folder_of(entry)
                if folder is not None and await spare(Git(folder, entry, repo.common)):
                    continue
                if folder is None or await trio.to_thread.run_sync(_remove_folder, folder):
                    _remove_entry(entry)


def _make_folder(path: Path) -> None:
    with disk_errors(f"A worktree cannot be made at {path}"):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_free = not os.listdir(path) and path.lstat().st_uid == os.getuid()
    if not is_free:
        raise CommandError(
            f"A worktree cannot be made at {path}, which is in use. It takes a folder that does "
            "not exist yet, or an empty one of your own."
        )


async def _add(repo: Git, commit: str, path: Path) -> Path:
    # Detached, so that no branch is made. Locked, so that `git gc` leaves the entry to us.
    add = ("worktree", "add", "--detach", "--no-checkout", "--lock", "--reason", MARK)
    try:
        for attempt in range(1, _ATTEMPTS + 1):  # the user's own git does not take our lock
            is_last = attempt == _ATTEMPTS
            done = await repo.run(*add, str(path), commit, check=is_last, may_be_sparse=True)
            if done.returncode == 0:
                break
            _make_folder(path)
    except BaseException:
        with suppress(OSError):
            os.rmdir(path)
        raise
    return named_in(path / ".git")


async def _remove(repo: Git, entry: Path, folder: Path) -> None:
    """By hand: ``git worktree remove`` refuses a folder whose ``.git`` was damaged.

    If this fails, the entry stays, and the next sweep tries again.
    """
    with suppress(CommandError, FileNotFoundError):
        async with repo.locked(if_it_has=folder):
            is_gone = await trio.to_thread.run_sync(_remove_folder, folder)
        if is_gone:
            async with repo.locked():
                _remove_entry(entry)


def _remove_entry(entry: Path) -> None:
    _remove_folder(entry)
    with suppress(OSError):
        entry.parent.rmdir()


def _remove_folder(folder: Path) -> bool:
    """Say whether it is gone."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.is_dir() and not folder.is_symlink():  # a build may have left read-only folders
        with suppress(OSError):
            folder.chmod(0o700)
            for parent, names, _ in os.walk(folder):
                for path in (Path(parent, name) for name in names):
                    if not path.is_symlink():
                        path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)
    return not os.path.lexists(folder)


def _folder_of(entry: Path) -> Path | None:
    """``None`` if it is gone, or if what is at its path now may be somebody else's."""
    with suppress(OSError):
        folder = named_in(entry / "gitdir").parent
        link = folder / ".git"
        if link.is_file():
            return folder if named_in(link) == entry else None
        if folder.name.startswith(PREFIX) and folder.is_dir():
            return folder
    return None
