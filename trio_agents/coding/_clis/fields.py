"""Taking values out of a CLI's JSON, which may have any shape. None of these raises."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

from trio_agents._values.usage import MAX_COUNT, Usage


def at(data: Any, *keys: object) -> Any:
    """What is under these keys in JSON of any shape, or ``None``."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) and isinstance(key, str) else None
    return data


def mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def mappings(value: Any) -> list[dict[str, Any]]:
    """The objects in a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def count(data: object, *keys: str) -> int:
    """The sum of those of ``keys`` that hold a count."""
    values = map(mapping(data).get, keys)
    return sum(value for value in values if isinstance(value, int) and 0 < value <= MAX_COUNT)


def dollars(value: object) -> Decimal | None:
    """A cost, as the decimal that the CLI printed."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= MAX_COUNT:
        return Decimal(str(value))
    return None


def tokens(
    data: object, fresh: str, output: str, cached: str, written: str, reasoning: str = ""
) -> Usage:
    """Usage from a CLI that counts cached input apart from the rest."""
    return Usage(
        input_tokens=count(data, fresh, cached, written),
        output_tokens=count(data, output),
        cached_tokens=count(data, cached),
        cache_write_tokens=count(data, written),
        reasoning_tokens=count(data, reasoning),
    )


def text_of(content: object) -> str:
    """The text in a list of content blocks."""
    if isinstance(content, str):
        return content
    texts = (block.get("text") for block in mappings(content))
    return "\n".join(text for text in texts if isinstance(text, str))
