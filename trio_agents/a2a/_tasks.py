"""A2A's tasks, as a store's submitted runs, and the limits on all of them together.

`_account` makes and reads them, and `_work` performs them.

A context is a key, so its tasks take turns. If the flow has no conversation they need not, and each
has a key of its own. Beside what the store keeps of any run, a task's row has:

- ``party``: a digest of the flow's name and the caller. Every look-up starts from it, so nobody can
  name what is another's.
- ``topic``: a digest of that and the context. A context is forgotten whole, since its conversation
  holds what its tasks held.
- ``mark``: a digest of the latest message, by which a copy of it is known.
- ``note``: the history.

All that sets a task to work is one transaction, and those of a flow take turns. So the limits hold
across processes, and two copies of a message make one task.
"""

from __future__ import annotations

import collections
import contextvars
import functools
import logging
from collections.abc import Callable, Hashable
from typing import Any

import attrs
import sqlalchemy as sa
import trio

from trio_agents import ContinuationError, ProviderError
from trio_agents.a2a import _wire as wire
from trio_agents.store._binding import Binding
from trio_agents.store._orphans import stop
from trio_agents.store._queue import name_in
from trio_agents.store._tables import KEYS, RUNS, begin_writing, delete_keys, id_of, to_text

MAX_TASKS = 10_000
MAX_BYTES = 512 << 20
MAX_WORKING = 1000
MAX_WORKING_PER_CALLER = 250
MAX_OUTPUT = 64 << 20
"""The most bytes of tokens, progress and answer that one run may send."""
RUN_SECONDS = 6 * 3600.0
KEEP_SECONDS = 24 * 3600.0
SWEEP_SECONDS = 60.0

LOG = logging.getLogger("trio_agents.a2a")

CHANGED = "CASE WHEN r.state = 'queued' THEN r.submitted ELSE r.ended END"
_ROW_BYTES = 300
_SLACK = 0.01
"""Adding up all the tasks is slow, so it is done once for this share of them."""
_SUMS = f"""count(*) AS tasks, count(*) FILTER (WHERE state = 'queued') AS working,
    coalesce(sum({_ROW_BYTES} + length(note) + coalesce(length(outcome), 0)), 0) AS size"""
_OURS = f"{RUNS.name} AS r WHERE flow = :flow AND party IS NOT NULL"
_AT_WORK = f"{RUNS.name} AS r WHERE flow = :flow AND state = 'queued'"
_CONTEXTS = f"SELECT party, topic, {_SUMS}, max({CHANGED}) AS changed FROM {_OURS} GROUP BY 1, 2"


