"""Cancelling the batch jobs of a run that is stopped.

Only a model has the key to a provider. So a run's holder leaves its jobs to the `open_batch` block
that is looking after them. What is left, as when nobody held the run, falls to whoever stopped it.

`_services` is imported only for a run that has jobs, since it brings every provider with it.
"""

from __future__ import annotations

from collections.abc import Collection

import sqlalchemy as sa
import trio

from trio_agents._agent.agent import AgentNode
from trio_agents._format.snapshot import Snapshot
from trio_agents._graph.node import Node
from trio_agents._run.context import Context
from trio_agents._run.invocation import Invocation
from trio_agents._values.errors import CompositionError, ContinuationError
from trio_agents.store._contents import JOB, KeyContents, job_row
from trio_agents.store._mail import Address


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


def left_by_a_stop(contents: KeyContents) -> Snapshot | None:
    return contents.snapshot if contents.state == "stopped" and contents.rows.names(JOB) else None


async def cancel(to: Address, flow: Node, snapshot: Snapshot) -> None:
    """Then the key forgets them, so if it is resumed their requests are sent again."""
    from trio_agents._services import jobs

    nodes = [flow]
    for node in nodes:
        inside = [*node.parts, *node.occupants.values(), *node.holders()]
        nodes += [each for each in inside if each not in nodes]
    try:
        await jobs.cancel(snapshot, [n.spec.model for n in nodes if isinstance(n, AgentNode)])
    except CompositionError as error:
        raise ContinuationError(
            f"The run under the key {to.key!r:.80} is stopped, but its batch jobs go on: {flow!r} "
            "names no model that can cancel them. Call store.bind(agent, key).stop(), with the "
            "agent that made them."
        ) from error

    def forget(connection: sa.Connection) -> None:
        drop = "DELETE FROM $rows WHERE key_id = :id AND name IN :names"
        if (key := to.lock(connection)) and not key.is_held:  # or its new holder finds them ended
            to.ask(connection, drop, names=[job_row(job) for job in snapshot.jobs])

    await to.database.transact(forget)
