"""`worktree`: a copy of a repository's files to work in, for the length of a block.

Worktrees are added and removed safely beside other processes that do the same.

Git keeps an *entry* for each worktree, in ``.git/worktrees/``. Two kinds of ``flock`` order our
work on those. Both are on directories that git made, so they leave no file behind, and the system
lets go of them when a process dies.

- The repository's lock is held while an entry is added or removed. Git itself reads half-written
  entries, and fails.
- An entry's lock is held for as long as its worktree is in use. An entry that has our mark, and
  whose lock can be taken, was left by a process that was killed.
"""

from __future__ import annotations

import functools
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import final

import trio

from trio_agents import CommandError, Context
from trio_agents.coding._settings import StrPath, absolute, word
from trio_agents.coding._worktrees.changes import Patch, patch_between
from trio_agents.coding._worktrees.git import (
    MARK,
    PATIENCE,
    SUBMODULE,
    Git,
    disk_errors,
    has_mark,
    lock,
)
from trio_agents.coding._worktrees.replay import EditLog, Edits, give_up, rescue
from trio_agents.coding._worktrees.state import WorktreeFolder
from trio_agents.processes._sandbox import named_in

_CONCURRENT = "worktree in a task"
_PREFIX = "trio-agents-worktree-"
_ATTEMPTS = 3
_KEYS = "git-crypt/keys"
# What git itself keeps in its directory, and what we do. Git LFS finds its own, and keys are
# copied.
_GITS_OWN = re.compile(
    r"[A-Z_]+|.*\.lock|(config|gc|index|sharedindex|packed-refs)(\..*)?|(rebase|trio-agents)-.*"
    "|branches|commondir|description|fsmonitor.*|git-crypt|gitdir|hooks|info|lfs|locked|logs"
    "|modules|next-index.*|objects|refs|reftable|remotes|rr-cache|sequencer|shallow|worktrees"
)


@final
class Worktree:
    """A folder to work in, as given by `worktree`."""

    path: Path
    """The folder, which stands for the top of the repository."""

    def __init__(self, git: Git, start: str, log: EditLog) -> None:
        self.path = git.folder
        self._git = git
        self._start = start
        self._log = log

    def __repr__(self) -> str:
        return f"<Worktree {self.path}>"

    async def diff(self) -> Patch:
        """All that has changed since the start, committed or not, but for files that git ignores.

        :raises CommandError: If there are changes that no patch can hold, in a submodule or in a
            repository that was made inside this one.
        """
        if not self._log.is_open:
            raise trio.ClosedResourceError("Take a worktree's diff inside its `async with` block.")
        now = await self._git.capture()
        changes = await self._git.changes(self._start, now.tree)
        nested = [path for path, mode in changes.items() if mode == SUBMODULE]
        nested += await self._git.changed_repositories(now, self._start)
        if nested:
            raise CommandError(
                f"A patch cannot hold what is in {nested[0]!r}, which is a repository of its own. "
                "Undo the changes there, or have git ignore it, or delete the .git inside it."
            )
        return await patch_between(self._git, self._start, now.tree)


@asynccontextmanager
async def worktree(
    repo: StrPath, *, base: str | None = None, path: StrPath | None = None
) -> AsyncIterator[Worktree]:
    """Give a block a git worktree of its own, and remove it however the block ends.

    The repository's own files, index, stash and branches are not touched, and no hook is run. Take
    `Worktree.diff` to keep the work. What a killed process left is removed by the next call.

    If the stage that this is in is retried or resumed, the worktree is at the same path, and each
    finished stage's edits, commits and index are put back as that stage is replayed.

    A merge or rebase, sparse patterns and submodules are put back too. A replay is refused if a
    stage's commit no longer follows ``HEAD``, its branch was moved, or it edited a submodule. A
    coding CLI whose launch was killed finds its edits if the folder is still there, and otherwise
    starts that turn again in a new session. Any run may pause, so the folder is stored after each
    stage, call or launch that changes it.

    :param repo: Any folder of a git repository.
    :param base: The commit, branch or tag to start from. By default it is the folder as it is,
        with its uncommitted and untracked files.
    :param path: Where to put it: a new or empty folder. By default it is a temporary one.
    :raises CommandError: If git is missing or fails, or ``repo`` or ``base`` is not what it says.
    :raises ContinuationError: If the edits of a resumed run cannot be put back, or would overwrite
        something that they did not start from.
    """
    word("worktree(base=)", base)
    given = None if path is None else absolute("worktree(path=)", path)
    ctx = Context.current()
    name, earlier = ("", None) if ctx is None else await _identify(ctx)
    git = await Git.around(absolute("worktree(repo)", repo))

    run_id = None if ctx is None else ctx.run_id
    await _sweep(git, spare=functools.partial(rescue, run_id, earlier))
    place = _place(given, earlier)
    async with git.locked(if_it_has=place):
        commit = await _commit_to_start_from(git, base, earlier)
    start = await git.say("rev-parse", f"{commit}^{{tree}}")

    async with _open_checkout(git, commit, place) as checkout:
        folder = WorktreeFolder(checkout)
        if base is None:
            await folder.add_strays_of(git.folder)
        edits = Edits(str(checkout.folder), commit, await folder.as_made(commit, start))
        log = EditLog(folder, edits, is_in_stage=ctx is not None)
        async with aclosing(log):
            with log.applied():
                if ctx is not None:
                    log.join(ctx, name, earlier)
                yield Worktree(checkout, start, log)


async def _identify(ctx: Context) -> tuple[str, Edits | None]:
    """This block's name in the journal, and what an earlier attempt left under that name."""
    name = f"worktree {ctx.count('worktree')}"
    earlier = await Edits.noted(ctx, name)
    # Blocks are known by their order, which is by chance if several tasks open them.
    if earlier is not None and ctx.noted(_CONCURRENT) and ctx.noted("worktree 1"):
        await give_up(
            f"Concurrent tasks of {ctx.stage.name!r} opened worktrees, so a replay "
            "could mix up their edits. Open each in a stage of its own."
        )
    if not ctx.is_own_task:
        ctx.note(_CONCURRENT, True)
    return name, earlier


async def _commit_to_start_from(git: Git, base: str | None, earlier: Edits | None) -> str:
    if earlier is not None and await git.find(f"{earlier.commit}^{{commit}}"):
        return earlier.commit
    if base is None:
        return await git.commit_as_it_is()
    commit = await git.find(f"{base}^{{commit}}")
    if commit is None:
        raise CommandError(f"{git.folder} has no commit {base!r}. Fetch it, or give another base=.")
    return commit


def _place(given: str | None, earlier: Edits | None) -> Path:
    if given is not None:
        return Path(given).resolve()
    if earlier is not None:  # a CLI's session, and an agent's messages, name the files there
        return Path(earlier.path)
    with disk_errors("A worktree cannot be made"):  # Python tries writing in each place
        return Path(tempfile.gettempdir(), _PREFIX + os.urandom(8).hex()).resolve()


# Adding and removing


@asynccontextmanager
async def _open_checkout(repo: Git, commit: str, path: Path) -> AsyncIterator[Git]:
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


async def _sweep(repo: Git, spare: Callable[[Git], Awaitable[bool]]) -> None:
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
        if folder.name.startswith(_PREFIX) and folder.is_dir():
            return folder
    return None
