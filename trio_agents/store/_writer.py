"""The writer, which takes, renews and commits for all the runs of an event loop together.

A *job* is one run's request. Whatever has queued up while the last batch was at the database goes
as the next, so a crowd of runs costs few more statements than one, and no renewal ever waits
behind more than one batch. Every job can be done twice.

In SQLite a batch is one transaction. In PostgreSQL it is at most three statements, each of which
commits by itself: that takes one round trip, leaves nothing on the connection for a pooler to
lose, and holds no lock while this process is stopped. They pass over a key that someone else has
locked, and that job alone is tried again. The server may still be at a commit whose connection
was cut, so each is numbered as it is sent, and changes nothing once a later one has been applied.
"""

from __future__ import annotations

import base64
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import sqlalchemy as sa

from trio_agents._values.usage import Usage
from trio_agents.store._database import Database
from trio_agents.store._engine import LOCK_SECONDS
from trio_agents.store._rows import Writes
from trio_agents.store._tables import (
    IS_QUEUED,
    KEYS,
    LOG_SECONDS,
    ROWS,
    RUNS,
    owner_columns,
    shelf_of,
    to_bytes,
    to_text,
    write_value,
)

UNUSED = "unused"
"""To commit this state is to leave the key with none, as if no run had been stored under it."""

_ROWS_AT_ONCE = 500
_SENT = itertools.count(1)


@attrs.define(eq=False, repr=False)
class Look:
    """Read a key. With a ``token``, take it first, if it is free."""

    id: bytes
    shelves: Sequence[str] = ()
    token: str | None = None
    terms: Sequence[object] = ()
    """The rest of the `_TAKE_FIELDS`."""
    weight = 50_000  # what a key's rows are taken to weigh, before they have been read

    @property
    def lock(self) -> object:
        return self.token and self.id


@attrs.define(eq=False, repr=False)
class Found:
    """What is stored under a key, which a `Look` gives."""

    state: str | None
    """See `_tables.KEYS`. It is ``None`` for an unknown key."""
    owner: str | None
    rows: dict[str, bytes]
    holder: str | None = None
    seconds_left: float = 0
    run: int | None = None
    mail: int = 0
    is_queued: bool = False


@attrs.frozen
class RunEnd:
    """How its holder leaves a submitted run."""

    number: int
    state: str
    outcome: bytes | None
    mail: int
    """The key's, when it was taken. A later decision keeps the run from staying paused."""


@attrs.frozen
class Summary:
    """What a commit says of its key, for `Store.find`. A key keeps its first owner and title."""

    state: str | None = None
    """With none, only the ``end`` is written."""
    owner: str | None = None
    title: str | None = None
    usage: Usage | None = None
    run: int | None = None
    end: RunEnd | None = None

    def row(self) -> tuple[object, ...]:
        """Its share of the `_COMMIT_FIELDS`, and then the `_END_FIELDS`."""
        title = to_bytes(self.title) if self.title else None
        usage = None if self.usage is None else write_value(self.usage)
        end = [None] * 4 if self.end is None else attrs.astuple(self.end)
        return self.state, *owner_columns(self.owner), title, usage, self.run, *end


@attrs.define(eq=False, repr=False)
class Commit:
    """If the key is still ours, write under it, and hold it for ``seconds``.

    It gives whether the key was ours, or ``None`` if it must be tried again. If ``seconds`` is
    negative and nothing has ever been stored, the key goes.
    """

    id: bytes
    token: str
    seconds: float
    writes: Writes
    summary: Summary
    attempts: int = 0

    def row(self) -> tuple[object, ...]:
        return self.id, self.token, self.seconds, *self.summary.row()

    @property
    def lock(self) -> object:
        return self.id

    @property
    def weight(self) -> int:
        return sum(map(len, filter(None, self.writes.values())))


