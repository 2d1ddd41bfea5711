"""The coding agents: each is an `Agent` whose model is a CLI."""

from __future__ import annotations

import inspect
import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, TypedDict, TypeVar, Unpack

from typing_extensions import TypeForm

from trio_agents import Budget, CompositionError, Middleware
from trio_agents._agent.agent import Agent, In, Instructions, Out, remember
from trio_agents._agent.toolsets import ToolSet
from trio_agents._values import checks
from trio_agents._values.requests import Effort
from trio_agents.coding._clis.acp import AcpDialect
from trio_agents.coding._clis.acpx import AcpxDialect
from trio_agents.coding._clis.arguments import Access, CliOptions
from trio_agents.coding._clis.claude import ClaudeDialect
from trio_agents.coding._clis.codex import AppServerDialect, CodexDialect
from trio_agents.coding._clis.dialect import Dialect
from trio_agents.coding._clis.needs import program_of
from trio_agents.coding._clis.pi import PiDialect
from trio_agents.coding._clis.runner import Cli
from trio_agents.coding._settings import StrPath, absolute, arguments, environment, word
from trio_agents.processes._sandbox import Sandbox, check_sandbox

Init = TypeVar("Init", bound=Callable[..., None])


class CodingOptions(TypedDict, Generic[In, Out], total=False):
    """What every coding agent takes alike. `_DEFAULTS` has each one's default."""

    description: str
    instructions: Instructions[In]
    input: TypeForm[In]
    output: TypeForm[Out]
    tools: Iterable[Callable[..., Any] | ToolSet]
    model: str | None
    effort: Effort | None
    sandbox: Sandbox | None
    env: Mapping[str, str] | None
    grace: float
    max_line: int
    budget: Budget
    validate: Callable[[Out], object] | None
    middleware: Iterable[Middleware]


_DEFAULTS = {name: each.default for name, each in inspect.signature(Agent).parameters.items()}
_DEFAULTS |= dict.fromkeys(("model", "effort", "sandbox", "env"))
_DEFAULTS |= {"grace": 5, "max_line": 128 << 20}


def _showing_options(init: Init) -> Init:
    """Have ``help()`` and the reference show each of the options in the place of ``**options``."""
    *shown, rest = inspect.signature(init).parameters.values()
    for name, hint in CodingOptions.__annotations__.items():
        default, text = _DEFAULTS[name], hint.__forward_arg__
        shown.append(inspect.Parameter(name, rest.KEYWORD_ONLY, default=default, annotation=text))
    vars(init)["__signature__"] = inspect.Signature(shown, return_annotation=None)
    return init


class _CodingAgent(Agent[In, Out]):
    _dialect: ClassVar[type[Dialect]]
    _asking_dialect: ClassVar[type[Dialect] | None] = None
    _agent: str | None = None

    @_showing_options
    def __init__(
        self,
        name: str,
        *,
        cwd: StrPath,
        access: Access = "read",
        project_settings: bool = False,
        executable: StrPath | None = None,
        extra_args: Iterable[StrPath] = (),
        **options: Unpack[CodingOptions[In, Out]],
    ) -> None:
        given: dict[str, Any] = {name: _DEFAULTS[name] for name in CodingOptions.__annotations__}
        for stray in options.keys() - given.keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {stray!r}")
        given.update(options)
        # What is not taken out of it here is for `Agent`.
        grace, max_line, sandbox, env = map(given.pop, ("grace", "max_line", "sandbox", "env"))
        model, effort = word("model=", given.pop("model")), given.pop("effort")
        checks.seconds("grace=", grace)
        checks.whole_number("max_line=", max_line, least=2)
        checks.instance("project_settings=", project_settings, bool, "True or False")
        check_sandbox(sandbox)
        if sandbox is not None and not sandbox.network:
            raise CompositionError(
                "A coding agent must reach its model, so its sandbox needs network=True."
            )
        extra = arguments(extra_args)
        chosen = CliOptions(model, access, project_settings, extra, self._agent, effort)
        self._dialect.check(chosen)
        program = self._dialect.executable if executable is None else executable
        path = absolute("executable=", program)
        program = path if os.path.dirname(program) else os.fspath(program)
        folder, variables = absolute("cwd=", cwd), environment(env)
        dialect = (self._asking_dialect if access == "ask" else None) or self._dialect
        cli = Cli(dialect, chosen, program, folder, variables, grace, max_line, sandbox)
        if not dialect.takes_tools and given["tools"]:
            raise CompositionError(
                f"{dialect.executable} cannot be given tools=. Use ClaudeCode, Codex or Acp."
            )
        super().__init__(name, model=cli, **given)
        remember(self, cwd, folder)
        remember(self, executable, program)
        remember(self, env, variables)
        remember(self, extra_args, extra)


