"""What each timeout counts, and that a stream shares the event loop."""

import zlib

import httpx2
import pytest
import trio

from tests.http.helpers import CHUNKED, PARKED, ask, chunk, listen, read_request
from tests.support.server import chat_delta, chat_text, event
from trio_agents import IncompleteResponse, ProviderError
from trio_agents.models import Limits, OpenAIChat, TextDelta

pytestmark = pytest.mark.slow


async def never(request):
    await trio.sleep_forever()


@pytest.mark.parametrize(
    ("reply", "limit", "kind"),
    [
        (never, "read_timeout", ProviderError),
        (PARKED, "read_timeout", IncompleteResponse),
        (PARKED, "progress_timeout", IncompleteResponse),
        ([b": waiting\n\n", chat_delta(), 0.005] * 5000, "progress_timeout", IncompleteResponse),
    ],
    ids=["no response", "silence", "silence is no progress", "keep-alives"],
)
async def test_a_stall_ends_with_the_name_of_its_limit(serve, reply, limit, kind):
    async with serve(reply) as server:
        with pytest.raises(kind, match=limit) as caught:
            await ask(server.model(limits=Limits(**{limit: 0.4})))
        assert caught.value.retryable
        await server.all_closed()


class Paced(httpx2.AsyncByteStream):
    """A number among its steps is a wait, in seconds."""

    def __init__(self, *steps):
        self.steps = steps

    async def __aiter__(self):
        for step in self.steps:
            if isinstance(step, int):
                await trio.sleep(step)
            else:
                yield event(step)


A, B, C, *END = chat_text("a", "b", "c")
# The first chunks of a stream are timed in one way, and the rest in another.
MANY_CHUNKS = [b":\n\n"] * 20
early_and_late = pytest.mark.parametrize("lead", [[], MANY_CHUNKS], ids=["early", "late"])


async def ask_of(body, read):
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, stream=body))
    async with httpx2.AsyncClient(transport=transport) as client:
        limits = Limits(read_timeout=10, progress_timeout=40)
        return await ask(OpenAIChat("m", api_key="", http_client=client, limits=limits), read)


@early_and_late
async def test_neither_keep_alives_nor_a_slow_reader_run_out_the_clock(autojump_clock, lead):
    async def dawdle(delta):
        await trio.sleep(99)

    body = Paced(*lead, *[6, b":\n\n"] * 5, 6, A, 6, B, 6, *END)
    assert await ask_of(body, dawdle) == "ab"


@early_and_late
@pytest.mark.parametrize(
    ("steps", "reading", "ends_at", "limit"),
    [
        ([99], 0, 10, "read_timeout"),
        ([A, 99], 0, 10, "read_timeout"),
        ([A, 9, B, 9, C, 99], 0, 28, "read_timeout"),
        ([A, 1, B, 99], 50, 111, "read_timeout"),
        ([A, 9, B, *[9, b":\n\n"] * 9], 0, 49, "progress_timeout"),
        ([A, 1, B, *[9, b":\n\n"] * 9], 50, 141, "progress_timeout"),
    ],
)
async def test_a_stall_ends_on_time_wherever_it_falls(
    autojump_clock, lead, steps, reading, ends_at, limit
):
    async def read(delta):
        await trio.sleep(reading)

    with pytest.raises(IncompleteResponse, match=limit):
        await ask_of(Paced(*lead, *steps), read)
    assert trio.current_time() == ends_at


async def test_a_chunk_that_ties_with_its_deadline_is_not_half_read(autojump_clock):
    async def read(delta):
        seen.append(delta.text)
        await trio.sleep(1)

    class Tied(httpx2.AsyncByteStream):
        async def __aiter__(self):
            for step in [*MANY_CHUNKS, A]:
                yield event(step)
            with trio.CancelScope(shield=True):  # as a read that has its bytes, and has yet to run
                await trio.sleep(11)
            yield event({"choices": [{"delta": {"content": "b"}, "finish_reason": "stop"}]})

    seen = []
    with pytest.raises(IncompleteResponse, match="read_timeout"):
        await ask_of(Tied(), read)
    assert seen == ["a"]


