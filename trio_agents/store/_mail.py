"""Reaching a key's run from outside: a message, a decision, or a stop.

Anyone may post to a key, whoever holds it. A post locks the key's row and counts itself in
``mail``. A message or a decision then becomes a row under the key, which the holder deletes in the
commit that puts it in the journal. So it survives a kill, and is taken once. The count starts
from the time, so that a key which is erased and used again repeats no run's number.

The runs of one event loop take turns to poll, for all of them, whether their ``mail`` has changed.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import attrs
import sqlalchemy as sa
import trio

from trio_agents._format.parts import RulingPart
from trio_agents._format.snapshot import Snapshot
from trio_agents._run.start import check_owner
from trio_agents._values.errors import ContinuationError
from trio_agents.store._contents import (
    JOB,
    LETTER,
    RULED,
    WAITING,
    Letter,
    owns_jobs,
    pending_row,
    ruling_on,
)
from trio_agents.store._database import Database, DatabaseFault, Setback
from trio_agents.store._lease import ENDED, busy, new_token
from trio_agents.store._nearby import QUEUE, nearby, wait, wait_for_key
from trio_agents.store._rows import Rows, fetch_whole
from trio_agents.store._tables import (
    IS_QUEUED,
    LOG_SECONDS,
    MARK,
    delete_keys,
    id_of,
    read_value,
    to_text,
    write_value,
)

POLL_SECONDS = 0.375
_LAST = 10**18 - 1  # no post has a higher number
MOVE_UP = """UPDATE $runs SET is_near = true WHERE key_id = :id AND number IN (
    SELECT number FROM $runs WHERE key_id = :id AND state = 'queued' ORDER BY number LIMIT 2)"""
"""For whenever a run is claimed or stopped, so that the next is near before its turn comes."""
_NAMED = "SELECT name, data FROM $rows WHERE key_id = :shelf AND name IN :names"
_JOBS = f"SELECT 1 FROM $rows WHERE key_id = :id AND name LIKE '{JOB}%'"
_PUT = "INSERT INTO $rows (key_id, name, data) VALUES (:id, :name, :data)"


class NotPending(Exception):
    """The key has no such call that waits."""


@attrs.frozen(eq=False, repr=False)
class Address:
    """A key, as someone outside its run comes to it."""

    database: Database
    key: str
    owner: str | None

    @property
    def id(self) -> bytes:
        return id_of(self.key)

    def ask(self, connection: sa.Connection, statement: str, **given: object) -> list[Any]:
        return self.database.ask(connection, statement, id=self.id, **given)

    async def change(self, statement: str, **given: object) -> None:
        await self.database.transact(lambda connection: self.ask(connection, statement, **given))

    async def rows_on(self, shelf: str, names: list[str]) -> dict[str, bytes]:
        found = await self.database.query(_NAMED, shelf=self.id + shelf.encode(), names=names)
        return {name: bytes(data) for name, data in found}

    def lock(self, connection: sa.Connection, queues: bool = False) -> Any:
        """Begin a post, and give the key's row, or ``None``.

        If it ``queues`` a run, that saves a `recount`. If it then does not, it must make one.
        """
        count = "coalesce(mail, CAST(NOW * 1e6 AS bigint)) + 1"
        changes = f"mail = {count}, queued = {count}" if queues else f"mail = {count}"
        self.ask(connection, f"UPDATE $keys SET {changes} WHERE id = :id")
        look = f"""SELECT k.state, k.owner, k.holder, k.mail, k.run, k.stop,
                k.expires - NOW AS seconds_left, k.expires > NOW AS is_held,
                {IS_QUEUED} AS is_queued,
                (SELECT number FROM $runs WHERE key_id = :id AND holder = k.holder) AS served
            FROM $keys AS k WHERE id = :id"""
        for key in self.ask(connection, look):
            check_owner(key.owner and to_text(key.owner), self.owner)
            return key
        return None

    def recount(self, connection: sa.Connection) -> None:
        """End a post that may have changed the key's queue."""
        last = """SELECT max(coalesce(woken, number)) FROM $runs
            WHERE key_id = :id AND state = 'queued'"""
        self.ask(connection, f"UPDATE $keys SET queued = ({last}) WHERE id = :id")

    def unknown(self, run_id: str | None = None) -> ContinuationError:
        what = "Nothing is" if run_id is None else f"No recent run with the id {run_id!r:.80} is"
        return ContinuationError(f"{what} stored under the key {self.key!r:.80}.")

    def ring(self) -> None:
        here = nearby(self.database)
        here.ring(QUEUE)
        here.ring(self.id)
        if self.id in here.mailboxes:
            here.mail_bell.set()


def _letter_row(number: int) -> str:
    return f"{LETTER}{number:018}"


