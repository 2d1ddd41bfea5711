"""The shop's orders, in SQLite. Each query is too quick to be worth a thread."""

import sqlite3

SCHEMA = """
CREATE TABLE IF NOT EXISTS purchases (
    customer TEXT, item TEXT, dollars INT, status TEXT, PRIMARY KEY (customer, item)
);
INSERT OR IGNORE INTO purchases VALUES
    ('guest', 'kettle', 35, 'delivered'), ('guest', 'lamp', 60, 'arriving on Friday');
"""


class Shop:
    def __init__(self, path):
        self._db = sqlite3.connect(path, isolation_level=None)
        self._db.row_factory = sqlite3.Row
        self._db.executescript(SCHEMA)

    def close(self):
        self._db.close()

    def orders(self, customer):
        return self._rows("SELECT * FROM purchases WHERE customer = ? ORDER BY item", customer)

    def refund(self, customer, item):
        """Give the dollars paid back, or None. A repeated call pays nothing."""
        sql = """UPDATE purchases SET status = ?1
            WHERE customer = ?2 AND item = ?3 AND status != ?1 RETURNING dollars"""
        rows = self._rows(sql, "refunded", customer, item)
        return rows[0]["dollars"] if rows else None

    def _rows(self, sql, *values):
        return [dict(row) for row in self._db.execute(sql, values)]
