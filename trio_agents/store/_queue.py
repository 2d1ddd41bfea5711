"""Submitting runs, claiming them, and sweeping up after them.

A run stays ``queued`` until its holder commits its end, together with the key's last rows. Whether
it is being served is told by the key's lease alone. So a run whose process has died needs no
rescue: once the lease expires, it can be claimed like any other. A key's runs go one at a time, in
the order of their numbers.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import sqlalchemy as sa

from trio_agents._graph.node import Node
from trio_agents.store._database import Database
from trio_agents.store._lease import Busy, stopped
from trio_agents.store._mail import MOVE_UP, Address
from trio_agents.store._sql import for_each
from trio_agents.store._tables import (
    LOG,
    LOG_SECONDS,
    begin_writing,
    id_of,
    owner_columns,
    to_bytes,
    to_text,
)

MAX_QUEUED = 1000
KEPT_OUTCOMES = 100
MAX_DEATHS = 3
CLAIMED_AT_ONCE = 200
_SWEPT_AT_ONCE = 200
_DAY = 86400


@attrs.frozen
class Submission:
    """The stored fields of an `Order`."""

    input: Any
    """In the form of `values.store`."""
    restart: bool = False
    turn: str | None = None
    stamp: dict[str, Any] | None = None
    post: Any = None


@attrs.frozen(eq=False, repr=False)
class Offer:
    """The flows of one name that a worker has.

    A composition with no name of its own goes by its last stage's, which another may end with too.
    So its runs list their stages, and a new one goes only to a worker that knows them all.
    """

    name: bytes
    current: bytes | None
    """The shape of the one that gets new runs."""
    shapes: Sequence[bytes]
    stages: frozenset[str] = frozenset()
    strangers: set[bytes] = attrs.Factory(lambda: {b""})
    """The lists of stages that have been found not to fit."""

    def knows(self, stages: bytes | None) -> bool:
        if stages is not None and not self.stages.issuperset(json.loads(bytes(stages))):
            self.strangers.add(bytes(stages))
            return False
        return True


@attrs.frozen(eq=False, repr=False)
class Claim:
    key: str
    token: str
    number: int
    run_id: str
    flow: bytes
    shape: bytes
    attempt: int
    deaths: int
    submission: bytes | None
    """``None`` if it is to go on with what the key holds."""
    was_woken: bool = False
    """Whether a decision has ever queued it again."""


def name_in(queue: str, label: str) -> bytes:
    return to_bytes(f"{queue}\0{label}")


def stages_of(flow: Node) -> set[str]:
    return {node.name for node in flow.walk() if not node.parts}


def digest_of(shape: Sequence[str]) -> bytes:
    return id_of(ascii(list(shape)))


def enqueue(
    connection: sa.Connection,
    to: Address,
    flow: bytes,
    run_id: str,
    submission: bytes | None,
    shape: bytes | None = None,
    is_any: bool = False,
    revives: bool = True,
    stages: bytes | None = None,
) -> str:
    """Add a run unless its id is known, and give the id.

    With no ``submission``, it goes on with the key's run, which has that ``shape``. If that run was
    submitted itself and the id ``is_any``, it is the one that is queued again. Unless it
    ``revives`` a run that was stopped, it raises `Stopped`.
    """
    add_key = """INSERT INTO $keys (id, text, state, owner, owner_id, expires, updated)
        VALUES (:id, :text, 'queued', :owner, :owner_id, 0, CAST(NOW * 1e6 AS bigint))
        ON CONFLICT DO NOTHING"""
    own_key = """UPDATE $keys SET state = coalesce(state, 'queued'),
        owner = coalesce(owner, :owner), owner_id = coalesce(owner_id, :owner_id) WHERE id = :id"""
    look = """SELECT number, text, state FROM $runs
        WHERE key_id = :id AND (id = :run_id OR number = :run OR state = 'queued')
        ORDER BY number"""
    again = """UPDATE $runs SET state = 'queued', outcome = NULL, woken = :mail
        WHERE key_id = :id AND number = :run AND state <> 'idle'"""
    add = """INSERT INTO $runs
        (key_id, number, id, text, flow, shape, stages, state, submitted, input, is_near) VALUES
        (:id, :number, :run_id, :text, :flow, :shape, :stages, 'queued', NOW, :input, :is_near)"""
    owner = dict(zip(["owner", "owner_id"], owner_columns(to.owner), strict=True))
    if submission is not None:
        to.ask(connection, add_key, text=to_bytes(to.key), **owner)
    key = to.lock(connection, queues=True)
    if key is None:
        raise to.unknown()
    if key.state is None or (key.owner is None and to.owner is not None):
        to.ask(connection, own_key, **owner)
    runs = to.ask(connection, look, run_id=id_of(run_id), run=key.run)
    ids = {run.number: to_text(run.text) for run in runs}
    queued = [run.number for run in runs if run.state == "queued"]
    resumes_any = submission is None and is_any
    if run_id in ids.values() or (resumes_any and queued):
        to.recount(connection)
        return run_id if run_id in ids.values() else ids[queued[0]]
    if submission is None and key.state == "stopped" and not revives:
        raise stopped(to.key)
    if resumes_any and key.run in ids and not key.is_held:
        to.ask(connection, again, run=key.run, mail=key.mail)
        to.recount(connection)
        return ids[key.run]
    if len(queued) >= MAX_QUEUED:
        raise Busy(f"The key {to.key!r:.80} has {MAX_QUEUED:,} runs queued. Wait, or stop() them.")
    fields = {"run_id": id_of(run_id), "text": to_bytes(run_id), "input": submission}
    fields |= {"flow": flow, "shape": shape, "stages": stages}
    to.ask(connection, add, number=key.mail, is_near=len(queued) < 2, **fields)
    return run_id


def retry(connection: sa.Connection, to: Address, run_id: str) -> None:
    """Queue that run again, if it has failed and is still the key's. Raises `Stopped`."""
    which = "key_id = :id AND id = :run_id AND number = :run AND state = 'failed'"
    again = f"UPDATE $runs SET state = 'queued', woken = :mail WHERE {which}"
    if (key := to.lock(connection)) is not None:
        given = {"run_id": id_of(run_id), "run": key.run}
        if key.state != "stopped":
            to.ask(connection, again, mail=key.mail, **given)
            to.recount(connection)
        elif to.ask(connection, f"SELECT 1 FROM $runs WHERE {which}", **given):
            raise stopped(to.key)


