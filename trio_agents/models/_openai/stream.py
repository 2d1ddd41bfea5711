"""OpenAI's Responses API: reading a reply. No I/O."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from trio_agents._values.errors import IncompleteResponse
from trio_agents._values.messages import Citation, Opaque, Text, Thinking
from trio_agents._values.requests import Reply, SearchSpec
from trio_agents.models._openai.base import OpenAIDecoder, cited
from trio_agents.models._shared.attachments import uploads_in
from trio_agents.models._shared.decoder import Block, Part, Pieces, with_offsets
from trio_agents.models._shared.failures import excerpt, from_body
from trio_agents.models._shared.shapes import JSON, string, without


def text_key(entry: JSON) -> str:
    """The field of an entry of ``content`` or ``summary`` that holds its text."""
    return "refusal" if entry.get("type") == "refusal" else "text"


@attrs.define(eq=False, repr=False)
class _OutputItem(Block):
    """Its ``text`` is what was streamed. Once it is ``done``, its fields have the whole."""

    done: bool = False
    is_aside: bool = False
    """It is a remark that was shown as reasoning."""

    @property
    def is_remark(self) -> bool:
        """Whether it is a message of another phase than the answer, such as ``commentary``."""
        return self.fields.get("phase") not in (None, "final_answer")


class ResponsesDecoder(OpenAIDecoder):
    """The proof of completion is ``response.completed`` or ``response.incomplete``.

    Deltas are shown as they come, but each item is kept as ``response.output_item.done`` has it.
    A remark waits for the item after it. Before a call it is all that the reply says, and so is its
    text. Before an answer or a hosted tool it is reasoning.
    """

    def _prepare(self) -> None:
        self._uploads = [file.url for file in uploads_in(self._request.continuation.messages)]
        # By output_index, since they can finish out of order.
        self._items: dict[int, _OutputItem] = {}
        self._indexes: dict[object, int] = {}  # by id, for servers that give no index
        self._remarks: list[_OutputItem] = []  # that have not been shown
        self._refused = False

    def _read(self, event: JSON) -> bool:
        match event.get("type"):
            case "response.output_text.delta":
                if (item := self._item(event, "message")).is_remark:
                    item.text.add(event["delta"])
                else:
                    self._say(item.text, event["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self._think(self._item(event, "reasoning").text, event["delta"])
            case "response.function_call_arguments.delta":
                if (call := self._item(event, "function_call").call) is not None:
                    self._add_arguments(call, event["delta"])
            case "response.refusal.delta":
                self._refused = True
                self._item(event, "message").text.add(event["delta"])
            case "response.output_item.added" | "response.output_item.done" as kind:
                fields = event["item"]
                place = {"item_id": fields.get("id") or fields.get("call_id")} | event
                self._update(self._item(place, fields["type"]), fields, kind.endswith("done"))
            case "response.completed" | "response.incomplete" | "response.failed" as kind:
                self._finish(event.get("response") or {}, kind.removeprefix("response."))
            case kind if kind == "error" or event.get("error"):
                raise from_body(event)
            case kind:
                return string(kind).startswith("response.") and kind != "response.in_progress"
        return True

    def _read_whole(self, body: Any) -> bool:
        if not isinstance(body, dict) or not isinstance(body.get("output"), list):
            return False
        if status := body.get("status"):
            self._finish(body, string(status))
        return True

    def _item(self, event: JSON, kind: str) -> _OutputItem:
        if (index := event.get("output_index")) is None:
            index = self._indexes.get(event.get("item_id") or kind, len(self._items))
        if (item := self._items.get(index)) is None:
            item = self._items[index] = _OutputItem({"type": kind})
            self._indexes[event.get("item_id")] = self._indexes[kind] = index
        return item

    def _update(self, item: _OutputItem, fields: JSON, done: bool) -> None:
        if fields["type"] == "tool_search_call" and fields.get("execution") == "client":
            fields = self._as_a_call(fields)
        is_new_remark = not (item.is_remark or item.text)
        item.fields, item.done = fields, done
        if item.is_remark:
            self._remarks += [item] if is_new_remark else []
            return
        if fields["type"] != "reasoning":
            self._show_remarks(as_text=fields["type"] == "function_call")
        if string(fields["type"]) == "function_call":
            item.call = item.call or self._start_call(fields.get("call_id"), fields["name"])
            if done and not item.call.arguments:
                self._add_arguments(item.call, fields.get("arguments"))
        elif done and not item.text and fields["type"] in ("message", "reasoning"):
            show = self._say if fields["type"] == "message" else self._think
            for _, entry in _entries(fields):
                show(item.text, string(entry.get("text")))

    def _as_a_call(self, search: JSON) -> JSON:
        """A search that is left to us is a call of the request's tool for that, if it has one."""
        for tool in self._request.tools:
            if isinstance(tool, SearchSpec):
                return search | {"type": "function_call", "name": tool.name}
        return search

    def _show_remarks(self, *, as_text: bool) -> None:
        for item in self._remarks:
            item.is_aside = not as_text
            whole = "".join(string(entry.get("text")) for _, entry in _entries(item.fields))
            (self._say if as_text else self._think)(Pieces(), whole or str(item.text))
        self._remarks.clear()

    def _finish(self, response: JSON, status: str) -> None:
        self._identify(response.get("model"), response.get("id"))
        if usage := response.get("usage"):
            self._read_usage(usage, "input_tokens", "output_tokens")
            self._bill(service_tier=response.get("service_tier"))
        if status == "completed":
            status = response.get("status") or status
        if response.get("error") or status not in ("completed", "incomplete"):
            raise from_body({"error": response.get("error") or f"the response is {status}"})
        for index, fields in enumerate(response.get("output") or ()):
            place = {"output_index": self._indexes.get(fields.get("id") or "", index)}
            if not (item := self._item(place, fields["type"])).done:
                self._update(item, fields, done=True)
            elif fields.get("encrypted_content") and not item.fields.get("encrypted_content"):
                item.fields["encrypted_content"] = fields["encrypted_content"]
        match status, (response.get("incomplete_details") or {}).get("reason"):
            case "completed", _:
                self.stop = "end"
            case _, "content_filter":
                self.stop = "refusal"
            case _, "max_output_tokens" | "max_tokens" | None:
                self.stop = "length"
            case _, reason:
                raise IncompleteResponse(
                    f"The server cut the reply short ({excerpt(str(reason), 80)})."
                )
        self.ended = True

    def _parts(self) -> Iterator[Part]:
        items = [item for _, item in sorted(self._items.items())]
        start = self._start_of_answer(
            each.fields["type"].endswith("_call") and not each.call for each in items
        )
        messages = [item for item in items[start:] if item.fields["type"] == "message"]
        said = {item for item in messages if not item.is_remark}
        self._show_remarks(as_text=not said)
        said = said or {item for item in messages if not item.is_aside}
        for item in items:
            if item.call is not None:
                if item.done and isinstance(whole := item.fields.get("arguments"), str) and whole:
                    item.call.arguments = Pieces()
                    item.call.arguments.add(whole)
                item.call.native = without(item.fields, "type", "call_id", "name", "arguments")
                yield self._finish_call(item.call)
            elif item.fields["type"] in ("message", "reasoning"):
                yield from self._texts(item, Text if item in said else Thinking)
            elif item.done:
                yield Opaque(item.fields)
        if self._refused:
            self.stop = "refusal"
        self._bill(web_searches=sum(_is_search(item.fields) for item in self._items.values()))

    def _citations(self, parts: list[Part]) -> Iterator[Citation]:
        for offset, part in with_offsets(parts):
            entry = (part.native or {}).get("part", {})
            yield from cited(entry.get("annotations") or (), offset)

    def reply(self, origin: str) -> Reply:
        reply = super().reply(origin)
        if self._uploads:
            for part in reply.message.parts:
                self._forget_uploads((part.native or {}).get("part", {}))
        return reply

    def _forget_uploads(self, entry: JSON) -> None:
        """An upload is deleted when its block ends, so a conversation must not point at it."""
        if isinstance(found := entry.get("annotations"), list):
            entry["annotations"] = [
                note
                for note in found
                if not (isinstance(note, dict) and note.get("file_id") in self._uploads)
            ]

    def _texts(self, item: _OutputItem, cls: type[Text | Thinking]) -> Iterator[Part]:
        """A part for each entry, the first of which also holds the item's own fields."""
        entries = list(_entries(item.fields)) if item.done else []
        emptied: JSON = {key: [] for key in ("summary", "content") if item.fields.get(key)}
        nulls = [key for key, value in item.fields.items() if value is None]
        native: JSON = {"item": without(item.fields, *nulls) | emptied}
        if not entries and (cls is Thinking or item.text):
            yield cls(str(item.text), native=native if cls is Thinking else None)
        for key, entry in entries:
            self._refused |= entry.get("type") == "refusal"
            native |= {"part": without(entry, text_key(entry))}
            native |= {"in": key} if key != "content" else {}
            if text_key(entry) in entry or item.fields["type"] == "reasoning":
                yield cls(string(entry.get(text_key(entry))), native=native)
            else:
                yield Opaque(native)
            native = {}


def _is_search(fields: JSON) -> bool:
    match fields:
        case {"action": {"type": "open_page" | "find_in_page"}}:
            return False
    return bool(fields["type"] == "web_search_call")


def _entries(fields: JSON) -> Iterator[tuple[str, JSON]]:
    return ((key, entry) for key in ("summary", "content") for entry in fields.get(key) or ())
