"""What we assume of models and their servers.

A new model is one row of `FAMILIES`, and a server that differs from the rest is one of `DIALECTS`.

The facts come from the vendors' SDKs and manuals. They let a setting be put in the words that a
model knows, or be refused before anything is sent.
"""

from __future__ import annotations

import functools
import math
import re
from typing import Literal, TypeAlias, get_args

import attrs

from trio_agents._values.files import Kind
from trio_agents._values.requests import Effort

Efforts: TypeAlias = tuple[Effort, ...]
_ALL: Efforts = get_args(Effort)


def _span(least: Effort, most: Effort, *, off: bool = False) -> Efforts:
    """The efforts from ``least`` to ``most``, and ``"none"`` if thinking can be turned off."""
    efforts = _ALL[_ALL.index(least) : _ALL.index(most) + 1]
    if off:
        return ("none", *efforts)
    return efforts


@attrs.frozen(eq=False, repr=False)
class Family:
    """The defaults refuse nothing."""

    efforts: Efforts = _ALL
    thinks: Literal["by level", "by level or budget", "by budget", "never"] = "by level or budget"
    """How it is told how hard to think. A budget is a number of tokens."""
    thinking_off: str = "disabled"
    """Claude's word for ``effort="none"``."""
    temperature: bool = True
    forced_call: bool = True
    binds_thinking: bool = False
    """Its signed thinking is refused once anything that came before it has changed."""
    mixes_tools: bool = True
    """Gemini: it takes an output schema, or its own tools, beside the agent's tools."""
    breakpoints: bool = False
    """GPT: it can be told where a cached prefix ends."""
    chat_tools: Literal["always", "with no effort", "with effort none"] = "always"
    """GPT: when it takes tools over Chat Completions."""
    bills_each_query: bool = True
    """Gemini: or else a prompt's searches are charged as one."""
    pdf_bytes: float = math.inf
    """The size of the largest PDF that it reads, though a larger one can be uploaded."""
    bedrock_path: str = "/v1"
    """Where Bedrock serves it in OpenAI's protocols."""
    is_open: bool = False
    """It is none of Claude, Gemini and GPT, so its server decides what it can do."""
    starts_in_thought: bool = False
    """It always reasons first, and its chat template may write the opening ``<think>`` for it."""


OTHER = Family(is_open=True)
"""For a name of no vendor's: an open model, say, or the name of a deployment."""

_claude_4_7 = functools.partial(Family, thinks="by level", temperature=False)
_claude_5_5 = functools.partial(_claude_4_7, binds_thinking=True, forced_call=False)
_gemini = functools.partial(Family, pdf_bytes=50 * 2**20)
_gemini_2 = functools.partial(
    _gemini, thinks="by budget", mixes_tools=False, bills_each_query=False
)
_gpt = functools.partial(Family, bedrock_path="/openai/v1")
_gpt_5_6 = functools.partial(_gpt, breakpoints=True, chat_tools="with effort none")

# The first row that matches wins. Each vendor's last row is its newest family, and takes every
# name that the others leave. Dots count as dashes, and "opus-5" does not match "opus-5-1".
# An alias, such as a gateway's "claude-sonnet", may be any version, so it is refused nothing.
FAMILIES = {
    "claude-(3.*|(haiku|sonnet|opus)-4(-[015])?)": Family(thinks="by budget"),
    "claude-(sonnet|opus)-4-6": Family(("none", "low", "medium", "high", "max")),
    "claude-(opus-4-[78]|(sonnet|opus)-5)": _claude_4_7(_span("low", "max", off=True)),
    "claude-(fable|mythos)-(5|preview)": _claude_4_7(_span("low", "max")),
    "claude-haiku-5-5": _claude_5_5(_span("low", "max", off=True), forced_call=True),
    "claude-sonnet-5-5": _claude_5_5(_span("low", "max", off=True), thinking_off="between_tools"),
    r"claude-(4.*|(haiku|sonnet|opus)(?!-?\d))": Family(),
    "claude-.*": _claude_5_5(_span("low", "max")),
    #
    r"gemini-[12](-\d)?-pro": _gemini_2(_span("minimal", "high")),
    r"gemini-[12](-\d)?": _gemini_2(_span("none", "high")),
    "gemini-3-pro": _gemini(("low", "high")),
    "gemini-(3-1-pro|3-[78]|4-argon|4-carbon)": _gemini(_span("low", "high")),
    "gemini-(3(-[156])?|helium)": _gemini(_span("minimal", "xhigh")),
    "gemini-(pro|flash|flash-lite)-latest": _gemini(_span("minimal", "xhigh")),
    "gemini-.*": _gemini(_span("low", "xhigh")),
    #
    "gpt-[34].*": _gpt(thinks="never"),
    "gpt-5(-[1-3])?": _gpt(),
    "gpt-5-[45]": _gpt(chat_tools="with no effort"),
    "gpt-(5-6|6-sol|6-luna|6-1-terra)": _gpt_5_6(),
    r"gpt-\d.*": _gpt_5_6(_span("low", "max"), temperature=False),
    #
    "xai-.*|google-gemma-4.*": Family(is_open=True, bedrock_path="/openai/v1"),
    "deepseek-r1.*|qwq.*|.-thinking.*": Family(is_open=True, starts_in_thought=True),
}
# The most unions, and optional properties, that Claude takes in an output schema.
CLAUDE_UNIONS = 16
CLAUDE_OPTIONAL = 24


