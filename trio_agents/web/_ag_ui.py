"""AG-UI 1.0, as ``HttpAgent`` of the npm package ``@ag-ui/client`` speaks it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import attrs

from trio_agents._convert import jsontext
from trio_agents._values.files import File
from trio_agents.web import _posts as posts
from trio_agents.web._posts import ChatPost, Refused, Verdict, new_id
from trio_agents.web._steps import Chunks, Json, PageCall, Span, Speller

_PREFIX = {"text": "TEXT_MESSAGE", "reasoning": "REASONING_MESSAGE"}
_OURS = "-by-server"  # ends the id of each result that we have sent
_DECISION = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class AgUi(Speller):
    example = '{"threadId": "t1", "messages": [{"id": "m1", "role": "user", "content": "Hi"}]}'

    needs_history = True

    def __init__(self, post: ChatPost, is_for_history: bool = False) -> None:
        super().__init__(post, is_for_history)
        self._run = {"threadId": post.thread, "runId": post.reply_id}
        self._steps: set[str] = set()
        self._parents: dict[str, str] = {}
        """The message that each agent's next call belongs to."""

    @staticmethod
    def read(body: dict[str, Any]) -> ChatPost:
        thread = posts.read_id(body.get("threadId"), "threadId")
        run = posts.read_id(body.get("runId") or new_id(), "runId")
        history = posts.objects(body.get("messages"))
        verdicts = _read_resume(body.get("resume") or [])
        message = posts.last_message(body)
        # The client answers every interrupt even when its user has moved on to a new message.
        # Such a message comes after the interrupted call; one before it is only the history.
        is_new = message.get("role") == "user" and (
            not verdicts or any(each.get("toolCalls") for each in history)
        )
        if is_new and any(verdict.approved for verdict in verdicts):
            raise Refused(
                400,
                "A new message abandons the calls that wait, so it cannot come with an approval. "
                "Post the approval first, or cancel the interrupts.",
            )
        if is_new:
            parts = _read_content(message.get("content"))
            action = posts.new_message(message, parts)
            if not body.get("runId"):
                return ChatPost(thread, action, run, origin=action.id)
            return ChatPost(thread, action, run, origin=run, regenerates=True)
        reply = list(itertools.takewhile(lambda each: each.get("role") != "user", history[::-1]))
        verdicts += tuple(_read_result(each) for each in reply if _is_the_pages_result(each))
        if not verdicts:
            raise Refused(
                400,
                "The last of `messages` must be the user's, or the result of a page's tool, unless "
                "there is `resume`.",
            )
        texts = [each.get("content") for each in reply if each.get("role") != "tool"]
        made = [call for each in reply for call in posts.objects(each.get("toolCalls"))]
        calls = [str(call.get("id")) for call in made]
        return ChatPost(thread, verdicts, run, posts.length_of(texts), calls=calls)

    @staticmethod
    def question(id: str, parts: list[Any]) -> Json:
        is_text = len(parts) == 1 and isinstance(parts[0], str)
        content = parts[0] if is_text else list(map(_write_part, parts))
        return {"id": id, "role": "user", "content": content}

    @staticmethod
    def fold(chunks: Iterable[Json]) -> list[Json]:
        # Each group is a message, and then the results and activities that follow it.
        groups: list[list[Json]] = [[]]
        by_id: dict[str, Json] = {}
        group_of: dict[str, list[Json]] = {}
        pieces: defaultdict[str, list[str]] = defaultdict(list)

        def add(id: str, group: list[Json] | None, **fields: object) -> None:
            if id not in by_id:
                if group is None:
                    groups.append(group := group_of.setdefault(id, []))
                group.append(by_id.setdefault(id, {"id": id}))
            by_id[id] |= fields

        for chunk in chunks:
            fields = dict(chunk)
            kind, id, call = (
                fields.pop("type"),
                fields.pop("messageId", ""),
                chunk.get("toolCallId", ""),
            )
            if "delta" in fields:
                pieces[id or call].append(fields["delta"])
            elif kind.endswith(("_MESSAGE_START", "_MESSAGE_END")):
                add(id, None, **fields)
            elif kind == "TOOL_CALL_START":
                parent = fields["parentMessageId"]
                add(parent, None, role="assistant")
                by_id[call] = {"name": fields["toolCallName"], "arguments": ""}
                made = {"id": call, "type": "function", "function": by_id[call]}
                by_id[parent].setdefault("toolCalls", []).append(made)
                group_of[call] = group_of[parent]
            elif kind == "TOOL_CALL_RESULT":
                add(id, group_of[call], **fields)
            elif kind == "ACTIVITY_SNAPSHOT":
                add(id, groups[-1], role="activity", **fields)
        for id, texts in pieces.items():
            by_id[id]["content" if "role" in by_id[id] else "arguments"] = "".join(texts)
        return [message for group in groups for message in group]

    def start(self) -> Chunks:
        yield {"type": "RUN_STARTED", **self._run}

    def reset(self, earlier: list[Json], reply: list[Json]) -> Chunks:
        """The replay adds to each text that the page has, so those are emptied."""
        blank = [each | {"content": ""} for each in reply if isinstance(each.get("content"), str)]
        by_id = {each["id"]: each for each in [*earlier, *reply, *blank]}
        yield {"type": "MESSAGES_SNAPSHOT", "messages": list(by_id.values())}

    def _stage_started(self, place: str) -> Chunks:
        if place not in self._steps:  # two open steps may not share a name
            self._steps.add(place)
            yield {"type": "STEP_STARTED", "stepName": place}

    def _stage_finished(self, place: str) -> Chunks:
        if place in self._steps:
            self._steps.remove(place)
            yield {"type": "STEP_FINISHED", "stepName": place}

    def _span_opened(self, span: Span, *_: object) -> Chunks:
        if span.kind == "text":
            self._parents[span.place] = span.id
            yield _of(span, "TEXT_MESSAGE_START", role="assistant", name=span.agent)
        else:
            yield _of(span, "REASONING_START")
            yield _of(span, "REASONING_MESSAGE_START", role="reasoning")

    def _span_grew(self, span: Span, text: str) -> Chunks:
        yield _of(span, f"{_PREFIX[span.kind]}_CONTENT", delta=text)

    def _span_closed(self, span: Span, is_cut: bool) -> Chunks:
        mark = {"metadata": {"cut": True}} if is_cut else {}
        yield _of(span, f"{_PREFIX[span.kind]}_END", **mark)
        if span.kind == "reasoning":
            yield _of(span, "REASONING_END")

    def _source(self, id: str, url: str | None, title: str | None) -> Chunks:
        yield _activity(id, "source", url=url, title=title)

    def _call_opened(self, call: PageCall, *_: object) -> Chunks:
        parent = self._parents.setdefault(call.place, f"{call.id}-message")
        yield call.chunk("TOOL_CALL_START", toolCallName=call.name, parentMessageId=parent)

    def _call_grew(self, call: PageCall, fragment: str) -> Chunks:
        yield call.chunk("TOOL_CALL_ARGS", delta=fragment)

    def _call_ready(self, call: PageCall, arguments: object) -> Chunks:
        if not call.has_fragments:
            yield from self._call_grew(call, jsontext.dumps(arguments).decode())
        yield call.chunk("TOOL_CALL_END")

    def _call_asked(self, call: PageCall, pending_id: str, *_: object) -> Chunks:
        """A message has no place for an interrupt, and a page that is reloaded needs its id."""
        if not call.is_the_pages:
            fields = {"interruptId": pending_id, "isPending": call.pending_id is not None}
            yield _activity(pending_id, "approval", toolCallId=call.id, **fields)

    _call_decided = _call_asked

    def _call_answered(self, call: PageCall, id: str, output: object, error: str | None) -> Chunks:
        yield from self._call_succeeded(call, output if error is None else error, id)

    def _call_succeeded(self, call: PageCall, result: object, id: str | None = None) -> Chunks:
        if result is None:
            result = ""
        if not isinstance(result, str):
            result = jsontext.dumps(result).decode()
        self._parents.pop(call.place, None)
        id = id or call.id + _OURS
        yield call.chunk("TOOL_CALL_RESULT", messageId=id, role="tool", content=result)

    def _call_failed(self, call: PageCall, message: str) -> Chunks:
        if call.arguments is None:
            yield call.chunk("TOOL_CALL_END")
        yield from self._call_succeeded(call, {"error": message})  # a result has no field for it

    def _call_denied(self, call: PageCall) -> Chunks:
        yield from self._call_failed(call, "The call was denied.")

    def _progress(self, agent: str, value: object) -> Chunks:
        yield {"type": "CUSTOM", "name": "progress", "value": {"agent": agent, "value": value}}

    def _completed(self, output: object) -> Chunks:
        result = {} if output is None else {"result": output}  # the client refuses a null
        yield from self._finish(outcome={"type": "success"}, **result)

    def _paused(self, _: None) -> Chunks:
        waiting = self.outline.waiting
        if interrupts := [_interrupt(call) for call in waiting if not call.is_the_pages]:
            yield from self._finish(outcome={"type": "interrupt", "interrupts": interrupts})
        elif ids := [call.id for call in waiting]:
            yield from self._finish(outcome={"type": "success", "pendingToolCallIds": ids})
        else:  # a view has hidden them, and an empty list is refused
            yield from self._finish()

    def _ended(self, mark: str, reason: str, message: str) -> Chunks:
        yield _activity(f"{self.outline.seed}-ending", "ending", ending=mark, reason=reason)
        yield from self._finish() if mark == "stopped" else self.failed(message)

    def failed(self, message: str) -> Chunks:
        yield {"type": "RUN_ERROR", "message": message}

    def _finish(self, **fields: object) -> Chunks:
        for place in sorted(self._steps, reverse=True):  # their process has died
            yield from self._stage_finished(place)
        yield {"type": "RUN_FINISHED", **self._run, **fields}


