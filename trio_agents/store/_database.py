"""Running transactions from Trio.

The drivers block, so each transaction is a function that runs in a thread. Once it has started it
is shielded: its caller has to know whether it committed. Only a database that does not answer at
all is given up on.

A failure that may pass is a `Setback`: a restart, a lock, a full disk. The transaction is then
tried again, so every one must bear being run twice. A caller can be cancelled between attempts.

Connections follow the library's rule, and close with the last block that uses the store. So an
idle `Store` holds nothing, and needs no ``close``. A child that is forked while it is in use
starts with none of its parent's connections.
"""

from __future__ import annotations

import concurrent.futures
import os
import re
import sqlite3
import sys
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from typing import Any, Protocol, TypeAlias, TypeVar
from weakref import WeakKeyDictionary, WeakSet, finalize

import attrs
import sqlalchemy as sa
import trio
from trio.lowlevel import RunVar

from trio_agents._values.errors import AgentError
from trio_agents.store import _migration
from trio_agents.store._engine import (
    ISOLATION,
    LOCK_SECONDS,
    borrow_engine,
    is_in_memory,
    make_engine,
)
from trio_agents.store._sql import Sql

T = TypeVar("T")
Work: TypeAlias = Callable[[sa.Connection], T]
Perform: TypeAlias = Callable[["Database", sa.Connection, list[Any]], Sequence[object]]
"""Does a batch of jobs, and gives an outcome for each."""

PATIENCE_SECONDS = 30.0
"""For how long a transaction is tried again."""
GIVE_UP_SECONDS = 30
"""How long one attempt may go unanswered."""
_BATCH_BYTES = 16_000_000
_POSTGRESQL_THREADS = 3  # with the writer's and a quota's, the connections of a default pool

_ON_THIS_LOOP: RunVar[WeakKeyDictionary[Database, dict[type, Any]] | None] = RunVar("stores")
_SET_TIMEOUTS = sa.text(
    "SELECT set_config('lock_timeout', :lock, true),"
    " set_config('idle_in_transaction_session_timeout', :idle, true)"
)
_PASSING_IN_SQLITE = "SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR"
# By SQLSTATE: the connection, a standby, resources, or a shutdown; and a deadlock or a lock.
_OUTAGES = "08", "25006", "53", "57P"
_CONFLICTS = "40", "55P03", "57014"
_MISCONFIGURED = re.compile(
    "authentication failed|no password|does not exist|no such database|pg_hba"
)

_ALL: WeakSet[Database] = WeakSet()
_ALL_LOCK = threading.Lock()
_FORKING = ExitStack()  # the locks that are held while the process forks


class Transaction(Protocol):
    @property
    def lock(self) -> object:
        """Two jobs that have the same one, unless it is ``None``, never share a batch."""

    @property
    def weight(self) -> int:
        """About how many bytes it moves."""


@attrs.define(eq=False)
class Setback(Exception):
    """One attempt has failed."""

    reason: str
    may_pass: bool = True
    is_general: bool = False
    """Whether any other transaction would have met it too."""
    error: BaseException | None = None


@attrs.define(eq=False, repr=False)
class _Waiter:
    job: Transaction
    asked: float
    task: trio.lowlevel.Task = attrs.Factory(trio.lowlevel.current_task)
    is_done: bool = False
    outcome: Any = None
    setback: Setback | None = None


@attrs.define(eq=False, repr=False)
class _Queues:
    limiter: trio.CapacityLimiter = attrs.Factory(lambda: trio.CapacityLimiter(1))
    """Not Trio's default one, which users' sync tools may fill."""
    waiters: defaultdict[Perform, list[_Waiter]] = attrs.Factory(lambda: defaultdict(list))
    """The first of each list does the next batch, for all who are in it."""


class DatabaseFault(AgentError):
    """The database failed, or could not be reached."""


