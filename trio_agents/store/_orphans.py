"""Stopping a run, and then cancelling the batch jobs that no block was looking after."""

from __future__ import annotations

import sqlalchemy as sa

from trio_agents._format.snapshot import Snapshot
from trio_agents._values.errors import CompositionError, ContinuationError
from trio_agents.store import _jobs, _mail
from trio_agents.store._binding import Binding
from trio_agents.store._contents import JOB, KeyContents, job_row


async def stop(binding: Binding, run_id: str | None) -> None:
    """See `Bound.stop`. The key forgets its jobs, so if it is resumed they are sent again."""
    to = binding.address
    has_jobs = await _mail.stop(to, run_id)
    if not has_jobs or (snapshot := await binding.read(_left_by_a_stop)) is None:
        return
    earlier = binding.teller().earlier if binding.teller else ()
    try:
        await _jobs.ask_providers(snapshot, [binding.flow, *earlier])
    except CompositionError as error:
        raise ContinuationError(
            f"The run under the key {to.key!r:.80} is stopped, but its batch jobs go on: {error} "
            "Call store.bind(agent, key).stop(), with the agent that made them."
        ) from error

    def forget(connection: sa.Connection) -> None:
        drop = "DELETE FROM $rows WHERE key_id = :id AND name IN :names"
        if (key := to.lock(connection)) and not key.is_held:  # or its new holder finds them ended
            to.ask(connection, drop, names=[job_row(job) for job in snapshot.jobs])

    await to.database.transact(forget)


def _left_by_a_stop(contents: KeyContents) -> Snapshot | None:
    return contents.snapshot if contents.state == "stopped" and contents.rows.names(JOB) else None
