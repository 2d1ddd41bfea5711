"""Running git, so that neither a user's settings nor a hook changes what it does for us.

The one idea here is that a folder's files are a git *tree*: `Git.capture` stores them as one,
without touching the index or any branch. Everything else is said in trees. A worktree starts from
one, a patch is the difference of two, and a replay steps from one to another.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Self, TypeAlias

import attrs

from trio_agents._locks import hold
from trio_agents._values.errors import CommandError
from trio_agents.coding._settings import unattended, without_repository
from trio_agents.processes import CommandResult, run_command
from trio_agents.processes._sandbox import named_in

Stdin: TypeAlias = bytes | Collection[str]
"""For git's stdin. Each of a collection is followed by a NUL, as ``-z`` takes them."""

MAX_OUTPUT = 256 << 20
PATIENCE = 120
"""Seconds, for the repository's lock and for each piece of work that cannot be cancelled."""
MARK = "in use by trio_agents"
"""The reason for which each worktree of ours is locked."""
OUR_ADDRESS = "trio_agents@localhost"
SUBMODULE = "160000"
"""The mode of an entry that stands for another repository."""

_UNKNOWN = Path(os.devnull)  # in the place of git's directories, until it has been asked for them
_ADD_ATTEMPTS = 10
_SETTINGS = {
    # No program of the repository's choosing is run.
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "submodule.recurse": "false",
    # No change to a file is overlooked.
    "core.ignoreStat": "false",
    "core.checkStat": "default",
    "core.trustCtime": "true",
    "core.splitIndex": "false",
    "core.safecrlf": "false",
    # A patch has one spelling, and is applied as it is.
    "core.quotePath": "true",
    "diff.suppressBlankEmpty": "false",
    "apply.whitespace": "nowarn",
    "apply.ignoreWhitespace": "no",
}
_DROPPED = ("GIT_DIFF_OPTS", "GIT_LITERAL_PATHSPECS", "GIT_ICASE_PATHSPECS")
_SIGNATURE = {
    f"GIT_{who}_{what}": value
    for who in ("AUTHOR", "COMMITTER")
    for what, value in [("NAME", "trio_agents"), ("EMAIL", OUR_ADDRESS)]
}


@attrs.frozen
class CapturedTree:
    tree: str
    omitted: tuple[str, ...]
    """Folders that have files which the tree has not: submodules, and other repositories."""
    index: tuple[str, ...]
    """The entries of the folder's own index, as ``git ls-files --stage`` gives them."""


