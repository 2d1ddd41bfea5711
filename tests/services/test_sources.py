import functools
import json
import logging
import math

import pytest
import trio

from tests.services.fakes import FakeAnthropic, FakeGemini, FakeOpenAI, FakeOpenAIChat
from tests.services.fakes.base import LOSE_REPLY, LOSE_REQUEST
from tests.services.things import PDF, REPORT, VIDEO, analyst, answers, look_up, questions
from tests.support.helpers import agent, no_task_left, only, read
from tests.support.server import KEY
from trio_agents import Agent, CompositionError, File, Progress, ProviderError, Settings
from trio_agents._services import sources
from trio_agents.middleware import open_sources

pytestmark = pytest.mark.slow


async def ask(flow, input, *files, **options):
    async with open_sources(*files or [REPORT], **options) as shared:
        return await flow.run(input, middleware=[shared])


async def test_a_hundred_questions_make_one_upload_and_all_but_the_first_hit_the_cache(protocol):
    async with protocol().serving() as fake:
        fake.latency = 0.02
        result = await ask(analyst(fake).map(limit=None), questions(100))
    assert result.output == answers(100)
    [upload] = fake.files.values()
    assert upload.data == PDF and upload.lifetime < math.inf
    if protocol is FakeGemini:
        [cache] = fake.caches.values()
        assert cache.lifetime == 3600 and "Be brief." in str(cache.data)
        assert result.usage.cached_tokens == 100 * fake.SHARED
    else:
        assert result.usage.cached_tokens == 99 * fake.SHARED
    assert not fake.leftovers()


async def test_no_file_and_no_remote_id_enters_the_continuation(protocol, autojump_clock):
    fake = protocol(tool_turns=1)
    asker = analyst(fake, tools=[look_up])
    with no_task_left():
        result = await ask(asker, "q")
    stored = json.dumps(result.continuation.to_jsonable())
    assert not any(name in stored for name in [*fake.files, *fake.caches, "report"])
    later = await asker.run("again", continuation=result.continuation)
    assert later.output == "You asked: again"


async def test_nothing_is_uploaded_until_it_is_needed_and_then_once_for_each_key(autojump_clock):
    fake = FakeOpenAI()
    async with open_sources(REPORT) as shared:
        assert not fake.seen
        for model in fake.model(), fake.model("gpt-6-luna"), fake.model(api_key=f"{KEY}2"):
            await Agent("a", model=model).run("q", middleware=[shared])
    keys = [request.headers["authorization"] for request in fake.calls("delete_file")]
    assert sorted(keys) == [f"Bearer {KEY}", f"Bearer {KEY}2"] and len(fake.files) == 2


async def test_without_caching_nothing_asks_for_it(protocol, autojump_clock):
    fake = protocol()
    await ask(analyst(fake), "q", cache=False)
    assert len(fake.files) == 1 and not fake.caches and "cache" not in json.dumps(fake.direct)


async def test_what_is_about_to_expire_is_made_again_with_no_failed_request(vendor, autojump_clock):
    fake = vendor()
    async with open_sources(REPORT) as shared:
        for _ in range(2):
            await analyst(fake).run("q", middleware=[shared])
            await trio.sleep(3590)
    assert len(fake.caches or fake.files) == len(fake.direct) == 2
    assert not fake.leftovers()


@pytest.mark.parametrize("lost", ["files", "caches", "both"])
async def test_what_the_provider_has_lost_is_made_again_once(vendor, lost, autojump_clock):
    fake = vendor()
    flow = analyst(fake).map(limit=None)
    async with open_sources(REPORT) as shared:
        await flow.run(["first"], middleware=[shared])
        for kind in {"files", "caches"} if lost == "both" else {lost}:
            for thing in getattr(fake, kind).values():
                thing.deleted = True
        assert (await flow.run(questions(10), middleware=[shared])).output == answers(10)
    assert len(fake.files) <= 2 and len(fake.caches) <= 2 and not fake.leftovers()


