"""Holding each owner to a budget, across runs and processes.

A request or a tool call is checked and counted in one transaction, before it starts. Its tokens
and cost are added when it ends, in whatever way, before anything else can start on their strength.
No lock is held in between, so racing runs overshoot by no more than what they have in flight.

What is added at the end refers to what was counted at the start. If that is gone, the owner has
been erased meanwhile, and nothing is added.

A request that a paused run leaves in a batch job will be paid for, collected or not. So it stays
counted, with a *deposit* for its tokens, which is given back when their real number is known.
"""

from __future__ import annotations

import contextlib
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
from trio_agents._values.stored import from_stored, to_stored
from trio_agents._values.usage import NO_USAGE, Usage
from trio_agents._values.wording import CHARACTERS_PER_TOKEN, tokens_asked, tokens_in
from trio_agents.store._contents import negated
from trio_agents.store._database import Database, DatabaseFault
from trio_agents.store._lease import current_key, erased
from trio_agents.store._sql import for_each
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
_EXACT_DAYS = 62
_PRUNED_AT_ONCE = 100
_BILLION = 10**9
_UNITS = "requests", "tool_calls", "tokens", "cost"
_ADD_TO_DAY = f"""INSERT INTO $quotas AS q VALUES (:owner_id, :day, :{", :".join(_UNITS)}, NULL)
    ON CONFLICT (owner_id, day)
    DO UPDATE SET {", ".join(f"{unit} = q.{unit} + excluded.{unit}" for unit in _UNITS)}"""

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
    is_refund: bool = False
    """Then it goes back to the day of that charge, and is no gift to the next."""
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
        self._deposit_note = f"quota {id_of(str(database)).hex()[:8]}"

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
        elif ctx.noted(self._deposit_note) and _is_in_a_job(ctx, event.model):
            usage, units = NO_USAGE, []  # it is only being collected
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
        has_answered = False
        try:
            used_up = await self._database.submit(_perform, charge)
            has_answered = True
            await trio.lowlevel.checkpoint_if_cancelled()
        except trio.Cancelled:  # the effect will not start, though an attempt may have counted it
            id = charge.id
            refund = _QuotaCharge(owner_id, negated(usage), id + b"-", ends=id, is_refund=True)
            # A database that is down must not hold the cancellation up for long.
            with trio.CancelScope(shield=True), contextlib.suppress(DatabaseFault):
                await self._database.submit(_perform, refund, is_patient=has_answered)
            raise
        if isinstance(used_up, Exception):
            raise used_up
        if used_up is not None:
            quota, unit = used_up
            error = overrun(
                f"The owner's quota of Budget({unit}={getattr(quota._budget, unit)}) for this "
                f"{quota._per} is used up. Wait for the next, or raise that limit.",
                -1,  # it encloses the run, and a block of `each` too
            )
            vars(error)["quota"] = quota._per  # by which a chat knows to tell its user
            raise error

    async def respond(self, ctx: Context, request: Request, emit: Emit, proceed: Respond) -> Reply:
        quotas = self._acts_for()
        if not quotas:
            return await proceed(request, emit)
        counted: Usage | None = None
        characters = 0
        owner_id, began = id_of(owner_for("store.quota()", ctx)), self._effect_id()
        # If it is listed twice, as by a run and by its agent, it sees this reply twice.
        id = began + (b"." if quotas.count(self) > 1 else os.urandom(8))

        model, deposit = origin(request.model), ctx.noted(self._deposit_note)

        async def count(usage: Usage, id: bytes = id, ends: bytes = began) -> None:
            is_refund = min(usage.requests, usage.unmeasured_requests) < 0
            charge = _QuotaCharge(owner_id, _under(model, usage), id, [], None, ends, is_refund)
            try:
                with trio.CancelScope(shield=True):
                    await self._database.submit(_perform, charge)
            except DatabaseFault as fault:
                await ctx.abort(fault)

        async def return_the_deposit() -> None:
            if deposit is not None:
                paid = bytes.fromhex(deposit["id"])
                ctx.note(self._deposit_note, None)
                await count(
                    negated(from_stored(deposit["usage"], Usage, 1, "deposit")), paid + b"-", paid
                )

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
            is_parking = here is not None and here.is_backing_out
            if (is_parking or deposit) and _is_in_a_job(ctx, model):
                if deposit is None:
                    guess = _estimated(request, None, request.settings.max_tokens or 0)
                    ctx.note(self._deposit_note, {"id": id.hex(), "usage": to_stored(guess, 1)})
                    await count(guess)
                raise
            await return_the_deposit()
            if is_parking or not getattr(error, "was_sent", True):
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
        await return_the_deposit()
        if usage.cost is None and any(quota._has("cost") for quota in quotas):
            raise overrun(
                f"A quota has a Budget(cost=), but {model!r} has no price. "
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
    pruned = sa.select(QUOTAS.c.usage).filter_by(owner_id=id_of(owner))
    if since is not None:
        query = query.where(SPENDING.c.time >= since.timestamp())
        pruned = pruned.where(QUOTAS.c.day >= since.timestamp() // _DAY)

    def work(connection: sa.Connection) -> Usage:
        found = connection.scalars(sa.union_all(query, pruned))
        return sum((read_value(data, Usage) for data in found if data), NO_USAGE)

    return await database.transact(work, atomic=False)


def _perform(
    database: Database, connection: sa.Connection, charges: list[_QuotaCharge]
) -> list[object]:
    database.begin(connection, atomic=True)
    owners = {charge.owner_id for charge in charges}
    lock_owners(connection, owners)
    [(now,)] = database.ask(connection, "SELECT NOW")
    today = int(now // _DAY)
    ids = {id for charge in charges for id in (charge.id, charge.ends) if id}
    counted = sa.select(SPENDING.c.id, SPENDING.c.time).where(SPENDING.c.id.in_(ids))
    times = dict(connection.execute(counted).all())
    used: dict[bytes, dict[int, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    if any(charge.limits for charge in charges):
        month = QUOTAS.select().where(QUOTAS.c.owner_id.in_(owners), QUOTAS.c.day > today - 31)
        for owner_id, day, *amounts, _ in connection.execute(month):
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
        time = times[charge.ends] if charge.is_refund else now
        day, amounts = int(time // _DAY), _amounts(charge.usage)
        days[day].update(amounts)
        entries.append((charge.id, charge.owner_id, time, write_value(charge.usage)))
        sums.append({"owner_id": charge.owner_id, "day": day, **amounts})
        return None

    outcomes: list[object] = [count(charge) for charge in charges]
    if entries:
        connection.execute(SPENDING.insert().values(entries))
        for_each(connection, _ADD_TO_DAY, sums)
        _prune(connection, owners, today - _EXACT_DAYS, _PRUNED_AT_ONCE + len(entries))
    return outcomes


def _prune(connection: sa.Connection, owners: set[bytes], before_day: int, most: int) -> None:
    """Fold some old rows into their days. It takes more than were added, and so catches up."""
    is_old = SPENDING.c.owner_id.in_(owners) & (SPENDING.c.time < before_day * _DAY)
    old = connection.execute(SPENDING.select().where(is_old).limit(most)).all()
    days: dict[tuple[bytes, int], Usage] = defaultdict(Usage)
    for row in old:
        days[row.owner_id, int(row.time // _DAY)] += read_value(row.usage, Usage)
    for (owner_id, day), usage in days.items():
        earlier = connection.scalar(sa.select(QUOTAS.c.usage).filter_by(owner_id=owner_id, day=day))
        total = write_value(usage + read_value(earlier, Usage) if earlier else usage)
        connection.execute(QUOTAS.update().filter_by(owner_id=owner_id, day=day), {"usage": total})
    if old:
        connection.execute(SPENDING.delete().where(SPENDING.c.id.in_([row.id for row in old])))


def _is_in_a_job(ctx: Context, model: str) -> bool:
    """Whether the agent's request is in a job of its run's, by the note that a batch keeps."""
    note = ctx.noted(f"batch {model}")
    return note is not None and note.get("job") in ctx.jobs.records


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
