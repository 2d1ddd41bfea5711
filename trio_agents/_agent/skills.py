"""Skills: instructions and tools that the model loads when it needs them."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeAlias

import attrs
import trio

from trio_agents._agent.conversation import current_conversation
from trio_agents._agent.toolsets import ToolSet, as_tools
from trio_agents._extras import needs_extra
from trio_agents._paths import inside
from trio_agents._run.context import Context
from trio_agents._stages.callables import as_async
from trio_agents._stages.tool import BadCall, Tool, tool
from trio_agents._values import checks
from trio_agents._values.errors import CompositionError, ToolError
from trio_agents._values.files import File

Knowledge: TypeAlias = str | os.PathLike[str] | Callable[[], object]


def _knowledge(entries: Mapping[str, Knowledge]) -> Mapping[str, Knowledge]:
    for name, entry in entries.items():
        kinds = (str, os.PathLike, Callable)
        checks.instance(f"The knowledge {name!r}", entry, kinds, "text, a Path or a function")
    return MappingProxyType(dict(entries))


@attrs.frozen(eq=False)
class Skill:
    """Instructions, tools and knowledge that stay out of the prompt until the model loads them.

    Until then it sees only ``name`` and ``description``. A continuation remembers what is loaded.
    """

    name: str
    description: str
    instructions: str
    tools: tuple[Tool, ...] = attrs.field(default=(), converter=as_tools)
    knowledge: Mapping[str, Knowledge] = attrs.field(factory=dict, converter=_knowledge)
    """Entries that the model fetches one at a time: text, a file's ``Path``, or a function."""
    hidden: bool = attrs.field(default=False, kw_only=True)
    """The model is not told of it, and cannot load it. You do, in `Continuation.skills`."""

    @classmethod
    def from_path(
        cls, folder: str | os.PathLike[str], *, tools: Iterable[Callable[..., Any]] = ()
    ) -> Skill:
        """Read a folder with a ``SKILL.md``. Its other files are knowledge, read on demand.

        No script in it is run, and no link is followed out of it. This needs the ``skills`` extra.

        Without a ``name``, the folder's is used. A value without quotes is taken as it stands, a
        colon or a ``#`` included. Hidden files, ``node_modules``, ``__pycache__`` and links to
        folders are left out.

        :param folder: The folder, or its ``SKILL.md``. If its author has kept the skill from the
            model, as with ``disable-model-invocation: true``, it is `hidden`.
        :raises CompositionError: For broken front matter, with the file and the line.
        """
        path = _find(Path(folder))
        root = path.parent.resolve()
        lines = _text_of(root, path.name, path).split("\n")
        start, end = _fences(path, lines)
        fields = _front_matter(path, lines[:end], start)
        if not fields.get("description"):
            problem = "it has no description. Add one that says when to use it"
            raise _broken(path, start + 1, problem)
        entries = sorted(set(_entries(root)) - {path.name})
        is_disabled = fields.get(_DISABLE, "").lower() not in _NO
        return cls(
            fields.get("name") or root.name,
            fields["description"],
            "\n".join(lines[end + 1 :]).strip(),
            tools,
            {entry: functools.partial(_read_entry, root, entry) for entry in entries},
            hidden=is_disabled or (_POLICY in entries and _forbids_the_model(root)),
        )


def skill_set(skills: Sequence[Skill]) -> ToolSet:
    """The tool set through which the model reaches ``skills``."""
    by_name = {skill.name: skill for skill in skills}
    listed = [skill.name for skill in skills if not skill.hidden]

    async def load_skill(name: str) -> str:
        """Load one of your skills, with its instructions and tools."""
        if name not in listed:
            raise BadCall(f"There is no skill {name!r}. The skills are: {', '.join(listed)}.")
        current_conversation().add_skill(name)
        return f"The skill {name} is loaded. Its instructions and tools are now among yours."

    async def read_knowledge(skill: str, entry: str) -> object:
        """Read one knowledge entry of a skill that is loaded."""
        if skill not in by_name or skill not in current_conversation().state.continuation.skills:
            raise BadCall(f"No skill {skill!r} is loaded. Call load_skill first.")
        entries = by_name[skill].knowledge
        if entry not in entries:
            raise BadCall(f"{skill} has no entry {entry!r}. Its entries are: {', '.join(entries)}.")
        source = entries[entry]
        if isinstance(source, os.PathLike):
            file = await trio.to_thread.run_sync(File.from_path, source)
            return file if file.text is None else file.text
        return source if isinstance(source, str) else await as_async(source)()

    loader = [tool(load_skill)] if listed else []
    reader = tool(read_knowledge)
    lines = [f"- {name}: {by_name[name].description}" for name in listed]
    listing = "\n".join(["You have these skills. Call load_skill before you use one.", *lines])

    def offer(ctx: Context) -> list[Tool | str]:
        # What is loaded is said in the instructions, so that no trimming can lose it.
        names = current_conversation().state.continuation.skills
        loaded = [skill for skill in skills if skill.name in names]
        items: list[Tool | str] = [listing, *loader] if listed else []
        if any(skill.knowledge for skill in loaded):
            items.append(reader)
        for skill in loaded:
            items += [f"The skill {skill.name} is loaded.\n{skill.instructions}", *skill.tools]
            if skill.knowledge:
                items.append(f"Its entries for read_knowledge: {', '.join(skill.knowledge)}")
        return items

    of_skills = [each for skill in skills for each in skill.tools]
    return ToolSet("skills", offer=offer, tools=[*loader, reader, *of_skills])


