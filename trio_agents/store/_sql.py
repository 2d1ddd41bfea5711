"""Plain SQL that means the same in SQLite and PostgreSQL.

In a statement, ``$keys`` is the table ``trio_agents_keys``, and so on. ``NOW`` is the time in Unix
seconds, by the database's clock, which is the only one that all processes share. A parameter that
is a list is expanded, for ``IN``. In PostgreSQL it must not be empty, or it would have no type.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

_IDS_AT_ONCE = 2000
_NOW_IN_SQLITE = "((julianday('now') - 2440587.5) * 86400.0)"
_NOW_IN_POSTGRESQL = "CAST(extract(epoch FROM statement_timestamp()) AS double precision)"


class Sql:
    """The part of a `Database` that is used inside a transaction."""

    is_sqlite: bool
    clock: Callable[[], float] | None = None
    """For a simulation: Unix seconds, in place of the database's clock and the machine's."""

    def monotonic(self) -> float:
        return (self.clock or time.monotonic)()

    def now_in_sql(self) -> str:
        if self.clock is not None:
            return f"CAST({float(self.clock())!r} AS double precision)"
        return _NOW_IN_SQLITE if self.is_sqlite else _NOW_IN_POSTGRESQL

    def now(self) -> sa.ColumnElement[float]:
        return sa.literal_column(self.now_in_sql(), sa.Double())

    def ask(self, connection: sa.Connection, statement: str, **given: object) -> list[Any]:
        """The rows of a statement, if it has any."""
        if self.clock is None:
            statement = statement.replace("NOW", self.now_in_sql())
        elif "NOW" in statement:  # as a parameter, so that the statement is parsed once
            statement = statement.replace("NOW", "CAST(:now AS double precision)")
            given["now"] = self.clock()
        lists = [name for name, value in given.items() if isinstance(value, list)]
        result = connection.execute(_parsed(statement, *lists), given)
        return list(result) if result.returns_rows else []

    def ask_about(self, connection: sa.Connection, statement: str, ids: list[bytes]) -> list[Any]:
        """`ask`, for any number of ``:ids``. A statement can take only so many parameters."""
        starts = range(0, len(ids), _IDS_AT_ONCE)
        shares = (ids[start : start + _IDS_AT_ONCE] for start in starts)
        return [row for share in shares for row in self.ask(connection, statement, ids=share)]


def for_each(connection: sa.Connection, statement: str, rows: list[dict[str, Any]]) -> None:
    """Perform a statement once for each set of parameters. It cannot use ``NOW``."""
    if rows:
        connection.execute(_parsed(statement), rows)


@functools.lru_cache(maxsize=512)
def _parsed(statement: str, *lists: str) -> sa.TextClause:
    text = sa.text(statement.replace("$", "trio_agents_"))
    return text.bindparams(*[sa.bindparam(name, expanding=True) for name in lists])
