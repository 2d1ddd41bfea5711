"""What goes into a CLI's command line, and onto its input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, TypeAlias

import attrs

from trio_agents._convert import jsontext
from trio_agents._values.requests import Effort

Access: TypeAlias = Literal["read", "edit", "all", "ask"]


@attrs.frozen
class CliOptions:
    """What the user chose, as far as it shapes the arguments."""

    model: str | None = None
    access: Access = "read"
    project_settings: bool = False
    extra_args: tuple[str, ...] = attrs.field(default=(), repr=False)
    agent: str | None = attrs.field(default=None, repr=False)
    """The agent behind a CLI that is only a client."""
    effort: Effort | None = None


@attrs.frozen
class Scratch:
    """An argument that is the path of a file with this text, for the length of the launch."""

    text: str
    name: str = "input"


Arguments: TypeAlias = list[str | Scratch]


@attrs.frozen
class Relay:
    """The MCP server that a CLI must start to reach our tools. See `tool_server`."""

    name: ClassVar[str] = "trio-agents"

    command: str
    args: Sequence[str]
    env: Mapping[str, str] = attrs.field(repr=False)
    """It holds a secret, and so must not go in an argument."""
    tools: Sequence[str]


def option(flag: str, value: str | Scratch | None) -> Arguments:
    return [flag, value] if value and value != Scratch("") else []


def as_json(data: object) -> str:
    return jsontext.dumps(data).decode()


def as_line(**message: object) -> str:
    return as_json(message) + "\n"
