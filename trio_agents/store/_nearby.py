"""What the users of one store, on one event loop, know of each other.

The database is how processes talk, and each of them polls it. Within a process a *bell* saves the
wait. It is only a hint: all that follows from it is an earlier look at the database.

Any number of tasks may be waiting for keys to change. They take turns to poll for all of them, and
ring the bells of the keys that have. So a waiter costs nothing while its key stands still.
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from typing import Any
from weakref import WeakValueDictionary

import attrs
import sqlalchemy as sa
import trio

from trio_agents.store._database import Database, DatabaseFault

QUEUE = "queue"
"""The bell of the serving blocks. A key's bell is its id."""
MARK_SECONDS = 1
"""How often a key is marked as watched."""
WATCHED_SECONDS = 2
"""For how long a watcher that has said that it is there is taken to be."""
_LOOK_SECONDS = 0.09375
_KEYS_A_LOOK = 2000  # with more keys than this, looks come further apart


@attrs.define(eq=False, repr=False)
class Nearby:
    logs: dict[bytes, Any] = attrs.Factory(dict)
    """The `Log` of each run that is being served here, by its key's id."""
    mailboxes: dict[bytes, Any] = attrs.Factory(dict)
    """The `Mailbox` of each run that holds a key here."""
    followers: Counter[bytes] = attrs.Factory(Counter)
    """How many of a chat's responses are following each key."""
    turn_to_poll: trio.Lock = attrs.Factory(trio.Lock)
    mail_bell: trio.Event = attrs.Factory(trio.Event)
    turn_to_look: trio.Lock = attrs.Factory(trio.Lock)
    waiters: dict[object, dict[trio.CancelScope, bool]] = attrs.Factory(dict)
    """Those in `wait_for_key`, by their key's id, and whether each reads its log."""
    seen: dict[bytes, tuple[object, ...]] = attrs.Factory(dict)
    """How their keys stood at the last look."""
    marked: float = -math.inf
    _bells: WeakValueDictionary[object, trio.Event] = attrs.Factory(WeakValueDictionary)

    def bell(self, name: object) -> trio.Event:
        """Get it before looking at the database, and `wait` for it afterwards."""
        return self._bells.setdefault(name, trio.Event())

    def ring(self, name: object) -> None:
        if (bell := self._bells.pop(name, None)) is not None:
            bell.set()
        for scope in self.waiters.pop(name, ()):
            scope.cancel()


def nearby(database: Database) -> Nearby:
    return database.on_this_loop(Nearby)


async def wait(bell: trio.Event, period: float) -> None:
    """Wait for the bell, or the next multiple of ``period``, so that polls share a batch.

    A period is a sum of powers of two, whose multiples are exact.
    """
    with trio.move_on_at((trio.current_time() // period + 1) * period):
        await bell.wait()


async def wait_for_key(database: Database, id: bytes, bell: trio.Event, reads_log: bool) -> None:
    """Wait until the key may have changed since its ``bell`` was got.

    That is a post, or a change of its state or holder. For one who ``reads_log``, it is any commit.
    """
    here = nearby(database)
    await trio.lowlevel.checkpoint_if_cancelled()
    if bell.is_set():
        return
    scope, fellows = trio.CancelScope(), here.waiters.setdefault(id, {})
    fellows[scope] = reads_log
    try:
        with scope:
            async with here.turn_to_look:
                while True:
                    period = _LOOK_SECONDS * (1 + len(here.waiters) // _KEYS_A_LOOK)
                    await wait(bell, period)
                    await _look(database, here)
    finally:
        del fellows[scope]
        if not fellows and here.waiters.get(id) is fellows:
            del here.waiters[id]


async def _look(database: Database, here: Nearby) -> None:
    ids: list[Any] = [*here.waiters]
    read = {id for id in ids if any(here.waiters[id].values())}
    marks = trio.current_time() >= here.marked + MARK_SECONDS
    look = "SELECT id, sent, mail, state, holder, expires > NOW FROM $keys WHERE id IN :ids"

    def work(connection: sa.Connection) -> dict[bytes, tuple[object, ...]]:
        mark_as_watched(database, connection, [*read] if marks else [])
        keys = database.ask_about(connection, look, ids)
        return {bytes(id): (bytes(id) in read and sent, *rest) for id, sent, *rest in keys}

    seen = {}
    with contextlib.suppress(DatabaseFault):  # then all are rung, and each meets it for itself
        seen = await database.transact(work, atomic=False)
    if marks and read:
        here.marked = trio.current_time()
    for id in ids:
        if id not in seen or seen[id] != here.seen.get(id):
            here.ring(id)
    here.seen = seen


def mark_as_watched(database: Database, connection: sa.Connection, ids: list[bytes]) -> None:
    """Their holders then save the log more often. A key that is locked is passed over."""
    lock = "" if database.is_sqlite else "FOR UPDATE SKIP LOCKED"
    mark = f"""UPDATE $keys SET watched = NOW
        WHERE id IN (SELECT id FROM $keys WHERE id IN :ids {lock})"""
    database.ask_about(connection, mark, ids)
