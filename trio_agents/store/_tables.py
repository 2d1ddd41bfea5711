"""The tables.

Users' text is never in a text column. PostgreSQL refuses NUL there and cannot index a long value,
and a collation may ignore case. So text is kept as bytes, and looked up by its digest.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import TypeVar

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from trio_agents._values.errors import ContinuationError
from trio_agents._values.stored import from_stored, to_stored

T = TypeVar("T")

FORMAT = 2
LOG_SECONDS = 120
"""For how long a run's log outlasts its end."""

METADATA = sa.MetaData()


def _index_if_set(name: str, *columns: str) -> sa.Index:
    """An index of the rows in which its first column is not null."""
    where = sa.text(f"{columns[0]} IS NOT NULL")
    return sa.Index(f"trio_agents_{name}", *columns, sqlite_where=where, postgresql_where=where)


class _Derived(sa.Computed):
    """SQLite can add only a virtual column to a table, and PostgreSQL index only a stored one."""


@compiles(_Derived, "postgresql")
def _stored(derived: _Derived, *_: object, **__: object) -> str:
    return f"GENERATED ALWAYS AS ({derived.sqltext}) STORED"


def _flag(name: str, condition: str) -> list[sa.schema.SchemaItem]:
    """A column of the keys that is 1 or null, with the indexes for a page of those that have it.

    It is in them too, or SQLite would be as likely to choose the index of all the keys.
    """
    return [
        sa.Column(name, sa.Integer, _Derived(f"CASE WHEN {condition} THEN 1 END")),
        _index_if_set(f"keys_{name}", name, "updated", "id"),
        _index_if_set(f"keys_{name}_by_owner_id", name, "owner_id", "updated", "id"),
    ]


