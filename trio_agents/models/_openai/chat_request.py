"""Chat Completions: the model, and its requests."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

import attrs

from trio_agents._values.errors import CompositionError, ProviderError
from trio_agents._values.files import File
from trio_agents._values.messages import (
    AssistantMessage,
    Opaque,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from trio_agents._values.requests import Request, Settings, origin
from trio_agents.models._openai.base import BREAKPOINT, OpenAIBase, function_of
from trio_agents.models._openai.chat_stream import ChatDecoder, detail_key
from trio_agents.models._shared import attachments, encoding, failures, schemas
from trio_agents.models._shared.families import ServerDialect, family_of
from trio_agents.models._shared.shapes import JSON, present
from trio_agents.models._shared.think_tags import ThinkTags

_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mpeg": "mp3"}
_THINKING = "thinking beside tools"
_EPHEMERAL = {"cache_control": {"type": "ephemeral"}}


@attrs.frozen(repr=False)
class OpenAIChat(OpenAIBase):
    """A model behind the Chat Completions API, at OpenAI or at any server that copies it.

    ``api_key`` defaults to the provider's variable, read for each request; ``""`` sends none,
    and an async function is awaited for each attempt.
    ``provider`` is the stamp on its continuations, and may name a preset such as ``"groq"``.
    ``headers`` go with every request. A model is a value, with nothing to close.

    An open model's chat template may insist that the roles take turns, so for such a server
    messages of one role in a row are joined, system messages go first, and the user speaks before
    the assistant. A whole reply in place of a stream is understood, and arguments that are encoded
    twice are unwrapped.

    If an idle connection was reset, the request goes again at once on a new one, and uses up no
    retry. Idle connections leave half of the process's file descriptors free.
    """

    think_tags: bool | None = attrs.field(default=None, kw_only=True)
    """By default, a ``<think>`` element that starts an open model's reply is read as reasoning.

    With ``True`` the opening tag may be missing, so a reply with no tag arrives whole.
    With ``False`` the tags stay in the text.
    """
    replay_reasoning: bool = attrs.field(default=True, kw_only=True)
    """Send earlier reasoning back, in the field that it came in. Some servers refuse it."""

    _VENDOR = "openai-chat"
    _DECODER = ChatDecoder

    def _path(self) -> str:
        return "/chat/completions"

    def _think_tags(self) -> ThinkTags | None:
        if self.think_tags is None:
            return super()._think_tags()
        return ThinkTags(may_be_open=True) if self.think_tags else None

    async def _count(self, request: Request) -> Any:
        cannot_count = CompositionError(
            f"{self.provider} cannot count tokens over Chat Completions. For one of OpenAI's "
            "models use the OpenAI class; otherwise read usage.input_tokens after a run."
        )
        if self._endpoint.vendor is not None:
            raise cannot_count
        try:  # llama.cpp has this, though it is no part of the protocol
            path = "/chat/completions/input_tokens"
            return (await self._call("POST", path, self._whole_body(request)))["input_tokens"]
        except ProviderError as error:
            if error.status in (404, 405, 501):
                raise cannot_count from error
            raise

    def _culprit(self, request: Request, error: ProviderError) -> str | None:
        # For a gateway, or a deployment whose name does not say what it is.
        if failures.turns_down(error, "reasoning_effort to 'none'"):
            return _THINKING if request.settings.effort is None else None
        return super()._culprit(request, error)

    def _encode(self, request: Request, way: schemas.Way) -> JSON:
        dialect = self._dialect
        settings = request.settings
        self._check(request, effort_in_tokens=dialect.effort_in_tokens)
        response_format: JSON | None = None if way == "words" else {"type": way}
        if request.output is not None and way == "json_schema":
            response_format = {"type": way, way: schemas.openai_output(request.output)}
        mark = None  # what ends a cached prefix
        if settings.cache and dialect.cache_control:
            mark = _EPHEMERAL
        elif settings.cache and self._family.breakpoints:
            mark = BREAKPOINT
        effort: JSON = {"reasoning_effort": settings.effort}
        if isinstance(settings.effort, int):
            effort = {"reasoning": {"max_tokens": settings.effort}}
        body = present(
            model=self.name,
            messages=self._messages(request, dialect, mark),
            stream=True,
            stream_options={"include_usage": True} if dialect.ask_for_usage else None,
            **self._tools(request, dialect),
            **self._hosted(settings, dialect),
            response_format=response_format,
            temperature=settings.temperature,
            **effort,
            **{dialect.max_tokens: settings.max_tokens},
        )
        if mark is _EPHEMERAL:
            body |= _EPHEMERAL
        body = encoding.with_extra(body, settings.extra)
        if body.get("tools"):
            self._fit_effort_to_tools(body)
        return body

    def _fit_effort_to_tools(self, body: JSON) -> None:
        """Over this protocol, recent GPT models take tools only while they do not think."""
        rule = "with effort none" if _THINKING in self._refused else self._family.chat_tools
        if rule == "always":
            return
        if body.get("reasoning_effort", "none") != "none" or "none" not in self._family.efforts:
            raise CompositionError(
                f"{self.name} cannot both think and have tools over Chat Completions. "
                f'Use the OpenAI class, or the model string "openai:{self.name}".'
            )
        if rule == "with effort none":
            body["reasoning_effort"] = "none"

    def _hosted(self, settings: Settings, dialect: ServerDialect) -> JSON:
        for name in settings.hosted:
            if name != "web_search" or dialect.web_search is None:
                raise encoding.not_hosted(origin(self), name)
        if settings.hosted and settings.tool_choice != "none":
            return dialect.web_search or {}
        return {}

    def _tools(self, request: Request, dialect: ServerDialect) -> JSON:
        functions = [
            function_of(tool, may_be_strict=dialect.strict_tools) for tool in request.tools
        ]
        tools = [{"type": "function", "function": each} for each in functions] or None
        mode, forced = encoding.tool_choice(request)
        if tools is None and "tools" not in request.settings.extra:
            return {}  # a hosted search is no tool here
        if dialect.tool_choice:
            choice = {"type": "function", "function": {"name": forced}} if forced else mode
            return {"tools": tools, "tool_choice": choice}
        if mode == "required":
            raise CompositionError(
                f"{self.provider} cannot force a tool call. Leave out Settings(tool_choice=)."
            )
        return {} if mode == "none" else {"tools": tools}

    def _messages(self, request: Request, dialect: ServerDialect, mark: JSON | None) -> list[JSON]:
        conversation = encoding.conversation(request, origin(self), dialect.call_id)
        marked_at, place = (mark and encoding.last_opening_file(conversation)) or (None, 0)
        # Shared sources will mark the last of them, so each must stay a part of its own.
        has_sources = request.rewrite is not None and family_of(self.name).breakpoints
        messages: list[JSON] = []
        if text := request.instructions:
            content = [_part(text, dialect) | mark] if mark else text
            messages.append({"role": "system", "content": content})
        for at, message in enumerate(conversation):
            if isinstance(message, AssistantMessage):
                if reply := self._assistant(message, dialect):
                    messages.append(reply)
            elif isinstance(message, ToolMessage):
                messages += _results(message, dialect)
            elif isinstance(message, UserMessage):
                in_parts = has_sources or at == marked_at
                messages.append(_user(encoding.content(message.parts), dialect, in_parts))
                if mark and at == marked_at:
                    messages[-1]["content"][place] |= mark
                has_sources = False
            else:
                messages.append({"role": "system", "content": message.text})
        return _in_turns(messages, dialect)

    def _assistant(self, message: AssistantMessage, dialect: ServerDialect) -> JSON | None:
        """In one pass, since every request has all the earlier replies to encode again."""
        texts, calls, hidden = [], [], []
        for part in message.parts:
            if isinstance(part, ToolCall):
                calls.append(_call(part))
            elif isinstance(part, Text):
                texts.append(part.text)
            else:
                hidden.append(part)
        encoded: JSON = {"role": "assistant", "content": "".join(texts) or None}
        if calls:
            encoded["tool_calls"] = calls
        elif encoded["content"] is None:
            return None
        if dialect.always_reasoning and self.replay_reasoning:
            encoded["reasoning_content"] = ""
        if hidden and self.replay_reasoning:
            _replay(hidden, encoded)
        return encoded


def _replay(hidden: list[Thinking | Opaque], encoded: JSON) -> None:
    """Put a reply's reasoning and opaque state back in the fields that they came in."""
    blocks: list[JSON] = []
    for part in hidden:
        match part:
            case Thinking(native={"field": "reasoning_content" | "reasoning" as field}):
                encoded[field] = part.text
            case Thinking(native={"field": "content", **rest}):
                thinking = [{"type": "text", "text": part.text}]
                signed = present(signature=rest.get("signature"))
                blocks.append({"type": "thinking", "thinking": thinking} | signed)
            case Thinking(native={"detail": detail}) | Opaque(native={"detail": detail}):
                if isinstance(part, Thinking):
                    detail = detail | {detail_key(detail): part.text}
                encoded.setdefault("reasoning_details", []).append(detail)
            case Opaque(native={"block": block}):
                blocks.append(block)
            case Opaque(native={"extra_content": extra}):
                encoded["extra_content"] = extra
    if blocks:
        text = encoded["content"]
        encoded["content"] = [*blocks, {"type": "text", "text": text}] if text else blocks


