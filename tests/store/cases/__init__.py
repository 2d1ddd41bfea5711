"""Tests that hold on either database. Each takes `where`, the URL of an empty one.

`tests/store/test_sqlite.py` and `tests/live/test_store_postgres.py` collect them.
"""

import pytest

pytest.register_assert_rewrite(
    *[
        f"{__name__}.{name}"
        for name in [
            "background",
            "decisions",
            "each",
            "faults",
            "histories",
            "owners",
            "leases",
            "memory",
            "rows",
            "runs",
        ]
    ]
)
