"""Holding each owner to a budget, across runs and processes.

A request or a tool call is checked and counted in one transaction, before it starts. Its tokens
and cost are added when it ends, in whatever way, before anything else can start on their strength.
No lock is held in between, so racing runs overshoot by no more than what they have in flight.

What is added at the end refers to what was counted at the start. If that is gone, the owner has
been erased meanwhile, and nothing is added.
"""

from __future__ import annotations

import datetime
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextvars import ContextVar

import attrs
import sqlalchemy as sa
import trio

from trio_agents._format.events import RequestStarted, ToolStarted
from trio_agents._run.context import Context, current_invocation
from trio_agents._run.middleware import HookName, Middleware
from trio_agents._values import checks
from trio_agents._values.budget import Budget
from trio_agents._values.errors import CompositionError, ProviderError, overrun
from trio_agents._values.requests import (
    CallDelta,
    CaughtCall,
    Delta,
    Emit,
    ReasoningDelta,
    Reply,
    Request,
    Respond,
    TextDelta,
    origin,
)
from trio_agents._values.usage import NO_USAGE, Usage
from trio_agents._values.wording import CHARACTERS_PER_TOKEN, tokens_asked, tokens_in
from trio_agents.store._database import Database, DatabaseFault
from trio_agents.store._lease import current_key, erased
from trio_agents.store._tables import (
    KEYS,
    QUOTAS,
    SPENDING,
    begin_writing,
    id_of,
    read_value,
    write_value,
)

_DAY = 86_400
_BILLION = 10**9
_UNITS = "requests", "tool_calls", "tokens", "cost"
_ADD_TO_DAY = sa.text(
    f"INSERT INTO {QUOTAS.name} VALUES (:owner_id, :day, :{', :'.join(_UNITS)})"
    " ON CONFLICT (owner_id, day) DO UPDATE SET "
    + ", ".join(f"{unit} = {QUOTAS.name}.{unit} + excluded.{unit}" for unit in _UNITS)
)

# The latest effect of this task, and a random name for it.
_EFFECT: ContextVar[tuple[object, bytes]] = ContextVar("effect", default=(None, b""))
_LOCKS = 4096  # owners share them, since PostgreSQL has room for only so many
_LOCK_SPACE = int.from_bytes(b"ownr")


def lock_owners(connection: sa.Connection, ids: Iterable[bytes]) -> None:
    """Until the transaction ends, nobody else counts for these owners, or erases them."""
    begin_writing(connection)
    if connection.dialect.name == "postgresql":
        # In order, so that two processes cannot each wait for the other.
        numbers = sorted({int.from_bytes(id) % _LOCKS for id in ids})
        locks = sa.func.pg_advisory_xact_lock(_LOCK_SPACE, sa.column("n"))
        each = sa.func.unnest(sa.cast(numbers, sa.ARRAY(sa.Integer))).alias("n")
        connection.execute(sa.select(locks).select_from(each))


def keys_gone(connection: sa.Connection, ids: set[bytes]) -> set[bytes]:
    """Ask under `lock_owners`. Erasing takes that lock after the keys, and then does the rest."""
    query = sa.select(KEYS.c.id).where(KEYS.c.id.in_(ids))
    return ids and ids.difference(connection.scalars(query))


def owner_for(what: str, ctx: Context | None) -> str:
    if ctx is None or ctx.owner is None:
        raise CompositionError(f"{what} needs to know whose run this is. Give the run an owner=.")
    return ctx.owner


@attrs.define(eq=False, repr=False)
class _QuotaCharge:
    """Count ``usage``, unless one of the ``limits`` is used up. It gives that one, or an error."""

    owner_id: bytes
    usage: Usage
    id: bytes
    """No id is counted twice."""
    limits: list[tuple[Quota, str]] = attrs.Factory(list)
    key: bytes | None = None
    """The id of its run's key, if it has one."""
    ends: bytes | None = None
    """The id of the charge with which its request began."""
    lock = None
    weight = 10_000


