"""Rows that a store reads back: a run's log and letters, a transcript's cuts, a chat's minutes."""

import contextlib
import json

from tests.fuzz.oracle import as_lines, as_text, check_sendable, round_trip, run
from trio_agents import (
    Agent,
    Continuation,
    ContinuationError,
    Failed,
    File,
    ProviderError,
    ToolCall,
)
from trio_agents._stages.stage import node_of
from trio_agents.messages import AssistantMessage, Thinking, ToolMessage, ToolResult, UserMessage
from trio_agents.store._contents import Letter
from trio_agents.store._log import read_events, write_events
from trio_agents.store._migration import _description
from trio_agents.store._minutes import Exchange
from trio_agents.store._tables import read_value, write_value
from trio_agents.store._transcript import find_cut, read_page
from trio_agents.testing import ScriptedModel
from trio_agents.web._chat import _PROTOCOLS
from trio_agents.web._history import messages_in

CALL = ToolCall("add", {"n": 1}, "c")
LATEST = (UserMessage("And now?"), AssistantMessage("It is 2."))
EARLIER = (UserMessage("Hi"), AssistantMessage([CALL]), ToolMessage([ToolResult("c", "add", "2")]))
STEPS = [
    ["reply", "r", "seed"],
    ["span_opened", "s", "text", "a", "a"],
    ["span_grew", "s", "Hi"],
    ["span_closed", "s", False],
    ["source", "u", "https://example.com", "A page"],
    ["call_opened", "c", "add", "a", "a"],
    ["call_ready", "c", {"n": 1}],
    ["call_asked", "c", "p", False],
    ["paused", None],
    ["call_decided", "c", "p", {"approved": True}],
    ["call_succeeded", "c", 2],
    ["completed", "It is 2."],
]


async def add(n: int) -> tuple[int, ...]:
    return (n + 1,)


def adder(*replies):
    return Agent("a", model=ScriptedModel(*replies), tools=[add])


KNOWN = node_of(adder()).classes


def logged(data):
    """It is damaged, or else events that a page can be sent."""
    try:
        events = read_events(data, KNOWN)
    except ContinuationError:
        return
    for event in events:
        assert all(isinstance(name, str) for name in (event.agent, *event.path))
        as_text(event.to_jsonable())


def logs():
    async def log(last):
        events = []
        async with adder([Thinking("Hm"), CALL], last).session("Hi") as session:
            async for event in session:
                events.append(event)
                if isinstance(event, Failed):
                    break
        return write_events(events, KNOWN)

    return [run(log, last) for last in ("It is 2.", ProviderError("Busy.", status=503))]


def transcribed(data):
    """It is damaged, or else the transcript has messages, whole or by the page."""

    async def fetch(names):
        return dict.fromkeys(names, data)

    for before, limit in (None, None), (None, 1), (2, 1):
        try:
            page = run(read_page, LATEST, 1, fetch, before, limit)
        except ContinuationError:
            return
        assert len(page) <= (limit or len(page))


def shown(data):
    """It is damaged, or else a history in each protocol."""
    try:
        steps = json.loads(data)
    except (ValueError, RecursionError):
        return
    for protocol in _PROTOCOLS.values():
        with contextlib.suppress(ContinuationError):
            question, *_ = messages_in([Exchange("m", ["Hi"], steps)], protocol)
            assert question["id"] == "m"


def minutes():
    """The last has a step for a span that was never opened."""
    return [as_lines([steps]) for steps in (STEPS, STEPS[:9], STEPS[2:])]


def delivered(data):
    """It is damaged, or else a message that can be stored again, and sent to any model."""
    try:
        letter = read_value(data, Letter)
    except ContinuationError:
        return
    assert type(letter.interrupt) is bool
    check_sendable(round_trip(Continuation([letter.message])))


def letters():
    with_file = UserMessage(["See", File.from_bytes(b"%PDF-1.4 a report", name="report.pdf")])
    return [write_value(Letter(UserMessage("Hi"))), write_value(Letter(with_file, True))]


def described(data):
    """Any key of an earlier release's store gets its columns. Only a chat's has an owner."""
    columns = _description(data.decode(errors="surrogateescape"), {})
    assert (columns["owner"] is None) == (columns["owner_id"] is None)


TARGETS = {
    "old-key": (described, lambda: [b"report-7", rb'["chat", "ada \ud83d", "t"]']),
    "letter": (delivered, letters),
    "minutes": (shown, minutes),
    "log": (logged, logs),
    "cut": (transcribed, lambda: [find_cut([EARLIER + LATEST], LATEST)[0]]),
}
