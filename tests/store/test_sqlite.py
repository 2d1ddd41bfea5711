"""The tests that hold on either database, on SQLite."""

from tests.store.cases.background import *  # noqa: F403
from tests.store.cases.decisions import *  # noqa: F403
from tests.store.cases.each import *  # noqa: F403
from tests.store.cases.faults import *  # noqa: F403
from tests.store.cases.histories import *  # noqa: F403
from tests.store.cases.leases import *  # noqa: F403
from tests.store.cases.memory import *  # noqa: F403
from tests.store.cases.owners import *  # noqa: F403
from tests.store.cases.rows import *  # noqa: F403
from tests.store.cases.runs import *  # noqa: F403
