"""Cancelling the batch jobs of a run that is stopped.

Only a model has the key to a provider. So a run's holder leaves its jobs to the `open_batch` block
that is looking after them. The rest are cancelled with the models that the flow names.

`_services` is imported only for a run that has jobs, since it brings every provider with it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

from trio_agents._agent.agent import AgentNode
from trio_agents._format.snapshot import Snapshot
from trio_agents._graph.node import Node
from trio_agents._run.context import Context
from trio_agents._run.invocation import Invocation
from trio_agents._values.errors import CompositionError

if TYPE_CHECKING:
    from trio_agents._services.jobs import OpenJob

Tended: TypeAlias = Mapping[str, "OpenJob"]
"""A live view of the jobs that a block has yet to let go of."""


def disown(root: Invocation) -> Tended:
    """Call this just before cancelling the run, or its block would spare the jobs that it found."""
    if not root.run.journal.jobs:
        return {}
    from trio_agents._services.batch import Ledger

    tended = Ledger.of(Context(root)).jobs
    for id in tended:
        root.run.journal.drop_job(id)
    return tended


async def wait_until_gone(jobs: Tended) -> None:
    """The block's clean-up is bounded, and so this is."""
    while jobs:
        await next(iter(jobs.values())).let_go.wait()


async def abandon(snapshot: Snapshot, flows: list[Node]) -> bool:
    """Say if its jobs were cancelled. If not, that is logged. It is shielded, and bounded."""
    from trio_agents._services.tasks import cleaning_up

    names = ", ".join(f"{job.remote_id or job.id} at {job.provider}" for job in snapshot.jobs)
    with cleaning_up(lambda: f"Could not cancel the batch jobs {names}, which now have no run"):
        await ask_providers(snapshot, flows)
        return True
    return False


async def ask_providers(snapshot: Snapshot, nodes: list[Node]) -> None:
    """Raises `CompositionError` if none of ``nodes`` names a model at a job's provider."""
    from trio_agents._services import jobs

    for node in nodes:
        inside = [*node.parts, *node.occupants.values(), *node.holders()]
        nodes += [each for each in inside if each not in nodes]
    try:
        await jobs.cancel(snapshot, [n.spec.model for n in nodes if isinstance(n, AgentNode)])
    except CompositionError as error:
        raise CompositionError(f"{nodes[0]!r} names no model that can cancel them.") from error