# Reading a skill from a folder with a ``SKILL.md`` in it.
#
# The file is YAML front matter between two ``---`` lines, and then the instructions. People write
# that YAML as if it were ``key: the rest of the line``, and the programs that they write it for let
# them. A YAML parser fails at ``description: Use when: x``, and cuts ``order #12`` at the ``#``. So
# a value that starts without a quote or a block sign is taken as it stands, and YAML gets the rest.


MAX_ENTRIES = 10_000
MAX_BYTES = 32 << 20
"""Of ``SKILL.md``, and of each entry."""

_NAME = "SKILL.md"
# An author keeps a skill from the model with this key, or for Codex in this file.
_DISABLE = "disable-model-invocation"
_POLICY = "agents/openai.yaml"
_NO = ("", "false", "no", "off", "0")
_FIELD = r"([\w-]+)\s*:(?:\s+(.*))?"
_BLOCK_SIGN = r"[|>][-+\d]{0,2}([ \t]+#.*)?"
_SKIPPED = ("__pycache__", "node_modules")


def _text_of(root: Path, entry: str, shown: Path) -> str:
    try:
        text = _read(root, entry).text
    except CompositionError:
        text = None  # whose advice is about arguments that we do not have
    except (OSError, ValueError) as error:
        raise CompositionError(f"{shown} cannot be read: {error}") from None
    if text is None:
        raise CompositionError(f"{shown} cannot be read: it is not UTF-8 text. Save it as that.")
    return text


