"""Text that is fit for a terminal."""

from __future__ import annotations

import re
from decimal import Decimal

from trio_agents._values.usage import Usage

# What a terminal would obey or could not encode: controls, direction marks and lone surrogates.
_UNSAFE = re.compile(r"[\0-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LEAST_COST = Decimal("0.0001")


def safe(text: str, *, keep: str = "") -> str:
    """``text`` with each such character as its escape, except for those in ``keep``."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def spent(usage: Usage) -> list[str]:
    """The figures that are known: the tokens in and out, and the cost."""
    figures = []
    if usage.input_tokens:
        figures += [f"{usage.input_tokens:,} in", f"{usage.output_tokens:,} out"]
    if usage.cost is not None:
        places = 6 if 0 < usage.cost < _LEAST_COST else 4
        if not usage.unpriced_requests:
            figures.append(f"${usage.cost:,.{places}f}")
        elif usage.cost:
            figures.append(f"at least ${usage.cost:,.{places}f}")
    return figures
