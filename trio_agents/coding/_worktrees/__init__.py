"""Git worktrees and patches.

Read `git`, `changes` and `block`. The hard part is `replay`, with `state`.
"""
