"""Servers on one database, ``where``. Each `Store` stands for a process."""

import asyncio
import contextlib
import functools

import pytest
import trio

from tests.a2a.helpers import (
    Caller,
    Slow,
    answer,
    clerk,
    echo,
    message,
    parrot,
    simulated,
    state,
    user_of,
)
from tests.store.helpers import sql
from trio_agents import Agent, Context, a2a, aio, stage
from trio_agents.a2a import _tasks
from trio_agents.a2a._wire import Code
from trio_agents.models import TextDelta
from trio_agents.store import Store, _database, _queue

URL = "https://agents.invalid"


@pytest.fixture
def server(where):
    """For a test that has a virtual clock."""

    @contextlib.asynccontextmanager
    async def serving(flow, user="ann", **options):
        options = {"store": simulated(where), "caller": user_of} | options
        async with a2a.serve(flow, url=URL, **options) as app:
            caller = Caller(app, user)
            caller.other = Caller(app, "bob")
            yield caller

    return serving


async def test_tasks_conversations_and_a_pause_survive_a_restart(server, autojump_clock):
    refunds = []
    async with server(parrot()) as talk, server(clerk(refunds), approvals=True) as desk:
        said, paused = await talk.send("one"), await desk.send("Refund me")
    async with server(parrot()) as talk, server(clerk(refunds), approvals=True) as desk:
        assert await talk.call("GetTask", id=said["id"]) == said
        assert await desk.call("GetTask", id=paused["id"]) == paused
        assert await desk.state(said) == await talk.other.state(said) == Code.TASK_NOT_FOUND
        assert answer(await talk.send("two", contextId=said["contextId"])) == "one two"
        done = await desk.send("approve", taskId=paused["id"])
    assert (answer(done), refunds) == ("refunded", [5])
    assert [each["role"] for each in done["history"]] == ["ROLE_USER", "ROLE_AGENT", "ROLE_USER"]


def test_an_approval_crosses_a_restart_on_asyncio(where):
    async def send(*parts, **ids):
        serving = a2a.serve(clerk(refunds), url=URL, store=Store(where), approvals=True)
        async with aio.enter(serving) as app:
            return await Caller(app).send(*parts, **ids)

    refunds = []
    task = asyncio.run(send("Refund me"))
    assert (answer(asyncio.run(send("yes", taskId=task["id"]))), refunds) == ("refunded", [5])


async def test_a_task_at_work_goes_on_after_a_deploy_and_repeats_nothing(server, autojump_clock):
    @stage
    async def step(number: int) -> int:
        done.append(number)
        await trio.sleep(2)
        return number + 1

    done = []
    async with server(step >> step >> step) as old:
        task = await old.send({"data": 0}, wait=False)
        await trio.sleep(1)
    assert done == [0]
    async with server(step >> step >> step) as new:
        *_, last, end = await new.stream("SubscribeToTask", id=task["id"])
    assert last["artifactUpdate"]["artifact"]["parts"][0]["data"] == 3
    assert (state(end["statusUpdate"]), done) == ("COMPLETED", [0, 1, 2])


async def test_another_server_shows_streams_and_cancels_a_task(server, autojump_clock):
    class Halting:
        provider = name = "halting"

        async def respond(self, request, emit):
            await Context.current().emit("On it")
            for word in "one", " two":
                await emit(TextDelta(word))
            await slow.wait(None)

    async def subscribe():
        updates.extend(await far.stream("SubscribeToTask", id=id))

    slow, updates = Slow(), []
    flow = Agent("halting", model=Halting())
    async with server(flow) as near:
        id = (await near.send("go", wait=False))["id"]
        await trio.sleep(3)
        async with server(flow) as far, trio.open_nursery() as nursery:
            for caller in near, far:
                task = await caller.call("GetTask", id=id)
                assert task["artifacts"][0]["parts"] == [{"text": "one"}, {"text": " two"}]
                assert task["status"]["message"]["parts"] == [{"text": "On it"}]
            nursery.start_soon(subscribe)
            await trio.sleep(1)
            task = await far.call("CancelTask", id=id)
            assert (state(task), "artifacts" in task) == ("CANCELED", False)
            assert slow.ended.is_set()
    kinds = ["task", "statusUpdate", "artifactUpdate", "artifactUpdate", "statusUpdate"]
    assert [kind for update in updates for kind in update] == kinds
    assert state(updates[-1]["statusUpdate"]) == "CANCELED"


async def test_a_stream_follows_a_pause_and_is_not_sent_what_came_before_it(server, autojump_clock):
    @stage
    async def note(text: str, ctx: Context) -> str:
        await ctx.emit("before")
        return text

    async def subscribe():
        updates.extend(await far.stream("SubscribeToTask", id=id))

    flow, updates = note >> clerk([]), []
    async with server(flow, approvals=True) as near, server(flow) as far:
        id = (await near.send("Refund me"))["id"]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(subscribe)
            await trio.sleep(3)
            sent = message("yes", role="ROLE_USER", taskId=id)
            own = await near.stream("SendStreamingMessage", message=sent)
    for stream in own, updates:
        assert ("refunded" in str(stream), "before" in str(stream)) == (True, False)
        assert state(stream[-1]["statusUpdate"]) == "COMPLETED"