class Quota(Middleware):
    """See `Store.quota`."""

    def __init__(self, database: Database, budget: Budget, per: str) -> None:
        checks.instance("quota()", budget, Budget, "a Budget(...)")
        if per not in ("day", "month"):
            raise CompositionError(f'per= is "day" or "month"; got {per!r:.80}.')
        self._database = database
        self._budget = budget
        self._per = per

    async def before_effect(self, ctx: Context, event: RequestStarted | ToolStarted) -> None:
        owner_id = id_of(owner_for("store.quota()", ctx))
        quotas = self._acts_for()
        if not quotas:
            return
        if _EFFECT.get()[0] is not event:
            _EFFECT.set((event, os.urandom(16)))
        if isinstance(event, ToolStarted):
            here = current_invocation()
            if here is not None and here.record.has_asked:  # it was counted before its question
                return
            usage, units = Usage(tool_calls=1), ["tool_calls"]
        else:
            usage, units = _under(event.model, Usage(requests=1)), ["requests", "tokens", "cost"]
        limits = [(quota, unit) for quota in quotas for unit in units if quota._has(unit)]
        if any(unit == "cost" for _, unit in limits) and not _layers("price"):
            raise CompositionError(
                "A quota has a Budget(cost=), but nothing prices the requests. "
                "Add Prices(), from trio_agents.middleware, to the run's middleware."
            )
        charge = _QuotaCharge(
            owner_id, usage, self._effect_id(), limits, current_key(self._database)
        )
        used_up = await self._database.submit(_perform, charge)
        if isinstance(used_up, Exception):
            raise used_up
        if used_up is not None:
            quota, unit = used_up
            raise overrun(
                f"The owner's quota of Budget({unit}={getattr(quota._budget, unit)}) for this "
                f"{quota._per} is used up. Wait for the next, or raise that limit.",
                0,
            )

    async def respond(self, ctx: Context, request: Request, emit: Emit, proceed: Respond) -> Reply:
        quotas = self._acts_for()
        if not quotas:
            return await proceed(request, emit)
        counted: Usage | None = None
        characters = 0
        owner_id, began = id_of(owner_for("store.quota()", ctx)), self._effect_id()
        # If it is listed twice, as by a run and by its agent, it sees this reply twice.
        id = began + (b"." if quotas.count(self) > 1 else os.urandom(8))

        async def count(usage: Usage) -> None:
            charge = _QuotaCharge(owner_id, _under(origin(request.model), usage), id, ends=began)
            try:
                with trio.CancelScope(shield=True):
                    await self._database.submit(_perform, charge)
            except DatabaseFault as fault:
                await ctx.abort(fault)

        async def watch(delta: Delta) -> None:
            nonlocal counted, characters
            if isinstance(delta, Usage):
                counted = delta
            elif isinstance(delta, TextDelta | ReasoningDelta):
                characters += len(delta.text)
            elif isinstance(delta, CallDelta):
                characters += len(delta.fragment)
            await emit(delta)

        try:
            reply = await proceed(request, watch)
        except BaseException as error:
            here = current_invocation()
            if not getattr(error, "was_sent", True) or (here and here.is_backing_out):
                await count(Usage(requests=-1))
            elif isinstance(error, CaughtCall) and error.reply and error.reply.usage:
                await count(_priced(request, error.reply.usage))
            elif characters or not (isinstance(error, ProviderError) and error.status):
                # Or else an owner could have any number of tokens, by stopping each reply early.
                written = characters // CHARACTERS_PER_TOKEN
                await count(_estimated(request, counted, written))
            raise
        counted = reply.usage or counted
        if counted is not None and (counted.input_tokens or counted.output_tokens):
            usage = _priced(request, counted)
        else:
            usage = _estimated(request, counted, tokens_in(reply.message))
        await count(usage)
        if usage.cost is None and any(quota._has("cost") for quota in quotas):
            raise overrun(
                f"A quota has a Budget(cost=), but {origin(request.model)!r} has no price. "
                "Give it one with Prices(overrides=).",
                0,
            )
        return reply

    def describe(self) -> object:
        return f"a quota of {self._budget} per {self._per}"

    def _has(self, unit: str) -> bool:
        return getattr(self._budget, unit) is not None

    def _acts_for(self) -> list[Quota]:
        """The outermost of a store's quotas acts for them all, so that nothing counts twice."""
        quotas = [layer for layer in _layers("respond") if isinstance(layer, Quota)]
        ours = [quota for quota in quotas if quota._database is self._database]
        return ours if ours[:1] == [self] else []

    def _effect_id(self) -> bytes:
        """Two `Store` objects of one database each have their own limits to check."""
        return _EFFECT.get()[1] + id(self._database).to_bytes(8)

    def _is_used_up(self, unit: str, days: dict[int, Counter[str]], today: int) -> bool:
        first = today
        if self._per == "month":
            first -= datetime.datetime.fromtimestamp(today * _DAY, datetime.UTC).day - 1
        limit = getattr(self._budget, unit) * (_BILLION if unit == "cost" else 1)
        return bool(sum(used[unit] for day, used in days.items() if day >= first) >= limit)


