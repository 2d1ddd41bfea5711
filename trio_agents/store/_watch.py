"""Following a run from outside it, to its end. See `_log` for how its events are kept.

A watcher only ever asks for what comes after its place, and keeps no more than a few rows. So the
run knows nothing of it, however many there are and however slow.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import AsyncIterator, Iterable
from typing import Any, Self

import attrs
import sqlalchemy as sa
import trio

from trio_agents._format.events import (
    Completed,
    Event,
    Failed,
    Paused,
    Progress,
    StageFinished,
    StageStarted,
)
from trio_agents._format.snapshot import RunPaused
from trio_agents._run.result import Result
from trio_agents._run.session import Ending
from trio_agents._run.start import check_owner
from trio_agents._values.errors import AgentError
from trio_agents._values.usage import NO_USAGE
from trio_agents.store._binding import Binding
from trio_agents.store._contents import RESULT, KeyContents
from trio_agents.store._database import Database
from trio_agents.store._lease import Stopped, stopped
from trio_agents.store._log import TEXTS, Log, ending_of, log_row, read_events
from trio_agents.store._nearby import MARK_SECONDS, mark_as_watched, nearby, wait_for_key
from trio_agents.store._status import status_of
from trio_agents.store._tables import LOG_SECONDS, id_of, shelf_of, to_text

_ROWS_AT_ONCE = 16


@attrs.frozen(repr=False)
class _Tail:
    """Read where a run stands, and the rows of its log from one name to another."""

    id: bytes
    number: int
    first: str
    last: str
    marks: bool
    """Whether to note on the key that it is watched."""
    lock = None
    weight = 50_000


class Watch:
    """The events of one run. A read that is cancelled loses nothing."""

    waits = True
    """Whether it goes on to the run's end, or only as far as the run has come."""
    wants_steps = False
    """Whether it gets a chat's steps, in place of the events. See `_chat_run`."""

    def __init__(
        self, binding: Binding, run_id: str | None, wants_log: bool, attempt: int = 1
    ) -> None:
        self._binding = binding
        self._run_id = run_id
        self._wants_log = wants_log
        self.number: int | None = None
        """``None`` if the key's newest run was not submitted, and so has no log."""
        self._attempt, self._row, self._count = attempt, 0, 0
        self._log: Log | None = None
        self._events: collections.deque[Event] = collections.deque()
        self._open_stages: dict[tuple[str, ...], str] = {}
        self._marked = -math.inf
        self._is_over = False
        self._is_reading = False
        self._is_open = True

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Self]:
        async with self._binding.database.kept_open():
            if not await self._find_run():
                raise self._binding.address.unknown(self._run_id)
            try:
                yield self
            finally:
                self._is_open = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not self._is_open:
            raise trio.ClosedResourceError(
                "This watch's block has ended. Read it inside the block."
            )
        if self._is_reading:
            raise trio.BusyResourceError("Another task is reading this. Give each its own watch().")
        self._is_reading = True
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            while not self._events:
                if self._is_over:
                    raise StopAsyncIteration
                if not await self._read_memory():
                    await self._read_database()
        finally:
            self._is_reading = False
        return self._take()

    def _take(self) -> Event:
        events = self._events
        event = events.popleft()
        if events and isinstance(event, TEXTS):
            texts = [event.text]
            while events and type(events[0]) is type(event) and events[0].path == event.path:
                texts.append(events.popleft().text)  # type: ignore[union-attr]
            return attrs.evolve(event, text="".join(texts))
        if isinstance(event, Progress) and not event.path:
            steps = [*event.value]
            while events and not events[0].path:
                steps += events.popleft().value  # type: ignore[union-attr]
            return attrs.evolve(event, value=steps)
        return event

    async def _find_run(self) -> bool:
        to = self._binding.address
        which = "" if self._run_id is None else "AND r.id = :run_id"
        query = f"""SELECT k.owner, r.number,
                r.state <> 'queued' AND k.run IS NULL AND (k.updated > r.ended * 1e6 + 1
                    OR k.expires > NOW AND coalesce(r.holder <> k.holder, true)) AS is_outdated,
                r.state NOT IN ('queued', 'paused') AND r.ended <= NOW - {LOG_SECONDS} AS is_old
            FROM $keys AS k LEFT JOIN $runs AS r ON r.key_id = k.id {which}
            WHERE k.id = :id AND (k.state IS NOT NULL OR k.expires > NOW)
            ORDER BY CASE WHEN r.state = 'queued' THEN NOW + 1 ELSE r.ended END DESC, r.number DESC
            LIMIT 1"""
        given = {} if self._run_id is None else {"run_id": id_of(self._run_id)}
        found = await to.database.query(query, id=to.id, **given)
        if not found:
            return False
        [(owner, number, is_outdated, is_old)] = found
        check_owner(owner and to_text(owner), to.owner)
        self.number = None if is_outdated and self._run_id is None else number
        self._wants_log &= not is_old
        return number is not None or self._run_id is None

    async def _read_memory(self) -> bool:
        """Go on from this process's memory, if the run is here and we are not far behind it."""
        log = self._log
        if log is None or log.attempt != self._attempt:
            log = nearby(self._binding.database).logs.get(self._binding.id)
            if log is None or log.run != self.number or log.attempt != self._attempt:
                return False
            self._log = log
        if not self._wants_log:
            await log.ended.wait()
            return False
        row = log.rows.get(self._row)
        if row is None:
            return False
        if len(row) > self._count:
            self._add(row[self._count :])
            self._count = len(row)
        elif self._row < log.open_row:
            self._row, self._count = self._row + 1, 0
        elif log.closed:
            return False
        elif self.waits:
            await log.watchers.park()
        else:
            self._is_over = True
        return True

    async def _read_database(self) -> None:
        bell = nearby(self._binding.database).bell(self._binding.id)
        has_news = await (self._read_key() if self.number is None else self._read_run(self.number))
        if not has_news and self.waits:
            await wait_for_key(self._binding.database, self._binding.id, bell, self._wants_log)
        elif not has_news:
            self._is_over = True

    async def _read_run(self, number: int) -> bool:
        binding, now = self._binding, trio.current_time()
        marks = self._wants_log and now >= self._marked + MARK_SECONDS
        last = self._row + _ROWS_AT_ONCE - 1
        names = log_row(number, self._attempt, self._row), log_row(number, self._attempt, last)
        tail = _Tail(binding.id, number, *(names if self._wants_log else ("-", "-")), marks)
        found = await binding.database.submit(_tail, tail)
        self._marked = now if marks else self._marked
        if not found:
            return self._end(self._failed(binding.address.unknown(self._run_id)))
        run = found[0]
        if run.name is not None:
            for row in found:
                self._add(read_events(row.data, binding.flow.classes)[self._count :])
                self._row, self._count = self._row + 1, 0
            return True
        if run.attempts > self._attempt:
            self._close_stages()
            self._attempt, self._row, self._count = self._attempt + 1, 0, 0
            return True
        if run.state == "queued" or run.is_served:
            return False
        return self._end(await self._ending_of(run))

    async def _ending_of(self, run: Any) -> Ending | None:
        flow = self._binding.flow
        if run.state == "stopped":
            return self._failed(stopped(self._binding.key))
        if run.state != "paused" or run.outcome is not None:  # a decision was found invalid
            [ending] = read_events(run.outcome, flow.classes)
            assert isinstance(ending, Completed | Failed)
            return ending
        if run.keys_run != self.number:
            return self._failed(Stopped("The run was paused, and another has taken its place."))
        snapshot = await self._binding.read(
            lambda contents: contents.snapshot if contents.run == self.number else None
        )
        return None if snapshot is None else ending_of(flow, Paused, snapshot)

    async def _read_key(self) -> bool:
        binding = self._binding
        status = await status_of(binding.database, binding.key)
        if (status is None or status.state == "queued") and not await self._find_run():
            return self._end(self._failed(binding.address.unknown()))
        if status is None or status.state in ("queued", "running"):
            return self.number is not None
        return self._end(await binding.read(self._ending_in))

    def _ending_in(self, contents: KeyContents) -> Ending:
        flow = self._binding.flow
        if contents.state == "stopped":
            return self._failed(stopped(self._binding.key))
        if contents.rows.names(RESULT):
            result = contents.result()
            return ending_of(flow, Completed, result.output, result.usage)
        if contents.state == "paused" and contents.snapshot is not None:
            return ending_of(flow, Paused, contents.snapshot)
        return self._failed(AgentError("The run did not finish. Resume it with run() or submit()."))

    def _failed(self, error: Exception) -> Failed:
        return ending_of(self._binding.flow, Failed, error)

    def _add(self, events: Iterable[Event]) -> None:
        for event in events:
            if bool(event.path) == self.wants_steps:
                continue
            if type(event) is StageStarted:
                self._open_stages[event.path] = event.agent
            elif type(event) is StageFinished:
                self._open_stages.pop(event.path, None)
            self._events.append(event)

    def _close_stages(self) -> None:
        """Finish what a holder that died had started, so that its text is known to be dropped."""
        while self._open_stages:
            path, agent = self._open_stages.popitem()
            self._events.append(StageFinished(agent, path, "cancelled", None, NO_USAGE))

    def _end(self, ending: Ending | None) -> bool:
        if ending is not None:
            self._close_stages()
            self._events.append(ending)
            self._is_over = True
        return self._is_over