@functools.lru_cache(maxsize=256)
def family_of(name: str) -> Family:
    """The family of a model, whatever a cloud or a gateway has put around its name."""
    # A project at Vertex AI may be called anything, such as "claude-trial".
    name = re.sub("^projects/[^/]+/", "", name).lower().replace(".", "-")
    for pattern, family in FAMILIES.items():
        if re.search(rf"{pattern}(?!\d|-\d\d?\b)", name):
            return family
    return OTHER


# Claude from 4.5 and GPT from 5.4, by the names that they have at their vendors' own servers.
_DEFERS = r"claude-[a-z]+-(4-[5-9]|[5-9])\b|gpt-(?!5\.4-nano)(5\.[4-9]|[6-9])"


def defers_tools(name: str) -> bool:
    """Whether a model takes tools in the result of a search. This cuts across the families."""
    return re.match(_DEFERS, name) is not None


def nearest(effort: Effort, efforts: Efforts) -> Effort:
    """The one of ``efforts`` that is most like ``effort``, and the higher of two."""
    return min(reversed(efforts), key=lambda other: abs(_ALL.index(other) - _ALL.index(effort)))


@attrs.frozen(eq=False, repr=False, kw_only=True)
class ServerDialect:
    """The defaults are for a server that we know nothing about."""

    max_tokens: str = "max_tokens"
    ask_for_usage: bool = True
    strict_tools: bool = False
    output: Literal["json_schema", "json_object", "words"] = "json_schema"
    """The most that ``response_format`` can ask for in a stream."""
    schema_with_tools: bool = False
    """Elsewhere a schema binds every token, so that no tool could be called, or it is refused."""
    cache_control: bool = False
    call_id: re.Pattern[str] | None = None
    any_order: bool = False
    """Elsewhere a chat template may want one system message, first, and then the user's."""
    strict_turns: bool = False
    """The user may not follow a tool, and the assistant may not be last."""
    always_reasoning: bool = False
    """Every reply needs ``reasoning_content``, though another model made it."""
    efforts: Efforts = OTHER.efforts
    effort_in_tokens: bool = False
    tool_choice: bool = True
    """Whether it obeys that field. Ollama ignores it without a word."""
    files: tuple[Kind, ...] = ("image", "pdf", "audio")
    pdf: Literal["file", "file_or_url", "document_url"] = "file"
    file_bytes: float = math.inf
    """Of all the documents in one request together."""
    web_search: dict[str, object] | None = None
    """The fields that turn it on. A server that lacks them would ignore them without a word."""
    claude_schema: bool = True
    """Whether it takes an output schema in Anthropic's protocol."""
    base64_vectors: bool = False
    """They are a quarter of the size, but not every copy of the API has them."""
    dimensions: str = "dimensions"
    embeds: tuple[int, int] = (2048, 300_000)
    """The most texts, and bytes, to embed in one request."""


FILE_BYTES = 50 * 2**20
_OPENAI = ServerDialect(
    file_bytes=FILE_BYTES,
    max_tokens="max_completion_tokens",
    strict_tools=True,
    schema_with_tools=True,
    any_order=True,
    base64_vectors=True,
    web_search={"web_search_options": {}},
)
# An older API version at Azure has neither strict tools nor the new name for the limit.
_GPT_AT_A_CLOUD = attrs.evolve(_OPENAI, strict_tools=False)
_GPT_4_AT_A_CLOUD = attrs.evolve(_GPT_AT_A_CLOUD, max_tokens="max_tokens")
_UNKNOWN = ServerDialect()
DIALECTS = {
    "openai": _OPENAI,
    "azure": ServerDialect(base64_vectors=True),
    "bedrock": ServerDialect(claude_schema=False),
    "openrouter": ServerDialect(
        cache_control=True,
        effort_in_tokens=True,
        files=("image", "pdf", "audio", "other"),
        pdf="file_or_url",
        web_search={"plugins": [{"id": "web"}]},
    ),
    "deepseek": ServerDialect(output="json_object", always_reasoning=True, files=("image", "pdf")),
    "groq": ServerDialect(
        max_tokens="max_completion_tokens",
        ask_for_usage=False,
        output="words",
        efforts=("none", "low", "medium", "high"),
        files=("image",),
    ),
    "mistral": ServerDialect(
        ask_for_usage=False,
        call_id=re.compile("[A-Za-z0-9]{9}"),
        strict_turns=True,
        files=("image", "pdf", "audio", "office", "other"),
        pdf="document_url",
        dimensions="output_dimension",
        embeds=(128, 16_000),
    ),
    "ollama": ServerDialect(tool_choice=False, files=("image",)),
}


def dialect_of(vendor: str | None, family: Family = OTHER) -> ServerDialect:
    """That of a vendor's server. A cloud has OpenAI's own for GPT, and not for open models."""
    if vendor in ("azure", "bedrock") and not family.is_open:
        return _GPT_4_AT_A_CLOUD if family.thinks == "never" else _GPT_AT_A_CLOUD
    return DIALECTS.get(vendor or "", _UNKNOWN)