def perform(database: Database, connection: sa.Connection, jobs: list[Any]) -> list[object]:
    looks = [job for job in jobs if isinstance(job, Look)]
    takes = [job for job in looks if job.token]
    commits = [job for job in jobs if isinstance(job, Commit)]
    dialect = (_Sqlite if database.is_sqlite else _Postgresql)(connection, database.now_in_sql())
    outcomes: dict[object, Any] = {}
    if takes:
        dialect.take([(job.id, job.token, *job.terms) for job in takes])
    if looks:
        outcomes.update(zip(looks, _read(connection, database.now_in_sql(), looks), strict=True))
    # Last, so that no other failure makes a run give its key up a second time.
    if commits:
        for commit in commits:
            commit.attempts += 1
        ours = dialect.commit(commits)
        outcomes.update({job: ours.get(job.id, False) for job in commits})
    for job in takes:
        if outcomes[job].holder == job.token:
            database.keep_open(job.token)
    return [outcomes[job] for job in jobs]


def _read(connection: sa.Connection, now: str, looks: list[Look]) -> Iterator[Found]:
    places = [[look.id, *(look.id + shelf.encode() for shelf in look.shelves)] for look in looks]
    # One statement, so that it sees one moment without a lock.
    query = sa.text(
        f"""SELECT id, state, owner, holder, expires - {now}, run, coalesce(mail, 0),
                queued IS NOT NULL AND {IS_QUEUED}
            FROM {KEYS.name} AS k WHERE id IN :ids
            UNION ALL SELECT key_id, name, data, NULL, NULL, NULL, NULL, NULL
            FROM {ROWS.name} WHERE key_id IN :places"""
    ).bindparams(sa.bindparam("ids", expanding=True), sa.bindparam("places", expanding=True))
    given = {"ids": [look.id for look in looks], "places": list(itertools.chain(*places))}
    keys: dict[bytes, tuple[Any, ...]] = {}
    rows: dict[bytes, dict[str, bytes]] = {place: {} for place in given["places"]}
    for id, name, data, holder, left, *mail in connection.execute(query, given).all():
        if left is None:
            rows[bytes(id)][name] = bytes(data)
        else:
            keys[bytes(id)] = name, None if data is None else to_text(data), holder, left, *mail
    for look, own in zip(looks, places, strict=True):
        found = {name: data for place in own for name, data in rows[place].items()}
        state, owner, *rest = keys.get(look.id, (None, None))
        yield Found(state, owner, found, *rest)


def _changes(job: Commit) -> Iterator[tuple[bytes, str, bytes | None]]:
    for name, data in job.writes.items():
        yield job.id + shelf_of(name).encode(), name, data


# Both dialects join the table of keys, ``k``, with a table of jobs, ``j``.
_TAKE_FIELDS = "id", "token", "seconds", "only_to_resume", "text", "owner", "owner_id"
_COMMIT_FIELDS = "id", "token", "seconds", "state", "owner", "owner_id", "title", "usage", "run"
_END_FIELDS = "number", "ending", "outcome", "mail"
_CAN_TAKE = """k.id = j.id AND (k.holder = j.token OR k.expires <= {now})
    AND (NOT j.only_to_resume OR k.state <> 'idle')"""
_IS_EMPTY = "k.state IS NULL AND k.mail IS NULL"
# Whoever stops a run marks it at once, in case its holder is dead. Only a result undoes that.
# A key whose first run ends before it could begin has failed. PostgreSQL may not see a run that was
# queued while this statement waited, so after any such post ``queued`` stays.
_DESCRIBE = f"""usage = coalesce(j.usage, k.usage),
    state = CASE WHEN k.stop = j.token AND j.state <> 'idle' THEN 'stopped'
        WHEN coalesce(j.state, k.state) = 'queued' AND j.ending <> 'queued' THEN 'failed'
        ELSE nullif(coalesce(j.state, k.state), '{UNUSED}') END,
    queued = CASE WHEN j.ending <> 'queued' AND k.queued <= j.mail AND NOT EXISTS (
            SELECT 1 FROM {RUNS.name} WHERE key_id = k.id AND number <> j.number
            AND state = 'queued') THEN NULL ELSE k.queued END,
    run = CASE WHEN j.state IS NULL THEN k.run ELSE j.run END,
    owner = coalesce(k.owner, j.owner), owner_id = coalesce(k.owner_id, j.owner_id),
    title = coalesce(k.title, j.title),
    updated = CASE WHEN j.state IS NULL THEN k.updated ELSE CAST({{now}} * 1e6 AS bigint) END"""