def _ruling_row(call_id: str) -> str:
    return RULED + id_of(call_id).hex()


def _at_work(key: Any) -> int | None:
    """The submitted run that the key's holder is performing, if any."""
    if not key.is_held:
        return None
    has_begun = key.state == "unfinished" or key.stop == key.holder
    number: int | None = key.served or (key.run if has_begun else None)
    return number


async def send(to: Address, letter: Letter) -> None:
    data = write_value(letter)
    mark = MARK + new_token()  # by which a second attempt knows that the first was committed
    is_sent = "SELECT 1 FROM $rows WHERE key_id = :shelf"

    def work(connection: sa.Connection) -> None:
        key = to.lock(connection)
        shelf = to.id + mark.encode()
        if to.database.ask(connection, is_sent, shelf=shelf):
            return
        if key is None or not (key.is_held or key.is_queued or key.state not in ("idle", None)):
            raise trio.ClosedResourceError(
                f"No run under the key {to.key!r:.80} is left to hear this. Give it as an input."
            )
        to.ask(connection, _PUT, name=_letter_row(key.mail), data=data)
        to.database.ask(connection, _PUT, id=shelf, name=mark, data=b"{}")

    await to.database.transact(work)
    to.ring()


async def decide(to: Address, call_id: str, rule: Callable[[Snapshot], Snapshot]) -> None:
    """Post what ``rule`` makes of a snapshot that has only this call. Raises `NotPending`.

    A submitted run is woken. Any other takes it when it is resumed, and while held it is `Busy`.
    """
    pending, ruled = pending_row(call_id), _ruling_row(call_id)
    # A caller's run that has only stalled would never look for it, and so must not go on.
    note = """UPDATE $keys SET updated = CAST(NOW * 1e6 AS bigint),
        holder = CASE WHEN run IS NOT NULL THEN holder END WHERE id = :id"""
    posted: list[RulingPart] = []

    def work(connection: sa.Connection) -> None:
        def fetch(names: Collection[str]) -> dict[str, bytes]:
            found = to.ask(connection, _NAMED, shelf=to.id, names=[*names])
            return {name: bytes(data) for name, data in found}

        key = to.lock(connection)
        if key is None or key.state == "stopped":
            raise NotPending
        rows = fetch_whole(fetch, [pending, ruled, WAITING])
        earlier = read_value(rows[ruled], RulingPart) if ruled in rows else None
        if posted and (earlier in posted or not rows):
            return  # an attempt whose answer was lost
        if key.is_held and key.run is None:
            raise busy(to.key, key.seconds_left)
        if key.is_held and (_at_work(key) != key.run or WAITING in rows):
            raise Setback("another run is about to take this one's place")
        if earlier is not None or pending not in rows:
            raise NotPending
        posted[:] = [ruling_on(rows, call_id, rule)]
        post_rulings(connection, to, key, posted)
        to.ask(connection, note)

    await to.database.transact(work)
    to.ring()


def post_rulings(
    connection: sa.Connection, to: Address, key: Any, rulings: list[RulingPart]
) -> None:
    """Post them to the run of ``key``, which is what `Address.lock` gave."""
    wake = """UPDATE $runs SET state = 'queued', woken = :mail
        WHERE key_id = :id AND number = :run AND state <> 'stopped'"""
    for ruling in rulings:
        to.ask(connection, _PUT, name=_ruling_row(ruling.call_id), data=write_value(ruling))
    if key.run is not None:
        to.ask(connection, wake, mail=key.mail, run=key.run)
        to.recount(connection)


async def delete(to: Address) -> None:
    def work(connection: sa.Connection) -> None:
        if (key := to.lock(connection)) is None:
            return
        if key.is_held:
            raise busy(to.key, key.seconds_left)
        if to.ask(connection, _JOBS):
            raise owns_jobs(to.key)
        delete_keys(connection, [to.id])

    await to.database.transact(work)


