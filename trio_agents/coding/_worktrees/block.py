"""`worktree`: a copy of a repository's files to work in, for the length of a block."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import final

import trio

from trio_agents import CommandError, Context
from trio_agents.coding._settings import StrPath, absolute, word
from trio_agents.coding._worktrees.changes import Patch, patch_between
from trio_agents.coding._worktrees.checkouts import PREFIX, open_checkout, sweep
from trio_agents.coding._worktrees.git import SUBMODULE, Git, disk_errors
from trio_agents.coding._worktrees.replay import EditLog, Edits, give_up, rescue
from trio_agents.coding._worktrees.state import WorktreeFolder

_CONCURRENT = "worktree in a task"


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
    await sweep(git, spare=functools.partial(rescue, run_id, earlier))
    place = _place(given, earlier)
    async with git.locked(if_it_has=place):
        commit = await _commit_to_start_from(git, base, earlier)
    start = await git.say("rev-parse", f"{commit}^{{tree}}")

    async with open_checkout(git, commit, place) as checkout:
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
        return Path(tempfile.gettempdir(), PREFIX + os.urandom(8).hex()).resolve()