# A commit may be repeated after its run has been queued again, which must stand.
_END_RUNS = f"""UPDATE {RUNS.name} AS r
    SET state = CASE WHEN r.state = 'stopped' AND j.ending <> 'idle' THEN r.state
            WHEN r.woken > j.mail AND j.ending = 'paused' THEN 'queued'
            WHEN r.woken > j.mail AND j.ending = 'failed' AND r.holder IS NULL THEN 'queued'
            ELSE j.ending END,
        input = CASE WHEN j.ending = 'queued' THEN r.input END, outcome = j.outcome,
        holder = NULL, deaths = 0, ended = {{now}}, sweep = {{now}} + {LOG_SECONDS}
    FROM {{jobs}} WHERE r.key_id = j.id AND r.number = j.number"""
_ADD_KEYS = f"""INSERT INTO {KEYS.name} (id, text, owner, owner_id, holder, expires, updated)
    SELECT id, text, owner, owner_id, token, {{now}} + seconds, CAST({{now}} * 1e6 AS bigint)
    FROM {{jobs}}
    WHERE NOT only_to_resume AND NOT EXISTS (SELECT 1 FROM {KEYS.name} AS k WHERE k.id = j.id)
    ON CONFLICT DO NOTHING"""
_PUT_ROWS = f"""INSERT INTO {ROWS.name} (key_id, name, data) {{rows}}
    ON CONFLICT (key_id, name) DO UPDATE SET data = excluded.data"""


@attrs.define(eq=False, repr=False)
class _Sqlite:
    """Each statement has many rows. ``executemany`` would wait for Python's lock after each."""

    _connection: sa.Connection
    _now: str

    def take(self, rows: list[tuple[object, ...]]) -> None:
        now, table = self._now, self._table(_TAKE_FIELDS)
        take = f"UPDATE {KEYS.name} AS k SET holder = j.token, expires = {now} + j.seconds"
        if self._run(f"{take} FROM {table} WHERE {_CAN_TAKE.format(now=now)}", rows) < len(rows):
            self._run(_ADD_KEYS.format(now=now, jobs=table), rows)

    def commit(self, jobs: list[Commit]) -> dict[bytes, bool | None]:
        now = self._now
        renew = f"""UPDATE {KEYS.name} AS k
            SET expires = {now} + j.seconds, sent = coalesce(sent, 0) + 1
            FROM {self._table(_COMMIT_FIELDS[:3])} WHERE k.id = j.id AND k.holder = j.token"""
        if self._run(renew, [(job.id, job.token, job.seconds) for job in jobs]) < len(jobs):
            # Some key was lost, so find out which.
            jobs = [job for job in jobs if self._run(renew, [(job.id, job.token, job.seconds)])]
        table = self._table(_COMMIT_FIELDS + _END_FIELDS)
        describe = f"UPDATE {KEYS.name} AS k SET {_DESCRIBE} FROM {table} WHERE k.id = j.id"
        ends = [job.row() for job in jobs if job.summary.end]
        others = [job.row() for job in jobs if job.summary.state and not job.summary.end]
        self._run(describe.format(now=now), ends + others)
        self._run(_END_RUNS.format(now=now, jobs=table), ends)
        empty = [[job.id] for job in jobs if job.seconds < 0 and not job.summary.state]
        self._run(f"DELETE FROM {KEYS.name} AS k WHERE id IN (<values>) AND {_IS_EMPTY}", empty)
        changes = [change for job in jobs for change in _changes(job)]
        drop = f"DELETE FROM {ROWS.name} WHERE (key_id, name) IN (SELECT * FROM (<values>))"
        self._run(drop, [change[:2] for change in changes if change[2] is None])
        self._run(_PUT_ROWS.format(rows="<values>"), [change for change in changes if change[2]])
        return {job.id: True for job in jobs}

    @staticmethod
    def _table(fields: Sequence[str]) -> str:
        columns = [f"column{number} AS {field}" for number, field in enumerate(fields, 1)]
        return f"(SELECT {', '.join(columns)} FROM (<values>)) AS j"

    def _run(self, statement: str, rows: Sequence[Sequence[object]]) -> int:
        count = 0
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            marks = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
            filled = statement.replace("<values>", f"VALUES {marks}")
            given = tuple(itertools.chain(*some))
            count += self._connection.exec_driver_sql(filled, given).rowcount
        return count


