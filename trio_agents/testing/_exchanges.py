"""Requests and their answers as the JSON data of a recording. No I/O.

A request is written only to be compared, so it leaves out whatever differs between two runs that
ask the same thing: a server's address, the ids of calls. Files and hidden state become digests. An
answer is written to be read back, whole.

Each request holds its whole conversation. To keep a file short, and its diffs small, exchanges are
sorted so that the turns of a conversation follow each other, and each request then spells out only
what differs from the one before it. In memory, a message is JSON text that all the requests of its
conversation share, so that a turn costs little more than its new messages do.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import operator
from collections.abc import Sequence
from typing import Any, get_args

import attrs

from trio_agents._agent.live_calls import Step
from trio_agents._convert import jsontext
from trio_agents._convert.annotations import TAG
from trio_agents._convert.jsonable import jsonable
from trio_agents._convert.strict import STRICT, structure
from trio_agents._format import events, values
from trio_agents._values.approvals import Decision
from trio_agents._values.messages import Message, ToolCall, ToolResult
from trio_agents._values.requests import EventDelta, SessionDelta, origin
from trio_agents._values.usage import Usage
from trio_agents.models import CallDelta, Model, ReasoningDelta, Reply, Request, TextDelta
from trio_agents.testing._hiding import hidden, hidden_in_stream

JSON = dict[str, Any]

VERSION = 1
_IN_ERRORS = values.declared_classes([Reply])  # a bad call that a provider caught has one
_MAX_DEPTH = 2 * jsontext.MAX_DEPTH  # room for any arguments, and for what we put around them
_CONVERSATIONS_KEPT = 256  # each holds on to its files


@attrs.define
class Exchange:
    agent: str
    path: str
    head: JSON
    """The request without its messages."""
    messages: tuple[str, ...]
    pieces: list[Any] = attrs.Factory(list)
    ending: JSON = attrs.Factory(dict)
    """It has a ``reply`` or an ``error``, or else the request was cancelled."""

    @property
    def parts(self) -> tuple[str, ...]:
        """The request as JSON texts: its head, and each message."""
        return json.dumps(self.head), *self.messages


def canonical(data: object) -> str:
    """One spelling for JSON that means the same. A formatter may sort keys, or write 1.0 as 1."""
    return json.dumps(jsonable(data, prepare=_whole), sort_keys=True)


@attrs.define
class _Transcribed:
    messages: Sequence[Message] = ()
    texts: tuple[str, ...] = ()
    numbers: dict[str, str] = attrs.Factory(dict)
    """What stands for the id of each call."""

    def data(self, value: object) -> Any:
        return jsonable(value, prepare=self._comparable, otherwise=_kind)

    def _comparable(self, value: Any) -> object:
        if isinstance(value, bytes):
            return _digest(value)
        if not attrs.has(type(value)):
            return value
        fields = _fields(value)
        fields.pop("origin", None)
        for name in fields.keys() & {"native", "extra"}:  # `extra` may hold a secret
            fields[name] = _digest(canonical(jsonable(fields[name], otherwise=_kind)).encode())
        if isinstance(value, ToolCall | ToolResult):
            name = "id" if isinstance(value, ToolCall) else "call_id"
            number = f"call {len(self.numbers) + 1}"
            fields[name] = self.numbers.setdefault(getattr(value, name), number)
        return fields


class Transcriber:
    """Makes exchanges of requests. It remembers the latest conversations, by first message."""

    def __init__(self) -> None:
        self._latest: dict[int, _Transcribed] = {}

    def exchange(self, agent: str, path: str, request: Request) -> Exchange:
        model, messages = request.model, request.continuation.messages
        key = id(messages[0]) if messages else 0
        known = self._latest.pop(key, _Transcribed())
        if sum(map(operator.is_, known.messages, messages)) < len(known.messages):
            known = _Transcribed()
        known.texts += tuple(json.dumps(known.data(new)) for new in messages[len(known.texts) :])
        known.messages = messages
        self._latest[key] = known
        if len(self._latest) > _CONVERSATIONS_KEPT:
            del self._latest[next(iter(self._latest))]
        head = {
            "model": f"{model.provider.partition('@')[0]}:{model.name}",
            "instructions": request.instructions,
            "tools": request.tools,
            "output": request.output,
            "settings": request.settings,
            "in_session": request.continuation.native is not None,
        }
        return Exchange(agent, path, known.data(head), known.texts)


def outcome_data(outcome: object) -> Any:
    """What a CLI got back for a call or a question. Like a request, it is only to be compared."""
    return _Transcribed().data(outcome)


def step_data(step: Step, call: ToolCall, outcome: object) -> JSON:
    """The piece for the start or the end of a CLI's call of a tool of ours, or of its question."""
    return {"step": step, "call": _data(call), "outcome": outcome_data(outcome)}