def _call(call: ToolCall) -> JSON:
    function = {"name": call.name, "arguments": encoding.dumps(call.arguments).decode()}
    encoded = {"id": call.id, "type": "function", "function": function}
    return call.native | encoded if call.native else encoded


def _user(items: list[str | File], dialect: ServerDialect, in_parts: bool = False) -> JSON:
    texts = [item for item in items if isinstance(item, str)]
    if len(texts) == len(items) and not in_parts:  # many servers take only a string
        return {"role": "user", "content": "\n\n".join(texts) or encoding.NOTHING}
    return {"role": "user", "content": [_part(item, dialect) for item in items]}


def _part(item: str | File, dialect: ServerDialect) -> JSON:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    kind = attachments.checked_kind(item, "This provider", dialect.files)
    if isinstance(item, attachments.Upload) and kind == "pdf":  # nothing else is uploaded for it
        return {"type": "file", "file": {"file_id": item.url}}
    is_fetched = kind == "image" or (kind != "audio" and dialect.pdf != "file")
    if item.url is not None and not is_fetched:
        raise CompositionError(
            f"Chat Completions cannot take a file of type {item.media_type} by URL. "
            "Download it, and use File.from_bytes()."
        )
    if kind == "audio":
        return _audio(item)
    if kind == "image":
        return {"type": "image_url", "image_url": {"url": attachments.url_of(item)}}
    if dialect.pdf == "document_url":
        url = attachments.url_of(item)
        return present(type="document_url", document_url=url, document_name=item.name)
    file = {"filename": attachments.filename(item), "file_data": attachments.url_of(item)}
    return {"type": "file", "file": file}