class Database(Sql):
    def __init__(self, where: object, lease: float) -> None:
        self.lease = lease
        self.uses_threads = True
        """Off in a simulation, or for one loop's store in memory: transactions then block."""
        if isinstance(where, sa.Engine):
            self._engine = borrow_engine(where)
            self._closes_when_idle = False
        else:
            self._engine = make_engine(where)
            self._closes_when_idle = not is_in_memory(self._engine.url)
            finalize(self, self._engine.dispose)
        self.is_sqlite = self._engine.dialect.name == "sqlite"
        # SQLite has one writer, and makes the others poll. A lock hands over at once.
        self._turn: AbstractContextManager[object] = nullcontext()
        if self.is_sqlite:
            self._turn = threading.Lock()
        self._users: set[object] = set()
        self._users_lock = threading.Lock()
        self._kept: sa.Connection | None = None
        self._is_prepared = False
        self._is_migrating = False
        self._outage: tuple[float, Setback] | None = None
        with _ALL_LOCK:
            _ALL.add(self)

    def __str__(self) -> str:
        url = self._engine.url
        if self.is_sqlite:
            return url.database or ":memory:"
        return url.set(query={}).render_as_string(hide_password=True)

    def keep_open(self, user: object) -> None:
        """Keep the connections for ``user``, which will be back."""
        with self._users_lock:
            self._users.add(user)

    def let_close(self, user: object) -> None:
        """Undo `keep_open`. The connections close when the next transaction ends."""
        self._users.discard(user)

    @asynccontextmanager
    async def kept_open(self) -> AsyncIterator[None]:
        """A block that will be back for the connections."""
        user = object()
        self.keep_open(user)
        try:
            yield
        finally:
            self.let_close(user)
            if not self._users:
                with trio.CancelScope(shield=True):  # closing SQLite writes its log back
                    await self.off_the_loop(self._close_if_unused, sys.maxsize)

    async def off_the_loop(self, function: Callable[[], T], size: int) -> T:
        """For decoding ``size`` bytes of rows. A few take less time than a thread would."""
        if size < 50_000 or not self.uses_threads:
            return function()
        return await trio.to_thread.run_sync(function, limiter=trio.CapacityLimiter(1))

    async def transact(self, work: Work[T], *, atomic: bool = True) -> T:
        """Commit what ``work`` does, or raise `DatabaseFault`.

        Unless it is ``atomic``, PostgreSQL commits each statement, which saves three round trips.
        """
        return await self._persist(lambda: self._alone(work, atomic))

    async def query(self, statement: str, **given: object) -> list[Any]:
        """`ask`, as a transaction of its own, for a statement that waits for no lock."""
        return await self.transact(lambda c: self.ask(c, statement, **given), atomic=False)

    async def submit(
        self,
        perform: Perform,
        job: Transaction,
        check: Callable[[Any], None] = lambda outcome: None,
        is_patient: bool = True,
    ) -> Any:
        """Have ``job`` done in a batch, and give its outcome. ``check`` may raise a `Setback`.

        In PostgreSQL, ``perform`` is not atomic, unless it first calls `begin`.
        """
        is_suspect = False

        async def attempt() -> Any:
            nonlocal is_suspect
            if not is_suspect:
                waiter = await self._in_a_batch(perform, job)
                if waiter.setback is not None and waiter.setback.is_general:
                    raise attrs.evolve(waiter.setback)
                is_suspect, outcome = waiter.setback is not None, waiter.outcome
            if is_suspect:  # one job may have spoilt the batch, so each goes on by itself
                [outcome] = await self._alone(lambda c: perform(self, c, [job]), atomic=False)
            check(outcome)
            return outcome

        return await self._persist(attempt, is_patient)

    async def _persist(self, attempt: Callable[[], Awaitable[T]], is_patient: bool = True) -> T:
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError(
                "A store was awaited outside Trio. From asyncio, use trio_agents.aio, as in "
                "`await aio.call(ticket.pending)` or `await aio.call(ticket.approve, call.id)`."
            )
        # Even in a hurry there is time to replace a connection that was cut.
        deadline = None if is_patient else self.monotonic() + min(PATIENCE_SECONDS, 1)
        delay = 0.01
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            try:
                return await attempt()
            except Setback as setback:
                if deadline is None:
                    deadline = self.monotonic() + PATIENCE_SECONDS
                if not setback.may_pass or self.monotonic() >= deadline:
                    raise DatabaseFault(
                        f"The store at {self} failed: {' '.join(setback.reason.split())}. "
                        "What it had committed is safe. Mend the database, and then try again."
                    ) from setback.error
            await trio.sleep(delay)
            delay = min(2 * delay, 0.5)

    async def _alone(self, work: Work[T], atomic: bool) -> T:
        asked = time.monotonic()
        limiter = self.on_this_loop(_Queues).limiter
        limiter.total_tokens = 1 if self.is_sqlite else _POSTGRESQL_THREADS
        async with limiter:
            return await self._attempt(work, atomic, asked)

    @trio.lowlevel.enable_ki_protection
    async def _in_a_batch(self, perform: Perform, job: Transaction) -> _Waiter:
        queue = self.on_this_loop(_Queues).waiters[perform]
        waiter = _Waiter(job, time.monotonic())
        queue.append(waiter)
        if len(queue) > 1:
            # It cannot be cancelled. This costs a third of an event under a shield.
            await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
        if waiter.is_done:
            return waiter
        batch = _next_batch(queue)
        jobs = [each.job for each in batch]
        outcomes: Sequence[object] = [None] * len(batch)
        # An error that is not the database's may be any job's. It comes again when that is alone.
        setback: Setback | None = Setback("a batch was cut short")
        try:
            outcomes = await self._attempt(lambda c: perform(self, c, jobs), False, waiter.asked)
            setback = None
        except Setback as caught:
            setback = caught
        except Exception:
            if len(batch) == 1:
                raise
        finally:
            for each, outcome in zip(batch, outcomes, strict=True):
                each.is_done, each.outcome, each.setback = True, outcome, setback
            queue[:] = [each for each in queue if not each.is_done]
            for each in batch[1:] + queue[:1]:
                trio.lowlevel.reschedule(each.task)
        return waiter

    def on_this_loop(self, kind: type[T]) -> T:
        """Its one ``kind()`` in this Trio run. What waits in Trio serves one, and a store many."""
        if (every := _ON_THIS_LOOP.get(None)) is None:
            _ON_THIS_LOOP.set(every := WeakKeyDictionary())
        ours = every.setdefault(self, {})
        found: T = ours.get(kind) or ours.setdefault(kind, kind())
        return found

    async def _attempt(self, work: Work[T], atomic: bool, asked: float) -> T:
        # Otherwise each one in a queue would wait its own full time for a dead database.
        if self._outage is not None and asked < self._outage[0]:
            raise attrs.evolve(self._outage[1])
        try:
            if not self.uses_threads:
                await trio.lowlevel.cancel_shielded_checkpoint()
                return self._use(work, atomic)
            outcome = await _in_thread(lambda: self._use(work, atomic), lambda: self._is_migrating)
            if not outcome.done():  # it may yet commit, so nothing must be written over it
                reason = f"it gave no answer in {GIVE_UP_SECONDS} seconds"
                raise Setback(reason, may_pass=False, is_general=True)
            return outcome.result()
        except Setback as setback:
            if setback.is_general:
                self._outage = time.monotonic(), attrs.evolve(setback)
            raise

    def _use(self, work: Work[T], atomic: bool) -> T:
        user = object()
        self.keep_open(user)
        try:
            with self._turn, self._connect() as connection:
                if not self._is_prepared:
                    self._prepare(connection)
                self.begin(connection, atomic)
                result = work(connection)
                connection.commit()
                return result
        except sa.exc.DBAPIError as error:
            # SQLAlchemy's own message has the statement's parameters, which are users' text.
            is_cut_off = error.connection_invalidated or error.statement is None
            raise _setback(error.orig or error, is_cut_off) from None
        except (self._engine.dialect.loaded_dbapi.Error, sa.exc.TimeoutError, OSError) as error:
            raise _setback(error, isinstance(error, sa.exc.TimeoutError)) from None
        finally:
            self.let_close(user)
            self._close_if_unused()

    def _close_if_unused(self) -> None:
        with self._users_lock:
            if not self._users:
                self._become_idle()

    def begin(self, connection: sa.Connection, atomic: bool) -> None:
        """Say what kind of transaction comes next. In SQLite they are all atomic."""
        self._isolate(connection, atomic)
        if atomic and not self.is_sqlite:
            # A process that is stopped in mid-transaction must not keep its key locked.
            idle = min(max(self.lease, 5), GIVE_UP_SECONDS)
            timeouts = {"lock": f"{LOCK_SECONDS}s", "idle": f"{idle:.0f}s"}
            connection.execute(_SET_TIMEOUTS, timeouts)

    def _isolate(self, connection: sa.Connection, atomic: bool) -> None:
        if not self.is_sqlite:
            level = ISOLATION["postgresql"] if atomic else "AUTOCOMMIT"
            connection.execution_options(isolation_level=level)

    def _prepare(self, connection: sa.Connection) -> None:
        self._isolate(connection, atomic=False)
        is_current = _migration.is_current(connection)
        connection.rollback()  # SQLite does not wait for a lock in a transaction that has read
        if not is_current:
            self._is_migrating = True
            try:
                self._isolate(connection, atomic=True)
                _migration.migrate(connection, self.now())
                connection.commit()
            finally:
                self._is_migrating = False
        self._is_prepared = True

    @contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        """A connection. An SQLite file needs only one, and keeping it spares the pool's work."""
        connection = self._kept or self._engine.connect()
        self._kept = None
        # Behind a pooler, the next transaction may be on a server that has prepared nothing.
        driver: Any = connection.connection.driver_connection
        threshold = getattr(driver, "prepare_threshold", None)
        if threshold is not None:
            driver.prepare_threshold = None
        try:
            yield connection
            if self.is_sqlite and self._closes_when_idle:
                self._kept = connection
        finally:
            if threshold is not None:
                driver.prepare_threshold = threshold
            if self._kept is None:
                connection.close()

    def _become_idle(self) -> None:
        if self._kept is not None:
            self._kept.close()
            self._kept = None
        self._is_prepared = False  # a newer release may change the tables in the meantime
        if self._closes_when_idle:
            self._engine.dispose()

    def _hold_still(self) -> None:
        """Before a fork. SQLite's child would believe that it had the locks of an open file."""
        _FORKING.enter_context(self._turn)
        _FORKING.enter_context(self._users_lock)
        if self.is_sqlite:
            self._become_idle()

    def _leave_to_the_parent(self) -> None:
        self._users.clear()
        if self._closes_when_idle:
            self._engine.dispose(close=False)


