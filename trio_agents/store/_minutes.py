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

from trio_agents._format.snapshot import Snapshot
from trio_agents._values.messages import Message
from trio_agents.store._contents import KeyContents
from trio_agents.store._lease import new_token
from trio_agents.store._mail import Address
from trio_agents.store._nearby import WATCHED_SECONDS
from trio_agents.store._rows import reading
from trio_agents.store._tables import MINUTES, id_of, to_text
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
_MISSED = f"$rows WHERE key_id = :shelf AND name BETWEEN '{MINUTES}m' AND '{MINUTES}n'"
_BETWEEN = "FROM $rows WHERE key_id = :shelf AND name BETWEEN :low AND :high"


def row_name(turn: int, row: int = 0) -> str:
    return f"{MINUTES}{turn:09}{row:09}"


def index_name(id: str) -> str:
    return f"{MINUTES}i{id_of(id).hex()}"


async def standing_of(to: Address) -> Standing:
    query = f"""SELECT state, expires > NOW, watched > NOW - {WATCHED_SECONDS},
            (SELECT count(*) FROM {_MISSED}),
            (SELECT count(*) FROM $runs WHERE key_id = :id AND state = 'queued'),
            (SELECT text FROM $runs WHERE key_id = :id AND state = 'queued'
                ORDER BY number LIMIT 1),
            (SELECT woken IS NOT NULL FROM $runs WHERE key_id = :id AND state = 'queued'
                ORDER BY number LIMIT 1)
        FROM $keys WHERE id = :id"""
    found = await to.database.query(query, id=to.id, shelf=_shelf(to))
    for state, is_held, is_watched, missed, queued, run_id, woken in found:
        run_id = run_id and to_text(run_id)
        return Standing(state, bool(is_held), bool(is_watched), missed, queued, run_id, bool(woken))
    return Standing()


def _shelf(to: Address) -> bytes:
    return to.id + MINUTES.encode()


async def note_missed(to: Address) -> None:
    insert = f"""INSERT INTO $rows (key_id, name, data) SELECT :shelf, :name, :data
        FROM $keys WHERE id = :id AND (SELECT count(*) FROM {_MISSED}) < {_MAX_MISSED}
        ON CONFLICT DO NOTHING"""
    await to.change(insert, shelf=_shelf(to), name=f"{MINUTES}m{new_token()}", data=b"{}")


async def note_replay(to: Address) -> None:
    first = f"SELECT min(name) FROM {_MISSED}"
    await to.change(f"DELETE FROM {_MISSED} AND name = ({first})", shelf=_shelf(to))


async def forget_missed(to: Address, seconds: int) -> None:
    """Unless the last reply has ended within so many ``seconds``."""
    is_old = f"(SELECT updated FROM $keys WHERE id = :id) <= (NOW - {seconds}) * 1e6 + 1"
    await to.change(f"DELETE FROM {_MISSED} AND {is_old}", shelf=_shelf(to))


async def knock(to: Address, is_on: bool) -> None:
    """Ask the key's holder to stop if nobody watches it, or take that back."""
    update = """UPDATE $keys SET stop = CASE WHEN :is_on THEN '?' || holder END
        WHERE id = :id AND coalesce(stop <> holder, true)"""
    await to.change(update, is_on=is_on)
    to.ring()


def _between(to: Address, first: int, last: int) -> dict[str, object]:
    return {"shelf": _shelf(to), "low": row_name(first), "high": row_name(last, END)}


async def rows_from(to: Address, first: int, last: int = END) -> dict[str, bytes]:
    query = f"SELECT name, data {_BETWEEN} ORDER BY name"
    found = await to.database.query(query, **_between(to, first, last))
    return {name: bytes(data) for name, data in found}


async def count_turns(to: Address) -> int | None:
    """``None`` if none has minutes."""
    [(name,)] = await to.database.query(f"SELECT max(name) {_BETWEEN}", **_between(to, 0, END))
    return None if name is None else int(name[1:]) // (END + 1) + 1


async def read_turns(to: Address, first: int, last: int) -> dict[int, Exchange]:
    """Those that have minutes."""
    rows = await rows_from(to, first, last)
    return await to.database.off_the_loop(lambda: _turns_in(rows), sum(map(len, rows.values())))


def _turns_in(rows: dict[str, bytes]) -> dict[int, Exchange]:
    turns: dict[int, Exchange] = {}
    with reading():
        for name, data in rows.items():
            number, row = divmod(int(name[1:]), END + 1)
            if row:
                turns[number].steps += json.loads(data)
            else:
                turns[number] = Exchange(*json.loads(data))
            turns[number].rows = row + 1
    return turns


def old_turn(contents: KeyContents, turns: Turns, number: int) -> Exchange:
    is_paused = number == turns.last and contents.state == "paused"
    snapshot = contents.snapshot if is_paused else None
    return Exchange(turns.label_of(number), messages=turns.messages_of(number), snapshot=snapshot)
