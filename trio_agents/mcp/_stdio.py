"""A server that is a command, with one message to a line."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Mapping, Sequence

import trio
from mcp.client.stdio import get_default_environment

from trio_agents._nursery import open_nursery
from trio_agents._secrets import blank, secrets_in
from trio_agents._values.errors import CommandError
from trio_agents.mcp._link import LINGER_SECONDS, McpLink, encode
from trio_agents.processes import Command, Sandbox, open_command
from trio_agents.processes._launch import StrPath


class StdioLink(McpLink):
    # "auto" opens with a probe for the newest protocol. An older server may exit or hang if
    # anything comes before `initialize`, whereas a newer one that lacks it answers with an error.
    modes = ("legacy", "auto")

    def __init__(
        self,
        argv: Sequence[StrPath],
        cwd: StrPath | None,
        env: Mapping[str, str] | None,
        sandbox: Sandbox | None,
        max_message: int,
    ) -> None:
        words = [str(word) for word in argv]
        # An option such as --api-key names the word that follows it.
        self._secrets = secrets_in(env or {}, zip(["", *words], words, strict=False))
        super().__init__(f"`{blank(shlex.join(words), self._secrets):.120}`")
        self._max_message = max_message
        # A server is somebody else's program, and gets no key that it was not given by name.
        env = {**get_default_environment(), **(env or {})}
        self._opening = open_command(argv, cwd=cwd, env=env, sandbox=sandbox, max_line=max_message)
        self._command: Command | None = None

    def error(self, what: str) -> CommandError:
        message = blank(str(super().error(what)), self._secrets)
        if self._command is None:
            return CommandError(message)
        if self._command.returncode:
            message += " If it needs a key or a setting from the environment, pass that in env=."
        stderr = self._command.stderr
        if tail := blank(stderr.decode(errors="replace"), self._secrets)[-2000:].strip():
            message += f" Its stderr ended:\n{tail}"
        return CommandError(message, returncode=self._command.returncode, stderr=stderr)

    async def _carry(self, task_status: trio.TaskStatus[None]) -> None:
        async with self._opening as command, open_nursery() as nursery:
            self._command = command
            task_status.started()
            nursery.start_soon(self._send, command, nursery.cancel_scope)
            with self._incoming:  # closing it fails every call, pending or later
                await self._receive(command)
            nursery.cancel_scope.cancel()

    async def _send(self, command: Command, scope: trio.CancelScope) -> None:
        try:
            async for item in self._outgoing:
                await command.stdin.send_all(encode(item.message) + b"\n")
            await command.stdin.aclose()
        except trio.BrokenResourceError:
            scope.relative_deadline = LINGER_SECONDS  # it may yet say why

    async def _receive(self, command: Command) -> None:
        try:
            async for line in command.lines:
                if (message := self._decode(line)) is not None:
                    await self._deliver(message)
                # Banners and logs are passed over, but a call may be waiting for this one.
                elif line.startswith(b"{") and b'"jsonrpc":' in line:
                    self.loss = f"sent an invalid message: {line[:200]!r}."
                    return
        except CommandError:
            self.loss = (
                f"sent a message of more than {self._max_message:,} bytes. "
                "If that is to be expected, raise max_message."
            )
            return
        with trio.move_on_after(LINGER_SECONDS), contextlib.suppress(CommandError):
            self.loss = f"exited with status {await command.wait()}."
