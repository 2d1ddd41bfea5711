"""What is to be run, and what each platform must do to run it."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

import attrs
import trio

from trio_agents._values import checks
from trio_agents._values.errors import CommandError
from trio_agents.processes._sandbox import Sandbox, check_sandbox, confine, inherited_environment

StrPath = str | os.PathLike[str]


def has_python() -> bool:
    """In a frozen or embedding application, ``sys.executable`` is the application itself."""
    is_python = os.path.basename(sys.executable or "").lower().startswith(("python", "pypy"))
    return is_python and not getattr(sys, "frozen", False)


class Disposable(str):
    """An argument that is the path of a temporary file, which is alone in its folder.

    The keeper removes both once the command has ended, since the host may not be there to do it.
    """


@attrs.frozen
class Launch:
    """The checked arguments of one command."""

    command: str | list[str]
    cwd: str | None
    env: dict[str, str] = attrs.field(repr=False)
    grace: float
    sandbox: Sandbox | None = None
    descriptors: tuple[int, ...] = ()
    """More of ours that it inherits, under a keeper."""

    @classmethod
    def of(
        cls,
        command: str | Sequence[StrPath],
        cwd: StrPath | None,
        env: Mapping[str, str] | None,
        grace: float,
        sandbox: Sandbox | None = None,
    ) -> Self:
        if isinstance(command, bytes) or not isinstance(command, Sequence):
            raise TypeError(
                f"A command is a list of arguments, or a string for the shell; got {command!r}."
            )
        if not command:
            raise ValueError("The command is empty. Name a program to run.")
        checks.seconds("grace", grace)
        check_sandbox(sandbox)
        if env is None:
            env = inherited_environment(sandbox)
        variables = {}
        for name, value in env.items():
            if not name or "=" in _text("A name in env", name)[1:]:
                raise ValueError(f"{name!r} cannot be the name of an environment variable.")
            variables[name] = _text(f"env[{name!r}]", value)
        if isinstance(command, str):
            checked: str | list[str] = _text("The command", command)
        else:
            checked = [_text(f"Argument {i}", argument) for i, argument in enumerate(command)]
            if not checked[0]:
                raise ValueError("The command's first argument is empty. Name a program to run.")
        folder = None if cwd is None else _text("cwd", cwd)
        if folder is not None and "PWD" in variables and variables["PWD"] == os.environ.get("PWD"):
            variables["PWD"] = os.path.abspath(folder)  # which some programs go by
        return cls(checked, folder, variables, float(grace), sandbox)

    @property
    def argv(self) -> list[str]:
        """The arguments on POSIX."""
        return ["/bin/sh", "-c", self.command] if isinstance(self.command, str) else self.command

    def confined(self) -> Self:
        """What to start in fact: this, inside its sandbox if it has one. Raises `OSError`."""
        if self.sandbox is None:
            return self
        command = confine(self.sandbox, self.argv, self.cwd, self.env)
        return attrs.evolve(self, command=command, sandbox=None)

    def order(self, *, subreaper: bool) -> tuple[Any, ...]:
        """The arguments of `Keeper.run`."""
        # The environment travels here, not by inheritance, where Python would add LC_CTYPE to it.
        argv = self.argv
        folders = [""] if os.sep in argv[0] else os.get_exec_path(self.env)
        paths = [os.fsencode(os.path.join(folder, argv[0])) for folder in folders]
        env = {os.fsencode(name): os.fsencode(value) for name, value in self.env.items()}
        return paths, list(map(os.fsencode, argv)), env, self.grace, subreaper

    def __str__(self) -> str:
        text = self.command if isinstance(self.command, str) else shlex.join(self.command)
        return f"`{text}`" if len(text) <= 120 else f"`{text[:117]}...`"

    def cannot_start(self, error: OSError) -> CommandError:
        """Explain ``error``. Only a missing program has a `FileNotFoundError` for its cause."""
        program = self.argv[0]
        if self.cwd is not None and not os.path.isdir(self.cwd):
            error = NotADirectoryError(self.cwd)
            reason = f"there is no folder {self.cwd!r}. Create it, or pass another cwd."
        elif not isinstance(error, FileNotFoundError):
            reason = f"{error}."
        elif shutil.which(program, path=os.pathsep.join(os.get_exec_path(self.env))):
            reason = (
                f"the interpreter of {program!r} was not found. Install what its #! line names."
            )
        else:
            reason = f"the program {program!r} was not found. Install it, or give its full path."
        failure = CommandError(f"Cannot run {self}: {reason}")
        failure.__cause__ = error
        return failure


def _text(what: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{what} must be a string or a path, not {type(value).__name__}.")
    text = os.fsdecode(value)  # which leaves a `Disposable` as it is
    if b"\0" in os.fsencode(text):
        raise ValueError(f"{what} holds a NUL character, which no process can be given.")
    return text


class Tree(Protocol):
    """One way to hold a command together with its descendants."""

    def options(self) -> dict[str, Any]:
        """The arguments for `trio.run_process`."""

    async def start(self, process: trio.Process) -> int:
        """Return the command's pid once it runs, or raise `OSError`."""

    async def end(self, process: trio.Process) -> int | None:
        """End all that is left. Return the command's status, or ``None`` if that is lost."""

    def close(self) -> None: ...