@attrs.define(eq=False, repr=False)
class _Postgresql:
    """The jobs go as JSON, which every driver passes quickly and in the same way."""

    _connection: sa.Connection
    _now: str

    def take(self, rows: list[tuple[object, ...]]) -> None:
        now = self._now
        statement = f"""{self._opening(_TAKE_FIELDS)},
            taken AS (
                UPDATE {KEYS.name} AS k SET holder = j.token, expires = {now} + j.seconds,
                    sent = CASE WHEN k.holder = j.token THEN k.sent END
                FROM j JOIN free USING (id) WHERE {_CAN_TAKE.format(now=now)})
            {_ADD_KEYS.format(now=now, jobs="j")}"""
        self._connection.execute(sa.text(statement), {"jobs": self._json(rows)})

    def commit(self, jobs: list[Commit]) -> dict[bytes, bool | None]:
        now = self._now
        put = _PUT_ROWS.format(rows="SELECT key_id, name, data FROM c WHERE data IS NOT NULL")
        is_ours = "k.id = j.id AND k.holder = j.token"
        is_next = f"{is_ours} AND coalesce(k.sent, 0) < :sent"
        is_empty = f"j.seconds < 0 AND j.state IS NULL AND {_IS_EMPTY}"
        statement = f"""{self._opening(_COMMIT_FIELDS + _END_FIELDS)},
            renewed AS (
                UPDATE {KEYS.name} AS k
                SET expires = {now} + j.seconds, sent = :sent, {_DESCRIBE.format(now=now)}
                FROM j JOIN free USING (id) WHERE {is_next} AND NOT ({is_empty}) RETURNING k.id),
            emptied AS (
                DELETE FROM {KEYS.name} AS k USING j JOIN free USING (id)
                WHERE {is_next} AND {is_empty} RETURNING k.id),
            done AS (SELECT id FROM renewed UNION ALL SELECT id FROM emptied),
            c AS (SELECT * FROM ({self._table(("id", "key_id", "name", "data"), "changes")}) AS c
                WHERE id IN (SELECT id FROM renewed)),
            dropped AS (
                DELETE FROM {ROWS.name} AS r USING c
                WHERE c.data IS NULL AND r.key_id = c.key_id AND r.name = c.name),
            put AS ({put}),
            ended AS ({_END_RUNS.format(now=now, jobs="j JOIN renewed USING (id)")})
            SELECT id, true FROM done
            UNION ALL SELECT k.id, NULL FROM {KEYS.name} AS k, j
                WHERE {is_ours} AND k.id NOT IN (SELECT id FROM done)"""
        rows = [job.row() for job in jobs]
        changes = [(job.id, *change) for job in jobs for change in _changes(job)]
        given = {"jobs": self._json(rows), "changes": self._json(changes), "sent": next(_SENT)}
        return {bytes(id): ours for id, ours in self._connection.execute(sa.text(statement), given)}

    def _opening(self, fields: Sequence[str]) -> str:
        # The setting lasts for this statement, and nothing in it can wait before ``j`` is read.
        return f"""WITH j AS ({self._table(fields, "jobs")}
                WHERE (SELECT set_config('lock_timeout', '{LOCK_SECONDS}s', true)) IS NOT NULL),
            free AS (SELECT id FROM {KEYS.name} WHERE id = ANY (ARRAY(SELECT id FROM j))
                FOR UPDATE SKIP LOCKED)"""

    @staticmethod
    def _table(fields: Sequence[str], parameter: str) -> str:
        kinds = {"seconds": "double precision", "only_to_resume": "boolean"}
        kinds |= dict.fromkeys(["token", "state", "ending", "name"], "text")
        kinds |= dict.fromkeys(["run", "number", "mail"], "bigint")
        columns = [
            f"CAST(value ->> {at} AS {kinds[field]}) AS {field}"
            if field in kinds
            else f"decode(value ->> {at}, 'base64') AS {field}"
            for at, field in enumerate(fields)
        ]
        source = f"json_array_elements(CAST(CAST(:{parameter} AS text) AS json))"
        return f"SELECT {', '.join(columns)} FROM {source}"

    @staticmethod
    def _json(rows: Sequence[Sequence[object]]) -> str:
        return json.dumps(rows, default=lambda data: base64.b64encode(data).decode())
