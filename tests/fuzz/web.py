"""What a chat page posts, in either protocol. An input is the body."""

from tests.fuzz.oracle import as_lines, as_text, check_sendable, round_trip
from trio_agents import Continuation
from trio_agents.messages import UserMessage
from trio_agents.web._chat import _PROTOCOLS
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
RESUME = [
    {"interruptId": "p", "status": "resolved", "payload": DECISION},
    {"interruptId": "q", "status": "cancelled"},
]
BODIES = [
    {"id": "t", "messages": [{"id": "m", "role": "user", "parts": [TEXT, FILE]}]},
    {"id": "t", "messages": [{"id": "m", "role": "assistant", "parts": [RESPONDED]}]},
    {"threadId": "t", "runId": "r", "messages": [{"id": "m", "role": "user", "content": CONTENT}]},
    {"threadId": "t", "messages": CALLED, "resume": RESUME},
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


TARGETS = {"post": (posted, lambda: [as_lines([body]) for body in BODIES])}