@attrs.frozen
class Git:
    """Git, for one working folder."""

    folder: Path
    own: Path
    """Git's directory for this folder. With it, what the folder's ``.git`` says does not count."""
    common: Path
    """The directory that all worktrees of the repository share."""
    env: Mapping[str, str] = attrs.field(factory=dict, kw_only=True)
    """More variables for each command, such as the one that names another index."""

    @classmethod
    async def around(cls, path: str) -> Self:
        """For the top folder of the repository that ``path`` is in."""
        places = ("--show-toplevel", "--git-dir", "--git-common-dir")
        found = await cls(Path(path), _UNKNOWN, _UNKNOWN).say(
            "rev-parse", "--path-format=absolute", *places
        )
        if found.count("\n") != 2:
            raise CommandError(f"Git 2.33 or later is needed, and it found {found!r:.300}.")
        return cls(*map(Path, found.split("\n")))

    def with_env(self, **variables: str) -> Self:
        return attrs.evolve(self, env={**self.env, **variables})

    async def run(
        self, *arguments: str, stdin: Stdin = b"", check: bool = True, may_be_sparse: bool = False
    ) -> CommandResult:
        """:param may_be_sparse: Obey a sparse checkout's patterns, which make git skip files."""
        if not isinstance(stdin, bytes):
            stdin = b"".join(os.fsencode(entry) + b"\0" for entry in stdin)
        variables = unattended(without_repository(), str(self.folder))
        for name in _DROPPED:
            variables.pop(name, None)
        if self.own is not _UNKNOWN:
            variables |= {"GIT_DIR": str(self.own), "GIT_WORK_TREE": str(self.folder)}
        settings = [word for pair in _SETTINGS.items() for word in ("-c", "=".join(pair))]
        if not may_be_sparse:
            settings += ["-c", "core.sparseCheckout=false"]
        if self.folder == self.own:
            settings += ["-c", "core.autocrlf=false"]  # git's own files have one kind of line end
        try:
            done = await run_command(
                ["git", *settings, *arguments],
                cwd=self.folder,
                env={**variables, **self.env},
                stdin=stdin,
                check=False,
                max_output=MAX_OUTPUT,
            )
        except CommandError as error:  # whose message would quote our settings
            reason = str(error).rpartition("`: ")[2]
            raise CommandError(f"Cannot run git: {reason}") from error.__cause__
        if done.truncated:
            raise CommandError(
                f"`git {arguments[0]}` printed more than {MAX_OUTPUT:,} bytes in {self.folder}. "
                "Delete the largest files, or have git ignore them."
            )
        if check and done.returncode:
            raise _failure(f"`git {arguments[0]}` failed in {self.folder}", done)
        return done

    async def say(self, *arguments: str, stdin: Stdin = b"") -> str:
        return os.fsdecode((await self.run(*arguments, stdin=stdin)).stdout).removesuffix("\n")

    async def entries(self, command: str, *arguments: str, stdin: Stdin = b"") -> list[str]:
        """What a command lists under ``-z``, where no name is quoted."""
        return (await self.say(command, "-z", *arguments, stdin=stdin)).split("\0")[:-1]

    async def apply(self, patch: str, *options: str, headline: str = "") -> None:
        text = patch.encode(errors="surrogateescape")
        done = await self.run("apply", *options, stdin=text, check=False)
        if done.returncode:
            raise _failure(headline, done)

    async def find(self, revision: str) -> str | None:
        """The id of an object, if the repository has it."""
        verify = ("rev-parse", "--verify", "--quiet", "--end-of-options", revision)
        done = await self.run(*verify, check=False)
        return None if done.returncode else done.stdout.decode().strip()

    async def has(self, ids: Iterable[str]) -> bool:
        """Whether it has all of these trees and commits, with every file or a promise of it."""
        walk = ("rev-list", "--objects", "--missing=allow-promisor", "--no-walk", "--quiet")
        done = await self.run(*walk, "--stdin", stdin="\n".join(ids).encode() + b"\n", check=False)
        return done.returncode == 0

    @asynccontextmanager
    async def locked(self, if_it_has: Path | None = None) -> AsyncIterator[None]:
        """Hold the repository's lock. See `checkouts`.

        :param if_it_has: Only if this worktree is among the repository's files, where one that is
            half made or half gone looks like uncommitted work.
        """
        is_needed = if_it_has is None or if_it_has.is_relative_to(self.folder)
        with ExitStack() as locks:
            if is_needed and not await lock(self.common, locks, PATIENCE):
                raise CommandError(
                    f"Another process has had {self.folder} locked for {PATIENCE} seconds. "
                    "See whether it is stuck."
                )
            yield

    @contextmanager
    def temporary_index(self, is_copy: bool = False) -> Iterator[Self]:
        """Git with an index of our own, which is alone in its folder."""
        # If we are killed, it is then swept with the worktree.
        place = self.own if has_mark(self.own) else None
        with (
            disk_errors("Git's work cannot be prepared"),
            tempfile.TemporaryDirectory(prefix="trio-agents-", dir=place) as folder,
        ):
            index = Path(folder, "index")
            if is_copy and (self.own / "index").exists():
                # With its time, by which git tells whether a file may have changed since.
                shutil.copy2(self.own / "index", index)
            yield self.with_env(GIT_INDEX_FILE=str(index))

    def read_own(self, name: str) -> str:
        with disk_errors(f"{self.own / name} cannot be read"):
            return (self.own / name).read_text(errors="replace")

    def add_to_own(self, name: str, text: str) -> None:
        path = self.own / name
        with disk_errors(f"{path} cannot be written"), path.open("a") as file:
            file.write(text)

    async def commit_as_it_is(self) -> str:
        """A commit with the folder's uncommitted work, on no branch; ``HEAD`` if it has none."""
        head = await self.find("HEAD^{commit}")
        tree = (await self.capture()).tree
        if head is not None and tree == await self.find(f"{head}^{{tree}}"):
            return head
        parent = [] if head is None else ["-p", head]
        commit = ("commit-tree", "--no-gpg-sign", "-m", "Uncommitted work", *parent, tree)
        return await self.with_env(**_SIGNATURE).say(*commit)

    async def capture(self) -> CapturedTree:
        """Store the folder as it is, but for the files that git ignores."""
        # A copy of the index knows which files are tracked though ignored, and which are unchanged.
        with self.temporary_index(is_copy=True) as copy:
            listing = ("ls-files", "-v", "--stage", "--others", "--exclude-standard")
            index, nested, trusted = self._read_listing(await copy.entries(*listing))
            for flag in ("--no-assume-unchanged", "--no-skip-worktree") if trusted else ():
                await copy.run("update-index", flag, "-z", "--stdin", stdin=trusted)
            await copy._add_all_but(nested)
            tree = await copy.say("write-tree", "--missing-ok")
            omitted = tuple(path for path in nested if os.listdir(self.folder / path))
        return CapturedTree(tree, omitted, tuple(index))

    async def changed_repositories(self, now: CapturedTree, tree: str) -> list[str]:
        """Those that ``now`` omits, but for submodules that are just as ``tree`` names them."""
        return [path for path in now.omitted if not await self._is_submodule_of(tree, path)]

    async def _is_submodule_of(self, tree: str, path: str) -> bool:
        try:
            own = named_in(self.folder / path / ".git")
        except OSError:
            return False
        # Anywhere else, a sandboxed command could have written its settings, which name programs.
        if not own.is_relative_to(self.own / "modules"):
            return False
        module = Git(self.folder / path, own, own)
        head = await module.find("HEAD")
        if head is None or head != await self.find(f"{tree}:{path}"):
            return False
        now = await module.capture()
        is_unchanged = now.tree == await module.find("HEAD^{tree}")
        return is_unchanged and not await module.changed_repositories(now, head)

    async def left_out(self, paths: Iterable[str]) -> list[str]:
        """Those of ``paths`` that are missing only because the checkout is not whole."""
        missing = {path for path in paths if not is_own_file(self.folder / path)}
        return [path for path in await self.skipped() if path in missing] if missing else []

    async def skipped(self) -> list[str]:
        return [entry[2:] for entry in await self.entries("ls-files", "-t") if entry[:2] == "S "]

    async def bring_in(self, paths: Collection[str]) -> None:
        """Write files that are `left_out`."""
        if paths:
            checkout = ("checkout-index", "--ignore-skip-worktree-bits", "-z", "--stdin")
            await self.run(*checkout, stdin=paths)

    async def stop_skipping(self, paths: Collection[str]) -> None:
        """Otherwise git would not see that a file which it had left out has been deleted."""
        if paths:
            await self.run("update-index", "--no-skip-worktree", "-z", "--stdin", stdin=paths)

    async def _add_all_but(self, nested: Iterable[str]) -> None:
        # Git would run a command in each nested repository, under that one's settings.
        paths = [".", *(f":(exclude,literal){path}" for path in nested)]
        add = ("add", "-A", "--no-ignore-errors", "--pathspec-from-file=-", "--pathspec-file-nul")
        # Git gives up if a file goes while it looks, as those of a build or a test run do.
        for _ in range(_ADD_ATTEMPTS):
            done = await self.run(*add, stdin=paths, check=False)
            # With 1 it has added everything, and remarks that an excluded path is ignored too.
            if done.returncode in (0, 1):
                return
        raise _failure(f"`git add` failed in {self.folder}", done)

    def _read_listing(self, listing: list[str]) -> tuple[list[str], list[str], list[str]]:
        """The index, the nested repositories, and the files that git is not to look at."""
        index = []
        nested = []
        trusted = []
        for entry in listing:
            tag, _, rest = entry.partition(" ")
            if tag == "?":
                if rest.endswith("/"):
                    nested.append(rest.removesuffix("/"))
                continue
            index.append(rest)
            details, _, path = rest.partition("\t")
            if details.startswith(SUBMODULE) and os.path.isdir(self.folder / path):
                nested.append(path)
            # A missing file with the tag "S" is outside a sparse checkout, and not deleted.
            elif tag == "h" or (tag in "Ss" and os.path.lexists(self.folder / path)):
                trusted.append(path)
        return index, nested, trusted

    def remove(self, path: str) -> None:
        """Delete a file, if it is there, and then each folder above it that is empty."""
        file = self.folder / path
        if is_own_file(file):
            file.unlink()
        for parent in Path(path).parents[:-1]:
            with suppress(OSError):
                (self.folder / parent).rmdir()

    async def changes(self, old: str, new: str) -> dict[str, str]:
        """Each path that differs between two trees, with its new mode, which is 0 if it is gone."""
        if old == new:
            return {}
        if not (old and new):  # which stands for a tree with nothing in it
            empty = await self.say("mktree")
            return await self.changes(old or empty, new or empty)
        fields = await self.entries("diff-tree", "-r", "--ignore-submodules=none", old, new)
        return {path: how.split()[1] for how, path in zip(fields[::2], fields[1::2], strict=True)}

    async def step(self, old: str, new: str, only: Iterable[str] | None = None) -> None:
        """Make the files that differ between two trees as in ``new``, and leave all others be."""
        changes = await self.changes(old, new)
        if only is not None:
            changes = {path: changes[path] for path in only if path in changes}
        written = [path for path, mode in changes.items() if int(mode)]
        for path in changes.keys() - written:
            if is_own_file(self.folder / path):
                with disk_errors(f"{self.folder / path} cannot be removed"):
                    self.remove(path)
        if written:
            with self.temporary_index() as scratch:
                # Not `read-tree`, for which a partial clone would download every file.
                entries = await self.entries("ls-tree", "-r", new)
                await scratch.run("update-index", "-z", "--index-info", stdin=entries)
                # The attributes come first, since they say which filter each other file needs.
                for paths in filter(None, [list(filter(is_attributes, written)), written]):
                    await scratch.run("checkout-index", "--force", "-z", "--stdin", stdin=paths)


async def lock(directory: Path, locks: ExitStack, patience: float = 0) -> bool:
    """Hold its lock until ``locks`` is closed. Say whether it could be had."""
    if sys.platform == "win32":
        raise CommandError("Worktrees and patches need file locks that Windows lacks. Use WSL.")
    try:
        return await hold(directory, locks, patience)
    except OSError as error:
        raise CommandError(f"{directory} cannot be locked: {error}. Use a local disk.") from error


def _failure(headline: str, done: CommandResult) -> CommandError:
    said = done.stderr[-2000:].decode(errors="replace").strip()
    return CommandError(f"{headline}:\n{said}", returncode=done.returncode, stderr=done.stderr)


@contextmanager
def disk_errors(headline: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"{headline}: {error}.") from error


def is_own_file(path: Path) -> bool:
    """Whether it is a file or a link, and no link has been put in the place of a folder above."""
    is_there = os.path.islink(path) or os.path.isfile(path)
    return is_there and path.parent.resolve() == path.parent


def is_attributes(path: str) -> bool:
    return os.path.basename(path) == ".gitattributes"


def has_mark(entry: Path) -> bool:
    try:
        return (entry / "locked").read_bytes().strip() == MARK.encode()
    except OSError:
        return False
