"""Users' values, checked and made ready for a command."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from trio_agents._secrets import is_secret, secrets_in
from trio_agents._values.errors import CompositionError
from trio_agents.processes._launch import StrPath as StrPath
from trio_agents.processes._sandbox import Sandbox, inherited_environment

_NO_QUESTIONS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GCM_INTERACTIVE": "never",  # Git Credential Manager would open a window
    "GIT_EDITOR": "true",
    "GIT_SEQUENCE_EDITOR": "true",
    "EDITOR": "true",
    "VISUAL": "true",
}
# Git sets these for a hook, which our process may be.
_OUR_REPOSITORY = re.compile("GIT_(DIR|COMMON_DIR|WORK_TREE|INDEX_FILE|OBJECT_DIRECTORY|PREFIX)")


def absolute(what: str, path: StrPath) -> str:
    """The path as it is meant now, whatever folder the process later moves to."""
    if not _is_text(path) or not os.fspath(path):
        raise CompositionError(f"{what} takes a path; got {path!r:.80}.")
    return os.path.abspath(path)


def word(what: str, value: str | None) -> str | None:
    """An optional argument, which must not be taken for a flag."""
    if value is None or (isinstance(value, str) and re.fullmatch(r"[^-\s\0][^\0]*", value)):
        return value
    raise CompositionError(
        f"{what} takes a string that does not start with '-'; got {value!r:.80}."
    )


def arguments(given: Iterable[StrPath], what: str = "extra_args=") -> tuple[str, ...]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if items is None or not all(map(_is_text, items)):
        raise CompositionError(f"{what} takes a list of strings, one for each argument.")
    return tuple(os.fspath(item) for item in items)


def environment(env: Mapping[str, str] | None) -> dict[str, str] | None:
    if env is None:
        return None
    if not isinstance(env, Mapping):  # whose value is not shown, as it may hold a key
        raise CompositionError(f"env= takes a mapping; got a {type(env).__name__}.")
    for name, value in env.items():
        if not (_is_text(name) and _is_text(value)):
            raise CompositionError(f"env= takes strings, and its entry {name!r} is not one.")
    return dict(env)


def unattended(env: Mapping[str, str], cwd: str) -> dict[str, str]:
    """``env``, for a program that works in ``cwd`` with nobody there to answer it."""
    variables = {**env, **_NO_QUESTIONS, "PWD": cwd}
    variables.pop("OLDPWD", None)
    return variables


def without_repository(sandbox: Sandbox | None = None) -> dict[str, str]:
    """Our environment, such that git works on the repository that it is run in."""
    ours = inherited_environment(sandbox)
    return {name: value for name, value in ours.items() if not _OUR_REPOSITORY.fullmatch(name)}


def without_secrets(sandbox: Sandbox | None) -> dict[str, str]:
    """What a program that a model steers gets of our environment, if it is given none."""
    ours = without_repository(sandbox)
    kept = {name: value for name, value in ours.items() if not is_secret(name, value)}
    # Git takes settings as numbered pairs of variables, and will not start if one is missing.
    for name, key in ours.items():
        if name.startswith("GIT_CONFIG_KEY_"):
            partner = name.replace("KEY", "VALUE")
            value = ours.get(partner, "")
            if key.lower().endswith(".extraheader") or secrets_in({key: value, "url": key}):
                key, value = "hidden.secret", ""
            kept |= {name: key, partner: value}
    return kept


def _is_text(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and "\0" not in os.fsdecode(value)
