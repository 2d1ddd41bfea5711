"""Processes that share a database.

Each has a `Store` and a flow of its own, so all that one knows of another comes through the tables.

A crash cannot stop a Trio task dead, so it cuts the process off instead. From that step on, none of
its transactions reaches the database, none of its effects the world, and none of its bytes a page.
Its tasks are cancelled only to be rid of them. Its leases stay until they expire.
"""

import atexit
import contextlib
import functools
import math
from contextvars import ContextVar

import sqlalchemy as sa
import trio

from trio_agents.store import Store
from trio_agents.store._database import Setback
from trio_agents.store._migration import migrate
from trio_agents.store._tables import METADATA, VERSION
from trio_agents.store._turns import Outdated

# Each second costs some polls, so all the times are short.
LEASE = 4
PATIENCE = 4
"""For how long a store waits for its database."""
SHORT_OUTAGE = 1
LONG_OUTAGE = 9
_SAVING_SECONDS = 0.2
_BACKOFF_SECONDS = 0.6

CURRENT: ContextVar["Process"] = ContextVar("process")


def unix_time():
    return 1_800_000_000 + trio.current_time()


@functools.cache
def _connection():
    """All seeds share one. Making the tables and compiling the queries takes longer than a seed."""
    connection = sa.create_engine("sqlite://", poolclass=sa.StaticPool).connect()
    connection.connection.driver_connection.create_function("unix_time", 0, unix_time)
    migrate(connection, sa.literal(0))
    connection.commit()
    atexit.register(connection.invalidate)
    return connection


@contextlib.contextmanager
def _connect():
    try:
        yield _connection()
    finally:
        _connection().rollback()


def empty_database():
    tables = METADATA.tables.keys() - {VERSION.name}
    script = "".join(f"DELETE FROM {name};" for name in tables)
    _connection().connection.driver_connection.executescript(script)


def query(sql):
    """Look at the tables, as no process does."""
    with _connect() as connection:
        return connection.exec_driver_sql(sql).all()


class Process:
    def __init__(self, name, world, latency):
        self.name = name
        self.is_leaving = trio.Event()
        """Set by a deploy."""
        self.earlier = []
        self._world = world
        self._latency = latency
        self._died = math.inf
        self._outages = []
        self._scopes = set()

    @property
    def is_alive(self):
        return self._died == math.inf

    async def check_is_alive(self):
        if not self.is_alive:
            await trio.sleep_forever()

    @contextlib.contextmanager
    def running(self):
        """A block of this process's code. Nobody learns what a dead process raises."""
        with trio.CancelScope() as scope:
            self._scopes.add(scope)
            token = CURRENT.set(self)
            try:
                yield scope
            except Exception:
                if self.is_alive:
                    raise
            finally:
                CURRENT.reset(token)
                self._scopes.remove(scope)

    def report(self, error):
        if self.is_alive:
            self._world.log(self.name, f"raises {error!r:.100}")
            self._world.errors.append(error)
            if isinstance(error, Outdated):
                self._world.expect(not self.earlier, f"{self.name} refuses a flow that it has")

    def crash(self):
        self._died = min(self._died, trio.current_time())
        for scope in self._scopes:
            scope.cancel()

    def lose_database(self, seconds):
        now = trio.current_time()
        # Short ones in a row would add up to a lost lease.
        if not self._outages or self._outages[-1][1] + LEASE < now:
            self._outages.append((now, now + seconds))

    @property
    def has_database(self):
        return not self._outages or self._outages[-1][1] <= trio.current_time()

    @property
    def is_in_touch(self):
        """Whether it can have heard what others have lately asked of it."""
        return self.is_alive and self.could_save(trio.current_time())

    def could_save(self, time):
        """Whether it had a fair chance to store what happened at ``time``."""
        deadline = time + _SAVING_SECONDS
        for start, end in self._outages:
            if start <= deadline and time <= end + _BACKOFF_SECONDS:
                if end - start > LEASE:
                    return False
                deadline = end + _BACKOFF_SECONDS + _SAVING_SECONDS
        return deadline < self._died

    @functools.cached_property
    def store(self):
        store = Store(_connection().engine, lease=LEASE)
        database = store._database
        database.clock, database.uses_threads = unix_time, False
        # To save time: no statement has the time in its text, and nothing is opened or checked.
        database.now_in_sql = lambda: "unix_time()"
        database._connect, database._is_prepared = _connect, True
        database.keep_open(self.name)
        database._use = functools.partial(self._transact, database._use)
        if self._latency:
            database._attempt = functools.partial(self._travel, database._attempt)
        return store

    def _transact(self, use, *arguments):
        """A mishap may come just before the commit, or between that and its answer."""
        self._check_the_line()
        outcome = use(*arguments)
        self._check_the_line()
        return outcome

    def _check_the_line(self):
        self._world.step()
        if not self.is_alive or not self.has_database:
            raise Setback("it cannot be reached", may_pass=self.is_alive, is_general=True)

    async def _travel(self, attempt, *arguments):
        with trio.CancelScope(shield=True):
            await trio.sleep(self._latency)
            outcome = await attempt(*arguments)
            await trio.sleep(self._latency)
        return outcome
