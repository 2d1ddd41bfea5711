"""A `Patch`: making one of two trees, and applying it to a folder whole or not at all.

Git checks a patch before it writes, but can still fail halfway: at a file that stands where a
folder is needed, or on a full disk. So each file first gets a second name, in a spare folder on the
same disk. Git never writes into a file, but makes a new one, so that name keeps the old content.
Putting it back is a rename, which needs no room.
"""

from __future__ import annotations

import ast
import errno
import os
import re
import shutil
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import final

import attrs
import trio

from trio_agents import CommandError, Context
from trio_agents._format.values import digest
from trio_agents.coding._settings import StrPath, absolute
from trio_agents.coding._worktrees.git import PATIENCE, Git, disk_errors, is_attributes, is_own_file

_DIFF = ("diff-tree", "-r", "-p", "--binary", "--full-index")
_LARGEST_TEXT = 256 << 20  # whose line ends are kept, which takes reading it whole
_SECTION = re.compile(rb"^(?=diff --git )", re.MULTILINE)  # a line of a file starts with its sign
_LINE = re.compile(rb"(.*?)(\r?\n)")
_RENAME = re.compile(r"^rename from (.*)\nrename to (.*)$", re.MULTILINE)


@final
@attrs.frozen
class Patch:
    """Changes to a folder, as `Worktree.diff` gives them. It can be a stage's stored output."""

    files: tuple[str, ...] = attrs.field(converter=tuple[str, ...])
    """The paths that it changes, from the top of the repository. A rename has both names."""
    text: str = attrs.field(repr=False)
    """What ``git apply`` takes. It is empty if nothing changed."""

    async def apply(self, repo: StrPath) -> None:
        """Make all of the changes to the files of ``repo``, or none. Nothing is staged.

        Once it has begun to write, it finishes, even if it is cancelled. If the stage that calls
        this is retried or resumed, and the changes are still there, they are not made twice.

        :param repo: Any folder of the repository. It may have uncommitted work.
        :raises CommandError: If a change does not fit, or cannot be written. It names the file.
        """
        git = await Git.around(absolute("apply(repo)", repo))
        ctx = Context.current()
        async with git.locked():
            if ctx is None:
                return await apply_in(git, self)
            name = f"patch {digest([str(git.folder), self.text])}"
            name += f" {ctx.count(name)}"
            # The note alone is not enough: a replay may have made the folder anew.
            if ctx.noted(name):
                with suppress(CommandError):
                    return await git.apply(self.text, "--check", "-R")
            await apply_in(git, self)
            ctx.note(name, True)


async def apply_in(git: Git, patch: Patch) -> None:
    if not patch.text:
        return
    headline = f"The patch does not apply in {git.folder}, so nothing was changed"
    left_out = await git.left_out(patch.files)
    if not left_out:
        await git.apply(patch.text, "--check", headline=headline)
    with trio.CancelScope(shield=True):
        with disk_errors(headline):
            backup = await trio.to_thread.run_sync(_Backup, git, patch)
        try:
            with trio.move_on_after(PATIENCE) as patience, disk_errors(headline):
                await git.bring_in(left_out)
                await git.apply(patch.text, headline=headline)
                for name in await _perhaps_unfiltered(git, patch):
                    patience.relative_deadline = PATIENCE
                    await _filter(git, name, patch)
                for name, copy in backup.rewritten():
                    patience.relative_deadline = PATIENCE
                    await _keep_line_ends(git, name, copy)
                await git.stop_skipping(left_out)
            if patience.cancelled_caught:
                raise CommandError(f"{headline}: git took more than {PATIENCE} seconds.")
        except BaseException:
            await trio.to_thread.run_sync(backup.put_back)
            raise
        await trio.to_thread.run_sync(backup.keep_permissions)


async def _perhaps_unfiltered(git: Git, patch: Patch) -> list[str]:
    """Git applies under the old attributes, so a file that is new to LFS would be its pointer."""
    if not any(map(is_attributes, patch.files)):
        return []
    ask = ("check-attr", "--stdin", "filter", "working-tree-encoding")
    fields = await git.entries(*ask, stdin=patch.files)
    found = zip(fields[::3], fields[2::3], strict=True)
    return [name for name, value in found if value != "unspecified"]


async def _filter(git: Git, name: str, patch: Patch) -> None:
    file = git.folder / name
    if not is_own_file(file) or file.is_symlink():
        return
    # It is stored only once it is known to be as the patch has it, or it may be a secret.
    if f"..{await git.say('hash-object', '--no-filters', '--', name)}" in patch.text:
        stored = await git.say("hash-object", "-w", "--no-filters", "--", name)
        filtered = await git.run("cat-file", "--filters", f"--path={name}", stored)
        file.write_bytes(filtered.stdout)


async def _keep_line_ends(git: Git, name: str, copy: Path) -> None:
    """Under ``text=auto`` and the like, git writes every line with the ending that it prefers."""
    file = git.folder / name
    kept = await trio.to_thread.run_sync(_with_line_ends_of, copy, file)
    if kept is None:
        return
    # Where git stores the endings, or tells them apart, the patch has said what they are.
    stored = await git.say("ls-files", "--eol", "--", f":(literal){name}")
    written = await git.say("hash-object", "--", name)
    is_same = written == await git.say("hash-object", f"--path={name}", "--stdin", stdin=kept)
    if is_same and not stored.startswith(("i/crlf", "i/mixed")):
        file.write_bytes(kept)