class ClaudeCode(_CodingAgent[In, Out]):
    """An agent that runs ``claude`` in a folder, and returns its last message.

    Each launch counts as one request. When it ends, or is cancelled, so does every process that it
    started; the continuation then resumes its session. Its own tool calls are only reported.
    The parameters that are not listed here are those of `~trio_agents.Agent`.

    Nobody is there to answer a question, so its environment turns off git's prompts and sets every
    editor to ``true``. Variables that point at your repository, such as ``GIT_DIR``, are not
    inherited. A prompt that starts with ``/``, ``!`` or ``$`` gets the line ``Message:`` before it,
    and is marked as composed by a program. Your tools are served on a loopback port that lasts for
    one launch and answers only to its secret. That takes 64 connections, with 64 calls at once on
    each.

    In a sandbox, an empty read-only file or folder stands in for each of its settings that is
    missing, until the last launch has ended.

    A coding agent's continuation is stamped ``"claude-code"``, ``"codex"``, ``"pi"``,
    ``"acp@<program>"`` or ``"acpx@<agent>"``.

    :param cwd: The folder that it works in.
    :param model: The CLI's name for a model. By default the CLI chooses.
    :param effort: How hard its model thinks, as in `~trio_agents.Settings`.
    :param access: ``"read"`` files, ``"edit"`` them too, or do ``"all"``, commands included.
        With ``"ask"`` it reads, and puts all else to the run's ``approver``. With none, that
        is denied.
    :param tools: Yours, besides its own. A call is an ordinary tool call of the run, except that
        one which needs approval is denied unless the ``approver`` allows it at once.
    :param project_settings: Whether it obeys the folder's own instructions and settings, which
        can run commands whatever ``access`` says.
    :param sandbox: Confines the CLI and all that it starts. It may write its own state folder, but
        not the settings there. It needs ``network=True``.
    :param executable: The program, if it is not the usual one on ``PATH``.
    :param env: Replaces the environment. By default it gets yours, less the secrets that are not
        its provider's.
    :param extra_args: More arguments for the CLI. They are not checked.
    :param grace: Seconds between ``SIGTERM`` and ``SIGKILL``.
    :param max_line: The most bytes in a line of its output, and characters of text in a launch.
    :raises CompositionError: For an option that the CLI cannot honour.
    """

    _dialect = ClaudeDialect


class Codex(_CodingAgent[In, Out]):
    """An agent that runs ``codex``. It takes what `ClaudeCode` takes.

    It runs commands at every level of ``access``, which chooses the sandbox that they run in.

    With ``access="ask"`` it runs as ``codex app-server``, for which ``extra_args`` must be, and is
    not told the reason for a denial. It asks when its model says so, or when its sandbox stops a
    command at once, which then starts again. It would not ask about a command that your ``.rules``
    allow, or a trusted project's, so such a rule is refused unless ``project_settings=True``. A
    skill that the input names as ``$name`` is off for the launch, unless ``instructions`` name it
    too, and an invisible character breaks a link to a skill or an app. The tokens of an interrupted
    launch are counted when its session is next resumed.
    """

    _dialect = CodexDialect
    _asking_dialect = AppServerDialect


class Pi(_CodingAgent[In, Out]):
    """An agent that runs ``pi``. It takes what `ClaudeCode` takes.

    ``access`` chooses its tools, which keep to ``cwd`` unless that is ``"all"``. ``tools`` and
    ``access="ask"`` are refused.
    """

    _dialect = PiDialect


class Acpx(_CodingAgent[In, Out]):
    """An agent that runs any Agent Client Protocol agent through ``acpx``. See `ClaudeCode`.

    ``access="read"`` denies all but reading, and stops an agent that reports more without asking.
    The other levels, ``tools``, ``effort`` and ``project_settings=False`` are refused.

    :param agent: A name that acpx knows, such as ``"gemini"``, or the command line of an agent.
        By default acpx chooses.
    """

    _dialect = AcpxDialect

    @_showing_options
    def __init__(
        self,
        name: str,
        *,
        cwd: StrPath,
        agent: str | None = None,
        access: Literal["read", "all"] = "read",
        project_settings: Literal[True] = True,
        executable: StrPath | None = None,
        extra_args: Iterable[StrPath] = (),
        **options: Unpack[CodingOptions[In, Out]],
    ) -> None:
        vars(self).update(_agent=word("agent=", agent))
        super().__init__(
            name,
            cwd=cwd,
            access=access,
            project_settings=project_settings,
            executable=executable,
            extra_args=extra_args,
            **options,
        )


class Acp(_CodingAgent[In, Out]):
    """An agent that runs a program which speaks the Agent Client Protocol. See `ClaudeCode`.

    When the program asks permission for a tool, ``access`` allows it by its kind, inside ``cwd``.
    Any other request goes to the run's ``approver``, and is denied unless that returns ``True``. A
    program that reports a command or a change for which it had no permission is stopped with a
    `~trio_agents.CommandError`. Only ``sandbox`` can prevent the first.

    ``model`` and ``effort`` are set through the protocol. If the program does not offer them, that
    is a `CompositionError` when it has started, before it is given the prompt.

    The protocol does not say whose a tool is. Yours are recognised as OpenCode, Gemini CLI and
    Claude's adapter name them. With another agent, a call of yours may also be reported, and asked
    about, as its own. On cancellation it is told to stop, and has two seconds, or ``grace`` if that
    is less, to store its session before its processes are ended.

    :param command: Its arguments, such as ``["gemini", "--acp"]``. A string is split as a shell
        would split it.
    """

    _dialect = AcpDialect

    @_showing_options
    def __init__(
        self,
        name: str,
        command: str | Sequence[StrPath],
        *,
        cwd: StrPath,
        access: Access = "read",
        project_settings: Literal[True] = True,
        **options: Unpack[CodingOptions[In, Out]],
    ) -> None:
        argv = _split(command)
        vars(self).update(_agent=program_of(argv))
        super().__init__(
            name,
            cwd=cwd,
            access=access,
            project_settings=project_settings,
            executable=argv[0],
            extra_args=argv[1:],
            **options,
        )


def _split(command: str | Sequence[StrPath]) -> tuple[str, ...]:
    if isinstance(command, str):
        try:
            command = shlex.split(command)
        except ValueError as error:
            raise CompositionError(
                f"Acp's command cannot be split: {error}. Give a list."
            ) from None
    argv = arguments(command, "Acp's command")
    if not argv or not argv[0]:
        raise CompositionError("Acp's command is empty. Give one, such as ['gemini', '--acp'].")
    return argv
