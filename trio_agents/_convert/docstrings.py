"""Descriptions for the model, from docstrings in Google, NumPy, Sphinx or Epydoc style.

What a docstring says of a parameter goes beside that parameter in the schema. All the rest is the
description, word for word. Parsers of docstrings keep only the sections that they know, and would
drop a warning that follows ``Args:``. So this only cuts out what it recognises.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection

from trio_agents._convert import annotations as kinds

# The patterns are left for `re` to compile and keep, so that a program with no tools never does.
_TITLES = "args|arguments|params|attributes|fields|(other )?parameters|keyword arg(ument)?s"
_HEADING = f"(?i)({_TITLES}):?"
_UNDERLINE = "-{3,}"

# The first line of an entry. Any further lines are indented under it.
_GOOGLE = r"(?P<names>\w+)\s*(\(.*?\))?\s*:(?P<text>.*)"
_NUMPY = r"(?P<names>\w+(, *\w+)*)\s*(:\s*(\S*$|(?P<text>.*)))?"
_ROLES = "param|parameter|arg|argument|key|keyword|[ic]?var"
_FIELD = rf"[:@]({_ROLES})\s+(.*?\s)??(?P<names>\w+)\s*:(?P<text>.*)"
_FIELD_TYPE = r"[:@](var)?type\s+(?P<names>\w+)\s*:.*"


def describe(thing: object, names: Collection[str] = ()) -> tuple[str, dict[str, str]]:
    """A function's or class's docstring without the entries for ``names``, and those entries."""
    lines = _docstring(kinds.without_partials(thing)).splitlines()
    prose: list[str] = []
    notes: dict[str, str] = {}
    section = None  # how entries are written here, if this is a section of parameters
    heading: list[str] = []  # held back, since it goes if an entry is the next thing under it
    at = 0
    while at < len(lines):
        line = lines[at].strip()
        is_underlined = at + 1 < len(lines) and re.fullmatch(_UNDERLINE, lines[at + 1].strip())
        entry = None if is_underlined else _entry(line, section, names)
        if entry is not None:
            end = _end_of_entry(lines, at)
            for name in _names(entry):
                notes[name] = " ".join([notes.get(name, ""), _text(entry, lines[at + 1 : end])])
            heading = []
        elif re.fullmatch(_HEADING, line):
            section = _NUMPY if is_underlined else _GOOGLE
            end = at + 2 if is_underlined else at + 1
            prose += heading
            heading = lines[at:end]
        else:
            if is_underlined or (line.endswith(":") and not _indent(lines[at])):
                section = None
            end = at + 1
            if line or not heading:
                prose += [*heading, lines[at]]
                heading = []
        at = end
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(prose))
    return text.strip(), {name: note.strip() for name, note in notes.items()}


def _docstring(thing: object) -> str:
    if isinstance(thing, type):
        text = vars(thing).get("__doc__") or ""
        if text.startswith(f"{thing.__name__}("):  # made up by dataclasses or NamedTuple
            return ""
        return inspect.cleandoc(text)
    texts = [inspect.getdoc(thing)]
    method = inspect.getattr_static(type(thing), "__call__", None)
    if inspect.isfunction(method) and method.__doc__:  # an instance that can be called
        texts.append(inspect.getdoc(method))
    return "\n\n".join(filter(None, texts))


def _entry(line: str, section: str | None, names: Collection[str]) -> re.Match[str] | None:
    for pattern in filter(None, [_FIELD, _FIELD_TYPE, section]):
        entry = re.fullmatch(pattern, line)
        if entry and all(name in names for name in _names(entry)):
            return entry
    return None


def _names(entry: re.Match[str]) -> list[str]:
    return entry["names"].replace(",", " ").split()


def _text(entry: re.Match[str], rest: list[str]) -> str:
    if entry.re.pattern == _FIELD_TYPE:
        return ""
    # In NumPy's style the first line has the type. A bare one says no more than the schema does,
    # but "int, in cents" or "{'a', 'b'}, optional" may.
    first = entry["text"] or ""
    if entry.re.pattern == _NUMPY and rest:
        first = first.removesuffix(", optional")
        first = f"({first})" if "," in first else ""
    return " ".join(" ".join([first, *rest]).split())


def _end_of_entry(lines: list[str], start: int) -> int:
    end = start + 1
    for at in range(start + 1, len(lines)):
        if lines[at].strip():
            if _indent(lines[at]) <= _indent(lines[start]):
                break
            end = at + 1
    return end


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
