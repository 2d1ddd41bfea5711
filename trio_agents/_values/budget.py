"""The limits put on what a run spends."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

import attrs

from trio_agents._values.checks import whole_number
from trio_agents._values.errors import CompositionError


def _limit(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if value is not None:
        whole_number(f"Budget({field.name}=)", value, least=0)


def _dollars(value: Decimal | float | None) -> Decimal | None:
    if value is None:
        return None
    if isinstance(value, Decimal | int | float) and not isinstance(value, bool):
        dollars = Decimal(str(value))  # as it was written: 0.1, not the nearest binary fraction
        if dollars.is_finite() and dollars >= 0:
            return dollars
    raise CompositionError(f"Budget(cost=) must be a number of dollars, 0 or more; got {value!r}.")


@attrs.frozen(kw_only=True)
class Budget:
    """Limits on what a run, or one invocation of an agent, may spend. ``None`` is no limit.

    Requests and tool calls are reserved before they start, so those limits are exact under
    concurrency. Tokens and cost are known only afterwards, and can overshoot by the requests in
    flight.

    A request that was cut, or that the provider did not count, is charged at an estimate, which
    ``Usage`` does not show. When a budget runs out, the requests that it has granted finish first,
    and their replies are kept. If it was the limit on tool calls, the granted calls get up to a
    minute too.
    """

    requests: int | None = attrs.field(default=None, validator=_limit)
    tool_calls: int | None = attrs.field(default=None, validator=_limit)
    tokens: int | None = attrs.field(default=None, validator=_limit)
    """Input and output tokens together."""
    cost: Decimal | None = attrs.field(default=None, converter=_dollars)
    """In dollars. It needs the `Prices` middleware."""