async def test_another_refusal_is_not_taken_for_an_expiry(vendor, autojump_clock):
    fake = vendor()
    fake.fail("ask", 403)
    with pytest.raises(ProviderError, match="403"):
        await ask(analyst(fake), "q")
    assert len(fake.files) == len(fake.calls("ask")) == 1 and not fake.leftovers()


async def test_gemini_has_a_cache_for_each_set_of_instructions_up_to_a_limit(autojump_clock):
    fake = FakeGemini()
    async with open_sources(REPORT) as shared:
        for n in [0, *range(sources.MAX_CACHES + 2)]:
            asker = Agent("a", model=fake.model(), instructions=f"You are {n}.")
            await asker.run("q", middleware=[shared])
    assert len(fake.caches) == sources.MAX_CACHES and len(fake.files) == 1
    assert "fileData" in fake.direct[-1]["contents"][0]["parts"][0]


async def test_what_is_too_small_to_cache_is_tried_once(autojump_clock):
    fake = FakeGemini()
    fake.least_cache = 10_000
    assert (await ask(analyst(fake).map(limit=1), questions(3))).output == answers(3)
    assert len(fake.calls("create_cache")) == 1 and not fake.leftovers()


@pytest.mark.parametrize(
    ("ttl", "settings", "control"),
    [
        (300, Settings(), {"ttl": "5m"}),
        (3600, Settings(), {"ttl": "1h"}),
        (3600, Settings(cache=True), {}),
    ],
)
async def test_anthropics_breakpoint_is_on_the_last_source(ttl, settings, control, autojump_clock):
    fake = FakeAnthropic()
    notes = File.from_bytes(b"notes", name="notes.md")
    await ask(analyst(fake, settings=settings), "q", REPORT, notes, ttl=ttl)
    marks = [block.get("cache_control") for block in fake.direct[0]["messages"][0]["content"]]
    assert marks == [None, {"type": "ephemeral"} | control, None]


async def test_if_the_first_request_fails_another_goes_ahead(autojump_clock):
    fake = FakeAnthropic()
    fake.latency = 1
    fake.fail("ask", 529)
    result = await ask(analyst(fake, retries=1).map(limit=None), questions(10))
    assert result.usage.cache_write_tokens == fake.SHARED


async def test_requests_that_all_fail_do_not_do_so_one_at_a_time(autojump_clock):
    async def slowly():
        await trio.sleep(1)

    fake = FakeAnthropic()
    fake.fail("ask", slowly, times=20)
    fake.ask = lambda request: fake.file("none")
    await ask(
        analyst(fake).catch(ProviderError, lambda input, error: "").map(limit=None), questions(20)
    )
    assert trio.current_time() == 4


async def test_a_question_that_times_out_does_not_stop_the_upload(autojump_clock):
    fake = FakeOpenAI()
    fake.fail("upload", functools.partial(trio.sleep, 30))
    await ask(analyst(fake).timeout(20).retry(2), "q")
    assert len(fake.calls("upload")) == 1


async def test_a_path_is_uploaded_with_progress_and_used_once_it_is_processed(tmp_path):
    path = tmp_path / 'a "talk"\r\n.mp4'
    path.write_bytes(VIDEO + bytes(3 * 2**20))
    async with FakeGemini().serving() as fake, open_sources(path) as shared:
        events = await read(analyst(fake).session("q", middleware=[shared]))
    assert events[-1].output == "You asked: q"
    [upload] = fake.files.values()
    assert (upload.data, upload.kind) == (path.read_bytes(), "video/mp4")
    size = len(upload.data)
    assert only(Progress, events)[-1].value == {"upload": path.name, "sent": size, "total": size}


async def test_a_clip_stays_a_clip(autojump_clock):
    fake = FakeGemini()
    await ask(analyst(fake), "q", File.from_bytes(VIDEO).clip(start=1, end=2), cache=False)
    assert fake.direct[0]["contents"][0]["parts"][0].keys() == {"fileData", "videoMetadata"}


