"""Taking a vendor's JSON apart, and putting it together."""

from __future__ import annotations

from typing import Any, TypeAlias

from trio_agents._values.messages import Citation
from trio_agents._values.usage import MAX_COUNT

JSON: TypeAlias = dict[str, Any]


# What reading JSON of the wrong shape raises. It is caught in one place, not checked at each step.
WRONG_SHAPE = (AttributeError, LookupError, OverflowError, TypeError, ValueError)


def string(value: object) -> str:
    """A string, for which null may stand."""
    if isinstance(value, str) or value is None:
        return value or ""
    raise TypeError(f"expected a string, got {type(value).__name__}")


def count(value: Any) -> int:
    """A number of tokens, for which null may stand."""
    if not 0 <= (number := int(value or 0)) <= MAX_COUNT:
        raise ValueError("an impossible count")
    return number


def citation(start: int, end: int, page: object = None, **source: object) -> Citation:
    """``source`` has the ``url``, ``title`` and ``quote``, any of which may be null or empty."""
    texts: JSON = {name: string(value) or None for name, value in source.items()}
    return Citation(start, end, page=count(page) or None, **texts)


def without(block: JSON, *keys: str) -> JSON:
    return {key: value for key, value in block.items() if key not in keys}


def present(**fields: object) -> JSON:
    """The fields that are not ``None``."""
    return {key: value for key, value in fields.items() if value is not None}