def _with_line_ends_of(old: Path, new: Path) -> bytes | None:
    """Each line ends as it did, or else as most did. ``None`` if that changes nothing."""
    if max(old.stat().st_size, new.stat().st_size) > _LARGEST_TEXT:
        return None
    before = old.read_bytes()
    after = new.read_bytes()
    if b"\0" in after or not (b"\r\n" in before or b"\r\n" in after) or b"\n" not in before:
        return None
    usual = b"\r\n" if 2 * before.count(b"\r\n") > before.count(b"\n") else b"\n"
    endings = defaultdict(list)
    for text, ending in reversed(_LINE.findall(before[: before.rfind(b"\n") + 1])):
        endings[text].append(ending)
    *lines, rest = re.split(rb"\r?\n", after)
    kept = b"".join(line + (endings[line] or [usual]).pop() for line in lines) + rest
    return None if kept == after else kept


def _unquoted(name: str) -> str:
    """Git quotes an unusual name as C does."""
    is_quoted = re.fullmatch(r'"([ !#-\[\]-~]|\\[abtnvfr"\\]|\\[0-3][0-7]{2})*"', name)
    return os.fsdecode(ast.literal_eval("b" + name)) if is_quoted else name


class _Backup:
    """The files of a patch as they were. `put_back` or `keep_permissions` ends it."""

    def __init__(self, git: Git, patch: Patch) -> None:
        names, top = patch.files, git.folder
        for name in names:
            if os.path.isabs(name) or ".." in Path(name).parts:
                raise CommandError(f"The patch names {name!r}, which is outside {top}.")
        self._git = git
        self._old = {name for name in names if is_own_file(top / name)}
        self._new = set(names) - self._old
        renames = {_unquoted(new): _unquoted(old) for old, new in _RENAME.findall(patch.text)}
        self._origins = {name: renames.get(name, name) for name in names}
        self._spare = Path(tempfile.mkdtemp(prefix="trio-agents-backup-", dir=top))
        self._copies = self._spare / "files"
        try:
            (self._spare / ".gitignore").write_text("*")  # it is nobody's uncommitted work
            for name in self._old:
                copy = self._copies / name
                copy.parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.link(top / name, copy, follow_symlinks=False)
                except OSError:  # not every file system has hard links
                    shutil.copy2(top / name, copy, follow_symlinks=False)
        except OSError:
            shutil.rmtree(self._spare, ignore_errors=True)
            raise

    def put_back(self) -> None:
        """If this fails too, the spare folder stays."""
        with disk_errors(f"The patch failed halfway. Copy your files back from {self._copies}"):
            for name in self._new:
                self._git.remove(name)
            for name in self._old:
                file = self._git.folder / name
                file.parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.replace(self._copies / name, file)
                except OSError as error:
                    if error.errno == errno.EXDEV:  # another disk is mounted there
                        shutil.move(self._copies / name, file)
                    elif not (isinstance(error, PermissionError) and is_own_file(file)):
                        raise  # otherwise git could not replace it either
        shutil.rmtree(self._spare, ignore_errors=True)

    def rewritten(self) -> Iterator[tuple[str, Path]]:
        """Each plain file that was one before too, perhaps under another name, with its copy."""
        for name, origin in self._origins.items():
            file = self._git.folder / name
            copy = self._copies / origin
            is_link = file.is_symlink() or copy.is_symlink()
            if origin in self._old and is_own_file(file) and not is_link:
                yield name, copy

    def keep_permissions(self) -> None:
        """Git writes each file anew, so one that was private would be open to everyone."""
        for name, copy in self.rewritten():
            file = self._git.folder / name
            with suppress(OSError):  # not every file system has permissions
                before = copy.stat().st_mode
                now = file.stat().st_mode
                if (before ^ now) & stat.S_IXUSR:  # the patch says whether readers may run it
                    readers = (before & 0o444) >> 2
                    before = (before & 0o666) | (now & readers)
                file.chmod(before & 0o777)
        shutil.rmtree(self._spare, ignore_errors=True)


async def patch_between(git: Git, old: str, new: str) -> Patch:
    files = tuple(await git.changes(old, new))
    if not files:
        return Patch((), "")
    sections = await _sections(git, "--find-renames", old, new)
    if not all(map(_is_text, sections)):
        # A file in another encoding goes as binary, so that the patch can be printed and stored.
        binary = await _binary_sections(git, "--find-renames", old, new)
        if _headings(binary) != _headings(sections):  # line ends count in a binary's likeness
            sections = await _sections(git, "--no-renames", old, new)
            binary = await _binary_sections(git, "--no-renames", old, new)
        pairs = zip(sections, binary, strict=True)
        sections = [text if _is_text(text) else encoded for text, encoded in pairs]
    return Patch(files, b"".join(sections).decode(errors="surrogateescape"))


async def _sections(git: Git, *arguments: str) -> list[bytes]:
    return _SECTION.split((await git.run(*_DIFF, *arguments)).stdout)


async def _binary_sections(git: Git, *arguments: str) -> list[bytes]:
    settings = ("-c", "diff.default.binary=true", "-c", f"core.attributesFile={os.devnull}")
    # In an empty folder, where no .gitattributes can say that a file is text.
    with git.temporary_index() as scratch:
        elsewhere = attrs.evolve(scratch, folder=Path(scratch.env["GIT_INDEX_FILE"]).parent)
        return _SECTION.split((await elsewhere.run(*settings, *_DIFF, *arguments)).stdout)


def _headings(sections: Iterable[bytes]) -> list[bytes]:
    return [section.partition(b"\n")[0] for section in sections]


def _is_text(data: bytes) -> bool:
    try:
        return "\0" not in data.decode()
    except UnicodeDecodeError:
        return False
