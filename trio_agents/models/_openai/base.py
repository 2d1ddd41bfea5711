"""What OpenAI's two protocols share, in their requests and in their replies. No I/O."""

from __future__ import annotations

import base64
import math
import os
import struct
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import quote

import attrs

from trio_agents._values.messages import Citation
from trio_agents._values.requests import Request, ToolSpec
from trio_agents._values.usage import MAX_COUNT
from trio_agents.models._shared import schemas
from trio_agents.models._shared.attachments import check_size, document_sizes
from trio_agents.models._shared.base import HTTPModel
from trio_agents.models._shared.decoder import Decoder
from trio_agents.models._shared.encoding import check_effort, may_call
from trio_agents.models._shared.families import OTHER, Family, ServerDialect, dialect_of, family_of
from trio_agents.models._shared.names import wire_name
from trio_agents.models._shared.shapes import JSON, citation, count, present, string
from trio_agents.models._shared.vendors import Key, read_key

_ACCOUNT = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


@attrs.frozen(repr=False)
class OpenAIBase(HTTPModel):
    @property
    def _dialect(self) -> ServerDialect:
        return dialect_of(self._endpoint.vendor, self._family)

    @property
    def _family(self) -> Family:
        if self._endpoint.vendor in ("openai", "azure", "bedrock"):
            return family_of(self.name)
        return OTHER  # other servers answer to OpenAI's names, with other rules

    def _protocol_headers(self, key: Key, request: Request | None) -> dict[str, str]:
        if self._endpoint.vendor == "azure":
            return key.headers("api-key")
        headers = key.headers(None)
        if "OPENAI_API_KEY" in self._endpoint.key_variables:  # they go only where that key may
            for name, variable in _ACCOUNT.items():
                headers |= read_key(variable, os.environ.get(variable, "")).headers(name)
        return headers

    def _best_way(self, request: Request, schema: schemas.Schema) -> schemas.Way:
        if may_call(request) and not self._dialect.schema_with_tools:
            return "words"
        return self._dialect.output

    def _check(self, request: Request, *, effort_in_tokens: bool) -> None:
        """Refuse what the server is known not to take."""
        check_effort(self.name, request.settings, self._dialect.efforts, in_tokens=effort_in_tokens)
        if (limit := self._dialect.file_bytes) < math.inf:
            check_size(sum(document_sizes(request.continuation.messages)), limit, self.name)

    def _lookup_path(self) -> str:
        return f"/models/{quote(self.name, safe='/:')}"

    def _embed_limits(self) -> tuple[int, int]:
        return dialect_of(self._endpoint.vendor).embeds

    async def _embed(self, texts: list[str], dimensions: int | None) -> Any:
        dialect = dialect_of(self._endpoint.vendor)
        body = present(model=self.name, input=texts, **{dialect.dimensions: dimensions})
        if self._endpoint.vendor == "ollama":
            # It embeds the start of a long text, unless told not to, which only its own API can do.
            answer = await self._call("POST", "/../api/embed", body | {"truncate": False})
            return answer["embeddings"]
        if dialect.base64_vectors:
            body["encoding_format"] = "base64"
        return _vectors(await self._call("POST", "/embeddings", body))


def function_of(tool: ToolSpec, *, may_be_strict: bool) -> JSON:
    strict = schemas.openai_strict_tool(tool.parameters) if may_be_strict else None
    parameters = strict or schemas.openai_loose_tool(tool.parameters)
    function = {"name": wire_name(tool.name), "description": tool.description}
    return function | present(parameters=parameters, strict=True if strict else None)


def _vectors(answer: JSON) -> Iterator[Iterable[float]]:
    entries = answer["data"]
    by_index = {entry.get("index", at): entry["embedding"] for at, entry in enumerate(entries)}
    for index in range(len(entries)):
        vector = by_index[index]
        if isinstance(vector, str):
            data = base64.b64decode(vector, validate=True)
            if len(data) % 4:
                raise ValueError("not a whole number of floats")
            vector = struct.unpack(f"<{len(data) // 4}f", data)
        yield vector


class OpenAIDecoder(Decoder):
    def _read_usage(self, usage: JSON, input_name: str, output_name: str) -> None:
        """Take the counts, which the two protocols call by different names."""
        details = usage.get(f"{input_name}_details") or {}

        def first(*names: str) -> int:
            for name in names:
                if found := details.get(name) or usage.get(name):
                    return count(found)
            return 0

        input, output = count(usage.get(input_name)), count(usage.get(output_name))
        reasoning = count((usage.get(f"{output_name}_details") or {}).get("reasoning_tokens"))
        if usage.get("total_tokens") == input + output + reasoning:  # xAI counts them apart
            output += reasoning
        # Gateways pass on the words of the vendor behind them.
        cached = first("cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")
        written = first(
            "cache_write_tokens", "cache_creation_tokens", "cache_creation_input_tokens"
        )
        if cached + written > input:  # and some leave these out of the total, as Anthropic does
            input += cached + written
        self._count(input, output, cached, written, reasoning)
        lifetimes = details.get("cache_creation_token_details") or usage.get("cache_creation") or {}
        self._bill(
            input_audio_tokens=details.get("audio_tokens"),
            cache_write_1h_tokens=lifetimes.get("ephemeral_1h_input_tokens"),
        )
        amounts: list[Any] = [usage.get("cost")]  # in dollars, from OpenRouter
        if usage.get("is_byok"):  # then the cost is only its fee, and the vendor bills the rest
            amounts.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
        if all(type(each) in (int, float) and 0 <= each < MAX_COUNT for each in amounts):
            self._cost = sum((Decimal(str(each)) for each in amounts if each), Decimal())


def cited(annotations: Iterable[JSON], offset: int) -> Iterator[Citation]:
    """The citations of a text that starts ``offset`` characters into the answer."""
    for annotation in annotations:
        if not string(annotation.get("type")).endswith("_citation"):
            continue
        fields = annotation.get("url_citation") or annotation  # Chat Completions nests them
        start = int(fields.get("start_index") or fields.get("index") or 0)
        end = int(fields.get("end_index") or start)
        url, title = fields.get("url"), fields.get("title") or fields.get("filename")
        yield citation(
            offset + start, offset + end, url=url, title=title, quote=fields.get("content")
        )
