"""Anthropic's Messages API: reading a reply. No I/O."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from trio_agents._values.messages import Citation, Opaque, Text, Thinking
from trio_agents._values.requests import Stop
from trio_agents.models._shared.decoder import Block, Decoder, Part, Pieces, with_offsets
from trio_agents.models._shared.failures import cut_short, from_body, gave_up
from trio_agents.models._shared.shapes import JSON, citation, count, string, without

_STOPS: dict[str, Stop] = {
    "max_tokens": "length",
    "pause_turn": "pause",
    "compaction": "pause",
    "refusal": "refusal",
}
_FAILURES = ("schema_enforcement_failed", "server_timeout", "model_context_window_exceeded")


@attrs.define(eq=False, repr=False)
class _ContentBlock(Block):
    """Its ``text`` may also be its thinking, or a server tool's input."""

    more: dict[str, Pieces] = attrs.field(factory=dict)
    """Its other fields that come in pieces."""


class AnthropicDecoder(Decoder):
    """The proof of completion is ``message_stop``."""

    def _prepare(self) -> None:
        self._blocks: list[_ContentBlock] = []
        self._open: dict[int, _ContentBlock] = {}
        self._counts: JSON = {}
        self._container: JSON | None = None
        self._reason = ""
        self._explanation = ""

    def _read(self, event: JSON) -> bool:
        match event.get("type"):
            case "content_block_delta":
                self._read_delta(event["index"], event["delta"])
            case "content_block_start":
                self._open[event["index"]] = self._start(event["content_block"])
            case "message_start" if self._blocks:  # a gateway's second try, joined to its first
                raise cut_short("The server began the reply again part-way through")
            case "message_start":
                message = event.get("message") or {}
                self._identify(message.get("model"), message.get("id"))
                for block in message.get("content") or ():
                    self._start(block)
                self._read_status(message, message.get("usage"))
            case "message_delta":
                self._read_status(event.get("delta") or {}, event.get("usage"))
            case "message_stop":
                self.stop, self.ended = _STOPS.get(self._reason, "end"), True
            case "content_block_stop":
                pass
            case kind if kind == "error" or event.get("error"):
                raise from_body(event)
            case _:
                return False
        return True

    def _read_whole(self, body: Any) -> bool:
        if not isinstance(body, dict) or not isinstance(body.get("content"), list):
            return False
        self._read({"type": "message_start", "message": body})
        if self._reason:
            self._read({"type": "message_stop"})
        return True

    def _start(self, fields: JSON) -> _ContentBlock:
        self._blocks.append(block := _ContentBlock(fields))
        match string(fields["type"]):
            case "text":
                self._say(block.text, string(fields.get("text")))
            case "thinking":
                self._think(block.text, string(fields.get("thinking")))
            case "tool_use":
                block.call = self._start_call(fields.get("id"), fields["name"])
        return block

    def _read_delta(self, index: int, delta: JSON) -> None:
        block = self._open[index]
        match delta["type"]:
            case "text_delta":
                self._say(block.text, delta["text"])
            case "thinking_delta":
                self._think(block.text, delta["thinking"])
            case "input_json_delta" if block.call is not None:
                self._add_arguments(block.call, delta["partial_json"])
            case "input_json_delta":
                block.text.add(delta["partial_json"])
            case "citations_delta":
                block.fields["citations"] = block.fields.get("citations") or []
                block.fields["citations"].append(delta["citation"])
            case _:  # a signature, a compaction, or a kind that is newer than this code
                for key, value in without(delta, "type").items():
                    if isinstance(value, str):
                        block.more.setdefault(key, Pieces()).add(value)
                    elif value is not None:
                        block.fields[key] = value

    def _read_status(self, status: JSON, usage: JSON | None) -> None:
        if usage:
            self._counts |= {key: value for key, value in usage.items() if value is not None}
            self._read_usage(self._counts)
        self._container = status.get("container") or self._container
        self._reason = string(status.get("stop_reason")) or self._reason
        self._explanation += string((status.get("stop_details") or {}).get("explanation"))
        if self._reason in _FAILURES:
            raise gave_up(self._reason)

    def _read_usage(self, usage: JSON) -> None:
        # The totals leave out the server's own compaction, which is billed all the same.
        iterations = usage.get("iterations") or ()
        steps = [usage, *(step for step in iterations if step.get("type") == "compaction")]

        def total(name: str) -> int:
            return sum(count(step.get(name)) for step in steps)

        cached = total("cache_read_input_tokens")
        written = total("cache_creation_input_tokens")
        input = total("input_tokens") + cached + written
        thinking = (usage.get("output_tokens_details") or {}).get("thinking_tokens")
        self._count(input, total("output_tokens"), cached, written, thinking)
        lifetimes = usage.get("cache_creation") or {}
        self._bill(
            cache_write_1h_tokens=lifetimes.get("ephemeral_1h_input_tokens"),
            web_searches=(usage.get("server_tool_use") or {}).get("web_search_requests"),
            service_tier=usage.get("service_tier"),
            speed=usage.get("speed"),
        )

    def _parts(self) -> Iterator[Part]:
        start = self._start_of_answer(b.fields["type"].endswith("_result") for b in self._blocks)
        for at, part in enumerate(map(self._part, self._blocks)):
            if at >= start or not isinstance(part, Text):
                yield part
            elif part.text.strip():
                yield Opaque((part.native or {}) | {"type": "text", "text": part.text})
        if self._container:
            yield Opaque({"container": self._container})
        if self.stop == "refusal" and self._explanation:
            yield Text(("\n\n" if self._blocks else "") + self._explanation)

    def _part(self, block: _ContentBlock) -> Part:
        fields: JSON = dict(block.fields)
        fields |= {key: str(pieces) for key, pieces in block.more.items()}
        if block.call is not None:
            if not block.call.arguments:
                self._add_arguments(block.call, fields.get("input") or None)
            block.call.native = without(fields, "type", "id", "name", "input")
            return self._finish_call(block.call)
        if fields["type"] == "text":
            if citations := fields.get("citations"):
                # A request has no place for the id of an upload, which may be gone by then.
                fields["citations"] = [without(each, "file_id") for each in citations]
            return Text(str(block.text), native=without(fields, "type", "text") or None)
        if fields["type"] == "thinking":
            return Thinking(str(block.text), native=without(fields, "type", "thinking"))
        if block.text:
            fields["input"], _ = self._parse_arguments(str(block.text))
        return Opaque(fields)

    def _citations(self, parts: list[Part]) -> Iterator[Citation]:
        for offset, part in with_offsets(parts):
            for fields in (part.native or {}).get("citations") or ():
                yield citation(
                    offset,
                    offset + len(part.text),  # it covers the whole block
                    url=fields.get("url") or fields.get("source"),
                    title=fields.get("title") or fields.get("document_title"),
                    quote=fields.get("cited_text"),
                    page=fields.get("start_page_number"),
                )