async def test_an_upload_that_cannot_be_processed_is_an_error_and_is_deleted(autojump_clock):
    fake = FakeGemini()
    fake.processed = "FAILED"
    with pytest.raises(ProviderError, match="could not process") as caught:
        await ask(analyst(fake), "q", File.from_bytes(VIDEO))
    assert caught.value.usage.requests == 0 and fake.files and not fake.leftovers()


async def test_a_name_stays_a_name(vendor, autojump_clock):
    fake = vendor()
    await ask(analyst(fake), "q", File.from_bytes(PDF, name='"; x=\r\n\r\n--é.exe'))
    [upload] = fake.files.values()
    assert upload.data == PDF and upload.name.endswith(".pdf")


@pytest.mark.parametrize(
    "saved", [b"a,b\n1,2\n", b"\xef\xbb\xbfa,b\r\n1,2\r\n", "a,b\n1,2\n".encode("utf-16")]
)
async def test_text_is_uploaded_clean_however_it_was_saved(saved, tmp_path, autojump_clock):
    (tmp_path / "DATA.CSV").write_bytes(saved)
    fake = FakeOpenAI()
    await ask(analyst(fake), "q", str(tmp_path / "DATA.CSV"))
    [upload] = fake.files.values()
    assert upload.data == b"a,b\n1,2\n" and upload.name.endswith(".txt")


async def test_it_is_sent_inline_where_that_is_all_there_is(tmp_path, autojump_clock):
    (tmp_path / "a.pdf").write_bytes(PDF)
    scripted = agent("a", "Fine.")
    await ask(scripted, "q", tmp_path / "a.pdf")
    assert scripted.model.requests[0].continuation.messages[0].parts[0].data == PDF

    named, unknown = FakeOpenAIChat(), FakeOpenAIChat()
    unknown.fail("upload", 404)
    for fake, model in (named, named.model(provider="vllm")), (unknown, unknown.model()):
        await ask(Agent("a", model=model).map(), questions(3), tmp_path / "a.pdf")
        assert all("file_data" in json.dumps(body) for body in fake.direct)
    assert (len(named.calls("upload")), len(unknown.calls("upload"))) == (0, 1)


async def test_two_blocks_share_one_cache_in_the_order_of_the_list(autojump_clock):
    fake = FakeGemini()
    link = File.from_url("https://example.invalid/b.pdf")
    async with open_sources(REPORT) as first, open_sources(link) as second:
        await analyst(fake, middleware=[second]).run("q", middleware=[first])
    [cache] = fake.caches.values()
    uris = [part["fileData"]["fileUri"] for part in cache.data["contents"][0]["parts"]]
    assert "/files/" in uris[0] and uris[1:] == [link.url] and not fake.leftovers()


async def test_the_key_does_not_go_to_an_address_that_a_reply_names():
    async with FakeGemini().serving() as fake, FakeGemini().serving() as elsewhere:
        fake.upload_host = elsewhere.url
        await ask(analyst(fake), "q")
    assert len(fake.files) == 1 and not elsewhere.seen


async def test_an_id_that_is_a_path_is_not_followed(autojump_clock):
    fake = FakeOpenAI()
    fake.new_id = lambda prefix: "../models/mine"
    with pytest.raises(ProviderError, match="not an id"):
        await ask(analyst(fake), "q")
    assert not [request for _, request in fake.seen if request.method == "DELETE"]


@pytest.mark.parametrize("route", ["upload", "create_cache"])
async def test_what_was_made_is_found_when_the_reply_is_lost(vendor, route, autojump_clock):
    if route == "create_cache" and vendor is not FakeGemini:
        return
    fake = vendor()
    fake.fail(route, LOSE_REPLY)
    assert (await ask(analyst(fake), "q")).output == "You asked: q"
    assert len(fake.calls(route)) == 1 and not fake.leftovers()


