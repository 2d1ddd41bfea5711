"""What the users of one store, on one event loop, know of each other.

The database is how processes talk, and each of them polls it. Within a process a *bell* saves the
wait. It is only a hint: all that follows from it is an earlier look at the database.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import attrs
import trio
from trio.lowlevel import RunVar

from trio_agents.store._database import Database

QUEUE = "queue"
"""The bell of the serving blocks. A key's bell is its id."""

_ALL: RunVar[WeakKeyDictionary[Database, Nearby] | None] = RunVar("nearby")


@attrs.define(eq=False, repr=False)
class Nearby:
    logs: dict[bytes, Any] = attrs.Factory(dict)
    """The `Log` of each run that is being served here, by its key's id."""
    mailboxes: dict[bytes, Any] = attrs.Factory(dict)
    """The `Mailbox` of each run that holds a key here."""
    turn_to_poll: trio.Lock = attrs.Factory(trio.Lock)
    mail_bell: trio.Event = attrs.Factory(trio.Event)
    _bells: WeakValueDictionary[object, trio.Event] = attrs.Factory(WeakValueDictionary)

    def bell(self, name: object) -> trio.Event:
        """Get it before looking at the database, and `wait` for it afterwards."""
        return self._bells.setdefault(name, trio.Event())

    def ring(self, name: object) -> None:
        if (bell := self._bells.pop(name, None)) is not None:
            bell.set()


def nearby(database: Database) -> Nearby:
    every = _ALL.get(None)
    if every is None:
        _ALL.set(every := WeakKeyDictionary())
    if database not in every:
        every[database] = Nearby()
    return every[database]


async def wait(bell: trio.Event, period: float) -> None:
    """Wait for the bell, or the next multiple of ``period``, so that polls share a batch.

    A period is a sum of powers of two, whose multiples are exact.
    """
    with trio.move_on_at((trio.current_time() // period + 1) * period):
        await bell.wait()
