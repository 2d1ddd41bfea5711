"""A file's text as a model sees it, and changing it so that every other byte stays as it was.

The model sees no byte-order mark, and ``\\n`` for each line end. It writes the same way, and the
file's own are put back.
"""

from __future__ import annotations

import codecs
import itertools
import re
from collections import defaultdict, deque
from typing import Self

import attrs

from trio_agents._values.errors import ToolError

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
    b"": "utf-8",
}
_STRAY = re.compile("[\udc80-\udcff]")  # what a byte that is not UTF-8 is decoded to


@attrs.frozen(eq=False, repr=False)
class FileText:
    mark: bytes
    exact: str

    @classmethod
    def of(cls, data: bytes) -> Self:
        mark = next(filter(data.startswith, _MARKS))
        exact = data[len(mark) :].decode(_MARKS[mark], "surrogateescape")
        if "\0" in exact:
            raise ValueError("It is not text, or is UTF-16 with no byte-order mark")
        return cls(mark, exact)

    @property
    def shown(self) -> str:
        return self._plain.encode(errors="surrogateescape").decode(errors="backslashreplace")

    @property
    def _plain(self) -> str:
        return self.exact.replace("\r\n" if "\n" in self.exact else "\r", "\n")

    def rewritten(self, content: str) -> bytes:
        self._check(content)
        content, plain = self._meant(content), self._plain
        return self._encoded(self._joined(["", ""], plain, content) if "\n" in plain else content)

    def edited(self, old: str, new: str, everywhere: bool) -> bytes:
        self._check(new)
        old, new, plain = self._meant(old).replace("\r\n", "\n"), self._meant(new), self._plain
        # Not with `re`, which can hold the interpreter for minutes over lines that are alike.
        around = plain.split(old)
        if len(around) == 1:
            raise ToolError(
                "old_str is not in the file, which is unchanged. Copy it exactly, with its "
                "indentation, and without the line numbers."
            )
        if not everywhere and plain.find(old, len(around[0]) + 1) >= 0:
            raise ToolError(
                "old_str is in the file more than once, and the file is unchanged. Add some of "
                "the lines around it, or give replace_all."
            )
        if (len(around) - 1) * len(new) > 32 << 20:
            raise ToolError("That would make the file too large, so it is unchanged.")
        return self._encoded(self._joined(around, old, new))

    def _joined(self, around: list[str], old: str, new: str) -> str:
        """The file is ``old.join(around)``. Join them by ``new``, with the file's line ends."""
        ends = deque(re.findall("\r?\n" if "\n" in self.exact else "\r", self.exact))
        ends.append(ends[-1] if ends else "\n")  # for a last line that has none
        parts = []
        for index, kept in enumerate(around):
            if index:
                had = [ends.popleft() for _ in range(old.count("\n"))]
                parts.append(_with_ends(new, old, had or [ends[0]]))
            parts.append(re.sub("\n", lambda _: ends.popleft(), kept))
        return "".join(parts)

    def _meant(self, text: str) -> str:
        """``text``, with each of the file's bytes in place of the escape that it was shown as."""
        for escape in set(re.findall(r"\\x[89a-f][0-9a-f]", text)):
            if (stray := chr(0xDC00 + int(escape[2:], 16))) in self.exact:
                if escape in self.exact:
                    raise ToolError(f"The file has {escape} as a byte and as text. Edit around it.")
                text = text.replace(escape, stray)
        return text

    def _check(self, new: str) -> None:
        if not new.isascii() and _STRAY.search(self.exact):
            raise ToolError(
                "The file is not UTF-8, and its encoding is unknown, so only ASCII can be put in "
                "it. It is unchanged."
            )

    def _encoded(self, exact: str) -> bytes:
        if self.mark and not self.exact.startswith("\ufeff"):  # unless the file has two already
            exact = exact.removeprefix("\ufeff")
        return self.mark + exact.encode(_MARKS[self.mark], "surrogateescape")


def _with_ends(new: str, old: str, ends: list[str]) -> str:
    """A line that ``old`` has too keeps its end. Any other takes that of the line in its place."""
    own = defaultdict(list)
    for line, end in reversed(list(zip(old.split("\n"), ends, strict=False))):
        own[line].append(end)
    *lines, rest = re.split("\r?\n", new)
    placed = zip(lines, itertools.chain(ends, itertools.repeat(ends[-1])), strict=False)
    return "".join(line + (own[line].pop() if own[line] else end) for line, end in placed) + rest