async def test_a_search_reads_past_the_first_page_and_spares_other_files(vendor, autojump_clock):
    fake = vendor()
    upload = fake.upload

    def upload_among_others(*arguments):
        reply = upload(*arguments)
        for n in range(5):
            fake.add_file(f"theirs{n}", "report.pdf", PDF)
        return reply

    fake.upload = upload_among_others
    fake.fail("upload", LOSE_REPLY)
    await ask(analyst(fake), "q")
    assert fake.leftovers() == [f"theirs{n}" for n in range(5)]


async def test_an_upload_that_never_arrived_is_tried_again_by_the_agent(vendor, autojump_clock):
    fake = vendor()
    fake.fail("upload", LOSE_REQUEST)
    result = await ask(analyst(fake, retries=1).map(limit=None), questions(5))
    assert (len(fake.files), result.usage.requests) == (1, 5)


@pytest.mark.parametrize("how", [403, 500, trio.sleep_forever])
async def test_what_cannot_be_deleted_is_logged_with_its_id(how, autojump_clock, caplog):
    fake = FakeOpenAI()
    fake.fail("delete_file", how, times=10)
    await ask(analyst(fake), "q", REPORT, File.from_bytes(b"notes"))
    assert trio.current_time() <= 10
    for id in fake.files:
        [record] = [record for record in caplog.records if id in record.getMessage()]
        assert record.levelno == logging.WARNING


async def test_what_the_provider_cannot_take_is_refused_before_any_upload(tmp_path, monkeypatch):
    (tmp_path / "talk.mp4").write_bytes(VIDEO)
    fake = FakeAnthropic()
    with pytest.raises(CompositionError, match="cannot take a file of type video/mp4"):
        await ask(analyst(fake), "q", REPORT, tmp_path / "talk.mp4")
    monkeypatch.setattr("trio_agents.models._anthropic.services.AnthropicAccount.UPLOAD_BYTES", 100)
    with pytest.raises(CompositionError, match="takes at most 100"):
        await ask(analyst(fake), "q")
    monkeypatch.setattr(sources, "MAX_INLINE", 100)
    with pytest.raises(CompositionError, match="at most 100 can be sent inline"):
        await ask(agent("a", "Fine."), "q", tmp_path / "talk.mp4")
    assert not fake.seen


async def test_misuse_is_named(tmp_path):
    asker = analyst(FakeOpenAI())
    for given, message in [
        ([REPORT], r"use \*files"),
        ("https://example.invalid/a.pdf", "File.from_url"),
        (tmp_path, "is not a file"),
    ]:
        with pytest.raises(CompositionError, match=message):
            await ask(asker, "q", given)
    with pytest.raises(FileNotFoundError):
        await ask(asker, "q", tmp_path / "none.pdf")
    for ttl in 0, math.inf, "1h":
        with pytest.raises(CompositionError, match="ttl="):
            await ask(asker, "q", ttl=ttl)

    (tmp_path / "a.pdf").write_bytes(PDF)
    async with open_sources(tmp_path / "a.pdf") as shared:
        (tmp_path / "a.pdf").write_bytes(PDF * 2)
        with pytest.raises(CompositionError, match="has changed"):
            await asker.run("q", middleware=[shared])
    with pytest.raises(CompositionError, match="block has ended"):
        await asker.run("q", middleware=[shared])


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("first", [REPORT, File.from_bytes(b"Text.")])
async def test_chat_s_breakpoint_comes_before_the_question(first, cache, autojump_clock):
    fake = FakeOpenAIChat()
    await ask(analyst(fake, settings=Settings(cache=cache)), "q", first, File.from_bytes(b"notes"))
    parts = fake.direct[0]["messages"][1]["content"]
    assert ["prompt_cache_breakpoint" in part for part in parts] == [False, True, False]


async def test_anthropic_can_cite_a_source(autojump_clock):
    fake = FakeAnthropic()
    await ask(Agent("a", model=fake.model(cite_files=True)), "q")
    assert fake.direct[0]["messages"][0]["content"][0]["citations"] == {"enabled": True}
