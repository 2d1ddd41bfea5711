"""`workspace`, with file tools and a shell in one block, and `shell_tool`, a shell alone."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Literal

import attrs
import trio

from trio_agents import CompositionError, Context, Tool, tool
from trio_agents._agent.toolsets import ToolSet, toolset
from trio_agents._nursery import open_nursery
from trio_agents._stages.tool import callee_of
from trio_agents._values import checks
from trio_agents.coding._settings import StrPath, absolute, environment, unattended, without_secrets
from trio_agents.coding._workspace.commands import UNOPENED, Jobs, Shell, ShellCommand, run_to_end
from trio_agents.coding._workspace.files import Files
from trio_agents.processes._launch import Launch
from trio_agents.processes._sandbox import Sandbox, check_sandbox
from trio_agents.processes._shared import SharedSandbox, run_alone


def workspace(
    root: StrPath,
    *,
    access: Literal["read", "edit", "all"] = "read",
    sandbox: Sandbox | None = None,
    needs_approval: bool | Callable[..., object] | None = None,
) -> ToolSet:
    """Make the tools with which an agent works in the folder ``root``.

    The file tools never leave ``root``, and write neither in ``.git`` nor over a file that the
    model has not read as it now is. The calls of one reply run in the order written. Commands end
    with the agent, or at a pause, and on resuming the model is told which.

    After an edit, another hard link to the file keeps the old text. The sandbox can always read
    your Python, which starts the commands inside it.

    :param access: ``"read"`` to read, list and search; ``"edit"`` also to write and to replace
        text; ``"all"`` also for a shell, in which a command may be left running.
    :param sandbox: One for all of an agent's commands. The file tools obey it too.
    :param needs_approval: ``True`` for each write and command, ``False`` for none, or a predicate
        on ``command``. By default commands need it, unless they are in a sandbox with no network.
    """
    check_sandbox(sandbox)
    folder = os.path.realpath(absolute("workspace(root)", root))
    if access not in ("read", "edit", "all"):
        raise CompositionError(
            f"workspace(access=) is 'read', 'edit' or 'all'; got {access!r:.80}."
        )
    if access != "all" and not isinstance(needs_approval, bool | None):
        raise CompositionError(
            "workspace(needs_approval=) can be a predicate only on commands, which take "
            "access='all'. To approve each write, give True."
        )
    by_default = sandbox is None or sandbox.network
    of_commands = by_default if needs_approval is None else needs_approval

    def tools(jobs: Jobs, ctx: Context, nursery: trio.Nursery) -> list[Tool]:
        run = run_alone if sandbox is None else SharedSandbox(nursery).run
        env = unattended(without_secrets(sandbox), folder)

        async def start(command: str, sink: Callable[[bytes], object]) -> int:
            return await run(Launch.of(command, folder, env, 5, sandbox), sink)

        files = Files(ctx, Path(folder), sandbox)
        made = [tool(files.read_file), tool(files.list_files), tool(files.search_files)]
        if access != "read":
            for write in (files.write_file, files.edit_file):
                made.append(tool(write, needs_approval=needs_approval is True))
        if access == "all":
            made.append(tool(Shell(jobs, start, nursery).shell, needs_approval=of_commands))
            made += [tool(jobs.shell_output), tool(jobs.shell_end)]
        return [tool(each, sequential=True) for each in made]

    async def block(ctx: Context) -> AsyncIterator[list[Tool]]:
        if not os.path.isdir(folder):  # noqa: ASYNC240
            raise CompositionError(f"There is no folder {folder!r} for a workspace. Create it.")
        jobs = Jobs(ctx)
        jobs.tell_of_the_lost()
        async with open_nursery() as nursery:
            yield tools(jobs, ctx, nursery)
            nursery.cancel_scope.cancel()

    known = tools(Jobs(UNOPENED), UNOPENED, UNOPENED)
    details = {"root": folder, "sandbox": sandbox}
    return toolset(block, name="workspace", tools=known, details=details)


def shell_tool(
    cwd: StrPath,
    *,
    timeout: float = 120,
    needs_approval: bool | Callable[..., object] = True,
    env: Mapping[str, str] | None = None,
    max_output: int = 20_000,
    name: str = "shell",
    sandbox: Sandbox | None = None,
) -> Tool:
    """Make a tool that runs a ``command`` in the shell, and gives its exit code and output.

    Without ``sandbox``, a command can do whatever your process can. When it exits, times out or is
    cancelled, every process that it started is ended.

    :param cwd: The folder that each command starts in.
    :param timeout: After this many seconds the model is given an error, with the output so far.
    :param needs_approval: ``True``, ``False``, or a predicate on ``command``.
    :param env: Replaces the environment. By default a command gets yours, less its secrets.
    :param max_output: The most bytes of output for the model: the start and the end of more. It
        is then offered a second tool, ``shell_output``, to read or search the rest.
    :param sandbox: Confines each command. Where it cannot, the run fails with a `CommandError`.
    """
    check_sandbox(sandbox)
    checks.seconds("shell_tool(timeout=)", timeout)
    checks.whole_number("shell_tool(max_output=)", max_output, least=2)
    folder, variables = absolute("shell_tool(cwd)", cwd), environment(env)

    reader = f"{name}_output"
    kept: dict[int, Jobs] = {}  # for each agent at work, which is known by its `ctx.state`

    async def start(command: str, sink: Callable[[bytes], object]) -> int:
        given = unattended(without_secrets(sandbox) if variables is None else variables, folder)
        return await run_alone(Launch.of(command, folder, given, 5, sandbox), sink)

    async def shell(command: str, ctx: Context) -> str:
        job = ShellCommand(command, max_output)
        return await run_to_end(job, start, timeout, ctx, kept.get(id(ctx.state)))

    async def keep_output(ctx: Context) -> AsyncIterator[list[Tool]]:
        kept[id(ctx.state)] = jobs = Jobs(ctx, reader)
        try:
            yield [tool(jobs.shell_output, name=reader, when=lambda ctx: jobs.count)]
        finally:
            del kept[id(ctx.state)]

    details = {
        "cwd": folder,
        "sandbox": sandbox,
        "env": None if variables is None else sorted(variables),  # whose values may be secret
    }
    description = (
        "Run a shell command, and get its exit code and output. Each command has a new shell in "
        f"the working folder, no input, and {timeout:g} seconds. Whatever it leaves in the "
        "background is ended with it. Of long output you get the start and the end."
    )
    beside = toolset(keep_output, name=name, tools=[tool(Jobs(UNOPENED).shell_output, name=reader)])
    made = tool(shell, name=name, description=description, needs_approval=needs_approval)
    return Tool(attrs.evolve(callee_of(made), details=details, beside=beside))
