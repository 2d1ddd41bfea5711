"""A tool with which a model runs shell commands."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping

import attrs

from trio_agents import Context, toolset
from trio_agents._stages.tool import Tool, callee_of, tool
from trio_agents._values import checks
from trio_agents.coding._settings import StrPath, absolute, environment, unattended, without_secrets
from trio_agents.coding._workspace.commands import UNOPENED, Jobs, ShellCommand, run_to_end
from trio_agents.processes._launch import Launch
from trio_agents.processes._sandbox import Sandbox, check_sandbox
from trio_agents.processes._shared import run_alone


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
