"""What the loop needs to know of an agent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from trio_agents._agent.output import Output
from trio_agents._agent.toolbox import Toolbox
from trio_agents._data.requests import Model, Settings


@attrs.frozen(eq=False, repr=False)
class AgentSpec:
    model: Model
    instructions: str | Callable[..., object]
    settings: Settings
    output: Output
    toolbox: Toolbox
    validate: Callable[[Any], object] | None
    context_name: str | None = None
    """The parameter of ``instructions`` that takes a `Context`."""
    is_member: bool = False
    """Whether it runs in a team, and so puts its name on the conversation."""
