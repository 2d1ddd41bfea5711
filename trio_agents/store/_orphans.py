"""Cancelling the batch jobs that no block looks after, as when nobody held a run that is stopped.

Only a model has the key to a provider, so this asks with the models that the flow names.
As in `_jobs`, `_services` is imported only for a key that has jobs.
"""

from __future__ import annotations

import sqlalchemy as sa

from trio_agents._agent.agent import AgentNode
from trio_agents._format.parts import JobPart
from trio_agents._format.snapshot import Snapshot
from trio_agents._graph.node import Node
from trio_agents._values.errors import CompositionError, ContinuationError
from trio_agents.store import _mail
from trio_agents.store._binding import Binding
from trio_agents.store._contents import JOB, KeyContents, job_row
from trio_agents.store._stored_run import StoredRun


async def stop(binding: Binding, run_id: str | None) -> None:
    """See `Bound.stop`. The key forgets its jobs, so if it is resumed they are sent again."""
    to = binding.address
    has_jobs = await _mail.stop(to, run_id)
    if not has_jobs or (snapshot := await binding.read(_left_by_a_stop)) is None:
        return
    earlier = binding.teller().earlier if binding.teller else ()
    await _ask_providers(to.key, snapshot, [binding.flow, *earlier])

    def forget(connection: sa.Connection) -> None:
        drop = "DELETE FROM $rows WHERE key_id = :id AND name IN :names"
        if (key := to.lock(connection)) and not key.is_held:  # or its new holder finds them ended
            to.ask(connection, drop, names=[job_row(job) for job in snapshot.jobs])

    await to.database.transact(forget)


async def abandon_jobs(run: StoredRun) -> None:
    """Cancel those that ``run`` has under its key, when nobody will ever resume them.

    Its next commit, if any, forgets them. So a provider's refusal is only logged.
    """
    contents: KeyContents | None = getattr(run, "_contents", None)  # if it has taken the key
    if contents is None or not contents.rows.names(JOB):
        return
    from trio_agents._services.tasks import cleaning_up

    with cleaning_up(lambda: "Could not cancel the batch jobs of a run that has ended"):
        snapshot = contents.snapshot
        assert snapshot is not None
        contents.apply({JobPart(job).slot: None for job in snapshot.jobs})
        await _ask_providers(run._key, snapshot, [run.flow])


def _left_by_a_stop(contents: KeyContents) -> Snapshot | None:
    return contents.snapshot if contents.state == "stopped" and contents.rows.names(JOB) else None


async def _ask_providers(key: str, snapshot: Snapshot, nodes: list[Node]) -> None:
    from trio_agents._services import jobs

    for node in nodes:
        inside = [*node.parts, *node.occupants.values(), *node.holders()]
        nodes += [each for each in inside if each not in nodes]
    try:
        await jobs.cancel(snapshot, [n.spec.model for n in nodes if isinstance(n, AgentNode)])
    except CompositionError as error:
        raise ContinuationError(
            f"The run under the key {key!r:.80} is stopped, but its batch jobs go on: {nodes[0]!r} "
            "names no model that can cancel them. Call store.bind(agent, key).stop(), with the "
            "agent that made them."
        ) from error