@attrs.define(eq=False, repr=False)
class Service:
    """The tasks of one flow, as one `serve` block comes to them."""

    binding: Binding
    """It has the flow and its options, and no key yet."""
    approvals: bool
    identify: Callable[[Any], object] | None
    is_private: bool
    """Whether the store is in memory, and only this block has it."""
    is_closed: bool = False
    room: float = 0
    """The share that this process may add before it looks again at how full the store is."""
    streams: collections.Counter[str] = attrs.Factory(collections.Counter)
    variables: dict[str, contextvars.Context] = attrs.Factory(dict)
    """By task, those of the request that queued it, for its run to start in."""
    name_for: Callable[[Hashable], str] = attrs.Factory(
        lambda: functools.lru_cache(MAX_TASKS)(lambda caller: wire.new_id())
    )
    """For a caller that is any object, which only this process can tell from others."""

    @property
    def name(self) -> bytes:
        return name_in(self.binding.queue, self.binding.flow.label)

    def ask(self, connection: sa.Connection, statement: str, **given: object) -> list[Any]:
        return self.binding.database.ask(connection, statement, flow=self.name, **given)

    async def query(self, statement: str, **given: object) -> list[Any]:
        database = self.binding.database
        return await database.transact(lambda c: self.ask(c, statement, **given), atomic=False)

    def lock(self, connection: sa.Connection) -> None:
        begin_writing(connection)
        if not self.binding.database.is_sqlite:
            number = int.from_bytes(id_of(repr(self.name))[:7])
            self.ask(connection, "SELECT pg_advisory_xact_lock(:number)", number=number)

    def admit(
        self, connection: sa.Connection, party: bytes | None, topic: bytes, size: int
    ) -> None:
        """Make room for work on a message of ``size`` bytes, sparing its context, or refuse it.

        ``party`` is ``None`` for strangers, who cannot be told apart and so have no shares.
        """
        count = f"SELECT count(*), count(*) FILTER (WHERE party = :party) FROM {_AT_WORK}"
        [(working, own)] = self.ask(connection, count, party=party)
        if self.is_closed:
            raise wire.busy("The server has stopped.")
        if working >= MAX_WORKING or own >= MAX_WORKING_PER_CALLER:
            raise wire.busy("Too many tasks are at work.")
        self.room -= share(1, _ROW_BYTES + size)
        if self.room < 0:
            [held] = self.ask(connection, f"SELECT {_SUMS} FROM {_OURS}")
            tasks, size = held.tasks + 1, int(held.size) + size
            self.room = min(_SLACK, 1 - share(tasks, size))
            if self.room < 0:
                self._make_room(connection, topic, tasks, size)

    def _make_room(self, connection: sa.Connection, topic: bytes, tasks: int, size: int) -> None:
        # Each context, with what its caller will still have when it is the next to go.
        ranked = f"""SELECT *, sum(tasks) OVER w AS own_tasks, sum(size) OVER w AS own_size
            FROM ({_CONTEXTS}) AS c WINDOW w AS (PARTITION BY party
                ORDER BY working DESC, topic = :topic DESC, changed DESC, topic)"""
        contexts = self.ask(connection, ranked, topic=topic)
        doomed = []
        for each in sorted(contexts, key=lambda c: -share(c.own_tasks, c.own_size)):
            # One endless conversation must not push out everyone else's. Otherwise this goes on
            # until those that stay leave some slack.
            if each.topic == topic or share(tasks - 1, size) <= 1 - _SLACK:
                break
            if not each.working:
                doomed.append(each)
                tasks, size = tasks - each.tasks, size - int(each.size)
        if share(tasks, size) > 1:
            raise wire.busy("The server has no room for another task.")
        self._forget(connection, doomed)

    async def sweep(self) -> None:
        """Forget the contexts that have long been idle, and stop the tasks that are overdue.

        A run has a deadline of its own. This is for a task that no server takes, or takes late.
        """
        idle = f"SELECT topic FROM ({_CONTEXTS}) AS c WHERE working = 0 AND changed <= NOW - :age"
        queued = f"""SELECT text, NOW - submitted AS age,
                (SELECT text FROM {KEYS.name} WHERE id = r.key_id) AS key
            FROM {_AT_WORK}"""

        def work(connection: sa.Connection) -> list[Any]:
            self.lock(connection)
            self._forget(connection, self.ask(connection, idle, age=KEEP_SECONDS))
            return self.ask(connection, queued)

        unused = set(self.variables)
        for run in await self.binding.database.transact(work):
            unused.discard(id := to_text(run.text))
            if run.age > RUN_SECONDS + SWEEP_SECONDS:
                await self.stop(to_text(run.key), id)
        for id in unused:
            self.variables.pop(id, None)

    async def stop(self, key: str, id: str) -> None:
        """It returns once nothing of the task's run is left."""
        try:
            await stop(self.under(key), id)
        except (ContinuationError, ProviderError) as error:
            # It has just been erased, or else a job is left, which the next task tries again.
            LOG.warning("While cancelling the task %s: %s", id, error)

    async def cancel_what_is_left(self) -> None:
        """For when no other block will ever serve it. Its streams see the keys' mail, and end."""
        cancel = f"""UPDATE {RUNS.name} SET state = 'stopped', ended = NOW
            WHERE state IN ('queued', 'paused')"""
        with trio.CancelScope(shield=True):
            await self.query(cancel)
            await self.query(f"UPDATE {KEYS.name} SET mail = mail + 1")

    def under(self, key: str) -> Binding:
        return attrs.evolve(self.binding, key=key)

    def _forget(self, connection: sa.Connection, contexts: list[Any]) -> None:
        keys = f"SELECT DISTINCT key_id FROM {RUNS.name} WHERE topic IN :topics"
        if contexts:
            runs = self.ask(connection, keys, topics=[each.topic for each in contexts])
            delete_keys(connection, [run.key_id for run in runs])


def share(tasks: float, size: float) -> float:
    """How much that is of what a server keeps."""
    return max(int(tasks) / MAX_TASKS, int(size) / MAX_BYTES)
