"""The AI SDK's UI message stream, as versions 6 and 7 of the npm package ``ai`` read it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from trio_agents._values.files import File
from trio_agents.web import _posts as posts
from trio_agents.web._posts import ChatPost, Refused, new_id
from trio_agents.web._steps import Chunks, Json, PageCall, Span, Speller

# The client posts its decisions only when every other call has an output, so one that merely
# waits is given this. The real output replaces it.
_SUSPENDED = {"status": "paused"}
_STATES = {
    "tool-input-available": "input-available",
    "tool-approval-request": "approval-requested",
    "tool-output-available": "output-available",
    "tool-output-error": "output-error",
    "tool-output-denied": "output-denied",
}


class AiSdk(Speller):
    example = (
        '{"id": "t1", "messages": '
        '[{"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}]}'
    )
    headers: ClassVar[Mapping[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}
    trailer = b"data: [DONE]\n\n"

    _is_in_step = False
    _is_step_due = True

    @staticmethod
    def read(body: dict[str, Any]) -> ChatPost:
        thread = posts.read_id(body.get("id"), "The chat's id")
        message = posts.last_message(body)
        parts = message.get("parts")
        if message.get("role") == "user" and isinstance(parts, list):
            action = posts.new_message(message, list(map(_read_part, parts)))
            return _with_message(thread, action, body)
        parts = posts.objects(parts)
        verdicts = tuple(filter(None, map(_verdict, parts)))
        if message.get("role") != "assistant" or not verdicts:
            raise Refused(
                400,
                "The last of `messages` must be the user's, with a list of `parts`, or else the "
                "assistant's, with the response to an approval or the output of a page's tool.",
            )
        whole = [part for part in parts if part.get("state") != "input-streaming"]
        return ChatPost(
            thread,
            verdicts,
            posts.read_id(message.get("id"), "The message's id"),  # so that the reply goes on in it
            posts.length_of(part.get("text") for part in parts),
            {str(part.get("toolCallId") or part.get("sourceId")) for part in whole},
            calls=[str(part["toolCallId"]) for part in parts if "toolCallId" in part],
        )

    @staticmethod
    def question(id: str, parts: list[Any]) -> Json:
        return {"id": id, "role": "user", "parts": list(map(_write_part, parts))}

    @staticmethod
    def fold(chunks: Iterable[Json]) -> list[Json]:
        message: Json = {"role": "assistant", "parts": []}
        parts, by_id = message["parts"], dict[str, Json]()
        pieces: dict[str, list[str]] = {}
        for chunk in chunks:
            fields = dict(chunk)
            kind, id = fields.pop("type"), fields.pop("id", None) or fields.get("toolCallId", "")
            if kind == "start":
                message["id"] = fields["messageId"]
            elif kind == "message-metadata":
                message["metadata"] = fields["messageMetadata"]
            elif kind == "start-step":
                parts.append({"type": "step-start"})
            elif kind in ("text-start", "reasoning-start"):
                by_id[id] = {"type": kind.removesuffix("-start"), "state": "streaming", **fields}
                by_id[id] |= {"id": id} if kind == "reasoning-start" else {}
                parts.append(by_id[id])
                pieces[id] = []
            elif kind in ("text-delta", "reasoning-delta"):
                pieces[id].append(fields["delta"])
            elif kind in ("text-end", "reasoning-end"):
                by_id[id] |= {"state": "done", **fields}
            elif kind == "tool-input-start":
                name = fields.pop("toolName")
                by_id[id] = {"type": f"tool-{name}", "state": "input-streaming", **fields}
                parts.append(by_id[id])
            elif kind in _STATES:
                _update_call(by_id[id], _STATES[kind], fields)
            elif kind == "page":
                by_id[id] |= fields
            elif kind.startswith(("source-", "data-output")):
                parts.append(chunk)
        for id, texts in pieces.items():
            by_id[id]["text"] = "".join(texts)
        return [message]

    def start(self) -> Chunks:
        yield {"type": "start", "messageId": self._id}

    @property
    def _id(self) -> str:
        """A page that decides has the message already."""
        return self._post.reply_id if self._post.verdicts else self.outline.id

    def _step(self, opened: int = 1) -> Chunks:
        """Begin a step, if calls have finished since the last one began.

        Only while nothing else is open: version 6 forgets open texts at the end of a step, and both
        look for a call's part, and for approvals, in the last step alone.
        """
        if self._is_step_due and len(self.outline.spans) + len(self.outline.calls) == opened:
            yield from self._end_step()
            yield {"type": "start-step"}
            self._is_in_step = True
            self._is_step_due = False

    def _end_step(self) -> Chunks:
        if self._is_in_step:
            yield {"type": "finish-step"}

    def _span_opened(self, span: Span, *_: object) -> Chunks:
        yield from self._step()
        yield {"type": f"{span.kind}-start", "id": span.id, **_about(agent=span.agent)}

    def _span_grew(self, span: Span, text: str) -> Chunks:
        yield {"type": f"{span.kind}-delta", "id": span.id, "delta": text}

    def _span_closed(self, span: Span, is_cut: bool) -> Chunks:
        mark = _about(agent=span.agent, cut=True) if is_cut else {}
        yield {"type": f"{span.kind}-end", "id": span.id, **mark}

    def _source(self, id: str, url: str | None, title: str | None) -> Chunks:
        if url is not None:
            yield {"type": "source-url", "sourceId": id, "url": url, "title": title or url}
        else:
            yield {"type": "source-document", "sourceId": id, "mediaType": "*/*", "title": title}

    def _call_opened(self, call: PageCall, *_: object) -> Chunks:
        yield from self._step()
        yield call.chunk("tool-input-start", toolName=call.name)

    def _call_grew(self, call: PageCall, fragment: str) -> Chunks:
        yield call.chunk("tool-input-delta", inputTextDelta=fragment)

    def _call_ready(self, call: PageCall, arguments: object, is_ours: bool = True) -> Chunks:
        """The client gives the page's ``onToolCall`` only what is not ``providerExecuted``."""
        chunk = call.chunk("tool-input-available", toolName=call.name, input=arguments)
        yield chunk | {"providerExecuted": is_ours} | _about(agent=call.agent)

    def _call_decided(self, call: PageCall, pending_id: str, decision: Json | None) -> Chunks:
        if decision is not None:
            yield from self._as_the_page(call, approval={"id": pending_id, **decision})

    def _call_answered(self, call: PageCall, id: str, output: object, error: str | None) -> Chunks:
        yield from self._as_the_page(call, providerExecuted=False)
        if error is None:
            yield from self._call_succeeded(call, output)
        else:
            yield from self._call_failed(call, error)

    def _as_the_page(self, call: PageCall, **fields: object) -> Chunks:
        """What the page has done to its own copy of a call. No chunk can say that."""
        if self._is_for_history:
            yield call.chunk("page", **fields)

    def _call_succeeded(self, call: PageCall, result: object) -> Chunks:
        self._is_step_due = True
        yield call.chunk("tool-output-available", output=result)

    def _call_failed(self, call: PageCall, message: str) -> Chunks:
        self._is_step_due = True
        yield call.chunk("tool-output-error", errorText=message)

    def _call_denied(self, call: PageCall) -> Chunks:
        self._is_step_due = True
        yield call.chunk("tool-output-denied")

    def _call_suspended(self, call: PageCall) -> Chunks:
        yield call.chunk("tool-output-available", output=_SUSPENDED)

    def _progress(self, agent: str, value: object) -> Chunks:
        yield {"type": "data-progress", "data": {"agent": agent, "value": value}, "transient": True}

    def _completed(self, output: object) -> Chunks:
        yield from self._leave_the_calls()
        if not isinstance(output, str | None):
            yield {"type": "data-output", "data": output}
        yield from self._finish("stop")

    def _paused(self, _: None) -> Chunks:
        for call in self.outline.waiting:
            if call.is_the_pages:
                yield from self._call_ready(call, call.arguments, is_ours=False)
            else:
                yield call.chunk("tool-approval-request", approvalId=call.pending_id)
        yield from self._finish("tool-calls")

    def _ended(self, mark: str, reason: str, message: str) -> Chunks:
        yield from self._leave_the_calls()
        yield {"type": "message-metadata", "messageMetadata": {"ending": mark, "reason": reason}}
        yield from self._finish("other") if mark == "stopped" else self.failed(message)

    def _leave_the_calls(self) -> Chunks:
        """If the last step had a page's tool, the client would post its output again and again."""
        if any(call.is_the_pages for call in self.outline.asked.values()):
            yield from self._step(opened=0)
            yield {"type": "start", "messageId": self._id}  # only this makes it look again

    def failed(self, message: str) -> Chunks:
        yield {"type": "error", "errorText": message}
        yield from self._finish("error")

    def _finish(self, reason: str) -> Chunks:
        yield from self._end_step()
        yield {"type": "finish", "finishReason": reason}


