"""Finding keys by owner, state and time, and erasing them."""

from __future__ import annotations

import datetime
from typing import Any, Literal, TypeAlias

import attrs
import sqlalchemy as sa

from trio_agents._nursery import open_nursery
from trio_agents._values.errors import ContinuationError
from trio_agents._values.usage import NO_USAGE, Usage
from trio_agents.store._database import Database
from trio_agents.store._lease import current_key
from trio_agents.store._mail import Address, stop
from trio_agents.store._quota import lock_owners
from trio_agents.store._tables import (
    KEYS,
    MEMORIES,
    QUOTAS,
    ROWS,
    RUNS,
    SPENDING,
    WORDS,
    begin_writing,
    delete_keys,
    id_of,
    notes_of,
    read_value,
    to_bytes,
    to_text,
)

State: TypeAlias = Literal[
    "queued", "running", "paused", "idle", "stopped", "failed", "interrupted"
]

_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)
_TICK = datetime.timedelta(microseconds=1)
_LONGEST = datetime.timedelta(days=1_000_000)  # whose microseconds still fit a column
_KEYS_AT_ONCE = 200
_STORED_AS = {
    "queued": [],
    "running": ["unfinished", "stopped"],
    "interrupted": ["unfinished", "interrupted"],
}
_BY_ITS_RUNS = {
    "queued": KEYS.c.queued.is_not(None),
    "running": KEYS.c.id.in_(sa.select(RUNS.c.key_id).where(RUNS.c.holder.is_not(None))),
}
_QUEUED = (
    sa.select(RUNS.c.flow)
    .where(RUNS.c.key_id == KEYS.c.id, RUNS.c.state == "queued")
    .correlate(KEYS)
)


@attrs.frozen
class Status:
    """Where a key stands."""

    key: str
    owner: str | None
    title: str | None
    """The start of its first message, until `Bound.rename`."""
    state: State
    updated: datetime.datetime
    """When a run last began or ended, or a call was decided. It is in UTC."""
    usage: Usage
    """Of all its runs, up to the last time that one ended or paused."""
    reason: str | None = None
    """What it waits for, if it is queued."""


async def status_of(database: Database, key: str) -> Status | None:
    query = _statuses(database).where(KEYS.c.id == id_of(key))
    row = await database.transact(
        lambda connection: connection.execute(query).first(), atomic=False
    )
    return None if row is None else _status(row)


async def find(
    database: Database,
    owner: str | None,
    state: State | None,
    before: Status | None,
    limit: int,
    prefix: str = "",
) -> list[Status]:
    query = _statuses(database).order_by(KEYS.c.updated.desc(), KEYS.c.id.desc()).limit(limit)
    if owner is not None:
        query = query.where(KEYS.c.owner_id == id_of(owner))
    if start := to_bytes(prefix):
        query = query.where(
            sa.func.substr(KEYS.c.text, 1, len(start), type_=KEYS.c.text.type) == start
        )
    if before is not None:
        place = (before.updated - _EPOCH) // _TICK, id_of(before.key)
        query = query.where(sa.tuple_(KEYS.c.updated, KEYS.c.id) < place)
    queries = [query]
    if state is not None:
        # A query for each way to have that state, so that each can follow an index.
        ways = [KEYS.c.state == stored for stored in _STORED_AS.get(state, [state])]
        if state in _BY_ITS_RUNS:
            ways.append(_BY_ITS_RUNS[state])
        queries = [query.where(way, state_of_key(database) == state) for way in ways]

    def work(connection: sa.Connection) -> list[Status]:
        rows = {row.id: row for each in queries for row in connection.execute(each)}
        newest = sorted(rows.values(), key=lambda row: (row.updated, row.id), reverse=True)
        return [_status(row) for row in newest[:limit]]

    return await database.transact(work, atomic=False)


