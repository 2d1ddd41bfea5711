"""What a caller's message means to the flow: its input, or decisions on a pause. No I/O."""

from __future__ import annotations

import contextlib
import typing
from typing import Any

import msgspec
from jsonschema import Draft202012Validator

from trio_agents._convert import jsontext
from trio_agents._convert.jsonable import Invalid
from trio_agents._convert.strict import STRICT, structure
from trio_agents._format.parts import RulingPart
from trio_agents._format.snapshot import Snapshot, contents_of
from trio_agents._values.approvals import PendingCall
from trio_agents._values.errors import CompositionError, ContinuationError
from trio_agents._values.files import File, inline_file
from trio_agents.a2a import _wire as wire
from trio_agents.a2a._parts import has_data, has_file, mentions_file, takes_files, text_of
from trio_agents.a2a._wire import Code, Part, Rejected

_YES = ("approve", "approved", "yes")
_NO = ("deny", "denied", "no")
HOW_TO_ANSWER = 'Send the data {"approve": [ids], "deny": [ids], "answer": {id: value}}.'


class _Decisions(msgspec.Struct, forbid_unknown_fields=True):
    approve: list[str] = []
    deny: list[str] = []
    reason: str = ""
    answer: dict[str, Any] = {}


def check_message(message: wire.Message) -> None:
    if not message.message_id or message.role != "ROLE_USER" or not message.parts:
        raise Rejected("A message needs a messageId, the role ROLE_USER and at least one part.")
    for part in message.parts:
        kinds = [part.text, part.raw, part.url]
        if sum(kind is not None for kind in kinds) + has_data(part) != 1:
            raise Rejected("Each part needs exactly one of text, raw, url and data.")


def input_of(parts: list[Part], kind: Any) -> object:
    """The input for a flow that takes ``kind``."""
    files = [_file(part) for part in parts if has_file(part)]
    if files:
        return _with_files(parts, files, kind)
    data = [part.data for part in parts if has_data(part)]
    words = "\n".join(_words(part) for part in parts)
    if kind is Any and len(parts) == len(data) == 1 and data[0] is not None:
        return data[0]
    if kind in (Any, str):
        return words
    # Words beside one data part are a comment on it. Words alone may be JSON, or a label.
    readings = data if len(data) == 1 else [words]
    if not data:
        with contextlib.suppress(ValueError):
            readings.append(jsontext.loads(words))
    for reading in readings:
        try:
            if reading is None:  # to a store, that means that there is no input
                raise Invalid("it is null")
            return structure(STRICT, reading, kind)
        except Invalid as error:
            fault = error
    raise Rejected(f"The input does not fit: {fault!s:.2000}")


def schema_of_answer(call: PendingCall) -> Any:
    """If ``call`` comes from `Context.ask`, and a yes or a no will not do, what will."""
    if call.is_question and call.arguments["schema"] != {"type": "boolean"}:
        return call.arguments["schema"] or True  # which also takes anything
    return None


def rulings_in(parts: list[Part], snapshot: Snapshot) -> list[RulingPart]:
    """What ``parts`` decide of the pending calls. Words that are not a plain yes deny.

    To a lone question, words are the answer.
    """
    data = [part.data for part in parts if has_data(part)]
    schemas = {call.id: schema_of_answer(call) for call in snapshot.pending}
    ids = list(schemas)
    words = text_of(parts).strip()
    try:
        if any(map(has_file, parts)) or len(data) > 1:
            raise ValueError("it has a file, or several data parts")
        if data:
            decisions = wire.read(data[0], _Decisions)
        elif len(ids) == 1 and schemas[ids[0]]:
            decisions = _Decisions(answer={ids[0]: words})
        elif words.lower().rstrip(".!") in _YES:
            decisions = _Decisions(approve=ids)
        else:
            decisions = _Decisions(deny=ids, reason="" if words.lower() in _NO else words)
        # An answer that does not fit would fail the task, so it is refused while the task waits.
        for id, answer in decisions.answer.items():
            if not (schemas.get(id) and Draft202012Validator(schemas[id]).is_valid(answer)):
                raise ValueError(f"{id!r:.80} is not a question whose schema it fits")
            snapshot = snapshot.answer(id, answer)
        for id in decisions.approve:
            if schemas.get(id):
                raise ValueError(f"{id!r} is a question, and needs an answer")
            snapshot = snapshot.approve(id)
        for id in decisions.deny:
            snapshot = snapshot.deny(id, decisions.reason)
    except (ValueError, ContinuationError) as error:
        raise Rejected(f"The answer cannot be used: {error!s:.500}\n{HOW_TO_ANSWER}") from None
    return [each for each in contents_of(snapshot).all(RulingPart) if each.call_id in schemas]


def _with_files(parts: list[Part], files: list[File], kind: Any) -> object:
    if mentions_file(kind) and typing.get_origin(kind) is None:
        if len(files) > 1:
            raise Rejected("This agent takes one file.")
        return files[0]
    if not takes_files(kind):
        raise Rejected("This agent takes no files.", Code.CONTENT_TYPE_NOT_SUPPORTED)
    remaining = iter(files)
    return [next(remaining) if has_file(part) else _words(part) for part in parts]


def _words(part: Part) -> str:
    return jsontext.dumps(part.data).decode() if part.text is None else part.text


def _file(part: Part) -> File:
    media_type = (part.media_type or "").partition(";")[0].strip().lower()
    label = None if media_type in ("", "application/octet-stream") else media_type
    try:
        if part.url is not None:
            return File.from_url(part.url, media_type=label)
        return inline_file(part.raw or "", part.filename, media_type=label, any_kind=True)
    except ValueError as error:
        if part.url is None and not isinstance(error, CompositionError):
            raise Rejected("A part's raw content is not base64.") from None
        reason = f"This agent cannot read {part.filename or label or 'a file':.200}."
        raise Rejected(reason, Code.CONTENT_TYPE_NOT_SUPPORTED) from None