async def result_of(binding: Binding, run_id: str | None) -> Result[Any]:
    async with Watch(binding, run_id, wants_log=False).open() as watch:
        ending = await anext(watch)
        if isinstance(ending, Paused):
            raise RunPaused(ending.snapshot)
        if isinstance(ending, Failed):
            raise ending.error
        assert isinstance(ending, Completed)
        bare = Result(ending.output, ending.usage)
        return await binding.read(
            lambda contents: (
                contents.result()
                if contents.run == watch.number and contents.rows.names(RESULT)
                else bare
            )
        )


def _tail(database: Database, connection: sa.Connection, jobs: list[_Tail]) -> list[object]:
    found: dict[_Tail, list[Any]] = {job: [] for job in jobs}  # a run's watchers mostly ask alike
    tails = [*found]
    mark_as_watched(database, connection, [job.id for job in tails if job.marks])
    given: dict[str, object] = {}
    for at, job in enumerate(tails):
        fields = job.id, job.number, job.id + shelf_of(job.first).encode(), job.first, job.last
        given |= {f"{letter}{at}": field for letter, field in zip("abcde", fields, strict=True)}
    asked = ",".join(f"({n}, :a{n}, :b{n}, :c{n}, :d{n}, :e{n})" for n in range(len(tails)))
    # One statement, so that a run which is seen to have ended has no row that is not seen.
    query = f"""SELECT j.column1 AS at, r.state, r.attempts, k.run AS keys_run, l.name, l.data,
            k.expires > NOW AND (r.holder = k.holder
                OR k.run = r.number AND k.state = 'unfinished') AS is_served,
            CASE WHEN l.name IS NULL THEN r.outcome END AS outcome
        FROM (VALUES {asked}) AS j
        JOIN $runs AS r ON r.key_id = j.column2 AND r.number = j.column3
        JOIN $keys AS k ON k.id = r.key_id
        LEFT JOIN $rows AS l ON l.key_id = j.column4
            AND l.name BETWEEN j.column5 AND j.column6
        ORDER BY l.name"""
    for row in database.ask(connection, query, **given):
        found[tails[row.at]].append(row)
    return [found[job] for job in jobs]