def _update_call(part: Json, state: str, fields: Json) -> None:
    fields.pop("toolName", None)
    if "providerMetadata" in fields:
        fields["callProviderMetadata"] = fields.pop("providerMetadata")
    if "approvalId" in fields:
        fields["approval"] = {"id": fields.pop("approvalId")}
    elif state != "output-denied":
        part.pop("output", None)
    part |= {"state": state, **fields}


def _with_message(thread: str, message: posts.NewMessage, body: dict[str, Any]) -> ChatPost:
    # `messageId` names the message that is edited, or the one to regenerate from.
    target = body.get("messageId")
    is_aimed = target == message.id  # so the same body may well be meant twice
    if body.get("trigger") == "regenerate-message":
        origin = None if is_aimed else f"regenerate {target if isinstance(target, str) else ''}"
        return ChatPost(thread, message, new_id(), origin=origin, regenerates=True, recurs=True)
    if message.id is None:
        return ChatPost(thread, message, new_id())
    reply = posts.digest(thread, message.id, message.digest())  # the same for a copy
    return ChatPost(thread, message, reply, origin=None if is_aimed else "submit")


def _about(**facts: object) -> Json:
    return {"providerMetadata": {"trio_agents": facts}}


def _write_part(part: Any) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind, encoded, name = part
    file = {"type": "file", "mediaType": kind, "url": f"data:{kind};base64,{encoded}"}
    return file | {"filename": name} if name else file


def _read_part(part: object) -> str | File:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "file", "url": str(url), **rest}:
            return posts.file_at(url, rest.get("filename"))
    raise Refused(
        400, "Each part of the message must be a `text` with text, or a `file` with a url."
    )


def _verdict(part: Json) -> posts.Verdict | None:
    """A page that was cut off posts again what it has, in which the call may have finished."""
    id, state, approval = part.get("toolCallId"), part.get("state"), part.get("approval")
    if not part.get("providerExecuted") and part.get("output") != _SUSPENDED:
        if state == "output-available":
            return posts.result(id, id, part.get("output"))
        if state == "output-error":
            return posts.result(id, id, None, part.get("errorText") or "")
    if isinstance(approval, dict) and (state == "approval-responded" or "approved" in approval):
        return posts.verdict(approval.get("id"), approval)
    if state == "approval-responded":
        raise Refused(400, "A part that is approval-responded must have an `approval`.")
    return None
