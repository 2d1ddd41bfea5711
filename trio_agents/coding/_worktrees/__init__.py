"""Git worktrees and patches.

Read `git`, `checkouts`, `changes` and `block`. The hard part is `replay`, with `state` and `watch`.
"""
