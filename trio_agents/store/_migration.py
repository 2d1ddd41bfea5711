"""Making the tables on first use, and bringing those of an earlier release up to date.

Either is one transaction, under a lock. So a process that is killed leaves the tables as they
were, and one that comes second finds nothing to do. No row of a run is rewritten, and only
one key's are in memory at a time.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from typing import Any

import sqlalchemy as sa
from sqlalchemy.schema import CreateColumn, CreateIndex, CreateTable

from trio_agents._values.errors import ContinuationError
from trio_agents.store._contents import KeyContents, title_and_usage
from trio_agents.store._tables import (
    FORMAT,
    KEYS,
    METADATA,
    ROWS,
    VERSION,
    begin_writing,
    id_of,
    shelf_of,
    to_bytes,
    to_text,
    write_value,
)
from trio_agents.store._turns import Turns

_LOCK = int.from_bytes(b"trioagnt")  # any number that no other program is likely to use
_ROWS_AT_ONCE = 100
_NEWEST_FORMAT = sa.select(sa.func.max(VERSION.c.version))


def is_current(connection: sa.Connection) -> bool:
    """Raises `ContinuationError` for a newer format."""
    try:
        found = connection.scalar(_NEWEST_FORMAT)
    except sa.exc.DBAPIError as error:
        if error.connection_invalidated:
            raise
        return False  # there are no tables, or else `migrate` will meet the same error
    if found not in (None, 1, FORMAT):
        raise ContinuationError(
            f"The store's tables have format version {found}, and this release reads {FORMAT}. "
            "If a newer release made them, upgrade trio-agents."
        )
    return bool(found == FORMAT)


def migrate(connection: sa.Connection, now: sa.ColumnElement[float]) -> None:
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_LOCK)))
    connection.execute(CreateTable(VERSION, if_not_exists=True))
    begin_writing(connection)  # or SQLite's driver would commit each change to a table by itself
    if is_current(connection):
        return
    for table in METADATA.sorted_tables:
        connection.execute(CreateTable(table, if_not_exists=True))
    present = connection.exec_driver_sql(f"SELECT * FROM {KEYS.name} LIMIT 0")
    names = list(present.keys())
    present.close()
    for column in KEYS.columns:
        if column.name not in names:
            definition = CreateColumn(column).compile(connection)
            connection.exec_driver_sql(f"ALTER TABLE {KEYS.name} ADD COLUMN {definition}")
    _describe_keys(connection, now)
    for table in METADATA.sorted_tables:
        for index in table.indexes:
            connection.execute(CreateIndex(index, if_not_exists=True))
    connection.execute(VERSION.delete())
    connection.execute(VERSION.insert().values(version=FORMAT))


def _describe_keys(connection: sa.Connection, now: sa.ColumnElement[float]) -> None:
    """Version 1 kept no times, so its keys count as used now, and none is erased too early."""
    connection.execute(KEYS.update().values(updated=sa.cast(now * 1e6, sa.BigInteger)))
    is_over = (KEYS.c.state == "unfinished") & (KEYS.c.expires <= now)
    connection.execute(KEYS.update().where(is_over).values(state="interrupted"))
    # A key with no rows may be in its first run, and has its owner all the same.
    query = sa.select(KEYS.c.id, KEYS.c.text, ROWS.c.name, ROWS.c.data).order_by(KEYS.c.id)
    query = query.outerjoin(ROWS, ROWS.c.key_id == KEYS.c.id)
    described = []
    with connection.execute(query.execution_options(yield_per=_ROWS_AT_ONCE)) as found:
        for (id, text), group in itertools.groupby(found, lambda row: row[:2]):
            rows = {name: data for _, _, name, data in group if name is not None}
            described.append({"key": id, **_description(to_text(text), rows)})
            added = [(id + shelf_of(name).encode(), name, data) for name, data in _cuts(rows)]
            for start in range(0, len(added), _ROWS_AT_ONCE):
                connection.execute(ROWS.insert().values(added[start : start + _ROWS_AT_ONCE]))
    if described:
        connection.execute(KEYS.update().where(KEYS.c.id == sa.bindparam("key")), described)


def _cuts(rows: dict[str, bytes]) -> list[tuple[str, bytes | None]]:
    """The rows to add, so that a compacted thread has its whole transcript."""
    no_flow: Any = None
    try:
        contents = KeyContents(rows, no_flow)
        Turns(contents).recover_cuts()
    except ContinuationError:
        return []
    return list(contents.rows.writes.items())


def _description(key: str, rows: dict[str, bytes]) -> dict[str, bytes | None]:
    columns: dict[str, bytes | None] = dict.fromkeys(["owner", "owner_id", "title", "usage"])
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(key):
            case ["chat", str(user), str()]:  # as `Chat` names a thread
                columns.update(owner=to_bytes(user), owner_id=id_of(user))
    with contextlib.suppress(ContinuationError):  # a damaged key says so when it is used
        title, usage = title_and_usage(rows)
        columns.update(title=to_bytes(title) if title else None, usage=write_value(usage))
    return columns