def _before_fork() -> None:
    _FORKING.enter_context(_ALL_LOCK)
    for database in _ALL:
        database._hold_still()


def _after_fork_in_parent() -> None:
    _FORKING.pop_all().close()  # emptied first, since another thread may be waiting to fork


def _after_fork_in_child() -> None:
    with _FORKING:
        for database in _ALL:
            database._leave_to_the_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )


def _next_batch(queue: list[_Waiter]) -> list[_Waiter]:
    """The first, and as many more as fit. A renewal weighs nothing, so it always fits."""
    batch = []
    locks = set()
    room = _BATCH_BYTES
    for waiter in queue:
        job = waiter.job
        if (job.lock is None or job.lock not in locks) and (room > 0 or not job.weight):
            batch.append(waiter)
            locks.add(job.lock)
            room -= job.weight
    return batch


def _setback(error: BaseException, is_cut_off: bool) -> Setback:
    reason = str(error)
    if isinstance(error, sqlite3.Error):
        name = getattr(error, "sqlite_errorname", "")
        is_locked = name.startswith("SQLITE_BUSY")
        return Setback(reason, name.startswith(_PASSING_IN_SQLITE), is_locked, error)
    code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""
    if code.startswith(_CONFLICTS):
        return Setback(reason, error=error)
    if is_cut_off or code.startswith(_OUTAGES):
        return Setback(reason, not _MISCONFIGURED.search(reason), True, error)
    return Setback(reason, False, isinstance(error, OSError), error)


async def _in_thread(
    function: Callable[[], T], may_take_long: Callable[[], bool]
) -> concurrent.futures.Future[T]:
    """Call ``function``, shielded. Its outcome is not done if it took too long."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    ended = trio.Event()
    token = trio.lowlevel.current_trio_token()

    def deliver(result: Any) -> None:
        try:
            outcome.set_result(result.unwrap())
        except BaseException as error:
            outcome.set_exception(error)
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(ended.set)

    trio.lowlevel.start_thread_soon(function, deliver)
    # Trio's clock may be a test's, which jumps whenever all tasks wait. So it times only the
    # usual, short wait, and a second thread times the rest by the real clock.
    try:
        with trio.move_on_after(0.1, shield=True):
            await ended.wait()
    finally:  # Ctrl-C waits too
        is_excused = True
        while is_excused and not outcome.done():
            with trio.CancelScope(shield=True):
                wait = concurrent.futures.wait
                spare = trio.CapacityLimiter(1)
                await trio.to_thread.run_sync(wait, [outcome], GIVE_UP_SECONDS, limiter=spare)
            is_excused = may_take_long()
    return outcome
