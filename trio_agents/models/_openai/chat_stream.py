"""Chat Completions: reading a reply. No I/O."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trio_agents._convert import jsontext
from trio_agents._values.messages import Citation, Opaque, Text, Thinking
from trio_agents._values.requests import Stop
from trio_agents.models._openai.base import OpenAIDecoder, cited
from trio_agents.models._shared.decoder import Block, Part, PartialCall, Pieces
from trio_agents.models._shared.failures import from_body, gave_up
from trio_agents.models._shared.shapes import JSON, string, without

_STOPS: dict[str, Stop] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "refusal",
    "refusal": "refusal",
    "sensitive": "refusal",
}
_FAILURES = {"error", "abort", "insufficient_system_resource", "network_error"}
_FAILURES |= {"malformed_function_call", "unexpected_tool_call", "model_context_window_exceeded"}
# Gemini's thought signature, Groq's own tool calls, and the pictures that OpenRouter's models make.
_KEPT = ("extra_content", "executed_tools", "images")


def detail_key(detail: JSON) -> str:
    """The field of an entry of ``reasoning_details`` that holds its text."""
    return "summary" if detail.get("type") == "reasoning.summary" else "text"


class ChatDecoder(OpenAIDecoder):
    """The proof of completion is a ``finish_reason`` or ``[DONE]``; some servers send only one."""

    def _prepare(self) -> None:
        self._text = Pieces()
        self._refused = False
        self._reasoning: dict[str, Pieces] = {}  # by the field that it came in
        self._shown: str | None = None  # the one field that is emitted, as they repeat each other
        self._signed: JSON = {}  # the signature of the reasoning that came in "content"
        self._details: list[Block] = []
        self._opaque: list[Opaque] = []
        self._annotations: list[JSON] = []
        self._calls: list[PartialCall] = []
        # By index: the server's id, the call, and the last piece of its arguments.
        self._open: dict[object, tuple[object, PartialCall, str]] = {}
        self._by_id: dict[tuple[object, object], PartialCall] = {}

    def _read(self, event: JSON) -> bool:
        if self._id is None and ("id" in event or "model" in event):
            self._identify(event.get("model"), event.get("id"))
        groq = event.get("x_groq")
        if usage := event.get("usage") or (groq and groq.get("usage")):
            # First, since it can come with an error.
            self._read_usage(usage, "prompt_tokens", "completion_tokens")
            self._bill(service_tier=event.get("service_tier"))
        if event.get("error") or event.get("object") == "error":
            raise from_body(event)
        if groq and (reason := groq.get("error")):
            raise gave_up(reason)
        progressed = False
        for choice in event.get("choices") or ():
            if choice.get("index"):
                continue  # only the first of several answers
            if delta := choice.get("delta"):
                if len(delta) == 1 and type(text := delta.get("content")) is str:
                    self._say(self._text, text)
                    progressed = bool(text)
                else:
                    self._read_delta(delta)
                    progressed = any(value for key, value in delta.items() if key != "role")
            if reason := choice.get("finish_reason"):
                self._finish(reason, choice)
        return progressed

    def _read_whole(self, body: Any) -> bool:
        match body:
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                # Each call is whole, whatever index it has or lacks.
                calls = enumerate(message.get("tool_calls") or ())
                delta = message | {"tool_calls": [call | {"index": at} for at, call in calls]}
                self._read(body | {"choices": [choice | {"index": 0, "delta": delta}]})
                return True
        return False

    def _finish(self, reason: str, choice: JSON) -> None:
        if choice.get("error"):
            raise from_body(choice)
        # OpenRouter passes on its upstream's word, and Gemini's may have a prefix.
        for word in (string(choice.get("native_finish_reason")), reason):
            if word.rpartition(" ")[2].lower() in _FAILURES:
                raise gave_up(word)
        if self.stop in (None, "end"):
            self.stop = _STOPS.get(reason, "end")

    def _done(self) -> None:
        if self.stop is None and (self._text or self._calls):
            self.stop = "end"
        super()._done()

    def _read_delta(self, delta: JSON) -> None:
        for detail in delta.get("reasoning_details") or ():
            self._read_detail(detail)
        for field in ("reasoning_content", "reasoning"):
            if text := delta.get(field):
                self._reason(field, text)
        if isinstance(content := delta.get("content"), list):
            for block in content:
                self._read_block(block)
        elif content:
            self._say(self._text, content)
        if refusal := delta.get("refusal"):
            self._refused = True
            self._text.add(refusal)
        for piece in delta.get("tool_calls") or ():
            self._read_call(piece)
        if annotations := delta.get("annotations"):
            self._annotations += annotations
        for field in _KEPT:
            if value := delta.get(field):
                self._opaque.append(Opaque({field: value}))

    def _read_block(self, block: JSON) -> None:
        match block:
            case {"type": "text", "text": text}:
                self._say(self._text, text)
            case {"type": "thinking", "thinking": list(items)}:
                self._reason("content", "".join(item.get("text", "") for item in items))
                if signature := string(block.get("signature")):
                    self._signed = {"signature": signature}
                    self._reasoning.setdefault("content", Pieces())
            case _:
                self._opaque.append(Opaque({"block": block}))

    def _reason(self, field: str, text: str) -> None:
        if text:
            if field not in self._reasoning:
                self._reasoning[field] = Pieces()
            self._show(field, self._reasoning[field].add(text))

    def _show(self, field: str, text: str) -> None:
        if text and self._shown in (None, field):
            self._shown = field
            self._show_thought(text)

    def _read_detail(self, piece: JSON) -> None:
        key = detail_key(piece)
        fields = without(piece, key)
        if self._details and _continues(self._details[-1].fields, piece):
            self._details[-1].fields |= {name: value for name, value in fields.items() if value}
        else:
            self._details.append(Block(fields))
        self._show("details", self._details[-1].text.add(string(piece.get(key))))

    def _read_call(self, piece: JSON) -> None:
        function = piece.get("function") or {}
        index, id = piece.get("index"), piece.get("id")
        name, fragment = function.get("name"), function.get("arguments")
        call = self._continued(index, id, name, fragment)
        if call is None:
            self._calls.append(call := self._start_call(id, name))
            self._by_id[index, id] = call
        elif name and not call.name:
            call.name = self._tool_name(name)
        last_id, _, last_piece = self._open.get(index, (None, None, ""))
        piece_text = fragment if isinstance(fragment, str) else "}" if fragment else ""
        self._open[index] = self._open[None] = id or last_id, call, piece_text.strip() or last_piece
        others = without(piece, "index", "id", "type", "function")
        call.native |= {key: value for key, value in others.items() if value}
        self._add_arguments(call, fragment)

    def _continued(
        self, index: object, id: object, name: object, fragment: object
    ) -> PartialCall | None:
        """The call that a piece belongs to. Servers leave out, repeat or reuse ids and indexes."""
        if index not in self._open:
            return None
        open_id, call, last_piece = self._open[index]
        if id and id != open_id:
            return self._by_id.get((index, id), None if name else call)
        if not name or not call.name:
            return call
        if self._tool_name(name) != call.name:
            return None
        starts = isinstance(fragment, dict) or string(fragment).lstrip().startswith("{")
        again = (starts or (not id and not fragment)) and last_piece.endswith("}")
        return None if again and _is_json(str(call.arguments)) else call

    def _parts(self) -> Iterator[Part]:
        if self._refused:
            self.stop = "refusal"
        detailed = any(detail.text for detail in self._details)
        if "reasoning_content" in self._reasoning or detailed:
            self._reasoning.pop("reasoning", None)  # the same text again
        for field, pieces in self._reasoning.items():
            signed = self._signed if field == "content" else {}
            yield Thinking(str(pieces), native={"field": field} | signed)
        for detail in self._details:
            if detail.text or detail.fields.get("type") in ("reasoning.text", "reasoning.summary"):
                yield Thinking(str(detail.text), native={"detail": detail.fields})
            else:
                yield Opaque({"detail": detail.fields})
        yield from self._opaque
        if self._text:
            native = {"annotations": self._annotations} if self._annotations else None
            yield Text(str(self._text), native=native)
        yield from map(self._finish_call, self._calls)

    def _citations(self, parts: list[Part]) -> Iterator[Citation]:
        return cited(self._annotations, 0)


def _continues(detail: JSON, piece: JSON) -> bool:
    """Whether ``piece`` is more of ``detail``. One that is encrypted, as ``data``, comes whole."""
    if "data" in piece or any(detail.get(key) != piece.get(key) for key in ("type", "index")):
        return False
    known = [key for key in ("id", "signature") if detail.get(key)]
    return all(piece.get(key) in (None, "", detail[key]) for key in known)


def _is_json(text: str) -> bool:
    try:
        jsontext.loads(text)
    except ValueError:
        return False
    return True