async def stop(to: Address, run_id: str | None) -> bool:
    """Mark what is to stop, so that nothing resumes it. Then wait until its holder has let go.

    It says whether the key still owns batch jobs. See `_orphans`.
    """
    known = "SELECT number FROM $runs WHERE key_id = :id AND id = :run_id"
    end_runs = f"""UPDATE $runs
        SET state = 'stopped', input = NULL, ended = NOW, sweep = NOW + {LOG_SECONDS}
        WHERE key_id = :id AND state IN ('queued', 'paused') AND number BETWEEN :low AND :high"""
    end_key = """UPDATE $keys
        SET state = 'stopped', stop = holder, updated = CAST(NOW * 1e6 AS bigint) WHERE id = :id"""
    tell_holder = "UPDATE $keys SET stop = holder WHERE id = :id"
    # A holder that has only stalled must not go on either.
    fence = f"""UPDATE $keys SET holder = NULL
        WHERE id = :id AND holder = :holder AND expires - NOW BETWEEN {ENDED / 2} AND 0"""
    may_go_on = f"""SELECT 1 FROM $keys
        WHERE id = :id AND holder = :holder AND expires - NOW > {ENDED / 2}"""

    def mark(connection: sa.Connection) -> tuple[str | None, bool]:
        key = to.lock(connection)
        low, high = 0, _LAST
        if run_id is not None:
            found = to.ask(connection, known, run_id=id_of(run_id))
            if not found:
                raise to.unknown(run_id)
            low = high = found[0].number
        if key is None:
            return None, False
        is_the_keys = run_id is None or key.run == low or key.state == "queued"
        if key.is_held:
            is_hit = run_id is None or _at_work(key) == low
        else:
            is_hit = is_the_keys and key.state not in (None, "idle", "stopped")
        if is_hit:  # a run that has yet to commit may leave the key to the one before
            to.ask(connection, end_key if is_the_keys else tell_holder)
        to.ask(connection, end_runs, low=low, high=high)
        to.ask(connection, MOVE_UP)
        to.recount(connection)
        return key.holder if is_hit else None, bool(to.ask(connection, _JOBS))

    def look(connection: sa.Connection) -> tuple[bool, bool]:
        to.ask(connection, fence, holder=holder)
        has_let_go = not to.ask(connection, may_go_on, holder=holder)
        return has_let_go, has_let_go and bool(to.ask(connection, _JOBS))

    async with to.database.kept_open():
        holder, has_jobs = await to.database.transact(mark)
        to.ring()
        while holder is not None:
            bell = nearby(to.database).bell(to.id)
            has_let_go, has_jobs = await to.database.transact(look, atomic=False)
            if has_let_go:
                break
            await wait_for_key(to.database, to.id, bell, reads_log=False)
    return has_jobs


# The holder's side.


class Mailbox:
    """What is posted to a key, as the run that holds it takes it."""

    def __init__(self, token: str) -> None:
        self.token = token
        self.mail = 0
        """The key's, as of the letters that have been fetched."""
        self.is_knocked = False
        """See `_minutes.knock`."""
        self._letters: dict[str, bytes] = {}
        self._taken: set[str] = set()

    def add(self, letters: dict[str, bytes]) -> None:
        self._letters |= {name: data for name, data in letters.items() if name not in self._taken}

    def take(self, rows: Rows, before: int = _LAST) -> list[Letter]:
        """The letters that came before that post. They go from ``rows``, so journal them now."""
        names = sorted(name for name in self._letters if name < _letter_row(before))
        self._taken.update(names)
        for name in names:
            rows.drop(name)
            rows.writes[name] = None  # it may have come since the rows were read
        return [read_value(self._letters.pop(name), Letter) for name in names]

    async def listen(
        self, database: Database, id: bytes, hear: Callable[[dict[str, bytes], bool, float], None]
    ) -> NoReturn:
        """``hear`` is given the letters, whether to stop, and for how long nobody has watched."""
        # It hears in its own run's context, whichever run has polled.
        self.hear, self.context = hear, contextvars.copy_context()
        here = nearby(database)
        here.mailboxes[id] = self
        try:
            async with here.turn_to_poll:
                while True:
                    await wait(here.mail_bell, POLL_SECONDS)
                    here.mail_bell = trio.Event()
                    with contextlib.suppress(DatabaseFault):  # a run's own commits will say so
                        await _poll(database, here.mailboxes.copy())
        finally:
            if here.mailboxes.get(id) is self:
                del here.mailboxes[id]


async def _poll(database: Database, mailboxes: dict[bytes, Mailbox]) -> None:
    look = """SELECT id, mail, stop, NOW - watched AS unwatched FROM $keys
        WHERE id IN :ids AND mail IS NOT NULL"""
    fetch = f"""SELECT key_id, name, data FROM $rows
        WHERE key_id IN :ids AND name LIKE '{LETTER}%'"""
    letters: dict[bytes, dict[str, bytes]] = {id: {} for id in mailboxes}

    def work(connection: sa.Connection) -> list[Any]:
        keys = database.ask_about(connection, look, [*mailboxes])
        changed = [key.id for key in keys if key.mail != mailboxes[bytes(key.id)].mail]
        for id, name, data in database.ask_about(connection, fetch, changed):
            letters[bytes(id)][name] = bytes(data)
        return keys

    for id, mail, stop, unwatched in await database.transact(work, atomic=False):
        mailbox = mailboxes[bytes(id)]
        mailbox.mail, mailbox.is_knocked = mail, stop == f"?{mailbox.token}"
        unwatched = math.inf if unwatched is None else unwatched
        mailbox.context.run(mailbox.hear, letters[bytes(id)], stop == mailbox.token, unwatched)