async def test_servers_that_race_keep_one_limit_and_make_one_task_of_a_message(where, monkeypatch):
    async def send(app, id):
        replies[id].append(await Caller(app).send("go", wait=False, messageId=id * 20))

    monkeypatch.setattr(_tasks, "MAX_WORKING", 3)
    monkeypatch.setattr("trio_agents.a2a._work.DRAIN_SECONDS", 0)
    replies = {id: [] for id in "abcdef"}
    serve = functools.partial(a2a.serve, Slow().stage, url=URL)
    async with (
        serve(store=Store(where)) as one,
        serve(store=Store(where)) as two,
        trio.open_nursery() as nursery,
    ):
        for id in replies:
            nursery.start_soon(send, one, id)
            nursery.start_soon(send, two, id)
    taken = [pair for pair in replies.values() if pair != [Code.INTERNAL_ERROR] * 2]
    assert [first["id"] == second["id"] for first, second in taken] == [True] * 3


async def test_what_is_forgotten_leaves_nothing_in_the_store(
    server, autojump_clock, where, monkeypatch
):
    for name, value in ("MAX_TASKS", 3), ("KEEP_SECONDS", 5), ("SWEEP_SECONDS", 1):
        monkeypatch.setattr(_tasks, name, value)
    async with server(parrot()) as ann:
        quiet = await ann.other.send("Hi")
        for number in range(4):
            await ann.send("Hi", contextId=f"\0/'{number}")
            await trio.sleep(0.1)
        listed = (await ann.call("ListTasks"))["tasks"]
        assert [task["contextId"] for task in listed] == ["\0/'3", "\0/'2"]
        assert await ann.other.state(quiet) == "COMPLETED"
        await trio.sleep(7)
    for table in "keys", "rows", "runs":
        assert not sql(where, f"SELECT * FROM trio_agents_{table}")


async def test_the_store_keeps_each_task_that_is_counted_and_no_old_log(
    server, autojump_clock, where, monkeypatch
):
    monkeypatch.setattr(_queue, "KEPT_OUTCOMES", 1)
    async with server(clerk([])) as ann:
        tasks = [await ann.send("Refund me", contextId="c") for _ in range(3)]
    await trio.sleep(130)
    async with server(clerk([])) as ann:
        assert [await ann.state(task) for task in tasks] == ["CANCELED"] * 2 + ["INPUT_REQUIRED"]
    assert not sql(where, "SELECT name FROM trio_agents_rows WHERE name LIKE '@%'")


async def test_a_task_of_an_earlier_flow_takes_no_answer_and_does_not_wait_for_ever(
    server, autojump_clock, monkeypatch
):
    monkeypatch.setattr(_tasks, "RUN_SECONDS", 30)
    monkeypatch.setattr(_tasks, "SWEEP_SECONDS", 1)
    async with server((clerk([]) >> echo >> Slow().stage).named("desk"), approvals=True) as old:
        paused, cut = await old.send("Refund me"), await old.send("Refund me")
        await old.send("yes", taskId=cut["id"], wait=False)
        await trio.sleep(1)
    async with server(clerk([]).named("desk"), approvals=True) as new:
        sent = message("yes", role="ROLE_USER", taskId=paused["id"])
        assert "has changed" in (await new.post("SendMessage", message=sent)).text
        assert await new.state(cut) == "SUBMITTED"
        await trio.sleep(15)
        assert await new.state(cut) == "CANCELED"


async def test_erasing_an_owner_erases_their_tasks(server, autojump_clock, where):
    async with server(echo) as ann:
        mine, theirs = await ann.send("Hi"), await ann.other.send("Hi")
        assert await simulated(where).erase(owner="ann") == 1
        assert await ann.state(mine) == Code.TASK_NOT_FOUND
        assert await ann.other.state(theirs) == "COMPLETED"


async def test_a_caller_that_no_other_process_would_know_is_refused(server, autojump_clock, caplog):
    async with server(echo, caller=lambda scope: object()) as nobody:
        assert (await nobody.post("ListTasks")).status_code == 401
    assert "Return its id" in caplog.text


async def test_a_database_that_is_down_is_a_503_with_no_details(
    server, autojump_clock, where, caplog
):
    def unreachable(work, atomic):
        raise _database.Setback("the cable is out", may_pass=False)

    store = simulated(where)
    async with server(echo, store=store) as ann:
        store._database._use = unreachable
        reply = await ann.post("ListTasks")
    assert (reply.status_code, "cable" in reply.text, "cable" in caplog.text) == (503, False, True)


@pytest.mark.parametrize("column", ["note", "outcome"])
async def test_a_damaged_task_is_an_error_that_is_logged_and_harms_no_other(
    server, autojump_clock, where, caplog, column
):
    async with server(echo) as ann:
        task = await ann.send("Hi")
        sql(where, f"UPDATE trio_agents_runs SET {column} = id")
        assert await ann.state(task) == Code.INTERNAL_ERROR
        assert answer(await ann.send("Again")) == "Again"
    assert "damaged" in caplog.text
