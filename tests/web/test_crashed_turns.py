"""A turn whose process died, and whose flow has changed since."""

import contextlib
import sqlite3

from tests.store.helpers import expire_leases
from tests.support.helpers import agent
from trio_agents import ToolCall
from trio_agents.store import Store
from trio_agents.web import Chat


async def test_a_crashed_turn_outlasts_a_change_to_the_flow_that_lists_the_earlier_one(tmp_path):
    live, crashed = tmp_path / "live.db", tmp_path / "crashed.db"

    async def crash() -> str:
        with (
            contextlib.closing(sqlite3.connect(live)) as source,
            contextlib.closing(sqlite3.connect(crashed)) as copy,
        ):
            source.backup(copy)
        return "Copied."

    old = agent("a", ToolCall("crash"), "One", "Two", tools=[crash])
    await Chat(old, Store(live), protocol="ai-sdk").thread("ann", "t").run("First")
    expire_leases(f"sqlite:///{crashed}")
    chat = Chat(old.timeout(60), Store(crashed), protocol="ai-sdk", earlier=[old])
    thread = chat.thread("ann", "t")
    assert (await thread.transcript())[0].text == "First"
    assert (await thread.run("Second")).output == "Two"
    assert (await thread.transcript())[0].text == "First"