def piece_data(piece: object) -> object:
    if isinstance(piece, TextDelta):
        return piece.text
    if isinstance(piece, EventDelta):
        fields = jsonable(piece.fields, otherwise=repr)
        return {"event": piece.kind.__name__, "fields": fields, **_data(piece.named)}
    return _data(piece)


def read_piece(data: Any) -> Any:
    if isinstance(data, str):
        return TextDelta(data)
    if "event" in data:
        kinds = {kind.__name__: kind for kind in events.Event.__args__}
        named = {key: structure(STRICT, data[key], Decision) for key in data.keys() & {"decision"}}
        return EventDelta(kinds[data["event"]], tuple(data["fields"]), named)
    if data.get("step") in get_args(Step):
        return data["step"], structure(STRICT, data["call"], ToolCall), data["outcome"]
    return structure(STRICT, data, ReasoningDelta | CallDelta | SessionDelta | Usage)


def ending_data(ending: Reply | Exception, model: Model) -> JSON:
    if isinstance(ending, Exception):
        return {"error": values.store(ending, _IN_ERRORS)}
    reply = _data(ending)
    # An origin may have a server's port in it, which is another in each run.
    if ending.message.origin == origin(model):
        reply["message"]["origin"] = ""
    return {"reply": reply}


def read_ending(data: JSON) -> Reply | Exception | None:
    if "error" in data:
        error = values.restore(data["error"], _IN_ERRORS)
        if not isinstance(error, Exception):
            raise TypeError("an error is no exception")
        return error
    if "reply" in data:
        reply: Reply = structure(STRICT, data["reply"], Reply)
        return reply
    if data != {"cancelled": True}:
        raise ValueError("an exchange has no reply")
    return None


def as_from(model: Model, reply: Reply) -> Reply:
    """A recorded reply, with the origin that `ending_data` left empty."""
    if reply.message.origin != "":
        return reply
    return attrs.evolve(reply, message=attrs.evolve(reply.message, origin=origin(model)))


def write(exchanges: Sequence[Exchange], secrets: Sequence[str]) -> bytes:
    entries = []
    before = Exchange("", "", {}, ())
    for exchange in sorted(exchanges, key=operator.attrgetter("agent", "messages", "path")):
        changes = {
            name: value
            for name, value in exchange.head.items()
            if name not in before.head or json.dumps(before.head[name]) != json.dumps(value)
        }
        kept = sum(itertools.takewhile(bool, map(operator.eq, before.messages, exchange.messages)))
        changes["same_messages"] = kept
        changes["messages"] = [json.loads(text) for text in exchange.messages[kept:]]
        entry = {"agent": exchange.agent, "path": exchange.path, "request": changes}
        pieces = hidden_in_stream(exchange.pieces, secrets)
        entries.append(hidden({**entry, "pieces": pieces, **exchange.ending}, secrets))
        before = exchange
    text = json.dumps({"version": VERSION, "exchanges": entries}, indent=2, ensure_ascii=False)
    return f"{text}\n".encode(errors="backslashreplace")  # half a surrogate pair, as JSON has it


def read(content: bytes) -> list[Exchange]:
    """Damaged content can raise any `Exception`."""
    data = json.loads(content)
    jsontext.check_depth(data, _MAX_DEPTH)
    if isinstance(data["version"], float):  # a program has respelt every whole number
        data = jsonable(data, prepare=_whole)
    if data["version"] != VERSION:
        raise ValueError(f"it has version {data['version']!r}, and this release reads {VERSION}")
    exchanges = []
    before = Exchange("", "", {}, ())
    for entry in data["exchanges"]:
        head = before.head | entry.pop("request")
        messages = before.messages[: _whole(head.pop("same_messages"))]
        messages += tuple(map(json.dumps, head.pop("messages")))
        exchange = Exchange(entry.pop("agent"), entry.pop("path"), head, messages)
        exchange.pieces = entry.pop("pieces")
        exchange.ending = entry
        # Now, so that damage shows before the run starts.
        read_ending(exchange.ending)
        begun = set()
        for piece in map(read_piece, exchange.pieces):
            match piece:
                case ("called" | "asked", call, _):
                    begun.add(call.id)
                case (_, call, _):
                    begun.remove(call.id)
        exchanges.append(exchange)
        before = exchange
    return exchanges


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _data(value: object) -> Any:
    return jsonable(value, prepare=lambda each: _fields(each) if attrs.has(type(each)) else each)


def _fields(value: Any) -> JSON:
    """Those that are not at their defaults, so that a class can gain one and old files stand."""
    fields = {TAG: type(value).__name__}
    for field in attrs.fields(type(value)):
        default = field.default.factory() if hasattr(field.default, "factory") else field.default
        if field.init and getattr(value, field.name) != default:
            fields[field.name] = getattr(value, field.name)
    return fields


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()[:16]}"


def _kind(value: object) -> str:
    return f"<{type(value).__name__}>"
