"""The Gemini API: reading a reply. No I/O."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import attrs

from trio_agents._values.messages import Citation, Opaque, Text, Thinking
from trio_agents._values.requests import Stop
from trio_agents._values.usage import Usage
from trio_agents.models._shared.decoder import Block, Decoder, Part, PartialCall
from trio_agents.models._shared.failures import from_body, gave_up
from trio_agents.models._shared.families import family_of
from trio_agents.models._shared.shapes import JSON, WRONG_SHAPE, citation, count, string, without

_FILTERS = "SAFETY RECITATION LANGUAGE BLOCKLIST PROHIBITED_CONTENT SPII MODEL_ARMOR ESCALATION"
_FILTERS += " IMAGE_SAFETY IMAGE_PROHIBITED_CONTENT IMAGE_RECITATION"
_STOPS: dict[str, Stop] = {"STOP": "end", "MAX_TOKENS": "length", "CONTINUATION": "length"}
_STOPS |= dict.fromkeys(_FILTERS.split(), "refusal")
_PASSING = {"MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL", "OTHER"}
_TIERS = {"ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_FLEX": "flex"}  # Vertex AI's words
_SOURCES = {"groundingMetadata", "citationMetadata", "urlContextMetadata"}

MAX_RESPONSES = 32
"""The most responses that one reply may be spread over."""


@attrs.define(eq=False, repr=False)
class _TextRun(Block):
    """Text parts that came one after another. One that is signed stays alone."""

    thought: bool = False


class GeminiDecoder(Decoder):
    """The proof of completion is a ``finishReason``. There is no last event.

    A very long reply comes as several responses. Each but the last ends with ``CONTINUATION`` and
    a token, and the same request with that token brings the next.
    """

    def _prepare(self) -> None:
        self._found: list[_TextRun | PartialCall | Opaque] = []
        self._groundings: list[_Grounding] = []
        self._part_starts: list[int] = []
        self._token = ""  # for the rest of the reply
        self._is_continued = False
        self._used_tokens: list[str] = []
        self._earlier_totals = (0, 0, 0, 0, 0)  # of the responses before this one
        self._earlier_bytes = 0
        self._refusal = ""
        self._unread_usage: JSON | None = None  # every event has new totals, and the last counts

    @property
    def usage(self) -> Usage | None:
        with contextlib.suppress(*WRONG_SHAPE):  # the reply has failed already
            self._read_usage()
        return super().usage

    def _read(self, event: JSON) -> bool:
        if event.get("error"):
            raise from_body(event)
        if self._id is None:
            self._identify(event.get("modelVersion"), event.get("responseId"))
        if (usage := event.get("usageMetadata")) and "promptTokenCount" in usage:
            self._unread_usage = usage
        if (feedback := event.get("promptFeedback")) and (reason := feedback.get("blockReason")):
            self.stop = "refusal"
            self._refusal = string(feedback.get("blockReasonMessage")) or f"Blocked: {reason}."
        progressed = False
        for candidate in event.get("candidates") or ():
            if candidate.get("index"):
                continue  # only the first of several answers
            for part in (candidate.get("content") or {}).get("parts") or ():
                self._read_part(part)
                progressed = True
            if not _SOURCES.isdisjoint(candidate):
                fields = {k: v for k, v in candidate.items() if k in _SOURCES and v}
                found = _Grounding(fields, self._earlier_bytes, self._part_starts)
                self._groundings.append(found)
            if "continuationToken" in candidate:
                self._token = string(candidate["continuationToken"])
            if reason := candidate.get("finishReason"):
                self._finish(reason, string(candidate.get("finishMessage")))
        if self.stop is not None:
            self._read_usage()
        return progressed

    def _read_whole(self, body: Any) -> bool:
        # A server that ignores "alt=sse" sends the events as one list.
        events = body if isinstance(body, list) else [body]
        keys = {"candidates", "promptFeedback"}
        if not any(isinstance(event, dict) and keys & event.keys() for event in events):
            return False
        match body:
            case {"candidates": [{"content": {"parts": parts}}, *_]}:
                offset = self._earlier_bytes
                for part in parts:
                    self._part_starts.append(offset)
                    if not part.get("thought"):
                        offset += len(string(part.get("text")).encode(errors="replace"))
        for event in events:
            self._read(event)
        return True

    def resume(self) -> JSON | None:
        token = self._token
        is_new = bool(token) and token not in self._used_tokens
        if not (self._is_continued and is_new) or len(self._used_tokens) + 1 >= MAX_RESPONSES:
            return None
        self._used_tokens.append(token)
        self._earlier_totals = self._totals or self._earlier_totals
        runs = [run for run in self._found if isinstance(run, _TextRun) and not run.thought]
        self._earlier_bytes = sum(len(str(run.text).encode()) for run in runs)
        self._part_starts = []
        self._is_continued = self.ended = False
        self.stop = None
        return {"continuationToken": token}

    def _read_usage(self) -> None:
        usage = self._unread_usage
        if not usage:
            return
        self._unread_usage = None
        thoughts = count(usage.get("thoughtsTokenCount"))
        totals = (
            count(usage["promptTokenCount"]) + count(usage.get("toolUsePromptTokenCount")),
            count(usage.get("candidatesTokenCount")) + thoughts,
            count(usage.get("cachedContentTokenCount")),
            0,
            thoughts,
        )
        self._count(*map(sum, zip(self._earlier_totals, totals, strict=True)))
        self._bill(
            input_audio_tokens=_audio_tokens(usage.get("promptTokensDetails")),
            cache_audio_read_tokens=_audio_tokens(usage.get("cacheTokensDetails")),
            service_tier=_TIERS.get(string(usage.get("trafficType"))) or usage.get("serviceTier"),
        )

    def _read_part(self, part: JSON) -> None:
        if "text" in part:
            fields = without(part, "text", "thought") if len(part) > 1 else {}
            thought, run = bool(part.get("thought")), self._found[-1] if self._found else None
            if not isinstance(run, _TextRun) or fields or run.fields or run.thought != thought:
                self._found.append(run := _TextRun(fields, thought=thought))
            (self._think if thought else self._say)(run.text, part["text"])
        elif function := part.get("functionCall"):
            self._found.append(call := self._start_call(function.get("id"), function["name"]))
            if fields := without(part, "functionCall"):
                call.native["part"] = fields
            if function.get("id"):
                call.native["has_id"] = True
            self._add_arguments(call, function.get("args") or {})
        elif part.keys():
            self._found.append(Opaque({"part": part}))

    def _finish(self, reason: str, message: str) -> None:
        if reason == "FINISH_REASON_UNSPECIFIED":
            return
        if reason not in _STOPS:
            raise gave_up(reason, message, retryable=reason in _PASSING)
        self._is_continued = reason == "CONTINUATION"
        if self.stop in (None, "end"):
            self.stop = _STOPS[reason]
        if _STOPS[reason] == "refusal":
            self._refusal = message or f"Blocked: {reason}."

    def _parts(self) -> Iterator[Part]:
        said = False
        start = self._start_of_answer(map(_is_tool_result, self._found))
        for at, found in enumerate(self._found):
            if isinstance(found, PartialCall):
                yield self._finish_call(found)
            elif isinstance(found, Opaque):
                yield found
            elif at < start and found.text and not found.thought:
                yield Opaque({"part": found.fields | {"text": str(found.text)}})
            elif found.text or found.fields:
                said |= bool(found.text) and not found.thought
                native = {"part": found.fields} if found.fields else None
                yield (Thinking if found.thought else Text)(str(found.text), native=native)
        # For the application: a request has no place for them.
        for each in self._groundings:
            yield from (Opaque({key: value}) for key, value in each.fields.items())
            queries = each.fields.get("groundingMetadata", {}).get("webSearchQueries")
            by_query = family_of(self._request.model.name).bills_each_query
            self._bill(web_searches=len(queries or ()) if by_query else int(bool(queries)))
        if self._refusal:
            yield Text(("\n\n" if said else "") + self._refusal)

    def _citations(self, parts: list[Part]) -> list[Citation]:
        if not self._groundings:
            return []
        text = "".join(part.text for part in parts if isinstance(part, Text))
        return _in_characters(text, self._groundings)


def _is_tool_result(found: object) -> bool:
    fields = found.native["part"] if isinstance(found, Opaque) else {}
    return "codeExecutionResult" in fields or "toolResponse" in fields


def _audio_tokens(details: list[JSON] | None) -> int:
    audio = (each for each in details or () if each.get("modality") == "AUDIO")
    return sum(count(each.get("tokenCount")) for each in audio)


@attrs.frozen
class _Grounding:
    """What one event said of the sources."""

    fields: JSON
    base: int
    """The byte of the answer at which this event's response began."""
    part_starts: list[int]
    """The byte at which each part began, in a reply that was not streamed."""