async def erase(database: Database, owner: str | None, age: datetime.timedelta | None) -> int:
    now = database.now()
    owns_jobs = sa.exists().where(ROWS.c.key_id == KEYS.c.id, ROWS.c.name.like("part/job/%"))
    doomed = sa.select(KEYS.c.id, KEYS.c.state).limit(_KEYS_AT_ONCE).with_for_update()
    if owner is not None:
        doomed = doomed.where(KEYS.c.owner_id == id_of(owner))
    if age is not None:
        latest = sa.cast((now - min(age, _LONGEST).total_seconds()) * 1e6, sa.BigInteger)
        doomed = doomed.where(KEYS.c.updated <= latest, KEYS.c.expires <= now, ~_QUEUED.exists())
    gone: set[bytes] = set()

    def check(connection: sa.Connection) -> None:
        for text in connection.scalars(doomed.with_only_columns(KEYS.c.text).where(owns_jobs)):
            raise ContinuationError(
                f"The run under the key {to_text(text)!r:.80} owns batch jobs, which cost "
                "money and would be lost, so it was not erased. Collect or cancel them."
            )

    def find_held(connection: sa.Connection) -> list[str]:
        held = doomed.with_only_columns(KEYS.c.text).limit(None).where(KEYS.c.expires > now)
        return list(map(to_text, connection.scalars(held)))

    def erase_some(connection: sa.Connection, *which: sa.ColumnElement[bool]) -> bool:
        begin_writing(connection)
        keys = connection.execute(doomed.where(~owns_jobs, *which)).all()
        if keys:
            delete_keys(connection, [key.id for key in keys])
            gone.update(key.id for key in keys if key.state is not None)
        elif owner is not None and age is None and not which:
            check(connection)
            lock_owners(connection, [id_of(owner)])
            for table in MEMORIES, WORDS:
                connection.execute(table.delete().filter_by(namespace=notes_of(owner)))
            for table in SPENDING, QUOTAS:
                connection.execute(table.delete().filter_by(owner_id=id_of(owner)))
        return bool(keys)

    if age is None:
        await database.transact(check)
        # These go first, or a serving block would start them in the room that a stop makes.
        while await database.transact(lambda c: erase_some(c, KEYS.c.expires <= now)):
            pass
        async with open_nursery() as nursery:
            for key in await database.transact(find_held):
                if id_of(key) != current_key(database):  # to stop that would cancel this call
                    nursery.start_soon(stop, Address(database, key, None), None)
    # A few at a time, so that other runs can commit in between.
    while await database.transact(erase_some):
        pass
    return len(gone)


def state_of_key(database: Database) -> sa.ColumnElement[str]:
    """A `State`. Only the lease can tell whether a run that is under way is alive."""
    is_held, is_queued = KEYS.c.expires > database.now(), _QUEUED.exists()
    return sa.case(
        (is_held & (is_queued | KEYS.c.state.in_(_STORED_AS["running"])), "running"),
        (is_queued, "queued"),
        (KEYS.c.state == "unfinished", "interrupted"),
        (KEYS.c.state == "queued", "failed"),  # its first run could not begin
        else_=KEYS.c.state,
    )


def _statuses(database: Database) -> sa.Select[*tuple[Any, ...]]:
    first = _QUEUED.order_by(RUNS.c.number).limit(1)
    has_begun = (KEYS.c.run == RUNS.c.number) | RUNS.c.input.is_(None)
    return sa.select(
        *KEYS.c["id", "text", "owner", "title", "updated", "usage"],
        state_of_key(database).label("state"),
        first.label("flow"),
        first.with_only_columns(has_begun).label("has_begun"),
    ).where(KEYS.c.state.is_not(None))


def _status(row: Any) -> Status:
    owner, title = [None if data is None else to_text(data) for data in (row.owner, row.title)]
    usage = NO_USAGE if row.usage is None else read_value(row.usage, Usage)
    reason = None
    if row.state == "queued":
        name = to_text(row.flow).partition("\0")[2]
        reason = f"It waits for a block that has room, and serves {name!r}"
        if row.has_begun:
            reason += " in the version that it began with. See earlier=."
        else:
            reason += ", with all the stages that it had unless it was given that name by named()."
    updated = _EPOCH + row.updated * _TICK
    return Status(to_text(row.text), owner, title, row.state, updated, usage, reason)
