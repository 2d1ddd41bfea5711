import contextlib
import json
from typing import Any

import attrs
import pytest
import trio

from tests.store.helpers import parrot, texts
from tests.support.helpers import agent, approve_all, gate, only, paused, read, results, said, sign
from trio_agents import (
    Agent,
    CompositionError,
    Context,
    Continuation,
    File,
    Middleware,
    Partial,
    ProviderError,
    Reasoning,
    Reply,
    RequestStarted,
    Token,
    ToolCall,
    fallback,
    forum,
    stage,
    team,
)
from trio_agents.messages import AssistantMessage, Text, Thinking, UserMessage
from trio_agents.middleware import Blocked, Guard
from trio_agents.models import ReasoningDelta, TextDelta
from trio_agents.store import Store


def block(text):
    if "hunter2" in text:
        raise Blocked("No passwords.")


def mask(text):
    return text.replace("hunter2", "***")


class Letters:
    """Streams one character at a time, and has its text in parts that split a word."""

    provider = name = "letters"

    def __init__(self, text, thought=""):
        self.text, self.thought = text, thought

    async def respond(self, request, emit):
        for kind, whole in (ReasoningDelta, self.thought), (TextDelta, self.text):
            for letter in whole:
                await emit(kind(letter))
        parts = [
            Text(piece, native={"raw": piece}) for piece in self.text.partition("ter") if piece
        ]
        return Reply(
            AssistantMessage([Thinking(self.thought, native={"raw": self.thought}), *parts])
        )


async def test_a_blocked_input_never_enters_the_conversation():
    desk = parrot().replace(middleware=[Guard(input=block)])
    chat = Store(":memory:").bind(desk.retry(2), "chat")
    await chat.run("one")
    for input in "It is hunter2", ["See this", File.from_bytes(b"hunter2", name="a.txt")]:
        with pytest.raises(Blocked) as raised:
            await chat.run(input)
        assert raised.value.reason == "No passwords."
    assert texts((await chat.run("two")).continuation) == ["one", "one", "two", "two"]


async def test_an_input_can_be_replaced_and_is_checked_once():
    seen = []
    guard = Guard(input=lambda text: seen.append(text) or mask(text))
    desk = agent("a", ToolCall("sign"), "ok", tools=[sign], middleware=[guard])
    file = File.from_bytes(b"hunter2", name="a.txt")
    result = await desk.run(approve_all(await paused(desk.run(["It is hunter2", file]))))
    assert [part.text for part in result.continuation.messages[0].parts] == ["It is ***", "***"]
    assert len(seen) == 2


async def test_a_blocked_message_that_was_sent_fails_once_and_is_gone():
    desk = parrot().replace(middleware=[Guard(input=block)])
    async with desk.retry(2).session("one") as session:
        session.send("hunter2")
        session.send("two")
        result = await session.result()
    assert texts(result.continuation) == ["one", "two", "two"]


async def test_a_message_that_no_guard_has_seen_waits_outside_the_conversation():
    desk = parrot().replace(middleware=[Guard(input=block)])
    async with desk.session("one") as session:
        async for event in session:
            if isinstance(event, RequestStarted):
                session.send("hunter2")
                session.send("two")
                break
    left = Continuation.from_jsonable(json.loads(json.dumps(session.continuation.to_jsonable())))
    assert texts(left) == ["one"]
    after = (await desk.run("three", continuation=left)).continuation
    assert (texts(after), after.unheard) == (["one", "two", "three", "three"], ())


async def test_output_is_checked_a_sentence_or_a_line_at_a_time_and_each_once():
    seen = []
    guard = Guard(output=lambda text: seen.append(text) or mask(text))
    model = Letters("Pi is 3.14. It is hunter2!\n\nBye", "Say hunter2? Yes")
    session = Agent("a", model=model, middleware=[guard]).session("go")
    events = await read(session)
    assert seen == ["Say hunter2?", "Yes", "Pi is 3.14.", "It is hunter2!", "Bye"]
    assert said(events, "a") == events[-1].output == "Pi is 3.14. It is ***!\n\nBye"
    assert "".join(event.text for event in only(Reasoning, events)) == "Say ***? Yes"
    assert "hunter2" not in json.dumps(session.continuation.to_jsonable())


async def test_a_reply_that_passes_is_left_as_it_was():
    model = Letters("A letter.", "Hm.")
    plain = await Agent("a", model=model).run("go")
    assert await Agent("a", model=model).run("go", middleware=[Guard(output=mask)]) == plain


