"""The state of a worktree, and making again the change from one state to another.

A state is all that the next git command depends on: the files, the index, ``HEAD``, and a merge
or a rebase that is under way. They come back together or not at all. With the files alone, a fix
that was committed would look uncommitted, and a push of ``HEAD`` would leave it out.

A change is made again as a merge is, from three states: *before* it, *after* it, and *now*. What
the change did not touch stays as it is now. What it did touch must be as it was before, or
already as it was after. Anything else is somebody else's work, and is refused.
"""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterable
from pathlib import Path, PurePosixPath

import attrs

from trio_agents._values.errors import CommandError
from trio_agents.coding._worktrees.git import OUR_ADDRESS, Git, is_own_file
from trio_agents.coding._worktrees.watch import Watch

_PATTERNS = "info/sparse-checkout"
# What git keeps in a worktree's own directory until a command is continued or given up, and what
# says how much of the repository is checked out.
_UNFINISHED = (
    *("MERGE_HEAD", "MERGE_MODE", "MERGE_MSG", "MERGE_AUTOSTASH", "SQUASH_MSG"),
    *("CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "FETCH_HEAD"),
    *("sequencer", "rebase-apply", "rebase-merge"),
    *(_PATTERNS, "config.worktree"),
)
_INTENDED = "N"  # in place of a stage number, for a path of `git add --intent-to-add`
_ID = attrs.validators.matches_re("[0-9a-f]*")  # they come from snapshots, and go to git


@attrs.frozen
class GitState:
    """Ids of git's objects. One that is empty stands for nothing, or for what is not known."""

    files: str = attrs.field(validator=_ID)
    head: str = attrs.field(validator=_ID)
    branch: str = attrs.field(default="", validator=attrs.validators.matches_re("(refs/.+)?"))
    index: str = attrs.field(default="", validator=_ID)
    """A tree with a folder for each stage number, since a plain one cannot hold a conflict."""
    unfinished: str = attrs.field(default="", validator=_ID)
    """A tree of the files in `_UNFINISHED`."""
    submodules: tuple[str, ...] = ()
    """Those that are checked out, and unchanged."""
    nested: tuple[str, ...] = ()
    """All other repositories inside it. Their files are not stored."""

    @property
    def objects(self) -> list[str]:
        return list(filter(None, [self.files, self.head, self.index, self.unfinished]))

    @property
    def tip(self) -> str:
        return f"{self.branch} {self.head}"


class WorktreeFolder:
    """Reads and changes the state of one worktree."""

    def __init__(self, git: Git) -> None:
        self.git = git
        self._own = attrs.evolve(git, folder=git.own)  # git's directory, as a folder of files
        # The index as it was last read, since most calls stage nothing.
        self._entries: tuple[str, ...] | None = None
        self._index = ""
        self.read = Watch(git, ["HEAD", "index", *_UNFINISHED], self._read).current
        """If nothing has changed since the last time, this starts no process."""
        self._strays: list[str] = []

    async def add_strays_of(self, source: Path) -> None:
        """Bring in what ``source`` has outside its sparse checkout, such as uncommitted work."""
        if (self.git.own / _PATTERNS).exists():
            self._strays = [path for path in await self.git.skipped() if is_own_file(source / path)]
            await self.git.bring_in(self._strays)
            await self.git.stop_skipping(self._strays)

    async def as_made(self, commit: str, files: str) -> GitState:
        """The state of a new worktree, which can be had without looking at its files."""
        stages = [f"040000 tree {files}\t0"] if await self.git.say("ls-tree", files) else []
        index = await self.git.say("mktree", "-z", stdin=stages)
        return GitState(files, commit, index=index, unfinished=await self._store_unfinished())

    async def _read(self) -> GitState:
        capture = await self.git.capture()
        if capture.index != self._entries:
            self._index = await self._store_index(capture.index)
            self._entries = capture.index
        branch = ""
        head = self.git.read_own("HEAD").strip()
        if head.startswith("ref:"):
            name = await self.git.run("symbolic-ref", "--quiet", "HEAD", check=False)
            branch = os.fsdecode(name.stdout).strip()
            head = await self.git.find("HEAD") or ""
        nested = tuple(await self.git.changed_repositories(capture, capture.tree))
        submodules = tuple(path for path in capture.omitted if path not in nested)
        unfinished = await self._store_unfinished()
        return GitState(capture.tree, head, branch, self._index, unfinished, submodules, nested)

    async def _store_index(self, entries: tuple[str, ...]) -> str:
        new = ("diff-files", "--name-only", "--diff-filter=A", "--ignore-submodules")
        intended = set(await self.git.entries(*new))
        lines = []
        for entry in entries:
            details, _, path = entry.partition("\t")
            mode, id, stage = details.split()
            lines.append(f"{mode} {id}\t{_INTENDED if path in intended else stage}/{path}")
        with self.git.temporary_index() as scratch:
            await scratch.run("update-index", "-z", "--index-info", stdin=lines)
            return await scratch.say("write-tree", "--missing-ok")

    async def _store_unfinished(self) -> str:
        names = [name for name in _UNFINISHED if (self._own.folder / name).exists()]
        if not names:
            return ""
        with self._own.temporary_index() as scratch:
            await scratch.run("add", "--force", *names)
            return await scratch.say("write-tree")

    async def redo(
        self, before: GitState, after: GitState, now: GitState, tips: Container[str]
    ) -> None:
        """Make the change from ``before`` to ``after`` again.

        :param tips: Each `GitState.tip` that the run has seen. A branch is moved only from these.
        :raises CommandError: If it would overwrite anything else.
        """
        if lost := set(after.nested) - {*before.nested, *now.nested}:
            raise CommandError(f"Some were in {min(lost)!r}, which is a repository of its own.")
        if before.index:
            await self._check(before.files, after.files, now.files)
        else:
            # An older snapshot has only files, and those of plain code are mixed with those of the
            # next call. So they can be judged only if other commits have been brought in.
            before = attrs.evolve(before, index=now.index)
            if now.head != before.head:
                await self._check(before.files, after.files, now.files)
        await self._check(before.index, after.index or before.index, now.index, is_index=True)
        await self._check(before.unfinished, after.unfinished, now.unfinished)
        if before.tip != after.tip and not await self._is_same_work(now, after):
            if not await self._is_same_work(now, before):
                raise CommandError(f"HEAD was at {before.head:.12}, and is now at {now.head:.12}.")
            await self._move_head(now, after, tips)
        await self._own.step(before.unfinished, after.unfinished)
        await self._follow_patterns()  # or a file that a call brought in and deleted would stay
        await self.git.step(before.files, after.files)
        await self._stage(before.index, after.index or before.index)
        await self._follow_patterns()
        changes = await self.git.changes(before.files, after.files)
        if unseen := await self.git.left_out(path for path in changes if not int(changes[path])):
            raise CommandError(f"{unseen[0]!r} was deleted, and is now outside the checkout.")
        for path in after.submodules:
            if path not in before.submodules or path in changes:
                update = ("submodule", "update", "--init", "--checkout", "--recursive")
                await self.git.run(*update, "--", f":(literal){path}")

    async def _follow_patterns(self) -> None:
        """Bring in the files that a sparse checkout is to have, and drop unchanged others."""
        if (self.git.own / _PATTERNS).exists():
            setting = ("config", "--bool", "core.sparseCheckout")
            is_sparse = await self.git.run(*setting, check=False, may_be_sparse=True)
            verb = "reapply" if is_sparse.stdout == b"true\n" else "disable"
            # Git would drop the strays, and overlook that one has been deleted.
            strays = set(self._strays).difference(await self.git.left_out(self._strays))
            present = {path for path in strays if is_own_file(self.git.folder / path)}
            await self.git.run("sparse-checkout", verb, may_be_sparse=True)
            dropped = await self.git.left_out(strays)
            await self.git.bring_in(present.intersection(dropped))
            await self.git.stop_skipping(dropped)

    async def lost_commit(self, head: str, trees: Iterable[str]) -> str | None:
        """A commit on top of ``head`` whose every change is also in one of ``trees``, if any is."""
        git = self.git
        trees = [tree for tree in dict.fromkeys(trees) if await git.has([tree])]
        # One that was made on no branch has been dangling since its worktree was removed.
        checked = await git.run("fsck", "--connectivity-only", "--no-reflogs", check=False)
        tips = b"\n".join(re.findall(rb"dangling commit (\w+)", checked.stdout))
        walk = ("rev-list", "--no-commit-header", "--format=%H %P %ae", "--branches", "--stdin")
        for line in (await git.say(*walk, stdin=tips)).splitlines():
            commit, *parents, author = line.split(" ")
            if parents == [head] and author != OUR_ADDRESS:
                made = (await git.changes(head, commit)).keys()
                for tree in trees if made else ():
                    if made.isdisjoint(await git.changes(commit, tree)):
                        return commit
        return None

    async def _check(self, before: str, after: str, now: str, is_index: bool = False) -> None:
        if before == after or now in (before, after):
            return
        changes = self.git.changes
        ours = await changes(before, after)
        theirs = (await changes(before, now)).keys() & (await changes(after, now)).keys()
        # A file also clashes with a folder of its name.
        for paths, others in [(ours.keys(), theirs), (theirs, ours.keys())]:
            for path in paths:
                if path in others or any(str(up) in others for up in PurePosixPath(path).parents):
                    name = path.partition("/")[2] if is_index else path
                    raise CommandError(f"{name!r} is not as it was, and would be overwritten.")

    async def _is_same_work(self, one: GitState, other: GitState) -> bool:
        """Plain code that commits or rebases gets new ids each time, from the clock."""
        if one.tip == other.tip:
            return True
        if one.branch != other.branch or not (one.head and other.head):
            return False
        log = ("rev-list", "--topo-order", "--no-commit-header", "--format=%T %ae %B")
        ours = await self.git.say(*log, f"{one.head}..{other.head}", "--")
        return ours == await self.git.say(*log, f"{other.head}..{one.head}", "--")

    async def _move_head(self, now: GitState, after: GitState, tips: Container[str]) -> None:
        if not after.branch:
            await self.git.run("update-ref", "--no-deref", "HEAD", after.head)
            return
        # A branch is the repository's, so it has outlasted the old worktree, in others' reach.
        tip = await self.git.find(after.branch) or ""
        if now.branch != after.branch:
            if tip and f"{after.branch} {tip}" not in tips and tip != after.head:
                raise CommandError(f"{after.branch} has been moved to {tip:.12}.")
            users = await self.git.say("worktree", "list", "--porcelain")
            if f"branch {after.branch}" in users.split("\n"):
                raise CommandError(f"{after.branch} is checked out in another folder.")
        if after.head:
            await self.git.run("update-ref", after.branch, after.head, tip)
        await self.git.run("symbolic-ref", "HEAD", after.branch)

    async def _stage(self, before: str, after: str) -> None:
        paths = {name.partition("/")[2] for name in await self.git.changes(before, after)}
        if not paths:
            return
        lines = [f"0 {'0' * len(after)}\t{path}" for path in paths]  # which removes every stage
        intended = []
        for entry in await self.git.entries("ls-tree", "-r", after):
            details, _, name = entry.partition("\t")
            mode, _, id = details.split()
            stage, _, path = name.partition("/")
            if path in paths and stage == _INTENDED:
                intended.append(f":(literal){path}")
            elif path in paths:
                lines.append(f"{mode} {id} {stage}\t{path}")
        await self.git.run("update-index", "-z", "--index-info", stdin=lines)
        if intended:
            await self.git.run("add", "--force", "--intent-to-add", *intended)
        # Until then, some commands take each of these files for one that has changed.
        await self.git.run("update-index", "-q", "--ignore-submodules", "--refresh", check=False)
