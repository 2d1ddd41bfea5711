"""Coding CLIs as agents, worktrees for them to work in, and tools for agents of your own."""

from trio_agents.coding._clis.agents import Acp, Acpx, ClaudeCode, Codex, Pi
from trio_agents.coding._workspace.toolset import shell_tool, workspace
from trio_agents.coding._worktrees.block import Worktree, worktree
from trio_agents.coding._worktrees.changes import Patch

__all__ = [
    "Acp",
    "Acpx",
    "ClaudeCode",
    "Codex",
    "Patch",
    "Pi",
    "Worktree",
    "shell_tool",
    "workspace",
    "worktree",
]