_HAS_BEGUN = "(coalesce(k.run = r.number, false) OR r.input IS NULL)"
_DEATHS = "r.deaths + CASE WHEN r.holder <> :token THEN 1 ELSE 0 END"
_READY = f"""SELECT k.id, k.text AS key, r.number, r.text, r.flow, r.submitted, r.attempts, r.woken,
        {_DEATHS} AS deaths, CASE WHEN {_HAS_BEGUN} THEN r.shape END AS shape,
        CASE WHEN NOT {_HAS_BEGUN} THEN r.stages END AS stages, {{input}} AS input
    FROM $runs AS r JOIN $keys AS k ON k.id = r.key_id
    WHERE r.state = 'queued' AND r.flow = :name AND (k.expires <= NOW OR k.holder = :token)
        AND r.number = (SELECT min(number) FROM $runs
            WHERE key_id = k.id AND state = 'queued')
        AND CASE WHEN {_HAS_BEGUN} AND r.shape IS NOT NULL THEN r.shape IN :shapes
            ELSE :is_current AND coalesce(r.stages NOT IN :strangers, true) END
        AND (:takes_suspect OR {_DEATHS} <> {MAX_DEATHS - 1})
        AND k.id NOT IN :passed AND {{which}}
    ORDER BY r.submitted, r.number LIMIT :room"""
_ANY_READY = _READY.format(which="r.is_near = true", input="NULL")
_READY_AMONG = _READY.format(
    which="k.id IN :among", input=f"CASE WHEN NOT {_HAS_BEGUN} THEN r.input END"
)