def _forbids_the_model(root: Path) -> bool:
    yaml = _import_yaml()
    try:
        settings = yaml.load(_text_of(root, _POLICY, root / _POLICY), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise CompositionError(f"{root / _POLICY} is not YAML. Mend it: {error}") from None
    match settings:
        case {"policy": {"allow_implicit_invocation": str(is_allowed)}} if is_allowed:
            return is_allowed.lower() in _NO
    return False


def _find(given: Path) -> Path:
    if given.name.lower() == _NAME.lower() and given.is_file():
        return given
    if not given.is_dir():
        raise CompositionError(f"There is no folder {str(given)!r} to read a skill from.")
    found = sorted(path for path in given.iterdir() if path.name.lower() == _NAME.lower())
    if not found:
        raise CompositionError(f"{given} has no {_NAME}. Give the folder of one skill.")
    return found[0]  # upper case sorts first


# The front matter


def _fences(path: Path, lines: list[str]) -> tuple[int, int]:
    """The indexes of the lines that open and close the front matter."""
    start = next((at for at, line in enumerate(lines) if line.strip()), 0)
    if lines[start].strip() != "---":
        raise _broken(path, start + 1, "it must open the file, with a line of ---")
    for at in range(start + 1, len(lines)):
        if lines[at].rstrip() == "---":
            return start, at
    raise _broken(path, start + 1, "it is never closed. End it with a line of ---")


def _front_matter(path: Path, lines: list[str], start: int) -> dict[str, str]:
    """The name, the description and `_DISABLE`. The other fields need only be YAML."""
    yaml = _import_yaml()
    left, bare = _take_bare_values(lines[start + 1 :])
    # Blank lines stand for those above, so that the parser's line numbers are the file's.
    source = "\n".join([""] * (start + 1) + left)
    try:
        root = yaml.compose(source, yaml.BaseLoader)  # it builds no object, and expands no alias
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        if error.context_mark is not None and "block" not in error.context:
            mark = error.context_mark  # where the quote or the list opened that was not closed
        raise _broken(path, mark.line + 1, f"{error.context or 'YAML'}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        line = source.count("\n", 0, error.position) + 1
        raise _broken(path, line, "it holds a control character") from None
    except RecursionError:
        raise _broken(path, start + 1, "it is nested too deeply") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise _broken(path, root.start_mark.line + 1, "its lines must be like `name: value`")
    fields = {}
    for key, value in root.value:
        name = key.value.lower().replace("_", "-") if isinstance(key, yaml.ScalarNode) else None
        if name not in ("name", "description", _DISABLE):
            continue
        if name in fields:
            raise _broken(path, key.start_mark.line + 1, f"it has a second {name}. Keep one")
        if not isinstance(value, yaml.ScalarNode):
            raise _broken(path, key.start_mark.line + 1, f"the {name} must be text. Quote it")
        fields[name] = bare.get(key.value, value.value).strip()
        if name != "description" and key.value in bare:
            fields[name] = fields[name].partition(" #")[0].strip()  # a comment
    return fields


def _take_bare_values(lines: list[str]) -> tuple[list[str], dict[str, str]]:
    """``lines``, as many as there were, without their bare values; and those values by key."""
    left = []
    values = {}
    for first, *rest in _fields(lines):
        field = re.fullmatch(_FIELD, first.rstrip())
        if field is None or not _is_bare(field[1], field[2] or "", rest):
            left += [first, *rest]
            continue
        left += [f"{field[1]}:", *[""] * len(rest)]
        pieces = [field[2] or "", *(line.strip() for line in rest if not line.startswith("#"))]
        values[field[1]] = " ".join(filter(None, pieces))
    return left, values


def _fields(lines: list[str]) -> list[list[str]]:
    """Each line that starts at the margin, with those that continue it."""
    fields: list[list[str]] = []
    for line in lines:
        if fields and (not line or line[0] in " \t#"):
            fields[-1].append(line)
        else:
            fields.append([line])
    return fields


def _is_bare(key: str, value: str, rest: list[str]) -> bool:
    if not value:  # what follows is a structure, unless it is the description
        value = next((line.strip() for line in rest if line.strip()), "")
        if key.lower() != "description" or not value or value.startswith("- "):
            return False
    if value[0] in "[{":
        # `[file] [line]` and `[Beta] Does it` are text. A list that is never closed is a slip.
        return any(sign in line for line in [value, *rest] for sign in "]}")
    return value[0] not in "\"'" and not re.fullmatch(_BLOCK_SIGN, value)


def _import_yaml() -> Any:
    with needs_extra("skills", "Skill.from_path"):
        import yaml
    return yaml


def _broken(path: Path, line: int, problem: str) -> CompositionError:
    return CompositionError(f"{path}, line {line}: the front matter is broken: {problem}.")


# The other files


def _entries(root: Path) -> list[str]:
    """Hidden files are left out, as they may be secrets, and so are links that lead outside."""
    entries = []
    for folder, subfolders, names in os.walk(root):  # which follows no link to a folder
        subfolders[:] = [name for name in subfolders if name[0] != "." and name not in _SKIPPED]
        paths = [Path(folder, name) for name in names if name[0] != "."]
        entries += [path.relative_to(root).as_posix() for path in paths if _is_inside(path, root)]
        if len(entries) > MAX_ENTRIES:
            raise CompositionError(
                f"{root} has more than {MAX_ENTRIES:,} files. Give the skill a folder of its own."
            )
    return entries


def _is_inside(path: Path, root: Path) -> bool:
    """Whether it is a regular file in ``root``, wherever its links lead."""
    return inside(root, path) is not None and os.path.isfile(path)


def _read(root: Path, entry: str) -> File:
    path = root / entry
    if not _is_inside(path, root):  # again, as it may have become a link since it was listed
        raise ValueError("it is not a file inside the skill's folder.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it has more than {MAX_BYTES:,} bytes.")
    return File.from_path(path)


def _read_entry(root: Path, entry: str) -> object:
    try:
        file = _read(root, entry)
    except CompositionError:
        fault = "it is not UTF-8 text or a known medium."
    except (OSError, ValueError) as error:
        fault = str(error)
    else:
        return file if file.text is None else file.text
    raise ToolError(f"{entry} cannot be read: {fault}")