@pytest.mark.parametrize("leaves", [False, True])
async def test_blocked_output_reaches_no_reader_and_no_store(leaves):
    desk = Agent("a", model=Letters("Fine. It is hunter2" + " and so on" * 99))
    chat = Store(":memory:").bind(desk, "chat")
    events = []
    with pytest.raises(Blocked) if not leaves else contextlib.suppress(Blocked):
        async with chat.session("go", middleware=[Guard(output=block)]) as session:
            async for event in session:
                events.append(event)
                if leaves and isinstance(event, Token):
                    break
    assert said(events, "a") == "Fine. "
    assert texts(await chat.continuation()) == ["go", "Fine. "]


async def test_a_typed_answer_is_checked_whole():
    seen = []
    guard = Guard(output=lambda text: seen.append(text) or mask(text))
    desk = Agent(
        "a",
        model=Letters('{"value": ["One. Two.", "hunter2"]}'),
        output=list[str],
        middleware=[guard],
    )
    events = await read(desk.session("go", partial=True))
    assert len(seen) == 1 and events[-1].output == ["One. Two.", "***"]
    assert [event.value for event in only(Partial, events)] == [["One. Two.", "***"]]


async def test_a_check_may_be_a_stage_of_the_run():
    judge = agent("judge", "Judged. Twice.", repeat=True)
    result = await agent("a", "One. Two.").run("go", middleware=[Guard(input=judge, output=judge)])
    assert (result.output, result.usage.requests) == ("Judged. Twice. Judged. Twice.", 4)


async def test_a_check_that_returns_a_truth_value_is_refused():
    with pytest.raises(CompositionError, match="raise Blocked"):
        await parrot().run("go", middleware=[Guard(input=lambda text: False)])


async def test_a_check_that_is_an_agent_shows_the_text_to_nobody():
    judge, saved = agent("judge", "no"), []

    async def check(text):
        if await judge(text) == "no":
            raise Blocked

    desk = Agent("a", model=Letters("It is hunter2"), middleware=[Guard(output=check)])
    events = await read(desk.session("go", on_checkpoint=saved.append))
    assert "judge" not in {event.agent for event in events}
    assert "hunter2" not in json.dumps([snapshot.to_jsonable() for snapshot in saved])
    assert events[-1].error.usage.requests == 2


async def test_instructions_get_the_input_as_it_was_passed():
    desk = agent("a", "ok", instructions=lambda question: f"Answer {question}")
    guard = Guard(input=mask)
    with guard.applied():
        with guard.applied():
            pass
        await desk("hunter2")
    assert desk.model.requests[0].instructions == "Answer ***"


async def test_a_message_that_comes_before_the_guarded_agent_begins_waits_too():
    async def slow(text):
        await trio.sleep_forever()

    flow = stage(slow) >> parrot().replace(middleware=[Guard(input=block)])
    async with flow.session("one") as session:
        session.send("hunter2")
    assert texts(session.continuation) == [] and len(session.continuation.unheard) == 1


def asker(output=str, **options):
    async def ask(ctx: Context) -> list:
        return [await ctx.ask("Who?", output=output), await ctx.ask("Sure?", output=bool)]

    return agent("a", ToolCall("ask"), "Done.", tools=[ask], **options)


@pytest.mark.parametrize(
    ("output", "answer"), [(str, "hunter2"), (dict[str, list[str]], {"a": ("b", "hunter2")})]
)
async def test_an_answer_is_checked_once_and_kept_as_it_was_passed(output, answer):
    seen = []
    desk = asker(output, middleware=[Guard(input=lambda text: seen.append(text) or mask(text))])
    first = await paused(desk.run("go"))
    second = await paused(desk.run(first.answer(first.pending[0].id, answer)))
    assert "hunter2" not in json.dumps(second.to_jsonable())
    await desk.run(approve_all(second))
    assert "***" in results(desk.model.requests[-1])[0].text
    assert seen == ["go", *["a", "b"] * (output is not str), "hunter2"]


async def test_a_key_of_an_answer_is_checked_unless_the_question_named_it():
    seen = []
    guard = Guard(input=lambda text: seen.append(text) or mask(text))
    desk = asker(dict[str, Login], middleware=[guard])
    first = await paused(desk.run("go"))
    answer = {"hunter2": {"password": "open"}}
    second = await paused(desk.run(first.answer(first.pending[0].id, answer)))
    assert "hunter2" not in json.dumps(second.to_jsonable())
    assert seen == ["go", "hunter2", "open"]


@pytest.mark.parametrize("verb", ["answer", "deny"])
async def test_a_blocked_answer_leaves_its_question_open(verb):
    chat = Store(":memory:").bind(asker(middleware=[Guard(input=block)]).retry(2), "chat")
    [question] = (await paused(chat.run("go"))).pending
    await getattr(chat, verb)(question.id, "hunter2")
    with pytest.raises(Blocked, match="No passwords"):
        await chat.run()
    assert await chat.pending() == (question,)
    await chat.answer(question.id, "Ann")
    assert (await chat.run(approver=lambda call: True)).output == "Done."