def _of(span: Span, kind: str, **fields: object) -> Json:
    return {"type": kind, "messageId": span.id, **fields}


def _activity(id: str, kind: str, **content: object) -> Json:
    return {"type": "ACTIVITY_SNAPSHOT", "messageId": id, "activityType": kind, "content": content}


def _interrupt(call: PageCall) -> Json:
    return {
        "id": call.pending_id,
        "reason": "tool_call",
        "toolCallId": call.id,
        "responseSchema": _DECISION,
    }


def _write_part(part: Any) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind, encoded, _ = part
    source = {"type": "data", "mimeType": kind, "value": encoded}
    return {"type": "image" if kind.startswith("image/") else "document", "source": source}


def _is_the_pages_result(message: Json) -> bool:
    return message.get("role") == "tool" and not str(message.get("id")).endswith(_OURS)


def _read_result(message: Json) -> Verdict:
    fields = "toolCallId", "id", "content", "error"
    return attrs.evolve(posts.result(*map(message.get, fields)), is_text=True)


def _read_resume(entries: object) -> tuple[Verdict, ...]:
    if not isinstance(entries, list):
        raise Refused(400, "`resume` must be a list.")
    return tuple(map(_read_entry, entries))


def _read_entry(entry: object) -> Verdict:
    match entry:
        case {"interruptId": id, "status": "cancelled"}:
            return posts.verdict(id, {"approved": False})
        case {"interruptId": id, "status": "resolved", "payload": bool(approved)}:
            return posts.verdict(id, {"approved": approved})
        case {"interruptId": id, "status": "resolved", **rest}:
            return posts.verdict(id, rest.get("payload"))
    raise Refused(
        400, "Each of `resume` needs an interruptId, and the status resolved or cancelled."
    )


def _read_content(content: object) -> list[str | File]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise Refused(400, "The message's `content` must be a string, or a list of parts.")
    return list(map(_read_part, content))


def _read_part(part: object) -> str | File:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"source": {"type": "data", "value": str(encoded)}}:
            return posts.file_of(encoded, None)
        case {"source": {"type": "url", "value": str(url)}}:
            return posts.file_at(url, None)
        case {"type": "binary", "data": str(encoded), **rest}:  # as it was spelt before 1.0
            return posts.file_of(encoded, rest.get("filename"))
    raise Refused(400, "Each part of the message must be a `text`, or have its `data` inline.")
