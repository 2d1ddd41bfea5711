"""How the servers that speak OpenAI's protocols differ. No I/O."""

from __future__ import annotations

import re
from typing import Literal

import attrs

from trio_agents._data.files import Kind
from trio_agents._data.requests import Effort
from trio_agents.models._shared.decoder import JSON
from trio_agents.models._shared.families import OTHER, Family, family_of


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Dialect:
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
    missing_efforts: dict[Effort, Effort] = attrs.Factory(dict)
    """Each with the nearest that it has."""
    effort_in_tokens: bool = False
    tool_choice: bool = True
    """Whether it obeys that field. Ollama ignores it without a word."""
    files: tuple[Kind, ...] = ("image", "pdf", "audio")
    pdf: Literal["file", "file_or_url", "document_url"] = "file"
    web_search: JSON | None = None
    """The fields that turn it on. A server that lacks them would ignore them without a word."""


_OPENAI = Dialect(
    max_tokens="max_completion_tokens",
    strict_tools=True,
    schema_with_tools=True,
    any_order=True,
    web_search={"web_search_options": {}},
)
# An older API version at Azure has neither strict tools nor the new name for the limit.
_GPT_AT_A_CLOUD = attrs.evolve(_OPENAI, strict_tools=False)
_GPT_4_AT_A_CLOUD = attrs.evolve(_GPT_AT_A_CLOUD, max_tokens="max_tokens")
_UNKNOWN = Dialect()
_DIALECTS = {
    "openai": _OPENAI,
    "openai-chat": _OPENAI,
    "openrouter": Dialect(
        cache_control=True,
        effort_in_tokens=True,
        files=("image", "pdf", "audio", "other"),
        pdf="file_or_url",
        web_search={"plugins": [{"id": "web"}]},
    ),
    "deepseek": Dialect(output="json_object", always_reasoning=True, files=("image", "pdf")),
    "groq": Dialect(
        max_tokens="max_completion_tokens",
        ask_for_usage=False,
        output="words",
        missing_efforts={"minimal": "low", "xhigh": "high", "max": "high"},
        files=("image",),
    ),
    "mistral": Dialect(
        ask_for_usage=False,
        call_id=re.compile("[A-Za-z0-9]{9}"),
        strict_turns=True,
        files=("image", "pdf", "audio", "office", "other"),
        pdf="document_url",
    ),
    "ollama": Dialect(tool_choice=False, files=("image",)),
}


def dialect_of(vendor: str | None, name: str) -> Dialect:
    if vendor in ("azure", "bedrock") and family_of(name) is not OTHER:  # they serve others too
        if family_of(name).thinks == "never":
            return _GPT_4_AT_A_CLOUD
        return _GPT_AT_A_CLOUD
    return _DIALECTS.get(vendor or "", _UNKNOWN)


def family_at(vendor: str | None, name: str) -> Family:
    """The rules to hold a request to. Other servers answer to OpenAI's names, with other rules."""
    if vendor in ("openai", "openai-chat", "azure", "bedrock"):
        return family_of(name)
    return OTHER
