"""Holding an invocation, and everything under it, to a budget."""

from __future__ import annotations

from decimal import Decimal
from typing import Any, Literal, TypeAlias

import attrs
import trio
from trio.lowlevel import ParkingLot

from trio_agents._journal.record import ESTIMATED, Record
from trio_agents._values.budget import Budget
from trio_agents._values.errors import BudgetExceeded, ContinuationError, overrun

Resource: TypeAlias = Literal["requests", "tool_calls"]

Grant: TypeAlias = Resource | Literal["replies"]
"""What a budget has allowed, and is not yet in the journal. A reply is in its middleware."""

# A request has timeouts of its own. Users' code may be waiting for the very stage that overran.
GRANTED_SECONDS = 60

_UNITS_NEEDED = {"requests": ("requests", "tokens", "cost"), "tool_calls": ("tool_calls",)}


@attrs.define(eq=False, repr=False)
class Meter:
    """One limit of one budget."""

    unit: str
    limit: Any
    """A whole number, or for the unit ``"cost"`` a `Decimal`."""
    left: Any
    """What is neither spent, nor announced and waiting for the reader."""
    record: Record
    """Of the invocation whose budget it is."""
    depth: int
    _granted: dict[Grant, int] = attrs.Factory(
        lambda: {"requests": 0, "replies": 0, "tool_calls": 0}
    )
    _waiters: ParkingLot | None = None

    @property
    def owner(self) -> str:
        return self.record.name

    def reserve(self, amount: Any) -> None:
        """Set ``amount`` aside, or give it back if it is negative. This is never saved."""
        self.left -= amount

    def overrun(self, message: str) -> BudgetExceeded:
        """The error for going past this limit, which no stage under it may absorb."""
        return overrun(message, self.depth)

    def count_granted(self, resource: Grant, change: int) -> None:
        """Count an effect under this meter that has been allowed to start, or that is over."""
        self._granted[resource] += change
        if self._waiters is not None and self._granted[resource] == 0:
            self._waiters.unpark_all()

    async def let_granted_finish(self) -> None:
        """Wait for what is already paid for, which the overrun would otherwise cancel."""
        if self.unit == "tool_calls":
            with trio.move_on_after(GRANTED_SECONDS):
                await self._wait_for("tool_calls")
        await self._wait_for("requests")
        with trio.move_on_after(GRANTED_SECONDS):
            await self._wait_for("replies")

    async def _wait_for(self, resource: Grant) -> None:
        while self._granted[resource]:
            if self._waiters is None:
                self._waiters = ParkingLot()
            await self._waiters.park()


def meters_for(budget: Budget, record: Record, depth: int) -> tuple[Meter, ...]:
    """The meters that hold ``record``'s invocation to ``budget``, less what it has spent."""
    usage = record.usage
    tokens, cost = _estimated(record)
    limits: list[tuple[str, Any, Any]] = [
        ("requests", budget.requests, usage.requests),
        ("tool_calls", budget.tool_calls, usage.tool_calls),
        ("tokens", budget.tokens, usage.input_tokens + usage.output_tokens + tokens),
        ("cost", budget.cost, (usage.cost or 0) + cost),
    ]
    return tuple(
        Meter(unit, limit, limit - used, record, depth)
        for unit, limit, used in limits
        if limit is not None
    )


def exhausted(meters: tuple[Meter, ...], resource: Resource) -> Meter | None:
    """The outermost meter that has no room for one more of ``resource``."""
    for meter in meters:
        if meter.left <= 0 and meter.unit in _UNITS_NEEDED[resource]:
            return meter
    return None


def exceeded(meter: Meter) -> BudgetExceeded:
    return meter.overrun(
        f"The Budget({meter.unit}={meter.limit}) of {meter.owner!r} is used up. "
        "Raise that limit, or give the task less to do."
    )


def charge(meters: tuple[Meter, ...], unit: str, amount: Any) -> None:
    for meter in meters:
        if meter.unit == unit:
            meter.left -= amount


def charge_estimate(meters: tuple[Meter, ...], tokens: int, cost: Decimal) -> None:
    """Charge what no `Usage` will show. It is noted, so that it still counts on resuming."""
    charge(meters, "tokens", tokens)
    charge(meters, "cost", cost)
    for record in {meter.record for meter in meters if meter.unit in ("tokens", "cost")}:
        earlier_tokens, earlier_cost = _estimated(record)
        record.note(ESTIMATED, [earlier_tokens + tokens, str(earlier_cost + cost)])


def _estimated(record: Record) -> tuple[int, Decimal]:
    if ESTIMATED not in record.notes:
        return 0, Decimal()
    try:
        tokens, cost = record.notes[ESTIMATED]
        return int(tokens), Decimal(cost).max(0)
    except (TypeError, ValueError, ArithmeticError):
        raise ContinuationError("The snapshot is damaged. Load an undamaged copy.") from None
