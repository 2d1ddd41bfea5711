"""What a store costs a chat product: in a crowd, far from its database, and after a long time."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import sqlalchemy as sa
import trio

from tests.benchmarks import wire
from tests.benchmarks.clients import INSTRUCTIONS, KEY, MODEL, PROMPT, echo
from tests.benchmarks.clients.ours import count_tokens, make_agent
from tests.benchmarks.report import Table, duration, figure
from tests.benchmarks.server import Script
from tests.benchmarks.storage import isolate
from tests.live import postgres
from tests.store.helpers import engine_for, parrot
from tests.web.site import AiSdk, Site, said
from trio_agents.middleware import Compaction
from trio_agents.store import Store, _writer
from trio_agents.store._tables import KEYS, id_of

CHATS, TOKENS, ROUNDS = 200, 20, 5
CROWD, TURNS, DELAY = 1000, 3, 0.020
_FORK = multiprocessing.get_context("fork")


async def _ours(url, path):
    agent, store = make_agent(url, [echo]), path and Store(path)

    async def message():
        flow = store.bind(agent, os.urandom(8).hex(), owner="ann") if store else agent
        assert await count_tokens(flow) == TOKENS

    async def crowd():
        async with trio.open_nursery() as nursery:
            for _ in range(CHATS):
                nursery.start_soon(message)

    return await _cpu_of_a_message(crowd, ROUNDS)


async def _langgraph(url, path):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    model = ChatOpenAI(model=MODEL, base_url=url, api_key=KEY)
    async with AsyncSqliteSaver.from_conn_string(path) as saver:
        graph = create_agent(model, tools=[echo], system_prompt=INSTRUCTIONS, checkpointer=saver)

        async def message():
            input = {"messages": [{"role": "user", "content": PROMPT}]}
            config = {"configurable": {"thread_id": os.urandom(8).hex()}}
            stream = graph.astream(input, config, stream_mode="messages", durability="sync")
            assert [each.content async for each, _ in stream].count(wire.WORD) == TOKENS

        return await _cpu_of_a_message(
            lambda: asyncio.gather(*[message() for _ in range(CHATS)]), 1
        )


async def _cpu_of_a_message(crowd, rounds):
    await crowd()  # which opens the connections
    start = time.process_time()
    for _ in range(rounds):
        await crowd()
    return (time.process_time() - start) / rounds / CHATS


def _sample(kind, url):
    with tempfile.TemporaryDirectory() as folder:
        if kind == "peer":
            return asyncio.run(_langgraph(url, f"{folder}/agents.db"))
        return trio.run(_ours, url, f"{folder}/agents.db" if kind == "stored" else None)


def store_crowd(origin):
    url = Script(tokens=TOKENS, calls=1).at(origin)
    cpu = {}
    for kind in "plain", "stored", "peer":
        with ProcessPoolExecutor(1, _FORK, isolate) as process:
            cpu[kind] = process.submit(_sample, kind, url).result()
    table = Table(f"CPU of a message, {CHATS} chats at once", "On SQLite", "Other", "Ratio")
    for name, other, most in [("To no store", "plain", 2), ("To LangGraph's", "peer", 0.1)]:
        ratio = cpu["stored"] / cpu[other]
        cells = duration(cpu["stored"]), duration(cpu[other]), f"{ratio:.2f}"
        table.row(name, *cells, target=f"at most {most}", holds=ratio <= most)
    return table.held


async def _relay(listener, port, trips):
    """Delay all that the server says, and count the times that a client has waited for it."""

    async def connect(reader, writer):
        has_asked = False

        async def answer():
            nonlocal has_asked
            while data := await their_reader.read(2**20):
                trips.value += has_asked
                has_asked = False
                await held.put((time.monotonic() + DELAY, data))

        async def deliver():
            while True:
                due, data = await held.get()
                await asyncio.sleep(due - time.monotonic())
                writer.write(data)

        held = asyncio.Queue()
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", port)
        tasks = [asyncio.create_task(answer()), asyncio.create_task(deliver())]
        while data := await reader.read(2**20):
            has_asked = True
            their_writer.write(data)
        for task in tasks:
            task.cancel()
        their_writer.close()
        writer.close()

    await (await asyncio.start_server(connect, sock=listener)).serve_forever()


@contextlib.contextmanager
def _far_away(server, url):
    trips = _FORK.Value("i", 0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = _FORK.Process(target=lambda: asyncio.run(_relay(listener, server.port, trips)))
        process.start()
        try:
            yield url.replace(f":{server.port}/", f":{listener.getsockname()[1]}/"), trips
        finally:
            process.kill()
            process.join()


async def _turns_a_second(store, near):
    """Also the least that any held lease had left, as a share of its length."""
    least = 1.0
    left = KEYS.c.expires - store._database.now()
    query = sa.select(sa.func.min(left)).where(left > -1e6)  # one that was given up is far older

    async def chat(key):
        for _ in range(TURNS):
            await store.bind(agent, key, owner=key).run("Hello")

    def look():
        with engine.connect() as connection:
            return (connection.scalar(query) or 30) / 30

    async def watch():
        nonlocal least
        while True:
            least = min(least, await trio.to_thread.run_sync(look))
            await trio.sleep(0.5)

    agent, start = parrot(), time.monotonic()
    with engine_for(near) as engine:
        async with trio.open_nursery() as watching:
            watching.start_soon(watch)
            async with trio.open_nursery() as nursery:
                for number in range(CROWD):
                    nursery.start_soon(chat, str(number))
            watching.cancel_scope.cancel()
    return CROWD * TURNS / (time.monotonic() - start), least


def store_postgres(origin):
    table = Table(f"PostgreSQL, {DELAY * 1000:.0f} ms away", "Figure")
    with postgres.serving() as server:
        near = server.new_database()
        with _far_away(server, near) as (far, trips):
            chat = Store(far).bind(parrot(), "chat")
            trio.run(chat.run, "Hello")
            counts = []
            for _ in range(25):  # some last until the run looks for messages, which adds to them
                trips.value = 0
                trio.run(chat.run, "Again")
                counts.append(trips.value)
            what = "Round trips of a plain turn, with those that connect: median, and most"
            usual = statistics.median(counts)
            table.row(what, f"{usual}, {max(counts)}", target="median at most 8", holds=usual <= 8)
            cpu = time.process_time()
            rate, least = trio.run(_turns_a_second, Store(far), near)
            cpu = (time.process_time() - cpu) / (CROWD * TURNS)
    what = f"Turns a second, {CROWD:,} chats at once"
    table.row(what, figure(rate), target="at least 100", holds=rate >= 100)
    table.row("CPU of each", duration(cpu))
    what = "The least that a lease had left"
    table.row(what, f"{least:.0%}", target="above 0", holds=least > 0)
    return table.held


async def _turns(path):
    """The CPU and the bytes read of each."""
    site, costs, sizes = Site(AiSdk(), path), [], []
    site.serve(parrot(), middleware=[Compaction(2000)])
    read = _writer._read

    def counting(*arguments):
        for seen in read(*arguments):
            sizes.append(sum(map(len, seen.rows.values())))
            yield seen

    with mock.patch.object(_writer, "_read", counting):
        for turn in range(1020):
            text, start = f"{turn:04} " * 40, time.process_time()
            assert said(await site.say(text)) == text
            costs.append((time.process_time() - start, sum(sizes)))
            sizes.clear()
    return costs


async def _page(path, count):
    store = Store(path)
    await store.keys()
    fields = {"expires": 0, "state": "idle", "owner": b"ann", "owner_id": id_of("ann")}
    keys = [{"id": id_of(str(n)), "text": b"%d" % n, "updated": n, **fields} for n in range(count)]
    with engine_for(f"sqlite:///{path}") as engine:
        with engine.begin() as connection:
            connection.execute(KEYS.insert(), keys)
        del keys
        gc.collect()
        store, times = Store(engine), []
        middle = await store.bind(parrot(), str(count // 2)).status()
        for _ in range(30):
            start = time.process_time()
            for owner in None, "ann":
                for state in None, "idle", "paused", "interrupted":
                    await store.find(owner=owner, state=state, before=middle)
            times.append((time.process_time() - start) / 8)
    return statistics.median(times)


def store_age(origin):
    table = Table("Measure", "Early", "Late", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        costs = trio.run(_turns, f"{folder}/chat.db")
        pages = [trio.run(_page, f"{folder}/{count}.db", count) for count in (1000, 100_000)]
    # The history grows and is cut by turns, so each figure is of the 40 turns around it.
    cpu, read = [
        [statistics.mean(c[at - 20 : at + 20]) for at in (50, 1000)]
        for c in zip(*costs, strict=True)
    ]
    for what, (early, late), show in [
        ("CPU of a compacted `Chat`'s 50th turn, and its 1,000th", cpu, duration),
        ("Bytes that they read", read, figure),
        ("CPU of a page of `find`, among 1,000 keys and 100,000", pages, duration),
    ]:
        cells = show(early), show(late), f"{late / early:.2f}"
        table.row(what, *cells, target="at most 1.3", holds=late / early <= 1.3)
    return table.held
