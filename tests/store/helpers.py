import base64
import contextlib
import json

import pytest
import sqlalchemy as sa
import trio

from trio_agents import Agent, RunPaused, Session, ToolCall, stage, tool
from trio_agents.messages import ToolMessage
from trio_agents.store import _database
from trio_agents.store._bound import binding_of
from trio_agents.testing import ScriptedModel

AWKWARD = [
    "",
    'it\'s "quoted"; DROP TABLE trio_agents_keys; --',
    "nul\0inside",
    "nul\0other",
    "100% _ \\ :key ? $1 %(key)s",
    "half a pair \ud83d",
    "Case",
    "case",
    "case ",
    "caf\u00e9",
    "cafe\u0301",
    "".join(chr(0x20000 + 37 * n) for n in range(1000)),
]


@pytest.fixture
def impatient(monkeypatch):
    """A database that fails is given up on at once."""
    monkeypatch.setattr(_database, "PATIENCE_SECONDS", 0.02)


@contextlib.contextmanager
def engine_for(where, **options):
    engine = sa.create_engine(where, **options)
    try:
        yield engine
    finally:
        engine.dispose()


def sql(where, statement, **parameters):
    with engine_for(where) as engine, engine.begin() as connection:
        result = connection.execute(sa.text(statement), parameters)
        return result.all() if result.returns_rows else None


def rows(where):
    """Every stored row of every key, by name."""
    found = sql(where, "SELECT name, data FROM trio_agents_rows")
    return {name: bytes(data) for name, data in found}


def expire_leases(where):
    sql(where, "UPDATE trio_agents_keys SET expires = 0")


@contextlib.contextmanager
def watched(where):
    """An engine, and a list that gets the data of each row which is written through it."""
    written = []
    with engine_for(where) as engine:

        @sa.event.listens_for(engine, "before_cursor_execute")
        def note(connection, cursor, statement, parameters, context, many):
            if statement.startswith("INSERT INTO trio_agents_rows"):
                written.extend(parameters[2::3])
            elif "INSERT INTO trio_agents_rows" in statement:
                changes = json.loads(parameters["changes"])
                written.extend(base64.b64decode(row[-1]) for row in changes if row[-1])

        yield engine, written


def parrot(name="parrot"):
    """An agent that repeats the last message."""
    model = ScriptedModel(lambda request: request.continuation.messages[-1].text, repeat=True)
    return Agent(name, model=model)


def refund_tool(paid):
    @tool(needs_approval=True)
    async def refund(cents: int) -> str:
        paid.append(cents)
        return f"Paid {cents}."

    return refund


def clerk(paid):
    """An agent that asks to refund, and then says what came of that. "Hello" it only returns."""

    def reply(request):
        last = request.continuation.messages[-1]
        if isinstance(last, ToolMessage):
            return last.results[0].text
        return "Hello" if last.text == "Hello" else ToolCall("refund", {"cents": 5})

    return Agent("clerk", model=ScriptedModel(reply, repeat=True), tools=[refund_tool(paid)])


async def pause(bound, input="Refund me"):
    """Run until the pause, and return the one call that is pending."""
    with pytest.raises(RunPaused):
        await bound.run(input)
    [call] = await bound.pending()
    return call


class Gate:
    """`stage` waits until `opened` is set, and then returns its input."""

    def __init__(self):
        self.reached = trio.Event()
        self.opened = trio.Event()

        async def gate(value):
            self.reached.set()
            await self.opened.wait()
            return value

        self.stage = stage(gate)


def texts(continuation):
    return [getattr(message, "text", None) for message in continuation.messages]


def ordered(bound, input, **order):
    """A session with what only a chat can ask for."""
    return Session(binding_of(bound).stored_run(input, {}, **order))


def put_on_trios_clock(store):
    """So that a virtual clock times its leases, and jumps over no thread's work."""
    store._database.clock, store._database.uses_threads = trio.current_time, False