@attrs.frozen(eq=False, repr=False)
class Claimer:
    """One try for up to ``room`` runs. Its transactions may be repeated.

    A run that one more death would fail is a *suspect*. A worker has one at a time, so that the run
    which kills processes does not take the others with it.
    """

    database: Database
    offers: Mapping[bytes, Offer]
    token: str
    room: int
    takes_suspect: bool
    passed: Sequence[bytes]
    """The ids of keys to leave alone."""

    def ready(self, connection: sa.Connection, among: list[bytes] | None = None) -> list[Any]:
        """The oldest runs that could be claimed."""
        query = _ANY_READY if among is None else _READY_AMONG
        given: dict[str, Any] = {} if among is None else {"among": among}
        given |= {"token": self.token, "room": self.room, "takes_suspect": self.takes_suspect}
        given["passed"] = [b"", *self.passed]  # an empty list would have no type
        runs = []
        for name, offer in self.offers.items():
            terms = {"name": name, "shapes": [*offer.shapes], "is_current": bool(offer.current)}
            found = self.database.ask(
                connection, query, **given, **terms, strangers=[*offer.strangers]
            )
            runs += [run for run in found if offer.knows(run.stages)]
        runs.sort(key=lambda run: run.submitted)
        spare = [run.id for run in runs if run.deaths == MAX_DEATHS - 1][1:]
        return [run for run in runs if run.id not in spare][: self.room]

    def claim(self, connection: sa.Connection, ids: list[bytes]) -> list[Claim]:
        """Take the lease of those keys that are still ready, in an atomic transaction."""
        ask = self.database.ask
        if self.database.is_sqlite:
            begin_writing(connection)
        else:
            lock = "SELECT id FROM $keys WHERE id IN :ids FOR UPDATE SKIP LOCKED"
            ids = [key.id for key in ask(connection, lock, ids=ids)]
        runs = self.ready(connection, ids) if ids else []
        if not runs:
            return []
        take = """UPDATE $keys SET holder = :token, sent = NULL, expires = NOW + :seconds
            WHERE id IN :ids"""
        ids = [run.id for run in runs]
        ask(connection, take, token=self.token, seconds=self.database.lease, ids=ids)
        claims = [self._claim_of(run) for run in runs]
        enlist = """UPDATE $runs
            SET holder = :token, shape = :shape, attempts = :attempt, deaths = :deaths
            WHERE key_id = :id AND number = :number"""
        rows = [attrs.asdict(claim) | {"id": id_of(claim.key)} for claim in claims]
        for_each(connection, enlist, rows)
        for_each(connection, MOVE_UP, rows)
        return claims

    def _claim_of(self, run: Any) -> Claim:
        shape: Any = run.shape or self.offers[bytes(run.flow)].current
        key, run_id = to_text(run.key), to_text(run.text)
        facts = run.number, run_id, bytes(run.flow), bytes(shape), run.attempts + 1, run.deaths
        return Claim(key, self.token, *facts, run.input, run.woken is not None)


async def forgive(database: Database, claim: Claim) -> None:
    """A step has finished, so the count of deaths starts again."""
    update = "UPDATE $runs SET deaths = 0 WHERE key_id = :id AND holder = :token"
    await database.query(update, id=id_of(claim.key), token=claim.token)


def sweep(database: Database, connection: sa.Connection) -> bool:
    """Delete some logs that have expired, and outcomes that are too old. Say if there were any."""
    due = f"SELECT key_id FROM $runs WHERE sweep <= NOW LIMIT {_SWEPT_AT_ONCE}"
    ids = [run.key_id for run in database.ask(connection, due)]
    if not ids:
        return False
    # A paused run keeps its log for as long as its key has not gone on to another. A party's does
    # not, since its edge has not counted the log against anyone.
    is_alive = """(r.state = 'queued' OR r.state = 'paused' AND r.party IS NULL
        AND EXISTS (SELECT 1 FROM $keys WHERE id = r.key_id AND run = r.number))"""
    look = f"""SELECT key_id, number, sweep, NOW AS at, {is_alive} AS is_alive FROM $runs AS r
        WHERE key_id IN :ids AND sweep IS NOT NULL
        AND (sweep <= NOW OR ended <= NOW - {LOG_SECONDS} AND NOT {is_alive})"""
    drop = "DELETE FROM $rows WHERE key_id = :shelf"
    mark = """UPDATE $runs SET sweep = :later
        WHERE key_id = :key_id AND number = :number AND sweep = :sweep"""
    forget = f"""DELETE FROM $runs AS r WHERE key_id IN :ids AND sweep IS NULL
        AND party IS NULL AND NOT {is_alive}
        AND number <= (SELECT number FROM $runs WHERE key_id = r.key_id
            AND state <> 'queued' ORDER BY number DESC LIMIT 1 OFFSET {KEPT_OUTCOMES})"""
    # One look decides for both, or a run could lose its mark and keep its log for ever.
    runs = database.ask(connection, look, ids=ids)
    over = [bytes(run.key_id) + f"{LOG}{run.number}".encode() for run in runs if not run.is_alive]
    for_each(connection, drop, [{"shelf": shelf} for shelf in over])
    marks = [run._asdict() | {"later": run.at + _DAY if run.is_alive else None} for run in runs]
    for_each(connection, mark, marks)
    database.ask(connection, forget, ids=ids)
    return True
