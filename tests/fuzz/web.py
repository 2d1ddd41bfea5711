"""What a chat page posts, in either protocol. An input is the body."""

import dataclasses
import datetime
import functools

from tests.a2a.helpers import simulated
from tests.fuzz.oracle import as_lines, as_text, check_sendable, round_trip, run
from trio_agents import Agent, Continuation, RunPaused, ToolCall
from trio_agents._values.approvals import InvalidDecision
from trio_agents.messages import UserMessage
from trio_agents.testing import ScriptedModel
from trio_agents.web import Chat, page_tool
from trio_agents.web._chat import _PROTOCOLS
from trio_agents.web._page_tool import checked_answer
from trio_agents.web._posts import NewMessage, Refused, read_body

PNG = "iVBORw0KGgo="
TEXT = {"type": "text", "text": "Hi"}
FILE = {"type": "file", "url": f"data:image/png;base64,{PNG}", "filename": "a.png"}
DECISION = {"approved": False, "reason": "No."}
RESPONDED = {"toolCallId": "c", "state": "approval-responded", "approval": {"id": "p"} | DECISION}
CONTENT = [
    TEXT,
    {"type": "image", "source": {"type": "data", "value": PNG}},
    {"type": "image", "source": {"type": "url", "value": FILE["url"]}},
    {"type": "binary", "data": "aGk=", "filename": "a.txt"},
]
CALLED = [{"role": "assistant", "toolCalls": [{"id": "c"}]}, {"role": "tool", "toolCallId": "c"}]
ANSWERED = {"type": "tool-f", "toolCallId": "c", "state": "output-available", "output": {"n": 1}}
RESULT = {"id": "m", "role": "tool", "toolCallId": "c", "content": '{"n": 1}'}
RESUME = [
    {"interruptId": "p", "status": "resolved", "payload": DECISION},
    {"interruptId": "q", "status": "cancelled"},
]
BODIES = [
    {"id": "t", "messages": [{"id": "m", "role": "user", "parts": [TEXT, FILE]}]},
    {"id": "t", "messages": [{"id": "m", "role": "assistant", "parts": [RESPONDED]}]},
    {"threadId": "t", "runId": "r", "messages": [{"id": "m", "role": "user", "content": CONTENT}]},
    {"threadId": "t", "messages": CALLED, "resume": RESUME},
    {"id": "t", "messages": [{"id": "m", "role": "assistant", "parts": [ANSWERED]}]},
    {"threadId": "t", "messages": [CALLED[0], RESULT]},
]


def posted(data):
    """It is refused with a 4xx, or else it can be answered, stored and sent to any model."""
    for protocol in _PROTOCOLS.values():
        try:
            post = protocol.read(read_body(data))
        except Refused as refused:
            assert 400 <= refused.status < 500 and 0 < len(str(refused)) < 2000
            continue
        as_text(list(protocol(post).begin([])))
        if isinstance(post.action, NewMessage):
            check_sendable(round_trip(Continuation([UserMessage(post.action.input)])))
        else:
            assert all(type(verdict.approved) is bool for verdict in post.action)


@dataclasses.dataclass
class Place:
    height: float
    seen: datetime.date | None = None
    tags: tuple[str, ...] = ()


@page_tool
async def locate() -> Place | list[int] | None:
    """Say where the user is."""


def guide(reply):
    return Agent("guide", model=ScriptedModel(reply, repeat=True), tools=[locate])


@functools.cache
def waiting_for_the_page():
    try:
        run(guide(ToolCall("locate")).run, "Where am I?")
    except RunPaused as pause:
        return pause.snapshot


def answered(data):
    """Here an input is a page tool's result. It is refused, or else the run goes on with it."""
    paused = waiting_for_the_page()
    [question] = paused.pending
    try:
        answer = checked_answer(question, data.decode(errors="replace"), is_text=True)
        result = run(guide("Here.").run, round_trip(paused.answer(question.id, answer)))
    except Refused as refused:
        assert refused.status == 400 and 0 < len(str(refused)) < 2000
    except InvalidDecision as error:  # it fits the schema, but not the type
        assert error.call == question
    else:
        check_sendable(round_trip(result.continuation))


def paged(data):
    """Here an input is the ``before`` of a page. Whatever it says, the page is the user's own."""

    async def ask(before):
        chat = Chat(guide("Here."), simulated())
        for user in "ada", "bob":
            await chat.thread(user, "t").run(f"I am {user}.")
        threads = await chat.threads("ada", before=before)
        return threads, await chat.history("ada", "t", before=before)

    assert "I am bob" not in as_text(run(ask, data.decode(errors="surrogateescape")))


CURSORS = [b"t", b"at-9999999999999999-t", b"turn-1-" + b"0" * 40]
RESULTS = [{"height": 1.5, "seen": "2020-01-01", "tags": ["a"]}, [1, 2], None]
TARGETS = {
    "cursor": (paged, lambda: CURSORS),
    "post": (posted, lambda: [as_lines([body]) for body in BODIES]),
    "page-result": (answered, lambda: [as_lines([result]) for result in RESULTS]),
}