async def test_a_check_that_asks_does_not_check_its_own_answer():
    async def moderated(text):
        return await Context.current().ask(f"In place of {text}?")

    desk = parrot().replace(middleware=[Guard(input=moderated)])
    snapshot = await paused(desk.run("go"))
    assert await desk(snapshot.answer(snapshot.pending[0].id, "stop")) == "stop"


@attrs.frozen
class Login:
    password: str


async def mask_by_model(text):
    await agent("judge", "Mask it.")("Is it secret?")
    return mask(text)


@pytest.mark.parametrize("check", [mask, mask_by_model])
@pytest.mark.parametrize(
    ("input", "passed"),
    [
        ("It is hunter2", "It is ***"),
        (["It is", "hunter2"], ["It is\n***"]),
        ({"password": "hunter2"}, {"password": "***"}),
        ([Login("hunter2")], [Login("***")]),
    ],
)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda desk: desk,
        lambda desk: desk.retry(2).timeout(60) >> stage(str.strip),
        lambda desk: desk >> agent("next", "ok"),
        lambda desk: team(desk, agent("other")),
    ],
)
async def test_no_snapshot_holds_what_was_taken_out_of_the_input(wrap, input, passed, check):
    saved, asked = [], []
    kind = list[Login] if passed == [Login("***")] else Any
    options = {"input": kind, "instructions": lambda input: asked.append(input) or ""}
    desk = agent("a", ToolCall("sign"), "ok", tools=[sign], **options)
    flow = wrap(desk.replace(middleware=[Guard(input=check)]))
    snapshot = await paused(flow.run(input, on_checkpoint=saved.append))
    assert "hunter2" not in json.dumps([each.to_jsonable() for each in (*saved, snapshot)])
    assert await flow(approve_all(snapshot)) == "ok"
    assert asked == [passed, passed]


async def test_a_forums_answers_do_not_become_its_input():
    class Masked(Middleware):
        async def message(self, ctx, message, proceed):
            return await proceed(UserMessage([mask(part.text) for part in message.parts]))

    class Joined(Middleware):
        async def message(self, ctx, message, proceed):
            return await proceed(UserMessage(mask(message.text)))

    for hook in Masked(), Joined(), Guard(input=mask):
        asked = []
        options = {"instructions": lambda input, asked=asked: asked.append(input) or ""}
        chair = agent("chair", ToolCall("sign"), "ok", tools=[sign], **options)
        flow = forum(agent("member", "hunter2"), captain=chair.replace(middleware=[hook]))
        snapshot = await paused(flow.run("Who?"))
        assert snapshot.to_jsonable()["input"] == "Who?"
        assert await flow(approve_all(snapshot)) == "ok"
        assert asked == ["Who?", "Who?"]


class Moderated(Middleware):
    async def stage(self, ctx, input, proceed):
        await agent("moderator", "Fine.")(input)
        return await proceed(input)


@pytest.mark.parametrize("by", ["a handler", "a function", "a fallback", "a hook"])
async def test_code_that_had_the_input_resumes_with_the_same(by):
    gated = gate()
    guarded = {"middleware": [Guard(input=mask)]}
    desk = agent("a", ToolCall("sign"), "ok", tools=[sign], **guarded)
    broken = agent("broken", ProviderError("Down"), repeat=True, **guarded)

    async def spare(text):
        return await gated(text)

    async def front(text):
        return await desk(text)

    flow = {
        "a handler": broken.catch(ProviderError, lambda text, _: gated(text)),
        "a function": stage(front),
        "a fallback": fallback(broken, stage(spare)),
        "a hook": desk.retry(2),
    }[by]
    hooks = [Moderated()] if by == "a hook" else []
    snapshot = await paused(flow.run("hunter2", middleware=hooks))
    assert (await flow.run(approve_all(snapshot), middleware=hooks)).output == "ok"


async def test_a_sent_message_is_kept_as_it_was_passed():
    desk = agent("a", ToolCall("sign"), "ok", tools=[sign], middleware=[Guard(input=mask)])
    async with desk.session("one") as session:
        session.send("It is hunter2")
        *_, ending = [event async for event in session]
    assert "hunter2" not in json.dumps(ending.snapshot.to_jsonable())
    assert texts((await desk.run(approve_all(ending.snapshot))).continuation)[1] == "It is ***"


async def test_after_a_blocked_message_a_retry_does_not_join_two_answers():
    async def first(request):
        session.send("hunter2")
        return "First."

    desk = agent("desk", first, "Second.", middleware=[Guard(input=block)])
    async with desk.retry(2).session("go") as session:
        assert (await session.result()).output == "Second."
    assert not isinstance(desk.model.requests[-1].continuation.messages[-1], AssistantMessage)