def _in_characters(text: str, groundings: list[_Grounding]) -> list[Citation]:
    """The citations of ``text``. Gemini's own offsets count bytes of UTF-8."""
    data = text.encode()
    found = [each for grounding in groundings for each in _in_bytes(data, grounding)]
    # One pass over the text, however many citations there are.
    characters = {0: 0}
    last = 0
    for offset in sorted({edge for each in found for edge in (each.start, each.end)}):
        starts = sum(byte & 0xC0 != 0x80 for byte in data[last:offset])
        characters[offset] = characters[last] + starts
        last = offset
    return [attrs.evolve(c, start=characters[c.start], end=characters[c.end]) for c in found]


def _in_bytes(data: bytes, grounding: _Grounding) -> Iterator[Citation]:
    metadata = grounding.fields.get("groundingMetadata") or {}
    chunks = metadata.get("groundingChunks") or []
    for support in metadata.get("groundingSupports") or ():
        for index in support.get("groundingChunkIndices") or ():
            if 0 <= index < len(chunks):
                # Each is under one key, such as "web" or "retrievedContext".
                source: JSON = next(iter(chunks[index].values()), {})
                yield from _citation(data, grounding, support.get("segment") or {}, source)
    recited = grounding.fields.get("citationMetadata") or {}
    for source in recited.get("citationSources") or recited.get("citations") or ():
        yield from _citation(data, grounding, source, source)


def _citation(data: bytes, grounding: _Grounding, span: JSON, source: JSON) -> Iterator[Citation]:
    start = count(span.get("startIndex"))
    end = count(span.get("endIndex"))
    # The SDK says that offsets count from the start of a part, and streams count from the start of
    # the answer. The segment's own text settles it.
    part = count(span.get("partIndex"))
    bases = [*grounding.part_starts[part : part + 1], grounding.base, 0]
    text = string(span.get("text")).encode()
    fitting = (b for b in bases if len(text) == end - start and data.startswith(text, b + start))
    base = next(fitting, bases[0])
    start += base
    end += base
    if end <= len(data):
        url, title = source.get("uri"), source.get("title")
        yield citation(start, end, url=url, title=title, quote=source.get("text"))
