"""The tools that read, list, search and change files. Their docstrings are for the model."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import attrs
import trio

from trio_agents import Context, ToolError
from trio_agents._agent.conversation import current_conversation
from trio_agents._values.messages import ToolMessage
from trio_agents.coding._workspace import pages
from trio_agents.coding._workspace.folder import Folder
from trio_agents.coding._workspace.text import FileText
from trio_agents.processes import Sandbox


@attrs.frozen(eq=False, repr=False)
class Files:
    """One agent's tools, and what it has seen of each file.

    That is a digest in a note, which outlasts a pause and compaction. The notes end with the run,
    so the digest also heads the result, where a later turn of the conversation finds it.
    """

    _ctx: Context
    _root: Path
    _sandbox: Sandbox | None

    async def read_file(
        self, path: str, offset: int = 1, limit: int = 2000, column: int = 1
    ) -> str:
        """Read a text file. Each line comes after its number and a tab, which are not in the file.

        :param path: From the workspace's folder.
        :param offset: The first line to show.
        :param limit: The most lines to show.
        :param column: Where to start in each line, to read on in a very long one.
        """

        def read() -> tuple[Path, str, str]:
            folder = self._folder()
            found = folder.find(path)
            data = folder.read(found)
            shown = pages.numbered(FileText.of(data).shown, offset, limit, column)
            return found, _digest(data), shown

        with _told(path):
            found, digest, shown = await trio.to_thread.run_sync(read)
        return self._saw(found, digest, shown)

    async def list_files(self, path: str = ".", glob: str = "*", offset: int = 1) -> str:
        """List the files and folders under a folder, the nearest first.

        :param glob: Only those whose name or path fits this, such as *.py or src/**/test_*.py.
        :param offset: The first entry to show.
        """

        def listing() -> str:
            folder = self._folder()
            entries = _fitting(folder, folder.find(path), glob)
            rows = (f"{folder.name(each)}{remark}" for each, remark in entries)
            return pages.page(itertools.islice(rows, offset - 1, None), offset)

        pages.check_positive(offset=offset)
        with _told(path):
            return await trio.to_thread.run_sync(listing) or "There is nothing to list."

    async def search_files(
        self, pattern: str, path: str = ".", glob: str = "*", offset: int = 1
    ) -> str:
        """Find the lines of text files that match, as path:line:text.

        :param pattern: A regular expression of Python's. Start it with (?i) to ignore case.
        :param path: A folder, or one file.
        :param glob: Only in files whose name or path fits this, such as *.py.
        :param offset: The first match to show.
        """
        skipped: list[str] = []

        def texts() -> Iterator[tuple[str, int, str]]:
            folder = self._folder()
            top = folder.find(path)
            entries = _fitting(folder, top, glob) if top.is_dir() else [(top, "")]
            for each in (each for each, remark in entries if not remark):
                try:
                    yield f"{folder.name(each)}:", 1, FileText.of(folder.read(each)).shown
                except (OSError, ValueError) as error:
                    if each == top:
                        raise
                    if isinstance(error, OSError):
                        skipped.append(folder.name(each))

        with _told(path):
            found = await pages.matches(pattern, texts(), offset)
        if skipped:
            found += f"\n[{len(skipped)} could not be read, such as {skipped[0]:.200}.]"
        return found

    async def write_file(self, path: str, content: str) -> str:
        """Create a text file, and its folders, or replace the whole of one that you have read."""
        return await self._change(path, lambda text: text.rewritten(content), content, create=True)

    async def edit_file(
        self, path: str, old_str: str, new_str: str, replace_all: bool = False
    ) -> str:
        """Replace text in a file that you have read.

        :param old_str: The exact text, without line numbers. It must be in the file just once.
        :param replace_all: Replace it wherever it is, however often.
        """
        if not old_str:
            raise ToolError("old_str is empty. To create a file or fill one, use write_file.")
        return await self._change(path, lambda t: t.edited(old_str, new_str, replace_all), new_str)

    async def _change(
        self, path: str, edit: Callable[[FileText], bytes], new: str, create: bool = False
    ) -> str:
        def change(old: bytes | None) -> bytes:
            text = FileText.of(old or b"")
            # A write that a crash makes us repeat finds its own work there.
            if old is None or _digest(old) == seen or (create and edit(text) == old):
                return edit(text)
            why = "You have not read it" if seen is None else "It has changed since you read it"
            raise ToolError(f"{path} was not written. {why}. Read it, and then try again.")

        with _told(path):
            if b"\0" in new.encode():
                raise ValueError("Text cannot hold a NUL character")
            folder = await trio.to_thread.run_sync(self._folder)
            found = await trio.to_thread.run_sync(lambda: folder.find(path, to_write=True))
            seen = self._seen(found)
            data = await trio.to_thread.run_sync(folder.replace, found, change, create)
        return self._saw(found, _digest(data), "Written.")

    def _saw(self, path: Path, digest: str, result: str) -> str:
        self._ctx.note(f"seen {self._key(path)}", digest)
        return f"[{self._key(path)}, version {digest}]\n{result}"

    def _seen(self, path: Path) -> str | None:
        seen: str | None = self._ctx.noted(f"seen {self._key(path)}")
        if seen is None:
            heading = re.compile(rf"\[{re.escape(self._key(path))}, version (\w+)\]\n")
            for message in current_conversation().state.continuation.messages:
                for result in message.results if isinstance(message, ToolMessage) else ():
                    if match := heading.match(result.text):
                        seen = match[1]
        return seen

    def _folder(self) -> Folder:
        return Folder(self._root, self._sandbox)

    def _key(self, path: Path) -> str:
        return repr(path.relative_to(self._root).as_posix())


@contextmanager
def _told(path: str) -> Iterator[None]:
    """Whatever is wrong with a path or a file is for the model to hear, and never ends the run."""
    try:
        yield
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ToolError(f"{path!r:.200}: {reason!s:.300}.") from None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _fitting(folder: Folder, top: Path, glob: str) -> Iterator[tuple[Path, str]]:
    if "{" in glob and "," in glob:
        raise ToolError("A glob cannot have {a,b}. Make a call for each.")
    steps = Path(glob).parts if "/" in glob else ("**", glob or "*")
    for path, remark in folder.walk(top):
        ways = (path, Path(folder.name(path)), path.relative_to(top))
        if any(_fits(way.parts, steps) for way in ways):
            yield path, remark


def _fits(names: tuple[str, ...], steps: tuple[str, ...]) -> bool:
    """Each step of a glob takes one name, and ``**`` any number."""
    taken = {0}
    for step in steps:
        if step == "**" and taken:
            taken = set(range(min(taken), len(names) + 1))
        else:
            taken = {n + 1 for n in taken if n < len(names) and fnmatchcase(names[n], step)}
    return len(names) in taken