def _audio(file: File) -> JSON:
    if file.media_type not in _AUDIO_FORMATS:
        raise CompositionError(
            f"Chat Completions cannot take a file of type {file.media_type}. "
            "Convert it to WAV or MP3."
        )
    audio = {"data": attachments.encoded(file), "format": _AUDIO_FORMATS[file.media_type]}
    return {"type": "input_audio", "input_audio": audio}


def _results(message: ToolMessage, dialect: ServerDialect) -> Iterator[JSON]:
    attached: list[str | File] = []
    for result in message.results:
        text = encoding.flagged(result, encoding.result_text(result, attached) or encoding.NOTHING)
        yield {"role": "tool", "tool_call_id": result.call_id, "content": text}
    if attached:
        yield _user(attached, dialect)


# By the first letters of system, user, assistant and tool.
_IN_TURNS = re.compile("s?u(at+u?|au)*")


def _in_turns(messages: list[JSON], dialect: ServerDialect) -> list[JSON]:
    """The messages in an order that chat templates accept, with nothing left out.

    An open model's template raises an error unless the roles take turns. A conversation can break
    that in many ways: a run that was cancelled before the reply, a reply of nothing but reasoning,
    a summary, or a tool's images. So neighbours of one role are joined.
    """
    roles = "".join([message["role"][0] for message in messages])
    if not dialect.strict_turns and _IN_TURNS.fullmatch(roles):  # as it nearly always is
        return messages
    system = [message for message in messages if message["role"] == "system"]
    spoken = [message for message in messages if message["role"] != "system"]
    if spoken and dialect.any_order:
        return list(_joined(messages))
    if not spoken or spoken[0]["role"] != "user":
        spoken.insert(0, {"role": "user", "content": encoding.CONTINUE})
    if dialect.strict_turns:
        spoken = list(_strictly(spoken))
    return list(_joined(system + spoken))


def _strictly(messages: list[JSON]) -> Iterator[JSON]:
    last = None
    for message in messages:
        if (last, message["role"]) == ("tool", "user"):
            yield {"role": "assistant", "content": encoding.NOTHING}
        last = message["role"]
        yield message
    if last == "assistant":
        yield {"role": "user", "content": encoding.CONTINUE}


def _joined(messages: list[JSON]) -> Iterator[JSON]:
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        neighbours = list(group)
        if role == "tool" or len(neighbours) == 1:
            yield from neighbours
            continue
        keys = dict.fromkeys(key for message in neighbours for key in message)
        fields = {key: _join([m[key] for m in neighbours if m.get(key)]) for key in keys}
        yield fields | {"role": role}


def _join(values: list[Any]) -> Any:
    """The values that several messages have for one field, as one."""
    if all(isinstance(value, str) for value in values):
        return "\n\n".join(values)
    if not all(isinstance(value, str | list) for value in values):
        return values[-1]  # a signature, which goes with the last reply's calls
    items = []
    for value in values:
        if isinstance(value, str):
            items.append({"type": "text", "text": value})
        else:
            items += value
    return items
