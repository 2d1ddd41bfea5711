"""Finding keys by owner, state and time, and erasing them."""

from __future__ import annotations

import datetime
from typing import Any, Literal, TypeAlias

import attrs
import sqlalchemy as sa

from trio_agents._nursery import open_nursery
from trio_agents._values.usage import NO_USAGE, Usage
from trio_agents.store._contents import JOB, owns_jobs
from trio_agents.store._database import Database
from trio_agents.store._lease import current_key
from trio_agents.store._mail import Address, stop
from trio_agents.store._quota import lock_owners
from trio_agents.store._tables import (
    IS_QUEUED,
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
# A `State`. Only the lease can tell whether a run that is under way is alive.
_STATE = f"""CASE
    WHEN k.expires > NOW AND (k.state IN ('unfinished', 'stopped') OR {IS_QUEUED}) THEN 'running'
    WHEN {IS_QUEUED} THEN 'queued'
    WHEN k.state = 'unfinished' THEN 'interrupted'
    WHEN k.state = 'queued' THEN 'failed'
    ELSE k.state END"""
# The ways to have a state, where it is not simply stored. Each follows an index.
_WAYS = {
    "queued": ["k.has_queue = 1"],
    "interrupted": ["k.state = 'unfinished'", "k.state = 'interrupted'"],
    "running": ["k.has_lease = 1"],
}
_NEXT_RUN = "FROM $runs WHERE key_id = k.id AND state = 'queued' ORDER BY number LIMIT 1"
_STATUSES = f"""SELECT id, text, owner, title, updated, usage, {_STATE} AS state,
        (SELECT flow {_NEXT_RUN}) AS flow,
        (SELECT k.run = number OR input IS NULL {_NEXT_RUN}) AS has_begun
    FROM $keys AS k WHERE k.state IS NOT NULL"""
_OWNS_JOBS = f"EXISTS (SELECT 1 FROM $rows WHERE key_id = k.id AND name LIKE '{JOB}%')"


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
    found = await database.query(f"{_STATUSES} AND id = :id", id=id_of(key))
    return _status(found[0]) if found else None


async def list_keys(database: Database, state: str | None) -> list[str]:
    """See `Store.keys`."""
    states = ["queued", "running", "failed", "interrupted"] if state == "unfinished" else [state]
    query = "SELECT text FROM $keys AS k WHERE k.state IS NOT NULL"
    if state is None:
        found = await database.query(query)
    else:
        found = await database.query(f"{query} AND {_STATE} IN :states", states=states)
    return sorted(to_text(key.text) for key in found)


async def find(
    database: Database,
    owner: str | None,
    state: State | None,
    before: Status | None,
    limit: int,
    prefix: str = "",
) -> list[Status]:
    query, start = _STATUSES, to_bytes(prefix)
    given = {"state": state, "limit": limit, "start": start}
    if owner is not None:
        query += " AND owner_id = :owner_id"
        given["owner_id"] = id_of(owner)
    if start:
        query += f" AND substr(text, 1, {len(start)}) = :start"
    if before is not None:
        query += " AND (updated, id) < (:updated, :id)"
        given |= {"updated": (before.updated - _EPOCH) // _TICK, "id": id_of(before.key)}
    ways = ["true"]
    if state is not None:
        # PostgreSQL would take a bare comparison to hold of few keys, and plan for a long search.
        query += f" AND coalesce({_STATE} = :state, false)"
        ways = _WAYS.get(state, ["k.state = :state"])
    pages = [f"{query} AND {way} ORDER BY updated DESC, id DESC LIMIT :limit" for way in ways]

    def work(connection: sa.Connection) -> list[Status]:
        found = [row for page in pages for row in database.ask(connection, page, **given)]
        rows = {bytes(row.id): row for row in found}
        newest = sorted(rows, key=lambda id: (rows[id].updated, id), reverse=True)
        return [_status(rows[id]) for id in newest[:limit]]

    return await database.transact(work, atomic=False)


async def erase(database: Database, owner: str | None, age: datetime.timedelta | None) -> int:
    doomed, given = "SELECT id, text, state FROM $keys AS k WHERE true", {}
    if owner is not None:
        doomed += " AND owner_id = :owner_id"
        given = {"owner_id": id_of(owner), "notes": notes_of(owner)}
    if age is not None:
        latest = f"CAST((NOW - {min(age, _LONGEST).total_seconds()}) * 1e6 AS bigint)"
        doomed += f" AND updated <= {latest} AND expires <= NOW AND NOT {IS_QUEUED}"
    some = f"LIMIT {_KEYS_AT_ONCE} {'' if database.is_sqlite else 'FOR UPDATE'}"
    gone: set[bytes] = set()

    def check(connection: sa.Connection) -> None:
        for key in database.ask(connection, f"{doomed} AND {_OWNS_JOBS} {some}", **given):
            raise owns_jobs(to_text(key.text))

    def erase_some(connection: sa.Connection, which: str = "") -> bool:
        begin_writing(connection)
        keys = database.ask(connection, f"{doomed} AND NOT {_OWNS_JOBS} {which} {some}", **given)
        if keys:
            delete_keys(connection, [bytes(key.id) for key in keys])
            gone.update(bytes(key.id) for key in keys if key.state is not None)
        elif owner is not None and age is None and not which:
            check(connection)
            lock_owners(connection, [id_of(owner)])
            for table in "$memories", "$words":
                database.ask(connection, f"DELETE FROM {table} WHERE namespace = :notes", **given)
            for table in "$spending", "$quotas":
                database.ask(connection, f"DELETE FROM {table} WHERE owner_id = :owner_id", **given)
        return bool(keys)

    if age is None:
        await database.transact(check)
        # These go first, or a serving block would start them in the room that a stop makes.
        while await database.transact(lambda c: erase_some(c, "AND expires <= NOW")):
            pass
        async with open_nursery() as nursery:
            for key in await database.query(f"{doomed} AND expires > NOW", **given):
                if bytes(key.id) != current_key(database):  # to stop that would cancel this call
                    nursery.start_soon(stop, Address(database, to_text(key.text), None), None)
    # A few at a time, so that other runs can commit in between.
    while await database.transact(erase_some):
        pass
    return len(gone)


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