VERSION = sa.Table(
    "trio_agents_version",
    METADATA,
    sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
)
KEYS = sa.Table(
    "trio_agents_keys",
    METADATA,
    sa.Column("id", sa.LargeBinary, primary_key=True),
    sa.Column("text", sa.LargeBinary, nullable=False),
    # Null until something is stored under it. Then it is a `Status.state`, but a run that is under
    # way is "unfinished". Only its lease can tell whether that is running or has died.
    sa.Column("state", sa.Text),
    sa.Column("holder", sa.Text),
    sa.Column("expires", sa.Double, nullable=False),
    sa.Column("owner", sa.LargeBinary),
    sa.Column("owner_id", sa.LargeBinary),
    sa.Column("title", sa.LargeBinary),
    sa.Column("updated", sa.BigInteger),  # in microseconds, so that a page's end compares exactly
    sa.Column("usage", sa.LargeBinary),
    sa.Column("sent", sa.BigInteger),  # the number of the holder's last commit
    sa.Column("run", sa.BigInteger),  # the submitted run that its journal or result is of, if any
    sa.Column("mail", sa.BigInteger),  # numbers all that is posted to it. See `_mail`
    # The last post that queued one of its runs, until none is queued. It only lets `find` follow
    # an index: it may be left over when the queue is empty, but is never missing.
    sa.Column("queued", sa.BigInteger),
    sa.Column("stop", sa.Text),  # the holder that has been asked to stop
    sa.Column("watched", sa.Double),  # when a watcher last said that it was there
    sa.Index("trio_agents_keys_by_time", "updated", "id"),
    sa.Index("trio_agents_keys_by_state", "state", "updated", "id"),
    _index_if_set("keys_by_owner_id", "owner_id", "updated", "id"),
    _index_if_set("keys_by_owner_id_state", "owner_id", "state", "updated", "id"),
    *_flag("has_queue", "queued IS NOT NULL"),
    # Only a holder that has died leaves this over. With an index on ``expires`` itself, PostgreSQL
    # would add to every index at every commit.
    *_flag("has_lease", "holder IS NOT NULL AND expires * 1e6 > updated"),
)
# What a run reads is under its key's id. The rest is on *shelves*: under the id and a suffix.
ROWS = sa.Table(
    "trio_agents_rows",
    METADATA,
    sa.Column("key_id", sa.LargeBinary, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)
MEMORIES = sa.Table(
    "trio_agents_memories",
    METADATA,
    sa.Column("namespace", sa.LargeBinary, primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("text", sa.LargeBinary, nullable=False),
    sa.Column("saved", sa.Double, nullable=False),
    sa.Index("trio_agents_memories_by_time", "namespace", "saved"),
)
WORDS = sa.Table(
    "trio_agents_words",
    METADATA,
    sa.Column("namespace", sa.LargeBinary, primary_key=True),
    sa.Column("word", sa.LargeBinary, primary_key=True),
    sa.Column("memory", sa.Text, primary_key=True),
    sa.Index("trio_agents_words_by_memory", "namespace", "memory"),
    sqlite_with_rowid=False,
)
# Each thing that a quota has counted lately. Its id keeps it from being counted twice.
SPENDING = sa.Table(
    "trio_agents_spending",
    METADATA,
    sa.Column("id", sa.LargeBinary, primary_key=True),
    sa.Column("owner_id", sa.LargeBinary, nullable=False),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("usage", sa.LargeBinary, nullable=False),
    sa.Index("trio_agents_spending_by_owner", "owner_id", "time"),
)
# The same, summed by the day, so that a check reads a month in 31 rows.
QUOTAS = sa.Table(
    "trio_agents_quotas",
    METADATA,
    sa.Column("owner_id", sa.LargeBinary, primary_key=True),
    sa.Column("day", sa.Integer, primary_key=True),  # since 1970, in UTC
    *[
        sa.Column(unit, sa.Double, nullable=False)  # the cost is in billionths of a dollar
        for unit in ["requests", "tool_calls", "tokens", "cost"]
    ],
    sa.Column("usage", sa.LargeBinary),  # of the day's rows of spending that have been pruned
)
# A key's submitted runs: its queue, and the outcomes of the recent ones. See `_queue`.
RUNS = sa.Table(
    "trio_agents_runs",
    METADATA,
    sa.Column("key_id", sa.LargeBinary, primary_key=True),
    sa.Column("number", sa.BigInteger, primary_key=True),
    sa.Column("id", sa.LargeBinary, nullable=False),
    sa.Column("text", sa.LargeBinary, nullable=False),
    sa.Column("flow", sa.LargeBinary, nullable=False),
    sa.Column("shape", sa.LargeBinary),  # a digest, of the flow that last had it
    sa.Column("stages", sa.LargeBinary),  # see `_queue.Offer`
    # "queued" until it has ended, also while it is being served. Then "idle" if it completed, or
    # "paused", "failed" or "stopped". An edge may have more words for a failure.
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("holder", sa.Text),  # who last claimed it, unless they gave it up in good order
    sa.Column("attempts", sa.Integer, nullable=False, server_default="0"),
    sa.Column("deaths", sa.Integer, nullable=False, server_default="0"),
    # Whether it is among the first two of its key's queue. Claims read only those.
    sa.Column("is_near", sa.Boolean),
    sa.Column("woken", sa.BigInteger),  # the key's mail when it was last queued again
    sa.Column("submitted", sa.Double, nullable=False),
    sa.Column("ended", sa.Double),
    sa.Column("sweep", sa.Double),  # when to see whether its log can go
    # For an edge that serves strangers, and so forgets its runs by rules of its own: digests of who
    # asked, in which conversation and with what message, and whatever else it needs to keep.
    *[sa.Column(name, sa.LargeBinary) for name in ["party", "topic", "mark", "note"]],
    sa.Column("input", sa.LargeBinary),
    sa.Column("outcome", sa.LargeBinary),
    sa.Index("trio_agents_runs_by_id", "key_id", "id", unique=True),
    sa.Index("trio_agents_runs_by_key", "key_id", "state", "number"),
    sa.Index("trio_agents_runs_by_flow", "state", "flow", "is_near", "submitted"),
    sa.Index("trio_agents_runs_by_sweep", "sweep"),
    *[_index_if_set(f"runs_by_{name}", name, "id") for name in ["party", "topic", "mark"]],
)

# A row's name says which shelf it is on.
ARCHIVE = "~"
"""A chat's older turns."""
CUTS = "!"
"""See `_transcript`."""
MINUTES = "="
"""See `_minutes`."""
LOG = "@"
"""See `_log`. Each run's log is a shelf of its own."""
MARK = "?"
"""Says that something is in the archive. Each is a shelf of its own, and so can be read alone."""

# Not EXISTS, for which PostgreSQL may read every key's queue once, to save looking each up.
IS_QUEUED = f"""((SELECT 1 FROM {RUNS.name}
    WHERE key_id = k.id AND state = 'queued' LIMIT 1) IS NOT NULL)"""
"""Whether the key ``k`` has a submitted run that is waiting, or being served."""


def shelf_of(name: str) -> str:
    if name[0] in (MARK, LOG):
        return name.partition("/")[0]
    return name[0] if name[0] in (ARCHIVE, CUTS, MINUTES) else ""


def begin_writing(connection: sa.Connection) -> None:
    """Take SQLite's lock, so that what is read next is current."""
    if connection.dialect.name == "sqlite":
        connection.execute(VERSION.delete().where(sa.false()))


def delete_keys(connection: sa.Connection, ids: Sequence[bytes]) -> None:
    """With all that is under them."""
    connection.execute(KEYS.delete().where(KEYS.c.id.in_(ids)))
    shelves = ROWS.c.key_id.between(sa.bindparam("low"), sa.bindparam("high"))
    connection.execute(
        ROWS.delete().where(shelves), [{"low": id, "high": id + b"\xff"} for id in ids]
    )
    connection.execute(RUNS.delete().where(RUNS.c.key_id.in_(ids)))


def write_value(value: object) -> bytes:
    """For a value of ours that stands alone, and shares no links or pieces with a key's rows."""
    return json.dumps(to_stored(value, 1)).encode()


def read_value(data: bytes, cls: type[T]) -> T:
    """Raises `ContinuationError` if it is damaged."""
    what = cls.__name__.lower()
    try:
        fields = json.loads(bytes(data))
    except (ValueError, RecursionError):
        raise ContinuationError(
            f"The stored {what} is damaged: it is not JSON. Restore the database from a copy."
        ) from None
    return from_stored(fields, cls, 1, what)


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def to_text(data: bytes) -> str:
    return str(data, errors="surrogatepass")  # a driver may give a memoryview


def id_of(text: str) -> bytes:
    return hashlib.sha256(to_bytes(text)).digest()[:20]


def notes_of(owner: str) -> bytes:
    """An owner's namespace, which no name gives. It ends in their id, and so has their lock."""
    return b"owner:" + id_of(owner)


def owner_columns(owner: str | None) -> tuple[bytes | None, bytes | None]:
    return (None, None) if owner is None else (to_bytes(owner), id_of(owner))
