"""A2A servers on a real PostgreSQL, and as real processes."""

import contextlib
import subprocess
import sys

import httpx2
import pytest
import trio

from tests.a2a.helpers import Caller, answer
from tests.a2a.stored import *  # noqa: F403
from tests.live.postgres import postgres, postgres_url  # noqa: F401
from tests.support.hosting import listen


@pytest.fixture
def where(request):
    return request.getfixturevalue("postgres_url")


@contextlib.contextmanager
def process(database, ledger):
    listener, url = listen()
    argv = [sys.executable, "-m", "tests.live.a2a_server", str(listener.fileno()), database, ledger]
    with listener, subprocess.Popen(argv, pass_fds=[listener.fileno()]) as child:
        caller = Caller(None)
        headers = {**caller.http.headers, "connection": "close"}
        caller.http = httpx2.AsyncClient(base_url=url, headers=headers, timeout=60)
        try:
            yield caller
        finally:
            child.kill()


async def until(caller, id, words):
    for _ in range(600):
        if words in str(task := await caller.call("GetTask", id=id)):
            return
        await trio.sleep(0.1)
    pytest.fail(f"It never said {words}: {task}")


@pytest.mark.parametrize("is_sqlite", [True, False])
async def test_a_task_outlives_the_process_that_took_it(is_sqlite, where, tmp_path):
    database, ledger = str(tmp_path / "tasks.db") if is_sqlite else where, tmp_path / "ledger"
    with process(database, ledger) as first:
        id = (await first.send("tea", wait=False))["id"]
        await until(first, id, "Shipping")
    (tmp_path / "ledger.go").touch()
    with process(database, ledger) as second, process(database, ledger) as third:
        await until(second, id, "INPUT_REQUIRED")
        assert answer(await third.send("Lisbon", taskId=id)) == "tea: Lisbon"
        assert answer(await second.call("GetTask", id=id)) == "tea: Lisbon"
    assert ledger.read_text() == "tea\n"
