"""A chat's *minutes*: what its page was shown, turn by turn. They lie on a shelf that no run needs.

``=<turn><row>``
    Row 0 has the user's message. Each later one has the *steps* of the reply that one commit added.
    A step is a list of JSON data, which only `web` understands.
``=i<digest>``
    The number of the turn whose message has this id.
``=m<token>``
    Some page has *missed* the end of the last reply, and is owed a replay. Tabs cannot be told
    apart, so these are only counted.

A turn that an earlier release stored has no minutes, so it is read from the conversation.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import sqlalchemy as sa

from trio_agents._format.snapshot import Snapshot
from trio_agents._values.messages import Message
from trio_agents.store._contents import KeyContents
from trio_agents.store._lease import new_token
from trio_agents.store._mail import Address
from trio_agents.store._rows import reading
from trio_agents.store._tables import KEYS, MINUTES, ROWS, RUNS, id_of, to_text
from trio_agents.store._turns import Turns

Step: TypeAlias = Sequence[Any]

END = 10**9 - 1
"""A number above that of any turn."""


@attrs.define(eq=False, repr=False)
class Exchange:
    """One turn. If it has no minutes, it has ``messages`` and no ``question``."""

    id: str
    """Of the user's message."""
    question: Any = None
    steps: list[Step] = attrs.Factory(list)
    rows: int = 0
    messages: Sequence[Message] = ()
    snapshot: Snapshot | None = None


@attrs.frozen
class Standing:
    state: str | None = None
    """See `_tables.KEYS`."""
    is_held: bool = False
    is_watched: bool = False
    """Whether through the database. Only its holder knows of the watchers in its own process."""
    missed: int = 0
    queued: int = 0
    run_id: str | None = None
    """Of the submitted run that is being served, or is next."""
    was_woken: bool = False
    """Whether that was queued again by a decision or a ``submit``, and so is no page's to stop."""

    @property
    def is_busy(self) -> bool:
        return self.is_held or self.run_id is not None


_MAX_MISSED = 16
_MISSED = f"{ROWS.name} WHERE key_id = :shelf AND name BETWEEN '{MINUTES}m' AND '{MINUTES}n'"
WATCHED_SECONDS = 2
"""For how long a watcher that has said that it is there is taken to be."""


def row_name(turn: int, row: int = 0) -> str:
    return f"{MINUTES}{turn:09}{row:09}"


def index_name(id: str) -> str:
    return f"{MINUTES}i{id_of(id).hex()}"


async def standing_of(to: Address) -> Standing:
    query = f"""SELECT state, expires > NOW, watched > NOW - {WATCHED_SECONDS},
            (SELECT count(*) FROM {_MISSED}),
            (SELECT count(*) FROM {RUNS.name} WHERE key_id = :id AND state = 'queued'),
            (SELECT text FROM {RUNS.name} WHERE key_id = :id AND state = 'queued'
                ORDER BY number LIMIT 1),
            (SELECT woken IS NOT NULL FROM {RUNS.name} WHERE key_id = :id AND state = 'queued'
                ORDER BY number LIMIT 1)
        FROM {KEYS.name} WHERE id = :id"""
    found = await to.database.transact(lambda c: to.ask(c, query, shelf=_shelf(to)), atomic=False)
    for state, is_held, is_watched, missed, queued, run_id, woken in found:
        run_id = run_id and to_text(bytes(run_id))
        return Standing(state, bool(is_held), bool(is_watched), missed, queued, run_id, bool(woken))
    return Standing()


def _shelf(to: Address) -> bytes:
    return to.id + MINUTES.encode()


async def _change(to: Address, statement: str, **given: object) -> None:
    await to.database.transact(lambda c: to.ask(c, statement, shelf=_shelf(to), **given))


async def note_missed(to: Address) -> None:
    insert = f"""INSERT INTO {ROWS.name} (key_id, name, data) SELECT :shelf, :name, :data
        FROM {KEYS.name} WHERE id = :id AND (SELECT count(*) FROM {_MISSED}) < {_MAX_MISSED}
        ON CONFLICT DO NOTHING"""
    await _change(to, insert, name=f"{MINUTES}m{new_token()}", data=b"{}")


async def note_left(to: Address) -> None:
    """A page has gone in mid-reply. Its word that it is watching runs out now."""
    await _change(to, f"UPDATE {KEYS.name} SET watched = NOW - {WATCHED_SECONDS} WHERE id = :id")
    await note_missed(to)


async def note_replay(to: Address) -> None:
    await _change(to, f"DELETE FROM {_MISSED} AND name = (SELECT min(name) FROM {_MISSED})")


async def forget_missed(to: Address, seconds: int) -> None:
    """Unless the last reply has ended within so many ``seconds``."""
    ended = f"(SELECT updated FROM {KEYS.name} WHERE id = :id)"
    await _change(to, f"DELETE FROM {_MISSED} AND {ended} <= (NOW - {seconds}) * 1e6 + 1")


async def knock(to: Address, is_on: bool) -> None:
    """Ask the key's holder to stop if nobody watches it, or take that back."""
    update = f"""UPDATE {KEYS.name} SET stop = CASE WHEN :is_on THEN '?' || holder END
        WHERE id = :id AND coalesce(stop <> holder, true)"""
    await _change(to, update, is_on=is_on)
    to.ring()


def _between(to: Address, first: int, last: int) -> sa.ColumnElement[bool]:
    names = ROWS.c.name.between(row_name(first), row_name(last, END))
    return (ROWS.c.key_id == _shelf(to)) & names


async def rows_from(to: Address, first: int) -> dict[str, bytes]:
    query = sa.select(ROWS.c.name, ROWS.c.data).where(_between(to, first, END))
    return await to.database.transact(lambda c: dict(c.execute(query).all()), atomic=False)


async def count_turns(to: Address) -> int | None:
    """``None`` if none has minutes."""
    query = sa.select(ROWS.c.name).where(_between(to, 0, END)).order_by(ROWS.c.name.desc())
    name = await to.database.transact(lambda c: c.scalar(query.limit(1)), atomic=False)
    return None if name is None else int(name[1:]) // (END + 1) + 1


async def read_turns(to: Address, first: int, last: int) -> dict[int, Exchange]:
    """Those that have minutes."""
    query = sa.select(ROWS.c.name, ROWS.c.data).where(_between(to, first, last))
    query = query.order_by(ROWS.c.name)

    def work(connection: sa.Connection) -> dict[int, Exchange]:
        turns: dict[int, Exchange] = {}
        rows = connection.execute(query).all()
        with reading():
            for name, data in rows:
                number, row = divmod(int(name[1:]), END + 1)
                if row:
                    turns[number].steps += json.loads(data)
                else:
                    turns[number] = Exchange(*json.loads(data))
                turns[number].rows = row + 1
        return turns

    return await to.database.transact(work, atomic=False)


def old_turn(contents: KeyContents, turns: Turns, number: int) -> Exchange:
    is_paused = number == turns.last and contents.state == "paused"
    snapshot = contents.snapshot if is_paused else None
    return Exchange(turns.label_of(number), messages=turns.messages_of(number), snapshot=snapshot)