async def spent(database: Database, owner: str, since: datetime.datetime | None) -> Usage:
    query = sa.select(SPENDING.c.usage).filter_by(owner_id=id_of(owner))
    if since is not None:
        query = query.where(SPENDING.c.time >= since.timestamp())

    def work(connection: sa.Connection) -> Usage:
        return sum((read_value(data, Usage) for data in connection.scalars(query)), NO_USAGE)

    return await database.transact(work, atomic=False)


def _perform(
    database: Database, connection: sa.Connection, charges: list[_QuotaCharge]
) -> list[object]:
    database.begin(connection, atomic=True)
    owners = {charge.owner_id for charge in charges}
    lock_owners(connection, owners)
    now = connection.execute(sa.select(database.now())).scalar_one()
    today = int(now // _DAY)
    ids = {id for charge in charges for id in (charge.id, charge.ends) if id}
    counted = sa.select(SPENDING.c.id, SPENDING.c.time).where(SPENDING.c.id.in_(ids))
    times = dict(connection.execute(counted).all())
    used: dict[bytes, dict[int, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    if any(charge.limits for charge in charges):
        month = QUOTAS.select().where(QUOTAS.c.owner_id.in_(owners), QUOTAS.c.day > today - 31)
        for owner_id, day, *amounts in connection.execute(month):
            used[owner_id][day].update(dict(zip(_UNITS, map(int, amounts), strict=True)))
    gone = keys_gone(connection, {charge.key for charge in charges if charge.key})
    entries, sums = [], []

    def count(charge: _QuotaCharge) -> tuple[Quota, str] | Exception | None:
        if charge.key in gone:
            return erased()
        if charge.id in times or (charge.ends and charge.ends not in times):
            return None  # an attempt whose answer was lost has counted it, or the owner is erased
        days = used[charge.owner_id]
        for quota, unit in charge.limits:
            if quota._is_used_up(unit, days, today):
                return quota, unit
        # A request that was not sent goes back to its own day, and is no gift to the next.
        time = times[charge.ends] if charge.usage.requests < 0 else now
        day, amounts = int(time // _DAY), _amounts(charge.usage)
        days[day].update(amounts)
        entries.append((charge.id, charge.owner_id, time, write_value(charge.usage)))
        sums.append({"owner_id": charge.owner_id, "day": day, **amounts})
        return None

    outcomes: list[object] = [count(charge) for charge in charges]
    if entries:
        connection.execute(SPENDING.insert().values(entries))
        connection.execute(_ADD_TO_DAY, sums)
    return outcomes


def _amounts(usage: Usage) -> dict[str, int]:
    tokens = usage.input_tokens + usage.output_tokens
    amounts = usage.requests, usage.tool_calls, tokens, round((usage.cost or 0) * _BILLION)
    return dict(zip(_UNITS, amounts, strict=True))


def _layers(hook: HookName) -> list[Middleware]:
    here = current_invocation()
    return [] if here is None else here.layers(hook)


def _under(model: str, usage: Usage) -> Usage:
    return attrs.evolve(usage, by_model={model: usage})


def _priced(request: Request, usage: Usage) -> Usage:
    cost = usage.cost
    if cost is None:
        costs = [layer.price(request.model, usage) for layer in _layers("price")]
        cost = max([each for each in costs if each is not None], default=None)
    return attrs.evolve(usage, cost=cost, requests=0, by_model={})


def _estimated(request: Request, counted: Usage | None, written: int) -> Usage:
    """For a request whose tokens the provider has not counted to the end."""
    counted = counted or Usage()
    guess = attrs.evolve(
        counted,
        input_tokens=counted.input_tokens or tokens_asked(request),
        output_tokens=max(counted.output_tokens, written),
        unmeasured_requests=1,
        cost=None,
    )
    guess = _priced(request, guess)
    is_too_low = (guess.cost or 0) < (counted.cost or 0)
    return attrs.evolve(guess, cost=counted.cost) if is_too_low else guess
