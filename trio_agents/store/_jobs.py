"""Cancelling the batch jobs of a run that is stopped.

Only a model has the key to a provider. So a run's holder leaves its jobs to the `open_batch` block
that is looking after them. What is left, as when nobody held the run, falls to `_orphans`.

`_services` is imported only for a run that has jobs, since it brings every provider with it.
"""

from __future__ import annotations

from collections.abc import Collection

import trio

from trio_agents._run.context import Context
from trio_agents._run.invocation import Invocation


def disown(root: Invocation) -> Collection[str]:
    """Call this just before cancelling the run, or its block would spare the jobs that it found.

    It gives a live view of the jobs that the block has yet to cancel.
    """
    if not root.run.journal.jobs:
        return ()
    from trio_agents._services.batch import Ledger

    tended = Ledger.of(Context(root)).jobs
    for id in tended:
        root.run.journal.drop_job(id)
    return tended


async def wait_until_gone(jobs: Collection[str]) -> None:
    while jobs:  # noqa: ASYNC110, as the block has no event for it. Its clean-up is bounded.
        await trio.sleep(0.05)
