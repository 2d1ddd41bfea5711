"""Watch work in the terminal, or talk to a flow there. Needs the ``display`` extra."""

from trio_agents.display._chat import chat
from trio_agents.display._progress import progress
from trio_agents.display._tree import show

__all__ = ["chat", "progress", "show"]
