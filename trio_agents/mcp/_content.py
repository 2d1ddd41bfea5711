"""Between MCP's results and ours. There is no I/O here."""

from __future__ import annotations

import base64
import contextlib
import json
from typing import Any
from urllib.parse import quote

from mcp import types

from trio_agents._agent.prompt import result_content
from trio_agents._convert import jsontext
from trio_agents._values.errors import ToolError
from trio_agents._values.files import File, inline_file
from trio_agents._values.messages import Text

_COPY = "[as above]"
_PAYLOADS = ("text", "data", "blob")


def from_result(result: types.CallToolResult) -> object:
    """What the model is to see. Raises `ToolError` if the tool failed."""
    parts = [_from_block(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    data = result.structured_content
    if data is not None and not _is_repeated(data, result.content, texts):
        if not parts and not result.is_error:
            return data
        texts.append(_json(_without_copies(data, set(map(_payload, result.content)))))
        parts.append(texts[-1])
    if result.is_error:
        raise ToolError("\n".join(texts) or "The tool failed, and gave no reason.")
    return "\n".join(texts) if len(texts) == len(parts) else parts


def from_resource(result: types.ReadResourceResult) -> object:
    blocks: list[Any] = [types.EmbeddedResource(resource=each) for each in result.contents]
    return from_result(types.CallToolResult(content=blocks))


def to_result(output: object) -> types.CallToolResult:
    """A stage's output as a tool's result. Raises `TypeError` if JSON cannot hold it."""
    blocks = [_to_block(part) for part in result_content(output)]
    is_data = not isinstance(output, str | Text)
    match blocks:
        case [types.TextContent(text=text)] if is_data and text.startswith("{"):
            return types.CallToolResult(content=blocks, structured_content=json.loads(text))
    return types.CallToolResult(content=blocks)


def to_error(message: str) -> types.CallToolResult:
    return types.CallToolResult(content=[_to_block(Text(message))], is_error=True)


def _from_block(block: types.ContentBlock) -> str | File:
    match block:
        case types.TextContent(text=text):
            return text
        case types.ImageContent() | types.AudioContent():
            return _from_base64(block.data, block.mime_type, None)
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"{resource.uri}:\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return _from_base64(blob.blob, blob.mime_type, blob.uri.rpartition("/")[2] or None)
    return _json(_dump(block))


def _from_base64(data: str, media_type: str | None, name: str | None) -> str | File:
    # It goes by the bytes, not by the label: a provider refuses a whole request over a wrong one.
    with contextlib.suppress(ValueError):
        if not (media_type or "").startswith(("audio/", "video/")):
            return inline_file(data, name)
    return f"[{media_type or 'Binary'} content was left out: it is not an image, a PDF or text.]"


def _is_repeated(data: object, blocks: list[types.ContentBlock], texts: list[str]) -> bool:
    """Whether the blocks say it too. It has to be an object, so servers wrap it under some key."""
    if not blocks:
        return False
    values: list[object] = []
    for text in texts:
        try:
            values.append(json.loads(text))
        except (ValueError, RecursionError):
            values.append(text)
    dumped = [_dump(block) for block in blocks]
    forms = [*values, *texts, *dumped, dumped]
    if texts:
        forms += [values, texts, "\n".join(texts)]
    while data not in forms:
        if not (isinstance(data, dict) and len(data) == 1):
            return False
        [data] = data.values()
    return True


def _without_copies(data: object, payloads: set[str]) -> object:
    """``data``, with a short note for each long string that a block has already given."""
    match data:
        case dict():
            return {key: _without_copies(value, payloads) for key, value in data.items()}
        case list():
            return [_without_copies(item, payloads) for item in data]
        case str() if len(data) > len(_COPY):
            if data in payloads or data.rpartition(";base64,")[2] in payloads:
                return _COPY
    return data


def _payload(block: types.ContentBlock) -> str:
    """Its text, or its base64."""
    content = getattr(block, "resource", block)
    return next((getattr(content, key) for key in _PAYLOADS if hasattr(content, key)), "")


def _dump(block: types.ContentBlock) -> dict[str, Any]:
    return block.model_dump(mode="json", by_alias=True, exclude_none=True)


def _to_block(part: Text | File) -> types.ContentBlock:
    if isinstance(part, Text):
        # Half a surrogate pair would stop the SDK's writer, and every other call with it.
        return types.TextContent(text=jsontext.well_formed(part.text))
    kind, name = part.media_type, part.name or "file"
    if part.data is None:
        return types.ResourceLink(name=name, uri=part.url or "", mime_type=kind)
    uri, encoded = f"attachment:///{quote(name)}", base64.b64encode(part.data).decode()
    if kind.startswith("image/"):
        return types.ImageContent(data=encoded, mime_type=kind)
    if part.text is None:
        blob = types.BlobResourceContents(uri=uri, mime_type=kind, blob=encoded)
        return types.EmbeddedResource(resource=blob)
    text = types.TextResourceContents(uri=uri, mime_type=kind, text=part.text)
    return types.EmbeddedResource(resource=text)


def _json(data: object) -> str:
    return jsontext.dumps(data).decode()