@early_and_late
async def test_what_the_reader_raises_is_not_taken_for_the_server_s_doing(serve, lead):
    async def refuse(delta):
        if delta == TextDelta("b"):
            raise failure

    failure = trio.TooSlowError()
    apart = [step for each in lead for step in (each, 0.002)]
    async with serve([*apart, A, 0.01, B, C, *END]) as server:
        with pytest.raises(trio.TooSlowError) as caught:
            await ask(server.model(), refuse)
        await server.all_closed()
    assert caught.value is failure


async def test_a_slow_reader_does_not_run_out_the_socket_s_clock(serve):
    async def dawdle(delta):
        await trio.sleep(0.4 if delta == TextDelta("a") else 0)

    first, *rest = chat_text("a", "b")
    async with serve([first, 0.05, *rest]) as server:
        assert await ask(server.model(limits=Limits(read_timeout=0.3)), dawdle) == "ab"


async def test_a_burst_in_one_chunk_lets_other_tasks_run(serve):
    seen, turns = [], set()

    async def note(delta):
        seen.append(delta)

    async def bystander():
        while True:
            turns.add(len(seen))
            await trio.lowlevel.checkpoint()

    burst = b"".join(map(event, chat_text(*"x" * 640)))
    async with serve([burst]) as server, trio.open_nursery() as nursery:
        nursery.start_soon(bystander)
        await ask(server.model(), note)
        nursery.cancel_scope.cancel()
    assert len(turns) >= 5  # of ten, as Trio shuffles the order of each batch


def gzip_of_nothing():
    packer = zlib.compressobj(wbits=31)
    yield b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\n\r\n" + packer.flush(zlib.Z_SYNC_FLUSH)
    while True:
        yield b"\0\0\0\xff\xff"  # an empty block


def endless(start, more):
    yield start
    while True:
        yield more


DRIPS = {
    "chunk extension": lambda: endless(CHUNKED + b"5;note=", b"x"),
    "empty gzip blocks": gzip_of_nothing,
    "header": lambda: endless(b"HTTP/1.1 200 OK\r\nnote: ", b"x"),
    "1xx": lambda: endless(b"", b"HTTP/1.1 102 Processing\r\n\r\n"),
    "trailer": lambda: endless(CHUNKED + b"0\r\nnote: ", b"x"),
    "blank lines": lambda: endless(CHUNKED, chunk(b"\n")),
    "one event": lambda: endless(CHUNKED + chunk(b"data: "), chunk(b"x")),
    "one whole reply": lambda: endless(CHUNKED + chunk(b'{"id": "'), chunk(b"x")),
}


@pytest.mark.parametrize("drip", DRIPS)
async def test_bytes_that_add_nothing_are_no_progress(serve, nursery, drip):
    async def dripping(stream):
        await read_request(stream)
        for data in DRIPS[drip]():
            await stream.send_all(data)
            await trio.sleep(0.01)

    url = await listen(nursery, dripping)
    async with serve(chat_text("ok")) as server:
        await ask(server.model())  # or setting up the first connection would use up the time
        model = server.model(base_url=url, limits=Limits(progress_timeout=0.1))
        with trio.fail_after(20), pytest.raises(ProviderError, match="progress_timeout"):
            await ask(model)


async def test_a_handshake_that_stalls_ends_at_the_connect_timeout(nursery):
    async def silent(stream):
        async for _ in stream:
            pass
        closed.set()

    closed = trio.Event()
    url = (await listen(nursery, silent)).replace("http", "https")
    with pytest.raises(ProviderError, match="connect_timeout"):
        await ask(OpenAIChat("m", base_url=url, limits=Limits(connect_timeout=0.05)))
    await closed.wait()
