"""What a run spends, and the limits put on it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from trio_agents._data.checks import whole_number


@attrs.frozen(kw_only=True)
class Usage:
    """What was spent. Add usages with ``+``."""

    input_tokens: int = 0
    """Tokens sent, cached ones included."""
    output_tokens: int = 0
    """Tokens received, reasoning included."""
    cached_tokens: int = 0
    """The input tokens that were read from the provider's cache."""
    cache_write_tokens: int = 0
    """The input tokens that were written to the provider's cache."""
    requests: int = 0
    """Every request that was sent, failed and cancelled ones too."""
    unmeasured_requests: int = 0
    """The requests that ended with no token count, so that the totals are too low."""
    tool_calls: int = 0
    """The tool calls that were started."""
    by_model: Mapping[str, Usage] = attrs.field(factory=dict, hash=False, repr=False)
    """The tokens and requests of each model, under ``"provider:name"``, for pricing."""

    def __add__(self, other: Usage) -> Usage:
        if not isinstance(other, Usage):
            return NotImplemented
        if self is NO_USAGE:
            return other
        by_model = dict(self.by_model)
        for model, usage in other.by_model.items():
            by_model[model] = by_model[model] + usage if model in by_model else usage
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            requests=self.requests + other.requests,
            unmeasured_requests=self.unmeasured_requests + other.unmeasured_requests,
            tool_calls=self.tool_calls + other.tool_calls,
            by_model=by_model,
        )


NO_USAGE = Usage()

MAX_COUNT = 2**53
"""More tokens than any reply has. Sums of larger numbers could be neither priced nor stored."""


def _limit(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if value is not None:
        whole_number(f"Budget({field.name}=)", value, least=0)


@attrs.frozen(kw_only=True)
class Budget:
    """Limits on what a run, or one invocation of an agent, may spend. ``None`` is no limit.

    Requests and tool calls are reserved before they start, so those limits are exact under
    concurrency. Tokens are known only afterwards, and can overshoot by the requests in flight.
    """

    requests: int | None = attrs.field(default=None, validator=_limit)
    tool_calls: int | None = attrs.field(default=None, validator=_limit)
    tokens: int | None = attrs.field(default=None, validator=_limit)
    """Input and output tokens together."""
