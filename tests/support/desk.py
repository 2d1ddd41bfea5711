"""The example `support_desk`, served in this process on Hypercorn and a real socket."""

import contextlib
import runpy
import sys
from pathlib import Path
from unittest import mock

from tests.support.server import chat_calls
from trio_agents._nursery import open_nursery
from trio_agents.store import Store

EXAMPLE = Path(__file__).parents[2] / "docs/examples/support_desk"
TO_BILLING = chat_calls(("transfer_to_billing", {}, "to_billing"))
CHOOSE = chat_calls(("choose_order", {}, "choose"))


def refund(*items):
    return chat_calls(*[("refund", {"item": item}, item) for item in items])


def load(folder=EXAMPLE):
    """The names in its ``start.py``."""
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        names = runpy.run_path(str(folder / "start.py"))
    for module in "agents", "app", "shop", "steer":
        del sys.modules[module]
    return names


@contextlib.asynccontextmanager
async def running(example, server, database, *middleware, quota=100):
    """Gives the address of the desk, whose model is on ``server``."""
    with contextlib.closing(example["Shop"](database)) as shop:
        desk = example["make_desk"](server.model(), shop, *middleware)
        app = example["make_app"](desk, shop, Store(database), quota)
        async with open_nursery() as nursery:
            [url] = await nursery.start(example["serve"], app, 0)
            yield url
            nursery.cancel_scope.cancel()
